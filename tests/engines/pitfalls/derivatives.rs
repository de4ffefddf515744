//! Derivatives where points coincide, at kinks, and of selections.

use std::f64::consts::PI;

use keopsc::ndarray::{Array1, Array2, Axis, array};
use keopsc::{Args, Reduce};

use crate::support::arrays::{flat, gaussian, random};
use crate::support::reductions::{gradient, reduce, sum};
use crate::support::{KINDS, assert_gives, run};

#[test]
fn a_coincident_pair_adds_nothing_to_a_first_derivative() {
    let (x, y) = (array![[0.0, 0.0]], array![[0.0, 0.0], [3.0, 4.0]]);
    let args = Args::new().i("x", &x).j("y", &y);
    let distance = sum("Sqrt(SqDist(x,y))");
    assert_gives(&distance, &args, &[&[5.0]], 1e-15);
    let args = args.with("e", 1.0);
    assert_gives(&gradient(&distance, &["x"]), &args, &[&[-0.6, -0.8]], 1e-15);
    let matern = sum("r = Norm2(x-y); (1+r)*Exp(-r)");
    assert_gives(&gradient(&matern, &["x"]), &args, &[&[0.0202138410, 0.0269517880]], 1e-8);
}

/// Checks a kernel of the gap `x-y` against its value and first two derivatives, at and near 0.
fn check_radial(formula: &str, exact: impl Fn(f64) -> [f64; 3]) {
    let gaps = [0.0, 1e-150, -1e-9, 1e-3, 0.7, -2.5];
    let order = |order: usize| gaps.map(|gap| exact(gap)[order]);
    let args = Args::new().i("x", &gaps).j("y", &[0.0]);
    let first = gradient(&sum(formula), &["x"]);
    assert_gives(&sum(formula), &args, &[&order(0)], 1e-14);
    let nested = sum(&format!("Grad(Grad({formula},x,1),x,1)"));
    assert_gives(&nested, &args, &[&order(2)], 1e-14);
    let args = args.with("e", 1.0);
    assert_gives(&first, &args, &[&order(1)], 1e-14);
    let args = args.with("u", 1.0);
    assert_gives(&first.gradient(["x"], "u").unwrap(), &args, &[&order(2)], 1e-14);
    assert_gives(&first.directional([("x", "u")]).unwrap(), &args, &[&order(2)], 1e-14);
}

#[test]
fn matern32_has_two_derivatives_where_points_coincide() {
    check_radial("Matern32(SqDist(x,y))", |gap| {
        let r = 3f64.sqrt() * gap.abs();
        [1.0 + r, -3.0 * gap, 3.0 * (r - 1.0)].map(|factor| factor * (-r).exp())
    });
}

#[test]
fn matern52_has_two_derivatives_where_points_coincide() {
    check_radial("Matern52(SqDist(x,y))", |gap| {
        let r = 5f64.sqrt() * gap.abs();
        [1.0 + r + r * r / 3.0, -5.0 / 3.0 * gap * (1.0 + r), 5.0 / 3.0 * (r * r - r - 1.0)]
            .map(|factor| factor * (-r).exp())
    });
}

#[test]
fn matern_laplacians_are_right_where_points_coincide_in_single_precision() {
    let x = array![[1.0f32, -2.0, 0.5]];
    let laplacians = sum("s = SqDist(x,y); Concat(Laplacian(Matern32(s),x),Laplacian(Matern52(s),x))");
    assert_gives(&laplacians, &Args::new().i("x", &x).j("y", &x), &[&[-9.0, -5.0]], 1e-6);
}

#[test]
fn matern_kernels_of_an_input_are_within_four_ulp_until_they_underflow() {
    let squares = Array1::from_shape_fn(4000, |k| (k as f32 * 0.01431).powi(2));
    let both = sum("Concat(Matern32(s),Matern52(s))");
    for kind in KINDS {
        let found = run(kind, &both, &Args::new().ij("s", squares.view().insert_axis(Axis(1))));
        for (found, &s) in found.outer_iter().zip(&squares) {
            for (&found, (factor, curvature)) in found.iter().zip([(3.0, 0.0), (5.0, 1.0 / 3.0)]) {
                let r = (factor * f64::from(s)).sqrt();
                let exact = (1.0 + r + curvature * r * r) * (-r).exp();
                let ulp = f64::from((exact as f32).next_up() - exact as f32);
                let bound = if (exact as f32).is_normal() { 4.0 * ulp } else { f32::MIN_POSITIVE.into() };
                assert!((f64::from(found) - exact).abs() <= bound, "at {s} on {kind}: {found}, not {exact}");
            }
        }
    }
    let ends = Args::new().i("s", &[f32::INFINITY, f32::MAX, f32::NAN]);
    assert_gives(&both, &ends, &[&[0.0, 0.0, 0.0, 0.0, f64::NAN, f64::NAN]], 0.0);
}

#[test]
fn the_arc_cosine_kernel_has_a_slope_at_one() {
    let (kernel, args) = (sum("Sqrt(1-c*c)+(pi-Acos(c))*c"), Args::new().i("c", &[1.0]));
    assert_gives(&kernel, &args, &[&[PI]], 1e-15);
    assert_gives(&gradient(&kernel, &["c"]), &args.with("e", 1.0), &[&[PI]], 1e-15);
}

#[test]
fn a_nan_in_the_branch_not_taken_reaches_nothing() {
    let (choice, args) = (sum("IfElse(x,Sqrt(x),x*x)"), Args::new().i("x", &[-2.0, 4.0]).with("e", 1.0));
    assert_gives(&gradient(&choice, &["x"]), &args, &[&[-4.0, 0.25]], 1e-15);
    assert_gives(&choice.directional([("x", "e")]).unwrap(), &args, &[&[-4.0, 0.25]], 1e-15);
}

#[test]
fn a_wide_column_that_is_not_taken_may_be_nan() {
    for dim in [12, 40] {
        let (x, mut y) = (Array2::<f32>::ones((19, dim)), Array2::from_elem((70, dim), 2.0));
        let mut is_taken = [1.0; 70];
        for (j, value) in [(3, f32::NAN), (66, f32::INFINITY)] {
            (y[[j, dim / 2]], is_taken[j]) = (value, -1.0);
        }
        let args = Args::new().i("x", &x).j("y", &y).j("t", &is_taken).with("e", 1.0);
        assert_gives(
            &gradient(&sum("IfElse(t,SqDist(x,y),0)"), &["x"]),
            &args,
            &[&vec![-136.0; 19 * dim]],
            0.0,
        );
        let by_scale = gradient(&sum("IfElse(t,Elem(x,0)*y,0)"), &["x"]);
        let row = Vec::from_iter((0..dim).map(|k| if k == 0 { 136.0 * dim as f64 } else { 0.0 }));
        assert_gives(&by_scale, &args, &[&row.repeat(19)], 0.0);
    }
}

#[test]
fn slices_leave_out_only_what_none_of_them_has() {
    let args = Args::new().i("x", &[-1.0]).j("y", &[2.0]).with("e", 1.0);
    for (parts, slices) in [("x*y,Concat(Sqrt(x*y),x*y)", [0, 2]), ("x*y,Concat(x*y,Log(x*y))", [0, 1])] {
        let [first, second] = slices.map(|k| format!("Elem(Exp(0*x)*Concat({parts}),{k})"));
        assert_gives(&gradient(&sum(&format!("{first}+{second}")), &["x"]), &args, &[&[4.0]], 0.0);
    }
    let (x, mut y) = (Array2::<f32>::ones((3, 20)), Array2::ones((5, 20)));
    y.column_mut(0).fill(f32::NAN);
    let args = Args::new().i("x", &x).j("y", &y).i("s", &[2.0; 3]).with("e", 1.0);
    assert_gives(&gradient(&sum("Extract(s*(x+y),1,19)"), &["s"]), &args, &[&[190.0; 3]], 0.0);
}

#[test]
fn a_broadcast_complex_operand_gets_the_summed_gradient() {
    let (x, y, e) = (array![[1.0, 1.0]], array![[1.0, 2.0, 3.0, 4.0]], array![[1.0, 0.0, 1.0, 0.0]]);
    let args = Args::new().i("x", &x).j("y", &y).with("e", &e);
    assert_gives(&gradient(&sum("ComplexMult(x,y)"), &["x"]), &args, &[&[4.0, -6.0]], 0.0);
}

#[test]
fn an_extreme_has_the_derivative_of_the_selected_term() {
    let args = Args::new().i("x", &[0.0]).j("y", &[2.0, -1.0]);
    let (least, most) = (reduce(Reduce::Min, "SqDist(x,y)"), reduce(Reduce::Max, "SqDist(x,y)"));
    assert_gives(&least, &args, &[&[1.0]], 0.0);
    let args = args.with("e", 1.0);
    assert_gives(&gradient(&least, &["x", "y"]), &args, &[&[2.0], &[0.0, -2.0]], 0.0);
    assert_gives(&gradient(&most, &["x", "y"]), &args, &[&[-4.0], &[4.0, 0.0]], 0.0);
    assert_gives(&gradient(&reduce(Reduce::ArgMin, "SqDist(x,y)"), &["y"]), &args, &[&[0.0, 0.0]], 0.0);
}

#[test]
fn a_gradient_is_right_on_both_sides_of_every_size_switch() {
    let backward = gradient(&sum("Exp(-SqDist(x,y))*b"), &["x", "b"]);
    let sizes = [1, 15, 17, 31, 33, 63, 65, 100, 127, 129, 191, 193, 255, 257, 500, 1023, 1025, 2049];
    for (n, m) in sizes.into_iter().flat_map(|size| [(size, 3), (3, size), (size, size.min(300))]) {
        let (x, y, b, e) = (random((n, 2), 1), random((m, 2), 2), random((m, 1), 3), random((n, 1), 4));
        let kernel = gaussian(&x, &y);
        let weights = &kernel * &e.dot(&b.t());
        let dx = 2.0 * (weights.dot(&y) - &x * &weights.sum_axis(Axis(1)).insert_axis(Axis(1)));
        let args = Args::new().i("x", &x).j("y", &y).j("b", &b).with("e", &e);
        assert_gives(&backward, &args, &[&flat(&dx), &flat(&kernel.t().dot(&e))], 1e-12);
    }
}

#[test]
fn a_variable_of_the_pair_has_a_gradient_for_each_pair() {
    let (w, b, e) = (random((37, 70), 1), random((70, 2), 2), random((37, 2), 3));
    let (product, args) = (sum("Square(w)*b"), Args::new().ij("w", &w).j("b", &b));
    assert_gives(&product, &args, &[&flat(&w.pow2().dot(&b))], 1e-13);
    let (dw, db) = (2.0 * &w * e.dot(&b.t()), w.pow2().t().dot(&e));
    assert_gives(&gradient(&product, &["w", "b"]), &args.with("e", &e), &[&flat(&dw), &flat(&db)], 1e-13);
}
