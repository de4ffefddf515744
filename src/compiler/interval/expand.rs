//! Expands the vectors of a graph into the scalar steps of a tape.

use rustc_hash::FxHashMap;

use super::arithmetic::Margin;
use super::tape::{Operation, Reg, Side, Step};
use crate::base::{Axis, Dtype, Function, Ty};
use crate::compiler::graph::{Binary, Compare, Graph, Guards, Map, NARROW, Node, NodeId, Op, Unary, Varies};

/// A formula with more steps than this is not bounded.
const MOST_STEPS: usize = 2048;
/// An estimate, such as a matrix product, loses up to this many times as much as a wide sum.
const ESTIMATE_LOSS: usize = 32;
/// Nothing is known of the entries of a longer table.
const LONGEST_TABLE: usize = 512;
/// The most steps between a number of periods and the remainder that it leaves.
const DEEPEST: usize = 5;

fn is_short_table(list: Node) -> bool {
    list.varies <= Varies::ONCE && list.dim <= LONGEST_TABLE
}

pub struct Expansion<'g> {
    graph: &'g Graph,
    rows: Axis,
    dtype: Dtype,
    pub steps: Vec<Step>,
    /// Each register that is read from an array, with its node and component.
    pub inputs: Vec<(Reg, NodeId, usize)>,
    components: FxHashMap<NodeId, Vec<Reg>>,
    /// Whether it may have steps that only bound a value, and would not compute it at a point.
    only_bounds: bool,
    pub has_tables: bool,
}

impl<'g> Expansion<'g> {
    /// Fails if the roots are too large, or need an array with an entry for each pair.
    pub fn new(
        graph: &'g Graph,
        roots: Vec<NodeId>,
        rows: Axis,
        dtype: Dtype,
        only_bounds: bool,
    ) -> Option<Self> {
        let mut this = Self {
            graph,
            rows,
            dtype,
            steps: Vec::new(),
            inputs: Vec::new(),
            components: Default::default(),
            only_bounds,
            has_tables: false,
        };
        // Only the exact form of a product is followed.
        let (mut order, mut pending) = (Vec::new(), roots);
        while !pending.is_empty() && order.len() <= MOST_STEPS {
            let is_plain = |id| {
                !matches!(
                    graph.node(id).op,
                    Op::Reduce(..) | Op::Fallback(..) | Op::TensorTerm(_) | Op::Pick(..)
                )
            };
            let found = graph.needed(pending.drain(..), is_plain);
            let exact = |&id| match graph.node(id).op {
                Op::Fallback(_, exact, _) => [Some(exact), None, None],
                Op::TensorTerm(term) => [Some(term.scalar), Some(term.column), term.row],
                Op::Pick(list, _) => {
                    [Some(list).filter(|&list| is_short_table(graph.node(list))), None, None]
                }
                _ => [None; 3],
            };
            pending.extend(found.iter().flat_map(exact).flatten());
            order.extend(found);
        }
        order.sort_unstable();
        order.dedup();
        for id in order {
            let node = graph.node(id);
            if !pending.is_empty() || node.dim.saturating_add(this.steps.len()) > MOST_STEPS {
                return None;
            }
            let components = this.expand(id, node)?;
            this.components.insert(id, components);
        }
        Some(this)
    }

    /// A scalar stands for its broadcast.
    pub fn component(&self, id: NodeId, component: usize) -> Reg {
        let components = &self.components[&id];
        components[if components.len() == 1 { 0 } else { component }]
    }

    fn push(&mut self, operation: Operation, operands: &[Reg], side: Side) -> Reg {
        let side = operands.iter().fold(side, |side, &reg| side.with(self.steps[reg].side));
        let operands = std::array::from_fn(|k| operands.get(k).or(operands.first()).copied().unwrap_or(0));
        self.steps.push(Step { operation, operands, narrows: false, side });
        self.steps.len() - 1
    }

    pub fn apply(&mut self, operation: Operation, operands: &[Reg]) -> Reg {
        match (operation, operands) {
            (Operation::Abs | Operation::Square, &[a, ..]) if let Some(size) = self.size_of_remainder(a) => {
                self.push(operation, &[size], Side::Neither)
            }
            (Operation::AddSquare, &[sum, a]) if let Some(size) = self.size_of_remainder(a) => {
                self.push(operation, &[sum, size], Side::Neither)
            }
            _ => self.push(operation, operands, Side::Neither),
        }
    }

    /// Where a periodic difference wraps around, it is near -p/2 or p/2, and the interval between those holds 0. So each side of
    /// the jump is bounded by itself.
    fn size_of_remainder(&mut self, remainder: Reg) -> Option<Reg> {
        let path =
            self.path_to_periods(remainder, DEEPEST).filter(|path| self.only_bounds && path.len() > 1)?;
        let sizes = [Operation::Lowest, Operation::Others].map(|case| {
            let mut new = self.push(case, &[path[0]], Side::Neither);
            for (&old, &user) in path.iter().zip(&path[1..]) {
                let step = self.steps[user];
                self.steps.push(Step {
                    operands: step.operands.map(|reg| if reg == old { new } else { reg }),
                    ..step
                });
                new = self.steps.len() - 1;
            }
            self.push(Operation::Abs, &[new], Side::Neither)
        });
        Some(self.push(Operation::Union, &sizes, Side::Neither))
    }

    /// The steps from a rounded number of the pair to this one, if they only scale and shift it.
    fn path_to_periods(&self, reg: Reg, depth: usize) -> Option<Vec<Reg>> {
        let (Step { operation, operands: [a, b, _], side, .. }, depth) =
            (self.steps[reg], depth.checked_sub(1)?);
        match operation {
            _ if side != Side::Both => None,
            _ if self.is_rounded(reg, DEEPEST) => Some(vec![reg]),
            Operation::Add | Operation::Sub | Operation::Neg | Operation::Mul(_) | Operation::Widen(_) => {
                let mut path = self.path_to_periods(b, depth).or_else(|| self.path_to_periods(a, depth))?;
                path.push(reg);
                Some(path)
            }
            _ => None,
        }
    }

    /// Whether it is a whole number that `Floor` or `Round` has made.
    fn is_rounded(&self, reg: Reg, depth: usize) -> bool {
        let Step { operation, operands: [a, b, c], .. } = self.steps[reg];
        let is_rounded = |reg| depth > 0 && self.is_rounded(reg, depth - 1);
        let is_one = |reg: Reg| self.steps[reg].operation == Operation::Constant(1.0);
        match operation {
            Operation::Floor => true,
            Operation::Neg => is_rounded(a),
            Operation::Add => is_one(a) && is_rounded(b) || is_one(b) && is_rounded(a),
            Operation::Select => is_rounded(b) && is_rounded(c),
            _ => false,
        }
    }

    fn rounded(&mut self, operation: Operation, operands: &[Reg], ty: Ty) -> Reg {
        let reg = self.apply(operation, operands);
        self.steps[reg].narrows = ty == Ty::Real && self.dtype == Dtype::F32;
        reg
    }

    pub fn constant(&mut self, value: f64) -> Reg {
        self.apply(Operation::Constant(value), &[])
    }

    fn widened(&mut self, reg: Reg, ulps: usize) -> Reg {
        self.apply(Operation::Widen(Margin::of_ulps(ulps, self.dtype)), &[reg])
    }

    fn expand(&mut self, id: NodeId, node: Node) -> Option<Vec<Reg>> {
        Some(match node.op {
            Op::Input(_) | Op::Position(_) | Op::Reduce(..) => {
                let side = match node.varies.axis() {
                    _ if node.varies == Varies::PAIR => return None,
                    Some(axis) if axis == self.rows => Side::Rows,
                    Some(_) => Side::Columns,
                    None => Side::Neither,
                };
                let input = |component| {
                    let reg = self.push(Operation::Input, &[], side);
                    self.inputs.push((reg, id, component));
                    reg
                };
                (0..node.dim).map(input).collect()
            }
            Op::Linear(map, a) => self.nest(&self.graph.map(map), node.dim, a, None)?,
            Op::Contract(map, guards, a, b) => {
                self.nest(&self.graph.map(map), node.dim, a, Some((b, guards)))?
            }
            // Any entry could be the one, so the index need not be read.
            Op::Pick(list, _) if self.only_bounds => {
                self.has_tables = true;
                let entries = is_short_table(self.graph.node(list)).then(|| self.components[&list].clone());
                let any = |(this, component): (&mut Self, usize)| {
                    let own = entries.iter().flatten().copied().skip(component).step_by(node.dim);
                    own.reduce(|all, next| this.apply(Operation::Union, &[all, next]))
                        .unwrap_or_else(|| this.constant(f64::NAN))
                };
                (0..node.dim).map(|component| any((self, component))).collect()
            }
            Op::Pick(..) => return None,
            Op::Smallest(a) => {
                let components = self.components[&a].clone().into_iter();
                vec![components.reduce(|least, next| self.apply(Operation::Least, &[least, next]))?]
            }
            Op::TensorTerm(term) => {
                let scalar = self.component(term.scalar, 0);
                let mut components = Vec::from_iter(term.has_total.then_some(scalar));
                for component in 0..self.graph.node(term.column).dim {
                    let mut vector = self.component(term.column, component);
                    if let Some(row) = term.row {
                        vector =
                            self.rounded(Operation::Sub, &[vector, self.component(row, component)], Ty::Real);
                    }
                    components.push(self.rounded(Operation::Mul(term.guards), &[scalar, vector], Ty::Real));
                }
                components
            }
            Op::Fallback(_, exact, _) => {
                let terms =
                    self.graph.node(exact).op.operands().first().map_or(1, |&a| self.graph.node(a).dim);
                vec![self.widened(self.component(exact, 0), ESTIMATE_LOSS * terms.max(NARROW))]
            }
            _ => (0..node.dim).map(|component| self.elementwise(node, component)).collect::<Option<_>>()?,
        })
    }

    fn elementwise(&mut self, node: Node, component: usize) -> Option<Reg> {
        let operands: Vec<Reg> = node.op.operands().iter().map(|&id| self.component(id, component)).collect();
        let (all, ty) = (&operands[..], node.ty);
        Some(match (node.op, all) {
            (Op::Const(bits), _) if ty == Ty::Real => self.constant(self.dtype.round(f64::from_bits(bits))),
            (Op::Const(bits), _) => self.constant(f64::from_bits(bits)),
            (Op::Iota, _) => self.constant(component as f64),
            (Op::Unary(Unary::Same, from), &[a]) if self.graph.node(from).ty == ty => a,
            (Op::Unary(Unary::Same, _), _) => self.rounded(Operation::Copy, all, ty),
            (Op::Unary(Unary::Neg, _), _) => self.apply(Operation::Neg, all),
            (Op::Unary(Unary::Abs, _), _) => self.apply(Operation::Abs, all),
            (Op::Unary(Unary::Floor, _), _) => self.apply(Operation::Floor, all),
            (Op::Unary(Unary::Sqrt, _), _) => self.rounded(Operation::Sqrt, all, ty),
            (Op::Unary(Unary::LooseSqrt, _), _) => {
                let root = self.apply(Operation::Sqrt, all);
                self.widened(root, 4)
            }
            (Op::Unary(Unary::Call(function), _), _) => self.apply(Operation::Call(function), all),
            (Op::Binary(Binary::Atan2, ..), _) => self.apply(Operation::Call(Function::Atan2), all),
            (Op::Binary(Binary::Pow, ..), _) => self.apply(Operation::Call(Function::Pow), all),
            // Concatenation adds zeros.
            (Op::Binary(Binary::Add, ..), &[a, b] | &[b, a])
                if self.steps[b].operation == Operation::Constant(0.0) =>
            {
                a
            }
            (Op::Binary(Binary::Add, ..), _) => self.rounded(Operation::Add, all, ty),
            (Op::Binary(Binary::Sub, ..), _) => self.rounded(Operation::Sub, all, ty),
            (Op::Binary(Binary::Mul(guards), ..), &[a, b]) => self.rounded(product(a, b, guards), all, ty),
            (Op::Binary(Binary::Div, ..), _) => self.rounded(Operation::Div, all, ty),
            (Op::Binary(Binary::LooseDiv, ..), _) => {
                let quotient = self.apply(Operation::Div, all);
                self.widened(quotient, 4)
            }
            // The product may or may not be rounded, and the sum is of the exact bounds that the margin gives.
            (Op::MulAdd(..), &[a, b, c]) => {
                let product = self.apply(product(a, b, Guards::NONE), &[a, b]);
                let product = self.widened(product, 2);
                let sum = self.apply(Operation::Add, &[product, c]);
                self.widened(sum, 2)
            }
            (Op::Compare(Compare::NotEqual, ..), &[a, b]) if a == b => self.apply(Operation::IsNan, all),
            // In single precision, the engines compare indices by their narrowed difference.
            (Op::Compare(compare, a, _), _)
                if self.graph.node(a).ty == Ty::Double && self.dtype == Dtype::F32 =>
            {
                let operands = [self.rounded(Operation::Sub, all, Ty::Real), self.constant(0.0)];
                self.apply(Operation::Compare(compare), &operands)
            }
            (Op::Compare(compare, ..), _) => self.apply(Operation::Compare(compare), all),
            (Op::Select(..), &[mask, set, clear]) => {
                let operands = [mask, self.branch(mask, set, true), self.branch(mask, clear, false)];
                self.apply(Operation::Select, &operands)
            }
            // An operation that is not known here is never pruned.
            _ => return None,
        })
    }

    /// A value that is chosen for being the smaller of two is at most the other, as in `Minimum` and `Clamp`.
    fn branch(&mut self, mask: Reg, value: Reg, is_set: bool) -> Reg {
        let Step { operation, operands: [a, b, _], .. } = self.steps[mask];
        if !matches!(operation, Operation::Compare(Compare::Less | Compare::LessEq))
            || value != a && value != b
        {
            return value;
        }
        self.apply(if (value == a) == is_set { Operation::Least } else { Operation::Greatest }, &[a, b])
    }

    fn nest(
        &mut self,
        map: &Map,
        dim: usize,
        a: NodeId,
        factor: Option<(NodeId, Guards)>,
    ) -> Option<Vec<Reg>> {
        if map.iterations() > MOST_STEPS {
            return None;
        }
        let mut terms = vec![Vec::new(); dim];
        for places in map.places() {
            let factor = factor.map(|(b, guards)| (self.component(b, places[2]), guards));
            terms[places[0]].push((self.component(a, places[1]), factor));
        }
        let zero = self.constant(0.0);
        Some(terms.iter().map(|terms| self.sum(terms, zero)).collect())
    }

    /// The engines add in any order, and may fuse the products.
    fn sum(&mut self, terms: &[(Reg, Option<(Reg, Guards)>)], zero: Reg) -> Reg {
        let ulps = (terms.len() + 2) * if terms.len() > NARROW { ESTIMATE_LOSS } else { 1 };
        let margin = Operation::Widen(Margin::of_sum(terms.len().max(1), ulps, self.dtype));
        match *terms {
            [] => zero,
            [(a, None)] => a,
            [(a, Some((b, guards)))] => self.rounded(product(a, b, guards), &[a, b], Ty::Real),
            _ if terms.iter().all(|&(a, factor)| factor.is_some_and(|(b, _)| a == b)) => {
                let sum = terms.iter().fold(zero, |sum, &(a, _)| self.apply(Operation::AddSquare, &[sum, a]));
                self.apply(margin, &[sum])
            }
            _ => terms.iter().fold(zero, |sum, &(a, factor)| {
                let term = factor.map_or(a, |(b, guards)| self.apply(product(a, b, guards), &[a, b]));
                let term = self.apply(margin, &[term]);
                if sum == zero { term } else { self.apply(Operation::Add, &[sum, term]) }
            }),
        }
    }
}

fn product(a: Reg, b: Reg, guards: Guards) -> Operation {
    if a == b { Operation::Square } else { Operation::Mul(guards) }
}
