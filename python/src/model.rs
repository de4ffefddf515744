//! Kernels, and the models that are fitted with them.

use std::any::Any;
use std::path::PathBuf;

use keopsc::Float;
use keopsc::solve::{self, AnyModel};
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};

use crate::argument::Argument;
use crate::array::{self, Array, Element};
use crate::call::{detached, report};
use crate::engine::Engine;
use crate::error::{Result, bad_value};

#[pyclass(frozen, module = "keopsc._native")]
pub struct Kernel(pub solve::Kernel);

#[pymethods]
impl Kernel {
    #[new]
    #[pyo3(signature = (name_or_formula, params, starts=Vec::new()))]
    fn new(
        name_or_formula: &str,
        params: Vec<(String, Vec<f64>)>,
        starts: Vec<(String, Vec<f64>)>,
    ) -> Result<Self> {
        let kernel = starts
            .iter()
            .fold(name_or_formula.parse()?, |kernel: solve::Kernel, (name, value)| kernel.start(name, value));
        Ok(Self(params.iter().fold(kernel, |kernel, (name, value)| kernel.param(name, value))))
    }

    fn block_size(&self, dim: usize) -> Result<usize> {
        Ok(self.0.block_size(dim)?)
    }

    fn describe(&self) -> (&str, Vec<(&str, Vec<f64>)>) {
        (self.0.text(), self.0.params().map(|(name, value)| (name, value.to_vec())).collect())
    }
}

enum Fitted {
    Single(solve::Model<'static, f32>),
    Double(solve::Model<'static, f64>),
}

macro_rules! in_either_precision {
    ($fitted:expr, $model:ident => $body:expr) => {
        match $fitted {
            Fitted::Single($model) => $body,
            Fitted::Double($model) => $body,
        }
    };
}

#[pyclass(frozen, module = "keopsc._native")]
pub struct Model(Fitted);

impl Model {
    /// Copies the centres out of the training points.
    pub fn of<T: Float>(model: solve::Model<'_, T>) -> keopsc::Result<Self> {
        let model: Box<dyn Any> = Box::new(model.into_owned()?);
        Ok(Self(match model.downcast() {
            Ok(single) => Fitted::Single(*single),
            Err(double) => Fitted::Double(*double.downcast().expect("there are two precisions")),
        }))
    }

    fn of_any(model: AnyModel) -> Result<Self> {
        match model {
            AnyModel::F32(model) => Ok(Self(Fitted::Single(model))),
            AnyModel::F64(model) => Ok(Self(Fitted::Double(model))),
            _ => Err(bad_value("the model's precision is not supported")),
        }
    }
}

fn predict<'py, T: Float>(
    py: Python<'py>,
    model: &solve::Model<'_, T>,
    engine: &Engine,
    x: &Argument,
) -> Result<Bound<'py, PyAny>> {
    let predictions = array::empty(py, &[x.rows(), model.outputs()], Element::of::<T>())?;
    let (mut array, x) = (Array::read("the predictions", &predictions)?, x.operand()?);
    let out = array.view_mut::<T>().into_dimensionality().expect("it has two axes");
    detached(py, || model.predict_into(&engine.0, x, out, report))?;
    Ok(predictions)
}

/// `what` is "std", "covariance" or "sample".
fn posterior<'py>(
    py: Python<'py>,
    model: &solve::Model<'_, f64>,
    engine: &Engine,
    x: &Argument,
    (what, count, seed): (&str, usize, u64),
) -> Result<Bound<'py, PyAny>> {
    let (posterior, x) = (model.posterior(&engine.0).on_progress(report), x.operand()?);
    let values = detached(py, || match what {
        "std" => posterior.std(x).map(|values| values.into_dyn()),
        "covariance" => posterior.covariance(x).map(|values| values.into_dyn()),
        _ => posterior.sample(x, count, seed).map(|values| values.into_dyn()),
    })?;
    array::to_numpy(py, values.view())
}

fn describe<'py, T: Float>(py: Python<'py>, model: &solve::Model<'_, T>) -> PyResult<Bound<'py, PyDict>> {
    let facts = PyDict::new(py);
    facts.set_item("intercept", model.intercept())?;
    facts.set_item("scaling", model.scaling().map(|scaling| (&scaling.shift, &scaling.scale)))?;
    facts.set_item("features", model.features())?;
    let process = |own: &solve::Process| {
        (
            own.method.to_string(),
            own.variance,
            own.noise,
            own.scales.clone(),
            own.log_likelihood,
            own.standard_error,
        )
    };
    facts.set_item("process", model.process().map(process))?;
    Ok(facts)
}

#[pymethods]
impl Model {
    #[staticmethod]
    fn load(py: Python<'_>, path: PathBuf) -> Result<Self> {
        Self::of_any(detached(py, || AnyModel::load(path))?)
    }

    #[staticmethod]
    fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Self::of_any(AnyModel::read_from(bytes)?)
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> Result<()> {
        detached(py, || in_either_precision!(&self.0, model => model.save(path)))
    }

    fn to_bytes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let mut bytes = Vec::new();
        in_either_precision!(&self.0, model => model.write_to(&mut bytes)).map_err(PyOSError::new_err)?;
        Ok(PyBytes::new(py, &bytes))
    }

    fn kernel(&self) -> Kernel {
        Kernel(in_either_precision!(&self.0, model => model.kernel().clone()))
    }

    fn describe<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        in_either_precision!(&self.0, model => describe(py, model))
    }

    fn with_features(&self, names: Vec<String>) -> Result<Self> {
        Ok(
            in_either_precision!(&self.0, model => Self::of(model.clone().with_names(names, model.targets().to_vec())?))?,
        )
    }

    fn posterior<'py>(
        &self,
        engine: &Engine,
        x: &Bound<'py, PyAny>,
        has_noise: bool,
        request: (String, usize, u64),
    ) -> Result<Bound<'py, PyAny>> {
        let model = in_either_precision!(&self.0, model => model.to_f64())?;
        let model = if has_noise { model } else { model.without_noise() };
        posterior(x.py(), &model, engine, &Argument::read_points("x", x)?, (&request.0, request.1, request.2))
    }

    fn classes(&self) -> Vec<String> {
        in_either_precision!(&self.0, model => model.classes().to_vec())
    }

    fn coefficients<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        in_either_precision!(&self.0, model => array::to_numpy(py, model.coefficients()))
    }

    fn predict<'py>(&self, engine: &Engine, x: &Bound<'py, PyAny>) -> Result<Bound<'py, PyAny>> {
        let (py, x) = (x.py(), Argument::read_points("x", x)?);
        match &self.0 {
            Fitted::Single(model) if !x.fits_f32() => predict(py, &model.to_f64()?, engine, &x),
            fitted => in_either_precision!(fitted, model => predict(py, model, engine, &x)),
        }
    }
}
