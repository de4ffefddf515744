//! GeomLoss's schedule, loss, potentials and gradient, for two blurs and an unbalanced case.

use keopsc::ndarray::aview1;
use keopsc::solve::{Cloud, Sinkhorn};

use super::load;
use crate::support::arrays::from_json;
use crate::support::{assert_close, engines};

#[test]
fn every_case_matches() {
    let file = load("sinkhorn.json");
    let ([a, x, b, y], tolerance) =
        (["a", "x", "b", "y"].map(|key| from_json(&file[key])), file["tolerance"].as_f64().unwrap());
    let (x, y) = (Cloud::weighted(&x, &a), Cloud::weighted(&y, &b));
    for (kind, engine) in engines() {
        for case in file["cases"].as_array().unwrap() {
            let balanced =
                Sinkhorn::new(case["blur"].as_f64().unwrap()).scaling(0.5).gradients([true, false]);
            let sinkhorn = case["reach"].as_f64().into_iter().fold(balanced, Sinkhorn::reach);
            let mut plan = sinkhorn.plan(engine, &x, &y).unwrap();
            let result = plan.run(&x, &y).unwrap();
            assert_eq!(plan.costs().engine(), *kind);
            let context = |key| format!("{key} at blur {}, reach {} on {kind}", case["blur"], case["reach"]);
            let ([f, g], value) = (result.potentials(), [result.value()]);
            let vectors =
                [("eps_schedule", aview1(result.schedule())), ("loss", aview1(&value)), ("f", f), ("g", g)];
            for (key, found) in vectors {
                assert_close(&found, &from_json(&case[key]).flatten(), tolerance, context(key));
            }
            assert_close(
                &result.point_gradients()[0].unwrap(),
                &from_json(&case["grad_x"]),
                tolerance,
                context("grad_x"),
            );
        }
    }
}
