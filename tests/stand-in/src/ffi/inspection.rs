//! Functions that the real driver lacks, through which tests look inside and change the machine.

use std::ffi::{CStr, c_char};

use super::{driver, initialize, injection, write_text};
use crate::{Config, Driver, Status};

/// The value of a counter: zero before `cuInit`, and `u64::MAX` for an unknown name.
///
/// # Safety
/// `name` must point to text that ends in a NUL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stand_in_counter(name: *const c_char) -> u64 {
    // SAFETY: the caller's name ends in a NUL.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    let value = match driver() {
        Ok(driver) => driver.counter(&name),
        Err(_) => Driver::new(Config::default()).counter(&name),
    };
    value.or_else(|| injection::counter(&name)).unwrap_or(u64::MAX)
}

/// Copies as much of a report as fits, with a NUL. Returns its full length, or zero if there is none.
///
/// # Safety
/// `buffer` must be null or valid for writing `capacity` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stand_in_report(index: usize, buffer: *mut u8, capacity: usize) -> usize {
    let report = driver().ok().and_then(|driver| driver.reports().get(index).map(ToString::to_string));
    let text = report.unwrap_or_default();
    // SAFETY: the caller vouches for the buffer. Without one, the length alone is wanted.
    unsafe { write_text(&text, buffer, capacity) }.ok();
    text.len()
}

/// Reports every resource that is alive as a leak, and returns the number of reports.
#[unsafe(no_mangle)]
pub extern "C" fn stand_in_report_leaks() -> u64 {
    driver().map_or(0, |driver| driver.report_leaks() as u64)
}

/// Lowers every peak to what is alive now.
#[unsafe(no_mangle)]
pub extern "C" fn stand_in_reset_peaks() {
    driver().map(Driver::reset_peaks).ok();
}

/// Makes the `n`-th call from now, in any thread, fail with `code`. Zero disarms.
#[unsafe(no_mangle)]
pub extern "C" fn stand_in_fail_at(n: u64, code: u32) {
    injection::fail_at(n, Status::from_code(code));
}

/// Sets the total memory of a device, which is added if need be. Returns a `CUresult`.
#[unsafe(no_mangle)]
pub extern "C" fn stand_in_set_memory(device: u32, bytes: u64) -> u32 {
    const MAX_DEVICES: u32 = 64;
    change(|driver| {
        let ordinal = (device < MAX_DEVICES).then_some(device as usize).ok_or(Status::InvalidDevice)?;
        driver.set_memory(ordinal, bytes as usize);
        Ok(())
    })
}

/// Sets how many of a device's bytes another process holds. Returns a `CUresult`.
#[unsafe(no_mangle)]
pub extern "C" fn stand_in_take_memory(device: u32, bytes: u64) -> u32 {
    change(|driver| {
        driver.take_memory(driver.device(device as i32)?, bytes as usize);
        Ok(())
    })
}

/// Changes the machine, starting the driver if nobody has.
fn change(apply: impl FnOnce(&Driver) -> Result<(), Status>) -> u32 {
    initialize().and_then(|()| apply(driver()?)).map_or_else(|status| status as u32, |()| 0)
}
