//! The solvers' memory, and their jobs on several devices and ranks.

use std::ops::ControlFlow;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use keopsc::ndarray::{Array2, array, s};
use keopsc::solve::{
    Cloud, Estimator, Falkon, GaussianProcess, Kernel, Operator, ProcessMethod, Ridge, Sinkhorn, Stage,
    Storage,
};
use keopsc::{Device, Engine, ErrorKind};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::books::{ALLOCATIONS, LIVE, SLACK, device_resources, heap_peak, is_full, take_turn};
use crate::driver::{counter, reset_peaks};
use crate::jobs::{Devices, on};
use crate::sharing::on_three_ranks;

/// What plans, formulas and lists of tiles take, which no budget counts.
const BOOKKEEPING: usize = 24 << 10;

pub fn random(shape: (usize, usize), seed: u64) -> Array2<f64> {
    let mut rng = StdRng::seed_from_u64(seed);
    Array2::from_shape_simple_fn(shape, || rng.random_range(-1.0..1.0))
}

fn gaussian() -> Falkon {
    Falkon::new(Kernel::gaussian(0.7)).centers(40).max_iterations(3)
}

#[track_caller]
fn assert_close(found: &Array2<f64>, expected: &Array2<f64>) {
    let error = (found - expected).abs().sum() / expected.abs().sum();
    assert!(error < 1e-8, "the error is {error:e}");
}

#[test]
fn a_fit_keeps_to_its_plan_and_its_plan_to_the_budget() {
    let _turn = take_turn();
    let (x, y) = (random((1000, 4), 1), random((1000, 2), 2));
    let fit = |engine: &Engine| {
        let mut plan = gaussian().plan(engine, &x, &y).unwrap();
        (plan.fit(1e-3).unwrap().0.coefficients().to_owned(), plan.costs(), plan.storage())
    };
    let expected = fit(&Engine::new(Device::Cpu).unwrap()).0;
    for device in [Device::Cpu, Device::Cuda(0)] {
        let mut storages = Vec::new();
        for budget in [120_000, 250_000, 400_000, 4_000_000] {
            let engine = on(device.clone()).threads(1).memory(budget).build().unwrap();
            fit(&engine);
            let idle = counter("live_bytes").inspect(|_| reset_peaks());
            let (heap, (alpha, costs, storage)) = heap_peak(|| fit(&engine));
            assert_close(&alpha, &expected);
            assert!(
                costs.peak_bytes() <= costs.planned_bytes() && costs.planned_bytes() <= budget,
                "{costs:?}"
            );
            assert!(
                idle.is_none_or(|idle| counter("peak_bytes").unwrap() - idle <= costs.planned_bytes() as u64)
            );
            // The stand-in's own memory is not on this heap.
            assert!(heap <= costs.planned_host_bytes() + BOOKKEEPING, "{heap} bytes with {costs:?}");
            storages.push(storage);
        }
        // A GPU never writes the kernel of narrow points.
        let roomy = if device == Device::Cpu { Storage::Stored } else { Storage::Recomputed };
        assert!(storages[0] != Storage::Stored && storages[3] == roomy, "{storages:?}");
    }
}

#[test]
fn every_solver_keeps_to_its_plan_and_its_plan_to_the_budget() {
    let _turn = take_turn();
    let (x, y, kernel) = (random((150, 3), 1), random((150, 2), 2), Kernel::gaussian(0.7));
    let ridge = Ridge::new(kernel.clone()).rank(8).max_iterations(2);
    let solve_all = |engine: &Engine| {
        let mut iterative = ridge.plan(engine, &x, &y).unwrap();
        let model = iterative.fit(1.0).unwrap().0;
        let predicted = model.predict_into(engine, &x, y.clone().view_mut(), |_| ControlFlow::Continue(()));
        let factor = ridge.plan_cholesky(engine, &x).unwrap().factor(1.0).unwrap();
        let mut operator = Operator::new(engine, &kernel, &x, &x, 2).unwrap();
        operator.apply_normal(&y).unwrap();
        let cloud = Cloud::new(x.slice(s![..40, ..]));
        let mut transport = Sinkhorn::new(1.0).gradients([true; 2]).plan(engine, &cloud, &cloud).unwrap();
        transport.run(&cloud, &cloud).unwrap();
        [iterative.costs(), predicted.unwrap(), factor.costs(), operator.costs(), transport.costs()]
    };
    for device in [Device::Cpu, Device::Cuda(0)] {
        for budget in [400_000].into_iter().chain(is_full().then_some(40_000_000)) {
            for costs in solve_all(&on(device.clone()).memory(budget).build().unwrap()) {
                let bytes = [1, costs.peak_bytes(), costs.planned_bytes(), budget];
                assert!(bytes.is_sorted(), "{costs:?} within {budget} bytes");
            }
        }
    }
}

#[test]
fn estimators_and_processes_keep_to_their_plans_and_their_plans_to_the_budget() {
    let _turn = take_turn();
    let x = random((1100, 2), 1);
    let y = (&x * 3.0).sin() + random((1100, 2), 2) / 10.0;
    let ([narrow_x, narrow_y], labels) =
        ([&x, &y].map(|array| array.mapv(|value| value as f32)), y.slice(s![.., ..1]).signum());
    let (estimator, process) = (
        Estimator::new("gaussian".parse().unwrap()),
        GaussianProcess::new("matern".parse().unwrap()).max_iterations(1),
    );
    for budget in [3_000_000].into_iter().chain(is_full().then_some(400_000_000)) {
        let engine = &on(Device::Cpu).threads(1).memory(budget).build().unwrap();
        let check = |name: &str, job: &dyn Fn() -> keopsc::solve::Costs| {
            job();
            let (heap, costs) = heap_peak(job);
            assert!([1, costs.peak_bytes(), costs.planned_bytes(), budget].is_sorted(), "{name}: {costs:?}");
            assert!(
                heap <= costs.planned_host_bytes() + 4 * BOOKKEEPING,
                "{name}: {heap} bytes with {costs:?}"
            );
        };
        check("f32", &|| {
            let mut plan =
                estimator.clone().centers(100).kmeans().plan(engine, &narrow_x, &narrow_y).unwrap();
            plan.fit().map(|_| plan.costs()).unwrap()
        });
        check("logistic", &|| {
            let mut plan = estimator.clone().centers(50).logistic().plan(engine, &x, &labels).unwrap();
            plan.fit().map(|_| plan.costs()).unwrap()
        });
        for method in [ProcessMethod::Auto, ProcessMethod::Vecchia, ProcessMethod::Iterative] {
            let fit = || {
                let mut plan = process.clone().method(method).plan(engine, &x, &y).unwrap();
                (plan.fit().unwrap().0, plan.costs())
            };
            check(&method.to_string(), &|| fit().1);
            let (model, test) = (fit().0, x.slice(s![..70, ..]));
            model.predict_std(engine, test).unwrap();
            let (heap, _) = heap_peak(|| model.predict_std(engine, test).unwrap());
            assert!(heap <= budget, "{heap} bytes for {method}");
        }
    }
}

#[test]
fn an_estimator_needs_no_memory_for_each_row() {
    let _turn = take_turn();
    let zero = array![[0.0f32]];
    let (x, y) = (zero.broadcast((100_000_000, 8)).unwrap(), zero.broadcast((100_000_000, 1)).unwrap());
    let engine = on(Device::Cpu).memory(100_000_000).build().unwrap();
    let plan = Estimator::new("gaussian".parse().unwrap()).centers(1000).plan(&engine, x, y).unwrap();
    assert!(plan.costs().planned_bytes() <= 100_000_000);
}

#[test]
fn iterations_allocate_nothing_and_leave_the_points_on_the_device() {
    let _turn = take_turn();
    let (x, y) = (random((1000, 4), 1), random((1000, 2), 2));
    for (device, budget) in [(Device::Cpu, 200_000), (Device::Cpu, 1 << 30), (Device::Cuda(0), 300_000)] {
        let books = Arc::new(Mutex::new([(0, 0u64); 4]));
        let own = books.clone();
        let falkon = gaussian().on_progress(move |status| {
            let mut books = own.lock().unwrap();
            let entry = &mut books[status.done().min(3) as usize];
            if status.stage() == Stage::Iterating && entry.0 == 0 {
                let allocations = ALLOCATIONS.load(Relaxed);
                *entry =
                    (allocations, ["bytes_to_device", "bytes_to_host"].into_iter().filter_map(counter).sum());
                // Reading a counter allocates.
                ALLOCATIONS.store(allocations, Relaxed);
            }
            ControlFlow::Continue(())
        });
        let engine = on(device).threads(1).memory(budget).build().unwrap();
        let mut plan = falkon.plan(&engine, &x, &y).unwrap();
        assert_eq!(plan.storage() == Storage::Stored, budget == 1 << 30);
        _ = plan.fit(1e-3).unwrap();
        let [_, first, second, _] = *books.lock().unwrap();
        assert_eq!(second.0, first.0, "with {budget} bytes");
        assert!(second.1 - first.1 <= 1000, "{} bytes", second.1 - first.1);
    }
}

#[test]
fn the_tenth_refit_peaks_no_higher_than_the_first() {
    let _turn = take_turn();
    let (x, y) = (random((100, 20), 1), random((100, 2), 2));
    for device in [Device::Cpu, Device::Cuda(0)] {
        let engine = on(device).threads(1).build().unwrap();
        let falkon = Falkon::new(Kernel::linear()).centers(16).max_iterations(3);
        let refit = |number: i32| {
            counter("live_bytes").inspect(|_| reset_peaks());
            let (heap, ()) =
                heap_peak(|| _ = falkon.plan(&engine, &x, &y).unwrap().fit(0.1f64.powi(number)).unwrap());
            (heap, counter("peak_bytes"), LIVE.load(Relaxed), device_resources())
        };
        let first = refit(1);
        let last = (2..=10).fold(first, |_, number| refit(number));
        assert!(
            last.0 <= first.0 && last.1 <= first.1 && last.2 <= first.2 + SLACK,
            "{first:?}, then {last:?}"
        );
        assert_eq!(last.3, first.3);
    }
}

#[test]
fn the_full_size_refit_is_planned_without_its_data_or_a_copy_of_its_centres() {
    let _turn = take_turn();
    let zero = array![[0.0f32]];
    let (x, y) = (zero.broadcast((50_000, 51_000)).unwrap(), zero.broadcast((50_000, 10)).unwrap());
    let engine = on(Device::Cpu).memory(15_000_000_000).build().unwrap();
    let (heap, plan) = heap_peak(|| Falkon::new(Kernel::linear()).centers(40_000).plan(&engine, x, y));
    assert!(heap < 16 << 20, "planning took {heap} bytes");
    match plan {
        Ok(plan) => {
            assert!((6_400_000_000..7_500_000_000).contains(&plan.costs().planned_bytes()), "{plan:?}")
        }
        // This machine has less than that free.
        Err(error) => assert!(error.to_string().contains("needs 6.5 GB"), "{error}"),
    }
}

/// The answers of every solver, side by side.
fn solve_all(engine: &Engine, len: usize) -> keopsc::Result<Vec<Array2<f64>>> {
    let (x, y, weights) = (random((len, 4), 1), random((len, 2), 2), random((len, 1), 3).abs());
    let (labels, falkon) = (y.column(0).signum(), gaussian().centers(len.min(20)));
    let mut answers = Vec::new();
    for mut plan in [
        falkon.plan_weighted(engine, &x, &y, &weights)?,
        falkon.clone().logistic().max_iterations(1).plan(engine, &x, &labels)?,
        Falkon::new(Kernel::linear()).centers(2).plan(engine, &x, &y)?,
    ] {
        answers.push(plan.fit(1e-2)?.0.predict(engine, &x)?);
    }
    let (few_x, few_y) = (x.slice(s![..len.min(24), ..]), y.slice(s![..len.min(24), ..]));
    let estimator = Estimator::new(Kernel::gaussian(0.7)).centers(len.min(10));
    answers.push(estimator.plan(engine, few_x, few_y)?.fit()?.0.predict(engine, few_x)?);
    for method in [ProcessMethod::Vecchia, ProcessMethod::Iterative] {
        let process = GaussianProcess::new(Kernel::gaussian(0.7))
            .variance(1.0)
            .neighbors(3)
            .max_iterations(1)
            .method(method);
        answers.push(process.plan(engine, few_x, few_y)?.fit()?.0.predict_std(engine, few_x)?);
    }
    let mut ridge =
        Ridge::new(Kernel::gaussian(0.7)).rank(8).neighbors(3).max_iterations(2).plan(engine, &x, &y)?;
    answers.push(ridge.fit(1.0)?.0.coefficients().to_owned());
    let [near, far] = [4, 5].map(|seed| random((len.min(20), 3), seed));
    let divergence =
        Sinkhorn::new(1.0).gradients([true, false]).run(engine, &Cloud::new(&near), &Cloud::new(&far))?;
    answers.extend(divergence.point_gradients()[0].map(|gradient| gradient.to_owned()));
    Ok(answers)
}

#[test]
fn three_gpus_and_three_ranks_agree_with_one_cpu_however_few_the_rows() {
    let _turn = take_turn();
    let Some(_devices) = Devices::large() else { return };
    for len in [200, 2] {
        let expected = solve_all(&Engine::new(Device::Cpu).unwrap(), len).unwrap();
        let before = counter("launches:2");
        let on_gpus = solve_all(&Engine::new(Device::Gpus(vec![0, 1, 2])).unwrap(), len).unwrap();
        assert!(counter("launches:2") > before);
        let on_ranks =
            on_three_ranks(&on(Device::Cpu).memory(320_000), |_, engine| solve_all(&engine, len).unwrap());
        assert!(on_ranks[1] == on_ranks[0] && on_ranks[2] == on_ranks[0]);
        for answers in [&on_gpus, &on_ranks[0]] {
            answers.iter().zip(&expected).for_each(|(found, expected)| assert_close(found, expected));
        }
    }
}

#[test]
fn the_ntk_of_200_points_is_right_on_three_devices() {
    let _turn = take_turn();
    let Some(_devices) = Devices::large() else { return };
    let (x, v) = (random((200, 4), 1), random((200, 2), 2));
    let [alone, shared] = [Device::Interpreter, Device::Gpus(vec![0, 1, 2])].map(|device| {
        let mut ntk =
            Operator::new(&Engine::new(device).unwrap(), &Kernel::ntk(1).unwrap(), &x, &x, 2).unwrap();
        ntk.apply(&v).unwrap()
    });
    assert_close(&shared, &alone);
}

#[test]
fn a_rank_that_fails_or_is_cancelled_ends_the_fit_on_all() {
    let _turn = take_turn();
    let (mut x, y) = (random((90, 4), 1), random((90, 2), 2));
    for reports in (0..60).step_by(3) {
        let kinds = on_three_ranks(&on(Device::Cpu), |rank, engine| {
            let seen = Mutex::new(0);
            let falkon = gaussian().max_iterations(100).tolerance(0.0).on_progress(move |_| {
                *seen.lock().unwrap() += 1;
                if rank == 1 && *seen.lock().unwrap() > reports {
                    ControlFlow::Break(())
                } else {
                    ControlFlow::Continue(())
                }
            });
            falkon.plan(&engine, &x, &y).unwrap().fit(1e-3).unwrap_err().kind()
        });
        assert_eq!(kinds, [ErrorKind::Cancelled; 3]);
    }
    x[[80, 2]] = f64::NAN;
    let errors = on_three_ranks(&on(Device::Cpu), |_, engine| {
        gaussian().plan(&engine, &x, &y).unwrap().fit(1e-3).unwrap_err()
    });
    assert!(
        errors.iter().all(|error| error.to_string().contains("x has NaN in row 80, column 2")),
        "{errors:?}"
    );
}
