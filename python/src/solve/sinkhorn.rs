//! The Sinkhorn divergence.

use keopsc::Float;
use keopsc::solve::{Cloud, Sinkhorn};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::{Borrowed, Dict, Object, describe_costs, describe_outcome, set};
use crate::array;
use crate::call::{report, watched};
use crate::engine::Engine;
use crate::error::Result;

fn divergence<'py, T: Float>(
    py: Python<'py>,
    sinkhorn: Sinkhorn,
    engine: &keopsc::Engine,
    arrays: &Borrowed,
    progress: Option<Py<PyAny>>,
) -> Result<Dict<'py>> {
    // SAFETY: they do not outlive this function.
    let [Some(x), a, Some(y), b] = (unsafe { arrays.operands::<T, 4>() })? else {
        unreachable!("x and y are given")
    };
    let [x, y] = [(x, a), (y, b)].map(|(points, weights)| match weights {
        Some(weights) => Cloud::weighted(points, weights),
        None => Cloud::new(points),
    });
    let (divergence, costs) = watched(py, progress, || {
        let mut plan = sinkhorn.plan(engine, &x, &y)?;
        Ok((plan.run(&x, &y)?, plan.costs()))
    })?;
    let facts = PyDict::new(py);
    facts.set_item("value", divergence.value())?;
    facts.set_item("outcome", describe_outcome(divergence.outcome()))?;
    facts.set_item("costs", describe_costs(py, costs)?)?;
    for (name, [of_x, of_y]) in
        [("potentials", divergence.potentials()), ("weight_gradients", divergence.weight_gradients())]
    {
        facts.set_item(name, (array::to_numpy(py, of_x)?, array::to_numpy(py, of_y)?))?;
    }
    let [by_x, by_y] =
        divergence.point_gradients().map(|by| by.map(|by| array::to_numpy(py, by)).transpose());
    facts.set_item("point_gradients", (by_x?, by_y?))?;
    Ok(facts)
}

#[pyfunction]
pub fn sinkhorn<'py>(
    engine: &Engine,
    clouds: [(Object<'py>, Option<Object<'py>>); 2],
    blur: f64,
    settings: &Dict<'py>,
    progress: Option<Py<PyAny>>,
) -> Result<Dict<'py>> {
    let [(x, a), (y, b)] = clouds;
    let mut sinkhorn = Sinkhorn::new(blur).on_progress(report);
    sinkhorn = set(sinkhorn, settings, "scaling", Sinkhorn::scaling)?;
    sinkhorn = set(sinkhorn, settings, "reach", Sinkhorn::reach)?;
    sinkhorn = set(sinkhorn, settings, "gradients", Sinkhorn::gradients)?;
    sinkhorn = set(sinkhorn, settings, "extra_iterations", Sinkhorn::extra_iterations)?;
    sinkhorn = set(sinkhorn, settings, "tolerance", Sinkhorn::tolerance)?;
    sinkhorn = set(sinkhorn, settings, "accuracy", Sinkhorn::accuracy)?;
    sinkhorn = set(sinkhorn, settings, "truncation", Sinkhorn::truncation)?;
    let arrays = Borrowed::read(&[("x", Some(&x)), ("a", a.as_ref()), ("y", Some(&y)), ("b", b.as_ref())])?;
    let clouds = [("x", &arrays.0[0]), ("y", &arrays.0[2])];
    array::check_alike(
        clouds.into_iter().filter_map(|(name, points)| Some((name, points.as_ref()?.array()?))),
    )?;
    let run = if arrays.is_single() { divergence::<f32> } else { divergence::<f64> };
    run(x.py(), sinkhorn, &engine.0, &arrays, progress)
}
