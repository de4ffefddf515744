//! The bits that matrix products keep.

use std::str::FromStr;

use super::{Error, bad_input};

/// How many bits the operands of a wide product in `f32` keep on a GPU's tensor cores. Sums stay in `f32`, and other
/// devices and types are always [`Self::Exact`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// Three TF32 products, which have the accuracy of single precision.
    #[default]
    Exact,
    /// One product of operands with 11 bits.
    Tf32,
    /// One product of operands with 8 bits.
    Bf16,
}

/// Reads `exact`, `tf32` or `bf16`.
impl FromStr for Precision {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        match name.to_lowercase().as_str() {
            "exact" => Ok(Self::Exact),
            "tf32" => Ok(Self::Tf32),
            "bf16" => Ok(Self::Bf16),
            _ => Err(bad_input!("unknown precision `{name}`").advise("use `exact`, `tf32` or `bf16`")),
        }
    }
}
