//! Decides which function of a kernel computes each node, and where the others find it.
//!
//! In `Exp(-SqDist(x/s,y/s)/l)`, the function for parameters inverts `l`, the row and column functions divide by `s`, and the pair
//! function reads their results from the panels.

use rustc_hash::FxHashMap;

use super::kernels::Outline;
use crate::base::{Dtype, Ty};
use crate::compiler::graph::{Array, Graph, NARROW, NodeId, Op, Reducer, Unary, Varies};
use crate::compiler::ir::{Place, Space};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Once,
    Row,
    Column,
    Pair,
}

/// How a function gets at a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Computed,
    /// From a panel or a port.
    Memory,
    /// From the state of one of this kernel's reducers.
    Reducer,
}

#[derive(Clone, Default)]
struct Panel {
    nodes: Vec<(NodeId, usize)>,
    offsets: FxHashMap<NodeId, usize>,
    slots: usize,
    padding: Vec<usize>,
}

#[derive(Clone)]
pub struct Hoisting<'a> {
    pub graph: &'a Graph,
    outline: &'a Outline,
    dtype: Dtype,
    classes: FxHashMap<NodeId, Class>,
    panels: [Panel; 3],
    /// The results of reducers that kernels hand on, in the order of the program's temporaries.
    pub kept: Vec<NodeId>,
    /// The input ports of the function that is being written.
    pub sources: Vec<(Array, NodeId)>,
    /// The slots of the scalars that earlier loops of the pair function have handed on.
    pub expanded: FxHashMap<NodeId, usize>,
}

impl<'a> Hoisting<'a> {
    pub fn new(graph: &'a Graph, outline: &'a Outline, dtype: Dtype, kept: Vec<NodeId>) -> Self {
        let mut hoisting = Self {
            graph,
            outline,
            dtype,
            classes: FxHashMap::default(),
            panels: Default::default(),
            kept,
            sources: Vec::new(),
            expanded: FxHashMap::default(),
        };
        // Whatever is made of this kernel's reducers belongs to its finish, even if it varies with nothing.
        let finished = outline.finished.iter().map(|&(_, id)| id).chain(hoisting.kept.iter().copied());
        for id in graph.needed(finished, |id| !matches!(graph.node(id).op, Op::Reduce(..))) {
            let follows_reducer = match graph.node(id).op {
                Op::Reduce(reduce, _) => outline.has(reduce),
                op => op.operands().iter().any(|operand| hoisting.classes.contains_key(operand)),
            };
            if follows_reducer {
                hoisting.classes.insert(id, Class::Row);
            }
        }
        hoisting
    }

    pub fn class(&self, id: NodeId) -> Class {
        let varies = self.graph.node(id).varies;
        let with = |axis: Option<_>| axis.is_some_and(|axis| varies.with(axis));
        self.classes.get(&id).copied().unwrap_or(
            match (with(self.outline.rows), with(self.outline.columns)) {
                (false, false) => Class::Once,
                (true, false) => Class::Row,
                (false, true) => Class::Column,
                (true, true) => Class::Pair,
            },
        )
    }

    /// Whether all that this kernel's reducers and outputs do with the node is to add it up.
    pub fn is_only_summed(&self, id: NodeId) -> bool {
        let reduces = self.outline.reducers.iter().map(|own| own.reduce);
        let mut users = reduces.filter(|own| own.value == id || own.weight == Some(id)).peekable();
        users.peek().is_some()
            && users.all(|own| own.reducer == Reducer::Sum)
            && self.outline.emitted.iter().all(|own| own.1 != id)
    }

    pub fn origin(&self, id: NodeId, home: Class) -> Origin {
        let node = self.graph.node(id);
        // Storing these would cost more than making them again, or would hide constants from the scalar folding.
        let is_free = node.ty == Ty::Mask
            || node.varies == Varies::CONSTANT && node.dim <= super::forms::MOST_REGISTERS
            || match node.op {
                Op::Const(_) | Op::Iota | Op::Unary(Unary::Same, _) => true,
                Op::Linear(_, a) => node.dim > self.graph.node(a).dim && node.dim <= NARROW,
                _ => false,
            };
        match node.op {
            Op::Reduce(reduce, _) if self.outline.has(reduce) => Origin::Reducer,
            Op::Input(_) | Op::Position(_) | Op::Reduce(..) => Origin::Memory,
            _ if self.expanded.contains_key(&id) => Origin::Memory,
            _ if is_free && !self.graph.is_list(id) || self.class(id) == home => Origin::Computed,
            _ => Origin::Memory,
        }
    }

    /// Where a node of [`Origin::Memory`] is, and how far apart its components are. Asking reserves its slots.
    pub fn locate(&mut self, id: NodeId, home: Class) -> (Place, usize) {
        let (node, class) = (self.graph.node(id), self.class(id));
        if let Some(&slot) = self.expanded.get(&id) {
            return (Place::new(Space::Expanded, slot), 1);
        }
        if class == home {
            let array = match node.op {
                Op::Input(var) => Array::Variable(var),
                Op::Position(_) => Array::Position,
                _ => Array::Temporary(self.temporary(id)),
            };
            let port = self.sources.iter().position(|&(_, known)| known == id).unwrap_or_else(|| {
                self.sources.push((array, id));
                self.sources.len() - 1
            });
            return (Place::new(Space::Input(port as u32), 0), 1);
        }
        let (panel, stride) = (&mut self.panels[class as usize], node.ty.slots(self.dtype));
        let offset = *panel.offsets.entry(id).or_insert_with(|| {
            panel.nodes.push((id, panel.slots));
            panel.slots += node.dim * stride;
            panel.slots - node.dim * stride
        });
        (Place::new([Space::Params, Space::Rows, Space::Columns][class as usize], offset), stride)
    }

    pub fn temporary(&mut self, id: NodeId) -> usize {
        self.kept.iter().position(|&known| known == id).unwrap_or_else(|| {
            self.kept.push(id);
            self.kept.len() - 1
        })
    }

    /// The nodes that other functions have asked of this one, and their offsets in its panel.
    pub fn packed(&self, class: Class) -> &[(NodeId, usize)] {
        &self.panels[class as usize].nodes
    }

    pub fn slots(&self, class: Class) -> usize {
        self.panels[class as usize].slots
    }

    pub fn pad(&mut self, class: Class, slots: usize) {
        let panel = &mut self.panels[class as usize];
        panel.padding.extend(std::mem::replace(&mut panel.slots, slots)..slots);
    }

    pub fn padding(&self, class: Class) -> &[usize] {
        &self.panels[class as usize].padding
    }
}
