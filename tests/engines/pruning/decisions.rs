//! When pruning is tried, how much it skips, and what is said of it.

use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};

use keopsc::EngineKind::Native;
use keopsc::ndarray::Array2;
use keopsc::{Args, ErrorKind, Pruning, Reduce, Reduction};

use crate::support::arrays::random;
use crate::support::reductions::{gradient, reduce, sum};
use crate::support::{self, assert_close};

const GAUSSIAN: &str = "Exp(-SqDist(x,y)/l)*b";

fn cloud(len: usize, dim: usize, seed: u64) -> Array2<f32> {
    random((len, dim), seed).mapv(|x| x as f32)
}

/// The share that a run would visit, for points in [-1, 1] along each axis.
fn share(reduction: &Reduction, [len, dim]: [usize; 2], l: f32) -> f64 {
    let (x, y, b, a) = (cloud(len, dim, 1), cloud(len, dim, 2), cloud(len, 1, 3), cloud(len, 1, 4));
    let args = Args::new().i("x", &x).j("y", &y).j("b", &b).i("a", &a).param("l", l);
    let args = if format!("{reduction:?}").contains("gradient") { args.with("e", 1.0) } else { args };
    support::plan(Native, reduction, &args).forecast(&args).unwrap()
}

fn tolerant(reduction: Reduction) -> Reduction {
    reduction.tolerance(1e-6).unwrap()
}

#[test]
fn small_jobs_wide_kernels_and_high_dimensions_stay_dense() {
    let neighbours = reduce(Reduce::ArgKMin(10), "SqDist(x,y)");
    assert_eq!(share(&neighbours, [500, 2], 1.0), 1.0);
    assert_eq!(share(&neighbours, [20_000, 16], 1.0), 1.0);
    assert_eq!(share(&neighbours.pruning(Pruning::Never), [20_000, 2], 1.0), 1.0);
    assert_eq!(share(&tolerant(sum(GAUSSIAN)), [20_000, 2], 0.5), 1.0);
    assert_eq!(share(&sum("b/(1+SqDist(x,y)/l)"), [20_000, 2], 1e-4), 1.0);
}

#[test]
fn local_formulas_skip_most_pairs() {
    for reduction in [
        reduce(Reduce::ArgKMin(10), "SqDist(x,y)"),
        reduce(Reduce::Max, "-Norm2(x-y)"),
        sum("Step(l-SqDist(x,y))*b"),
        sum("Step(20-Abs(I()-J()))*(x|y)"),
        sum(GAUSSIAN),
        tolerant(sum(GAUSSIAN)),
        tolerant(sum("a*b/Pow(1+SqDist(x,y)/l,8)")),
        tolerant(gradient(&sum(GAUSSIAN), &["x", "y"])),
        tolerant(reduce(Reduce::LogSumExp, "b-SqDist(x,y)/l")),
    ] {
        let share = share(&reduction, [20_000, 2], 2e-4);
        assert!(share < 0.1, "{reduction:?} visits {share}");
    }
}

#[test]
fn a_looser_tolerance_skips_more() {
    let shares = [0.0, 1e-8, 1e-2]
        .map(|tolerance| share(&sum(GAUSSIAN).tolerance(tolerance).unwrap(), [20_000, 2], 1e-3));
    assert!(shares[0] > 1.5 * shares[1] && shares[1] > 1.3 * shares[2], "{shares:?}");
}

#[test]
fn points_are_ordered_in_the_units_of_the_formula() {
    // Powers of two change no rounding, and so no choice.
    let (units, x) = ([1.0f32 / 1024.0, 1.0, 8192.0], cloud(20_000, 3, 5));
    let stretched = Array2::from_shape_fn(x.dim(), |(row, axis)| x[[row, axis]] * units[axis]);
    let shares = [(&x, [1.0; 3]), (&stretched, units)].map(|(x, units)| {
        let args = Args::new().i("x", x).j("y", x).param("s", &units);
        support::plan(Native, &reduce(Reduce::ArgKMin(5), "SqDist(x/s,y/s)"), &args).forecast(&args).unwrap()
    });
    assert!(shares[0] < 0.1 && shares[1] == shares[0], "{shares:?}");
}

#[test]
fn a_few_outliers_and_nan_spoil_only_their_tiles() {
    let (x, mut y) = (cloud(20_000, 2, 6), cloud(20_000, 2, 7));
    (0..60).for_each(|k| y[[300 * k, k % 2]] = [f32::NAN, f32::INFINITY, -1e9][k % 3]);
    let args = Args::new().i("x", &x).j("y", &y);
    let share =
        support::plan(Native, &reduce(Reduce::ArgKMin(10), "SqDist(x,y)"), &args).forecast(&args).unwrap();
    assert!(share < 0.1, "{share}");
}

#[test]
fn the_report_the_forecast_and_the_progress_agree() {
    let (x, b) = (cloud(12_000, 2, 8), cloud(12_000, 1, 9));
    let args = Args::new().i("x", &x).j("y", &x).j("b", &b).param("l", 1e-4);
    let mut plan = support::plan(Native, &tolerant(sum(GAUSSIAN)), &args);
    assert!(plan.explain().contains("pruned to a tolerance of 1e-6 where that pays"), "{}", plan.explain());
    let forecast = plan.forecast(&args).unwrap();
    assert!(plan.explain().contains(&format!("share visited: {:.3}%", 100.0 * forecast)));

    let latest = Arc::new(Mutex::new((0, 0)));
    let seen = Arc::clone(&latest);
    plan.on_progress(move |progress| {
        *seen.lock().unwrap() = (progress.done(), progress.total());
        ControlFlow::Continue(())
    });
    plan.run(&args).unwrap();
    assert_eq!(*latest.lock().unwrap(), (144_000_000, 144_000_000));
    assert!(forecast < 0.1 && (plan.report().share_visited() - forecast).abs() < 1e-12);
    assert_eq!(plan.report().pairs_evaluated(), (forecast * 144e6).round() as u64);

    plan.on_progress(|_| ControlFlow::Break(()));
    assert_eq!(plan.run(&args).unwrap_err().kind(), ErrorKind::Cancelled);
}

#[test]
fn neither_threads_nor_kept_orders_change_a_bit() {
    let (reduction, b) = (tolerant(sum(GAUSSIAN)), cloud(16_000, 1, 10));
    let [x, moved] = [11, 12].map(|seed| cloud(16_000, 2, seed));
    let args = |x| Args::new().i("x", x).j("y", x).j("b", &b).param("l", 2e-4);
    let on = |threads| support::settings(Native).threads(threads).build().unwrap();
    let fresh = [&x, &moved].map(|x| on(1).run_all(&reduction, &args(x)).unwrap());
    let mut plan = on(3).plan(&reduction, &args(&x)).unwrap();
    for number in [0, 0, 1, 0] {
        assert!(plan.run(&args([&x, &moved][number])).unwrap() == fresh[number]);
        assert!(plan.report().share_visited() < 0.2);
    }
    let dense = support::run(Native, &reduction.pruning(Pruning::Never), &args(&x)).mapv(f64::from);
    assert_close(&support::widened(&fresh[0][0]), &dense, 2e-6, "pruned");
}

#[test]
fn changing_the_settings_compiles_nothing() {
    let (reduction, x) = (sum("Exp(-3*SqDist(x,y))"), cloud(300, 2, 13));
    let args = Args::new().i("x", &x).j("y", &x);
    support::run(Native, &reduction, &args);
    let plan = support::plan(Native, &tolerant(reduction).pruning(Pruning::Always), &args);
    assert_eq!((plan.report().kernels_compiled(), plan.report().compile_seconds()), (0, 0.0));
}

#[test]
fn a_bad_tolerance_is_refused() {
    for tolerance in [-1e-9, f64::NAN, f64::INFINITY] {
        let error = sum(GAUSSIAN).tolerance(tolerance).unwrap_err();
        assert!(error.kind() == ErrorKind::Input && error.to_string().contains("tolerance"), "{error}");
    }
    assert!(tolerant(sum(GAUSSIAN)).and(sum("b")).unwrap_err().to_string().contains("tolerance"));
}
