//! Finds the wide sums that are matrix products: a scalar of each pair times a column, summed over the columns.
//!
//! That is the second product of attention. A sum of w·(y - x), as in the gradient of a distance, is Σ w·y - x·Σ w for centred
//! points. That cancels where two points are much closer to each other than to the centre, so those pairs fall back to
//! exact differences, by the same test as in `metric`. Each term's error then goes by the length of its own difference.
//!
//! Pairs whose product might not be finite fall back too, and so keep their guards.

use std::cell::RefCell;

use super::difference::Difference;
use super::dots::{high_part, largest_size};
use super::factors::Weights;
use super::metric::Distance;
use super::{
    Binary, Compare, Domain, Dot, Graph, Guards, NARROW, Op, Part, Reduce, Reducer, TensorTerm, Term, Varies,
};
use crate::base::{Dtype, Precision, Ty};

/// The components of one sum, and of all the sums over one index, that fit in the registers of four threads.
const WIDEST: usize = 128;
const MOST_COMPONENTS: usize = 256;
/// The components that one instruction takes.
const STEP: usize = 8;

pub struct TensorSums {
    precision: Precision,
    /// Each reducer that has been taken, with its components.
    taken: RefCell<Vec<(Reduce, usize)>>,
}

/// A term as a guarded product.
struct Factored<'g> {
    guards: Guards,
    scalar: Term<'g>,
    vector: Term<'g>,
}

impl<'g> Factored<'g> {
    fn of(term: Term<'g>) -> Option<Self> {
        let Op::Binary(Binary::Mul(Guards([first, second])), a, b) = term.node().op else { return None };
        let [a, b] = [a, b].map(|id| term.graph.term(id));
        let both = [(Guards([first, second]), a, b), (Guards([second, first]), b, a)];
        let (guards, scalar, vector) =
            both.into_iter().find(|own| own.1.dim() == 1 && term.varies() == Varies::PAIR)?;
        Some(Self { guards, scalar, vector })
    }

    /// The values that a softmax averages.
    fn of_weight(weight: Term<'g>) -> Option<Self> {
        let (graph, one) = (weight.graph, weight.graph.constant(1.0));
        let spread =
            |id| if let Op::Linear(_, values) = graph.node(id).op { Some(graph.term(values)) } else { None };
        let vector = weight
            .node()
            .op
            .operands()
            .into_iter()
            .filter_map(spread)
            .find(|&values| one.concat(values) == weight)?;
        Some(Self { guards: Guards::FIRST, scalar: one, vector })
    }
}

impl TensorSums {
    /// Two bf16 numbers in a slot would be of two columns, so this product takes TF32 in their place.
    pub fn new(precision: Precision) -> Self {
        Self { precision: precision.min(Precision::Tf32), taken: RefCell::default() }
    }

    /// A part of a reducer, if its sum is a GEMM. `dot` is how distances are taken.
    pub fn rewrite<'g>(
        &self,
        graph: &'g Graph,
        reduce: Reduce,
        part: Part,
        dot: Option<Dot>,
    ) -> Option<Term<'g>> {
        let Domain::Pairs { over, support: None } = reduce.domain else { return None };
        let (value, is_softmax) = (graph.term(reduce.value), reduce.reducer == Reducer::ShiftedExp);
        let Factored { guards, mut scalar, vector } = match reduce.reducer {
            Reducer::Sum => Factored::of(value)?,
            Reducer::ShiftedExp if value.dim() == 1 => Factored::of_weight(graph.term(reduce.weight?))?,
            _ => return None,
        };
        let (dim, largest) = (vector.unrepeated().dim(), largest_size(Dtype::F32));
        if dim <= NARROW || dim > WIDEST {
            return None;
        }
        let (mut column, mut row, mut centred, mut is_near) = (vector, None, [vector; 2], None);
        if vector.varies() != over.into() {
            let Op::Binary(Binary::Sub, a, b) = vector.node().op else { return None };
            let Difference { points, mapping: None } =
                Difference::of(vector, Dtype::F32).filter(|_| !is_softmax)?
            else {
                return None;
            };
            let [a, b] = [a, b].map(|id| graph.term(id));
            (scalar, column, row) =
                if a.varies() == over.into() { (scalar, a, Some(b)) } else { (-scalar, b, Some(a)) };
            centred = [over, over.other()].map(|axis| points[axis as usize]);
            is_near = Some(
                Distance { weights: Weights::None, points, mapping: None }.expand(dot, None, Dtype::F32).1,
            );
        }
        if !self.take(reduce, dim) {
            return None;
        }

        // NaN is a limit that nothing is below.
        let size = centred[0].abs().sum();
        let (tested, limit) = if is_softmax {
            (value, graph.constant(f64::INFINITY))
        } else {
            (scalar.abs(), largest / (size + 1.0))
        };
        let limit = size.less(largest).select(limit, f64::NAN);
        let term = TensorTerm {
            precision: self.precision,
            guards,
            scalar: scalar.id,
            column: column.id,
            row: row.map(|row| row.id),
            operand: self.operand(size.less(largest).select(centred[0], 0.0)).id,
            falls_back: tested
                .compare(Compare::NotLess, is_near.map_or(limit, |near| near.select(f64::NAN, limit)))
                .id,
            has_total: is_softmax || row.is_some(),
        };
        let term = graph.combine(Op::TensorTerm(term), dim + usize::from(term.has_total), Ty::Real).id;
        let sums = graph.reduce(
            if is_softmax {
                Reduce { weight: Some(term), ..reduce }
            } else {
                Reduce { value: term, ..reduce }
            },
            part,
        );
        Some(if row.is_some() { sums.slice(1, dim) - sums.slice(0, 1).guarding(centred[1]) } else { sums })
    }

    fn operand<'g>(&self, column: Term<'g>) -> Term<'g> {
        let padded = column.spread(0, 1, column.dim().next_multiple_of(STEP));
        let high = high_part(padded, 11);
        if self.precision == Precision::Exact { high.concat(padded - high) } else { high }
    }

    fn take(&self, reduce: Reduce, dim: usize) -> bool {
        let taken = &mut *self.taken.borrow_mut();
        let others = taken.iter().filter(|(other, _)| other.domain == reduce.domain && *other != reduce);
        let is_known = taken.contains(&(reduce, dim));
        let fits = others.map(|(_, dim)| dim).sum::<usize>() + dim <= MOST_COMPONENTS;
        taken.extend((fits && !is_known).then_some((reduce, dim)));
        fits
    }
}
