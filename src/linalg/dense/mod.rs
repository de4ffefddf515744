//! Dense algebra on the host, and on a GPU where [`Offload`] has one.
//!
//! faer works on one tile on one thread, and the engine's threads share the tiles. So results do not depend on the
//! number of threads, and a long factorisation can report its progress and be cancelled.

mod offload;
mod pivoted;
mod triangle;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use faer::dyn_stack::MemStack;
use faer::linalg::cholesky::llt::factor::{LltError, cholesky_in_place};
use faer::linalg::matmul::triangular::BlockStructure::{Rectangular, TriangularLower};
use faer::linalg::{matmul, triangular_solve};
use faer::reborrow::ReborrowMut;
use faer::{Accum, MatMut, MatRef, Par};

pub use offload::{Offload, Solves};
pub use pivoted::{Pivots, factor_pivoted};
pub use triangle::{
    PANEL, Packed, SIDES, factor, factor_with, panels_of, solve_lower, solve_lower_transposed,
};

use crate::base::bad_input;
use crate::exec::{Pool, Real, system};

/// A thread's stack, and what its allocator takes at first.
const THREAD_BYTES: usize = 4 << 20;

/// What a product does to its destination.
#[derive(Clone, Copy)]
pub enum Update {
    Set,
    Add,
    Subtract,
}

/// faer's routines, instantiated once for each precision.
pub trait Dense: Real {
    /// The distance from 1 to the next number.
    const ROUNDING: f64;
    fn multiply(out: MatMut<'_, Self>, update: Update, left: MatRef<'_, Self>, right: MatRef<'_, Self>);
    /// Touches only the lower triangle of `out`.
    fn multiply_lower(out: MatMut<'_, Self>, update: Update, left: MatRef<'_, Self>, right: MatRef<'_, Self>);
    fn solve_lower(lower: MatRef<'_, Self>, right: MatMut<'_, Self>);
    fn solve_upper(upper: MatRef<'_, Self>, right: MatMut<'_, Self>);
    /// Factors at most [`PANEL`] rows, or gives the row whose pivot is not positive. It spoils the upper triangle.
    fn cholesky(tile: MatMut<'_, Self>) -> Result<(), usize>;
}

macro_rules! dense {
    ($($t:ident),*) => {$(
        impl Dense for $t {
            const ROUNDING: f64 = $t::EPSILON as f64;

            fn multiply(out: MatMut<'_, $t>, update: Update, left: MatRef<'_, $t>, right: MatRef<'_, $t>) {
                let (accum, sign) = update.parts();
                matmul::matmul(out, accum, left, right, sign.into(), Par::Seq);
            }

            fn multiply_lower(out: MatMut<'_, $t>, update: Update, left: MatRef<'_, $t>, right: MatRef<'_, $t>) {
                let (accum, sign) = update.parts();
                let (lower, whole) = (TriangularLower, Rectangular);
                matmul::triangular::matmul(out, lower, accum, left, whole, right, whole, sign.into(), Par::Seq);
            }

            fn solve_lower(lower: MatRef<'_, $t>, right: MatMut<'_, $t>) {
                triangular_solve::solve_lower_triangular_in_place(lower, right, Par::Seq);
            }

            fn solve_upper(upper: MatRef<'_, $t>, right: MatMut<'_, $t>) {
                triangular_solve::solve_upper_triangular_in_place(upper, right, Par::Seq);
            }

            fn cholesky(tile: MatMut<'_, $t>) -> Result<(), usize> {
                // One column, with room to align it.
                let mut scratch = [std::mem::MaybeUninit::uninit(); 2 * PANEL * size_of::<$t>()];
                let stack = MemStack::new(&mut scratch);
                match cholesky_in_place(tile, Default::default(), Par::Seq, stack, Default::default()) {
                    Ok(_) => Ok(()),
                    Err(LltError::NonPositivePivot { index }) => Err(index),
                }
            }
        }
    )*};
}

dense!(f32, f64);

impl Update {
    fn parts(self) -> (Accum, f32) {
        match self {
            Self::Set => (Accum::Replace, 1.0),
            Self::Add => (Accum::Add, 1.0),
            Self::Subtract => (Accum::Add, -1.0),
        }
    }
}

/// On x86, faer reserves twice the L3 cache for each thread at its first product, and aborts if it cannot. This gives what the
/// process's limits leave beside that, or refuses a job of `planned` bytes that they would not.
pub fn free_beside_products(pool: &Pool, planned: usize) -> crate::base::Result<usize> {
    static THREADS_SERVED: AtomicUsize = AtomicUsize::new(0);
    let threads = pool.threads().saturating_sub(THREADS_SERVED.load(Relaxed));
    let mut left = usize::MAX;
    if threads > 0
        && cfg!(target_arch = "x86_64")
        && let Some((free, cache)) = system::free_under_limits().zip(system::last_level_cache())
    {
        let reserved = threads * (2 * cache + THREAD_BYTES);
        let needed = planned.saturating_add(reserved);
        if free < needed {
            return Err(bad_input!(
                "matrix products need {needed} bytes of address space, and `ulimit` leaves {free}"
            )
            .advise("raise the limit, or use fewer threads"));
        }
        left = free - reserved;
    }
    THREADS_SERVED.fetch_max(pool.threads(), Relaxed);
    Ok(left)
}

/// A row-major matrix of this many columns.
pub fn matrix<T>(values: &[T], columns: usize) -> MatRef<'_, T> {
    MatRef::from_row_major_slice(values, values.len() / columns, columns)
}

pub fn matrix_mut<T>(values: &mut [T], columns: usize) -> MatMut<'_, T> {
    let rows = values.len() / columns;
    MatMut::from_row_major_slice_mut(values, rows, columns)
}

/// Blocks of at most `height` rows, each with the number of its first row.
pub fn row_blocks<T>(matrix: MatMut<'_, T>, height: usize) -> impl Iterator<Item = (usize, MatMut<'_, T>)> {
    let (rows, mut rest) = (matrix.nrows(), Some(matrix));
    (0..rows).step_by(height).filter_map(move |start| {
        let (block, below) = rest.take()?.split_at_row_mut(height.min(rows - start));
        rest = Some(below);
        Some((start, block))
    })
}

/// A product whose rows the pool's threads share.
pub fn multiply<T: Dense>(
    pool: &Pool,
    out: MatMut<'_, T>,
    update: Update,
    left: MatRef<'_, T>,
    right: MatRef<'_, T>,
) {
    const HEIGHT: usize = 192;
    pool.in_parallel(out.nrows().div_ceil(HEIGHT), row_blocks(out, HEIGHT), |(start, block)| {
        let left = left.subrows(start, block.nrows());
        T::multiply(block, update, left, right);
    });
}

/// Calls `visit` with the row, the column and the place of every entry, in the order of memory.
#[inline]
pub fn for_each_entry<T>(mut matrix: MatMut<'_, T>, mut visit: impl FnMut(usize, usize, &mut T)) {
    let by_rows = matrix.col_stride().abs() <= matrix.row_stride().abs();
    let mut lines = if by_rows { matrix.rb_mut() } else { matrix.rb_mut().transpose_mut() };
    for line in 0..lines.nrows() {
        for (place, entry) in lines.rb_mut().row_mut(line).iter_mut().enumerate() {
            if by_rows { visit(line, place, entry) } else { visit(place, line, entry) }
        }
    }
}

pub fn is_finite<T: Dense>(values: &[T]) -> bool {
    // No early exit, so that it vectorises.
    values.iter().fold(true, |finite, value| finite & (value.lane_abs() < T::from_double(f64::INFINITY)))
}
