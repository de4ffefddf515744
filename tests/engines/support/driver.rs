//! The stand-in CUDA driver.

use std::ffi::{CString, c_char};
use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;

/// Builds the stand-in driver and opens it, so that the product finds it as `libcuda.so.1`.
/// `KEOPSC_TEST_GPU` leaves the real driver in its place.
pub fn stand_in() -> Option<&'static libloading::Library> {
    static LIBRARY: OnceLock<Option<libloading::Library>> = OnceLock::new();
    let open = || {
        let target = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("..");
        let mut build = Command::new(env!("CARGO"));
        build.args(["build", "--quiet", "-p", "keopsc-stand-in", "--target-dir"]).arg(&target);
        assert!(build.current_dir(env!("CARGO_MANIFEST_DIR")).status().unwrap().success());
        // SAFETY: the stand-in runs no code when it is loaded, and is never unloaded.
        unsafe { libloading::Library::new(target.join("debug/libkeopsc_stand_in.so")) }.unwrap()
    };
    LIBRARY.get_or_init(|| std::env::var_os("KEOPSC_TEST_GPU").is_none().then(open)).as_ref()
}

/// One of the stand-in's counters. A real driver has none.
pub fn counter(name: &str) -> Option<u64> {
    let (library, text) = (stand_in()?, CString::new(name).unwrap());
    // SAFETY: this is the function's signature, and the name ends in a null.
    let count = unsafe {
        library.get::<unsafe extern "C" fn(*const c_char) -> u64>(b"stand_in_counter").unwrap()(text.as_ptr())
    };
    assert_ne!(count, u64::MAX, "there is no counter `{name}`");
    Some(count)
}

/// Sets the total memory of a device, which is added if need be. Like the rest below, it acts on the whole process.
pub fn set_memory(device: u32, bytes: u64) {
    // SAFETY: this is the function's signature.
    assert_eq!(unsafe { control::<extern "C" fn(u32, u64) -> u32>("stand_in_set_memory") }(device, bytes), 0);
}

/// Sets how many of a device's bytes another process holds.
pub fn take_memory(device: u32, bytes: u64) {
    // SAFETY: this is the function's signature.
    let take = unsafe { control::<extern "C" fn(u32, u64) -> u32>("stand_in_take_memory") };
    assert_eq!(take(device, bytes), 0);
}

/// Lowers every peak to what is alive now.
pub fn reset_peaks() {
    if stand_in().is_some() {
        // SAFETY: this is the function's signature.
        (unsafe { control::<extern "C" fn()>("stand_in_reset_peaks") })();
    }
}

/// Makes the `n`-th driver call from now fail with `code`. Zero disarms.
pub fn fail_at(n: u64, code: u32) {
    // SAFETY: this is the function's signature.
    (unsafe { control::<extern "C" fn(u64, u32)>("stand_in_fail_at") })(n, code);
}

/// # Safety
/// `F` must be the type of the function called `name`.
unsafe fn control<F: Copy>(name: &str) -> F {
    // SAFETY: the caller vouches for the type, and the library is never unloaded.
    unsafe { *stand_in().expect("a real driver cannot be controlled").get::<F>(name).unwrap() }
}
