//! K ≈ F·Fᵀ by randomly pivoted Cholesky (arXiv 2304.12465), a block of pivots at a time.

use faer::MatRef;
use faer::reborrow::{Reborrow, ReborrowMut};

use crate::base::Result;
use crate::exec::{Buffer, Memory};
use crate::linalg::dense::{self, Pivots, Update, for_each_entry, matrix, matrix_mut};
use crate::linalg::dot;
use crate::solve::kernel::Checked;
use crate::solve::matrix::Blocks;
use crate::solve::planner::{Allowance, Planner};
use crate::solve::points::Points;
use crate::solve::random::Random;
use crate::solve::status::Stage;
use crate::solve::vecchia::SetBlocks;

/// The rows that are drawn at a time.
const DRAWN: usize = 64;
/// Of those, a row is passed over if the others leave less than this share of the largest. It would magnify rounding errors.
const WEAKEST: f64 = 1e-4;
/// A diagonal entry that falls this far below 0, as a share of the largest, shows that K is indefinite.
const INDEFINITE: f64 = 1e-5;

pub struct LowRank {
    values: Buffer<f64>,
    pub rank: usize,
    /// K's diagonal, and what F·Fᵀ leaves of it.
    pub diagonal: Buffer<f64>,
    pub left: Buffer<f64>,
    random: Random,
}

impl LowRank {
    /// What it keeps.
    pub fn memory(size: usize, most: usize) -> Memory {
        Memory::of::<f64>(&[size, most.max(1) + 2])
    }

    /// What it takes for a while.
    pub fn plan(
        planner: &mut Planner<'_>,
        kernel: &Checked<f64>,
        x: &Points<'_, f64>,
        most: usize,
    ) -> Result<()> {
        planner.temporary(|planner| SetBlocks::new(planner, kernel, [x.len(), 1]))?;
        planner.temporary(|planner| Self::blocks(planner, kernel, x, most)).map(drop)
    }

    fn blocks<'a>(
        planner: &mut Planner<'_>,
        kernel: &Checked<f64>,
        x: &Points<'a, f64>,
        most: usize,
    ) -> Result<Blocks<'a, f64>> {
        let count = (DRAWN.min(most) / kernel.block).clamp(1, x.len());
        let size = count * kernel.block;
        planner.reserve(
            Memory::of::<(f64, usize)>(&[x.len()])
                + Memory::of::<f64>(&[size, most + size])
                + Pivots::memory::<f64>(size),
        );
        Blocks::new(planner, kernel, [x, &x.select((0..count).collect())])
    }

    /// With no columns yet, and room for `most`.
    pub fn new(
        allowance: &Allowance,
        kernel: &Checked<f64>,
        x: &Points<'_, f64>,
        most: usize,
        seed: u64,
    ) -> Result<Self> {
        let new = |columns| {
            allowance.meter.allocator.zeros(&[x.len() * kernel.block, columns], "the preconditioner")
        };
        let (values, mut diagonal, mut left) = (new(most.max(1))?, new(1)?, new(1)?);
        let mut blocks = allowance
            .planner()
            .fit(("the preconditioner", ""), |planner| SetBlocks::new(planner, kernel, [x.len(), 1]))?;
        blocks.diagonal(kernel, x, |row| row, &mut diagonal)?;
        left.copy_from_slice(&diagonal);
        Ok(Self { values, rank: 0, diagonal, left, random: Random(seed) })
    }

    pub fn factor(&self) -> MatRef<'_, f64> {
        matrix(&self.values, self.values.shape[1]).subcols(0, self.rank)
    }

    /// F, and the columns that it has room for.
    pub fn values(&self) -> &Buffer<f64> {
        &self.values
    }

    pub fn row(&self, row: usize) -> &[f64] {
        &self.values[row * self.values.shape[1]..][..self.rank]
    }

    /// The trace of what F·Fᵀ leaves.
    pub fn remainder(&self) -> f64 {
        self.left.iter().map(|left| left.max(0.0)).sum()
    }

    pub fn is_indefinite(&self) -> bool {
        let largest = self.diagonal.iter().fold(0.0, |most, entry| entry.abs().max(most));
        self.left.iter().any(|&left| left < -INDEFINITE * largest)
    }

    /// Adds columns until the remainder is within the goal, or there is no more room.
    pub fn grow(
        &mut self,
        allowance: &Allowance,
        kernel: &Checked<f64>,
        x: &Points<'_, f64>,
        (most, goal): (usize, f64),
    ) -> Result<()> {
        let mut blocks = None;
        for _ in 0..4 + most / 16 {
            let count = (DRAWN / kernel.block).max(1).min((most - self.rank) / kernel.block).min(x.len());
            if count == 0 || self.remainder() <= goal || self.is_indefinite() {
                break;
            }
            allowance.watch.report(Stage::Factoring, self.rank, most)?;
            let plan = || {
                allowance
                    .planner()
                    .fit(("the preconditioner", ""), |planner| Self::blocks(planner, kernel, x, most))
            };
            let own = blocks.take().map_or_else(plan, Ok)?;
            let drawn = self.draw(kernel.block, count);
            if self.add(allowance, blocks.insert(own), x, &drawn)? == 0 {
                break;
            }
        }
        Ok(())
    }

    /// Draws different points, each in proportion to what is left of it.
    fn draw(&mut self, block: usize, count: usize) -> Vec<usize> {
        let key = |(point, left): (usize, &[f64])| {
            (-self.random.uniform().ln() / left.iter().sum::<f64>().max(f64::MIN_POSITIVE), point)
        };
        let mut keys: Vec<_> = self.left.chunks(block).enumerate().map(key).collect();
        keys.select_nth_unstable_by(count - 1, |a, b| a.0.total_cmp(&b.0));
        keys[..count].iter().map(|&(_, point)| point).collect()
    }

    /// Returns how many columns these points have added.
    fn add<'a>(
        &mut self,
        allowance: &Allowance,
        blocks: &mut Blocks<'a, f64>,
        x: &Points<'a, f64>,
        drawn: &[usize],
    ) -> Result<usize> {
        let (pool, allocator, block) =
            (allowance.engine.pool(), &allowance.meter.allocator, self.left.len() / x.len());
        let rows: Vec<_> = drawn.iter().flat_map(|point| point * block..(point + 1) * block).collect();
        let (size, rank, width) = (rows.len(), self.rank, self.values.shape[1]);
        blocks.set_points(1, x.select(drawn.into()));
        let (old, new) = matrix_mut(&mut self.values, width).split_at_col_mut(rank);
        let mut new = new.subcols_mut(0, size);
        blocks.fill([0..x.len(), 0..drawn.len()], &allowance.watch, new.rb_mut())?;
        let mut small = allocator.zeros(&[size, rank + size], "a tile")?;
        let (mut of_old, mut corner) = matrix_mut(&mut small, rank + size).split_at_col_mut(rank);
        for_each_entry(of_old.rb_mut(), |row, column, entry| *entry = old[(rows[row], column)]);
        dense::multiply(pool, new.rb_mut(), Update::Subtract, old.rb(), of_old.rb().transpose());
        for_each_entry(corner.rb_mut(), |row, column, entry| *entry = new[(rows[row], column)]);

        let largest = (0..size).fold(0.0, |most, row| corner[(row, row)].max(most));
        let least: Vec<_> = rows
            .iter()
            .map(|&row| (WEAKEST * largest).max(256.0 * f64::EPSILON * self.diagonal[row]))
            .collect();
        let Pivots { order, rank: added, .. } =
            dense::factor_pivoted((pool, allocator), corner.rb_mut(), (&least, 1.0), &|_, _| Ok(()))?;
        let mut line = vec![0.0; size];
        for values in self.values.chunks_mut(width) {
            line.copy_from_slice(&values[rank..][..size]);
            values[rank..][..added].iter_mut().zip(&order).for_each(|(value, &from)| *value = line[from]);
        }
        let (corner, new) = (corner.rb(), matrix_mut(&mut self.values, width).subcols_mut(rank, added));
        dense::solve_lower(
            pool,
            |rows| corner.submatrix(rows.start, 0, rows.len(), rows.end),
            new.transpose_mut(),
        );
        for (left, values) in self.left.iter_mut().zip(self.values.chunks(width)) {
            *left -= dot(&values[rank..][..added], &values[rank..][..added]);
        }
        self.rank += added;
        Ok(added)
    }
}
