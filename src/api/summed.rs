//! Sums a gradient over the batch axes along which its variable was broadcast, and over the slabs of a job.

use keopsc_runtime::cuda::Buffer;

use super::Float;
use super::slabs::Slab;
use crate::base::Result;
use crate::exec::cuda::{Element, Utilities};
use crate::exec::{Bound, Data, Dims, Geometry, Strides, compact_strides, for_each_line, strided, zeroed};

/// The entries of one batch element of an array.
pub fn element_len<T>(array: &Bound<'_, T>) -> usize {
    array.shape[array.batch_rank()..].iter().product()
}

pub fn is_broadcast<T>(array: &Bound<'_, T>, geometry: &Geometry) -> bool {
    array.shape[..array.batch_rank()].iter().product::<usize>() != geometry.batches()
}

/// The memory of the sums.
pub fn total_bytes<T>(array: &Bound<'_, T>) -> usize {
    array.shape.iter().product::<usize>().saturating_mul(size_of::<f64>())
}

/// The entries of one slab's gradients, with one for each batch element.
pub fn part_len<T: Clone>(array: &Bound<'_, T>, slab: &Slab, whole: &Geometry) -> usize {
    slab.geometry(whole).batches().saturating_mul(element_len(&slab.view(array)))
}

/// The memory of the sums and of the largest slab's part, on the host or on a GPU.
pub fn bytes<T: Clone>(array: &Bound<'_, T>, largest: &Slab, whole: &Geometry) -> usize {
    let part = part_len(array, largest, whole).saturating_mul(size_of::<T>());
    total_bytes(array).saturating_add(part).saturating_add(size_of::<f64>()) & !(size_of::<f64>() - 1)
}

pub struct Summed<'a, T> {
    target: &'a Bound<'a, T>,
    storage: Storage<'a, T>,
}

/// The sums in `f64`, and one slab's part. They are where the target is.
enum Storage<'a, T> {
    Host(Vec<f64>, Vec<T>),
    /// They lie in this order from an offset on, and the part has a length.
    Device(DeviceMemory<'a>, usize),
}

#[derive(Clone, Copy)]
pub struct DeviceMemory<'a> {
    pub utilities: &'a Utilities,
    pub buffer: &'a Buffer,
    pub offset: usize,
}

impl<'a, T: Float> Summed<'a, T> {
    /// A target on a GPU comes with [`bytes`] of memory there.
    pub fn new(
        target: &'a Bound<'a, T>,
        memory: Option<DeviceMemory<'a>>,
        largest: &Slab,
        whole: &Geometry,
    ) -> Result<Self> {
        let len = part_len(target, largest, whole);
        let storage = match memory {
            Some(memory) => memory
                .buffer
                .zero(memory.offset, total_bytes(target))
                .map(|()| Storage::Device(memory, len))?,
            None => Storage::Host(
                zeroed(target.shape.iter().product(), "a gradient")?,
                zeroed(len, "a gradient")?,
            ),
        };
        Ok(Self { target, storage })
    }

    /// Where a slab of this geometry writes. Pairs that it does not visit have the value 0.
    pub fn part(&mut self, geometry: &Geometry) -> Result<Bound<'_, T>> {
        let dim = self.target.shape.iter().rev().take(self.target.component_axes).product();
        let (data, offset) = match &mut self.storage {
            Storage::Host(_, part) => {
                part.fill(T::default());
                (Data::Values(strided(&mut part[..])), 0)
            }
            &mut Storage::Device(DeviceMemory { buffer, offset, .. }, len) => {
                let start = offset + total_bytes(self.target);
                buffer.zero(start, len * size_of::<T>())?;
                (Data::Device(buffer), (start / size_of::<T>()) as isize)
            }
        };
        Ok(Bound { offset, ..Bound::compact(data, geometry, self.target.varies, dim) })
    }

    pub fn add(&mut self, slab: &Slab, geometry: &Geometry) -> Result<()> {
        let strides = compact_strides(&self.target.shape);
        let own = slab.view(&Bound { strides, offset: 0, ..self.target.clone() });
        let rank = own.batch_rank();
        let shape: Dims = geometry.batch.iter().chain(&own.shape[rank..]).copied().collect();
        let batch = (0..geometry.batch.len()).map(|axis| own.batch_stride(&own.strides, geometry, axis));
        let strides: Strides = batch.chain(own.strides[rank..].iter().copied()).collect();
        match &mut self.storage {
            Storage::Host(sums, part) => {
                let mut terms = part.iter();
                for_each_line(&shape, &strides, |offset, stride, len| {
                    let places = (0..len as isize).map(|k| (own.offset + offset + k * stride) as usize);
                    places.zip(&mut terms).for_each(|(place, term)| sums[place] += term.to_f64());
                    Ok(())
                })
            }
            &mut Storage::Device(DeviceMemory { utilities, buffer, offset }, _) => {
                let sums = buffer.address() + offset as u64;
                let part = (
                    sums + total_bytes(self.target) as u64,
                    Element::real::<T>(),
                    &compact_strides(&shape)[..],
                );
                let first = sums + (own.offset as usize * size_of::<f64>()) as u64;
                utilities.sum_axes(&shape, Some(part), (first, Element::Double, &strides), None)
            }
        }
    }

    pub fn finish(self) -> Result<()> {
        let Bound { shape, strides, .. } = self.target;
        match self.storage {
            Storage::Host(sums, _) => self.target.fill(|place| T::from_f64(sums[place])),
            Storage::Device(DeviceMemory { utilities, buffer, offset }, _) => {
                let sums = (buffer.address() + offset as u64, Element::Double, &compact_strides(shape)[..]);
                let address = self.target.device_address().expect("the target is on the GPU");
                utilities.sum_axes(shape, Some(sums), (address, Element::real::<T>(), strides), Some(0.0))
            }
        }
    }
}
