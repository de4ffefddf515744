//! The sizes, the pairs and the arrays of one call.

use super::{BlockCsr, Bound, Geometry, Kept, Monitor, Order, Permutation, Settings};
use crate::base::Axis;
use crate::compiler::graph::Array;
use crate::compiler::lower::{KernelIr, Program};

/// The points in a sample.
const SAMPLE: usize = 64;

/// The sizes and the kept pairs of a job: all that planning needs to know.
pub struct Problem {
    pub geometry: Geometry,
    /// For each kernel, the pairs to visit. Where indices select them, it only stands in for the sizes.
    pub csrs: Vec<BlockCsr>,
    pub pruning: Settings,
}

impl Problem {
    pub fn new(program: &Program, geometry: Geometry, kept: &Kept, pruning: Settings) -> Self {
        let csr = |kernel: &KernelIr| match kernel.rows.zip(kernel.columns) {
            Some((rows, _)) if kernel.support.is_none() => kept.csr(&geometry, rows),
            _ if kernel.is_sample => BlockCsr::dense(1, 0..geometry.len(kernel.columns).min(SAMPLE)),
            _ if kernel.support.is_some() => BlockCsr::dense(geometry.len(kernel.rows), 0..0),
            _ => BlockCsr::dense(
                geometry.len(kernel.rows),
                0..kernel.columns.map_or(0, |axis| geometry.len(Some(axis))),
            ),
        };
        Self { csrs: program.kernels.iter().map(csr).collect(), geometry, pruning }
    }

    /// The pairs that a run visits, but for those that indices select.
    pub fn pairs(&self, program: &Program) -> u64 {
        let over_pairs = program.kernels.iter().zip(&self.csrs).filter(|(kernel, _)| kernel.rows.is_some());
        over_pairs.fold(0, |sum, (_, csr)| sum.saturating_add(csr.pairs(self.geometry.batches())))
    }

    /// The elements of a temporary.
    pub fn temporary_len(&self, program: &Program, number: usize) -> usize {
        let temporary = program.temporaries[number];
        self.geometry.points(temporary.varies.axis()).saturating_mul(temporary.port.dim)
    }

    pub fn temporary_bytes(&self, program: &Program) -> impl Iterator<Item = usize> {
        program.temporaries.iter().enumerate().map(|(number, temporary)| {
            self.temporary_len(program, number)
                .saturating_mul(program.dtype.bytes() * temporary.port.ty.slots(program.dtype))
        })
    }

    /// Host memory that the largest block CSR which indices select takes.
    pub fn selected_bytes(&self, program: &Program, is_on_host: &dyn Fn(usize) -> bool) -> usize {
        let selected = program.kernels.iter().filter_map(|kernel| {
            Some(BlockCsr::selected_bytes(
                self.temporary_len(program, kernel.support.filter(|&support| is_on_host(support))?),
                self.geometry.points(kernel.rows),
            ))
        });
        selected.max().unwrap_or(0)
    }

    /// The pairs of a kernel that the indices in a temporary select.
    pub fn select(
        &self,
        program: &Program,
        kernel: &KernelIr,
        number: usize,
        row_tile: usize,
        indices: impl Iterator<Item = i64>,
    ) -> BlockCsr {
        let temporary = program.temporaries[number];
        let owner = temporary.varies.axis().unwrap_or(Axis::I);
        let (dim, owners) = (temporary.port.dim, self.geometry.len(Some(owner)));
        let pairs = indices.enumerate().filter_map(|(place, index)| {
            let (batch, point, other) =
                (place / dim / owners, place / dim % owners, usize::try_from(index).ok()?);
            Some(if kernel.rows == Some(owner) { [batch, point, other] } else { [batch, other, point] })
        });
        let (batches, rows) = (self.geometry.batches(), self.geometry.len(kernel.rows));
        BlockCsr::selected(batches, rows, row_tile, self.temporary_len(program, number), pairs)
    }
}

/// One call's arrays.
pub struct Job<'a, T> {
    pub problem: &'a Problem,
    pub variables: &'a [Bound<'a, T>],
    pub outputs: &'a [Bound<'a, T>],
    pub temporaries: &'a [Bound<'a, T>],
    pub monitor: &'a Monitor<'a>,
    /// With one, the rows and columns of the block CSR that is being run are places in it.
    pub permutation: Option<Permutation<'a>>,
}

impl<'a, T> Job<'a, T> {
    /// The order of the points along an axis, unless it is that of their arrays.
    pub fn order(&self, axis: Option<Axis>) -> Option<Order<'a>> {
        let Permutation { row_axis, rows, columns } = self.permutation?;
        Some(if axis? == row_axis { rows } else { columns })
    }

    pub fn bound(&self, array: Array) -> Option<&'a Bound<'a, T>> {
        match array {
            Array::Variable(id) => Some(&self.variables[id.0]),
            Array::Output(number) => Some(&self.outputs[number]),
            Array::Temporary(number) => Some(&self.temporaries[number]),
            Array::Position => None,
        }
    }
}
