//! A top-k whose K is far above its number of terms is computed with a smaller K, and its results are padded.

use std::sync::Arc;

use super::binding::Binding;
use super::instance::Instance;
use super::{Float, Reduction};
use crate::base::{Axis, Result};
use crate::exec::Bound;

/// No K up to twice this is shortened, so that the usual ones have one kernel at every size.
const SHORTEST: usize = 1024;

/// The instance to run in place of the binding's own, if there is one.
pub fn instance<T: Float>(reduction: &Reduction, binding: &Binding<'_, T>) -> Result<Option<Arc<Instance>>> {
    let limits =
        [Axis::I, Axis::J].map(|axis| binding.geometry.len(Some(axis)).max(SHORTEST).next_power_of_two());
    let shorter = |k: usize, over: Axis| Some(limits[over as usize]).filter(|limit| k / 2 > *limit);
    let clauses = &binding.matched.recipe.clauses;
    if binding.matched.recipe.is_check
        || clauses.iter().all(|clause| clause.reduce.k().and_then(|k| shorter(k, clause.over)).is_none())
    {
        return Ok(None);
    }
    if let Some(instance) = binding.matched.shortened.find(|known| *known == limits) {
        return Ok(Some(instance));
    }
    let mut recipe = binding.matched.recipe.clone();
    for clause in &mut recipe.clauses {
        let k = clause.reduce.k().and_then(|k| shorter(k, clause.over));
        clause.reduce = k.map_or(clause.reduce, |k| clause.reduce.with_k(k));
    }
    let instance = Instance::new(&recipe, reduction.numerics(), &binding.instance().given())?;
    Ok(Some(binding.matched.shortened.insert(limits, Arc::new(instance))))
}

/// The first `dim` components of an array.
pub fn view<'a, T: Clone>(array: &Bound<'a, T>, dim: usize) -> Bound<'a, T> {
    let mut view = array.clone();
    if let [ranks, rest @ ..] = &mut view.shape[array.shape.len() - array.component_axes..] {
        *ranks = dim / rest.iter().product::<usize>();
    }
    view
}
