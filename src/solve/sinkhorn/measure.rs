//! A cloud that has been checked and copied, and coarser ones that stand for it.

use ndarray::{Array1, Array2, ArrayView1, Axis};

use super::Cloud;
use crate::api::{Engine, Float, Operand};
use crate::base::{Result, bad_input};
use crate::linalg::dot;
use crate::solve::points::{Points, zeros};
use crate::solve::status::Watch;

pub const NAMES: [&str; 2] = ["x", "y"];
const WEIGHTS: [&str; 2] = ["the array of x's weights", "the array of y's weights"];
/// The points that one point of the next level stands for.
pub const MERGED: usize = 4;
/// No level has fewer points.
const FEWEST: usize = 128;
/// The points by which a box's longest side is judged.
const SAMPLE: usize = 32;

#[derive(Clone, Debug, PartialEq)]
pub struct Measure {
    pub points: Array2<f64>,
    pub weights: Vec<f64>,
    pub mass: f64,
}

impl Measure {
    pub fn new<T: Float>(side: usize, cloud: &Cloud<'_, T>, engine: &Engine, watch: &Watch) -> Result<Self> {
        let given = Points::new(NAMES[side], cloud.points.clone())?;
        given.check_not_empty()?;
        given.check_finite(engine, watch)?;
        let (len, mut points) = (given.len(), zeros(given.len(), given.dim(), "a copy of the points")?);
        given.widened().gather(0..len, points.as_slice_mut().expect("it is new"));
        let mut weights = vec![1.0 / len as f64; len];
        if let Some(own) = cloud.weights.clone().map(|own| Points::new(WEIGHTS[side], own)).transpose()? {
            own.check_weights(&given)?;
            own.widened().gather(0..len, &mut weights);
        }
        match weights.iter().sum() {
            0.0 => Err(bad_input!("every weight of {} is 0", NAMES[side])),
            f64::INFINITY => Err(bad_input!("the weights of {} add up to infinity", NAMES[side])),
            mass => Ok(Self { points, weights, mass }),
        }
    }

    pub fn len(&self) -> usize {
        self.points.nrows()
    }

    pub fn dim(&self) -> usize {
        self.points.ncols()
    }

    pub fn operand<T: Float>(&self) -> Operand<'_, T> {
        Operand::converted(self.points.view())
    }

    pub fn mean_of(&self, values: &[f64]) -> f64 {
        dot(&self.weights, values) / self.mass
    }

    /// Moves its centre of mass to 0, and gives where that was.
    pub fn centre(&mut self) -> Array1<f64> {
        let centre = self.mean(0..self.len());
        self.points -= &centre;
        centre
    }

    fn mean(&self, rows: impl Iterator<Item = usize> + Clone) -> Array1<f64> {
        let (mass, count) = (rows.clone().map(|row| self.weights[row]).sum::<f64>(), rows.clone().count());
        rows.fold(Array1::zeros(self.dim()), |mut mean, row| {
            let share = if mass > 0.0 { self.weights[row] / mass } else { 1.0 / count as f64 };
            mean.scaled_add(share, &self.points.row(row));
            mean
        })
    }

    /// The logarithm of each weight plus its point's potential, less a constant that keeps them small; and that constant.
    pub fn exponents(&self, potential: &[f64]) -> (Vec<f64>, f64) {
        let shift = self.mean_of(potential);
        (self.weights.iter().zip(potential).map(|(weight, own)| weight.ln() + (own - shift)).collect(), shift)
    }

    /// Ever coarser clouds, from the leaves of a k-d tree up. Only some costs have a meaning at a mean of points, so with
    /// `keeps_points` each is the member that is nearest to that mean.
    pub fn coarser(&self, keeps_points: bool) -> Result<Vec<Self>> {
        let (mut levels, mut size) = (Vec::new(), MERGED);
        let mut order: Vec<usize> = (0..self.len()).collect();
        if self.len() / size >= FEWEST {
            self.arrange(&mut order);
        }
        while self.len() / size >= FEWEST {
            let mut points = zeros(self.len().div_ceil(size), self.dim(), "the coarser points")?;
            for (mut point, members) in points.outer_iter_mut().zip(order.chunks(size)) {
                let mean = self.mean(members.iter().copied());
                let distance = |own: &ArrayView1<'_, f64>| {
                    own.iter().zip(&mean).map(|(a, b)| (a - b).powi(2)).sum::<f64>()
                };
                let members = members.iter().filter(|_| keeps_points).map(|&row| self.points.row(row));
                point.assign(
                    &members.min_by(|a, b| distance(a).total_cmp(&distance(b))).unwrap_or(mean.view()),
                );
            }
            let weights =
                order.chunks(size).map(|rows| rows.iter().map(|&row| self.weights[row]).sum()).collect();
            levels.push(Self { points, weights, mass: self.mass });
            size *= MERGED;
        }
        Ok(levels)
    }

    /// Orders rows so that each aligned run of a power of two is a box.
    fn arrange(&self, rows: &mut [usize]) {
        if rows.len() <= MERGED {
            return;
        }
        let extent = |column: ArrayView1<'_, f64>| {
            let sample = rows.iter().step_by(rows.len().div_ceil(SAMPLE)).map(|&row| column[row]);
            let (low, high) = bounds(sample);
            high - low
        };
        let extents = self.points.columns().into_iter().map(extent).enumerate();
        let column = self
            .points
            .index_axis(Axis(1), extents.max_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |own| own.0));
        let half = rows.len().next_power_of_two() / 2;
        rows.select_nth_unstable_by(half, |&a, &b| column[a].total_cmp(&column[b]));
        let (low, high) = rows.split_at_mut(half);
        self.arrange(low);
        self.arrange(high);
    }
}

pub fn bounds(values: impl Iterator<Item = f64>) -> (f64, f64) {
    values.fold((f64::INFINITY, f64::NEG_INFINITY), |(low, high), value| (low.min(value), high.max(value)))
}

/// Of the box around both clouds.
pub fn diameter([x, y]: [&Measure; 2]) -> f64 {
    let columns = x.points.columns().into_iter().zip(y.points.columns());
    columns
        .map(|(x, y)| bounds(x.iter().chain(y).copied()))
        .fold(0.0, |length, (low, high)| (high - low).hypot(length))
}
