//! The graph: hash-consed, vector-valued, and closed under differentiation.
//!
//! Operands always come before their users, so every pass is a sweep and nothing recurses.

mod bounds;
mod curvature;
mod derivative;
mod difference;
mod distance;
mod dots;
mod enclosure;
mod factors;
mod flow;
mod gemms;
mod integers;
mod linearity;
mod listed;
mod lookup;
mod map;
mod matrices;
mod metric;
mod op;
mod print;
mod rebuild;
mod selection;
mod simplify;
mod slopes;
mod softmax;
mod tensor_sums;
mod term;
mod tolerance;
mod verify;
mod warping;

use std::cell::RefCell;

use rustc_hash::{FxHashMap, FxHashSet};

pub use derivative::{Sweep, Through};
pub use dots::special;
pub use gemms::{GemmStrategy, find_gemms};
pub use integers::{LIMB_BITS, LIMBS};
pub use linearity::is_linear;
pub use listed::{Source, Stage, Stages, Target};
pub use lookup::Lookup;
pub use map::{Map, MapAxis};
pub use op::{
    Binary, Compare, Domain, Dot, Guards, Node, NodeId, Op, Part, Reduce, Reducer, TensorTerm, Unary, VarId,
    Varies,
};
pub use print::listing;
pub use rebuild::substitute;
pub use simplify::{fuse, simplify};
pub use term::Term;
pub use verify::{Phase, verify};
pub use warping::{PREDECESSORS, Table};

use crate::base::{Axis, Ty};

/// The most nodes in a graph, derivatives included.
pub const MAX_NODES: usize = 1 << 19;
/// About how many nodes a derivative makes for each that it passes through.
const SWEEP_COST: usize = 4;
/// Vectors up to this length are narrow: they unroll into registers. Wide ones are loops.
pub const NARROW: usize = 16;
/// The most components in a vector. Up to here, single precision counts them exactly.
pub const MAX_DIM: usize = 1 << 24;

/// Where values are read from, or written to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Array {
    Variable(VarId),
    Output(usize),
    /// A reducer's result that a later kernel reads.
    Temporary(usize),
    /// Not in memory: each point's own index.
    Position,
}

/// What is asked of a graph: a node, and the indices that its array has.
#[derive(Clone, Copy, Debug)]
pub struct Root {
    pub node: NodeId,
    pub extent: Varies,
}

#[derive(Default)]
struct Arena {
    nodes: Vec<Node>,
    ids: FxHashMap<Node, NodeId>,
    maps: Vec<Map>,
    map_ids: FxHashMap<Map, u32>,
    /// Nodes made, asked for again or searched. It bounds time as `nodes` bounds memory.
    effort: usize,
    /// Nodes that derivatives pass through. A sweep is counted before it starts, so one too large never does.
    swept: usize,
    /// The derivatives that have their curvature.
    curved: FxHashSet<NodeId>,
    integers: FxHashMap<NodeId, integers::Integer>,
    lookups: Vec<Lookup>,
    lists: FxHashSet<NodeId>,
    /// For each axis, whether its points are gathered from a list.
    gathers: [bool; 2],
}

/// Building takes `&self`, so that [`Term`]s can be combined with operators.
#[derive(Default)]
pub struct Graph {
    arena: RefCell<Arena>,
}

impl Graph {
    pub fn node(&self, id: NodeId) -> Node {
        self.arena.borrow().nodes[id.index()]
    }

    pub fn term(&self, id: NodeId) -> Term<'_> {
        Term { graph: self, id }
    }

    pub fn map(&self, id: u32) -> Map {
        self.arena.borrow().maps[id as usize].clone()
    }

    /// Whether the graph has passed its size limit. Whatever builds in a loop must look, and give up.
    pub fn is_full(&self) -> bool {
        let arena = self.arena.borrow();
        arena.nodes.len().max(SWEEP_COST * arena.swept) > MAX_NODES || arena.effort > 4 * MAX_NODES
    }

    fn insert(&self, node: Node) -> Term<'_> {
        let arena = &mut *self.arena.borrow_mut();
        arena.effort += 1;
        arena.lists.extend(if let Op::Pick(list, _) = node.op { Some(list) } else { None });
        let id = *arena.ids.entry(node).or_insert_with(|| {
            arena.nodes.push(node);
            NodeId(arena.nodes.len() as u32 - 1)
        });
        Term { graph: self, id }
    }

    /// Adds a node that varies with whatever its operands vary with.
    fn combine(&self, op: Op, dim: usize, ty: Ty) -> Term<'_> {
        let varies = op.operands().iter().fold(Varies::CONSTANT, |all, &id| all | self.node(id).varies);
        self.insert(Node { op, dim, ty, varies })
    }

    fn intern(&self, map: Map) -> u32 {
        let arena = &mut *self.arena.borrow_mut();
        *arena.map_ids.entry(map).or_insert_with_key(|map| {
            arena.maps.push(map.clone());
            arena.maps.len() as u32 - 1
        })
    }

    pub fn constant(&self, value: f64) -> Term<'_> {
        self.typed_constant(value, Ty::Real)
    }

    fn typed_constant(&self, value: f64, ty: Ty) -> Term<'_> {
        self.combine(Op::Const(value.to_bits()), 1, ty)
    }

    pub fn zeros(&self, dim: usize) -> Term<'_> {
        self.constant(0.0).repeat(dim)
    }

    /// The vector (0, 1, .., dim - 1).
    pub fn iota(&self, dim: usize) -> Term<'_> {
        if dim == 1 { self.constant(0.0) } else { self.combine(Op::Iota, dim, Ty::Real) }
    }

    pub fn input(&self, var: VarId, dim: usize, varies: Varies) -> Term<'_> {
        self.insert(Node { op: Op::Input(var), dim, ty: Ty::Real, varies })
    }

    /// An empty graph. Where an axis is gathered, a [`Self::position`] is a place in a list, and not a point's index.
    pub fn gathering(gathers: [bool; 2]) -> Self {
        Self { arena: RefCell::new(Arena { gathers, ..Arena::default() }) }
    }

    fn gathers(&self, axis: Axis) -> bool {
        self.arena.borrow().gathers[axis as usize]
    }

    /// Each point's own index.
    pub fn index(&self, axis: Axis) -> Term<'_> {
        let op = if self.gathers(axis) { Op::Input(VarId::index(axis)) } else { Op::Position(axis) };
        self.insert(Node { op, dim: 1, ty: Ty::Double, varies: axis.into() })
    }

    fn is_index(&self, id: NodeId) -> bool {
        matches!(self.node(id), Node { op: Op::Position(_) | Op::Input(_), ty: Ty::Double, .. })
    }

    pub fn position(&self, axis: Axis) -> Term<'_> {
        self.insert(Node { op: Op::Position(axis), dim: 1, ty: Ty::Double, varies: axis.into() })
    }

    pub fn reduce(&self, reduce: Reduce, part: Part) -> Term<'_> {
        let value = self.node(reduce.value).dim;
        let dim = match (reduce.reducer, part) {
            (Reducer::TopK(k), _) => k * value,
            (Reducer::ScatterAdd(len), _) => len,
            (_, Part::Values) => reduce.weight.map_or(1, |weight| self.node(weight).dim).max(value),
            _ => value,
        };
        let ty = if matches!(part, Part::Indices | Part::Keys) { Ty::Double } else { Ty::Real };
        self.insert(Node { op: Op::Reduce(reduce, part), dim, ty, varies: reduce.domain.result() })
    }

    /// The nodes that the roots need, in order. Operands are followed where `enter` allows it.
    pub fn needed(
        &self,
        roots: impl IntoIterator<Item = NodeId>,
        enter: impl Fn(NodeId) -> bool,
    ) -> Vec<NodeId> {
        let mut seen = FxHashSet::default();
        let mut pending: Vec<NodeId> = roots.into_iter().collect();
        while let Some(id) = pending.pop() {
            if seen.insert(id) && enter(id) {
                pending.extend(self.node(id).op.operands());
            }
        }
        let mut order: Vec<NodeId> = seen.into_iter().collect();
        order.sort_unstable();
        order
    }
}
