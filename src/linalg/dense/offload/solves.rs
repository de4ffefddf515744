//! Triangular solves that iterations repeat on a GPU.

use std::sync::Arc;

use super::{Offload, rounding, sign};
use crate::base::Result;
use crate::exec::Buffer;
use crate::exec::cuda::blas::{Blas, Libraries, View};
use crate::linalg::dense::Dense;

/// By cuBLAS if that has solved with these triangles rightly, and otherwise by keopsc's kernels.
pub struct Solves {
    blas: Blas,
    libraries: Option<Arc<Libraries>>,
}

impl Solves {
    /// The check overwrites two arrays, which are like those that will be solved for.
    pub fn new<T: Dense>(
        blas: &Blas,
        offload: Option<&Offload<T>>,
        triangles: &[View],
        scratch: [&Buffer<T>; 2],
    ) -> Result<Self> {
        let Some(Offload { libraries, .. }) = offload else {
            return Ok(Self { blas: blas.clone(), libraries: None });
        };
        let columns = scratch[0].shape[1];
        // It gives the largest residual, and the largest norm of a right side.
        let solve = |lower: View, transposes: bool| -> Result<[f64; 2]> {
            let (size, [x, residual]) =
                (lower.shape[0], scratch.map(|own| View::of(own).rows(0..lower.shape[0])));
            let known: Vec<_> =
                (0..size * columns).map(|k| T::from_double(sign(k) * (1.0 + (k % 7) as f64 / 7.0))).collect();
            scratch[0].device().upload(0, &known)?;
            let (mut squares, mut largest) = (vec![0.0; columns], [0.0]);
            blas.multiply_lower(residual, 1.0, [lower, x], 0.0, transposes)?;
            blas.dots(&mut squares, residual, residual)?;
            blas.copy(x, residual)?;
            libraries.trsm(lower, transposes, x)?;
            blas.multiply_lower(residual, -1.0, [lower, x], 1.0, transposes)?;
            blas.largest(&mut largest, residual.reshaped(1))?;
            Ok([largest[0], squares.into_iter().fold(0.0, f64::max).sqrt()])
        };
        let both_ways = |&lower: &View| {
            let both = [solve(lower, false)?, solve(lower, true)?];
            // With such an x, a right side has about the norm of the triangle, unless it cancels, which both do not.
            let bound = rounding::<T>(lower.shape[0]) * both[0][1].max(both[1][1]);
            match both.iter().all(|&[residual, _]| residual <= bound) {
                true => Ok(()),
                false => Err(libraries.fail("a triangular solve has too large a residual")),
            }
        };
        let passed = libraries.attempt(|| triangles.iter().try_for_each(both_ways))?;
        Ok(Self { blas: blas.clone(), libraries: passed.map(|()| libraries.clone()) })
    }

    /// Replaces x with L⁻¹·x, or with L⁻ᵀ·x.
    pub fn solve(&self, lower: View, transposes: bool, x: View) -> Result<()> {
        match &self.libraries {
            Some(libraries) => libraries.trsm(lower, transposes, x),
            None if transposes => self.blas.solve_lower_transposed(lower, x),
            None => self.blas.solve_lower(lower, x),
        }
    }
}
