//! Gaussian processes, whose parameters are learned by marginal likelihood.

mod cholesky;
mod fit;
mod iterative;
mod learn;
mod likelihood;
mod local;
mod plan;
mod posterior;
mod space;
mod start;
mod vecchia;

use std::fmt;
use std::ops::ControlFlow;
use std::str::FromStr;
use std::sync::Arc;

pub use plan::{LogLikelihood, ProcessPlan, ProcessSummary};
pub use posterior::Posterior;

use super::kernel::Kernel;
use super::status::{Status, Watch};
use super::vecchia::NEIGHBORS;
use crate::api::{Engine, Float, Operand};
use crate::base::{Error, Result, bad_input};

/// How a Gaussian process finds its likelihood and its predictions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ProcessMethod {
    /// Cholesky up to 3000 points, iterative up to 10000, and Vecchia beyond that or if the budget asks for it.
    Auto,
    /// Exact, in time n³ and memory n².
    Cholesky,
    /// Each point depends on its neighbours alone. Time and memory are linear.
    Vecchia,
    /// Exact means and variances, in time n² and linear memory. The likelihood is an estimate, with a standard error.
    Iterative,
}

impl fmt::Display for ProcessMethod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["auto", "cholesky", "vecchia", "iterative"][*self as usize])
    }
}

/// Reads the name in any case. `exact` is another for `iterative`.
impl FromStr for ProcessMethod {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "cholesky" => Ok(Self::Cholesky),
            "vecchia" => Ok(Self::Vecchia),
            "iterative" | "exact" => Ok(Self::Iterative),
            _ => Err(bad_input!("unknown method `{text}`")
                .advise("a Gaussian process has auto, cholesky, vecchia and iterative")),
        }
    }
}

/// What a fitted Gaussian process has beside its mean.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Process {
    /// The one that was used.
    pub method: ProcessMethod,
    /// Of a point, in Vecchia's likelihood.
    pub neighbors: usize,
    /// What the kernel is multiplied by.
    pub variance: f64,
    /// The variance of the noise in a new observation.
    pub noise: f64,
    /// For each output, what its deviations are multiplied by. A single output has 1.
    pub scales: Vec<f64>,
    /// The log marginal likelihood of the training targets.
    pub log_likelihood: f64,
    /// Of that, where it is an estimate.
    pub standard_error: f64,
    /// The noise of each training point, over the variance.
    pub(super) ratios: Arc<[f64]>,
}

/// The settings of a Gaussian process: y = mean + f(x) + noise, where f has the covariance variance·k.
///
/// It learns the variance, the noise, and every parameter of the kernel that is not stated. It computes in `f64`.
///
/// ```
/// use keopsc::ndarray::{Array1, array};
/// use keopsc::solve::GaussianProcess;
/// use keopsc::{Device, Engine};
///
/// let engine = Engine::new(Device::Cpu)?;
/// let x = Array1::<f64>::linspace(0.0, 6.0, 40);
/// let y = x.sin() + (&x * 99.0).sin() / 100.0;
///
/// let (model, summary) = GaussianProcess::new("matern:2.5".parse()?).plan(&engine, &x, &y)?.fit()?;
/// assert!(summary.outcome.converged());
/// let at = array![1.0, 9.0];
/// let (means, deviations) = (model.predict(&engine, &at)?, model.predict_std(&engine, &at)?);
/// assert!((means[[0, 0]] - f64::sin(1.0)).abs() < 0.02 && deviations[[1, 0]] > 10.0 * deviations[[0, 0]]);
/// # Ok::<(), keopsc::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct GaussianProcess {
    kernel: Kernel,
    method: ProcessMethod,
    variance: Option<f64>,
    noise: Option<Vec<f64>>,
    has_intercept: bool,
    neighbors: usize,
    max_iterations: usize,
    accuracy: f64,
    seed: u64,
    watch: Watch,
}

impl GaussianProcess {
    /// Starts from the default settings.
    pub fn new(kernel: Kernel) -> Self {
        Self {
            kernel,
            method: ProcessMethod::Auto,
            variance: None,
            noise: None,
            has_intercept: true,
            neighbors: NEIGHBORS,
            max_iterations: 200,
            accuracy: 0.0,
            seed: 0,
            watch: Watch::default(),
        }
    }

    /// The default is [`ProcessMethod::Auto`].
    pub fn method(self, method: ProcessMethod) -> Self {
        Self { method, ..self }
    }

    /// States what the kernel is multiplied by.
    pub fn variance(self, variance: f64) -> Self {
        Self { variance: Some(variance), ..self }
    }

    /// States the variance of the noise: one for all points, or one for each. New points then have none.
    pub fn noise(self, variances: &[f64]) -> Self {
        Self { noise: Some(variances.to_vec()), ..self }
    }

    /// Whether the process has the mean of y, which is the default, or 0.
    pub fn intercept(self, has_intercept: bool) -> Self {
        Self { has_intercept, ..self }
    }

    /// The neighbours of a point in Vecchia's likelihood, from 1 to 191. The default is 31, and a prediction takes twice as many.
    pub fn neighbors(self, neighbors: usize) -> Self {
        Self { neighbors, ..self }
    }

    /// The most steps in each stage of learning. The default is 200.
    pub fn max_iterations(self, max_iterations: usize) -> Self {
        Self { max_iterations, ..self }
    }

    /// Lets the iterative method's products interpolate, as with [`Reduction::accuracy`](crate::Reduction::accuracy).
    pub fn accuracy(self, accuracy: f64) -> Self {
        Self { accuracy, ..self }
    }

    /// The seed of the points' order and of the probes. The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Sets what is called as the work goes on, from any thread. `Break` cancels the fit.
    pub fn on_progress(self, callback: impl Fn(Status) -> ControlFlow<()> + Send + Sync + 'static) -> Self {
        Self { watch: Watch::new(callback), ..self }
    }

    /// Compiles, and sizes the work for points `x` and targets `y`. It reads neither, and allocates nothing large.
    pub fn plan<'a, T: Float>(
        &self,
        engine: &Engine,
        x: impl Into<Operand<'a, T>>,
        y: impl Into<Operand<'a, T>>,
    ) -> Result<ProcessPlan<'a, T>> {
        engine.ranks().agree(ProcessPlan::new(self, engine, [x.into(), y.into()], None))
    }

    /// The same, where each point's noise is divided by its weight, which must be above 0.
    pub fn plan_weighted<'a, T: Float>(
        &self,
        engine: &Engine,
        x: impl Into<Operand<'a, T>>,
        y: impl Into<Operand<'a, T>>,
        weights: impl Into<Operand<'a, T>>,
    ) -> Result<ProcessPlan<'a, T>> {
        engine.ranks().agree(ProcessPlan::new(self, engine, [x.into(), y.into()], Some(weights.into())))
    }
}
