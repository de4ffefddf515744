//! Writes the special dot products of a row by each of a group of columns.

use super::values::{Value, Values};
use crate::base::{Precision, Ty};
use crate::compiler::graph::{Dot, NodeId, Op};
use crate::compiler::ir::{self, Instr, Place, Reg, Space, TensorProduct};
use crate::compiler::winograd;

pub fn define(values: &Values<'_>, id: NodeId, dot: Dot, operands: [NodeId; 2]) -> Vec<Value> {
    let products = match dot {
        Dot::Tensor(precision) => on_tensor_cores(values, id, operands, precision, false),
        Dot::Tiled(precision) => on_tensor_cores(values, id, operands, precision, true),
        Dot::Winograd => {
            let sizes = [values.graph.node(operands[0]).dim, values.columns];
            winograd::product(values.builder, sizes, |column, index| {
                operands.map(|id| values.element(id, column, index))
            })
        }
        Dot::Int16 => shorts(values, operands),
    };
    products.into_iter().map(|product| Value::Registers(vec![product])).collect()
}

fn on_tensor_cores(
    values: &Values<'_>,
    id: NodeId,
    operands: [NodeId; 2],
    precision: Precision,
    is_streamed: bool,
) -> Vec<Reg> {
    let mut places = operands.map(|operand| values.value(operand, 0).place(&0.into()));
    places.sort_by_key(|place| place.space != Space::Rows);
    let [rows, columns] = places.map(|place| place.index.offset as usize);
    let earlier = values.forms.order.iter().take_while(|&&earlier| earlier != id);
    let number = earlier.filter(|&&id| matches!(values.graph.node(id).op, Op::Dot(..))).count() as u32;
    let len = values.graph.node(operands[0]).dim;
    values.builder.push(Instr::Multiply(TensorProduct {
        number,
        rows,
        columns,
        len,
        precision,
        is_streamed,
    }));
    let result =
        |column| values.builder.load(Place { column, ..Place::new(Space::Product(number), 0) }, Ty::Real);
    (0..values.columns).map(result).collect()
}

fn shorts(values: &Values<'_>, operands: [NodeId; 2]) -> Vec<Reg> {
    let b = values.builder;
    let sums: Vec<Reg> = (0..values.columns).map(|_| b.variable(b.real(0.0))).collect();
    b.repeat(values.graph.node(operands[0]).dim, |index| {
        for (column, &sum) in sums.iter().enumerate() {
            let [x, y] = operands.map(|operand| values.element(operand, column, &index));
            b.assign(sum, b.op(ir::Op::AddShortProducts, &[x, y, sum]));
        }
    });
    sums.into_iter().map(|sum| b.op(ir::Op::ShortTotal, &[sum])).collect()
}
