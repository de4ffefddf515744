//! What the methods share. The covariance is variance·B, where B is K plus each point's ratio of noise to variance.

use crate::api::{Args, Engine};
use crate::base::{Error, ErrorKind, Result, bad_input};
use crate::exec::Buffer;
use crate::solve::kernel::{Checked, Kernel, VECTOR};
use crate::solve::planner::{Metered, Planner};
use crate::solve::points::Points;
use crate::solve::reductions::gradient;

/// B's diagonal is raised by at least this share of K's, so that it can be factored.
const JITTER: f64 = 1e-10;

pub fn nugget(ratio: f64, diagonal: f64) -> f64 {
    ratio.max(JITTER * diagonal).max(f64::MIN_POSITIVE)
}

pub fn not_definite() -> Error {
    Error::new(ErrorKind::Failed, "the covariance is not positive definite")
        .advise("check the kernel's formula, or allow more noise")
}

pub fn check_scalar(kernel: &Kernel, dim: usize) -> Result<Checked<f64>> {
    match kernel.check::<f64>(dim)? {
        Checked { block: block @ 2.., .. } => Err(bad_input!(
            "a Gaussian process needs a kernel that gives a number, not {} of them",
            block * block
        )),
        checked => Ok(checked),
    }
}

/// The training data.
pub struct Observations<'a> {
    pub x: Points<'a, f64>,
    /// Centred, and in units of each output's scale.
    pub y: Buffer<f64>,
    /// Each point's noise, in units of the common one.
    pub noises: Buffer<f64>,
}

impl Observations<'_> {
    pub fn outputs(&self) -> usize {
        self.y.shape[1]
    }
}

#[derive(Clone)]
pub struct Parameters {
    pub kernel: Kernel,
    pub variance: f64,
    /// The common noise, over the variance.
    pub ratio: f64,
}

/// The parts of a log-likelihood.
#[derive(Default)]
pub struct Terms {
    /// The points that they cover.
    pub count: f64,
    /// Σ yᵀ·B⁻¹·y over the outputs, and log det B with its standard error.
    pub quadratic: f64,
    pub log_determinant: f64,
    pub standard_error: f64,
    /// The log-likelihood's slope in the ratio's logarithm, and in each value of the kernel's learned parameters.
    pub by_ratio: f64,
    pub by_kernel: Vec<f64>,
}

impl Terms {
    pub fn log_likelihood(&self, variance: f64, outputs: usize) -> f64 {
        -(self.quadratic / variance
            + outputs as f64 * (self.log_determinant + self.count * (std::f64::consts::TAU * variance).ln()))
            / 2.0
    }

    /// The slope in the variance's logarithm, at a fixed ratio.
    pub fn by_variance(&self, variance: f64, outputs: usize) -> f64 {
        (self.quadratic / variance - outputs as f64 * self.count) / 2.0
    }
}

pub trait Likelihood {
    /// Does what suits this kernel and those like it, such as finding neighbours.
    fn prepare(&mut self, _data: &Observations<'_>, _kernel: &Kernel) -> Result<()> {
        Ok(())
    }

    fn evaluate(&mut self, data: &Observations<'_>, at: &Parameters, with_gradient: bool) -> Result<Terms>;

    /// What a model predicts from, after an evaluation.
    fn coefficients(&mut self, data: &Observations<'_>) -> Result<Vec<f64>>;
}

/// The gradient of Σ cotangent·k·vector by some of the kernel's parameters, all in one backward pass.
pub struct Gradient {
    plan: Option<Metered<f64>>,
    lengths: Vec<usize>,
}

impl Gradient {
    pub fn plan(
        planner: &mut Planner<'_>,
        on: &Engine,
        (kernel, names): (&Checked<f64>, &[String]),
        args: &Args<'_, f64>,
    ) -> Result<Self> {
        let reduction = || {
            gradient(&kernel.within(|value| format!("({value})*{VECTOR}")), names)?.accuracy(kernel.accuracy)
        };
        let plan = (!names.is_empty()).then(|| planner.plan(on, &reduction()?, args));
        Ok(Self {
            plan: plan.transpose()?,
            lengths: names.iter().map(|name| kernel.length_of(name)).collect(),
        })
    }

    pub fn zeros(&self) -> Vec<f64> {
        vec![0.0; self.lengths.iter().sum()]
    }

    pub fn add(&mut self, args: &Args<'_, f64>, total: &mut [f64]) -> Result<()> {
        let mut parts: Vec<_> = self.lengths.iter().map(|&len| vec![0.0; len]).collect();
        let mut destinations: Vec<_> = parts.iter_mut().map(|part| part.as_mut_slice().into()).collect();
        self.plan.iter_mut().try_for_each(|plan| plan.run_all(args, &mut destinations))?;

        total.iter_mut().zip(parts.concat()).for_each(|(total, part)| *total += part);
        Ok(())
    }
}
