//! Marks in a stream.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys;

use super::Gpu;
use super::driver::check;
use crate::Error;

/// A point in a queue of work. Until it is recorded, it counts as reached.
#[derive(Debug)]
pub struct Event {
    gpu: Arc<Gpu>,
    pub(super) handle: sys::CUevent,
}

// SAFETY: the driver's handles are not tied to a thread, and its calls are thread-safe.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self, Error> {
        gpu.enter()?;
        let (mut handle, flags) = (ptr::null_mut(), sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        // SAFETY: the pointer is to a local.
        check("cuEventCreate", unsafe { sys::cuEventCreate(&mut handle, flags) })?;
        Ok(Self { gpu: Arc::clone(gpu), handle })
    }

    /// Moves it to just after the kernels launched so far.
    pub fn record(&self) -> Result<(), Error> {
        self.gpu.enter()?;
        self.record_on(self.gpu.stream)
    }

    /// The stream must be a live one of this GPU, whose context must be current.
    pub(super) fn record_on(&self, stream: sys::CUstream) -> Result<(), Error> {
        // SAFETY: `self` owns the event, and the caller the stream.
        check("cuEventRecord", unsafe { sys::cuEventRecord(self.handle, stream) })
    }

    /// Blocks until it is reached, and reports a fault in the work before it.
    pub fn wait(&self) -> Result<(), Error> {
        self.gpu.enter()?;
        // SAFETY: `self` owns the event.
        check("cuEventSynchronize", unsafe { sys::cuEventSynchronize(self.handle) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: `self` owns the event, and does not use it again.
        self.gpu.release("cuEventDestroy", || unsafe { sys::cuEventDestroy_v2(self.handle) });
    }
}
