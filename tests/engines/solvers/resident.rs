//! Solvers whose vectors stay on the GPU: their answers, and the bytes that an iteration moves.

use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};

use keopsc::ndarray::{Array2, s};
use keopsc::solve::{
    Cloud, Estimator, Falkon, GaussianProcess, Kernel, Method, Operator, ProcessMethod, Ridge, Sinkhorn,
    Stage, Status, Stop, Storage,
};
use keopsc::{Engine, EngineKind};

use super::{DIM, cpu, data, gaussian, rms, single, solve};
use crate::support::arrays::{random, squared_distances};
use crate::support::{assert_close, counter, engine, settings};

const MOST_BYTES: u64 = 1000;

fn gpu() -> &'static Engine {
    engine(EngineKind::Cuda)
}

fn moved() -> Option<u64> {
    Some(counter("thread_bytes_to_device")? + counter("thread_bytes_to_host")?)
}

/// The bytes that had crossed the bus at each report of progress.
#[derive(Clone, Default)]
struct Bus(Arc<Mutex<Vec<(Status, u64)>>>);

impl Bus {
    fn callback(&self) -> impl Fn(Status) -> ControlFlow<()> + Send + Sync + 'static {
        let (reports, thread) = (self.0.clone(), std::thread::current().id());
        move |status| {
            let bytes = moved().filter(|_| std::thread::current().id() == thread);
            reports.lock().unwrap().extend(bytes.map(|bytes| (status, bytes)));
            ControlFlow::Continue(())
        }
    }

    /// For a solver that reports each iteration. The last also finds the true residual.
    #[track_caller]
    fn check_iterations(&self, count: u64) {
        let reports = std::mem::take(&mut *self.0.lock().unwrap());
        let at = |done| {
            reports.iter().find(|(own, _)| own.stage() == Stage::Iterating && own.done() == done).unwrap().1
        };
        for done in (0..count).filter(|_| moved().is_some()) {
            assert!(
                (1..=MOST_BYTES).contains(&(at(done + 1) - at(done))),
                "{} bytes in iteration {done}",
                at(done + 1) - at(done)
            );
        }
    }

    /// For one whose inner iterations only give a chance to cancel: this many in a row must keep to the limit, and
    /// move the `usual` bytes.
    #[track_caller]
    fn check_inner_iterations(&self, count: usize, usual: u64) {
        let reports = std::mem::take(&mut *self.0.lock().unwrap());
        let steps: Vec<_> =
            reports.windows(2).map(|pair| pair[1].1 - pair[0].1).filter(|&bytes| bytes > 0).collect();
        let is_usual = |steps: &[u64]| steps.iter().filter(|&&bytes| bytes == usual).count() >= count;
        assert!(moved().is_none() || steps.split(|&bytes| bytes > MOST_BYTES).any(is_usual), "{steps:?}");
    }
}

#[test]
fn ridge_iterates_as_the_cpu_does_with_any_preconditioner_and_any_number_of_columns() {
    let (x, bus) = (random((330, DIM), 1), Bus::default());
    for (rank, neighbors, columns) in [(0, 0, 2), (70, 0, 2), (0, 5, 2), (20, 5, 2), (3, 2, 50)] {
        let (x, mut y) = (x.slice(s![..if columns > 2 { 70 } else { 330 }, ..]), random((330, columns), 2));
        y.column_mut(1).mapv_inplace(|value| value * if columns > 2 { 0.0 } else { 1e200 });
        let y = y.slice(s![..x.nrows(), ..]);
        let ridge = Ridge::new(Kernel::gaussian(0.6)).rank(rank).neighbors(neighbors).max_iterations(5);
        let (expected, on_cpu) = ridge.plan(cpu(), x, y).unwrap().fit(0.1).unwrap();
        let (found, outcome) = ridge.on_progress(bus.callback()).plan(gpu(), x, y).unwrap().fit(0.1).unwrap();
        for (found, expected) in
            found.coefficients().columns().into_iter().zip(expected.coefficients().columns())
        {
            assert_close(&found, &expected, 1e-9, rank);
        }
        assert!(
            outcome.stop() == Stop::IterationLimit
                && (outcome.residual() / on_cpu.residual() - 1.0).abs() < 1e-6
        );
        bus.check_iterations(4);
    }
}

#[test]
fn ridge_in_single_precision_goes_on_in_double() {
    let (x, y) = data(120, 2);
    let [x, y] = [&x, &y].map(single);
    let [wide_x, wide_y] = [&x, &y].map(|array| array.mapv(f64::from));
    let expected = solve(&(gaussian(&wide_x, &wide_x, 1.0) + 0.01 * Array2::<f64>::eye(120)), &wide_y);
    let mut plan = Ridge::new(Kernel::gaussian(1.0)).rank(60).tolerance(1e-11).plan(gpu(), &x, &y).unwrap();
    let (model, outcome) = plan.fit(0.01).unwrap();
    assert!(outcome.converged(), "{outcome}");
    assert_close(&model.to_f64().unwrap().coefficients(), &expected, 1e-8, "f32");
}

#[test]
fn minres_takes_over_on_the_gpu() {
    let ((x, y), bus) = (data(40, 2), Bus::default());
    let k = (squared_distances(&x, &x) + 0.01).sqrt() + 0.01 * Array2::<f64>::eye(40);
    let ridge = Ridge::new(Kernel::formula("Sqrt(SqDist(x,y)+0.01)").unwrap()).on_progress(bus.callback());
    let (model, outcome) = ridge.plan(gpu(), &x, &y).unwrap().fit(0.01).unwrap();
    assert!(outcome.converged() && rms(&(k.dot(&model.coefficients()) - &y)) <= 1e-10 * rms(&y), "{outcome}");
    bus.check_inner_iterations(20, 32);
}

#[test]
fn falkon_iterates_as_the_cpu_does_however_its_matrix_is_kept() {
    let (bus, tight) = (Bus::default(), settings(EngineKind::Cuda).memory(700_000).build().unwrap());
    for (kernel, dim, engine, storage) in [
        (Kernel::gaussian(0.5).param("sigma", &[0.4, 0.5, 0.6, 0.7]), DIM, gpu(), Storage::Recomputed),
        (Kernel::gaussian(3.0), 16, gpu(), Storage::Stored),
        (Kernel::gaussian(3.0), 16, &tight, Storage::Recomputed),
        (Kernel::linear(), 40, gpu(), Storage::Reassociated),
    ] {
        // The tight budget takes several panels, and the last is short.
        let len = if std::ptr::eq(engine, &tight) { 1101 } else { 601 };
        let (x, y, weights) = (random((len, dim), 1), random((len, 2), 2), random(len, 3).abs());
        // One centre is there twice.
        let falkon = Falkon::new(kernel).center_rows((0..70).chain([3])).max_iterations(4);
        let (expected, _) = falkon.plan_weighted(cpu(), &x, &y, &weights).unwrap().fit(1e-4).unwrap();
        let mut plan = falkon.on_progress(bus.callback()).plan_weighted(engine, &x, &y, &weights).unwrap();
        assert_eq!(plan.storage(), storage);
        let found = plan.fit(1e-4).unwrap().0.predict(cpu(), &x).unwrap();
        assert_close(&found, &expected.predict(cpu(), &x).unwrap(), 1e-8, storage);
        assert!(plan.costs().peak_bytes() <= plan.costs().planned_bytes());
        bus.check_iterations(4);
    }
}

#[test]
fn points_that_do_not_fit_stream_through_two_fused_passes() {
    let ((x, y), weights) = (data(4001, 2), random(4001, 3).abs());
    let falkon = Falkon::new(Kernel::gaussian(0.7)).centers(10).max_iterations(2);
    let fit = |engine: &Engine| {
        let mut plan = falkon.plan_weighted(engine, &x, &y, &weights).unwrap();
        (plan.fit(1e-3).unwrap().0.coefficients().to_owned(), plan.storage(), plan.costs().engine())
    };
    let (found, storage, kind) = fit(&settings(EngineKind::Cuda).memory(120_000).build().unwrap());
    assert_eq!((storage, kind), (Storage::Recomputed, EngineKind::Cuda));
    assert_close(&found, &fit(cpu()).0, 1e-9, "streamed");
}

#[test]
fn intercepts_and_classes_are_fitted_as_on_the_cpu() {
    let ((x, y), weights, bus) = (data(300, 2), random(300, 3).abs(), Bus::default());
    let labels =
        Array2::from_shape_fn((300, 2), |(row, column)| f64::from((y[[row, 0]] > 0.3) == (column == 0)));
    let squared = Estimator::new(Kernel::gaussian(1.5)).centers(20).penalty(1e-5).method(Method::Iterative);
    for (estimator, y) in [(squared.clone().tolerance(1e-10), &y + 5.0), (squared.logistic(), labels)] {
        let fit = |engine| {
            let mut plan = estimator
                .clone()
                .on_progress(bus.callback())
                .plan_weighted(engine, &x, &y, &weights)
                .unwrap();
            plan.fit().unwrap().0.predict(cpu(), &x).unwrap()
        };
        assert_close(&fit(gpu()), &fit(cpu()), 1e-6, "the scores");
        bus.check_inner_iterations(2, 24);
    }
}

#[test]
fn the_iterative_likelihood_is_that_of_the_cpu() {
    let ((x, y), bus) = (data(90, 2), Bus::default());
    let process = GaussianProcess::new("gaussian".parse().unwrap()).method(ProcessMethod::Iterative);
    let [found, expected] = [gpu(), cpu()].map(|engine| {
        let plan = process.clone().on_progress(bus.callback()).plan(engine, &x, &y).unwrap();
        // Under this much noise the preconditioner stays inexact, so there are several iterations.
        let found = plan.log_likelihood(&Kernel::gaussian(0.5), 1.0, 25.0).unwrap();
        found.gradient.into_iter().chain([found.value]).collect::<keopsc::ndarray::Array1<_>>()
    });
    assert_close(&found, &expected, 1e-7, "the likelihood and its gradient");
    bus.check_inner_iterations(1, 264);
}

#[test]
fn sinkhorn_fetches_only_its_residual() {
    let (x, y, mut weights, bus) =
        (random((150, 3), 1), random((130, 3), 2), random(150, 3).abs(), Bus::default());
    weights[7] = 0.0;
    let sinkhorn = Sinkhorn::new(0.3)
        .truncation(1e-14)
        .reach(2.0)
        .gradients([true, false])
        .extra_iterations(1)
        .tolerance(0.0);
    let expected = sinkhorn.run(cpu(), &Cloud::weighted(&x, &weights), &Cloud::new(&y)).unwrap();
    let (x, weights) = (gpu().upload(&x).unwrap(), gpu().upload(&weights).unwrap());
    let found = sinkhorn
        .on_progress(bus.callback())
        .run(gpu(), &Cloud::weighted(&x, &weights), &Cloud::new(&y))
        .unwrap();
    assert!((found.outcome().residual() / expected.outcome().residual() - 1.0).abs() < 1e-9);
    assert_close(&found.potentials()[1], &expected.potentials()[1], 1e-11, "the potentials");
    assert_close(
        &found.point_gradients()[0].unwrap(),
        &expected.point_gradients()[0].unwrap(),
        1e-11,
        "the gradient",
    );
    bus.check_iterations(found.outcome().iterations() as u64);
}

#[test]
fn a_converging_transport_fetches_only_scalars() {
    let (x, y, bus) = (random((70, 3), 1), random((60, 3), 2), Bus::default());
    let (sinkhorn, clouds) = (Sinkhorn::new(0.1).reach(3.0).debias(false), [Cloud::new(&x), Cloud::new(&y)]);
    let expected = sinkhorn.run(cpu(), &clouds[0], &clouds[1]).unwrap();
    let found = sinkhorn.on_progress(bus.callback()).run(gpu(), &clouds[0], &clouds[1]).unwrap();
    assert!((found.value() / expected.value() - 1.0).abs() < 1e-5 && found.outcome().iterations() > 20);
    bus.check_iterations(found.outcome().iterations() as u64);
}

#[test]
fn device_arrays_give_the_bits_of_host_arrays() {
    let (x, y) = data(100, 2);
    let [x, y] = [&x, &y].map(single);
    let [own_x, own_y] = [&x, &y].map(|array| gpu().upload(array).unwrap());
    let (kernel, mut bad) = (Kernel::gaussian(0.5), x.clone());
    let (falkon, ridge) = (
        Falkon::new(kernel.clone()).centers(10).max_iterations(3),
        Ridge::new(kernel.clone()).rank(8).max_iterations(3),
    );
    for engine in [gpu(), cpu()] {
        let (found, expected) = (falkon.plan(engine, &own_x, &own_y), falkon.plan(engine, &x, &y));
        let [found, expected] = [found, expected].map(|plan| plan.unwrap().fit(1e-3).unwrap().0);
        assert_eq!(found.predict(engine, &own_x).unwrap(), expected.predict(engine, &x).unwrap());
        let (found, expected) = (ridge.plan(engine, &own_x, &own_y), ridge.plan(engine, &x, &y));
        let [found, expected] = [found, expected].map(|plan| plan.unwrap().fit(0.1).unwrap().0);
        assert_eq!(found.coefficients(), expected.coefficients());
    }
    // The caller's array serves in place.
    let (mut operator, before) = (Operator::new(gpu(), &kernel, &own_x, &own_x, 2).unwrap(), moved());
    let found = operator.apply(&y).unwrap();
    assert!(
        moved()
            .zip(before)
            .is_none_or(|(after, before)| after - before < (4 * (2 * y.len() + x.len())) as u64)
    );
    assert_eq!(found, Operator::new(gpu(), &kernel, &x, &x, 2).unwrap().apply(&own_y).unwrap());

    bad[[80, 2]] = f32::NAN;
    let error = falkon.plan(gpu(), &gpu().upload(&bad).unwrap(), &y).unwrap().fit(1e-3).unwrap_err();
    assert!(error.to_string().contains("x has NaN in row 80, column 2"), "{error}");
}
