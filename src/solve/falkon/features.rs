//! The Nyström features K·L⁻ᵀ, a row panel at a time, and their Gram matrix.
//!
//! Kᵀ·K would square the condition number. The features' columns shrink with their pivots, and so do their rounding errors.

use std::ops::Range;

use super::factors::{Factor, Factors};
use crate::api::{Engine, Float};
use crate::base::Result;
use crate::exec::{Allocator, Buffer, Memory, pieces};
use crate::linalg::dense::{self, Packed, SIDES, Update, matrix_mut};
use crate::solve::kernel::Checked;
use crate::solve::matrix::Blocks;
use crate::solve::planner::Planner;
use crate::solve::points::Points;
use crate::solve::status::{Stage, Watch};

/// The normal equations, less the penalty.
pub struct Gram<T> {
    pub matrix: Packed<T>,
    pub right: Buffer<T>,
}

pub struct Features<'a, T> {
    engine: Engine,
    allocator: Allocator,
    blocks: Blocks<'a, T>,
    block: usize,
    columns: usize,
}

impl<'a, T: Float> Features<'a, T> {
    /// It reserves one [`Gram`] too.
    pub fn new(
        planner: &mut Planner<'_>,
        kernel: &Checked<T>,
        points: [&Points<'a, T>; 2],
        columns: usize,
    ) -> Result<Self> {
        let (blocks, block) = (Blocks::by_columns(planner, kernel, points, 2 * SIDES)?, kernel.block);
        let unknowns = points[1].len().saturating_mul(block).saturating_add(1);
        let height = blocks.x.shape[0] * block;
        planner.reserve(Memory::host(Packed::<T>::bytes(unknowns)) + Memory::of::<T>(&[unknowns, columns]));
        planner.reserve(
            Memory::of::<T>(&[height, unknowns.saturating_add(columns + 1)])
                + Memory::of::<usize>(&[unknowns]),
        );
        Ok(Self { engine: planner.engine.clone(), allocator: planner.allocator(), blocks, block, columns })
    }

    /// Gives `take` the features of some of the points, with a row for each unknown and a column for each row of K.
    pub fn for_each_panel(
        &mut self,
        factors: &Factors<T>,
        (x, rows): (&Points<'a, T>, Range<usize>),
        watch: &Watch,
        mut take: impl FnMut(Range<usize>, &mut [T]),
    ) -> Result<()> {
        let (height, unknowns, size) =
            (self.blocks.x.shape[0].min(rows.len()).max(1), factors.unknowns, factors.order.len());
        let mut values = self.allocator.zeros(&[height * self.block, unknowns], "a panel")?;
        let mut places = vec![usize::MAX; size];
        factors.order[..factors.rank].iter().enumerate().for_each(|(place, &row)| places[row] = place);
        self.blocks.set_points(0, x.clone());
        for points in pieces(rows.clone(), height) {
            watch.report(Stage::Evaluating, points.start - rows.start, rows.len())?;
            let len = points.len() * self.block;
            let values = &mut values[..len * unknowns];
            self.blocks.for_each_tile(
                [points.clone(), 0..size / self.block],
                watch,
                |[_, left], [_, width], tile| {
                    let kept = places[left..][..width]
                        .iter()
                        .enumerate()
                        .filter(|&(_, &place)| place < factors.rank);
                    kept.for_each(|(column, place)| {
                        tile.read_column(column, &mut values[place * len..][..len])
                    });
                },
            )?;
            values[factors.rank * len..].fill(T::from_f64(1.0));
            factors.solve(Factor::L, matrix_mut(values, len));
            for (line, &mean) in values.chunks_mut(len).zip(&factors.means) {
                line.iter_mut().for_each(|feature| *feature = *feature - mean);
            }
            take(points, values);
        }
        Ok(())
    }

    /// Sums over the points, with a weight for each, which the ranks share.
    pub fn gram(
        &mut self,
        factors: &Factors<T>,
        (x, y): (&Points<'a, T>, Option<&Points<'_, T>>),
        weight: impl Fn(usize) -> f64,
        watch: &Watch,
    ) -> Result<Gram<T>> {
        let (engine, block, columns) = (self.engine.clone(), self.block, self.columns);
        let mut matrix = Packed::new(&self.allocator, factors.unknowns)?;
        let mut right = self.allocator.zeros(&[factors.unknowns, columns], "the solver's vectors")?;
        let new = |width| self.allocator.zeros(&[self.blocks.x.shape[0] * block, width], "a panel");
        let (mut targets, mut roots) = (new(columns)?, new(1)?);
        self.for_each_panel(factors, (x, engine.ranks().shard(x.len())), watch, |points, panel| {
            let len = points.len() * block;
            let (targets, roots) = (&mut targets[..len * columns], &mut roots[..len]);
            y.inspect(|y| y.gather(points.clone(), targets));
            roots
                .iter_mut()
                .enumerate()
                .for_each(|(row, root)| *root = T::from_f64(weight(points.start + row / block).sqrt()));
            for line in panel.chunks_mut(len) {
                line.iter_mut().zip(&*roots).for_each(|(entry, &root)| *entry = *entry * root);
            }
            for (line, &root) in targets.chunks_mut(columns).zip(&*roots) {
                line.iter_mut().for_each(|entry| *entry = *entry * root);
            }
            let (panel, targets) = (dense::matrix(panel, len), dense::matrix(targets, columns));
            matrix.add_gram(engine.pool(), panel.transpose());
            dense::multiply(engine.pool(), matrix_mut(&mut right, columns), Update::Add, panel, targets);
        })?;
        engine.ranks().sum(matrix.values_mut()).and_then(|()| engine.ranks().sum(&mut right))?;
        Ok(Gram { matrix, right })
    }
}
