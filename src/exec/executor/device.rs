//! One device's part of a job, and the choice of its tiling and its source of blocks.

use super::Placement;
use super::shard_axis::ShardAxis;
use crate::base::Result;
use crate::compiler::lower::{KernelIr, Program};
use crate::exec::{Backend, BlockCsr, BlockSource, Level, Memory, Problem, Shard, SourceNeeds, Tiling, fit};

/// What one device is to do.
pub struct Workload<'a> {
    pub program: &'a Program,
    pub problem: &'a Problem,
    pub placement: &'a Placement,
    pub threads: usize,
    pub(super) shard_axes: &'a [ShardAxis],
    /// For each kernel, unless it works alone.
    pub(super) shards: &'a [(Shard, BlockCsr)],
}

impl<'a> Workload<'a> {
    /// Whether a kernel's states are merged with those of other devices.
    pub fn merges(&self, kernel: usize) -> bool {
        self.shard_axes[kernel] == ShardAxis::Columns
    }

    /// Each kernel with its pairs, and with whether it [`merges`](Self::merges).
    pub fn kernels(&self) -> impl Iterator<Item = (&'a KernelIr, &'a BlockCsr, bool)> {
        self.program.kernels.iter().zip(&self.problem.csrs).enumerate().map(|(number, (kernel, whole))| {
            (kernel, self.shards.get(number).map_or(whole, |(_, csr)| csr), self.merges(number))
        })
    }

    /// Takes the least memory there is if the budget is too small. On the host, it is one of `devices` that have equal parts of
    /// what the `common` bytes leave. Those depend on the temporaries that a tiling holds.
    ///
    /// The tiles are chosen for one thread, and the threads last, so that those change no result.
    pub(super) fn plan<S: BlockSource>(
        &self,
        backend: &dyn Backend,
        budget: &Memory,
        common: &dyn Fn(&dyn Tiling) -> usize,
        devices: usize,
    ) -> Result<(Box<dyn Tiling>, S)> {
        let search = |levels: &mut dyn Iterator<Item = Level>,
                      needs: &SourceNeeds,
                      takes: fn(&dyn Tiling) -> Memory| {
            let tile = |level| {
                let tiling = backend.tile(self, needs, level);
                let mut memory = takes(&*tiling) + Memory::host(needs.reserved_bytes);
                memory.host = memory.host.saturating_mul(devices).saturating_add(common(&*tiling));
                Ok(((level, tiling), memory))
            };
            fit(budget, None, levels.map(tile))
        };
        let is_gpu = backend.place().is_some();
        let may_keep = is_gpu && self.shards.is_empty() && !self.program.temporaries.is_empty();
        let workers = if budget.host == usize::MAX { self.threads } else { 1 };
        let mut levels = [true, false][usize::from(!may_keep)..].iter().flat_map(|&keeps_temporaries| {
            (0..=Level::MOST_SHRINK).map(move |shrink| Level {
                shrink,
                row_bytes: None,
                keeps_temporaries,
                workers,
            })
        });
        let (all_levels, dense) = (levels.clone(), S::default());
        let (mut level, mut tiling) = search(&mut levels, dense.needs(), |tiling| tiling.budget())?.plan;
        let own_bytes = budget.host.saturating_sub(common(&*tiling)) / devices;
        if level.shrink > 0 && !is_gpu {
            let mut shares =
                (1..32).rev().map(|share| Level { row_bytes: Some(own_bytes / 32 * share), ..level });
            let widened = search(&mut shares, dense.needs(), |tiling| tiling.budget())?;
            (level, tiling) = if widened.fits { widened.plan } else { (level, tiling) };
        }

        // A CPU keeps the tiles of a dense run, which is what a job may turn out to be. A GPU needs little of the host.
        let left = own_bytes.saturating_sub(if is_gpu { 0 } else { tiling.memory().host });
        let source = S::plan(backend, self, left - left / 4)?;
        let threads = (1..=self.threads).rev().map(|workers| Level { workers, ..level });
        if source.needs().bytes > 0 {
            let mut levels = all_levels.filter(|_| is_gpu).chain(threads.clone().filter(|_| !is_gpu));
            let beside = search(&mut levels, source.needs(), |tiling| tiling.memory())?;
            if beside.fits {
                return Ok((beside.plan.1, source));
            }
        }
        if workers < self.threads && !is_gpu {
            tiling = search(&mut threads.clone(), dense.needs(), |tiling| tiling.memory())?.plan.1;
        }
        Ok((tiling, dense))
    }
}
