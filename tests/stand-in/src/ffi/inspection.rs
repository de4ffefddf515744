//! Functions that the real driver lacks, through which tests look inside.

use std::ffi::{CStr, c_char};

use super::{driver, write_text};
use crate::{Config, Driver};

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
    value.unwrap_or(u64::MAX)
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
