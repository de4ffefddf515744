//! Borrows the thread's current context, which belongs to the caller.

use std::cell::Cell;
use std::ptr;

use cudarc::driver::sys::CUcontext;

use super::api::Api;
use super::driver::{self, check};
use crate::Error;

thread_local! {
    /// The context that a [`Current`] of this thread holds, so that those inside it need not ask the driver.
    static HELD: Cell<CUcontext> = const { Cell::new(ptr::null_mut()) };
}

/// Keeps a GPU's context current, and puts the caller's back on drop. A library on CUDA's runtime API takes its
/// current device from that.
#[derive(Debug)]
#[must_use]
pub struct Current {
    api: &'static Api,
    /// `None` if the context was current already.
    callers: Option<CUcontext>,
    outer: CUcontext,
}

/// Returns the context that it replaced, if any. The new one must be retained.
fn switch(api: &Api, context: CUcontext) -> Result<Option<CUcontext>, Error> {
    let mut callers = ptr::null_mut();
    // SAFETY: the pointer is to a local.
    check("cuCtxGetCurrent", unsafe { api.cuCtxGetCurrent(&mut callers) })?;
    if callers != context {
        // SAFETY: the context is live.
        check("cuCtxSetCurrent", unsafe { api.cuCtxSetCurrent(context) })?;
    }
    Ok((callers != context).then_some(callers))
}

impl Current {
    /// `context` must be retained.
    pub(super) fn new(api: &'static Api, context: CUcontext) -> Result<Self, Error> {
        driver::check_not_forked()?;
        let callers = if HELD.get() == context { None } else { switch(api, context)? };
        Ok(Self { api, callers, outer: HELD.replace(context) })
    }

    /// Runs the caller's own code, which may change the thread's context.
    pub fn call_back<R>(&self, work: impl FnOnce() -> R) -> Result<R, Error> {
        let (context, result) = (HELD.replace(ptr::null_mut()), work());
        driver::check_not_forked().and_then(|()| switch(self.api, context))?;
        HELD.set(context);
        Ok(result)
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        HELD.set(self.outer);
        if let Some(context) = self.callers.filter(|_| driver::check_not_forked().is_ok()) {
            // SAFETY: the handle came from the driver, and null leaves the thread with no context.
            _ = unsafe { self.api.cuCtxSetCurrent(context) };
        }
    }
}
