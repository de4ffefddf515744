//! K·v or Kᵀ·v as one reduction, which never writes an entry of K to memory.

use super::resident::bind;
use super::tiles::Tiles;
use crate::api::{Destination, Float, Operand};
use crate::base::Result;
use crate::solve::kernel::Checked;
use crate::solve::planner::{Metered, Planner};
use crate::solve::points::Points;

pub struct Fused<'a, T> {
    kernel: Checked<T>,
    points: [Points<'a, T>; 2],
    /// Of y, if that is only some rows of its array.
    copy: Option<Tiles<T>>,
    transposed: bool,
    plan: Metered<T>,
}

impl<'a, T: Float> Fused<'a, T> {
    pub fn new(
        planner: &mut Planner<'_>,
        kernel: &Checked<T>,
        points @ [x, y]: [&Points<'a, T>; 2],
        columns: usize,
        transposed: bool,
    ) -> Result<Self> {
        let copy = y.is_selection().then(|| Tiles::new(planner, None, [y.len(), y.dim()], false));
        let v = Operand::placeholder(None, [points[usize::from(!transposed)].len(), columns * kernel.block])?;
        let arrays = [x.array(), copy.as_ref().map_or(Ok(y.array()), |copy| copy.placeholder())?, v];
        let plan = planner.plan(
            planner.engine,
            &kernel.product(columns, transposed)?,
            &bind(kernel.args(), arrays, transposed),
        )?;
        Ok(Self { kernel: kernel.clone(), points: points.map(Points::clone), copy, transposed, plan })
    }

    pub fn interpolates(&self) -> bool {
        self.plan.plan.interpolates()
    }

    pub fn run(&mut self, v: &Points<'_, T>, out: Destination<'_, T>) -> Result<()> {
        let [x, y] = &self.points;
        let y = match &mut self.copy {
            Some(copy) => Operand::of_buffer(copy.gather(0, y, 0..y.len())?),
            None => y.array(),
        };
        self.plan.evaluate(&bind(self.kernel.args(), [x.array(), y, v.array()], self.transposed), out)
    }
}
