//! Devices, buffers, compilers, loading and launching. Internal to keopsc, with no stable API.
//!
//! The crate knows nothing of formulas. It opens the CUDA driver and NVRTC at run time, so it builds with no
//! toolkit, and a library that is missing is an [`Error`].

pub mod cc;
#[cfg(feature = "mpi")]
pub mod communicator;
pub mod cpu;
pub mod cuda;
mod environment;
mod error;
pub mod files;
mod library;
pub mod native;
pub mod nvrtc;
mod os;
pub mod strided;

pub use error::Error;
pub use os::{available_memory, signals};

/// No invariant in keopsc spans a panic, so a poisoned lock is as good as any.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
