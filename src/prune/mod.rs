//! Skips the pairs that cannot matter, for any formula.
//!
//! At compile time, an [`IntervalTape`](crate::compiler::interval::IntervalTape) turns the terms of a kernel into a tape over intervals. At run time the points are
//! put in an order with compact tiles, and a traversal finds the tiles of columns that each row tile of rows needs. An engine
//! sees only the outcome: an order of the points, and a block CSR.

mod costs;
mod estimate;
mod kept;
mod keys;
mod pieces;
mod plan;
mod planner;
mod runs;
mod source;
mod threshold;
mod traversal;

pub use kept::KeptTree;
pub use source::{Pruner, describe, skipped};
