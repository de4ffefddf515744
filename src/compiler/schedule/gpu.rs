//! What fits in the registers of a GPU thread.

use super::{Costs, Machine, Products};
use crate::compiler::ir::Dialect;

/// A warp keeps its rows' side of products of this many slots in registers, and of up to twice as many if they fit.
const HELD_SLOTS: usize = 128;

/// Shared memory for the arrays of pairs of a short row tile, and the most columns that it takes.
const STAGED_BYTES: usize = 20 << 10;
const STAGED_COLUMNS: usize = 64;

/// The columns whose streamed products a thread and its three neighbours hold, at most and at least.
const STREAMED_COLUMNS: usize = 64;
const SMALLEST_PIECE: usize = 16;

/// The registers of a GPU thread that its rows may hold from column to column, of 255.
const GPU_HELD_WORDS: usize = 160;
/// The same beside products on tensor cores, with their operands. Those need fewer registers for anything else.
const TENSOR_HELD_WORDS: usize = 204;

impl Machine {
    /// Whether a kernel should try to keep this many wide sums in registers. A GPU would be bound by its memory
    /// otherwise, while a CPU gives them a loop.
    pub fn may_hold(self, sums: usize) -> bool {
        self.dialect() == Dialect::Gpu && (1..=GPU_HELD_WORDS).contains(&sums)
    }
}

impl Costs {
    /// The registers that a GPU thread needs for each row.
    fn row_words(self) -> usize {
        self.row_words_with(self.piece().unwrap_or(SMALLEST_PIECE))
    }

    /// The limits leave room for the smallest piece. A larger one takes its totals, and as much again for operands.
    fn row_words_with(self, piece: usize) -> usize {
        let operands = if self.holds_operands() { self.tensor_slots / 4 } else { 0 };
        self.held * self.words
            + self.tensor_sums
            + operands
            + self.streamed_products * (piece - SMALLEST_PIECE) / 2
    }

    pub(super) fn holds_operands(self) -> bool {
        let fits = 2 * (self.held + self.tensor_sums + self.tensor_slots / 4) <= TENSOR_HELD_WORDS + 8;
        self.tensor_slots <= HELD_SLOTS && self.tensor_sums == 0
            || self.tensor_slots <= 2 * HELD_SLOTS && fits
    }

    /// A power of two.
    pub(super) fn staged_columns(self) -> Option<usize> {
        let (rows, fewest) = if self.has_tensor_products() { (32, SMALLEST_PIECE) } else { (64, 1) };
        let fit = STAGED_BYTES.checked_div(rows * self.staged_components * 4 * self.words)?;
        (fit >= fewest).then(|| STAGED_COLUMNS.min(1 << fit.ilog2()))
    }

    /// The most columns that streamed products take at once. Holding wide sums is worth more than a long piece.
    pub(super) fn piece(self) -> Option<usize> {
        let longest = STREAMED_COLUMNS.checked_div(self.streamed_products)?;
        let fits = |&piece: &usize| piece <= longest && 2 * self.row_words_with(piece) <= TENSOR_HELD_WORDS;
        Some([STREAMED_COLUMNS, STREAMED_COLUMNS / 2].into_iter().find(fits).unwrap_or(SMALLEST_PIECE))
    }

    /// The rows and columns of a thread's tile, and the most code for it.
    pub(super) fn tensor_tile(self) -> (usize, usize, usize) {
        // A warp holds its rows' operands if they are short. Otherwise it reads them again for more columns.
        let (most_for_four_rows, columns) = match self {
            // Each group ends with an addition for every sum, and has one chain of products for each 8 columns.
            Self { tensor_sums: 1..=16, tensor_slots: ..=HELD_SLOTS, .. } if self.row_words() > 32 => (32, 8),
            Self { tensor_sums: 1.., .. } => (32, 4),
            _ if !self.holds_operands() => (20, 8),
            Self { loop_operations: 1.., tensor_slots: 0, .. } => (36, 8),
            Self { loop_operations: 1.., .. } => (0, 8),
            _ => (45, 4),
        };
        let columns = self.piece().map_or(columns, |piece| columns.min(piece / 4));
        (if self.row_words() <= most_for_four_rows { 4 } else { 2 }, columns, 1200)
    }

    /// The same without tensor cores.
    pub(super) fn gpu_tile(self, products: Products) -> (usize, usize, usize) {
        let rows = |each: usize, most| [4, 2].into_iter().find(|rows| rows * each <= most).unwrap_or(1);
        match (self, products) {
            (Self { held_sums: 1.., .. }, Products::None) => {
                (rows(self.row_words(), GPU_HELD_WORDS), 4, 1200)
            }
            (Self { held_sums: 1.., .. }, _) => {
                (rows(self.row_words(), GPU_HELD_WORDS - 16 * self.words), 8, 1200)
            }
            // Sums in memory are read and written once for each group of columns.
            (Self { stored_sums: 1.., words: 1, .. }, _) => (2, 32, 2400),
            (Self { branches: true, ranks: false, .. }, Products::None) => (rows(self.held, 96), 16, 1200),
            _ => (rows(self.held, 96), 8, 1200),
        }
    }

    pub fn fit_a_gpu_thread(self) -> bool {
        match self.has_tensor_products() {
            false => self.row_words() <= GPU_HELD_WORDS,
            true => 2 * self.row_words() <= TENSOR_HELD_WORDS,
        }
    }
}
