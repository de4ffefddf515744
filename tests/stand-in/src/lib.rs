//! A CUDA driver for tests: it executes the PTX that NVRTC made on the CPU, and checks every access.
//!
//! A module image goes through `image`, `ptx` and `decode` once, and `machine` runs the result.
//! [`Driver`] holds the devices and their resources, and `ffi` exports one of them as `libcuda.so.1`.

mod config;
mod counters;
mod decode;
mod driver;
mod fault;
mod ffi;
mod image;
mod machine;
mod memory;
mod ptx;
mod status;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use config::Config;
pub use driver::{Context, Driver, Handle};
pub use fault::{Fault, FaultKind};
pub use machine::Geometry;
pub use status::Status;

/// Locks a mutex even if a failing test has poisoned it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
