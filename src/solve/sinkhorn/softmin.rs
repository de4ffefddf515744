//! Sinkhorn's one reduction: -ε·log Σ exp(h - |x - y|²/2ε), over the points y.

use ndarray::ArrayViewMut2;

use crate::api::{Args, Float, Reduce, Reduction};
use crate::base::{Axis, Result};
use crate::solve::planner::{Metered, Planner};
use crate::solve::points::Points;
use crate::solve::reductions::shared;

const EXPONENT: &str = "h-SqDist(x,y)*c";

pub struct Formulas {
    pub value: Reduction,
    /// The largest exponent, then sums relative to it: of 1, and of x - y. One kernel gives the value and its slope.
    pub with_slope: Reduction,
    /// The slope alone, for the far field, which finds no largest exponent.
    slope: Reduction,
}

impl Formulas {
    pub fn new(truncation: f64, accuracy: f64) -> Result<Self> {
        let tuned = |reduce, weight| {
            shared(reduce, Axis::J, EXPONENT, weight)?.tolerance(truncation)?.accuracy(accuracy)
        };
        Ok(Self {
            value: tuned(Reduce::LogSumExp, None)?,
            with_slope: tuned(Reduce::MaxSumShiftExp, Some("Concat(1,x-y)"))?,
            slope: tuned(Reduce::SumSoftMaxWeight, Some("x-y"))?,
        })
    }
}

/// The update of one potential, from one cloud to another.
pub struct Softmin<T> {
    value: Metered<T>,
    with_slope: Option<Metered<T>>,
}

fn bind<'a, T: Float>([x, y]: [&Points<'a, T>; 2], h: &'a [T], eps: f64) -> Args<'a, T> {
    Args::new().i("x", x.array()).j("y", y.array()).j("h", h).param("c", T::from_f64(0.5 / eps))
}

/// The numbers for each point that a slope takes.
pub fn slope_width(dim: usize) -> usize {
    dim + 2
}

/// Divides a point's sums of x - y by its sum of 1.
pub fn normalise<T: Float>(row: &mut [T]) {
    let total = row[1];
    row[2..].iter_mut().for_each(|slope| *slope = *slope / total);
}

impl<T: Float> Softmin<T> {
    pub fn new(
        planner: &mut Planner<'_>,
        formulas: &Formulas,
        points: [&Points<'_, T>; 2],
        h: &[T],
        has_slope: bool,
    ) -> Result<Self> {
        let (engine, args) = (planner.engine, bind(points, h, 1.0));
        let value = planner.plan(engine, &formulas.value, &args)?;
        let slope = if value.plan.interpolates() { &formulas.slope } else { &formulas.with_slope };
        Ok(Self { value, with_slope: has_slope.then(|| planner.plan(engine, slope, &args)).transpose()? })
    }

    /// Writes the log-sums. Each row of `slopes`, unless that is empty, ends in the softmin's gradient by its point.
    pub fn run(
        &mut self,
        points: [&Points<'_, T>; 2],
        h: &[T],
        eps: f64,
        out: &mut [T],
        slopes: &mut [T],
    ) -> Result<()> {
        let args = bind(points, h, eps);
        let Some(plan) = self.with_slope.as_mut().filter(|_| !slopes.is_empty()) else {
            return self.value.evaluate(&args, out.into());
        };
        if self.value.plan.interpolates() {
            let rows = ArrayViewMut2::from_shape((out.len(), slope_width(points[0].dim())), slopes)
                .expect("each point has a row");
            plan.evaluate(&args, rows.split_at(ndarray::Axis(1), 2).1.into())?;
            return self.value.evaluate(&args, out.into());
        }
        plan.evaluate(&args, (&mut *slopes).into())?;
        for (out, row) in out.iter_mut().zip(slopes.chunks_exact_mut(slope_width(points[0].dim()))) {
            *out = T::from_f64(row[0].to_f64() + row[1].to_f64().ln());
            normalise(row);
        }
        Ok(())
    }
}
