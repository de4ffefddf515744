//! Each reducer as four small programs over a lane's state: start, step, merge and finish.

use std::f64::consts::LOG2_E;

use super::Options;
use super::forms::Forms;
use super::hoist::{Class, Hoisting};
use super::kernels::ReducerUse;
use super::sums::{Cells, Sums};
use super::tensor_sums::{self, TensorSums};
use super::top_k::{TopK, Waiting};
use super::values::{Value, Values, call, sweep};
use crate::base::{Function, Ty};
use crate::compiler::graph::{self, Graph, Guards, NodeId, Part, Reduce, Reducer, TensorTerm};
use crate::compiler::ir::{Builder, Dialect, Index, Instr, Op, Place, Reg, Scope, Space};

/// The shift moves only when the powers of a group of columns add up to more than this. Moving it at every new
/// maximum would cost a comparison for each pair, and add a rounding for each term of a rising sequence.
pub const LARGEST_POWERS: f64 = 256.0;
/// For a longer top-k, reading the thresholds would cost more than the insertions that they save.
const MOST_THRESHOLDS: usize = 128;

fn position(graph: &Graph, reducer: &ReducerUse) -> Option<NodeId> {
    let tracks = reducer.indices
        || bounded(reducer.reduce).is_some()
        || matches!(reducer.reduce.reducer, Reducer::TopK(k) if k > 1);
    tracks.then(|| graph.position(reducer.reduce.domain.over()).id)
}

/// The term of a top-k that has a lower bound. It is computed only where that bound does not rule it out.
pub fn bounded(reduce: Reduce) -> Option<NodeId> {
    (matches!(reduce.reducer, Reducer::TopK(_)) && reduce.weight.is_some()).then_some(reduce.value)
}

/// The nodes that the pair function must always compute for a reducer.
pub fn operands(graph: &Graph, reducer: &ReducerUse) -> Vec<NodeId> {
    match tensor_sums::term_of(graph, reducer.reduce) {
        Some(TensorTerm { scalar, operand, falls_back, .. }) => {
            vec![reducer.reduce.weight.map_or(scalar, |_| reducer.reduce.value), operand, falls_back]
        }
        None => operands_of(reducer.reduce, position(graph, reducer)).collect(),
    }
}

fn operands_of(reduce: Reduce, position: Option<NodeId>) -> impl Iterator<Item = NodeId> {
    [bounded(reduce).is_none().then_some(reduce.value), reduce.weight, position].into_iter().flatten()
}

#[derive(Clone)]
enum Kind {
    Sum(Sums),
    ShiftedExp {
        shift: Cells,
        sums: Sums,
    },
    /// For each component, a [`TopK`] of `len` entries, or the least value alone. `worst` has their first values.
    TopK {
        len: usize,
        worst: Cells,
    },
    ScatterAdd {
        len: usize,
        sums: Cells,
        /// With a support, only one pair has a term other than 0 for each place.
        errors: Option<Cells>,
    },
}

#[derive(Clone)]
pub struct ReducerState {
    reduce: Reduce,
    position: Option<NodeId>,
    keys: bool,
    /// Of the term.
    dim: usize,
    unrolled: bool,
    kind: Kind,
    waiting: Option<Waiting>,
    tensor_term: Option<TensorTerm>,
    /// The first slot of the thresholds that the splits of a top-k share.
    thresholds: Option<usize>,
}

pub fn exp(b: &Builder, x: Reg) -> Reg {
    call(b, Function::Exp2, &[b.mul(x, b.real(LOG2_E))])
}

fn top_k<'a>(builder: &'a Builder, len: usize, worst: &Cells, component: &Index) -> TopK<'a> {
    TopK { builder, first: worst.slot(component), len, thresholds: None }
}

/// Flags each column that is set in the [`ReducerState::flags`] of any top-k.
pub fn flag_columns(values: &Values<'_>, flags: &[Vec<Reg>]) {
    let b = values.builder;
    for column in 0..values.columns {
        let any = flags.iter().map(|masks| masks[column]).reduce(|any, mask| b.or(any, mask));
        any.into_iter().for_each(|any| b.push(Instr::Flag(any, column)));
    }
}

/// Flags the columns that may enter one of these top-k reducers, in a branch for the whole group.
pub fn flag_rarely(values: &Values<'_>, reducers: &[&ReducerState]) {
    let (b, only) = (values.builder, &Index::from(0));
    let masks = reducers.iter().map(|reducer| reducer.any_may_enter(b, only, &reducer.terms(values, only)));
    let Some(any) = masks.reduce(|any, mask| b.or(any, mask)) else { return };
    // The inner branch is each row's own.
    b.scope(Scope::Any(any), || {
        b.scope(Scope::Any(any), || {
            flag_columns(values, &Vec::from_iter(reducers.iter().map(|reducer| reducer.flags(values))))
        })
    });
}

impl ReducerState {
    pub fn operands(&self) -> impl Iterator<Item = NodeId> + use<> {
        operands_of(self.reduce, self.position)
    }

    pub fn bounded(&self) -> Option<NodeId> {
        bounded(self.reduce)
    }

    /// The term of a sum of exponentials that has one shift.
    pub fn exponent(&self) -> Option<NodeId> {
        (self.reduce.reducer == Reducer::ShiftedExp && self.dim == 1).then_some(self.reduce.value)
    }

    /// The vector that the reducer adds up in plain blocks: its term, or once the shift is settled, its weight.
    pub fn summed_vector(&self, is_shifted: bool) -> Option<NodeId> {
        match &self.kind {
            Kind::Sum(sums) if sums.is_blocked() => Some(self.reduce.value),
            Kind::ShiftedExp { sums, .. } if sums.is_blocked() && is_shifted => self.reduce.weight,
            _ => None,
        }
    }

    pub fn sums(&self) -> &Sums {
        let (Kind::Sum(sums) | Kind::ShiftedExp { sums, .. }) = &self.kind else {
            unreachable!("it is a sum")
        };
        sums
    }

    fn shift(&self) -> &Cells {
        let Kind::ShiftedExp { shift, .. } = &self.kind else { unreachable!("it is a sum of exponentials") };
        shift
    }

    /// Of a reducer that has an [`Self::exponent`].
    pub fn only_shift(&self, b: &Builder) -> Reg {
        self.shift().get(b, &0.into())
    }

    pub fn ranks(&self) -> bool {
        self.position.is_some()
    }

    /// How many sums it keeps in memory that [`Self::in_registers`] would not.
    pub fn stored_sums(&self) -> usize {
        let is_simple = self.reduce.reducer == Reducer::Sum || self.exponent().is_some();
        if is_simple && self.sums().is_stored() { self.sums().dim } else { 0 }
    }

    /// The same reducer, with the same state, whose steps keep even a wide sum in registers.
    pub fn in_registers(&self) -> Self {
        let mut reducer = self.clone();
        if let (1.., Kind::Sum(sums) | Kind::ShiftedExp { sums, .. }) =
            (self.stored_sums(), &mut reducer.kind)
        {
            (*sums, reducer.unrolled) = (sums.in_registers(), true);
        }
        reducer
    }

    /// Takes its slots at the end of the state.
    pub fn new(
        graph: &Graph,
        reducer: &ReducerUse,
        forms: &Forms,
        options: Options,
        state: &mut usize,
    ) -> Self {
        let (reduce, dtype, position) = (reducer.reduce, options.dtype, position(graph, reducer));
        let nodes = || [reduce.value].into_iter().chain(reduce.weight).map(|id| (id, graph.node(id).dim));
        let dim = graph.node(reduce.value).dim;
        let tensor_term = tensor_sums::term_of(graph, reduce);
        let unrolled = |dim| tensor_term.is_some() || forms.unrolled(dim, nodes());
        let mut sums = || {
            let dim = match tensor_term {
                Some(term) => usize::from(term.has_total) + tensor_sums::padded_dim(graph, term),
                None => nodes().map(|(_, dim)| dim).max().unwrap_or(1),
            };
            Sums::new(dim, unrolled(dim), options.numerics.scheme, dtype, state)
        };
        let kind = match reduce.reducer {
            Reducer::Sum => Kind::Sum(sums()),
            Reducer::ShiftedExp => {
                Kind::ShiftedExp { sums: sums(), shift: Cells::new(dim, Ty::Real, dtype, state) }
            }
            Reducer::TopK(len) => {
                let stride = len * (1 + position.map_or(0, |_| Ty::Double.slots(dtype)));
                let worst = Cells::strided(*state, stride, dim, Ty::Real);
                *state += dim * stride;
                Kind::TopK { len, worst }
            }
            Reducer::SoftMax => unreachable!("`simplify` expands it"),
            Reducer::ScatterAdd(len) => {
                let mut cells = || Cells::new(len, Ty::Real, dtype, state);
                Kind::ScatterAdd { len, sums: cells(), errors: reduce.domain.support().is_none().then(cells) }
            }
        };
        let thresholds = match kind {
            Kind::TopK { len, .. }
                if options.machine.dialect() == Dialect::Gpu
                    && position.is_some()
                    && dim == 1
                    && len <= MOST_THRESHOLDS =>
            {
                *state += len;
                Some(*state - len)
            }
            _ => None,
        };
        Self {
            tensor_term,
            thresholds,
            reduce,
            position,
            keys: reducer.keys,
            dim,
            unrolled: unrolled(dim),
            kind,
            waiting: None,
        }
    }

    pub fn is_on_tensor_cores(&self) -> bool {
        self.tensor_term.is_some()
    }

    /// Takes the place of [`Self::hold`] and of all the steps, if it is on tensor cores.
    pub fn hold_on_tensor_cores(
        &self,
        b: &Builder,
        hoisting: &mut Hoisting<'_>,
        number: u32,
    ) -> Option<TensorSums> {
        let (term, softmax) = (self.tensor_term?, self.exponent().map(|exponent| (exponent, self.shift())));
        Some(TensorSums::hold((b, hoisting), (number, term), self.sums(), softmax))
    }

    /// Lowers the worst of a top-k to what the other splits of its row have found.
    pub fn read_thresholds(&self, b: &Builder) {
        let Some(first) = self.thresholds else { return };
        let ((len, worst), only) = (self.worst(), &Index::from(0));
        let threshold = b.load(Place::new(Space::Thresholds(len as u32), first), Ty::Real);
        worst.set(b, only, b.min(threshold, worst.get(b, only)));
    }

    pub fn start(&self, b: &Builder) {
        if let Some(first) = self.thresholds {
            Cells::strided(first, 1, self.worst().0, Ty::Real).fill(b, f64::INFINITY);
        }
        match &self.kind {
            Kind::Sum(sums) => sums.start(b),
            Kind::ScatterAdd { sums, errors, .. } => {
                [sums].into_iter().chain(errors).for_each(|cells| cells.fill(b, 0.0))
            }
            Kind::ShiftedExp { shift, sums } => {
                // A finite shift makes terms of minus infinity add 0, not NaN.
                shift.fill(b, -b.dtype().max_finite());
                sums.start(b);
            }
            Kind::TopK { worst, .. } if self.position.is_none() => worst.fill(b, f64::INFINITY),
            Kind::TopK { len, worst } => {
                sweep(b, self.dim, self.dim == 1, |component| top_k(b, *len, worst, component).start())
            }
        }
    }

    /// Brings into registers what each step needs.
    pub fn hold(&self, b: &Builder) -> Self {
        let kind = match &self.kind {
            Kind::Sum(sums) => Kind::Sum(sums.hold(b)),
            Kind::ScatterAdd { .. } => self.kind.clone(),
            Kind::ShiftedExp { shift, sums } => {
                Kind::ShiftedExp { shift: shift.hold(b, self.unrolled), sums: sums.hold(b) }
            }
            Kind::TopK { len, worst } => Kind::TopK { len: *len, worst: worst.hold(b, self.unrolled) },
        };
        Self { kind, ..*self }
    }

    /// As [`Self::hold`], for a function that uses [`Self::flags`].
    pub fn hold_for_flags(&self, b: &Builder) -> Self {
        let list =
            self.ranks_scalars().then(|| self.worst()).map(|(len, worst)| top_k(b, len, worst, &0.into()));
        Self { waiting: list.and_then(|list| list.waiting()), ..self.hold(b) }
    }

    pub fn end_tile(&self, b: &Builder) {
        if let Kind::Sum(sums) | Kind::ShiftedExp { sums, .. } = &self.kind {
            sums.end_tile(b);
        }
    }

    pub fn release(&self, b: &Builder) {
        match &self.kind {
            Kind::Sum(sums) => sums.release(b),
            Kind::ScatterAdd { .. } => {}
            Kind::ShiftedExp { shift, sums } => {
                shift.release(b);
                sums.release(b);
            }
            // What it holds may be another split's, and the heap has its own.
            Kind::TopK { .. } if self.thresholds.is_some() => {}
            Kind::TopK { len, worst } => {
                worst.release(b);
                self.waiting.into_iter().for_each(|waiting| top_k(b, *len, worst, &0.into()).flush(waiting));
            }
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

    /// One component of each column's term, or of its lower bound.
    pub fn terms(&self, values: &Values<'_>, component: &Index) -> Vec<Reg> {
        let id = self.bounded().and(self.reduce.weight).unwrap_or(self.reduce.value);
        (0..values.columns).map(|column| values.element(id, column, component)).collect()
    }

    pub fn step(&self, values: &Values<'_>, hoisting: &mut Hoisting<'_>) {
        let b = values.builder;
        self.sweep_components(values, |component| {
            let terms = self.terms(values, component);
            match &self.kind {
                Kind::Sum(sums) => sums.add(b, component, terms),
                Kind::ScatterAdd { sums, errors, .. } => {
                    let places = self.reduce.weight.expect("the weight has the places");
                    for (column, term) in terms.into_iter().enumerate() {
                        sums.add_at(b, errors.as_ref(), values.element(places, column, component), term);
                    }
                }
                Kind::ShiftedExp { shift, sums } => self.step_exp(values, shift, sums, component, &terms),
                Kind::TopK { .. } => self.step_least(values, hoisting, component, &terms),
            }
        });
    }

    /// A fused outer product needs a counter for each of its axes.
    fn sweep_components(&self, values: &Values<'_>, mut visit: impl FnMut(&Index)) {
        let (b, value) = (values.builder, self.reduce.value);
        match values.graph.node(value).op {
            graph::Op::Contract(map, ..)
                if !self.unrolled && matches!(values.value(value, 0), Value::Fused) =>
            {
                let (_, width) = values.graph.map(map).outer().expect("no other product is fused");
                b.repeat(self.dim / width, |row| b.repeat(width, |k| visit(&(&row * width as isize + k))));
            }
            _ => sweep(b, self.dim, self.unrolled, visit),
        }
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
            let new =
                self.raise_shift(b, component, rises, terms.iter().fold(old, |top, &term| b.max(term, top)));
            powers.iter().zip(terms).for_each(|(&variable, &term)| b.assign(variable, power(term, new)));
            b.assign(total, sum_of_powers());
        });
        let powers: Vec<Reg> = powers.iter().map(|&power| b.settle(power)).collect();
        match self.reduce.weight {
            None if sums.is_blocked() => sums.add(b, component, [total]),
            _ => self.add_powers(values, component, &powers),
        }
    }

    /// Moves the shift to `top` where it `rises`, and returns it.
    fn raise_shift(&self, b: &Builder, component: &Index, rises: Reg, top: Reg) -> Reg {
        let (sums, old) = (self.sums(), self.shift().get(b, component));
        let new = b.select(rises, b.min(top, b.real(b.dtype().max_finite())), old);
        let factor = exp(b, b.sub(old, new));
        if self.dim == sums.dim {
            sums.rescale(b, component, factor)
        } else {
            sums.rescale_all(b, factor)
        }
        self.shift().set(b, component, new);
        new
    }

    /// Settles the one shift for terms up to `top`.
    pub fn make_room_for(&self, b: &Builder, top: Reg) {
        let rises = b.less(b.real(libm::log(LARGEST_POWERS)), b.sub(top, self.only_shift(b)));
        b.scope(Scope::Any(rises), || _ = self.raise_shift(b, &0.into(), rises, top));
    }

    /// The power of each column, for a shift that is settled.
    pub fn powers(&self, values: &Values<'_>) -> Vec<Reg> {
        let b = values.builder;
        self.terms(values, &0.into())
            .into_iter()
            .map(|term| exp(b, b.sub(term, self.only_shift(b))))
            .collect()
    }

    pub fn step_within_shift(&self, values: &Values<'_>) {
        self.add_powers(values, &0.into(), &self.powers(values));
    }

    pub fn add_powers(&self, values: &Values<'_>, component: &Index, powers: &[Reg]) {
        let (b, sums) = (values.builder, self.sums());
        self.sums_of(b, sums, sums.unrolled, component, |index| match self.reduce.weight {
            None => sums.add(b, index, powers.iter().copied()),
            Some(weight) => sums.add(
                b,
                index,
                powers.iter().enumerate().map(|(column, &power)| {
                    values.product(Guards::FIRST, [power, values.element(weight, column, index)])
                }),
            ),
        });
    }

    fn step_least(&self, values: &Values<'_>, hoisting: &mut Hoisting<'_>, component: &Index, terms: &[Reg]) {
        let (b, (_, worst)) = (values.builder, self.worst());
        if !self.ranks() {
            let least = terms.iter().fold(worst.get(b, component), |least, &term| b.min(term, least));
            return worst.set(b, component, least);
        }
        b.scope(Scope::Any(self.any_may_enter(b, component, terms)), || {
            for (column, &term) in terms.iter().enumerate() {
                let may_enter = self.may_enter(b, component, term);
                b.scope(Scope::Any(may_enter), || {
                    let term = self.bounded().map_or(term, |exact| values.rare(hoisting, exact, column));
                    self.offer(values, component, may_enter, term, column);
                });
            }
        });
    }

    /// Whether the reducer ranks one term for each pair.
    pub fn ranks_scalars(&self) -> bool {
        self.ranks() && self.dim == 1
    }

    /// Where such a reducer may take in each column. Compiled CPU code only marks those, since a branch on each would
    /// often be mispredicted.
    pub fn flags(&self, values: &Values<'_>) -> Vec<Reg> {
        let (b, only) = (values.builder, &Index::from(0));
        self.terms(values, only).into_iter().map(|term| self.any_may_enter(b, only, &[term])).collect()
    }

    /// What a top-k needs for one column.
    pub fn forms_alone(&self, hoisting: &Hoisting<'_>) -> Forms {
        let roots: Vec<NodeId> = [self.reduce.value].into_iter().chain(self.position).collect();
        Forms::new(hoisting, Class::Pair, &roots)
    }

    /// Computes the term of a flagged column anew, and offers it.
    pub fn offer_flagged(&self, b: &Builder, hoisting: &mut Hoisting<'_>) {
        let (forms, only) = (self.forms_alone(hoisting), &Index::from(0));
        let values = Values::of_one_column(b, hoisting, &forms, self.bounded().is_some());
        let term = values.element(self.reduce.value, 0, only);
        self.offer(&values, only, self.may_enter_exactly(b, only, term), term, 0);
    }

    fn worst(&self) -> (usize, &Cells) {
        let Kind::TopK { len, worst } = &self.kind else { unreachable!("it is a top-k") };
        (*len, worst)
    }

    fn may_enter_exactly(&self, b: &Builder, component: &Index, term: Reg) -> Reg {
        b.less_eq(term, self.worst().1.get(b, component))
    }

    /// A term that is NaN never enters, but a bound that is NaN says nothing.
    fn may_enter(&self, b: &Builder, component: &Index, term: Reg) -> Reg {
        match self.bounded() {
            Some(_) => b.op(Op::NotLess, &[self.worst().1.get(b, component), term]),
            None => self.may_enter_exactly(b, component, term),
        }
    }

    fn any_may_enter(&self, b: &Builder, component: &Index, terms: &[Reg]) -> Reg {
        if self.bounded().is_some() {
            let masks = terms.iter().map(|&term| self.may_enter(b, component, term));
            return masks.reduce(|any, mask| b.or(any, mask)).expect("a group has columns");
        }
        // An infinity never enters, so it need not be offered to a list that still has empty entries.
        let bound = b.min(self.worst().1.get(b, component), b.real(b.dtype().max_finite()));
        match terms {
            &[term] => b.less_eq(term, bound),
            _ => {
                b.less_eq(terms.iter().fold(b.real(f64::INFINITY), |least, &term| b.min(term, least)), bound)
            }
        }
    }

    fn offer(&self, values: &Values<'_>, component: &Index, may_enter: Reg, value: Reg, column: usize) {
        let (b, (len, worst)) = (values.builder, self.worst());
        let index = values.value(self.position.expect("a top-k has indices"), column).place(&0.into());
        let (list, reload) = (top_k(b, len, worst, component), || worst.reload(b, component));
        if let Some(waiting) = self.waiting {
            return list.push_later(waiting, may_enter, value, index, reload);
        }
        TopK { thresholds: self.thresholds, ..list }.push(may_enter, value, index);
        match self.thresholds {
            Some(_) => worst.set(
                b,
                component,
                b.min(worst.load(b, Space::State, component), worst.get(b, component)),
            ),
            None => reload(),
        }
    }

    pub fn merge(&self, b: &Builder) {
        let dim = if let Kind::ScatterAdd { len, .. } = self.kind { len } else { self.dim };
        sweep(b, dim, dim == 1, |component| match &self.kind {
            Kind::ScatterAdd { sums, errors, .. } => sums.merge(b, errors.as_ref(), component),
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
            Kind::TopK { worst, .. } if self.position.is_none() => {
                worst.set(
                    b,
                    component,
                    b.min(worst.load(b, Space::Other, component), worst.get(b, component)),
                );
            }
            Kind::TopK { len, worst } => top_k(b, *len, worst, component).merge(),
        });
    }

    /// The reducer's results, as the nodes of the graph that stand for them.
    pub fn finish(&self, b: &Builder, graph: &Graph) -> Vec<(NodeId, Value)> {
        let part = |part| graph.reduce(self.reduce, part).id;
        match &self.kind {
            Kind::Sum(sums) => vec![(part(Part::Values), sums.totals(b))],
            Kind::ScatterAdd { sums, .. } => vec![(part(Part::Values), sums.as_value())],
            Kind::ShiftedExp { shift, sums } => {
                vec![(part(Part::Values), sums.totals(b)), (part(Part::Shift), shift.as_value())]
            }
            Kind::TopK { worst, .. } if self.position.is_none() => {
                vec![(part(Part::Values), worst.as_value())]
            }
            Kind::TopK { len, worst } => {
                let sorted = [Ty::Real, Ty::Double].map(|ty| Value::scratch(b, len * self.dim, ty));
                let keys = self.keys.then(|| Value::scratch(b, len * self.dim, Ty::Double));
                sweep(b, self.dim, self.dim == 1, |component| {
                    let top_k = top_k(b, *len, worst, component);
                    top_k.finish(&sorted, component, self.dim);
                    keys.iter().for_each(|keys| top_k.sort_keys(&sorted[1], keys, component, self.dim));
                });
                let results = sorted.into_iter().chain(keys);
                [Part::Values, Part::Indices, Part::Keys]
                    .into_iter()
                    .zip(results)
                    .map(|(name, value)| (part(name), value))
                    .collect()
            }
        }
    }
}
