//! Kernel ridge regression by conjugate gradients.

use std::fmt;

use super::Ridge;
use crate::api::{Engine, Float, Operand};
use crate::base::{Dtype, Result};
use crate::exec::Memory;
use crate::linalg::cg::{CgState, Rule};
use crate::linalg::{Outcome, Vectors};
use crate::solve::costs::{Account, Costs};
use crate::solve::matrix::{KernelMatrix, Storage};
use crate::solve::model::{Model, Solution};
use crate::solve::planner::Planner;
use crate::solve::points::Points;
use crate::solve::status::check_amount;
use crate::solve::system::{Diagonal, Krylov, LowRankVecchia, Shifted};

/// A kernel ridge regression, compiled and sized. Made by [`Ridge::plan`].
///
/// Fits with other ridges reuse the preconditioner's low rank and neighbours, the stored kernel and all the memory.
pub struct RidgePlan<'a, T> {
    settings: Ridge,
    engine: Engine,
    x: Points<'a, T>,
    y: Points<'a, T>,
    /// The rows and the columns of α as a matrix.
    shape: [usize; 2],
    matrix: KernelMatrix<'a, T>,
    /// Beside a matrix in `f32`, for the true residual and for what `f32` cannot reach.
    double: Option<KernelMatrix<'a, f64>>,
    preconditioner: Option<LowRankVecchia<'a>>,
    vectors: Vectors,
    is_checked: bool,
    account: Account,
}

impl<T: Float> fmt::Debug for RidgePlan<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RidgePlan")
            .field("settings", &self.settings)
            .field("costs", &self.account.costs())
            .finish_non_exhaustive()
    }
}

impl<'a, T: Float> RidgePlan<'a, T> {
    pub(super) fn new(settings: &Ridge, engine: &Engine, [x, y]: [Operand<'a, T>; 2]) -> Result<Self> {
        check_amount("tolerance", settings.tolerance.unwrap_or(0.0))?;
        let (x, y) = (Points::new("x", x)?, Points::new("y", y)?);
        x.check_not_empty()?;
        x.check_same_len(&y)?;
        let kernel = settings.kernel.check::<T>(x.dim())?.with_accuracy(settings.accuracy)?;
        let (wide_kernel, wide) =
            (settings.kernel.check::<f64>(x.dim())?.with_accuracy(settings.accuracy)?, x.widened());
        let shape @ [size, columns] =
            [x.len().saturating_mul(kernel.block), kernel.columns_of("y", y.dim())?];
        let mut planner = Planner::new(engine, &settings.watch)?;
        let job = format!("a regression on {} points in {}", x.len(), T::DTYPE);
        let (vectors, preconditioner, double, matrix) = planner.fit((&job, "use Falkon"), |planner| {
            let vectors = planner.vectors([size; 2], kernel.accuracy == 0.0)?;
            let scratch = if vectors.0.is_none() && T::DTYPE == Dtype::F32 { 2 } else { 0 };
            let slopes = Memory::of::<(f64, T)>(&[usize::from(kernel.is_linear), x.dim(), columns]);
            planner.reserve(
                Krylov::memory(&vectors, size, columns) + Memory::of::<T>(&[scratch, size, columns]) + slopes,
            );
            let is_wanted = settings.sizes.rank != Some(0) || settings.sizes.neighbors.is_some();
            let preconditioner = is_wanted
                .then(|| {
                    LowRankVecchia::plan(planner, &wide_kernel, &wide, (&vectors, columns), settings.sizes)
                })
                .transpose()?;
            let double = (T::DTYPE == Dtype::F32)
                .then(|| match &vectors.0 {
                    Some(blas) => KernelMatrix::on_gpu(
                        planner,
                        (blas, &wide_kernel),
                        [&wide; 2],
                        columns,
                        (false, false),
                    ),
                    None => KernelMatrix::unstored(planner, &wide_kernel, [&wide; 2], columns),
                })
                .transpose()?;
            let matrix = match &vectors.0 {
                Some(blas) => {
                    KernelMatrix::on_gpu(planner, (blas, &kernel), [&x; 2], columns, (false, true))?
                }
                None => KernelMatrix::stored_or_fused(planner, &kernel, [&x; 2], columns, false)?,
            };
            Ok((vectors, preconditioner, double, matrix))
        })?;
        let (settings, engine, account) = (settings.clone(), engine.clone(), planner.finish());
        Ok(Self {
            settings,
            engine,
            x,
            y,
            shape,
            matrix,
            double,
            preconditioner,
            vectors,
            is_checked: false,
            account,
        })
    }

    /// The memory that it needs, and what it has cost so far.
    pub fn costs(&self) -> Costs {
        self.account.costs()
    }

    /// How K is kept between iterations.
    pub fn storage(&self) -> Storage {
        self.matrix.storage()
    }

    /// Solves with this ridge. A solve that does not converge is no error: its [`Outcome`] says so.
    ///
    /// The model's coefficients are the solution, and it borrows its centres from `x`.
    pub fn fit(&mut self, ridge: f64) -> Result<(Model<'a, T>, Outcome)> {
        self.account.start_call();
        let result =
            check_amount("ridge", ridge).and_then(|()| self.prepare()).and_then(|()| self.solve(ridge));
        self.engine.ranks().agree(result)
    }

    fn prepare(&mut self) -> Result<()> {
        let watch = &self.settings.watch;
        if !self.is_checked {
            self.x.check_finite(&self.engine, watch)?;
            self.y.check_finite(&self.engine, watch)?;
            self.is_checked = true;
        }
        Ok(())
    }

    fn solve(&mut self, ridge: f64) -> Result<(Model<'a, T>, Outcome)> {
        let Ridge { max_iterations, tolerance, ref watch, ref kernel, .. } = self.settings;
        let (engine, allocator, diagonal) = (&self.engine, &self.account.meter.allocator, &|_| ridge);
        engine
            .ranks()
            .agree(self.preconditioner.iter_mut().try_for_each(|own| own.set_diagonal(diagonal)))?;
        // Below this ridge, the rounding errors of a product in `f32` would be larger.
        let least = self.preconditioner.as_ref().map_or(0.0, |own| T::ROUNDING * own.trace() / 4.0);
        let rule = Rule { max_iterations, tolerance: tolerance.unwrap_or(T::DTYPE.pick(1e-4, 1e-10)) };
        let mut krylov =
            Krylov { engine, watch, preconditioner: self.preconditioner.as_mut(), rule, iterations: 0 };
        let mut state = CgState::new(allocator, &self.vectors, self.shape[0], self.shape[1])?;
        self.y.widened().gather(0..self.y.len(), &mut state.right);
        let (diagonal, shape) = (Diagonal::Constant(ridge), self.shape);

        let (outcome, is_double, slopes) = if let Some(double) = &mut self.double {
            let operator = &mut Shifted::new(allocator, double, diagonal, shape)?;
            if engine.ranks().all(ridge >= least)? {
                _ = krylov
                    .start(&mut Shifted::new(allocator, &mut self.matrix, diagonal, shape)?, &mut state)?;
                state.solution.iter_mut().for_each(|value| *value = T::from_f64(*value).to_f64());
            }
            let single = krylov.iterations;
            let outcome = krylov.resume(operator, &mut state)?;
            let outcome = krylov.finish(allocator, operator, &mut state, outcome)?;
            (outcome, outcome.iterations > single, double.collapse(&state.solution)?)
        } else {
            let operator = &mut Shifted::new(allocator, &mut self.matrix, diagonal, shape)?;
            let outcome = krylov.start(operator, &mut state)?;
            let outcome = krylov.finish(allocator, operator, &mut state, outcome)?;
            let slopes = self.matrix.collapse(bytemuck::cast_slice(&state.solution))?;
            (outcome, true, slopes.map(|slopes| slopes.into_iter().map(T::to_f64).collect()))
        };
        let solution = Solution {
            coefficients: { state }.solution.into_vec(),
            slopes,
            intercept: Vec::new(),
            is_double,
        };
        Ok((Model::new(kernel.clone(), self.x.clone(), solution)?, outcome))
    }
}
