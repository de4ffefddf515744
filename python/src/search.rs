//! A reduction that keeps its tree.

use pyo3::prelude::*;

use crate::array::{self, bad_type};
use crate::call::detached;
use crate::engine::Engine;
use crate::error::Result;
use crate::routine::Routine;

enum AnySearch {
    Single(keopsc::Search<f32>),
    Double(keopsc::Search<f64>),
}

#[pyclass(frozen, module = "keopsc._native")]
pub struct Search(AnySearch);

#[pymethods]
impl Search {
    /// The routine is bound to the arrays that stay the same.
    #[new]
    fn new(engine: &Engine, routine: &Routine, arrays: &Bound<'_, PyAny>) -> Result<Self> {
        let (inputs, reduction) = (routine.inputs(arrays, None, None)?, &routine.reduction);
        Ok(Self(match inputs.is_single {
            true => AnySearch::Single(engine.0.search(reduction, &routine.args(&inputs)?)?),
            false => AnySearch::Double(engine.0.search(reduction, &routine.args(&inputs)?)?),
        }))
    }

    /// This routine is bound to the others.
    fn run<'py>(&self, routine: &Routine, arrays: &Bound<'py, PyAny>) -> Result<Vec<Bound<'py, PyAny>>> {
        let (py, inputs) = (arrays.py(), routine.inputs(arrays, None, None)?);
        match &self.0 {
            AnySearch::Single(_) if inputs.has_floats() && !inputs.is_single => Err(bad_type(
                "the search has float32 points, and the queries are float64: the arrays must have one dtype"
                    .into(),
            )),
            AnySearch::Single(search) => {
                let args = routine.args(&inputs)?;
                array::outputs_to_numpy(py, detached(py, || search.run_all(&args))?)
            }
            AnySearch::Double(search) => {
                let args = routine.args(&inputs)?;
                array::outputs_to_numpy(py, detached(py, || search.run_all(&args))?)
            }
        }
    }
}
