//! Digits that are lost to expansions, fast functions, long sums and narrow constants.

use std::f64::consts::{PI, SQRT_2};

use keopsc::ndarray::{Array1, Array2, Axis, array, aview1};
use keopsc::{Args, EngineKind, Float, Reduce, Reduction, SumScheme};

use crate::support::arrays::{flat, random};
use crate::support::reductions::{reduce, sum};
use crate::support::{KINDS, assert_close, assert_gives, is_full, run};

#[test]
fn distances_keep_their_digits_far_from_the_origin() {
    // The same points with more coordinates: a wide distance may be computed another way.
    for dim in [1, 200] {
        let (x, mut y) = (Array2::from_elem((1, dim), 500f32), Array2::from_elem((2, dim), 500f32));
        y.column_mut(0).assign(&aview1(&[500.0 + 1.0 / 64.0, 501.0]));
        assert_gives(&sum("Exp(-SqDist(x,y)/2)"), &Args::new().i("x", &x).j("y", &y), &[&[1.6064086]], 3e-7);
    }
}

#[test]
fn the_distance_between_equal_huge_points_is_zero() {
    for dim in [1, 200] {
        let x = Array2::from_elem((1, dim), 1e20f32);
        assert_gives(&sum("SqDist(x,y)"), &Args::new().i("x", &x).j("y", &x), &[&[0.0]], 0.0);
    }
}

#[test]
fn the_sine_of_a_large_angle_is_accurate() {
    let args = Args::new().i("x", &[1000f32]).j("y", &[100.0]);
    assert_gives(&sum("Sin(x*y)"), &args, &[&[1e5f64.sin()]], 5e-7);
}

/// These arguments magnify the error of the exponential most. The values are the nearest to the exact ones.
#[test]
fn functions_that_round_an_exponential_again_are_within_four_ulp() {
    let singles: [(_, f32, f32); 2] =
        [("Sigmoid(x)", -16.670252, 5.757071e-08), ("Matern52(x)", 0.005768619, 0.9952245)];
    let doubles: [(_, f64, f64); 4] = [
        ("Sigmoid(x)", -36.746019593173166, 1.1000348869731798e-16),
        ("Softplus(x)", -0.5782769962197065, 0.44523945332637255),
        ("Matern32(x)", 2.4748949832002682, 0.24419041614887568),
        ("Matern52(x)", 0.03195742844623589, 0.974231760830898),
    ];
    for kind in KINDS {
        for (formula, x, nearest) in singles {
            let found = run(kind, &sum(formula), &Args::new().i("x", &[x]))[[0, 0]];
            assert!(found.to_bits().abs_diff(nearest.to_bits()) < 4, "{formula} on {kind}: {found:e}");
        }
        for (formula, x, nearest) in doubles {
            let found = run(kind, &sum(formula), &Args::new().i("x", &[x]))[[0, 0]];
            assert!(found.to_bits().abs_diff(nearest.to_bits()) < 4, "{formula} on {kind}: {found:e}");
        }
    }
}

#[test]
fn equal_products_cancel_exactly_wherever_the_sign_is() {
    let args = Args::new().i("a", &[0.1f32]).i("c", &[0.1]).j("b", &[0.7]).j("d", &[0.7]);
    let differences = sum("Concat(a*b-c*d,Concat(a*d+Minus(c*b),Minus((a+b)*d)+(c+d)*b))");
    assert_gives(&differences, &args, &[&[0.0, 0.0, 0.0]], 0.0);
}

#[test]
fn a_long_sum_does_not_drift() {
    let term = aview1(&[0.1f32]);
    for kind in KINDS {
        // The stand-in takes ten seconds over them all. A single accumulator is already 4% off at 2^22.
        let terms = if kind == EngineKind::Cuda && !is_full() { 1 << 22 } else { 1 << 25 };
        let args = Args::new().i("x", &[1.0]).j("y", term.broadcast(terms).unwrap());
        assert_close(
            &run(kind, &sum("x*y"), &args),
            &array![[f64::from(term[0]) * terms as f64]],
            3e-6,
            kind,
        );
    }
}

#[test]
fn a_long_wide_sum_does_not_drift_and_keeps_its_infinities() {
    let terms = 1 << 21;
    let mut x = Array2::<f32>::ones((9, 1));
    (x[[1, 0]], x[[2, 0]]) = (f32::INFINITY, -f32::MAX);
    let y = Array1::from_shape_fn(17, |k| 0.1 + k as f32 / 70.0);
    let args = Args::new().i("x", &x).j("y", y.broadcast((terms, 17)).unwrap());
    let expected = (&x.mapv(f64::from) * &y.mapv(f64::from) * terms as f64).mapv(|sum| f64::from(sum as f32));
    // Compiled CPU code has its own way with wide sums.
    let kind = EngineKind::Native;
    assert_close(&run(kind, &sum("x*y"), &args), &expected, 3e-6, kind);
}

#[test]
fn a_wide_softmax_follows_scores_that_rise_through_many_tiles() {
    let x = Array2::from_shape_fn((27, 1), |(i, _)| (i as f64 - 6.0) / 4.0);
    let (y, b) = (Array2::from_shape_fn((300, 1), |(j, _)| j as f64), random((300, 18), 1));
    let scores = x.dot(&y.t());
    let powers =
        (&scores - scores.fold_axis(Axis(1), 0.0, |top, &score| score.max(*top)).insert_axis(Axis(1))).exp();
    let expected = powers.dot(&b) / powers.sum_axis(Axis(1)).insert_axis(Axis(1));
    let [x, y, b] = [x, y, b].map(|array| array.mapv(|value| value as f32));
    let softmax = Reduction::weighted(Reduce::SumSoftMaxWeight, "x*y", "b").unwrap();
    assert_gives(&softmax, &Args::new().i("x", &x).j("y", &y).j("b", &b), &[&flat(&expected)], 2e-6);
}

#[test]
fn constants_and_functions_have_double_precision() {
    let cases = [
        ("IntInv(3)", 1.0 / 3.0),
        ("RatCst(2,7)", 2.0 / 7.0),
        ("IntCst(16777217)", 16777217.0),
        ("0.1*x", 0.2),
        ("x/3", 2.0 / 3.0),
        ("pi", PI),
        ("Powf(2,0.5)", SQRT_2),
        ("Powf(x,0.3)", 2f64.powf(0.3)),
        ("Rsqrt(x)", SQRT_2 / 2.0),
        ("Exp(x)", 2f64.exp()),
        ("Log(x)", 2f64.ln()),
        ("Sin(x)", 2f64.sin()),
        ("Cos(x)", 2f64.cos()),
        ("Tan(x)", 2f64.tan()),
        ("Asin(x/3)", (2f64 / 3.0).asin()),
        ("Acos(x/3)", (2f64 / 3.0).acos()),
        ("Atan2(x,3)", 2f64.atan2(3.0)),
        ("Tanh(x)", 2f64.tanh()),
        ("Sinh(x)", 2f64.sinh()),
        ("Cosh(x)", 2f64.cosh()),
        ("Erf(x)", libm::erf(2.0)),
        ("Log1p(x*1e-12)", 2e-12f64.ln_1p()),
        ("Expm1(x*1e-12)", 2e-12f64.exp_m1()),
        ("Sigmoid(x)", 1.0 / (1.0 + (-2f64).exp())),
        ("Softplus(x)", 2f64.exp().ln_1p()),
    ];
    let all = cases.iter().fold("x".to_owned(), |all, (formula, _)| format!("Concat({all},{formula})"));
    for kind in KINDS {
        let values = run(kind, &sum(&all), &Args::new().i("x", &[2.0]));
        for (found, (formula, exact)) in values.iter().skip(1).zip(cases) {
            assert!((found / exact - 1.0).abs() <= 4.0 * f64::EPSILON, "{formula} on {kind} is {found}");
        }
    }
}

/// One term of 1 comes first, and each of the others is too small to change it in f32.
fn check_scheme(scheme: SumScheme, tolerance: f64) {
    let mut y: Array1<f32> = random(5000, 1).mapv(|noise| noise as f32 / 8.0 - 17.0);
    y[0] = 0.0;
    let b = random(5000, 2).mapv(|noise| noise as f32 / 8.0 + 1.0);
    let terms = y.mapv(f64::from).exp();
    let (total, weighted) = (terms.sum(), terms.dot(&b.mapv(f64::from)));
    let with_weight = |reduce| Reduction::weighted(reduce, "x+y", "b").unwrap();
    let args = Args::new().i("x", &[0.0]).j("y", &y).j("b", &b);
    for (reduction, expected) in [
        (sum("Exp(x+y)*b"), &[weighted][..]),
        (reduce(Reduce::LogSumExp, "x+y"), &[total.ln()]),
        (with_weight(Reduce::LogSumExp), &[weighted.ln()]),
        (with_weight(Reduce::SumSoftMaxWeight), &[weighted / total]),
        (with_weight(Reduce::MaxSumShiftExp), &[0.0, weighted]),
    ] {
        // The sums are near 1, so the error of a logarithm is absolute.
        let tolerance = tolerance / expected[expected.len() - 1].abs();
        assert_gives(&reduction.sum_scheme(scheme), &args, &[expected], tolerance);
    }
}

#[test]
fn block_sums_lose_at_most_a_block_of_small_terms() {
    check_scheme(SumScheme::Block, 2e-5);
}

#[test]
fn kahan_sums_lose_no_small_term() {
    check_scheme(SumScheme::Kahan, 2.5e-7);
}

#[test]
fn double_accumulators_lose_no_small_term() {
    check_scheme(SumScheme::F64, 2.5e-7);
}

#[test]
fn every_scheme_keeps_an_infinite_sum() {
    let mut y = vec![1f32; 700];
    y[3] = f32::INFINITY;
    for scheme in [SumScheme::Block, SumScheme::Kahan, SumScheme::F64] {
        let args = Args::new().i("x", &[1.0, -1.0]).j("y", &y);
        assert_gives(&sum("x*y").sum_scheme(scheme), &args, &[&[f64::INFINITY, f64::NEG_INFINITY]], 0.0);
    }
}

/// Neighbouring rows have very different shifts, and the terms of a row are exact.
fn check_shifts<T: Float>(tolerance: f64) {
    let sizes = (0..62).map(|power| 2f64.powi(power * 5 % 62) * if power % 3 == 0 { -1.375 } else { 1.625 });
    let x = Array1::from_iter(sizes.chain([f64::INFINITY, 3.0, f64::NEG_INFINITY, f64::NAN, 0.0]))
        .mapv(T::from_f64);
    let y = Array1::from_shape_fn(203, |j| T::from_f64((j * 7 % 16 + j / 30) as f64 / 2.0));
    let b = random(203, 1).mapv(|noise| T::from_f64(noise + 2.0));
    let (log_sum, mean) = (
        reduce(Reduce::LogSumExp, "x+y"),
        Reduction::weighted(Reduce::SumSoftMaxWeight, "x+y", "b").unwrap(),
    );
    for kind in KINDS {
        let args = Args::new().i("x", &x).j("y", &y);
        let (log_sums, means) = (run(kind, &log_sum, &args), run(kind, &mean, &args.j("b", &b)));
        for ((x, found_log), found_mean) in x.iter().map(|x| x.to_f64()).zip(log_sums).zip(means) {
            let terms = y.mapv(|y| T::from_f64(x + y.to_f64()).to_f64());
            let top = terms.fold(x, |top, &term| top.max(term));
            let (powers, found_log) = ((terms - top).exp(), found_log.to_f64());
            if !x.is_finite() {
                assert!(
                    found_log == x || x.is_nan() && found_log.is_nan(),
                    "{x} on {kind} gives {found_log}"
                );
                continue;
            }
            let expected = [top + powers.sum().ln(), powers.dot(&b.mapv(T::to_f64)) / powers.sum()];
            for (found, expected) in [found_log, found_mean.to_f64()].into_iter().zip(expected) {
                assert!(
                    (found / expected - 1.0).abs() <= tolerance,
                    "{x} on {kind}: {found}, not {expected}"
                );
            }
        }
    }
}

#[test]
fn a_log_sum_is_as_accurate_at_a_shift_of_any_size() {
    check_shifts::<f32>(1e-6);
    check_shifts::<f64>(2e-15);
}
