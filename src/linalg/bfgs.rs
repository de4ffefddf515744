//! BFGS within bounds, for a function of a few variables that is costly to evaluate.

use super::cg::Rule;
use super::{Outcome, Stop, add_multiple, dot};
use crate::base::Result;

/// The most that one step moves a variable.
const LONGEST: f64 = 2.0;
/// The share of the decrease that the slope promises, which a step must reach.
const SUFFICIENT: f64 = 1e-4;
const TRIALS: usize = 8;

/// Gives the value and writes the gradient. The value is infinite where the function is not defined.
pub type Function<'a> = dyn FnMut(&[f64], &mut [f64]) -> Result<f64> + 'a;

/// It keeps the curvature that it has met, so a like function takes fewer steps afterwards.
#[derive(Clone)]
pub struct Bfgs {
    pub point: Vec<f64>,
    bounds: Vec<[f64; 2]>,
    /// Of the Hessian.
    inverse: Vec<f64>,
}

impl Bfgs {
    pub fn new(point: Vec<f64>, bounds: Vec<[f64; 2]>) -> Self {
        Self { inverse: identity(point.len()), point, bounds }
    }

    pub fn move_to(&mut self, point: &[f64]) {
        self.point =
            point.iter().zip(&self.bounds).map(|(value, &[low, high])| value.clamp(low, high)).collect();
    }

    /// Stops where steps neither bring nor promise more than the tolerance. The residual is what the next one promises.
    pub fn minimize(&mut self, function: &mut Function<'_>, rule: Rule) -> Result<(f64, Outcome)> {
        let len = self.point.len();
        let (mut gradient, mut next_gradient) = (vec![0.0; len], vec![0.0; len]);
        let mut value = function(&self.point, &mut gradient)?;
        let (mut outcome, mut gain) =
            (Outcome { iterations: 0, residual: 0.0, stop: Stop::Converged }, f64::INFINITY);
        outcome.stop = 'steps: loop {
            let direction = self.direction(&gradient);
            let slope = dot(&gradient, &direction);
            outcome.residual = -slope / 2.0;
            match () {
                _ if !value.is_finite() => break Stop::Singular,
                _ if slope == 0.0 || outcome.residual.max(gain / 4.0) <= rule.tolerance => {
                    break Stop::Converged;
                }
                _ if outcome.iterations == rule.max_iterations => break Stop::IterationLimit,
                _ => {}
            }
            let mut length = LONGEST / direction.iter().fold(LONGEST, |most, change| change.abs().max(most));
            for trial in 1.. {
                let places = self.point.iter().zip(&direction).zip(&self.bounds);
                let next: Vec<_> =
                    places.map(|((from, by), &[low, high])| (from + length * by).clamp(low, high)).collect();
                let step: Vec<_> = next.iter().zip(&self.point).map(|(to, from)| to - from).collect();
                gain = value - function(&next, &mut next_gradient)?;
                if gain > (-SUFFICIENT * dot(&gradient, &step)).max(0.0) {
                    add_multiple(&mut gradient, -1.0, &next_gradient);
                    self.update(&step, &gradient.iter().map(|change| -change).collect::<Vec<_>>());
                    gradient.copy_from_slice(&next_gradient);
                    (self.point, value, outcome.iterations) = (next, value - gain, outcome.iterations + 1);
                    break;
                }
                // The least of the parabola through what is known.
                length *= (slope * length / (2.0 * (gain + slope * length))).clamp(0.1, 0.5);
                if -slope * length <= rule.tolerance {
                    break 'steps Stop::Converged;
                } else if trial == TRIALS || length.is_nan() {
                    break 'steps Stop::Stalled;
                }
            }
        };
        Ok((value, outcome))
    }

    /// Newton's step in the variables that no bound holds.
    fn direction(&self, gradient: &[f64]) -> Vec<f64> {
        let (len, mut inverse) = (gradient.len(), self.inverse.clone());
        for (held, (&value, &[low, high])) in self.point.iter().zip(&self.bounds).enumerate() {
            if value == low && gradient[held] > 0.0 || value == high && gradient[held] < 0.0 {
                let line = inverse[held * len..][..len].to_vec();
                let rows = inverse.chunks_mut(len).zip(&line);
                rows.for_each(|(row, entry)| add_multiple(row, -entry / line[held], &line));
            }
        }
        inverse.chunks(len.max(1)).map(|row| -dot(row, gradient)).collect()
    }

    fn update(&mut self, step: &[f64], change: &[f64]) {
        let (len, curvature) = (step.len(), dot(step, change));
        if curvature <= 1e-10 * (dot(step, step) * dot(change, change)).sqrt() {
            // The function is concave here, so longer steps are in order.
            return self.inverse.iter_mut().for_each(|entry| *entry *= 3.0);
        }
        let image: Vec<_> = self.inverse.chunks(len).map(|row| dot(row, change)).collect();
        let weight = 1.0 + dot(change, &image) / curvature;
        for (k, row) in self.inverse.chunks_mut(len).enumerate() {
            add_multiple(row, (weight * step[k] - image[k]) / curvature, step);
            add_multiple(row, -step[k] / curvature, &image);
        }
    }
}

/// Large, since a step that is too long is cut back, while one that is too short looks like convergence.
fn identity(len: usize) -> Vec<f64> {
    (0..len * len).map(|k| if k % (len + 1) == 0 { 10.0 } else { 0.0 }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_a_curved_valley_to_its_floor_or_to_a_bound() {
        let rosenbrock = &mut |point: &[f64], gradient: &mut [f64]| {
            let (x, gap) = (point[0], point[1] - point[0] * point[0]);
            gradient.copy_from_slice(&[2.0 * (x - 1.0) - 400.0 * x * gap, 200.0 * gap]);
            Ok((1.0 - x).powi(2) + 100.0 * gap * gap)
        };
        for (highest, expected) in [(5.0, 1.0), (0.5, 0.5)] {
            let mut search = Bfgs::new(vec![-1.2, 1.0], vec![[-5.0, highest], [-5.0, 5.0]]);
            let (_, outcome) =
                search.minimize(rosenbrock, Rule { max_iterations: 200, tolerance: 1e-14 }).unwrap();
            let error = (search.point[0] - expected).hypot(search.point[1] - expected * expected);
            assert!(outcome.converged() && error < 1e-5, "{outcome} at {:?}", search.point);
        }
    }
}
