//! The partial derivatives of the element-wise operations. Both modes of differentiation use this one table.

use std::f64::consts::{FRAC_2_SQRT_PI, LN_2};

use super::flow::Flow;
use super::{Binary, Op, Term, Unary};
use crate::base::Function;

/// Multiplies a flow by the slope of `y` in its operand number `operand`. `None` means that `y` is flat in it.
pub fn scaled<'g>(flow: Flow<'g>, y: Term<'g>, operand: usize) -> Option<Flow<'g>> {
    let graph = y.graph;
    let times =
        |factors: &[Term<'g>]| Some(factors.iter().fold(flow, |flow, &factor| flow.times(factor, false)));
    let number = |value: f64| graph.constant(value);
    match y.node().op {
        Op::Unary(op, x) => {
            let x = graph.term(x);
            match op {
                Unary::Same => Some(flow),
                Unary::Floor | Unary::Frozen => None,
                Unary::Neg => times(&[number(-1.0)]),
                Unary::Abs => times(&[x.sign()]),
                Unary::Sqrt | Unary::LooseSqrt => times(&[number(0.5), x.rsqrt()]),
                Unary::Rsqrt => times(&[number(-0.5), y.square() * y]),
                Unary::Power(n) => times(&[number(n.into()), x.power(n - 1)]),
                Unary::XLogX => Some(times_unbounded(flow, x, x.log() + 1.0, None)),
                Unary::Call(Function::Log) if let Some(distance) = x.as_distance() => {
                    times(&[distance.flatten(1.0 / x)])
                }
                Unary::Sigmoid => times(&[y, (-x).unary(Unary::Sigmoid)]),
                Unary::Softplus => times(&[x.unary(Unary::Sigmoid)]),
                Unary::Matern32 => times(&[number(-1.5), (-(3.0 * x).sqrt()).exp()]),
                Unary::Matern52 => times(&[number(-5.0 / 6.0), (x * (5.0 / 3.0)).unary(Unary::Matern32)]),
                Unary::Call(function) => times(&[function_slope(function, x, y)]),
            }
        }
        Op::Binary(op, a, b) => {
            let (a, b) = (graph.term(a), graph.term(b));
            match (op, operand) {
                (Binary::Add, _) | (Binary::Sub, 0) => Some(flow),
                (Binary::Sub, _) => times(&[number(-1.0)]),
                (Binary::Mul(guards), 0) => Some(flow.times(b, guards.0[1])),
                (Binary::Mul(guards), _) => Some(flow.times(a, guards.0[0])),
                (Binary::Div | Binary::LooseDiv, 0) => times(&[1.0 / b]),
                (Binary::Div | Binary::LooseDiv, _) => times(&[-1.0 / b, y]),
                (Binary::Atan2, _) => {
                    let square = a.square() + b.square();
                    times(&[square.equals(0.0).select(0.0, if operand == 0 { b } else { -a } / square)])
                }
                (Binary::Pow, 0) => {
                    let slope = b.guarding(a.binary(Binary::Pow, b - 1.0));
                    // Below 0, the value is infinite too.
                    match b.as_constant().is_some_and(|power| !(0.0..1.0).contains(&power)) {
                        true => times(&[slope]),
                        false => Some(times_unbounded(flow, a, slope, Some(b))),
                    }
                }
                (Binary::Pow, _) => {
                    let slope = y.guarding(a.log());
                    times(&[a.as_distance().map_or(slope, |distance| distance.flatten(slope))])
                }
                (Binary::PushShort | Binary::PackHalves, _) => {
                    unreachable!("products are found after derivatives")
                }
            }
        }
        Op::Select(mask, ..) => {
            let (mask, value) = (graph.term(mask), flow.value());
            let taken = if operand == 1 { mask.select(value, 0.0) } else { mask.select(0.0, value) };
            (operand > 0).then(|| flow.remade(taken, true))
        }
        Op::Const(_) | Op::Iota | Op::Compare(..) => None,
        op => unreachable!("{op:?} is not element-wise, or is made after derivatives"),
    }
}

/// Multiplies by a slope that is infinite where `x` is 0 and the value is finite, if the `power` is below 1.
fn times_unbounded<'g>(flow: Flow<'g>, x: Term<'g>, slope: Term<'g>, power: Option<Term<'g>>) -> Flow<'g> {
    let is_constant = |id| x.graph.term(id).as_constant().is_some();
    // As in 1 + d, whose slope does not vanish with it.
    let is_offset = matches!(x.node().op, Op::Binary(Binary::Add | Binary::Sub, a, b) if is_constant(a) || is_constant(b));
    let distance = x.as_distance();
    let flat = distance.map_or(slope, |distance| distance.flatten(slope));
    let slope = power.map_or(flat, |power| power.less(1.0).select(flat, slope));
    let may_meet_zero = distance.map_or(!is_offset, |distance| distance.has_other_zeros);
    (if may_meet_zero { flow.steep() } else { flow }).times(slope, false)
}

fn function_slope<'g>(function: Function, x: Term<'g>, y: Term<'g>) -> Term<'g> {
    let sigmoid = |x: Term<'g>| x.unary(Unary::Sigmoid);
    match function {
        Function::Exp => y,
        Function::Exp2 => y * LN_2,
        Function::Expm1 => x.exp(),
        Function::Log => 1.0 / x,
        Function::Log1p => 1.0 / (1.0 + x),
        Function::Sin => x.call(Function::Cos),
        Function::Cos => -x.call(Function::Sin),
        Function::Tan => 1.0 + y.square(),
        Function::Asin => ((1.0 - x) * (1.0 + x)).rsqrt(),
        Function::Acos => -((1.0 - x) * (1.0 + x)).rsqrt(),
        Function::Atan => 1.0 / (1.0 + x.square()),
        Function::Sinh => x.call(Function::Cosh),
        Function::Cosh => x.call(Function::Sinh),
        // 1 - y² would cancel to nothing in the tails.
        Function::Tanh => 4.0 * sigmoid(2.0 * x) * sigmoid(-2.0 * x),
        Function::Erf => FRAC_2_SQRT_PI * (-x.square()).exp(),
        Function::Rsqrt => -0.5 * y.square() * y,
        Function::Atan2 | Function::Pow => unreachable!("{function:?} takes two arguments"),
    }
}
