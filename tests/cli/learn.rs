//! `fit`, `predict` and `compile --kernel`.

use std::fs;

use crate::scale::{await_log, interrupt};
use crate::support::{Outcome, Sandbox, assert_close, assert_mentions};

impl Sandbox {
    #[track_caller]
    fn fit(&self, line: &str) -> Outcome {
        self.keopsc(&format!("fit --device interpreter {line}"))
    }

    #[track_caller]
    fn predict(&self, line: &str) -> Outcome {
        self.keopsc(&format!("predict --device interpreter {line}"))
    }

    /// Saves points of a line in `x.npy`, and their sines in `y.npy`.
    pub fn sine_problem(&self, n: usize) {
        let x = (0..n).map(|i| 6.0 * i as f64 / n as f64);
        self.save("x.npy", &[n as u64], x.clone());
        self.save("y.npy", &[n as u64], x.map(f64::sin));
    }
}

/// Two points in each of three clusters.
const CLUSTERS: &str = "0,0;0,1;10,0;10,1;20,0;20,1";

#[test]
fn a_fit_solves_the_stated_system() {
    let sandbox = Sandbox::new();
    // With one centre, at 1: α = Σ w·k·y / (Σ w·k² + n·penalty·(1 + jitter)).
    let kernel = |x: f64| (-(x - 1.0).powi(2) / 8.0).exp();
    let points = [(0.0, 1.0, 1.0), (1.0, 2.0, 3.0), (3.0, -1.0, 2.0)];
    let moment: f64 = points.iter().map(|&(x, y, w)| w * kernel(x) * y).sum();
    let alpha =
        moment / (points.iter().map(|&(x, _, w)| w * kernel(x).powi(2)).sum::<f64>() + 3.0 * 0.1 * 1.5);
    sandbox.write("y.csv", "1,2,-1\n");
    let data = "--x 0,1,3 --y y.csv --weights 1,3,2 --center-rows 1 --penalty 0.1 --jitter 0.5 --no-intercept -o model";
    for spelling in ["--kernel gaussian --sigma 2", "--p sigma=2", "--kernel Exp(-SqDist(x,y)/l) --p l=8"] {
        assert_mentions(sandbox.fit(&format!("{data} {spelling}")).succeeds(), &["the fit converged"]);
        assert_close(&sandbox.predict("model --x 1,2").numbers(), &[alpha, alpha * kernel(2.0)], 1e-10);
    }
}

#[test]
fn a_regression_is_reported_and_scored() {
    let sandbox = Sandbox::new();
    sandbox.sine_problem(200);
    sandbox
        .fit("--x x.npy --y y.npy --centers 20 --seed 3 --dtype f32 --rtol 1e-2 -o model --repeat 2 --report fit.json")
        .succeeds();
    let report = sandbox.json("fit.json");
    assert_eq!((&report["engine"], &report["converged"]), (&"interpreter".into(), &true.into()));
    let figure = |name: &str| report[name].as_f64().unwrap();
    assert!(figure("residual") <= 1e-2 && figure("iterations") >= 1.0 && figure("run_seconds") > 0.0);
    assert!(
        figure("pairs_evaluated") >= 4000.0
            && (1.0..=figure("planned_bytes")).contains(&figure("peak_bytes"))
    );

    let scored = sandbox.predict("model --x x.npy --y y.npy -o p.npy --report test.json");
    assert_mentions(scored.succeeds(), &["mean squared error: "]);
    let (predicted, y) = (sandbox.load::<f32>("p.npy"), sandbox.load::<f64>("y.npy"));
    assert_eq!(predicted.shape(), [200, 1]);
    let error = predicted.iter().zip(&y).map(|(&p, y)| (f64::from(p) - y).powi(2)).sum::<f64>() / 200.0;
    assert!(error < 1e-3, "{error}");
    assert_close(&[sandbox.json("test.json")["mean_squared_error"].as_f64().unwrap()], &[error], 1e-12);
}

#[test]
fn a_fit_that_does_not_converge_warns_and_writes_its_model() {
    let sandbox = Sandbox::new();
    sandbox.sine_problem(200);
    let outcome =
        sandbox.fit("--x x.npy --y y.npy --centers 20 --method iterative --maxiter 1 --rtol 1e-12 -o model --report fit.json");
    outcome.fails(0, &["warning: the fit did not converge in 1 iteration"]);
    assert_eq!(sandbox.json("fit.json")["converged"], false);
    assert_eq!(sandbox.predict("model --x 1").numbers().len(), 1);
}

#[test]
fn text_labels_come_back_as_they_were() {
    let sandbox = Sandbox::new();
    sandbox.write("y.csv", "kind\nsea lion\nsea lion\n\"ox, wild\"\n\"ox, wild\"\némeu\némeu\n");
    sandbox.fit(&format!("--x {CLUSTERS} --y y.csv --classify -o model")).succeeds();
    sandbox.predict("model --x 20,0.5;0,0.5;10,0").prints("émeu\nsea lion\n\"ox, wild\"\n");
    sandbox.predict(&format!("model --x {CLUSTERS} -o p.npy")).prints("");
    assert_eq!(sandbox.load::<String>("p.npy")[4], "émeu");
    sandbox
        .predict(&format!("model --x {CLUSTERS} --y p.npy"))
        .prints("error rate: 0.0000 (0 of 6); accuracy: 1.0000\n");

    sandbox.write("test.csv", "sea lion\nyak\n");
    let scored = sandbox.predict("model --x 0,0;10,0 --y test.csv -o -");
    assert_eq!(scored.succeeds(), "sea lion\n\"ox, wild\"\n");
    assert_mentions(&scored.stderr, &["no class `yak`", "error rate: 0.5000 (1 of 2)"]);
    sandbox.fit(&format!("--x {CLUSTERS} --y y.csv -o model")).fails(2, &["add --classify"]);
}

#[test]
fn a_label_that_resembles_a_formula_stays_text_in_a_spreadsheet() {
    let sandbox = Sandbox::new();
    sandbox.write("y.csv", "=1+1\n=1+1\n\"@a,b\"\n\"@a,b\"\n-1\n-1\n");
    sandbox.fit(&format!("--x {CLUSTERS} --y y.csv --classify -o model")).succeeds();
    sandbox.predict("model --x 0,0;10,0;20,0 -o p.csv").prints("");
    assert_eq!(sandbox.read("p.csv"), "'=1+1\n\"'@a,b\"\n-1\n");
    sandbox
        .predict("model --x 0,0;10,0;20,0 --y p.csv")
        .prints("error rate: 0.0000 (0 of 3); accuracy: 1.0000\n");
}

#[test]
fn numeric_labels_need_not_count_from_zero() {
    let sandbox = Sandbox::new();
    sandbox.save("y.npy", &[6], [10_i32, 10, -1, -1, 2, 2]);
    sandbox.fit(&format!("--x {CLUSTERS} --y y.npy --classify -o model")).succeeds();
    sandbox.predict("model --x 0,0;20,1 -o p.npy").prints("");
    assert_eq!(sandbox.load::<i64>("p.npy"), ndarray::array![10, 2].into_dyn());
    let scores = sandbox.predict("model --x 0,0 --scores").numbers();
    assert_eq!(scores.iter().map(|score| score.round()).collect::<Vec<_>>(), [0.0, 0.0, 1.0]);

    sandbox
        .fit(&format!("--x {CLUSTERS} --y 7,7,3,3,7,7 --classify --loss logistic --penalty 1e-3 -o model"))
        .succeeds();
    sandbox.predict("model --x 0,0;10,0").prints("7\n3\n");
}

#[test]
fn bad_input_is_named_and_leaves_the_old_model() {
    let sandbox = Sandbox::new();
    sandbox.fit(&format!("--x {CLUSTERS} --y 1,2,3,4,5,6 -o model")).succeeds();
    let model = fs::read(sandbox.path("model")).unwrap();
    sandbox.save("many.npy", &[1_000_000], (0..1_000_000).map(|i| i as f32));
    sandbox.write("latin.csv", b"caf\xe9\ncaf\xe8\n");
    for (line, parts) in [
        ("--x 0,0;1,nan --y 1,2", &["NaN", "row 1", "column 1"][..]),
        ("--x 1,2,3 --y 1,2", &["3 rows", "2"]),
        ("--x 1,2 --y 1,2 --kernel gausian", &["did you mean `gaussian`"]),
        ("--x 1,2 --y 1,2 --sigma 0", &["above 0"]),
        ("--x 1,2 --y 1,2 --penalty -1", &["penalty"]),
        ("--x 1,2 --y 1,2 --center-rows 0,2", &["row 2 cannot be a centre"]),
        ("--x 1,2 --y 1,2 --center-rows 0.5", &["not an index"]),
        ("--x 1,2 --y 4,4 --classify", &["two classes"]),
        ("--x 1,2 --y latin.csv --classify", &["not in UTF-8"]),
        ("--x 1,2 --y 1,2 --sigma 1,2", &["`sigma` has 2 values"]),
        ("--x 1,2 --y 1,2 --noise 1", &["--noise has no meaning for --model falkon"]),
        ("--x 1,2 --y 1,2 --model gp --penalty 1", &["--penalty has no meaning for --model gp"]),
        ("--x 1,2 --y 1,2 --model gp --method direct", &["unknown method `direct`", "vecchia"]),
        ("--x many.npy --y many.npy --model gp --method cholesky", &["bytes", "use `vecchia`"]),
        ("--x many.npy --y many.npy --classify", &["1000000 different labels"]),
        ("--x many.npy --y many.npy --centers 1000000", &["bytes"]),
    ] {
        sandbox.fit(&format!("{line} -o model")).fails(2, parts);
    }
    assert_eq!(fs::read(sandbox.path("model")).unwrap(), model);

    sandbox.write("cut", &model[..model.len() - 1]);
    for (line, parts) in [
        ("model --x 1,2,3;4,5,6", &["2 columns", "have 3"][..]),
        ("model --x 1,2;3,4 --y 1,2,3", &["shape (3,)", "shape (2, 1)"]),
        ("model --x 1,2;3,4 --y 1,nan", &["row 1, column 0", "NaN"]),
        ("model --x 1,2 --std", &["need a Gaussian process"]),
        ("model --x 1,2 --probabilities", &["needs the logistic loss"]),
        ("cut --x 1,2", &["cut: "]),
        ("many.npy --x 1,2", &["not a keopsc model"]),
        ("absent --x 1,2", &["absent: "]),
    ] {
        sandbox.predict(&format!("{line} -o p.npy")).fails(2, parts);
    }
    assert_eq!(sandbox.files(), ["cut", "latin.csv", "many.npy", "model"]);
}

#[test]
fn a_compiled_kernel_fits_and_predicts_with_no_compiler() {
    let mut sandbox = Sandbox::with_gpu();
    let kernel = "--kernel 1/(1+SqDist(x,y)/l)";
    let compiled = sandbox.keopsc(&format!("compile {kernel} --var l=Pm(1) --dim 2 --outputs 3 --dtype f64"));
    assert_mentions(compiled.succeeds(), &["sm_90: compiled"]);
    sandbox.hide_compilers();
    for (device, engine) in [("cpu", "native"), ("cuda", "cuda")] {
        let common = format!("--device {device} --report report.json");
        for line in [
            format!("fit --x {CLUSTERS} --y 5,5,6,6,7,7 --classify {kernel} --p l=2 -o model {common}"),
            format!("predict model --x 10,0.5 -o p.csv {common}"),
        ] {
            sandbox.keopsc(&line).succeeds();
            let report = sandbox.json("report.json");
            assert_eq!(
                (&report["engine"], &report["kernels_compiled"]),
                (&engine.into(), &0.into()),
                "{line}"
            );
        }
        assert_eq!(sandbox.read("p.csv"), "6\n");
    }
    assert_mentions(sandbox.keopsc("explain --kernel ntk:2 --dim 8 --target sm_90").succeeds(), &["x=Vi(8)"]);
    sandbox.keopsc("compile --kernel gaussian").fails(2, &["--dim"]);
    sandbox.keopsc("compile x --kernel gaussian --dim 2").fails(2, &["cannot be used with"]);
}

#[test]
fn a_long_fit_shows_its_progress_and_stops_on_a_signal() {
    let sandbox = Sandbox::new();
    sandbox.sine_problem(2000);
    let endless = "--centers 50 --rtol 0 --repeat 1000000000 --memory 1M";
    let line = format!("fit -v --device interpreter --x x.npy --y y.npy {endless} -o model");
    let mut child = sandbox.command(&line).spawn().unwrap();
    await_log(&mut child, "% done");
    interrupt(child, libc::SIGINT);
    assert_eq!(sandbox.files(), ["x.npy", "y.npy"]);
}

impl Sandbox {
    /// A table in units of its own, whose target is smooth in both columns, with noise of deviation 0.07.
    fn raw_table(&self) {
        let rows = (0..120).map(|row| {
            (1900.0 + f64::from(row), f64::from(row * 37 % 120) * 1e-5, f64::from(row * row).sin() / 10.0)
        });
        self.write(
            "x.csv",
            rows.clone()
                .fold("year,dose\n".to_owned(), |text, (year, dose, _)| text + &format!("{year},{dose}\n")),
        );
        self.write(
            "turned.csv",
            rows.clone()
                .fold("Dose;Year\n".to_owned(), |text, (year, dose, _)| text + &format!("{dose};{year}\n")),
        );
        self.save(
            "y.npy",
            &[120],
            rows.map(|(year, dose, noise)| 1013.0 + (year / 20.0).sin() + (dose * 4e3).sin() + noise),
        );
    }
}

#[test]
fn a_default_fit_says_what_it_chose_and_knows_its_columns_by_name() {
    let sandbox = Sandbox::new();
    sandbox.raw_table();
    let said = sandbox.fit("--x x.csv --y y.npy -o model --report fit.json");
    assert_mentions(
        said.succeeds(),
        &["sigma ", "penalty ", "120 centres", "scaled features", "validation on 120 rows", "baseline"],
    );
    let scores = &sandbox.json("fit.json")["validation"];
    assert!(
        scores["mean_squared_error"].as_f64().unwrap() < 0.01
            && scores["baseline_mean_squared_error"].as_f64().unwrap() > 0.5
    );
    assert_eq!(
        sandbox.predict("model --x turned.csv").numbers(),
        sandbox.predict("model --x x.csv").numbers()
    );

    sandbox.write("other.csv", "dose,age\n0,1\n");
    sandbox.predict("model --x other.csv").fails(2, &["no column `year`"]);
    sandbox.write("renamed.csv", "when,dose\n1950,0\n");
    sandbox.predict("model --x renamed.csv").fails(0, &["`when` is taken for it"]);
    sandbox
        .fit("--x x.csv --y y.npy --sigma 1 --centers 5 --no-intercept -o bad")
        .fails(1, &["worse than the baseline"]);
    assert!(!sandbox.path("bad").exists());
}

#[test]
fn a_gaussian_process_gives_deviations_and_samples() {
    let sandbox = Sandbox::new();
    sandbox.raw_table();
    let said = sandbox.fit("--model gp --x x.csv --y y.npy -o model --report fit.json");
    assert_mentions(said.succeeds(), &["noise ", "method cholesky", "log marginal likelihood", "baseline"]);
    // scikit-learn finds these with one width on standardised columns.
    let learned = ["log_likelihood", "noise"].map(|key| sandbox.json("fit.json")[key].as_f64().unwrap());
    assert!((learned[0] - 77.48686).abs() < 1e-3 && (learned[1] - 0.00312).abs() < 2e-5, "{learned:?}");
    let [near, latent] =
        ["", "--no-noise"].map(|flag| sandbox.predict(&format!("model --x 1960,0 --std {flag}")).numbers());
    assert!(
        (near[0] - 1013.0 - 98f64.sin()).abs() < 2.0 * latent[1]
            && near[0] == latent[0]
            && latent[1] < near[1]
            && near[1] < 0.12,
        "{near:?}"
    );
    let samples = ndarray::Array1::from(sandbox.predict("model --x 1960,0 --samples 2000").numbers());
    assert!(
        (samples.mean().unwrap() - near[0]).abs() < 0.01 && (samples.std(1.0) / near[1] - 1.0).abs() < 0.1
    );
    assert_mentions(
        sandbox.predict("model --x x.csv --y y.npy --std").succeeds(),
        &["inside the 95% interval"],
    );

    let stated = "--kernel Exp(-SqDist(x,y)/l)*a --p a=2 --start l=300 --variance 1 --noise 0.5";
    sandbox.fit(&format!("--model gp --x x.csv --y y.npy {stated} -o model --report fit.json")).succeeds();
    let report = sandbox.json("fit.json");
    assert!(
        report["params"]["a"][0] == 2.0 && report["params"]["l"][0] != 300.0 && report["noise"] == 0.5,
        "{report}"
    );
}

#[test]
fn several_classes_get_probabilities_and_balanced_weights() {
    let sandbox = Sandbox::new();
    // The points cannot be told apart, so the probabilities are the classes' shares.
    let data = "--x 0,0,0,0,0,0,0,0 --y 1,1,1,1,1,2,2,3 --classify --loss logistic -o model";
    for (flag, shares) in [("", [0.625, 0.25, 0.125]), ("--balanced", [1.0 / 3.0; 3])] {
        sandbox.fit(&format!("{data} {flag}")).succeeds();
        assert_close(&sandbox.predict("model --x 0 --probabilities").numbers(), &shares, 1e-6);
    }
}
