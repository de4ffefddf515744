//! What the tests share: the three engines, comparisons, and arrays.

pub mod arrays;
mod compare;
#[allow(dead_code, reason = "the memory tests include this file too, and use the rest of it")]
mod driver;
mod engines;
pub mod reductions;
mod traffic;

pub use compare::*;
pub use driver::*;
pub use engines::*;
pub use traffic::*;
