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
        let check = |lower: View, transposes: bool| {
            let (size, [x, residual]) =
                (lower.shape[0], scratch.map(|own| View::of(own).rows(0..lower.shape[0])));
            let known: Vec<_> =
                (0..size * columns).map(|k| T::from_double(sign(k) * (1.0 + (k % 7) as f64 / 7.0))).collect();
            scratch[0].device().upload(0, &known)?;
            let (mut squares, mut largest) = (vec![0.0; columns], vec![0.0; columns]);
            blas.multiply_lower(residual, 1.0, [lower, x], 0.0, transposes)?;
            // With such an x, the right side has about the norm of the triangle.
            blas.dots(&mut squares, residual, residual)?;
            blas.copy(x, residual)?;
            libraries.trsm(lower, transposes, x)?;
            blas.multiply_lower(residual, -1.0, [lower, x], 1.0, transposes)?;
            blas.largest(&mut largest, residual)?;
            match largest
                .iter()
                .zip(squares)
                .all(|(&largest, square)| largest <= rounding::<T>(size) * square.sqrt())
            {
                true => Ok(()),
                false => Err(libraries.fail("a triangular solve has too large a residual")),
            }
        };
        let both_ways = |&lower| check(lower, false).and_then(|()| check(lower, true));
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
