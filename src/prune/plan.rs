//! Decides beforehand whether a kernel is large enough to try pruning, and plans the memory for it.

use super::costs::{Effort, Rates};
use super::runs::Run;
use super::traversal::Capacity;
use super::{estimate, keys};
use crate::base::Result;
use crate::compiler::interval::IntervalTape;
use crate::compiler::interval::tape::Side;
use crate::exec::cuda::ListSizes;
use crate::exec::{BlockCsr, Fit, Memory, Pruning, Settings, fit};
use crate::spatial::tree::{self, LONGEST_TILE};
use crate::spatial::{Detail, GRAIN, MOST_KEYS, Orders, record_words};

/// A block row is worth a look if visiting all its pairs takes this many times as long as the least that pruning takes.
const LEAST_GAIN: f64 = 2.5;
pub const TALLEST_ROW_TILE: usize = 512;
/// Rows are ordered this many at a time, or twice as many as there are columns. Denser rows skip little more.
const ROWS: usize = 1 << 20;
/// The most rows and runs in a piece.
const PIECE_ROWS: usize = 1 << 19;
const PIECE_RUNS: usize = 1 << 18;
/// Where row tiles need more runs than this, a piece has fewer of them.
const ROW_TILE_RUNS: usize = 96;
/// With fewer than these points in order, or for runs, pruning is given up.
const FEWEST_ORDERED: usize = 1 << 9;
const FEWEST_RUNS: usize = 1 << 6;
/// The most points whose order is kept.
const MOST_KEPT: usize = 1 << 23;
const MOST_TRAVERSALS: usize = 64;
/// Tiles are longer for each this many inputs, so that their bounds stay a few bytes for each column.
const INPUTS_IN_TILE: usize = 32;
/// Short lists, and what each input adds to them.
const SUNDRY_BYTES: [usize; 2] = [2048, 192];

/// How one device's part of a kernel is pruned.
#[derive(Clone, Copy, Debug)]
pub struct PrunePlan {
    pub settings: Settings,
    pub rates: Rates,
    pub tile: usize,
    /// The most points that are ordered together, and the most rows among them.
    pub ordered: usize,
    pub rows: usize,
    /// The most columns in a block row that is pruned.
    pub columns: usize,
    /// The most runs and row tiles in a piece.
    pub runs: usize,
    pub row_tiles: usize,
    pub traversals: usize,
    /// The most points in the sample that the estimate orders.
    pub sample: usize,
    /// If a GPU holds some of the arrays.
    pub lists: Option<ListSizes>,
    /// Whether its rows' states meet those of other devices, on the host.
    pub merges: bool,
    /// Whether boxes of a [`Count`](crate::compiler::interval::Count) are added up without a visit. The rows must be finished
    /// when their piece returns, as on a CPU.
    pub counts: bool,
    /// The most points whose order is kept.
    pub kept: usize,
    /// What it takes, but for those orders.
    pub bytes: usize,
    /// What it would take with any number of threads, and with those orders.
    pub reserved_bytes: usize,
}

/// Whether a block row is large enough to be worth a look.
pub fn is_large(tape: &IntervalTape, settings: Settings, rates: Rates, rows: usize, columns: usize) -> bool {
    let is_worth_it = || {
        let chunk = ROWS.max(columns);
        let least = rates.ordering(tape, Side::Rows, rows.min(chunk)) * (rows as f64 / chunk as f64).max(1.0)
            + rates.ordering(tape, Side::Columns, columns)
            + Effort::least(tape, rates.height).time(tape) * rows.div_ceil(rates.height) as f64;
        rates.dense(tape, rows, columns) > (LEAST_GAIN * least).max(estimate::least_block_row(tape))
    };
    match settings.pruning {
        Pruning::Auto => columns > 4 * rates.tile && is_worth_it(),
        Pruning::Always => rows > 0 && columns > 0,
        Pruning::Never => false,
    }
}

impl PrunePlan {
    /// `points` are those of the job's rows and columns. There is none where no block row is large, or the budget is too small.
    pub fn new(
        tape: &IntervalTape,
        (csr, batches, points): (&BlockCsr, usize, [usize; 2]),
        (settings, rates): (Settings, Rates),
        [has_device_arrays, merges, is_cpu]: [bool; 3],
        threads: usize,
        budget: usize,
    ) -> Result<Option<Self>> {
        let large = |rows: usize, columns| usize::from(is_large(tape, settings, rates, rows, columns));
        let rows =
            csr.most(|block_row| block_row.rows.len() * large(block_row.rows.len(), block_row.columns));
        if rows == 0 || points.into_iter().any(|points| u32::try_from(points).is_err()) {
            return Ok(None);
        }
        let columns =
            csr.most(|block_row| block_row.columns * large(block_row.rows.len(), block_row.columns));
        let tile = rates.tile * tape.inputs(Side::Columns).len().div_ceil(INPUTS_IN_TILE).next_power_of_two();
        // The block rows that stay dense are a block CSR of their own.
        let bytes = |plan: &Self| plan.bytes_for(tape, rows, columns) + csr.bytes();
        let plans = (0..=2 * u32::BITS).map(|shrink| {
            let most = rows.max(columns).max(PIECE_RUNS).next_power_of_two();
            // Shorter pieces cost little, so they go first. Longer tiles and shorter orders lose pairs.
            let ordered = (most >> shrink.saturating_sub(4)).max(FEWEST_ORDERED);
            let own_rows = ordered.min(ROWS.max(2 * columns.next_power_of_two()));
            let row_tiles = rows.min(own_rows).min(PIECE_ROWS >> shrink.min(16)).div_ceil(rates.height);
            let tile = (tile << (shrink.saturating_sub(4) / 4).min(2)).min(LONGEST_TILE);
            let each = columns.div_ceil(tile) + 1;
            let runs = (PIECE_RUNS >> shrink.min(16))
                .max(FEWEST_RUNS)
                .min((row_tiles * ROW_TILE_RUNS).max(each))
                .min(row_tiles * each);
            let sample = estimate::SAMPLE.min(ordered / 4);
            let plan = Self {
                settings,
                rates,
                tile,
                ordered,
                rows: own_rows,
                columns,
                runs,
                row_tiles,
                traversals: 1,
                sample,
                lists: has_device_arrays
                    .then_some(ListSizes { lens: [rows.min(own_rows), columns], ordered }),
                merges,
                counts: is_cpu && !merges && tape.count.is_some(),
                kept: 0,
                bytes: 0,
                reserved_bytes: 0,
            };
            Ok((plan, Memory::host(bytes(&plan))))
        });
        let Fit { mut plan, fits: true, .. } = fit(&Memory::host(budget), None, plans)? else {
            return Ok(None);
        };

        let traversal_bytes = plan.capacity(rows, columns).bytes(tape);
        plan.traversals =
            MOST_TRAVERSALS.min(plan.row_tiles).min(1 + (budget - bytes(&plan)) / traversal_bytes);
        let block_rows = csr.total(batches, |block_row| large(block_row.rows.len(), block_row.columns));
        let all = points[0].saturating_add(points[1]).saturating_mul(csr.batches(batches).len());
        let kept = Orders::capacity_for(all, block_rows.saturating_mul(1 + rows.div_ceil(plan.rows)));
        plan.kept = if kept <= MOST_KEPT.min((budget - bytes(&plan)) / size_of::<u32>()) { kept } else { 0 };
        plan.reserved_bytes = bytes(&plan) + plan.kept * size_of::<u32>();
        plan.traversals = plan.traversals.min(threads);
        plan.bytes = bytes(&plan);
        Ok(Some(plan))
    }

    pub fn capacity(&self, rows: usize, columns: usize) -> Capacity {
        let seeds_in_tile = self.lists.map_or(self.tile, |_| self.tile / GRAIN);
        // The box of a single row has two corners.
        Capacity { height: TALLEST_ROW_TILE.min(rows + 1), columns, tile: self.tile, seeds_in_tile }
    }

    /// What the host sees of points on a GPU: of the rows, of the columns as seeds, and of their tiles.
    pub fn details(&self) -> [Detail; 3] {
        [Detail::Corners(GRAIN), Detail::First(GRAIN), Detail::Corners(self.tile)]
    }

    /// What it takes to tell whether a block row is worth ordering.
    pub fn estimate_bytes(&self, tape: &IntervalTape) -> usize {
        let inputs: usize =
            [Side::Neither, Side::Rows, Side::Columns].map(|side| tape.inputs(side).len()).iter().sum();
        let estimate =
            if self.settings.pruning == Pruning::Auto { estimate::bytes(tape, self.sample) } else { 0 };
        let copies = self.lists.map_or(0, |lists @ ListSizes { lens: [rows, columns], .. }| {
            let sample = if estimate > 0 { self.sample.max(estimate::SINGLES[1]) } else { keys::SAMPLE };
            let sides = [(Side::Neither, 1), (Side::Rows, rows), (Side::Columns, columns)];
            let copy =
                |(side, len): (Side, usize)| Detail::First(1).bytes(sample.min(len), tape.inputs(side).len());
            lists.host_bytes() + sides.map(copy).iter().sum::<usize>()
        });
        SUNDRY_BYTES[0] + SUNDRY_BYTES[1] * inputs + estimate + copies
    }

    /// What it takes to prune a block row.
    pub fn bytes_for(&self, tape: &IntervalTape, rows: usize, columns: usize) -> usize {
        let (own_rows, tiles) = (rows.min(self.rows), columns.div_ceil(self.tile));
        let keys = tape.coordinates(Side::Rows).len().max(tape.coordinates(Side::Columns).len());
        let records = own_rows.max(columns).min(self.ordered) * record_words(keys.min(MOST_KEYS));
        let words = own_rows
            + columns
            + records
            + 2 * (tiles + 1)
            + 2 * self.row_tiles
            + self.lists.map_or(0, |_| columns);
        let sides = [(Side::Rows, own_rows), (Side::Columns, columns), (Side::Columns, columns)];
        let copies = self.details().into_iter().zip(sides).filter(|_| self.lists.is_some());
        self.estimate_bytes(tape)
            + copies.map(|(detail, (side, len))| detail.bytes(len, tape.inputs(side).len())).sum::<usize>()
            + words * size_of::<u32>()
            + tree::bytes(tiles, tape.inputs(Side::Columns).len())
            + self.runs * size_of::<Run>()
            + BlockCsr::permuted_bytes(self.row_tiles, self.runs)
            + self.traversals * self.capacity(rows, columns).bytes(tape)
    }

    pub fn largest(&self) -> BlockCsr {
        let mut csr = BlockCsr::permuted(1, 1);
        csr.push(0..self.piece_rows(), std::iter::once(0..self.columns));
        csr
    }

    /// The most rows in a piece.
    pub fn piece_rows(&self) -> usize {
        self.row_tiles * self.rates.height
    }
}
