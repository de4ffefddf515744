//! Checks what the passes rely on in a graph: order, types, dimensions, and the operations that each phase admits.

use super::{
    Binary, Domain, Dot, GemmStrategy, Graph, MAX_DIM, Node, NodeId, Op, Part, Reducer, Root, Unary, Varies,
};
use crate::base::{Precision, Ty};

/// The latest pass that a graph has been through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Elaborated,
    Simplified,
    Fused,
    Specialised,
}

/// Describes the first fault. Only a specialised graph has a strategy.
pub fn verify(
    graph: &Graph,
    roots: &[Root],
    phase: Phase,
    strategy: Option<GemmStrategy>,
) -> Result<(), String> {
    for id in graph.needed(roots.iter().map(|root| root.node), |_| true) {
        let node = graph.node(id);
        let checks = [
            ("an operand comes after it", node.op.operands().iter().all(|&operand| operand < id)),
            ("the phase does not admit it", is_admitted(node.op, phase, strategy)),
            ("its types do not fit", has_types(graph, node)),
            ("its dimensions do not fit", has_dimensions(graph, node)),
            ("it varies with less than an operand", covers_operands(graph, node)),
        ];
        if let Some((fault, _)) = checks.into_iter().find(|check| !check.1) {
            let operands: Vec<Node> = node.op.operands().iter().map(|&id| graph.node(id)).collect();
            return Err(format!("{fault}: {node:?}, of {operands:?}"));
        }
    }
    match roots
        .iter()
        .find(|root| graph.node(root.node).varies | root.extent | Varies::ONCE != root.extent | Varies::ONCE)
    {
        Some(root) => Err(format!("{root:?} varies with an index that its array lacks")),
        None => Ok(()),
    }
}

fn is_admitted(op: Op, phase: Phase, strategy: Option<GemmStrategy>) -> bool {
    let offers =
        |dot| strategy.is_some_and(|strategy| [strategy.values, strategy.bounds].contains(&Some(dot)));
    match op {
        Op::Unary(
            Unary::Rsqrt
            | Unary::Power(_)
            | Unary::XLogX
            | Unary::Sigmoid
            | Unary::Softplus
            | Unary::Matern32
            | Unary::Matern52
            | Unary::Frozen,
            _,
        ) => phase == Phase::Elaborated,
        Op::Reduce(reduce, _) if reduce.reducer == Reducer::SoftMax => phase == Phase::Elaborated,
        Op::Reduce(reduce, _) if matches!(reduce.domain, Domain::Sample(_)) => phase == Phase::Specialised,
        Op::Unary(Unary::LooseSqrt, _) | Op::Binary(Binary::LooseDiv, ..) | Op::Fallback(..) => {
            phase >= Phase::Simplified
        }
        Op::MulAdd(..) => phase >= Phase::Fused,
        Op::Binary(Binary::PushShort, ..) => offers(Dot::Int16),
        Op::Binary(Binary::PackHalves, ..) => offers(Dot::Tensor(Precision::Bf16)),
        Op::TensorTerm(_) => strategy.is_some_and(|strategy| strategy.sums.is_some()),
        Op::Dot(Dot::Tiled(precision), ..) => offers(Dot::Tensor(precision)),
        Op::Dot(dot, ..) => offers(dot),
        _ => true,
    }
}

fn has_types(graph: &Graph, node: Node) -> bool {
    let ty = |id| graph.node(id).ty;
    let all_are = |wanted| node.op.operands().iter().all(|&operand| ty(operand) == wanted);
    match node.op {
        Op::Const(_) | Op::Iota | Op::Input(_) | Op::Position(_) | Op::Unary(Unary::Same, _) => true,
        Op::Compare(_, a, b) => node.ty == Ty::Mask && ty(a) == ty(b) && ty(a) != Ty::Mask,
        Op::Select(mask, set, clear) | Op::Fallback(mask, set, clear) => {
            ty(mask) == Ty::Mask && [ty(set), ty(clear)] == [node.ty; 2]
        }
        Op::Reduce(reduce, part) => {
            ty(reduce.value) == Ty::Real
                && (node.ty == Ty::Double) == matches!(part, Part::Indices | Part::Keys)
        }
        Op::TensorTerm(term) => ty(term.falls_back) == Ty::Mask && ty(term.scalar) == Ty::Real,
        Op::Pick(vector, _) => ty(vector) == node.ty,
        _ => node.ty != Ty::Mask && all_are(node.ty),
    }
}

fn has_dimensions(graph: &Graph, node: Node) -> bool {
    let dim = |id: NodeId| graph.node(id).dim;
    let stays_within = |map, dims: &[usize]| {
        let map = graph.map(map);
        dims.iter().enumerate().all(|(role, &dim)| {
            let spans = || map.axes.iter().map(|axis| axis.strides[role] * (axis.extent as isize - 1));
            let end = |sign: isize| {
                map.offsets[role] as isize + spans().filter(|span| span.signum() == sign).sum::<isize>()
            };
            end(-1) >= 0 && end(1) < dim as isize
        })
    };
    (1..=MAX_DIM).contains(&node.dim)
        && match node.op {
            Op::Linear(map, a) => stays_within(map, &[node.dim, dim(a)]),
            Op::Contract(map, _, a, b) => stays_within(map, &[node.dim, dim(a), dim(b)]),
            Op::Smallest(_) | Op::Dot(..) | Op::Fallback(..) => node.dim == 1,
            Op::Pick(_, places) => dim(places) == node.dim,
            op if op.is_elementwise() => op.operands().iter().all(|&id| [1, node.dim].contains(&dim(id))),
            _ => true,
        }
}

fn covers_operands(graph: &Graph, node: Node) -> bool {
    match node.op {
        Op::Reduce(reduce, _) => node.varies == reduce.domain.result(),
        op => op.operands().iter().all(|&id| graph.node(id).varies | node.varies == node.varies),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compiler::graph::{Map, VarId};

    #[test]
    fn each_kind_of_fault_is_found() {
        let graph = Graph::default();
        let [x, y] =
            [(0, Varies::I), (1, Varies::J)].map(|(id, varies)| graph.input(VarId(id), 3, varies).id);
        let sum = Node { op: Op::Binary(Binary::Add, x, y), dim: 3, ty: Ty::Real, varies: Varies::PAIR };
        let verdict = |node: Node, extent| {
            verify(&graph, &[Root { node: graph.insert(node).id, extent }], Phase::Simplified, None)
        };
        assert_eq!(verdict(sum, Varies::PAIR), Ok(()));
        assert!(verdict(sum, Varies::I).unwrap_err().contains("its array lacks"));
        let beyond = graph.intern(Map::new([0, 1, 0], [(3, [1, 1, 0])]));
        for (node, fault) in [
            (Node { dim: 2, ..sum }, "dimensions"),
            (Node { op: Op::Linear(beyond, x), ..sum }, "dimensions"),
            (Node { ty: Ty::Double, ..sum }, "types"),
            (Node { op: Op::Select(x, x, y), ..sum }, "types"),
            (Node { varies: Varies::I, ..sum }, "varies with less"),
            (Node { op: Op::Unary(Unary::Sigmoid, x), ..sum }, "phase"),
            (Node { op: Op::Dot(Dot::Winograd, x, y), dim: 1, ..sum }, "phase"),
        ] {
            assert!(verdict(node, Varies::PAIR).unwrap_err().contains(fault), "{node:?}");
        }
    }
}
