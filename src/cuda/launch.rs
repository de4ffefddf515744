//! Runs one pass on the GPU: fills the tables that its kernels read, and launches them round by round.

use std::ops::Range;

use keopsc_runtime::cuda::Buffer;

use super::PassCode;
use super::sizes::{ITEM_WORDS, Region, Sizes};
use super::staging::Placed;
use crate::emit::cuda::{self, POINT_THREADS, PointKernel};
use crate::error::Result;
use crate::float::Float;
use crate::graph::Axis;
use crate::lower::{Array, Pass};
use crate::run::{Band, Job, Pattern, Round, Rounds};

/// The work of one launch, in operations: a fraction of a second, for display watchdogs and for cancellation.
const LAUNCH_OPERATIONS: f64 = (1u64 << 41) as f64;

pub struct Run<'a, T> {
    pub pass: &'a Pass,
    pub code: &'a PassCode,
    pub sizes: &'a Sizes,
    pub job: &'a Job<'a, T>,
    /// The variables, the outputs and the temporaries.
    pub arrays: [&'a [Placed<'a, T>]; 3],
    pub buffer: &'a Buffer,
    /// Where the pass's regions start in the buffer.
    pub start: usize,
}

/// The work list of one launch.
#[derive(Default)]
struct List {
    items: Vec<[i64; ITEM_WORDS]>,
    intervals: Vec<[i64; 2]>,
    pairs: u64,
}

impl<T: Float> Run<'_, T> {
    fn offset(&self, region: Region) -> usize {
        self.start + self.sizes.offset(region)
    }

    fn address(&self, region: Region) -> u64 {
        self.buffer.address() + self.offset(region) as u64
    }

    pub fn run(&self, pattern: &Pattern, bands: &mut Vec<Band>) -> Result<()> {
        let (pass, geometry) = (self.pass, &self.job.problem.geometry);
        self.buffer.upload(self.offset(Region::Ports), &self.port_table())?;
        let (rows, columns) = (geometry.len(pass.rows), geometry.len(pass.columns));
        let mut rounds = Rounds::new(pattern, self.sizes.chunking, geometry.batches(), columns);
        let operations_in_row =
            pattern.pairs(geometry.batches()) as f64 / geometry.points(pass.rows) as f64 * pass.cost as f64;
        let (mut packed, mut list) = (0..0, List::default());
        while let Some(round) = rounds.next(bands) {
            let first_row = round.bands[0].batch * rows + round.bands[0].rows.start;
            let own_rows = first_row..first_row + round.lanes;
            self.for_points(PointKernel::Once, &round, round.batches.clone(), 1, Region::Params)?;
            self.for_points(PointKernel::PackRows, &round, own_rows.clone(), rows, Region::Rows)?;
            let launches =
                (operations_in_row * round.lanes as f64 / LAUNCH_OPERATIONS).ceil().max(1.0) as usize;
            for window in
                round.windows(self.sizes.chunking.window.min(round.span.len().div_ceil(launches)).max(1))
            {
                if window != packed {
                    self.for_points(
                        PointKernel::PackColumns,
                        &round,
                        window.clone(),
                        columns,
                        Region::Columns,
                    )?;
                }
                self.visit_pairs(&round, &window, &mut list)?;
                packed = window;
            }
            self.for_points(PointKernel::Finish, &round, own_rows, rows, Region::Rows)?;
        }
        Ok(())
    }

    /// The format is described where the kernels read it, in `gpu.h`.
    fn port_table(&self) -> Vec<i64> {
        let (pass, geometry) = (self.pass, &self.job.problem.geometry);
        let rank = geometry.batch.len();
        let mut table: Vec<i64> = [rank].iter().chain(&geometry.batch).map(|&len| len as i64).collect();
        let axes: [[Option<Axis>; 2]; 5] = [
            [pass.rows, pass.columns],
            [None; 2],
            [pass.rows, None],
            [pass.columns, None],
            [pass.rows, None],
        ];
        for (stage, [lanes, columns]) in cuda::stages(pass).into_iter().zip(axes) {
            for &array in stage.sources.iter().chain(&stage.sinks) {
                let placed = match array {
                    Array::Variable(id) => &self.arrays[0][id.0],
                    Array::Output(number) => &self.arrays[1][number],
                    Array::Temporary(number) => &self.arrays[2][number],
                    Array::Position => {
                        table.extend(std::iter::repeat_n(0, 4 + rank));
                        continue;
                    }
                };
                let layout = placed.bound.layout(&placed.strides);
                let batch_strides =
                    (0..rank).map(|axis| placed.bound.batch_stride(&placed.strides, geometry, axis));
                table.push(placed.address() as i64);
                table.extend(
                    [layout.along(lanes), layout.along(columns), layout.component]
                        .into_iter()
                        .chain(batch_strides)
                        .map(|stride| stride as i64),
                );
            }
        }
        table
    }

    /// `points` are numbered through all the batch elements, which have `each`.
    fn for_points(
        &self,
        kernel: PointKernel,
        round: &Round<'_>,
        points: Range<usize>,
        each: usize,
        panel: Region,
    ) -> Result<()> {
        let Some(function) = &self.code.points[kernel as usize] else { return Ok(()) };
        let args = [
            self.address(Region::Ports),
            points.start as u64,
            points.len() as u64,
            each as u64,
            round.batches.start as u64,
            self.address(Region::Params),
            self.address(panel),
            self.address(Region::States),
            (self.sizes.chunking.splits * self.pass.schedule.spread()) as u64,
            self.sizes.split_slots as u64,
            self.address(Region::Scratch),
        ];
        Ok(function.launch(
            points.len().div_ceil(POINT_THREADS).min(self.sizes.point_blocks),
            POINT_THREADS,
            &args,
        )?)
    }

    fn visit_pairs(&self, round: &Round<'_>, window: &Range<usize>, list: &mut List) -> Result<()> {
        for band in round.bands {
            for split in 0..self.sizes.chunking.splits {
                let mut is_listed = false;
                for interval in round.share(band, window, split) {
                    if list.intervals.len() == self.sizes.intervals {
                        self.launch(list)?;
                        is_listed = false;
                    }
                    if !std::mem::replace(&mut is_listed, true) {
                        let params = (band.batch - round.batches.start) * self.pass.panels.params;
                        let (first, state) = (
                            list.intervals.len(),
                            split * self.pass.schedule.spread() * self.sizes.split_slots,
                        );
                        let mut item = [
                            band.lane,
                            band.rows.len(),
                            params,
                            state,
                            first,
                            first,
                            band.batch,
                            band.rows.start,
                            0,
                        ]
                        .map(|word| word as i64);
                        item[8] = round.shift(band, window) as i64;
                        list.items.push(item);
                    }
                    list.items.last_mut().expect("the band is listed")[5] += 1;
                    list.intervals.push([interval.start as i64, interval.end as i64]);
                    list.pairs += (band.rows.len() * interval.len()) as u64;
                }
            }
        }
        self.launch(list)
    }

    /// Launches the list, and empties it.
    fn launch(&self, list: &mut List) -> Result<()> {
        let (monitor, variant) = (self.job.monitor, self.sizes.variant);
        let Some(function) = self.code.pairs[variant as usize].as_ref().filter(|_| !list.items.is_empty())
        else {
            return Ok(());
        };
        debug_assert!(list.items.len() <= self.sizes.items);
        self.buffer.upload(self.offset(Region::Items), &list.items)?;
        self.buffer.upload(self.offset(Region::Intervals), &list.intervals)?;
        let [ports, items, intervals, params, rows, columns, states, scratch] = {
            use Region::*;
            [Ports, Items, Intervals, Params, Rows, Columns, States, Scratch]
                .map(|region| self.address(region))
        };
        let args = [
            ports,
            items,
            list.items.len() as u64,
            intervals,
            params,
            rows,
            columns,
            states,
            scratch,
            self.sizes.split_slots as u64,
        ];
        function.launch(list.items.len().min(self.sizes.pair_blocks), variant.threads(), &args)?;
        monitor.add_launch();
        monitor.add_pairs(self.pass.rows.map_or(0, |_| list.pairs));
        list.items.clear();
        list.intervals.clear();
        list.pairs = 0;
        if monitor.is_watched() {
            self.buffer.gpu().synchronize()?;
            monitor.report();
        }
        monitor.check()
    }
}
