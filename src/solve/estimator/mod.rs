//! Regression and classification that choose what the user leaves out, by validation.

mod centres;
mod fit;
mod folds;
mod leave_one_out;
mod plan;
mod scores;
mod selection;

use std::ops::ControlFlow;
use std::sync::Arc;

use ndarray::{Array2, ArrayView2};
pub use plan::{EstimatorPlan, Summary};
pub use scores::Scores;

use super::falkon::{Falkon, Method};
use super::kernel::{Family, Kernel};
use super::scaling::Scaling;
use super::status::Status;
use crate::api::{Engine, Float, Operand, Target};
use crate::base::{Dtype, Result};

/// The settings of a fit by [`Falkon`], with an intercept. What is not stated is chosen from the data: the scaling of the
/// features, the kernel's `sigma`, the penalty and the number of centres. What is stated is in the data's own units.
///
/// ```
/// use keopsc::ndarray::{Array1, array};
/// use keopsc::solve::Estimator;
/// use keopsc::{Device, Engine};
///
/// let engine = Engine::new(Device::Cpu)?;
/// let x = Array1::<f64>::linspace(1900.0, 2020.0, 200);
/// let y = (&x / 10.0).sin() + 1013.0;
///
/// let (model, summary) = Estimator::new("gaussian".parse()?).plan(&engine, &x, &y)?.fit()?;
/// assert!(summary.validation.is_some_and(|scores| scores.error < scores.baseline / 1000.0));
/// assert!((model.predict(&engine, &array![2000.0])?[[0, 0]] - 1013.0 - f64::sin(200.0)).abs() < 1e-3);
/// # Ok::<(), keopsc::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Estimator {
    falkon: Falkon,
    penalty: Option<f64>,
    standardize: Option<bool>,
    is_classifier: bool,
    uses_kmeans: bool,
    center_points: Option<Arc<Array2<f64>>>,
}

impl Estimator {
    /// A `sigma` is chosen unless [`Kernel::param`] or a constructor has stated it, so parse the kernel's name.
    pub fn new(kernel: Kernel) -> Self {
        let mut falkon = Falkon::new(kernel).method(Method::Auto);
        falkon.has_intercept = true;
        Self {
            falkon,
            penalty: None,
            standardize: None,
            is_classifier: false,
            uses_kmeans: false,
            center_points: None,
        }
    }

    /// States the weight of the model's squared norm, beside the mean loss.
    pub fn penalty(self, penalty: f64) -> Self {
        Self { penalty: Some(penalty), ..self }
    }

    /// Whether the model has an intercept, which is not penalised. The default is that it has.
    pub fn intercept(mut self, has_intercept: bool) -> Self {
        self.falkon.has_intercept = has_intercept;
        self
    }

    /// States whether the features are standardised. By default that is tried only where no stated number depends on their units.
    pub fn standardize(self, standardize: bool) -> Self {
        Self { standardize: Some(standardize), ..self }
    }

    /// Takes y as classes: one column of -1 and 1, or a column for each class, of which a point's own is positive.
    pub fn classifier(self) -> Self {
        Self { is_classifier: true, ..self }
    }

    /// A classifier with the logistic loss, whose model has [probabilities](super::Model::probabilities).
    pub fn logistic(self) -> Self {
        Self { falkon: self.falkon.logistic(), is_classifier: true, ..self }
    }

    /// States the number of centres. By default there are 1000, and up to 4000 while validation gains by them.
    pub fn centers(self, count: usize) -> Self {
        Self { falkon: self.falkon.centers(count), center_points: None, ..self }
    }

    /// Takes these rows as the centres.
    pub fn center_rows(self, rows: impl IntoIterator<Item = usize>) -> Self {
        Self { falkon: self.falkon.center_rows(rows), center_points: None, uses_kmeans: false, ..self }
    }

    /// Takes these points as the centres.
    pub fn center_points(self, points: ArrayView2<'_, f64>) -> Self {
        Self { center_points: Some(Arc::new(points.to_owned())), uses_kmeans: false, ..self }
    }

    /// Moves the centres by k-means. Their number is then 1000 by default.
    pub fn kmeans(self) -> Self {
        Self { uses_kmeans: true, ..self }
    }

    /// The seed from which centres and samples are drawn. The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { falkon: self.falkon.seed(seed), ..self }
    }

    /// The method of the final fit. The default is [`Method::Auto`].
    pub fn method(self, method: Method) -> Self {
        Self { falkon: self.falkon.method(method), ..self }
    }

    /// As [`Falkon::jitter`].
    pub fn jitter(self, jitter: f64) -> Self {
        Self { falkon: self.falkon.jitter(jitter), ..self }
    }

    /// As [`Falkon::max_iterations`], but it does not change the method.
    pub fn max_iterations(self, max_iterations: usize) -> Self {
        Self { falkon: self.falkon.max_iterations(max_iterations), ..self }
    }

    /// As [`Falkon::tolerance`].
    pub fn tolerance(self, tolerance: f64) -> Self {
        Self { falkon: self.falkon.tolerance(tolerance), ..self }
    }

    /// As [`Falkon::accuracy`], for the final fit.
    pub fn accuracy(self, accuracy: f64) -> Self {
        Self { falkon: self.falkon.accuracy(accuracy), ..self }
    }

    /// Sets what is called as the work goes on, from any thread. `Break` cancels the fit.
    pub fn on_progress(self, callback: impl Fn(Status) -> ControlFlow<()> + Send + Sync + 'static) -> Self {
        Self { falkon: self.falkon.on_progress(callback), ..self }
    }

    /// Compiles, and sizes the largest fit that it may try. It reads neither array, and allocates nothing large.
    pub fn plan<'a, T: Float>(
        &self,
        engine: &Engine,
        x: impl Into<Operand<'a, T>>,
        y: impl Into<Operand<'a, T>>,
    ) -> Result<EstimatorPlan<'a, T>> {
        engine.ranks().agree(EstimatorPlan::new(self, engine, [x.into(), y.into()], None))
    }

    /// The same, with a weight for each point.
    pub fn plan_weighted<'a, T: Float>(
        &self,
        engine: &Engine,
        x: impl Into<Operand<'a, T>>,
        y: impl Into<Operand<'a, T>>,
        weights: impl Into<Operand<'a, T>>,
    ) -> Result<EstimatorPlan<'a, T>> {
        engine.ranks().agree(EstimatorPlan::new(self, engine, [x.into(), y.into()], Some(weights.into())))
    }

    /// As [`Falkon::precompile`], with the features scaled and as they are.
    pub fn precompile(
        &self,
        engine: &Engine,
        dim: usize,
        outputs: usize,
        target: Target,
        dtype: Dtype,
    ) -> Result<usize> {
        let scalings = [None]
            .into_iter()
            .chain((self.falkon.kernel.family != Family::Formula).then(|| Some(Scaling::none(dim))));
        scalings.map(|scaling| self.template(scaling).precompile(engine, dim, outputs, target, dtype)).sum()
    }

    fn chooses_width(&self) -> bool {
        self.falkon.kernel.unstated().iter().any(|name| name == "sigma")
    }

    /// Whether a fit may standardise the features.
    fn may_scale(&self) -> bool {
        let kernel = &self.falkon.kernel;
        self.standardize.unwrap_or(match kernel.family {
            Family::Radial => self.chooses_width(),
            // Here the penalty has the features' units too.
            Family::DotProduct => self.penalty.is_none() && !kernel.has_stated(),
            Family::Periodic | Family::Formula => false,
        })
    }

    /// Falkon's settings, with a value for a `sigma` that is still to be chosen.
    fn template(&self, scaling: Option<Scaling>) -> Falkon {
        let mut falkon = self.falkon.clone();
        if self.chooses_width() {
            falkon.kernel = falkon.kernel.start("sigma", &[1.0]);
        }
        (falkon.scaling, falkon.is_checked) = (scaling, true);
        falkon
    }
}
