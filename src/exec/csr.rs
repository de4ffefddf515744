//! The pairs to visit, as block rows of rows that each have a list of column intervals.

use std::collections::BTreeMap;
use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use super::{Geometry, Shard};
use crate::base::{Axis, Result, bad_input};

/// The pairs that the user keeps, in every batch element.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kept {
    All,
    /// Disjoint rectangles `[i0, i1, j0, j1]`.
    Rectangles(Vec<[usize; 4]>),
}

impl Kept {
    pub fn ranges(ranges: &[[usize; 4]], geometry: &Geometry) -> Result<Self> {
        let Geometry { n, m, .. } = *geometry;
        if let Some((number, range)) =
            ranges.iter().enumerate().find(|(_, [i0, i1, j0, j1])| i0 > i1 || j0 > j1 || *i1 > n || *j1 > m)
        {
            return Err(bad_input!(
                "block {number} of the ranges, {range:?}, is out of range for N = {n} and M = {m}"
            )
            .advise("a block is i0, i1, j0, j1, with i0 ≤ i1 ≤ N and j0 ≤ j1 ≤ M"));
        }
        let disjoint = if is_in_order(ranges) { Ok(()) } else { sweep(ranges, Axis::I, n, |_, _| {}) };
        disjoint.map_err(|[a, b]| {
            bad_input!("blocks {a} and {b} of the ranges overlap: {:?} and {:?}", ranges[a], ranges[b])
                .advise("blocks are half-open, and no pair may be in two of them")
        })?;
        Ok(Self::Rectangles(ranges.to_vec()))
    }

    pub fn diagonal(blocks: &[[usize; 2]], geometry: &Geometry) -> Result<Self> {
        let (mut i, mut j) = (0usize, 0usize);
        let corners = blocks.iter().map(|&[rows, columns]| {
            let start = (i, j);
            (i, j) = (i.saturating_add(rows), j.saturating_add(columns));
            [start.0, i, start.1, j]
        });
        let rectangles = corners.collect();
        if (i, j) == (geometry.n, geometry.m) {
            return Ok(Self::Rectangles(rectangles));
        }
        let Geometry { n, m, .. } = geometry;
        Err(bad_input!("the blocks cover {i} rows and {j} columns, but N = {n} and M = {m}")
            .advise("the sizes of diagonal blocks must add up to N and M; ranges can leave points out"))
    }

    /// The pairs that are also in these diagonal blocks.
    pub fn within(self, diagonal: Self) -> Self {
        let (ranges, blocks) = match (self, diagonal) {
            (Self::Rectangles(ranges), Self::Rectangles(blocks)) => (ranges, blocks),
            (Self::All, kept) | (kept, Self::All) => return kept,
        };
        let pieces = ranges.iter().flat_map(|&[i0, i1, j0, j1]| {
            let crossed = &blocks[blocks.partition_point(|block| block[1] <= i0 || block[3] <= j0)..];
            let crossed = crossed.iter().take_while(move |block| block[0] < i1 && block[2] < j1);
            crossed.map(move |block| [i0.max(block[0]), i1.min(block[1]), j0.max(block[2]), j1.min(block[3])])
        });
        Self::Rectangles(pieces.collect())
    }

    /// The pairs of some ascending rows, which are numbered anew.
    pub fn of_rows(&self, axis: Axis, rows: &[u32]) -> Self {
        let Self::Rectangles(rectangles) = self else { return Self::All };
        let moved = rectangles.iter().filter_map(|&(mut rectangle)| {
            let own = &mut rectangle[2 * axis as usize..][..2];
            own.iter_mut().for_each(|end| *end = rows.partition_point(|&row| (row as usize) < *end));
            (own[0] < own[1]).then_some(rectangle)
        });
        Self::Rectangles(moved.collect())
    }

    /// In all the batch elements.
    pub fn pairs(&self, geometry: &Geometry) -> u64 {
        let area = |rows: usize, columns: usize| (rows as u64).saturating_mul(columns as u64);
        let own = match self {
            Self::All => area(geometry.n, geometry.m),
            Self::Rectangles(all) => {
                all.iter().map(|[i0, i1, j0, j1]| area(i1 - i0, j1 - j0)).fold(0, u64::saturating_add)
            }
        };
        own.saturating_mul(geometry.batches() as u64)
    }

    pub fn csr(&self, geometry: &Geometry, rows: Axis) -> BlockCsr {
        let len = geometry.len(Some(rows));
        let Self::Rectangles(rectangles) = self else {
            return BlockCsr::dense(len, 0..geometry.len(Some(rows.other())));
        };
        let mut csr = BlockCsr::default();
        if rows == Axis::I && is_in_order(rectangles) {
            let mut done = 0;
            for block_row in rectangles.chunk_by(|a, b| a[..2] == b[..2]) {
                let [start, end, ..] = block_row[0];
                if done < start {
                    csr.push(done..start, std::iter::empty());
                }
                csr.push(start..end, block_row.iter().map(|&[.., j0, j1]| j0..j1));
                done = end;
            }
            if done < len {
                csr.push(done..len, std::iter::empty());
            }
        } else {
            let disjoint = sweep(rectangles, rows, len, |rows, active| {
                csr.push(rows, active.iter().map(|(&start, &(end, _))| start..end));
            });
            debug_assert!(disjoint.is_ok());
        }
        csr.shrink_to_fit();
        csr
    }
}

/// Whether the rectangles come block row by block row and from left to right, with none empty. Those need no sorting.
fn is_in_order(rectangles: &[[usize; 4]]) -> bool {
    rectangles.iter().all(|[i0, i1, j0, j1]| i0 < i1 && j0 < j1)
        && rectangles.is_sorted_by(|a, b| a[1] <= b[0] || a[..2] == b[..2] && a[3] <= b[2])
}

/// Cuts the rows wherever a rectangle starts or ends, and visits each block row with the column intervals that cross
/// it: a map from start to end and rectangle. Fails with two rectangles that overlap.
fn sweep(
    rectangles: &[[usize; 4]],
    rows: Axis,
    len: usize,
    mut visit: impl FnMut(Range<usize>, &BTreeMap<usize, (usize, usize)>),
) -> std::result::Result<(), [usize; 2]> {
    let oriented = |number: usize| {
        let [i0, i1, j0, j1] = rectangles[number];
        if rows == Axis::I { (i0..i1, j0..j1) } else { (j0..j1, i0..i1) }
    };
    let filled = (0..rectangles.len())
        .filter(|&number| !oriented(number).0.is_empty() && !oriented(number).1.is_empty());
    let mut events: Vec<_> = filled
        .flat_map(|number| {
            [(oriented(number).0.start, true, number), (oriented(number).0.end, false, number)]
        })
        .collect();
    events.sort_unstable();
    let mut active = BTreeMap::new();
    let mut done = 0;
    for (row, starts, number) in events {
        if row > done {
            visit(std::mem::replace(&mut done, row)..row, &active);
        }
        let columns = oriented(number).1;
        if !starts {
            active.remove(&columns.start);
        } else if let Some((_, &(_, other))) =
            active.range(..columns.end).next_back().filter(|(_, (end, _))| *end > columns.start)
        {
            return Err([other.min(number), other.max(number)]);
        } else {
            active.insert(columns.start, (columns.end, number));
        }
    }
    if len > done {
        visit(done..len, &active);
    }
    Ok(())
}

#[derive(Clone, Debug)]
pub struct BlockRow {
    pub rows: Range<usize>,
    /// Its part of the block CSR's intervals.
    pub intervals: Range<usize>,
    pub columns: usize,
}

/// The block rows of a batch element cover its rows, or those of a shard, in order.
#[derive(Clone, Debug, Default)]
pub struct BlockCsr {
    block_rows: SmallVec<[BlockRow; 1]>,
    pub intervals: SmallVec<[Range<usize>; 1]>,
    /// Where each batch element's block rows start, if they do not all have the same ones.
    batch_starts: Vec<usize>,
    /// The batch elements of a block CSR that was restricted to a shard.
    only: Option<Range<usize>>,
    /// Whether that shard leaves out some of their rows or columns.
    pub has_gaps: bool,
    /// Whether it lists places in an order. Only then need a block row's intervals not ascend.
    pub is_permuted: bool,
}

impl BlockCsr {
    pub fn dense(rows: usize, columns: Range<usize>) -> Self {
        let block_row = BlockRow {
            rows: 0..rows,
            intervals: 0..usize::from(!columns.is_empty()),
            columns: columns.len(),
        };
        Self {
            block_rows: (rows > 0).then_some(block_row).into_iter().collect(),
            intervals: smallvec![columns],
            ..Self::default()
        }
    }

    /// Covers at most `count` pairs `[batch, row, column]`: a row tile of rows visits each column that one of them needs.
    pub fn selected(
        batches: usize,
        rows: usize,
        row_tile: usize,
        count: usize,
        pairs: impl Iterator<Item = [usize; 3]>,
    ) -> Self {
        let row_tiles = rows.div_ceil(row_tile);
        let mut cells = Vec::with_capacity(count);
        cells.extend(pairs.map(|[batch, row, column]| (batch * row_tiles + row / row_tile, column)));
        cells.sort_unstable();
        cells.dedup();
        let mut csr = Self {
            block_rows: SmallVec::with_capacity(batches * row_tiles),
            intervals: SmallVec::with_capacity(cells.len()),
            batch_starts: (0..=batches).map(|batch| batch * row_tiles).collect(),
            ..Self::default()
        };
        let mut rest = &cells[..];
        for number in 0..batches * row_tiles {
            let own;
            (own, rest) = rest.split_at(rest.partition_point(|&(of, _)| of == number));
            let first = number % row_tiles * row_tile;
            csr.push(first..rows.min(first + row_tile), own.iter().map(|&(_, column)| column..column + 1));
        }
        csr
    }

    /// An upper bound on the memory that [`Self::selected`] and the indices behind it take.
    pub fn selected_bytes(count: usize, rows: usize) -> usize {
        let for_each_pair = size_of::<i64>() + size_of::<(usize, usize)>() + size_of::<Range<usize>>();
        count
            .saturating_mul(for_each_pair)
            .saturating_add((rows + 1).saturating_mul(size_of::<BlockRow>() + size_of::<usize>()))
    }

    /// An empty block CSR of places, with room for what [`Self::push`] will add.
    pub fn permuted(block_rows: usize, intervals: usize) -> Self {
        let (block_rows, intervals) =
            (SmallVec::with_capacity(block_rows), SmallVec::with_capacity(intervals));
        Self { block_rows, intervals, only: Some(0..1), has_gaps: true, is_permuted: true, ..Self::default() }
    }

    pub fn permuted_bytes(block_rows: usize, intervals: usize) -> usize {
        block_rows * size_of::<BlockRow>() + intervals * size_of::<Range<usize>>()
    }

    /// Empties a block CSR of places, for some rows of this batch element.
    pub fn restart(&mut self, batch: usize) {
        self.block_rows.clear();
        self.intervals.clear();
        self.only = Some(batch..batch + 1);
    }

    /// The pairs that lie in a shard of the `whole`.
    pub fn restricted(&self, shard: &Shard, whole: &Shard) -> Self {
        let clip = |range: &Range<usize>, to: &Range<usize>| range.start.max(to.start)..range.end.min(to.end);
        // Each list has its room from the start, so that it never takes more than the original.
        let mut part = Self {
            block_rows: SmallVec::with_capacity(self.block_rows.len()),
            intervals: SmallVec::with_capacity(self.intervals.len()),
            batch_starts: Vec::with_capacity(self.batch_starts.len()),
            only: Some(shard.batches.clone()),
            has_gaps: shard.rows != whole.rows || shard.columns != whole.columns,
            is_permuted: false,
        };
        let differs = !self.batch_starts.is_empty();
        for batch in 0..if differs { whole.batches.end } else { 1 } {
            part.batch_starts.extend(differs.then_some(part.block_rows.len()));
            for block_row in
                self.block_rows(batch).iter().filter(|_| !differs || shard.batches.contains(&batch))
            {
                let rows = clip(&block_row.rows, &shard.rows);
                if !rows.is_empty() {
                    let intervals = self.intervals[block_row.intervals.clone()].iter();
                    let clipped = intervals.map(|interval| clip(interval, &shard.columns));
                    part.push(rows, clipped.filter(|interval| !interval.is_empty()));
                }
            }
        }
        part.batch_starts.extend(differs.then_some(part.block_rows.len()));
        part
    }

    /// Those of the job's batch elements that it covers.
    pub fn batches(&self, all: usize) -> Range<usize> {
        self.only.clone().unwrap_or(0..all)
    }

    pub fn is_dense(&self, columns: usize) -> bool {
        matches!(&self.block_rows[..], [block_row] if block_row.columns == columns)
            && self.batch_starts.is_empty()
            && self.only.is_none()
    }

    /// The columns that all its rows visit, if its pairs are a box.
    pub fn only_interval(&self) -> Option<Range<usize>> {
        let [block_row] = &self.block_rows[..] else { return None };
        let intervals = &self.intervals[block_row.intervals.clone()];
        (intervals.len() <= 1 && self.batch_starts.is_empty())
            .then(|| intervals.first().cloned().unwrap_or(0..0))
    }

    pub fn shrink_to_fit(&mut self) {
        self.block_rows.shrink_to_fit();
        self.intervals.shrink_to_fit();
    }

    pub fn bytes(&self) -> usize {
        self.block_rows.capacity() * size_of::<BlockRow>()
            + self.intervals.capacity() * size_of::<Range<usize>>()
            + self.batch_starts.capacity() * size_of::<usize>()
    }

    pub fn push(&mut self, rows: Range<usize>, intervals: impl Iterator<Item = Range<usize>>) {
        let (first, mut columns) = (self.intervals.len(), 0);
        for interval in intervals {
            columns += interval.len();
            match self.intervals[first..].last_mut() {
                Some(last) if last.end == interval.start => last.end = interval.end,
                _ => self.intervals.push(interval),
            }
        }
        self.block_rows.push(BlockRow { rows, intervals: first..self.intervals.len(), columns });
    }

    pub fn block_rows(&self, batch: usize) -> &[BlockRow] {
        match self.batch_starts.get(batch..batch + 2) {
            Some(&[start, end]) => &self.block_rows[start..end],
            _ => &self.block_rows,
        }
    }

    /// The sum of a quantity over the block rows of all batch elements.
    pub fn total(&self, batches: usize, quantity: impl Fn(&BlockRow) -> usize) -> usize {
        let sum =
            self.block_rows.iter().fold(0usize, |sum, block_row| sum.saturating_add(quantity(block_row)));
        if self.batch_starts.is_empty() { sum.saturating_mul(self.batches(batches).len()) } else { sum }
    }

    pub fn pairs(&self, batches: usize) -> u64 {
        self.total(batches, |block_row| block_row.rows.len().saturating_mul(block_row.columns)) as u64
    }

    pub fn most(&self, quantity: impl Fn(&BlockRow) -> usize) -> usize {
        self.block_rows.iter().map(quantity).max().unwrap_or(0)
    }
}
