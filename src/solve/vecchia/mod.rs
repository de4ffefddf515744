//! Vecchia's approximation (1988), which conditions each point on a few near ones that come before it.
//!
//! A point's *conditioning set* is a row of indices: its neighbours, and last itself.

mod blocks;
mod search;

pub use blocks::{SetBlocks, condition, solve_neighbors};
pub use search::Search;

use crate::base::{Result, bad_input};
use crate::linalg::dense::PANEL;

/// Fills the set of a point that has too few before it.
pub const ABSENT: u32 = u32::MAX;
/// With the point itself, they fill two of the engines' row tiles.
pub const NEIGHBORS: usize = 31;
pub const MOST_NEIGHBORS: usize = PANEL - 1;

/// The place in the set, and the index, of each point that is there.
pub fn members(set: &[u32]) -> impl Iterator<Item = (usize, usize)> + Clone {
    set.iter()
        .enumerate()
        .filter(|&(_, &point)| point != ABSENT)
        .map(|(place, &point)| (place, point as usize))
}

pub fn check_sizes(points: usize, neighbors: usize) -> Result<()> {
    if neighbors > MOST_NEIGHBORS {
        return Err(bad_input!("there can be at most {MOST_NEIGHBORS} neighbours, not {neighbors}"));
    } else if points >= ABSENT as usize {
        return Err(bad_input!("there can be at most {} points, not {points}", ABSENT - 1));
    }
    Ok(())
}
