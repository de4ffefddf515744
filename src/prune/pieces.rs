//! Plans ordered rows, a bounded piece at a time.

use std::ops::Range;

use super::estimate::CostEstimate;
use super::plan::PrunePlan;
use super::runs::{self, Run};
use super::traversal::{Traversal, TraversalContext};
use crate::base::Scalar;
use crate::exec::{BlockCsr, Order, Pool, pieces};
use crate::spatial::Listed;

/// Each row tile can hold this many runs, beyond twice the most that an estimate has seen.
const SPARE_RUNS: usize = 16;

/// The lists of one piece.
pub struct Lists {
    /// The same capacity for each row tile.
    runs: Vec<Run>,
    counts: Vec<u32>,
    /// For each row tile, the columns that it counts without a visit.
    counted: Vec<u32>,
    /// The tiles that the piece needs, and for each tile, how many of those come before it.
    tiles: Vec<u32>,
    places: Vec<u32>,
    csr: BlockCsr,
}

impl Lists {
    pub fn new(plan: &PrunePlan, tiles: usize) -> Self {
        Self {
            runs: vec![[0; 2]; plan.runs],
            counts: vec![0; plan.row_tiles],
            counted: vec![0; plan.row_tiles],
            tiles: Vec::with_capacity(tiles),
            places: vec![0; tiles + 1],
            csr: BlockCsr::permuted(plan.row_tiles, plan.runs),
        }
    }

    /// Plans as many of the rows as fit, from the first on. Returns their block CSR, their places, the order of the columns
    /// that it names, and how many more each row tile has counted.
    pub fn plan<'a, T: Scalar>(
        &'a mut self,
        (traversals, pool): (&mut [Traversal<'_>], &Pool),
        context: TraversalContext<'_, T>,
        (batch, rows, columns): (usize, Range<usize>, &'a Listed<'_>),
        CostEstimate { options, most_runs, .. }: CostEstimate,
        plan: &PrunePlan,
    ) -> (&'a BlockCsr, Range<usize>, Order<'a>, &'a [u32]) {
        let (tree, near) = (context.tree, context.near_tiles());
        let capacity = (2 * most_runs + SPARE_RUNS).min(tree.tiles() + 1).min(self.runs.len());
        let row_tiles = (self.runs.len() / capacity).min((plan.piece_rows() / options.height).max(1));
        let rows = rows.start..rows.end.min(rows.start + row_tiles * options.height);
        let row_tiles = rows.len().div_ceil(options.height);
        let capacity = self.runs.len() / row_tiles;
        let tasks = pieces(rows.clone(), options.height)
            .zip(self.runs.chunks_mut(capacity))
            .zip(self.counts.iter_mut().zip(&mut self.counted));
        pool.for_each(traversals, row_tiles, tasks, |traversal, ((row_tile, runs), (count, counted))| {
            traversal.survey(context, row_tile, options);
            *count = runs::cover(&mut traversal.candidates, near, runs) as u32;
            let uncovered = runs::outside(&traversal.whole, &runs[..*count as usize]);
            *counted = uncovered
                .map(|[start, end]| columns.len.min(end as usize * tree.tile) - start as usize * tree.tile)
                .sum::<usize>() as u32;
        });
        let planned = || {
            self.runs
                .chunks(capacity)
                .zip(&self.counts[..row_tiles])
                .map(|(runs, &count)| &runs[..count as usize])
        };

        // Only the tiles that some row tile needs are packed. First each place holds the end of the longest run from it.
        // A GPU that has the order packs them all, in less time than the list would take to reach it.
        self.places.fill(0);
        self.places[0] = columns.on_device.map_or(0, |_| tree.tiles() as u32);
        for &[start, end] in planned().flatten() {
            self.places[start as usize] = end.max(self.places[start as usize]);
        }
        self.tiles.clear();
        let mut covered = 0;
        for (tile, place) in (0..).zip(&mut self.places) {
            covered = std::mem::replace(place, self.tiles.len() as u32).max(covered);
            self.tiles.extend((tile < covered).then_some(tile));
        }

        self.csr.restart(batch);
        for (number, runs) in planned().enumerate() {
            let intervals = runs.iter().map(|&[start, end]| {
                let first = self.places[start as usize] as usize * tree.tile;
                first..first + columns.len.min(end as usize * tree.tile) - start as usize * tree.tile
            });
            self.csr.push(number * options.height..rows.len().min((number + 1) * options.height), intervals);
        }
        let order = match columns.on_device {
            Some(_) => columns.order(0..columns.len),
            None => Order::tiled(&columns.on_host, &self.tiles, tree.tile),
        };
        (&self.csr, rows, order, &self.counted)
    }
}
