//! A Gaussian process's fit. It learns on cheap likelihoods first, and on its own at the end.

use super::learn::{Candidate, Stage};
use super::likelihood::{Likelihood, Observations, Parameters, Terms};
use super::plan::{FIRST_POINTS, JOB, LogLikelihood, ProcessPlan, ProcessSummary};
use super::{Process, ProcessMethod, start};
use crate::api::Float;
use crate::base::{Result, bad_input};
use crate::linalg::cg::Rule;
use crate::solve::falkon::Data;
use crate::solve::kernel::{Family, Kernel};
use crate::solve::model::{Model, Solution};
use crate::solve::planner::Allowance;
use crate::solve::scaling::Moments;
use crate::solve::vecchia::SetBlocks;

/// The terms of Vecchia's likelihood in the second stage, and in the last. More would hardly move the parameters.
const TERMS: [usize; 2] = [5000, 100_000];
/// The tolerance of the last stage, in nats for each point.
const PRECISE: f64 = 1e-6;

/// The observations, with what was taken out of the targets.
pub struct Prepared<'a> {
    pub data: Observations<'a>,
    means: Vec<f64>,
    pub scales: Vec<f64>,
}

impl<'a, T: Float> ProcessPlan<'a, T> {
    pub(super) fn stage<'p>(
        &'p self,
        likelihood: &'p mut dyn Likelihood,
        data: &'p Observations<'a>,
        count: usize,
        tolerance: f64,
    ) -> Stage<'p, 'a> {
        let (Allowance { engine, watch, .. }, rule) =
            (&self.allowance, Rule { max_iterations: self.settings.max_iterations, tolerance });
        Stage { likelihood, data, ranks: engine.ranks(), watch, count, rule, is_noisy: false }
    }

    /// The common noise, if it is stated.
    fn noise(&self) -> Option<f64> {
        self.settings.noise.as_deref().map(|noises| if let &[noise] = noises { noise } else { 1.0 })
    }

    pub(super) fn prepare(&self) -> Result<Prepared<'a>> {
        let (Data { x, y, .. }, Allowance { engine, watch, meter, .. }) = (&self.data, &self.allowance);
        self.data.check_values(engine, watch)?;
        let mut noises = meter.allocator.zeros(&[x.len()], "the noises")?;
        let each = self.settings.noise.as_deref().filter(|noises| noises.len() > 1);
        noises
            .iter_mut()
            .enumerate()
            .for_each(|(row, noise)| *noise = each.map_or(1.0, |each| each[row]) / self.data.weight(row));
        if let Some(row) = noises.iter().position(|noise| !noise.is_finite()) {
            return Err(
                bad_input!("the weight in row {row} (counting from 0) is 0").advise("leave that point out")
            );
        }
        let moments = Moments::of(y, |_| 1.0);
        // Outputs share the kernel, but not their units. A stated variance or noise has those of all.
        let (own, is_free) = (
            moments.scales(),
            y.dim() > 1 && self.settings.variance.is_none() && self.settings.noise.is_none(),
        );
        let scales =
            if is_free { own.iter().map(|scale| scale / own[0]).collect() } else { vec![1.0; y.dim()] };
        let means = if self.settings.has_intercept { moments.means } else { vec![0.0; y.dim()] };
        let mut values = y.widened().to_buffer(&meter.allocator)?;
        values
            .iter_mut()
            .zip(means.iter().zip(&scales).cycle())
            .for_each(|(value, (mean, scale))| *value = (*value - mean) / scale);
        Ok(Prepared { data: Observations { x: x.widened(), y: values, noises }, means, scales })
    }

    /// The mean of a kernel's diagonal, or 1.
    fn typical(&self, data: &Observations<'_>, kernel: &Kernel) -> Result<f64> {
        let (kernel, len) = (self.check(kernel)?, data.x.len());
        let mut diagonal = vec![0.0; len.min(FIRST_POINTS)];
        let (stride, count) = (len / diagonal.len(), diagonal.len());
        let mut blocks =
            self.allowance.planner().fit(JOB, |planner| SetBlocks::new(planner, &kernel, [count, 1]))?;
        blocks.diagonal(&kernel, &data.x, |place| place * stride, &mut diagonal)?;
        let mut mean = [diagonal.iter().sum::<f64>() / count as f64];
        self.allowance.engine.ranks().broadcast(&mut mean)?;
        Ok(if mean[0].is_normal() { mean[0].abs() } else { 1.0 })
    }

    pub(super) fn learn(&self, prepared: Prepared<'a>) -> Result<(Model<'a, T>, ProcessSummary)> {
        let (data, len, settings) = (&prepared.data, self.data.x.len(), &self.settings);
        let square = data.y.iter().map(|value| value * value).sum::<f64>() / data.y.len() as f64;
        let mut starts = Vec::new();
        for kernel in start::kernels(&settings.kernel, &Moments::of(&data.x, |_| 1.0)) {
            let scales = [self.typical(data, &kernel)?, if square > 0.0 { square } else { f64::EPSILON }];
            let (space, scans) = start::space(settings, kernel, self.noise(), scales);
            starts.push((Candidate::new(space), scans));
        }
        let learned = (&self.check(&starts[0].0.space.start.kernel)?, &settings.kernel.unstated()[..]);
        let exact = || self.allowance.planner().fit(JOB, |planner| self.exact(planner, learned));
        let is_fixed = starts[0].0.space.variables.is_empty();
        if !is_fixed {
            let (count, small) = (len.min(FIRST_POINTS), if self.is_small() { exact()? } else { None });
            let mut likelihood = small.map_or_else(
                || self.vecchia(self.allowance.planner(), learned, count).map(|own| Box::new(own) as _),
                Ok,
            )?;
            let mut stage = self.stage(&mut *likelihood, data, count, 1e-3);
            for (candidate, scans) in &mut starts {
                stage.scan(candidate, scans).and_then(|()| stage.descend(candidate))?;
            }
            starts.sort_by(|a, b| a.0.loss.total_cmp(&b.0.loss));
            stage.untie(&mut starts[0].0)?;
        }
        let (mut best, scans) = starts.swap_remove(0);
        let mut vecchia = None;
        if len > FIRST_POINTS && !is_fixed {
            let own = vecchia.insert(self.vecchia(self.allowance.planner(), learned, len)?);
            own.stride = len.div_ceil(TERMS[0]);
            let count = len.div_ceil(own.stride);
            let mut stage = self.stage(own, data, count, 1e-2);
            // All the points may show a finer scale than the first few. Only a radial kernel's scan keeps its neighbours.
            if settings.kernel.family == Family::Radial && best.space.variables.len() <= scans.len() + 2 {
                stage.scan(&mut best, &scans)?;
            }
            stage.descend(&mut best).and_then(|()| stage.untie(&mut best))?;
            if self.method == ProcessMethod::Vecchia {
                own.stride = len.div_ceil(TERMS[1]);
                let count = len.div_ceil(own.stride);
                self.stage(own, data, count, PRECISE * count as f64).descend(&mut best)?;
            }
            own.stride = 1;
        }
        let vecchia = vecchia.filter(|_| self.method == ProcessMethod::Vecchia);
        let mut likelihood = match exact()? {
            Some(exact) => exact,
            None => {
                Box::new(vecchia.map_or_else(|| self.vecchia(self.allowance.planner(), learned, len), Ok)?)
            }
        };
        let is_noisy = self.method == ProcessMethod::Iterative;
        let tolerance = if is_noisy { 0.25 } else { PRECISE * len as f64 };
        let mut stage = Stage { is_noisy, ..self.stage(&mut *likelihood, data, len, tolerance) };
        if is_fixed || self.method == ProcessMethod::Vecchia {
            stage.prepare(&best.parameters())?;
        } else {
            stage.descend(&mut best)?;
        }
        let at = best.parameters();
        let found = prepared.log_likelihood(&stage.evaluate(&at, false)?, at.variance);
        let coefficients = likelihood.coefficients(data)?;
        let noise = Terms { count: len as f64, quadratic: square * data.y.len() as f64, ..Terms::default() };
        let baseline = prepared.log_likelihood(&noise, square.max(f64::MIN_POSITIVE)).value;
        Ok((
            self.model(prepared, at, found, coefficients)?,
            ProcessSummary { outcome: best.outcome, baseline },
        ))
    }

    fn model(
        &self,
        prepared: Prepared<'a>,
        at: Parameters,
        found: LogLikelihood,
        mut coefficients: Vec<f64>,
    ) -> Result<Model<'a, T>> {
        let Prepared { data, means, scales } = prepared;
        if !found.value.is_finite() {
            return Err(crate::linalg::cg::overflow());
        }
        coefficients.iter_mut().zip(scales.iter().cycle()).for_each(|(value, scale)| *value *= scale);
        let intercept = if self.settings.has_intercept { means } else { Vec::new() };
        let mut model = Model::new(
            at.kernel,
            self.data.x.clone(),
            Solution { coefficients, slopes: None, intercept, is_double: true },
        )?;
        let is_by_point = self.settings.noise.as_ref().is_some_and(|noises| noises.len() > 1);
        model.header.process = Some(Process {
            method: self.method,
            neighbors: self.settings.neighbors,
            variance: at.variance,
            noise: if is_by_point { 0.0 } else { self.noise().unwrap_or(at.ratio * at.variance) },
            scales,
            log_likelihood: found.value,
            standard_error: found.standard_error,
            ratios: data.noises.iter().map(|noise| noise * at.ratio).collect(),
        });
        Ok(model)
    }
}

impl Prepared<'_> {
    pub fn log_likelihood(&self, terms: &Terms, variance: f64) -> LogLikelihood {
        let (outputs, of_units) =
            (self.scales.len(), terms.count * self.scales.iter().map(|scale| scale.ln()).sum::<f64>());
        let standard_error = outputs as f64 * terms.standard_error / 2.0;
        LogLikelihood {
            value: terms.log_likelihood(variance, outputs) - of_units,
            standard_error,
            gradient: Vec::new(),
        }
    }
}
