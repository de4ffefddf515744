//! Falkon's iterates and optima, on 203 points and 17 centres.

use keopsc::solve::{Falkon, FalkonPlan, Kernel, Outcome, Stop};
use keopsc::{Engine, EngineKind};
use serde_json::Value;

use super::{load, matrix};
use crate::support::{assert_close, engines};

fn settings(file: &Value) -> Falkon {
    let rows: Vec<usize> = serde_json::from_value(file["centres"].clone()).unwrap();
    Falkon::new(Kernel::gaussian(file["sigma"].as_f64().unwrap())).center_rows(rows)
}

#[track_caller]
fn check(
    file: &Value,
    case: &Value,
    mut plan: FalkonPlan<'_, f64>,
    (kind, engine): &(EngineKind, Engine),
) -> Outcome {
    let (model, outcome) = plan.fit(file["penalty"].as_f64().unwrap()).unwrap();
    assert_eq!(plan.costs().engine(), *kind);
    let tolerance = case["tolerance"].as_f64().or(file["tolerance"].as_f64()).unwrap();
    let context = format!("{outcome} on {kind}");
    assert_close(&model.coefficients(), &matrix(&case["alpha"]), tolerance, &context);
    let prediction = model.predict(engine, &matrix(&file["x_test"])).unwrap();
    assert_close(&prediction, &matrix(&case["prediction"]), tolerance, &context);
    outcome
}

#[test]
fn every_iterate_matches_and_only_the_last_has_converged() {
    let file = load("falkon_small.json");
    let (x, y) = (matrix(&file["x"]), matrix(&file["y"]));
    for on in engines() {
        for case in file["ridge"].as_array().unwrap() {
            let limit = case["maxiter"].as_u64().unwrap() as usize;
            let outcome =
                check(&file, case, settings(&file).max_iterations(limit).plan(&on.1, &x, &y).unwrap(), on);
            match limit {
                100 => {
                    assert!(outcome.converged() && outcome.iterations() < 25 && outcome.residual() <= 1e-7)
                }
                _ => assert_eq!((outcome.stop(), outcome.iterations()), (Stop::IterationLimit, limit)),
            }
        }
    }
}

#[test]
fn the_weighted_fit_matches() {
    let file = load("falkon_small.json");
    let [x, y, weights] = ["x", "y", "weights"].map(|key| matrix(&file[key]));
    for on in engines() {
        let plan = settings(&file).plan_weighted(&on.1, &x, &y, &weights).unwrap();
        assert!(check(&file, &file["weighted"][0], plan, on).converged());
    }
}

#[test]
fn the_logistic_fit_matches() {
    let file = load("falkon_small.json");
    let (x, labels) = (matrix(&file["x"]), matrix(&file["labels"]));
    for on in engines() {
        let plan = settings(&file).logistic().plan(&on.1, &x, &labels).unwrap();
        assert!(check(&file, &file["logistic"], plan, on).converged());
    }
}
