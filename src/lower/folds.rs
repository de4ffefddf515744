//! Each fold as four small programs over a lane's state: start, step, merge and finish.

use std::f64::consts::LOG2_E;

use super::Options;
use super::forms::Forms;
use super::passes::FoldUse;
use super::ranking::{Entry, Ranking};
use super::sums::{Cells, Sums};
use super::values::{Value, Values, call, sweep};
use crate::body::{Builder, Index, Reg, Scope, Space};
use crate::float::Ty;
use crate::function::Function;
use crate::graph::{Fold, Graph, NodeId, Part, Reduce};

/// The shift moves only when the powers of a group of columns add up to more than this. Moving it at every new
/// maximum would cost a comparison for each pair, and add a rounding for each term of a rising sequence.
const LARGEST_POWERS: f64 = 256.0;

fn position(graph: &Graph, fold: &FoldUse) -> Option<NodeId> {
    let tracks = fold.indices || matches!(fold.reduce.fold, Fold::Least(k) if k > 1);
    tracks.then(|| graph.position(fold.reduce.domain.over()).id)
}

/// The nodes that the pair body must compute for a fold.
pub fn operands(graph: &Graph, fold: &FoldUse) -> impl Iterator<Item = NodeId> {
    [Some(fold.reduce.value), fold.reduce.weight, position(graph, fold)].into_iter().flatten()
}

#[derive(Clone)]
enum Kind {
    Sum(Sums),
    ShiftedExp {
        shift: Cells,
        sums: Sums,
    },
    /// For each component, a [`Ranking`] of `len` entries, or the least value alone. `worst` has their first values.
    Least {
        len: usize,
        worst: Cells,
    },
}

#[derive(Clone)]
pub struct FoldState {
    reduce: Reduce,
    position: Option<NodeId>,
    /// Of the folded value.
    dim: usize,
    unrolled: bool,
    kind: Kind,
}

fn exp(b: &Builder, x: Reg) -> Reg {
    call(b, Function::Exp2, &[b.mul(x, b.real(LOG2_E))])
}

fn ranking<'a>(builder: &'a Builder, len: usize, worst: &Cells, component: &Index) -> Ranking<'a> {
    Ranking { builder, first: worst.slot(component), len }
}

impl FoldState {
    pub fn ranks(&self) -> bool {
        self.position.is_some()
    }

    /// Takes its slots at the end of the state.
    pub fn new(graph: &Graph, fold: &FoldUse, forms: &Forms, options: Options, state: &mut usize) -> Self {
        let (reduce, dtype, position) = (fold.reduce, options.dtype, position(graph, fold));
        let nodes = || [reduce.value].into_iter().chain(reduce.weight).map(|id| (id, graph.node(id).dim));
        let dim = graph.node(reduce.value).dim;
        let mut sums = || {
            let dim = nodes().map(|(_, dim)| dim).max().unwrap_or(1);
            Sums::new(dim, forms.unrolled(dim, nodes()), options.scheme, dtype, state)
        };
        let kind = match reduce.fold {
            Fold::Sum => Kind::Sum(sums()),
            Fold::ShiftedExp => {
                Kind::ShiftedExp { sums: sums(), shift: Cells::new(dim, Ty::Real, dtype, state) }
            }
            Fold::Least(len) => {
                let stride = len * (1 + position.map_or(0, |_| Ty::Double.slots(dtype)));
                let worst = Cells::strided(*state, stride, dim, Ty::Real);
                *state += dim * stride;
                Kind::Least { len, worst }
            }
        };
        Self { reduce, position, dim, unrolled: forms.unrolled(dim, nodes()), kind }
    }

    pub fn start(&self, b: &Builder) {
        match &self.kind {
            Kind::Sum(sums) => sums.start(b),
            Kind::ShiftedExp { shift, sums } => {
                // A finite shift makes terms of minus infinity add 0, not NaN.
                shift.fill(b, -b.dtype().max_finite());
                sums.start(b);
            }
            Kind::Least { worst, .. } if self.position.is_none() => worst.fill(b, f64::INFINITY),
            Kind::Least { len, worst } => {
                sweep(b, self.dim, self.dim == 1, |component| ranking(b, *len, worst, component).start())
            }
        }
    }

    /// Brings into registers what each step needs.
    pub fn hold(&self, b: &Builder) -> Self {
        let kind = match &self.kind {
            Kind::Sum(sums) => Kind::Sum(sums.hold(b)),
            Kind::ShiftedExp { shift, sums } => {
                Kind::ShiftedExp { shift: shift.hold(b, self.unrolled), sums: sums.hold(b) }
            }
            Kind::Least { len, worst } => Kind::Least { len: *len, worst: worst.hold(b, self.unrolled) },
        };
        Self { kind, ..*self }
    }

    pub fn end_tile(&self, b: &Builder) {
        if let Kind::Sum(sums) | Kind::ShiftedExp { sums, .. } = &self.kind {
            sums.end_tile(b);
        }
    }

    pub fn release(&self, b: &Builder) {
        match &self.kind {
            Kind::Sum(sums) => sums.release(b),
            Kind::ShiftedExp { shift, sums } => {
                shift.release(b);
                sums.release(b);
            }
            Kind::Least { worst, .. } => worst.release(b),
        }
    }

    /// Visits the sums that share the shift of one component.
    fn sums_of(
        &self,
        b: &Builder,
        sums: &Sums,
        unrolled: bool,
        component: &Index,
        mut visit: impl FnMut(&Index),
    ) {
        if self.dim == sums.dim { visit(component) } else { sweep(b, sums.dim, unrolled, visit) }
    }

    pub fn step(&self, values: &Values<'_>) {
        let b = values.builder;
        sweep(b, self.dim, self.unrolled, |component| {
            let terms: Vec<Reg> = (0..values.columns)
                .map(|column| values.element(self.reduce.value, column, component))
                .collect();
            match &self.kind {
                Kind::Sum(sums) => sums.add(b, component, terms),
                Kind::ShiftedExp { shift, sums } => self.step_exp(values, shift, sums, component, &terms),
                Kind::Least { len, worst } => self.step_least(values, *len, worst, component, &terms),
            }
        });
    }

    fn step_exp(&self, values: &Values<'_>, shift: &Cells, sums: &Sums, component: &Index, terms: &[Reg]) {
        let b = values.builder;
        let old = shift.get(b, component);
        let power = |term, shift| exp(b, b.sub(term, shift));
        let powers: Vec<Reg> = terms.iter().map(|&term| b.variable(power(term, old))).collect();
        let sum_of_powers = || powers[1..].iter().fold(powers[0], |sum, &power| b.add(sum, power));
        let total = b.variable(sum_of_powers());
        let rises = b.less(b.real(LARGEST_POWERS), total);
        b.scope(Scope::Any(rises), || {
            let top = terms.iter().fold(old, |top, &term| b.max(term, top));
            let new = b.select(rises, b.min(top, b.real(b.dtype().max_finite())), old);
            let factor = power(old, new);
            self.sums_of(b, sums, sums.unrolled, component, |index| sums.rescale(b, index, factor));
            shift.set(b, component, new);
            powers.iter().zip(terms).for_each(|(&variable, &term)| b.assign(variable, power(term, new)));
            b.assign(total, sum_of_powers());
        });
        let powers: Vec<Reg> = powers.iter().map(|&power| b.settle(power)).collect();
        self.sums_of(b, sums, sums.unrolled, component, |index| match self.reduce.weight {
            None if sums.is_blocked() => sums.add(b, index, [total]),
            None => sums.add(b, index, powers.iter().copied()),
            Some(weight) => sums.add(
                b,
                index,
                powers
                    .iter()
                    .enumerate()
                    .map(|(column, &power)| b.mul(power, values.element(weight, column, index))),
            ),
        });
    }

    fn step_least(&self, values: &Values<'_>, len: usize, worst: &Cells, component: &Index, terms: &[Reg]) {
        let b = values.builder;
        let bound = worst.get(b, component);
        let least = terms.iter().fold(bound, |least, &term| b.min(term, least));
        let Some(position) = self.position else { return worst.set(b, component, least) };
        b.scope(Scope::Any(b.less(least, bound)), || {
            for (column, &value) in terms.iter().enumerate() {
                let enters = b.less(value, worst.get(b, component));
                b.scope(Scope::Any(enters), || {
                    ranking(b, len, worst, component)
                        .push(enters, Entry { value, index: values.element(position, column, component) });
                    worst.reload(b, component);
                });
            }
        });
    }

    pub fn merge(&self, b: &Builder) {
        sweep(b, self.dim, self.dim == 1, |component| match &self.kind {
            Kind::Sum(sums) => sums.merge(b, component, b.real(1.0)),
            Kind::ShiftedExp { shift, sums } => {
                let (own, other) = (shift.get(b, component), shift.load(b, Space::Other, component));
                let new = b.max(own, other);
                let factors = [own, other].map(|old| exp(b, b.sub(old, new)));
                self.sums_of(b, sums, false, component, |index| {
                    sums.rescale(b, index, factors[0]);
                    sums.merge(b, index, factors[1]);
                });
                shift.set(b, component, new);
            }
            Kind::Least { worst, .. } if self.position.is_none() => {
                worst.set(
                    b,
                    component,
                    b.min(worst.load(b, Space::Other, component), worst.get(b, component)),
                );
            }
            Kind::Least { len, worst } => ranking(b, *len, worst, component).merge(),
        });
    }

    /// The fold's results, as the nodes of the graph that stand for them.
    pub fn finish(&self, b: &Builder, graph: &Graph) -> Vec<(NodeId, Value)> {
        let part = |part| graph.reduce(self.reduce, part).id;
        match &self.kind {
            Kind::Sum(sums) => vec![(part(Part::Values), sums.totals(b))],
            Kind::ShiftedExp { shift, sums } => {
                vec![(part(Part::Values), sums.totals(b)), (part(Part::Shift), shift.as_value())]
            }
            Kind::Least { worst, .. } if self.position.is_none() => {
                vec![(part(Part::Values), worst.as_value())]
            }
            Kind::Least { len, worst } => {
                let sorted = [Ty::Real, Ty::Double].map(|ty| Value::scratch(b, len * self.dim, ty));
                sweep(b, self.dim, self.dim == 1, |component| {
                    ranking(b, *len, worst, component).finish(&sorted, component, self.dim)
                });
                [part(Part::Values), part(Part::Indices)].into_iter().zip(sorted).collect()
            }
        }
    }
}
