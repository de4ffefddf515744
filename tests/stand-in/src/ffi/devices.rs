//! Entry points for initialisation, errors, devices and contexts.

use std::ffi::{c_char, c_void};

use super::{Out, current, current_handle, driver, initialize, pop_context, push_context, write_text};
use crate::status::describe;
use crate::{Handle, Status};

const DRIVER_VERSION: i32 = 13_000;

entry_points! {
    fn cuInit(flags: u32) {
        if flags == 0 { initialize() } else { Err(Status::InvalidValue) }
    }

    fn cuDriverGetVersion(version: Out<i32>) {
        version.set(DRIVER_VERSION)
    }

    // NVRTC asks for private tables for its own cache, and does without them.
    fn cuGetExportTable(table: Out<*const c_void>, _id: *const c_void) {
        table.set(std::ptr::null())?;
        Err(Status::NotSupported)
    }

    fn cuGetErrorName(code: u32, name: Out<*const c_char>) {
        name.set(describe(code).map_or(std::ptr::null(), |(name, _)| name.as_ptr()))?;
        describe(code).map(drop).ok_or(Status::InvalidValue)
    }

    fn cuGetErrorString(code: u32, text: Out<*const c_char>) {
        text.set(describe(code).map_or(std::ptr::null(), |(_, text)| text.as_ptr()))?;
        describe(code).map(drop).ok_or(Status::InvalidValue)
    }

    fn cuDeviceGetCount(count: Out<i32>) {
        count.set(driver()?.device_count() as i32)
    }

    fn cuDeviceGet(device: Out<i32>, ordinal: i32) {
        device.set(driver()?.device(ordinal)? as i32)
    }

    fn cuDeviceGetName(name: *mut u8, capacity: i32, device: i32) {
        driver()?.device(device)?;
        let text = format!("Stand-in sm_{}", driver()?.config().arch);
        // SAFETY: the caller's buffer has `capacity` bytes.
        unsafe { write_text(&text, name, capacity.max(0) as usize) }
    }

    fn cuDeviceGetAttribute(value: Out<u32>, attribute: u32, device: i32) {
        driver()?.device(device)?;
        value.set(driver()?.attribute(attribute)?)
    }

    fn cuDeviceTotalMem_v2(bytes: Out<usize>, device: i32) {
        bytes.set(driver()?.total_memory(driver()?.device(device)?))
    }

    fn cuDevicePrimaryCtxRetain(context: Out<Handle>, device: i32) {
        context.set_with(|| driver()?.retain(device))
    }

    fn cuDevicePrimaryCtxRelease_v2(device: i32) {
        driver()?.release(device)
    }

    fn cuCtxGetCurrent(context: Out<Handle>) {
        driver()?;
        context.set(current_handle())
    }

    fn cuCtxSetCurrent(context: Handle) {
        let driver = driver()?;
        if context != 0 {
            driver.device_of(context)?;
        }
        pop_context();
        if context == 0 { Ok(()) } else { push_context(context) }
    }

    fn cuCtxPushCurrent_v2(context: Handle) {
        driver()?.device_of(context)?;
        push_context(context)
    }

    fn cuCtxPopCurrent_v2(context: Out<Handle>) {
        driver()?;
        let popped = pop_context().ok_or(Status::InvalidContext)?;
        // The caller may pass null.
        context.set(popped).or(Ok(()))
    }

    fn cuCtxGetDevice(device: Out<i32>) {
        device.set(driver()?.device_of(current_handle())? as i32)
    }

    fn cuCtxSynchronize() {
        current()?.synchronize()
    }
}
