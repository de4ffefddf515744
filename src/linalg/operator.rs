//! What an iterative solver needs of a matrix. Vectors are the columns of a row-major buffer.

use super::dense::Dense;
use crate::base::Result;
use crate::exec::Buffer;

pub trait LinearOperator<T> {
    fn apply(&mut self, vectors: &Buffer<T>, out: &mut Buffer<T>) -> Result<()>;

    /// The right side less the product, if it has a better way to that than subtracting them.
    fn residual(&mut self, _solution: &Buffer<T>, _out: &mut Buffer<T>) -> Option<Result<()>> {
        None
    }
}

pub trait Preconditioner<T> {
    /// Applies something close to the operator's inverse.
    fn solve(&mut self, vectors: &Buffer<T>, out: &mut Buffer<T>) -> Result<()>;
}

/// It keeps several sums, so that it vectorises.
#[inline]
pub fn dot(left: &[f64], right: &[f64]) -> f64 {
    let len = left.len().min(right.len());
    let ((left, left_end), (right, right_end)) =
        (left[..len].as_chunks::<4>(), right[..len].as_chunks::<4>());
    let add = |sums: [f64; 4], (a, b): (&[f64; 4], &[f64; 4])| std::array::from_fn(|k| sums[k] + a[k] * b[k]);
    let [a, b, c, d] = left.iter().zip(right).fold([0.0; 4], add);
    left_end.iter().zip(right_end).fold((a + c) + (b + d), |sum, (a, b)| sum + a * b)
}

/// BLAS's axpy, with one rounding.
#[inline]
pub fn add_multiple<T: Dense>(values: &mut [T], factor: f64, others: &[T]) {
    for (value, other) in values.iter_mut().zip(others) {
        *value = T::from_double(value.to_double() + factor * other.to_double());
    }
}
