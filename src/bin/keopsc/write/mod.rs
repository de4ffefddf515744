//! Writes results: in which format, and where to.

pub mod destination;
pub mod format;
pub mod labels;
mod picture;
pub mod store;
pub mod temporary;
