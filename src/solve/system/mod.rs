//! The one solver of (K + D)·α = y, for a diagonal D. Its vectors are in `f64`, whatever the products are in.

mod low_rank;
mod operator;
mod preconditioner;
mod resident;
mod whitening;

pub use operator::{Diagonal, Shifted};
pub use preconditioner::{LowRankVecchia, Sizes};

use super::status::Watch;
use crate::api::Engine;
use crate::base::Result;
use crate::exec::{Allocator, Memory};
use crate::linalg::cg::{CgState, Rule, System};
use crate::linalg::{LinearOperator, Outcome, Stop, Vectors, minres};

/// One solve, or several that count their iterations together.
pub struct Krylov<'p, 'a> {
    pub engine: &'p Engine,
    pub watch: &'p Watch,
    pub preconditioner: Option<&'p mut LowRankVecchia<'a>>,
    pub rule: Rule,
    pub iterations: usize,
}

impl Krylov<'_, '_> {
    /// With what MINRES takes.
    pub fn memory(vectors: &Vectors, rows: usize, columns: usize) -> Memory {
        CgState::<f64>::memory(vectors, rows, columns)
            + minres::memory(vectors, rows, columns)
            + Memory::of::<f64>(&[rows, columns])
    }

    fn run(
        &mut self,
        operator: &mut dyn LinearOperator<f64>,
        solve: impl FnOnce(&mut System<'_, f64>, Rule) -> Result<Outcome>,
    ) -> Result<Outcome> {
        let (watch, before, most) = (self.watch, self.iterations, self.rule.max_iterations);
        let report = &|done, residual| watch.iteration(before + done, most, Some(residual));
        let preconditioner = self.preconditioner.as_deref_mut().map(|own| own as _);
        let system = &mut System { operator, preconditioner, ranks: self.engine.ranks(), report };
        let outcome = solve(system, Rule { max_iterations: most - before, ..self.rule })?;
        self.iterations += outcome.iterations;
        Ok(Outcome { iterations: self.iterations, ..outcome })
    }

    /// Conjugate gradients from zero.
    pub fn start(
        &mut self,
        operator: &mut dyn LinearOperator<f64>,
        state: &mut CgState<f64>,
    ) -> Result<Outcome> {
        self.run(operator, |system, rule| state.solve(system, rule))
    }

    /// The same from the solution that is there.
    pub fn resume(
        &mut self,
        operator: &mut dyn LinearOperator<f64>,
        state: &mut CgState<f64>,
    ) -> Result<Outcome> {
        self.run(operator, |system, rule| state.resume(system, rule))
    }

    /// If conjugate gradients has found the system not to be positive definite, MINRES tries, and the better answer stays.
    pub fn finish(
        &mut self,
        allocator: &Allocator,
        operator: &mut dyn LinearOperator<f64>,
        state: &mut CgState<f64>,
        outcome: Outcome,
    ) -> Result<Outcome> {
        if outcome.stop != Stop::Singular {
            return Ok(outcome);
        }
        let mut kept = allocator.zeros(&state.solution.shape, "the solver's vectors")?;
        kept.copy_from_slice(&state.solution);
        let second = self.run(operator, |system, rule| minres::solve(allocator, state, system, rule))?;
        if second.residual <= outcome.residual {
            return Ok(second);
        }
        state.solution = kept;
        Ok(Outcome { iterations: second.iterations, ..outcome })
    }
}
