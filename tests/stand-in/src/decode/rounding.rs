//! The two float types, and the rounding modes that Rust lacks.

use std::ops::{Add, Div, Mul, Neg, Sub};

use crate::ptx::Type;

pub trait Float:
    Copy
    + PartialOrd
    + Into<f64>
    + Neg<Output = Self>
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + 'static
{
    const TYPE: Type;
    const SIGN: u64 = 1 << (Self::TYPE.bits - 1);
    fn from_lane(lane: u64) -> Self;
    /// The bits of a computed result.
    fn to_lane(self) -> u64;
    fn nearest(value: f64) -> Self;
    fn nearest_to_integer(value: i128) -> Self;
    fn fma(self, b: Self, c: Self) -> Self;
    fn root(self) -> Self;
    /// Replaces a subnormal with a zero of the same sign.
    fn flush(self) -> Self;
    fn neighbour(self, up: bool) -> Self;
}

macro_rules! float {
    ($float:ty, $ty:expr, $nan:expr) => {
        impl Float for $float {
            const TYPE: Type = $ty;
            #[inline]
            fn from_lane(lane: u64) -> Self {
                Self::from_bits(lane as _)
            }
            #[inline]
            fn to_lane(self) -> u64 {
                (if self.is_nan() { $nan(self.to_bits()) } else { self.to_bits() }).into()
            }
            #[inline]
            fn nearest(value: f64) -> Self {
                value as Self
            }
            #[inline]
            fn nearest_to_integer(value: i128) -> Self {
                i64::try_from(value).map_or(value as u64 as Self, |value| value as Self)
            }
            #[inline]
            fn fma(self, b: Self, c: Self) -> Self {
                self.mul_add(b, c)
            }
            #[inline]
            fn root(self) -> Self {
                self.sqrt()
            }
            #[inline]
            fn flush(self) -> Self {
                if self.abs() < Self::MIN_POSITIVE { Self::copysign(0.0, self) } else { self }
            }
            #[inline]
            fn neighbour(self, up: bool) -> Self {
                if up { self.next_up() } else { self.next_down() }
            }
        }
    };
}

// As on a GPU, single-precision arithmetic loses the payload of a NaN and double precision keeps it.
float!(f32, Type::F32, |_| 0x7fff_ffff);
float!(f64, Type::F64, |bits| bits);

/// Clamps to [0, 1]. A NaN becomes zero.
#[inline]
pub fn saturate<F: Float>(value: F) -> F {
    let (zero, one) = (F::nearest(0.0), F::nearest(1.0));
    match value {
        _ if value > one => one,
        _ if value > zero => value,
        _ => zero,
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rounding {
    Nearest,
    Zero,
    Down,
    Up,
}

impl Rounding {
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "rn" => Some(Self::Nearest),
            "rz" => Some(Self::Zero),
            "rm" => Some(Self::Down),
            "rp" => Some(Self::Up),
            _ => None,
        }
    }

    #[inline]
    pub fn to_integer(self, value: f64) -> f64 {
        match self {
            Self::Nearest => value.round_ties_even(),
            Self::Zero => value.trunc(),
            Self::Down => value.floor(),
            Self::Up => value.ceil(),
        }
    }

    /// Rounds a number, given the float nearest to it and the sign of what that float lacks.
    #[inline]
    pub fn correct<F: Float>(self, nearest: F, residual: f64) -> F {
        let (up, down) = match self {
            Self::Nearest => (false, false),
            Self::Zero => (nearest.into() < 0.0, nearest.into() > 0.0),
            Self::Down => (false, true),
            Self::Up => (true, false),
        };
        if (up && residual > 0.0) || (down && residual < 0.0) { nearest.neighbour(up) } else { nearest }
    }

    /// `a * b + c`, rounded once.
    #[inline(always)]
    pub fn fma<F: Float>(self, a: F, b: F, c: F) -> F {
        // An exact zero from cancellation is negative when rounding down.
        let nearest = if self == Self::Down { -(-a).fma(b, -c) } else { a.fma(b, c) };
        let (a, b, c, rounded): (f64, f64, f64, f64) = (a.into(), b.into(), c.into(), nearest.into());
        if rounded.is_infinite() && a.is_finite() && b.is_finite() && c.is_finite() {
            return self.correct(nearest, -rounded);
        }
        // Boldo and Muller's error of an FMA.
        let product = a * b;
        let (partial, low) = two_sum(c, a.mul_add(b, -product));
        let (high, middle) = two_sum(product, partial);
        self.correct(nearest, (high - rounded) + middle + low)
    }
}

/// A rounded sum and its exact error.
#[inline]
fn two_sum(a: f64, b: f64) -> (f64, f64) {
    let sum = a + b;
    let b_part = sum - a;
    (sum, (a - (sum - b_part)) + (b - b_part))
}
