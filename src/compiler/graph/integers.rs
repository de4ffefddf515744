//! Whole numbers of 64 bits, in a graph whose widest type is `f64`.
//!
//! An integer variable is read as three *limbs*, which `f32` holds exactly. Its value is the sum of a high part and a low part in
//! `f64`. Sums, differences, selections and comparisons work on the parts, and so round only their result.

use super::{Binary, Compare, Graph, NodeId, Op, Term};
use crate::base::Ty;

pub const LIMBS: usize = 3;
/// The lower limbs are centred on 0, so that the higher ones of a small number are 0, whatever its sign.
pub const LIMB_BITS: u32 = 22;
const LIMB: f64 = (1u64 << LIMB_BITS) as f64;

#[derive(Clone, Copy)]
pub(super) struct Integer {
    /// The high and the low one.
    parts: [NodeId; 2],
    /// Those of a variable, or of some of its components.
    limbs: Option<[NodeId; LIMBS]>,
}

impl Graph {
    /// From its limbs, lowest first.
    pub fn integer<'g>(&'g self, limbs: [Term<'g>; LIMBS]) -> Term<'g> {
        let [low, middle, high] = limbs.map(|limb| limb.cast(Ty::Double));
        joined([high * (LIMB * LIMB), middle * LIMB + low], Some(limbs))
    }
}

fn joined<'g>([high, low]: [Term<'g>; 2], limbs: Option<[Term<'g>; LIMBS]>) -> Term<'g> {
    let (graph, [high, low]) = (high.graph, [high, low].map(|part| part.unrepeated().cast(Ty::Double)));
    let sum = graph.combine(Op::Binary(Binary::Add, high.id, low.id), high.dim().max(low.dim()), Ty::Double);
    let integer = Integer { parts: [high.id, low.id], limbs: limbs.map(|limbs| limbs.map(|limb| limb.id)) };
    graph.arena.borrow_mut().integers.entry(sum.id).or_insert(integer);
    sum
}

impl<'g> Term<'g> {
    fn as_integer(self) -> Option<Integer> {
        let is_wide = self.node().ty == Ty::Double;
        is_wide.then(|| self.graph.arena.borrow().integers.get(&self.unrepeated().id).copied())?
    }

    fn parts(self) -> Option<[Self; 2]> {
        let (graph, scalar) = (self.graph, self.unrepeated());
        match (self.as_integer(), scalar.as_constant()) {
            (Some(integer), _) => Some(integer.parts.map(|id| graph.term(id))),
            (_, Some(value)) if value.fract() == 0.0 => {
                let high = (value / (LIMB * LIMB)).round() * (LIMB * LIMB);
                Some([high, value - high].map(|part| graph.typed_constant(part, Ty::Double)))
            }
            _ => graph.is_index(scalar.id).then(|| [graph.typed_constant(0.0, Ty::Double), scalar]),
        }
    }

    /// Applies a linear operation to the parts of two whole numbers, if one is of 64 bits.
    pub(super) fn by_parts(self, other: Self, apply: impl Fn(Self, Self) -> Self) -> Option<Self> {
        self.as_integer().or(other.as_integer())?;
        let (own, others) = (self.parts()?, other.parts()?);
        let parts = [0, 1].map(|part| apply(own[part], others[part]));
        Some(joined(parts, None).repeat(self.dim().max(other.dim()).max(parts[0].dim())))
    }

    pub(super) fn compare_by_parts(self, op: Compare, other: Self) -> Option<Self> {
        self.as_integer().or(other.as_integer())?;
        let whole = |term: Self| {
            term.parts()
                .unwrap_or([term.unrepeated().cast(Ty::Double), self.graph.typed_constant(0.0, Ty::Double)])
        };
        let (own, others) = (whole(self), whole(other));
        let difference = ((own[0] - others[0]) + (own[1] - others[1])).repeat(self.dim().max(other.dim()));
        let (scalar, zero) = (difference.unrepeated(), self.graph.typed_constant(0.0, Ty::Double));
        Some(
            self.graph
                .combine(Op::Compare(op, scalar.id, zero.id), scalar.dim(), Ty::Mask)
                .repeat(difference.dim()),
        )
    }

    /// Applies an operation that only moves components to the limbs of an integer variable.
    pub fn by_limbs(self, apply: impl Fn(Self) -> Self) -> Option<Self> {
        let limbs = self.as_integer()?.limbs?;
        Some(self.graph.integer(limbs.map(|id| apply(self.graph.term(id).repeat(self.dim())))))
    }

    /// The variable by which an integer variable is differentiated.
    pub fn lowest_limb(self) -> Option<Self> {
        Some(self.graph.term(self.as_integer()?.limbs?[0]))
    }

    /// A number below 2^53 that leaves the same remainder, for a whole period up to 2^26.
    pub fn congruent(self, period: f64) -> Option<Self> {
        self.as_integer()
            .filter(|_| period.fract() == 0.0 && (1.0..=67_108_864.0).contains(&period.abs()))?;
        let [high, low] = self.parts()?;
        Some((high * (LIMB * LIMB).recip() * (LIMB * LIMB % period) + low).repeat(self.dim()))
    }

    /// Whether its operations show that it is a whole number, or not finite.
    pub fn is_whole(self) -> bool {
        use super::Unary::{Abs, Floor, Neg, Same};
        let graph = self.graph;
        let is_known = |id| {
            graph.term(id).as_integer().is_some()
                || graph.is_index(id)
                || graph.node(id).ty == Ty::Mask
                || matches!(graph.node(id).op, Op::Unary(Floor, _) | Op::Iota)
        };
        graph.needed([self.id], |id| !is_known(id)).into_iter().all(|id| match graph.node(id).op {
            _ if is_known(id) => true,
            Op::Const(bits) => f64::from_bits(bits).fract() == 0.0,
            Op::Unary(Abs | Neg | Same, _) | Op::Binary(Binary::Add | Binary::Sub | Binary::Mul(_), ..) => {
                true
            }
            op => matches!(op, Op::Select(..) | Op::Linear(..) | Op::Contract(..) | Op::Smallest(_)),
        })
    }

    /// The two limbs of an index, as values that an array can hold.
    pub fn index_limbs(self) -> Self {
        let high = (self * LIMB.recip()).floor();
        (self - high * LIMB).real().concat(high.real())
    }

    /// Undoes [`Self::index_limbs`].
    pub fn index_of_limbs(self) -> Self {
        let dim = self.dim() / 2;
        self.slice(dim, dim).cast(Ty::Double) * LIMB + self.slice(0, dim).cast(Ty::Double)
    }
}
