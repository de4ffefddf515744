//! Kernel ridge regression on all the points: by conjugate gradients, or by a Cholesky factor.

mod cholesky;
mod given;
mod plan;
mod reduced;

use std::ops::ControlFlow;

pub use cholesky::{Cholesky, CholeskyPlan};
pub use plan::RidgePlan;
pub use reduced::Reduced;

use super::kernel::Kernel;
use super::status::{Status, Watch};
use super::system::Sizes;
use crate::api::{Engine, Float, Operand};
use crate::base::Result;

/// The settings of a kernel ridge regression, which solves (K + ridge·I)·α = y.
///
/// ```
/// use keopsc::ndarray::{Array1, array};
/// use keopsc::solve::{Kernel, Ridge};
/// use keopsc::{Device, Engine};
///
/// let engine = Engine::new(Device::Cpu)?;
/// let x = Array1::<f64>::linspace(-3.0, 3.0, 100);
/// let (y, ridge) = (x.sin(), Ridge::new(Kernel::gaussian(1.0)));
///
/// let (model, outcome) = ridge.plan(&engine, &x, &y)?.fit(1e-3)?;
/// assert!(outcome.converged(), "{outcome}");
/// assert!((model.predict(&engine, &array![1.0])?[[0, 0]] - f64::sin(1.0)).abs() < 1e-3);
///
/// let factor = ridge.plan_cholesky(&engine, &x)?.factor(1e-3)?;
/// assert!((factor.solve(&y)? - model.coefficients()).iter().all(|error| error.abs() < 1e-4));
/// # Ok::<(), keopsc::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Ridge {
    kernel: Kernel,
    sizes: Sizes,
    max_iterations: usize,
    tolerance: Option<f64>,
    accuracy: f64,
    watch: Watch,
}

impl Ridge {
    /// Starts from the default settings.
    pub fn new(kernel: Kernel) -> Self {
        Self {
            kernel,
            sizes: Sizes::default(),
            max_iterations: 1000,
            tolerance: None,
            accuracy: 0.0,
            watch: Watch::default(),
        }
    }

    /// The most points in the preconditioner's low-rank part, which takes that many numbers for each row. The default is
    /// 512, or fewer if the budget is tight. With 0 there is no preconditioner, unless [`Self::neighbors`] is set.
    pub fn rank(self, rank: usize) -> Self {
        Self { sizes: Sizes { rank: Some(rank), ..self.sizes }, ..self }
    }

    /// The neighbours of a point in the preconditioner's sparse part, up to 191. The default is 31, or fewer if the budget
    /// is tight.
    pub fn neighbors(self, neighbors: usize) -> Self {
        Self { sizes: Sizes { neighbors: Some(neighbors), ..self.sizes }, ..self }
    }

    /// The seed of the preconditioner's random choices. The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { sizes: Sizes { seed, ..self.sizes }, ..self }
    }

    /// The most iterations, of conjugate gradients and MINRES together. The default is 1000.
    pub fn max_iterations(self, max_iterations: usize) -> Self {
        Self { max_iterations, ..self }
    }

    /// The relative residual at which a column has converged. The default is 1e-4 in `f32` and 1e-10 in `f64`.
    pub fn tolerance(self, tolerance: f64) -> Self {
        Self { tolerance: Some(tolerance), ..self }
    }

    /// Lets the products with K interpolate, as with [`Reduction::accuracy`](crate::Reduction::accuracy). The default, 0, is exact.
    pub fn accuracy(self, accuracy: f64) -> Self {
        Self { accuracy, ..self }
    }

    /// Sets what is called as the work goes on, from any thread. `Break` cancels it.
    pub fn on_progress(self, callback: impl Fn(Status) -> ControlFlow<()> + Send + Sync + 'static) -> Self {
        Self { watch: Watch::new(callback), ..self }
    }

    /// Compiles, and sizes a solve by conjugate gradients. It reads neither array, and allocates nothing large.
    pub fn plan<'a, T: Float>(
        &self,
        engine: &Engine,
        x: impl Into<Operand<'a, T>>,
        y: impl Into<Operand<'a, T>>,
    ) -> Result<RidgePlan<'a, T>> {
        engine.ranks().agree(RidgePlan::new(self, engine, [x.into(), y.into()]))
    }

    /// The same for a Cholesky factor, which takes half of K's memory and serves any number of targets.
    pub fn plan_cholesky<'a, T: Float>(
        &self,
        engine: &Engine,
        x: impl Into<Operand<'a, T>>,
    ) -> Result<CholeskyPlan<'a, T>> {
        engine.ranks().agree(CholeskyPlan::new(self, engine, x.into()))
    }
}
