//! The solvers. Their settings come in a dictionary, where `None` leaves the crate's default.

pub mod cholesky;
pub mod learn;
pub mod operator;
pub mod regression;
pub mod sinkhorn;
pub mod system;

use keopsc::solve::{Costs, Outcome};
use keopsc::{Float, Operand};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::argument::{self, Argument};
use crate::error::{Result, bad_value};

type Object<'py> = Bound<'py, PyAny>;
type Dict<'py> = Bound<'py, PyDict>;

/// Applies a setting, if it is given.
fn set<'py, S, V: FromPyObjectOwned<'py>>(
    solver: S,
    settings: &Dict<'py>,
    name: &str,
    apply: fn(S, V) -> S,
) -> Result<S> {
    let Some(value) = settings.get_item(name)?.filter(|value| !value.is_none()) else { return Ok(solver) };
    let extracted = value.extract().map_err(|error| {
        bad_value(format!(
            "`{name}` cannot be {value:?}: {}",
            Into::<PyErr>::into(error).value(settings.py())
        ))
    })?;
    Ok(apply(solver, extracted))
}

/// Applies a setting that has no value, if it is true.
fn switch<S>(solver: S, settings: &Dict<'_>, name: &str, apply: fn(S) -> S) -> Result<S> {
    let is_set = set(false, settings, name, |_, is_set| is_set)?;
    Ok(if is_set { apply(solver) } else { solver })
}

fn method<M: std::str::FromStr<Err = keopsc::Error>>(settings: &Dict<'_>) -> Result<Option<M>> {
    let name = set(None, settings, "method", |_, name: String| Some(name))?;
    Ok(name.map(|name| name.parse()).transpose()?)
}

fn describe_costs(py: Python<'_>, costs: Costs) -> PyResult<Dict<'_>> {
    let facts = PyDict::new(py);
    facts.set_item("engine", costs.engine().to_string())?;
    facts.set_item("kernels_compiled", costs.kernels_compiled())?;
    facts.set_item("compile_seconds", costs.compile_seconds())?;
    facts.set_item("planned_bytes", costs.planned_bytes())?;
    facts.set_item("peak_bytes", costs.peak_bytes())?;
    facts.set_item("pairs_evaluated", costs.pairs_evaluated())?;
    Ok(facts)
}

type Ending = (usize, f64, bool, String);

fn describe_outcome(outcome: Outcome) -> Ending {
    (outcome.iterations(), outcome.residual(), outcome.converged(), outcome.to_string())
}

/// Arrays that a plan borrows for as long as Python keeps it. The first sets the precision, unless targets would
/// lose digits in it.
struct Borrowed(Vec<Option<Argument>>);

impl Borrowed {
    fn read(arrays: &[(&str, Option<&Object<'_>>)]) -> Result<Self> {
        let arguments = arrays
            .iter()
            .map(|(name, array)| array.map(|array| Argument::read_points(name, array)).transpose());
        Ok(Self(arguments.collect::<Result<_>>()?))
    }

    fn is_single(&self) -> bool {
        argument::is_single(self.0[0].as_ref().and_then(Argument::array))
    }

    /// The same, where the second array holds targets.
    fn fits_in_single(&self) -> bool {
        self.is_single() && self.0[1].as_ref().is_none_or(Argument::fits_f32)
    }

    /// # Safety
    /// The operands must be dropped before `self`.
    unsafe fn operands<T: Float, const N: usize>(&self) -> Result<[Option<Operand<'static, T>>; N]> {
        let mut operands = [const { None }; N];
        for (operand, argument) in operands.iter_mut().zip(&self.0) {
            // SAFETY: the caller's promise. The arguments are on the heap, so moving `self` does not move them.
            let argument: &'static Option<Argument> = unsafe { &*std::ptr::from_ref(argument) };
            *operand = argument.as_ref().map(Argument::operand).transpose()?;
        }
        Ok(operands)
    }
}
