//! A box of a kernel's pairs, and the part of an array that lies in it.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::arrays::last_line;
use super::{Bound, Data, Dims, Geometry, Order, Strides, compact_strides};
use crate::base::{Axis, Scalar};
use crate::compiler::lower::KernelIr;

/// The same rows and columns in each of some batch elements.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shard {
    pub batches: Range<usize>,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl Shard {
    pub fn whole(kernel: &KernelIr, geometry: &Geometry) -> Self {
        Self {
            batches: 0..geometry.batches(),
            rows: 0..geometry.len(kernel.rows),
            columns: 0..geometry.len(kernel.columns),
        }
    }
}

/// The entries of a host array that lie in a shard, numbered in row-major order. Along an index or a batch where the
/// array only repeats, it has one entry.
pub struct Slice<'a, T> {
    bound: &'a Bound<'a, T>,
    geometry: &'a Geometry,
    batches: Range<usize>,
    repeats_in_batch: bool,
    /// These three describe one batch element.
    first: Dims,
    shape: Dims,
    strides: &'a [isize],
    /// With one, the shard names places along the first axis, which is the array's only index.
    order: Option<Order<'a>>,
}

impl<'a, T: Scalar> Slice<'a, T> {
    pub fn new(bound: &'a Bound<'a, T>, geometry: &'a Geometry, kernel: &KernelIr, shard: &Shard) -> Self {
        let rank = bound.batch_rank();
        let (mut shape, strides) = (Dims::from_slice(&bound.shape[rank..]), &bound.strides[rank..]);
        let mut first = Dims::from_elem(0, shape.len());
        for (place, axis) in
            [Axis::I, Axis::J].into_iter().filter(|&axis| bound.varies.with(axis)).enumerate()
        {
            let range = if kernel.rows == Some(axis) { &shard.rows } else { &shard.columns };
            (first[place], shape[place]) =
                (range.start, if strides[place] == 0 { range.len().min(1) } else { range.len() });
        }
        let repeats_in_batch =
            (0..geometry.batch.len()).all(|axis| bound.batch_stride(&bound.strides, geometry, axis) == 0);
        let Range { start, end } = shard.batches;
        let batches = start..if repeats_in_batch { end.min(start + 1) } else { end };
        Self { bound, geometry, batches, repeats_in_batch, first, shape, strides, order: None }
    }

    pub fn in_order(self, order: Option<Order<'a>>) -> Self {
        Self { order, ..self }
    }

    pub fn element_bytes(&self) -> usize {
        self.bound.data.element_bytes()
    }

    pub fn bytes(&self) -> usize {
        self.batches.len() * self.shape.iter().product::<usize>() * self.element_bytes()
    }

    /// How a compact copy is addressed by the whole array's indices: the offset that index 0 would have, the stride
    /// between batch elements, and the strides within one. All are in elements.
    pub fn addressing(&self) -> (isize, isize, Strides) {
        let (mut strides, indices) =
            (compact_strides(&self.shape), self.shape.len() - self.bound.component_axes);
        (0..indices).filter(|&axis| self.strides[axis] == 0).for_each(|axis| strides[axis] = 0);
        let batch = if self.repeats_in_batch { 0 } else { self.shape.iter().product::<usize>() as isize };
        let skipped = self.first.iter().zip(&strides).map(|(&first, &stride)| first as isize * stride);
        (-skipped.sum::<isize>() - self.batches.start as isize * batch, batch, strides)
    }

    /// Covers `len` entries from the `first` on with lines of the array: an offset, a stride, and their places
    /// among the `len`.
    fn for_each_line(&self, first: usize, len: usize, mut visit: impl FnMut(isize, isize, Range<usize>)) {
        let (outer, stride, line_len) =
            last_line(&self.shape, self.strides, usize::from(self.order.is_some()));
        let corner: isize =
            self.first.iter().zip(self.strides).map(|(&first, &step)| first as isize * step).sum();
        let mut done = 0;
        while done < len {
            let (mut line, within) = ((first + done) / line_len, (first + done) % line_len);
            let mut offset = corner + within as isize * stride;
            for axis in (0..outer).rev() {
                let (first, count) = (self.first[axis], line % self.shape[axis]);
                let point =
                    self.order.filter(|_| axis == 0).map_or(first + count, |order| order.at(first + count));
                offset += (point as isize - first as isize) * self.strides[axis];
                line /= self.shape[axis];
            }
            offset += self.bound.batch_offset(self.geometry, self.batches.start + line);
            let count = (line_len - within).min(len - done);
            visit(offset, stride, done..done + count);
            done += count;
        }
    }

    /// Fills `out` with the bytes of a compact copy, from the one at `position` on.
    pub fn read(&self, position: usize, out: &mut [u8]) {
        let first = position / self.element_bytes();
        if let Data::Indices(indices) = self.bound.data {
            let out: &mut [i64] = cast_slice_mut(out);
            return self.for_each_line(first, out.len(), |offset, stride, places| {
                indices.read(offset, stride, places.len()).zip(places).for_each(|(index, k)| out[k] = index);
            });
        }
        let out: &mut [T] = cast_slice_mut(out);
        self.for_each_line(first, out.len(), |offset, stride, places| {
            self.bound.data.read(offset, stride, &mut out[places]);
        });
    }

    /// The reverse of [`Self::read`].
    pub fn write(&self, position: usize, bytes: &[u8]) {
        let (first, len) = (position / self.element_bytes(), bytes.len() / self.element_bytes());
        self.for_each_line(first, len, |offset, stride, places| match self.bound.data {
            Data::Values(values) => {
                let line = &cast_slice::<u8, T>(bytes)[places];
                values.write(offset, stride, line.len(), |k| line[k]);
            }
            Data::Indices(indices) => {
                let line = &cast_slice::<u8, i64>(bytes)[places];
                indices.write(offset, stride, line.len(), |k| line[k]);
            }
            _ => unreachable!("results on the host are values or indices"),
        });
    }
}
