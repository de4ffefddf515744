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
