//! The value and the gradients of one transport, and their sum in a divergence.
//!
//! At the optimum, the potentials do not move the value, so each gradient is that of the last log-sums alone.

use ndarray::Array2;

use super::measure::Measure;
use super::once::Rows;
use super::problem::{Setup, Solution};
use crate::base::Result;
use crate::solve::points::zeros;

/// What is asked for: the gradients by x and by y, and by the cost's parameters.
pub type Asked = ([bool; 2], bool);

/// Each pair is for x, then for y.
pub struct Terms {
    pub value: f64,
    pub potentials: [Vec<f64>; 2],
    pub by_weights: [Vec<f64>; 2],
    pub by_points: [Option<Array2<f64>>; 2],
    pub by_params: Vec<Vec<f64>>,
}

impl Terms {
    pub fn zeros(setup: Setup<'_>, measures: [&Measure; 2], (by_points, by_params): Asked) -> Result<Self> {
        let vectors = || measures.map(|own| vec![0.0; own.len()]);
        let matrix = |side: usize| {
            by_points[side]
                .then(|| zeros(measures[side].len(), measures[side].dim(), "the gradient"))
                .transpose()
        };
        let by_params =
            setup.cost.params.iter().filter(|_| by_params).map(|(_, own)| vec![0.0; own.len()]).collect();
        Ok(Self {
            value: 0.0,
            potentials: vectors(),
            by_weights: vectors(),
            by_points: [matrix(0)?, matrix(1)?],
            by_params,
        })
    }

    /// Adds a transport between these two of the clouds, times a share.
    pub fn add(
        &mut self,
        setup: Setup<'_>,
        all: [&Measure; 2],
        (clouds, share): ([usize; 2], f64),
        solution: &Solution,
    ) -> Result<()> {
        let (eps, measures, mut value) = (setup.eps, clouds.map(|cloud| all[cloud]), 0.0);
        let is_mirrored =
            clouds[0] == clouds[1] && setup.cost.is_distance && setup.rates[0] == setup.rates[1];
        for (side, cloud) in clouds.into_iter().enumerate() {
            let (softness, potential) = (eps * setup.rates[side], &solution.potentials[side]);
            // The share of the plan's mass that this side counts. A schedule's results are GeomLoss's, which takes the halves
            // for the slopes too.
            let counted = solution.exact.map_or(0.5, |exact| f64::from(exact == side));
            let (slope, factor) = match solution.exact {
                Some(_) => (1.0, 1.0),
                None => (0.5, (1.0 + softness / 2.0) / (1.0 + softness)),
            };
            let mut cotangent = Vec::with_capacity(potential.len());
            for (row, (&own, weight)) in potential.iter().zip(&measures[side].weights).enumerate() {
                // A point of no weight can have a slope beyond any number.
                let change = (-softness * own).min(if *weight > 0.0 { f64::INFINITY } else { 80.0 }).exp_m1();
                let worth = if softness == 0.0 { own } else { -change / softness };
                if *weight > 0.0 {
                    value += weight * (worth - counted * change);
                }
                self.potentials[cloud][row] += share * eps * own;
                self.by_weights[cloud][row] +=
                    share * eps * (worth - slope * change + (measures[1 - side].mass - 1.0));
                cotangent.push(if *weight > 0.0 {
                    -eps * factor * weight * (-softness * own).exp()
                } else {
                    0.0
                });
            }
            value += counted * measures[side].mass * (measures[1 - side].mass - 1.0);

            let by = [self.by_points[cloud].is_some(), side == 0 && !self.by_params.is_empty()];
            if by == [false; 2] || is_mirrored && side == 1 {
                continue;
            }
            let (columns, tuning) =
                (measures[1 - side].exponents(&solution.read[1 - side]).0, solution.tuning);
            let rows = Rows {
                columns: Some(&columns),
                cotangent: Some(&cotangent),
                ..Rows::between(setup.cost, side, measures, eps)
            };
            let mut slopes = rows
                .run(setup.allowance, &setup.cost.slopes(side, by, tuning)?, tuning.is_single)?
                .into_iter();
            if let Some(sum) = &mut self.by_points[cloud] {
                sum.scaled_add(
                    if is_mirrored { 2.0 * share } else { share },
                    &slopes.next().expect("it was asked for"),
                );
            }
            for (sum, slope) in self.by_params.iter_mut().zip(slopes) {
                sum.iter_mut().zip(slope).for_each(|(sum, slope)| *sum += share * slope);
            }
        }
        self.value += share * eps * value;
        Ok(())
    }

    /// What makes a debiased divergence positive where the masses differ (Séjourné and others, 2019).
    pub fn add_masses(&mut self, eps: f64, [x, y]: [&Measure; 2]) {
        let excess = x.mass - y.mass;
        self.value += eps * excess * excess / 2.0;
        for (slopes, sign) in self.by_weights.iter_mut().zip([1.0, -1.0]) {
            slopes.iter_mut().for_each(|slope| *slope += sign * eps * excess);
        }
    }

    pub fn is_finite(&self) -> bool {
        let vectors = self.potentials.iter().chain(&self.by_weights).chain(&self.by_params).flatten();
        vectors
            .chain(self.by_points.iter().flatten().flatten())
            .chain([&self.value])
            .all(|own| own.is_finite())
    }
}
