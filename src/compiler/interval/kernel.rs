//! Tapes for the far field: of its kernels, and of what may be a mask on the diagonal.

use super::expand::Expansion;
use super::tape::{Machine, Reg, Side, Steps};
use crate::base::{Axis, Dtype, Interval, Lanes};
use crate::compiler::graph::{self, Binary, Graph, NodeId, Op, Root, Term, Varies};

/// Some scalars of the pair. Rows are i.
pub struct KernelTape {
    pub steps: Steps,
    /// Each register that is read, with its variable and component.
    pub inputs: Vec<(Reg, usize, usize)>,
    pub outputs: Vec<Reg>,
}

impl KernelTape {
    /// The terms need not be simplified.
    pub fn new(graph: &Graph, terms: &[Term<'_>], dtype: Dtype) -> Option<Self> {
        let roots: Vec<Root> =
            terms.iter().map(|term| Root { node: term.id, extent: Varies::PAIR }).collect();
        let (graph, roots) = graph::simplify(graph, &roots);
        let expansion =
            Expansion::new(&graph, roots.iter().map(|root| root.node).collect(), Axis::I, dtype, false)?;
        let input = |&(reg, id, component): &(Reg, NodeId, usize)| match graph.node(id).op {
            Op::Input(variable) => (reg, variable.0, component),
            _ => (reg, usize::from(graph.node(id).varies == Varies::J), component),
        };
        let inputs = expansion.inputs.iter().map(input).collect();
        let outputs = roots.iter().map(|root| expansion.component(root.node, 0)).collect();
        Some(Self { steps: Steps::new(expansion.steps, dtype), inputs, outputs })
    }
}

/// For a function of `I()` and `J()` that only tells whether they are equal, its values where they are and are not.
pub fn diagonal_values(graph: &Graph, id: NodeId) -> Option<[f64; 2]> {
    let is_index = |id: &NodeId| matches!(graph.node(*id).op, Op::Position(_));
    let is_of_difference = graph.needed([id], |_| true).into_iter().map(|id| graph.node(id).op).all(|op| {
        let is_difference = matches!(op, Op::Binary(Binary::Sub, ..) | Op::Compare(..));
        !op.operands().iter().any(is_index) || is_difference && op.operands().iter().all(is_index)
    });
    let is_scalar = graph.node(id).dim == 1;
    let tape =
        KernelTape::new(graph, &[graph.term(id)], Dtype::F64).filter(|_| is_of_difference && is_scalar)?;
    let value = |differences: Interval| {
        let mut machine = Machine::new(&tape.steps);
        tape.inputs
            .iter()
            .filter(|input| input.1 == 0)
            .for_each(|input| machine.registers[input.0] = Lanes::all(differences));
        [Side::Neither, Side::Rows, Side::Columns].into_iter().for_each(|side| machine.run(side));
        Some(machine.registers[tape.outputs[0]].get(0)).filter(|own| own.low == own.high).map(|own| own.low)
    };
    let (on, off) = (value(Interval::point(0.0))?, value(Interval::new(1.0, 1e15))?);
    (on != off && value(Interval::new(-1e15, -1.0))? == off).then_some([on, off])
}
