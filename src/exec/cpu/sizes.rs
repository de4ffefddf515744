//! Chooses the pieces of a CPU kernel, and with them the size of every buffer.

use super::KernelCode;
use super::by_columns::{self, Splits};
use super::frame::{LANES, MAX_GROUPS, TILE};
use super::interpreter::register_bytes;
use crate::compiler::lower::KernelIr;
use crate::exec::arena::padded;
use crate::exec::{BlockCsr, Chunking, Level, Limits, Workload, even};

/// A multiple of every register tile's height.
const NATIVE_ROW_TILE: usize = 192;
/// A row tile's rows stay in the second-level cache while the columns go by.
const ROW_TILE_BYTES: usize = 512 << 10;
/// Enough tasks for a large machine. It is fixed, so that results do not depend on the number of threads.
const TASKS: usize = 256;
/// A top-k makes most of its insertions again in each split. Where its results allow, it has this many tasks for
/// each thread.
const TOP_K_TASKS: usize = 8;
/// And it shortens its row tiles, down to this, before it splits them.
const TOP_K_ROW_TILE: usize = 32;
const SPLIT_COLUMNS: usize = 1024;
/// The bytes of a row panel and of a column panel, each. Repacking then costs next to nothing.
const PANEL_BYTES: usize = 16 << 20;
/// Wide rows and columns get more, up to this, to keep enough of them in a row panel or a column panel.
const WIDE_PANEL_BYTES: usize = 128 << 20;
/// Where all rows meet all columns, a row panel with a row tile for each task and a column panel of this many are enough for that.
const DENSE_COLUMN_PANEL: usize = 1 << 16;
/// What a thread works through at a time stays in its own cache.
const BUFFER_BYTES: usize = 128 << 10;
/// A column panel with this much work is worth a meeting of the threads.
const COLUMN_PANEL_OPERATIONS: usize = 1 << 28;
/// Slots in a packed row, beyond which it counts as wide.
const WIDE_ROW: usize = 32;
/// A budget halves the panels this often before it touches those buffers, whose size matters more to the speed.
const PANELS_FIRST: u32 = 4;
/// The work of one call of a pair function, in operations: a few milliseconds, so that a cancellation is soon seen.
const CALL_OPERATIONS: usize = 1 << 27;
/// Below this many operations, waking another thread costs more than it saves.
const THREAD_OPERATIONS: usize = 1 << 19;

#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub chunking: Chunking,
    pub workers: usize,
    /// Lanes in one call of a point function.
    pub points: usize,
    /// Columns in one call of the pair function.
    pub columns: usize,
    pub by_columns: Splits,
    /// Slots of the parameters, the rows, the states, the columns, and the part with lanes over columns.
    pub panels: [usize; 5],
    /// Slots of a worker's input, output and scratch memory.
    pub buffers: [usize; 3],
    pub register_bytes: usize,
    pub arena_bytes: usize,
}

impl Sizes {
    pub fn new(
        (kernel, csr, merges): (&KernelIr, &BlockCsr, bool),
        code: &KernelCode,
        work: &Workload<'_>,
        Level { shrink, row_bytes, workers, .. }: Level,
    ) -> Self {
        let (geometry, real) = (&work.problem.geometry, work.program.dtype.bytes());
        let tasks = match kernel {
            KernelIr { only_ranks: true, .. } if work.threads == 1 => 1,
            KernelIr { only_ranks: true, .. } => (TOP_K_TASKS * work.threads).min(TASKS),
            KernelIr { ranks: true, .. } => TASKS / 8,
            _ => TASKS,
        };
        let (panels, pairs) = (kernel.panels, &code.pairs);
        let slots = |bytes: usize| (bytes >> shrink.saturating_sub(PANELS_FIRST)) / real;
        let is_dense = geometry.batches() == 1 && csr.is_dense(geometry.len(kernel.columns));
        let panel = |each: usize, [least, enough]: [usize; 2]| {
            let bytes = |points: usize| (each * real).saturating_mul(points);
            let usual = if is_dense { bytes(enough).min(PANEL_BYTES) } else { PANEL_BYTES };
            (bytes(least).clamp(usual, WIDE_PANEL_BYTES) >> shrink) / real
        };
        let lanes_within =
            |slots: usize, each: usize, most: usize| (slots / each.max(1) / LANES * LANES).clamp(LANES, most);

        let tallest = match (kernel.support, &code.library) {
            (Some(_), _) => LANES,
            (None, Some(_)) => {
                let tile = kernel.schedule.rows * code.level.vector_bytes() / real;
                let in_task =
                    if kernel.ranks { geometry.points(kernel.rows) / tasks } else { NATIVE_ROW_TILE };
                let fits = |&row_tile: &usize| {
                    row_tile <= in_task.max(TOP_K_ROW_TILE) && row_tile * panels.rows * real <= ROW_TILE_BYTES
                };
                let mut row_tiles = (1..=NATIVE_ROW_TILE / LANES)
                    .map(|groups| groups * LANES)
                    .filter(|row_tile| row_tile % tile == 0);
                row_tiles.clone().rfind(fits).or_else(|| row_tiles.next()).unwrap_or(NATIVE_ROW_TILE)
            }
            (None, None) => MAX_GROUPS * LANES,
        };
        let ports = pairs.input_slots() + pairs.output_slots();
        let row_tile = lanes_within(
            slots(32 * BUFFER_BYTES),
            panels.rows + panels.state + pairs.scratch + ports,
            tallest,
        );
        let mut limits = Limits {
            row_tile,
            alignment: LANES,
            tasks,
            split_columns: (SPLIT_COLUMNS * 32 / kernel.cost.max(32)).max(TILE),
            splits: None,
            split_unit: 8,
            row_slots: panel(panels.rows + panels.state + 1, [4096, TASKS * NATIVE_ROW_TILE]),
            column_slots: panel(panels.columns.max(1), [1024, DENSE_COLUMN_PANEL]),
        };
        let columns = kernel.columns.map_or(0, |axis| geometry.len(Some(axis)));
        let rows = geometry.len(kernel.rows);
        // Every row panel packs the columns again, so wide rows get what a budget leaves, and short column panels.
        let row_bytes = row_bytes.filter(|_| is_dense && panels.rows > WIDE_ROW);
        if let Some(bytes) = row_bytes {
            limits.row_slots = limits.row_slots.max(bytes / real);
            let lanes = rows.min(limits.row_slots / (panels.rows + panels.state + 1)).max(1);
            let column_panel =
                (COLUMN_PANEL_OPERATIONS / lanes / kernel.cost.max(1)).max(4 * TILE).next_multiple_of(TILE);
            limits.column_slots = limits.column_slots.min(column_panel.saturating_mul(panels.columns.max(1)));
        }
        // Compiled code is worth a few idle lanes.
        let few_rows =
            if code.library.is_some() { (code.level.vector_bytes() / real / 4).max(1) } else { LANES };
        let is_by_columns =
            code.by_columns.is_some() && shrink <= PANELS_FIRST && rows <= few_rows && csr.is_dense(columns);
        let by_columns = if is_by_columns { Splits::of(columns) } else { Splits::default() };
        let rest = (by_columns.columns > 0).then(|| BlockCsr::dense(rows, by_columns.columns..columns));
        let mut chunking = Chunking::new(rest.as_ref().unwrap_or(csr), geometry, columns, panels, limits);
        if by_columns.columns > 0 {
            chunking.column_panel = by_columns::CHUNK;
        }

        let row_tile = chunking.row_tile;
        if row_bytes.is_some() {
            chunking.lanes = even(rows, chunking.lanes).next_multiple_of(row_tile).min(chunking.lanes);
        }
        // Each call sweeps the state, so a wide one is worth a buffer of its size.
        let fit = (slots(BUFFER_BYTES.max(row_tile * panels.state * real)) / (row_tile * ports).max(1))
            .min((slots(BUFFER_BYTES) / panels.columns.max(1)).max(TILE));
        let fit = fit.min(CALL_OPERATIONS / row_tile / kernel.cost).min(columns).max(1);
        let call_columns = if fit < TILE || fit == columns { fit } else { fit / TILE * TILE };

        let point_tapes = code.points.each_ref().map(|points| &points.tape);
        let widest = |slots: fn(&super::Tape) -> usize| point_tapes.into_iter().map(slots).max().unwrap_or(0);
        let point_slots = [
            widest(|tape| tape.input_slots()),
            widest(|tape| tape.output_slots()).max(panels.params).max(panels.columns),
            widest(|tape| tape.scratch),
        ];
        let most_points = row_tile.max(columns.min(MAX_GROUPS * LANES).next_multiple_of(LANES));
        // Wide points that are interpreted get more memory: with few lanes in a call, the time would go to dispatching.
        let within = |bytes, most| lanes_within(slots(bytes), point_slots.iter().sum(), most);
        let least = if code.points.iter().any(|points| points.is_compiled) { LANES } else { 4 * LANES };
        let points = within(BUFFER_BYTES, most_points).max(within(16 * BUFFER_BYTES, most_points.min(least)));
        let other_state = if merges { panels.state } else { 0 };
        let pair_slots = [
            other_state.max(call_columns * pairs.input_slots()),
            call_columns * pairs.output_slots(),
            pairs.scratch,
        ];

        let by_column_slots = if by_columns.columns > 0 {
            [0, by_columns::CHUNK * panels.columns, by_columns::WIDTH * pairs.scratch]
        } else {
            [0; 3]
        };

        let tapes = point_tapes
            .into_iter()
            .chain([&code.start, &code.merge])
            .chain(code.by_columns.as_ref().filter(|_| by_columns.columns > 0))
            .chain(code.library.is_none().then_some(pairs));
        let for_each_point = 32 * (1 + point_slots[0] + point_slots[1]);
        let operations = (csr.pairs(geometry.batches()) as usize).saturating_mul(kernel.cost).saturating_add(
            (geometry.points(kernel.rows) + geometry.batches() * columns).saturating_mul(for_each_point),
        );
        let workers = (operations / THREAD_OPERATIONS).clamp(1, workers);
        let panels = [
            chunking.batches * panels.params,
            chunking.lanes * panels.rows,
            chunking.lanes * panels.state * chunking.splits,
            chunking.column_panel * panels.columns,
            by_columns.slots(rows, panels),
        ];
        let buffers = [0, 1, 2]
            .map(|k| (points * point_slots[k]).max(row_tile * pair_slots[k]).max(by_column_slots[k]));
        let register_bytes = tapes.map(|tape| register_bytes(tape, real)).max().unwrap_or(0);
        let sum = |slots: &[usize]| slots.iter().map(|slots| padded(slots * real)).sum::<usize>();
        let arena_bytes = sum(&panels) + workers * (sum(&buffers) + padded(register_bytes));
        let columns = call_columns;
        Self { chunking, workers, points, by_columns, columns, panels, buffers, register_bytes, arena_bytes }
    }

    /// The same memory, for a part of the block CSR that it was chosen for.
    pub fn for_part(mut self, csr: &BlockCsr, columns: usize) -> Self {
        if self.by_columns.columns > 0 && !csr.is_dense(columns) {
            self.by_columns = Splits::default();
        }
        if csr.is_permuted {
            self.chunking.splits = 1;
        }
        self
    }
}
