//! A reduction that each iteration runs on a GPU's arrays.

use crate::api::{Args, Destination, Float, Reduction};
use crate::base::Result;
use crate::exec::Pruning;
use crate::solve::planner::{Metered, Planner};

/// With fewer pairs, a dense pass takes a GPU no longer than the host takes to choose the pairs.
const PRUNED_PAIRS: u64 = 1 << 33;

/// Pruning needs the host in every run. So only a large job tries it, and only while it skips most of the pairs.
pub struct Repeated<T> {
    dense: Metered<T>,
    pruned: Option<Metered<T>>,
    pairs: u64,
    prunes: bool,
}

impl<T: Float> Repeated<T> {
    /// `lens` are N and M.
    pub fn new(
        planner: &mut Planner<'_>,
        reduction: &Reduction,
        args: &Args<'_, T>,
        lens: [usize; 2],
    ) -> Result<Self> {
        let (engine, pairs) = (planner.engine, (lens[0] as u64).saturating_mul(lens[1] as u64));
        let dense = planner.plan(engine, &reduction.clone().pruning(Pruning::Never), args)?;
        let may_prune = pairs >= PRUNED_PAIRS && reduction.settings().pruning != Pruning::Never;
        let pruned = may_prune.then(|| planner.plan(engine, reduction, args)).transpose()?;
        Ok(Self { dense, pruned, pairs, prunes: true })
    }

    /// Has the next run try pruning again, since the kernel has narrowed.
    pub fn retry_pruning(&mut self) {
        self.prunes = true;
    }

    pub fn evaluate(&mut self, args: &Args<'_, T>, out: Destination<'_, T>) -> Result<()> {
        let Some(pruned) = self.pruned.as_mut().filter(|_| self.prunes) else {
            return self.dense.evaluate(args, out);
        };
        pruned.evaluate(args, out)?;
        self.prunes = pruned.plan.report().pairs_evaluated() < self.pairs / 2;
        Ok(())
    }
}
