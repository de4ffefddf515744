//! Sinkhorn's iterations, on four potentials.

use std::fmt;

use ndarray::{Array1, Array2};

use super::resident::Resident;
use super::softmin::{Formulas, Softmin, slope_width};
use super::{Cloud, Divergence, Sinkhorn};
use crate::api::{Engine, Float};
use crate::base::{Error, ErrorKind, Result, bad_input};
use crate::exec::{Buffer, Memory, system};
use crate::linalg::dense::is_finite;
use crate::linalg::{Outcome, Stop};
use crate::solve::costs::{Account, Costs};
use crate::solve::planner::Planner;
use crate::solve::points::Points;

/// For each potential: the cloud that it lives on, the cloud that it sums over, and the potential that it reads there.
pub const ROLES: [[usize; 3]; 4] = [[0, 1, 1], [1, 0, 0], [0, 0, 2], [1, 1, 3]];
const NAMES: [[&str; 2]; 2] = [["x", "the array of x's weights"], ["y", "the array of y's weights"]];
/// Without a reach, the clouds' masses may differ by this share, as rounded weights do.
const MASS_SLACK: f64 = 0.02;
/// A point's share of the residual is held to the exponential of this.
pub const LARGEST_EXPONENT: f64 = 100.0;

pub struct Potential<T> {
    values: Buffer<T>,
    pub updated: Buffer<T>,
    /// Empty if no gradient is wanted.
    pub slopes: Buffer<T>,
}

enum Softmins<T> {
    OnHost(Vec<Softmin<T>>),
    /// With the potentials, which come to the host at the end.
    Resident(Box<Resident<T>>),
}

/// A Sinkhorn divergence, compiled and sized. Made by [`Sinkhorn::plan`].
///
/// It runs on any clouds of the shapes that it was planned for, as the steps of a gradient flow need.
pub struct SinkhornPlan<T> {
    settings: Sinkhorn,
    engine: Engine,
    lens: [usize; 2],
    dim: usize,
    potentials: Vec<Potential<T>>,
    softmins: Softmins<T>,
    exponents: Buffer<T>,
    account: Account,
}

impl<T> fmt::Debug for SinkhornPlan<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SinkhornPlan")
            .field("settings", &self.settings)
            .field("costs", &self.account.costs())
            .finish_non_exhaustive()
    }
}

/// A cloud that has been checked.
pub struct Side<'a, T> {
    pub points: Points<'a, T>,
    pub weights: Buffer<T>,
    pub log_weights: Buffer<T>,
    mass: f64,
}

impl<T: Float> SinkhornPlan<T> {
    pub(super) fn new(settings: &Sinkhorn, engine: &Engine, [x, y]: [&Cloud<'_, T>; 2]) -> Result<Self> {
        let points = [Points::like("x", &x.points)?, Points::like("y", &y.points)?];
        points[0].check_same_dim(&points[1])?;
        points.iter().try_for_each(Points::check_not_empty)?;
        let (lens, dim) = (points.each_ref().map(Points::len), points[0].dim());
        let slope_width = |side: usize| usize::from(settings.gradients[side]) * slope_width(dim);
        // A point has a weight and its logarithm, and two potentials with their updates and slopes.
        let own = |side: usize| Memory::of::<T>(&[lens[side], 6 + 2 * slope_width(side)]);
        let fixed = own(0) + own(1) + Memory::of::<T>(&[lens[0].max(lens[1])]);
        system::check_host_has(fixed.host, "the potentials")?;

        let (formulas, mut planner) =
            (Formulas::new(settings.truncation, settings.accuracy)?, Planner::new(engine, &settings.watch)?);
        let allocator = planner.account.meter.allocator.clone();
        let vector = |len| allocator.zeros(&[len], "the potentials");
        let exponents = vector(lens[0].max(lens[1]))?;
        let softmins = planner.fit(("the Sinkhorn divergence", ""), |planner| {
            planner.reserve(fixed.clone());
            if let Some(blas) = planner.vectors(lens, settings.accuracy == 0.0)?.0 {
                let resident = Resident::new(planner, (blas, &formulas), (lens, dim), settings.gradients)?;
                return Ok(Softmins::Resident(Box::new(resident)));
            }
            let softmin = |[own, other, _]: [usize; 3]| {
                let (points, h) = ([&points[own], &points[other]], &exponents[..lens[other]]);
                Softmin::new(planner, &formulas, points, h, settings.gradients[own])
            };
            ROLES.into_iter().map(softmin).collect::<Result<_>>().map(Softmins::OnHost)
        })?;
        let potential = |[own, ..]: [usize; 3]| {
            let (values, updated) = (vector(lens[own])?, vector(lens[own])?);
            Ok(Potential { values, updated, slopes: vector(lens[own] * slope_width(own))? })
        };
        let potentials = ROLES.into_iter().map(potential).collect::<Result<_>>()?;
        let (settings, engine, account) = (settings.clone(), engine.clone(), planner.finish());
        Ok(Self { settings, engine, lens, dim, potentials, softmins, exponents, account })
    }

    /// The memory that it needs, and what it has cost so far.
    pub fn costs(&self) -> Costs {
        self.account.costs()
    }

    /// Computes the divergence.
    pub fn run(&mut self, x: &Cloud<'_, T>, y: &Cloud<'_, T>) -> Result<Divergence<T>> {
        self.account.start_call();
        let result = self.side(0, x).and_then(|x| self.iterate(&[x, self.side(1, y)?]));
        self.engine.ranks().agree(result)
    }

    fn side<'a>(&self, number: usize, cloud: &Cloud<'a, T>) -> Result<Side<'a, T>> {
        let [name, weights_name] = NAMES[number];
        let points = Points::new(name, cloud.points.clone())?;
        points.check_shape(self.lens[number], self.dim)?;
        points.check_finite(&self.engine, &self.settings.watch)?;
        let vector = || self.account.meter.allocator.zeros(&[points.len()], "the weights");
        let (mut weights, mut log_weights) = (vector()?, vector()?);
        weights.fill(T::from_f64(1.0 / points.len() as f64));
        if let Some(given) =
            cloud.weights.clone().map(|given| Points::new(weights_name, given)).transpose()?
        {
            given.check_weights(&points)?;
            given.gather(0..points.len(), &mut weights);
        }
        let mass = weights.iter().map(|weight| weight.to_f64()).sum();
        if mass == 0.0 {
            return Err(bad_input!("every weight of {name} is 0"));
        }
        log_weights
            .iter_mut()
            .zip(weights.iter())
            .for_each(|(log, weight)| *log = T::from_f64(weight.to_f64().ln()));
        Ok(Side { points, weights, log_weights, mass })
    }

    fn iterate(&mut self, sides: &[Side<'_, T>; 2]) -> Result<Divergence<T>> {
        let Sinkhorn { extra_iterations, tolerance, reach, watch, .. } = self.settings.clone();
        let [x_mass, y_mass] = sides.each_ref().map(|side| side.mass);
        if reach.is_none() && (x_mass - y_mass).abs() > MASS_SLACK * x_mass.max(y_mass) {
            return Err(bad_input!("the weights of x add up to {x_mass}, and those of y to {y_mass}")
                .advise("scale them to one sum, or set a reach for unbalanced transport"));
        }
        let schedule = self.settings.schedule(diameter(sides))?;
        let (last, most) = (schedule[schedule.len() - 1], schedule.len().saturating_add(extra_iterations));
        self.potentials.iter_mut().for_each(|potential| potential.values.fill(T::default()));
        if let Softmins::Resident(resident) = &mut self.softmins {
            resident.start(sides)?;
        }
        watch.iteration(0, most, None)?;
        self.update(sides, schedule[0], false)?;
        self.advance(1.0)?;

        // The last update is not averaged in, and is the only one that is differentiated.
        let mut iterations = 0;
        let residual = loop {
            let residual =
                self.update(sides, schedule.get(iterations).copied().unwrap_or(last), iterations == most)?;
            watch.iteration(iterations, most, Some(residual))?;
            if iterations == most {
                break residual;
            } else if iterations >= schedule.len() && residual <= tolerance {
                if self.settings.gradients.contains(&true) {
                    self.update(sides, last, true)?;
                }
                break residual;
            }
            self.advance(0.5)?;
            iterations += 1;
        };
        if let Softmins::Resident(resident) = &self.softmins {
            resident.finish(&mut self.potentials)?;
        }
        let stop = if residual <= tolerance { Stop::Converged } else { Stop::IterationLimit };
        self.divergence(sides, schedule, Outcome { iterations, residual, stop })
    }

    /// Moves the potentials this share of the way to their updates.
    fn advance(&mut self, share: f64) -> Result<()> {
        if let Softmins::Resident(resident) = &self.softmins {
            return resident.advance(share);
        }
        let [kept, share] = [1.0 - share, share].map(T::from_f64);
        for Potential { values, updated, .. } in &mut self.potentials {
            values
                .iter_mut()
                .zip(updated.iter())
                .for_each(|(value, &updated)| *value = *value * kept + updated * share);
        }
        Ok(())
    }

    fn damping(&self, eps: f64) -> f64 {
        self.settings.reach.map_or(1.0, |reach| 1.0 / (1.0 + eps / (reach * reach)))
    }

    /// Updates every potential from the old values, and returns their residual.
    fn update(&mut self, sides: &[Side<'_, T>; 2], eps: f64, with_slopes: bool) -> Result<f64> {
        let (damping, mut residual) = (self.damping(eps), 0.0f64);
        let softmins = match &mut self.softmins {
            Softmins::OnHost(softmins) => softmins,
            Softmins::Resident(resident) => {
                let missed = resident.update(eps, damping, with_slopes)?;
                let shares = missed.iter().zip(ROLES).map(|(missed, [own, ..])| missed / sides[own].mass);
                let has_overflowed = missed.iter().any(|missed| missed.is_nan());
                return if has_overflowed { Err(overflow::<T>()) } else { Ok(shares.fold(0.0, f64::max)) };
            }
        };
        for (number, [own, other, read]) in ROLES.into_iter().enumerate() {
            let (own, other, h) = (&sides[own], &sides[other], &mut self.exponents[..self.lens[other]]);
            for ((h, log_weight), value) in
                h.iter_mut().zip(other.log_weights.iter()).zip(self.potentials[read].values.iter())
            {
                *h = T::from_f64(log_weight.to_f64() + value.to_f64() / eps);
            }
            let Potential { values, updated, slopes } = &mut self.potentials[number];
            let slopes = if with_slopes { &mut slopes[..] } else { &mut [] };
            softmins[number].run([&own.points, &other.points], h, eps, updated, slopes)?;

            updated.iter_mut().for_each(|value| *value = T::from_f64(-eps * damping * value.to_f64()));
            if !is_finite(updated) {
                return Err(overflow::<T>());
            }
            let missed =
                values.iter().zip(updated.iter()).zip(own.weights.iter()).map(|((&old, &new), weight)| {
                    weight.to_f64() * ((old - new).to_f64() / eps).min(LARGEST_EXPONENT).exp_m1().abs()
                });
            residual = residual.max(missed.sum::<f64>() / own.mass);
        }
        Ok(residual)
    }

    fn divergence(
        &self,
        sides: &[Side<'_, T>; 2],
        schedule: Vec<f64>,
        outcome: Outcome,
    ) -> Result<Divergence<T>> {
        let eps = schedule[schedule.len() - 1];
        // What a potential adds for a unit of mass, and the slope of that.
        let worth = |potential: T| match self.settings.reach.map(|reach| reach * reach) {
            None => (potential.to_f64(), 1.0),
            Some(rho) => {
                let lost = (-potential.to_f64() / rho).exp_m1();
                (-(rho + eps / 2.0) * lost, (1.0 + eps / (2.0 * rho)) * (1.0 + lost) * self.damping(eps))
            }
        };
        let pair = |side: usize| (&self.potentials[side], &self.potentials[2 + side]);
        let for_each_point = |side: usize, value: &dyn Fn(T, T) -> f64| -> Array1<T> {
            let (across, within) = pair(side);
            across
                .updated
                .iter()
                .zip(within.updated.iter())
                .map(|(&across, &within)| T::from_f64(value(across, within)))
                .collect()
        };
        let potentials =
            [0, 1].map(|side| for_each_point(side, &|across, within| (across - within).to_f64()));
        let weight_gradients =
            [0, 1].map(|side| for_each_point(side, &|across, within| worth(across).0 - worth(within).0));
        let terms = sides
            .iter()
            .zip(&weight_gradients)
            .flat_map(|(side, gradient)| side.weights.iter().zip(gradient));
        let value: f64 = terms.map(|(weight, gradient)| weight.to_f64() * gradient.to_f64()).sum();
        let point_gradient = |side: usize| {
            Array2::from_shape_fn((self.lens[side], self.dim), |(row, axis)| {
                let place = (row + 1) * slope_width(self.dim) - self.dim + axis;
                let slope = |potential: &Potential<T>| {
                    worth(potential.updated[row]).1 * potential.slopes[place].to_f64()
                };
                T::from_f64(sides[side].weights[row].to_f64() * (slope(pair(side).0) - slope(pair(side).1)))
            })
        };
        let point_gradients = [0, 1].map(|side| self.settings.gradients[side].then(|| point_gradient(side)));
        if !value.is_finite()
            || point_gradients.iter().flatten().flatten().any(|slope| !slope.to_f64().is_finite())
        {
            return Err(overflow::<T>());
        }
        Ok(Divergence { value, outcome, schedule, potentials, weight_gradients, point_gradients })
    }
}

fn overflow<T: Float>() -> Error {
    Error::new(ErrorKind::Failed, format!("the potentials overflow in {}", T::DTYPE))
        .advise("scale the points, or use a larger blur")
}

/// Of the box around both clouds.
fn diameter<T: Float>(sides: &[Side<'_, T>; 2]) -> f64 {
    let dim = sides[0].points.dim();
    let (mut point, mut bounds) = (vec![T::default(); dim], vec![(f64::INFINITY, f64::NEG_INFINITY); dim]);
    for (side, row) in sides.iter().flat_map(|side| (0..side.points.len()).map(move |row| (side, row))) {
        side.points.read(row, 0, &mut point);
        for ((low, high), value) in bounds.iter_mut().zip(&point) {
            (*low, *high) = (low.min(value.to_f64()), high.max(value.to_f64()));
        }
    }
    bounds.iter().fold(0.0, |length, (low, high)| (high - low).hypot(length))
}
