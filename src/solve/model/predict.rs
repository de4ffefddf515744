//! Evaluates a model at new points.

use std::ops::ControlFlow;

use ndarray::{Array2, ArrayViewMut2};

use super::expansion::{Basis, Expansion};
use super::{Header, Model, Terms};
use crate::api::{Engine, Float, Operand};
use crate::base::{Error, ErrorKind, Result, bad_input};
use crate::exec::Memory;
use crate::solve::costs::{Account, Costs};
use crate::solve::matrix::{Fused, Product, Sharded};
use crate::solve::planner::Planner;
use crate::solve::points::{Points, zeros};
use crate::solve::process::ProcessMethod;
use crate::solve::status::{Stage, Status, Watch};

/// Borrowed centres up to this size are copied, so that a prediction is one reduction.
const GATHERED_BYTES: usize = 64 << 20;

impl<T: Float> Model<'_, T> {
    /// The predictions at these points, with a row for each.
    pub fn predict<'x>(&self, engine: &Engine, x: impl Into<Operand<'x, T>>) -> Result<Array2<T>> {
        let predict = || {
            let x = Points::new("x", x)?;
            let mut out = zeros(x.len(), self.outputs(), "the predictions")?;
            self.evaluate(Planner::new(engine, &Watch::default())?, &x, out.view_mut()).map(|_| out)
        };
        engine.ranks().agree(predict())
    }

    /// The same, into the caller's memory. `Break` from `on_progress` cancels it.
    pub fn predict_into<'x>(
        &self,
        engine: &Engine,
        x: impl Into<Operand<'x, T>>,
        out: ArrayViewMut2<'_, T>,
        on_progress: impl Fn(Status) -> ControlFlow<()> + Send + Sync + 'static,
    ) -> Result<Costs> {
        let watch = Watch::new(on_progress);
        let predict = |x| self.evaluate(Planner::new(engine, &watch)?, &x, out);
        engine.ranks().agree(Points::new("x", x).and_then(predict))
    }

    pub(in crate::solve) fn check_points(&self, x: &Points<'_, T>) -> Result<()> {
        if x.dim() == self.dim() {
            return Ok(());
        }
        Err(bad_input!("the model was fitted to points of {} columns, and x has {}", self.dim(), x.dim()))
    }

    pub(in crate::solve) fn evaluate(
        &self,
        planner: Planner<'_>,
        x: &Points<'_, T>,
        mut out: ArrayViewMut2<'_, T>,
    ) -> Result<Costs> {
        self.check_points(x)?;
        Points::new("the destination", out.view())?.check_shape(x.len(), self.outputs())?;
        let (watch, intercept) =
            (planner.watch, |column| self.intercept().get(column).copied().unwrap_or(0.0));
        let is_local = self.process().is_some_and(|process| process.method == ProcessMethod::Vecchia);
        let account = if let (Terms::Own(expansion), false) = (&self.terms, is_local) {
            let account = expansion.evaluate(&self.header, planner, x, out.view_mut())?;
            out.indexed_iter_mut()
                .for_each(|((_, column), out)| *out = T::from_f64(out.to_f64() + intercept(column)));
            account
        } else {
            let (x, shape) = (x.widened(), [x.len(), self.outputs()]);
            let planner = planner.beside(&(Memory::of::<f64>(&shape) + &planner.held));
            let mut values = planner.allocator().zeros(&shape, "the predictions")?;
            let view = ArrayViewMut2::from_shape(shape, &mut values[..]).expect("the shape fits");
            let account = match &self.terms {
                Terms::Double(expansion, _) if !is_local => {
                    expansion.evaluate(&self.header, planner, &x, view)?
                }
                _ => self.predict_locally(planner, &x, view)?,
            };
            let places = out.indexed_iter_mut().zip(values.iter());
            places.for_each(|(((_, column), out), value)| *out = T::from_f64(value + intercept(column)));
            account
        };
        match out.indexed_iter().find(|(_, value)| !value.to_f64().is_finite()) {
            Some(((row, _), value)) => Err(Error::new(
                ErrorKind::Failed,
                format!("the prediction for row {row} (counting from 0) is {value}"),
            )
            .advise("the kernel overflows, or is not defined, at that point")),
            None => watch.report(Stage::Evaluating, 1, 1).map(|()| account.costs()),
        }
    }
}

impl<T: Float> Expansion<'_, T> {
    fn evaluate(
        &self,
        header: &Header,
        mut planner: Planner<'_>,
        x: &Points<'_, T>,
        mut out: ArrayViewMut2<'_, T>,
    ) -> Result<Account> {
        let kernel = header.kernel.without_unused().scaled(header.scaling.as_ref()).check::<T>(header.dim)?;
        let (basis, outputs) = (self.basis_rows(header.dim), self.coefficients.ncols());
        let columns = kernel.columns_of("the coefficients", outputs)?;
        let (matrix, v) = match &self.basis {
            Basis::Slopes(slopes) => (None, &slopes[..]),
            _ => (Some((&kernel, &basis)), self.values()),
        };
        let (engine, watch, copied) =
            (planner.engine, planner.watch, if out.is_standard_layout() { 0 } else { out.len() });
        // Row panels serve a linear model, and centres that are too large to copy.
        let (fused, panels) = planner.fit(("the prediction", ""), |planner| {
            planner.reports_pairs =
                matrix.is_some() && !(basis.is_selection() && basis.bytes() > planner.allow(GATHERED_BYTES));
            if planner.reports_pairs {
                return Ok((Some(Fused::new(planner, &kernel, [x, &basis], columns, false)?), None));
            }
            planner.reserve(Memory::of::<T>(&[copied]));
            Ok((None, Some(Sharded::new(planner, x, matrix, matrix.and(Some(&kernel)), (columns, false))?)))
        })?;
        let account = planner.finish();
        x.check_finite(engine, watch)?;
        watch.report(Stage::Evaluating, 0, 1)?;
        if let Some(mut panels) = panels {
            let mut copy = account.meter.allocator.zeros(&[copied], "the predictions")?;
            panels.run(Product::Forward(v), &[], 1.0, out.as_slice_mut().unwrap_or(&mut copy))?;
            out.iter_mut().zip(copy.iter()).for_each(|(out, &value)| *out = value);
        } else if let Some(mut fused) = fused {
            fused.run(&Points::of_slice("v", v, outputs), out.view_mut().into())?;
        }
        Ok(account)
    }
}
