//! The preconditioner's factors on a GPU.

use super::low_rank::LowRank;
use super::whitening::Whitening;
use crate::base::Result;
use crate::exec::cuda::blas::{Blas, Sparse, View};
use crate::exec::{Allocator, Buffer, Memory};
use crate::linalg::dense::Packed;
use crate::solve::vecchia::members;

pub struct Resident {
    blas: Blas,
    /// W, and its transpose, which makes the product with that a gather too.
    sets: Buffer<u32>,
    weights: Buffer<f64>,
    transpose: (Buffer<u64>, Buffer<u32>, Buffer<f64>),
    /// F, and the factor of I + Fᵀ·V⁻¹·F.
    features: Buffer<f64>,
    factor: Buffer<f64>,
    /// Vectors of the rank's size, and of K's.
    small: Buffer<f64>,
    scratch: Buffer<f64>,
}

impl Resident {
    /// For this many rows, entries in a row of W, columns of F and columns of a vector.
    pub fn memory(blas: &Blas, [size, count, rank, columns]: [usize; 4]) -> Memory {
        let sparse = Memory::of::<[u32; 3]>(&[size, count]) + Memory::of::<u64>(&[size.saturating_add(1)]);
        let dense = Memory::of::<f64>(&[size.saturating_add(rank), rank.max(1).saturating_add(columns)]);
        let square = Memory::of::<f64>(&[rank, rank]);
        (dense + &sparse + &sparse).on_gpu(blas.gpu()) + sparse.max(&square)
    }

    pub fn new(
        (blas, allocator): (&Blas, &Allocator),
        (whitening, low_rank, factor): (&Whitening, &LowRank, &Packed<f64>),
        columns: usize,
    ) -> Result<Self> {
        let (gpu, size, rank) = (blas.gpu(), whitening.sets.shape[0], low_rank.rank);
        let new = |rows| allocator.alloc(Some(gpu), &[rows, columns], "the solver's vectors");
        let transpose = {
            let (starts, indices, weights) = transpose(allocator, whitening)?;
            (
                allocator.upload(gpu, &starts)?,
                allocator.upload(gpu, &indices)?,
                allocator.upload(gpu, &weights)?,
            )
        };
        let mut square = allocator.zeros(&[rank, rank], "the preconditioner")?;
        (0..rank).for_each(|row| square[row * rank..][..=row].copy_from_slice(factor.row(row)));
        Ok(Self {
            blas: blas.clone(),
            sets: allocator.upload(gpu, &whitening.sets)?,
            weights: allocator.upload(gpu, &whitening.weights)?,
            transpose,
            features: allocator.upload(gpu, low_rank.values())?,
            factor: allocator.upload(gpu, &square)?,
            small: new(rank)?,
            scratch: new(size)?,
        })
    }

    /// out = Wᵀ·W·vectors.
    fn square(&self, vectors: View, out: View) -> Result<()> {
        let ((starts, indices, weights), scratch) = (&self.transpose, View::of(&self.scratch));
        let whitening = Sparse { starts: None, indices: &self.sets, weights: Some(&self.weights) };
        self.blas.sparse_product(scratch, whitening, vectors)?;
        self.blas.sparse_product(
            out,
            Sparse { starts: Some(starts), indices, weights: Some(weights) },
            scratch,
        )
    }

    pub fn solve(&self, vectors: View, out: View) -> Result<()> {
        let (blas, factor, small) = (&self.blas, View::of(&self.factor), View::of(&self.small));
        self.square(vectors, out)?;
        if small.shape[0] == 0 {
            return Ok(());
        }
        let features = View::of(&self.features).columns(0..small.shape[0]);
        blas.gemm(small, 1.0, [features.transposed(), out], 0.0)?;
        blas.solve_lower(factor, small)?;
        blas.solve_lower_transposed(factor, small)?;
        blas.copy(out, vectors)?;
        blas.gemm(out, -1.0, [features, small], 1.0)?;
        self.square(out, out)
    }
}

/// Wᵀ by rows: where each starts, and their indices and weights.
fn transpose(
    allocator: &Allocator,
    whitening: &Whitening,
) -> Result<(Buffer<u64>, Buffer<u32>, Buffer<f64>)> {
    let (size, purpose) = (whitening.sets.shape[0], "the preconditioner");
    let mut starts = allocator.zeros::<u64>(&[size + 1], purpose)?;
    members(&whitening.sets).for_each(|(_, point)| starts[point] += 1);
    (1..=size).for_each(|point| starts[point] += starts[point - 1]);
    let len = [starts[size] as usize];
    let (mut indices, mut weights) = (allocator.zeros(&len, purpose)?, allocator.zeros(&len, purpose)?);
    // Each row is filled from its end, which leaves its start.
    for (row, (set, own)) in whitening.rows().enumerate() {
        for (place, point) in members(set) {
            starts[point] -= 1;
            (indices[starts[point] as usize], weights[starts[point] as usize]) = (row as u32, own[place]);
        }
    }
    Ok((starts, indices, weights))
}
