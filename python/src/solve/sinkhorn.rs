//! Optimal transport.

use keopsc::Float;
use keopsc::ndarray::{Array1, ArrayView1};
use keopsc::solve::{self, Cloud, Sinkhorn};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::{Borrowed, Dict, Object, describe_costs, describe_outcome, set};
use crate::argument::{self, Argument};
use crate::array::{self, Array, Element, to_numpy};
use crate::call::{detached, report, watched};
use crate::engine::Engine;
use crate::error::Result;

/// Points, and perhaps their weights.
type Clouds<'py> = [(Object<'py>, Option<Object<'py>>); 2];
type Params = Vec<(String, Vec<f64>)>;

fn solver(settings: &Dict<'_>) -> Result<Sinkhorn> {
    let mut sinkhorn = Sinkhorn::new(set(0.0, settings, "blur", |_, blur| blur)?).on_progress(report);
    if let Some((text, params)) = set(None, settings, "cost", |_, cost: (String, Params)| Some(cost))? {
        let cost = solve::Kernel::formula(&text)?;
        sinkhorn = sinkhorn.cost(params.iter().fold(cost, |cost, (name, value)| cost.param(name, value)));
    }
    sinkhorn = set(sinkhorn, settings, "p", Sinkhorn::p)?;
    sinkhorn = set(sinkhorn, settings, "epsilon", Sinkhorn::epsilon)?;
    sinkhorn = set(sinkhorn, settings, "debias", Sinkhorn::debias)?;
    sinkhorn = set(sinkhorn, settings, "scaling", Sinkhorn::scaling)?;
    sinkhorn = set(sinkhorn, settings, "reach", Sinkhorn::reaches)?;
    sinkhorn = set(sinkhorn, settings, "gradients", Sinkhorn::gradients)?;
    sinkhorn = set(sinkhorn, settings, "param_gradients", Sinkhorn::param_gradients)?;
    sinkhorn = set(sinkhorn, settings, "extra_iterations", Sinkhorn::extra_iterations)?;
    sinkhorn = set(sinkhorn, settings, "max_iterations", Sinkhorn::max_iterations)?;
    sinkhorn = set(sinkhorn, settings, "tolerance", Sinkhorn::tolerance)?;
    sinkhorn = set(sinkhorn, settings, "accuracy", Sinkhorn::accuracy)?;
    set(sinkhorn, settings, "truncation", Sinkhorn::truncation)
}

fn borrowed([(x, a), (y, b)]: &Clouds<'_>) -> Result<Borrowed> {
    let arrays = Borrowed::read(&[("x", Some(x)), ("a", a.as_ref()), ("y", Some(y)), ("b", b.as_ref())])?;
    let clouds = [("x", &arrays.0[0]), ("y", &arrays.0[2])];
    argument::check_alike(
        clouds.into_iter().filter_map(|(name, points)| Some((name, points.as_ref()?.array()?))),
    )?;
    Ok(arrays)
}

fn clouds<T: Float>(arrays: &Borrowed) -> Result<[Cloud<'_, T>; 2]> {
    // SAFETY: they do not outlive the borrow.
    let [Some(x), a, Some(y), b] = (unsafe { arrays.operands::<T, 4>() })? else {
        unreachable!("x and y are given")
    };
    Ok([(x, a), (y, b)].map(|(points, weights)| match weights {
        Some(weights) => Cloud::weighted(points, weights),
        None => Cloud::new(points),
    }))
}

/// Two of NumPy's arrays of float64.
fn potentials([f, g]: &[Object<'_>; 2]) -> Result<[Array1<f64>; 2]> {
    let copy = |values| Array::read("init", values).map(|own| own.view::<f64>().iter().copied().collect());
    Ok([copy(f)?, copy(g)?])
}

fn pair<'py, T: Float>(
    py: Python<'py>,
    [x, y]: [ArrayView1<'_, T>; 2],
) -> Result<(Object<'py>, Object<'py>)> {
    Ok((to_numpy(py, x)?, to_numpy(py, y)?))
}

fn divergence<'py, T: Float>(
    py: Python<'py>,
    (sinkhorn, engine): (Sinkhorn, &keopsc::Engine),
    arrays: &Borrowed,
    start: Option<[Array1<f64>; 2]>,
    progress: Option<Py<PyAny>>,
) -> Result<Dict<'py>> {
    let [x, y] = clouds::<T>(arrays)?;
    let (divergence, costs) = watched(py, progress, || {
        let mut plan = sinkhorn.plan(engine, &x, &y)?;
        let divergence = match &start {
            Some([f, g]) => plan.run_from(&x, &y, [f.view(), g.view()]),
            None => plan.run(&x, &y),
        };
        Ok((divergence?, plan.costs()))
    })?;
    let (facts, by_params) = (PyDict::new(py), PyDict::new(py));
    facts.set_item("value", divergence.value())?;
    facts.set_item("outcome", describe_outcome(divergence.outcome()))?;
    facts.set_item("costs", describe_costs(py, costs)?)?;
    facts.set_item("potentials", pair(py, divergence.potentials())?)?;
    facts.set_item("weight_gradients", pair(py, divergence.weight_gradients())?)?;
    let [by_x, by_y] = divergence.point_gradients().map(|by| by.map(|by| to_numpy(py, by)).transpose());
    facts.set_item("point_gradients", (by_x?, by_y?))?;
    for (name, gradient) in divergence.param_gradients() {
        by_params.set_item(name, to_numpy(py, gradient)?)?;
    }
    facts.set_item("param_gradients", by_params)?;
    facts.set_item("plan", Coupling(divergence.plan().clone()))?;
    Ok(facts)
}

#[pyfunction]
pub fn sinkhorn<'py>(
    engine: &Engine,
    clouds: Clouds<'py>,
    settings: &Dict<'py>,
    start: Option<[Object<'py>; 2]>,
    progress: Option<Py<PyAny>>,
) -> Result<Dict<'py>> {
    let (arrays, start) = (borrowed(&clouds)?, start.as_ref().map(potentials).transpose()?);
    let run = if arrays.is_single() { divergence::<f32> } else { divergence::<f64> };
    run(settings.py(), (solver(settings)?, &engine.0), &arrays, start, progress)
}

/// Its arrays are of float64.
#[pyclass(frozen, module = "keopsc._native")]
pub struct Coupling(solve::Coupling);

#[pymethods]
impl Coupling {
    #[new]
    fn new(engine: &Engine, given: Clouds<'_>, settings: &Dict<'_>, known: [Object<'_>; 2]) -> Result<Self> {
        let (sinkhorn, arrays, [f, g]) = (solver(settings)?, borrowed(&given)?, potentials(&known)?);
        let [x, y] = clouds::<f64>(&arrays)?;
        detached(settings.py(), || sinkhorn.coupling(&engine.0, &x, &y, [f.view(), g.view()])).map(Self)
    }

    fn shape(&self) -> [usize; 2] {
        self.0.shape()
    }

    fn transposed(&self) -> Self {
        Self(self.0.transposed())
    }

    fn clouds<'py>(&self, py: Python<'py>) -> Result<Vec<(Object<'py>, Object<'py>)>> {
        let both = self.0.points().into_iter().zip(self.0.weights());
        both.map(|(points, weights)| Ok((to_numpy(py, points.view())?, to_numpy(py, weights)?))).collect()
    }

    fn potentials<'py>(&self, py: Python<'py>) -> Result<(Object<'py>, Object<'py>)> {
        pair(py, self.0.potentials().each_ref().map(|own| own.view()))
    }

    fn apply<'py>(&self, engine: &Engine, v: &Object<'py>) -> Result<Object<'py>> {
        let given = Argument::read("v", v)?;
        let operand = given.operand::<f64>()?;
        to_numpy(v.py(), detached(v.py(), || self.0.apply(&engine.0, operand))?.view())
    }

    fn map<'py>(&self, py: Python<'py>, engine: &Engine, points: Option<Object<'py>>) -> Result<Object<'py>> {
        let given = points.map(|points| Argument::read("points", &points)).transpose()?;
        let means = match given.as_ref().map(Argument::operand::<f64>).transpose()? {
            Some(points) => detached(py, || self.0.map_points(&engine.0, points)),
            None => detached(py, || self.0.map(&engine.0)),
        };
        to_numpy(py, means?.view())
    }

    fn largest<'py>(&self, py: Python<'py>, engine: &Engine, k: usize) -> Result<(Object<'py>, Object<'py>)> {
        let (entries, columns) = detached(py, || self.0.largest(&engine.0, k))?;
        let copy = array::empty(py, columns.shape(), Element::I64)?;
        Array::read("the columns", &copy)?.view_mut::<i64>().assign(&columns);
        Ok((to_numpy(py, entries.view())?, copy))
    }
}
