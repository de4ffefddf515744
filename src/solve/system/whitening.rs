//! The sparse factor W of Vecchia's approximation, whose inverse is Wᵀ·W.

use crate::exec::{Buffer, Pool};
use crate::linalg::add_multiple;
use crate::solve::vecchia::members;

/// The rows that one thread takes at a time.
const TASK: usize = 64;

/// A sparse matrix with a row for each conditioning set, which is triangular in their order.
pub struct Whitening {
    pub sets: Buffer<u32>,
    pub weights: Buffer<f64>,
}

impl Whitening {
    pub fn rows(&self) -> impl Iterator<Item = (&[u32], &[f64])> {
        self.sets.chunks(self.sets.shape[1]).zip(self.weights.chunks(self.sets.shape[1]))
    }

    /// Writes the rows of W·X from `first` on, given the rows of X.
    pub fn apply<'v>(
        &self,
        pool: &Pool,
        first: usize,
        row: impl Fn(usize) -> &'v [f64] + Sync,
        out: &mut [f64],
    ) {
        let (width, size) = (row(0).len(), self.sets.shape[1]);
        pool.in_parallel(
            out.len().div_ceil(TASK * width),
            out.chunks_mut(TASK * width).enumerate(),
            |(task, out)| {
                out.fill(0.0);
                for (out, start) in out.chunks_mut(width).zip(((first + task * TASK) * size..).step_by(size))
                {
                    members(&self.sets[start..][..size]).for_each(|(place, point)| {
                        add_multiple(out, self.weights[start + place], row(point))
                    });
                }
            },
        );
    }

    /// Replaces vectors with Wᵀ·W times them.
    pub fn square(&self, pool: &Pool, vectors: &mut [f64], scratch: &mut [f64]) {
        let columns = vectors.len() / self.sets.shape[0];
        self.apply(pool, 0, |row| &vectors[row * columns..][..columns], scratch);
        vectors.fill(0.0);
        for ((set, weights), values) in self.rows().zip(scratch.chunks(columns)) {
            members(set).for_each(|(place, point)| {
                add_multiple(&mut vectors[point * columns..][..columns], weights[place], values)
            });
        }
    }

    /// Replaces vectors with W⁻¹ times them, where each point's row holds the right side of its own set.
    pub fn invert(&self, vectors: &mut [f64]) {
        let columns = vectors.len() / self.sets.shape[0];
        for (set, weights) in self.rows() {
            let (&own, neighbors) = set.split_last().expect("it has its point");
            for column in 0..columns {
                let known: f64 = members(neighbors)
                    .map(|(place, point)| weights[place] * vectors[point * columns + column])
                    .sum();
                let value = &mut vectors[own as usize * columns + column];
                *value = (*value - known) / weights[neighbors.len()];
            }
        }
    }
}
