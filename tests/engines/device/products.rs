//! Both products on tensor cores: wide sums, their gradients, and the precision that may be asked for.

use keopsc::diagnostics::Variant;
use keopsc::ndarray::{Array2, ArrayD, Axis, s};
use keopsc::{Args, Precision, Reduce, Reduction};

use super::{on_cpu, rounded};
use crate::support::arrays::random;
use crate::support::reductions::{gradient, sum};
use crate::support::{difference, gpu_with, is_full, largest, widened};

const GAUSSIAN: &str = "Exp(-SqDist(x,y)/16)*b";

fn attention() -> Reduction {
    Reduction::weighted(Reduce::SumSoftMaxWeight, "(x|y)/8", "b").unwrap()
}

/// The results in single precision on the GPU, each with the true one. The arrays are x, y, b and the cotangent.
fn run(reduction: &Reduction, arrays: &[&Array2<f64>], variant: Variant) -> Vec<(ArrayD<f64>, ArrayD<f64>)> {
    fn bind<'a, T: keopsc::Float>(arrays: &[&'a ArrayD<T>]) -> Args<'a, T> {
        let args = Args::new().i("x", arrays[0]).j("y", arrays[1]).j("b", arrays[2]);
        arrays.get(3).map_or(args.clone(), |&e| args.with("e", e))
    }
    let both: Vec<_> = arrays.iter().map(|array| rounded(array)).collect();
    let args = bind(&Vec::from_iter(both.iter().map(|array| &array.0)));
    let mut plan = gpu_with(variant).plan(reduction, &args).unwrap();
    assert!(
        plan.lacks_tensor_cores() || plan.explain().contains("wide sums there too"),
        "{}",
        plan.explain()
    );
    let expected = on_cpu(reduction, &bind(&Vec::from_iter(both.iter().map(|array| &array.1))));
    plan.run(&args).unwrap().iter().map(widened).zip(expected).collect()
}

/// Each row must be right beside its own largest entry.
#[track_caller]
fn assert_rows_close(results: &[(ArrayD<f64>, ArrayD<f64>)], tolerance: f64, context: &str) {
    for (number, (found, expected)) in results.iter().enumerate() {
        for (row, (found, expected)) in found.axis_iter(Axis(0)).zip(expected.axis_iter(Axis(0))).enumerate()
        {
            let problem = difference(&found, &expected, tolerance * largest(&expected));
            assert_eq!(problem, None, "{context}: row {row} of output {number}");
        }
    }
}

/// The columns fill both buffers, and leave a last group that is not whole.
#[test]
fn wide_sums_and_their_gradients_keep_single_precision() {
    let all = [
        (64, 64, Variant::Tall),
        (3, 17, Variant::Short),
        (128, 128, Variant::Short),
        (40, 56, Variant::Tall),
    ];
    for &(dim, width, variant) in &all[..if is_full() { 4 } else { 2 }] {
        let (x, y, b, e) =
            (random((37, dim), 1), random((111, dim), 2), random((111, width), 3), random((37, width), 4));
        for forward in [attention(), sum(GAUSSIAN)] {
            let context = format!("{forward:?} of {dim} and {width}");
            assert_rows_close(&run(&forward, &[&x, &y, &b], variant), 3e-6, &context);
            assert_rows_close(
                &run(&gradient(&forward, &["x", "y", "b"]), &[&x, &y, &b, &e], variant),
                1e-5,
                &context,
            );
        }
    }
}

#[test]
fn a_gradient_of_distances_is_right_far_from_the_origin_and_within_tight_clusters() {
    let (b, e) = (random((90, 1), 3).abs(), Array2::ones((20, 1)));
    for (offset, apart, spread) in [(1000.0, 0.0, 0.3), (0.0, 50.0, 0.01), (300.0, 20.0, 0.2)] {
        let cloud = |n, seed| {
            let centres =
                Array2::from_shape_fn((n, 128), |(point, k)| offset + apart * ((point % 3 + k) % 3) as f64);
            centres + random((n, 128), seed) * spread
        };
        let results =
            run(&gradient(&sum(GAUSSIAN), &["x"]), &[&cloud(20, 1), &cloud(90, 2), &b, &e], Variant::Short);
        assert_rows_close(&results, 1e-5, &format!("{offset}, {apart}, {spread}"));
    }
}

#[test]
fn values_that_are_not_finite_reach_only_their_own_sums() {
    let (mut x, y, mut b) = (random((19, 3), 1), random((70, 3), 2), random((70, 17), 3));
    (b[[5, 2]], b[[40, 3]], b[[69, 16]], b[[7, 9]], x[[4, 0]]) =
        (f64::INFINITY, f64::NAN, -f64::INFINITY, 3e38, f64::NAN);
    for forward in [attention(), sum(GAUSSIAN)] {
        let results = run(&forward, &[&x, &y, &b], Variant::Short);
        let others = |array: &ArrayD<f64>| array.slice(s![.., 10..]).to_owned().into_dyn();
        assert_rows_close(&results, 3e-6, "all");
        assert_rows_close(&[(others(&results[0].0), others(&results[0].1))], 1e-5, "beside the huge one");
    }
}

#[test]
fn a_softmax_follows_exponents_that_keep_rising() {
    let (x, b) = (random((19, 3), 1) * 8.0, random((200, 17), 3));
    let y = Array2::from_shape_fn((200, 3), |(j, k)| if k == 0 { j as f64 } else { 0.0 });
    assert_rows_close(&run(&attention(), &[&x, &y, &b], Variant::Short), 3e-5, "rising");
}

#[test]
fn a_lower_precision_errs_by_its_own_bits() {
    let (x, y, b) = (random((37, 64), 1), random((111, 64), 2), random((111, 64), 3));
    for (precision, bounds) in [(Precision::Tf32, 1e-5..2e-3), (Precision::Bf16, 5e-4..1e-2)] {
        let [(found, expected)] = &run(&attention().precision(precision), &[&x, &y, &b], Variant::Tall)[..]
        else {
            panic!()
        };
        let error = largest(&(found - expected)) / largest(expected);
        assert!(bounds.contains(&error), "{precision:?}: {error}");
    }
}
