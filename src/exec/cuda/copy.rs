//! Copies whole arrays, of any strides, between the host and the device.

use keopsc_runtime::cuda::Buffer;

use crate::base::{Result, Scalar};
use crate::exec::{Data, Dims, Strides, compact_strides, for_each_line, zeroed};

/// Elements in the host buffer that a copy goes through.
pub const PIECE: usize = 1 << 18;

/// Writes the values of a host array to the device, in row-major order.
pub fn upload<T: Scalar>(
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

/// The host buffer that an array with gaps goes through.
const DOWNLOAD_BYTES: usize = 64 << 10;

/// Copies an array of non-negative strides to the host, without its gaps and repeats. Returns the copy's strides too.
pub fn download<T: Scalar>(
    (buffer, first): (&Buffer, isize),
    shape: &[usize],
    strides: &[isize],
) -> Result<(Vec<T>, Strides)> {
    // Going through the axes as they lie in memory reads each part of the buffer once.
    let mut axes: Dims = (0..shape.len()).filter(|&axis| strides[axis] != 0).collect();
    axes.sort_unstable_by_key(|&axis| std::cmp::Reverse(strides[axis]));
    let (lens, steps): (Dims, Strides) = axes.iter().map(|&axis| (shape[axis], strides[axis])).unzip();
    let mut own = Strides::from_elem(0, shape.len());
    axes.iter().zip(compact_strides(&lens)).for_each(|(&axis, stride)| own[axis] = stride);

    let (mut values, mut filled) = (zeroed::<T>(lens.iter().product(), "a copy of a device array")?, 0);
    let (mut window, mut start, all) = (Vec::new(), 0, buffer.bytes() / size_of::<T>());
    let count = values.len();
    for_each_line(&lens, &steps, |offset, stride, len| -> Result<()> {
        let offset = first + offset;
        if stride == 1 && len == count {
            return Ok(buffer.download(offset as usize * size_of::<T>(), &mut values)?);
        }
        for place in (0..len as isize).map(|k| (offset + k * stride) as usize) {
            if !(start..start + window.len()).contains(&place) {
                window.resize((DOWNLOAD_BYTES / size_of::<T>()).min(all - place), T::default());
                buffer.download(place * size_of::<T>(), &mut window)?;
                start = place;
            }
            (values[filled], filled) = (window[place - start], filled + 1);
        }
        Ok(())
    })?;
    Ok((values, own))
}
