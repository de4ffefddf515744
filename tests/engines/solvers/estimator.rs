//! What an estimator chooses, and what it takes as stated.

use keopsc::ndarray::{Array1, Array2, Axis, array, concatenate, s};
use keopsc::solve::{Estimator, Kernel, Method, Model, Storage, Summary};
use keopsc::{EngineKind, ErrorKind, SparseRows};

use super::{DIM, cpu, data, gaussian, rms, single, solve};
use crate::support::arrays::random;
use crate::support::{KINDS, assert_close, engine};

fn named(name: &str) -> Estimator {
    Estimator::new(name.parse().unwrap())
}

fn fit<'a>(estimator: &Estimator, x: &'a Array2<f64>, y: &'a Array2<f64>) -> (Model<'a, f64>, Summary) {
    let (model, summary) = estimator.plan(cpu(), x, y).unwrap().fit().unwrap();
    assert!(summary.outcome.converged(), "{}", summary.outcome);
    (model, summary)
}

fn predict(estimator: &Estimator, x: &Array2<f64>, y: &Array2<f64>, at: &Array2<f64>) -> Array2<f64> {
    fit(estimator, x, y).0.predict(cpu(), at).unwrap()
}

/// The predictions at every row of a fit with an intercept, from the kernel to the first rows.
fn with_intercept(k: &Array2<f64>, y: &Array2<f64>, weights: &Array1<f64>, penalty: f64) -> Array2<f64> {
    let (len, count) = k.dim();
    let features = concatenate![Axis(1), *k, Array2::ones((len, 1))];
    let weighted = (&features * &weights.view().insert_axis(Axis(1))).reversed_axes() / len as f64;
    let mut normal = weighted.dot(&features);
    normal.slice_mut(s![..count, ..count]).scaled_add(penalty, &k.slice(s![..count, ..]));
    features.dot(&solve(&normal, &weighted.dot(y)))
}

#[test]
fn stated_settings_are_used_in_the_datas_own_units() {
    let ((x, y), weights) = (data(150, 2), random(150, 9).abs() * 3.0);
    let (x, y) = (x * array![1.0, 30.0, 5.0, 10.0] + 100.0, y + 7.0);
    let expected = with_intercept(&gaussian(&x, &x.slice(s![..20, ..]).to_owned(), 8.0), &y, &weights, 1e-3);
    let estimator = Estimator::new(Kernel::gaussian(8.0)).penalty(1e-3).tolerance(1e-11);
    for (kind, method) in
        KINDS.into_iter().zip([Method::Direct; 3]).chain([(EngineKind::Native, Method::Iterative)])
    {
        for estimator in
            [estimator.clone().center_rows(0..20), estimator.clone().center_points(x.slice(s![..20, ..]))]
        {
            let (model, _) = estimator
                .method(method)
                .plan_weighted(engine(kind), &x, &y, &weights)
                .unwrap()
                .fit()
                .unwrap();
            assert!(model.scaling().is_none() && model.kernel() == &Kernel::gaussian(8.0));
            assert_close(&model.predict(engine(kind), &x).unwrap(), &expected, 1e-9, method);
        }
    }
}

#[test]
fn a_gpu_whose_iterations_fail_ends_with_the_direct_answer() {
    let (x, y) = data(200, 2);
    let estimator = Estimator::new(Kernel::gaussian(20.0)).penalty(1e-12).centers(200).max_iterations(1);
    let expected = predict(&estimator, &x, &y, &x);
    for kind in KINDS {
        let (model, summary) = estimator.plan(engine(kind), &x, &y).unwrap().fit().unwrap();
        assert!(summary.outcome.converged() && summary.storage == Storage::Direct, "{summary:?}");
        assert_close(&model.predict(cpu(), &x).unwrap(), &expected, 1e-3, kind);
    }
}

#[test]
fn the_validation_score_is_that_of_leaving_each_row_out() {
    let (x, y) = data(40, 2);
    let k = gaussian(&x, &x.slice(s![..10, ..]).to_owned(), 1.0);
    let square = |row| {
        let weights = Array1::from_shape_fn(40, |other| f64::from(other != row));
        (&with_intercept(&k, &y, &weights, 1e-3).row(row) - &y.row(row)).pow2().mean().unwrap()
    };
    let scores = fit(&Estimator::new(Kernel::gaussian(1.0)).penalty(1e-3).center_rows(0..10), &x, &y)
        .1
        .validation
        .unwrap();
    assert!((scores.error / ((0..40).map(square).sum::<f64>() / 40.0) - 1.0).abs() < 1e-8);
    assert!((scores.baseline / y.var_axis(Axis(0), 0.0).mean().unwrap() - 1.0).abs() < 1e-12);
}

#[test]
fn units_and_offsets_change_no_default_fit() {
    let ((x, y), (test, truth)) = (data(200, 2), data(100, 7));
    let raw = |x: &Array2<f64>| x * &array![1e-6, 1.0, 3e4, 1e9] + array![0.0, 2000.0, -1e6, 0.0];
    for name in ["gaussian", "matern:1.5", "polynomial:3"] {
        let expected = predict(&named(name), &x, &y, &test);
        assert!(rms(&(&expected - &truth)) < 0.5 * rms(&truth), "{name}");
        assert_close(
            &(predict(&named(name), &raw(&x), &(&y * 1e3 + 1013.0), &raw(&test)) - 1013.0),
            &(expected * 1e3),
            1e-5,
            name,
        );
    }
    let (x, y) = (single(&raw(&x)), single(&(y + 1013.0)));
    let found = named("gaussian")
        .plan(cpu(), &x, &y)
        .unwrap()
        .fit()
        .unwrap()
        .0
        .predict(cpu(), &single(&raw(&test)))
        .unwrap();
    assert!(rms(&(found.mapv(f64::from) - 1013.0 - truth)) < 0.15);
}

#[test]
fn fine_detail_noise_and_copies_each_get_their_own_smoothing() {
    let (x, test) = (random((400, 1), 1), random((100, 1), 2) * 0.9);
    let noise = random((400, 1), 3);
    assert!(
        rms(&(predict(&named("gaussian"), &x, &((&x * 60.0).sin() + &noise * 0.1), &test)
            - (&test * 60.0).sin()))
            < 0.05
    );
    assert!(rms(&predict(&named("gaussian"), &x, &noise, &test)) < 0.1);

    let (x, y) = data(100, 2);
    let (y, test) = (y + random((100, 2), 5), random((50, DIM), 6));
    let [twice_x, twice_y] = [&x, &y].map(|array| concatenate![Axis(0), *array, *array]);
    assert_close(
        &predict(&named("gaussian"), &twice_x, &twice_y, &test),
        &predict(&named("gaussian"), &x, &y, &test),
        1e-5,
        "copies",
    );

    // Many equal rows are repeated observations, and predict each other.
    let x = Array2::from_shape_fn((80, 2), |(row, column)| (row >> column & 1) as f64);
    let parity = Array2::from_shape_fn((80, 1), |(row, _)| ((row ^ row >> 1) & 1) as f64);
    assert_close(&predict(&named("gaussian"), &x, &parity, &x), &parity, 1e-3, "parity");
}

#[test]
fn tiny_and_constant_data_give_their_mean() {
    for (x, y) in [
        (array![[1.0]], array![[5.0]]),
        (Array2::ones((4, 1)), array![[4.0], [6.0], [5.0], [5.0]]),
        (random((9, 1), 1), Array2::from_elem((9, 1), 5.0)),
    ] {
        for name in ["gaussian", "linear"] {
            assert_close(
                &predict(&named(name), &x, &y, &array![[1.0], [9.0]]),
                &array![[5.0], [5.0]],
                1e-9,
                name,
            );
        }
    }
}

#[test]
fn a_model_that_is_worse_than_the_mean_is_an_error() {
    let (x, y) = data(100, 2);
    let (y, narrow) = (y + 50.0, Estimator::new(Kernel::gaussian(0.01)).centers(10));
    let error = narrow.clone().intercept(false).plan(cpu(), &x, &y).unwrap().fit().unwrap_err();
    assert!(
        error.kind() == ErrorKind::Failed && error.to_string().contains("worse than the baseline"),
        "{error}"
    );
    assert!(fit(&narrow, &x, &y).1.training.relative_loss <= 1.0);
}

#[test]
fn the_logistic_loss_finds_the_probabilities_of_several_classes() {
    let (x, draws) = (random((900, DIM), 1), random(900, 2) / 2.0 + 0.5);
    let odds = (x.dot(&random((DIM, 3), 3)) * 3.0 + array![1.0, 0.0, -1.0]).exp();
    let truth = &odds / &odds.sum_axis(Axis(1)).insert_axis(Axis(1));
    let class = |row: usize| (1..3).filter(|&end| truth.slice(s![row, ..end]).sum() < draws[row]).count();
    let y = Array2::from_shape_fn((900, 3), |(row, column)| f64::from(class(row) == column));
    let (model, summary) = fit(&named("gaussian").logistic().centers(60), &x, &y);
    let scores = model.predict(cpu(), &x).unwrap();
    let found = Array2::from_shape_fn((900, 3), |(row, column)| {
        model.probabilities(scores.row(row)).unwrap()[column]
    });
    assert!(
        rms(&(&found - &truth)) < 0.05
            && summary.validation.is_some_and(|scores| scores.error < scores.baseline)
    );
    // At the optimum, the intercept's slope is 0.
    assert_close(&found.sum_axis(Axis(0)), &y.sum_axis(Axis(0)), 1e-6, "the classes' shares");
}

#[test]
fn kmeans_finds_the_clusters_that_a_draw_misses() {
    let x = random((600, 1), 1) * 0.1
        + Array2::from_shape_fn((600, 1), |(row, _)| if row % 20 == 0 { 10.0 } else { 0.0 });
    let (y, estimator) = (
        x.mapv(|value| (value / 10.0).round()),
        Estimator::new(Kernel::gaussian(1.0)).penalty(1e-6).centers(2).intercept(false),
    );
    assert!(estimator.plan(cpu(), &x, &y).unwrap().fit().is_err());
    let (_, summary) = fit(&estimator.kmeans(), &x, &y);
    assert!(summary.training.relative_loss < 1e-3 && summary.center_rows.is_empty(), "{summary:?}");
}

#[test]
fn sparse_rows_fit_as_dense_ones() {
    let (x, y) = data(120, 2);
    let x = x.mapv(|value| if value > 0.2 { value } else { 0.0 });
    let entries = || x.indexed_iter().filter(|(_, value)| **value != 0.0);
    let offsets = (0..=120).map(|row| entries().filter(|((own, _), _)| *own < row).count()).collect();
    let sparse = SparseRows::new(
        DIM,
        offsets,
        entries().map(|((_, column), _)| column).collect(),
        entries().map(|(_, &value)| value).collect(),
    )
    .unwrap();
    let (model, _) = named("gaussian").plan(cpu(), &sparse, &y).unwrap().fit().unwrap();
    assert_eq!(model.predict(cpu(), &sparse).unwrap(), predict(&named("gaussian"), &x, &y, &x));
    for (offsets, columns) in
        [(vec![0, 1], vec![0, 1]), (vec![0, 2], vec![1, 1]), (vec![0, 2], vec![0, DIM]), (vec![], vec![0, 1])]
    {
        assert!(SparseRows::new(DIM, offsets, columns, vec![1.0; 2]).is_err());
    }
}
