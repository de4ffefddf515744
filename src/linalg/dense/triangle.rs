//! Cholesky factors in panels.
//!
//! Panel k holds rows from k·[`PANEL`] on, and their columns up to the end of its diagonal tile. Nothing here reads or
//! writes above the diagonal, so the panels may be packed, or share a square with another triangle.

use std::ops::Range;

use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{MatMut, MatRef};

use super::{Dense, Offload, Update, for_each_entry, matrix, matrix_mut, row_blocks};
use crate::base::Result;
use crate::exec::{Allocator, Buffer, Pool};

pub const PANEL: usize = 192;
/// The right-hand sides that one thread takes at a time. It is a multiple of faer's register tiles.
pub const SIDES: usize = 120;

fn rows_of_panels(size: usize) -> impl DoubleEndedIterator<Item = Range<usize>> {
    (0..size.div_ceil(PANEL)).map(move |number| number * PANEL..size.min((number + 1) * PANEL))
}

/// The panels of a square's lower triangle.
pub fn panels_of<T>(square: MatMut<'_, T>) -> Vec<MatMut<'_, T>> {
    let panel = |(start, block): (usize, _)| {
        let end = start + MatMut::nrows(&block);
        MatMut::subcols_mut(block, 0, end)
    };
    row_blocks(square, PANEL).map(panel).collect()
}

/// A lower triangle whose panels lie end to end.
pub struct Packed<T> {
    size: usize,
    values: Buffer<T>,
}

impl<T: Dense> Packed<T> {
    /// The entries before the panel that starts at this row.
    fn offset(row: usize) -> usize {
        row.saturating_mul(row.saturating_add(PANEL)) / 2
    }

    fn len(size: usize) -> usize {
        Self::offset(size - size % PANEL).saturating_add((size % PANEL).saturating_mul(size))
    }

    /// With the tile that factoring it takes.
    pub fn bytes(size: usize) -> usize {
        Self::len(size).saturating_add(size.min(PANEL).pow(2)).saturating_mul(size_of::<T>())
    }

    pub fn new(allocator: &Allocator, size: usize) -> Result<Self> {
        Ok(Self { size, values: allocator.zeros(&[Self::len(size)], "a Cholesky factor")? })
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn panel(&self, rows: Range<usize>) -> MatRef<'_, T> {
        matrix(&self.values[Self::offset(rows.start)..][..rows.len() * rows.end], rows.end)
    }

    pub fn panels_mut(&mut self) -> Vec<MatMut<'_, T>> {
        let mut rest = &mut self.values[..];
        let panel = |rows: Range<usize>| {
            matrix_mut(rest.split_off_mut(..rows.len() * rows.end).expect("it has room"), rows.end)
        };
        rows_of_panels(self.size).map(panel).collect()
    }

    pub fn diagonal(&self) -> impl Iterator<Item = f64> {
        (0..self.size).map(|row| self.row(row)[row].to_double())
    }

    pub fn values_mut(&mut self) -> &mut [T] {
        &mut self.values
    }

    /// A row, up to its diagonal entry.
    pub fn row(&self, row: usize) -> &[T] {
        &self.values[self.start_of(row)..][..=row]
    }

    pub fn row_mut(&mut self, row: usize) -> &mut [T] {
        let start = self.start_of(row);
        &mut self.values[start..][..=row]
    }

    fn start_of(&self, row: usize) -> usize {
        let first = row - row % PANEL;
        Self::offset(first) + (row - first) * self.size.min(first + PANEL)
    }

    /// Adds the Gram matrix of the columns of `rows`. That is fastest if they are column-major.
    pub fn add_gram(&mut self, pool: &Pool, rows: MatRef<'_, T>) {
        let panels = self.panels_mut();
        // The largest go first, so that the threads end together.
        pool.in_parallel(panels.len(), panels.into_iter().rev(), |panel| {
            let (height, start) = (panel.nrows(), panel.ncols() - panel.nrows());
            let ((left, diagonal), own) = (panel.split_at_col_mut(start), rows.subcols(start, height));
            T::multiply(left, Update::Add, own.transpose(), rows.subcols(0, start));
            T::multiply_lower(diagonal, Update::Add, own.transpose(), own);
        });
    }

    /// Writes the product of the symmetric matrix that has this triangle.
    pub fn multiply(&self, vectors: MatRef<'_, T>, mut out: MatMut<'_, T>) {
        for_each_entry(out.rb_mut(), |_, _, entry| *entry = T::default());
        for rows in rows_of_panels(self.size) {
            let (left, diagonal) = self.panel(rows.clone()).split_at_col(rows.start);
            let (earlier, own) = vectors.subrows(0, rows.end).split_at_row(rows.start);
            let (above, mut beside) = out.rb_mut().subrows_mut(0, rows.end).split_at_row_mut(rows.start);
            T::multiply(beside.rb_mut(), Update::Add, left, earlier);
            T::multiply(above, Update::Add, left.transpose(), own);
            for_each_entry(beside, |row, column, entry| {
                let term =
                    |k: usize| diagonal[(row.max(k), row.min(k))].to_double() * own[(k, column)].to_double();
                *entry = T::from_double(entry.to_double() + (0..rows.len()).map(term).sum::<f64>());
            });
        }
    }

    /// The first row of a factor whose pivot is no more than the rounding error of its diagonal entry.
    pub fn first_lost_pivot(&self) -> Option<usize> {
        (0..self.size).find(|&row| {
            let line = self.row(row);
            let entry: f64 = line.iter().map(|value| value.to_double().powi(2)).sum();
            line[row].to_double().powi(2) <= 4.0 * T::ROUNDING * entry
        })
    }

    /// Replaces `right` with (L·Lᵀ)⁻¹·`right`. If that has only the last rows, from a panel's first on, the others count as 0.
    pub fn solve(&self, pool: &Pool, mut right: MatMut<'_, T>) {
        let first = self.size - right.nrows();
        let panel =
            |rows: Range<usize>| self.panel(first + rows.start..first + rows.end).subcols(first, rows.end);
        solve_lower(pool, panel, right.rb_mut());
        solve_lower_transposed(pool, panel, right);
    }
}

/// Adds `shift` to the diagonal, and replaces the triangle with its Cholesky factor. The inner error is the row at
/// which the matrix proved not to be positive definite. `report` gets the panels done, and their number.
pub fn factor<T: Dense>(
    (pool, allocator): (&Pool, &Allocator),
    panels: &mut [MatMut<'_, T>],
    shift: f64,
    report: &dyn Fn(usize, usize) -> Result<()>,
) -> Result<std::result::Result<(), usize>> {
    let (count, height) = (panels.len(), panels.first().map_or(0, |panel| panel.nrows()));
    let mut tile = allocator.zeros::<T>(&[height, height], "a tile")?;
    for (number, panel) in panels.iter_mut().enumerate() {
        for row in 0..panel.nrows() {
            let entry = &mut panel[(row, number * PANEL + row)];
            *entry = T::from_double(entry.to_double() + shift);
        }
    }
    for number in 0..count {
        report(number, count)?;
        let (panel, below) = panels[number..].split_first_mut().expect("there is one");
        let (start, height) = (number * PANEL, panel.nrows());
        let (left, diagonal) = panel.rb_mut().split_at_col_mut(start);

        // faer writes above the diagonal, where another factor may be, so it gets a copy.
        let mut tile = MatMut::from_column_major_slice_mut(&mut tile[..height * height], height, height);
        for_each_entry(tile.rb_mut(), |row, column, entry| {
            *entry = diagonal[(row.max(column), row.min(column))]
        });
        if let Err(row) = T::cholesky(tile.rb_mut()) {
            return Ok(Err(start + row));
        }
        let (left, tile) = (left.rb(), tile.rb());
        for_each_entry(diagonal, |row, column, entry| {
            if column <= row {
                *entry = tile[(row, column)];
            }
        });

        pool.in_parallel(below.len(), below.iter_mut(), |panel| {
            let (own_start, own_height) = (panel.ncols() - panel.nrows(), panel.nrows());
            let (before, rest) = panel.rb_mut().split_at_col_mut(start);
            let (mut block, after) = rest.split_at_col_mut(height);
            T::multiply(block.rb_mut(), Update::Subtract, before.rb(), left.transpose());
            T::solve_lower(tile, block.rb_mut().transpose_mut());
            let own_diagonal = after.subcols_mut(own_start - start - height, own_height);
            T::multiply_lower(own_diagonal, Update::Subtract, block.rb(), block.rb().transpose());
        });
    }
    Ok(Ok(()))
}

/// The same, on a GPU if there is one for it. Only the host finds a matrix not to be positive definite.
pub fn factor_with<T: Dense>(
    offload: Option<&Offload<T>>,
    workers: (&Pool, &Allocator),
    panels: &mut [MatMut<'_, T>],
    shift: f64,
    report: &dyn Fn(usize, usize) -> Result<()>,
) -> Result<std::result::Result<(), usize>> {
    if let Some(offload) = offload {
        report(0, panels.len())?;
        if offload.factor(panels, shift)? == Some(true) {
            return Ok(Ok(()));
        }
    }
    factor(workers, panels, shift, report)
}

fn for_sides<T: Dense>(pool: &Pool, right: MatMut<'_, T>, solve: impl Fn(MatMut<'_, T>) + Sync) {
    let count = right.ncols().div_ceil(SIDES);
    pool.in_parallel(count, row_blocks(right.transpose_mut(), SIDES), |(_, sides)| {
        solve(sides.transpose_mut())
    });
}

/// Replaces `right` with L⁻¹·`right`, given the panel of L for each range of rows.
pub fn solve_lower<'a, T: Dense>(
    pool: &Pool,
    panel: impl Fn(Range<usize>) -> MatRef<'a, T> + Sync,
    right: MatMut<'_, T>,
) {
    for_sides(pool, right, |mut right| {
        for rows in rows_of_panels(right.nrows()) {
            let (left, diagonal) = panel(rows.clone()).split_at_col(rows.start);
            let (known, mut own) = right.rb_mut().subrows_mut(0, rows.end).split_at_row_mut(rows.start);
            T::multiply(own.rb_mut(), Update::Subtract, left, known.rb());
            T::solve_lower(diagonal, own);
        }
    });
}

/// The same with L⁻ᵀ.
pub fn solve_lower_transposed<'a, T: Dense>(
    pool: &Pool,
    panel: impl Fn(Range<usize>) -> MatRef<'a, T> + Sync,
    right: MatMut<'_, T>,
) {
    for_sides(pool, right, |mut right| {
        for rows in rows_of_panels(right.nrows()).rev() {
            let (left, diagonal) = panel(rows.clone()).split_at_col(rows.start);
            let (unknown, mut own) = right.rb_mut().subrows_mut(0, rows.end).split_at_row_mut(rows.start);
            T::solve_upper(diagonal.transpose(), own.rb_mut());
            T::multiply(unknown, Update::Subtract, left.transpose(), own.rb());
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The sentinel is finite, since NaN would survive being overwritten by arithmetic on itself.
    fn keeps_the_other_triangle<T: Dense>(transposed: bool, tolerance: f64) {
        const SIZE: usize = PANEL + 45;
        let entry = |row: usize, column: usize| 0.5f64.powi((row - column).min(30) as i32);
        let mut values = vec![T::from_double(7.0); SIZE * SIZE];
        let square = matrix_mut(&mut values, SIZE);
        let mut square = if transposed { square.transpose_mut() } else { square };
        for_each_entry(square.rb_mut(), |row, column, place| {
            if column <= row {
                *place = T::from_double(entry(row, column));
            }
        });
        factor((&Pool::new(2), &Allocator::default()), &mut panels_of(square.rb_mut()), 0.0, &|_, _| Ok(()))
            .unwrap()
            .unwrap();
        for_each_entry(square, |row, column, found| {
            let expected = match column {
                _ if column > row => 7.0,
                0 => entry(row, 0),
                _ => entry(row, column) * 0.75f64.sqrt(),
            };
            assert!((found.to_double() - expected).abs() < tolerance, "{found} at {row}, {column}");
        });
    }

    #[test]
    fn factoring_leaves_the_other_triangle_alone() {
        for transposed in [false, true] {
            keeps_the_other_triangle::<f32>(transposed, 1e-6);
            keeps_the_other_triangle::<f64>(transposed, 1e-8);
        }
    }
}
