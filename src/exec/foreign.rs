//! Arrays whose elements are not of the working type, and are converted as they are read.

use keopsc_runtime::strided::Untyped;
use ndarray::{ArrayView, Dimension};

use super::SparseRows;
use crate::base::Scalar;
use crate::compiler::graph::{LIMB_BITS, LIMBS};

/// A type of element that [`Operand::converted`](crate::Operand::converted) reads.
///
/// The floats, [`half`]'s too, the integers and `bool` are such types. Implement it for any other encoding, such as
/// big-endian or fixed-point numbers.
pub trait Element: Copy + Sync + 'static {
    /// The number that it stands for.
    fn value(self) -> f64;
}

macro_rules! elements {
    ($($($t:ty),+ => $value:expr;)+) => {$($(
        impl Element for $t {
            #[inline(always)]
            fn value(self) -> f64 {
                let value: fn(Self) -> f64 = $value;
                value(self)
            }
        }
    )+)+};
}

elements! {
    f64, f32, i8, i16, i32, u8, u16, u32, bool => f64::from;
    i64, u64, isize, usize => |integer| integer as f64;
    half::f16, half::bf16 => |half| half.to_f32().into();
}

/// A type of element that [`Operand::integers`](crate::Operand::integers) reads.
pub trait Integer: Copy + Sync + 'static {
    /// The number that it stands for, which must have at most 64 bits beside its sign.
    fn whole(self) -> i128;
}

macro_rules! integers {
    ($($t:ty),+) => {$(
        impl Integer for $t {
            #[inline(always)]
            fn whole(self) -> i128 {
                self as i128
            }
        }
    )+};
}

integers!(i8, i16, i32, i64, isize, u8, u16, u32, u64, usize, bool);

type ReadIntegers = fn(Untyped<'_>, isize, isize, &mut [i128]);

/// It is made for the array's type, so that the type is looked at once for a line and not for each element.
type ReadLine<T> = fn(Untyped<'_>, isize, isize, &mut [T]);

#[derive(Clone, Copy, Debug)]
pub enum Foreign<'a, T> {
    Dense(Untyped<'a>, ReadLine<T>, ReadLine<f64>),
    Sparse(&'a SparseRows),
    /// With a limb, only that is read.
    Integers(Untyped<'a>, ReadIntegers, Option<usize>),
}

fn read_integers<E: Integer>(array: Untyped<'_>, offset: isize, stride: isize, out: &mut [i128]) {
    array.read::<E>(offset, stride, out.len()).zip(out).for_each(|(element, out)| *out = element.whole());
}

/// The limbs below the highest are centred on 0.
fn limb_of(whole: i128, limb: usize) -> i32 {
    let above = |whole: i128| (whole + (1 << (LIMB_BITS - 1))) >> LIMB_BITS;
    let rest = (0..limb).fold(whole, |rest, _| above(rest));
    (if limb + 1 == LIMBS { rest } else { rest - (above(rest) << LIMB_BITS) }) as i32
}

fn read_line<E: Element, T: Scalar>(array: Untyped<'_>, offset: isize, stride: isize, out: &mut [T]) {
    let elements = array.read::<E>(offset, stride, out.len());
    elements.zip(out).for_each(|(element, out)| *out = T::from_double(element.value()));
}

impl<'a, T: Scalar> Foreign<'a, T> {
    pub fn of<E: Element, D: Dimension>(view: &ArrayView<'a, E, D>) -> Self {
        Self::of_untyped::<E>(Untyped::of(view))
    }

    pub fn of_untyped<E: Element>(array: Untyped<'a>) -> Self {
        Self::Dense(array, read_line::<E, T>, read_line::<E, f64>)
    }

    pub fn of_integers<E: Integer, D: Dimension>(view: &ArrayView<'a, E, D>) -> Self {
        Self::Integers(Untyped::of(view), read_integers::<E>, None)
    }

    pub fn limb(self, limb: Option<usize>) -> Self {
        if let Self::Integers(array, read, _) = self { Self::Integers(array, read, limb) } else { self }
    }

    pub fn widened(self) -> Foreign<'a, f64> {
        match self {
            Self::Dense(array, _, read) => Foreign::Dense(array, read, read),
            Self::Sparse(rows) => Foreign::Sparse(rows),
            Self::Integers(array, read, limb) => Foreign::Integers(array, read, limb),
        }
    }

    /// Reads the values that are `stride` apart from `offset` on.
    pub fn read(&self, offset: isize, stride: isize, out: &mut [T]) {
        match *self {
            Self::Dense(array, read, _) => read(array, offset, stride, out),
            Self::Sparse(rows) => rows.read(offset, stride, out),
            Self::Integers(array, read, limb) => {
                let mut wholes = [0; 16];
                for (first, out) in (0..).step_by(wholes.len()).zip(out.chunks_mut(wholes.len())) {
                    read(array, offset + first * stride, stride, &mut wholes[..out.len()]);
                    for (out, whole) in out.iter_mut().zip(wholes) {
                        *out = T::from_double(
                            limb.map_or_else(|| whole as f64, |limb| limb_of(whole, limb).into()),
                        );
                    }
                }
            }
        }
    }
}
