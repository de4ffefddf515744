//! The Sinkhorn divergence: its gradients, its residual, and degenerate clouds.

use std::ops::ControlFlow;

use keopsc::ErrorKind;
use keopsc::ndarray::{Array1, Array2, array, s};
use keopsc::solve::{Cloud, Sinkhorn, Stop};

use super::cpu;
use crate::support::arrays::random;
use crate::support::assert_close;

#[test]
fn at_convergence_the_gradients_are_those_of_the_value() {
    let (x, y) = (random((12, 3), 1), random((9, 3), 2) + 0.3);
    let [a, b] =
        [(12, 3), (9, 4)].map(|(len, seed)| random(len, seed) + 1.5).map(|weights| &weights / weights.sum());
    let sinkhorn = Sinkhorn::new(0.4).tolerance(1e-12).extra_iterations(10_000).gradients([true, true]);
    let run = |x: &Array2<f64>, y: &Array2<f64>, b: &Array1<f64>| {
        sinkhorn.run(cpu(), &Cloud::weighted(x, &a), &Cloud::weighted(y, b)).unwrap()
    };
    let result = run(&x, &y, &b);
    assert!(result.outcome().converged() && result.outcome().iterations() > result.schedule().len());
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
    let result = Sinkhorn::new(0.01).run(cpu(), &x, &y).unwrap();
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
    let sinkhorn = Sinkhorn::new(0.1).gradients([true, false]);
    let with = sinkhorn.run(cpu(), &Cloud::weighted(&x, &weights), &Cloud::new(&y)).unwrap();
    let without = sinkhorn.run(cpu(), &Cloud::new(x.slice(s![2.., ..])), &Cloud::new(&y)).unwrap();
    assert!((with.value() - without.value()).abs() < 1e-13);
    let gradient = with.point_gradients()[0].unwrap();
    assert_close(&gradient.slice(s![2.., ..]), &without.point_gradients()[0].unwrap(), 1e-11, "gradient");
    assert_eq!(gradient.row(0).sum(), 0.0);
}
