//! Builds nodes. Constants fold and exact identities apply on the way in; nothing here changes a value.
//!
//! Callers have checked the dimensions.

use std::ops::{Add, Div, Mul, Neg, Sub};

use super::{Binary, Compare, Graph, Guards, Map, Node, NodeId, Op, Unary, Varies};
use crate::base::{Function, Ty};

#[derive(Clone, Copy)]
pub struct Term<'g> {
    pub graph: &'g Graph,
    pub id: NodeId,
}

impl PartialEq for Term<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

/// A term, or a number that stands for a constant.
pub trait IntoTerm<'g>: Copy {
    fn into_term(self, graph: &'g Graph) -> Term<'g>;
}

impl<'g> IntoTerm<'g> for Term<'g> {
    fn into_term(self, _: &'g Graph) -> Self {
        self
    }
}

impl<'g> IntoTerm<'g> for f64 {
    fn into_term(self, graph: &'g Graph) -> Term<'g> {
        graph.constant(self)
    }
}

impl<'g> Term<'g> {
    pub fn node(self) -> Node {
        self.graph.node(self.id)
    }

    pub fn dim(self) -> usize {
        self.node().dim
    }

    pub fn varies(self) -> Varies {
        self.node().varies
    }

    pub fn as_constant(self) -> Option<f64> {
        match self.node().op {
            Op::Const(bits) => Some(f64::from_bits(bits)),
            _ => None,
        }
    }

    /// Whether it is a sum of squares or an exponential.
    pub fn is_never_negative(self) -> bool {
        match self.node().op {
            Op::Contract(map, _, a, b) => a == b && self.graph.map(map).is(self.graph.node(a).dim, [0, 1, 1]),
            op => matches!(op, Op::Unary(Unary::Call(Function::Exp | Function::Exp2), _)),
        }
    }

    /// Broadcasts a scalar. A term that has the dimension already is left as it is.
    pub fn repeat(self, dim: usize) -> Self {
        if self.dim() == dim {
            self
        } else {
            self.graph.combine(Op::Unary(Unary::Same, self.id), dim, self.node().ty)
        }
    }

    /// The scalar behind a broadcast.
    pub fn unrepeated(self) -> Self {
        match self.node().op {
            Op::Unary(Unary::Same, a) if self.graph.node(a).dim != self.dim() => self.graph.term(a),
            _ => self,
        }
    }

    pub fn cast(self, ty: Ty) -> Self {
        let scalar = self.unrepeated();
        match scalar.as_constant() {
            _ if self.node().ty == ty => self,
            Some(value) => self.graph.typed_constant(value, ty).repeat(self.dim()),
            None => {
                self.graph.combine(Op::Unary(Unary::Same, scalar.id), scalar.dim(), ty).repeat(self.dim())
            }
        }
    }

    pub fn real(self) -> Self {
        self.cast(Ty::Real)
    }

    /// Brings operands to one type, and strips their broadcasts. Index arithmetic stays in `f64` if `exact`.
    fn unify(a: Self, b: Self, exact: bool) -> (Self, Self, Ty) {
        let wide = exact && (a.node().ty == Ty::Double || b.node().ty == Ty::Double);
        let ty = if wide { Ty::Double } else { Ty::Real };
        (a.unrepeated().cast(ty), b.unrepeated().cast(ty), ty)
    }

    pub fn unary(self, op: Unary) -> Self {
        if op == Unary::Neg
            && let Some(negated) = self.by_parts(self, |part, _| -part)
        {
            return negated;
        }
        let (a, _, ty) = Self::unify(self, self, matches!(op, Unary::Neg | Unary::Abs | Unary::Floor));
        let folded = a.as_constant().and_then(|x| match op {
            Unary::Neg => Some(-x),
            Unary::Abs => Some(x.abs()),
            Unary::Floor => Some(x.floor()),
            Unary::Sqrt => Some(x.sqrt()),
            Unary::Call(function) => Some(function.eval(x, x)),
            Unary::Power(n) => Some(Function::Pow.eval(x, n.into())),
            _ => None,
        });
        let result = match (folded, op, a.node().op) {
            (Some(value), ..) => self.graph.typed_constant(value, ty),
            (_, Unary::Neg, Op::Unary(Unary::Neg, inner)) => self.graph.term(inner),
            _ => self.graph.combine(Op::Unary(op, a.id), a.dim(), ty),
        };
        result.repeat(self.dim())
    }

    pub fn binary(self, op: Binary, other: impl IntoTerm<'g>) -> Self {
        let other = other.into_term(self.graph);
        if matches!(op, Binary::Add | Binary::Sub)
            && let Some(sum) = self.by_parts(other, |a, b| a.binary(op, b))
        {
            return sum;
        }
        let exact = matches!(op, Binary::Add | Binary::Sub | Binary::Mul(Guards::NONE) | Binary::Div);
        let (a, b, ty) = Self::unify(self, other, exact);
        let (x, y) = (a.as_constant(), b.as_constant());
        let constant = |value| self.graph.typed_constant(value, ty);
        let finite = |value: Option<f64>| value.is_some_and(f64::is_finite);
        let result = match (op, x, y) {
            (Binary::Mul(Guards([true, _])), Some(0.0), _)
            | (Binary::Mul(Guards([_, true])), _, Some(0.0)) => constant(0.0),
            (Binary::Mul(guards), ..)
                if guards != Guards::NONE && (finite(x) || finite(y)) && x != Some(0.0) && y != Some(0.0) =>
            {
                a * b
            }
            (Binary::Add, Some(x), Some(y)) => constant(x + y),
            (Binary::Sub, Some(x), Some(y)) => constant(x - y),
            (Binary::Mul(_), Some(x), Some(y)) => constant(x * y),
            (Binary::Div, Some(x), Some(y)) => constant(x / y),
            (Binary::Pow, Some(x), Some(y)) => constant(Function::Pow.eval(x, y)),
            (Binary::Add | Binary::Sub, _, Some(0.0)) | (Binary::Mul(_) | Binary::Div, _, Some(1.0)) => a,
            (Binary::Add, Some(0.0), _) | (Binary::Mul(_), Some(1.0), _) => b,
            (Binary::Mul(_), ..) if let (true, Op::Unary(Unary::Abs, inner)) = (a == b, a.node().op) => {
                self.graph.term(inner).square()
            }
            (Binary::Mul(_), _, Some(-1.0)) => -a,
            (Binary::Mul(_), Some(-1.0), _) => -b,
            _ => {
                let commutes = matches!(op, Binary::Add | Binary::Mul(Guards::NONE));
                let (first, second) = if commutes && b.id < a.id { (b, a) } else { (a, b) };
                self.graph.combine(Op::Binary(op, first.id, second.id), a.dim().max(b.dim()), ty)
            }
        };
        result.repeat(self.dim().max(other.dim()))
    }

    /// `self·factor + addend`. Unlike the other methods, it may save a rounding.
    pub fn mul_add(self, factor: Self, addend: Self) -> Self {
        self.graph.combine(
            Op::MulAdd(self.id, factor.id, addend.id),
            self.dim().max(factor.dim()).max(addend.dim()),
            Ty::Real,
        )
    }

    /// The product, which is 0 where `self` is 0, whatever the other factor is.
    pub fn guarding(self, other: Self) -> Self {
        self.binary(Binary::Mul(Guards::FIRST), other)
    }

    pub fn call(self, function: Function) -> Self {
        self.unary(Unary::Call(function))
    }

    pub fn exp(self) -> Self {
        self.call(Function::Exp)
    }

    pub fn log(self) -> Self {
        self.call(Function::Log)
    }

    pub fn sqrt(self) -> Self {
        self.unary(Unary::Sqrt)
    }

    pub fn rsqrt(self) -> Self {
        self.unary(Unary::Rsqrt)
    }

    pub fn abs(self) -> Self {
        self.unary(Unary::Abs)
    }

    pub fn floor(self) -> Self {
        self.unary(Unary::Floor)
    }

    pub fn square(self) -> Self {
        self * self
    }

    pub fn power(self, exponent: i32) -> Self {
        match exponent {
            0 => self.graph.constant(1.0).repeat(self.dim()),
            1 => self,
            2 => self.square(),
            _ if let (0, Op::Unary(Unary::Abs, inner)) = (exponent % 2, self.node().op) => {
                self.graph.term(inner).unary(Unary::Power(exponent))
            }
            _ => self.unary(Unary::Power(exponent)),
        }
    }

    pub fn sign(self) -> Self {
        self.greater(0.0).select(1.0, self.less(0.0).select(-1.0, 0.0))
    }

    /// A mask, which only [`Self::select`] takes.
    pub fn compare(self, op: Compare, other: impl IntoTerm<'g>) -> Self {
        let other = other.into_term(self.graph);
        if let Some(mask) = self.compare_by_parts(op, other) {
            return mask;
        }
        let (a, b, _) = Self::unify(self, other, true);
        self.graph
            .combine(Op::Compare(op, a.id, b.id), a.dim().max(b.dim()), Ty::Mask)
            .repeat(self.dim().max(other.dim()))
    }

    pub fn less(self, other: impl IntoTerm<'g>) -> Self {
        self.compare(Compare::Less, other)
    }

    pub fn greater(self, other: impl IntoTerm<'g>) -> Self {
        other.into_term(self.graph).less(self)
    }

    pub fn at_least(self, other: impl IntoTerm<'g>) -> Self {
        other.into_term(self.graph).compare(Compare::LessEq, self)
    }

    pub fn equals(self, other: impl IntoTerm<'g>) -> Self {
        self.compare(Compare::Equal, other)
    }

    pub fn select(self, set: impl IntoTerm<'g>, clear: impl IntoTerm<'g>) -> Self {
        let (set, clear) = (set.into_term(self.graph), clear.into_term(self.graph));
        if let Some(chosen) = set.by_parts(clear, |a, b| self.select(a, b)) {
            return chosen;
        }
        let (mask, (a, b, ty)) = (self.unrepeated(), Self::unify(set, clear, true));
        let known = match mask.node().op {
            Op::Compare(op, x, y) => {
                let constant = |id| self.graph.term(id).as_constant();
                constant(x).zip(constant(y)).map(|(x, y)| op.eval(x, y))
            }
            _ => None,
        };
        let result = match known {
            Some(true) => a,
            Some(false) => b,
            None if a == b => a,
            None => {
                self.graph.combine(Op::Select(mask.id, a.id, b.id), mask.dim().max(a.dim()).max(b.dim()), ty)
            }
        };
        result.repeat(self.dim().max(set.dim()).max(clear.dim()))
    }

    pub fn clamp(self, low: impl IntoTerm<'g>, high: impl IntoTerm<'g>) -> Self {
        self.less(low).select(low, self.greater(high).select(high, self))
    }

    pub fn linear(self, map: Map, dim: usize) -> Self {
        let gathers = map.reach(0) == dim && map.iterations() == dim;
        if gathers && self.unrepeated().dim() == 1 {
            return self.unrepeated().repeat(dim);
        }
        if gathers && let Some(gathered) = self.by_limbs(|limb| limb.linear(map.clone(), dim)) {
            return gathered;
        }
        if self.unrepeated().as_constant() == Some(0.0) {
            return self.graph.zeros(dim);
        }
        if dim == self.dim() && map.is(dim, [1, 1, 0]) {
            return self;
        }
        self.graph.combine(Op::Linear(self.graph.intern(map), self.real().id), dim, Ty::Real)
    }

    pub fn contract(self, other: Self, guards: Guards, map: Map, dim: usize) -> Self {
        if dim == 1 && self.dim() == 1 && other.dim() == 1 {
            return self.binary(Binary::Mul(guards), other);
        }
        self.graph.combine(
            Op::Contract(self.graph.intern(map), guards, self.real().id, other.real().id),
            dim,
            Ty::Real,
        )
    }

    /// `len` components, `step` apart, from `start` on.
    pub fn strided(self, start: usize, len: usize, step: isize) -> Self {
        self.linear(Map::new([0, start, 0], [(len, [1, step, 0])]), len)
    }

    pub fn slice(self, start: usize, len: usize) -> Self {
        self.strided(start, len, 1)
    }

    /// The components, `step` apart from `start` on, in a vector of zeros.
    pub fn spread(self, start: usize, step: isize, dim: usize) -> Self {
        self.linear(Map::new([start, 0, 0], [(self.dim(), [step, 1, 0])]), dim)
    }

    pub fn concat(self, other: Self) -> Self {
        let dim = self.dim() + other.dim();
        self.spread(0, 1, dim) + other.spread(self.dim(), 1, dim)
    }

    /// The whole vector, `times` times over.
    pub fn tile(self, times: usize) -> Self {
        let dim = self.dim();
        self.linear(Map::new([0; 3], [(times, [dim as isize, 0, 0]), (dim, [1, 1, 0])]), times * dim)
    }

    /// The sum of the consecutive pieces of `dim` components.
    pub fn sum_of_pieces(self, dim: usize) -> Self {
        self.linear(Map::new([0; 3], [(self.dim() / dim, [0, dim as isize, 0]), (dim, [1, 1, 0])]), dim)
    }

    pub fn sum(self) -> Self {
        let (dim, term) = (self.dim(), |id| self.graph.term(id));
        match self.node().op {
            _ if dim == 1 => self,
            _ if self.unrepeated().dim() == 1 => self.unrepeated() * dim as f64,
            Op::Binary(Binary::Mul(guards), a, b) if term(a).dim() == term(b).dim() => {
                term(a).contract(term(b), guards, Map::new([0; 3], [(dim, [0, 1, 1])]), 1)
            }
            _ => self.sum_of_pieces(1),
        }
    }

    pub fn smallest(self) -> Self {
        if self.dim() == 1 { self } else { self.graph.combine(Op::Smallest(self.real().id), 1, Ty::Real) }
    }

    /// The place of the first component that equals [`Self::smallest`], or 0 if that is NaN.
    pub fn place_of_smallest(self) -> Self {
        let (dim, values) = (self.dim(), self.real());
        let first = values.equals(values.smallest()).select(self.graph.iota(dim), dim as f64).smallest();
        first.less(dim as f64).select(first, 0.0)
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $op:expr;)*) => {$(
        impl<'g, R: IntoTerm<'g>> $trait<R> for Term<'g> {
            type Output = Self;

            fn $method(self, other: R) -> Self {
                self.binary($op, other)
            }
        }

        impl<'g> $trait<Term<'g>> for f64 {
            type Output = Term<'g>;

            fn $method(self, other: Term<'g>) -> Term<'g> {
                other.graph.constant(self).binary($op, other)
            }
        }
    )*};
}

operators! {
    Add add Binary::Add;
    Sub sub Binary::Sub;
    Mul mul Binary::Mul(Guards::NONE);
    Div div Binary::Div;
}

impl Neg for Term<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(Unary::Neg)
    }
}
