//! Chooses a plan's slabs, and fits each kind of them into its memory.

use super::far::FarPlan;
use crate::api::binding::Binding;
use crate::api::slabs::{Slab, Slabs};
use crate::api::{Engine, Float, Reduction, ShardPlan, summed};
use crate::base::{Axis, Result};
use crate::compiler::separable::Obstacle;
use crate::exec::{
    BlockCsr, Budget, EngineKind, Executor, Fit, Kept, Memory, Placement, Problem, Settings, fit,
};

/// What grows with a slab, at most, on a CPU and on a GPU. Each slab is then still a large job.
const SLAB_BYTES: [usize; 2] = [16 << 20, 256 << 20];
/// For the views of a slab's arrays, and for sorting each of its ranges.
const SLAB_LISTS: [usize; 2] = [4 << 10, 256];

pub struct Sizing {
    pub slabs: Slabs,
    /// Of the latest slab.
    pub problem: Problem,
    pub shards: ShardPlan,
    /// The most that any slab takes.
    pub largest: Memory,
    /// Of this process, in all the slabs.
    pub pairs: u64,
}

pub struct Sizer<'a, 'b, T> {
    pub engine: &'a Engine,
    pub executor: Executor<'a>,
    pub binding: &'a Binding<'b, T>,
    pub kept: &'a Kept,
    pub settings: Settings,
}

impl<T: Float> Sizer<'_, '_, T> {
    /// Takes the largest slabs that leave half of the budget to the rest, or else any that fit.
    pub fn choose(&self, rows: Option<Axis>, placement: &Placement) -> Result<Sizing> {
        let Executor { executable, communicator, budget, .. } = self.executor;
        let (most, half) = (SLAB_BYTES[usize::from(executable.kind == EngineKind::Cuda)], budget.bytes() / 2);
        let sizes = || std::iter::successors(Some(most), |&bytes| (bytes > 0).then_some(bytes / 4));
        let sizes = sizes().filter(|&bytes| bytes <= half).chain(sizes().filter(|&bytes| bytes > half));
        let (within, mut last) =
            (|bytes| Slabs::within(bytes, &executable.program, self.binding, rows), None);
        // Ranks must all choose alike.
        let plans = (sizes.take(if communicator.size() > 1 { 1 } else { usize::MAX }))
            .filter(|&bytes| last.replace(bytes).is_none_or(|last| within(last) != within(bytes)))
            .map(|bytes| self.size(within(bytes), placement));
        let Fit { plan, memory, .. } = fit(&self.executor.everywhere(budget.bytes()), None, plans)?;
        budget.check(&memory).map(|()| plan)
    }

    /// The far field for the slabs of a sizing, in what their sums leave of the budget.
    pub fn far(
        &self,
        reduction: &Reduction,
        sizing: &Sizing,
        placement: &Placement,
    ) -> std::result::Result<FarPlan, Obstacle> {
        let Executor { executable, budget, .. } = self.executor;
        let extra = if budget == Budget::Free { 0 } else { sizing.shards.request.extra_bytes };
        let job = (self.binding, &sizing.slabs.get(0).geometry(&self.binding.geometry), placement);
        FarPlan::new(
            (self.engine, executable),
            (reduction, self.settings),
            job,
            budget.bytes().saturating_sub(extra),
        )
    }

    pub fn problem(&self, slabs: &Slabs, slab: &Slab) -> Problem {
        let kept = slabs.cuts_rows().then(|| slab.kept(self.kept));
        let (program, geometry) = (&self.executor.executable.program, slab.geometry(&self.binding.geometry));
        Problem::new(program, geometry, kept.as_ref().unwrap_or(self.kept), self.settings)
    }

    /// A problem for each kind of slab, with how many there are like it.
    fn kinds(&self, slabs: &Slabs) -> impl Iterator<Item = (Problem, usize)> {
        let kinds = slabs.kinds(*self.kept != Kept::All).into_iter();
        kinds.map(|(number, like)| (self.problem(slabs, &slabs.get(number)), like))
    }

    /// What the ranges and blocks take, and summing gradients.
    fn extra_bytes(&self, slabs: &Slabs) -> usize {
        let Binding { geometry, ranges, blocks, .. } = self.binding;
        let mut bytes = ranges.map_or(0, size_of_val) + blocks.map_or(0, size_of_val);
        if slabs.count() > 1 {
            // The block CSRs of one slab are made while those of the last are held.
            let rectangles = if let Kept::Rectangles(rectangles) = self.kept { rectangles.len() } else { 0 };
            let csrs = self.kinds(slabs).map(|(problem, _)| problem.csrs.iter().map(BlockCsr::bytes).sum());
            bytes += SLAB_LISTS[0] + SLAB_LISTS[1] * rectangles + 2 * csrs.max().unwrap_or(0);
        }
        let sums = self
            .binding
            .gradients()
            .filter(|gradient| slabs.overlap(gradient, geometry))
            .map(|gradient| summed::bytes(gradient, &slabs.get(0), geometry));
        sums.fold(bytes, usize::saturating_add)
    }

    fn size(&self, slabs: Slabs, placement: &Placement) -> Result<(Sizing, Memory)> {
        let is_own = matches!(self.executor.budget, Budget::Part(_));
        let idle = || if is_own { Memory::default() } else { self.engine.idle_memory() };
        let (extra_bytes, mut first, mut pairs, mut largest) =
            (self.extra_bytes(&slabs), None, 0_u64, Memory::default());
        for (problem, like) in self.kinds(&slabs) {
            let shards = self.executor.plan(&problem, (placement.clone(), extra_bytes), usize::MAX, &idle)?;
            pairs = pairs.saturating_add(self.executor.pairs(&shards, &problem).saturating_mul(like as u64));
            largest = largest.max(&shards.memory);
            first.get_or_insert((problem, shards));
        }
        let (problem, shards) = first.expect("a job has a slab");
        Ok((Sizing { slabs, problem, shards, largest: largest.clone(), pairs }, largest))
    }
}
