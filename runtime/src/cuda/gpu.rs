//! A device with its context and its stream.

use std::ffi::{CStr, c_int};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use super::api::{Api, api};
use super::driver::{self, check};
use super::timer::Timing;
use super::{Buffer, Current, Module};
use crate::Error;

/// One GPU. Any thread may use it: each call makes its primary context current, and then the caller's again.
#[derive(Debug)]
pub struct Gpu {
    ordinal: usize,
    name: String,
    arch: u32,
    multiprocessors: usize,
    device: sys::CUdevice,
    context: sys::CUcontext,
    pub(super) own_stream: sys::CUstream,
    /// Whether its memory and its code may be in use on a stream of another library.
    pub(super) has_other_streams: AtomicBool,
    pub(super) api: &'static Api,
    pub(super) timing: Timing,
}

// SAFETY: the driver's handles are not tied to a thread, and its calls are thread-safe.
unsafe impl Send for Gpu {}
// SAFETY: as above.
unsafe impl Sync for Gpu {}

impl Gpu {
    /// Opens a device. All who hold it at the same time share one `Gpu`, so their work is ordered.
    pub fn open(ordinal: usize) -> Result<Arc<Self>, Error> {
        static OPEN: Mutex<Vec<Weak<Gpu>>> = Mutex::new(Vec::new());
        let count = driver::device_count()?;
        if ordinal >= count {
            return Err(Error::NoDevice { ordinal, count });
        }
        let mut open = crate::lock(&OPEN);
        open.resize(count, Weak::new());
        if let Some(gpu) = open[ordinal].upgrade() {
            return Ok(gpu);
        }
        let gpu = Arc::new(Self::new(ordinal)?);
        open[ordinal] = Arc::downgrade(&gpu);
        Ok(gpu)
    }

    fn new(ordinal: usize) -> Result<Self, Error> {
        let (api, mut device) = (api()?, 0);
        let mut name = [0_u8; 256];
        // SAFETY: the pointers are to locals, and the name's last byte is left for its NUL.
        unsafe {
            check("cuDeviceGet", api.cuDeviceGet(&mut device, ordinal as c_int))?;
            check("cuDeviceGetName", api.cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
        }
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: the pointer is to a local.
            let status = unsafe { api.cuDeviceGetAttribute(&mut value, attribute, device) };
            check("cuDeviceGetAttribute", status).map(|()| value.unsigned_abs())
        };
        let arch = 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let multiprocessors = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;

        let (mut context, mut stream) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the pointer is to a local.
        check("cuDevicePrimaryCtxRetain", unsafe { api.cuDevicePrimaryCtxRetain(&mut context, device) })?;
        // From here on, a failure releases the context by dropping `gpu`.
        let mut gpu = Self {
            ordinal,
            name,
            arch,
            multiprocessors,
            device,
            context,
            own_stream: stream,
            has_other_streams: AtomicBool::new(false),
            api,
            timing: Timing::default(),
        };
        let _current = gpu.enter()?;
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the pointer is to a local.
        check("cuStreamCreate", unsafe { api.cuStreamCreate(&mut stream, flags) })?;
        gpu.own_stream = stream;
        Ok(gpu)
    }

    /// The device's number.
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    /// The name of the model.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The compute capability, as 90 for `sm_90`.
    pub fn arch(&self) -> u32 {
        self.arch
    }

    /// The number of streaming multiprocessors.
    pub fn multiprocessors(&self) -> usize {
        self.multiprocessors
    }

    /// The free and the total bytes of device memory.
    pub fn memory(&self) -> Result<(usize, usize), Error> {
        let _current = self.enter()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to locals.
        check("cuMemGetInfo", unsafe { self.api.cuMemGetInfo_v2(&mut free, &mut total) })?;
        Ok((free, total))
    }

    /// Waits for all work given so far, and reports a fault in any of it.
    pub fn synchronize(&self) -> Result<(), Error> {
        let _current = self.enter()?;
        self.wait()
    }

    /// Allocates device memory, whose contents are undefined.
    pub fn alloc(self: &Arc<Self>, bytes: usize) -> Result<Buffer, Error> {
        Buffer::new(self, bytes)
    }

    /// Loads a cubin, or PTX text, which the caller has compiled or verified.
    pub fn load(self: &Arc<Self>, image: &[u8]) -> Result<Module, Error> {
        Module::new(self, image)
    }

    /// Makes the context current until the result is dropped. Every call does so, and needs fewer calls to the driver
    /// under one that is held.
    pub fn enter(&self) -> Result<Current, Error> {
        Current::new(self.api, self.context)
    }

    /// Waits for the stream, once the context is current.
    pub(super) fn wait(&self) -> Result<(), Error> {
        self.check_not_capturing()?;
        // SAFETY: the stream is live.
        check("cuStreamSynchronize", unsafe { self.api.cuStreamSynchronize(self.stream()) })
    }

    /// Waits for every stream that work has gone to, once the context is current.
    pub(super) fn wait_for_all(&self) -> Result<(), Error> {
        if !self.has_other_streams.load(Relaxed) {
            return self.wait();
        }
        self.check_not_capturing()?;
        // SAFETY: the call takes no arguments.
        check("cuCtxSynchronize", unsafe { self.api.cuCtxSynchronize() })
    }

    /// Frees a handle, with no wait. A forked child leaves it to the parent.
    pub(super) fn release(&self, call: &'static str, free: impl FnOnce(&Api) -> CUresult) {
        if let Some(_current) = insist(|| self.enter()) {
            note(check(call, free(self.api)));
        }
    }

    /// Frees memory or code, once no queued kernel can be using it.
    pub(super) fn release_when_idle(&self, call: &'static str, free: impl FnOnce(&Api) -> CUresult) {
        self.release(call, |api| {
            insist(|| self.wait_for_all());
            free(api)
        });
    }
}

/// Tries a step before a release twice: a failure that passes must not become a leak. The release itself is never
/// repeated, since its error may be that of earlier work.
pub(super) fn insist<R>(step: impl Fn() -> Result<R, Error>) -> Option<R> {
    note(step().or_else(|_| step()))
}

fn note<R>(outcome: Result<R, Error>) -> Option<R> {
    outcome.inspect_err(|error| tracing::debug!(%error, "error while freeing a GPU resource")).ok()
}

impl Drop for Gpu {
    fn drop(&mut self) {
        if !self.own_stream.is_null() {
            // SAFETY: `self` owns the stream, and does not use it again.
            self.release("cuStreamDestroy", |api| unsafe { api.cuStreamDestroy_v2(self.own_stream) });
        }
        if driver::check_not_forked().is_ok() {
            // SAFETY: this pairs with the retain in `new`, and every buffer and module is gone.
            note(check("cuDevicePrimaryCtxRelease", unsafe {
                self.api.cuDevicePrimaryCtxRelease_v2(self.device)
            }));
        }
    }
}
