//! The steps of a wide sum on tensor cores.
//!
//! Each of the four threads that share a row gives the scalars of its own columns, and gets a quarter of the components, summed
//! over the columns of all four. It adds those to its own state, whose other components stay 0, so the states merge as usual.

use super::hoist::{Class, Hoisting};
use super::reducers::{LARGEST_POWERS, exp};
use super::sums::{Cells, Sums};
use super::values::Values;
use crate::base::{Precision, Ty};
use crate::compiler::graph::{self, Graph, NodeId, Reduce, TensorTerm};
use crate::compiler::ir::{Builder, Index, Instr, Op, Place, Reg, Scope, Space, TensorSum};

/// For each column of a group: its scalar or its exponent, and whether it falls back.
pub type Terms = Vec<[Reg; 2]>;

pub fn term_of(graph: &Graph, reduce: Reduce) -> Option<TensorTerm> {
    if let graph::Op::TensorTerm(term) = graph.node(reduce.weight.unwrap_or(reduce.value)).op {
        Some(term)
    } else {
        None
    }
}

/// The components of the operand.
pub fn padded_dim(graph: &Graph, term: TensorTerm) -> usize {
    graph.node(term.operand).dim / if term.precision == Precision::Exact { 2 } else { 1 }
}

/// One such sum, while the pair function holds it.
pub struct TensorSums {
    sum: TensorSum,
    term: TensorTerm,
    /// The exponent and its shift, which a row's threads keep equal.
    softmax: Option<(NodeId, Cells)>,
    total: Option<Sums>,
    quarter: Sums,
}

impl TensorSums {
    /// `sums` has all the components, in the state.
    pub fn hold(
        (b, hoisting): (&Builder, &mut Hoisting<'_>),
        (number, term): (u32, TensorTerm),
        sums: &Sums,
        softmax: Option<(NodeId, &Cells)>,
    ) -> Self {
        let (dim, len) = (hoisting.graph.node(term.column).dim, padded_dim(hoisting.graph, term));
        let mut offset = |id| hoisting.locate(id, Class::Pair).0.index.offset as usize;
        let (operand, column, row) = (offset(term.operand), offset(term.column), term.row.map(offset));
        let sum = TensorSum {
            number,
            precision: term.precision,
            dim,
            len,
            guards: term.guards.0,
            operand,
            column,
            row,
        };

        Self {
            sum,
            term,
            softmax: softmax.map(|(exponent, shift)| (exponent, shift.hold(b, true))),
            total: term.has_total.then(|| sums.part(Space::State, 0, 1).hold(b)),
            quarter: sums.part(Space::Quarter, usize::from(term.has_total), len),
        }
    }

    pub fn terms(&self, values: &Values<'_>) -> Terms {
        let scalar = self.softmax.as_ref().map_or(self.term.scalar, |softmax| softmax.0);
        (0..values.columns)
            .map(|column| [scalar, self.term.falls_back].map(|id| values.element(id, column, &0.into())))
            .collect()
    }

    /// Variables that hold the term of a thread with no column.
    pub fn no_term(&self, b: &Builder) -> [Reg; 2] {
        let nothing = b.real(if self.softmax.is_some() { f64::NEG_INFINITY } else { 0.0 });
        [nothing, b.less(b.real(1.0), b.real(0.0))].map(|initial| b.variable(initial))
    }

    pub fn step(&self, b: &Builder, mut terms: Terms) {
        if let Some((_, shift)) = &self.softmax {
            self.take_powers(b, shift, &mut terms);
        } else if let Some(total) = &self.total {
            let kept = terms.iter().map(|&[scalar, falls_back]| b.select(falls_back, b.real(0.0), scalar));
            total.add(b, &0.into(), kept);
        }
        b.push(Instr::Accumulate(self.sum, terms));
    }

    /// Replaces each exponent with its power, and adds those to the total.
    fn take_powers(&self, b: &Builder, shift: &Cells, terms: &mut Terms) {
        let (only, totals) = (&Index::from(0), self.total.as_ref().expect("a softmax has a total"));
        let (old, power) =
            (shift.get(b, only), |[exponent, _]: [Reg; 2], shift| exp(b, b.sub(exponent, shift)));
        let powers: Vec<Reg> = terms.iter().map(|&term| b.variable(power(term, old))).collect();
        let sum_of_powers = || powers[1..].iter().fold(powers[0], |sum, &power| b.add(sum, power));
        let (total, largest) = (b.variable(sum_of_powers()), b.real(LARGEST_POWERS));
        b.scope(Scope::Any(b.op(Op::AnyInWarp, &[b.less(largest, total)])), || {
            let top =
                b.op(Op::MaxInQuad, &[terms.iter().fold(old, |top, &[exponent, _]| b.max(exponent, top))]);
            let rises = b.less(largest, b.op(Op::MaxInQuad, &[total]));
            let new = b.select(rises, b.min(top, b.real(b.dtype().max_finite())), old);
            let factor = exp(b, b.sub(old, new));
            totals.rescale(b, only, factor);
            for place in self.plain_sums() {
                b.store(place.clone(), b.mul(b.load(place, Ty::Real), factor));
            }
            b.repeat(self.sum.len / 4, |k| self.quarter.rescale(b, &(&k * 4), factor));
            shift.set(b, only, new);
            powers.iter().zip(&*terms).for_each(|(&variable, &term)| b.assign(variable, power(term, new)));
            b.assign(total, sum_of_powers());
        });
        totals.add(b, only, [total]);
        terms.iter_mut().zip(powers).for_each(|(term, power)| term[0] = b.settle(power));
    }

    fn plain_sums(&self) -> impl Iterator<Item = Place> {
        (0..self.sum.len / 4).map(|k| Place::new(Space::Sums(self.sum.number), k))
    }

    pub fn end_tile(&self, b: &Builder) {
        self.total.iter().for_each(|total| total.end_tile(b));
        for (k, place) in self.plain_sums().enumerate() {
            self.quarter.add_exactly(b, &(4 * k).into(), b.load(place.clone(), Ty::Real), b.real(0.0));
            b.store(place, b.real(0.0));
        }
    }

    pub fn release(&self, b: &Builder) {
        self.softmax.iter().for_each(|(_, shift)| shift.release(b));
    }
}
