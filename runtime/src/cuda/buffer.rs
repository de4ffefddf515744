//! Device memory.

use std::any::Any;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::sys::CUresult;

use super::driver::check;
use super::{Current, Gpu};
use crate::Error;

/// A block of device memory, freed on drop once the queued work has finished.
#[derive(Debug)]
pub struct Buffer {
    gpu: Arc<Gpu>,
    address: u64,
    bytes: usize,
    owner: Owner,
}

#[derive(Debug)]
enum Owner {
    Driver,
    /// It is freed in the order of the stream that it was allocated on, which must still be the current one.
    Stream,
    /// Another library, with whatever keeps the memory.
    Other {
        _keeper: Box<dyn Any + Send + Sync>,
    },
}

impl Buffer {
    pub(super) fn new(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self, Error> {
        let _current = gpu.enter()?;
        let mut address = 0;
        if bytes > 0 {
            gpu.check_not_capturing()?;
            // SAFETY: the pointer is to a local.
            match unsafe { gpu.api.cuMemAlloc_v2(&mut address, bytes) } {
                CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                    return Err(Error::OutOfMemory { ordinal: gpu.ordinal(), bytes });
                }
                status => check("cuMemAlloc", status)?,
            }
        }
        Ok(Self { gpu: Arc::clone(gpu), address, bytes, owner: Owner::Driver })
    }

    pub(super) fn in_stream(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self, Error> {
        let (_current, mut address) = (gpu.enter()?, 0);
        // SAFETY: the pointer is to a local, and the stream is live.
        check("cuMemAllocAsync", unsafe { gpu.api.cuMemAllocAsync(&mut address, bytes, gpu.stream()) })?;
        Ok(Self { gpu: Arc::clone(gpu), address, bytes, owner: Owner::Stream })
    }

    pub(super) fn with_owner(
        gpu: &Arc<Gpu>,
        address: u64,
        bytes: usize,
        keeper: Box<dyn Any + Send + Sync>,
    ) -> Self {
        Self { gpu: Arc::clone(gpu), address, bytes, owner: Owner::Other { _keeper: keeper } }
    }

    /// Memory that another library owns. Dropping the buffer does not free it.
    ///
    /// # Safety
    /// The range must be memory of this GPU, and stay allocated while the buffer lives or has work queued.
    pub unsafe fn borrowed(gpu: &Arc<Gpu>, address: u64, bytes: usize) -> Self {
        Self::with_owner(gpu, address, bytes, Box::new(()))
    }

    /// Checks that it holds an array of elements of `size` bytes, whose strides count elements.
    pub fn check_holds(&self, size: usize, shape: &[usize], strides: &[isize]) -> Result<(), Error> {
        let last = shape.iter().zip(strides).try_fold(0usize, |last, (&len, &stride)| {
            last.checked_add(len.saturating_sub(1).checked_mul(usize::try_from(stride).ok()?)?)
        });
        let fits = shape.contains(&0) || last.is_some_and(|last| last < self.bytes / size);
        if fits && shape.len() == strides.len() && self.address.is_multiple_of(size as u64) {
            return Ok(());
        }
        Err(Error::InvalidArgument(format!(
            "an array of shape {shape:?} and strides {strides:?} is misaligned or outside its device buffer"
        )))
    }

    /// The device address, which is 0 for an empty buffer.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The size.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The device that holds it.
    pub fn gpu(&self) -> &Arc<Gpu> {
        &self.gpu
    }

    /// Copies `data` to the device, after the work given so far. The slice is free for reuse on return.
    pub fn upload<T: Pod>(&self, byte_offset: usize, data: &[T]) -> Result<(), Error> {
        self.gpu.check_not_capturing()?;
        let bytes = size_of_val(data);
        let Some((target, _current)) = self.enter(byte_offset, bytes)? else { return Ok(()) };
        // SAFETY: both ranges are in bounds. The wait ends the copy while `data` is still borrowed, which the
        // driver alone does not promise when the slice lies in pinned memory.
        let status = unsafe {
            self.gpu.api.cuMemcpyHtoDAsync_v2(target, data.as_ptr().cast(), bytes, self.gpu.stream())
        };
        check("cuMemcpyHtoDAsync", status)?;
        self.gpu.wait()
    }

    /// Waits for the work given so far, and fills `out` from the device.
    pub fn download<T: Pod>(&self, byte_offset: usize, out: &mut [T]) -> Result<(), Error> {
        self.gpu.check_not_capturing()?;
        let bytes = size_of_val(out);
        let Some((source, _current)) = self.enter(byte_offset, bytes)? else { return Ok(()) };
        // SAFETY: both ranges are in bounds, any bytes make a `T`, and the wait ends the copy while `out` is
        // still borrowed.
        let status = unsafe {
            self.gpu.api.cuMemcpyDtoHAsync_v2(out.as_mut_ptr().cast(), source, bytes, self.gpu.stream())
        };
        check("cuMemcpyDtoHAsync", status)?;
        self.gpu.wait()
    }

    /// Queues the zeroing of a range.
    pub fn zero(&self, byte_offset: usize, bytes: usize) -> Result<(), Error> {
        self.fill(byte_offset, bytes, 0)
    }

    /// The same with any byte.
    pub fn fill(&self, byte_offset: usize, bytes: usize, value: u8) -> Result<(), Error> {
        let Some((target, _current)) = self.enter(byte_offset, bytes)? else { return Ok(()) };
        // SAFETY: the range is in bounds, and the buffer is not freed before the stream is idle.
        check("cuMemsetD8Async", unsafe {
            self.gpu.api.cuMemsetD8Async(target, value, bytes, self.gpu.stream())
        })
    }

    /// Checks a range and, unless it is empty, makes the context current and gives its address.
    pub(super) fn enter(&self, offset: usize, bytes: usize) -> Result<Option<(u64, Current)>, Error> {
        if offset.checked_add(bytes).is_none_or(|end| end > self.bytes) {
            let size = self.bytes;
            let message =
                format!("{bytes} bytes at offset {offset} do not fit in a device buffer of {size} bytes");
            return Err(Error::InvalidArgument(message));
        }
        if bytes == 0 {
            return Ok(None);
        }
        Ok(Some((self.address + offset as u64, self.gpu.enter()?)))
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let Self { gpu, address, .. } = &*self;
        match self.owner {
            Owner::Driver if self.bytes > 0 => {
                // SAFETY: `self` owns the memory, and all work that could use it has ended.
                gpu.release_when_idle("cuMemFree", |api| unsafe { api.cuMemFree_v2(*address) })
            }
            Owner::Stream => {
                // SAFETY: `self` owns the memory, and all work that could use it is earlier in the stream.
                gpu.release("cuMemFreeAsync", |api| unsafe { api.cuMemFreeAsync(*address, gpu.stream()) })
            }
            _ => {}
        }
    }
}
