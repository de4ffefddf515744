//! Reductions that are known to be valid.

use keopsc::{Reduce, Reduction};

pub fn reduce(reduce: Reduce, formula: &str) -> Reduction {
    Reduction::new(reduce, formula).unwrap()
}

pub fn sum(formula: &str) -> Reduction {
    reduce(Reduce::Sum, formula)
}

/// The gradients, for the cotangent `e`.
pub fn gradient(reduction: &Reduction, by: &[&str]) -> Reduction {
    reduction.gradient(by, "e").unwrap()
}

/// All of them in one pass.
pub fn joined(reductions: impl IntoIterator<Item = Reduction>) -> Reduction {
    reductions.into_iter().reduce(|first, second| first.and(second).unwrap()).unwrap()
}
