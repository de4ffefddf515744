//! Neural tangent kernels of infinitely wide networks, up to ten layers deep.

use keopsc::ndarray::{ArrayD, Axis, arr0};
use keopsc::solve::{Kernel, Operator};
use keopsc::{Args, EngineKind, Reduce};
use serde_json::Value;

use super::{aliases_of, formula_of, load, matrix};
use crate::support::arrays::from_json;
use crate::support::reductions::{gradient, joined, reduce, sum};
use crate::support::{KINDS, assert_close, engine, run, run_all, widened};

fn inputs_of(file: &Value) -> Vec<(&String, ArrayD<f64>)> {
    file["inputs"].as_object().unwrap().iter().map(|(name, value)| (name, from_json(value))).collect()
}

fn bind<'a>(inputs: &'a [(&String, ArrayD<f64>)]) -> Args<'a, f64> {
    inputs.iter().fold(Args::new(), |args, (name, array)| args.with(name, array))
}

#[test]
fn both_kernels_match_at_every_depth() {
    let file = load("ntk_analytic.json");
    let (inputs, cases) = (inputs_of(&file), file["cases"].as_array().unwrap());
    assert_eq!(cases.len(), 8);
    for case in cases {
        let formulas =
            ["nngp_formula", "ntk_formula"].map(|key| formula_of(case, case[key].as_str().unwrap()));
        let both = joined(formulas.map(|formula| reduce(Reduce::None, &formula)));
        let both = both.declare(aliases_of(&file)).unwrap();
        for kind in KINDS {
            for (output, key) in run_all(kind, &both, &bind(&inputs)).iter().zip(["nngp", "ntk"]) {
                let expected = from_json(&case[key]).insert_axis(Axis(2));
                let context = format!("{key} of {} at depth {} on {kind}", case["activation"], case["depth"]);
                assert_close(&widened(output), &expected, file["tolerance"].as_f64().unwrap(), context);
            }
        }
    }
}

#[test]
fn the_deepest_smooth_kernel_has_the_gradient_of_its_differences() {
    const STEP: f64 = 1e-5;
    let file = load("ntk_analytic.json");
    let case = file["cases"].as_array().unwrap().last().unwrap();
    assert!(case["activation"] == "erf" && case["depth"] == 10);
    let kernel = sum(&formula_of(case, "T10")).declare(aliases_of(&file)).unwrap();
    for kind in KINDS {
        let [above, below] = [STEP, -STEP].map(|step| {
            let mut inputs = inputs_of(&file);
            inputs.iter_mut().find(|(name, _)| *name == "w").unwrap().1 += step;
            run(kind, &kernel, &bind(&inputs)).sum()
        });
        let slope = run(kind, &gradient(&kernel, &["w"]), &bind(&inputs_of(&file)).with("e", 1.0));
        assert_close(&slope, &arr0((above - below) / (2.0 * STEP)), 1e-7, kind);
    }
}

#[test]
fn the_named_kernel_is_the_ntk_of_a_relu_network() {
    let file = load("ntk_analytic.json");
    let [x, y] = ["x", "y"].map(|name| matrix(&file["inputs"][name]));
    let [w, c] = ["w", "c"].map(|name| file["inputs"][name].as_f64().unwrap());
    for case in file["cases"].as_array().unwrap().iter().filter(|case| case["activation"] == "relu") {
        let kernel =
            Kernel::ntk(case["depth"].as_u64().unwrap() as usize).unwrap().param("w", &[w]).param("c", &[c]);
        let mut operator = Operator::new(engine(EngineKind::Interpreter), &kernel, &x, &y, 1).unwrap();
        let (expected, mut found) = (matrix(&case["ntk"]), x.dot(&y.t()));
        operator.block(0..x.nrows(), 0..y.nrows(), found.view_mut()).unwrap();
        assert_close(&found, &expected, file["tolerance"].as_f64().unwrap(), &case["depth"]);
    }
}
