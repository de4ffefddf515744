//! Marks in a stream.

use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{self, CUevent_flags};

use super::driver::check;
use super::{Gpu, api};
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
        Self::with_flags(gpu, CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    /// One that notes the time at which it is reached.
    pub(super) fn timed(gpu: &Arc<Gpu>) -> Result<Self, Error> {
        Self::with_flags(gpu, CUevent_flags::CU_EVENT_DEFAULT)
    }

    fn with_flags(gpu: &Arc<Gpu>, flags: CUevent_flags) -> Result<Self, Error> {
        let _current = gpu.enter()?;
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        check("cuEventCreate", unsafe { gpu.api.cuEventCreate(&mut handle, flags as u32) })?;
        Ok(Self { gpu: Arc::clone(gpu), handle })
    }

    /// Moves it to just after the kernels launched so far.
    pub fn record(&self) -> Result<(), Error> {
        let _current = self.gpu.enter()?;
        self.record_on(self.gpu.stream())
    }

    /// The stream must be a live one of this GPU, whose context must be current.
    pub(super) fn record_on(&self, stream: sys::CUstream) -> Result<(), Error> {
        // SAFETY: `self` owns the event, and the caller the stream.
        check("cuEventRecord", unsafe { self.gpu.api.cuEventRecord(self.handle, stream) })
    }

    /// Blocks until it is reached, and reports a fault in the work before it.
    pub fn wait(&self) -> Result<(), Error> {
        let _current = self.gpu.enter()?;
        // SAFETY: `self` owns the event.
        check("cuEventSynchronize", unsafe { self.gpu.api.cuEventSynchronize(self.handle) })
    }

    /// Waits for it, and gives the time from an earlier event. Both must be timed.
    pub(super) fn since(&self, start: &Self) -> Result<Duration, Error> {
        let _current = self.gpu.enter()?;
        self.wait()?;
        let mut milliseconds = 0.0;
        // SAFETY: both events are live, and the pointer is to a local.
        let status =
            unsafe { api::queries()?.cuEventElapsedTime(&mut milliseconds, start.handle, self.handle) };
        check("cuEventElapsedTime", status)?;
        Ok(Duration::from_secs_f64(f64::from(milliseconds).max(0.0) / 1e3))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: `self` owns the event, and does not use it again. The driver keeps it for work that is queued.
        self.gpu.release("cuEventDestroy", |api| unsafe { api.cuEventDestroy_v2(self.handle) });
    }
}
