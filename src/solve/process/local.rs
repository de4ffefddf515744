//! Vecchia's predictions, which condition each new point on its nearest.

use ndarray::ArrayViewMut2;

use super::likelihood::{check_scalar, not_definite, nugget};
use crate::api::Float;
use crate::base::Result;
use crate::exec::{Memory, even, pieces};
use crate::solve::costs::Account;
use crate::solve::model::Model;
use crate::solve::planner::Planner;
use crate::solve::points::Points;
use crate::solve::random::Random;
use crate::solve::status::Stage;
use crate::solve::vecchia::{MOST_NEIGHBORS, Search, SetBlocks, check_sizes, condition, members};

/// The new points of one search, unless an eighth of the training points is more.
const SLAB: usize = 1 << 16;

/// A new point given its neighbours. New points are numbered after the training points.
pub struct Conditional<'c> {
    pub row: usize,
    pub neighbors: &'c [u32],
    /// Their values times these give the negative of its mean.
    pub weights: &'c [f64],
    /// Over the process's variance, with the noise of a new observation.
    pub variance: f64,
}

impl<T: Float> Model<'_, T> {
    /// If `is_joint`, the new points come in a random order, and may depend on those before them.
    pub(super) fn for_each_conditional(
        &self,
        mut planner: Planner<'_>,
        x: &Points<'_, f64>,
        is_joint: bool,
        mut take: impl FnMut(Conditional<'_>),
    ) -> Result<Account> {
        let ([known, _], process) = (self.arrays(), self.process().expect("it is a Gaussian process"));
        let (kernel, len, dim) = (check_scalar(self.kernel(), self.dim())?, known.len(), self.dim());
        let size = process
            .neighbors
            .saturating_mul(2)
            .saturating_add(1)
            .min(MOST_NEIGHBORS)
            .min(len + if is_joint { x.len() } else { 0 })
            + 1;
        check_sizes(len.saturating_add(x.len()), 0)?;
        planner.uses_faer = true;
        let (slab, search, mut blocks) = planner.fit(("the prediction", ""), |planner| {
            let slab = if is_joint {
                x.len().max(1)
            } else {
                even(x.len(), planner.allow(SLAB.max(len / 8)).max(16))
            };
            let blocks = SetBlocks::new(planner, &kernel, [slab, size])?;
            planner.reserve(
                Memory::of::<f64>(&[len + slab, dim])
                    + Memory::of::<u32>(&[slab, size + 2])
                    + Memory::of::<f64>(&[blocks.shape[0], size + 1]),
            );
            Ok((slab, Search::plan(planner, &kernel, [slab, len + slab], size - 1)?, blocks))
        })?;
        let (engine, watch, allocator) = (planner.engine, planner.watch, planner.allocator());
        x.check_finite(engine, watch)?;
        let (noise, mut results) = (
            process.noise / process.variance,
            allocator.zeros(&[blocks.shape[0], size + 1], "a batch of neighbours")?,
        );
        for rows in pieces(0..x.len(), slab) {
            let mut all = allocator.zeros(&[len + rows.len(), dim], "a copy of x")?;
            known.gather(0..len, &mut all[..len * dim]);
            x.gather(rows.clone(), &mut all[len * dim..]);
            let (all, end) = (Points::of_slice("x", &all, dim), len + rows.len());
            let shuffled = is_joint.then(|| Random(0).permutation(rows.len()));
            let order = |place: usize| {
                shuffled.as_ref().zip(place.checked_sub(len)).map_or(place, |(order, new)| len + order[new])
            };
            let mut sets = allocator.zeros(&[rows.len(), size], "the neighbours")?;
            search.run(&kernel, (&all, &order), (len..end, if is_joint { end } else { len }), &mut sets)?;
            for (number, sets) in sets.chunks(blocks.shape[0] * size).enumerate() {
                watch.report(Stage::Evaluating, rows.start + number * blocks.shape[0], x.len())?;
                let tasks = blocks
                    .evaluate(&kernel, &all, sets)?
                    .chunks_mut(size * size)
                    .zip(sets.chunks(size))
                    .zip(results.chunks_mut(size + 1));
                engine.pool().in_parallel(sets.len() / size, tasks, |((block, set), result)| {
                    let added = |point: usize, entry| {
                        nugget(process.ratios.get(point).copied().unwrap_or(noise), entry)
                    };
                    result[size] = condition(block, set, added, &mut result[..size]).unwrap_or(f64::NAN);
                });
                for (set, result) in sets.chunks(size).zip(results.chunks(size + 1)) {
                    if result[size].is_nan() {
                        return Err(not_definite());
                    }
                    let row = rows.start + set[size - 1] as usize - len;
                    take(Conditional {
                        row,
                        neighbors: &set[..size - 1],
                        weights: result,
                        variance: result[size],
                    });
                }
            }
        }
        Ok(planner.finish())
    }

    /// The means, less the intercept.
    pub(in crate::solve) fn predict_locally(
        &self,
        planner: Planner<'_>,
        x: &Points<'_, f64>,
        mut out: ArrayViewMut2<'_, f64>,
    ) -> Result<Account> {
        let [_, targets] = self.arrays();
        self.for_each_conditional(planner, x, false, |Conditional { row, neighbors, weights, .. }| {
            for (column, out) in out.row_mut(row).iter_mut().enumerate() {
                *out = -members(neighbors)
                    .map(|(place, point)| weights[place] * targets.get(point, column))
                    .sum::<f64>();
            }
        })
    }
}
