//! Gaussian processes, against dense arithmetic. `python/tests` compares them with scikit-learn's.

use keopsc::ndarray::{Array1, Array2, Axis, array};
use keopsc::solve::{GaussianProcess, Kernel, Model, ProcessMethod};

use super::{cpu, gaussian, rms, solve};
use crate::support::arrays::random;
use crate::support::{KINDS, assert_close, engine};

const METHODS: [ProcessMethod; 3] =
    [ProcessMethod::Cholesky, ProcessMethod::Vecchia, ProcessMethod::Iterative];

fn noisy(len: usize, deviation: f64, function: impl Fn(f64, f64) -> f64) -> (Array2<f64>, Array2<f64>) {
    let x = random((len, 2), 1);
    let y = x.map_axis(Axis(1), |point| function(point[0], point[1])).insert_axis(Axis(1));
    (x, y + random((len, 1), 2) * deviation * 3f64.sqrt())
}

fn fit<'a>(process: &GaussianProcess, x: &'a Array2<f64>, y: &'a Array2<f64>) -> Model<'a, f64> {
    let (model, summary) = process.plan(cpu(), x, y).unwrap().fit().unwrap();
    assert!(summary.outcome.converged(), "{}", summary.outcome);
    model
}

fn param(model: &Model<'_, f64>, name: &str) -> Vec<f64> {
    model.kernel().params().find(|(own, _)| *own == name).unwrap().1.to_vec()
}

#[test]
fn every_method_on_every_engine_gives_the_exact_posterior_of_a_few_points() {
    let ((x, y), test, noises) =
        (noisy(14, 0.1, |a, b| a + b * b + 5.0), random((5, 2), 3), random(14, 4).abs() / 10.0 + 0.01);
    let (system, cross) =
        (2.0 * gaussian(&x, &x, 0.6) + Array2::from_diag(&noises), 2.0 * gaussian(&x, &test, 0.6));
    let means = cross.t().dot(&solve(&system, &(&y - y.mean().unwrap()))) + y.mean().unwrap();
    let covariance = 2.0 * gaussian(&test, &test, 0.6) - cross.t().dot(&solve(&system, &cross));
    let process = GaussianProcess::new(Kernel::gaussian(0.6)).variance(2.0).noise(noises.as_slice().unwrap());
    let mut likelihoods = Vec::new();
    for (kind, method) in KINDS.into_iter().flat_map(|kind| METHODS.map(|method| (kind, method))) {
        let (engine, context) = (engine(kind), format!("{method} on {kind}"));
        let mut plan = process.clone().method(method).plan(engine, &x, &y).unwrap();
        let model = plan.fit().unwrap().0;
        assert_close(&model.predict(engine, &test).unwrap(), &means, 1e-7, &context);
        assert_close(
            &model.predict_std(engine, &test).unwrap().column(0),
            &covariance.diag().sqrt(),
            1e-7,
            &context,
        );
        assert_close(&model.posterior(engine).covariance(&test).unwrap(), &covariance, 1e-7, &context);
        assert!(plan.costs().engine() == kind && plan.costs().peak_bytes() <= plan.costs().planned_bytes());
        likelihoods.push(model.process().unwrap().log_likelihood);
    }
    assert_close(
        &Array1::from(likelihoods.clone()),
        &Array1::from_elem(9, likelihoods[0]),
        1e-7,
        "the likelihoods",
    );
}

#[test]
fn gradients_are_those_of_the_likelihood_on_every_engine() {
    let (x, y) = noisy(50, 0.1, |a, b| (3.0 * a).sin() * b);
    let y = keopsc::ndarray::concatenate![Axis(1), y, y.pow2() * 9.0];
    let kernel = |values: &[f64]| Kernel::rational_quadratic(1.0, values[3]).param("sigma", &values[1..3]);
    let (values, weights) = ([0.7, 0.4, 0.9, 1.3, 0.05], random(50, 5).abs() + 0.5);
    for (kind, method) in
        KINDS.into_iter().flat_map(|kind| [(kind, ProcessMethod::Cholesky), (kind, ProcessMethod::Vecchia)])
    {
        let process = GaussianProcess::new(kernel(&values)).method(method).neighbors(7);
        let plan = process.plan_weighted(engine(kind), &x, &y, &weights).unwrap();
        let found =
            Array1::from(plan.log_likelihood(&kernel(&values), values[0], values[4]).unwrap().gradient);
        let plan = process.plan_weighted(cpu(), &x, &y, &weights).unwrap();
        let moved = |place: usize, step: f64| {
            let mut values = values;
            values[place] *= step.exp();
            plan.log_likelihood(&kernel(&values), values[0], values[4]).unwrap().value
        };
        assert_close(
            &found,
            &Array1::from_shape_fn(5, |place| (moved(place, 1e-6) - moved(place, -1e-6)) / 2e-6),
            1e-6,
            method,
        );
    }
}

#[test]
fn the_methods_agree_on_what_they_learn_from_many_points() {
    let (x, y) = noisy(1200, 0.2, |a, b| (6.0 * a).sin() * (5.0 * b).cos() * 2.0);
    let (test, process) = (random((60, 2), 7), GaussianProcess::new("matern:1.5".parse().unwrap()));
    let [exact, vecchia, iterative] = METHODS.map(|method| fit(&process.clone().method(method), &x, &y));
    let (best, plan) = (
        exact.process().unwrap(),
        process.clone().method(ProcessMethod::Cholesky).plan(cpu(), &x, &y).unwrap(),
    );
    assert!((best.noise.sqrt() / 0.2 - 1.0).abs() < 0.05, "{best:?}");
    for (model, tolerance) in [(&vecchia, 0.03), (&iterative, 0.003)] {
        let own = model.process().unwrap();
        let truth = plan.log_likelihood(model.kernel(), own.variance, own.noise).unwrap().value;
        assert!(
            truth > best.log_likelihood - 1.0,
            "{truth} by {}, and the best is {}",
            own.method,
            best.log_likelihood
        );
        assert!(
            own.method == ProcessMethod::Vecchia
                || (own.log_likelihood - truth).abs() < 4.0 * own.standard_error
        );
        assert!(
            rms(&(model.predict(cpu(), &test).unwrap() - exact.predict(cpu(), &test).unwrap())) < tolerance
        );
        assert_close(
            &model.predict_std(cpu(), &test).unwrap(),
            &exact.predict_std(cpu(), &test).unwrap(),
            0.05,
            own.method,
        );
    }
}

#[test]
fn a_formulas_own_parameters_are_learned_unless_they_are_stated() {
    let (x, y) = noisy(150, 0.1, |a, b| (4.0 * a).sin() + (4.0 * b).cos());
    let x = x * 1000.0;
    let named = fit(&GaussianProcess::new("gaussian".parse().unwrap()), &x, &y);
    let formula = Kernel::formula("Exp(-SqDist(x,y)/l)").unwrap();
    for kernel in [formula.clone(), formula.clone().start("l", &[1e5])] {
        let own = fit(&GaussianProcess::new(kernel), &x, &y);
        assert!((param(&own, "l")[0] / (2.0 * param(&named, "sigma")[0].powi(2)) - 1.0).abs() < 0.01);
    }
    assert_eq!(param(&fit(&GaussianProcess::new(formula.param("l", &[1e5])), &x, &y), "l"), [1e5]);
}

#[test]
fn a_column_that_does_not_matter_gets_a_long_width_and_a_period_is_found() {
    let (x, y) = noisy(150, 0.05, |a, _| (5.0 * a).sin());
    let widths = param(&fit(&GaussianProcess::new("matern".parse().unwrap()), &x, &y), "sigma");
    assert!(widths[1] > 20.0 * widths[0], "{widths:?}");

    let x = random((120, 1), 1) * 40.0;
    let y = (&x * (std::f64::consts::TAU / 7.3)).sin().exp() + random((120, 1), 2) * 0.1;
    let period = param(&fit(&GaussianProcess::new("periodic".parse().unwrap()), &x, &y), "period");
    assert!((period[0] - 7.3).abs() < 0.01, "{period:?}");
}

#[test]
fn variances_are_never_negative_with_no_noise_and_equal_points() {
    let x = Array2::from_shape_fn((300, 1), |(row, _)| (row / 2) as f64 / 150.0);
    let y = x.sin();
    for method in METHODS {
        let model = fit(
            &GaussianProcess::new(Kernel::gaussian(2.0)).variance(1.0).noise(&[0.0]).method(method),
            &x,
            &y,
        );
        let deviations = model.predict_std(cpu(), &x).unwrap();
        assert!(deviations.iter().all(|deviation| (0.0..1e-4).contains(deviation)), "{method}");
        assert!(rms(&(model.predict(cpu(), &x).unwrap() - &y)) < 1e-5, "{method}");
        assert!(model.posterior(cpu()).sample(&x, 2, 0).unwrap().iter().all(|value| value.abs() < 1.0));
    }
    for (x, y) in [(array![[1.0]], array![[5.0]]), (random((9, 1), 1), Array2::from_elem((9, 1), 5.0))] {
        let model =
            GaussianProcess::new("matern".parse().unwrap()).plan(cpu(), &x, &y).unwrap().fit().unwrap().0;
        assert_close(&model.predict(cpu(), &array![[3.0]]).unwrap(), &array![[5.0]], 1e-12, "a constant");
    }
}

#[test]
fn samples_have_the_posteriors_mean_and_covariance() {
    let ((x, y), test) = (noisy(60, 0.1, |a, b| a * b), random((6, 2), 3) / 5.0 + 1.0);
    for method in [ProcessMethod::Cholesky, ProcessMethod::Vecchia] {
        let model = fit(&GaussianProcess::new(Kernel::gaussian(0.5)).method(method), &x, &y).without_noise();
        let samples = model.posterior(cpu()).sample(&test, 20_000, 1).unwrap().remove_axis(Axis(1));
        let (gaps, covariance) = (
            samples - model.predict(cpu(), &test).unwrap(),
            model.posterior(cpu()).covariance(&test).unwrap(),
        );
        assert_close(&(gaps.dot(&gaps.t()) / 20_000.0), &covariance, 0.04, method);
    }
}
