//! Skips the pairs that cannot matter, for any formula.
//!
//! At compile time, a [`Screen`](crate::screen::Screen) turns the terms of a pass into a tape over intervals. At run time the points are
//! put in an order with compact tiles, and a scout finds the tiles of columns that each band of rows needs. An engine
//! sees only the outcome: an order of the points, and a pattern.

mod bar;
mod cloud;
mod costs;
mod estimate;
mod keys;
mod order;
mod pieces;
mod planner;
mod quota;
mod runs;
mod scout;
mod tree;

pub use costs::Rates;
pub use order::Orders;
pub use planner::{Piece, Planner};
pub use quota::{Quota, Quotas};

use crate::run::Pool;

/// Shares tasks that need no memory of their own among all the threads.
fn in_parallel<I: Send>(
    pool: &Pool,
    count: usize,
    tasks: impl Iterator<Item = I> + Send,
    work: impl Fn(I) + Sync,
) {
    pool.for_each(&mut vec![(); pool.threads()], count, tasks, |(), task| work(task));
}
