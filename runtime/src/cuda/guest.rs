//! Shares a process with another library that uses CUDA.

use std::cell::Cell;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys;

use super::driver::{self, check};
use super::{Event, Gpu};
use crate::Error;

impl Gpu {
    /// The handle of the stream that all kernels go to, for another library to make it wait.
    pub fn stream_handle(&self) -> usize {
        self.stream.expose_provenance()
    }

    /// Makes later work wait for what another library has queued on its stream so far.
    ///
    /// # Safety
    /// `stream` must be the handle of a live stream of this GPU's primary context, or that of a default stream.
    pub unsafe fn follow(self: &Arc<Self>, stream: usize) -> Result<(), Error> {
        let event = Event::new(self)?;
        event.record_on(ptr::with_exposed_provenance_mut(stream))?;
        // SAFETY: both handles are live.
        check("cuStreamWaitEvent", unsafe { sys::cuStreamWaitEvent(self.stream, event.handle, 0) })
    }
}

#[derive(Clone, Copy, Debug)]
enum Note {
    Unwanted,
    Wanted,
    Taken(sys::CUcontext),
}

thread_local! {
    static NOTE: Cell<Note> = const { Cell::new(Note::Unwanted) };
}

/// Call this before the thread's context changes. Only then is the driver known to be running.
pub(super) fn note_callers_context() {
    if matches!(NOTE.get(), Note::Wanted) {
        let mut context = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        let noted = check("cuCtxGetCurrent", unsafe { sys::cuCtxGetCurrent(&mut context) });
        NOTE.set(noted.map_or(Note::Unwanted, |()| Note::Taken(context)));
    }
}

/// Makes the thread's context current again on drop. A library on CUDA's runtime API takes its current device from it.
#[derive(Debug)]
pub struct CallersContext {
    outer: Note,
}

impl CallersContext {
    /// Work that uses no GPU makes no call to the driver.
    pub fn note() -> Self {
        Self { outer: NOTE.replace(Note::Wanted) }
    }
}

impl Drop for CallersContext {
    fn drop(&mut self) {
        if let Note::Taken(context) = NOTE.replace(self.outer)
            && driver::check_not_forked().is_ok()
        {
            // SAFETY: the handle came from the driver, and null leaves the thread with no context.
            _ = unsafe { sys::cuCtxSetCurrent(context) };
        }
    }
}
