//! Lists, on a GPU, the pairs that the indices of a top-k select.
//!
//! They are sorted by row. Each thread then adds up its own row's terms in order, so a scatter-add needs no atomics.

use keopsc_runtime::cuda::{Function, Module};

use super::sort::Sorter;
use crate::base::{Axis, Result};
use crate::compiler::lower::{KernelIr, Program};
use crate::exec::{BlockCsr, Geometry};

const THREADS: usize = 256;

/// The entry points of `selected.h` and `sort.h`.
pub struct SelectionCode {
    list_pairs: Function,
    sorter: Sorter,
}

impl SelectionCode {
    pub fn new(module: &Module) -> std::result::Result<Self, keopsc_runtime::Error> {
        Ok(Self { list_pairs: module.function("list_pairs")?, sorter: Sorter::new(module)? })
    }
}

/// The sizes of a kernel's support.
#[derive(Clone, Copy, Debug)]
pub struct Selection {
    pub temporary: usize,
    /// The indices of each point that owns some, and its keys.
    dim: usize,
    padded: usize,
    owners_are_rows: bool,
    /// The points of a batch element.
    rows: usize,
    columns: usize,
    pub keys: usize,
}

impl Selection {
    pub fn of(program: &Program, kernel: &KernelIr, geometry: &Geometry) -> Option<Self> {
        let temporary = kernel.support?;
        let (indices, [rows, columns]) =
            (program.temporaries[temporary], [kernel.rows, kernel.columns].map(|axis| geometry.len(axis)));
        let (owner, dim) = (Some(indices.varies.axis().unwrap_or(Axis::I)), indices.port.dim);
        let owners_are_rows = kernel.rows == owner;
        // Rows that own their keys are in order already, and are sorted each by itself.
        let padded = if owners_are_rows { dim.next_power_of_two() } else { dim };
        let keys = geometry.points(owner).saturating_mul(padded);
        Some(Self { temporary, dim, padded, owners_are_rows, rows, columns, keys })
    }

    /// All the pairs. A thread searches the keys for those of its row and its columns.
    pub fn csr(self) -> BlockCsr {
        BlockCsr::dense(self.rows, 0..self.columns)
    }

    /// The most that are selected, as a fraction of all.
    pub fn density(self) -> f64 {
        (self.dim as f64 / if self.owners_are_rows { self.columns } else { self.rows } as f64).min(1.0)
    }

    /// Takes the addresses of the indices and of the keys.
    pub fn list(self, code: &SelectionCode, indices: u64, keys: u64) -> Result<()> {
        let [owners, others] =
            if self.owners_are_rows { [self.rows, self.columns] } else { [self.columns, self.rows] };
        let sizes = [self.keys, self.dim, self.padded, owners, others, self.owners_are_rows.into()];
        let args: [u64; 8] =
            std::array::from_fn(|k| [indices, keys].get(k).copied().unwrap_or_else(|| sizes[k - 2] as u64));
        code.list_pairs.launch(self.keys.div_ceil(THREADS), THREADS, &args)?;
        code.sorter.sort(
            keys,
            self.keys,
            if self.owners_are_rows { self.padded } else { self.keys.next_power_of_two() },
        )
    }
}
