//! The Cholesky factor of a kernel matrix, as an object.

use std::fmt;

use ndarray::{Array2, ArrayViewMut2};

use super::Ridge;
use crate::api::{Engine, Float, Operand};
use crate::base::{Error, ErrorKind, Result, bad_input};
use crate::exec::Memory;
use crate::linalg::dense::{self, Offload, Packed, is_finite, matrix_mut};
use crate::solve::costs::{Account, Costs};
use crate::solve::kernel::{Checked, Kernel};
use crate::solve::matrix::Blocks;
use crate::solve::model::{Model, Solution};
use crate::solve::planner::Planner;
use crate::solve::points::{Points, zeros};
use crate::solve::status::{Watch, check_amount};

/// A Cholesky factorisation, compiled and sized. Made by [`Ridge::plan_cholesky`].
pub struct CholeskyPlan<'a, T> {
    settings: Ridge,
    engine: Engine,
    kernel: Checked<T>,
    x: Points<'a, T>,
    blocks: Blocks<'a, T>,
    offload: Option<Offload<T>>,
    account: Account,
}

/// The factor L of L·Lᵀ = K + ridge·I. It holds only the lower triangle, and K never exists beside it.
pub struct Cholesky<'a, T> {
    engine: Engine,
    kernel: (Kernel, Checked<T>),
    x: Points<'a, T>,
    lower: Packed<T>,
    account: Account,
}

impl<T: Float> fmt::Debug for CholeskyPlan<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CholeskyPlan").field("costs", &self.account.costs()).finish_non_exhaustive()
    }
}

impl<T: Float> fmt::Debug for Cholesky<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cholesky").field("size", &self.lower.size()).finish_non_exhaustive()
    }
}

impl<'a, T: Float> CholeskyPlan<'a, T> {
    pub(super) fn new(settings: &Ridge, engine: &Engine, x: Operand<'a, T>) -> Result<Self> {
        let x = Points::new("x", x)?;
        x.check_not_empty()?;
        let kernel = settings.kernel.check::<T>(x.dim())?;
        let (size, mut planner) =
            (x.len().saturating_mul(kernel.block), Planner::new(engine, &settings.watch)?);
        planner.uses_faer = true;
        let job = format!("a Cholesky factor of {size} rows in {}", T::DTYPE);
        let blocks = planner.fit((&job, "use conjugate gradients, or Falkon"), |planner| {
            planner.reserve(Memory::host(Packed::<T>::bytes(size)));
            Blocks::new(planner, &kernel, [&x, &x])
        })?;
        Ok(Self {
            settings: settings.clone(),
            engine: engine.clone(),
            kernel,
            x,
            blocks,
            offload: planner.offload([size, 0], [0; 2])?,
            account: planner.finish(),
        })
    }

    /// The memory that it needs.
    pub fn costs(&self) -> Costs {
        self.account.costs()
    }

    /// Fills the triangle tile by tile, and factors it in place. A matrix that is singular at this precision is an error.
    pub fn factor(mut self, ridge: f64) -> Result<Cholesky<'a, T>> {
        let result = self.fill_and_factor(ridge);
        let lower = self.engine.ranks().agree(result)?;
        Ok(self.with(lower))
    }

    /// Takes a factor that was made earlier, as its [`Cholesky::rows`] end to end.
    pub fn restore(self, mut values: &[T]) -> Result<Cholesky<'a, T>> {
        let size = self.x.len() * self.kernel.block;
        if values.len() != size * (size + 1) / 2 || !is_finite(values) {
            return Err(bad_input!("a factor of {size} rows has {} finite values", size * (size + 1) / 2));
        }
        let mut lower = Packed::new(&self.account.meter.allocator, size)?;
        (0..size).for_each(|row| {
            lower.row_mut(row).copy_from_slice(values.split_off(..=row).expect("they were counted"))
        });
        Ok(self.with(lower))
    }

    fn with(self, lower: Packed<T>) -> Cholesky<'a, T> {
        let Self { settings, engine, kernel, x, account, .. } = self;
        Cholesky { engine, kernel: (settings.kernel, kernel), x, lower, account }
    }

    fn fill_and_factor(&mut self, ridge: f64) -> Result<Packed<T>> {
        let (watch, block) = (&self.settings.watch, self.kernel.block);
        check_amount("ridge", ridge)?;
        self.x.check_finite(&self.engine, watch)?;
        let allocator = &self.account.meter.allocator;
        let mut lower = Packed::new(allocator, self.x.len() * block)?;
        self.blocks.fill_lower(&mut lower.panels_mut(), watch)?;
        let workers = (self.engine.pool(), allocator);
        let factored = dense::factor_with(
            self.offload.as_ref(),
            workers,
            &mut lower.panels_mut(),
            ridge,
            &watch.factoring(),
        )?;
        let Some(row) = factored.err().or_else(|| lower.first_lost_pivot()) else { return Ok(lower) };
        let message = format!(
            "the system is singular or not positive definite in {}, at row {} of x",
            T::DTYPE,
            row / block
        );
        Err(Error::new(ErrorKind::Failed, message).advise("duplicate points need a larger ridge"))
    }
}

impl<'a, T: Float> Cholesky<'a, T> {
    /// What making it has cost.
    pub fn costs(&self) -> Costs {
        self.account.costs()
    }

    /// log det(K + ridge·I).
    pub fn log_determinant(&self) -> f64 {
        2.0 * self.lower.diagonal().map(f64::ln).sum::<f64>()
    }

    /// (K + ridge·I)⁻¹·y, for a y with a row for each point and any number of columns.
    pub fn solve<'y>(&self, y: impl Into<Operand<'y, T>>) -> Result<Array2<T>> {
        let y = Points::new("y", y)?;
        self.x.check_same_len(&y)?;
        let mut out = zeros(y.len(), y.dim(), "the solution")?;
        y.gather(0..y.len(), out.as_slice_mut().expect("it is row-major"));
        self.solve_in_place(out.view_mut()).map(|()| out)
    }

    /// The same in the caller's memory, which must be row-major and contiguous.
    pub fn solve_in_place(&self, mut y: ArrayViewMut2<'_, T>) -> Result<()> {
        let rows = Points::new("y", y.view())?;
        self.x.check_same_len(&rows)?;
        rows.check_rows(0..rows.len(), &Watch::default())?;
        let columns = self.kernel.1.columns_of("y", rows.dim())?;
        drop(rows);
        let Some(values) = y.as_slice_mut() else {
            return Err(Error::input("y is not row-major and contiguous").advise("`solve` takes any strides"));
        };
        self.lower.solve(self.engine.pool(), matrix_mut(values, columns));
        if is_finite(values) { Ok(()) } else { Err(crate::linalg::cg::overflow()) }
    }

    /// The model for these targets, which borrows its centres from `x`.
    pub fn fit<'y>(&self, y: impl Into<Operand<'y, T>>) -> Result<Model<'a, T>> {
        let coefficients = self.solve(y)?.into_iter().map(T::to_f64).collect();
        let solution = Solution { coefficients, slopes: None, intercept: Vec::new(), is_double: false };
        Model::new(self.kernel.0.clone(), self.x.clone(), solution)
    }

    /// The rows of L, each up to its diagonal entry. [`CholeskyPlan::restore`] takes them back.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = &[T]> {
        (0..self.lower.size()).map(|row| self.lower.row(row))
    }
}
