//! What the blocks of one pair launch do: the `Work` of `gpu.h`.

use std::ops::Range;

use super::staging::Argument;
use crate::exec::{Chunking, RowPanel, RowTile, Shard};

pub const ITEM_WORDS: usize = 9;
/// Those of `Work` that follow its count and its splits.
const BOX_WORDS: usize = 12;

/// The size of a launch.
#[derive(Clone, Copy, Default)]
pub struct Extent {
    pub items: usize,
    pub pairs: u64,
    pub longest_interval: usize,
    pub splits: usize,
}

/// Row tiles that each have their own intervals of columns.
#[derive(Default)]
pub struct WorkList {
    pub items: Vec<[i64; ITEM_WORDS]>,
    pub intervals: Vec<[i64; 2]>,
    pub extent: Extent,
}

impl WorkList {
    pub fn clear(&mut self) {
        self.items.clear();
        self.intervals.clear();
        self.extent = Extent::default();
    }

    /// Starts the item of one split of a row tile.
    pub fn open(
        &mut self,
        row_panel: &RowPanel<'_>,
        row_tile: &RowTile,
        column_panel: &Range<usize>,
        split: usize,
    ) {
        let (RowTile { lane, batch, rows, .. }, first) = (row_tile, self.intervals.len());
        let item =
            [*lane, rows.len(), batch - row_panel.batches.start, split, first, first, *batch, rows.start, 0];
        let mut item = item.map(|word| word as i64);
        item[8] = row_panel.shift(row_tile, column_panel) as i64;
        self.items.push(item);
        (self.extent.items, self.extent.splits) = (self.items.len(), self.extent.splits.max(split + 1));
    }

    /// Gives the latest item these places in the column panel.
    pub fn push(&mut self, interval: Range<usize>) {
        let item = self.items.last_mut().expect("an item is open");
        item[5] += 1;
        self.intervals.push([interval.start as i64, interval.end as i64]);
        self.extent.pairs += item[1] as u64 * interval.len() as u64;
        self.extent.longest_interval = self.extent.longest_interval.max(interval.len());
    }

    /// Given where its items and its intervals are on the device.
    pub fn describe(&self, addresses: [u64; 2], argument: &mut Argument) -> Extent {
        argument.extend(
            addresses
                .into_iter()
                .chain([self.items.len() as u64, self.extent.splits as u64])
                .chain([0; BOX_WORDS]),
        );
        self.extent
    }
}

/// Describes a box of pairs, whose items the device works out. The box's batch elements have `columns` each, and the launch
/// takes a `part` of the column panel that starts at `panel`.
pub fn describe_box(
    Shard { batches, rows, columns: visited }: &Shard,
    Chunking { row_tile, splits, split_unit, .. }: Chunking,
    (columns, panel, part): (usize, usize, &Range<usize>),
    argument: &mut Argument,
) -> Extent {
    let row_tiles = rows.len().div_ceil(row_tile);
    let mut extent = Extent { items: batches.len() * row_tiles * splits, ..Extent::default() };
    for base in batches.clone().map(|batch| batch * columns) {
        let len = (base + visited.end).min(part.end).saturating_sub((base + visited.start).max(part.start));
        let each = len.div_ceil(splits).next_multiple_of(split_unit);
        extent.pairs += rows.len() as u64 * len as u64;
        extent.longest_interval = extent.longest_interval.max(each.min(len));
        extent.splits = extent.splits.max(len.div_ceil(each.max(1)));
    }
    let words: [usize; BOX_WORDS] = [
        batches.start,
        rows.start,
        rows.len(),
        row_tile,
        row_tiles,
        split_unit,
        columns,
        visited.start,
        visited.end,
        panel,
        part.start,
        part.end,
    ];
    argument.extend([0, 0, extent.items, splits].into_iter().chain(words).map(|word| word as u64));
    extent
}
