//! The normal equations (H + penalty·I)·β = b, by conjugate gradients on R⁻¹·(H + penalty·I)·R⁻ᵀ. The intercept has no penalty.

use super::Data;
use super::factors::{Factor, Factors};
use crate::api::Float;
use crate::base::Result;
use crate::exec::{Allocator, Buffer, Communicator};
use crate::linalg::cg::{CgState, Rule, System};
use crate::linalg::dense::{Packed, matrix};
use crate::linalg::{LinearOperator, Outcome, add_multiple};
use crate::solve::matrix::{KernelMatrix, Product};
use crate::solve::points::Points;

/// H, for row-major vectors with a row for each unknown.
pub trait Hessian<T> {
    fn apply(&mut self, factors: &Factors<T>, beta: &[T], out: &mut [T]) -> Result<()>;

    /// b - H·β, if it has a better way to that than subtracting them.
    fn residual(&mut self, _factors: &Factors<T>, _beta: &[T], _out: &mut [T]) -> Option<Result<()>> {
        None
    }
}

impl<T: Float> Hessian<T> for Packed<T> {
    fn apply(&mut self, factors: &Factors<T>, beta: &[T], out: &mut [T]) -> Result<()> {
        self.multiply(matrix(beta, beta.len() / factors.unknowns), factors.view(out));
        Ok(())
    }
}

pub struct Normal<'p, T> {
    pub factors: &'p Factors<T>,
    pub hessian: &'p mut dyn Hessian<T>,
    pub penalty: f64,
    /// Of the size of the unknowns.
    pub beta: &'p mut [T],
}

/// Takes b from `work.right`, and leaves β in `work.solution`. The system has R⁻¹ and R⁻ᵀ around it.
pub fn solve<T: Float>(
    factors: &Factors<T>,
    work: &mut CgState<T>,
    system: &mut System<'_, T>,
    rule: Rule,
) -> Result<Outcome> {
    factors.solve(Factor::R, factors.view(&mut work.right));
    let outcome = work.solve(system, rule)?;
    factors.solve_transposed(Factor::R, factors.view(&mut work.solution));
    Ok(outcome)
}

impl<T: Float> Normal<'_, T> {
    /// As [`solve`].
    pub fn solve(
        mut self,
        work: &mut CgState<T>,
        rule: Rule,
        ranks: &Communicator,
        report: &dyn Fn(usize, f64) -> Result<()>,
    ) -> Result<Outcome> {
        solve(
            self.factors,
            work,
            &mut System { operator: &mut self, preconditioner: None, ranks, report },
            rule,
        )
    }

    fn enter(&mut self, vectors: &[T]) {
        self.beta.copy_from_slice(vectors);
        self.factors.solve_transposed(Factor::R, self.factors.view(self.beta));
    }

    fn leave(&self, penalty: f64, out: &mut [T]) {
        add_multiple(out, penalty, &self.beta[..out.len() / self.factors.unknowns * self.factors.rank]);
        self.factors.solve(Factor::R, self.factors.view(out));
    }
}

impl<T: Float> LinearOperator<T> for Normal<'_, T> {
    fn apply(&mut self, vectors: &Buffer<T>, out: &mut Buffer<T>) -> Result<()> {
        self.enter(vectors);
        self.hessian.apply(self.factors, self.beta, out).map(|()| self.leave(self.penalty, out))
    }

    fn residual(&mut self, solution: &Buffer<T>, out: &mut Buffer<T>) -> Option<Result<()>> {
        self.enter(solution);
        Some(self.hessian.residual(self.factors, self.beta, out)?.map(|()| self.leave(-self.penalty, out)))
    }
}

/// H for the squared loss, by a pass over K for each product.
pub struct Passes<'p, 'a, T> {
    matrix: &'p mut KernelMatrix<'a, T>,
    data: &'p Data<'a, T>,
    alpha: Buffer<T>,
    product: Buffer<T>,
    /// For an intercept: the weighted means of K's columns, once for each output; that of 1; and those of y.
    means: Option<(Buffer<T>, f64, Vec<f64>)>,
}

impl<'p, 'a, T: Float> Passes<'p, 'a, T> {
    /// Also writes b.
    pub fn new(
        allocator: &Allocator,
        (matrix, data): (&'p mut KernelMatrix<'a, T>, &'p Data<'a, T>),
        factors: &Factors<T>,
        right: &mut [T],
    ) -> Result<Self> {
        let (len, columns) = (data.x.len(), right.len() / factors.unknowns);
        let vectors = || allocator.zeros(&[factors.order.len(), columns], "the solver's vectors");
        let (alpha, mut product, mut means) = (vectors()?, vectors()?, None);
        matrix.run(Product::Weighted(&data.y), data.scale, &mut product)?;
        factors.project(&product, right);
        if factors.unknowns > factors.rank {
            let mut of_kernel = vectors()?;
            matrix.run(Product::Weighted(&Points::ones(len, columns)), data.scale, &mut of_kernel)?;
            let mean = |value: &dyn Fn(usize) -> f64| {
                data.scale * (0..len).map(|row| data.weight(row) * value(row)).sum::<f64>()
            };
            let of_y: Vec<_> =
                (0..columns).map(|column| mean(&|row| data.y.get(row, column).to_f64())).collect();
            right[factors.rank * columns..]
                .iter_mut()
                .zip(&of_y)
                .for_each(|(right, &mean)| *right = T::from_f64(mean));
            means = Some((of_kernel, mean(&|_| 1.0), of_y));
        }
        Ok(Self { matrix, data, alpha, product, means })
    }

    fn evaluate(&mut self, factors: &Factors<T>, beta: &[T], is_residual: bool, out: &mut [T]) -> Result<()> {
        let Self { matrix, data, alpha, product, means } = self;
        factors.expand(beta, out, alpha);
        let (wanted, sign) = if is_residual {
            (Product::Residual(alpha, &data.y), -1.0)
        } else {
            (Product::Normal(alpha), 1.0)
        };
        matrix.run(wanted, data.scale, product)?;
        if let Some((of_kernel, of_one, of_y)) = means {
            for (column, &of_y) in of_y.iter().enumerate() {
                let (columns, place) = (alpha.shape[1], factors.rank * alpha.shape[1] + column);
                let (intercept, mut mean) = (beta[place].to_f64(), 0.0);
                for k in (column..alpha.len()).step_by(columns) {
                    product[k] = T::from_f64(product[k].to_f64() + sign * of_kernel[k].to_f64() * intercept);
                    mean += of_kernel[k].to_f64() * alpha[k].to_f64();
                }
                out[place] =
                    T::from_f64(sign * (mean + *of_one * intercept) + if is_residual { of_y } else { 0.0 });
            }
        }
        factors.project(product, out);
        Ok(())
    }
}

impl<T: Float> Hessian<T> for Passes<'_, '_, T> {
    fn apply(&mut self, factors: &Factors<T>, beta: &[T], out: &mut [T]) -> Result<()> {
        self.evaluate(factors, beta, false, out)
    }

    fn residual(&mut self, factors: &Factors<T>, beta: &[T], out: &mut [T]) -> Option<Result<()>> {
        Some(self.evaluate(factors, beta, true, out))
    }
}
