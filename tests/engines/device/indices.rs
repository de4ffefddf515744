//! Top-k on a GPU: the scatter-add of its gradient, and the threshold that its splits share.

use keopsc::diagnostics::Overrides;
use keopsc::ndarray::Array2;
use keopsc::{Args, EngineKind, Pruning, Reduce};

use super::{assert_only_enqueues, on_cpu, plain_engine, run_on_device};
use crate::support::arrays::random;
use crate::support::reductions::{gradient, reduce};
use crate::support::{assert_close, counter, is_alone, settings};

/// The counts of indices lie on both sides of what one block sorts, and are no powers of two.
#[test]
fn the_gradient_of_a_top_k_sends_nothing_over_the_bus() {
    let engine = plain_engine();
    for (batch, n, m, k) in [(1, 1, 1, 1), (1, 37, 5, 7), (3, 90, 41, 3), (1, 470, 60, 5), (1, 1700, 9, 3)] {
        let (x, y, e) = (random((batch, n, 3), 1), random((batch, m, 3), 2), random((batch, n, k), 3));
        let reduction = gradient(&reduce(Reduce::KMin(k), "SqDist(x,y)"), &["x", "y"]);
        let expected = on_cpu(&reduction, &Args::new().i("x", &x).j("y", &y).with("e", &e));
        let [x, y, e] = [engine.upload(&x), engine.upload(&y), engine.upload(&e)].map(Result::unwrap);
        let args = Args::new().i("x", &x).j("y", &y).with("e", &e);
        let (found, traffic) = run_on_device(&engine, &mut engine.plan(&reduction, &args).unwrap(), &args);
        assert_only_enqueues(traffic);
        found.iter().zip(&expected).for_each(|(found, expected)| assert_close(found, expected, 1e-13, n));
    }
}

fn neighbours(y: &Array2<f64>, k: usize, splits: usize) -> (Vec<keopsc::Output<f64>>, Option<u64>) {
    let overrides = Overrides { splits: Some(splits), always_compiles: true, ..Overrides::default() };
    let engine = settings(EngineKind::Cuda).overrides(overrides).build().unwrap();
    let (x, reduction) =
        (random((5, 2), 1).round(), reduce(Reduce::KMinArgKMin(k), "SqDist(x,y)").pruning(Pruning::Never));
    let before = counter("instructions");
    let outputs = engine.run_all(&reduction, &Args::new().i("x", &x).j("y", y)).unwrap();
    (outputs, counter("instructions").zip(before).map(|(after, before)| after - before))
}

#[test]
fn splits_that_share_a_threshold_keep_ties_in_the_order_of_their_indices() {
    let mut y = (random((3000, 2), 2) * 3.0).round();
    y.row_mut(700).fill(f64::NAN);
    for (k, splits) in [(1, 8), (10, 24), (40, 9), (10, 100)] {
        assert_eq!(neighbours(&y, k, splits).0, neighbours(&y, k, 1).0, "K = {k} in {splits} splits");
    }
}

/// Without it, every split would fill and refill a heap.
#[test]
fn a_shared_threshold_makes_many_splits_little_more_work_than_one() {
    if !is_alone() {
        return;
    }
    let y = random((32_000, 2), 2);
    if let [Some(one), Some(many)] = [1, 128].map(|splits| neighbours(&y, 10, splits).1) {
        assert!(many < 2 * one, "{many} instructions against {one}");
    }
}

/// A plan is first made for outputs on the host, and must keep within that memory.
#[test]
fn outputs_on_the_device_take_no_more_launches_than_those_on_the_host() {
    let engine = plain_engine();
    let [x, e] =
        [3, 10].map(|dim| engine.upload(&random((1000, dim), 1).mapv(|value| value as f32)).unwrap());
    let args = Args::new().i("x", &x).j("y", &x).with("e", &e);
    let mut plan =
        engine.plan(&gradient(&reduce(Reduce::KMin(10), "SqDist(x,y)"), &["x", "y"]), &args).unwrap();
    plan.run(&args).unwrap();
    let (launches, memory) = (plan.report().launches(), plan.memory());
    run_on_device(&engine, &mut plan, &args);
    assert!(plan.report().launches() <= launches && plan.memory() <= memory, "{}", plan.explain());
}
