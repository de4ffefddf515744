//! Leave-one-out scores, which leverages give without fitting again.

use std::collections::HashMap;
use std::sync::Arc;

use super::scores::{Baseline, Loss, Scores, Tally};
use crate::api::Float;
use crate::solve::falkon::{Data, Fitted};
use crate::solve::random::Random;

/// Up to this many equal rows are taken for copies, and are left out together. More are repeated observations.
const COPIES: usize = 5;

/// What is known of a fit.
#[derive(Clone, Copy)]
pub struct Validation {
    pub scores: Scores,
    /// What a choice goes by, as a share of the baseline's loss.
    pub risk: f64,
    /// The fit's degrees of freedom, which are the sum of its leverages.
    pub freedom: f64,
}

/// A hash of a row's point and targets, so that copies are known.
pub fn fingerprints<'d, T: Float>(data: &'d Data<'_, T>, seed: u64) -> impl FnMut(usize) -> u64 + 'd {
    let mut values = vec![T::default(); data.x.dim()];
    move |row| {
        data.x.read(row, 0, &mut values);
        let targets = (0..data.y.dim()).map(|column| data.y.get(row, column));
        values
            .iter()
            .copied()
            .chain(targets)
            .fold(seed, |hash, value| Random(hash ^ value.to_f64().to_bits()).bits())
    }
}

/// The rows that are left out in turn.
pub struct LeaveOneOut {
    pub rows: Arc<[usize]>,
    /// The weight that leaves with each.
    weights: Vec<f64>,
}

impl LeaveOneOut {
    pub fn new<T: Float>(data: &Data<'_, T>, rows: Arc<[usize]>) -> Self {
        let mut hash = fingerprints(data, 0);
        let hashes: Vec<_> = rows.iter().map(|&row| hash(row)).collect();
        let mut groups: HashMap<_, _> = hashes.iter().map(|&hash| (hash, (0, 0.0))).collect();
        for row in 0..data.x.len() {
            groups
                .entry(hash(row))
                .and_modify(|(count, weight)| (*count, *weight) = (*count + 1, *weight + data.weight(row)));
        }
        let weight = |(&row, hash)| if groups[hash].0 <= COPIES { groups[hash].1 } else { data.weight(row) };
        Self { weights: rows.iter().zip(&hashes).map(weight).collect(), rows }
    }

    /// A row whose leverage is 1, as far as rounding can tell, makes the risk infinite.
    pub fn score<T: Float>(&self, baseline: &Baseline, data: &Data<'_, T>, fitted: Fitted) -> Validation {
        let (Fitted { mut values, leverages, rounding }, outputs, y) =
            (fitted, data.y.dim(), data.y.widened());
        let (block, mut is_sound) = (leverages.len() / self.rows.len(), true);
        let mut tally = Tally::new(
            baseline,
            data,
            if baseline.is_classifier { Loss::Clipped } else { Loss::Standardised },
        );
        let (mut total, mut losses, mut noises, mut inflations, mut freedom) = (0.0, 0.0, 0.0, 0.0, 0.0);
        for (place, (&row, values)) in self.rows.iter().zip(values.chunks_mut(outputs)).enumerate() {
            let left = |column: usize| {
                1.0 - self.weights[place] * leverages[place * block + column * block / outputs]
            };
            for (column, value) in values.iter_mut().enumerate() {
                is_sound &= left(column) > 4.0 * rounding.sqrt();
                *value = y.get(row, column) + (*value - y.get(row, column)) / left(column);
            }
            let (weight, loss) = (data.weight(row), tally.add(row, data.weight(row), values));
            (total, losses, noises) = (total + weight, losses + loss, noises + loss * left(0));
            (inflations, freedom) =
                (inflations + weight / left(0), freedom + weight * leverages[place * block]);
        }
        // A row's error has the variance noise/(1 - leverage). A regression that is lucky at its few outliers fails at the
        // next, so half its risk is the error that the leverages foretell.
        let foretold =
            if baseline.is_classifier || losses == 0.0 { 1.0 } else { noises / losses * inflations / total };
        let risk = tally.scores().relative_loss * (1.0 + foretold) / 2.0;
        let freedom = freedom * data.x.len() as f64 / self.rows.len() as f64;
        Validation {
            scores: tally.scores(),
            risk: if is_sound && risk.is_finite() { risk } else { f64::INFINITY },
            freedom,
        }
    }
}
