//! Who has touched each piece of shared memory, which reveals races and reads of unwritten memory.

use std::ops::Range;

use super::lanes::{Mask, WARP};
use crate::memory::AccessKind;
use crate::{Fault, FaultKind};

/// The latest accesses of one kind to one cell.
#[derive(Clone, Copy, Default)]
struct Accessors {
    time: u64,
    lanes: Mask,
    warp: u8,
    /// A different warp that also made one since the last barrier.
    other_warp: Option<u8>,
}

#[derive(Clone, Copy, Default)]
struct Cell {
    reads: Accessors,
    writes: Accessors,
    atomics: Accessors,
}

/// The time advances at each synchronisation, so that the cells never need clearing.
#[derive(Default)]
struct Clock {
    now: u64,
    block_start: u64,
    last_barrier: u64,
    last_warp_sync: [u64; WARP],
}

impl Clock {
    /// A warp whose earlier access nothing orders before one by `lanes` of `warp`.
    #[inline]
    fn unordered(&self, earlier: &Accessors, warp: u8, lanes: Mask) -> Option<u8> {
        if earlier.time < self.last_barrier {
            return None;
        }
        let same_thread = earlier.lanes == lanes && lanes.is_power_of_two();
        let ordered = earlier.warp == warp && (same_thread || self.warp_synced_since(earlier));
        if ordered { earlier.other_warp } else { Some(earlier.warp) }
    }

    #[inline]
    fn warp_synced_since(&self, earlier: &Accessors) -> bool {
        earlier.time < self.last_warp_sync[usize::from(earlier.warp) % WARP]
    }

    #[inline]
    fn record(&self, accessors: &mut Accessors, warp: u8, lanes: Mask) {
        let mut latest = Accessors { time: self.now, lanes, warp, other_warp: None };
        if accessors.time >= self.last_barrier {
            latest.other_warp =
                if accessors.warp == warp { accessors.other_warp } else { Some(accessors.warp) };
            if accessors.warp == warp && !self.warp_synced_since(accessors) {
                latest.lanes |= accessors.lanes;
            }
        }
        *accessors = latest;
    }
}

pub struct History {
    cells: Vec<Cell>,
    cell_shift: u32,
    clock: Clock,
}

impl History {
    /// No access may be narrower than `cell_bytes`, a power of two.
    pub fn new(bytes: usize, cell_bytes: usize) -> Self {
        let cells = vec![Cell::default(); bytes.div_ceil(cell_bytes)];
        Self { cells, cell_shift: cell_bytes.ilog2(), clock: Clock::default() }
    }

    pub fn start_block(&mut self) {
        self.barrier();
        self.clock.block_start = self.clock.now;
    }

    pub fn barrier(&mut self) {
        self.clock.now += 1;
        self.clock.last_barrier = self.clock.now;
    }

    pub fn warp_sync(&mut self, warp: usize) {
        self.clock.now += 1;
        self.clock.last_warp_sync[warp] = self.clock.now;
    }

    #[inline]
    pub fn access(
        &mut self,
        bytes: &Range<usize>,
        kind: AccessKind,
        warp: usize,
        lanes: Mask,
    ) -> Result<(), Fault> {
        let (clock, warp) = (&self.clock, warp as u8);
        let check = |earlier: &Accessors, verb| match clock.unordered(earlier, warp, lanes) {
            Some(rival) => Err(race(kind, bytes, rival, verb)),
            None => Ok(()),
        };
        for cell in &mut self.cells[bytes.start >> self.cell_shift..bytes.end >> self.cell_shift] {
            check(&cell.writes, "wrote")?;
            if kind != AccessKind::Read {
                check(&cell.reads, "read")?;
            }
            if kind != AccessKind::Atomic {
                check(&cell.atomics, "updated")?;
            }
            if kind != AccessKind::Write && cell.writes.time < clock.block_start {
                return Err(FaultKind::Unwritten.because(describe(kind, bytes)));
            }
            let accessors = match kind {
                AccessKind::Read => &mut cell.reads,
                AccessKind::Write => &mut cell.writes,
                AccessKind::Atomic => &mut cell.atomics,
            };
            clock.record(accessors, warp, lanes);
        }
        Ok(())
    }
}

#[cold]
fn describe(kind: AccessKind, bytes: &Range<usize>) -> String {
    format!("{} at offset {} of shared memory", kind.describe(bytes.len()), bytes.start)
}

#[cold]
fn race(kind: AccessKind, bytes: &Range<usize>, rival: u8, verb: &str) -> Fault {
    let access = describe(kind, bytes);
    FaultKind::Race
        .because(format!("{access}, which another thread (of warp {rival}) {verb} with no barrier between"))
}
