//! Loop fission for compiled CPU code: the pair function as loops that each sweep a tile of columns.
//!
//! One loop over the whole formula has too many values for the registers, and a chain of operations too long for
//! the CPU to overlap the pairs. Here each loop has one job, and hands a few scalars for each pair to the next:
//!
//! 1. each wide product, as the bare kernel of a matrix product;
//! 2. the terms of a log-sum, whose largest settles its shift for the whole tile; or where registers are few, the
//!    arguments of any exponentials, or of a root before them;
//! 3. the rest of the formula, and the narrow reducers, after which top-k reducers take in the columns that they flagged;
//! 4. each wide sum, as a second product that keeps a few components in registers while the columns go by.

use rustc_hash::FxHashSet;

use super::forms::{Form, Forms};
use super::hoist::{Class, Hoisting, Origin};
use super::powers::FusedPowers;
use super::reducers::{ReducerState, flag_columns};
use super::values::{Values, sweep};
use crate::base::{Function, Ty};
use crate::compiler::graph::{Array, Binary, Dot, Guards, NARROW, NodeId, Op, Unary};
use crate::compiler::ir::{self, Builder, Index, Place, Reg, Scope, Space};
use crate::compiler::schedule::FissionShape;
use crate::compiler::winograd;

/// Columns in the register tile of a product.
const TILE_WIDTH: usize = 4;
/// The most scalars that one loop hands on. Each takes room in the first-level cache for a whole tile.
const MOST_HANDED_ON: usize = 4;

/// What the pair function computes.
#[derive(Clone, Copy)]
pub struct Work<'a> {
    pub reducers: &'a [ReducerState],
    pub emitted: &'a [(Array, NodeId)],
}

impl Work<'_> {
    pub fn forms(&self, hoisting: &Hoisting<'_>) -> Forms {
        self.forms_of(hoisting, self.reducers.iter().flat_map(ReducerState::operands))
    }

    fn forms_of(&self, hoisting: &Hoisting<'_>, roots: impl Iterator<Item = NodeId>) -> Forms {
        let roots: Vec<NodeId> = roots.chain(self.emitted.iter().map(|&(_, id)| id)).collect();
        let rare: Vec<NodeId> = self.reducers.iter().filter_map(ReducerState::bounded).collect();
        Forms::with_rare(hoisting, Class::Pair, &roots, &rare)
    }
}

/// Writes the function. Returns whether it differs from the plain one.
pub fn write(builder: &Builder, hoisting: &mut Hoisting<'_>, work: Work<'_>, shape: FissionShape) -> bool {
    let held: Vec<ReducerState> =
        work.reducers.iter().map(|reducer| reducer.hold_for_flags(builder)).collect();
    let work = Work { reducers: &held, ..work };
    let mut fission = Fission { b: builder, hoisting, work, shape, slots: 0 };
    builder.scope(Scope::Tiles, || {
        fission.products();
        let shifted = fission.exponents();
        fission.rest(&shifted);
    });
    held.iter().for_each(|reducer| reducer.release(builder));
    fission.hoisting.expanded.clear();
    fission.slots > 0 || held.iter().any(ReducerState::ranks_scalars)
}

struct Fission<'a, 'g> {
    b: &'a Builder,
    hoisting: &'a mut Hoisting<'g>,
    work: Work<'a>,
    shape: FissionShape,
    slots: usize,
}

/// A sum that has a loop of its own.
struct WideSum<'a> {
    reducer: &'a ReducerState,
    vector: NodeId,
    /// If the vector is made from an outer product, the length of its rows.
    row: Option<usize>,
    /// The slot of a factor that the reducer puts on each term.
    powers: Option<usize>,
}

fn expanded(slot: usize, column: usize) -> Place {
    Place { column, ..Place::new(Space::Expanded, slot) }
}

fn is_cheap(op: Op) -> bool {
    matches!(
        op,
        Op::Binary(Binary::Add | Binary::Sub | Binary::Mul(_), ..)
            | Op::Unary(Unary::Neg | Unary::Same, _)
            | Op::Compare(..)
    )
}

impl Fission<'_, '_> {
    fn is_computed(&self, id: NodeId) -> bool {
        self.hoisting.origin(id, Class::Pair) == Origin::Computed
    }

    /// Whether the node is a number that could be handed on.
    fn is_scalar(&self, id: NodeId) -> bool {
        let node = self.hoisting.graph.node(id);
        node.dim == 1 && node.ty == Ty::Real && self.hoisting.class(id) == Class::Pair && self.is_computed(id)
    }

    /// The nodes that must be computed for the roots, and apart from those, the ones at which `stop` holds.
    fn below(&self, roots: &[NodeId], stop: impl Fn(NodeId) -> bool) -> (Vec<NodeId>, Vec<NodeId>) {
        let nodes = self.hoisting.graph.needed(roots.iter().copied(), |id| self.is_computed(id) && !stop(id));
        nodes.into_iter().filter(|&id| self.is_computed(id)).partition(|&id| !stop(id))
    }

    /// If each component of these vectors can be made by itself, at no more cost, the scalars that this takes.
    /// The loops must have a counter for each axis of `outer`.
    fn streamed_from(&self, forms: &Forms, vectors: &[NodeId], outer: Option<NodeId>) -> Option<Vec<NodeId>> {
        let (inner, scalars) = self.below(vectors, |id| self.is_scalar(id));
        let streams = |&id: &NodeId| {
            let op = self.hoisting.graph.node(id).op;
            forms.of(id) == Form::Fused || is_cheap(op) || matches!(op, Op::Const(_)) || Some(id) == outer
        };
        (inner.iter().all(streams) && scalars.len() <= MOST_HANDED_ON).then_some(scalars)
    }

    /// An outer product that a vector is made from, too large for the registers, and the length of its rows.
    fn outer_product(&self, forms: &Forms, vector: NodeId) -> Option<(NodeId, usize)> {
        let graph = self.hoisting.graph;
        self.below(&[vector], |id| self.is_scalar(id)).0.into_iter().find_map(|id| {
            let Op::Contract(map, ..) = graph.node(id).op else { return None };
            let is_whole = [graph.map(map).iterations(), graph.node(id).dim] == [graph.node(vector).dim; 2];
            Some((id, graph.map(map).outer().filter(|_| is_whole && forms.of(id) != Form::Registers)?.1))
        })
    }

    fn take_slot(&mut self) -> usize {
        self.slots += 1;
        self.slots - 1
    }

    /// Runs over the tile, `group` columns at a time and then singly.
    fn sweep(&mut self, forms: &Forms, group: usize, step: impl FnMut(&Values<'_>, &mut Hoisting<'_>)) {
        self.sweep_with(forms, group, true, step);
    }

    fn sweep_with(
        &mut self,
        forms: &Forms,
        group: usize,
        guards: bool,
        mut step: impl FnMut(&Values<'_>, &mut Hoisting<'_>),
    ) {
        self.b.scope(Scope::Sweep, || {
            for &columns in &[group, 1][usize::from(group == 1)..] {
                self.b.scope(Scope::Columns(columns), || {
                    let values = match guards {
                        true => Values::compute(self.b, self.hoisting, forms, columns, &[]),
                        false => Values::compute_unguarded(self.b, self.hoisting, forms, columns),
                    };
                    step(&values, self.hoisting)
                });
            }
        });
    }

    fn products(&mut self) {
        let (graph, whole) = (self.hoisting.graph, self.work.forms(self.hoisting));
        for &id in &whole.order {
            let op = graph.node(id).op;
            let is_wide = match op {
                Op::Linear(map, _) | Op::Contract(map, ..) => {
                    matches!(graph.map(map).axes[..], [axis] if axis.extent > NARROW)
                }
                _ => matches!(op, Op::Dot(..)),
            };
            let is_product = is_wide
                && self.is_scalar(id)
                && self.streamed_from(&whole, &op.operands(), None).is_some_and(|scalars| scalars.is_empty());
            if !is_product || self.slots == MOST_HANDED_ON {
                continue;
            }
            let slot = self.take_slot();
            if let Op::Dot(Dot::Winograd, a, b) = op {
                self.winograd_product([a, b], slot);
            } else {
                let forms = Forms::fused(self.hoisting, &[id]);
                self.sweep(&forms, TILE_WIDTH, |values, _| values.write(id, expanded(slot, 0), 1));
            }
            self.hoisting.expanded.insert(id, slot);
        }
    }

    /// It loads so much that each block of the rows must stay in the first-level cache while the columns go by.
    fn winograd_product(&mut self, operands: [NodeId; 2], slot: usize) {
        let (b, forms) = (self.b, Forms::fused(self.hoisting, &operands));
        let dim = self.hoisting.graph.node(operands[0]).dim;
        winograd::for_each_block(b, dim, self.shape.cached_components, |block, is_first| {
            self.sweep(&forms, TILE_WIDTH, |values, _| {
                let components = |column, index: &Index| operands.map(|id| values.element(id, column, index));
                for (column, sum) in block.sums(b, values.columns, components).into_iter().enumerate() {
                    let total = expanded(slot, column);
                    b.store(total.clone(), if is_first { sum } else { b.add(b.load(total, Ty::Real), sum) });
                }
            });
        });
    }

    /// The scalars that must be handed on for these nodes to be computed ahead, if they are few and all else that
    /// both loops need is cheap.
    fn cut_at(&self, heads: &[NodeId], most: usize) -> Option<Vec<NodeId>> {
        let ahead: FxHashSet<NodeId> = self.below(heads, |_| false).0.into_iter().collect();
        let reducers =
            self.work.reducers.iter().flat_map(|reducer| reducer.operands().chain(reducer.bounded()));
        let roots: Vec<NodeId> = reducers.chain(self.work.emitted.iter().map(|&(_, id)| id)).collect();
        let (later, cut) = self.below(&roots, |id| ahead.contains(&id) && self.is_scalar(id));
        let mut twice =
            later.into_iter().filter(|&id| ahead.contains(&id) && self.hoisting.class(id) == Class::Pair);
        let is_worth_it = cut.len() <= most && twice.all(|id| is_cheap(self.hoisting.graph.node(id).op));
        (is_worth_it && !heads.is_empty()).then_some(cut)
    }

    /// The argument of the exponentials or of a root before them, if no product has a loop and a contraction comes
    /// before it.
    fn cut_at_argument(&self) -> Option<Vec<NodeId>> {
        if self.slots > 0 || !self.shape.splits_chains {
            return None;
        }
        let (op, order) = (|id| self.hoisting.graph.node(id).op, self.work.forms(self.hoisting).order);
        let arguments = |nodes: &[NodeId], is_wanted: fn(Unary) -> bool| -> Vec<NodeId> {
            let argument = |&id: &NodeId| match op(id) {
                Op::Unary(unary, x) if is_wanted(unary) && self.is_scalar(id) => Some(x),
                _ => None,
            };
            nodes.iter().filter_map(argument).collect()
        };
        let is_exponential = |unary| matches!(unary, Unary::Call(Function::Exp2 | Function::Exp));
        let cut = |heads: &[NodeId]| {
            let ahead = self.below(heads, |_| false).0;
            let pays = ahead.iter().any(|&id| matches!(op(id), Op::Contract(..)))
                && arguments(&ahead, is_exponential).is_empty();
            self.cut_at(heads, 1).filter(|_| pays)
        };
        let exponents = arguments(&order, is_exponential);
        let squares = arguments(&self.below(&exponents, |_| false).0, |unary| unary == Unary::LooseSqrt);
        cut(&squares).filter(|_| self.shape.splits_at_roots).or_else(|| cut(&exponents))
    }

    /// Returns, for each reducer, whether its shift now holds for the whole tile.
    fn exponents(&mut self) -> Vec<bool> {
        let (b, reducers) = (self.b, self.work.reducers);
        let terms: Vec<NodeId> = reducers.iter().filter_map(ReducerState::exponent).collect();
        let shifts = self.cut_at(&terms, MOST_HANDED_ON);
        let exponent = |reducer: &ReducerState| reducer.exponent().filter(|_| shifts.is_some());
        let exponents: Vec<Option<NodeId>> = reducers.iter().map(exponent).collect();
        if let Some(cut) = shifts.or_else(|| self.cut_at_argument()) {
            let slots: Vec<(NodeId, usize)> = cut.iter().map(|&id| (id, self.take_slot())).collect();
            let top = |(reducer, term): (_, &Option<NodeId>)| {
                Some((reducer, (*term)?, b.variable(b.real(f64::NEG_INFINITY))))
            };
            let tops: Vec<(&ReducerState, NodeId, Reg)> =
                reducers.iter().zip(&exponents).filter_map(top).collect();
            let roots: Vec<NodeId> = cut.into_iter().chain(tops.iter().map(|top| top.1)).collect();
            self.sweep(&Forms::new(self.hoisting, Class::Pair, &roots), self.shape.columns, |values, _| {
                slots.iter().for_each(|&(id, slot)| values.write(id, expanded(slot, 0), 1));
                for &(_, term, top) in &tops {
                    let terms = (0..values.columns).map(|column| values.element(term, column, &0.into()));
                    b.assign(top, terms.fold(top, |top, term| b.max(term, top)));
                }
            });
            tops.iter().for_each(|&(reducer, _, top)| reducer.make_room_for(b, top));
            self.hoisting.expanded.extend(slots);
        }
        exponents.iter().map(Option::is_some).collect()
    }

    fn rest(&mut self, shifted: &[bool]) {
        let (b, work, whole) = (self.b, self.work, self.work.forms(self.hoisting));
        let (mut narrow, mut wide, mut slots) = (Vec::new(), Vec::new(), Vec::new());
        for (reducer, &is_shifted) in work.reducers.iter().zip(shifted) {
            let vector = reducer.summed_vector(is_shifted).filter(|&id| {
                self.hoisting.graph.node(id).dim > self.shape.held_sums && wide.len() < MOST_HANDED_ON
            });
            let (outer, row) = vector.and_then(|id| self.outer_product(&whole, id)).unzip();
            let Some((vector, scalars)) =
                vector.and_then(|id| Some((id, self.streamed_from(&whole, &[id], outer)?)))
            else {
                // A softmax's derivative relies on a dominant term having the power 1 exactly.
                let fuses = is_shifted && self.shape.fuses_powers;
                let fuses = fuses
                    && reducer.operands().all(|id| Some(id) == reducer.exponent() && !self.is_computed(id));
                narrow.push((reducer, is_shifted, fuses.then(|| FusedPowers::new(b, reducer)).flatten()));
                continue;
            };
            for id in scalars {
                if slots.iter().all(|&(known, _)| known != id) {
                    slots.push((id, self.take_slot()));
                }
            }
            wide.push(WideSum { reducer, vector, row, powers: is_shifted.then(|| self.take_slot()) });
        }

        let roots = narrow.iter().flat_map(|(reducer, ..)| reducer.operands());
        let roots = roots
            .chain(slots.iter().map(|&(id, _)| id))
            .chain(wide.iter().filter_map(|wide| wide.reducer.exponent()));
        let forms = work.forms_of(self.hoisting, roots);
        let plain_sums = narrow.iter().map(|(reducer, is_shifted, fused)| {
            reducer.summed_vector(*is_shifted).filter(|_| fused.is_none())?;
            reducer.sums().held_partials()
        });
        let has_powers = narrow.iter().any(|&(_, is_shifted, _)| is_shifted);
        let unguarded_sums = plain_sums.collect::<Option<Vec<_>>>().filter(|_| {
            wide.is_empty() && work.emitted.is_empty() && self.shows_missing_guards(&forms.order, has_powers)
        });
        let mut step = |values: &Values<'_>, hoisting: &mut Hoisting<'_>| {
            let mut flags = Vec::new();
            for (reducer, is_shifted, fused) in &narrow {
                match is_shifted {
                    true if let Some(fused) = fused => fused.step(values),
                    true => reducer.step_within_shift(values),
                    false if reducer.ranks_scalars() => flags.push(reducer.flags(values)),
                    false => reducer.step(values, hoisting),
                }
            }
            flag_columns(values, &flags);
            values.write_ports(work.emitted);
            slots.iter().for_each(|&(id, slot)| values.write(id, expanded(slot, 0), 1));
            for (reducer, slot) in wide.iter().filter_map(|wide| Some((wide.reducer, wide.powers?))) {
                reducer
                    .powers(values)
                    .into_iter()
                    .enumerate()
                    .for_each(|(column, power)| b.store(expanded(slot, column), power));
            }
        };
        self.sweep_with(&forms, self.shape.columns, unguarded_sums.is_none(), &mut step);
        if let Some(sums) = unguarded_sums.map(|sums| sums.concat()) {
            let total = sums.iter().fold(b.real(0.0), |total, &sum| b.add(total, sum));
            b.scope(Scope::Any(b.op(ir::Op::NotEqual, &[total; 2])), || {
                sums.iter().for_each(|&sum| b.assign(sum, b.real(0.0)));
                self.sweep(&forms, 1, step);
            });
        }
        for (reducer, fused) in
            narrow.iter().filter_map(|(reducer, _, fused)| Some((reducer, fused.as_ref()?)))
        {
            let forms = Forms::new(self.hoisting, Class::Pair, &Vec::from_iter(reducer.operands()));
            fused.correct(b, || self.sweep(&forms, 1, |values, _| reducer.step_within_shift(values)));
        }
        b.scope(Scope::Flagged, || {
            let top_k_count = narrow.iter().filter(|(reducer, ..)| reducer.ranks_scalars());
            top_k_count.for_each(|(reducer, ..)| reducer.offer_flagged(b, self.hoisting));
        });
        narrow.iter().for_each(|(reducer, ..)| reducer.end_tile(b));
        self.hoisting.expanded.extend(slots);
        wide.into_iter().for_each(|wide| self.wide_sum(wide));
    }

    /// Whether there are guards, among these nodes or on `powers`, and each NaN that one keeps out would reach the sums.
    fn shows_missing_guards(&self, nodes: &[NodeId], powers: bool) -> bool {
        let mut guarded = FxHashSet::default();
        for &id in self.below(nodes, |_| false).0.iter() {
            let op = self.hoisting.graph.node(id).op;
            let has_guards = matches!(op, Op::Binary(Binary::Mul(guards), ..) | Op::Contract(_, guards, ..) if guards != Guards::NONE);
            if has_guards || op.operands().iter().any(|operand| guarded.contains(operand)) {
                if !matches!(
                    op,
                    Op::Binary(Binary::Add | Binary::Sub | Binary::Mul(_), ..)
                        | Op::Unary(Unary::Neg | Unary::Same, _)
                        | Op::MulAdd(..)
                        | Op::Linear(..)
                        | Op::Contract(..)
                ) {
                    return false;
                }
                guarded.insert(id);
            }
        }
        powers || !guarded.is_empty()
    }

    /// Whether a vector has guards, or a factor that is one, and would be the same without them wherever that is not NaN.
    fn guards_only_against_nan(&self, vector: NodeId, has_factor: bool) -> bool {
        let (nodes, _) = self.below(&[vector], |_| false);
        let is_guarded = |&id: &NodeId| match self.hoisting.graph.node(id).op {
            Op::Binary(Binary::Mul(guards), ..) | Op::Contract(_, guards, ..) => Some(guards != Guards::NONE),
            Op::Binary(Binary::Add | Binary::Sub, ..) | Op::Unary(Unary::Neg | Unary::Same, _) => Some(false),
            Op::MulAdd(..) | Op::Const(_) => Some(false),
            // It might not pass a NaN on.
            _ => None,
        };
        nodes
            .iter()
            .map(is_guarded)
            .collect::<Option<Vec<_>>>()
            .is_some_and(|all| has_factor || all.contains(&true))
    }

    fn wide_sum(&mut self, WideSum { reducer, vector, row, powers }: WideSum<'_>) {
        let (b, forms, sums) = (self.b, Forms::fused(self.hoisting, &[vector]), reducer.sums());
        let width = self.shape.summed;
        let tries_unguarded = self.guards_only_against_nan(vector, powers.is_some());
        let mut block = |first: Index, len: usize| {
            let start = |k| (first.clone() + k, b.variable(sums.carry(b, &(first.clone() + k))));
            let partials: Vec<(Index, Reg)> = (0..len).map(start).collect();
            let add = |values: &Values<'_>| {
                let power = powers.map_or(b.real(1.0), |slot| b.load(expanded(slot, 0), Ty::Real));
                for (index, partial) in &partials {
                    let term = values.product(Guards::FIRST, [power, values.element(vector, 0, index)]);
                    b.assign(*partial, b.accumulate(*partial, term));
                }
            };
            if tries_unguarded {
                self.sweep(&forms, 1, |values, _| add(&values.unguarded()));
                let total = partials.iter().fold(b.real(0.0), |total, &(_, partial)| b.add(total, partial));
                b.scope(Scope::Any(b.op(ir::Op::NotEqual, &[total; 2])), || {
                    partials.iter().for_each(|(index, partial)| b.assign(*partial, sums.carry(b, index)));
                    self.sweep(&forms, 1, |values, _| add(values));
                });
            } else {
                self.sweep(&forms, 1, |values, _| add(values));
            }
            partials.iter().for_each(|(index, partial)| sums.add_carried(b, index, *partial));
        };
        let len = row.unwrap_or(sums.dim);
        let (blocks, rest) = (len / width, len % width);
        sweep(b, sums.dim / len, row.is_none(), |row| {
            let first = row * len as isize;
            // The counter of a lone block would pass for that of the rows.
            sweep(b, blocks, len == width, |k| block(first.clone() + k * width as isize, width));
            if rest > 0 {
                block(first + blocks * width, rest);
            }
        });
    }
}
