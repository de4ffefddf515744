//! Small types that every other folder shares.

mod axis;
mod error;
mod float;
mod function;
mod interval;
mod precision;
mod timeline;

pub use axis::Axis;
pub use error::{Error, ErrorKind, Result};
pub(crate) use error::{bad_input, suggestion};
pub use float::{Dtype, Lane, Scalar, Ty};
pub use function::Function;
pub use interval::{Interval, Lanes, WIDTH, greater, lesser};
pub use timeline::live_bytes;
pub(crate) use timeline::span;

pub use keopsc_runtime::lock;
pub use precision::Precision;
