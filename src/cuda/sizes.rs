//! Chooses the kernel and the pieces of a GPU pass, and with them the size of every buffer.

use super::padded;
use crate::body::Panels;
use crate::emit::cuda::{self, LANES, POINT_THREADS, PointKernel, Variant};
use crate::lower::Pass;
use crate::run::{Chunking, Geometry, Limits, Pattern};

pub const ITEM_WORDS: usize = 9;
/// The panels of a round and of a window, each.
const PANEL_BYTES: usize = 256 << 20;
/// Blocks that a multiprocessor holds at once, about. Splits aim at a few such waves.
const RESIDENT_BLOCKS: usize = 8;
const WAVES: usize = 2;
const SPLIT_COLUMNS: usize = 256;
const COLUMNS_IN_A_MERGE: usize = 6;
/// The most intervals in one launch.
const INTERVALS: usize = 1 << 20;

/// The pieces of the workspace that a pass uses.
#[derive(Clone, Copy)]
pub enum Region {
    Ports,
    Items,
    Intervals,
    Params,
    Rows,
    States,
    Columns,
    Scratch,
}

#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub chunking: Chunking,
    pub variant: Variant,
    /// The most blocks in a grid. Each has its own scratch memory, and loops over its share of the work.
    pub pair_blocks: usize,
    pub point_blocks: usize,
    pub items: usize,
    pub intervals: usize,
    /// Slots from one split's states to the next's.
    pub split_slots: usize,
    regions: [usize; 8],
}

impl Sizes {
    pub fn choose<T>(
        pass: &Pass,
        pattern: &Pattern,
        geometry: &Geometry,
        multiprocessors: usize,
        budget: Option<usize>,
    ) -> Self {
        let sizes = |shrink| Self::new::<T>(pass, pattern, geometry, multiprocessors, shrink);
        let most = PANEL_BYTES.ilog2();
        (0..most)
            .map(sizes)
            .find(|sizes| budget.is_none_or(|budget| sizes.bytes() <= budget))
            .unwrap_or_else(|| sizes(most))
    }

    /// Every allowance is halved `shrink` times.
    fn new<T>(
        pass: &Pass,
        pattern: &Pattern,
        geometry: &Geometry,
        multiprocessors: usize,
        shrink: u32,
    ) -> Self {
        // Threads that share a row have a state each, which is merged as a split's is.
        let panels = Panels { state: pass.panels.state * pass.schedule.spread(), ..pass.panels };
        let batches = geometry.batches();
        let slots = (PANEL_BYTES >> shrink) / size_of::<T>();
        let tall = Variant::Tall.band(pass);
        let tall_bands = pattern.total(batches, |stripe| stripe.rows.len().div_ceil(tall));
        let tall_tasks =
            tall_bands.saturating_mul(pattern.most(|stripe| stripe.columns).div_ceil(SPLIT_COLUMNS));
        // Tall bands load each column for more rows. They pay if they are mostly full, and can fill the device.
        let is_tall = geometry.points(pass.rows) as f64 >= 0.75 * tall as f64 * tall_bands as f64
            && tall_tasks >= 2 * multiprocessors
            && tall * (panels.rows + panels.state + pass.pairs.body.scratch) <= slots;
        let variant = Variant::all(pass).next().filter(|_| is_tall).unwrap_or(Variant::Short);

        let limits = Limits {
            band: if pass.support.is_some() { LANES.min(variant.band(pass)) } else { variant.band(pass) },
            alignment: 1,
            tasks: WAVES * RESIDENT_BLOCKS * multiprocessors,
            // One thread merges a row's splits in turn, each in the time of several columns. This balances the two.
            split_columns: SPLIT_COLUMNS
                .max(pattern.most(|stripe| stripe.columns).saturating_mul(COLUMNS_IN_A_MERGE).isqrt()),
            row_slots: slots,
            column_slots: slots,
        };
        let columns = pass.columns.map_or(0, |axis| geometry.len(Some(axis)));
        let chunking = Chunking::new(pattern, geometry, columns, panels, limits);
        let lanes = chunking.lanes.next_multiple_of(LANES);
        let items = chunking.bands * chunking.splits;
        let for_each_item =
            if pass.support.is_some() { columns } else { pattern.most(|stripe| stripe.intervals.len()) };
        let intervals = items.saturating_mul(for_each_item).min(INTERVALS >> shrink).max(items).max(1);

        let blocks = |wanted: usize, scratch: usize| {
            wanted.min(slots.checked_div(scratch).unwrap_or(i32::MAX as usize)).max(1)
        };
        let pair_scratch = variant.lanes(pass) * pass.pairs.body.scratch;
        let point_scratch = POINT_THREADS
            * PointKernel::ALL.iter().map(|kernel| kernel.stage(pass).body.scratch).max().unwrap_or(0);
        let pair_blocks = blocks(items, pair_scratch);
        let point_blocks = blocks(chunking.lanes.max(chunking.window).div_ceil(POINT_THREADS), point_scratch);

        let rank = geometry.batch.len();
        let ports: usize =
            cuda::stages(pass).iter().map(|stage| stage.sources.len() + stage.sinks.len()).sum();
        let (word, real) = (size_of::<i64>(), size_of::<T>());
        let regions = [
            (1 + rank + ports * (4 + rank)) * word,
            items * ITEM_WORDS * word,
            intervals * 2 * word,
            chunking.batches * panels.params * real,
            lanes * panels.rows * real,
            lanes * panels.state * chunking.splits * real,
            chunking.window * panels.columns * real,
            (pair_blocks * pair_scratch).max(point_blocks * point_scratch) * real,
        ];
        Self {
            chunking,
            variant,
            pair_blocks,
            point_blocks,
            items,
            intervals,
            split_slots: lanes * pass.panels.state,
            regions: regions.map(padded),
        }
    }

    pub fn offset(&self, region: Region) -> usize {
        self.regions[..region as usize].iter().sum()
    }

    pub fn bytes(&self) -> usize {
        self.regions.iter().sum()
    }
}
