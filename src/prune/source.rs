//! Pruning as a source of blocks for the executor.

use std::sync::Arc;

use super::costs::Rates;
use super::plan::PrunePlan;
use super::planner::Planner;
use crate::base::{Result, Scalar};
use crate::compiler::graph::Array;
use crate::compiler::interval::IntervalTape;
use crate::compiler::lower::KernelIr;
use crate::exec::cuda::{PointLists, Scratch};
use crate::exec::{
    Allocator, Backend, BlockCsr, BlockSource, Blocks, Executor, Job, Pruning, Resources, Settings,
    ShardPlan, SourceNeeds, Workload,
};
use crate::spatial::Orders;

/// How one device prunes each kernel.
#[derive(Default)]
pub struct Pruner {
    /// Empty if no kernel is pruned.
    kernels: Vec<Option<PrunePlan>>,
    needs: SourceNeeds,
}

impl Pruner {
    fn of(&self, kernel: usize) -> Option<&PrunePlan> {
        self.kernels.get(kernel)?.as_ref()
    }
}

impl BlockSource for Pruner {
    type Cache = Orders;

    fn plan(backend: &dyn Backend, work: &Workload<'_>, budget: usize) -> Result<Self> {
        let (&Workload { problem, placement, .. }, mut all) = (work, Self::default());
        let (geometry, Self { kernels, needs }) = (&problem.geometry, &mut all);
        for (number, (kernel, csr, merges)) in work.kernels().enumerate() {
            let Some(tape) = kernel.tape.as_ref().filter(|tape| !merges || tape.can_shard_columns()) else {
                continue;
            };
            let is_streamed = |array, axis: Option<_>| match array {
                Array::Variable(id) => placement.on_host[id.0].is_some_and(|varies| varies.axis() == axis),
                _ => false,
            };
            let has_device_arrays = placement.holder.is_some();
            let on_device = [kernel.rows, kernel.columns]
                .map(|axis| has_device_arrays && !tape.arrays().any(|array| is_streamed(array, axis)));
            let rates = Rates::new(kernel, backend.speed(number, kernel), on_device);
            let pairs =
                (csr, geometry.batches(), [kernel.rows, kernel.columns].map(|axis| geometry.len(axis)));

            let Some(plan) = PrunePlan::new(
                tape,
                pairs,
                (problem.pruning, rates),
                [has_device_arrays, merges, backend.place().is_none()],
                work.threads,
                budget,
            )?
            else {
                continue;
            };
            needs.bytes = needs.bytes.max(plan.bytes);
            needs.reserved_bytes = needs.reserved_bytes.max(plan.reserved_bytes);
            needs.device_bytes = needs.device_bytes.max(plan.lists.map_or(0, |lists| lists.device_bytes()));
            needs.largest.reserve_exact(1);
            needs.largest.push((number, plan.largest()));
            needs.temporaries.extend(temporaries(tape).filter(|_| !has_device_arrays));
            kernels.resize(number, None);
            kernels.push(Some(plan));
        }
        // The kernels share the kept orders.
        let kept = kernels.iter().flatten().map(|plan| plan.kept).min().unwrap_or(0);
        kernels.iter_mut().flatten().for_each(|plan| plan.kept = kept);
        let lists = kernels.capacity() * size_of::<Option<PrunePlan>>()
            + size_of_val(&needs.largest[..])
            + needs.temporaries.capacity() * size_of::<usize>();
        needs.cached_bytes = kept * size_of::<u32>();
        needs.bytes += needs.cached_bytes + lists;
        needs.reserved_bytes += lists;
        Ok(all)
    }

    fn needs(&self) -> &SourceNeeds {
        &self.needs
    }

    fn cached_bytes(orders: &Orders) -> usize {
        orders.bytes()
    }

    fn for_each<T: Scalar>(
        &self,
        (number, kernel, csr): (usize, &KernelIr, &BlockCsr),
        job: &Job<'_, T>,
        Resources { pool, cache: orders, scratch, loader }: Resources<'_, Orders>,
        visit: &mut dyn FnMut(Blocks<'_>) -> Result<()>,
    ) -> Result<usize> {
        // A graph is replayed on other points than those that the host saw.
        let is_captured =
            scratch.as_ref().is_some_and(|scratch| scratch.buffer.device().gpu().is_capturing());
        let Some((tape, plan)) = kernel.tape.as_ref().zip(self.of(number)).filter(|_| !is_captured) else {
            return visit(Blocks::whole(csr)).map(|()| 0);
        };
        let address = &|array| match array {
            Array::Temporary(number) => *scratch.as_ref()?.temporaries.get(number)?,
            _ => job.bound(array)?.device_address(),
        };
        let lists =
            scratch.as_ref().zip(plan.lists).map(|(scratch, sizes)| PointLists::new(scratch, sizes, loader));
        let planner = Planner { kernel, tape, plan, csr, job, address, lists: lists.as_ref(), pool };
        Ok(planner.run(orders, visit)? + orders.bytes())
    }
}

/// The pairs that a run would skip, in the kernels that need no result of another. It visits none.
pub fn skipped<T: Scalar>(
    executor: Executor<'_>,
    shards: &ShardPlan<Pruner>,
    job: &Job<'_, T>,
) -> Result<u64> {
    let (mut skipped, orders) = (0, &mut Orders::default());
    for (number, kernel) in
        executor.executable.program.kernels.iter().enumerate().filter(|(_, kernel)| !waits(kernel))
    {
        for (pruner, csr) in shards.sources(number) {
            let csr = csr.unwrap_or(&job.problem.csrs[number]);
            let gpu = shards
                .request
                .placement
                .holder
                .and_then(|holder| executor.executable.backends[holder].place());
            let buffer =
                gpu.map(|gpu| Allocator::default().workspace(gpu, pruner.needs.device_bytes)).transpose()?;
            let scratch = buffer.map(|buffer| Scratch {
                buffer: Arc::new(buffer),
                offset: 0,
                temporaries: Default::default(),
            });
            let resources =
                Resources { pool: executor.pool, cache: &mut *orders, scratch, loader: executor.loader };
            pruner.for_each((number, kernel, csr), job, resources, &mut |blocks| {
                skipped += blocks.skipped;
                Ok(())
            })?;
        }
    }
    Ok(skipped)
}

fn temporaries(tape: &IntervalTape) -> impl Iterator<Item = usize> {
    tape.arrays().filter_map(|array| if let Array::Temporary(number) = array { Some(number) } else { None })
}

/// Whether a kernel's bounds need the result of an earlier one.
fn waits(kernel: &KernelIr) -> bool {
    kernel.tape.iter().flat_map(temporaries).next().is_some()
}

/// Says for a person whether a kernel over pairs may be pruned.
pub fn describe(
    shards: &ShardPlan<Pruner>,
    number: usize,
    kernel: &KernelIr,
    settings: Settings,
) -> Option<String> {
    kernel.rows.and(kernel.columns).filter(|_| kernel.support.is_none())?;
    let Some(plan) = shards.sources(number).find_map(|(pruner, _)| pruner.of(number)) else {
        return Some(format!(
            "not pruned: {}",
            match (settings.pruning, &kernel.tape) {
                (Pruning::Never, _) => "pruning is off",
                (_, None) => "its terms cannot be bounded over tiles",
                _ => "the job or its memory budget is too small",
            }
        ));
    };
    let how = match settings.tolerance {
        0.0 => "exactly".into(),
        tolerance => format!("to a tolerance of {tolerance:e}"),
    };
    let when = if settings.pruning == Pruning::Auto { " where that pays" } else { "" };
    let late = if waits(kernel) { "; its share is known only after a run" } else { "" };
    Some(format!("pruned {how}{when}, in tiles of {} columns{late}", plan.tile))
}
