//! The iterations of conjugate gradients on a GPU. Each column's scalars stay there too, so an iteration waits once, for
//! three numbers, however many columns it has.

use super::{CgState, Column, Rule, System, overflow};
use crate::base::Result;
use crate::exec::cuda::blas::{Blas, CgPhase, View};
use crate::linalg::Stop;
use crate::linalg::dense::Dense;

/// The rows of the scalars, as `cg_scalars` has them. Each has an entry for each column.
const NORM: usize = 0;
const LEAST: usize = 1;
const ENDING: usize = 2;
const RESIDUAL: usize = 3;
const IS_ACTIVE: usize = 4;
const HAS_OVERFLOWED: usize = 5;
const MOMENTUM: usize = 6;
const STEP: usize = 7;
const DOT: usize = 9;
/// The coefficients of the next axpby.
const KEPT: usize = 10;
const ADDED: usize = 11;
pub const SCALARS: usize = 12;

impl<T: Dense> CgState<T> {
    /// As [`Self::run`].
    pub(super) fn run_resident(
        &mut self,
        blas: &Blas,
        system: &mut System<'_, T>,
        rule: Rule,
        restart: usize,
    ) -> Result<usize> {
        let (count, [on_gpu, on_host]) = (self.columns.len(), self.scalars.as_mut().expect("it is on a GPU"));
        on_host.fill(0.0);
        for (number, column) in self.columns.iter().enumerate() {
            let is_active = f64::from(column.stop.is_none());
            for (row, value) in [
                (NORM, column.norm),
                (LEAST, column.least),
                (RESIDUAL, column.residual),
                (IS_ACTIVE, is_active),
            ] {
                on_host[row * count + number] = value;
            }
        }
        on_gpu.device().upload(0, on_host)?;
        let (scalars, mut iterations) = (View::of(on_gpu), restart);
        let mut summary = [self.worst(), 1.0, 0.0];
        while summary[1] > 0.0 && iterations < rule.max_iterations {
            (system.report)(iterations, summary[0])?;
            self.enqueue_step((blas, scalars), system, rule, iterations == restart)?;
            blas.largest(&mut summary, scalars.rows(RESIDUAL..HAS_OVERFLOWED + 1).transposed())?;
            if summary[2] > 0.0 {
                return Err(overflow());
            } else if restart == 0 && !self.lanczos.is_empty() {
                self.fetch(MOMENTUM..STEP + 1, self.lanczos.len(), |row, column, value| match row {
                    MOMENTUM => column.momentum = value,
                    _ => column.step = value,
                })?;
                self.extend_lanczos();
            }
            iterations += 1;
        }
        self.fetch(LEAST..RESIDUAL + 1, count, |row, column, value| match row {
            LEAST => column.least = value,
            RESIDUAL => column.residual = value,
            _ => {
                debug_assert_eq!(row, ENDING);
                column.stop =
                    column.stop.or([None, Some(Stop::Converged), Some(Stop::Singular)][value as usize]);
            }
        })?;
        Ok(iterations)
    }

    /// Gives `take` these scalars of the last `count` columns.
    fn fetch(
        &mut self,
        rows: std::ops::Range<usize>,
        count: usize,
        take: impl Fn(usize, &mut Column, f64),
    ) -> Result<()> {
        let (all, [on_gpu, on_host]) = (self.columns.len(), self.scalars.as_mut().expect("it is on a GPU"));
        for row in rows {
            on_gpu.device().download(((row + 1) * all - count) * size_of::<f64>(), &mut on_host[..count])?;
            self.columns[all - count..]
                .iter_mut()
                .zip(on_host.iter())
                .for_each(|(column, &value)| take(row, column, value));
        }
        Ok(())
    }

    /// As [`Self::step`].
    fn enqueue_step(
        &mut self,
        (blas, scalars): (&Blas, View),
        system: &mut System<'_, T>,
        rule: Rule,
        is_first: bool,
    ) -> Result<()> {
        let row = |row: usize| scalars.rows(row..row + 1);
        let [solution, best, residual, direction, product] =
            [&self.solution, &self.best, &self.residual, &self.direction, &self.product].map(View::of);
        let advance = |[left, right]: [View; 2], phase| {
            blas.dots_into(row(DOT), left, right).and_then(|()| blas.cg_scalars(scalars, phase))
        };
        match &mut system.preconditioner {
            Some(preconditioner) => preconditioner.solve(&self.residual, &mut self.product)?,
            None => blas.copy(product, residual)?,
        }
        advance([residual, product], CgPhase::Momentum { is_first })?;
        blas.axpby_entries(direction, product, [row(KEPT), row(ADDED)])?;

        system.operator.apply(&self.direction, &mut self.product)?;
        advance([direction, product], CgPhase::Step { largest_square: T::PRECISION.max_finite() })?;
        blas.axpby_entries(solution, direction, [View::ONES, row(STEP)])?;
        blas.axpby_entries(residual, product, [View::ONES, row(ADDED)])?;

        let (tolerance, least_share) = (rule.tolerance.max(T::ROUNDING), T::ROUNDING.sqrt());
        advance([residual, residual], CgPhase::Residual { tolerance, least_share })?;
        blas.axpby_entries(best, solution, [row(KEPT), row(ADDED)])
    }
}
