//! The account of what a solver costs.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use crate::api::{EngineKind, Report};
use crate::base::lock;
use crate::exec::{Allocator, Memory};

/// What a solver has cost.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Costs {
    engine: EngineKind,
    kernels_compiled: usize,
    compile_seconds: f64,
    planned_bytes: usize,
    planned_host_bytes: usize,
    peak_bytes: usize,
    pairs_evaluated: u64,
}

impl Costs {
    /// The engine that evaluates the kernel.
    pub fn engine(&self) -> EngineKind {
        self.engine
    }

    /// The kernels that had to be compiled: 0 if the cache had them all.
    pub fn kernels_compiled(&self) -> usize {
        self.kernels_compiled
    }

    /// The time spent compiling and loading kernels.
    pub fn compile_seconds(&self) -> f64 {
        self.compile_seconds
    }

    /// The working memory that was planned, on the host or on a GPU, whichever has most.
    pub fn planned_bytes(&self) -> usize {
        self.planned_bytes
    }

    /// The same for the memory that has been used so far.
    pub fn peak_bytes(&self) -> usize {
        self.peak_bytes
    }

    /// The working memory that was planned on the host.
    pub fn planned_host_bytes(&self) -> usize {
        self.planned_host_bytes
    }

    /// The pairs on which this process has evaluated the kernel, in the latest call.
    pub fn pairs_evaluated(&self) -> u64 {
        self.pairs_evaluated
    }
}

/// What a solver's parts count as they go. Its clones count together.
#[derive(Clone, Default)]
pub struct Meter {
    pub allocator: Allocator,
    pairs: Arc<AtomicU64>,
    loaded: Arc<Mutex<Loaded>>,
}

#[derive(Clone, Copy, Default)]
struct Loaded {
    engine: Option<EngineKind>,
    kernels_compiled: usize,
    compile_seconds: f64,
}

impl Meter {
    pub fn add_pairs(&self, pairs: u64) {
        self.pairs.fetch_add(pairs, Relaxed);
    }

    pub fn add_compiled(&self, kernels: usize, seconds: f64) {
        let loaded = &mut *lock(&self.loaded);
        loaded.kernels_compiled += kernels;
        loaded.compile_seconds += seconds;
    }

    pub fn add_plan(&self, engine: EngineKind, report: &Report) {
        lock(&self.loaded).engine = Some(engine);
        self.add_compiled(report.kernels_compiled(), report.compile_seconds());
    }
}

#[derive(Clone, Default)]
pub struct Account {
    pub meter: Meter,
    pub planned: Memory,
}

impl Account {
    pub fn start_call(&self) {
        self.meter.pairs.store(0, Relaxed);
    }

    pub fn costs(&self) -> Costs {
        let Loaded { engine, kernels_compiled, compile_seconds } = *lock(&self.meter.loaded);
        Costs {
            engine: engine.unwrap_or(EngineKind::Native),
            kernels_compiled,
            compile_seconds,
            planned_bytes: self.planned.largest(),
            planned_host_bytes: self.planned.host,
            peak_bytes: self.meter.allocator.count().peak.largest(),
            pairs_evaluated: self.meter.pairs.load(Relaxed),
        }
    }
}
