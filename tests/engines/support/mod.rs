//! What the tests share: the three engines, comparisons, and arrays.

pub mod arrays;
mod compare;
mod driver;
mod engines;
pub mod reductions;

pub use compare::*;
pub use driver::*;
pub use engines::*;
