//! XLA's buffers as operands, destinations and lists of pairs.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use keopsc::ndarray::{ArrayViewD, ArrayViewMutD};
use keopsc::{Destination, Float, Operand, PairList};
use keopsc_runtime::cuda::{self, Gpu};

use super::Result;
use super::abi::{self, Buffer};
use crate::array::compact_strides;

/// An argument that holds integers. They are read on the host.
pub struct Integers<'a>(Buffer<'a>, Option<Vec<u64>>);

impl<'a> Integers<'a> {
    pub fn new(array: Buffer<'a>, gpu: Option<&Arc<Gpu>>) -> Result<Self> {
        let bytes = array.shape.iter().product::<usize>()
            * if matches!(array.dtype, abi::S32 | abi::U32) { 4 } else { 8 };
        let Some(gpu) = gpu.filter(|_| bytes > 0) else {
            return Ok(Self(array, (bytes == 0).then(Vec::new)));
        };
        let mut words = vec![0_u64; bytes.div_ceil(8)];
        // SAFETY: XLA keeps the memory during the call.
        let buffer = unsafe { cuda::Buffer::borrowed(gpu, array.data.addr() as u64, bytes) };
        // SAFETY: the words have this many bytes, and any bytes make words.
        let target = unsafe { std::slice::from_raw_parts_mut(words.as_mut_ptr().cast::<u8>(), bytes) };
        buffer.download(0, target)?;
        Ok(Self(array, Some(words)))
    }

    /// `E` must have the size of its dtype.
    fn view<E>(&self) -> ArrayViewD<'_, E> {
        let first = self.1.as_ref().map_or(self.0.data.cast_const().cast(), |words| words.as_ptr().cast());
        // SAFETY: it has this shape, any bits make an integer, and XLA does not write to it during the call.
        unsafe { ArrayViewD::from_shape_ptr(self.0.shape, first) }
    }

    pub fn operand<T: Float>(&self) -> Operand<'_, T> {
        match self.0.dtype {
            abi::S32 => Operand::integers(self.view::<i32>()),
            abi::U32 => Operand::integers(self.view::<u32>()),
            abi::S64 => Operand::integers(self.view::<i64>()),
            _ => Operand::integers(self.view::<u64>()),
        }
    }
}

pub enum Argument<'a> {
    Floats(Array<'a>),
    Integers(Integers<'a>),
}

/// The last arguments of a call over listed pairs: a padded table, or offsets and indices.
pub fn pair_list(arrays: &[Argument<'_>]) -> Result<Option<PairList>> {
    fn of<E: keopsc::Integer>(arrays: &[&Integers<'_>]) -> Result<PairList> {
        Ok(match arrays {
            [offsets, indices] => {
                PairList::compressed(offsets.view::<E>(), indices.view::<E>().into_dimensionality()?)
            }
            _ => PairList::padded(arrays[0].view::<E>()),
        }?)
    }
    let lists: Vec<_> = arrays
        .iter()
        .filter_map(|own| if let Argument::Integers(list) = own { Some(list) } else { None })
        .collect();
    let are = |dtype| lists.len() == arrays.len() && lists.iter().all(|list| list.0.dtype == dtype);
    match () {
        _ if arrays.is_empty() => Ok(None),
        _ if are(abi::S32) => of::<i32>(&lists).map(Some),
        _ if are(abi::S64) => of::<i64>(&lists).map(Some),
        _ => Err("the arrays of `pairs` must have one dtype, which is int32 or int64".into()),
    }
}

/// An array of XLA's, with the type of its entries. An index is one 64-bit word, or a last axis of two 32-bit ones.
pub struct Array<'a> {
    data: *mut c_void,
    shape: &'a [usize],
    is_indices: bool,
    on_gpu: Option<cuda::Buffer>,
}

impl<'a> Array<'a> {
    pub fn new<T: Float>(Buffer { dtype, data, shape }: Buffer<'a>, gpu: Option<&Arc<Gpu>>) -> Result<Self> {
        let (shape, size) = match (dtype, shape) {
            (abi::F32, _) if size_of::<T>() == 4 => (shape, 4),
            (abi::F64, _) if size_of::<T>() == 8 => (shape, 8),
            (abi::S64, _) => (shape, 8),
            (abi::S32, [shape @ .., 2]) => (shape, 8),
            _ => return Err("the arrays must have one dtype, which is float32 or float64".into()),
        };
        let bytes = shape.iter().product::<usize>() * size;
        // SAFETY: XLA keeps the memory until the work that the call puts on its stream is done.
        let on_gpu = gpu.map(|gpu| unsafe { cuda::Buffer::borrowed(gpu, data.addr() as u64, bytes) });
        let data = if bytes == 0 { ptr::dangling_mut::<u64>().cast() } else { data };
        Ok(Self { data, shape, is_indices: matches!(dtype, abi::S32 | abi::S64), on_gpu })
    }

    pub fn operand<T: Float>(&self) -> Result<Operand<'_, T>> {
        Ok(match &self.on_gpu {
            Some(buffer) => Operand::on_device(buffer, self.shape, &compact_strides(self.shape))?,
            // SAFETY: it has this shape and this type, and XLA does not write to it during the call.
            None => unsafe { ArrayViewD::from_shape_ptr(self.shape, self.data.cast::<T>()) }.into(),
        })
    }

    pub fn destination<T: Float>(&mut self) -> Result<Destination<'_, T>> {
        Ok(match &self.on_gpu {
            Some(buffer) => Destination::on_device(buffer, self.shape, self.is_indices)?,
            None if self.is_indices => {
                // SAFETY: it has this shape, XLA aligns it to 16 bytes or more, and a result is the call's alone.
                Destination::indices(unsafe { ArrayViewMutD::from_shape_ptr(self.shape, self.data.cast()) })
            }
            // SAFETY: likewise.
            None => unsafe { ArrayViewMutD::from_shape_ptr(self.shape, self.data.cast::<T>()) }.into(),
        })
    }
}
