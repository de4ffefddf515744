//! What a device can do, as attributes and as checks on a launch.

use super::modules::Function;
use super::{Context, Driver, Handle};
use crate::machine::Geometry;
use crate::machine::lanes::WARP;
use crate::{Fault, FaultKind, Status};

const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
const MAX_THREADS: u32 = 1024;
const REGISTERS: u32 = 65_536;
/// The shared memory that a block may use without opting in to more.
pub const DEFAULT_SHARED: u32 = 48 << 10;

/// The limits of one multiprocessor.
struct Multiprocessor {
    threads: u32,
    blocks: u32,
    shared: u32,
    /// The shared memory that the system takes from each block.
    reserved_shared: u32,
}

impl Multiprocessor {
    fn of(arch: u32) -> Self {
        let (threads, blocks, shared_kib) = match arch {
            ..80 => (1024, 16, 64),
            80 => (2048, 32, 164),
            90..110 => (2048, 32, 228),
            81..=88 => (1536, 16, 100),
            _ => (1536, 24, 100),
        };
        Self {
            threads,
            blocks,
            shared: shared_kib << 10,
            reserved_shared: if arch < 80 { 0 } else { 1 << 10 },
        }
    }

    fn opt_in_shared(&self) -> u32 {
        self.shared - self.reserved_shared
    }
}

impl Driver {
    /// The value of a `CUdevice_attribute`. Features that the stand-in lacks read as zero.
    pub fn attribute(&self, attribute: u32) -> Result<u32, Status> {
        let (arch, multiprocessor) = (self.config.arch, Multiprocessor::of(self.config.arch));
        Ok(match attribute {
            1 => MAX_THREADS,
            2..=4 => MAX_BLOCK[attribute as usize - 2],
            5..=7 => MAX_GRID[attribute as usize - 5],
            8 => DEFAULT_SHARED,
            10 => WARP as u32,
            12 | 82 => REGISTERS,
            16 => self.config.multiprocessors,
            39 => multiprocessor.threads,
            // Unified addressing and memory pools.
            41 | 115 => 1,
            75 => arch / 10,
            76 => arch % 10,
            81 => multiprocessor.shared,
            97 => multiprocessor.opt_in_shared(),
            106 => multiprocessor.blocks,
            111 => multiprocessor.reserved_shared,
            0 | 149.. => return Err(Status::InvalidValue),
            _ => 0,
        })
    }
}

impl Function {
    fn static_shared(&self) -> u32 {
        self.kernel.shared.bytes as u32
    }

    fn thread_bound(&self) -> u32 {
        self.kernel.max_threads.map_or(MAX_THREADS, |bound| bound.min(MAX_THREADS))
    }

    /// How many threads fit in the register file, which is handed out eight registers and a warp at a time.
    fn threads_that_fit(&self) -> u32 {
        REGISTERS / (self.registers.max(1).next_multiple_of(8) * WARP as u32) * WARP as u32
    }

    pub(super) fn check(&self, geometry: &Geometry) -> Result<(), (Status, Fault)> {
        let within =
            |extents: [u32; 3], max: [u32; 3]| extents.iter().zip(max).all(|(n, max)| (1..=max).contains(n));
        let Geometry { grid, block, dynamic_shared_bytes: shared } = *geometry;
        let (threads, mut status) = (geometry.threads(), Status::InvalidValue);
        let detail = if !within(grid, MAX_GRID) {
            format!("the grid {grid:?} is empty or above {MAX_GRID:?}")
        } else if !within(block, MAX_BLOCK) {
            format!("the block {block:?} is empty or above {MAX_BLOCK:?}")
        } else if threads > self.thread_bound().into() {
            format!("{threads} threads in a block, where the bound is {}", self.thread_bound())
        } else if shared > self.max_dynamic_shared {
            format!("{shared} bytes of dynamic shared memory, where {} are allowed", self.max_dynamic_shared)
        } else if threads > self.threads_that_fit().into() {
            status = Status::LaunchOutOfResources;
            format!("{threads} threads of {} registers, where a block has {REGISTERS}", self.registers)
        } else {
            return Ok(());
        };
        Err((
            status,
            FaultKind::LaunchLimit.because(detail).at(format_args!("kernel `{}`", self.kernel.name)),
        ))
    }
}

impl Context<'_> {
    /// The value of a `CUfunction_attribute`.
    pub fn function_attribute(&self, function: Handle, attribute: u32) -> Result<u32, Status> {
        let function = self.function_at(function)?;
        Ok(match attribute {
            0 => function.thread_bound().min(function.threads_that_fit()),
            1 => function.static_shared(),
            3 => function.kernel.local.bytes as u32,
            4 => function.registers,
            5 | 6 => self.driver.config.arch,
            8 => function.max_dynamic_shared,
            2 | 7 | 9..16 => 0,
            _ => return Err(Status::InvalidValue),
        })
    }

    pub fn set_function_attribute(&self, function: Handle, attribute: u32, value: i32) -> Result<(), Status> {
        const MAX_DYNAMIC_SHARED: u32 = 8;
        const PREFERRED_CARVEOUT: u32 = 9;
        let limit = Multiprocessor::of(self.driver.config.arch).opt_in_shared();
        self.with_resources(|owned| {
            let function = owned.functions.get_mut(&function).ok_or(Status::InvalidHandle)?;
            match (attribute, u32::try_from(value)) {
                (MAX_DYNAMIC_SHARED, Ok(bytes)) if bytes + function.static_shared() <= limit => {
                    function.max_dynamic_shared = bytes;
                    Ok(())
                }
                (PREFERRED_CARVEOUT, _) => Ok(()),
                _ => Err(Status::InvalidValue),
            }
        })
    }

    /// How many blocks a multiprocessor can hold at once.
    pub fn occupancy(&self, function: Handle, threads: i32, dynamic_shared: usize) -> Result<u32, Status> {
        let (function, limits) = (self.function_at(function)?, Multiprocessor::of(self.driver.config.arch));
        let threads = u32::try_from(threads).ok().filter(|&n| n > 0).ok_or(Status::InvalidValue)?;
        if threads > function.thread_bound() || dynamic_shared > function.max_dynamic_shared as usize {
            return Ok(0);
        }
        let shared = function.static_shared() + dynamic_shared as u32 + limits.reserved_shared;
        let by_threads =
            limits.threads.min(function.threads_that_fit()) / threads.next_multiple_of(WARP as u32);
        Ok(by_threads.min(limits.shared / shared.max(1)).min(limits.blocks))
    }
}
