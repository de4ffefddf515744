//! The parts of a solver that stay on one GPU, so that an iteration sends it nothing.

mod arrays;
mod repeated;

pub use arrays::{Parameters, Placed, Reserved};
pub use repeated::Repeated;
