//! The default type keeps the digits of every input.

use crate::support::{Sandbox, assert_close, assert_mentions};

const START: i64 = 1_700_000_000;

#[test]
fn times_keep_their_digits_beside_an_array_in_f32() {
    let sandbox = Sandbox::new();
    let times = || (0..5).map(|k| START + 10 * k);
    sandbox.save("t.npy", &[5], times());
    sandbox.save("short.npy", &[5], times().map(|time| time as i32));
    sandbox.write("t.csv", times().map(|time| format!("{time}\n")).collect::<String>());
    sandbox.save("b.npy", &[5], [1f32; 5]);
    let expected: Vec<f64> =
        (0..5).map(|i| (0..5).map(|j| f64::exp(-f64::from((i - j) * (i - j)))).sum()).collect();
    let listed = times().map(|time| time.to_string()).collect::<Vec<_>>().join(",");
    for t in ["t.npy", "short.npy", "t.csv", &listed] {
        let job = format!("Exp(-Square(x-y)/100)*b --i x={t} --j y={t} --j b=b.npy");
        assert_close(&sandbox.run(&job).numbers(), &expected, 1e-14);
    }
    sandbox.run(&format!("(b*t-{START})*b --j b=b.npy --p t={}", START + 1)).prints("5.0\n");
}

#[test]
fn numbers_that_f32_holds_leave_a_job_in_f32() {
    let sandbox = Sandbox::new();
    sandbox.save("x.npy", &[2], [1f32, 2.0]);
    sandbox.save("counts.npy", &[2], [3_i64, 4]);
    sandbox.run("x*n*l --i x=x.npy --j n=counts.npy --p l=0.1 -o a.npy").prints("");
    assert_eq!(sandbox.load::<f32>("a.npy").shape(), [2, 1]);
}

#[test]
fn a_whole_number_that_f64_would_round_is_refused() {
    let (sandbox, nanoseconds) = (Sandbox::new(), START * 1_000_000_000 + 1);
    sandbox.save("t.npy", &[1], [nanoseconds]);
    sandbox.write("t.csv", format!("time\n{nanoseconds}\n"));
    sandbox.save("s.npy", &[1], [nanoseconds - 1]);
    sandbox.run("t-s --i t=t.npy --j s=s.npy").prints("1.0\n");
    sandbox.run(&format!("t-s --i t=t.npy --p s={}", nanoseconds - 1)).fails(2, &["`s` is read as floats"]);
    for t in ["t.csv", &nanoseconds.to_string()] {
        sandbox.run(&format!("x --i x={t}")).fails(2, &["1700000000000000001", "`x`", "offset"]);
        sandbox.run(&format!("x --i x={t} --dtype f64")).prints("1.7e18\n");
    }
}

#[test]
fn a_fit_on_times_keeps_their_digits() {
    let sandbox = Sandbox::new();
    sandbox.save("t.npy", &[200], (0..200).map(|k| START + k));
    sandbox.save("y.npy", &[200], (0..200).map(|k| (k as f32 / 10.0).sin()));
    let data = "--device interpreter --x t.npy --y y.npy";
    let fitted = sandbox.keopsc(&format!("fit {data} --sigma 10 --centers 60 -o model"));
    assert_mentions(fitted.succeeds(), &["converged"]);
    sandbox.keopsc(&format!("predict model {data} --report test.json")).succeeds();
    let error = sandbox.json("test.json")["mean_squared_error"].as_f64().unwrap();
    assert!(error < 1e-4, "{error}");
}

#[test]
fn a_model_in_f32_predicts_in_f64_where_the_points_need_it() {
    let sandbox = Sandbox::new();
    let fit = "fit --device interpreter --x 16777216 --y 1 --sigma 1 --no-intercept --dtype f32 -o model";
    sandbox.keopsc(fit).succeeds();
    let found = sandbox.keopsc("predict model --device interpreter --x 16777216,16777217").numbers();
    assert_close(&[found[1] / found[0]], &[f64::exp(-0.5)], 1e-12);
}
