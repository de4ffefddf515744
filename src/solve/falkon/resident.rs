//! The normal equations' product on a GPU, with both triangular factors there.

use std::ops::Range;

use super::Data;
use super::factors::Factors;
use crate::api::Float;
use crate::base::Result;
use crate::exec::cuda::blas::{Blas, Sparse, View};
use crate::exec::{Allocator, Buffer, Communicator, Memory};
use crate::linalg::cg::{CgState, Rule, System};
use crate::linalg::dense::Solves;
use crate::linalg::{LinearOperator, Outcome};
use crate::solve::matrix::Resident;
use crate::solve::planner::Planner;
use crate::solve::points::Points;
use crate::solve::resident::Reserved;
use crate::solve::vecchia::ABSENT;

/// What the iterations keep on the GPU, beside the kernel matrix.
pub struct OnGpu<T> {
    allocator: Allocator,
    /// Of the buffer of both factors. Its copy lasts for one solve, so its memory serves to make them too.
    shape: [usize; 2],
    /// The row of K_MM for each row of L, and the inverse of that.
    order: Reserved<u32>,
    places: Reserved<u32>,
    beta: Reserved<T>,
    scratch: Reserved<T>,
}

impl<T: Float> OnGpu<T> {
    pub fn plan(planner: &mut Planner<'_>, blas: &Blas, [size, columns]: [usize; 2]) -> Self {
        let (gpu, unknowns) = (blas.gpu(), size.saturating_add(1));
        let shape = [unknowns, size.saturating_add(2)];
        planner.reserve(Memory::of::<T>(&shape).on_gpu(gpu) + Memory::of::<u32>(&[size]));
        Self {
            allocator: planner.allocator(),
            shape,
            order: Reserved::new(planner, gpu, [size, 1]),
            places: Reserved::new(planner, gpu, [size, 1]),
            beta: Reserved::new(planner, gpu, [unknowns, columns]),
            scratch: Reserved::new(planner, gpu, [unknowns, columns]),
        }
    }

    pub fn factor_bytes(&self) -> usize {
        Memory::of::<T>(&self.shape).host
    }

    fn upload_order(&self, factors: &Factors<T>) -> Result<()> {
        let mut indices: Vec<_> = factors.order.iter().map(|&row| row as u32).collect();
        self.order.upload(&indices)?;
        indices.fill(ABSENT);
        factors.order[..factors.rank].iter().zip(0..).for_each(|(&row, place)| indices[row] = place);
        self.places.upload(&indices)
    }
}

/// What is known of the loss at each point, beside its weight.
#[derive(Clone, Copy)]
pub enum Loss<'p, 'a, T> {
    Squared(&'p Points<'a, T>),
    /// The classes' probabilities.
    Logistic(&'p [T]),
}

/// L and R in a copy of their buffer.
fn triangles<T: Float>(&Factors { rank, unknowns, .. }: &Factors<T>, copy: &Buffer<T>) -> [View; 2] {
    let both = View::of(copy);
    [both.rows(0..rank).columns(0..rank), both.rows(0..unknowns).columns(1..unknowns + 1).transposed()]
}

/// As [`Normal`](super::normal::Normal), for vectors on the GPU.
pub struct Normal<'p, 'a, T> {
    arrays: &'p OnGpu<T>,
    matrix: &'p mut Resident<'a, T>,
    factors: &'p Factors<T>,
    copy: Buffer<T>,
    solves: Solves,
    is_logistic: bool,
    /// The targets or the probabilities.
    given: View,
    weights: View,
    scale: f64,
    penalty: f64,
}

impl<'p, 'a, T: Float> Normal<'p, 'a, T> {
    /// Uploads the factors and the loss.
    pub fn new(
        (arrays, factors): (&'p OnGpu<T>, &'p Factors<T>),
        (matrix, weights): (&'p mut Resident<'a, T>, View),
        (data, loss): (&Data<'a, T>, Loss<'_, 'a, T>),
        penalty: f64,
    ) -> Result<Self> {
        arrays.upload_order(factors).and_then(|()| matrix.upload())?;
        let copy = arrays.allocator.upload(matrix.blas.gpu(), factors.values())?;
        let scratch = [arrays.beta.buffer()?, arrays.scratch.buffer()?];
        let solves =
            Solves::new(&matrix.blas, factors.offload.as_ref(), &triangles(factors, &copy), scratch)?;
        let (given, is_logistic) = match loss {
            Loss::Squared(y) => (matrix.give(y)?, false),
            Loss::Logistic(shares) => (matrix.give(&Points::of_slice("y", shares, data.y.dim()))?, true),
        };
        Ok(Self {
            arrays,
            matrix,
            factors,
            copy,
            solves,
            is_logistic,
            given,
            weights,
            scale: data.scale,
            penalty,
        })
    }

    /// Takes b from `work.right`, and leaves β in `work.solution`.
    pub fn solve(
        mut self,
        work: &mut CgState<T>,
        rule: Rule,
        report: &dyn Fn(usize, f64) -> Result<()>,
    ) -> Result<Outcome> {
        let (factors, ranks) = (self.factors, &Communicator::default());
        super::normal::solve(
            factors,
            work,
            &mut System { operator: &mut self, preconditioner: None, ranks, report },
            rule,
        )
    }

    /// R⁻¹·(H + penalty·I)·R⁻ᵀ·vectors, or R⁻¹·b less that.
    fn evaluate(&mut self, vectors: &Buffer<T>, is_residual: bool, out: &Buffer<T>) -> Result<()> {
        let Self { arrays, factors: &Factors { rank, unknowns, .. }, is_logistic, given, weights, .. } =
            *self;
        let (blas, solves, columns) = (&self.matrix.blas.clone(), &self.solves, arrays.beta.shape[1]);
        let [l, r] = triangles(self.factors, &self.copy);
        let (beta, scratch) = (arrays.beta.view()?.rows(0..unknowns), arrays.scratch.view()?);
        let (out, alpha) = (View::of(out).reshaped(columns), self.matrix.vectors.view()?.reshaped(columns));

        blas.copy(beta, View::of(vectors).reshaped(columns))?;
        solves.solve(r, true, beta)?;
        blas.copy(scratch.rows(0..rank), beta.rows(0..rank))?;
        solves.solve(l, true, scratch.rows(0..rank))?;
        blas.sparse_product(alpha, Sparse::gather(arrays.places.buffer()?), scratch)?;

        let between = |rows: Range<usize>, image: View| {
            let (given, weights) = (given.rows(rows.clone()), weights.rows(rows));
            if unknowns > rank {
                blas.axpy(image, 1.0, beta.rows(rank..unknowns))?;
            }
            if is_logistic {
                return blas.softmax_jacobian(image, given, weights);
            } else if is_residual {
                blas.axpby(image, (-1.0, image), (1.0, View::ONES, given))?;
            }
            blas.weigh(image, weights)
        };
        self.matrix.backward(true, &between, self.scale)?;

        let (penalised, intercept) = (out.rows(0..rank), out.rows(rank..unknowns));
        blas.sparse_product(penalised, Sparse::gather(arrays.order.buffer()?), alpha)?;
        solves.solve(l, false, penalised)?;
        blas.axpy(penalised, if is_residual { -self.penalty } else { self.penalty }, beta.rows(0..rank))?;
        if unknowns > rank {
            blas.dots_into(intercept, self.matrix.image.view()?, View::ONES)?;
            blas.scale(intercept, self.scale, intercept)?;
        }
        solves.solve(r, false, out)
    }
}

impl<T: Float> LinearOperator<T> for Normal<'_, '_, T> {
    fn apply(&mut self, vectors: &Buffer<T>, out: &mut Buffer<T>) -> Result<()> {
        self.evaluate(vectors, false, out)
    }

    fn residual(&mut self, solution: &Buffer<T>, out: &mut Buffer<T>) -> Option<Result<()>> {
        (!self.is_logistic).then(|| self.evaluate(solution, true, out))
    }
}
