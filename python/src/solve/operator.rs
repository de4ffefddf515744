//! A kernel matrix as an operator, for vectors of one number of columns.

use std::sync::Mutex;

use keopsc::Float;
use keopsc::solve::{self, Costs};
use pyo3::prelude::*;

use super::{Borrowed, Dict, Object, describe_costs};
use crate::argument::Argument;
use crate::array::{self};
use crate::call::{detached, report};
use crate::engine::Engine;
use crate::error::Result;
use crate::model::Kernel;
use crate::routine::exclusive;

trait Multiplier: Send {
    fn product<'py>(&mut self, py: Python<'py>, v: &Argument, transposed: bool) -> Result<Object<'py>>;
    fn spent(&self) -> Costs;
}

impl<T: Float> Multiplier for solve::Operator<'static, T> {
    fn product<'py>(&mut self, py: Python<'py>, v: &Argument, transposed: bool) -> Result<Object<'py>> {
        let v = v.operand()?;
        array::to_numpy(
            py,
            detached(py, move || if transposed { self.apply_transposed(v) } else { self.apply(v) })?.view(),
        )
    }

    fn spent(&self) -> Costs {
        self.costs()
    }
}

#[pyclass(frozen, module = "keopsc._native")]
pub struct Operator {
    // Fields are dropped in this order.
    matrix: Mutex<Box<dyn Multiplier>>,
    _arrays: Borrowed,
}

impl Operator {
    fn of<T: Float>(
        py: Python<'_>,
        (engine, kernel): (&Engine, &Kernel),
        arrays: Borrowed,
        columns: usize,
        accuracy: f64,
    ) -> Result<Self> {
        // SAFETY: only the operator keeps them.
        let [Some(x), Some(y)] = (unsafe { arrays.operands::<T, 2>() })? else {
            unreachable!("x and y are given")
        };
        let matrix = detached(py, || {
            solve::Operator::watched(&engine.0, &kernel.0, [x, y], columns, accuracy, report)
        })?;
        Ok(Self { matrix: Mutex::new(Box::new(matrix)), _arrays: arrays })
    }
}

#[pymethods]
impl Operator {
    #[new]
    fn new(
        engine: &Engine,
        kernel: &Kernel,
        x: &Object<'_>,
        y: &Object<'_>,
        columns: usize,
        accuracy: f64,
    ) -> Result<Self> {
        let arrays = Borrowed::read(&[("x", Some(x)), ("y", Some(y))])?;
        let of = if arrays.is_single() { Self::of::<f32> } else { Self::of::<f64> };
        of(x.py(), (engine, kernel), arrays, columns, accuracy)
    }

    fn apply<'py>(&self, v: &Object<'py>, transposed: bool) -> Result<Object<'py>> {
        exclusive(&self.matrix)?.product(v.py(), &Argument::read("v", v)?, transposed)
    }

    fn costs<'py>(&self, py: Python<'py>) -> Result<Dict<'py>> {
        Ok(describe_costs(py, exclusive(&self.matrix)?.spent())?)
    }
}
