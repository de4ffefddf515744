//! Tells from a formula's form whether it is linear in some of its variables.

use rustc_hash::FxHashMap;

use super::{Binary, Graph, NodeId, Op, Part, Reducer, Unary, VarId};

/// How a node depends on those variables, all taken together.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Degree {
    /// It is 0, which is both constant and linear.
    Zero,
    Constant,
    Linear,
    Other,
}

impl Degree {
    fn is_constant(self) -> bool {
        matches!(self, Self::Zero | Self::Constant)
    }

    fn plus(self, other: Self) -> Self {
        match (self, other) {
            (Self::Zero, degree) | (degree, Self::Zero) => degree,
            _ if self == other => self,
            _ => Self::Other,
        }
    }

    fn times(self, other: Self) -> Self {
        match (self, other) {
            (Self::Zero, _) | (_, Self::Zero) => Self::Zero,
            (Self::Constant, degree) | (degree, Self::Constant) => degree,
            _ => Self::Other,
        }
    }
}

/// It errs on the safe side: a formula whose other terms cancel is not linear. The graph must not be simplified yet.
pub fn is_linear(graph: &Graph, roots: &[NodeId], variables: &[VarId]) -> bool {
    let mut degrees: FxHashMap<NodeId, Degree> = FxHashMap::default();
    for id in graph.needed(roots.iter().copied(), |_| true) {
        let (op, of) = (graph.node(id).op, |operand| degrees[&operand]);
        let degree = match op {
            Op::Const(bits) if f64::from_bits(bits) == 0.0 => Degree::Zero,
            Op::Input(variable) if variables.contains(&variable) => Degree::Linear,
            Op::Unary(Unary::Neg | Unary::Same, a) | Op::Linear(_, a) => of(a),
            Op::Binary(Binary::Add | Binary::Sub, a, b) => of(a).plus(of(b)),
            Op::Binary(Binary::Mul(_), a, b) | Op::Contract(_, _, a, b) => of(a).times(of(b)),
            Op::Binary(Binary::Div, a, b) | Op::Pick(a, b) if of(b).is_constant() => of(a),
            Op::Select(mask, a, b) if of(mask).is_constant() => of(a).plus(of(b)),
            _ if op.operands().into_iter().all(|operand| of(operand).is_constant()) => Degree::Constant,
            Op::Reduce(reduce, Part::Values) => match (reduce.reducer, reduce.weight) {
                _ if reduce.domain.support().is_some_and(|support| !of(support).is_constant()) => {
                    Degree::Other
                }
                (Reducer::Sum, None) => of(reduce.value),
                (Reducer::SoftMax, Some(weight)) if of(reduce.value).is_constant() => of(weight),
                (Reducer::ScatterAdd(_), Some(places)) if of(places).is_constant() => of(reduce.value),
                _ => Degree::Other,
            },
            Op::Reduce(reduce, Part::Shift | Part::Total)
                if reduce.reducer == Reducer::SoftMax && of(reduce.value).is_constant() =>
            {
                Degree::Constant
            }
            _ => Degree::Other,
        };
        degrees.insert(id, degree);
    }
    roots.iter().all(|root| matches!(degrees[root], Degree::Zero | Degree::Linear))
}
