//! How a pair function is tiled into registers. A schedule changes speed, and at most the rounding of sums.

mod costs;
mod gpu;

pub use costs::Costs;

use std::fmt;

use keopsc_runtime::cpu::{Cpu, Level, Tuning};

use crate::base::{Dtype, Precision};
use crate::compiler::graph::{Dot, GemmStrategy};
use crate::compiler::ir::Dialect;

/// What functions are written for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Machine {
    Interpreter,
    Native(Cpu),
    Gpu,
    TensorGpu,
}

impl Machine {
    pub fn for_gpu(architecture: u32) -> Self {
        if architecture >= 80 { Self::TensorGpu } else { Self::Gpu }
    }

    pub fn gemm_strategy(self, dtype: Dtype, precision: Precision) -> GemmStrategy {
        let (values, bounds) = match self {
            Self::TensorGpu if dtype == Dtype::F32 => {
                (Some(Dot::Tensor(precision)), Some(Dot::Tensor(Precision::Exact)))
            }
            Self::Native(Cpu { level: Level::X86V3 | Level::X86V4, tuning: Tuning::Zen }) => {
                (Some(Dot::Winograd), Some(Dot::Int16))
            }
            Self::Native(cpu) if cpu.level.is_x86() => (None, Some(Dot::Int16)),
            _ => (None, None),
        };
        let (sums, lists_pairs) =
            (matches!(values, Some(Dot::Tensor(_))).then_some(precision), self.dialect() == Dialect::Gpu);
        // The interpreter has so many lanes in step that one of them would nearly always need the exact term.
        GemmStrategy { values, uses_bounds: self != Self::Interpreter, bounds, sums, lists_pairs }
    }

    pub fn dialect(self) -> Dialect {
        if matches!(self, Self::Gpu | Self::TensorGpu) { Dialect::Gpu } else { Dialect::Cpu }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Schedule {
    /// Rows for each GPU thread, or vectors of rows on a CPU, in a tall row tile. A short row tile has one.
    pub rows: usize,
    /// Columns that are taken at once.
    pub columns: usize,
    pub products: Products,
    /// If a GPU streams its products, the most columns that it takes them for at once.
    pub piece: Option<usize>,
    /// Whether a warp keeps its rows' side of the products on tensor cores in registers.
    pub holds_operands: bool,
    /// If a GPU takes arrays of pairs through shared memory, the most columns of them that fit there.
    pub staged_columns: Option<usize>,
    /// How a CPU takes its special products.
    pub dot: Option<Dot>,
    pub sums: WideSums,
}

/// How many rows can share their columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowTiles {
    Any,
    /// Each row has a few columns of its own.
    Short,
    OneRow,
}

/// Where a GPU has the plain sums of a wide term, from one group of columns to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WideSums {
    None,
    Registers,
    Memory,
    TensorCores,
}

/// How compiled CPU code takes a tile in loops.
#[derive(Clone, Copy, Debug)]
pub struct FissionShape {
    /// Columns that are taken at once, outside the products.
    pub columns: usize,
    /// A sum of more components than this does not fit in the registers, and gets a loop of its own.
    pub held_sums: usize,
    /// The components that such a loop takes at once.
    pub summed: usize,
    /// How many components of the rows stay in the first-level cache.
    pub cached_components: usize,
    /// Whether the arguments of exponentials get a loop of their own, for want of registers.
    pub splits_chains: bool,
    /// Whether that loop ends before a root. One of 512 bits takes too long for the rest to hide it.
    pub splits_at_roots: bool,
    /// Whether a log-sum shortens its powers. It needs a fused multiply-add, and AVX-512 has little to gain.
    pub fuses_powers: bool,
}

/// How the wide parts of a pair are computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Products {
    None,
    Registers,
    TensorCores,
}

/// The part of the smallest first-level cache that the columns and the results leave to the rows.
const CACHED_ROW_BYTES: usize = 24 << 10;

fn registers(level: Level) -> usize {
    if matches!(level, Level::X86V4 | Level::Aarch64) { 32 } else { 16 }
}

impl Schedule {
    pub fn choose(machine: Machine, costs: Costs, row_tiles: RowTiles) -> Self {
        let has_short_row_tiles = row_tiles != RowTiles::Any;
        let products = match costs {
            _ if costs.has_tensor_products() => Products::TensorCores,
            Costs { loop_operations: 1.., .. } => Products::Registers,
            _ => Products::None,
        };
        let (rows, columns, code_budget) = match (machine, products) {
            // One row has no others to hide the latency of its loads.
            (Machine::Gpu | Machine::TensorGpu, _) if row_tiles == RowTiles::OneRow => (1, 16, 200),
            _ if has_short_row_tiles => (1, 1, 0),
            (Machine::Interpreter, _) => {
                (1, if products == Products::None && !costs.branches { 1 } else { 4 }, 2000)
            }
            (Machine::Native(Cpu { level, .. }), _) => {
                let has_32_registers = registers(level) == 32;
                match products {
                    // Eight independent chains hide the latency of each. Short row tiles suit pruning.
                    Products::None if costs.ranks => (1, 8, 600),
                    Products::None if has_32_registers => (4, 4, 1200),
                    // Two rows are better only where their values just fit in the registers, and those of four do not.
                    Products::None if !(5..=8).contains(&costs.held) && !costs.branches => (4, 2, 600),
                    Products::None => (2, 4, 600),
                    // A tile of sums fills the registers that the operands of a product leave free.
                    _ if has_32_registers => (4, 4, 1600),
                    _ => (if costs.loop_operations == 1 { 3 } else { 2 }, 4, 1600),
                }
            }
            (_, Products::TensorCores) => costs.tensor_tile(),
            _ => costs.gpu_tile(products),
        };
        // A load and a multiply-add for each held sum are what unrolling is for.
        let written = costs.written.saturating_sub(2 * costs.held_sums);
        let sums = match costs {
            Costs { tensor_sums: 1.., .. } => WideSums::TensorCores,
            Costs { held_sums: 1.., .. } => WideSums::Registers,
            Costs { stored_sums: 1.., .. } if machine.dialect() == Dialect::Gpu => WideSums::Memory,
            _ => WideSums::None,
        };
        let staged_columns =
            costs.staged_columns().filter(|_| machine.dialect() == Dialect::Gpu && !has_short_row_tiles);
        let (piece, holds_operands) = (costs.piece(), costs.holds_operands());
        let mut schedule =
            Self { rows, columns, products, piece, holds_operands, staged_columns, dot: costs.dot, sums };
        if let Some(staged) = staged_columns {
            // The memory bus is the limit, and short row tiles leave shared memory for more columns.
            (schedule.rows, schedule.columns) =
                (schedule.spread().min(2), columns.min(staged / schedule.spread()));
        }
        // Unrolling a large function gains nothing, and costs compile time.
        let smallest = if products == Products::TensorCores { 4 } else { 1 };
        while schedule.rows * schedule.columns * written > code_budget
            && schedule.rows * schedule.columns > smallest
        {
            // In compiled CPU code a product has a loop of its own, in which only the rows are shared with the rest.
            let keeps_rows = matches!((machine, products), (Machine::Native(_), Products::Registers));
            if schedule.columns >= schedule.rows || keeps_rows && schedule.columns > 1 {
                schedule.columns /= 2
            } else {
                schedule.rows = schedule.rows.div_ceil(2)
            }
        }
        schedule
    }

    pub fn shape(self, level: Level, costs: Costs) -> FissionShape {
        let pairs = if self.products == Products::None { registers(level) / 2 } else { 8 };
        FissionShape {
            columns: self.columns.min(pairs / self.rows),
            held_sums: registers(level) / 2 / self.rows,
            // Sixteen sums would leave no register for the terms.
            summed: if 4 * self.rows < registers(level) { 4 } else { 2 },
            cached_components: CACHED_ROW_BYTES / (self.rows * level.vector_bytes()),
            // The chains need about a dozen registers beside what the rows hold.
            splits_chains: registers(level) < (self.rows * costs.held + 12).max(32),
            splits_at_roots: registers(level) < 32,
            fuses_powers: matches!(level, Level::X86V3 | Level::Aarch64),
        }
    }

    /// How many GPU threads share a row, each taking its own columns.
    pub fn spread(self) -> usize {
        if self.products == Products::TensorCores { 4 } else { 1 }
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a register tile of {} by {} (rows by columns)", self.rows, self.columns)?;
        f.write_str(match self.products {
            Products::None => "",
            Products::Registers => ", which loops over components as a matrix product does",
            Products::TensorCores => ", with matrix products on tensor cores",
        })?;
        f.write_str(match self.dot {
            Some(Dot::Winograd) => ", by Winograd's identity",
            Some(Dot::Int16) => ", in 16 bits for a bound",
            _ => "",
        })?;
        f.write_str(match self.sums {
            WideSums::None => "",
            WideSums::Registers => ", and wide sums in registers",
            WideSums::TensorCores => ", and wide sums there too",
            WideSums::Memory => ", and wide sums in memory",
        })
    }
}
