//! Finds the wide contractions that are matrix products of the rows by the columns.
//!
//! A dot product of a row and a column is one once its weights have joined the row. A squared distance is expanded into
//! one, which halves its work, and lets tensor cores do it. The pairs that the expansion would spoil fall back to exact differences.
//!
//! Distances that are ranked, or that decide a jump, always come from exact differences. `ReLU`, `Maximum` and
//! `Clamp` have no jump, but their slopes do.

use rustc_hash::FxHashSet;

use super::dots::{self, largest_size};
use super::enclosure::enclose_dot;
use super::factors::Factors;
use super::metric::{Distance, expand_local};
use super::rebuild::{Sensitivity, copy, rebuild};
use super::tensor_sums::TensorSums;
use super::tolerance::Tolerances;
use super::{
    Compare, Domain, Dot, Graph, Guards, NARROW, Node, NodeId, Op, Reduce, Reducer, Root, Term, Varies,
    bounds,
};
use crate::base::{Dtype, Precision, Ty};

/// How a machine computes products. `None` is one multiply-add for each component.
#[derive(Clone, Copy)]
pub struct GemmStrategy {
    pub values: Option<Dot>,
    /// Whether a top-k had better start from bounds on its terms.
    pub uses_bounds: bool,
    pub bounds: Option<Dot>,
    /// The precision of wide sums on tensor cores, if it has those.
    pub sums: Option<Precision>,
    /// Whether each row visits only its own selected pairs, so that rows have no columns in common.
    pub lists_pairs: bool,
}

/// Contractions that an ordering or a jump depends on keep their exact values. For an ordering, a product rules
/// out most pairs beforehand.
pub fn find_gemms(graph: &Graph, roots: &[Root], strategy: GemmStrategy, dtype: Dtype) -> (Graph, Vec<Root>) {
    // A bound needs the centre first, which would take its reducer out of a kernel that others share.
    let uses_bounds = strategy.uses_bounds && has_one_reducer_of_pairs(graph, roots);
    let (tolerances, sums) = (Tolerances::find(graph, roots), strategy.sums.map(TensorSums::new));
    let listed = if strategy.lists_pairs { of_selected_pairs(graph, roots) } else { FxHashSet::default() };
    rebuild(graph, roots, Sensitivity::Free, |context, id, graph, node: Node| {
        if let Op::Reduce(reduce @ Reduce { reducer: Reducer::TopK(_), .. }, part) = node.op {
            let is_exact =
                context.facts[&context.old.node(id).op.operands()[0]].sensitivity == Sensitivity::Exact;
            let enclose = |term| {
                let factors = candidate(term, dtype)
                    .filter(|factors| uses_bounds && is_exact && factors.scales.is_empty())?;
                match (factors.row_and_column().filter(|_| factors.is_bare()), strategy.bounds) {
                    (Some((x, y)), Some(Dot::Int16)) => Some(enclose_dot(x, y, dtype)),
                    _ => Some(Distance::of(&factors)?.enclose(strategy.bounds, dtype)),
                }
            };
            let lower = bounds::lower(graph.term(reduce.value), &enclose)?;
            return Some(graph.reduce(Reduce { weight: Some(lower.id), ..reduce }, part));
        }
        if let Op::Reduce(reduce, part) = node.op {
            return sums.as_ref()?.rewrite(graph, reduce, part, strategy.values);
        }
        let exact = graph.insert(node);
        let bare = unguarded(exact);
        let factors = candidate(bare, dtype)
            .filter(|_| context.facts[&id].sensitivity != Sensitivity::Exact && !listed.contains(&id))?;
        // Scales are applied after the product, so its own absolute tolerance is not that of the node.
        let tolerance = tolerances
            .of(id, graph, |factor| copy(context.old, factor, graph))
            .filter(|tolerance| factors.scales.is_empty() && tolerance.varies() != Varies::PAIR);
        let (estimate, falls_back) = estimate(&factors, strategy.values, tolerance, dtype)
            .or_else(|| (bare != exact).then(|| (bare, is_not_finite(bare))))?;
        Some(graph.combine(Op::Fallback(falls_back.id, exact.id, estimate.id), 1, Ty::Real))
    })
}

/// The factors of a sum that is wide, or is a distance through a matrix.
fn candidate(sum: Term<'_>, dtype: Dtype) -> Option<Factors<'_>> {
    Factors::of(sum, dtype).filter(|factors| factors.dim > NARROW || Distance::of(factors).is_some())
}

/// Guards cost as much as the product itself, and they change only a result that would be NaN.
fn unguarded(term: Term<'_>) -> Term<'_> {
    match term.node() {
        node @ Node { op: Op::Contract(map, _, a, b), dim: 1, .. } => {
            term.graph.insert(Node { op: Op::Contract(map, Guards::NONE, a, b), ..node })
        }
        _ => term,
    }
}

fn is_not_finite(term: Term<'_>) -> Term<'_> {
    term.abs().compare(Compare::NotLess, f64::INFINITY)
}

/// The sum by a matrix product, and the mask of the pairs where that cannot be trusted.
fn estimate<'g>(
    factors: &Factors<'g>,
    dot: Option<Dot>,
    tolerance: Option<Term<'g>>,
    dtype: Dtype,
) -> Option<(Term<'g>, Term<'g>)> {
    let (product, falls_back) = match (Distance::of(factors), factors.row_and_column()) {
        (Some(distance), _) => distance.expand(dot, tolerance, dtype),
        (None, None) => expand_local(factors, dot, tolerance, dtype)?,
        (None, Some(_)) if factors.is_bare() && !matches!(dot, Some(Dot::Tensor(_))) => return None,
        (None, Some((x, y))) => {
            let product = dots::product(dot, x, y);
            // Splitting turns infinities, and the largest finite numbers, into NaN. Gathered factors may overflow.
            (product, is_not_finite(product))
        }
    };
    if factors.scales.is_empty() {
        return Some((product, falls_back));
    }
    // The scales may be what keeps the terms from overflowing or underflowing.
    let largest = largest_size(dtype);
    let size = falls_back.select(0.0, product.abs().less(largest).select(product.abs(), 0.0));
    let scaled = factors.scales.iter().fold(product, |product, &(op, scale)| product.binary(op, scale));
    Some((scaled, size.less(1.0 / largest)))
}

fn has_one_reducer_of_pairs(graph: &Graph, roots: &[Root]) -> bool {
    let nodes = graph.needed(roots.iter().map(|root| root.node), |_| true);
    let mut reducers = nodes.into_iter().filter_map(|id| match graph.node(id).op {
        Op::Reduce(reduce @ Reduce { domain: Domain::Pairs { support: None, .. }, .. }, _) => Some(reduce),
        _ => None,
    });
    reducers.next().is_some_and(|first| reducers.all(|other| other == first))
}

/// The nodes that the reducers with a support compute.
fn of_selected_pairs(graph: &Graph, roots: &[Root]) -> FxHashSet<NodeId> {
    let nodes =
        graph.needed(roots.iter().map(|root| root.node), |_| true).into_iter().map(|id| graph.node(id).op);
    let reducers =
        nodes.filter(|op| matches!(op, Op::Reduce(reduce, _) if reduce.domain.support().is_some()));
    graph
        .needed(reducers.flat_map(Op::operands), |id| graph.node(id).varies == Varies::PAIR)
        .into_iter()
        .collect()
}
