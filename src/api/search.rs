//! A reduction over points that stay the same, which keeps its tree.

use std::fmt;
use std::sync::Arc;

use super::binding::Binding;
use super::recent::Recent;
use super::{Args, Engine, Float, Operand, Output, Reduce, Reduction};
use crate::base::{Axis, Result, bad_input};
use crate::compiler::graph::{Array, Varies};
use crate::compiler::language::Variable;
use crate::compiler::schedule::Machine;
use crate::exec::{Memory, PairList, Pruning};
use crate::prune::KeptTree;

/// With more queries than one for this many points, it is faster to order the queries too.
const POINTS_FOR_EACH_QUERY: usize = 128;
/// A listed pair takes about this many times as long as one of a dense run, and this many bytes.
const LISTED_PAIR: [usize; 2] = [8, 32];

/// A reduction whose variables of j stay the same, such as a search for neighbours. Made by [`Engine::search`].
///
/// It has a copy of those arrays, and keeps the tree that its first run makes of them. A few more queries then cost what their
/// neighbours do, and not M. The results are those of an ordinary run, which it falls back on where the tree would not help.
///
/// ```
/// use keopsc::{Args, Device, Engine, Reduce, Reduction};
///
/// let y: Vec<f32> = (0..100_000).map(|k| k as f32).collect();
/// let nearest = Reduction::new(Reduce::ArgKMin(2), "Abs(x-y)")?;
/// let search = Engine::new(Device::Auto)?.search(&nearest, &Args::new().j("y", &y))?;
/// let found = search.run_all(&Args::new().i("x", &[41.7]))?.remove(0).into_indices().unwrap();
/// assert_eq!(found.as_slice(), Some(&[42, 41][..]));
/// # Ok::<(), keopsc::Error>(())
/// ```
pub struct Search<T: 'static> {
    engine: Engine,
    reduction: Reduction,
    fixed: Vec<(String, Option<Varies>, Operand<'static, T>)>,
    /// By the instance that the queries' kinds lead to. There is none if its terms cannot be bounded.
    trees: Recent<u64, Option<Arc<KeptTree>>, 2>,
}

impl<T> fmt::Debug for Search<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Search").field("reduction", &self.reduction).finish_non_exhaustive()
    }
}

impl Engine {
    /// Copies the arrays that stay the same from one query to the next: every variable of j, and any parameters.
    pub fn search<T: Float>(&self, reduction: &Reduction, fixed: &Args<'_, T>) -> Result<Search<T>> {
        if fixed.ranges.is_some() || fixed.blocks.is_some() || fixed.pairs.is_some() {
            return Err(bad_input!("ranges, blocks and lists of pairs go with the queries of a search"));
        }
        let fixed = fixed
            .entries
            .iter()
            .map(|entry| Ok((entry.name.to_owned(), entry.role, entry.operand.copied()?)));
        Ok(Search {
            engine: self.clone(),
            reduction: reduction.clone(),
            fixed: fixed.collect::<Result<_>>()?,
            trees: Recent::default(),
        })
    }
}

impl<T: Float> Search<T> {
    /// Runs on the other variables, and returns every output, values before indices.
    pub fn run_all(&self, queries: &Args<'_, T>) -> Result<Vec<Output<T>>> {
        let args = self.fixed.iter().fold(queries.clone(), |args: Args<'_, T>, (name, role, array)| {
            args.bind(name, *role, array.clone())
        });
        let candidates = T::bind(&self.reduction, &args).and_then(|binding| T::candidates(self, &binding));
        match &self.engine.ranks().agree(candidates)? {
            Some(candidates) => self.engine.run_all(&self.reduction, &args.pairs(candidates)),
            None => self.engine.run_all(&self.reduction, &args),
        }
    }

    pub(super) fn candidates(&self, binding: &Binding<'_, T>) -> Result<Option<PairList>> {
        let (instance, geometry, recipe) = (binding.instance(), &binding.geometry, self.reduction.recipe());
        let is_fixed = |variable: &&Variable| self.fixed.iter().any(|own| variable.answers_to(&own.0));
        if let Some(variable) =
            instance.variables.iter().find(|variable| variable.varies == Varies::J && !is_fixed(variable))
        {
            return Err(bad_input!(
                "`{}` is a variable of j, so it must be given when the search is made",
                variable.label()
            ));
        }
        // A mean would count the candidates alone, and the others have a value for every pair or column.
        let suits = recipe.derivations.is_empty()
            && recipe.clauses.iter().all(|clause| {
                clause.over == Axis::J && !matches!(clause.reduce, Reduce::Mean | Reduce::None)
            })
            && self.reduction.settings().pruning != Pruning::Never
            && (binding.ranges, binding.blocks, binding.pairs) == (None, None, None)
            && binding.variables.iter().all(|array| array.data.is_on_host())
            && geometry.batch.is_empty()
            && (1..=geometry.m / POINTS_FOR_EACH_QUERY).contains(&geometry.n)
            && geometry.m < u32::MAX as usize;
        if !suits {
            return Ok(None);
        }
        let (arrays, budget) = ((&binding.variables[..], geometry), self.engine.budget());
        let tree = self.trees.find(|&id| id == instance.id).unwrap_or_else(|| {
            let mut kernels = instance.lower(T::DTYPE, Machine::Interpreter).kernels;
            kernels.retain(|kernel| kernel.rows.and(kernel.columns).is_some());
            let tape =
                kernels.pop().filter(|_| kernels.is_empty()).and_then(|kernel| kernel.tape).filter(|tape| {
                    tape.arrays().all(|array| !matches!(array, Array::Temporary(_)))
                        && budget.check(&Memory::host(2 * KeptTree::bytes(tape, geometry.m))).is_ok()
                });
            self.trees.insert(
                instance.id,
                tape.map(|tape| Arc::new(KeptTree::new(tape, arrays, self.engine.pool()))),
            )
        });
        let most =
            (geometry.n * geometry.m / LISTED_PAIR[0]).min(geometry.m).min(budget.bytes() / LISTED_PAIR[1]);
        let found = tree.and_then(|tree| tree.candidates(arrays, self.reduction.settings().tolerance, most));
        found.map(|[offsets, columns]| PairList::of(&[], geometry.n, offsets, columns)).transpose()
    }
}
