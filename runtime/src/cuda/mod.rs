//! GPUs, their memory and their kernels, through the driver API of `cudarc`.
//!
//! All kernels of a GPU go to one stream, in order. Only a [`Conduit`] has a stream of its own.

mod buffer;
mod conduit;
mod driver;
mod event;
mod gpu;
mod guest;
mod module;

pub use buffer::Buffer;
pub use conduit::Conduit;
pub use driver::{Version, device_count, driver_version};
pub use event::Event;
pub use gpu::Gpu;
pub use guest::CallersContext;
pub use module::{Function, Module};
