//! Reductions of the cost that run once, on arrays of the host.

use ndarray::{Array2, ArrayD, ArrayView2, Axis, Slice};

use super::cost::{COLUMN, Cost, ROW, Tuning, Wanted, vector};
use super::measure::{Measure, NAMES, bounds};
use crate::api::{Args, Float, Operand, Output, Reduction};
use crate::base::{Result, bad_input};
use crate::solve::kernel::{COTANGENT, VECTOR};
use crate::solve::planner::Allowance;

/// The points of each cloud from which the spread of a formula's values is estimated.
const SAMPLE: usize = 48;
pub const JOB: (&str, &str) = ("the transport", "");

/// The arrays of a reduction over the other side's points, for each point of `side`.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub cost: &'a Cost,
    pub side: usize,
    pub own: ArrayView2<'a, f64>,
    pub other: ArrayView2<'a, f64>,
    pub eps: f64,
    pub columns: Option<&'a [f64]>,
    pub rows: Option<&'a [f64]>,
    pub vector: Option<ArrayView2<'a, f64>>,
    pub cotangent: Option<&'a [f64]>,
}

impl<'a> Rows<'a> {
    pub fn new(cost: &'a Cost, side: usize, [own, other]: [ArrayView2<'a, f64>; 2], eps: f64) -> Self {
        Self { cost, side, own, other, eps, columns: None, rows: None, vector: None, cotangent: None }
    }

    pub fn between(cost: &'a Cost, side: usize, measures: [&'a Measure; 2], eps: f64) -> Self {
        Self::new(cost, side, [side, 1 - side].map(|side| measures[side].points.view()), eps)
    }

    /// Views do not shorten their lifetimes by themselves.
    pub fn reborrow<'b>(self) -> Rows<'b>
    where
        'a: 'b,
    {
        let Self { cost, side, own, other, eps, columns, rows, vector, cotangent } = self;
        let (own, other, vector) = (own.reborrow(), other.reborrow(), vector.map(ArrayView2::reborrow));
        Rows { cost, side, own, other, eps, columns, rows, vector, cotangent }
    }

    fn args<T: Float>(self) -> Args<'a, T> {
        let [own, other] = [self.own, self.other].map(Operand::converted);
        let mut args = self.cost.args(self.side, own, other, self.eps);
        args = self.columns.into_iter().fold(args, |args, own| args.j(COLUMN, vector(own)));
        args = self.rows.into_iter().fold(args, |args, own| args.i(ROW, vector(own)));
        args = self.vector.into_iter().fold(args, |args, own| args.j(VECTOR, Operand::converted(own)));
        let column = |own| Operand::converted(ndarray::aview1(own).insert_axis(Axis(1)));
        self.cotangent.into_iter().fold(args, |args, own| args.with(COTANGENT, column(own)))
    }

    /// Gives the outputs of values, and then any of indices, each with a row for each point.
    pub fn run(
        self,
        allowance: &Allowance,
        reduction: &Reduction,
        is_single: bool,
    ) -> Result<Vec<ArrayD<f64>>> {
        if is_single {
            self.run_in::<f32>(allowance, reduction)
        } else {
            self.run_in::<f64>(allowance, reduction)
        }
    }

    fn run_in<T: Float>(self, allowance: &Allowance, reduction: &Reduction) -> Result<Vec<ArrayD<f64>>> {
        let (args, engine) = (self.args::<T>(), &allowance.engine);
        let mut metered = allowance.planner().fit(JOB, |planner| planner.plan(engine, reduction, &args))?;
        let widened = |output: Output<T>| match output {
            Output::Values(values) => values.mapv(T::to_f64),
            Output::Indices(indices) => indices.mapv(|index| index as f64),
        };
        Ok(metered.evaluate_all(&args)?.into_iter().map(widened).collect())
    }

    pub fn reduce(self, allowance: &Allowance, wanted: Wanted, tuning: Tuning) -> Result<Array2<f64>> {
        let output =
            self.run(allowance, &self.cost.reduction(wanted, tuning)?, tuning.is_single)?.swap_remove(0);
        let shape = (output.shape()[0], output.shape()[1]);
        Ok(output.into_shape_with_order(shape).expect("a cost is one number"))
    }
}

/// The log-sums at the points of `side`, for the other side's potential over ε.
pub fn log_sums(
    (allowance, cost, tuning): (&Allowance, &Cost, Tuning),
    side: usize,
    measures: [&Measure; 2],
    (potential, eps): (&[f64], f64),
) -> Result<Vec<f64>> {
    let (columns, shift) = measures[1 - side].exponents(potential);
    let rows = Rows { columns: Some(&columns), ..Rows::between(cost, side, measures, eps) };
    Ok(rows.reduce(allowance, Wanted::LogSum, tuning)?.iter().map(|sum| sum + shift).collect())
}

/// About the difference between a formula's largest and least values.
pub fn spread(allowance: &Allowance, cost: &Cost, measures: [&Measure; 2]) -> Result<f64> {
    let samples = measures
        .map(|own| own.points.slice_axis(Axis(0), Slice::new(0, None, own.len().div_ceil(SAMPLE) as isize)));
    let costs = Rows::new(cost, 0, samples, 1.0).reduce(allowance, Wanted::Costs, Tuning::default())?;
    let (low, high) = bounds(costs.into_iter());
    Ok(high - low)
}

/// A log-sum would pass over an infinite cost in silence. `sides` says which of the user's clouds these are.
pub fn check_finite(
    (allowance, cost, is_single): (&Allowance, &Cost, bool),
    measures: [&Measure; 2],
    sides: [usize; 2],
) -> Result<()> {
    let (tuning, most) = (Tuning { is_single, ..Tuning::default() }, if is_single { 1e38 } else { 1e300 });
    let all = Rows::between(cost, 0, measures, cost.scale / most);
    let Some(row) = all.reduce(allowance, Wanted::Unbounded, tuning)?.iter().position(|&count| count > 0.0)
    else {
        return Ok(());
    };
    let one = Rows { own: measures[0].points.slice_axis(Axis(0), (row..=row).into()), ..all };
    let costs = one.reduce(allowance, Wanted::Costs, tuning)?;
    let column = costs.iter().position(|cost| cost.is_nan() || cost.abs() >= most).unwrap_or(0);
    let ([from, to], value) = (sides.map(|side| NAMES[side]), costs[[0, column]]);
    let error = bad_input!(
        "the cost is not finite: it is {value} from row {row} of {from} to row {column} of {to} (counting from 0)"
    );
    Err(error.advise(match from == to {
        true => "debiasing needs the cost within each cloud too: turn it off, or change the cost",
        false => "give a pair that must not be matched a large finite cost",
    }))
}
