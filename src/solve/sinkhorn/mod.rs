//! Entropic optimal transport between two weighted clouds of points, and the Sinkhorn divergence.
//!
//! `plan` runs each transport by `multiscale` or `averaged`, which work on a `problem`, and adds up their `terms`.

mod algebra;
mod averaged;
mod clouds;
mod cost;
mod coupling;
mod divergence;
mod measure;
mod multiscale;
mod once;
mod passes;
mod plan;
mod problem;
mod semidual;
mod terms;

use std::ops::ControlFlow;

use ndarray::ArrayView1;

pub use coupling::Coupling;
pub use divergence::Divergence;
pub use plan::SinkhornPlan;

use self::clouds::Clouds;
use super::Kernel;
use super::status::{Status, Watch, check_amount};
use crate::api::{Engine, Float, Operand};
use crate::base::{Result, bad_input};

/// A schedule is refused if it would be longer.
const MOST_STEPS: f64 = 1e6;
/// Of a fixed schedule.
const SCALING: f64 = 0.5;

/// Points, with a row for each, and their weights.
#[derive(Clone, Debug)]
pub struct Cloud<'a, T> {
    points: Operand<'a, T>,
    weights: Option<Operand<'a, T>>,
}

impl<'a, T: Float> Cloud<'a, T> {
    /// Equal weights, which add up to 1.
    pub fn new(points: impl Into<Operand<'a, T>>) -> Self {
        Self { points: points.into(), weights: None }
    }

    /// A weight for each point, which may be 0.
    pub fn weighted(points: impl Into<Operand<'a, T>>, weights: impl Into<Operand<'a, T>>) -> Self {
        Self { points: points.into(), weights: Some(weights.into()) }
    }
}

/// The settings of an entropic transport. By default it is the debiased divergence for the cost |x - y|²/2, solved until the
/// marginals are met within 1e-3. A run that cannot get there is an error.
///
/// ```
/// use keopsc::ndarray::array;
/// use keopsc::solve::{Cloud, Sinkhorn};
/// use keopsc::{Device, Engine};
///
/// let (x, y) = (array![[0.0f64, 0.0], [1.0, 0.0]], array![[0.0, 2.0], [1.0, 2.0]]);
/// let sinkhorn = Sinkhorn::new(0.05).gradients([true, false]);
/// let result = sinkhorn.run(&Engine::new(Device::Cpu)?, &Cloud::new(&x), &Cloud::new(&y))?;
/// assert!((result.value() - 2.0).abs() < 1e-6);
/// assert!((result.point_gradients()[0].unwrap()[[0, 1]] + 1.0).abs() < 1e-6);
/// # Ok::<(), keopsc::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Sinkhorn {
    blur: f64,
    p: u32,
    epsilon: Option<f64>,
    cost: Option<Kernel>,
    debias: bool,
    reaches: [Option<f64>; 2],
    gradients: [bool; 2],
    param_gradients: bool,
    /// The scaling and the extra iterations of a fixed schedule.
    schedule: Option<(f64, usize)>,
    max_iterations: usize,
    tolerance: Option<f64>,
    truncation: Option<f64>,
    accuracy: Option<f64>,
    watch: Watch,
}

impl Sinkhorn {
    /// ε is blur^p, so `blur` is the finest length that counts.
    pub fn new(blur: f64) -> Self {
        Self {
            blur,
            p: 2,
            epsilon: None,
            cost: None,
            debias: true,
            reaches: [None; 2],
            gradients: [false; 2],
            param_gradients: false,
            schedule: None,
            max_iterations: 10_000,
            tolerance: None,
            truncation: None,
            accuracy: None,
            watch: Watch::default(),
        }
    }

    /// 1 for the cost |x - y|, or 2, the default, for |x - y|²/2. With a formula, it only turns lengths into costs.
    pub fn p(self, p: u32) -> Self {
        Self { p, ..self }
    }

    /// The cost as a formula in `x` and `y`, with its parameters. It must be finite for every pair.
    pub fn cost(self, cost: Kernel) -> Self {
        Self { cost: Some(cost), ..self }
    }

    /// Sets ε itself, in place of blur^p.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon: Some(epsilon), ..self }
    }

    /// Whether to subtract half of each cloud's transport to itself, which makes the value 0 for equal clouds. The default is
    /// to. Otherwise the value is ⟨P, cost⟩ + ε·KL(P | a⊗b), plus the penalties of any reach.
    pub fn debias(self, debias: bool) -> Self {
        Self { debias, ..self }
    }

    /// The unbalanced form: mass appears or vanishes sooner than travel much further than `reach`. Each marginal has the
    /// penalty reach^p·KL.
    pub fn reach(self, reach: f64) -> Self {
        self.reaches([Some(reach); 2])
    }

    /// The same for x and for y. A side with none keeps its weights exactly.
    pub fn reaches(self, reaches: [Option<f64>; 2]) -> Self {
        Self { reaches, ..self }
    }

    /// Whether to compute the gradient by the points of x, and by those of y. The default is neither.
    pub fn gradients(self, gradients: [bool; 2]) -> Self {
        Self { gradients, ..self }
    }

    /// Whether to compute the gradients by the cost's parameters. The default is not to.
    pub fn param_gradients(self, param_gradients: bool) -> Self {
        Self { param_gradients, ..self }
    }

    /// Asks for GeomLoss's fixed schedule, which need not converge, and warns if it has not. It takes one step at each blur
    /// from the clouds' diameter down, and this is the ratio of each to the one before.
    pub fn scaling(self, scaling: f64) -> Self {
        Self { schedule: Some((scaling, self.schedule.map_or(0, |own| own.1))), ..self }
    }

    /// Asks for the fixed schedule too, with a scaling of 0.5 unless that is set. This is the most steps that follow it, at
    /// the last ε, until it converges.
    pub fn extra_iterations(self, extra_iterations: usize) -> Self {
        Self { schedule: Some((self.schedule.map_or(SCALING, |own| own.0), extra_iterations)), ..self }
    }

    /// The most iterations of one transport, if there is no fixed schedule. The default is 10000.
    pub fn max_iterations(self, max_iterations: usize) -> Self {
        Self { max_iterations, ..self }
    }

    /// The residual at which it has converged: the share of the mass by which the transport plans miss their marginals.
    /// The default is 1e-3, or twice the truncation or the accuracy if that is more. For a fixed schedule it is 0.01.
    pub fn tolerance(self, tolerance: f64) -> Self {
        Self { tolerance: Some(tolerance), ..self }
    }

    /// Lets each log-sum skip far pairs, as with [`Reduction::tolerance`](crate::Reduction::tolerance). The default is a
    /// twentieth of the tolerance, and 0 for a fixed schedule.
    pub fn truncation(self, truncation: f64) -> Self {
        Self { truncation: Some(truncation), ..self }
    }

    /// Lets each log-sum interpolate, as with [`Reduction::accuracy`](crate::Reduction::accuracy); 0 forbids that. By
    /// default, large clouds under a wide blur take a tenth of the tolerance, unless there is a fixed schedule.
    pub fn accuracy(self, accuracy: f64) -> Self {
        Self { accuracy: Some(accuracy), ..self }
    }

    /// Sets what is called as the work goes on. `Break` cancels it.
    pub fn on_progress(self, callback: impl Fn(Status) -> ControlFlow<()> + Send + Sync + 'static) -> Self {
        Self { watch: Watch::new(callback), ..self }
    }

    /// Compiles, and sizes the work for clouds of these shapes.
    pub fn plan<T: Float>(
        &self,
        engine: &Engine,
        x: &Cloud<'_, T>,
        y: &Cloud<'_, T>,
    ) -> Result<SinkhornPlan<T>> {
        engine.ranks().agree(self.check().and_then(|()| SinkhornPlan::new(self, engine, [x, y])))
    }

    /// Plans, and runs once.
    pub fn run<T: Float>(
        &self,
        engine: &Engine,
        x: &Cloud<'_, T>,
        y: &Cloud<'_, T>,
    ) -> Result<Divergence<T>> {
        self.plan(engine, x, y)?.run(x, y)
    }

    /// The transport plan that has these [potentials](Coupling::potentials), with no solve. It computes in `f64`.
    pub fn coupling<T: Float>(
        &self,
        engine: &Engine,
        x: &Cloud<'_, T>,
        y: &Cloud<'_, T>,
        potentials: [ArrayView1<'_, f64>; 2],
    ) -> Result<Coupling> {
        self.check()?;
        let ((cost, _), clouds) = (self.cost_between([x, y])?, Clouds::new(self, engine, [x, y])?);
        let (scaled, tuning) =
            (clouds.scaled(potentials, self.last_eps())?, self.tuning(crate::base::Dtype::F64));
        Ok(Coupling::new(clouds, (cost, tuning), scaled, self.last_eps(), self.watch.clone()))
    }

    fn last_eps(&self) -> f64 {
        self.epsilon.unwrap_or(self.blur.powi(self.p as i32))
    }

    fn goal(&self) -> f64 {
        let loosest = [self.truncation, self.accuracy].into_iter().flatten().fold(0.0, f64::max);
        self.tolerance.unwrap_or(if self.schedule.is_some() { 1e-2 } else { (2.0 * loosest).max(1e-3) })
    }

    fn check(&self) -> Result<()> {
        if ![1, 2].contains(&self.p) {
            return Err(
                bad_input!("p must be 1 or 2, not {}", self.p).advise("give any other cost as a formula")
            );
        }
        let lengths = [("blur", Some(self.blur)), ("reach", self.reaches[0]), ("reach", self.reaches[1])];
        for (name, length) in lengths.into_iter().filter_map(|(name, length)| Some((name, length?))) {
            if !(length > 0.0 && length.powi(2).is_normal()) {
                return Err(bad_input!("the {name} must be positive and finite, not {length}"));
            }
        }
        if let Some(epsilon) = self.epsilon.filter(|&epsilon| !(epsilon > 0.0 && epsilon.is_normal())) {
            return Err(bad_input!("epsilon must be positive and finite, not {epsilon}"));
        }
        if let Some((scaling, _)) = self.schedule.filter(|&(scaling, _)| !(scaling > 0.0 && scaling < 1.0)) {
            return Err(bad_input!("the scaling must be between 0 and 1, not {scaling}"));
        }
        let amounts =
            [("tolerance", self.tolerance), ("truncation", self.truncation), ("accuracy", self.accuracy)];
        amounts.into_iter().try_for_each(|(name, amount)| check_amount(name, amount.unwrap_or(0.0)))
    }

    /// The values of ε, where the largest cost is about a length to the power p.
    fn fixed_schedule(&self, largest: f64, scaling: f64) -> Result<Vec<f64>> {
        let length = |cost: f64| if self.p == 2 { cost.sqrt() } else { cost };
        let (diameter, blur) = (length(largest), self.epsilon.map_or(self.blur, length));
        // Clouds with no extent start at the blur.
        let start = if diameter > blur * 1e-3 { diameter } else { blur };
        let steps = ((blur / start).ln() / scaling.ln()).ceil().max(0.0);
        if steps > MOST_STEPS {
            return Err(bad_input!(
                "going from a diameter of {start} to a blur of {blur} takes too many steps"
            )
            .advise("use a smaller scaling"));
        }
        let blurs = [start].into_iter().chain((0..steps as i32).map(|step| start * scaling.powi(step)));
        Ok(blurs.map(|blur| blur.powi(self.p as i32)).chain([self.last_eps()]).collect())
    }
}
