//! A graph as text.

use std::fmt::Write;

use rustc_hash::FxHashMap;

use super::{Binary, Domain, Dot, Graph, Guards, Map, NodeId, Op, Reducer, Root, Unary, VarId, Varies};
use crate::base::Precision;

/// One line for each node: its operation, its dimension, and how often it is computed.
pub fn listing(graph: &Graph, roots: &[Root], name_of: impl Fn(VarId) -> String) -> String {
    let order = graph.needed(roots.iter().map(|root| root.node), |_| true);
    let numbers: FxHashMap<NodeId, usize> =
        order.iter().enumerate().map(|(number, &id)| (id, number)).collect();
    let mut text = String::new();
    for id in order {
        let node = graph.node(id);
        let mut line = format!("n{} = {}", numbers[&id], describe(graph, node.op, &name_of));
        node.op.operands().iter().for_each(|operand| line += &format!(" n{}", numbers[operand]));
        let when = match node.varies {
            Varies::CONSTANT => "constant",
            Varies::ONCE => "once",
            Varies::I => "for each i",
            Varies::J => "for each j",
            _ => "for each pair",
        };
        let _ = writeln!(text, "  {line:<44} dim {:<5} {when}", node.dim);
    }
    let outputs: Vec<String> = roots.iter().map(|root| format!("n{}", numbers[&root.node])).collect();
    text + &format!("  return {}\n", outputs.join(", "))
}

fn describe(graph: &Graph, op: Op, name_of: impl Fn(VarId) -> String) -> String {
    let lower = |value: &dyn std::fmt::Debug| format!("{value:?}").to_lowercase();
    let guarded = |guards| if guards == Guards::NONE { "" } else { "guarded " };
    match op {
        Op::Const(bits) => format!("{:?}", f64::from_bits(bits)),
        Op::Iota => "iota".into(),
        Op::Input(var) => var.as_index().map_or_else(|| name_of(var), |axis| format!("gathered {axis:?}()")),
        Op::Position(axis) => format!("{axis:?}()"),
        Op::Unary(Unary::Call(function), _) => function.name().into(),
        Op::Unary(op, _) => lower(&op),
        Op::Binary(Binary::Mul(guards), ..) => format!("{}mul", guarded(guards)),
        Op::Binary(op, ..) => lower(&op),
        Op::MulAdd(..) => "muladd".into(),
        Op::Compare(op, ..) => lower(&op),
        Op::Select(..) => "select".into(),
        Op::Linear(map, _) => format!("linear {}", nest(&graph.map(map), 2)),
        Op::Contract(map, guards, ..) => format!("{}contract {}", guarded(guards), nest(&graph.map(map), 3)),
        Op::Pick(..) => "pick".into(),
        Op::Fallback(..) => "fallback".into(),
        Op::Dot(Dot::Tensor(precision), ..) => format!("{} dot", product(precision)),
        Op::Dot(Dot::Tiled(precision), ..) => format!("tiled {} dot", product(precision)),
        Op::Dot(dot, ..) => format!("{} dot", lower(&dot)),
        Op::TensorTerm(_) => "tensor term".into(),
        Op::Warp(..) => "warp".into(),
        Op::Scan(columns, ..) => format!("scan ({columns})"),
        Op::Smallest(_) => "smallest".into(),
        Op::Reduce(reduce, part) => {
            let reducer = match reduce.reducer {
                Reducer::Sum => "sum".into(),
                Reducer::TopK(k) => format!("{} of the least {k}", lower(&part)),
                Reducer::ScatterAdd(_) => "scatter-add".into(),
                Reducer::ShiftedExp | Reducer::SoftMax => format!("{} of shifted exp", lower(&part)),
            };
            let points = match reduce.domain {
                Domain::Pairs { .. } => "",
                Domain::Points(_) => "all ",
                Domain::Sample(_) => "a sample of ",
            };
            format!("{reducer} over {points}{}", lower(&reduce.domain.over()))
        }
    }
}

/// Each axis as `extent:strides`, then the offsets if there are any.
fn nest(map: &Map, roles: usize) -> String {
    let axes: Vec<String> =
        map.axes.iter().map(|axis| format!("{}:{:?}", axis.extent, &axis.strides[..roles])).collect();
    let offsets = if map.offsets == [0; 3] { String::new() } else { format!("+{:?}", &map.offsets[..roles]) };
    format!("({}){offsets}", axes.join(";").replace(' ', ""))
}

fn product(precision: Precision) -> &'static str {
    match precision {
        Precision::Exact => "tf32x3",
        Precision::Tf32 => "tf32",
        Precision::Bf16 => "bf16",
    }
}
