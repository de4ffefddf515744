//! Shares a process with another library that uses CUDA.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::c_int;
use std::ptr;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::sys::{CUpointer_attribute, CUresult, CUstream};

use super::driver::{self, check};
use super::{Buffer, Event, Gpu, api};
use crate::Error;

/// Another library's allocator. It gives the address of this many bytes and their owner, or `None` if it has no more.
/// Dropping the owner frees them in the order of the stream.
pub type StreamAllocator = dyn Fn(usize) -> Option<(u64, Box<dyn Any + Send + Sync>)>;

/// The stream that this thread's work on one GPU goes to, in place of that GPU's own.
#[derive(Clone)]
struct CallerStream {
    ordinal: usize,
    handle: CUstream,
    is_capturing: bool,
    allocator: Option<Rc<StreamAllocator>>,
}

thread_local! {
    static CALLER_STREAM: RefCell<Option<CallerStream>> = const { RefCell::new(None) };
}

/// Puts the outer stream back, also after a panic.
struct Restore(Option<CallerStream>);

impl Drop for Restore {
    fn drop(&mut self) {
        CALLER_STREAM.set(self.0.take());
    }
}

impl Gpu {
    /// Opens the GPU that holds an address, if the driver knows of any.
    pub fn holding(address: u64) -> Result<Option<Arc<Self>>, Error> {
        driver::device_count()?;
        let (mut ordinal, attribute): (c_int, _) =
            (0, CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
        // SAFETY: the attribute is an `int`, and the pointer is to a local. The address is not read.
        match unsafe { api::queries()?.cuPointerGetAttribute((&raw mut ordinal).cast(), attribute, address) }
        {
            CUresult::CUDA_ERROR_INVALID_VALUE => return Ok(None),
            status => check("cuPointerGetAttribute", status)?,
        }
        usize::try_from(ordinal).ok().map(Self::open).transpose()
    }

    fn caller_stream(&self) -> Option<CallerStream> {
        let own = |caller: &RefCell<Option<CallerStream>>| caller.borrow().clone();
        CALLER_STREAM.try_with(own).ok().flatten().filter(|caller| caller.ordinal == self.ordinal())
    }

    /// The stream that this thread's work goes to.
    pub(super) fn stream(&self) -> CUstream {
        self.caller_stream().map_or(self.own_stream, |caller| caller.handle)
    }

    /// Its handle, for another library.
    pub fn stream_handle(&self) -> usize {
        self.stream().expose_provenance()
    }

    /// Whether this thread's work is being captured in a CUDA graph.
    pub fn is_capturing(&self) -> bool {
        self.caller_stream().is_some_and(|caller| caller.is_capturing)
    }

    pub(super) fn check_not_capturing(&self) -> Result<(), Error> {
        if self.is_capturing() { Err(Error::Capturing) } else { Ok(()) }
    }

    /// Whether [`Self::alloc_workspace`] gives memory that must be freed before the call ends.
    pub fn has_stream_allocator(&self) -> bool {
        self.caller_stream().is_some_and(|caller| caller.is_capturing || caller.allocator.is_some())
    }

    /// Allocates from the caller's allocator, or in the graph that is being captured, or else as [`Self::alloc`] does.
    pub fn alloc_workspace(self: &Arc<Self>, bytes: usize) -> Result<Buffer, Error> {
        match self.caller_stream().filter(|_| bytes > 0) {
            Some(CallerStream { allocator: Some(allocate), .. }) => {
                let allocated = self.enter()?.call_back(|| allocate(bytes))?;
                let (address, owner) =
                    allocated.ok_or(Error::OutOfMemory { ordinal: self.ordinal(), bytes })?;
                Ok(Buffer::with_owner(self, address, bytes, owner))
            }
            Some(CallerStream { is_capturing: true, .. }) => Buffer::in_stream(self, bytes),
            _ => self.alloc(bytes),
        }
    }

    /// Sends this thread's work on this GPU to another library's stream, while `work` runs.
    ///
    /// With no allocator, the GPU's own workspace serves, so that stream takes turns with the GPU's own.
    ///
    /// # Safety
    /// `stream` must be the handle of a live stream of this GPU's primary context, or that of a default stream. The
    /// allocator must give memory of this GPU.
    pub unsafe fn on_stream<R>(
        self: &Arc<Self>,
        stream: usize,
        allocator: Option<Rc<StreamAllocator>>,
        work: impl FnOnce() -> R,
    ) -> Result<R, Error> {
        let (handle, mut status) = (ptr::with_exposed_provenance_mut(stream), 0);
        let current = self.enter()?;
        // SAFETY: the stream is live, and the pointer is to a local.
        check("cuStreamIsCapturing", unsafe { self.api.cuStreamIsCapturing(handle, &mut status) })?;
        self.has_other_streams.store(true, Relaxed);
        let takes_turns = status == 0 && allocator.is_none();
        if takes_turns {
            self.order(self.own_stream, handle)?;
        }
        drop(current);
        let caller = CallerStream { ordinal: self.ordinal(), handle, is_capturing: status != 0, allocator };
        let outer = Restore(CALLER_STREAM.replace(Some(caller)));
        let result = work();
        drop(outer);
        if takes_turns {
            self.order(handle, self.own_stream)?;
        }
        Ok(result)
    }

    /// Makes later work wait for what another library has queued on its stream so far. The host does not wait.
    ///
    /// # Safety
    /// As for [`Self::on_stream`].
    pub unsafe fn follow(self: &Arc<Self>, stream: usize) -> Result<(), Error> {
        self.order(ptr::with_exposed_provenance_mut(stream), self.stream())
    }

    /// The reverse of [`Self::follow`].
    ///
    /// # Safety
    /// As for [`Self::on_stream`].
    pub unsafe fn precede(self: &Arc<Self>, stream: usize) -> Result<(), Error> {
        self.has_other_streams.store(true, Relaxed);
        self.order(self.stream(), ptr::with_exposed_provenance_mut(stream))
    }

    /// Both streams must be live.
    fn order(self: &Arc<Self>, first: CUstream, second: CUstream) -> Result<(), Error> {
        let _current = self.enter()?;
        let event = Event::new(self)?;
        event.record_on(first)?;
        // SAFETY: both handles are live.
        check("cuStreamWaitEvent", unsafe { self.api.cuStreamWaitEvent(second, event.handle, 0) })
    }
}
