//! The ways in which a machine takes the dot product of a row and a column faster than by one multiply-add for each
//! component. Each needs the points in a form of its own, which hoisting then leaves to the packing.

use super::{Binary, Dot, Map, Op, Term};
use crate::base::{Dtype, Precision, Ty};

/// Tensor cores take this many slots of a point at a time.
const STEP: usize = 16;
/// A product of more slots is streamed.
const MOST_SLOTS: usize = 256;

/// Nothing overflows below this squared norm, and underflows lose less than its reciprocal for each component.
pub fn largest_size(dtype: Dtype) -> f64 {
    dtype.pick(1e30, 1e290)
}

/// The most that the roundings in one sum of components come to, as a share of the sum of their sizes.
pub fn summing_error(dim: usize, dtype: Dtype) -> f64 {
    let depth = dim.min(256 + dim / 64) as f64;
    (depth + 16.0) * dtype.pick(f32::EPSILON.into(), f64::EPSILON) / 2.0
}

pub fn plain<'g>(a: Term<'g>, b: Term<'g>) -> Term<'g> {
    (a * b).sum()
}

pub fn special<'g>(dot: Dot, [a, b]: [Term<'g>; 2]) -> Term<'g> {
    a.graph.combine(Op::Dot(dot, a.id, b.id), 1, Ty::Real)
}

/// The product of a row and a column, in either order, with an error that goes by the sizes of its terms.
pub fn product<'g>(dot: Option<Dot>, a: Term<'g>, b: Term<'g>) -> Term<'g> {
    let Some(Dot::Tensor(precision)) = dot else { return plain(a, b) };
    let operands = [a, b].map(|point| tensor_operand(point, precision));
    match precision {
        _ if operands[0].dim() <= MOST_SLOTS => special(Dot::Tensor(precision), operands),
        Precision::Exact => special(Dot::Tiled(precision), [a, b].map(|point| padded(point, STEP))),
        _ => special(Dot::Tiled(precision), operands),
    }
}

fn padded(vector: Term<'_>, unit: usize) -> Term<'_> {
    vector.spread(0, 1, vector.dim().next_multiple_of(unit))
}

/// Rounds to this many bits by Veltkamp's splitting. Infinities, and the largest finite numbers, become NaN.
pub fn high_part(vector: Term<'_>, bits: u32) -> Term<'_> {
    let scaled = vector * f64::from((1 << (f32::MANTISSA_DIGITS - bits)) + 1);
    scaled - (scaled - vector)
}

/// A point as tensor cores take it, in whole steps.
fn tensor_operand(point: Term<'_>, precision: Precision) -> Term<'_> {
    match precision {
        // Three products of 11-bit parts give the accuracy of single precision.
        Precision::Exact => {
            let (high, len) = (high_part(point, 11), point.dim().next_multiple_of(STEP / 2));
            // Two high parts and then their low parts are what one thread loads.
            let map = |start| Map::new([start, 0, 0], [(len / 2, [4, 2, 0]), (2, [1, 1, 0])]);
            high.spread(0, 1, len).linear(map(0), 2 * len)
                + (point - high).spread(0, 1, len).linear(map(2), 2 * len)
        }
        Precision::Tf32 => padded(high_part(point, 11), STEP),
        Precision::Bf16 => {
            let rounded = padded(high_part(point, 8), 2 * STEP);
            let [even, odd] = [0, 1].map(|start| rounded.strided(start, rounded.dim() / 2, 2));
            even.binary(Binary::PackHalves, odd)
        }
    }
}

/// A point as 16-bit whole numbers, several in each slot.
#[derive(Clone, Copy)]
pub struct Int16<'g> {
    slots: Term<'g>,
    /// What 1 stands for.
    pub unit: Term<'g>,
}

impl<'g> Int16<'g> {
    /// A point's length, in units. Its components then fit in 16 bits, and its products in 32.
    pub const LENGTH: f64 = 32000.0;

    /// `length` is no less than the point's norm, but for a few roundings.
    pub fn new(point: Term<'g>, length: Term<'g>, dtype: Dtype) -> Self {
        let in_slot = dtype.bytes() / 2;
        let count = point.dim().div_ceil(in_slot);
        let scaled = (point * (Self::LENGTH / length)).spread(0, 1, count * in_slot);
        let push = |slots: Term<'g>, part| slots.binary(Binary::PushShort, scaled.slice(part * count, count));
        Self { slots: (0..in_slot).fold(point.graph.constant(0.0), push), unit: length / Self::LENGTH }
    }

    /// The product of the whole numbers.
    pub fn dot(self, other: Self) -> Term<'g> {
        special(Dot::Int16, [self.slots, other.slots])
    }

    /// How far a product of two points in this form can be off, as a share of the product of their lengths.
    pub fn error(dim: usize) -> f64 {
        // Rounding moves each point by at most half a unit in each component. The margin covers the scaling.
        let moved = 0.51 * (dim as f64).sqrt() / Self::LENGTH;
        moved * (2.0 + moved)
    }
}
