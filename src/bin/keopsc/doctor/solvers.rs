//! Checks each solver against what defines its answer, in plain loops.

use keopsc::solve::{Cloud, Falkon, GaussianProcess, Kernel, Method, ProcessMethod, Ridge, Sinkhorn};
use keopsc::{Engine, EngineKind, Float};
use ndarray::{Array1, Array2};
use rayon::prelude::*;

use super::data::{Data, FileLayout, Pairs, row, square_distance};
use crate::failure::Result;

/// For f32 and f64: ten times the residuals at which Falkon stops.
pub const TOLERANCES: [f64; 2] = [1e-3, 1e-6];
const SIGMA: f64 = 0.25;

#[derive(Clone, Copy)]
pub enum Solver {
    Falkon,
    Ridge,
    Process,
    Sinkhorn,
    Factor,
    Wide,
}

impl Solver {
    pub const ALL: [Self; 6] =
        [Self::Falkon, Self::Ridge, Self::Process, Self::Sinkhorn, Self::Factor, Self::Wide];

    pub fn name(self) -> &'static str {
        [
            "solver: Falkon",
            "solver: Ridge",
            "solver: Gaussian process",
            "solver: Sinkhorn",
            "solver: Cholesky factor",
            "solver: Falkon, wide points",
        ][self as usize]
    }

    /// The relative error, and the engine that did the work.
    pub fn error<T: Float>(self, engine: &Engine, [n, m]: [usize; 2]) -> Result<(f64, EngineKind)> {
        // Only Falkon's cost is not the square of its rows.
        let rows = if matches!(self, Self::Falkon) { n } else { n.min(m) };
        let points = if matches!(self, Self::Wide) { 20 } else { 3 };
        let layout = FileLayout { variables: "xe", points, signal: 1, pairs: Pairs::All, bits: 20 };
        let Data { x, e, .. } = Data::new([rows, 0], layout);
        let (error, used) = match self {
            Self::Falkon => {
                let (direct, _) = falkon::<T>(engine, &x, &e, Method::Direct)?;
                falkon::<T>(engine, &x, &e, Method::Iterative).map(|(error, used)| (error + direct, used))
            }
            // Near enough for the kernel to join them.
            Self::Wide => falkon::<T>(engine, &(x / 4.0), &e, Method::Iterative),
            Self::Factor => factor::<T>(engine, &x, &e),
            Self::Ridge => ridge::<T>(engine, &x, &e),
            Self::Process => process(engine, &x, &e),
            Self::Sinkhorn => sinkhorn::<T>(engine, &x),
        }?;
        Ok((if error.is_nan() { f64::INFINITY } else { error }, used))
    }
}

/// K(x, y)·v.
fn product(x: &Array2<f64>, y: &Array2<f64>, v: &Array1<f64>) -> Array1<f64> {
    let kernel = |i, j| (-square_distance(row(x, i), row(y, j)) / (2.0 * SIGMA * SIGMA)).exp();
    let sum = |i| v.iter().enumerate().map(|(j, v)| kernel(i, j) * v).sum();
    (0..x.nrows()).into_par_iter().map(sum).collect::<Vec<f64>>().into()
}

fn relative(found: &Array1<f64>, expected: &Array1<f64>) -> f64 {
    ((found - expected).pow2().sum() / expected.pow2().sum()).sqrt()
}

/// The residual of its normal equations.
fn falkon<T: Float>(
    engine: &Engine,
    x: &Array2<f64>,
    y: &Array2<f64>,
    method: Method,
) -> Result<(f64, EngineKind)> {
    let (penalty, jitter, count) = (1e-3, 1e-5, x.nrows() / 10);
    let [own_x, own_y] = [x, y].map(|array| array.mapv(T::from_f64));
    let solver = Falkon::new(Kernel::gaussian(SIGMA)).centers(count).jitter(jitter).method(method);
    let mut plan = solver.plan(engine, &own_x, &own_y)?;
    let alpha = plan.fit(penalty)?.0.coefficients().column(0).mapv(T::to_f64);
    let (centers, n) = (x.select(ndarray::Axis(0), plan.center_rows()), x.nrows() as f64);
    let regulariser = product(&centers, &centers, &alpha) + jitter * count as f64 * &alpha;
    let left = product(&centers, x, &product(x, &centers, &alpha)) / n + penalty * regulariser;
    Ok((relative(&left, &(product(&centers, x, &y.column(0).to_owned()) / n)), plan.costs().engine()))
}

/// The residual of its system.
fn ridge<T: Float>(engine: &Engine, x: &Array2<f64>, y: &Array2<f64>) -> Result<(f64, EngineKind)> {
    let ridge = 1e-2 * x.nrows() as f64;
    let [own_x, own_y] = [x, y].map(|array| array.mapv(T::from_f64));
    let mut plan = Ridge::new(Kernel::gaussian(SIGMA)).rank(64).plan(engine, &own_x, &own_y)?;
    let alpha = plan.fit(ridge)?.0.coefficients().column(0).mapv(T::to_f64);
    let left = product(x, x, &alpha) + ridge * &alpha;
    Ok((relative(&left, &y.column(0).to_owned()), plan.costs().engine()))
}

/// The same by a Cholesky factor, which cuSOLVER makes where it is found.
fn factor<T: Float>(engine: &Engine, x: &Array2<f64>, y: &Array2<f64>) -> Result<(f64, EngineKind)> {
    let ridge = 1e-2 * x.nrows() as f64;
    let [own_x, own_y] = [x, y].map(|array| array.mapv(T::from_f64));
    let factor = Ridge::new(Kernel::gaussian(SIGMA)).plan_cholesky(engine, &own_x)?.factor(ridge)?;
    let alpha = factor.solve(&own_y)?.column(0).mapv(T::to_f64);
    let left = product(x, x, &alpha) + ridge * &alpha;
    Ok((relative(&left, &y.column(0).to_owned()), factor.costs().engine()))
}

/// With all earlier points as neighbours, Vecchia's likelihood and its gradient are those of the Cholesky factor.
fn process(engine: &Engine, x: &Array2<f64>, y: &Array2<f64>) -> Result<(f64, EngineKind)> {
    let [x, y] = [x, y].map(|array| array.slice_axis(ndarray::Axis(0), (..array.nrows().min(32)).into()));
    let evaluate = |method| -> Result<_> {
        let plan = GaussianProcess::new("gaussian".parse()?).method(method).plan(engine, x, y)?;
        let found = plan.log_likelihood(&Kernel::gaussian(SIGMA).param("sigma", &[SIGMA; 3]), 1.0, 0.1)?;
        Ok((found.gradient.into_iter().chain([found.value]).collect::<Array1<_>>(), plan.costs().engine()))
    };
    let ((found, used), (expected, _)) =
        (evaluate(ProcessMethod::Vecchia)?, evaluate(ProcessMethod::Cholesky)?);
    Ok((relative(&found, &expected), used))
}

/// A cloud is |t|²/2 from its copy moved by t, at any blur, and each of its N points has the gradient -t/N.
fn sinkhorn<T: Float>(engine: &Engine, x: &Array2<f64>) -> Result<(f64, EngineKind)> {
    let shift = 0.25;
    let [own_x, own_y] = [0.0, shift].map(|shift| x.mapv(|value| T::from_f64(value + shift)));
    let (from, to) = (Cloud::new(&own_x), Cloud::new(&own_y));
    let tolerance = TOLERANCES[usize::from(size_of::<T>() == 8)] / 100.0;
    // Under the cost by name, both clouds would be centred, and be one.
    let cost = Kernel::formula("SqDist(x,y)/2")?;
    let solver = Sinkhorn::new(0.5).cost(cost).gradients([true, false]).tolerance(tolerance);
    let mut plan = solver.plan(engine, &from, &to)?;
    let divergence = plan.run(&from, &to)?;
    let value = x.ncols() as f64 * shift * shift / 2.0;
    let gradient =
        divergence.point_gradients()[0].into_iter().flatten().map(|&slope| slope.to_f64()).collect();
    let error = relative(&gradient, &Array1::from_elem(x.len(), -shift / x.nrows() as f64));
    Ok((error + (divergence.value() / value - 1.0).abs(), plan.costs().engine()))
}
