//! Fits a job into its budget and into the memory that is free, and again into less if a GPU runs out.

use super::plan::Request;
use super::{Executor, Placement, ShardPlan, Workspace};
use crate::base::{Result, bad_input};
use crate::exec::{BlockSource, Memory, Problem, system};

/// The most memory for the states of all parts, where columns are shared.
const MEETING_BYTES: usize = 64 << 20;

/// How much a plan may take in each place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Budget {
    /// A share of what is free.
    Free,
    /// A job that needs more is refused.
    Stated(usize),
    /// Part of a budget that the caller manages. A job that needs more takes the least that it can.
    Part(usize),
}

impl Budget {
    pub fn bytes(self) -> usize {
        match self {
            Self::Free => usize::MAX,
            Self::Stated(bytes) | Self::Part(bytes) => bytes,
        }
    }

    /// A plan that does not fit has the least memory that its job can.
    pub fn check(self, planned: &Memory) -> Result<()> {
        match (self, planned.largest()) {
            (Self::Stated(budget), least) if budget < least => {
                Err(bad_input!("a memory budget of {budget} bytes is too small for this job")
                    .advise(format!("the smallest that works is {least} bytes")))
            }
            _ => Ok(()),
        }
    }
}

impl Executor<'_> {
    /// This many bytes on the host and on each device.
    pub fn everywhere(&self, bytes: usize) -> Memory {
        self.executable
            .backends
            .iter()
            .fold(Memory::host(bytes), |all, backend| all.with(backend.place(), bytes))
    }

    /// Plans for at most `most` bytes of the budget, or else for the least that the job can take: see [`Budget::check`]. `held`
    /// gives the device memory that the job could take over.
    pub fn plan<S: BlockSource>(
        &self,
        problem: &Problem,
        (placement, extra_bytes): (Placement, usize),
        most: usize,
        held: &dyn Fn() -> Memory,
    ) -> Result<ShardPlan<S>> {
        let stated = self.budget.bytes();
        let (budget, meeting) = (self.everywhere(most.min(stated)), MEETING_BYTES.min(stated / 4));
        let mut plan = ShardPlan::new(self, problem, Request { placement, extra_bytes, budget, meeting })?;
        if plan.memory.largest() > stated {
            plan = ShardPlan::new(self, problem, Request { meeting: 0, ..plan.request })?;
        }

        // A stated budget gives way only to memory that is not there, so that it gives the same bits every time.
        let mut tighter = None;
        for place in
            self.executable.backends.iter().filter_map(|backend| backend.place()).map(Some).chain([None])
        {
            let bytes = plan.memory.on(place);
            let free = match place {
                // Only its own allocator knows what a library has cached.
                Some(gpu) if bytes > held().on(place) && !gpu.has_stream_allocator() => {
                    gpu.memory()?.0.saturating_add(held().on(place))
                }
                None if system::is_worth_asking(bytes) => system::host_free(),
                _ => continue,
            };
            if bytes > if self.budget == Budget::Free { system::share(place, free) } else { free } {
                tighter = Some(
                    tighter.unwrap_or(plan.request.budget.clone()).with(place, system::share(place, free)),
                );
            }
        }
        if let Some(budget) = tighter.filter(|_| self.budget.check(&plan.memory).is_ok()) {
            plan = ShardPlan::new(self, problem, Request { budget, ..plan.request })?;
            system::check_host_has(plan.memory.host, "the smallest workspace for this job")?;
        }
        Ok(plan)
    }

    /// Opens the workspace. What earlier jobs left in it goes if it would `hold` more on the host.
    ///
    /// Where a GPU is out of memory, the caller's idle workspaces go first, then the tiles shrink, and last the caller's other
    /// kernels go. Its two functions say whether they freed anything.
    pub fn open<S: BlockSource>(
        &self,
        (problem, plan): (&Problem, &mut ShardPlan<S>),
        (workspace, hold): (&mut Workspace<S>, usize),
        [free_workspaces, free_kernels]: [&dyn Fn() -> bool; 2],
    ) -> Result<()> {
        while let Err((place, error)) = workspace.open(self, plan, hold) {
            if !error.is_out_of_memory() {
                return Err(error);
            } else if free_workspaces() {
                continue;
            }
            let budget = plan.request.budget.clone().with(place, plan.memory.on(place) / 2);
            let smaller = ShardPlan::new(self, problem, Request { budget, ..plan.request.clone() })?;
            if smaller.memory.on(place) < plan.memory.on(place) && self.budget.check(&smaller.memory).is_ok()
            {
                tracing::info!("{error}: trying with {} bytes", smaller.memory.on(place));
                *plan = smaller;
            } else if !free_kernels() {
                return Err(error);
            }
        }
        Ok(())
    }
}
