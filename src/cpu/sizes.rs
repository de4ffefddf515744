//! Chooses the pieces of a CPU pass, and with them the size of every buffer.

use super::PassCode;
use super::across::{self, Share};
use super::frame::{LANES, MAX_GROUPS, TILE};
use super::interpreter::register_bytes;
use super::workspace::padded;
use crate::lower::Pass;
use crate::run::{Band, Chunking, Geometry, Limits, Pattern};

/// A multiple of every register tile's height.
const NATIVE_BAND: usize = 192;
/// Enough tasks for a large machine. It is fixed, so that results do not depend on the number of threads.
const TASKS: usize = 256;
const SPLIT_COLUMNS: usize = 1024;
/// The panels of a round and of a window, each. Repacking then costs next to nothing.
const PANEL_BYTES: usize = 16 << 20;
/// Wide rows and columns get more, up to this, to keep enough of them in a round or a window.
const WIDE_PANEL_BYTES: usize = 128 << 20;
/// What a thread works through at a time stays in its own cache.
const BUFFER_BYTES: usize = 128 << 10;
/// The work of one call of a pair body, in operations: a few milliseconds, so that a cancellation is soon seen.
const CALL_OPERATIONS: usize = 1 << 27;
/// Below this many operations, waking another thread costs more than it saves.
const THREAD_OPERATIONS: usize = 1 << 19;

#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub chunking: Chunking,
    pub workers: usize,
    /// Lanes in one call of a point body.
    pub points: usize,
    /// Columns in one call of the pair body.
    pub columns: usize,
    pub across: Share,
    /// Slots of the parameters, the rows, the states, the columns, and the share with lanes over columns.
    pub panels: [usize; 5],
    /// Slots of a worker's input, output and scratch memory.
    pub buffers: [usize; 3],
    pub register_bytes: usize,
}

impl Sizes {
    pub fn choose<T>(
        pass: &Pass,
        code: &PassCode,
        pattern: &Pattern,
        geometry: &Geometry,
        threads: usize,
        budget: Option<usize>,
    ) -> Self {
        let sizes = |threads, shrink| Self::new::<T>(pass, code, pattern, geometry, threads, shrink);
        let Some(budget) = budget else { return sizes(threads, 0) };
        // The pieces are chosen for one thread, and the threads for those pieces: results must not depend on threads.
        let fits = |sizes: &Self, budget| sizes.bytes::<T>() <= budget;
        let most = WIDE_PANEL_BYTES.ilog2();
        let shrink = (0..most).find(|&shrink| fits(&sizes(1, shrink), budget / 2)).unwrap_or(most);
        (2..=threads)
            .rev()
            .map(|threads| sizes(threads, shrink))
            .find(|sizes| fits(sizes, budget))
            .unwrap_or_else(|| sizes(1, shrink))
    }

    /// Every allowance is halved `shrink` times.
    fn new<T>(
        pass: &Pass,
        code: &PassCode,
        pattern: &Pattern,
        geometry: &Geometry,
        threads: usize,
        shrink: u32,
    ) -> Self {
        let (panels, pairs) = (pass.panels, &code.pairs);
        let slots = |bytes: usize| (bytes >> shrink) / size_of::<T>();
        let panel =
            |wanted: usize| slots(wanted.saturating_mul(size_of::<T>()).clamp(PANEL_BYTES, WIDE_PANEL_BYTES));
        let lanes_within =
            |room: usize, each: usize, most: usize| (room / each.max(1) / LANES * LANES).clamp(LANES, most);

        let tallest = match (pass.support, &code.kernel) {
            (Some(_), _) => LANES,
            (None, Some(_)) => NATIVE_BAND,
            (None, None) => MAX_GROUPS * LANES,
        };
        let ports = pairs.input_slots() + pairs.output_slots();
        let band = lanes_within(
            slots(32 * BUFFER_BYTES),
            panels.rows + panels.state + pairs.scratch + ports,
            tallest,
        );
        let limits = Limits {
            band,
            alignment: LANES,
            tasks: if pass.ranks { TASKS / 8 } else { TASKS },
            split_columns: (SPLIT_COLUMNS * 32 / pass.cost.max(32)).max(TILE),
            row_slots: panel((panels.rows + panels.state) * 4096),
            column_slots: panel(panels.columns * 1024),
        };
        let columns = pass.columns.map_or(0, |axis| geometry.len(Some(axis)));
        let rows = geometry.len(pass.rows);
        // Compiled code is worth a few idle lanes.
        let few_rows = if code.kernel.is_some() {
            (code.level.vector_bytes() / size_of::<T>() / 4).max(1)
        } else {
            LANES
        };
        let goes_across =
            code.across.is_some() && shrink == 0 && rows <= few_rows && pattern.is_dense(columns);
        let across = if goes_across { Share::of(columns) } else { Share::default() };
        let rest = (across.columns > 0).then(|| Pattern::dense(rows, across.columns..columns));
        let mut chunking = Chunking::new(rest.as_ref().unwrap_or(pattern), geometry, columns, panels, limits);
        if across.columns > 0 {
            chunking.window = across::CHUNK;
        }

        let band = chunking.band;
        let fit = (slots(BUFFER_BYTES) / (band * ports).max(1))
            .min((slots(BUFFER_BYTES) / panels.columns.max(1)).max(TILE));
        let fit = fit.min(CALL_OPERATIONS / band / pass.cost).min(columns).max(1);
        let call_columns = if fit < TILE || fit == columns { fit } else { fit / TILE * TILE };

        let point_tapes = [&code.once, &code.pack_rows, &code.pack_columns, &code.finish];
        let widest = |slots: fn(&super::Tape) -> usize| point_tapes.into_iter().map(slots).max().unwrap_or(0);
        let point_slots = [
            widest(|tape| tape.input_slots()),
            code.finish.output_slots().max(panels.params).max(panels.columns),
            widest(|tape| tape.scratch),
        ];
        let most_points = band.max(columns.min(MAX_GROUPS * LANES).next_multiple_of(LANES));
        // Wide points get more room: with few lanes in a call, the interpreter would spend its time dispatching.
        let within = |bytes, most| lanes_within(slots(bytes), point_slots.iter().sum(), most);
        let points =
            within(BUFFER_BYTES, most_points).max(within(16 * BUFFER_BYTES, most_points.min(4 * LANES)));
        let pair_slots =
            [call_columns * pairs.input_slots(), call_columns * pairs.output_slots(), pairs.scratch];

        let across_slots = if across.columns > 0 {
            [0, across::CHUNK * panels.columns, across::WIDTH * pairs.scratch]
        } else {
            [0; 3]
        };

        let tapes = point_tapes
            .into_iter()
            .chain([&code.start, &code.merge])
            .chain(code.across.as_ref().filter(|_| across.columns > 0))
            .chain(code.kernel.is_none().then_some(pairs));
        let for_each_point = 32 * (1 + point_slots[0] + point_slots[1]);
        let operations =
            (pattern.pairs(geometry.batches()) as usize).saturating_mul(pass.cost).saturating_add(
                (geometry.points(pass.rows) + geometry.batches() * columns).saturating_mul(for_each_point),
            );
        Self {
            chunking,
            workers: (operations / THREAD_OPERATIONS).clamp(1, threads),
            points,
            across,
            columns: call_columns,
            panels: [
                chunking.batches * panels.params,
                chunking.lanes * panels.rows,
                chunking.lanes * panels.state * chunking.splits,
                chunking.window * panels.columns,
                across.slots(rows, panels),
            ],
            buffers: std::array::from_fn(|k| {
                (points * point_slots[k]).max(band * pair_slots[k]).max(across_slots[k])
            }),
            register_bytes: tapes.map(register_bytes::<T>).max().unwrap_or(0),
        }
    }

    pub fn bytes<T>(&self) -> usize {
        let sum = |slots: &[usize]| slots.iter().map(|slots| padded(slots * size_of::<T>())).sum::<usize>();
        sum(&self.panels)
            + self.workers * (sum(&self.buffers) + padded(self.register_bytes))
            + self.chunking.bands * size_of::<Band>()
    }
}
