//! The log-sums that every iteration takes between two clouds, in either precision, on the host's arrays or a GPU's.

use super::algebra::{Algebra, Vector};
use super::cost::{COLUMN, Cost, Tuning, Wanted, vector};
use super::measure::Measure;
use crate::api::{Float, Operand};
use crate::base::Result;
use crate::exec::cuda::blas::{Blas, View};
use crate::exec::{Allocator, Memory};
use crate::solve::planner::{Metered, Planner};
use crate::solve::resident::{Repeated, Reserved};

pub trait Passes {
    /// Takes the clouds, before the first pass.
    fn start(&mut self, measures: [&Measure; 2]) -> Result<()>;

    /// Writes log Σ exp(column - cost/ε) for each point of `side`.
    fn run(&mut self, job: Job<'_>, columns: &Vector, out: &mut Vector) -> Result<()>;
}

#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub cost: &'a Cost,
    pub measures: [&'a Measure; 2],
    pub side: usize,
    pub eps: f64,
}

/// `shapes` are those of the clouds.
pub fn plan(
    planner: &mut Planner<'_>,
    (cost, tuning): (&Cost, Tuning),
    shapes: [[usize; 2]; 2],
) -> Result<(Algebra, Box<dyn Passes>)> {
    let blas = planner.vectors(shapes.map(|shape| shape[0]), tuning.accuracy == 0.0)?.0;
    let passes: Box<dyn Passes> = match (blas.clone(), tuning.is_single) {
        (Some(blas), true) => Box::new(Resident::<f32>::new(planner, blas, (cost, tuning), shapes)?),
        (Some(blas), false) => Box::new(Resident::<f64>::new(planner, blas, (cost, tuning), shapes)?),
        (None, true) => Box::new(OnHost::<f32>::new(planner, (cost, tuning), shapes)?),
        (None, false) => Box::new(OnHost::<f64>::new(planner, (cost, tuning), shapes)?),
    };
    Ok((Algebra { blas, allocator: planner.allocator() }, passes))
}

struct OnHost<T> {
    plans: [Metered<T>; 2],
    allocator: Allocator,
}

impl<T: Float> OnHost<T> {
    fn new(
        planner: &mut Planner<'_>,
        (cost, tuning): (&Cost, Tuning),
        shapes: [[usize; 2]; 2],
    ) -> Result<Self> {
        planner.reserve(Memory::of::<T>(&[shapes[0][0].max(shapes[1][0])]));
        let (engine, reduction) = (planner.engine, cost.reduction(Wanted::LogSum, tuning)?);
        let mut plan = |side: usize| {
            let [own, other] = [side, 1 - side].map(|side| Operand::placeholder(None, shapes[side]));
            let columns = Operand::placeholder(None, [shapes[1 - side][0]])?;
            planner.plan(engine, &reduction, &cost.args(side, own?, other?, 1.0).j(COLUMN, columns))
        };
        Ok(Self { plans: [plan(0)?, plan(1)?], allocator: planner.allocator() })
    }
}

impl<T: Float> Passes for OnHost<T> {
    fn start(&mut self, _: [&Measure; 2]) -> Result<()> {
        Ok(())
    }

    fn run(
        &mut self,
        Job { cost, measures, side, eps }: Job<'_>,
        columns: &Vector,
        out: &mut Vector,
    ) -> Result<()> {
        let args = cost.args(side, measures[side].operand(), measures[1 - side].operand(), eps);
        let mut sums = self.allocator.zeros::<T>(&[out.len()], "the log-sums")?;
        self.plans[side].evaluate(&args.j(COLUMN, vector(columns)), (&mut sums[..]).into())?;
        out.iter_mut().zip(sums.iter()).for_each(|(out, sum)| *out = sum.to_f64());
        Ok(())
    }
}

struct Resident<T> {
    blas: Blas,
    points: [Reserved<T>; 2],
    /// For each side: its exponents, or its log-sums.
    values: [Reserved<T>; 2],
    plans: [Repeated<T>; 2],
    eps: f64,
}

impl<T: Float> Resident<T> {
    fn new(
        planner: &mut Planner<'_>,
        blas: Blas,
        (cost, tuning): (&Cost, Tuning),
        shapes: [[usize; 2]; 2],
    ) -> Result<Self> {
        let points = shapes.map(|shape| Reserved::staged(planner, blas.gpu(), shape));
        let values = shapes.map(|[len, _]| Reserved::new(planner, blas.gpu(), [len, 1]));
        let reduction = cost.reduction(Wanted::LogSum, tuning)?;
        let mut plan = |side: usize| {
            let args = cost.args(side, points[side].placeholder()?, points[1 - side].placeholder()?, 1.0);
            let lens = [shapes[side][0], shapes[1 - side][0]];
            Repeated::new(planner, &reduction, &args.j(COLUMN, values[1 - side].placeholder()?), lens)
        };
        let plans = [plan(0)?, plan(1)?];
        Ok(Self { blas, points, values, plans, eps: 0.0 })
    }
}

impl<T: Float> Passes for Resident<T> {
    fn start(&mut self, measures: [&Measure; 2]) -> Result<()> {
        self.points.iter().zip(measures).try_for_each(|(copy, measure)| {
            let fill = |rows: std::ops::Range<usize>, out: &mut [T]| {
                let own = measure.points.slice_axis(ndarray::Axis(0), rows.into());
                out.iter_mut().zip(own).for_each(|(out, &value)| *out = T::from_f64(value));
            };
            copy.write(fill).map(drop)
        })
    }

    fn run(
        &mut self,
        Job { cost, side, eps, .. }: Job<'_>,
        columns: &Vector,
        out: &mut Vector,
    ) -> Result<()> {
        if std::mem::replace(&mut self.eps, eps) != eps {
            self.plans.iter_mut().for_each(Repeated::retry_pruning);
        }
        let (own, other) = (&self.values[side], &self.values[1 - side]);
        self.blas.copy(other.view()?, View::of(columns))?;
        let args = cost.args(side, self.points[side].operand()?, self.points[1 - side].operand()?, eps);
        self.plans[side].evaluate(&args.j(COLUMN, other.operand()?), own.destination()?)?;
        self.blas.copy(View::of(out), own.view()?)
    }
}
