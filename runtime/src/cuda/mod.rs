//! GPUs, their memory and their kernels, through the driver API.
//!
//! All kernels of a GPU go to one stream, in order, unless a thread [names another](Gpu::on_stream). Only a
//! [`CopyQueue`] has a stream of its own.

mod api;
mod buffer;
mod context;
mod copy_queue;
mod driver;
mod event;
mod gpu;
mod guest;
mod libraries;
mod module;
mod timer;

pub use buffer::Buffer;
pub use context::Current;
pub use copy_queue::CopyQueue;
pub use driver::{Version, device_count, driver_version};
pub use event::Event;
pub use gpu::Gpu;
pub use guest::StreamAllocator;
pub use libraries::{Cublas, Cusolver, Matrix};
pub use module::{Function, Module};
pub use timer::KernelTimer;

/// Whether `KEOPSC_SANITIZE` asks for allocations that a sanitizer can tell apart.
pub fn is_sanitized() -> Result<bool, crate::Error> {
    const NAME: &str = "KEOPSC_SANITIZE";
    match crate::environment::setting(NAME) {
        None => Ok(false),
        Some(value) if value == "0" || value == "1" => Ok(value == "1"),
        Some(value) => Err(crate::Error::BadSetting {
            name: NAME,
            value: value.display().to_string(),
            expected: "0 or 1",
        }),
    }
}
