//! Falkon: kernel ridge regression on Nyström centres (Rudi, Carratino and Rosasco, 2017).

mod factors;
mod features;
mod logistic;
mod method;
mod normal;
mod plan;
mod resident;
mod solver;

use std::ops::ControlFlow;
use std::sync::Arc;

pub use logistic::{log_loss, log_partition};
pub use method::Method;
pub use plan::FalkonPlan;
pub use solver::Fitted;

use super::kernel::{Kernel, VECTOR, WEIGHT};
use super::matrix::device_reductions;
use super::planner::Planner;
use super::points::Points;
use super::random::sample;
use super::scaling::Scaling;
use super::status::{Status, Watch};
use crate::api::{Engine, Float, Operand, Target};
use crate::base::{Dtype, Error, Result, bad_input};
use crate::exec::cuda::blas;

pub const DEFAULT_CENTERS: usize = 1000;

#[derive(Clone, Debug)]
pub enum Centers {
    /// With no number, there is no warning if the rows are too few.
    Drawn(Option<usize>),
    Rows(Arc<[usize]>),
}

/// The arrays of a fit.
#[derive(Clone)]
pub struct Data<'a, T> {
    pub x: Points<'a, T>,
    pub y: Points<'a, T>,
    pub weights: Option<Points<'a, T>>,
    pub centres: Points<'a, T>,
    /// Those of x that are the centres, if they are.
    pub rows: Option<Arc<[usize]>>,
    /// What the sum of the losses is multiplied by.
    pub scale: f64,
}

impl<'a, T: Float> Data<'a, T> {
    /// With every row as a centre.
    pub fn new([x, y]: [Operand<'a, T>; 2], weights: Option<Operand<'a, T>>) -> Result<Self> {
        let (x, y) = (Points::new("x", x)?, Points::new("y", y)?);
        let weights = weights.map(|weights| Points::new("the array of weights", weights)).transpose()?;
        x.check_not_empty()?;
        x.check_same_len(&y)?;
        weights.iter().try_for_each(|weights| weights.check_shape(x.len(), 1))?;
        Ok(Self { centres: x.clone(), rows: None, scale: 1.0 / x.len() as f64, x, y, weights })
    }

    pub fn with_center_rows(self, rows: Arc<[usize]>) -> Self {
        Self { centres: self.x.select(rows.clone()), rows: Some(rows), ..self }
    }

    pub fn weight(&self, row: usize) -> f64 {
        self.weights.as_ref().map_or(1.0, |weights| weights.first(row).to_f64())
    }

    pub fn mean_weight(&self) -> f64 {
        self.scale * (0..self.x.len()).map(|row| self.weight(row)).sum::<f64>()
    }

    /// Checks that every value is finite, and that no weight is negative.
    pub fn check_values(&self, engine: &Engine, watch: &Watch) -> Result<()> {
        self.x.check_finite(engine, watch)?;
        self.y.check_finite(engine, watch)?;
        self.weights.iter().try_for_each(|weights| weights.check_weights(&self.x))
    }

    fn widened(&self) -> Data<'a, f64> {
        let [x, y, centres] = [&self.x, &self.y, &self.centres].map(Points::widened);
        Data {
            x,
            y,
            weights: self.weights.as_ref().map(Points::widened),
            centres,
            rows: self.rows.clone(),
            scale: self.scale,
        }
    }
}

/// The settings of a Falkon fit.
///
/// With K the kernel between the n points and M of them, the centres, and W the weights, a fit solves
/// (Kᵀ·W·K/n + penalty·(K_MM + jitter·M·I))·α = Kᵀ·W·y/n. It takes the data as they are, and has no intercept:
/// [`Estimator`](super::Estimator) adds that, and chooses the settings.
///
/// ```
/// use keopsc::ndarray::{Array1, array};
/// use keopsc::solve::{Falkon, Kernel};
/// use keopsc::{Device, Engine};
///
/// let engine = Engine::new(Device::Cpu)?;
/// let x = Array1::<f64>::linspace(-3.0, 3.0, 500);
/// let y = x.sin();
///
/// let mut plan = Falkon::new(Kernel::gaussian(1.0)).centers(40).plan(&engine, &x, &y)?;
/// assert!(plan.costs().planned_bytes() < 1 << 20);
/// for penalty in [1e-4, 1e-6] {
///     let (model, outcome) = plan.fit(penalty)?;
///     assert!(outcome.converged(), "{outcome}");
///     assert!((model.predict(&engine, &array![1.0])?[[0, 0]] - f64::sin(1.0)).abs() < 1e-2);
/// }
/// # Ok::<(), keopsc::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Falkon {
    pub(super) kernel: Kernel,
    pub(super) centers: Centers,
    pub(super) seed: u64,
    jitter: f64,
    pub(super) method: Option<Method>,
    pub(super) max_iterations: Option<usize>,
    pub(super) tolerance: Option<f64>,
    pub(super) accuracy: f64,
    pub(super) is_logistic: bool,
    pub(super) watch: Watch,
    // The rest is for an estimator.
    pub(super) scaling: Option<Scaling>,
    pub(super) has_intercept: bool,
    /// The rows whose leverages are wanted.
    pub(super) validated: usize,
    /// Whether the data are known to be finite.
    pub(super) is_checked: bool,
    /// Whether Newton's method goes on from the last fit.
    pub(super) is_warm: bool,
}

impl Falkon {
    /// Starts from the default settings.
    pub fn new(kernel: Kernel) -> Self {
        Self {
            kernel,
            centers: Centers::Drawn(None),
            seed: 0,
            jitter: 0.0,
            method: None,
            max_iterations: None,
            tolerance: None,
            accuracy: 0.0,
            is_logistic: false,
            watch: Watch::default(),
            scaling: None,
            has_intercept: false,
            validated: 0,
            is_checked: false,
            is_warm: false,
        }
    }

    /// Draws this many centres from the rows, or takes all if they are fewer. The default is 1000.
    pub fn centers(self, count: usize) -> Self {
        Self { centers: Centers::Drawn(Some(count)), ..self }
    }

    /// Takes these rows as the centres.
    pub fn center_rows(self, rows: impl IntoIterator<Item = usize>) -> Self {
        Self { centers: Centers::Rows(rows.into_iter().collect()), ..self }
    }

    /// The seed from which centres are drawn. The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Adds jitter·M to the diagonal of the centres' matrix. The default is 0, since centres that add nothing are left out.
    pub fn jitter(self, jitter: f64) -> Self {
        Self { jitter, ..self }
    }

    /// The default is [`Method::Auto`], or [`Method::Iterative`] if [`Self::max_iterations`] is set.
    pub fn method(self, method: Method) -> Self {
        Self { method: Some(method), ..self }
    }

    /// The most iterations of conjugate gradients, or with the logistic loss, of Newton's method. The default is 100.
    pub fn max_iterations(self, max_iterations: usize) -> Self {
        Self { max_iterations: Some(max_iterations), ..self }
    }

    /// The relative residual, of the preconditioned system, at which a fit has converged. The default is 1e-4 in `f32`
    /// and 1e-7 in `f64`.
    pub fn tolerance(self, tolerance: f64) -> Self {
        Self { tolerance: Some(tolerance), ..self }
    }

    /// Lets the products with K interpolate, as with [`Reduction::accuracy`](crate::Reduction::accuracy). The default, 0, is exact.
    pub fn accuracy(self, accuracy: f64) -> Self {
        Self { accuracy, ..self }
    }

    /// Minimises the mean of log(1 + exp(-y·f)) in place of the squared error. y is one column of -1 and 1, and the
    /// model predicts log-odds.
    pub fn logistic(self) -> Self {
        Self { is_logistic: true, ..self }
    }

    /// Sets what is called as the work goes on, from any thread. `Break` cancels the fit.
    pub fn on_progress(self, callback: impl Fn(Status) -> ControlFlow<()> + Send + Sync + 'static) -> Self {
        Self { watch: Watch::new(callback), ..self }
    }

    /// Compiles, and sizes the work for points `x` and targets `y`, which have a row each for every point. It reads
    /// neither, and allocates nothing large. A fit that would not have the memory is refused here.
    pub fn plan<'a, T: Float>(
        &self,
        engine: &Engine,
        x: impl Into<Operand<'a, T>>,
        y: impl Into<Operand<'a, T>>,
    ) -> Result<FalkonPlan<'a, T>> {
        engine.ranks().agree(self.plan_for(engine, [x.into(), y.into()], None))
    }

    /// The same, with a weight for each point.
    pub fn plan_weighted<'a, T: Float>(
        &self,
        engine: &Engine,
        x: impl Into<Operand<'a, T>>,
        y: impl Into<Operand<'a, T>>,
        weights: impl Into<Operand<'a, T>>,
    ) -> Result<FalkonPlan<'a, T>> {
        engine.ranks().agree(self.plan_for(engine, [x.into(), y.into()], Some(weights.into())))
    }

    fn plan_for<'a, T: Float>(
        &self,
        engine: &Engine,
        arrays: [Operand<'a, T>; 2],
        weights: Option<Operand<'a, T>>,
    ) -> Result<FalkonPlan<'a, T>> {
        let data = Data::new(arrays, weights)?;
        if self.is_logistic && data.y.dim() != 1 {
            return Err(bad_input!("the logistic loss takes one column of labels, not {}", data.y.dim())
                .advise("an estimator takes more than two classes"));
        }
        let rows = self.rows_of_centers(&data.x)?;
        FalkonPlan::new(Planner::new(engine, &self.watch)?, self, data.with_center_rows(rows))
    }

    /// As [`Engine::precompile`], for all that a fit and its model's predictions can need, with points of `dim`
    /// columns and targets of `outputs` columns.
    pub fn precompile(
        &self,
        engine: &Engine,
        dim: usize,
        outputs: usize,
        target: Target,
        dtype: Dtype,
    ) -> Result<usize> {
        if dim == 0 || outputs == 0 {
            return Err(Error::input("a fit needs at least one dimension and one output"));
        }
        let kernel = self.kernel.scaled(self.scaling.as_ref()).check::<f64>(dim)?;
        let columns = kernel.columns_of("y", outputs)?;
        let mut reductions = vec![kernel.entries.clone().declare(kernel.aliases())?];
        if !kernel.is_linear {
            let aliases = kernel.aliases().chain([format!("{VECTOR}=Vj({outputs})")]);
            reductions.push(kernel.product(columns, false)?.declare(aliases)?);
        }
        if target.is_cuda() {
            if !kernel.is_linear {
                let aliases = || kernel.aliases().chain([format!("{VECTOR}=Vi({outputs})")]);
                reductions.push(kernel.product(columns, true)?.declare(aliases())?);
                if kernel.block == 1 {
                    reductions.push(
                        kernel.weighted_product()?.declare(aliases().chain([format!("{WEIGHT}=Vi(1)")]))?,
                    );
                }
            }
            let [forward, backward] = device_reductions()?;
            reductions.push(forward.declare(["k=Vij(1)", &format!("v=Vj({columns})")])?);
            reductions.push(backward.declare(["k=Vij(1)", "w=Vi(1)", &format!("u=Vi({columns})")])?);
        }
        // A fit in f32 may go over to f64.
        let dtypes = dtype.pick(&[Dtype::F32, Dtype::F64][..], &[Dtype::F64]);
        let compile =
            |reduction| dtypes.iter().map(move |&dtype| engine.precompile(reduction, target, dtype));
        let algebra = engine.precompile_module(blas::NAME, blas::SOURCE, target);
        reductions.iter().flat_map(compile).chain([algebra]).sum()
    }

    pub(super) fn rows_of_centers<T: Float>(&self, x: &Points<'_, T>) -> Result<Arc<[usize]>> {
        let len = x.len();
        let rows = match &self.centers {
            Centers::Drawn(count) => {
                if let Some(count) = count.filter(|&count| count > len) {
                    keopsc_cache::warn!(
                        "there are only {len} rows, so they are all centres, in place of {count}"
                    );
                }
                sample(len, count.unwrap_or(DEFAULT_CENTERS).min(len), self.seed)
            }
            Centers::Rows(rows) => Arc::clone(rows),
        };
        match rows.iter().find(|&&row| row >= len) {
            _ if rows.is_empty() => Err(Error::input("a fit needs at least one centre")),
            Some(row) => Err(bad_input!("row {row} cannot be a centre: x has rows 0 to {}", len - 1)),
            None => Ok(rows),
        }
    }
}
