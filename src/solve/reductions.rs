//! The solvers' reductions, which are made once.
//!
//! An engine knows a loaded kernel by its reduction. Without this list, every refit would load its kernels again.

use std::sync::LazyLock;

use super::kernel::COTANGENT;
use crate::api::{Recent, Reduce, Reduction};
use crate::base::{Axis, Result};

/// With a weight, and the variables of a gradient.
type Key = (Reduce, Axis, String, Option<String>, Vec<String>);

pub fn shared(reduce: Reduce, over: Axis, formula: &str, weight: Option<&str>) -> Result<Reduction> {
    find((reduce, over, formula.to_owned(), weight.map(str::to_owned), Vec::new()))
}

/// The gradient of a sum over j, whose cotangent is [`COTANGENT`].
pub fn gradient(formula: &str, by: &[String]) -> Result<Reduction> {
    find((Reduce::Sum, Axis::J, formula.to_owned(), None, by.to_vec()))
}

fn find(key: Key) -> Result<Reduction> {
    static KNOWN: LazyLock<Recent<Key, Reduction, 32>> = LazyLock::new(Recent::default);
    if let Some(known) = KNOWN.find(|known| *known == key) {
        return Ok(known);
    }
    let (reduce, over, formula, weight, by) = &key;
    let reduction = match weight {
        Some(weight) => Reduction::weighted(*reduce, formula, weight)?,
        None => Reduction::new(*reduce, formula)?,
    }
    .over(*over);
    let reduction = if by.is_empty() { reduction } else { reduction.gradient(by, COTANGENT)? };
    Ok(KNOWN.insert(key, reduction))
}
