//! Infinities, NaN, ties and empty input.

use keopsc::ndarray::{Array2, array};
use keopsc::{Args, Reduce};

use crate::support::reductions::{gradient, joined, reduce, sum};
use crate::support::{KINDS, assert_gives, counter, plan, widened};

const INF: f64 = f64::INFINITY;
const NAN: f64 = f64::NAN;

/// One row, whose terms under `x+y` are these.
fn row(terms: &[f64]) -> Args<'_, f64> {
    Args::new().i("x", &[0.0]).j("y", terms)
}

#[test]
fn log_sum_exp_survives_infinite_and_large_terms() {
    let (log_sum, finite) = (reduce(Reduce::LogSumExp, "x+y"), 1f64.exp().ln_1p());
    let after_many_tiles = [vec![-INF; 5000], vec![0.0, 1.0]].concat();
    for (terms, expected) in [
        (&[-INF, 0.0, 1.0][..], finite),
        (&[0.0, -INF, 1.0], finite),
        (&[1.0, 0.0, -INF], finite),
        (&after_many_tiles, finite),
        (&[-INF, -INF], -INF),
        (&[INF, 0.0], INF),
        (&[0.0, INF, INF], INF),
        (&[1000.0, 1001.0], 1000.0 + finite),
        (&[-1000.0, -1001.0], finite - 1001.0),
    ] {
        assert_gives(&log_sum, &row(terms), &[&[expected]], 1e-15);
    }
}

#[test]
fn a_term_of_minus_infinity_has_no_share_of_the_gradient() {
    let backward = gradient(&reduce(Reduce::LogSumExp, "x+y"), &["x", "y"]);
    assert_gives(&backward, &row(&[-INF, 3.0, 3.0]).with("e", 1.0), &[&[1.0], &[0.0, 0.5, 0.5]], 1e-15);
}

#[test]
fn ordering_skips_nan() {
    let both = joined([Reduce::MinArgMin, Reduce::MaxArgMax].map(|kind| reduce(kind, "x+y")));
    assert_gives(&both, &row(&[NAN, 1.0]), &[&[1.0], &[1.0], &[1.0], &[1.0]], 0.0);
    assert_gives(&both, &row(&[1.0, NAN]), &[&[1.0], &[0.0], &[1.0], &[0.0]], 0.0);
    assert_gives(&both, &row(&[NAN, NAN]), &[&[INF], &[-1.0], &[-INF], &[-1.0]], 0.0);
}

#[test]
fn a_tie_goes_to_the_lowest_index_whatever_the_tiling() {
    let kinds = [Reduce::ArgMin, Reduce::ArgMax, Reduce::ArgKMin(3), Reduce::ArgKMax(3)];
    let all = joined(kinds.map(|kind| reduce(kind, "x+y")));
    for period in [3, 64, 257, 1500] {
        let terms = Vec::from_iter((0..6000).map(|j| (j % period) as f64));
        let (period, top) = (period as f64, period as f64 - 1.0);
        let (least, most) = ([0.0, period, 2.0 * period], [top, top + period, top + 2.0 * period]);
        assert_gives(&all, &row(&terms), &[&[0.0], &[top], &least, &most], 0.0);
    }
}

#[test]
fn a_cloud_of_no_extent_works() {
    let x = array![[1.0, 2.0]];
    assert_gives(
        &reduce(Reduce::LogSumExp, "-SqDist(x,y)"),
        &Args::new().i("x", &x).j("y", &x),
        &[&[0.0]],
        0.0,
    );
}

#[test]
fn empty_input_gives_empty_values_and_the_next_call_works() {
    let all = joined([Reduce::Sum, Reduce::LogSumExp, Reduce::MinArgMin].map(|kind| reduce(kind, "(x|y)")));
    let (none, one) = (Array2::<f64>::zeros((0, 2)), array![[1.0, 2.0]]);
    for kind in KINDS {
        let (args, before) = (Args::new().i("x", &none).j("y", &one), counter("thread_launches"));
        let mut plan = plan(kind, &all, &args);
        assert!(plan.run(&args).unwrap().iter().all(|output| widened(output).shape() == [0, 1]));
        assert_eq!((plan.report().launches(), counter("thread_launches")), (0, before), "{kind}");
    }
    assert_gives(&all, &Args::new().i("x", &one).j("y", &none), &[&[0.0], &[-INF], &[INF], &[-1.0]], 0.0);
    assert_gives(&all, &Args::new().i("x", &one).j("y", &one), &[&[5.0], &[5.0], &[5.0], &[0.0]], 0.0);
}

#[test]
fn gradients_over_no_pairs_are_zero() {
    let backward = gradient(&sum("Exp(p*x*y)"), &["x", "y", "p"]);
    let args = Args::new().param("p", 2.0).with("e", 1.0);
    assert_gives(&backward, &args.clone().i("x", &[0.0; 0]).j("y", &[1.0]), &[&[], &[0.0], &[0.0]], 0.0);
    assert_gives(&backward, &args.i("x", &[1.0]).j("y", &[0.0; 0]), &[&[0.0], &[], &[0.0]], 0.0);
}
