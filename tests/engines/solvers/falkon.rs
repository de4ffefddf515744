//! Falkon against a direct solve, and how it stops.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use keopsc::ndarray::{Array1, Array2, Axis, array};
use keopsc::solve::{Falkon, Kernel, Method, Stage, Stop, Storage};
use keopsc::{Dtype, EngineKind, ErrorKind, Operand, Target};

use super::{DIM, OUTPUTS, cpu, data, gaussian, rms, single, solve};
use crate::support::arrays::random;
use crate::support::{KINDS, assert_close, engine, settings};

/// α, given the kernel to the centres and between them.
fn direct(
    k: &Array2<f64>,
    rows: &[usize],
    y: &Array2<f64>,
    weights: &Array1<f64>,
    [penalty, jitter]: [f64; 2],
) -> Array2<f64> {
    let weighted = (k * &weights.view().insert_axis(Axis(1))).reversed_axes() / y.nrows() as f64;
    let centres = k.select(Axis(0), rows) + jitter * rows.len() as f64 * Array2::<f64>::eye(rows.len());
    solve(&(weighted.dot(k) + penalty * centres), &weighted.dot(y))
}

#[test]
fn a_path_of_penalties_over_several_panels_reuses_the_first_factor() {
    let ((x, y), weights) = (data(700, 2), random(700, 9).mapv(|weight| weight.max(0.0) * 3.0));
    let falkon = Falkon::new(Kernel::gaussian(0.5)).centers(401).seed(3).jitter(1e-9).tolerance(1e-10);
    for (method, storage) in [(Method::Iterative, Storage::Stored), (Method::Auto, Storage::Direct)] {
        let mut plan =
            falkon.clone().method(method).max_iterations(300).plan_weighted(cpu(), &x, &y, &weights).unwrap();
        let rows = plan.center_rows().to_vec();
        assert!(rows.len() == 401 && rows.is_sorted_by(|a, b| a < b) && plan.storage() == storage);
        let k = gaussian(&x, &x.select(Axis(0), &rows), 0.5);
        for (number, penalty) in [1e-2, 1e-3].into_iter().enumerate() {
            let (model, outcome) = plan.fit(penalty).unwrap();
            assert!(outcome.converged(), "{outcome}");
            assert_eq!(plan.costs().pairs_evaluated() == 0, number > 0);
            let expected = k.dot(&direct(&k, &rows, &y, &weights, [penalty, 1e-9]));
            assert_close(&model.predict(cpu(), &x).unwrap(), &expected, 1e-7, penalty);
        }
    }
}

#[test]
fn a_polynomial_kernel_fits_features_of_very_different_sizes() {
    let (unit, noise) = (random((1000, 2), 1) / 2.0 + 0.5, random((1000, 1), 2) * 0.05 * 3f64.sqrt());
    let x = |largest: f64| &unit * &array![4.0, largest] + array![1.0, 0.0];
    let y = unit.dot(&array![[4.0], [2.0]]) + 1.0 + &noise;
    let falkon = Falkon::new(Kernel::polynomial(2)).centers(200);
    let mut plan = falkon.plan(cpu(), &unit, &y).unwrap();
    assert!(plan.fit(1e-6).unwrap().1.converged() && plan.rank() == Some(6));
    for x in [x(1000.0), x(1.0)] {
        let double = falkon.plan(cpu(), &x, &y).unwrap().fit(1e-6).unwrap().0.predict(cpu(), &x).unwrap();
        let (x, targets) = (single(&x), single(&y));
        let single =
            falkon.plan(cpu(), &x, &targets).unwrap().fit(1e-6).unwrap().0.predict(cpu(), &x).unwrap();
        for found in [double, single.mapv(f64::from)] {
            assert!((rms(&(found - &y)) / rms(&noise) - 1.0).abs() < 0.01);
        }
    }
}

#[test]
fn the_linear_kernel_in_single_precision_is_exact_ridge_on_tiny_features() {
    let (x, y) = data(300, 2);
    let (x, penalty) = (single(&(x * 1e-4)), 1e-9);
    let (wide, targets) = (x.mapv(f64::from), single(&y));
    let slopes = solve(
        &(wide.t().dot(&wide) / 300.0 + penalty * Array2::<f64>::eye(DIM)),
        &(wide.t().dot(&y) / 300.0),
    );
    let (model, outcome) =
        Falkon::new(Kernel::linear()).plan(cpu(), &x, &targets).unwrap().fit(penalty).unwrap();
    assert!(outcome.converged(), "{outcome}");
    assert_close(&model.predict(cpu(), &x).unwrap().mapv(f64::from), &wide.dot(&slopes), 1e-6, "ridge");
}

#[test]
fn single_precision_gives_the_answer_of_double_on_every_engine() {
    // Heavy tails and a wide kernel need directions that f32 cannot resolve.
    let (x, y) = data(300, 2);
    let (x, y) = (single(&x.mapv(|value| (1.5 * value).tan())), single(&y));
    for (sigma, arithmetic) in [(6.0, Dtype::F64), (0.3, Dtype::F32)] {
        let falkon = Falkon::new(Kernel::gaussian(sigma)).centers(60);
        let [wide_x, wide_y] = [&x, &y].map(|array| array.mapv(f64::from));
        let expected = falkon
            .plan(cpu(), &wide_x, &wide_y)
            .unwrap()
            .fit(1e-7)
            .unwrap()
            .0
            .predict(cpu(), &wide_x)
            .unwrap();
        for kind in KINDS {
            let mut plan = falkon.clone().method(Method::Direct).plan(engine(kind), &x, &y).unwrap();
            let (model, outcome) = plan.fit(1e-7).unwrap();
            assert!(
                outcome.converged() && plan.costs().peak_bytes() <= plan.costs().planned_bytes(),
                "{outcome}"
            );
            assert_eq!(model.arithmetic(), arithmetic);
            assert_close(&model.predict(engine(kind), &x).unwrap().mapv(f64::from), &expected, 1e-4, kind);
        }
    }
}

#[test]
fn iterations_that_do_not_converge_give_way_to_a_direct_solve() {
    let (x, y) = data(100, 2);
    let falkon = Falkon::new(Kernel::linear()).max_iterations(1).centers(8).tolerance(1e-10);
    for (method, storage) in [(Method::Iterative, Storage::Reassociated), (Method::Auto, Storage::Direct)] {
        let mut plan = falkon.clone().method(method).plan(cpu(), &x, &y).unwrap();
        assert_eq!(
            (plan.fit(1e-6).unwrap().1.converged(), plan.storage()),
            (method == Method::Auto, storage)
        );
    }
}

#[test]
fn a_linear_fit_needs_no_centres_to_predict() {
    let x = random((120, 20), 1);
    let y = x.dot(&random((20, OUTPUTS), 2));
    for kind in KINDS {
        let falkon = Falkon::new(Kernel::linear()).centers(30).jitter(1e-6).tolerance(1e-10);
        let mut plan = falkon.plan(engine(kind), &x, &y).unwrap();
        assert_eq!(plan.storage(), Storage::Reassociated);
        let (k, rows) = (x.dot(&x.select(Axis(0), plan.center_rows()).t()), plan.center_rows().to_vec());
        let expected = k.dot(&direct(&k, &rows, &y, &Array1::ones(120), [1e-3, 1e-6]));
        assert_close(&plan.fit(1e-3).unwrap().0.predict(engine(kind), &x).unwrap(), &expected, 1e-7, kind);
    }
}

#[test]
fn a_matrix_valued_kernel_of_scaled_identities_fits_as_the_scalar_one() {
    let (x, y) = data(150, 2);
    let blocks =
        Kernel::formula("Exp(-SqDist(x,y)/2)*identity").unwrap().param("identity", &[1.0, 0.0, 0.0, 1.0]);
    let [scalar, matrix] = [Kernel::gaussian(1.0), blocks].map(|kernel| {
        let mut plan = Falkon::new(kernel).centers(25).tolerance(1e-11).plan(cpu(), &x, &y).unwrap();
        plan.fit(1e-3).unwrap().0.predict(cpu(), &x).unwrap()
    });
    assert_close(&matrix, &scalar, 1e-8, "blocks");
}

#[test]
fn the_bits_do_not_depend_on_threads_or_on_the_scale_of_the_targets() {
    let (x, y) = data(900, 2);
    let fit = |threads: usize, scale: f64| {
        let (engine, y) = (settings(EngineKind::Native).threads(threads).build().unwrap(), &y * scale);
        let mut plan =
            Falkon::new(Kernel::gaussian(0.5)).centers(200).max_iterations(3).plan(&engine, &x, &y).unwrap();
        &plan.fit(1e-4).unwrap().0.coefficients() / scale
    };
    let first = fit(1, 1.0);
    for (threads, scale) in [(3, 1.0), (1, 2f64.powi(-600)), (2, 2f64.powi(600))] {
        assert_eq!(fit(threads, scale), first);
    }
}

#[test]
fn a_fit_says_when_rounding_stops_it() {
    let (x, y) = data(400, 2);
    let fit = |tolerance: f64| {
        let falkon =
            Falkon::new(Kernel::gaussian(1.0)).centers(50).tolerance(tolerance).max_iterations(10_000);
        let [x, y] = [&x, &y].map(|array| Operand::<f32>::converted(array.view()));
        falkon.plan(cpu(), x, y).unwrap().fit(1e-4).unwrap().1
    };
    assert!(fit(1e-5).converged(), "{}", fit(1e-5));
    let outcome = fit(0.0);
    assert!(
        outcome.stop() == Stop::Stalled && outcome.iterations() < 500 && outcome.residual() < 1e-4,
        "{outcome}"
    );
}

#[test]
fn duplicate_centres_change_nothing() {
    let (x, y) = data(200, 2);
    let (x, y) = ((x * 300.0).mapv(|value| value as f32), y.mapv(|value| value as f32));
    for kernel in [Kernel::gaussian(300.0), Kernel::polynomial(2), Kernel::linear()] {
        let falkon = Falkon::new(kernel).center_rows((0..60).map(|row| row % 20));
        for penalty in [1e-3, 0.0] {
            let (model, _) = falkon.plan(cpu(), &x, &y).unwrap().fit(penalty).unwrap();
            let error = (model.predict(cpu(), &x).unwrap() - &y).pow2().sum();
            assert!(error < y.pow2().sum(), "{error} with {:?}", model.kernel());
        }
        let [all, distinct] = [falkon.clone(), falkon.center_rows(0..20)].map(|falkon| {
            falkon
                .plan(cpu(), &x, &y)
                .unwrap()
                .fit(1e-3)
                .unwrap()
                .0
                .predict(cpu(), &x)
                .unwrap()
                .mapv(f64::from)
        });
        assert_close(&all, &distinct, 1e-4, "duplicates");
    }
}

#[test]
fn logistic_fits_of_separable_classes_converge() {
    let (x, y) = data(300, 2);
    let labels = x.column(0).signum();
    let falkon = Falkon::new(Kernel::gaussian(1.0)).centers(40).logistic();
    let (model, outcome) = falkon.plan(cpu(), &x, &labels).unwrap().fit(1e-8).unwrap();
    assert!(outcome.converged(), "{outcome}");
    assert_eq!(model.predict(cpu(), &x).unwrap().column(0).signum(), labels);

    // A weight of 2 is the same as a second copy.
    let (labels, twice) = (y.column(0).signum(), (0..300).chain(0..100).collect::<Vec<_>>());
    let (falkon, weights) =
        (falkon.center_rows(0..40), Array1::from_shape_fn(300, |row| if row < 100 { 1.5 } else { 0.75 }));
    let weighted = falkon.plan_weighted(cpu(), &x, &labels, &weights).unwrap().fit(1e-3).unwrap().0;
    let (more_x, more_labels) = (x.select(Axis(0), &twice), labels.select(Axis(0), &twice));
    let repeated = falkon.plan(cpu(), &more_x, &more_labels).unwrap().fit(1e-3).unwrap().0;
    assert_close(
        &weighted.predict(cpu(), &x).unwrap(),
        &repeated.predict(cpu(), &x).unwrap(),
        1e-5,
        "weights",
    );
}

#[test]
fn a_fit_can_be_cancelled_at_any_report_and_then_go_on() {
    let (x, y) = data(120, 2);
    let (left, seen) = (Arc::new(AtomicUsize::new(usize::MAX)), Arc::new(Mutex::new(Vec::new())));
    let (own_left, own_seen) = (left.clone(), seen.clone());
    let falkon =
        Falkon::new(Kernel::gaussian(1.0)).centers(20).max_iterations(4).on_progress(move |status| {
            own_seen.lock().unwrap().push(status);
            let is_due = own_left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_err();
            if is_due { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
    let (expected, outcome) = falkon.plan(cpu(), &x, &y).unwrap().fit(1e-3).unwrap();
    let statuses = seen.lock().unwrap().clone();
    let last = statuses.last().unwrap();
    assert_eq!((last.stage(), last.done(), last.residual()), (Stage::Iterating, 4, Some(outcome.residual())));
    for stage in [Stage::Checking, Stage::Evaluating, Stage::Factoring] {
        assert!(statuses.iter().any(|status| status.stage() == stage));
    }
    for reports in 0..statuses.len() {
        let mut plan = falkon.plan(cpu(), &x, &y).unwrap();
        left.store(reports, Relaxed);
        assert_eq!(plan.fit(1e-3).unwrap_err().kind(), ErrorKind::Cancelled);
        left.store(usize::MAX, Relaxed);
        assert_eq!(plan.fit(1e-3).unwrap().0.coefficients(), expected.coefficients());
    }
}

#[test]
fn precompiling_leaves_nothing_for_a_fit_or_a_prediction_to_compile() {
    let (x, y) = data(90, 2);
    let falkon = Falkon::new(Kernel::gaussian(1.0)).centers(20).max_iterations(2);
    for (kind, target) in [(EngineKind::Native, "host"), (EngineKind::Cuda, "sm_90")] {
        let folder = tempfile::tempdir().unwrap();
        let (settings, target) = (settings(kind).cache_dir(folder.path()), target.parse::<Target>().unwrap());
        let other = Falkon::new(Kernel::gaussian(7.0));
        assert!(
            other.precompile(&settings.clone().build().unwrap(), DIM, OUTPUTS, target, Dtype::F64).unwrap()
                > 0
        );
        let engine = settings.build().unwrap();
        let mut plan = falkon.plan(&engine, &x, &y).unwrap();
        let (model, mut out) = (plan.fit(1e-3).unwrap().0, y.clone());
        let predicting =
            model.predict_into(&engine, &x, out.view_mut(), |_| ControlFlow::Continue(())).unwrap();
        for costs in [plan.costs(), predicting] {
            assert_eq!((costs.engine(), costs.kernels_compiled()), (kind, 0));
        }
    }
}
