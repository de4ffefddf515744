//! The element types that a job can be computed in.

use std::fmt::{Debug, Display};

use super::instantiated::Instantiated;
use crate::base::{Dtype, Lane, Scalar};
#[cfg(not(feature = "solve"))]
use crate::exec::Real as Dense;
#[cfg(feature = "solve")]
use crate::linalg::dense::Dense;

/// `f32` or `f64`.
pub trait Float: Lane + Instantiated + Dense + Debug + Display + Default {
    /// The type as a value.
    const DTYPE: Dtype;
    /// Rounds to this precision.
    fn from_f64(value: f64) -> Self;
    /// Widens, exactly.
    fn to_f64(self) -> f64;
}

macro_rules! float {
    ($($t:ident),*) => {$(
        impl Float for $t {
            const DTYPE: Dtype = Self::PRECISION;

            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                Self::from_double(value)
            }

            #[inline(always)]
            fn to_f64(self) -> f64 {
                self.to_double()
            }
        }
    )*};
}

float!(f32, f64);
