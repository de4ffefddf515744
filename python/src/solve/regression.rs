//! Falkon and ridge regression, planned once for many penalties.

use std::sync::Mutex;

use keopsc::Float;
use keopsc::solve::{Costs, Falkon, FalkonPlan, Outcome, Ridge, RidgePlan};
use pyo3::prelude::*;

use super::{Borrowed, Dict, Ending, Object, describe_costs, describe_outcome, method, set, switch};
use crate::call::{detached, report, watched};
use crate::engine::Engine;
use crate::error::Result;
use crate::model::{Kernel, Model};
use crate::routine::exclusive;

trait Fitter: Send {
    fn solve(&mut self, penalty: f64) -> keopsc::Result<(Model, Outcome)>;
    fn spent(&self) -> Costs;
    fn rows(&self) -> Vec<usize>;
}

impl<T: Float> Fitter for FalkonPlan<'static, T> {
    fn solve(&mut self, penalty: f64) -> keopsc::Result<(Model, Outcome)> {
        self.fit(penalty).and_then(|(model, outcome)| Ok((Model::of(model)?, outcome)))
    }

    fn spent(&self) -> Costs {
        self.costs()
    }

    fn rows(&self) -> Vec<usize> {
        self.center_rows().to_vec()
    }
}

impl<T: Float> Fitter for RidgePlan<'static, T> {
    fn solve(&mut self, ridge: f64) -> keopsc::Result<(Model, Outcome)> {
        self.fit(ridge).and_then(|(model, outcome)| Ok((Model::of(model)?, outcome)))
    }

    fn spent(&self) -> Costs {
        self.costs()
    }

    fn rows(&self) -> Vec<usize> {
        Vec::new()
    }
}

enum Regression {
    Falkon(Falkon),
    Ridge(Ridge),
}

/// A regression that is planned, and can be fitted with one penalty after another.
#[pyclass(frozen, module = "keopsc._native")]
pub struct Fit {
    // Fields are dropped in this order.
    plan: Mutex<Box<dyn Fitter>>,
    _arrays: Borrowed,
}

impl Fit {
    fn new<T: Float>(
        py: Python<'_>,
        regression: Regression,
        engine: &keopsc::Engine,
        arrays: Borrowed,
    ) -> Result<Self> {
        // SAFETY: only the plan keeps them.
        let [Some(x), Some(y), weights] = (unsafe { arrays.operands::<T, 3>() })? else {
            unreachable!("x and y are given")
        };
        let plan = detached(py, || -> keopsc::Result<Box<dyn Fitter>> {
            Ok(match (regression, weights) {
                (Regression::Falkon(falkon), None) => Box::new(falkon.plan(engine, x, y)?),
                (Regression::Falkon(falkon), Some(weights)) => {
                    Box::new(falkon.plan_weighted(engine, x, y, weights)?)
                }
                (Regression::Ridge(ridge), _) => Box::new(ridge.plan(engine, x, y)?),
            })
        })?;
        Ok(Self { plan: Mutex::new(plan), _arrays: arrays })
    }

    fn of(
        regression: Regression,
        engine: &Engine,
        x: &Object<'_>,
        y: &Object<'_>,
        weights: Option<&Object<'_>>,
    ) -> Result<Self> {
        let arrays = Borrowed::read(&[("x", Some(x)), ("y", Some(y)), ("weights", weights)])?;
        let new = if arrays.fits_in_single() { Self::new::<f32> } else { Self::new::<f64> };
        new(x.py(), regression, &engine.0, arrays)
    }
}

#[pymethods]
impl Fit {
    #[staticmethod]
    fn falkon(
        engine: &Engine,
        kernel: &Kernel,
        x: &Object<'_>,
        y: &Object<'_>,
        weights: Option<&Object<'_>>,
        settings: &Dict<'_>,
    ) -> Result<Self> {
        let mut falkon = Falkon::new(kernel.0.clone()).on_progress(report);
        falkon = set(falkon, settings, "centers", Falkon::centers)?;
        falkon = set(falkon, settings, "center_rows", |falkon, rows: Vec<usize>| falkon.center_rows(rows))?;
        falkon = set(falkon, settings, "seed", Falkon::seed)?;
        falkon = set(falkon, settings, "jitter", Falkon::jitter)?;
        falkon = set(falkon, settings, "max_iterations", Falkon::max_iterations)?;
        falkon = set(falkon, settings, "tolerance", Falkon::tolerance)?;
        falkon = set(falkon, settings, "accuracy", Falkon::accuracy)?;
        falkon = switch(falkon, settings, "logistic", Falkon::logistic)?;
        falkon = method(settings)?.into_iter().fold(falkon, Falkon::method);
        Self::of(Regression::Falkon(falkon), engine, x, y, weights)
    }

    #[staticmethod]
    fn ridge(
        engine: &Engine,
        kernel: &Kernel,
        x: &Object<'_>,
        y: &Object<'_>,
        settings: &Dict<'_>,
    ) -> Result<Self> {
        let mut ridge = Ridge::new(kernel.0.clone()).on_progress(report);
        ridge = set(ridge, settings, "rank", Ridge::rank)?;
        ridge = set(ridge, settings, "neighbors", Ridge::neighbors)?;
        ridge = set(ridge, settings, "seed", Ridge::seed)?;
        ridge = set(ridge, settings, "max_iterations", Ridge::max_iterations)?;
        ridge = set(ridge, settings, "tolerance", Ridge::tolerance)?;
        ridge = set(ridge, settings, "accuracy", Ridge::accuracy)?;
        Self::of(Regression::Ridge(ridge), engine, x, y, None)
    }

    fn fit(&self, py: Python<'_>, penalty: f64, progress: Option<Py<PyAny>>) -> Result<(Model, Ending)> {
        let plan = &mut **exclusive(&self.plan)?;
        watched(py, progress, || plan.solve(penalty))
            .map(|(model, outcome)| (model, describe_outcome(outcome)))
    }

    fn costs<'py>(&self, py: Python<'py>) -> Result<Dict<'py>> {
        Ok(describe_costs(py, exclusive(&self.plan)?.spent())?)
    }

    fn center_rows(&self) -> Result<Vec<usize>> {
        Ok(exclusive(&self.plan)?.rows())
    }
}
