//! Opens and starts the driver, and turns its status codes into errors.

use std::ffi::CStr;
use std::sync::OnceLock;
use std::{fmt, process, ptr};

use cudarc::driver::sys::{self, CUresult};

use crate::{Error, library};

/// Every function that this module and its siblings call.
const FUNCTIONS: [&str; 31] = [
    "cuInit",
    "cuDriverGetVersion",
    "cuGetErrorString",
    "cuDeviceGetCount",
    "cuDeviceGet",
    "cuDeviceGetName",
    "cuDeviceGetAttribute",
    "cuDevicePrimaryCtxRetain",
    "cuDevicePrimaryCtxRelease_v2",
    "cuCtxGetCurrent",
    "cuCtxSetCurrent",
    "cuStreamCreate",
    "cuStreamSynchronize",
    "cuStreamDestroy_v2",
    "cuStreamWaitEvent",
    "cuEventCreate",
    "cuEventRecord",
    "cuEventSynchronize",
    "cuEventDestroy_v2",
    "cuMemHostAlloc",
    "cuMemFreeHost",
    "cuMemGetInfo_v2",
    "cuMemAlloc_v2",
    "cuMemFree_v2",
    "cuMemcpyHtoDAsync_v2",
    "cuMemcpyDtoHAsync_v2",
    "cuMemsetD8Async",
    "cuModuleLoadData",
    "cuModuleGetFunction",
    "cuModuleUnload",
    "cuLaunchKernel",
];

/// Prints a [`driver_version`] such as 12080 as `12.8`.
#[derive(Clone, Copy, Debug)]
pub struct Version(pub u32);

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}", self.0 / 1000, self.0 % 1000 / 10)
    }
}

/// The latest CUDA version that the driver supports, as 13000 for 13.0. This does not start the driver.
pub fn driver_version() -> Result<u32, Error> {
    open()?;
    let mut version = 0;
    // SAFETY: the pointer is to a local.
    let status = unsafe { sys::cuDriverGetVersion(&mut version) };
    check("cuDriverGetVersion", status).map_err(unusable)?;
    Ok(version.unsigned_abs())
}

/// The number of GPUs. This starts the driver, but takes no context and no device memory.
pub fn device_count() -> Result<usize, Error> {
    open()?;
    if *STARTED_BY.get_or_init(process::id) != process::id() {
        return Err(Error::Forked);
    }
    // SAFETY: the call takes no pointers, and may be repeated.
    match unsafe { sys::cuInit(0) } {
        CUresult::CUDA_ERROR_NO_DEVICE => return Ok(0),
        // Another library started the driver before the fork.
        CUresult::CUDA_ERROR_NOT_INITIALIZED => return Err(Error::Forked),
        status => check("cuInit", status).map_err(unusable)?,
    }
    let mut count = 0;
    // SAFETY: the pointer is to a local.
    check("cuDeviceGetCount", unsafe { sys::cuDeviceGetCount(&mut count) })?;
    Ok(usize::try_from(count).unwrap_or(0))
}

/// The process that started the driver.
static STARTED_BY: OnceLock<u32> = OnceLock::new();

/// Fails in a child forked after the driver started, where a driver call could hang.
pub(super) fn check_not_forked() -> Result<(), Error> {
    match STARTED_BY.get() {
        Some(&starter) if starter != process::id() => Err(Error::Forked),
        _ => Ok(()),
    }
}

/// Turns the status that `call` returned into a result.
pub(super) fn check(call: &'static str, status: CUresult) -> Result<(), Error> {
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        _ => Err(Error::Driver { call, code: status as u32, reason: describe(status) }),
    }
}

/// The driver's words for a status.
pub(super) fn describe(status: CUresult) -> String {
    let mut text = ptr::null();
    // SAFETY: the pointer is to a local, in which a call that succeeds leaves a C string of the driver's.
    unsafe {
        if sys::cuGetErrorString(status, &mut text) != CUresult::CUDA_SUCCESS || text.is_null() {
            return "the driver gives no description".to_owned();
        }
        CStr::from_ptr(text).to_string_lossy().into_owned()
    }
}

/// Makes sure, once, that no call through `cudarc` can panic for want of the library or of a function.
fn open() -> Result<(), Error> {
    static OPENED: OnceLock<()> = OnceLock::new();
    if OPENED.get().is_none() {
        // SAFETY: the library is the system's CUDA driver. The test comes first because `culib` panics when it
        // finds nothing.
        let driver = unsafe { sys::is_culib_present().then(|| sys::culib()) }
            .ok_or_else(|| unusable("libcuda.so.1 is not on the system's library path"))?;
        library::require(driver, &FUNCTIONS)
            .map_err(|reason| unusable(format!("libcuda is present, but {reason}")))?;
        OPENED.get_or_init(|| ());
    }
    Ok(())
}

fn unusable(reason: impl ToString) -> Error {
    Error::NoDriver { reason: reason.to_string() }
}
