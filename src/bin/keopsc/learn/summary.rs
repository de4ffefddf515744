//! What a fit has chosen, and how well it does: in words, and for the report.

use keopsc::Float;
use keopsc::solve::{Model, Outcome, ProcessSummary, Scores, Summary};
use serde_json::{Map, Value, json};

use crate::failure::counted;

/// The most values of a parameter that are printed.
const SHOWN: usize = 8;

pub struct Findings {
    pub lines: Vec<String>,
    pub warning: Option<String>,
    pub figures: Map<String, Value>,
}

/// With four digits.
pub fn short(value: f64) -> String {
    let rounded: f64 = format!("{value:.3e}").parse().unwrap_or(value);
    if rounded == 0.0 || (1e-3..1e6).contains(&rounded.abs()) {
        format!("{rounded}")
    } else {
        format!("{rounded:e}")
    }
}

impl Findings {
    fn new<T: Float>(model: &Model<'_, T>, outcome: Outcome, settings: &[String], own: Value) -> Self {
        let param = |(name, values): (&str, &[f64])| {
            let values = if values.iter().all(|&value| value == values[0]) { &values[..1] } else { values };
            let shown: Vec<_> = values.iter().take(SHOWN).map(|&value| short(value)).collect();
            format!("{name} {}{}", shown.join(","), if values.len() > SHOWN { ",..." } else { "" })
        };
        let settings: Vec<_> = model.kernel().params().map(param).chain(settings.iter().cloned()).collect();
        let params: Map<_, _> =
            model.kernel().params().map(|(name, values)| (name.to_owned(), values.into())).collect();
        let (iterations, residual, converged) =
            (outcome.iterations(), outcome.residual(), outcome.converged());
        let common = json!({"params": params, "intercept": model.intercept(), "iterations": iterations, "residual": residual, "converged": converged});
        let figures = [common, own].iter().filter_map(Value::as_object).flat_map(Clone::clone).collect();
        Self { lines: vec![format!("model: {}", settings.join(", "))], warning: None, figures }
    }

    fn score(&mut self, name: &str, scores: Scores, is_classifier: bool) {
        let Scores { error, baseline, relative_loss, rows, .. } = scores;
        let (verdict, figures) = if is_classifier {
            let (own, other) = (1.0 - error, 1.0 - baseline);
            (
                format!("accuracy {own:.4}, against {other:.4} for the commonest class"),
                json!({"accuracy": own, "baseline_accuracy": other}),
            )
        } else {
            let (own, other, r2) = (short(error.sqrt()), short(baseline.sqrt()), 1.0 - relative_loss);
            let figures =
                json!({"mean_squared_error": error, "baseline_mean_squared_error": baseline, "r2": r2});
            (format!("R2 {r2:.4}; RMSE {own}, against {other} for the mean"), figures)
        };
        self.lines.push(format!("{name} on {}: {verdict} as the baseline", counted(rows, "row")));
        self.figures.insert(name.to_owned(), figures);
    }

    pub fn of_estimator<T: Float>(model: &Model<'_, T>, summary: &Summary, is_classifier: bool) -> Self {
        let (outcome, centres) = (summary.outcome, model.coefficients().nrows());
        let is_standardised =
            model.scaling().is_some_and(|scaling| scaling.scale.iter().any(|&scale| scale != 1.0));
        let units = if is_standardised { "scaled features" } else { "features in their own units" };
        let settings =
            [format!("penalty {}", short(summary.penalty)), counted(centres, "centre"), units.to_owned()];
        let scales = model.scaling().map(|scaling| &scaling.scale);
        let own = json!({"penalty": summary.penalty, "centers": centres, "scales": scales, "storage": summary.storage.to_string()});
        let (mut findings, is_classifier) =
            (Self::new(model, outcome, &settings, own), is_classifier || model.is_logistic());
        summary.validation.into_iter().for_each(|scores| findings.score("validation", scores, is_classifier));
        findings.score("training", summary.training, is_classifier);
        match outcome.converged() {
            true => findings.lines.push(format!("the fit {outcome}")),
            false => {
                findings.warning = Some(format!(
                    "the fit {outcome}; a larger --penalty or --maxiter, or --method direct, may help"
                ))
            }
        }
        findings
    }

    pub fn of_process<T: Float>(model: &Model<'_, T>, summary: &ProcessSummary, rows: usize) -> Self {
        let (process, outcome) = (model.process().expect("it is a Gaussian process"), summary.outcome);
        let settings = [
            format!("variance {}", short(process.variance)),
            format!("noise {}", short(process.noise)),
            format!("method {}", process.method),
        ];
        let own = json!({
            "variance": process.variance,
            "noise": process.noise,
            "method": process.method.to_string(),
            "log_likelihood": process.log_likelihood,
            "standard_error": process.standard_error,
            "baseline_log_likelihood": summary.baseline,
        });
        let mut findings = Self::new(model, outcome, &settings, own);
        let doubt = if process.standard_error > 0.0 {
            format!(" (standard error {})", short(process.standard_error))
        } else {
            String::new()
        };
        let (own, other, rows) = (process.log_likelihood, summary.baseline, counted(rows, "row"));
        findings.lines.push(format!("log marginal likelihood of {rows}: {own:.3}{doubt}, against {other:.3} for the mean as the baseline"));
        match outcome.converged() {
            true => {
                findings.lines.push(format!("the fit converged in {}", counted(outcome.iterations(), "step")))
            }
            false => {
                findings.warning = Some(format!(
                    "the search for the parameters {outcome}; --start or a larger --maxiter may help"
                ))
            }
        }
        findings
    }
}
