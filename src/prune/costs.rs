//! A model of time, in nanoseconds of one core. It counts and never measures, so that a job is always pruned in the
//! same way, and gives the same bits.

use crate::compiler::interval::IntervalTape;
use crate::compiler::interval::tape::Side;
use crate::compiler::lower::KernelIr;
use crate::exec::Speed;
use crate::spatial::GRAIN;

/// A term that enters a top-k holds up all the lanes beside it.
const ENTRY_OPERATIONS: f64 = 2000.0;
const LAUNCH: f64 = 5000.0;

/// How fast an engine is on a kernel, and the smallest tiles that it works well on.
#[derive(Clone, Copy, Debug)]
pub struct Rates {
    pub pair: f64,
    /// For each run of columns in a row tile.
    pub run: f64,
    /// For each term that enters a top-k.
    entry: f64,
    pub height: usize,
    pub tile: usize,
    operation: f64,
    /// Whether the rows and the columns are wholly on a GPU, which then orders them.
    on_device: [bool; 2],
}

impl Rates {
    pub fn new(
        kernel: &KernelIr,
        Speed { operation, interval, tile: [height, tile] }: Speed,
        on_device: [bool; 2],
    ) -> Self {
        let (pair, entry) = (kernel.cost as f64 * operation, ENTRY_OPERATIONS * operation);
        Self { pair, run: interval, entry, height: height.max(GRAIN), tile, operation, on_device }
    }

    /// Of ordering one side's points, bounding them, and gathering them in that order.
    pub fn ordering(self, tape: &IntervalTape, side: Side, points: usize) -> f64 {
        let (levels, inputs) = ((points / GRAIN).max(1).ilog2() as usize, tape.inputs(side).len());
        if !self.on_device[usize::from(side == Side::Columns)] {
            return points as f64 * (20 + 6 * levels + 4 * inputs) as f64;
        }
        // Each level is a bitonic sort, whose longest steps are launches of their own.
        let (operations, launches) =
            (10 * (levels + 4).pow(3), 10 + 3 * levels + levels.saturating_sub(5).pow(3) / 6);
        points as f64 * (operations as f64 * self.operation + inputs as f64) + launches as f64 * LAUNCH
    }

    /// Of visiting all the pairs of a block row. In a random order, about K·ln(M/K) terms of a row enter its top-k.
    pub fn dense(self, tape: &IntervalTape, rows: usize, columns: usize) -> f64 {
        let count = tape.largest_k();
        let entries = count * columns.checked_div(count).unwrap_or(0).max(1).ilog2() as usize * 2 / 3;
        rows as f64 * (self.pair * columns as f64 + self.entry * entries as f64)
    }
}

/// What a traversal has done.
#[derive(Clone, Copy, Debug, Default)]
pub struct Effort {
    pub evaluations: usize,
    pub reads: usize,
    pub candidates: usize,
}

impl Effort {
    pub fn time(self, tape: &IntervalTape) -> f64 {
        let loads = tape.inputs(Side::Columns).len();
        let evaluation = 40 + 6 * tape.steps.work() + 4 * loads + 10 * tape.criteria.len();
        (self.evaluations * evaluation + self.reads * 2 + self.candidates * 12) as f64
    }

    /// About the least that one row tile takes.
    pub fn least(tape: &IntervalTape, height: usize) -> Self {
        let reads = height * tape.inputs(Side::Rows).len();
        Self { evaluations: 8 + 8 * tape.top_k_count(), reads, candidates: 8 }
    }
}
