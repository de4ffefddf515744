//! The variables that are learned. Each is the logarithm of a factor on starting values, so a parameter keeps its sign.

use std::ops::Range;

use super::likelihood::{Parameters, Terms};
use crate::linalg::bfgs::Bfgs;

/// How far a variable may go from its start, either way.
const REACH: f64 = 14.0;

#[derive(Clone, PartialEq)]
pub enum Variable {
    Variance,
    Ratio,
    /// Some of the values of the kernel's learned parameters, end to end, which move together.
    Kernel(Range<usize>),
}

#[derive(Clone)]
pub struct Space {
    pub start: Parameters,
    /// The kernel's learned parameters.
    pub names: Vec<String>,
    pub variables: Vec<Variable>,
    /// If it is stated, the ratio follows from the variance.
    pub noise: Option<f64>,
    pub least_ratio: f64,
}

impl Space {
    /// The places of each parameter among the kernel's learned values.
    pub fn places(&self) -> impl Iterator<Item = (&str, Range<usize>)> {
        self.names.iter().scan(0, |end, name| {
            let start = std::mem::replace(end, *end + self.start.kernel.value(name).map_or(0, <[f64]>::len));
            Some((name.as_str(), start..*end))
        })
    }

    pub fn values(&self, at: &Parameters) -> Vec<f64> {
        self.names.iter().filter_map(|name| at.kernel.value(name)).flatten().copied().collect()
    }

    /// A search from the start.
    pub fn search(&self) -> Bfgs {
        let bounds = |variable: &Variable| match variable {
            Variable::Ratio => [(self.least_ratio / self.start.ratio).ln().min(0.0), 2.0 * REACH],
            Variable::Variance => [-3.0 * REACH, 3.0 * REACH],
            Variable::Kernel(_) => [-REACH, REACH],
        };
        Bfgs::new(vec![0.0; self.variables.len()], self.variables.iter().map(bounds).collect())
    }

    pub fn at(&self, point: &[f64]) -> Parameters {
        let (mut at, mut values) = (self.start.clone(), self.values(&self.start));
        for (variable, factor) in self.variables.iter().zip(point.iter().map(|own| own.exp())) {
            match variable {
                Variable::Variance => at.variance *= factor,
                Variable::Ratio => at.ratio *= factor,
                Variable::Kernel(places) => {
                    values[places.clone()].iter_mut().for_each(|value| *value *= factor)
                }
            }
        }
        at.ratio = self.noise.map_or(at.ratio, |noise| noise / at.variance);
        at.kernel =
            self.places().fold(at.kernel, |kernel, (name, places)| kernel.param(name, &values[places]));
        at
    }

    /// Of the log-likelihood.
    pub fn gradient(&self, at: &Parameters, terms: &Terms, outputs: usize) -> Vec<f64> {
        let values = self.values(at);
        let slope = |variable: &Variable| match variable {
            Variable::Variance => {
                terms.by_variance(at.variance, outputs) - self.noise.map_or(0.0, |_| terms.by_ratio)
            }
            Variable::Ratio => terms.by_ratio,
            Variable::Kernel(places) => {
                places.clone().map(|place| values[place] * terms.by_kernel[place]).sum()
            }
        };
        self.variables.iter().map(slope).collect()
    }

    /// The same from another start, with a variable for each of the kernel's values.
    pub fn untied(&self, start: Parameters) -> Self {
        let split = |variable: &Variable| match variable {
            Variable::Kernel(places) => {
                places.clone().map(|place| Variable::Kernel(place..place + 1)).collect()
            }
            other => vec![other.clone()],
        };
        Self { start, variables: self.variables.iter().flat_map(split).collect(), ..self.clone() }
    }
}
