//! Scores predictions beside the baseline, which is the weighted mean of the targets.

use ndarray::ArrayViewMut2;

use crate::api::Float;
use crate::base::Result;
use crate::exec::{Memory, even, pieces};
use crate::solve::falkon::{Data, log_loss};
use crate::solve::model::Model;
use crate::solve::planner::{Allowance, Planner};
use crate::solve::points::Points;
use crate::solve::scaling::Moments;

/// The points and the predictions that are scored at a time.
const SLAB_BYTES: usize = 8 << 20;

/// How well a model predicts some rows, with their weights.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Scores {
    /// The mean squared error over all outputs, or a classifier's error rate.
    pub error: f64,
    /// The same for the mean, or for the commonest class.
    pub baseline: f64,
    /// The model's loss over the baseline's. In a regression, R² is 1 less this.
    pub relative_loss: f64,
    /// The rows that were scored.
    pub rows: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Loss {
    Squared,
    /// Each output counts in units of its own variance.
    Standardised,
    /// A score beyond its class's target is no error.
    Clipped,
    Logistic,
}

pub struct Baseline {
    /// Of the targets as they are fitted, which may be centred.
    pub moments: Moments,
    /// What centring has taken from them.
    pub offsets: Vec<f64>,
    pub is_classifier: bool,
}

/// The sums behind [`Scores`].
pub struct Tally<'t> {
    baseline: &'t Baseline,
    loss: Loss,
    y: Points<'t, f64>,
    /// The baseline's prediction.
    constant: Vec<f64>,
    targets: Vec<f64>,
    /// The error and the loss, of the model and of the baseline.
    sums: [[f64; 2]; 2],
    weight: f64,
    rows: usize,
}

impl<'t> Tally<'t> {
    /// `data` has the targets as they are fitted.
    pub fn new<T: Float>(baseline: &'t Baseline, data: &Data<'t, T>, loss: Loss) -> Self {
        let constant =
            if loss == Loss::Logistic { Baseline::log_odds(data) } else { baseline.moments.means.clone() };
        Self {
            baseline,
            loss,
            y: data.y.widened(),
            targets: constant.clone(),
            constant,
            sums: [[0.0; 2]; 2],
            weight: 0.0,
            rows: 0,
        }
    }

    /// Returns the model's loss on this row, with its weight.
    pub fn add(&mut self, row: usize, weight: f64, predictions: &[f64]) -> f64 {
        self.y.read(row, 0, &mut self.targets);
        let terms = [predictions, &self.constant].map(|predictions| self.terms(row, predictions));
        self.sums
            .iter_mut()
            .flatten()
            .zip(terms.iter().flatten())
            .for_each(|(sum, term)| *sum += weight * term);
        (self.weight, self.rows) = (self.weight + weight, self.rows + 1);
        weight * terms[0][1]
    }

    fn terms(&self, row: usize, predictions: &[f64]) -> [f64; 2] {
        let Self { baseline, targets, .. } = self;
        let gaps =
            || predictions.iter().zip(targets).map(|(prediction, target)| prediction - target).enumerate();
        let square = gaps().map(|(_, gap)| gap * gap).sum::<f64>() / targets.len() as f64;
        let falls_short = |&(k, gap): &(usize, f64)| (gap > 0.0) != (targets[k] + baseline.offsets[k] > 0.0);
        let loss = match self.loss {
            Loss::Squared => square,
            Loss::Standardised => gaps().map(|(k, gap)| (gap / baseline.moments.scale(k)).powi(2)).sum(),
            Loss::Clipped => gaps().filter(falls_short).map(|(_, gap)| gap * gap).sum(),
            Loss::Logistic => log_loss(predictions, &self.y, row),
        };
        [
            if baseline.is_classifier {
                f64::from(baseline.class(predictions) != baseline.class(targets))
            } else {
                square
            },
            loss,
        ]
    }

    pub fn scores(&self) -> Scores {
        let [[error, own], [baseline, least]] = self.sums;
        let relative_loss = if least > 0.0 { own / least } else { 0.0 };
        Scores {
            error: error / self.weight,
            baseline: baseline / self.weight,
            relative_loss,
            rows: self.rows,
        }
    }
}

impl Baseline {
    fn class(&self, scores: &[f64]) -> usize {
        let scores = scores.iter().zip(&self.offsets).map(|(score, offset)| score + offset).enumerate();
        let (place, best) = scores.fold((0, f64::MIN), |best, new| if new.1 > best.1 { new } else { best });
        if self.offsets.len() == 1 { usize::from(best >= 0.0) } else { place }
    }

    /// The scores that give each class its share.
    fn log_odds<T: Float>(data: &Data<'_, T>) -> Vec<f64> {
        let mass = |column, is_own| {
            let rows = (0..data.y.len()).filter(|&row| (data.y.get(row, column) > T::default()) == is_own);
            rows.map(|row| data.weight(row)).sum::<f64>().max(f64::MIN_POSITIVE).ln()
        };
        (0..data.y.dim())
            .map(|column| mass(column, true) - if data.y.dim() == 1 { mass(0, false) } else { 0.0 })
            .collect()
    }
}

/// Scores models on their training points, a slab at a time.
pub struct Scorer {
    pub allowance: Allowance,
    pub slab: usize,
}

impl Scorer {
    /// Reserves a slab, and gives its rows.
    pub fn reserve<T: Float>(planner: &mut Planner<'_>, data: &Data<'_, T>) -> usize {
        let each = Memory::of::<f64>(&[data.x.dim() + data.y.dim()]).host;
        let slab = even(data.x.len(), (planner.allow(SLAB_BYTES) / each).max(16));
        planner.reserve(Memory::host(each.saturating_mul(slab)));
        slab
    }

    /// On the rows that `keeps` names. They are rank 0's scores, so that all ranks choose alike.
    pub fn score<T: Float>(
        &self,
        model: &Model<'_, T>,
        data: &Data<'_, T>,
        mut tally: Tally<'_>,
        keeps: impl Fn(usize) -> bool,
    ) -> Result<Scores> {
        let (dim, outputs, allocator) = (data.x.dim(), data.y.dim(), &self.allowance.meter.allocator);
        let held = Memory::of::<f64>(&[self.slab, dim + outputs]) + &self.allowance.held;
        let (mut values, mut row) =
            (allocator.zeros::<T>(&[self.slab, outputs], "the predictions")?, vec![0.0; outputs]);
        for rows in pieces(0..data.x.len(), self.slab) {
            let mut points = allocator.zeros(&[rows.len(), dim], "a copy of x")?;
            data.x.widened().gather(rows.clone(), &mut points);
            let out = ArrayViewMut2::from_shape((rows.len(), outputs), &mut values[..rows.len() * outputs])
                .expect("the shape fits");
            model.evaluate(self.allowance.planner().beside(&held), &Points::shared("x", points), out)?;
            for (number, values) in rows.zip(values.chunks(outputs)).filter(|&(number, _)| keeps(number)) {
                row.iter_mut().zip(values).for_each(|(to, from)| *to = from.to_f64());
                tally.add(number, data.weight(number), &row);
            }
        }
        let (scores, mut shared) = (tally.scores(), [tally.scores().relative_loss]);
        self.allowance
            .engine
            .ranks()
            .broadcast(&mut shared)
            .map(|()| Scores { relative_loss: shared[0], ..scores })
    }
}
