//! The Sinkhorn divergence between two weighted clouds of points (Feydy and others, 2019).

mod plan;
mod resident;
mod softmin;

use std::ops::ControlFlow;

use ndarray::{Array1, Array2, ArrayView1, ArrayView2};

pub use plan::SinkhornPlan;

use super::status::{Status, Watch, check_amount};
use crate::api::{Engine, Float, Operand};
use crate::base::{Result, bad_input};
use crate::linalg::Outcome;

/// A schedule is refused if it would be longer.
const MOST_STEPS: f64 = 1e6;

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

/// The settings of a Sinkhorn divergence, for the cost |x - y|²/2. The defaults, and the results, are GeomLoss's.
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
    scaling: f64,
    reach: Option<f64>,
    gradients: [bool; 2],
    extra_iterations: usize,
    tolerance: f64,
    truncation: f64,
    accuracy: f64,
    watch: Watch,
}

impl Sinkhorn {
    /// ε ends at blur², so `blur` is the finest length that counts.
    pub fn new(blur: f64) -> Self {
        Self {
            blur,
            scaling: 0.5,
            reach: None,
            gradients: [false; 2],
            extra_iterations: 0,
            tolerance: 1e-2,
            truncation: 0.0,
            accuracy: 0.0,
            watch: Watch::default(),
        }
    }

    /// The ratio of each blur to the one before, from the clouds' diameter down. The default is 0.5; 0.9 is slower, and
    /// more accurate.
    pub fn scaling(self, scaling: f64) -> Self {
        Self { scaling, ..self }
    }

    /// The unbalanced form: mass appears or vanishes sooner than travel much further than `reach`.
    pub fn reach(self, reach: f64) -> Self {
        Self { reach: Some(reach), ..self }
    }

    /// Whether to compute the gradient by the points of x, and by those of y. The default is neither.
    pub fn gradients(self, gradients: [bool; 2]) -> Self {
        Self { gradients, ..self }
    }

    /// The most iterations at the last ε, after the schedule, until it converges. The default is 0.
    pub fn extra_iterations(self, extra_iterations: usize) -> Self {
        Self { extra_iterations, ..self }
    }

    /// The residual at which it has converged: the share of the mass by which the transport plans miss their marginals.
    /// The default is 0.01.
    pub fn tolerance(self, tolerance: f64) -> Self {
        Self { tolerance, ..self }
    }

    /// Lets each log-sum skip far pairs, as with [`Reduction::tolerance`](crate::Reduction::tolerance).
    pub fn truncation(self, truncation: f64) -> Self {
        Self { truncation, ..self }
    }

    /// Lets each log-sum interpolate, as with [`Reduction::accuracy`](crate::Reduction::accuracy). The default, 0, is exact.
    pub fn accuracy(self, accuracy: f64) -> Self {
        Self { accuracy, ..self }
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

    fn check(&self) -> Result<()> {
        for (name, length) in [("blur", self.blur), ("reach", self.reach.unwrap_or(1.0))] {
            if !(length > 0.0 && length.powi(2).is_normal()) {
                return Err(bad_input!("the {name} must be positive and finite, not {length}"));
            }
        }
        if !(self.scaling > 0.0 && self.scaling < 1.0) {
            return Err(bad_input!("the scaling must be between 0 and 1, not {}", self.scaling));
        }
        check_amount("tolerance", self.tolerance).and_then(|()| check_amount("truncation", self.truncation))
    }

    /// The values of ε.
    fn schedule(&self, diameter: f64) -> Result<Vec<f64>> {
        // Clouds with no extent start at the blur.
        let start = if diameter > self.blur * 1e-3 { diameter } else { self.blur };
        let steps = ((self.blur / start).ln() / self.scaling.ln()).ceil().max(0.0);
        if steps > MOST_STEPS {
            return Err(bad_input!(
                "going from a diameter of {start} to a blur of {} takes too many steps",
                self.blur
            )
            .advise("use a smaller scaling"));
        }
        let blurs = (0..steps as i32).map(|step| start * self.scaling.powi(step));
        Ok([start].into_iter().chain(blurs).chain([self.blur]).map(|blur| blur * blur).collect())
    }
}

/// A Sinkhorn divergence, with its potentials and gradients. Each pair is for x, then for y.
#[derive(Clone, Debug)]
pub struct Divergence<T> {
    value: f64,
    outcome: Outcome,
    schedule: Vec<f64>,
    potentials: [Array1<T>; 2],
    weight_gradients: [Array1<T>; 2],
    point_gradients: [Option<Array2<T>>; 2],
}

impl<T: Float> Divergence<T> {
    /// The divergence, which is 0 for equal clouds.
    pub fn value(&self) -> f64 {
        self.value
    }

    /// The iterations, and how far the transport plans are from their marginals.
    pub fn outcome(&self) -> Outcome {
        self.outcome
    }

    /// The ε of each iteration of the schedule.
    pub fn schedule(&self) -> &[f64] {
        &self.schedule
    }

    /// The debiased dual potentials.
    pub fn potentials(&self) -> [ArrayView1<'_, T>; 2] {
        self.potentials.each_ref().map(|values| values.view())
    }

    /// The gradients by the weights.
    pub fn weight_gradients(&self) -> [ArrayView1<'_, T>; 2] {
        self.weight_gradients.each_ref().map(|values| values.view())
    }

    /// The gradients by the points that [`Sinkhorn::gradients`] asked for.
    pub fn point_gradients(&self) -> [Option<ArrayView2<'_, T>>; 2] {
        self.point_gradients.each_ref().map(|values| values.as_ref().map(|values| values.view()))
    }
}
