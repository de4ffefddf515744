//! `keopsc transport`.

use crate::support::{Sandbox, assert_close, assert_mentions};

fn tables() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("x.csv", "lon,lat\n0,0\n1,0\n");
    sandbox.write("y.csv", "Lat,Lon\n2,1\n2,0\n");
    sandbox
}

fn numbers(text: &str) -> Vec<f64> {
    text.split([',', '\n']).filter(|word| !word.is_empty()).map(|word| word.parse().unwrap()).collect()
}

#[test]
fn it_gives_the_value_the_map_and_the_plan_with_columns_matched_by_name() {
    let sandbox = tables();
    let outcome = sandbox.keopsc("transport --x x.csv --y y.csv -o map.csv --plan plan.csv --report r.json");
    assert_mentions(outcome.succeeds(), &["divergence 2.000000e0", "converged"]);
    assert_close(&numbers(&sandbox.read("map.csv")), &[0.0, 2.0, 1.0, 2.0], 1e-9);
    assert!(sandbox.read("plan.csv").starts_with("0,1,0."));
    assert_close(&numbers(&sandbox.read("plan.csv")), &[0.0, 1.0, 0.5, 1.0, 0.0, 0.5], 1e-9);
    assert_eq!(sandbox.json("r.json")["converged"], true);
    sandbox.keopsc("transport --x x.csv --y y.csv --map 0.9,0 -o new.csv").succeeds();
    assert_close(&numbers(&sandbox.read("new.csv")), &[1.0, 2.0], 1e-9);
}

#[test]
fn it_takes_any_cost_and_weights() {
    let sandbox = tables();
    let value = |options: &str| {
        let common = "transport --x x.csv --y y.csv --epsilon 1e-5 --no-debias --report r.json";
        sandbox.keopsc(&format!("{common} {options}")).succeeds();
        sandbox.json("r.json")["value"].as_f64().unwrap()
    };
    let values = ["--p 1", "--cost s*SqDist(x,y) --p s=3", "--a 1,0", "--b 1,1 --reach-y 1"].map(value);
    assert_close(&values, &[2.0, 12.0, 2.25, 3.0 - 2f64.ln()], 1e-3);
}

#[test]
fn failures_name_their_cause_and_write_nothing() {
    let sandbox = tables();
    let run = |options: &str| sandbox.keopsc(&format!("transport --x x.csv --y y.csv -o map.csv {options}"));
    run("--a 1,1").fails(2, &["the masses are unequal"]);
    run("--a 2,-1").fails(2, &["-1 in row 1"]);
    run("--cost 1/SqDist(x,y)").fails(2, &["the cost is not finite"]);
    run("--p s=1").fails(2, &["no cost that could use `s`"]);
    run("--plan x.csv").fails(2, &["--plan would overwrite it"]);
    run("--a 0.3,0.7 --maxiter 1").fails(1, &["did not converge"]);
    assert!(!sandbox.path("map.csv").exists());
}
