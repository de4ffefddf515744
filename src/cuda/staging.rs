//! Moves the host's arrays, of any strides, to and from compact copies on the device.

use bytemuck::Pod;
use keopsc_runtime::cuda::Buffer;
use keopsc_runtime::strided::Strided;

use super::padded;
use crate::error::Result;
use crate::float::Float;
use crate::run::{Bound, Data, Dims, Strides, compact_strides, for_each_line};

/// Elements in the host buffer that a copy goes through.
const PIECE: usize = 1 << 18;

/// The shape of the copy. An axis along which the array only repeats is not expanded, unless it is one of components:
/// kernels step through those with one stride.
fn stored_shape<T>(bound: &Bound<'_, T>) -> Dims {
    let repeats = |axis| bound.strides[axis] == 0 && axis < bound.shape.len() - bound.component_axes;
    bound.shape.iter().enumerate().map(|(axis, &len)| if repeats(axis) { len.min(1) } else { len }).collect()
}

/// The device memory that an array's copy takes.
pub fn bytes<T>(bound: &Bound<'_, T>) -> usize {
    let element = match bound.data {
        Data::Values(_) | Data::Foreign(_) => size_of::<T>(),
        Data::Indices(_) => size_of::<i64>(),
        Data::Device(_) => 0,
    };
    padded(stored_shape(bound).iter().fold(element, |bytes, &len| bytes.saturating_mul(len)))
}

/// An array on the device.
pub struct Placed<'a, T> {
    pub bound: &'a Bound<'a, T>,
    pub strides: Strides,
    buffer: &'a Buffer,
    pub offset: usize,
}

impl<'a, T: Float> Placed<'a, T> {
    /// A host array's copy goes at `offset` in the workspace. A device array stays where it is.
    pub fn new(bound: &'a Bound<'a, T>, workspace: &'a Buffer, offset: usize) -> Self {
        match bound.data {
            Data::Device(buffer) => Self::within(bound, buffer, 0),
            _ => Self::within(bound, workspace, offset),
        }
    }

    pub fn within(bound: &'a Bound<'a, T>, buffer: &'a Buffer, offset: usize) -> Self {
        let shape = stored_shape(bound);
        let strides = compact_strides(&shape).into_iter().enumerate();
        let strides =
            strides.map(|(axis, stride)| if shape[axis] < bound.shape[axis] { 0 } else { stride }).collect();
        Self { bound, strides, buffer, offset }
    }

    pub fn address(&self) -> u64 {
        self.buffer.address() + self.offset as u64
    }

    pub fn upload(&self) -> Result<()> {
        let Bound { data, ref strides, .. } = *self.bound;
        if data.is_on_host() {
            upload(data, &stored_shape(self.bound), strides, self.buffer, self.offset)
        } else {
            Ok(())
        }
    }

    /// Zeroes the copy of a host array.
    pub fn clear(&self) -> Result<()> {
        Ok(self.buffer.zero(self.offset, bytes(self.bound))?)
    }

    pub fn download(&self) -> Result<()> {
        match self.bound.data {
            Data::Values(values) => self.download_to(values),
            Data::Indices(indices) => self.download_to(indices),
            Data::Device(_) | Data::Foreign(_) => Ok(()),
        }
    }

    fn download_to<E: Pod>(&self, array: Strided<'_, E>) -> Result<()> {
        let mut left: usize = self.bound.shape.iter().product();
        let (mut piece, mut taken, mut from) = (Vec::new(), 0, self.offset);
        for_each_line(&self.bound.shape, &self.bound.strides, |mut offset, stride, mut len| {
            while len > 0 {
                if taken == piece.len() {
                    piece.resize(left.min(PIECE), E::zeroed());
                    self.buffer.download(from, &mut piece)?;
                    (left, taken, from) = (left - piece.len(), 0, from + size_of_val(&piece[..]));
                }
                let count = len.min(piece.len() - taken);
                array.write(offset, stride, count, |k| piece[taken + k]);
                (offset, len, taken) = (offset + count as isize * stride, len - count, taken + count);
            }
            Ok(())
        })
    }
}

/// Writes the values of a host array to the device, in row-major order.
pub fn upload<T: Float>(
    array: Data<'_, T>,
    shape: &[usize],
    strides: &[isize],
    buffer: &Buffer,
    mut to: usize,
) -> Result<()> {
    let mut left: usize = shape.iter().product();
    let (mut piece, mut filled) = (vec![T::default(); left.min(PIECE)], 0);
    for_each_line(shape, strides, |mut offset, stride, mut len| {
        while len > 0 {
            let count = len.min(PIECE - filled);
            array.read(offset, stride, &mut piece[filled..filled + count]);
            (offset, len, left, filled) =
                (offset + count as isize * stride, len - count, left - count, filled + count);
            if filled == PIECE || left == 0 {
                buffer.upload(to, &piece[..filled])?;
                to += std::mem::take(&mut filled) * size_of::<T>();
            }
        }
        Ok(())
    })
}
