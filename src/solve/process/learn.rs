//! Maximises a likelihood: a scan for where to start, and then BFGS. The loss is the negative log-likelihood of one value.

use super::likelihood::{Likelihood, Observations, Parameters, Terms};
use super::space::{Space, Variable};
use crate::base::{Error, ErrorKind, Result};
use crate::exec::Communicator;
use crate::linalg::bfgs::Bfgs;
use crate::linalg::cg::Rule;
use crate::linalg::{Outcome, Stop, dot};
use crate::solve::status::Watch;

/// The most widths that are learned one by one.
const MOST_WIDTHS: usize = 64;
/// The ratios that a scan tries, as factors on the start.
const RATIOS: [f64; 5] = [1e-4, 1e-2, 0.1, 4.0, 30.0];

/// A variable, and the logarithms that a scan tries for it.
pub type Scan = (usize, Vec<f64>);

#[derive(Clone)]
pub struct Candidate {
    pub space: Space,
    pub search: Bfgs,
    pub loss: f64,
    pub outcome: Outcome,
}

impl Candidate {
    pub fn new(space: Space) -> Self {
        let outcome = Outcome { iterations: 0, residual: 0.0, stop: Stop::Converged };
        Self { search: space.search(), space, loss: f64::INFINITY, outcome }
    }

    pub fn parameters(&self) -> Parameters {
        self.space.at(&self.search.point)
    }
}

/// One stage of learning, on one likelihood.
pub struct Stage<'p, 'a> {
    pub likelihood: &'p mut dyn Likelihood,
    pub data: &'p Observations<'a>,
    pub ranks: &'p Communicator,
    pub watch: &'p Watch,
    /// The points that the likelihood covers.
    pub count: usize,
    /// Its tolerance is in nats.
    pub rule: Rule,
    /// Whether the likelihood is a random estimate.
    pub is_noisy: bool,
}

/// Parameters at which the kernel fails are only a bad step.
fn tolerate<R>(result: Result<R>, failure: &mut Option<Error>) -> Result<Option<R>> {
    match result {
        Err(error) if error.kind() == ErrorKind::Cancelled => Err(error),
        result => Ok(result.map_err(|error| *failure = Some(error)).ok()),
    }
}

impl Stage<'_, '_> {
    fn values(&self) -> f64 {
        (self.count * self.data.outputs()) as f64
    }

    /// It is rank 0's, so that all ranks take the same steps.
    pub fn evaluate(&mut self, at: &Parameters, with_gradient: bool) -> Result<Terms> {
        let mut terms = self.ranks.agree(self.likelihood.evaluate(self.data, at, with_gradient))?;
        let mut shared = [terms.quadratic, terms.log_determinant, terms.standard_error, terms.by_ratio];
        self.ranks.broadcast(&mut shared).and_then(|()| self.ranks.broadcast(&mut terms.by_kernel))?;
        [terms.quadratic, terms.log_determinant, terms.standard_error, terms.by_ratio] = shared;
        Ok(terms)
    }

    pub fn prepare(&mut self, at: &Parameters) -> Result<()> {
        self.ranks.agree(self.likelihood.prepare(self.data, &at.kernel))
    }

    /// The loss at a point, which moves to its best variance if that leaves the ratio alone.
    fn profile(&mut self, space: &Space, point: &mut [f64]) -> Result<f64> {
        let mut at = space.at(point);
        let terms = self.prepare(&at).and_then(|()| self.evaluate(&at, false))?;
        if space.variables[0] == Variable::Variance && space.noise.is_none() && terms.quadratic > 0.0 {
            at.variance = terms.quadratic / self.values();
            point[0] = (at.variance / space.start.variance).ln();
        }
        Ok(-terms.log_likelihood(at.variance, self.data.outputs()) / self.values())
    }

    /// Tries each variable's values in turn, from the start, and moves the candidate if that finds better.
    pub fn scan(&mut self, candidate: &mut Candidate, scans: &[Scan]) -> Result<()> {
        let (space, mut failure) = (&candidate.space, None);
        let ratio = space.variables.iter().position(|variable| *variable == Variable::Ratio);
        let ratios = ratio.map(|place| (place, RATIOS.map(f64::ln).to_vec()));
        let mut best = (f64::INFINITY, vec![0.0; space.variables.len()]);
        let mut attempt = |mut point: Vec<f64>, best: &mut (f64, Vec<f64>)| -> Result<()> {
            if let Some(loss) =
                tolerate(self.profile(space, &mut point), &mut failure)?.filter(|&loss| loss < best.0)
            {
                *best = (loss, point);
            }
            Ok(())
        };
        attempt(best.1.clone(), &mut best)?;
        for (place, values) in scans.iter().chain(&ratios) {
            for &value in values {
                let mut point = best.1.clone();
                point[*place] = value;
                attempt(point, &mut best)?;
            }
        }
        if candidate.loss.is_finite() {
            attempt(candidate.search.point.clone(), &mut best)?;
        }
        candidate.search.move_to(&best.1);
        failure.filter(|_| best.0 == f64::INFINITY).map_or(Ok(()), Err)
    }

    pub fn descend(&mut self, candidate: &mut Candidate) -> Result<()> {
        let Candidate { space, search, outcome: Outcome { iterations: before, .. }, .. } = &mut *candidate;
        let (values, outputs, mut failure, mut steps) = (self.values(), self.data.outputs(), None, 0);
        let rule = Rule { tolerance: self.rule.tolerance / values, ..self.rule };
        let mut last: Option<(Vec<f64>, Vec<f64>, f64)> = None;
        self.prepare(&space.at(&search.point))?;
        let loss = &mut |point: &[f64], gradient: &mut [f64]| {
            self.watch.iteration(steps.min(rule.max_iterations), rule.max_iterations, None)?;
            steps += 1;
            let at = space.at(point);
            let Some(terms) = tolerate(self.evaluate(&at, true), &mut failure)? else {
                return Ok(f64::INFINITY);
            };
            gradient
                .iter_mut()
                .zip(space.gradient(&at, &terms, outputs))
                .for_each(|(own, slope)| *own = -slope / values);
            let mut loss = -terms.log_likelihood(at.variance, outputs) / values;
            // Near the best point an estimate's noise hides the gains, while its gradient still shows them.
            if let Some((from, slopes, old)) = last.take().filter(|_| self.is_noisy) {
                let step: Vec<_> = point.iter().zip(from).map(|(to, from)| to - from).collect();
                let integrated = old + (dot(&step, gradient) + dot(&step, &slopes)) / 2.0;
                let doubt = 3.0 * outputs as f64 * terms.standard_error / values;
                loss = integrated.clamp(loss - doubt, loss + doubt);
            }
            last = Some((point.to_vec(), gradient.to_vec(), loss));
            Ok(if (loss + dot(gradient, gradient)).is_finite() { loss } else { f64::INFINITY })
        };
        let (before, (loss, outcome)) = (*before, search.minimize(loss, rule)?);
        candidate.outcome = Outcome { iterations: before + outcome.iterations, ..outcome };
        candidate.loss = loss;
        tracing::debug!("{steps} evaluations on {} points bring the loss to {loss}", self.count);
        failure.filter(|_| loss == f64::INFINITY).map_or(Ok(()), Err)
    }

    /// Gives each column its own width, if that gains more than the Bayesian information criterion asks.
    pub fn untie(&mut self, candidate: &mut Candidate) -> Result<()> {
        let space = candidate.space.untied(candidate.parameters());
        let added = space.variables.len() - candidate.space.variables.len();
        if (1..MOST_WIDTHS).contains(&added) {
            let mut untied = Candidate { outcome: candidate.outcome, ..Candidate::new(space) };
            self.descend(&mut untied)?;
            if (candidate.loss - untied.loss) * self.values() > added as f64 * self.values().ln() / 2.0 {
                *candidate = untied;
            }
        }
        Ok(())
    }
}
