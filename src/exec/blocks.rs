//! Where the executor gets the pairs to visit.

use super::cuda::{LoadUtilities, Scratch};
use super::{Backend, BlockCsr, Job, Permutation, Pool, Workload};
use crate::base::{Result, Scalar};
use crate::compiler::lower::KernelIr;

/// Some rows of a kernel, with all the pairs that they need.
pub struct Blocks<'a> {
    pub csr: &'a BlockCsr,
    /// With one, the block CSR's rows and columns are places in it.
    pub permutation: Option<Permutation<'a>>,
    /// The pairs that these rows skip.
    pub skipped: u64,
}

impl<'a> Blocks<'a> {
    pub fn whole(csr: &'a BlockCsr) -> Self {
        Self { csr, permutation: None, skipped: 0 }
    }
}

/// What a source asks of the host and of its device.
#[derive(Default)]
pub struct SourceNeeds {
    pub bytes: usize,
    /// The part of that which stays in its cache.
    pub cached_bytes: usize,
    /// What the back end must leave. It does not depend on the number of threads.
    pub reserved_bytes: usize,
    pub device_bytes: usize,
    /// For each kernel whose points it may permute, a block CSR that is as large as any that it gives.
    pub largest: Vec<(usize, BlockCsr)>,
    /// The temporaries that it must read on the host.
    pub temporaries: Vec<usize>,
}

/// What a source works with.
pub struct Resources<'a, Cache> {
    pub pool: &'a Pool,
    pub cache: &'a mut Cache,
    /// If it has asked for device memory.
    pub scratch: Option<Scratch>,
    pub loader: &'a dyn LoadUtilities,
}

/// Gives one device its blocks. The default one gives all the pairs, or all that the ranges keep, and needs nothing.
pub trait BlockSource: Default + Sync {
    /// What it keeps from call to call.
    type Cache: Default + Send;

    fn plan(backend: &dyn Backend, work: &Workload<'_>, budget: usize) -> Result<Self>;

    fn needs(&self) -> &SourceNeeds;

    fn cached_bytes(cache: &Self::Cache) -> usize;

    /// Gives each row of a kernel's block CSR to `visit` once. Returns the bytes that it used on the host.
    fn for_each<T: Scalar>(
        &self,
        kernel: (usize, &KernelIr, &BlockCsr),
        job: &Job<'_, T>,
        resources: Resources<'_, Self::Cache>,
        visit: &mut dyn FnMut(Blocks<'_>) -> Result<()>,
    ) -> Result<usize>;
}
