//! Sums a gradient over the batch axes along which its variable was broadcast.

use crate::error::Result;
use crate::float::Float;
use crate::run::{Bound, Data, Geometry, compact_strides, for_each_line, zeroed};

/// The entries of one batch element of an array.
pub fn element_len<T>(array: &Bound<'_, T>) -> usize {
    array.shape[array.batch_rank()..].iter().product()
}

pub fn is_broadcast<T>(array: &Bound<'_, T>, geometry: &Geometry) -> bool {
    array.shape[..array.batch_rank()].iter().product::<usize>() != geometry.batches()
}

/// The memory that summing takes, with the gradients of all the batch elements.
pub fn bytes<T>(array: &Bound<'_, T>, geometry: &Geometry) -> usize {
    let sums = array.shape.iter().product::<usize>().saturating_mul(size_of::<f64>() + size_of::<T>());
    geometry.batches().saturating_mul(element_len(array)).saturating_mul(size_of::<T>()).saturating_add(sums)
}

/// `gradients` has every batch element's, one after another.
pub fn sum_into<T: Float>(gradients: &[T], geometry: &Geometry, target: &Bound<'_, T>) -> Result<()> {
    let compact = Bound { strides: compact_strides(&target.shape), ..target.clone() };
    let mut sums = zeroed::<f64>(target.shape.iter().product(), "a gradient")?;
    for (batch, gradient) in gradients.chunks(element_len(target).max(1)).enumerate() {
        let own = &mut sums[compact.batch_offset(geometry, batch) as usize..];
        own.iter_mut().zip(gradient).for_each(|(sum, term)| *sum += term.to_f64());
    }
    match target.data {
        Data::Device(buffer) => Ok(buffer.upload(0, &sums.into_iter().map(T::from_f64).collect::<Vec<_>>())?),
        Data::Values(values) => {
            let mut done = 0;
            for_each_line(&target.shape, &target.strides, |offset, stride, len| {
                values.write(offset, stride, len, |k| T::from_f64(sums[done + k]));
                done += len;
                Ok(())
            })
        }
        Data::Indices(_) | Data::Foreign(_) => unreachable!("a gradient holds values in working precision"),
    }
}
