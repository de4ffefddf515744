//! Pruning beside everything else that a job can have, on every engine.

use keopsc::ndarray::{Array2, ArrayD, Axis, s};
use keopsc::{Args, EngineKind, Operand, Output, Pruning, Reduce, Reduction};

use crate::support::arrays::{random, squared_distances};
use crate::support::reductions::{gradient, joined, reduce, sum};
use crate::support::{self, KINDS, assert_close, widened};

fn pruned(reduction: &Reduction, tolerance: f64) -> Reduction {
    reduction.clone().pruning(Pruning::Always).tolerance(tolerance).unwrap()
}

/// Runs, and makes sure that at most `most` of the pairs were visited.
fn skipping(kind: EngineKind, reduction: &Reduction, args: &Args<'_, f64>, most: f64) -> Vec<ArrayD<f64>> {
    let mut plan = support::plan(kind, reduction, args);
    let outputs = plan.run(args).unwrap();
    assert!(plan.report().share_visited() <= most, "{reduction:?} on {kind}: {:?}", plan.report());
    outputs.iter().map(widened).collect()
}

fn dense(reduction: &Reduction, args: &Args<'_, f64>) -> Vec<ArrayD<f64>> {
    let outputs = support::run_all(EngineKind::Interpreter, &reduction.clone().pruning(Pruning::Never), args);
    outputs.iter().map(widened).collect()
}

fn neighbours() -> Reduction {
    reduce(Reduce::KMinArgKMin(5), "SqDist(x,y)")
}

#[test]
fn ties_go_to_the_lowest_original_index() {
    let lattice = |len, seed| random((len, 1), seed).mapv(|x| (x * 60.0).round());
    let (x, y) = (lattice(600, 1), lattice(700, 2));
    let distances = squared_distances(&x, &y);
    let mut expected = Array2::zeros((600, 5));
    for (mut expected, row) in expected.rows_mut().into_iter().zip(distances.rows()) {
        let mut order: Vec<usize> = (0..700).collect();
        order.sort_by(|&a, &b| row[a].total_cmp(&row[b]));
        expected.iter_mut().zip(order).for_each(|(place, index)| *place = index as f64);
    }
    for kind in KINDS {
        let found = skipping(kind, &pruned(&neighbours(), 0.0), &Args::new().i("x", &x).j("y", &y), 0.6);
        assert_eq!(found[1], expected.clone().into_dyn(), "{kind}");
    }
}

#[test]
fn each_sum_of_a_gradient_keeps_to_the_tolerance() {
    const TOLERANCE: f64 = 1e-3;
    let (x, y, b, e) = (random((600, 1), 3), random((500, 1), 4), random((500, 1), 5), random((600, 1), 6));
    let args = Args::new().i("x", &x).j("y", &y).j("b", &b).with("e", &e);
    let differences = &x - &y.t();
    let kernel = (-300.0 * differences.pow2()).exp() * &e;
    let slopes = -600.0 * &kernel * &differences * b.t();
    let terms = [(slopes.clone(), Axis(1)), (-slopes, Axis(0)), (kernel, Axis(0))];
    let reduction = pruned(&gradient(&sum("Exp(-300*SqDist(x,y))*b"), &["x", "y", "b"]), TOLERANCE);
    for kind in KINDS {
        for (found, (terms, over)) in skipping(kind, &reduction, &args, 0.9).iter().zip(&terms) {
            let errors = (&found.flatten() - &terms.sum_axis(*over)).abs() / terms.abs().sum_axis(*over);
            assert!(errors.iter().all(|&error| error <= TOLERANCE), "{kind}: {errors}");
        }
    }
}

#[test]
fn later_passes_are_pruned_by_the_results_of_earlier_ones() {
    let (x, y, h) = (random((500, 1), 7), random((400, 1), 8), random((400, 1), 9));
    let args = Args::new().i("x", &x).j("y", &y).j("h", &h).with("e", 1.0);
    let reduction = gradient(&reduce(Reduce::LogSumExp, "h-2000*SqDist(x,y)"), &["x", "h"]);
    let expected = dense(&reduction, &args);
    for kind in KINDS {
        for (found, expected) in skipping(kind, &pruned(&reduction, 1e-10), &args, 0.75).iter().zip(&expected)
        {
            assert_close(found, expected, 1e-9, kind);
        }
    }
}

#[test]
fn a_log_sum_whose_weights_cancel_keeps_its_small_terms() {
    // Each point comes twice, with opposite weights. Only the far half is left of the sum.
    let near = random((200, 1), 10) * 0.1;
    let y = keopsc::ndarray::concatenate![Axis(0), near, near, random((300, 1), 11) * 0.01 + 1.0];
    let b = Array2::from_shape_fn((700, 1), |(j, _)| if j / 200 == 1 { -1.0 } else { 1.0 });
    let x = random((100, 1), 12) * 0.01;
    let args = Args::new().i("x", &x).j("y", &y).j("b", &b);
    let reduction = Reduction::weighted(Reduce::LogSumExp, "-15*SqDist(x,y)", "b").unwrap();
    let found = skipping(EngineKind::Interpreter, &pruned(&reduction, 1e-2), &args, 1.0);
    assert_close(&found[0], &dense(&reduction, &args)[0], 1e-7, "the log-sum");
}

#[test]
fn batches_and_blocks_are_pruned_one_by_one() {
    let (x, y) = (random((2, 700, 1), 13), random((1, 900, 1), 14));
    let blocks = [[3, 40], [400, 500], [0, 7], [290, 350], [7, 3]];
    let args = Args::new().i("x", &x).j("y", &y).blocks(&blocks);
    for kind in KINDS {
        assert_eq!(
            skipping(kind, &pruned(&neighbours(), 0.0), &args, 0.75),
            dense(&neighbours(), &args),
            "{kind}"
        );
    }
}

#[test]
fn large_blocks_are_pruned_between_small_dense_ones() {
    let (x, y) = (random((3, 12_100, 1), 15), random((3, 12_100, 1), 16));
    let blocks = [[30, 40], [6000, 6000], [50, 40], [6000, 6000], [20, 20]];
    let args = Args::new().i("x", &x).j("y", &y).blocks(&blocks);
    let expected = support::run_all(EngineKind::Native, &neighbours().pruning(Pruning::Never), &args);
    assert!(
        skipping(EngineKind::Native, &neighbours(), &args, 0.1).into_iter().eq(expected.iter().map(widened))
    );
}

#[test]
fn reductions_that_share_a_pass_each_get_their_pairs() {
    let (x, y) = (random((900, 1), 17), random((2000, 1), 18));
    let args = Args::new().i("x", &x).j("y", &y);
    let all = joined([neighbours(), reduce(Reduce::ArgMax, "Abs(x-y)"), sum("Step(0.05-Abs(x-y-0.5))*J()")]);
    assert_eq!(skipping(EngineKind::Interpreter, &pruned(&all, 0.0), &args, 0.6), dense(&all, &args));
}

#[test]
fn arrays_may_be_strided_or_converted() {
    let whole = random((1500, 3), 19).mapv(|x| (x * 1000.0).round());
    let (x, y) = (whole.slice(s![..;-3, 1..2]), whole.slice(s![1..;2, ..1]));
    let expected = dense(&neighbours(), &Args::new().i("x", x).j("y", y));
    let integers = y.mapv(|y| y as i16);
    let args = Args::new().i("x", x).j("y", Operand::converted(integers.view()));
    for kind in KINDS {
        assert_eq!(skipping(kind, &pruned(&neighbours(), 0.0), &args, 0.6), expected, "{kind}");
    }
}

#[test]
fn arrays_may_be_on_the_device() {
    let (engine, x, y) = (support::engine(EngineKind::Cuda), random((2, 400, 1), 20), random((500, 1), 21));
    let reduction = sum("Step(r-Abs(x-y))*Concat(J(),I())");
    let expected = dense(&reduction, &Args::new().i("x", &x).j("y", &y).param("r", 0.05));
    let [x, y, r] = [engine.upload(&x), engine.upload(&y), engine.upload(&[0.05])].map(Result::unwrap);
    let (args, mut out) =
        (Args::new().i("x", &x).j("y", &y).param("r", &r), engine.zeros(&[2, 400, 2]).unwrap());
    let mut plan = engine.plan(&pruned(&reduction, 0.0), &args).unwrap();
    plan.run_into(&args, &mut out).unwrap();
    assert!(plan.report().share_visited() < 0.6);
    assert_eq!(out.to_host().unwrap(), expected[0]);
}

#[test]
fn a_budget_coarsens_pruning_and_then_ends_it() {
    let (x, y) = (random((9000, 2), 22), random((9000, 2), 23));
    let args = Args::new().i("x", &x).j("y", &y);
    let runs: [(f64, Vec<Output<f64>>); 3] = [64 << 20, 300 << 10, 40 << 10].map(|budget| {
        let engine = support::settings(EngineKind::Native).memory(budget).build().unwrap();
        let mut plan = engine.plan(&pruned(&neighbours(), 0.0), &args).unwrap();
        let outputs = plan.run(&args).unwrap();
        assert!(plan.report().peak_bytes() <= plan.memory() && plan.memory() <= budget);
        (plan.report().share_visited(), outputs)
    });
    let shares = runs.each_ref().map(|run| run.0);
    assert!(shares[0] < shares[1] && shares[1] < 0.5 && shares[2] == 1.0, "{shares:?}");
    assert!(runs[0].1 == runs[2].1 && runs[1].1 == runs[2].1);
}
