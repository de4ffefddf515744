//! Solves a symmetric system whose product is a Python function.

use keopsc::ndarray::{ArrayView2, Ix2};
use keopsc::solve::{Kernel as AnyKernel, Reduced, Ridge};
use pyo3::prelude::*;

use super::{Ending, Object, describe_outcome};
use crate::array::{self, Array, Element};
use crate::call::{call_back, detached, report};
use crate::engine::Engine;
use crate::error::{Result, bad_value};
use crate::model::Kernel;
use crate::pairs::Pairs;
use crate::routine::Routine;

fn matrix<'a>(array: &'a Array, shape: Option<(usize, usize)>) -> Result<ArrayView2<'a, f64>> {
    let view = (array.element == Element::F64 && array.gpu().is_none())
        .then(|| array.view().into_dimensionality::<Ix2>().ok());
    view.flatten()
        .filter(|view| shape.is_none_or(|shape| view.dim() == shape))
        .ok_or_else(|| bad_value("a system takes matrices of float64"))
}

/// The product as a routine, with its arrays and pairs, and then as in [`Reduced`]: the place of its unknown, the components
/// and the shifts.
type Parts<'py> = (PyRef<'py, Routine>, Object<'py>, Pairs<'py>, usize, usize, Object<'py>);

/// `like` has a kernel, its points and a diagonal, which together are close to the system. A GPU runs the `parts` instead of
/// the `product`.
#[pyfunction]
pub fn solve_system<'py>(
    engine: &Engine,
    product: Py<PyAny>,
    right: &Object<'py>,
    like: Option<(PyRef<'py, Kernel>, Object<'py>, Vec<f64>)>,
    rule: (f64, usize),
    parts: Parts<'py>,
) -> Result<(Object<'py>, Ending)> {
    let (tolerance, max_iterations) = rule;
    let (py, right) = (right.py(), Array::read("the right side", right)?);
    let points = like.as_ref().map(|(_, points, _)| Array::read("the points", points)).transpose()?;
    let ridge = Ridge::new(like.as_ref().map_or_else(AnyKernel::linear, |(kernel, ..)| kernel.0.clone()));
    let (ridge, right) = (
        ridge.tolerance(tolerance).max_iterations(max_iterations).on_progress(report),
        matrix(&right, None)?,
    );
    let like = points
        .as_ref()
        .map(|points| matrix(points, None))
        .transpose()?
        .zip(like.as_ref().map(|(.., diagonal)| &diagonal[..]));
    let multiply = &mut |vectors: &[f64], out: &mut [f64]| {
        call_back(|py| {
            let vectors =
                array::to_numpy(py, ArrayView2::from_shape(right.dim(), vectors).expect("the shape fits"))?;
            let result = Array::read("the product", &product.bind(py).call1((vectors,))?)?;
            out.iter_mut().zip(matrix(&result, Some(right.dim()))?).for_each(|(out, value)| *out = *value);
            Ok(())
        })
    };
    let (routine, arrays, pairs, place, components, shifts) = parts;
    let shifts = Array::read("alpha", &shifts)?;
    let (solution, outcome) = routine.with_args((&arrays, pairs, place), |reduction, args, unknown| {
        let reduced =
            Reduced { reduction, args, unknown, components, shifts: matrix(&shifts, Some(right.dim()))? };
        detached(py, || ridge.solve_given(&engine.0, like, right, Some(reduced), multiply))
    })?;
    Ok((array::to_numpy(py, solution.view())?, describe_outcome(outcome)))
}
