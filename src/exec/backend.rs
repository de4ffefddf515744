//! What the executor needs of a device. `cpu/` and `cuda/` each implement it.

use std::any::Any;
use std::fmt;

use super::{Allocator, BlockCsr, Chunking, Job, Memory, Monitor, Place, Pool, Role, SourceNeeds, Workload};
use crate::base::{Result, Scalar};
use crate::compiler::lower::KernelIr;

/// One device, with a program's kernels loaded on it.
pub trait Backend: Send + Sync {
    fn place(&self) -> Place<'_>;

    fn speed(&self, number: usize, kernel: &KernelIr) -> Speed;

    /// Cuts up the device's part of a job, and the blocks that a source may give in its place. It takes no working memory.
    fn tile(&self, work: &Workload<'_>, source: &SourceNeeds, level: Level) -> Box<dyn Tiling>;

    /// A queue serves every program on its device.
    fn queue(&self, allocator: &Allocator) -> Box<dyn Queue>;
}

/// A model of a device's time, in nanoseconds of one core of the host.
#[derive(Clone, Copy)]
pub struct Speed {
    /// For one operation on one pair, and for each interval of columns in a row tile.
    pub operation: f64,
    pub interval: f64,
    /// The rows and the columns of the smallest tiles that it works well on.
    pub tile: [usize; 2],
}

/// How thrifty a tiling is.
#[derive(Clone, Copy, Debug)]
pub struct Level {
    /// How often the panels and the buffers are halved.
    pub shrink: u32,
    /// What a CPU's row panel may take all the same, if its rows are wide.
    pub row_bytes: Option<usize>,
    /// Whether temporaries stay on a GPU.
    pub keeps_temporaries: bool,
    /// The most threads that get buffers. It changes no result.
    pub workers: usize,
}

impl Level {
    /// This leaves the smallest tiles there are.
    pub const MOST_SHRINK: u32 = 28;
}

/// The sizes of a job's tiles and buffers on one device.
pub trait Tiling: Any + Send + Sync {
    fn memory(&self) -> Memory;

    /// The budget that it suits: its memory, and what that should leave for other uses.
    fn budget(&self) -> Memory;

    fn chunking(&self, kernel: usize) -> Chunking;

    fn holds_temporary(&self, _number: usize) -> bool {
        false
    }
}

impl dyn Tiling {
    pub fn downcast<Own: Tiling>(&self) -> &Own {
        (self as &dyn Any).downcast_ref().expect("a queue gets the tilings of its own back end")
    }
}

/// One kernel, on some blocks of pairs.
pub struct Launch<'a, T> {
    pub number: usize,
    pub kernel: &'a KernelIr,
    pub csr: &'a BlockCsr,
    pub role: Role<'a, T>,
    pub job: &'a Job<'a, T>,
    pub pool: &'a Pool,
    /// Whether this is the thread that reports progress.
    pub is_caller: bool,
}

/// Runs launches in their order, in working memory that it keeps from call to call. Dropping it waits for them.
pub trait Queue: Enqueue<f32> + Enqueue<f64> + Send + Sync {
    /// Takes the device memory of a tiling.
    fn reserve(&mut self, _tiling: &dyn Tiling) -> Result<()> {
        Ok(())
    }

    /// The device memory that the tiling's source has asked for, once it is reserved.
    fn scratch(&self, _tiling: &dyn Tiling) -> Option<super::cuda::Scratch> {
        None
    }

    /// The bytes that it holds on the host beyond those of a tiling.
    fn excess(&self, tiling: &dyn Tiling) -> usize;

    /// Gives back what the caller's stream has lent. The device may still be working.
    fn end_call(&mut self, _monitor: &Monitor<'_>) -> Result<()> {
        Ok(())
    }
}

pub trait Enqueue<T> {
    /// Returns once the results that go to the host are there, with the bytes that it used on the host. The device may
    /// still be working on the others.
    fn enqueue(&mut self, tiling: &dyn Tiling, launch: Launch<'_, T>) -> Result<usize>;
}

/// A type that queues work in.
pub trait Real: Scalar {
    fn typed(queue: &mut dyn Queue) -> &mut dyn Enqueue<Self>;
}

impl Real for f32 {
    fn typed(queue: &mut dyn Queue) -> &mut dyn Enqueue<Self> {
        queue
    }
}

impl Real for f64 {
    fn typed(queue: &mut dyn Queue) -> &mut dyn Enqueue<Self> {
        queue
    }
}

/// The engine that a plan runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum EngineKind {
    /// Tiled CUDA, compiled by NVRTC.
    Cuda,
    /// C with vector types, compiled by the system's compiler.
    Native,
    /// The SIMD interpreter.
    Interpreter,
}

impl fmt::Display for EngineKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["cuda", "native", "interpreter"][*self as usize])
    }
}
