//! The Nyström features K·L⁻ᵀ, a row panel at a time, and their Gram matrix.
//!
//! Kᵀ·K would square the condition number. The features' columns shrink with their pivots, and so do their rounding errors.

use std::ops::Range;

use super::factors::{Factor, Factors};
use crate::api::{Engine, Float};
use crate::base::Result;
use crate::exec::cuda::blas::View;
use crate::exec::{Allocator, Buffer, Memory, pieces};
use crate::linalg::dense::{self, Offload, Packed, SIDES, Update, matrix_mut};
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

    /// The rows of K in a panel.
    pub fn height(&self) -> usize {
        self.blocks.x.shape[0] * self.block
    }

    /// What a pass takes on a GPU beside its [`Offload`], for this many unknowns.
    pub fn device_bytes(&self, unknowns: usize) -> usize {
        Memory::of::<T>(&[self.height().saturating_add(unknowns), self.columns + 1]).host
    }

    /// Gives `take` the features of some of the points, with a row for each unknown and a column for each row of K.
    pub fn for_each_panel(
        &mut self,
        factors: &Factors<T>,
        (x, rows): (&Points<'a, T>, Range<usize>),
        watch: &Watch,
        mut take: impl FnMut(Range<usize>, &mut [T]),
    ) -> Result<()> {
        self.for_each_unsolved(factors, (x, rows), watch, |points, values| {
            let len = values.len() / factors.unknowns;
            factors.solve(Factor::L, matrix_mut(values, len));
            for (line, &mean) in values.chunks_mut(len).zip(&factors.means) {
                line.iter_mut().for_each(|feature| *feature = *feature - mean);
            }
            take(points, values);
            Ok(())
        })
    }

    /// The same with Kᵀ, in the order of L, and then any intercept's row of ones.
    fn for_each_unsolved(
        &mut self,
        factors: &Factors<T>,
        (x, rows): (&Points<'a, T>, Range<usize>),
        watch: &Watch,
        mut take: impl FnMut(Range<usize>, &mut [T]) -> Result<()>,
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
            take(points, values)?;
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
        let read = |points: Range<usize>, targets: &mut [T], roots: &mut [T]| {
            y.inspect(|y| y.gather(points.clone(), targets));
            let root = |row: usize| T::from_f64(weight(points.start + row / block).sqrt());
            roots.iter_mut().enumerate().for_each(|(row, own)| *own = root(row));
            for (line, &root) in targets.chunks_mut(columns).zip(&*roots) {
                line.iter_mut().for_each(|entry| *entry = *entry * root);
            }
        };
        if let Some(offload) = &factors.offload {
            let (out, vectors) = ((&mut matrix, &mut right[..]), [&mut targets, &mut roots]);
            if offload
                .attempt(|| self.gram_on_gpu((offload, factors), x, (vectors, &read), watch, out))?
                .is_some()
            {
                return Ok(Gram { matrix, right });
            }
        }
        self.for_each_panel(factors, (x, engine.ranks().shard(x.len())), watch, |points, panel| {
            let len = points.len() * block;
            let (targets, roots) = (&mut targets[..len * columns], &mut roots[..len]);
            read(points, targets, roots);
            for line in panel.chunks_mut(len) {
                line.iter_mut().zip(&*roots).for_each(|(entry, &root)| *entry = *entry * root);
            }
            let (panel, targets) = (dense::matrix(panel, len), dense::matrix(targets, columns));
            matrix.add_gram(engine.pool(), panel.transpose());
            dense::multiply(engine.pool(), matrix_mut(&mut right, columns), Update::Add, panel, targets);
        })?;
        engine.ranks().sum(matrix.values_mut()).and_then(|()| engine.ranks().sum(&mut right))?;
        Ok(Gram { matrix, right })
    }

    /// `read` fills the two vectors with some points' weighted targets, and the roots of their weights. Nothing is written
    /// unless every check passes.
    fn gram_on_gpu(
        &mut self,
        (offload, factors): (&Offload<T>, &Factors<T>),
        x: &Points<'a, T>,
        ([targets, roots], read): ([&mut Buffer<T>; 2], &impl Fn(Range<usize>, &mut [T], &mut [T])),
        watch: &Watch,
        (matrix, right): (&mut Packed<T>, &mut [T]),
    ) -> Result<()> {
        let (blas, unknowns, columns, centred) =
            (offload.blas(), factors.unknowns, self.columns, factors.means.len());
        let new = |shape: &[usize]| self.allocator.alloc::<T>(Some(blas.gpu()), shape, "a panel");
        let [own_targets, own_roots, own_right, means] =
            [new(&targets.shape)?, new(&roots.shape)?, new(&[unknowns, columns])?, new(&[centred, 1])?];
        means.device().upload(0, &factors.means)?;
        blas.fill(View::of(&own_right), 0.0)?;
        let mut sum = offload.gram(unknowns, Some(factors.get(Factor::L)))?;
        self.for_each_unsolved(factors, (x, 0..x.len()), watch, |points, values| {
            let len = values.len() / unknowns;
            read(points, &mut targets[..len * columns], &mut roots[..len]);
            own_targets.device().upload(0, &targets[..len * columns])?;
            own_roots.device().upload(0, &roots[..len])?;
            let panel = sum.upload(values, len)?;
            sum.solve(panel)?;
            blas.axpy(panel.rows(0..centred), -1.0, View::of(&means))?;
            blas.weigh(panel, View::of(&own_roots).rows(0..len).transposed())?;
            blas.gemm(View::of(&own_right), 1.0, [panel, View::of(&own_targets).rows(0..len)], 1.0)?;
            sum.add(panel)
        })?;
        sum.finish(|row, line| matrix.row_mut(row).copy_from_slice(line))?;
        Ok(own_right.device().download(0, right)?)
    }
}
