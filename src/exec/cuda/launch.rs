//! Runs one kernel on a GPU, row panel by row panel.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use keopsc_runtime::cuda::{Event, Function};

use super::KernelCode;
use super::sizes::Region;
use super::staging::{Argument, Staging, StagingBuffer};
use super::work_list::{Extent, WorkList, describe_box};
use crate::base::{Result, Scalar, span};
use crate::compiler::codegen::cuda::{self, LANES, POINT_THREADS, PointEntry, Tile};
use crate::exec::diagnostics::PairKernel;
use crate::exec::{
    BlockCsr, Monitor, Role, RowPanel, RowPanels, RowTile, Shard, States, arena, even, pieces,
};

const FINISH: StagingBuffer = StagingBuffer::Points(PointEntry::Finish);
/// The words of `Points` before its table.
const POINT_WORDS: usize = 8;
/// A launch is long if it has this share of the most that one may have.
const LONG_LAUNCH: f64 = 0.125;

/// The long pair kernels that may still be running, if progress is watched. There are at most two, so a cancellation is
/// soon seen.
#[derive(Default)]
pub struct Running {
    turn: usize,
    pairs: [Option<u64>; 2],
    pub events: Vec<Event>,
}

impl Running {
    /// Waits for the earlier one, and gives its turn to the next.
    pub fn wait_for_one(&mut self, monitor: &Monitor<'_>) -> Result<()> {
        self.turn ^= 1;
        if let Some(pairs) = self.pairs[self.turn].take() {
            let _span = span!("wait");
            self.events[self.turn].wait()?;
            monitor.add_pairs(pairs);
        }
        Ok(())
    }

    fn add(&mut self, pairs: u64) -> Result<()> {
        self.pairs[self.turn] = Some(pairs);
        Ok(self.events[self.turn].record()?)
    }
}

pub struct Run<'a, T> {
    pub code: &'a KernelCode,
    /// The variant that it launches.
    pub entry: PairKernel,
    pub staging: Staging<'a, T>,
    pub list: &'a mut WorkList,
    /// Whether this is the thread that reports progress.
    pub is_caller: bool,
    /// How many tiles of pairs, and how many work lists, have been sent.
    pub tiles: usize,
    pub lists: usize,
    pub running: &'a mut Running,
}

/// For each of [`PointEntry::PACKING`], the points to pack, numbered through all the batch elements.
type Packed = [Option<Range<usize>>; 3];

impl<T: Scalar> Run<'_, T> {
    pub fn run(&mut self, csr: &BlockCsr, role: Role<'_, T>, row_tiles: &mut Vec<RowTile>) -> Result<()> {
        let Staging { kernel, sizes, job, addresses, .. } = self.staging;
        let geometry = &job.problem.geometry;
        let (batches, rows, columns) =
            (geometry.batches(), geometry.len(kernel.rows), geometry.len(kernel.columns));
        let all = sizes.selection.map(|selection| selection.csr());
        let csr = all.as_ref().unwrap_or(csr);
        if let Some((selection, code)) = sizes.selection.zip(self.code.selection.as_ref()) {
            let indices = addresses.temporaries[selection.temporary].expect("the indices are on the device");
            selection.list(code, indices, addresses.of(Region::Keys))?;
        }
        let mut row_panels = RowPanels::new(csr, sizes.chunking, batches, columns);
        let operations_in_row = sizes.visited(csr.pairs(batches)) as f64 * kernel.cost as f64
            / csr.total(batches, |block_row| block_row.rows.len()) as f64;
        arena::reserve(&mut self.list.items, sizes.items);
        arena::reserve(&mut self.list.intervals, sizes.intervals);
        self.list.clear();
        let mut packed = 0..0;
        while let Some(row_panel) = row_panels.next(row_tiles) {
            let own = row_panel.row_tiles[0].rows.start
                ..row_panel.row_tiles[row_panel.row_tiles.len() - 1].rows.end;
            let shard = Shard { batches: row_panel.batches.clone(), rows: own, columns: 0..0 };
            let first_row = row_panel.batches.start * rows + shard.rows.start;
            let points = first_row..first_row + row_panel.lanes;
            let once = Some(row_panel.batches.clone());
            let is_alone = !cuda::has_short_once(kernel) || matches!(role, Role::Merge(..));
            if is_alone {
                self.pack(&shard, [once.clone(), None, None])?;
            }
            if let Role::Merge(stored, parts) = role {
                self.merge(stored, parts, &shard, &points)?;
                continue;
            }
            if let Role::Partial(..) = role {
                // Spare lanes are fetched with the rest.
                let (memory, offset) = self.staging.addresses.byte(Region::States, 0);
                memory.zero(offset, self.state_bytes(&points))?;
            }
            // The rows are packed with their first columns.
            let (once, mut unpacked) = (once.filter(|_| !is_alone), Some(points.clone()));

            let launches =
                (operations_in_row * row_panel.lanes as f64 / sizes.launch_operations).ceil().max(1.0);
            let in_launch = row_panel.span.len().div_ceil(launches as usize).max(1);
            // Slices are boxes, so a row panel of several batch elements sees all their columns at once.
            let base = row_panel.batches.start * columns;
            let all = (row_panel.batches.len() > 1).then_some(base..row_panel.batches.end * columns);
            let cut = all.is_none().then(|| row_panel.column_panels(sizes.chunking.column_panel));
            for column_panel in
                all.into_iter().filter(|_| !row_panel.span.is_empty()).chain(cut.into_iter().flatten())
            {
                let shard = Shard {
                    columns: column_panel.start - base..columns.min(column_panel.end - base),
                    ..shard.clone()
                };
                if column_panel != packed || unpacked.is_some() {
                    let columns = (column_panel != packed).then(|| column_panel.clone());
                    self.pack(&shard, [once.clone(), unpacked.take(), columns])?;
                }
                self.visit_pairs(csr, &row_panel, &column_panel, shard, in_launch)?;
                packed = column_panel;
            }
            if unpacked.is_some() {
                self.pack(&shard, [once, unpacked, None])?;
            }
            let splits = sizes.chunking.splits * kernel.schedule.spread();
            self.finish(&shard, &points, splits, matches!(role, Role::Whole))?;
            if let Role::Partial(stored, part) = role {
                self.store(stored, part, &points)?;
            }
            job.monitor.check()?;
        }
        self.staging.close()
    }

    fn pack(&mut self, shard: &Shard, packed: Packed) -> Result<()> {
        let (Staging { kernel, sizes, .. }, mut argument, mut blocks) = (&self.staging, Argument::new(), 0);
        let (kernel, splits) = (*kernel, sizes.chunking.splits * kernel.schedule.spread());
        let parts = || {
            PointEntry::PACKING
                .into_iter()
                .zip(&packed)
                .map(|(entry, points)| (entry, points.as_ref().filter(|_| entry.exists(kernel))))
        };
        for (entry, points) in parts() {
            match points {
                Some(points) => blocks += self.describe_points(entry, shard, points, &mut argument)?,
                None => argument.resize(
                    argument.len() + POINT_WORDS + 1 + cuda::inline_words(entry.entry_point(kernel)),
                    0,
                ),
            }
        }
        let _span = span!("pack", blocks);
        self.launch_points(&self.code.pack, (blocks, &argument), shard, splits, false)?;
        parts()
            .filter(|part| part.1.is_some())
            .try_for_each(|(entry, _)| self.staging.leave(StagingBuffer::Points(entry), None))
    }

    /// Merges the first `splits` states of each row into one, and then writes the results if it `ends` the rows.
    fn finish(&mut self, shard: &Shard, points: &Range<usize>, splits: usize, ends: bool) -> Result<()> {
        let (Some(function), mut argument) = (&self.code.finish, Argument::new()) else { return Ok(()) };
        let blocks = self.describe_points(PointEntry::Finish, shard, points, &mut argument)?;
        let _span = span!("finish", rows = points.len());
        self.launch_points(function, (blocks, &argument), shard, splits, !ends)?;
        self.staging.leave(FINISH, ends.then(|| shard.clone()))
    }

    fn state_bytes(&self, points: &Range<usize>) -> usize {
        points.len().next_multiple_of(LANES) * self.staging.kernel.panels.state * size_of::<T>()
    }

    fn store(&mut self, stored: States<'_, T>, part: usize, points: &Range<usize>) -> Result<()> {
        let states = (self.staging.addresses.byte(Region::States, 0), self.state_bytes(points));
        self.staging.fetch(FINISH, states, |position, piece| {
            stored.store::<LANES>(part, points, position / size_of::<T>(), cast_slice(piece));
        })
    }

    /// The first part takes the place of the first split, and each other part in turn that of the second.
    fn merge(
        &mut self,
        stored: States<'_, T>,
        parts: usize,
        shard: &Shard,
        points: &Range<usize>,
    ) -> Result<()> {
        for part in 0..parts {
            self.staging.clear(FINISH)?;
            let offset = part.min(1) * self.staging.sizes.split_slots * size_of::<T>();
            let states = (self.staging.addresses.byte(Region::States, offset), self.state_bytes(points));
            self.staging.send(FINISH, states, |position, piece| {
                stored.load::<LANES>(part, points, position / size_of::<T>(), cast_slice_mut(piece));
            })?;
            if part > 0 {
                self.finish(shard, points, 2, part + 1 == parts)?;
            }
        }
        Ok(())
    }

    /// Loads an entry point's arrays, adds its `Points` to a launch's argument, and returns its blocks.
    fn describe_points(
        &mut self,
        entry: PointEntry,
        shard: &Shard,
        points: &Range<usize>,
        argument: &mut Argument,
    ) -> Result<usize> {
        let (Staging { kernel, sizes, job, addresses, .. }, buffer) =
            (&self.staging, StagingBuffer::Points(entry));
        let (axis, panel) = match entry {
            PointEntry::Once => (None, Region::Params),
            PointEntry::PackColumns => (kernel.columns, Region::Columns),
            PointEntry::PackRows | PointEntry::Finish => (kernel.rows, Region::Rows),
        };
        let subwarp = if self.code.takes_a_subwarp[entry as usize] { sizes.subwarp(points.len()) } else { 1 };
        let blocks = (points.len() * subwarp).div_ceil(POINT_THREADS).min(sizes.point_blocks * subwarp);
        let words: [u64; POINT_WORDS] = [
            blocks as u64,
            points.start as u64,
            points.len() as u64,
            job.problem.geometry.len(axis) as u64,
            subwarp as u64,
            addresses.of(panel),
            addresses.of(Region::Scratch) + (sizes.point_scratch(kernel, entry) * size_of::<T>()) as u64,
            self.staging.order_address(buffer, shard),
        ];
        argument.extend(words);
        self.staging.load(buffer, shard, argument).map(|()| blocks)
    }

    fn launch_points(
        &self,
        function: &Function,
        (blocks, argument): (usize, &Argument),
        shard: &Shard,
        splits: usize,
        only_merges: bool,
    ) -> Result<()> {
        let [params, states] =
            [Region::Params, Region::States].map(|region| self.staging.addresses.of(region));
        let split_slots = self.staging.sizes.split_slots as u64;
        let args =
            [shard.batches.start as u64, params, states, splits as u64, split_slots, only_merges.into()];
        Ok(function.launch_with_struct(blocks, POINT_THREADS, &args, argument)?)
    }

    /// The start of a pair launch's argument.
    fn selected(&self) -> Argument {
        let Staging { kernel, sizes, job, addresses, .. } = &self.staging;
        let rows = job.problem.geometry.len(kernel.rows) as u64;
        Argument::from_slice(
            &sizes.selection.map_or([0; 3], |own| [addresses.of(Region::Keys), own.keys as u64, rows]),
        )
    }

    /// Each launch takes at most `in_launch` of the column panel's columns.
    fn visit_pairs(
        &mut self,
        csr: &BlockCsr,
        row_panel: &RowPanel<'_>,
        column_panel: &Range<usize>,
        shard: Shard,
        in_launch: usize,
    ) -> Result<()> {
        let Staging { kernel, sizes, job, .. } = self.staging;
        let (buffer, mut table) =
            (StagingBuffer::Pairs(self.tiles % sizes.pair_staging_buffers), Argument::new());
        self.tiles += 1;
        self.staging.load(buffer, &shard, &mut table)?;
        for part in pieces(column_panel.clone(), even(column_panel.len(), in_launch)) {
            if let Some(visited) = csr.only_interval() {
                let (pairs, mut argument) = (Shard { columns: visited, ..shard.clone() }, self.selected());
                let columns = (job.problem.geometry.len(kernel.columns), column_panel.start, &part);
                let extent = describe_box(&pairs, sizes.chunking, columns, &mut argument);
                self.launch_pairs(extent, argument, &table)?;
                continue;
            }
            for row_tile in row_panel.row_tiles {
                self.list_row_tile(row_panel, row_tile, column_panel, &part, &table)?;
            }
            self.launch_list(&table)?;
        }
        self.staging.leave(buffer, Some(shard))
    }

    /// Lists a row tile's pairs in a part of the column panel.
    fn list_row_tile(
        &mut self,
        row_panel: &RowPanel<'_>,
        row_tile: &RowTile,
        column_panel: &Range<usize>,
        part: &Range<usize>,
        table: &Argument,
    ) -> Result<()> {
        let (sizes, offset) = (self.staging.sizes, part.start - column_panel.start);
        for split in 0..sizes.chunking.splits {
            let mut is_listed = false;
            for interval in row_panel.split(row_tile, part, split) {
                if self.list.intervals.len() == sizes.intervals {
                    self.launch_list(table)?;
                    is_listed = false;
                }
                if !std::mem::replace(&mut is_listed, true) {
                    self.list.open(row_panel, row_tile, column_panel, split);
                }
                self.list.push(interval.start + offset..interval.end + offset);
            }
        }
        Ok(())
    }

    /// Launches the list, and empties it.
    fn launch_list(&mut self, table: &Argument) -> Result<()> {
        if self.list.items.is_empty() {
            return Ok(());
        }
        let (buffer, mut argument) = (StagingBuffer::List(self.lists % 2), self.selected());
        self.lists += 1;
        let addresses = self.staging.load_list(
            buffer,
            self.list.items.as_flattened(),
            self.list.intervals.as_flattened(),
        )?;
        self.launch_pairs(self.list.describe(addresses, &mut argument), argument, table)?;
        self.list.clear();
        self.staging.leave(buffer, None)
    }

    fn launch_pairs(&mut self, extent: Extent, mut argument: Argument, table: &Argument) -> Result<()> {
        let Staging { kernel, sizes, job, addresses, gpu, .. } = self.staging;
        let Some(function) = self.code.pairs[sizes.variant as usize].as_ref().filter(|_| extent.pairs > 0)
        else {
            return Ok(());
        };
        let is_long =
            sizes.visited(extent.pairs) as f64 * kernel.cost as f64 > LONG_LAUNCH * sizes.launch_operations;
        let waits = is_long && job.monitor.is_watched() && !gpu.is_capturing();
        if waits {
            self.running.wait_for_one(job.monitor)?;
        }
        job.monitor.check()?;
        let [params, rows, columns, states, scratch] = {
            use Region::*;
            [Params, Rows, Columns, States, Scratch].map(|region| addresses.of(region))
        };
        let args = [params, rows, columns, states, scratch, sizes.split_slots as u64];
        argument.extend_from_slice(table);
        let _span = span!("launch", kernel = sizes.variant.name(), pairs = extent.pairs);
        function.launch_with_struct(
            extent.items.min(sizes.pair_blocks),
            sizes.variant.threads(),
            &args,
            &argument,
        )?;
        let full_tiles = extent.longest_interval / Tile::of(kernel).columns;
        job.monitor.add_gpu_launch(PairKernel {
            launches: 1,
            full_tiles,
            splits: extent.splits,
            ..self.entry
        });
        let pairs = kernel.rows.map_or(0, |_| sizes.visited(extent.pairs));
        match waits {
            true => self.running.add(pairs)?,
            false => job.monitor.add_pairs(pairs),
        }
        if self.is_caller && job.monitor.is_watched() {
            gpu.enter()?.call_back(|| job.monitor.report())?;
        }
        Ok(())
    }
}
