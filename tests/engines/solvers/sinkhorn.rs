//! The Sinkhorn divergence: its gradients, its residual, and degenerate clouds.

use std::ops::ControlFlow;

use keopsc::ErrorKind;
use keopsc::ndarray::{Array1, Array2, array, s};
use keopsc::solve::{Cloud, Kernel, Sinkhorn, Stop};

use super::cpu;
use crate::support::arrays::{random, squared_distances};
use crate::support::{assert_close, engines};

#[test]
fn at_convergence_the_gradients_are_those_of_the_value() {
    let (x, y) = (random((12, 3), 1), random((9, 3), 2) + 0.3);
    let [a, b] =
        [(12, 3), (9, 4)].map(|(len, seed)| random(len, seed) + 1.5).map(|weights| &weights / weights.sum());
    let sinkhorn = Sinkhorn::new(0.4).tolerance(1e-12).gradients([true, true]);
    let run = |x: &Array2<f64>, y: &Array2<f64>, b: &Array1<f64>| {
        sinkhorn.run(cpu(), &Cloud::weighted(x, &a), &Cloud::weighted(y, b)).unwrap()
    };
    let result = run(&x, &y, &b);
    let scheduled = sinkhorn.clone().extra_iterations(10_000);
    let scheduled = scheduled.run(cpu(), &Cloud::weighted(&x, &a), &Cloud::weighted(&y, &b)).unwrap();
    assert!(scheduled.outcome().converged() && scheduled.outcome().iterations() > scheduled.schedule().len());
    assert!((scheduled.value() / result.value() - 1.0).abs() < 1e-10);
    let (dx, dy, mut db) = (random((12, 3), 5), random((9, 3), 6), random(9, 7));
    db -= db.mean().unwrap();
    let [above, below] =
        [1e-5, -1e-5].map(|step| run(&(&x + step * &dx), &(&y + step * &dy), &(&b + step * &db)).value());
    let [by_x, by_y] = result.point_gradients().map(Option::unwrap);
    let slope = (&by_x * &dx).sum() + (&by_y * &dy).sum() + result.weight_gradients()[1].dot(&db);
    assert!(((above - below) / 2e-5 / slope - 1.0).abs() < 1e-6, "{slope}, not {}", (above - below) / 2e-5);
}

#[test]
fn a_short_schedule_says_that_it_has_not_converged() {
    let (x, y) = (random((30, 3), 1), random((40, 3), 2));
    let (x, y) = (Cloud::new(&x), Cloud::new(&y));
    let result = Sinkhorn::new(0.01).scaling(0.5).run(cpu(), &x, &y).unwrap();
    assert_eq!(
        (result.outcome().stop(), result.outcome().iterations()),
        (Stop::IterationLimit, result.schedule().len())
    );
    assert!(result.outcome().residual() > 0.01);
    let cancelled = Sinkhorn::new(0.01).on_progress(|status| match status.residual() {
        Some(_) => ControlFlow::Break(()),
        None => ControlFlow::Continue(()),
    });
    assert_eq!(cancelled.run(cpu(), &x, &y).unwrap_err().kind(), ErrorKind::Cancelled);
}

#[test]
fn clouds_with_no_extent_or_no_difference_are_at_no_distance() {
    let sinkhorn = Sinkhorn::new(0.05).gradients([true, false]);
    for x in [array![[1.0, 2.0, 3.0]], random((20, 3), 1)] {
        let result = sinkhorn.run(cpu(), &Cloud::new(&x), &Cloud::new(&x)).unwrap();
        assert_eq!((result.value(), result.point_gradients()[0].unwrap().abs().sum() < 1e-12), (0.0, true));
    }
}

#[test]
fn a_point_of_no_weight_changes_nothing() {
    let (x, y) = (random((10, 3), 1) * 0.5, random((80, 3), 2));
    let weights = Array1::from_shape_fn(10, |row| if row < 2 { 0.0 } else { 0.125 });
    let sinkhorn = Sinkhorn::new(0.1).tolerance(1e-12).gradients([true, false]);
    let with = sinkhorn.run(cpu(), &Cloud::weighted(&x, &weights), &Cloud::new(&y)).unwrap();
    let without = sinkhorn.run(cpu(), &Cloud::new(x.slice(s![2.., ..])), &Cloud::new(&y)).unwrap();
    assert!((with.value() - without.value()).abs() < 1e-13);
    let gradient = with.point_gradients()[0].unwrap();
    assert_close(&gradient.slice(s![2.., ..]), &without.point_gradients()[0].unwrap(), 1e-11, "gradient");
    assert_eq!(gradient.row(0).sum(), 0.0);
}

#[test]
fn every_engine_meets_the_marginals_of_a_formula_and_gives_its_plan() {
    let (x, y, v) = (random((40, 3), 1), random((25, 3), 2) + 0.5, random((25, 2), 3));
    let cost = Kernel::formula("Log1p(SqDist(x,y)*s)").unwrap().param("s", &[2.0]);
    let (eps, rho, squares) = (0.1, 4.0, squared_distances(&x, &y));
    let sinkhorn = Sinkhorn::new(1.0).cost(cost).epsilon(eps).debias(false).reaches([Some(2.0), None]);
    for (kind, engine) in engines() {
        let result =
            sinkhorn.clone().param_gradients(true).run(engine, &Cloud::new(&x), &Cloud::new(&y)).unwrap();
        let (plan, [f, g]) = (result.plan(), result.plan().potentials());
        let entry = |(i, j)| ((f[i] + g[j] - f64::ln_1p(2.0 * squares[[i, j]])) / eps).exp() / 1000.0;
        let dense = Array2::from_shape_fn((40, 25), entry);
        let [rows, columns] = plan.marginals(engine).unwrap();
        let missed = (rows - (-&f / rho).exp() / 40.0).abs().sum().max((columns - 1.0 / 25.0).abs().sum());
        assert!(missed < 1e-3, "{missed} on {kind}");
        assert_close(&plan.apply(engine, &v).unwrap(), &dense.dot(&v), 1e-10, kind);
        let means = dense.dot(&y) / dense.dot(&Array2::ones((25, 1)));
        assert_close(&plan.map(engine).unwrap(), &means, 1e-10, kind);
        let (entries, places) = plan.largest(engine, 2).unwrap();
        assert_close(
            &entries,
            &Array2::from_shape_fn((40, 2), |(i, k)| dense[[i, places[[i, k]] as usize]]),
            1e-10,
            kind,
        );
        let (slope, expected) =
            (result.param_gradients().next().unwrap().1[0], &dense * &squares / (1.0 + 2.0 * &squares));
        assert!((slope / expected.sum() - 1.0).abs() < 2e-3, "{slope} on {kind}");
    }
}

#[test]
fn coarse_levels_and_pruning_leave_few_passes_to_large_clouds() {
    let (x, y) =
        (random((20_000, 2), 1).mapv(|at| at as f32), random((20_000, 2), 2).mapv(|at| at.powi(3) as f32));
    let (x, y) = (Cloud::new(&x), Cloud::new(&y));
    let mut plan = Sinkhorn::new(0.03).plan(cpu(), &x, &y).unwrap();
    let result = plan.run(&x, &y).unwrap();
    assert!(plan.costs().pairs_evaluated() < 15 * 20_000 * 20_000, "{:?}", plan.costs());
    for sums in result.plan().marginals(cpu()).unwrap() {
        assert!((sums - 1.0 / 20_000.0).abs().sum() < 1e-3);
    }
    let [f, g] = result.plan().potentials();
    assert!(plan.run_from(&x, &y, [f.view(), g.view()]).unwrap().outcome().iterations() < 3);
}

#[test]
fn a_wide_blur_takes_the_far_field_by_itself() {
    let (x, y) = (random((25_000, 2), 1), random((25_000, 2), 2).powi(3));
    let (x, y) = (Cloud::new(&x), Cloud::new(&y));
    let mut plan = Sinkhorn::new(0.7).debias(false).plan(cpu(), &x, &y).unwrap();
    let [f, g] = plan.run(&x, &y).unwrap().plan().potentials();
    assert!(plan.costs().pairs_evaluated() < 25_000 * 25_000, "{:?}", plan.costs());
    let exact = Sinkhorn::new(0.7).coupling(cpu(), &x, &y, [f.view(), g.view()]).unwrap();
    assert!((exact.apply(cpu(), &[1.0; 25_000]).unwrap() - 1.0f64 / 25_000.0).abs().sum() < 1e-3);
}
