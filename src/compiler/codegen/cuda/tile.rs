//! What a block of a pair entry point keeps in shared memory.

use crate::compiler::ir::Space;
use crate::compiler::lower::{KernelIr, is_staged_output};
use crate::compiler::schedule::Products;

/// The most terms in a plain partial sum.
pub const MOST_TERMS: usize = 256;
/// Tiles stay this small, so that several blocks fit on a multiprocessor.
const TILE_BYTES: usize = 36 << 10;
/// The same beside arrays of pairs.
const BYTES_BESIDE_PORTS: usize = 16 << 10;
/// Each of two buffers, and the most that one may take for the smallest tile. Every GPU with tensor cores gives a block 99 KiB.
const BUFFER_BYTES: usize = 24 << 10;
const LARGEST_BUFFER: usize = 99 << 9;
/// With fewer columns in a tile, barriers cost more than shared memory saves.
const SMALLEST_TILE: usize = 16;

/// Where the threads read the part of each column's record that all pairs need.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Buffering {
    /// In the column panel.
    None,
    Single,
    /// The next tile is on its way while one is used.
    Double,
}

#[derive(Clone, Copy)]
pub struct Tile {
    pub columns: usize,
    pub buffering: Buffering,
    /// The slots of one buffer.
    pub slots: usize,
}

impl Tile {
    pub fn of(kernel: &KernelIr) -> Self {
        let schedule = kernel.schedule;
        let most =
            [schedule.piece, schedule.staged_columns].into_iter().flatten().fold(MOST_TERMS, usize::min);
        let unit = SMALLEST_TILE.min(most).max(schedule.columns * schedule.spread());
        let bytes = kernel.hot_columns * kernel.pairs.function.dtype.bytes();
        let (buffering, budget) = match schedule.products {
            // Each thread has columns of its own.
            _ if kernel.support.is_some() => (Buffering::None, 0),
            Products::TensorCores if schedule.piece.is_none() => {
                let largest = if schedule.staged_columns.is_some() { TILE_BYTES } else { LARGEST_BUFFER };
                (Buffering::Double, (unit * bytes).clamp(BUFFER_BYTES, largest))
            }
            _ => (
                Buffering::Single,
                if schedule.staged_columns.is_some() { BYTES_BESIDE_PORTS } else { TILE_BYTES },
            ),
        };
        match budget.checked_div(bytes).unwrap_or(0).min(most) / unit * unit {
            0 => Self { columns: most, buffering: Buffering::None, slots: 0 },
            columns => Self { columns, buffering, slots: columns * kernel.hot_columns },
        }
    }

    /// The shared memory that a launch must give. Two buffers may take more than a kernel can declare.
    pub fn dynamic_bytes(self) -> usize {
        if self.buffering == Buffering::Double { 2 * self.slots * size_of::<f32>() } else { 0 }
    }
}

/// The arrays of pairs that go through shared memory, with their dimensions.
pub fn staged_ports(kernel: &KernelIr) -> impl Iterator<Item = (Space, usize)> {
    let function = &kernel.pairs.function;
    let inputs = (0..).zip(&function.inputs).map(|(number, port)| (Space::Input(number), port.dim));
    let outputs = (0..).zip(&function.outputs).map(|(number, port)| (Space::Output(number), port.dim));
    let outputs = outputs.filter(|&(_, dim)| is_staged_output(kernel.rows, dim));
    inputs.chain(outputs).filter(|_| kernel.schedule.staged_columns.is_some())
}
