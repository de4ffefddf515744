//! Scores predictions against the true targets.

use std::path::Path;
use std::rc::Rc;

use keopsc::Float;
use keopsc::solve::Model;
use ndarray::ArrayView2;
use serde_json::Value;

use super::shape_for;
use super::summary::short;
use crate::array::{Array, shape_text};
use crate::columns::as_fitted;
use crate::failure::{Failure, Result, bad_input};
use crate::inputs::Files;
use crate::read::labels::{Labels, class_named};
use crate::source;

pub enum Truth {
    Values(Rc<Array>),
    /// With the name that the model has for each class.
    Labels(Labels),
}

impl Truth {
    /// Reads and checks the targets of this many points, before any is predicted.
    pub fn load<'a, T: Float>(
        source: &'a Path,
        files: &mut Files<'a>,
        points: usize,
        model: &Model<T>,
    ) -> Result<Self> {
        if points == 0 {
            return Err(Failure::input("there are no points to score"));
        }
        if !model.classes().is_empty() {
            return Ok(Self::of_labels(source::labels(source, points)?, model.classes()));
        }
        let (y, outputs) = (files.load(source)?, model.outputs());
        let y =
            if outputs > 1 || y.names.len() > 1 && y.rows() > 1 { as_fitted(y, model.targets())? } else { y };
        let shape = shape_for(points, &y);
        let is_one_row = points == 1 && y.is_text() && shape == [outputs];
        if !(y.shape == [points, outputs] || outputs == 1 && shape == [points] || is_one_row) {
            let (found, expected) = (shape_text(&y.shape), shape_text(&[points, outputs]));
            return Err(bad_input!(
                "the targets have shape {found}, and the predictions have shape {expected}"
            )
            .within(source.display()));
        }
        if let Some((place, value)) = y.values().enumerate().find(|(_, value)| !value.is_finite()) {
            let (row, column) =
                if y.fortran { (place % points, place / points) } else { (place / outputs, place % outputs) };
            return Err(bad_input!("the target in row {row}, column {column} (counting from 0) is {value}")
                .within(source.display())
                .fix("remove that point, or fill it in"));
        }
        Ok(Self::Values(y))
    }

    pub fn of_labels(mut labels: Labels, known: &[String]) -> Self {
        let mut unknown = None;
        for label in &mut labels.classes {
            match class_named(known, label) {
                Some(class) => label.clone_from(&known[class]),
                None => unknown = unknown.or(Some(label.clone())),
            }
        }
        unknown.inspect(|label| {
            tracing::warn!("the model has no class `{label}`, so the points of that class count as errors")
        });
        Self::Labels(labels)
    }

    /// The score of the best constant for these points, beside that in `figures`.
    pub fn baseline(&self, figures: &mut Value) -> String {
        match self {
            Self::Labels(Labels { classes, of_rows }) => {
                let mut counts = vec![0; classes.len()];
                of_rows.iter().for_each(|&class| counts[class as usize] += 1);
                let share = f64::from(counts.into_iter().max().unwrap_or(0)) / of_rows.len() as f64;
                figures["baseline_accuracy"] = share.into();
                format!("baseline: accuracy {share:.4} for the commonest class")
            }
            Self::Values(y) => {
                let y = y.to_f64();
                let variance = y.var_axis(ndarray::Axis(0), 0.0).mean().unwrap_or(0.0);
                let error = figures["mean_squared_error"].as_f64().unwrap_or(f64::NAN);
                let r2 = 1.0 - error / variance;
                (figures["baseline_mean_squared_error"], figures["r2"]) = (variance.into(), r2.into());
                let r2 = if variance > 0.0 { format!("R2 {r2:.4}; ") } else { String::new() };
                format!(
                    "{r2}RMSE {}, against {} for the mean as the baseline",
                    short(error.sqrt()),
                    short(variance.sqrt())
                )
            }
        }
    }

    /// Adds the score to `figures`, and gives it in words.
    pub fn score<'a, T: Float>(
        &self,
        scores: ArrayView2<T>,
        deviations: Option<ArrayView2<T>>,
        labels: impl Iterator<Item = &'a str>,
        figures: &mut Value,
    ) -> String {
        match self {
            Self::Labels(Labels { classes, of_rows }) => {
                let wrong = labels.zip(of_rows).filter(|&(label, &class)| label != classes[class as usize]);
                let (errors, points) = (wrong.count(), of_rows.len());
                let rate = errors as f64 / points as f64;
                (figures["error_rate"], figures["accuracy"]) = (rate.into(), (1.0 - rate).into());
                format!("error rate: {rate:.4} ({errors} of {points}); accuracy: {:.4}", 1.0 - rate)
            }
            Self::Values(y) => {
                let scores = if y.fortran { scores.reversed_axes() } else { scores };
                let deviations =
                    deviations.map(|array| if y.fortran { array.reversed_axes() } else { array });
                let errors = || scores.iter().zip(y.values()).map(|(score, target)| score.to_f64() - target);
                let mean = errors().map(|error| error * error).sum::<f64>() / scores.len() as f64;
                figures["mean_squared_error"] = mean.into();
                let digits =
                    if (1e-3..1e6).contains(&mean) { format!("{mean:.6}") } else { format!("{mean:.4e}") };
                let calibration = deviations.map(|deviations| calibration(errors(), deviations, figures));
                format!("mean squared error: {digits}{}", calibration.unwrap_or_default())
            }
        }
    }
}

/// How well normal densities with these deviations foretell the errors.
fn calibration<T: Float>(
    errors: impl Iterator<Item = f64>,
    deviations: ArrayView2<T>,
    figures: &mut Value,
) -> String {
    let (mut nats, mut inside) = (0.0, 0.0);
    for (error, deviation) in errors.zip(deviations.iter().map(|deviation| deviation.to_f64())) {
        let z = error / deviation;
        nats += deviation.ln() + (z * z + std::f64::consts::TAU.ln()) / 2.0;
        inside += f64::from(z.abs() <= 1.959964);
    }
    let [nats, inside] = [nats, inside].map(|sum| sum / deviations.len() as f64);
    (figures["negative_log_density"], figures["coverage"]) = (nats.into(), inside.into());
    format!("; negative log density: {nats:.4}; inside the 95% interval: {:.1}%", 100.0 * inside)
}
