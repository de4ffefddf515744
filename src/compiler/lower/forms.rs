//! Decides how each vector of a function is held. Short ones unroll into registers. Long ones are loops, so that the
//! size of the code does not grow with the dimension.

use rustc_hash::{FxHashMap, FxHashSet};

use super::hoist::{Class, Hoisting, Origin};
use crate::base::Ty;
use crate::compiler::graph::{Binary, Dot, Map, NARROW, NodeId, Op, Unary};

/// A small product stays in registers up to this many components, and this many multiplications.
pub const MOST_REGISTERS: usize = 64;
const MOST_UNROLLED: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Registers,
    /// Read in place, from a panel, a port or another node's memory.
    InPlace,
    /// Computed inside the loop that uses it.
    Fused,
    /// Computed by a loop of its own, into scratch memory.
    Stored,
}

pub struct Forms {
    pub home: Class,
    /// The nodes that the function needs, operands first.
    pub order: Vec<NodeId>,
    /// For each [`Op::Fallback`] and each rare root, the further nodes that its rare branch needs.
    pub deferred: FxHashMap<NodeId, Vec<NodeId>>,
    /// Whether none of them is a product that a whole warp must take.
    pub suits_one_thread: bool,
    forms: FxHashMap<NodeId, Form>,
}

pub fn unrolls(map: &Map) -> bool {
    map.iterations() <= MOST_UNROLLED && map.axes.iter().all(|axis| axis.extent <= NARROW)
}

impl Forms {
    pub fn new(hoisting: &Hoisting<'_>, home: Class, roots: &[NodeId]) -> Self {
        Self::with_rare(hoisting, home, roots, &[])
    }

    /// The `rare` roots are needed only in a branch.
    pub fn with_rare(hoisting: &Hoisting<'_>, home: Class, roots: &[NodeId], rare: &[NodeId]) -> Self {
        let graph = hoisting.graph;
        let is_computed = |id| hoisting.origin(id, home) == Origin::Computed;
        let order = graph.needed(roots.iter().chain(rare).copied(), is_computed);
        let mut always: FxHashSet<NodeId> = roots.iter().copied().collect();
        let mut cold: Vec<_> = rare.iter().map(|&root| (root, root)).collect();
        for &id in order.iter().rev() {
            match graph.node(id).op {
                _ if !always.contains(&id) || !is_computed(id) => {}
                Op::Fallback(mask, exact, estimate) => {
                    always.extend([mask, estimate]);
                    cold.push((id, exact));
                }
                op => always.extend(op.operands()),
            }
        }

        // How often each component would be computed if its node were fused, and whether a nest comes back to it.
        let mut uses: FxHashMap<NodeId, (usize, bool)> = FxHashMap::default();
        roots.iter().chain(rare).for_each(|&root| uses.entry(root).or_default().0 += 1);
        for &id in order.iter().filter(|&&id| is_computed(id)) {
            let op = graph.node(id).op;
            let operands = op.operands();
            for (place, operand) in operands.iter().enumerate() {
                let (count, revisited) = uses.entry(*operand).or_default();
                *count += usize::from(!operands[..place].contains(operand));
                // A rare branch is no reason to store a vector on the usual path.
                let is_rarer = always.contains(operand) && !always.contains(&id);
                *revisited |= matches!(op, Op::Warp(..));
                if let (Op::Linear(map, _) | Op::Contract(map, ..), false) = (op, is_rarer) {
                    *revisited |= graph.map(map).reach(place + 1) < graph.map(map).iterations();
                }
            }
        }

        let mut forms: FxHashMap<NodeId, Form> = FxHashMap::default();
        for &id in &order {
            let node = graph.node(id);
            let vectors =
                || node.op.operands().into_iter().filter(|&a| graph.node(a).dim > 1).map(|a| forms[&a]);
            let in_memory = |form| matches!(form, Form::InPlace | Form::Stored);
            let form = match node.op {
                _ if !is_computed(id) => Form::InPlace,
                Op::Linear(map, _) if is_view(&graph.map(map), node.dim) && vectors().any(in_memory) => {
                    Form::InPlace
                }
                Op::Linear(map, _) | Op::Contract(map, ..) => {
                    let map = graph.map(map);
                    let is_small_product =
                        unrolls(&map) && map.reach(0) == node.dim && node.dim <= MOST_REGISTERS;
                    // A sum takes an outer product term by term, which spares each pair a matrix in memory.
                    let is_summed = map.outer().is_some()
                        && map.iterations() == node.dim
                        && matches!(node.op, Op::Contract(..))
                        && uses[&id] == (1, false)
                        && roots.contains(&id)
                        && hoisting.is_only_summed(id)
                        && home == Class::Pair;
                    match () {
                        _ if node.dim <= NARROW || is_small_product => Form::Registers,
                        _ if is_summed && vectors().all(in_memory) => Form::Fused,
                        _ => Form::Stored,
                    }
                }
                Op::Warp(..) | Op::Scan(..) if node.dim > 1 => Form::Stored,
                Op::Pick(_, places) if node.dim > NARROW && forms[&places] != Form::Registers => Form::Stored,
                Op::Pick(..) => Form::Registers,
                _ if node.dim == 1 || vectors().any(|form| form == Form::Registers) => Form::Registers,
                // Making each component just before its one use keeps few of them in registers at once.
                _ if node.dim <= NARROW => {
                    if uses[&id] == (1, false) && vectors().all(in_memory) {
                        Form::Fused
                    } else {
                        Form::Registers
                    }
                }
                op => {
                    let (count, revisited) = uses[&id];
                    let is_free = node.ty == Ty::Mask || matches!(op, Op::Iota | Op::Unary(Unary::Same, _));
                    let is_cheap = matches!(
                        op,
                        Op::Binary(Binary::Add | Binary::Sub | Binary::Mul(_), ..) | Op::Unary(Unary::Neg, _)
                    );
                    let fuses = is_free || !revisited && (count == 1 || is_cheap && vectors().all(in_memory));
                    if fuses { Form::Fused } else { Form::Stored }
                }
            };
            forms.insert(id, form);
        }
        let rare = |exact| {
            let nodes = graph.needed([exact], |id| is_computed(id) && !always.contains(&id));
            nodes.into_iter().filter(|id| !always.contains(id)).collect()
        };
        let deferred = cold.into_iter().map(|(id, exact)| (id, rare(exact))).collect();
        let suits_one_thread =
            !order.iter().any(|&id| matches!(graph.node(id).op, Op::Dot(Dot::Tensor(_) | Dot::Tiled(_), ..)));
        Self {
            home,
            suits_one_thread,
            order: order.into_iter().filter(|id| always.contains(id)).collect(),
            deferred,
            forms,
        }
    }

    /// For element-wise vectors and outer products of the pair function that are used one component at a time.
    pub fn fused(hoisting: &Hoisting<'_>, roots: &[NodeId]) -> Self {
        let mut this = Self::new(hoisting, Class::Pair, roots);
        for (&id, form) in &mut this.forms {
            if *form != Form::InPlace && hoisting.graph.node(id).dim > 1 {
                *form = Form::Fused;
            }
        }
        this
    }

    pub fn of(&self, id: NodeId) -> Form {
        self.forms[&id]
    }

    /// Whether a sweep over `dim` components of these nodes must be, or had better be, unrolled.
    pub fn unrolled(&self, dim: usize, nodes: impl IntoIterator<Item = (NodeId, usize)>) -> bool {
        dim <= NARROW || nodes.into_iter().any(|(id, own)| own == dim && self.of(id) == Form::Registers)
    }
}

/// Whether the map only picks evenly spaced components.
fn is_view(map: &Map, dim: usize) -> bool {
    map.reach(0) == dim && map.axes.len() <= 1 && map.axes.iter().all(|axis| axis.strides[0] == 1)
}
