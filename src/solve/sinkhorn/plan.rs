//! Sizes a divergence, and runs its one or three transports in turn.

use std::fmt;
use std::marker::PhantomData;

use ndarray::{Array1, ArrayView1};

use super::clouds::Clouds;
use super::cost::{COLUMN, Cost, Tuning, Wanted};
use super::measure::{Measure, NAMES, diameter};
use super::multiscale::{self, Multiscale};
use super::once::{self, JOB};
use super::problem::{self, Setup, Solution, overflow};
use super::terms::Terms;
use super::{Cloud, Coupling, Divergence, Sinkhorn, averaged, semidual};
use crate::api::{Engine, Float, Operand};
use crate::base::{Dtype, Result, bad_input};
use crate::exec::{Memory, system};
use crate::linalg::{Outcome, Stop};
use crate::solve::costs::{Account, Costs};
use crate::solve::kernel::COTANGENT;
use crate::solve::planner::{Allowance, Planner};
use crate::solve::points::Points;
use crate::solve::status::Watch;

/// The numbers on the host for each point, beside its coordinates: weights, an order, and the potentials of two transports.
const KEPT: usize = 16;
/// The pairs from which the far field is faster than a dense pass: on a CPU, and on a GPU.
const FAR_PAIRS: [f64; 2] = [4e8, 3e11];
/// It needs a kernel that is wide: the cost's values may differ by this many ε.
const FAR_SPREAD: f64 = 200.0;
const FAR_AXES: usize = 4;
/// What it takes of the host for each point.
const FAR_BYTES: usize = 1 << 10;

/// A Sinkhorn divergence, compiled and sized. Made by [`Sinkhorn::plan`].
///
/// It runs on any clouds of the shapes that it was planned for, as the steps of a gradient flow need.
pub struct SinkhornPlan<T> {
    settings: Sinkhorn,
    cost: Cost,
    shapes: [[usize; 2]; 2],
    /// For one transport at a time, beside what is kept.
    allowance: Allowance,
    kept: Memory,
    account: Account,
    element: PhantomData<T>,
}

impl<T> fmt::Debug for SinkhornPlan<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SinkhornPlan")
            .field("settings", &self.settings)
            .field("costs", &self.account.costs())
            .finish_non_exhaustive()
    }
}

impl Sinkhorn {
    pub(super) fn cost_between<T: Float>(
        &self,
        [x, y]: [&Cloud<'_, T>; 2],
    ) -> Result<(Cost, [[usize; 2]; 2])> {
        let points = [Points::like("x", &x.points)?, Points::like("y", &y.points)?];
        if self.cost.is_none() || self.debias {
            points[0].check_same_dim(&points[1]).map_err(|error| match self.cost {
                Some(_) => error.advise("debiasing needs the cost within each cloud too: turn it off"),
                None => error,
            })?;
        }
        points.iter().try_for_each(Points::check_not_empty)?;
        let shapes = points.map(|own| [own.len(), own.dim()]);
        Ok((Cost::new(self.cost.as_ref(), self.p, shapes.map(|shape| shape[1]))?, shapes))
    }

    /// The clouds of each transport, with its share in the value.
    fn transports(&self) -> &'static [([usize; 2], f64)] {
        &[([0, 1], 1.0), ([0, 0], -0.5), ([1, 1], -0.5)][..if self.debias { 3 } else { 1 }]
    }

    /// What was asked for. A method that converges also skips what is far below its tolerance.
    pub(super) fn tuning(&self, dtype: Dtype) -> Tuning {
        let skipped = if self.schedule.is_some() { 0.0 } else { self.goal() / 20.0 };
        let truncation = self.truncation.unwrap_or(skipped.min(1e-4));
        Tuning {
            is_single: dtype == Dtype::F32,
            truncation,
            accuracy: self.accuracy.unwrap_or(0.0),
            interpolated_pairs: 0.0,
        }
    }

    /// The pairs from which it takes the far field by itself, if the kernel is wide.
    fn far_pairs(&self, engine: &Engine, shapes: [[usize; 2]; 2]) -> Option<f64> {
        let (least, most) =
            (FAR_PAIRS[usize::from(!engine.gpus().is_empty())], shapes[0][0].max(shapes[1][0]) as f64);
        let is_free = self.schedule.is_none() && self.accuracy.is_none() && self.goal() >= 1e-4;
        (is_free && most * most >= least && shapes.iter().all(|shape| shape[1] <= FAR_AXES)).then_some(least)
    }
}

impl<T: Float> SinkhornPlan<T> {
    pub(super) fn new(settings: &Sinkhorn, engine: &Engine, clouds: [&Cloud<'_, T>; 2]) -> Result<Self> {
        let ((cost, shapes), tuning) = (settings.cost_between(clouds)?, settings.tuning(T::DTYPE));
        let own = |side: usize| {
            // Its copy, the coarser levels, and the gradient's sum, its term, and that term in the pass's precision.
            let thirds = 4 + 9 * usize::from(settings.gradients[side]);
            Memory::of::<f64>(&[
                shapes[side][0],
                KEPT.saturating_add(shapes[side][1].saturating_mul(thirds).div_ceil(3)),
            ])
        };
        let kept = own(0) + own(1);
        system::check_host_has(kept.host, "the clouds and their potentials")?;

        let mut planner = Planner::new(engine, &settings.watch)?;
        let mut allowance = planner.fit(JOB, |planner| {
            planner.reserve(kept.clone());
            planner.defer(engine, |planner| {
                settings.transports().iter().try_for_each(|(clouds, _)| {
                    reserve::<T>(
                        planner,
                        settings,
                        (&cost, tuning),
                        clouds.map(|cloud| (cloud, shapes[cloud])),
                    )
                })
            })
        })?;
        // Double precision and the far field are compiled only if a run needs them, and shrink to this.
        let far_bytes = settings
            .far_pairs(engine, shapes)
            .map_or(0, |_| FAR_BYTES.saturating_mul(shapes[0][0] + shapes[1][0]));
        for place in [None].into_iter().chain(engine.gpus().iter().map(Some)) {
            let wanted =
                allowance.limit.on(place).saturating_add(if place.is_none() { far_bytes } else { 0 });
            let more = Memory::default().with(place, wanted.min(planner.spare(place)));
            planner.reserve(more.clone());
            allowance.limit = more + &allowance.limit;
        }
        Ok(Self {
            settings: settings.clone(),
            cost,
            shapes,
            allowance,
            kept,
            account: planner.finish(),
            element: PhantomData,
        })
    }

    /// The memory that it needs, and what it has cost so far.
    pub fn costs(&self) -> Costs {
        self.account.costs()
    }

    /// Computes the divergence.
    pub fn run(&mut self, x: &Cloud<'_, T>, y: &Cloud<'_, T>) -> Result<Divergence<T>> {
        self.allowance.engine.ranks().agree(self.divergence([x, y], None))
    }

    /// The same from a warm start: the [potentials](Coupling::potentials) of an earlier plan between clouds like these. If
    /// they are far off, it starts afresh. A fixed schedule always does.
    pub fn run_from(
        &mut self,
        x: &Cloud<'_, T>,
        y: &Cloud<'_, T>,
        potentials: [ArrayView1<'_, f64>; 2],
    ) -> Result<Divergence<T>> {
        self.allowance.engine.ranks().agree(self.divergence([x, y], Some(potentials)))
    }

    fn divergence(
        &self,
        given: [&Cloud<'_, T>; 2],
        start: Option<[ArrayView1<'_, f64>; 2]>,
    ) -> Result<Divergence<T>> {
        let (settings, eps) = (&self.settings, self.settings.last_eps());
        self.account.start_call();
        for (side, [len, dim]) in self.shapes.into_iter().enumerate() {
            Points::like(NAMES[side], &given[side].points)?.check_shape(len, dim)?;
        }
        let mut lease = self.account.meter.allocator.lease();
        lease.set(self.kept.clone());
        let clouds = Clouds::new(settings, &self.allowance.engine, given)?;
        let (measures, start) = (clouds.both(), start.map(|start| clouds.scaled(start, eps)).transpose()?);
        let (setup, schedule) = self.prepare(measures)?;

        // The transports within each cloud come first, so that the progress ends with the one that takes long.
        let mut terms = Terms::zeros(setup, measures, (settings.gradients, settings.param_gradients))?;
        let (is_same, mut residual) = (measures[0] == measures[1], 0.0f64);
        for &(pair, share) in settings.transports()[1..].iter().filter(|_| !is_same) {
            let solution =
                self.solve(setup, [measures[pair[0]]; 2], &schedule, None, &settings.watch.quiet())?;
            terms.add(setup, measures, (pair, share), &solution)?;
            residual = residual.max(solution.outcome.residual);
        }
        let across = if is_same { [measures[0]; 2] } else { measures };
        let mut solution = self.solve(setup, across, &schedule, start.as_ref(), &settings.watch)?;
        if settings.reaches == [None; 2] && solution.exact.is_some() {
            // A constant can move from one potential to the other, so they are given one mean.
            let moved = (measures[0].mean_of(&solution.potentials[0])
                - measures[1].mean_of(&solution.potentials[1]))
                / 2.0;
            for (potential, sign) in solution.potentials.iter_mut().zip([-1.0, 1.0]) {
                potential.iter_mut().for_each(|own| *own += sign * moved);
            }
        }
        // Between equal clouds, all three transports are this one. With a symmetric cost they cancel.
        let cancels = is_same && settings.debias && self.cost.is_distance && setup.rates[0] == setup.rates[1];
        for &transport in settings.transports().iter().take(if is_same { 3 } else { 1 }).filter(|_| !cancels)
        {
            terms.add(setup, measures, transport, &solution)?;
        }
        if settings.debias {
            terms.add_masses(eps, measures);
        }
        clouds.restore(&mut terms);
        if !terms.is_finite() {
            return Err(overflow());
        }

        let residual = residual.max(solution.outcome.residual);
        let stop = if residual <= setup.tolerance { Stop::Converged } else { Stop::IterationLimit };
        let outcome = Outcome { residual, stop, ..solution.outcome };
        if !outcome.converged() {
            keopsc_cache::warn!(
                "the fixed schedule {outcome}; with no scaling and no extra iterations, it runs until it does"
            );
        }
        let plan = Coupling::new(
            clouds,
            (self.cost.clone(), solution.tuning),
            solution.potentials,
            eps,
            settings.watch.clone(),
        );
        let narrowed = |values: Vec<f64>| values.into_iter().map(T::from_f64).collect::<Array1<T>>();
        let names = self.cost.params.iter().map(|(name, _)| name.clone());
        Ok(Divergence {
            value: terms.value,
            outcome,
            schedule,
            potentials: terms.potentials.map(narrowed),
            weight_gradients: terms.by_weights.map(narrowed),
            point_gradients: terms.by_points.map(|slopes| slopes.map(|slopes| slopes.mapv(T::from_f64))),
            param_gradients: names.zip(terms.by_params.into_iter().map(narrowed)).collect(),
            plan,
        })
    }

    /// Checks the cost, and chooses the values of ε and how exactly the pairs are added up.
    fn prepare(&self, measures: [&Measure; 2]) -> Result<(Setup<'_>, Vec<f64>)> {
        let (Self { settings, cost, allowance, .. }, eps) = (self, self.settings.last_eps());
        let mut tuning = settings.tuning(T::DTYPE);
        let spread = if cost.is_distance {
            diameter(measures).powi(settings.p as i32)
        } else {
            for &(pair, _) in settings.transports() {
                once::check_finite(
                    (allowance, cost, tuning.is_single),
                    pair.map(|cloud| measures[cloud]),
                    pair,
                )?;
            }
            once::spread(allowance, cost, measures)?
        };
        if !(spread / eps).is_finite() {
            return Err(bad_input!(
                "the cost over ε is not finite: the costs differ by {spread}, and ε is {eps:e}"
            )
            .advise("scale the points, or use a larger blur"));
        }
        let schedule = match settings.schedule {
            Some((scaling, _)) => settings.fixed_schedule(spread, scaling)?,
            None => {
                tuning.is_single &=
                    [spread, eps.recip(), spread / eps].iter().all(|own| *own < 1e30) && eps < 1e30;
                multiscale::schedule(cost.scale * spread, eps)
            }
        };
        if let Some(pairs) = settings
            .far_pairs(&allowance.engine, self.shapes)
            .filter(|_| cost.scale * spread <= FAR_SPREAD * eps)
        {
            (tuning.accuracy, tuning.interpolated_pairs) = (settings.goal().min(1e-2) / 10.0, pairs);
        }
        let rates = settings.reaches.map(|reach| reach.map_or(0.0, |reach| reach.powi(-(settings.p as i32))));
        Ok((Setup { allowance, cost, tuning, rates, eps, tolerance: settings.goal() }, schedule))
    }

    fn solve(
        &self,
        setup: Setup<'_>,
        measures: [&Measure; 2],
        schedule: &[f64],
        start: Option<&[Vec<f64>; 2]>,
        watch: &Watch,
    ) -> Result<Solution> {
        if let Some((_, extra)) = self.settings.schedule {
            return averaged::scheduled(setup, measures, (schedule, extra), watch);
        }
        let mut method = Multiscale {
            setup,
            measures,
            watch,
            most: self.settings.max_iterations,
            iterations: 0,
            is_careful: false,
        };
        let quick = match start {
            _ if std::ptr::eq(measures[0], measures[1]) => averaged::within(setup, measures[0], watch)?,
            Some(start) => method.warm(start)?,
            None => None,
        };
        quick.map_or_else(|| method.cold(schedule), Ok)
    }
}

/// Plans the largest parts of one transport, between these of the clouds, and drops them.
fn reserve<T: Float>(
    planner: &mut Planner<'_>,
    settings: &Sinkhorn,
    (cost, tuning): (&Cost, Tuning),
    clouds: [(usize, [usize; 2]); 2],
) -> Result<()> {
    let (engine, shapes) = (planner.engine, clouds.map(|(_, shape)| shape));
    planner.temporary(|planner| {
        let (algebra, _) = problem::reserve(planner, (cost, tuning), shapes)?;
        if settings.schedule.is_none() {
            semidual::reserve(planner, &algebra, shapes[0][0].min(shapes[1][0]));
        }
        Ok(())
    })?;
    (0..2).try_for_each(|side| {
        let by = [
            settings.gradients[clouds[side].0],
            side == 0 && settings.param_gradients && !cost.params.is_empty(),
        ];
        let reduction = match by {
            [false, false] => cost.reduction(Wanted::LogSum, tuning)?,
            _ => cost.slopes(side, by, tuning)?,
        };
        let [own, other] = [side, 1 - side].map(|side| Operand::<T>::placeholder(None, shapes[side]));
        let args =
            cost.args(side, own?, other?, 1.0).j(COLUMN, Operand::placeholder(None, [shapes[1 - side][0]])?);
        let args = if by == [false; 2] { args } else { args.with(COTANGENT, T::default()) };
        planner.temporary(|planner| planner.plan(engine, &reduction, &args).map(drop))
    })
}
