//! Chooses between a direct solve and iterations, by their costs.

use std::fmt;
use std::str::FromStr;

use super::{Data, Falkon};
use crate::api::{Engine, Float};
use crate::base::{Error, Result, bad_input};
use crate::linalg::dense::Packed;
use crate::solve::kernel::Checked;

/// What an iteration costs for a pair, beside its distance, in the time of a matrix product's operation.
const PAIR: f64 = 140.0;
/// An estimate of how much faster a GPU iterates than the host multiplies.
const GPU_GAIN: f64 = 30.0;
/// The iterations that a hard system takes.
const ITERATIONS: f64 = 70.0;
/// Memory up to this size is planned for a remedy that may never be needed.
pub const IN_RESERVE: usize = 1 << 30;

/// How the squared loss is minimised.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Method {
    /// The cheaper one that fits the budget. Iterations that do not converge give way to a direct solve.
    Auto,
    /// One pass over K forms the normal equations, in 2·n·M² operations on the host.
    Direct,
    /// Conjugate gradients, with a pass over K in each iteration.
    Iterative,
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["auto", "direct", "iterative"][*self as usize])
    }
}

impl FromStr for Method {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = [Self::Auto, Self::Direct, Self::Iterative]
            .into_iter()
            .find(|own| text.eq_ignore_ascii_case(&own.to_string()));
        found.ok_or_else(|| {
            bad_input!("unknown method `{text}`").advise("Falkon's are auto, direct and iterative")
        })
    }
}

/// What a solver is planned with.
#[derive(Clone, Copy)]
pub struct Ways {
    pub has_gram: bool,
    pub has_passes: bool,
    pub is_direct: bool,
}

const DIRECT: Ways = Ways { has_gram: true, has_passes: false, is_direct: true };
const ITERATIVE: Ways = Ways { has_gram: false, has_passes: true, is_direct: false };
const BOTH: Ways = Ways { has_gram: true, ..ITERATIVE };

impl Ways {
    /// The first that fits is taken.
    pub fn to_try<T: Float>(
        engine: &Engine,
        settings: &Falkon,
        kernel: &Checked<T>,
        data: &Data<'_, T>,
    ) -> Result<Vec<Self>> {
        let (size, dim) = (data.centres.len().saturating_mul(kernel.block), kernel.dim as f64);
        let columns = 4.0 * data.y.dim() as f64;
        // Reassociated and interpolated products cost next to nothing, but leverages need the direct solve.
        let is_fast = kernel.is_linear && settings.validated == 0 || kernel.accuracy > 0.0;
        let iteration = if is_fast {
            0.0
        } else {
            (PAIR + 2.0 * dim + columns) / if engine.gpus().is_empty() { 1.0 } else { GPU_GAIN }
        };
        let is_cheaper = engine.ranks().all(2.0 * size as f64 <= ITERATIONS * iteration)?;
        let unstated = if settings.max_iterations.is_some() { Method::Iterative } else { Method::Auto };
        Ok(match settings.method.unwrap_or(unstated) {
            _ if settings.is_logistic => vec![BOTH],
            Method::Direct => vec![DIRECT],
            Method::Auto if is_cheaper => vec![DIRECT, ITERATIVE],
            Method::Auto if Packed::<T>::bytes(size) <= IN_RESERVE => vec![BOTH, ITERATIVE],
            Method::Auto | Method::Iterative => vec![ITERATIVE],
        })
    }
}
