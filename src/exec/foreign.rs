//! Arrays whose elements are not of the working type, and are converted as they are read.

use keopsc_runtime::strided::Untyped;
use ndarray::{ArrayView, Dimension};

use super::SparseRows;
use crate::base::Scalar;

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

/// It is made for the array's type, so that the type is looked at once for a line and not for each element.
type ReadLine<T> = fn(Untyped<'_>, isize, isize, &mut [T]);

#[derive(Clone, Copy, Debug)]
pub enum Foreign<'a, T> {
    Dense(Untyped<'a>, ReadLine<T>, ReadLine<f64>),
    Sparse(&'a SparseRows),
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

    pub fn widened(self) -> Foreign<'a, f64> {
        match self {
            Self::Dense(array, _, read) => Foreign::Dense(array, read, read),
            Self::Sparse(rows) => Foreign::Sparse(rows),
        }
    }

    /// Reads the values that are `stride` apart from `offset` on.
    pub fn read(&self, offset: isize, stride: isize, out: &mut [T]) {
        match *self {
            Self::Dense(array, read, _) => read(array, offset, stride, out),
            Self::Sparse(rows) => rows.read(offset, stride, out),
        }
    }
}
