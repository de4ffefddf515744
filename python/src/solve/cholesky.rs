//! The Cholesky factor of a kernel matrix.

use std::sync::Mutex;

use keopsc::Float;
use keopsc::solve::{self, Costs, Ridge};
use pyo3::prelude::*;

use super::{Borrowed, Dict, Object, describe_costs};
use crate::argument::Argument;
use crate::array::{self, Array, Element};
use crate::call::{detached, report, watched};
use crate::engine::Engine;
use crate::error::{Result, bad_value};
use crate::model::{Kernel, Model};
use crate::routine::exclusive;

trait Factor: Send {
    fn solution<'py>(&mut self, py: Python<'py>, y: &Argument) -> Result<Object<'py>>;
    fn model(&mut self, py: Python<'_>, y: &Argument) -> Result<Model>;
    fn facts(&self) -> (f64, Costs);
    fn values<'py>(&self, py: Python<'py>) -> Result<Object<'py>>;
}

impl<T: Float> Factor for solve::Cholesky<'static, T> {
    fn solution<'py>(&mut self, py: Python<'py>, y: &Argument) -> Result<Object<'py>> {
        let y = y.operand()?;
        array::to_numpy(py, detached(py, move || self.solve(y))?.view())
    }

    fn model(&mut self, py: Python<'_>, y: &Argument) -> Result<Model> {
        let y = y.operand()?;
        detached(py, move || Model::of(self.fit(y)?))
    }

    fn facts(&self) -> (f64, Costs) {
        (self.log_determinant(), self.costs())
    }

    fn values<'py>(&self, py: Python<'py>) -> Result<Object<'py>> {
        let values = array::empty(py, &[self.rows().map(<[T]>::len).sum()], Element::of::<T>())?;
        Array::read("the factor", &values)?
            .view_mut()
            .iter_mut()
            .zip(self.rows().flatten())
            .for_each(|(to, from)| *to = *from);
        Ok(values)
    }
}

#[pyclass(frozen, module = "keopsc._native")]
pub struct Cholesky {
    // Fields are dropped in this order.
    factor: Mutex<Box<dyn Factor>>,
    _arrays: Borrowed,
}

impl Cholesky {
    fn of<T: Float>(
        py: Python<'_>,
        solver: Ridge,
        engine: &keopsc::Engine,
        arrays: Borrowed,
        (ridge, values): (f64, Option<Array>),
        progress: Option<Py<PyAny>>,
    ) -> Result<Self> {
        // SAFETY: only the factor keeps it.
        let [Some(x)] = (unsafe { arrays.operands::<T, 1>() })? else { unreachable!("x is given") };
        let is_sound = |values: &Array| {
            values.element == Element::of::<T>()
                && values.gpu().is_none()
                && values.view::<T>().is_standard_layout()
        };
        if !values.as_ref().is_none_or(is_sound) {
            return Err(bad_value("the stored factor does not have the type of its points"));
        }
        let values = values.as_ref().and_then(|values| values.view::<T>().to_slice());
        let factor = watched(py, progress, || {
            let plan = solver.plan_cholesky(engine, x)?;
            if let Some(values) = values { plan.restore(values) } else { plan.factor(ridge) }
        })?;
        Ok(Self { factor: Mutex::new(Box::new(factor)), _arrays: arrays })
    }
}

#[pymethods]
impl Cholesky {
    #[new]
    fn new(
        engine: &Engine,
        kernel: &Kernel,
        x: &Object<'_>,
        ridge: f64,
        progress: Option<Py<PyAny>>,
        values: Option<&Object<'_>>,
    ) -> Result<Self> {
        let factor = (ridge, values.map(|values| Array::read("the factor", values)).transpose()?);
        let arrays = Borrowed::read(&[("x", Some(x))])?;
        let of = if arrays.is_single() { Self::of::<f32> } else { Self::of::<f64> };
        of(x.py(), Ridge::new(kernel.0.clone()).on_progress(report), &engine.0, arrays, factor, progress)
    }

    fn values<'py>(&self, py: Python<'py>) -> Result<Object<'py>> {
        exclusive(&self.factor)?.values(py)
    }

    fn solve<'py>(&self, y: &Object<'py>) -> Result<Object<'py>> {
        exclusive(&self.factor)?.solution(y.py(), &Argument::read("y", y)?)
    }

    fn fit(&self, y: &Object<'_>) -> Result<Model> {
        exclusive(&self.factor)?.model(y.py(), &Argument::read("y", y)?)
    }

    fn log_determinant(&self) -> Result<f64> {
        Ok(exclusive(&self.factor)?.facts().0)
    }

    fn costs<'py>(&self, py: Python<'py>) -> Result<Dict<'py>> {
        Ok(describe_costs(py, exclusive(&self.factor)?.facts().1)?)
    }
}
