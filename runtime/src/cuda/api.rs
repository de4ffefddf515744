//! The driver's library, and its functions.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::path::Path;
use std::sync::OnceLock;

use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdevice_attribute, CUevent, CUfunction, CUfunction_attribute, CUmodule,
    CUpointer_attribute, CUresult, CUstream,
};
use libloading::Library;

use crate::Error;
use crate::library::{self, functions};
use crate::os::{self, DRIVER as NAME};

functions!(Api -> CUresult {
    fn cuInit(flags: c_uint);
    fn cuDriverGetVersion(version: *mut c_int);
    fn cuGetErrorString(status: CUresult, text: *mut *const c_char);
    fn cuDeviceGetCount(count: *mut c_int);
    fn cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    fn cuDeviceGetName(name: *mut c_char, capacity: c_int, device: CUdevice);
    fn cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice);
    fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    fn cuDevicePrimaryCtxRelease_v2(device: CUdevice);
    fn cuCtxGetCurrent(context: *mut CUcontext);
    fn cuCtxSetCurrent(context: CUcontext);
    fn cuCtxSynchronize();
    fn cuStreamIsCapturing(stream: CUstream, status: *mut c_int);
    fn cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    fn cuStreamSynchronize(stream: CUstream);
    fn cuStreamDestroy_v2(stream: CUstream);
    fn cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
    fn cuEventCreate(event: *mut CUevent, flags: c_uint);
    fn cuEventRecord(event: CUevent, stream: CUstream);
    fn cuEventSynchronize(event: CUevent);
    fn cuEventDestroy_v2(event: CUevent);
    fn cuMemHostAlloc(address: *mut *mut c_void, bytes: usize, flags: c_uint);
    fn cuMemFreeHost(address: *mut c_void);
    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    fn cuMemAlloc_v2(address: *mut u64, bytes: usize);
    fn cuMemFree_v2(address: u64);
    fn cuMemAllocAsync(address: *mut u64, bytes: usize, stream: CUstream);
    fn cuMemFreeAsync(address: u64, stream: CUstream);
    fn cuMemcpyHtoDAsync_v2(target: u64, source: *const c_void, bytes: usize, stream: CUstream);
    fn cuMemcpyDtoHAsync_v2(target: *mut c_void, source: u64, bytes: usize, stream: CUstream);
    fn cuMemsetD8Async(target: u64, value: u8, bytes: usize, stream: CUstream);
    fn cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    fn cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    fn cuFuncSetAttribute(function: CUfunction, attribute: CUfunction_attribute, value: c_int);
    fn cuModuleUnload(module: CUmodule);
    fn cuLaunchKernel(
        function: CUfunction,
        grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
        block_x: c_uint, block_y: c_uint, block_z: c_uint,
        shared_bytes: c_uint,
        stream: CUstream,
        arguments: *mut *mut c_void,
        extra: *mut *mut c_void,
    );
});

// No reduction needs these, so they are looked up when they are used.
functions!(Queries -> CUresult {
    fn cuEventElapsedTime(milliseconds: *mut f32, start: CUevent, end: CUevent);
    fn cuPointerGetAttribute(value: *mut c_void, attribute: CUpointer_attribute, address: u64);
});

/// Opens the driver, once it can be. It is never closed.
fn opened() -> Result<&'static (Library, Api), Error> {
    static OPENED: OnceLock<(Library, Api)> = OnceLock::new();
    if let Some(opened) = OPENED.get() {
        return Ok(opened);
    }
    // SAFETY: the library is the system's CUDA driver.
    let driver = unsafe { library::open(Path::new(NAME)) }.map_err(|reason| {
        if os::is_absent(NAME, &reason) {
            Error::NoDriver { reason: format!("{NAME} is not on the system's library path") }
        } else {
            unusable(reason)
        }
    })?;
    // SAFETY: the signatures are those of `cuda.h`, and the table is kept with its library.
    let api = unsafe { Api::find(&driver) }.map_err(unusable)?;
    Ok(OPENED.get_or_init(|| (driver, api)))
}

pub(super) fn api() -> Result<&'static Api, Error> {
    Ok(&opened()?.1)
}

pub(super) fn queries() -> Result<Queries, Error> {
    // SAFETY: as for `Api`.
    unsafe { Queries::find(&opened()?.0) }.map_err(unusable)
}

pub(super) fn unusable(reason: impl ToString) -> Error {
    Error::UnusableDriver { reason: reason.to_string() }
}
