//! The fits that choose their own settings: the estimator and the Gaussian process.

use keopsc::Float;
use keopsc::ndarray::ArrayView2;
use keopsc::solve::{Estimator, GaussianProcess, ProcessPlan, Scores};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::{Borrowed, Dict, Object, describe_costs, describe_outcome, method, set, switch};
use crate::call::{detached, report};
use crate::engine::Engine;
use crate::error::{Result, bad_value};
use crate::model::{Kernel, Model};

fn estimate_in<'py, T: Float>(
    py: Python<'py>,
    estimator: &Estimator,
    engine: &Engine,
    arrays: &Borrowed,
) -> Result<(Model, Dict<'py>)> {
    // SAFETY: they do not outlive this function.
    let [Some(x), Some(y), weights] = (unsafe { arrays.operands::<T, 3>() })? else {
        unreachable!("x and y are given")
    };
    let (model, summary, costs) = detached(py, || {
        let mut plan = match weights {
            Some(weights) => estimator.plan_weighted(&engine.0, x, y, weights)?,
            None => estimator.plan(&engine.0, x, y)?,
        };
        let (model, summary) = plan.fit()?;
        Ok((Model::of(model)?, summary, plan.costs()))
    })?;
    let facts = PyDict::new(py);
    facts.set_item("penalty", summary.penalty)?;
    facts.set_item("center_rows", summary.center_rows)?;
    facts.set_item(
        "validation",
        summary
            .validation
            .map(|Scores { error, baseline, relative_loss, .. }| (error, baseline, relative_loss)),
    )?;
    facts.set_item("outcome", describe_outcome(summary.outcome))?;
    facts.set_item("costs", describe_costs(py, costs)?)?;
    Ok((model, facts))
}

#[pyfunction]
pub fn estimate<'py>(
    engine: &Engine,
    kernel: &Kernel,
    arrays: (Object<'py>, Object<'py>, Option<Object<'py>>),
    settings: &Dict<'py>,
) -> Result<(Model, Dict<'py>)> {
    let mut estimator = Estimator::new(kernel.0.clone()).on_progress(report);
    estimator = set(estimator, settings, "penalty", Estimator::penalty)?;
    estimator = set(estimator, settings, "fit_intercept", Estimator::intercept)?;
    estimator = set(estimator, settings, "standardize", Estimator::standardize)?;
    estimator =
        set(estimator, settings, "center_rows", |estimator, rows: Vec<usize>| estimator.center_rows(rows))?;
    if let Some((shape, values)) =
        set(None, settings, "center_points", |_, points: ([usize; 2], Vec<f64>)| Some(points))?
    {
        estimator = estimator.center_points(
            ArrayView2::from_shape(shape, &values).map_err(|error| bad_value(error.to_string()))?,
        );
    }
    estimator = switch(estimator, settings, "kmeans", Estimator::kmeans)?;
    estimator = switch(estimator, settings, "classifier", Estimator::classifier)?;
    estimator = switch(estimator, settings, "logistic", Estimator::logistic)?;
    estimator = set(estimator, settings, "seed", Estimator::seed)?;
    estimator = set(estimator, settings, "jitter", Estimator::jitter)?;
    estimator = set(estimator, settings, "max_iter", Estimator::max_iterations)?;
    estimator = set(estimator, settings, "tol", Estimator::tolerance)?;
    estimator = set(estimator, settings, "accuracy", Estimator::accuracy)?;
    estimator = method(settings)?.into_iter().fold(estimator, Estimator::method);
    let (x, y, weights) = arrays;
    let arrays = Borrowed::read(&[("X", Some(&x)), ("y", Some(&y)), ("sample_weight", weights.as_ref())])?;
    (if arrays.fits_in_single() { estimate_in::<f32> } else { estimate_in::<f64> })(
        x.py(),
        &estimator,
        engine,
        &arrays,
    )
}

/// Plans a Gaussian process, and does something with the plan.
fn with_process<R: Send>(
    (engine, kernel): (&Engine, &Kernel),
    [x, y]: &[Object<'_>; 2],
    settings: &Dict<'_>,
    work: impl FnOnce(&mut ProcessPlan<'_, f64>) -> keopsc::Result<R> + Send,
) -> Result<R> {
    let mut process = GaussianProcess::new(kernel.0.clone()).on_progress(report);
    process = set(process, settings, "variance", GaussianProcess::variance)?;
    process = set(process, settings, "noise", |process, noise: Vec<f64>| process.noise(&noise))?;
    process = set(process, settings, "fit_intercept", GaussianProcess::intercept)?;
    process = set(process, settings, "n_neighbors", GaussianProcess::neighbors)?;
    process = set(process, settings, "max_iter", GaussianProcess::max_iterations)?;
    process = set(process, settings, "accuracy", GaussianProcess::accuracy)?;
    process = set(process, settings, "seed", GaussianProcess::seed)?;
    process = method(settings)?.into_iter().fold(process, GaussianProcess::method);
    let (py, arrays) = (x.py(), Borrowed::read(&[("X", Some(x)), ("y", Some(y))])?);
    // SAFETY: they do not outlive this function.
    let [Some(x), Some(y)] = (unsafe { arrays.operands::<f64, 2>() })? else {
        unreachable!("x and y are given")
    };
    detached(py, || work(&mut process.plan(&engine.0, x, y)?))
}

#[pyfunction]
pub fn fit_process<'py>(
    engine: &Engine,
    kernel: &Kernel,
    arrays: [Object<'py>; 2],
    settings: &Dict<'py>,
) -> Result<(Model, Dict<'py>)> {
    let (model, summary, costs) = with_process((engine, kernel), &arrays, settings, |plan| {
        let (model, summary) = plan.fit()?;
        Ok((Model::of(model)?, summary, plan.costs()))
    })?;
    let facts = PyDict::new(settings.py());
    facts.set_item("outcome", describe_outcome(summary.outcome))?;
    facts.set_item("costs", describe_costs(settings.py(), costs)?)?;
    Ok((model, facts))
}

/// At the kernel's parameters, a variance and a noise. It gives the gradient too.
#[pyfunction]
pub fn process_likelihood(
    engine: &Engine,
    kernel: &Kernel,
    arrays: [Object<'_>; 2],
    settings: &Dict<'_>,
    at: [f64; 2],
) -> Result<(f64, Vec<f64>)> {
    let found = with_process((engine, kernel), &arrays, settings, |plan| {
        plan.log_likelihood(&kernel.0, at[0], at[1])
    })?;
    Ok((found.value, found.gradient))
}
