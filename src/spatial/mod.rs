//! k-d orders and trees of boxes, over any points. It knows no formula.

mod cells;
mod order;
mod points;
mod summary;
pub mod tree;

pub use cells::{AXES, BITS, Cell, CellTree, Grid};
pub use order::{GRAIN, Key, MOST_KEYS, Orders, Sorter, record_words};
pub use points::{PointSet, Subset, mix};
pub use summary::{Detail, Listed, Points, Summary};
