//! Pruning as a source of blocks for the executor.

use smallvec::SmallVec;

use super::costs::Rates;
use super::plan::PrunePlan;
use super::planner::Planner;
use crate::base::{Result, Scalar};
use crate::compiler::graph::Array;
use crate::compiler::interval::IntervalTape;
use crate::compiler::lower::KernelIr;
use crate::exec::{
    Backend, BlockCsr, BlockSource, Blocks, Bound, Data, Executor, Geometry, Job, Placement, Pool, Pruning,
    Settings, ShardPlan, SourceNeeds, Strides, Workload, cuda, strided,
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
            let rates = Rates::new(kernel, backend.speed(number, kernel));
            let copies = placement.holder.map_or(0, |_| copy_bytes(kernel, tape, geometry, placement));
            let pairs =
                (csr, geometry.batches(), [kernel.rows, kernel.columns].map(|axis| geometry.len(axis)));
            let budget = budget.saturating_sub(copies);
            let Some(plan) = PrunePlan::new(tape, pairs, (problem.pruning, rates), work.threads, budget)?
            else {
                continue;
            };
            needs.bytes = needs.bytes.max(plan.bytes + copies);
            needs.reserved_bytes = needs.reserved_bytes.max(plan.reserved_bytes + copies);
            needs.largest.reserve_exact(1);
            needs.largest.push((number, plan.largest()));
            needs.temporaries.extend(temporaries(tape));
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
        (pool, orders): (&Pool, &mut Orders),
        visit: &mut dyn FnMut(Blocks<'_>) -> Result<()>,
    ) -> Result<usize> {
        // A graph is replayed on other points than those that the host saw.
        let is_captured = job
            .variables
            .iter()
            .filter_map(|array| array.data.device())
            .any(|buffer| buffer.gpu().is_capturing());
        let Some((tape, plan)) = kernel.tape.as_ref().zip(self.of(number)).filter(|_| !is_captured) else {
            return visit(Blocks::whole(csr)).map(|()| 0);
        };
        let bound = |array| job.bound(array).expect("positions are not read");
        let mut copies = SmallVec::<[(Array, Vec<T>, Strides); 4]>::new();
        for array in tape.arrays().filter(|&array| array != Array::Position) {
            if let Bound { data: Data::Device(buffer), offset, shape, strides, .. } = bound(array) {
                let (values, strides) = cuda::download((buffer, *offset), shape, strides)?;
                copies.push((array, values, strides));
            }
        }
        let copied_bytes: usize = copies.iter().map(|(_, values, _)| size_of_val(&values[..])).sum();
        let on_host: SmallVec<[(Array, Bound<'_, T>); 4]> = (copies.iter_mut())
            .map(|(array, values, strides)| {
                let (data, strides) = (Data::Values(strided(&mut values[..])), std::mem::take(strides));
                (*array, Bound { data, offset: 0, strides, ..bound(*array).clone() })
            })
            .collect();
        let arrays =
            &|array| on_host.iter().find(|copy| copy.0 == array).map_or_else(|| bound(array), |copy| &copy.1);
        let planner = Planner { kernel, tape, plan, csr, geometry: &job.problem.geometry, arrays, pool };
        Ok(planner.run(orders, visit)? + orders.bytes() + copied_bytes)
    }
}

/// The planner works on the host, with copies of the variables that are on a device.
fn copy_bytes(kernel: &KernelIr, tape: &IntervalTape, geometry: &Geometry, placement: &Placement) -> usize {
    let is_on_device = |array| matches!(array, Array::Variable(id) if placement.on_host[id.0].is_none());
    let components = tape.components(is_on_device).into_iter().zip([None, kernel.rows, kernel.columns]);
    let values = components
        .fold(0usize, |sum, (count, axis)| sum.saturating_add(count.saturating_mul(geometry.points(axis))));
    values
        .saturating_mul(kernel.start.dtype.bytes())
        .saturating_add(tape.arrays().count() * 4 * size_of::<Bound<'_, f64>>() + cuda::DOWNLOAD_BYTES)
}

/// The pairs that a run would skip, in the kernels that need no result of another. It launches nothing.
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
            pruner.for_each((number, kernel, csr), job, (executor.pool, orders), &mut |blocks| {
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
