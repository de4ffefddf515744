//! Forward and reverse mode. Reducers are nodes like any other, so a derivative can be differentiated again.

use rustc_hash::{FxHashMap, FxHashSet};

use super::flow::Flow;
use super::selection::Selection;
use super::slopes::scaled;
use super::warping::Linearised;
use super::{
    Binary, Domain, Graph, Guards, NARROW, NodeId, Op, Part, Reduce, Reducer, Term, Unary, Varies, softmax,
};
use crate::base::{Axis, Ty};

/// What a reverse sweep does where a value is used at many points or pairs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Through {
    /// Nothing: the derivative is that of one pair's formula.
    OnePair,
    /// It sums the cotangents: the derivative is that of the whole reduction, whose rows may have one index.
    Reducers(Option<Axis>),
}

/// The set of points or pairs at which a cotangent has a value.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Site {
    varies: Varies,
    support: Option<NodeId>,
}

type Cotangents<'g> = Vec<(Site, Flow<'g>)>;

/// The part of a graph between some variables and some results. It can be swept many times.
///
/// A sweep that fills the graph stops early with a meaningless answer: check [`Graph::is_full`].
pub struct Sweep<'g> {
    graph: &'g Graph,
    variables: Vec<Term<'g>>,
    results: Vec<Term<'g>>,
    order: Vec<NodeId>,
    active: FxHashSet<NodeId>,
}

impl<'g> Sweep<'g> {
    pub fn new(graph: &'g Graph, results: &[Term<'g>], variables: &[Term<'g>]) -> Self {
        Self::stopping(graph, results, variables, |_| false)
    }

    /// The same, with some nodes taken as constants.
    pub(super) fn stopping(
        graph: &'g Graph,
        results: &[Term<'g>],
        variables: &[Term<'g>],
        is_constant: impl Fn(NodeId) -> bool,
    ) -> Self {
        let mut active: FxHashSet<NodeId> = variables.iter().map(|variable| variable.id).collect();
        let mut order = graph.needed(results.iter().map(|result| result.id), |id| !is_constant(id));
        graph.arena.borrow_mut().effort += order.len();
        order.retain(|&id| {
            let node = graph.node(id);
            let flat = node.ty == Ty::Mask
                || is_constant(id)
                || matches!(
                    node.op,
                    Op::Unary(Unary::Floor | Unary::Frozen, _)
                        | Op::Reduce(_, Part::Indices | Part::Keys | Part::Shift)
                );
            !flat && node.op.operands().iter().any(|operand| active.contains(operand)) && active.insert(id)
        });
        Self { graph, variables: variables.to_vec(), results: results.to_vec(), order, active }
    }

    /// The derivative of each result, as each variable moves along its tangent.
    pub fn forward(&self, tangents: &[Term<'g>]) -> Vec<Term<'g>> {
        let mut flows: FxHashMap<NodeId, Flow<'g>> = FxHashMap::default();
        for (variable, &tangent) in self.variables.iter().zip(tangents) {
            let flow = Flow::new(tangent, is_sparse(tangent));
            flows.entry(variable.id).and_modify(|other| *other = other.plus(flow)).or_insert(flow);
        }
        self.graph.arena.borrow_mut().swept += self.order.len();
        for &id in self.order.iter().take_while(|_| !self.graph.is_full()) {
            let y = self.graph.term(id);
            let flow = match y.node().op {
                Op::Select(mask, a, b) => {
                    let value = |id| flows.get(&id).map_or(self.graph.constant(0.0), Flow::value);
                    let guarded = [a, b].iter().any(|id| flows.get(id).is_none_or(Flow::is_guarded));
                    let flow = Flow::new(self.graph.term(mask).select(value(a), value(b)), guarded);
                    Some(if [a, b].iter().any(|id| flows.get(id).is_some_and(Flow::is_steep)) {
                        flow.steep()
                    } else {
                        flow
                    })
                }
                Op::Reduce(reduce, _) => {
                    let flow_of = |id: Option<NodeId>| flows.get(&id?).copied();
                    push_reducer(y, reduce, flow_of(Some(reduce.value)), flow_of(reduce.weight))
                }
                op if let Some(recurrence) = Linearised::of(y) => {
                    let tangents = op.operands().into_iter().map(|id| flows.get(&id).map(Flow::value));
                    recurrence.push(tangents).map(|tangent| Flow::new(tangent, false))
                }
                _ => edges(y)
                    .filter_map(|(place, operand, twice)| {
                        push(doubled(*flows.get(&operand.id)?, twice, y), y, place)
                    })
                    .reduce(Flow::plus),
            };
            flows.extend(flow.map(|flow| (id, flow)));
        }
        self.results
            .iter()
            .map(|&result| self.value_or_zero(flows.get(&result.id).copied(), result))
            .collect()
    }

    /// The gradient of Σ cotangent·result by each variable. `extents` has the indices of each result's array.
    pub fn reverse(&self, cotangents: &[Term<'g>], extents: &[Varies], through: Through) -> Vec<Term<'g>> {
        let mut pending: FxHashMap<NodeId, Cotangents<'g>> = FxHashMap::default();
        for ((result, &cotangent), &varies) in self.results.iter().zip(cotangents).zip(extents) {
            let site = Site { varies, support: None };
            add(pending.entry(result.id).or_default(), site, Flow::new(cotangent, true));
        }
        self.graph.arena.borrow_mut().swept += self.order.len();
        for &id in self.order.iter().rev().take_while(|_| !self.graph.is_full()) {
            let y = self.graph.term(id);
            for (site, flow) in self.settle(y, pending.remove(&id).unwrap_or_default(), through) {
                let mut send =
                    |operand: Term<'g>, site, flow| add(pending.entry(operand.id).or_default(), site, flow);
                if let Op::Reduce(reduce, _) = y.node().op {
                    pull_reducer(flow, y, reduce, |id| self.active.contains(&id), send);
                    continue;
                }
                if let Op::Pick(list, places) = y.node().op {
                    let (list, places) = (self.graph.term(list), self.graph.term(places));
                    let Through::Reducers(rows) = through else {
                        send(list, site, Flow::new(flow.value().placed_alone(places, list.dim()), true));
                        continue;
                    };
                    let owner = list.varies().axis().or(rows).unwrap_or(Axis::I);
                    let pairs = Domain::Pairs { over: owner.other(), support: site.support };
                    let domain = site.varies.axis().map_or(pairs, Domain::Points);
                    let placed = Flow::new(flow.value().placed(places.id, list.dim(), domain), true);
                    send(list, Site { varies: domain.result(), support: None }, placed);
                    continue;
                }
                for (place, operand, twice) in edges(y).filter(|edge| self.active.contains(&edge.1.id)) {
                    if let Some(flow) = pull(doubled(flow, twice, y), y, place) {
                        send(operand, site, flow);
                    }
                }
            }
        }
        let gradient = |&variable: &Term<'g>| {
            let flows =
                self.settle(variable, pending.get(&variable.id).cloned().unwrap_or_default(), through);
            self.value_or_zero(flows.into_iter().map(|(_, flow)| flow).reduce(Flow::plus), variable)
        };
        self.variables.iter().map(gradient).collect()
    }

    fn value_or_zero(&self, flow: Option<Flow<'g>>, like: Term<'g>) -> Term<'g> {
        flow.filter(|_| !self.graph.is_full())
            .map_or(self.graph.constant(0.0), |flow| flow.value())
            .repeat(like.dim())
    }

    /// Sums cotangents down to the indices that their node has. The rest of the chain is then paid for each point.
    fn settle(&self, node: Term<'g>, cotangents: Cotangents<'g>, through: Through) -> Cotangents<'g> {
        let own = node.varies() | Varies::ONCE;
        if through == Through::OnePair || own == Varies::PAIR {
            return cotangents;
        }
        // A parameter's gradient rides on a kernel that another variable needs anyway. A large one is kept for each of
        // the reduction's own rows, which can be taken a few at a time.
        let wanted = |axis: Axis| self.variables.iter().any(|variable| variable.varies() == axis.into());
        let rows =
            if let Through::Reducers(rows) = through { rows.filter(|_| node.dim() > NARROW) } else { None };
        let kept = own.axis().or(rows).unwrap_or(if wanted(Axis::J) && !wanted(Axis::I) {
            Axis::J
        } else {
            Axis::I
        });
        let mut settled = Cotangents::new();
        for (Site { mut varies, support }, mut flow) in cotangents {
            if varies == Varies::PAIR {
                flow = flow.reduced(Domain::Pairs { over: kept.other(), support });
                varies = kept.into();
            }
            if let Some(axis) = varies.axis().filter(|_| own == Varies::ONCE) {
                flow = flow.reduced(Domain::Points(axis));
            }
            add(&mut settled, Site { varies: own, support: None }, flow);
        }
        settled
    }
}

/// Whether a tangent has zeros by construction, as a basis vector does. They must not meet NaN from other components.
fn is_sparse(seed: Term<'_>) -> bool {
    seed.varies() == Varies::CONSTANT && seed.unrepeated().dim() > 1
}

fn add<'g>(cotangents: &mut Cotangents<'g>, site: Site, flow: Flow<'g>) {
    match cotangents.iter_mut().find(|(other, _)| *other == site) {
        Some((_, sum)) => *sum = sum.plus(flow),
        None => {
            // Nearly always there is one site, and a flow is large.
            cotangents.reserve_exact(1);
            cotangents.push((site, flow));
        }
    }
}

/// Each operand with its place. The two operands of a square count as one, twice.
fn edges(y: Term<'_>) -> impl Iterator<Item = (usize, Term<'_>, bool)> {
    let op = y.node().op;
    let twice = match op {
        Op::Binary(Binary::Mul(Guards::NONE), a, b) => a == b,
        Op::Contract(map, Guards::NONE, a, b) => {
            a == b && y.graph.map(map) == y.graph.map(map).permuted([0, 2, 1])
        }
        _ => false,
    };
    let operands = op.operands().into_iter().enumerate().skip(usize::from(twice));
    operands.map(move |(place, id)| (place, y.graph.term(id), twice))
}

fn doubled<'g>(flow: Flow<'g>, twice: bool, y: Term<'g>) -> Flow<'g> {
    if twice { flow.times(y.graph.constant(2.0), false) } else { flow }
}

fn operand(y: Term<'_>, place: usize) -> Term<'_> {
    y.graph.term(y.node().op.operands()[place])
}

fn first_smallest(x: Term<'_>) -> Term<'_> {
    x.graph.iota(x.dim()).equals(x.place_of_smallest())
}

/// Takes the tangent of one operand to `y`.
fn push<'g>(flow: Flow<'g>, y: Term<'g>, place: usize) -> Option<Flow<'g>> {
    let x = operand(y, place);
    match y.node().op {
        Op::Linear(map, _) | Op::Contract(map, ..) => Some(through_map(flow, y, map, place, [0, place + 1])),
        Op::Smallest(_) => {
            Some(flow.remade(first_smallest(x).select(flow.value(), 0.0).sum(), flow.is_guarded()))
        }
        Op::Pick(..) if place > 0 => None,
        Op::Pick(_, places) => Some(Flow::new(flow.value().pick(y.graph.term(places)), flow.is_guarded())),
        _ => scaled(flow, y, place),
    }
}

/// Takes the cotangent of `y` to one operand.
fn pull<'g>(flow: Flow<'g>, y: Term<'g>, place: usize) -> Option<Flow<'g>> {
    let x = operand(y, place);
    match y.node().op {
        Op::Linear(map, _) | Op::Contract(map, ..) => Some(through_map(flow, y, map, place, [place + 1, 0])),
        Op::Smallest(_) => Some(flow.remade(first_smallest(x).select(flow.value(), 0.0), true)),
        _ if let Some(recurrence) = Linearised::of(y) => {
            Some(flow.remade(recurrence.pull(flow.value(), place), true))
        }
        _ => scaled(flow, y, place).map(|flow| fit(flow, y, x)),
    }
}

/// Undoes the broadcast of `x` to the dimension of `y`.
fn fit<'g>(flow: Flow<'g>, y: Term<'g>, x: Term<'g>) -> Flow<'g> {
    if x.dim() < y.dim() { flow.summed(y.dim()) } else { flow }
}

/// Moves a flow between two roles of a map (0 is the result). The other operand of a contraction stays as it is.
fn through_map<'g>(flow: Flow<'g>, y: Term<'g>, map: u32, place: usize, [to, from]: [usize; 2]) -> Flow<'g> {
    let map = y.graph.map(map);
    let x = operand(y, place);
    let dim_of = |role| if role == 0 { y.dim() } else { x.dim() };
    let other = match y.node().op {
        Op::Contract(_, guards, ..) => Some((operand(y, 1 - place), guards.0[1 - place])),
        _ => None,
    };
    let is_dot = other.is_none_or(|(other, _)| other.dim() == x.dim());
    if y.dim() == 1 && is_dot && map.is(x.dim(), [0, 1, other.is_some().into()]) {
        let flow = other.map_or(flow, |(other, guarded)| flow.times(other, guarded));
        return if to == 0 { flow.summed(x.dim()) } else { flow };
    }
    let map = map.permuted([to, from, 2 - place]);
    let leaves_zeros = map.reach(0) < dim_of(to);
    let value = flow.value().repeat(dim_of(from));
    match other {
        None => flow.remade(value.linear(map, dim_of(to)), flow.is_guarded() || leaves_zeros),
        Some((other, guarded)) => {
            let guarded = guarded || flow.is_steep();
            let product = value.contract(other, Guards([flow.is_guarded(), guarded]), map, dim_of(to));
            flow.remade(product, flow.is_guarded() || guarded || leaves_zeros)
        }
    }
}

/// For a sum of exponentials: exp(value - shift). What is made of the reducer does not depend on the shift, so holding
/// that fixed is right at every order.
fn shifted_exp(graph: &Graph, reduce: Reduce) -> Term<'_> {
    (graph.term(reduce.value) - graph.reduce(reduce, Part::Shift)).exp()
}

fn push_reducer<'g>(
    y: Term<'g>,
    reduce: Reduce,
    value: Option<Flow<'g>>,
    weight: Option<Flow<'g>>,
) -> Option<Flow<'g>> {
    let graph = y.graph;
    match reduce.reducer {
        Reducer::Sum => Some(value?.reduced(reduce.domain)),
        Reducer::TopK(k) => Some(Flow::new(Selection::of(graph, reduce, k).collect(value?.value()), true)),
        Reducer::ScatterAdd(len) => {
            Some(Flow::new(value?.value().placed(reduce.weight?, len, reduce.domain), true))
        }
        Reducer::SoftMax if !is_total(y) => softmax::push(y, reduce, [value, weight]),
        Reducer::ShiftedExp | Reducer::SoftMax => {
            let (factor, weight) = if is_total(y) { (None, None) } else { (reduce.weight, weight) };
            let value = value.map(|flow| factor.map_or(flow, |factor| flow.times(graph.term(factor), true)));
            // A term of weight 0 can be far above the shift.
            let sum = value.into_iter().chain(weight.map(Flow::steep)).reduce(Flow::plus)?;
            Some(sum.times(shifted_exp(graph, reduce), true).reduced(reduce.domain))
        }
    }
}

fn is_total(y: Term<'_>) -> bool {
    matches!(y.node().op, Op::Reduce(_, Part::Total))
}

fn pull_reducer<'g>(
    flow: Flow<'g>,
    y: Term<'g>,
    reduce: Reduce,
    is_active: impl Fn(NodeId) -> bool,
    mut send: impl FnMut(Term<'g>, Site, Flow<'g>),
) {
    let graph = y.graph;
    let value = graph.term(reduce.value);
    let site = Site {
        varies: reduce.domain.result() | reduce.domain.over().into(),
        support: reduce.domain.support(),
    };
    match reduce.reducer {
        Reducer::Sum => send(value, site, flow),
        Reducer::TopK(k) => {
            let selection = Selection::of(graph, reduce, k);
            let site = Site { support: selection.domain.support(), ..site };
            send(value, site, Flow::new(selection.take(flow.value()), true));
        }
        Reducer::ScatterAdd(_) => {
            let places = graph.term(reduce.weight.expect("the weight has the places"));
            send(value, site, Flow::new(flow.value().pick(places), flow.is_guarded()));
        }
        Reducer::SoftMax if !is_total(y) => {
            let (to_exponents, to_values) = softmax::pull(flow, y, reduce, is_active(value.id));
            to_exponents.into_iter().for_each(|flow| send(value, site, flow));
            if let Some(values) = reduce.weight.filter(|&id| is_active(id)).map(|id| graph.term(id)) {
                send(values, site, fit(to_values, y, values));
            }
        }
        Reducer::ShiftedExp | Reducer::SoftMax => {
            let flow = flow.times(shifted_exp(graph, reduce), true);
            let weight = reduce.weight.filter(|_| !is_total(y)).map(|weight| graph.term(weight));
            if is_active(value.id) {
                send(value, site, weight.map_or(flow, |weight| flow.times(weight, true)));
            }
            if let Some(weight) = weight.filter(|weight| is_active(weight.id)) {
                // A term of weight 0 can be far above the shift.
                send(weight, site, fit(flow.steep(), y, weight));
            }
        }
    }
}
