//! L-BFGS on the semi-dual: one side's potential is free, and the other's is the best for it.
//!
//! The gradient is the miss of the free side's marginal. The first guess of the inverse Hessian is the diagonal that makes a
//! step Sinkhorn's own update, which stays right where the miss is many times the marginal.

use std::collections::VecDeque;

use super::algebra::{Algebra, Vector};
use super::measure::Measure;
use super::problem::{Problem, Setup};
use crate::base::Result;
use crate::exec::cuda::blas::Entrywise;
use crate::solve::planner::Planner;

/// The steps that it remembers: with memory to spare, and with none.
const HISTORY: [usize; 2] = [16, 4];
/// Beside those.
const VECTORS: usize = 6;
/// How much longer than Sinkhorn's a step is made, at most, where the last one met little curvature.
const MOST_STRETCH: f64 = 100.0;
/// The largest change of a potential in a first step. It grows while the steps gain what they promised.
const FIRST_RADIUS: f64 = 4.0;
/// A step along which the slope falls by no more than this share has met only rounding.
const FLAT: f64 = 1e-6;
const MOST_BACKTRACKS: usize = 25;
/// Points whose masses add up to this share of the goal are left alone, since no line search would notice where they went.
const NEGLIGIBLE: f64 = 0.01;
/// Single precision has stalled after this many steps that set no record.
const PATIENCE: usize = 60;

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Converged,
    /// Rounding hides the goal.
    Stalled,
    Exhausted,
}

struct Step {
    change: Vector,
    /// How the gradient fell.
    response: Vector,
    curvature: f64,
}

/// The objective, and what rounding and truncation may add to it.
#[derive(Clone, Copy)]
struct Value {
    value: f64,
    noise: f64,
}

pub struct SemiDual<'a> {
    pub problem: Problem<'a>,
    pub free: usize,
    pub residual: f64,
    gradient: Vector,
    old_gradient: Vector,
    diagonal: Vector,
    direction: Vector,
    origin: Vector,
    /// The potential of the ε before, over the present one.
    earlier: Vector,
    has_earlier: bool,
    /// The latest `remembered` count.
    steps: VecDeque<Step>,
    remembered: usize,
    radius: f64,
    first_length: f64,
    rounding: f64,
}

/// Gives the number of steps that it will remember.
pub fn reserve(planner: &mut Planner<'_>, algebra: &Algebra, len: usize) -> usize {
    let history = planner.allow(4 * HISTORY[0]).clamp(HISTORY[1], HISTORY[0]);
    planner.reserve(algebra.memory(len, VECTORS + 2 * history));
    history
}

impl<'a> SemiDual<'a> {
    pub fn new(setup: Setup<'a>, measures: [&'a Measure; 2], free: usize, eps: f64) -> Result<Self> {
        let len = measures[free].len();
        let (problem, history) =
            Problem::new(setup, measures, eps, |planner, algebra| reserve(planner, algebra, len))?;
        let zeros = || problem.algebra.zeros(len);
        let step = |_| Ok(Step { change: zeros()?, response: zeros()?, curvature: 0.0 });
        Ok(Self {
            free,
            residual: f64::INFINITY,
            gradient: zeros()?,
            old_gradient: zeros()?,
            diagonal: zeros()?,
            direction: zeros()?,
            origin: zeros()?,
            earlier: zeros()?,
            has_earlier: false,
            steps: (0..history).map(step).collect::<Result<_>>()?,
            remembered: 0,
            radius: FIRST_RADIUS,
            first_length: 1.0,
            rounding: 0.0,
            problem,
        })
    }

    pub fn potential(&self, side: usize) -> Result<Vec<f64>> {
        self.problem.algebra.read(&self.problem.sides[side].potential)
    }

    pub fn load(&mut self, potential: &[f64]) -> Result<()> {
        self.problem.algebra.write(&mut self.problem.sides[self.free].potential, potential)
    }

    /// Divides ε by the same factor as last time. The potential is nearly linear in ε, so it is extrapolated.
    pub fn lower(&mut self, eps: f64) -> Result<()> {
        let ratio = self.problem.eps / eps;
        self.problem.set_eps(eps)?;
        let (algebra, potential) = (&self.problem.algebra, &mut self.problem.sides[self.free].potential);
        algebra.set(&mut self.origin, 1.0, potential)?;
        if std::mem::replace(&mut self.has_earlier, true) {
            algebra.combine(potential, 1.0 + 1.0 / ratio, -1.0, &self.earlier)?;
        }
        std::mem::swap(&mut self.earlier, &mut self.origin);
        Ok(())
    }

    /// Takes the other side's pass. Unless both marginals are fixed, it also moves mass between the potentials, for which
    /// there is a closed form.
    fn value(&mut self) -> Result<Value> {
        let (problem, free, other) = (&mut self.problem, self.free, 1 - self.free);
        problem.pass(other).and_then(|()| problem.update(other))?;
        let (softness, damping) = ([other, free].map(|side| problem.softness(side)), problem.damping(other));
        let mut masses = [problem.target(other)?, problem.target(free)?];
        // One move is exact, unless an exponent was held back.
        for _ in (0..8).filter(|_| softness != [0.0; 2]) {
            let imbalance = (masses[1] / masses[0]).ln();
            if imbalance.abs() < 1e-13 {
                break;
            }
            let moved = imbalance / (softness[1] + softness[0] * damping);
            problem.algebra.affine(&mut problem.sides[free].potential, 1.0, moved)?;
            problem.algebra.affine(&mut problem.sides[other].sums, 1.0, moved)?;
            problem.update(other)?;
            masses = [problem.target(other)?, problem.target(free)?];
        }
        let part = |side: usize, softness: f64, mass: f64| match &problem.sides[side] {
            own if softness == 0.0 => problem.algebra.dot(&own.potential, &own.weights),
            _ => Ok(-mass / softness),
        };
        let parts = [part(other, softness[0], masses[0] / damping)?, part(free, softness[1], masses[1])?];
        let error = self.rounding + problem.setup.tuning.truncation + problem.setup.tuning.accuracy;
        Ok(Value {
            value: parts[0] + parts[1],
            noise: masses[0] * error + 1e-14 * (parts[0].abs() + parts[1].abs()),
        })
    }

    /// Takes the free side's pass, and gives the largest entry of Sinkhorn's step.
    fn differentiate(&mut self, goal: f64) -> Result<f64> {
        let (problem, free) = (&mut self.problem, self.free);
        problem.pass(free)?;
        let (softness, damping) = (problem.softness(free), problem.damping(free));
        let mass;
        (self.residual, mass) = problem.miss(free, Some(&mut self.gradient))?;
        let (algebra, own) = (&problem.algebra, &mut problem.sides[free]);
        // The logarithmic mean of the marginal and its target is the larger, times a function of their ratio.
        algebra.combine(&mut own.scratch, 1.0, 0.5, &own.spare)?;
        algebra.combine(&mut own.scratch, 1.0, -0.5, &self.gradient)?;
        algebra.set(&mut self.diagonal, 1.0 + softness, &own.potential)?;
        algebra.combine(&mut self.diagonal, 1.0, 1.0, &own.sums)?;
        algebra.apply(&mut self.diagonal, Entrywise::Abs)?;
        algebra.apply(&mut self.diagonal, Entrywise::MeanDecay)?;
        algebra.weigh(&mut self.diagonal, &own.scratch)?;
        algebra.weigh(&mut self.diagonal, &own.weights)?;
        algebra.weigh(&mut self.gradient, &own.weights)?;
        let least = (NEGLIGIBLE * goal * mass / own.weights.shape[0] as f64).max(f64::MIN_POSITIVE);
        algebra.affine(&mut self.diagonal, 1.0 / damping, least)?;
        algebra.apply(&mut self.diagonal, Entrywise::Reciprocal)?;
        algebra.set(&mut own.spare, 1.0, &self.gradient)?;
        algebra.weigh(&mut own.spare, &self.diagonal)?;
        algebra.largest(&own.spare)
    }

    /// The two loops of L-BFGS.
    fn find_direction(&mut self) -> Result<()> {
        let (algebra, direction) = (&self.problem.algebra, &mut self.direction);
        let steps = || self.steps.iter().skip(self.steps.len() - self.remembered);
        algebra.set(direction, 1.0, &self.gradient)?;
        let mut shares = Vec::new();
        for step in steps().rev() {
            shares.push(algebra.dot(&step.change, direction)? / step.curvature);
            algebra.combine(direction, 1.0, -shares[shares.len() - 1], &step.response)?;
        }
        algebra.weigh(direction, &self.diagonal)?;
        if let Some(latest) = steps().next_back() {
            algebra.set(&mut self.origin, 1.0, &latest.response)?;
            algebra.weigh(&mut self.origin, &self.diagonal)?;
            let stretch = latest.curvature / algebra.dot(&self.origin, &latest.response)?;
            algebra.affine(direction, stretch.clamp(1.0, MOST_STRETCH), 0.0)?;
        }
        steps().zip(shares.into_iter().rev()).try_for_each(|(step, share)| {
            let back = algebra.dot(&step.response, direction)? / step.curvature;
            algebra.combine(direction, 1.0, share - back, &step.change)
        })
    }

    /// Searches along the direction. Gives the new value and the size of Sinkhorn's step there, unless nothing gains.
    fn search(&mut self, (start, plain): (Value, f64), goal: f64) -> Result<Option<(Value, f64)>> {
        let (algebra, free) = (self.problem.algebra.clone(), self.free);
        let (slope, size) =
            (algebra.dot(&self.direction, &self.gradient)?, algebra.largest(&self.direction)?);
        algebra.set(&mut self.origin, 1.0, &self.problem.sides[free].potential)?;
        algebra.set(&mut self.old_gradient, 1.0, &self.gradient)?;
        let mut length = (self.radius.max(plain) / size).min(self.first_length);
        for attempt in (0..MOST_BACKTRACKS).take_while(|_| slope > 0.0 && size.is_finite()) {
            let potential = &mut self.problem.sides[free].potential;
            algebra.set(potential, 1.0, &self.origin)?;
            algebra.combine(potential, 1.0, length, &self.direction)?;
            let (value, promised) = (self.value()?, length * slope);
            let gain = value.value - start.value;
            if gain < -start.noise {
                length *= (0.5 * promised / (promised - gain)).clamp(0.1, 0.5);
                continue;
            }
            let plain = self.differentiate(goal)?;
            // Where the values are too close to tell, the slopes show whether a parabola has gained.
            let new_slope = algebra.dot(&self.direction, &self.gradient)?;
            if gain <= start.noise && new_slope < -slope && self.residual > goal {
                length *= (slope / (slope - new_slope)).max(0.1);
                continue;
            }
            if attempt > 0 {
                self.radius = (length * size).max(1.0);
            } else if length < self.first_length && new_slope > 0.0 {
                self.radius *= if new_slope > 0.8 * slope { 4.0 } else { 2.0 };
            }
            // Where it is flat, there is no curvature to remember, and the steps must grow by themselves.
            let is_flat = attempt == 0 && length * (slope - new_slope) <= FLAT * promised;
            self.first_length = if is_flat { (4.0 * length).max(1.0) } else { 1.0 };
            self.remember(length, length * (slope - new_slope), promised)?;
            return Ok(Some((value, plain)));
        }
        algebra.set(&mut self.problem.sides[free].potential, 1.0, &self.origin).map(|()| None)
    }

    fn remember(&mut self, length: f64, curvature: f64, promised: f64) -> Result<()> {
        if curvature > FLAT * promised {
            self.steps.rotate_left(1);
            self.remembered = self.steps.len().min(self.remembered + 1);
            let (algebra, step) = (&self.problem.algebra, self.steps.back_mut().expect("it has some"));
            algebra.set(&mut step.change, length, &self.direction)?;
            algebra.set(&mut step.response, 1.0, &self.old_gradient)?;
            algebra.combine(&mut step.response, 1.0, -1.0, &self.gradient)?;
            step.curvature = curvature;
        }
        Ok(())
    }

    fn restart(&mut self, goal: f64) -> Result<(Value, f64)> {
        (self.remembered, self.radius, self.first_length) = (0, FIRST_RADIUS, 1.0);
        let mut value = self.value()?;
        let before = std::mem::replace(&mut self.rounding, self.problem.rounding(1 - self.free)?);
        value.noise += (self.rounding - before).max(0.0) * self.problem.target(self.free)?;
        Ok((value, self.differentiate(goal)?))
    }

    /// Iterates until the residual, with what rounding could hide, is within the goal. `proceeds` hears each residual that
    /// is not, and says whether to go on.
    pub fn solve(&mut self, goal: f64, proceeds: &mut dyn FnMut(f64) -> Result<bool>) -> Result<Ending> {
        let (tuning, mut state) = (self.problem.setup.tuning, self.restart(goal)?);
        let (mut least, mut since) = (f64::INFINITY, 0);
        loop {
            let reach = goal - self.rounding - (2.0 * (tuning.truncation + tuning.accuracy)).min(goal / 5.0);
            (least, since) = if self.residual < least { (self.residual, 0) } else { (least, since + 1) };
            let is_too_coarse =
                self.rounding > goal.min(self.problem.setup.tolerance.max(1e-3)) / 4.0 || since > PATIENCE;
            if self.rounding > goal / 2.0 || tuning.is_single && is_too_coarse {
                return Ok(Ending::Stalled);
            } else if self.residual <= reach {
                // The potentials may have grown since it was estimated.
                let before = std::mem::replace(&mut self.rounding, self.problem.rounding(1 - self.free)?);
                if self.rounding <= 2.0 * before {
                    return Ok(Ending::Converged);
                }
                continue;
            } else if !proceeds(self.residual)? {
                return Ok(Ending::Exhausted);
            }
            self.find_direction()?;
            state = match self.search(state, reach)? {
                Some(state) => state,
                None if self.remembered > 0 => self.restart(goal)?,
                None => return self.restart(goal).map(|_| Ending::Stalled),
            };
        }
    }
}
