//! Tells from samples whether pruning a block row pays, and with which options.
//!
//! Each look costs more than the one before, and is taken only if that one leaves hope: single pairs rule out wide
//! kernels, tiles of a sample rule out high dimensions, and a few real row tiles have the last word.

use super::costs::{Effort, Rates};
use super::plan::{PrunePlan, TALLEST_ROW_TILE};
use super::runs;
use super::traversal::{Capacity, Traversal, TraversalContext, TraversalOptions};
use crate::base::{Result, Scalar};
use crate::compiler::interval::IntervalTape;
use crate::compiler::interval::tape::Side;
use crate::exec::{Pool, Pruning};
use crate::spatial::tree::{self, Tree};
use crate::spatial::{GRAIN, Key, MOST_KEYS, Points, Sorter, Subset, Summary, mix, record_words};

/// The most points of one side that are ordered for a look.
pub const SAMPLE: usize = 8192;
/// The rows and the columns whose pairs are looked at one by one.
pub const SINGLES: [usize; 2] = [8, 256];
/// The fewest points in a tile of a sample. Smaller tiles would make high dimensions look good.
const SMALLEST_TILE: usize = 8;
/// The row tiles that an estimate plans.
const ROW_TILES: usize = 16;
/// About how often the first two looks run the tape, at their smallest.
const EVALUATIONS: usize = 800;
/// The share of a block row's time that one look may take.
const STAKE: f64 = 0.004;
/// Pruning must promise to take at most this share of the time.
pub const HOPE: f64 = 0.75;

/// A block row of one batch element, and what is known of it before any point is ordered.
pub struct CostEstimator<'a, T> {
    pub tape: &'a IntervalTape,
    pub plan: &'a PrunePlan,
    pub pool: &'a Pool,
    pub parameters: &'a Summary<'a, T>,
    /// The rows' and the columns'.
    pub points: &'a [Points<'a, T>; 2],
    pub rows: Subset<'a>,
    pub columns: Subset<'a>,
}

/// The outcome of planning a few row tiles. Times and columns are for each row.
#[derive(Clone, Copy, Debug)]
pub struct CostEstimate {
    pub options: TraversalOptions,
    pub planning: f64,
    pub visiting: f64,
    pub columns: f64,
    pub most_runs: usize,
    /// What the estimate itself took.
    spent: f64,
}

impl CostEstimate {
    pub fn time(&self) -> f64 {
        self.planning + self.visiting
    }
}

/// The time of the smallest block row on which the looks stay within their stakes.
pub fn least_block_row(tape: &IntervalTape) -> f64 {
    let evaluations = EVALUATIONS * tape.top_k_count().max(1) + 2 * tape.coordinates(Side::Columns).len();
    Effort { evaluations, ..Effort::default() }.time(tape) / (2.0 * STAKE)
}

pub fn bytes(tape: &IntervalTape, sample: usize) -> usize {
    let look = |columns: usize, tile: usize| {
        Capacity { height: TALLEST_ROW_TILE, columns, tile, seeds_in_tile: tile }.bytes(tape)
            + tree::bytes(columns.div_ceil(tile), tape.inputs(Side::Columns).len())
            + columns * (2 + record_words(MOST_KEYS)) * size_of::<u32>()
    };
    look(SINGLES[1], 1).max(look(sample, SMALLEST_TILE)).max(look(sample, tree::LONGEST_TILE))
}

impl<T: Scalar> CostEstimator<'_, T> {
    /// The share of a mass that may be skipped. It keeps a quotient of two sums, and a logarithm, within the tolerance.
    pub fn tolerance(&self) -> f64 {
        self.plan.settings.tolerance / (2.0 + self.plan.settings.tolerance)
    }

    pub fn traversal(&self, capacity: Capacity) -> Traversal<'_> {
        Traversal::new(self.tape, self.parameters, capacity)
    }

    pub fn sorter<'s>(&'s self, keys: &'s [Key]) -> Sorter<'s> {
        Sorter { keys, grain: GRAIN, chunk: self.plan.ordered, pool: self.pool }
    }

    pub fn context<'s>(&'s self, rows: &'s Summary<'s, T>, tree: &'s Tree<'s, T>) -> TraversalContext<'s, T> {
        let thinning = self.columns.len() / tree.points.len;
        TraversalContext {
            tape: self.tape,
            rows,
            tree,
            tolerance: self.tolerance(),
            thinning,
            counts: self.plan.counts,
        }
    }

    /// At most this many of the rows, and of the columns.
    pub fn sample(&self, [rows, columns]: [usize; 2]) -> Result<[Summary<'_, T>; 2]> {
        Ok([self.points[0].sample(self.rows, rows)?, self.points[1].sample(self.columns, columns)?])
    }

    /// The share of the pairs that some rows and columns would visit, in this order and with these tiles.
    fn share(&self, [rows, columns]: &[Summary<'_, T>; 2], [height, tile]: [usize; 2]) -> f64 {
        let mut tree = Tree::new(columns, columns, tile, self.pool);
        if let Some(most) = self.tape.most_repeats() {
            tree.drop_repeats(most.div_ceil(self.columns.len() / columns.len), columns.entries());
        }
        let mut traversal =
            self.traversal(Capacity { height, columns: columns.len, tile, seeds_in_tile: tile });
        let options = TraversalOptions { height, part: height, is_pointwise: true };
        estimate(&mut traversal, self.context(rows, &tree), SINGLES[0], options, self.plan.rates).columns
            / columns.len as f64
    }

    /// Whether many pairs could be skipped if every point were a tile.
    pub fn has_negligible_pairs(&self) -> Result<bool> {
        Ok(self.share(&self.sample(SINGLES)?, [1, 1]) < HOPE)
    }

    /// Whether the points should be ordered: because that costs next to nothing, or because tiles of a sample are apart.
    pub fn is_worth_ordering(&self, keys: &[Vec<Key>; 2]) -> Result<bool> {
        let (Self { tape, plan, .. }, rates) = (self, self.plan.rates);
        let (rows, columns) = (self.rows.len().min(plan.rows), self.columns.len());
        let dense = rates.pair * rows as f64 * columns as f64;
        let ordering = rates.ordering(tape, Side::Rows, rows) + rates.ordering(tape, Side::Columns, columns);
        if ordering < STAKE * dense {
            return Ok(true);
        }
        let affordable = (STAKE * dense / ordering * (rows + columns) as f64 / 2.0) as usize;
        let count = affordable.max(SINGLES[1]).min(plan.sample);
        // A tile of the sample is as wide as a real one, where that leaves it enough points.
        let mut samples = self.sample([count; 2])?;
        let tiles = [(0, rows, rates.height), (1, columns, plan.tile)].map(|(side, len, tile)| {
            let tile = (tile * samples[side].len / len).next_power_of_two().clamp(SMALLEST_TILE, tile);
            samples[side].sort(Sorter { grain: tile, ..self.sorter(&keys[side]) });
            tile
        });
        let planning = Effort::least(tape, rates.height).time(tape) * rows.div_ceil(rates.height) as f64;
        Ok(ordering + planning + self.share(&samples, tiles) * dense < HOPE * dense)
    }
}

/// Plans a few row tiles that are spread over the rows.
fn estimate<T: Scalar>(
    traversal: &mut Traversal<'_>,
    context: TraversalContext<'_, T>,
    row_tiles: usize,
    options: TraversalOptions,
    rates: Rates,
) -> CostEstimate {
    let rows = context.rows.len;
    let row_tiles = row_tiles.min(rows.div_ceil(options.height));
    let (mut seen, mut pairs, mut all_runs, mut most_runs) = (0, 0, 0, 0);
    traversal.effort = Effort::default();
    for number in 0..row_tiles {
        let row = (number * rows + mix(number as u64) as usize % rows) / row_tiles;
        let start = row / options.height * options.height;
        let row_tile = start..rows.min(start + options.height);
        traversal.survey(context, row_tile.clone(), options);
        let runs = runs::count(&traversal.candidates, context.near_tiles());
        pairs += row_tile.len()
            * traversal
                .candidates
                .iter()
                .map(|own| context.tree.columns(0, own.tile as usize))
                .sum::<usize>();
        (seen, all_runs, most_runs) = (seen + row_tile.len(), all_runs + runs, runs.max(most_runs));
    }
    let (spent, seen) = (traversal.effort.time(context.tape), seen as f64);
    let visiting = (pairs as f64 * rates.pair + all_runs as f64 * rates.run) / seen;
    CostEstimate { options, planning: spent / seen, visiting, columns: pairs as f64 / seen, most_runs, spent }
}

/// Looks more closely at the rows, and then makes the row tiles taller, as long as either saves time.
pub fn tune<T: Scalar>(
    traversal: &mut Traversal<'_>,
    context: TraversalContext<'_, T>,
    plan: &PrunePlan,
) -> CostEstimate {
    let (rates, is_thrifty) = (plan.rates, plan.settings.pruning == Pruning::Auto);
    let rows = context.rows.len;
    let mut attempt = |options| estimate(traversal, context, ROW_TILES, options, rates);
    let height = rates.height;
    let plain = attempt(TraversalOptions { height, part: height, is_pointwise: false });
    let mut best = plain;
    // Each comes with a guess at how many times as long it plans.
    let closer = [(GRAIN, false, height / GRAIN), (height, true, height / 4), (1, false, height / 2)];
    for (part, is_pointwise, slowdown) in
        closer.into_iter().filter(|own| context.has_seeds() && own.0 >= context.rows.run)
    {
        let least = Effort::least(context.tape, height).time(context.tape) * slowdown as f64;
        let is_affordable = plain.spent + least * ROW_TILES as f64 <= 8.0 * STAKE * best.time() * rows as f64;
        if !is_thrifty || is_affordable && least / height as f64 <= best.visiting / 2.0 {
            let own = attempt(TraversalOptions { height, part, is_pointwise });
            best = if own.time() < best.time() { own } else { best };
        }
    }
    while best.options.height < TALLEST_ROW_TILE.min(rows / ROW_TILES / 4)
        && best.planning > best.visiting / 8.0
    {
        let TraversalOptions { height, part, is_pointwise } = best.options;
        let own = attempt(TraversalOptions {
            height: 2 * height,
            part: if part == 1 { 1 } else { 2 * part },
            is_pointwise,
        });
        if own.time() >= best.time() {
            break;
        }
        best = own;
    }
    best
}
