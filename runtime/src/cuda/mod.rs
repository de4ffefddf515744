//! GPUs, their memory and their kernels, through the driver API of `cudarc`.
//!
//! All work on a GPU goes to one stream, in order, so no events are needed.

mod buffer;
mod driver;
mod gpu;
mod module;

pub use buffer::Buffer;
pub use driver::{Version, device_count, driver_version};
pub use gpu::Gpu;
pub use module::{Function, Module};
