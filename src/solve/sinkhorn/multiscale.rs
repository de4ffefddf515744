//! Runs the semi-dual to convergence: from a large ε down, and from coarse clouds to the user's own.

use super::measure::{MERGED, Measure};
use super::once;
use super::problem::{Setup, Solution};
use super::semidual::{Ending, SemiDual};
use crate::base::{Error, ErrorKind, Result};
use crate::linalg::{Outcome, Stop};
use crate::solve::status::{Stage, Watch};

/// Of each ε to the next.
const RATIO: f64 = 4.0;
/// The residual at which ε is lowered, and that at which a coarse level has done what it can at the last ε.
const GOALS: [f64; 2] = [5e-3, 1e-3];
/// The most iterations of a stage, while it has another way to go on.
const STAGE_ITERATIONS: usize = 400;
/// The same in a careful run, whose stages end at this share of the tolerance.
const CAREFUL_ITERATIONS: usize = 1000;
const CAREFUL_SHARE: f64 = 0.5;
/// A level whose points each share their mass among fewer than this is too coarse for the next ε.
const PERPLEXITY: f64 = 12.0;
/// An outlier can gain or lose its partner from one level to the next, and would then ask for mass out of all proportion. So
/// a guess keeps each point's mass within the exponential of this of the usual.
const SOFT_RANGE: f64 = 2.0;
/// A warm start is given up if it misses by more than this, or after this many iterations.
const WARM_RESIDUAL: f64 = 0.5;
const WARM_ITERATIONS: usize = 300;

pub struct Multiscale<'a> {
    pub setup: Setup<'a>,
    pub measures: [&'a Measure; 2],
    pub watch: &'a Watch,
    pub most: usize,
    pub iterations: usize,
    /// Whether it does without coarse levels, and solves every stage well.
    pub is_careful: bool,
}

/// The values of ε, for a cost whose values differ by this much.
pub fn schedule(spread: f64, last: f64) -> Vec<f64> {
    let steps = ((spread / RATIO).ln() - last.ln()) / RATIO.ln();
    (0..=steps.ceil().max(0.0) as i32).rev().map(|step| last * RATIO.powi(step)).collect()
}

impl<'a> Multiscale<'a> {
    /// The smaller cloud has the smoother semi-dual. But if only one marginal is soft, that side is free, since the mass that
    /// its potential asks for must be kept in bounds.
    fn free(&self) -> usize {
        match self.setup.rates.map(|rate| rate > 0.0) {
            [x, y] if x != y => usize::from(y),
            _ => usize::from(self.measures[1].len() <= self.measures[0].len()),
        }
    }

    fn stage(&mut self, solver: &mut SemiDual<'_>, goal: f64, most: usize) -> Result<Ending> {
        let last = self.most.min(self.iterations.saturating_add(most));
        solver.solve(goal, &mut |residual| {
            self.watch.iteration(self.iterations, self.most, Some(residual))?;
            let proceeds = self.iterations < last;
            self.iterations += usize::from(proceeds);
            Ok(proceeds)
        })
    }

    /// Goes on in f64 from now on, and says whether that is new.
    fn widen(&mut self) -> bool {
        std::mem::replace(&mut self.setup.tuning.is_single, false)
    }

    fn finish(&self, solver: SemiDual<'_>, ending: Ending) -> Result<Solution> {
        let stop = [Stop::Converged, Stop::Stalled, Stop::IterationLimit][ending as usize];
        let outcome = Outcome { iterations: self.iterations, residual: solver.residual, stop };
        if ending != Ending::Converged {
            let help = if ending == Ending::Stalled { "" } else { ", or allow more iterations" };
            return Err(Error::new(ErrorKind::Failed, format!("the transport {outcome}")).advise(format!(
                "use a larger blur or ε, or a larger tolerance than {:e}{help}",
                self.setup.tolerance
            )));
        }
        self.watch.iteration(self.iterations, self.most, Some(solver.residual))?;
        solver.problem.finish(Some(solver.free), outcome)
    }

    /// Starts at the last ε from these potentials over it, unless they are too far off.
    pub fn warm(&mut self, potentials: &[Vec<f64>; 2]) -> Result<Option<Solution>> {
        let (free, goal) = (self.free(), self.setup.tolerance);
        let mut solver = SemiDual::new(self.setup, self.measures, free, self.setup.eps)?;
        solver.load(&potentials[free])?;
        let mut ending = self.stage(&mut solver, goal, 0)?;
        if ending == Ending::Exhausted {
            // If only the free side's points have moved, the other's potential is the better guess.
            let (first, problem) = (solver.residual, &mut solver.problem);
            problem.algebra.write(&mut problem.sides[1 - free].potential, &potentials[1 - free])?;
            problem.pass(free).and_then(|()| problem.update(free))?;
            self.stage(&mut solver, goal, 0)?;
            if first.min(solver.residual) > WARM_RESIDUAL {
                return Ok(None);
            } else if first < solver.residual {
                solver.load(&potentials[free])?;
            }
            ending = self.stage(&mut solver, goal, WARM_ITERATIONS)?;
        }
        match ending {
            Ending::Converged => self.finish(solver, ending).map(Some),
            Ending::Stalled if self.widen() => {
                drop(solver);
                self.warm(potentials)
            }
            _ => Ok(None),
        }
    }

    /// Mass that is in the wrong place when its points part company costs four times as much to move at each ε. So if a stage
    /// on the user's clouds is slow, it starts again with care.
    pub fn cold(&mut self, whole: &[f64]) -> Result<Solution> {
        let mut schedule = whole;
        let (given, free, keeps_points) = (self.measures, self.free(), !self.setup.cost.is_distance);
        let coarser = [given[0].coarser(keeps_points)?, given[1].coarser(keeps_points)?];
        // The smaller cloud is left as it is until the other has shrunk to its size.
        let at = |level: usize| {
            let most = (2 * given[0].len().max(given[1].len())) / MERGED.pow(level as u32);
            [0, 1].map(|side| {
                let mut levels = [given[side]].into_iter().chain(&coarser[side]);
                levels.find(|own| own.len() <= most).or(coarser[side].last()).unwrap_or(given[side])
            })
        };
        let mut level = coarser[0].len().max(coarser[1].len());
        let mut guess = vec![0.0; at(level)[free].len()];
        loop {
            let measures = at(level);
            let mut solver = SemiDual::new(self.setup, measures, free, schedule[0])?;
            solver.load(&guess)?;
            let ending = self.descend(
                &mut solver,
                &mut schedule,
                [0, 1].map(|side| measures[side].len() < given[side].len()),
            )?;
            if ending == Ending::Stalled && self.widen() {
                guess = solver.potential(free)?;
                continue;
            } else if level == 0
                && ending == Ending::Exhausted
                && self.iterations < self.most
                && !std::mem::replace(&mut self.is_careful, true)
            {
                (schedule, guess) = (whole, vec![0.0; guess.len()]);
                continue;
            } else if level == 0 {
                return self.finish(solver, ending);
            }
            let (known, eps, damping) =
                (solver.potential(1 - free)?, schedule[0], solver.problem.damping(free));
            let share = solver.problem.target(free)? / measures[free].mass;
            drop(solver);
            level -= 1;
            self.watch.report(Stage::Evaluating, 0, 1)?;
            let mut pair = measures;
            pair[free] = at(level)[free];
            let Setup { allowance, cost, tuning, .. } = self.setup;
            guess = once::log_sums((allowance, cost, tuning.for_clouds(pair)), free, pair, (&known, eps))?;
            schedule = &schedule[usize::from(schedule.len() > 1)..];
            let softness = self.setup.rates[free] * schedule[0];
            let [least, most] = [-1.0, 1.0].map(|sign| match softness {
                0.0 => sign * f64::INFINITY,
                _ => (sign * SOFT_RANGE - share.ln()) / softness,
            });
            guess
                .iter_mut()
                .for_each(|sum| *sum = (-*sum * damping * eps / schedule[0]).max(least).min(most));
        }
    }

    /// Lowers ε for as long as this level resolves the plan.
    fn descend(
        &mut self,
        solver: &mut SemiDual<'_>,
        schedule: &mut &[f64],
        are_coarse: [bool; 2],
    ) -> Result<Ending> {
        let (tolerance, is_coarse) = (self.setup.tolerance, are_coarse.contains(&true));
        loop {
            let is_last = schedule.len() == 1;
            let (goal, most) = match (is_last && !is_coarse, self.is_careful) {
                (true, true) => (tolerance, usize::MAX),
                (true, false) => {
                    (tolerance, STAGE_ITERATIONS * (GOALS[1] / tolerance).log10().clamp(1.0, 16.0) as usize)
                }
                (false, true) => (CAREFUL_SHARE * tolerance.clamp(GOALS[1] / 100.0, 0.1), CAREFUL_ITERATIONS),
                (false, false) => (GOALS[usize::from(is_last)].max(tolerance.min(0.1)), STAGE_ITERATIONS),
            };
            let ending = self.stage(solver, goal, most)?;
            let is_slow = ending == Ending::Exhausted && !is_coarse && !self.is_careful;
            if is_last || is_slow || ending == Ending::Stalled {
                return Ok(ending);
            }
            for side in (0..2).filter(|&side| are_coarse[1 - side]) {
                if solver.problem.perplexity(side)? < PERPLEXITY {
                    return Ok(ending);
                }
            }
            *schedule = &schedule[1..];
            solver.lower(schedule[0])?;
        }
    }
}
