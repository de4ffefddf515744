//! Each kind of job that the far field takes, and what it says of those that it does not.

use std::ops::ControlFlow;
use std::sync::OnceLock;

use keopsc::ndarray::{Array, Array2, ArrayD, Axis, s};
use keopsc::solve::{self, Falkon, Kernel, Operator, Ridge, Sinkhorn};
use keopsc::{Args, Device, Engine, EngineKind, ErrorKind, Reduce, Reduction, Target};
use rand::SeedableRng;
use rand::rngs::StdRng;

use super::clouds::{Cloud, Weights};
use super::{check, error, forced};
use crate::support::reductions::{gradient, reduce, sum};
use crate::support::{KINDS, engine, settings};

const GAUSSIAN: &str = "Exp(-SqDist(x,y)*8)*b";

fn uniform(len: usize, dim: usize, seed: u64) -> Array2<f64> {
    Cloud::Uniform.draw((len, dim), &mut StdRng::seed_from_u64(seed))
}

/// What is worth interpolating depends on the width of a CPU's vectors, and these sizes suit up to 256 bits.
fn interpreter() -> [&'static Engine; 2] {
    static ENGINE: OnceLock<Engine> = OnceLock::new();
    let build = || {
        let host = "host".parse::<Target>().unwrap().to_string();
        settings(EngineKind::Interpreter)
            .cpu_target(host.replace("-v4", "-v3").parse().unwrap())
            .build()
            .unwrap()
    };
    [ENGINE.get_or_init(build); 2]
}

#[test]
fn every_engine_interpolates_in_both_types() {
    let (x, y, b) = (uniform(700, 1, 1), uniform(900, 1, 2), uniform(900, 2, 3) - 0.5);
    let singles = [&x, &y, &b].map(|array| array.mapv(|value| value as f32));
    let reductions = (&sum(GAUSSIAN), Some(&sum(&format!("Abs({GAUSSIAN})"))));
    for kind in KINDS {
        let engines = [engine(kind), engine(EngineKind::Interpreter)];
        let single = Args::<f32>::new().i("x", &singles[0]).j("y", &singles[1]).j("b", &singles[2]);
        let double = Args::new().i("x", &x).j("y", &y).j("b", &b);
        for ((report, notes), accuracy) in [
            (check(engines, reductions, &single, 1e-4, ""), 1e-4),
            (check(engines, reductions, &double, 1e-11, ""), 1e-11),
        ] {
            assert!(report.share_visited() < 0.25, "{kind}: {notes}");
            assert!(report.measured_error().is_some_and(|error| error > 0.0 && error < accuracy), "{notes}");
        }
    }
}

#[test]
fn device_arrays_are_taken_and_filled() {
    let (gpu, x, b) = (engine(EngineKind::Cuda), uniform(600, 1, 1), uniform(600, 1, 2));
    let ([on_gpu, weights], mut sums) =
        ([&x, &b].map(|array| gpu.upload(array).unwrap()), gpu.zeros(&[600, 1]).unwrap());
    let args = Args::new().i("x", &on_gpu).j("y", &on_gpu).j("b", &weights);
    let mut plan = gpu.plan(&forced(&sum(GAUSSIAN), 1e-6), &args).unwrap();
    plan.run_into(&args, &mut sums).unwrap();
    let exact = interpreter()[0].run(&sum(GAUSSIAN), &Args::new().i("x", &x).j("y", &x).j("b", &b)).unwrap();
    assert!(error(&sums.to_host().unwrap(), &exact) < 1e-6 && plan.report().share_visited() < 0.25);
}

#[test]
fn reductions_and_their_derivatives_are_interpolated() {
    let (x, y, b, a) = (uniform(4000, 2, 1), uniform(3000, 2, 2), uniform(3000, 2, 3), uniform(4000, 1, 4));
    let g = uniform(3000, 1, 5) * 3.0 + 500.0;
    let log_sum = reduce(Reduce::LogSumExp, "(g-SqDist(x,y))/l+a");
    let softmax = Reduction::weighted(Reduce::SumSoftMaxWeight, "g-SqDist(x,y)/l", "b").unwrap();
    let weighted = Reduction::weighted(Reduce::LogSumExp, "-SqDist(x,y)/l", "b").unwrap();
    let args = Args::new().i("x", &x).i("a", &a).j("y", &y).j("b", &b).j("g", &g).param("l", 0.4);
    for forward in [
        sum("Exp(-SqDist(x,y)/l)*b"),
        sum("a*Rsqrt(l+SqDist(x,y))").over(keopsc::Axis::I),
        log_sum,
        softmax,
        weighted,
    ] {
        let shape = forward.output_shapes(&args).unwrap().remove(0);
        let (e, u) = (uniform(shape[0], shape[1], 6) - 0.3, uniform(4000, 2, 7));
        let first = gradient(&forward, &["x"]);
        for (reduction, args) in [
            (forward.clone(), args.clone()),
            (gradient(&forward, &["x", "y", "l"]), args.clone().with("e", &e)),
            (forward.directional([("x", "u")]).unwrap(), args.clone().with("u", &u)),
            (first.gradient(["x"], "u").unwrap(), args.clone().with("e", &e).with("u", &u)),
        ] {
            let (report, notes) = check(interpreter(), (&reduction, None), &args, 1e-5, "");
            assert!(report.share_visited() < 0.3, "{reduction:?}: {notes}");
        }
    }
}

#[test]
fn formulas_of_every_form_are_interpolated() {
    let (x, y, b, h) = (
        uniform(6000, 2, 1),
        uniform(6000, 2, 2),
        uniform(6000, 40, 3) - 0.4,
        uniform(6000, 1, 4) / 4.0 + 0.3,
    );
    let args = Args::new().i("x", &x).i("n", &y).j("y", &x).j("m", &y).j("b", &b).j("h", &h);
    for formula in [
        "Exp(-SqDist(x,y))*b",
        "Exp(-SqDist(x,y)/(2*h*h))/(h*h)",
        "Exp(x|y)*h",
        "(x|y)*h",
        "Exp(2*(x|y)-SqNorm2(x)-SqNorm2(y))*h",
        "(I()!=J())*(x-y)/SqDist(x,y)*h",
        "IfElse(Abs(I()-J())-0.5,Log(SqDist(x,y)),0)",
        "Exp(-SqDist(x,y))*Square(n|m)",
        "Exp(-SqDist(x,y)-Square((I()-J())/6000))",
        "u = Square(Sin(x-y)); Exp(-Elem(u,0)-Cos(Elem(x,0))*Cos(Elem(y,0))*Elem(u,1))",
        "Exp(-SqDist(x,y)/9-SqDist(n,m)/9)*h",
    ] {
        let sizes = formula.rfind(';').map_or(("", formula), |place| formula.split_at(place + 1));
        let reductions = (&sum(formula), Some(&sum(&format!("{} Abs({})", sizes.0, sizes.1))));
        let (report, notes) = check(interpreter(), reductions, &args, 1e-3, "");
        assert!(report.share_visited() < 0.4, "{formula}: {notes}");
    }
}

#[test]
fn the_tails_of_a_density_keep_their_digits() {
    let rng = &mut StdRng::seed_from_u64(1);
    let (y, b) = (Cloud::Clusters.draw((8000, 2), rng), Weights::HeavyTailed.draw((8000, 1), rng));
    let grid =
        Array2::from_shape_fn((100 * 100, 2), |(row, axis)| [row / 100, row % 100][axis] as f64 / 20.0 - 2.0);
    let (density, args) = (sum("Exp(-SqDist(x,y)*30)*b"), Args::new().i("x", &grid).j("y", &y).j("b", &b));
    let (report, notes) = check(interpreter(), (&density, Some(&density)), &args, 1e-4, "");
    assert!(report.share_visited() < 0.5, "{notes}");
}

#[test]
fn a_sum_that_cancels_is_tightened_or_summed_exactly() {
    let x = Array::linspace(0.0, 1.0, 4001);
    for period in [4000.0, 200.0, 50.0] {
        // The kernel all but removes these waves, so the result is far below its terms.
        let b = Array::from_shape_fn(4001, |j| {
            (std::f64::consts::TAU * j as f64 * 8.0 / period).sin()
                * (-40.0 * (j as f64 / 4000.0 - 0.5).powi(2)).exp()
        });
        check(interpreter(), (&sum(GAUSSIAN), None), &Args::new().i("x", &x).j("y", &x).j("b", &b), 1e-3, "");
    }
}

#[test]
fn batches_broadcast_and_share_gradients() {
    let x = uniform(3 * 900, 1, 1).into_shape_with_order((3, 1, 900, 1)).unwrap();
    let (y, b) = (uniform(800, 1, 2), uniform(2 * 800, 1, 3).into_shape_with_order((2, 800, 1)).unwrap());
    let args = Args::new().i("x", &x).j("y", &y).j("b", &b);
    for (reduction, args) in
        [(sum(GAUSSIAN), args.clone()), (gradient(&sum(GAUSSIAN), &["y", "b"]), args.with("e", 1.0))]
    {
        let (report, notes) = check(interpreter(), (&reduction, None), &args, 1e-7, "");
        assert!(report.share_visited() < 0.25, "{notes}");
    }
}

#[test]
fn lists_are_kept_for_the_same_points_and_no_others() {
    let (mut x, b) = (uniform(3000, 2, 1), uniform(3000, 1, 2));
    let (engine, reduction) = (Engine::new(Device::Interpreter).unwrap(), sum("b/(l+SqDist(x,y))"));
    let was_kept = |x: &Array2<f64>, b: &Array2<f64>, l: f64| {
        let args = Args::new().i("x", x).j("y", x).j("b", b).param("l", l);
        check([&engine; 2], (&reduction, Some(&reduction)), &args, 1e-4, "").1.contains("kept lists")
    };
    assert_eq!(
        [was_kept(&x, &b, 0.1), was_kept(&x, &b.powi(2), 0.1), was_kept(&x, &b, 0.01)],
        [false, true, false]
    );
    x.swap([5, 0], [2000, 0]);
    assert_eq!([was_kept(&x, &b, 0.01), was_kept(&x, &b, 0.01)], [false, true]);
}

#[test]
fn the_threads_change_no_bit() {
    let (x, b) = (Cloud::Clusters.draw((9000, 2), &mut StdRng::seed_from_u64(1)), uniform(9000, 1, 2) - 0.5);
    let (reduction, args) =
        (forced(&sum("b*Rsqrt(SqDist(x,y))"), 1e-4), Args::new().i("x", &x).j("y", &x).j("b", &b));
    let run = |threads| {
        Engine::builder()
            .device(Device::Interpreter)
            .threads(threads)
            .build()
            .unwrap()
            .run(&reduction, &args)
            .unwrap()
    };
    assert_eq!(run(1), run(5));
}

#[test]
fn explain_says_why_a_job_is_not_interpolated() {
    let (x, wide, mut odd) = (uniform(500, 2, 1), uniform(500, 5, 2), uniform(500, 2, 3));
    odd[[7, 1]] = f64::NAN;
    let (args, gaussian) = (|x, y| Args::new().i("x", x).j("y", y), sum("Exp(-SqDist(x,y))"));
    for (reduction, args, reason) in [
        (forced(&gaussian, 1e-3), args(&wide, &wide), "5 axes"),
        (forced(&gaussian, 1e-3), args(&x, &odd), "not finite"),
        (forced(&gaussian, 1e-3), args(&x, &x).blocks(&[[500, 500]]), "blocks"),
        (forced(&reduce(Reduce::Min, "SqDist(x,y)"), 1e-3), args(&x, &x), "only sums"),
        (gaussian.clone().accuracy(1e-3).unwrap(), args(&x, &x), "too small"),
    ] {
        let mut plan = interpreter()[0].plan(&reduction, &args).unwrap();
        plan.forecast(&args).unwrap();
        assert!(plan.explain().contains(reason), "{}", plan.explain());
        let found = plan.run(&args).unwrap().remove(0).into_values().unwrap();
        assert!(
            error(&found, &interpreter()[0].run(&reduction.accuracy(0.0).unwrap(), &args).unwrap()) < 1e-12
        );
    }
}

#[test]
fn explain_says_what_an_accuracy_would_gain_where_a_tolerance_does_not() {
    let x = uniform(40_000, 2, 1);
    let args = Args::new().i("x", &x).j("y", &x);
    let mut plan = interpreter()[0].plan(&sum("Exp(-SqDist(x,y))").tolerance(1e-4).unwrap(), &args).unwrap();
    plan.forecast(&args).unwrap();
    assert!(plan.explain().contains("an accuracy of 1e-4 would visit"), "{}", plan.explain());
}

#[test]
fn an_accuracy_out_of_reach_is_refused() {
    for accuracy in [-1e-3, 1.0, f64::NAN, f64::INFINITY] {
        assert!(sum("x*y").accuracy(accuracy).unwrap_err().to_string().contains("accuracy must be"));
    }
    let refusal = sum("x*y")
        .accuracy(1e-8)
        .unwrap()
        .run(&Args::<f32>::new().i("x", &[1.0]).j("y", &[2.0]))
        .unwrap_err();
    assert!(refusal.to_string().contains("f32 cannot reach an accuracy of 1e-8"), "{refusal}");
}

#[test]
fn a_run_can_be_cancelled_and_run_again() {
    let (x, b) = (uniform(3000, 2, 1), uniform(3000, 1, 2));
    let args = Args::new().i("x", &x).j("y", &x).j("b", &b);
    let mut plan = interpreter()[0].plan(&forced(&sum(GAUSSIAN), 1e-4), &args).unwrap();
    plan.on_progress(
        |progress| if progress.done() > 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) },
    );
    assert_eq!(plan.run(&args).unwrap_err().kind(), ErrorKind::Cancelled);
    plan.on_progress(|_| ControlFlow::Continue(()));
    let found = plan.run(&args).unwrap().remove(0).into_values().unwrap();
    assert!(error(&found, &interpreter()[0].run(&sum(GAUSSIAN), &args).unwrap()) < 1e-4);
}

#[test]
fn the_solvers_take_an_accuracy() {
    let (engine, kernel, x) = (interpreter()[0], Kernel::gaussian(0.2), uniform(9000, 1, 1));
    let (y, all) = ((&x * 9.0).sin(), 9000 * 9000);
    let close = |found: Array2<f64>, exact: Array2<f64>, most: f64| {
        let error = error(&ArrayD::from(found.into_dyn()), &exact.into_dyn());
        assert!(error < most, "the error is {error:e}");
    };
    let mut operator = Operator::with_accuracy(engine, &kernel, &x, &x, 1, 1e-8).unwrap();
    close(
        operator.apply_normal(&y).unwrap(),
        Operator::new(engine, &kernel, &x, &x, 1).unwrap().apply_normal(&y).unwrap(),
        1e-7,
    );
    assert!(operator.costs().pairs_evaluated() < all / 10, "{operator:?}");

    let some = x.slice(s![..200, ..]);
    let mut ridge =
        Ridge::new(kernel.clone()).rank(20).tolerance(1e-6).accuracy(1e-9).plan(engine, &x, &y).unwrap();
    close(ridge.fit(1e-2).unwrap().0.predict(engine, some).unwrap(), y.slice(s![..200, ..]).to_owned(), 1e-2);
    assert!(ridge.costs().pairs_evaluated() < all, "{ridge:?}");

    let (many, weights) = (uniform(200_000, 1, 2), uniform(200_000, 1, 3));
    let targets = (&many * 9.0).sin();
    let fit = |accuracy| {
        let falkon = Falkon::new(Kernel::gaussian(0.02)).centers(1500).max_iterations(1).accuracy(accuracy);
        let mut plan = falkon
            .plan_weighted(
                engine,
                many.slice(s![..40_000, ..]),
                targets.slice(s![..40_000, ..]),
                weights.slice(s![..40_000, ..]),
            )
            .unwrap();
        (plan.fit(1e-3).unwrap().0.predict(engine, some).unwrap(), plan.costs().pairs_evaluated())
    };
    let (found, exact) = (fit(1e-8), fit(0.0));
    assert!(found.1 < exact.1 / 3, "{} of {} pairs", found.1, exact.1);
    close(found.0, exact.0, 1e-5);

    let clouds = [x.slice(s![..6000, ..]).to_owned(), x.slice(s![..6000, ..]).powi(2)];
    let [found, exact] = [1e-7, 0.0].map(|accuracy| {
        let (x, y) = (solve::Cloud::new(&clouds[0]), solve::Cloud::new(&clouds[1]));
        let mut plan = Sinkhorn::new(0.6)
            .scaling(0.5)
            .gradients([true, false])
            .accuracy(accuracy)
            .plan(engine, &x, &y)
            .unwrap();
        (plan.run(&x, &y).unwrap().point_gradients()[0].unwrap().to_owned(), plan.costs().pairs_evaluated())
    });
    assert!(found.1 < exact.1 / 5 && found.0.len_of(Axis(0)) == 6000, "{} of {} pairs", found.1, exact.1);
    close(found.0, exact.0, 1e-5);
}
