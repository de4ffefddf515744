//! The logistic loss, for two classes or more, by Newton's method with a line search.
//!
//! One column of scores holds log-odds, and several go through a softmax. A positive target marks a point's class.

use super::Data;
use super::factors::{Curvature, Factors};
use super::features::Features;
use super::normal::{Hessian, Normal};
use super::resident::{self, OnGpu};
use crate::api::Float;
use crate::base::{Result, bad_input};
use crate::exec::{Allocator, Buffer, Communicator, Memory};
use crate::linalg::cg::{CgState, Rule, dots};
use crate::linalg::{Outcome, Stop, add_multiple};
use crate::solve::matrix::{KernelMatrix, Product};
use crate::solve::points::Points;
use crate::solve::status::Watch;

const INNER_ITERATIONS: usize = 50;
/// The share of the decrease that the slope promises, which a step must reach.
const SUFFICIENT: f64 = 1e-4;
const HALVINGS: i32 = 30;
/// Steps in a row that may lower neither the loss nor the gradient.
const IDLE_STEPS: usize = 3;
/// The residual at which polishing ends.
const POLISHED: f64 = 1e-11;
/// The most points, for each centre, from which the Hessian is estimated.
const SAMPLED: usize = 8;

/// The logarithm of the softmax's denominator. A single score stands beside a 0.
pub fn log_partition(scores: &[f64]) -> f64 {
    let all = || scores.iter().copied().chain((scores.len() == 1).then_some(0.0)).enumerate();
    let (top, largest) = all().fold((0, f64::MIN), |best, new| if new.1 > best.1 { new } else { best });
    largest
        + all()
            .filter(|&(place, _)| place != top)
            .map(|(_, score)| (score - largest).exp())
            .sum::<f64>()
            .ln_1p()
}

/// The loss of one point.
pub fn log_loss<T: Float>(scores: &[f64], y: &Points<'_, T>, row: usize) -> f64 {
    let own = scores.iter().enumerate().find(|&(column, _)| y.get(row, column) > T::default());
    log_partition(scores) - own.map_or(0.0, |(_, score)| *score)
}

pub fn check_labels<T: Float>(labels: &Points<'_, T>) -> Result<()> {
    match (0..labels.len()).find(|&row| labels.dim() == 1 && labels.first(row).to_f64().abs() != 1.0) {
        Some(row) => Err(bad_input!("y has {} in row {row} (counting from 0)", labels.first(row).to_f64())
            .advise("the labels of the logistic loss are -1 and 1")),
        None => Ok(()),
    }
}

/// The loss at the latest unknowns, whose Hessian it is.
struct Loss<'p, 'a, T> {
    data: &'p Data<'a, T>,
    matrix: &'p mut KernelMatrix<'a, T>,
    scores: Buffer<f64>,
    probabilities: Buffer<T>,
    /// What goes into a product with Kᵀ, or has come from one with K.
    image: Buffer<T>,
    alpha: Buffer<T>,
}

impl<T: Float> Loss<'_, '_, T> {
    /// Writes the scores of `beta` into the image. `scratch` is of its size.
    fn forward(&mut self, factors: &Factors<T>, beta: &[T], scratch: &mut [T]) -> Result<()> {
        factors.expand(beta, scratch, &mut self.alpha);
        self.matrix.run(Product::Forward(&self.alpha), 1.0, &mut self.image)?;
        let columns = self.data.y.dim();
        self.image
            .chunks_mut(columns)
            .for_each(|row| add_multiple(row, 1.0, &beta[factors.rank * columns..]));
        Ok(())
    }

    /// The transpose of that, as a mean.
    fn backward(&mut self, factors: &Factors<T>, out: &mut [T]) -> Result<()> {
        let (columns, scale) = (self.data.y.dim(), self.data.scale);
        self.matrix.run(
            Product::Transposed(&Points::of_slice("y", &self.image, columns)),
            scale,
            &mut self.alpha,
        )?;
        factors.project(&self.alpha, out);
        for (column, out) in out[factors.rank * columns..].iter_mut().enumerate() {
            *out = T::from_f64(
                scale * self.image[column..].iter().step_by(columns).map(|term| term.to_f64()).sum::<f64>(),
            );
        }
        Ok(())
    }

    fn gradient(&mut self, factors: &Factors<T>, out: &mut [T]) -> Result<()> {
        let (Data { y, .. }, columns) = (self.data, self.data.y.dim());
        for (row, scores) in self.scores.chunks(columns).enumerate() {
            let (total, weight) = (log_partition(scores), self.data.weight(row));
            for (column, score) in scores.iter().enumerate() {
                let slope = if y.get(row, column) > T::default() {
                    (score - total).exp_m1()
                } else {
                    (score - total).exp()
                };
                self.probabilities[row * columns + column] = T::from_f64((score - total).exp());
                self.image[row * columns + column] = T::from_f64(weight * slope);
            }
        }
        self.backward(factors, out)
    }

    /// The mean over the columns of a point's second derivatives.
    fn curvature(&self, row: usize) -> f64 {
        let own = &self.probabilities[row * self.data.y.dim()..][..self.data.y.dim()];
        self.data.weight(row) * own.iter().map(|p| p.to_f64() * (1.0 - p.to_f64())).sum::<f64>()
            / own.len() as f64
    }

    /// About `count` rows, with weights that make their curvature stand for all. The steepest are sure to be among them.
    fn sample(&self, count: usize) -> (Vec<usize>, Vec<f64>) {
        let all = || (0..self.data.x.len()).map(|row| self.curvature(row));
        let raise = |cap: f64, _| all().map(|own| own.min(cap)).sum::<f64>() / count as f64;
        let (cap, mut due) = ((0..8).fold(f64::INFINITY, raise).max(f64::MIN_POSITIVE), 0.5);
        let take = |(row, own): (usize, f64)| {
            due += (own / cap).min(1.0);
            (due >= 1.0).then(|| due -= 1.0).map(|()| (row, own.max(cap)))
        };
        all().enumerate().filter_map(take).take(count).unzip()
    }
}

impl<T: Float> Hessian<T> for Loss<'_, '_, T> {
    fn apply(&mut self, factors: &Factors<T>, beta: &[T], out: &mut [T]) -> Result<()> {
        self.forward(factors, beta, out)?;
        let columns = self.data.y.dim();
        for (row, (changes, shares)) in
            self.image.chunks_mut(columns).zip(self.probabilities.chunks(columns)).enumerate()
        {
            let mean: f64 =
                changes.iter().zip(shares).map(|(change, share)| change.to_f64() * share.to_f64()).sum();
            for (change, share) in changes.iter_mut().zip(shares) {
                *change = T::from_f64(self.data.weight(row) * share.to_f64() * (change.to_f64() - mean));
            }
        }
        self.backward(factors, out)
    }
}

pub struct Newton<'p, 'a, T> {
    pub factors: &'p mut Factors<T>,
    pub features: &'p mut Features<'a, T>,
    pub on_gpu: Option<&'p OnGpu<T>>,
    pub penalty: f64,
    /// Whether it goes on past the tolerance while each step still gains a digit.
    pub polishes: bool,
    pub ranks: &'p Communicator,
    pub watch: &'p Watch,
}

impl<'a, T: Float> Newton<'_, 'a, T> {
    pub fn memory(y: &Points<'_, T>, size: usize) -> Memory {
        let sampled = Memory::of::<f64>(&[6, y.len().min(size.saturating_mul(SAMPLED))]);
        Memory::of::<(T, T)>(&[y.len(), y.dim()]) + Memory::of::<f64>(&[y.len(), y.dim()]) + sampled
    }

    /// Goes on from `beta`. The residual is the gradient's norm, over that at zero.
    pub fn solve(
        mut self,
        allocator: &Allocator,
        (matrix, data): (&mut KernelMatrix<'a, T>, &Data<'a, T>),
        beta: &mut [T],
        rule: Rule,
    ) -> Result<Outcome> {
        let (shape, purpose) = ([data.x.len(), data.y.dim()], "the solver's vectors");
        let vectors = |rows| allocator.zeros::<T>(&[rows, shape[1]], purpose);
        let (probabilities, image, alpha) =
            (vectors(shape[0])?, vectors(shape[0])?, vectors(self.factors.order.len())?);
        let loss = &mut Loss {
            data,
            matrix,
            scores: allocator.zeros(&shape, purpose)?,
            probabilities,
            image,
            alpha,
        };
        let (mut gradient, mut scratch) = (vectors(self.factors.unknowns)?, vectors(self.factors.unknowns)?);
        // The classes are coupled, so they are one right-hand side.
        let work = &mut CgState::new(allocator, &loss.matrix.vectors(), beta.len(), 1)?;

        let first = self.gradient(loss, &scratch, &mut gradient)?.max(f64::MIN_POSITIVE);
        loss.forward(self.factors, beta, &mut scratch)?;
        loss.scores.iter_mut().zip(loss.image.iter()).for_each(|(score, own)| *score = own.to_f64());
        let mut outcome = Outcome { iterations: 0, residual: 0.0, stop: Stop::Converged };
        let (mut best, mut idle, mut has_gained) = (f64::INFINITY, 0, true);
        outcome.stop = loop {
            outcome.residual = self.gradient(loss, beta, &mut gradient)? / first;
            idle = if has_gained || outcome.residual < 0.9 * best { 0 } else { idle + 1 };
            let is_worth_a_step =
                self.polishes && outcome.residual > POLISHED && outcome.residual < best / 10.0;
            best = best.min(outcome.residual);
            self.watch.iteration(outcome.iterations, rule.max_iterations, Some(outcome.residual))?;
            match () {
                _ if outcome.residual <= rule.tolerance
                    && (!is_worth_a_step || outcome.iterations == rule.max_iterations) =>
                {
                    break Stop::Converged;
                }
                _ if idle == IDLE_STEPS => break Stop::Stalled,
                _ if outcome.iterations == rule.max_iterations => break Stop::IterationLimit,
                _ => {}
            }
            self.precondition(loss)?;
            work.right.iter_mut().zip(gradient.iter()).for_each(|(right, &slope)| *right = -slope);
            let inner = Rule {
                max_iterations: INNER_ITERATIONS,
                tolerance: outcome.residual.sqrt().clamp(1e-3, 0.1),
            };
            let report = &|_, _| self.watch.pulse();
            // However far it came, conjugate gradients gives a way down.
            _ = match self.on_gpu.zip(loss.matrix.resident_and_weights()?) {
                Some((arrays, matrix)) => {
                    let own = (data, resident::Loss::Logistic(&loss.probabilities));
                    resident::Normal::new((arrays, self.factors), matrix, own, self.penalty)?
                        .solve(work, inner, report)?
                }
                None => {
                    Normal { factors: self.factors, hessian: loss, penalty: self.penalty, beta: &mut scratch }
                        .solve(work, inner, self.ranks, report)?
                }
            };
            loss.forward(self.factors, &work.solution, &mut scratch)?;
            has_gained = self.advance(loss, beta, [&gradient, &work.solution])?;
            outcome.iterations += 1;
        };
        Ok(outcome)
    }

    fn penalised<'v>(&self, vectors: &'v [T]) -> &'v [T] {
        &vectors[..vectors.len() / self.factors.unknowns * self.factors.rank]
    }

    /// Returns its norm.
    fn gradient(&self, loss: &mut Loss<'_, '_, T>, beta: &[T], out: &mut [T]) -> Result<f64> {
        loss.gradient(self.factors, out)?;
        add_multiple(out, self.penalty, self.penalised(beta));
        let mut square = [0.0];
        dots(out, out, &mut square, self.ranks).map(|()| square[0].sqrt())
    }

    /// Makes R from a sample of the points that costs about as much as the iterations which follow.
    fn precondition(&mut self, loss: &Loss<'_, 'a, T>) -> Result<()> {
        let (Data { x, y, scale, .. }, size, quiet) =
            (loss.data, self.factors.order.len(), &self.watch.quiet());
        let affordable = INNER_ITERATIONS * x.len() * y.dim().max(8) / size;
        let (rows, weights) = loss.sample(affordable.clamp(size, SAMPLED * size).min(x.len()));
        let gram = self.features.gram(
            self.factors,
            (&x.select(rows.into()), None),
            |row| scale * weights[row],
            quiet,
        )?;
        self.factors.set_penalty(self.penalty, Curvature::Known(&gram.matrix), quiet)
    }

    /// Takes the longest of the halved steps that lowers the loss enough. Returns whether it fell by more than rounding.
    fn advance(
        &self,
        loss: &mut Loss<'_, '_, T>,
        beta: &mut [T],
        [gradient, direction]: [&[T]; 2],
    ) -> Result<bool> {
        let (data, mut moved) = (loss.data, vec![0.0; loss.data.y.dim()]);
        let mut value = |step: f64| {
            let rows = loss.scores.chunks(moved.len()).zip(loss.image.chunks(moved.len())).enumerate();
            let terms = rows.map(|(row, (scores, changes))| {
                moved
                    .iter_mut()
                    .zip(scores)
                    .zip(changes)
                    .for_each(|((to, from), by)| *to = from + step * by.to_f64());
                data.weight(row) * log_loss(&moved, &data.y, row)
            });
            let squares = self
                .penalised(beta)
                .iter()
                .zip(direction)
                .map(|(from, by)| (from.to_f64() + step * by.to_f64()).powi(2));
            terms.sum::<f64>() * data.scale + self.penalty / 2.0 * squares.sum::<f64>()
        };
        let (mut slope, mut decision) = ([0.0], [0.0; 2]);
        dots(gradient, direction, &mut slope, self.ranks)?;
        let before = value(0.0);
        let noise = 4.0 * T::ROUNDING * before.max(data.scale);
        let mut trials =
            (0..HALVINGS).map(|halvings| 0.5f64.powi(halvings)).map(|step| (step, before - value(step)));
        if let Some((step, gain)) = trials.find(|&(step, gain)| gain + noise >= -SUFFICIENT * step * slope[0])
        {
            decision = [step, f64::from(u8::from(gain > noise))];
        }
        self.ranks.broadcast(&mut decision)?;
        let [step, has_gained] = decision;
        add_multiple(beta, step, direction);
        loss.scores
            .iter_mut()
            .zip(loss.image.iter())
            .for_each(|(score, change)| *score += step * change.to_f64());
        Ok(has_gained > 0.0)
    }
}
