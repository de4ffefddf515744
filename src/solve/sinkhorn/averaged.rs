//! Sinkhorn's updates of both potentials at once, each averaged with its old value (Feydy and others, 2019).
//!
//! They converge in a few steps between a cloud and itself. Between two clouds they are the fixed schedule.

use super::cost::Tuning;
use super::measure::Measure;
use super::problem::{Problem, Setup, Solution};
use crate::base::Result;
use crate::linalg::{Outcome, Stop};
use crate::solve::status::Watch;

/// With a positive definite kernel, a step of θ leaves 1 - θ·(1 + μ) of the error, for a μ from 0 to 1. So these two, in turn,
/// leave less than a tenth.
const STEPS: [f64; 2] = [0.53, 0.8];
/// If they leave more than this, another method takes over.
const LEAST_GAIN: f64 = 0.6;
/// The steps from 0 that need not gain.
const FIRST_STEPS: usize = 4;

struct Averaged<'a> {
    problem: Problem<'a>,
    /// Whether both sides are the same, so that one pass serves both.
    is_mirrored: bool,
}

impl<'a> Averaged<'a> {
    fn new(setup: Setup<'a>, measures: [&'a Measure; 2], eps: f64) -> Result<Self> {
        let is_symmetric = setup.cost.is_distance && setup.rates[0] == setup.rates[1];
        let is_mirrored = is_symmetric && std::ptr::eq(measures[0], measures[1]);
        Ok(Self { problem: Problem::new(setup, measures, eps, |_, _| ())?.0, is_mirrored })
    }

    /// Takes both sides' log-sums, and gives the largest share of its mass by which a side misses its marginal.
    fn residual(&mut self) -> Result<f64> {
        let problem = &mut self.problem;
        problem.pass(0)?;
        match &mut problem.sides {
            [first, second] if self.is_mirrored => problem.algebra.set(&mut second.sums, 1.0, &first.sums)?,
            _ => problem.pass(1)?,
        }
        (0..2 - usize::from(self.is_mirrored))
            .try_fold(0.0, |most: f64, side| Ok(most.max(problem.miss(side, None)?.0)))
    }

    /// Moves the potentials this share of the way to their updates.
    fn advance(&mut self, share: f64) -> Result<()> {
        (0..2).try_for_each(|side| {
            let (damping, own) = (self.problem.damping(side), &mut self.problem.sides[side]);
            self.problem.algebra.combine(&mut own.potential, 1.0 - share, -share * damping, &own.sums)
        })
    }
}

/// One step for each ε of the schedule, and then up to `extra` more, until it converges.
pub fn scheduled(
    setup: Setup<'_>,
    measures: [&Measure; 2],
    (schedule, extra): (&[f64], usize),
    watch: &Watch,
) -> Result<Solution> {
    let (mut own, most) =
        (Averaged::new(setup, measures, schedule[0])?, schedule.len().saturating_add(extra));
    watch.iteration(0, most, None)?;
    own.residual().and_then(|_| own.advance(1.0))?;
    let mut iterations = 0;
    // The last update is not averaged in.
    let residual = loop {
        own.problem.set_eps(schedule.get(iterations).copied().unwrap_or(setup.eps))?;
        let residual = own.residual()?;
        watch.iteration(iterations, most, Some(residual))?;
        if iterations == most || iterations >= schedule.len() && residual <= setup.tolerance {
            break residual;
        }
        own.advance(0.5)?;
        iterations += 1;
    };
    let stop = if residual <= setup.tolerance { Stop::Converged } else { Stop::IterationLimit };
    own.problem.finish(None, Outcome { iterations, residual, stop })
}

/// Between a cloud and itself, at the last ε from the start. It gives up as soon as that is slow.
pub fn within(setup: Setup<'_>, measure: &Measure, watch: &Watch) -> Result<Option<Solution>> {
    let (mut own, mut before) = (Averaged::new(setup, [measure; 2], setup.eps)?, [f64::INFINITY; 2]);
    for iterations in 0.. {
        // The last update of one side can move the other's marginal by as much again.
        let (residual, rounding) = (2.0 * own.residual()?, own.problem.rounding(0)?);
        watch.pulse()?;
        if setup.tuning.is_single && rounding > setup.tolerance / 4.0 {
            drop(own);
            return within(
                Setup { tuning: Tuning { is_single: false, ..setup.tuning }, ..setup },
                measure,
                watch,
            );
        } else if residual + rounding <= setup.tolerance {
            return own
                .problem
                .finish(Some(1), Outcome { iterations, residual, stop: Stop::Converged })
                .map(Some);
        } else if iterations >= FIRST_STEPS && residual >= LEAST_GAIN * before[0] {
            break;
        }
        own.advance(if iterations == 0 { 0.5 } else { STEPS[iterations % 2] })?;
        before = [before[1], residual];
    }
    Ok(None)
}
