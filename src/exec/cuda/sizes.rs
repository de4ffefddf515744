//! Chooses the entry point and the pieces of a GPU kernel, and with them the size of every buffer.

use keopsc_runtime::cuda::CopyQueue;

use super::manifest::slice_bytes;
use super::selection::Selection;
use super::staging::{STAGING_BUFFERS, StagingBuffer};
use super::work_list::ITEM_WORDS;
use super::{Loaded, padded};
use crate::compiler::codegen::cuda::{self, LANES, POINT_THREADS, PointEntry, Tile, Variant};
use crate::compiler::graph::{Array, Varies};
use crate::compiler::ir::{Panels, Ty};
use crate::compiler::lower::{EntryPoint, KernelIr};
use crate::exec::{BlockCsr, Chunking, Geometry, Limits, RowTile};

/// The bytes of a row panel and of a column panel, each.
const PANEL_BYTES: usize = 256 << 20;
/// Blocks that a multiprocessor holds at once, about. Splits aim at a few such waves.
const RESIDENT_BLOCKS: usize = 8;
const WAVES: usize = 2;
const SPLIT_COLUMNS: usize = 256;
const COLUMNS_IN_A_MERGE: usize = 6;
/// The most intervals in one launch.
const INTERVALS: usize = 1 << 20;
/// A row tile of a pruned kernel has about this many. More take further launches.
const PERMUTED_INTERVALS: usize = 32;
/// A tile of the host's arrays of pairs.
const TILE_BYTES: usize = 64 << 20;
/// A pinned piece: large enough for a copy to reach the speed of the bus.
const PIECE_BYTES: usize = 2 << 20;
/// A multiprocessor's work in one launch, in operations: about a twentieth of a second, for display watchdogs and for
/// cancellation.
const LAUNCH_OPERATIONS: f64 = (1u64 << 33) as f64;
/// How much slower f64 is on all but the architectures that are made for it.
const SLOW_DOUBLES: f64 = 32.0;
const FAST_DOUBLES: [u32; 5] = [60, 70, 80, 90, 100];

/// The pieces of the workspace that a kernel uses.
#[derive(Clone, Copy)]
pub enum Region {
    Params,
    Rows,
    States,
    Columns,
    Scratch,
    Keys,
    StagingBuffer(StagingBuffer),
}

const PANELS: usize = 6;
pub const REGIONS: usize = PANELS + STAGING_BUFFERS;

impl Region {
    pub fn number(self) -> usize {
        match self {
            Self::Params => 0,
            Self::Rows => 1,
            Self::States => 2,
            Self::Columns => 3,
            Self::Scratch => 4,
            Self::Keys => 5,
            Self::StagingBuffer(buffer) => PANELS + buffer.number(),
        }
    }
}

/// What the host holds for a GPU.
#[derive(Clone, Copy, Debug, Default)]
pub struct Lists {
    pub piece_bytes: usize,
    pub row_tiles: usize,
    pub items: usize,
    pub intervals: usize,
    pub table_words: usize,
}

impl Lists {
    pub fn max(self, other: Self) -> Self {
        Self {
            piece_bytes: self.piece_bytes.max(other.piece_bytes),
            row_tiles: self.row_tiles.max(other.row_tiles),
            items: self.items.max(other.items),
            intervals: self.intervals.max(other.intervals),
            table_words: self.table_words.max(other.table_words),
        }
    }

    pub fn bytes(self) -> usize {
        let words = self.items * ITEM_WORDS + self.intervals * 2 + self.table_words;
        CopyQueue::PIECES * self.piece_bytes
            + self.row_tiles * size_of::<RowTile>()
            + words * size_of::<i64>()
    }
}

/// The bytes of the host's arrays that an entry point needs for each batch element, row, column and pair.
#[derive(Clone, Copy, Default)]
struct Streamed {
    each: [usize; 4],
    padding: usize,
}

impl Streamed {
    fn of(kernel: &KernelIr, entry_point: &EntryPoint, streamed: &dyn Fn(Array) -> Option<Varies>) -> Self {
        let arrays = entry_point.sources.iter().chain(&entry_point.sinks);
        let mut bytes = Self::default();
        for (&array, port) in
            arrays.zip(entry_point.function.inputs.iter().chain(&entry_point.function.outputs))
        {
            let Some(varies) = streamed(array) else { continue };
            let [rows, columns] =
                [kernel.rows, kernel.columns].map(|axis| axis.is_some_and(|axis| varies.with(axis)));
            let element =
                if port.ty == Ty::Double { size_of::<i64>() } else { entry_point.function.dtype.bytes() };
            bytes.each[usize::from(rows) + 2 * usize::from(columns)] += port.dim * element;
            bytes.padding += CopyQueue::ALIGNMENT;
        }
        bytes
    }

    fn total(self, counts: [usize; 4]) -> usize {
        self.each
            .iter()
            .zip(counts)
            .fold(self.padding, |sum, (each, count)| sum.saturating_add(each.saturating_mul(count)))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub chunking: Chunking,
    pub variant: Variant,
    /// The support, if the device lists its pairs.
    pub selection: Option<Selection>,
    /// The most blocks in a grid. Each has its own scratch memory, and loops over its share of the work.
    pub pair_blocks: usize,
    pub point_blocks: usize,
    /// About how many threads the device runs at once.
    resident_threads: usize,
    pub items: usize,
    pub intervals: usize,
    /// Slots from one split's states to the next's.
    pub split_slots: usize,
    /// One is enough where one tile has all the pairs.
    pub pair_staging_buffers: usize,
    /// Whether copies have a stream of their own. With one tile, they have no kernel to overlap.
    pub overlaps: bool,
    pub launch_operations: f64,
    piece_bytes: usize,
    table_words: usize,
    /// The bytes of each, without padding.
    pub regions: [usize; REGIONS],
}

impl Sizes {
    /// Every panel and buffer is halved `shrink` times.
    pub fn new(
        (kernel, csr, merges): (&KernelIr, &BlockCsr, bool),
        selection: Option<Selection>,
        geometry: &Geometry,
        streamed: &dyn Fn(Array) -> Option<Varies>,
        Loaded { gpu, overrides, .. }: &Loaded,
        shrink: u32,
    ) -> Self {
        let (multiprocessors, real) = (gpu.multiprocessors(), kernel.start.dtype.bytes());
        // Threads that share a row have a state each, which is merged as a split's is.
        let panels = Panels { state: kernel.panels.state * kernel.schedule.spread(), ..kernel.panels };
        let batches = geometry.batches();
        let slots = (PANEL_BYTES >> shrink) / real;
        let rows = csr.total(batches, |block_row| block_row.rows.len());
        let tall = Variant::Tall.row_tile(kernel);
        let tall_row_tiles = csr.total(batches, |block_row| block_row.rows.len().div_ceil(tall));
        let tall_tasks =
            tall_row_tiles.saturating_mul(csr.most(|block_row| block_row.columns).div_ceil(SPLIT_COLUMNS));
        // Tall row tiles load each column for more rows. They pay if they are mostly full, and can fill the device.
        let pays =
            rows as f64 >= 0.75 * tall as f64 * tall_row_tiles as f64 && tall_tasks >= 2 * multiprocessors;
        let is_tall = overrides.variant.map_or(pays, |variant| variant == Variant::Tall)
            && !csr.is_permuted
            && kernel.support.is_none()
            && tall * (panels.rows + panels.state + cuda::pair_scratch(kernel)) <= slots;
        let variant = Variant::all(kernel).next().filter(|_| is_tall).unwrap_or(Variant::Short);

        let (is_listed_by_host, density) =
            (kernel.support.is_some() && selection.is_none(), selection.map_or(1.0, Selection::density));
        // One thread merges a row's splits in turn, each in the time of several columns. This balances the two.
        let visited = (csr.most(|block_row| block_row.columns) as f64 * density) as usize;
        let split_columns = SPLIT_COLUMNS.max(visited.saturating_mul(COLUMNS_IN_A_MERGE).isqrt());
        let limits = Limits {
            row_tile: if is_listed_by_host {
                LANES.min(variant.row_tile(kernel))
            } else {
                variant.row_tile(kernel)
            },
            alignment: 1,
            tasks: WAVES * RESIDENT_BLOCKS * multiprocessors,
            split_columns: (split_columns as f64 / density) as usize,
            splits: overrides.splits.filter(|_| kernel.columns.is_some()),
            split_unit: match kernel.schedule.piece {
                Some(_) => Tile::of(kernel).columns,
                None => (kernel.schedule.columns * kernel.schedule.spread()).max(8),
            },
            row_slots: slots,
            column_slots: slots,
        };
        let columns = kernel.columns.map_or(0, |axis| geometry.len(Some(axis)));
        let mut entry_points =
            cuda::entry_points(kernel).map(|entry_point| Streamed::of(kernel, entry_point, streamed));
        // The entry points that pack rows, pack columns and finish get their points' indices too.
        for (entry_point, kind) in entry_points[2..].iter_mut().zip([1, 2, 1]).filter(|_| csr.is_permuted) {
            entry_point.each[kind] += size_of::<u32>();
            entry_point.padding += CopyQueue::ALIGNMENT;
        }
        let staged = |kind: usize| {
            entry_points.iter().map(|entry_point| entry_point.each[kind]).sum::<usize>().div_ceil(real)
        };
        let with_staging_buffers = Panels {
            params: panels.params + staged(0),
            rows: panels.rows + staged(1),
            columns: panels.columns + staged(2),
            state: panels.state,
        };
        let mut chunking = Chunking::new(csr, geometry, columns, with_staging_buffers, limits);
        if let Some(pairs) = (TILE_BYTES >> shrink).checked_div(staged(3) * real) {
            fit_tile(&mut chunking, pairs, columns);
        }
        chunking.batches =
            chunking.batches.min(chunking.column_panel.checked_div(columns).unwrap_or(usize::MAX)).max(1);
        let lanes = chunking.lanes.next_multiple_of(LANES);
        let items = chunking.row_tiles * chunking.splits;
        let for_each_item = match kernel.support {
            Some(_) => columns,
            None if csr.is_permuted => PERMUTED_INTERVALS,
            None => csr.most(|block_row| block_row.intervals.len()),
        };
        let intervals = items.saturating_mul(for_each_item).min(INTERVALS >> shrink).max(items).max(1);

        let blocks = |wanted: usize, scratch: usize| {
            wanted.min(slots.checked_div(scratch).unwrap_or(i32::MAX as usize)).max(1)
        };
        let pair_scratch = variant.lanes(kernel) * cuda::pair_scratch(kernel);
        let [once, rows_scratch, columns_scratch, finish] =
            PointEntry::ALL.map(|entry| scratch_of(kernel, entry));
        let point_scratch = finish.max(once + rows_scratch + columns_scratch);
        let pair_blocks = blocks(items, pair_scratch);
        let point_blocks =
            blocks(chunking.lanes.max(chunking.column_panel).div_ceil(POINT_THREADS), point_scratch);

        let is_box = csr.only_interval().is_some() && !csr.is_permuted && !is_listed_by_host;
        let (items, intervals) = if is_box { (0, 0) } else { (items, intervals) };
        let table_words = cuda::entry_points(kernel).map(|own| cuda::table_words(own, geometry.batch.len()));
        let table_words = table_words.into_iter().max().unwrap_or(0);
        let tile = chunking.lanes.saturating_mul(chunking.column_panel.min(columns));
        let [pairs, once, pack_rows, pack_columns, finish] = entry_points.map(|entry_point| {
            let slices = entry_point.total([chunking.batches, chunking.lanes, chunking.column_panel, tile]);
            slice_bytes(slices.saturating_add(slice_bytes(table_words * size_of::<i64>())))
        });
        let pair_staging_buffers =
            if chunking.lanes >= rows && chunking.column_panel >= columns { 1 } else { 2 };
        let list = slice_bytes(items * ITEM_WORDS * size_of::<i64>()) + intervals * 2 * size_of::<i64>();
        let split_slots = lanes * kernel.panels.state;
        let states = (chunking.splits * kernel.schedule.spread()).max(if merges { 2 } else { 1 });
        let regions = [
            chunking.batches * panels.params * real,
            lanes * panels.rows * real,
            split_slots * states * real,
            chunking.column_panel * panels.columns * real,
            (pair_blocks * pair_scratch).max(point_blocks * point_scratch) * real,
            selection.map_or(0, |selection| selection.keys.saturating_mul(size_of::<u64>())),
            once,
            pack_rows,
            pack_columns,
            finish,
            pairs,
            pairs * (pair_staging_buffers - 1),
            list,
            list,
        ];
        let largest_copy = regions[PANELS..]
            .iter()
            .fold(usize::from(merges) * split_slots * real, |most, &bytes| most.max(bytes));
        let slowdown = if real == 8 && !FAST_DOUBLES.contains(&gpu.arch()) { SLOW_DOUBLES } else { 1.0 };
        Self {
            chunking,
            variant,
            selection,
            pair_blocks,
            point_blocks,
            resident_threads: RESIDENT_BLOCKS * POINT_THREADS * multiprocessors,
            items,
            intervals,
            split_slots,
            pair_staging_buffers,
            overlaps: pair_staging_buffers > 1 && (!is_box || (1..4).any(|kind| staged(kind) > 0)),
            launch_operations: LAUNCH_OPERATIONS * multiprocessors as f64 / slowdown,
            piece_bytes: padded(largest_copy.min(PIECE_BYTES).min((PANEL_BYTES / 4) >> shrink).max(1)),
            table_words,
            regions,
        }
    }

    /// The threads for each wide point: enough to fill the device. Four of them already touch only whole sectors of a
    /// panel of rows, and half sectors of a row-major array.
    pub fn subwarp(&self, points: usize) -> usize {
        (self.resident_threads / points.max(1)).next_power_of_two().clamp(4, LANES)
    }

    /// Where an entry point's scratch memory starts, in slots. Those that pack run side by side.
    pub fn point_scratch(&self, kernel: &KernelIr, entry: PointEntry) -> usize {
        let earlier = PointEntry::PACKING.into_iter().take(entry as usize % PointEntry::PACKING.len());
        self.point_blocks * earlier.map(|entry| scratch_of(kernel, entry)).sum::<usize>()
    }

    /// How many of these pairs a launch visits.
    pub fn visited(&self, pairs: u64) -> u64 {
        self.selection.map_or(pairs, |selection| (pairs as f64 * selection.density()).ceil() as u64)
    }

    pub fn bytes_of(&self, region: Region) -> usize {
        self.regions[region.number()]
    }

    pub fn bytes(&self) -> usize {
        self.regions.into_iter().map(padded).fold(0, usize::saturating_add)
    }

    pub fn lists(&self) -> Lists {
        let Self { piece_bytes, items, intervals, table_words, .. } = *self;
        Lists { piece_bytes, row_tiles: self.chunking.row_tiles, items, intervals, table_words }
    }
}

/// The slots of one block.
fn scratch_of(kernel: &KernelIr, entry: PointEntry) -> usize {
    POINT_THREADS * entry.entry_point(kernel).function.scratch
}

/// Makes a row panel's rows by a column panel's columns at most `pairs`, and about square where the columns do not all fit.
fn fit_tile(chunking: &mut Chunking, pairs: usize, columns: usize) {
    let width = columns.min(pairs.isqrt()).max(1);
    chunking.lanes = chunking.lanes.min((pairs / width / chunking.row_tile).max(1) * chunking.row_tile);
    chunking.row_tiles = chunking.row_tiles.min(chunking.lanes);
    if chunking.lanes.saturating_mul(chunking.column_panel.min(columns)) > pairs {
        chunking.column_panel = (pairs / chunking.lanes).max(1);
    }
}
