//! Finds the conditions outside which a reducer's terms count for nothing. Only those then need bounds, whatever they guard.

use rustc_hash::FxHashMap;

use crate::compiler::graph::{
    Binary, Compare, Graph, Guards, NodeId, Op, Reduce, Reducer, Term, Unary, Varies,
};

/// The most conditions that are tried, and the most that lie around the term of a top-k or an exponential.
const MOST_MASKS: usize = 32;
const DEEPEST: usize = 8;

struct Search<'g, F> {
    graph: &'g Graph,
    can_be_bounded: F,
    masks: FxHashMap<NodeId, bool>,
    /// For each node, a scalar that is 0 only where all its components are.
    zeros: FxHashMap<NodeId, Term<'g>>,
}

/// A scalar that is 0 only at pairs which none of the reducers needs, and else 1. `None` if no condition says so.
pub fn indicator<'g>(
    graph: &'g Graph,
    reducers: &[Reduce],
    can_be_bounded: impl Fn(NodeId) -> bool,
) -> Option<Term<'g>> {
    let mut search =
        Search { graph, can_be_bounded, masks: FxHashMap::default(), zeros: FxHashMap::default() };
    let of_reducer = |reduce: &Reduce| match reduce.reducer {
        Reducer::Sum | Reducer::ScatterAdd(_) => search.is_not_zero(reduce.value),
        Reducer::TopK(_) => search.differs(reduce.value, f64::INFINITY, DEEPEST),
        Reducer::ShiftedExp | Reducer::SoftMax => search.differs(reduce.value, f64::NEG_INFINITY, DEEPEST),
    };
    reducers.iter().map(of_reducer).reduce(either).filter(|any| any.as_constant().is_none())
}

fn either<'g>(a: Term<'g>, b: Term<'g>) -> Term<'g> {
    match (a.as_constant(), b.as_constant()) {
        (Some(0.0), _) | (_, Some(1.0)) => b,
        _ if a == b || b.as_constant() == Some(0.0) => a,
        _ => a.equals(0.0).select(b, 1.0),
    }
}

fn both<'g>(a: Term<'g>, b: Term<'g>) -> Term<'g> {
    match (a.as_constant(), b.as_constant()) {
        (Some(1.0), _) | (_, Some(0.0)) => b,
        _ if a == b || b.as_constant() == Some(1.0) => a,
        _ => a.equals(0.0).select(0.0, b),
    }
}

/// Whether a select puts a constant in place of the few pairs at which two values are equal. Such a mask says nothing of boxes.
pub fn leaves_out_equals(graph: &Graph, select: Op) -> bool {
    let Op::Select(mask, set, clear) = select else { return false };
    let is_empty = |id| {
        graph.term(id).unrepeated().as_constant().is_some_and(|value| value == 0.0 || value.is_infinite())
    };
    match graph.node(mask).op {
        Op::Compare(Compare::Equal, ..) => is_empty(set) && !is_empty(clear),
        Op::Compare(Compare::NotEqual, ..) => is_empty(clear) && !is_empty(set),
        _ => false,
    }
}

impl<'g, F: Fn(NodeId) -> bool> Search<'g, F> {
    fn select(&mut self, select: Op, mask: NodeId, [set, clear]: [Term<'g>; 2]) -> Term<'g> {
        let graph = self.graph;
        // As in a product of conditions, or in a weight of 0.
        if let Op::Compare(Compare::Equal, value, zero) = graph.node(mask).op
            && graph.term(zero).as_constant() == Some(0.0)
            && set.as_constant() == Some(0.0)
            && let Some(inner) = self.known_not_zero(value)
        {
            return both(inner, clear);
        }
        let is_useful = set != clear && graph.node(mask).dim == 1 && !leaves_out_equals(graph, select);
        if is_useful && self.masks.len() < MOST_MASKS && !self.masks.contains_key(&mask) {
            self.masks.insert(mask, (self.can_be_bounded)(mask));
        }
        match is_useful && self.masks.get(&mask) == Some(&true) {
            true => graph.term(mask).select(set, clear),
            false => either(set, clear),
        }
    }

    fn known_not_zero(&self, id: NodeId) -> Option<Term<'g>> {
        self.zeros.get(&id).copied().filter(|inner| inner.as_constant().is_none())
    }

    fn differs(&mut self, id: NodeId, empty: f64, depth: usize) -> Term<'g> {
        let (graph, op) = (self.graph, self.graph.node(id).op);
        match (op, depth.checked_sub(1)) {
            (Op::Const(bits), _) => graph.constant((f64::from_bits(bits) != empty).into()),
            (Op::Unary(Unary::Same, a), Some(depth)) => self.differs(a, empty, depth),
            (Op::Unary(Unary::Neg, a), Some(depth)) => self.differs(a, -empty, depth),
            (Op::Select(mask, set, clear), Some(depth)) => {
                self.is_not_zero(mask);
                let branches = [set, clear].map(|branch| self.differs(branch, empty, depth));
                self.select(op, mask, branches)
            }
            _ => graph.constant(1.0),
        }
    }

    fn is_not_zero(&mut self, root: NodeId) -> Term<'g> {
        let (graph, one) = (self.graph, self.graph.constant(1.0));
        let is_entered = |id| {
            graph.node(id).varies == Varies::PAIR || matches!(graph.node(id).op, Op::Unary(Unary::Same, _))
        };
        for id in graph.needed([root], |id| is_entered(id) && !self.zeros.contains_key(&id)) {
            if self.zeros.contains_key(&id) {
                continue;
            }
            let (op, of) = (graph.node(id).op, |id| self.zeros[&id]);
            // A zero absorbs the other factor if it is a guard, or if that is sure to be finite.
            let factor = |id, other, is_guard| {
                if is_guard || graph.term(other).as_constant().is_some_and(f64::is_finite) {
                    of(id)
                } else {
                    one
                }
            };
            let indicator = match op {
                Op::Const(bits) => graph.constant((f64::from_bits(bits) != 0.0).into()),
                _ if !is_entered(id) => one,
                Op::Unary(Unary::Same | Unary::Neg | Unary::Abs, a)
                    if graph.node(a).ty == graph.node(id).ty =>
                {
                    of(a)
                }
                Op::Linear(_, a) | Op::Fallback(_, a, _) => of(a),
                Op::Binary(Binary::Add | Binary::Sub, a, b) => either(of(a), of(b)),
                Op::Binary(Binary::Mul(Guards([first, second])), a, b)
                | Op::Contract(_, Guards([first, second]), a, b) => {
                    both(factor(a, b, first), factor(b, a, second))
                }
                Op::MulAdd(a, b, c) => either(both(factor(a, b, false), factor(b, a, false)), of(c)),
                Op::TensorTerm(term) if term.guards.0[0] => of(term.scalar),
                Op::Select(mask, set, clear) => self.select(op, mask, [of(set), of(clear)]),
                _ => one,
            };
            self.zeros.insert(id, indicator);
        }
        self.zeros[&root]
    }
}
