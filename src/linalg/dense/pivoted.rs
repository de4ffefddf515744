//! Cholesky's factorisation with pivoting, which stops at the matrix's numerical rank.

use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{MatMut, MatRef};

use super::{Dense, PANEL, Update, for_each_entry, row_blocks};
use crate::base::Result;
use crate::exec::{Allocator, Memory, Pool};

/// The columns between two updates of the rest.
const BLOCK: usize = 96;

/// Row k of the factor is row `order[k]` of the matrix. It has all the rows, and `rank` columns.
pub struct Pivots {
    pub order: Vec<usize>,
    pub rank: usize,
    /// The last pivot that was taken, over its row's scale.
    pub smallest: f64,
    /// The row that has least left of its diagonal entry, and that over its scale. It is negative if the matrix is indefinite.
    pub lowest: (usize, f64),
}

impl Pivots {
    pub fn memory<T>(size: usize) -> Memory {
        Memory::of::<T>(&[size, size.min(BLOCK)]) + Memory::of::<f64>(&[3, size])
    }
}

/// Replaces a lower triangle with its factor, and spoils the upper one. Each step takes the row that has most left of its
/// diagonal entry, over its `scale`, until that is within the `tolerance`. `report` gets the columns done, and their number.
pub fn factor_pivoted<T: Dense>(
    (pool, allocator): (&Pool, &Allocator),
    mut matrix: MatMut<'_, T>,
    (scale, tolerance): (&[f64], f64),
    report: &dyn Fn(usize, usize) -> Result<()>,
) -> Result<Pivots> {
    let size = matrix.nrows();
    let mut scratch = allocator.zeros::<T>(&[size.min(BLOCK), size], "a panel")?;
    let mut left: Vec<_> = (0..size).map(|row| matrix[(row, row)].to_double()).collect();
    let mut pivots = Pivots { order: (0..size).collect(), rank: 0, smallest: 1.0, lowest: (0, 0.0) };
    let share = |left: f64, row: usize| left / scale[row].max(f64::MIN_POSITIVE);
    for start in (0..size).step_by(BLOCK) {
        report(start, size)?;
        let mut panel = MatMut::from_column_major_slice_mut(&mut scratch, size, size.min(BLOCK));
        for own in start..size.min(start + BLOCK) {
            let shares = (own..size).map(|row| (row, share(left[row], pivots.order[row])));
            let (chosen, most) =
                shares.fold((own, f64::MIN), |best, new| if new.1 > best.1 { new } else { best });
            if most <= tolerance {
                break;
            }
            swap(matrix.rb_mut(), own, chosen);
            swap_rows(panel.rb_mut(), own, chosen);
            left.swap(own, chosen);
            pivots.order.swap(own, chosen);

            let (done, rest) = panel.rb_mut().subrows_mut(own, size - own).split_at_col_mut(own - start);
            let (mut column, root) = (rest.subcols_mut(0, 1), left[own].sqrt());
            for_each_entry(column.rb_mut(), |row, _, entry| *entry = matrix[(own + row, own)]);
            T::multiply(column.rb_mut(), Update::Subtract, done.rb(), done.rb().subrows(0, 1).transpose());
            for (row, entry) in column.col_mut(0).iter_mut().enumerate() {
                *entry = T::from_double(if row == 0 { root } else { entry.to_double() / root });
                matrix[(own + row, own)] = *entry;
                left[own + row] -= entry.to_double().powi(2);
            }
            (pivots.rank, pivots.smallest) = (own + 1, most);
        }
        if pivots.rank < start + BLOCK {
            break;
        }
        let (end, rest) = (pivots.rank, size - pivots.rank);
        subtract_square(
            pool,
            matrix.rb_mut().submatrix_mut(end, end, rest, rest),
            panel.rb().subrows(end, rest),
        );
    }
    let shares = (pivots.rank..size).map(|row| (pivots.order[row], share(left[row], pivots.order[row])));
    pivots.lowest = shares.fold((0, 0.0), |best, new| if new.1 < best.1 { new } else { best });
    Ok(pivots)
}

fn subtract_square<T: Dense>(pool: &Pool, matrix: MatMut<'_, T>, panel: MatRef<'_, T>) {
    pool.in_parallel(matrix.nrows().div_ceil(PANEL), row_blocks(matrix, PANEL), |(start, rows)| {
        let (height, end) = (rows.nrows(), start + rows.nrows());
        let (own, others) = (panel.subrows(start, height), panel.subrows(0, end));
        T::multiply(rows.subcols_mut(0, end), Update::Subtract, own, others.transpose());
    });
}

pub(super) fn swap_rows<T: Copy>(mut matrix: MatMut<'_, T>, first: usize, second: usize) {
    for column in 0..matrix.ncols() {
        (matrix[(first, column)], matrix[(second, column)]) =
            (matrix[(second, column)], matrix[(first, column)]);
    }
}

/// Swaps two rows and the same columns, below the diagonal. `first` is not after `second`.
fn swap<T: Copy>(mut matrix: MatMut<'_, T>, first: usize, second: usize) {
    swap_rows(matrix.rb_mut().subcols_mut(0, first), first, second);
    for row in (first + 1..matrix.nrows()).filter(|&row| row != second) {
        let other = (row.max(second), row.min(second));
        (matrix[(row, first)], matrix[other]) = (matrix[other], matrix[(row, first)]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::linalg::dense::matrix_mut;
    use crate::linalg::dot;

    #[test]
    fn the_factor_has_the_rank_and_gives_the_matrix_back() {
        const SIZE: usize = 2 * BLOCK + 40;
        for rank in [3, BLOCK, BLOCK + 30, SIZE] {
            let point = |row: usize| {
                (0..rank).map(|k| ((row * SIZE + k).pow(2) as f64).sin() * (1 + row) as f64).collect()
            };
            let points: Vec<Vec<f64>> = (0..SIZE).map(point).collect();
            let mut values: Vec<_> =
                (0..SIZE * SIZE).map(|k| dot(&points[k / SIZE], &points[k % SIZE])).collect();
            let scale: Vec<_> = values.iter().copied().step_by(SIZE + 1).collect();
            let (workers, matrix) = ((&Pool::new(2), &Allocator::default()), matrix_mut(&mut values, SIZE));
            let Pivots { order, rank: found, .. } =
                factor_pivoted(workers, matrix, (&scale, 1e-12), &|_, _| Ok(())).unwrap();
            assert_eq!(found, rank);
            let line = |row: usize| &values[row * SIZE..][..rank.min(row + 1)];
            for (row, column) in (0..SIZE * SIZE).map(|k| (k / SIZE, k % SIZE)) {
                let error = dot(line(row), line(column)) - dot(&points[order[row]], &points[order[column]]);
                assert!(error.abs() < 1e-11 * (scale[order[row]] * scale[order[column]]).sqrt());
            }
        }
    }
}
