//! Kernel ridge regression, and the pitfalls of conjugate gradients.

use keopsc::ndarray::{Array2, Axis, array, concatenate};
use keopsc::solve::{Kernel, Ridge, Stop, Storage};
use keopsc::{EngineKind, Operand};

use super::{cpu, data, gaussian, rms, single, solve, with_room};
use crate::support::arrays::{random, squared_distances};
use crate::support::{KINDS, assert_close, engine, settings};

#[test]
fn both_methods_match_a_direct_solve_over_several_panels() {
    let (x, y) = data(400, 2);
    let y = concatenate![Axis(1), y, Array2::zeros((400, 1)), random((400, 130), 3)];
    let k = gaussian(&x, &x, 1.0) + 1e-2 * Array2::<f64>::eye(400);
    let (expected, ridge) = (solve(&k, &y), Ridge::new(Kernel::gaussian(1.0)));
    let factor = ridge.plan_cholesky(cpu(), &x).unwrap().factor(1e-2).unwrap();
    assert_close(&factor.solve(&y).unwrap(), &expected, 1e-10, "Cholesky");

    let few = y.slice_axis(Axis(1), (..4).into());
    let iterations = [0, 200].map(|rank| {
        let (model, outcome) = ridge.clone().rank(rank).plan(cpu(), &x, few).unwrap().fit(1e-2).unwrap();
        let residual =
            (k.dot(&model.coefficients()) - few).pow2().sum_axis(Axis(0)) / few.pow2().sum_axis(Axis(0));
        let worst = residual.fold(0.0, |worst, square| square.sqrt().max(worst));
        assert!(
            outcome.converged() && (worst / outcome.residual() - 1.0).abs() < 0.05,
            "{outcome}, not {worst}"
        );
        assert_close(&model.coefficients(), &expected.slice_axis(Axis(1), (..4).into()), 1e-8, rank);
        outcome.iterations()
    });
    assert!(iterations[1] * 10 < iterations[0], "{iterations:?}");
}

#[test]
fn every_engine_solves_with_a_stored_or_a_recomputed_kernel() {
    let (x, y) = data(150, 2);
    let expected = solve(&(gaussian(&x, &x, 2.0) + Array2::<f64>::eye(150)), &y);
    for kind in KINDS {
        let tight = settings(kind).memory(170_000).build().unwrap();
        for (engine, storage) in [(engine(kind), with_room(kind)), (&tight, Storage::Recomputed)] {
            let mut plan = Ridge::new(Kernel::gaussian(2.0)).rank(20).plan(engine, &x, &y).unwrap();
            assert_eq!((plan.costs().engine(), plan.storage()), (kind, storage));
            assert_close(&plan.fit(1.0).unwrap().0.coefficients(), &expected, 1e-8, kind);
        }
    }
}

#[test]
fn the_preconditioner_survives_single_precision() {
    let (x, y) = data(300, 2);
    let [x, y] = [&x, &y].map(|array| Operand::<f32>::converted(array.view()));
    for sigma in [0.05, 0.5, 5.0] {
        let outcome = Ridge::new(Kernel::gaussian(sigma))
            .rank(100)
            .plan(cpu(), x.clone(), y.clone())
            .unwrap()
            .fit(0.1)
            .unwrap()
            .1;
        assert!(outcome.converged() && outcome.iterations() < 60, "{outcome} at {sigma}");
    }
}

#[test]
fn the_log_determinant_is_that_of_the_system() {
    let plan = Ridge::new(Kernel::gaussian(1.0))
        .plan_cholesky(engine(EngineKind::Interpreter), &[0.0, 1.0])
        .unwrap();
    assert!((plan.factor(0.5).unwrap().log_determinant() - (2.25 - f64::exp(-1.0)).ln()).abs() < 1e-14);
}

#[test]
fn a_system_with_no_solution_stops_and_says_so() {
    let (engine, ridge) = (engine(EngineKind::Interpreter), Ridge::new(Kernel::gaussian(1.0)));
    for (rank, y) in
        [(0, [1.0f64, -1.0]), (2, [1.0, -1.0]), (0, [1.0, 0.3]), (1, [1.0, 0.3]), (2, [1.0, 0.3])]
    {
        let (model, outcome) =
            ridge.clone().rank(rank).plan(engine, &[0.0, 0.0], &y).unwrap().fit(0.0).unwrap();
        assert!(outcome.stop() == Stop::Singular && outcome.residual() > 0.4, "{outcome} at rank {rank}");
        assert!(model.coefficients().iter().all(|value| value.is_finite()));
    }
    for x in [[0.0, 0.0], [0.0, 1e-8]] {
        let error = ridge.plan_cholesky(engine, &x).unwrap().factor(0.0).unwrap_err();
        assert_eq!(
            error.to_string(),
            "the system is singular or not positive definite in f64, at row 1 of x"
        );
    }
}

#[test]
fn the_tolerance_is_relative() {
    let ridge = Ridge::new(Kernel::formula("Exp(-SqDist(x,y))").unwrap());
    for (rank, size) in [(0, 1e-7), (2, 1e-7), (2, 1e-300), (2, 1e300)] {
        let y = [size; 2];
        let mut plan =
            ridge.clone().rank(rank).plan(engine(EngineKind::Interpreter), &[0.0, 1.0], &y).unwrap();
        let (model, outcome) = plan.fit(0.0).unwrap();
        assert!(outcome.converged());
        assert_close(&model.coefficients(), &(array![[0.73105858], [0.73105858]] * size), 1e-8, size);
    }
}

fn matern(x: &Array2<f64>, sigma: f64) -> Array2<f64> {
    (squared_distances(x, x) * 3.0).sqrt().mapv(|r| (1.0 + r / sigma) * (-r / sigma).exp())
}

#[test]
fn one_preconditioner_serves_rough_and_smooth_kernels() {
    let (x, y) = (random((1500, 2), 1), random((1500, 1), 2));
    let written_out = Kernel::formula("Matern32(SqDist(x,y)/0.01)").unwrap();
    for kernel in [Kernel::matern(1.5, 0.1).unwrap(), written_out, Kernel::gaussian(0.3)] {
        let outcome = Ridge::new(kernel.clone())
            .rank(256)
            .tolerance(1e-6)
            .plan(cpu(), &x, &y)
            .unwrap()
            .fit(1e-3)
            .unwrap()
            .1;
        assert!(outcome.converged() && outcome.iterations() <= 10, "{outcome} with {kernel:?}");
    }
}

#[test]
fn single_precision_reaches_its_true_residual_whether_or_not_the_kernel_is_stored() {
    let (x, y) = (single(&random((1200, 2), 1)), single(&random((1200, 1), 2)));
    let (k, wide) = (matern(&x.mapv(f64::from), 1.0), y.mapv(f64::from));
    for (budget, storage) in [(1 << 30, Storage::Stored), (5_000_000, Storage::Recomputed)] {
        let engine = settings(EngineKind::Native).memory(budget).build().unwrap();
        let mut plan = Ridge::new(Kernel::matern(1.5, 1.0).unwrap()).plan(&engine, &x, &y).unwrap();
        for ridge in [1e-2, 1e-5] {
            let (model, outcome) = plan.fit(ridge).unwrap();
            let alpha = model.to_f64().unwrap().coefficients().to_owned();
            let residual = rms(&(k.dot(&alpha) + ridge * &alpha - &wide)) / rms(&wide);
            assert!(
                outcome.converged() && residual <= 1e-4 && plan.storage() == storage,
                "{outcome}, {residual}, {plan:?}"
            );
        }
    }
}

#[test]
fn an_indefinite_system_is_solved() {
    let (x, y) = data(80, 2);
    let k = (squared_distances(&x, &x) + 0.01).sqrt() + 0.01 * Array2::<f64>::eye(80);
    let multiquadric = Ridge::new(Kernel::formula("Sqrt(SqDist(x,y)+0.01)").unwrap());
    let (model, outcome) = multiquadric.plan(cpu(), &x, &y).unwrap().fit(0.01).unwrap();
    assert!(outcome.converged(), "{outcome}");
    assert!(rms(&(k.dot(&model.coefficients()) - &y)) <= 1e-10 * rms(&y));
}

#[test]
fn a_factor_is_restored_from_its_rows() {
    let ((x, y), ridge) = (data(200, 2), Ridge::new(Kernel::gaussian(1.0)));
    let factor = ridge.plan_cholesky(cpu(), &x).unwrap().factor(0.1).unwrap();
    let values: Vec<_> = factor.rows().flatten().copied().collect();
    assert_eq!(
        ridge.plan_cholesky(cpu(), &x).unwrap().restore(&values).unwrap().solve(&y).unwrap(),
        factor.solve(&y).unwrap()
    );
    assert!(ridge.plan_cholesky(cpu(), &x).unwrap().restore(&values[1..]).is_err());
}
