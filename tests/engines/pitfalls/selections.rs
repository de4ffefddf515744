//! Derivatives of the K least terms, where the list is long enough to be searched.

use keopsc::ndarray::{Array2, Array3, ArrayD, Axis};
use keopsc::{Args, Dtype, Float, Reduce};

use crate::support::arrays::{flat, random};
use crate::support::reductions::{gradient, reduce};
use crate::support::{assert_gives, is_full};

/// Checks first and second derivatives of the K least x·y², component by component, against loops over sorted lists.
fn check<T: Float>([n, m, dim, k]: [usize; 4], tolerance: f64) {
    // Coarse values are exact in either precision, and tie often.
    let coarse =
        |rows, columns, seed| random((rows, columns), seed).mapv(|value| (value * 16.0).round() / 8.0);
    let (x, y, u, v) = (coarse(n, dim, 1), coarse(m, dim, 2), coarse(n, dim, 3), coarse(m, dim, 4));
    let e = coarse(n, k * dim, 5).into_shape_with_order((n, k, dim)).unwrap();
    let [mut dx, mut ddx] = [(); 2].map(|()| Array2::<f64>::zeros((n, dim)));
    let [mut dy, mut ddy] = [(); 2].map(|()| Array2::<f64>::zeros((m, dim)));
    let mut tangent = Array3::<f64>::zeros((n, k, dim));
    for ((i, c), &x) in x.indexed_iter() {
        let mut order = Vec::from_iter(0..m);
        order.sort_by(|&a, &b| (x * y[[a, c]].powi(2)).partial_cmp(&(x * y[[b, c]].powi(2))).unwrap());
        for (rank, &j) in order.iter().take(k).enumerate() {
            let (y, u, v, e) = (y[[j, c]], u[[i, c]], v[[j, c]], e[[i, rank, c]]);
            dx[[i, c]] += e * y * y;
            dy[[j, c]] += e * 2.0 * x * y;
            ddx[[i, c]] += e * 2.0 * y * v;
            ddy[[j, c]] += e * 2.0 * (y * u + x * v);
            tangent[[i, rank, c]] = y * y * u + 2.0 * x * y * v;
        }
    }
    let e: ArrayD<f64> = if dim == 1 { e.remove_axis(Axis(2)).into_dyn() } else { e.into_dyn() };
    let [x, y, u, v] = [x, y, u, v].map(|array| array.mapv(T::from_f64));
    let e = e.mapv(T::from_f64);
    let least = reduce(Reduce::KMin(k), "x*Square(y)");
    let (backward, args) = (gradient(&least, &["x", "y"]), Args::new().i("x", &x).j("y", &y));
    let forward = least.directional([("x", "u"), ("y", "v")]).unwrap();
    let (dx, dy, ddx, ddy, tangent) = (flat(&dx), flat(&dy), flat(&ddx), flat(&ddy), flat(&tangent));
    assert_gives(&backward, &args.clone().with("e", &e), &[&dx, &dy], tolerance);
    let args = args.with("u", &u).with("v", &v);
    assert_gives(&forward, &args, &[&tangent], tolerance);
    let args = args.with("e", &e);
    let twice = backward.gradient_of_all(["x", "y", "e"], ["u", "v"]).unwrap();
    assert_gives(&twice, &args, &[&ddx, &ddy, &tangent], tolerance);
    if is_full() {
        assert_gives(&gradient(&forward, &["x", "y", "u", "v"]), &args, &[&ddx, &ddy, &dx, &dy], tolerance);
        let along = backward.directional([("x", "u"), ("y", "v")]).unwrap();
        assert_gives(&along, &args, &[&ddx, &ddy], tolerance);
    }
}

#[test]
fn a_long_list_has_first_and_second_derivatives() {
    check::<f32>([21, 70, 2, 37], 1e-6);
    if is_full() {
        check::<f64>([40, 300, 1, 64], 1e-14);
        check::<f32>([5, 50, 19, 33], 1e-6);
        check::<f32>([21, 70, 2, 32], 1e-6);
    }
}

#[test]
fn a_list_that_is_longer_than_the_row_has_no_derivative_in_its_empty_entries() {
    check::<f32>([3, 20, 2, 37], 1e-6);
}

#[test]
fn a_selected_pair_costs_the_logarithm_of_k() {
    for target in ["sm_90", "x86-64-v3"] {
        let [short, long] = [100, 10000].map(|k| {
            let least = reduce(Reduce::KMin(k), "SqDist(x,y)").declare(["x=Vi(3)", "y=Vj(3)"]).unwrap();
            let both = gradient(&least.directional([("x", "u")]).unwrap(), &["y"]);
            let all = [gradient(&least, &["x", "y"]), least.directional([("x", "u")]).unwrap(), both];
            let text = all.map(|one| one.explain(target.parse().unwrap(), Dtype::F32).unwrap()).concat();
            let counts =
                text.lines().filter_map(|line| line.trim().strip_prefix("about ")?.split(' ').next());
            counts.map(|count| count.parse::<usize>().unwrap()).sum::<usize>()
        });
        assert!(short < long && long < 2 * short, "{target}: {short} operations become {long}");
    }
}
