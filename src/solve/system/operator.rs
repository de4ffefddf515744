//! K + D, for vectors in `f64` and a kernel matrix of either precision.

use crate::api::Float;
use crate::base::{Dtype, Result};
use crate::exec::cuda::blas::View;
use crate::exec::{Allocator, Buffer};
use crate::linalg::{LinearOperator, add_multiple};
use crate::solve::matrix::{KernelMatrix, Product};

#[derive(Clone, Copy)]
pub enum Diagonal<'p> {
    Constant(f64),
    /// An entry for each row, where the vectors are.
    Entries(&'p Buffer<f64>),
}

pub struct Shifted<'p, 'a, T> {
    matrix: &'p mut KernelMatrix<'a, T>,
    diagonal: Diagonal<'p>,
    /// On the host in `f32`, for the vectors and their product.
    scratch: Option<[Buffer<T>; 2]>,
}

impl<'p, 'a, T: Float> Shifted<'p, 'a, T> {
    /// The vectors have this shape.
    pub fn new(
        allocator: &Allocator,
        matrix: &'p mut KernelMatrix<'a, T>,
        diagonal: Diagonal<'p>,
        shape: [usize; 2],
    ) -> Result<Self> {
        let (new, mut scratch) = (|| allocator.zeros(&shape, "the solver's vectors"), None);
        match matrix.resident() {
            Some(resident) => resident.upload()?,
            None if T::DTYPE == Dtype::F32 => scratch = Some([new()?, new()?]),
            None => {}
        }
        Ok(Self { matrix, diagonal, scratch })
    }
}

impl<T: Float> LinearOperator<f64> for Shifted<'_, '_, T> {
    fn apply(&mut self, vectors: &Buffer<f64>, out: &mut Buffer<f64>) -> Result<()> {
        let columns = vectors.shape[1];
        if let Some(matrix) = self.matrix.resident() {
            let (factor, entries) = match self.diagonal {
                Diagonal::Constant(shift) => (shift, View::ONES),
                Diagonal::Entries(entries) => (1.0, View::of(entries)),
            };
            matrix.blas.copy(matrix.vectors.view()?.reshaped(columns), View::of(vectors))?;
            matrix.forward()?;
            let product = matrix.image.view()?.reshaped(columns);
            return matrix.blas.axpby(View::of(out), (1.0, product), (factor, entries, View::of(vectors)));
        }
        if let Some([rounded, product]) = &mut self.scratch {
            rounded.iter_mut().zip(vectors.iter()).for_each(|(to, &from)| *to = T::from_f64(from));
            self.matrix.run(Product::Forward(rounded), 1.0, product)?;
            out.iter_mut().zip(product.iter()).for_each(|(to, from)| *to = from.to_f64());
        } else {
            self.matrix.run(
                Product::Forward(bytemuck::cast_slice(vectors)),
                1.0,
                bytemuck::cast_slice_mut(out),
            )?;
        }
        for (row, (out, vectors)) in
            out.chunks_exact_mut(columns).zip(vectors.chunks_exact(columns)).enumerate()
        {
            let shift = match self.diagonal {
                Diagonal::Constant(shift) => shift,
                Diagonal::Entries(entries) => entries[row],
            };
            add_multiple(out, shift, vectors);
        }
        Ok(())
    }
}
