//! Batches, ranges and rows with too few terms.

use keopsc::ndarray::{Array2, array, s};
use keopsc::{Args, Reduce};

use crate::support::arrays::{flat, gaussian, random};
use crate::support::reductions::{gradient, reduce, sum};
use crate::support::{KINDS, assert_close, assert_gives, plan};

const INF: f64 = f64::INFINITY;

#[test]
fn a_parameter_alone_can_be_batched() {
    let p = array![[0.0], [1.0], [2.0]];
    let args = Args::new().i("x", &[0.0, 1.0]).j("y", &[0.0, 2.0]).param("p", &p);
    let kernel = sum("Exp(-p*SqDist(x,y))");
    assert_eq!(kernel.output_shapes(&args).unwrap(), [[3, 2, 1]]);
    assert_gives(&kernel, &args, &[&[2.0, 2.0, 1.0183156, 0.7357589, 1.0003355, 0.2706706]], 1e-7);
}

#[test]
fn a_batch_axis_of_one_broadcasts() {
    let x = array![[[[0.0]], [[10.0]]], [[[0.0]], [[10.0]]]];
    let y = array![[[[0.0], [10.0]]], [[[10.0], [0.0]]]];
    let args = Args::new().i("x", &x).j("y", &y);
    assert_gives(&reduce(Reduce::ArgMin, "SqDist(x,y)"), &args, &[&[0.0, 1.0, 1.0, 0.0]], 0.0);
}

#[test]
fn a_shared_input_gets_the_gradients_of_every_batch_element() {
    let (x, y) = (array![[[1.0]], [[2.0]]], array![[3.0]]);
    let (backward, args) =
        (gradient(&sum("x*y"), &["x", "y"]), Args::new().i("x", &x).j("y", &y).with("e", 1.0));
    assert_eq!(backward.output_shapes(&args).unwrap(), [x.shape(), y.shape()]);
    assert_gives(&backward, &args, &[&[3.0, 3.0], &[3.0]], 0.0);
}

#[test]
fn shared_inputs_have_second_derivatives_under_two_batch_axes() {
    // The batch is (2, 3): x varies along the first axis, and y along the second.
    let (x, y) = (array![[[[1.0]]], [[[2.0]]]], array![[[3.0]], [[4.0]], [[5.0]]]);
    let args = Args::new().i("x", &x).j("y", &y).with("e", 1.0);
    let first = gradient(&sum("x*y*y"), &["y"]);
    assert_gives(&first, &args, &[&[18.0, 24.0, 30.0]], 0.0);
    let u = array![[[1.0]], [[10.0]], [[100.0]]];
    let (second, args) = (first.gradient(["x", "y"], "u").unwrap(), args.with("u", &u));
    assert_eq!(second.output_shapes(&args).unwrap(), [x.shape(), y.shape()]);
    assert_gives(&second, &args, &[&[1086.0, 1086.0], &[6.0, 60.0, 600.0]], 0.0);
}

#[test]
fn ranges_apply_to_every_batch_element() {
    let x = array![[[1.0], [2.0], [3.0]], [[10.0], [20.0], [30.0]]];
    let args = Args::new().i("x", &x).j("y", &[1.0, 2.0, 4.0]).ranges(&[[0, 1, 0, 2], [2, 3, 1, 3]]);
    assert_gives(&sum("x*y"), &args, &[&[3.0, 0.0, 18.0, 30.0, 0.0, 180.0]], 0.0);
    assert_gives(&gradient(&sum("x*y"), &["y"]), &args.with("e", 1.0), &[&[11.0, 44.0, 33.0]], 0.0);
}

#[test]
fn a_row_with_fewer_terms_than_k_is_padded_with_no_index() {
    let (least, most) = (Reduce::KMinArgKMin(3), Reduce::KMaxArgKMax(3));
    let (least, most) = (reduce(least, "SqDist(x,y)"), reduce(most, "SqDist(x,y)"));
    let args = Args::new().i("x", &[0.0]).j("y", &[2.0, 1.0]);
    assert_gives(&least, &args, &[&[1.0, 4.0, INF], &[1.0, 0.0, -1.0]], 0.0);
    assert_gives(&most, &args, &[&[4.0, 1.0, -INF], &[0.0, 1.0, -1.0]], 0.0);
    assert_gives(&gradient(&least, &["x", "y"]), &args.with("e", 1.0), &[&[-6.0], &[4.0, 2.0]], 0.0);

    let args = Args::new().i("x", &[0.0, 0.0]).j("y", &[2.0, 1.0, 3.0]).blocks(&[[1, 2], [1, 1]]);
    assert_gives(&least, &args, &[&[1.0, 4.0, INF, 9.0, INF, INF], &[1.0, 0.0, -1.0, 2.0, -1.0, -1.0]], 0.0);
}

#[test]
fn evaluation_under_ranges_gives_zero_for_the_other_pairs() {
    let (x, y, ranges) = (random((70, 2), 1), random((300, 2), 2), [[3, 40, 1, 270], [41, 70, 280, 300]]);
    let (dense, mut expected) = (gaussian(&x, &y), Array2::zeros((70, 300)));
    for [i0, i1, j0, j1] in ranges {
        expected.slice_mut(s![i0..i1, j0..j1]).assign(&dense.slice(s![i0..i1, j0..j1]));
    }
    let args = Args::new().i("x", &x).j("y", &y).ranges(&ranges);
    for kind in KINDS {
        let mut matrix = Array2::from_elem((70, 300), f64::NAN);
        let mut plan = plan(kind, &reduce(Reduce::None, "Exp(-SqDist(x,y))"), &args);
        plan.run_into(&args, &mut matrix).unwrap();
        assert_close(&matrix, &expected, 1e-14, kind);
        assert_eq!(plan.report().pairs_evaluated(), 37 * 269 + 29 * 20, "{kind}");
    }
}

#[test]
fn a_nan_in_a_skipped_pair_reaches_nothing() {
    let w = array![[1.0, f64::NAN], [f64::NAN, 2.0]];
    let args = Args::new().ij("w", &w).j("y", &[3.0, 5.0]).blocks(&[[1, 1], [1, 1]]);
    assert_gives(&sum("w*y"), &args, &[&[3.0, 10.0]], 0.0);
    let dw = flat(&array![[3.0, 0.0], [0.0, 5.0]]);
    assert_gives(&gradient(&sum("w*y"), &["w", "y"]), &args.with("e", 1.0), &[&dw, &[1.0, 2.0]], 0.0);
}
