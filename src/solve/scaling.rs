//! The means and deviations of columns.

use super::points::Points;
use crate::api::Float;

/// What a model does to a point before its kernel sees it: (x - shift)/scale.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Scaling {
    /// For each column.
    pub shift: Vec<f64>,
    /// For each column.
    pub scale: Vec<f64>,
}

impl Scaling {
    /// One that changes nothing.
    pub(super) fn none(dim: usize) -> Self {
        Self { shift: vec![0.0; dim], scale: vec![1.0; dim] }
    }
}

pub struct Moments {
    pub means: Vec<f64>,
    /// It is exactly 0 for a constant column.
    pub deviations: Vec<f64>,
}

impl Moments {
    pub fn of<T: Float>(points: &Points<'_, T>, weight: impl Fn(usize) -> f64) -> Self {
        let (points, dim) = (points.widened(), points.dim());
        let (mut values, mut means, mut squares, mut total) =
            (vec![0.0; dim], vec![0.0; dim], vec![0.0; dim], 0.0);
        // Welford's updates, which lose nothing to a large offset.
        for (row, weight) in
            (0..points.len()).map(|row| (row, weight(row))).filter(|&(_, weight)| weight > 0.0)
        {
            points.read(row, 0, &mut values);
            total += weight;
            let share = weight / total;
            for ((value, mean), square) in values.iter().zip(&mut means).zip(&mut squares) {
                let gap = value - *mean;
                *mean += gap * share;
                *square += weight * gap * (value - *mean);
            }
        }
        Self { means, deviations: squares.iter().map(|square| (square / total).sqrt()).collect() }
    }

    /// A column's deviation, or 1 if it is constant.
    pub fn scale(&self, column: usize) -> f64 {
        if self.deviations[column] > 0.0 { self.deviations[column] } else { 1.0 }
    }

    pub fn scales(&self) -> Vec<f64> {
        (0..self.means.len()).map(|column| self.scale(column)).collect()
    }

    /// The root of the total variance, once each column is divided by its scale. It is 1 if there is none.
    pub fn spread(&self, scales: &[f64]) -> f64 {
        let spread = self
            .deviations
            .iter()
            .zip(scales)
            .fold(0.0, |sum, (deviation, scale)| (deviation / scale).hypot(sum));
        if spread > 0.0 { spread } else { 1.0 }
    }

    /// Whether standardising does more than change the unit of all columns alike.
    pub fn is_uneven(&self) -> bool {
        let varying = || self.deviations.iter().copied().filter(|&deviation| deviation > 0.0);
        varying().fold(0.0, f64::max) > 1.2 * varying().fold(f64::INFINITY, f64::min)
    }
}
