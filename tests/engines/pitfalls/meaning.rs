//! What operators and reductions mean.

use std::f64::consts::LN_2;

use keopsc::ndarray::{Array2, array};
use keopsc::{Args, Axis, Reduce, Reduction};

use crate::support::arrays::{flat, random};
use crate::support::assert_gives;
use crate::support::reductions::{gradient, reduce, sum};

#[test]
fn weighted_log_sum_exp_is_the_same_under_both_names() {
    let g = array![[1.0, 2.0], [1.0, 0.0]];
    for name in ["LogSumExp", "LogSumExpWeight"] {
        let weighted = Reduction::weighted(Reduce::from_name(name, None).unwrap(), "f", "g").unwrap();
        assert_gives(&weighted, &Args::new().j("f", &[0.0, 1.0]).j("g", &g), &[&[1.3132616875, LN_2]], 1e-10);
    }
}

#[test]
fn log_sum_exp_of_a_vector_treats_each_component_alone() {
    let f = array![[0.0, 1.0], [0.0, 2.0]];
    assert_gives(&reduce(Reduce::LogSumExp, "f"), &Args::new().j("f", &f), &[&[LN_2, 2.3132616875]], 1e-10);
}

#[test]
fn one_hot_out_of_range_is_all_zeros() {
    let args = Args::new().i("x", &[-1.0, 4.0, 3.0, 1e30, f64::NAN, 2.0]);
    let mut expected = [0.0; 18];
    expected[17] = 1.0;
    assert_gives(&sum("OneHot(x,3)"), &args, &[&expected], 0.0);
}

#[test]
fn a_metric_can_be_a_scalar_a_diagonal_or_a_matrix() {
    let (x, y) = (array![[1.0, 2.0]], array![[0.0, 0.0]]);
    for (s, expected) in [(array![2.0], 10.0), (array![2.0, 3.0], 14.0), (array![2.0, 1.0, 1.0, 3.0], 18.0)] {
        let args = Args::new().i("x", &x).j("y", &y).param("s", &s);
        assert_gives(&sum("WeightedSqDist(s,x,y)"), &args, &[&[expected]], 0.0);
    }
}

#[test]
fn the_dot_product_binds_loosest() {
    let (x, y) = (array![[1.0, 2.0]], array![[3.0, 4.0]]);
    assert_gives(&sum("x|y*x+y"), &Args::new().i("x", &x).j("y", &y), &[&[30.0]], 0.0);
}

#[test]
fn one_array_can_have_both_roles() {
    let points = [1.0, 2.0, 4.0];
    let args = Args::new().i("x", &points).j("y", &points);
    assert_gives(&sum("x-y"), &args, &[&[-4.0, -1.0, 5.0]], 0.0);
    let args = args.with("e", &[1.0, 0.0, 2.0]);
    assert_gives(&gradient(&sum("x-y"), &["x", "y"]), &args, &[&[3.0, 0.0, 6.0], &[-3.0; 3]], 0.0);
}

#[test]
fn a_width_of_one_stays_in_every_shape_but_the_ranked_ones() {
    let (x, y) = (Array2::<f32>::zeros((4, 2)), Array2::zeros((5, 2)));
    let args = Args::new().i("x", &x).j("y", &y);
    for (reduction, shape) in [
        (sum("(x|y)"), &[4, 1][..]),
        (sum("(x|y)").over(Axis::I), &[5, 1]),
        (reduce(Reduce::ArgMin, "(x|y)"), &[4, 1]),
        (reduce(Reduce::LogSumExp, "(x|y)"), &[4, 1]),
        (reduce(Reduce::None, "(x|y)"), &[4, 5, 1]),
        (reduce(Reduce::KMin(3), "(x|y)"), &[4, 3]),
        (reduce(Reduce::ArgKMax(1), "(x|y)"), &[4, 1]),
        (reduce(Reduce::KMin(3), "x*y"), &[4, 3, 2]),
        (reduce(Reduce::KMax(1), "x*y"), &[4, 1, 2]),
    ] {
        assert_eq!(reduction.output_shapes(&args).unwrap(), [shape], "{reduction:?}");
    }
}

#[test]
fn both_kernels_called_laplacian_can_be_written() {
    let (x, y) = (array![[0.0, 0.0]], array![[3.0, 4.0]]);
    let both = sum("Exp(-Concat(Norm2(x-y),Sum(Abs(x-y)))/2)");
    assert_gives(&both, &Args::new().i("x", &x).j("y", &y), &[&[0.0820850, 0.0301974]], 1e-6);
}

#[test]
fn a_thousand_largest_terms_come_in_descending_order() {
    let y = random(2500, 1);
    let mut order = Vec::from_iter(0..2500);
    order.sort_by(|&a, &b| y[b].total_cmp(&y[a]));
    // The second row has the opposite order.
    let chosen = order[..1000].iter().map(|&j| (y[j], j as f64));
    let chosen = chosen.chain(order.iter().rev().take(1000).map(|&j| (-y[j], j as f64)));
    let (values, indices): (Vec<f64>, Vec<f64>) = chosen.unzip();
    let args = Args::new().i("x", &[1.0, -1.0]).j("y", &y);
    assert_gives(&reduce(Reduce::KMaxArgKMax(1000), "x*y"), &args, &[&values, &indices], 0.0);
}

#[test]
fn a_variable_of_the_pair_can_be_wide_transposed_and_reduced_over_i() {
    let (w, x) = (random((70, 33, 2), 1), random((33, 2), 2));
    let expected = (&w * &x).sum_axis(keopsc::ndarray::Axis(1));
    let args = Args::new().ij("w", w.view().permuted_axes([1, 0, 2])).i("x", &x);
    assert_gives(&sum("w*x").over(Axis::I), &args, &[&flat(&expected)], 1e-14);
}
