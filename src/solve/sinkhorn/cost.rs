//! The cost of moving mass from x to y, and the reductions that are made of it.

use ndarray::ArrayView1;

use super::measure::Measure;
use crate::api::{Args, Float, Operand, Reduce, Reduction};
use crate::base::{Axis, Result, bad_input};
use crate::solve::kernel::{COTANGENT, Kernel, Params, VECTOR, within};
use crate::solve::reductions::shared;

/// The names of a column's exponent, of a row's, and of the cost's factor.
pub const COLUMN: &str = "keopsc_column";
pub const ROW: &str = "keopsc_row";
pub const FACTOR: &str = "keopsc_factor";

/// How exactly the pairs are added up.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tuning {
    pub is_single: bool,
    pub truncation: f64,
    pub accuracy: f64,
    /// The accuracy is for clouds that have at least this many pairs. Smaller ones are exact.
    pub interpolated_pairs: f64,
}

impl Tuning {
    pub fn for_clouds(self, [x, y]: [&Measure; 2]) -> Self {
        let is_large = x.len() as f64 * y.len() as f64 >= self.interpolated_pairs;
        Self { accuracy: if is_large { self.accuracy } else { 0.0 }, ..self }
    }
}

/// What a reduction gives for each point of one cloud, over the points of the other.
#[derive(Clone, Copy)]
pub enum Wanted {
    /// log Σ exp(column - cost/ε).
    LogSum,
    /// Σ exp(row + column - cost/ε)·vector.
    Product,
    /// The mean of the vector by those weights.
    Mean,
    /// This many of the largest exponents, and where they are.
    Largest(usize),
    /// The number of costs that are not below the factor in size.
    Unbounded,
    Costs,
}

#[derive(Clone, Debug)]
pub struct Cost {
    text: String,
    pub params: Params<f64>,
    /// The cost is the formula times this.
    pub scale: f64,
    /// Whether it is a power of the distance.
    pub is_distance: bool,
}

impl Cost {
    pub fn new(formula: Option<&Kernel>, p: u32, dims: [usize; 2]) -> Result<Self> {
        let Some(formula) = formula else {
            let (text, scale) = if p == 1 { ("Norm2(x-y)", 1.0) } else { ("SqDist(x,y)", 0.5) };
            return Ok(Self { text: text.into(), params: Vec::new(), scale, is_distance: true });
        };
        let (text, params) = formula.parts(dims[0])?;
        let cost = Self { text, params, scale: 1.0, is_distance: false };
        let [x, y] = dims.map(|dim| Operand::<f64>::placeholder(None, [1, dim]));
        // An error then points into the text as it was typed.
        let entries = shared(Reduce::None, Axis::J, formula.text(), None)?;
        match entries.output_shapes(&cost.args(0, x?, y?, 1.0))?[0][2] {
            1 => Ok(cost),
            dim => {
                Err(bad_input!("the cost has dimension {dim}").advise("a cost gives one number for a pair"))
            }
        }
    }

    pub fn reduction(&self, wanted: Wanted, tuning: Tuning) -> Result<Reduction> {
        let text = within(&self.text, |cost| match wanted {
            Wanted::LogSum | Wanted::Mean | Wanted::Largest(_) => format!("{COLUMN}-({cost})*{FACTOR}"),
            Wanted::Product => format!("Exp({COLUMN}-({cost})*{FACTOR}+{ROW})*{VECTOR}"),
            Wanted::Unbounded => format!("IfElse(Abs({cost})<{FACTOR},0,1)"),
            Wanted::Costs => cost.to_owned(),
        });
        let (reduce, weight) = match wanted {
            Wanted::LogSum => (Reduce::LogSumExp, None),
            Wanted::Product | Wanted::Unbounded => (Reduce::Sum, None),
            Wanted::Mean => (Reduce::SumSoftMaxWeight, Some(VECTOR)),
            Wanted::Largest(k) => (Reduce::KMaxArgKMax(k), None),
            Wanted::Costs => (Reduce::None, None),
        };
        shared(reduce, Axis::J, &text, weight)?.tolerance(tuning.truncation)?.accuracy(tuning.accuracy)
    }

    /// The gradient of the log-sums of one side by its points, and then by the parameters.
    pub fn slopes(
        &self,
        side: usize,
        [by_points, by_params]: [bool; 2],
        tuning: Tuning,
    ) -> Result<Reduction> {
        let params = self.params.iter().filter(|_| by_params).map(|(name, _)| name.as_str());
        let by = by_points.then_some(self.names(side)[0]).into_iter().chain(params);
        self.reduction(Wanted::LogSum, tuning)?.gradient(by, COTANGENT)
    }

    /// A distance is symmetric, so one compiled kernel serves both sides.
    fn names(&self, side: usize) -> [&'static str; 2] {
        if side == 0 || self.is_distance { ["x", "y"] } else { ["y", "x"] }
    }

    /// With the points of `side` as the rows.
    pub fn args<'a, T: Float>(
        &'a self,
        side: usize,
        own: Operand<'a, T>,
        other: Operand<'a, T>,
        eps: f64,
    ) -> Args<'a, T> {
        let [rows, columns] = self.names(side);
        let args = Args::new().i(rows, own).j(columns, other).param(FACTOR, T::from_f64(self.scale / eps));
        self.params.iter().fold(args, |args, (name, value)| args.param(name, vector(value)))
    }
}

pub fn vector<T: Float>(values: &[f64]) -> Operand<'_, T> {
    Operand::converted(ArrayView1::from(values))
}
