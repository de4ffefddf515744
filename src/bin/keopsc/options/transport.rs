//! The options of `keopsc transport`.

use std::path::PathBuf;

use clap::Args;
use clap::builder::{OsStringValueParser, TypedValueParser};

use super::{Binding, EngineOptions, FloatType, RecordOptions, at_least_one, parse_binding};

#[derive(Args)]
pub struct TransportOptions {
    /// The points that mass leaves, with a row for each
    #[arg(long, value_name = "SRC")]
    pub x: PathBuf,

    /// The points that it goes to
    #[arg(long, value_name = "SRC")]
    pub y: PathBuf,

    /// The weights of x [default: equal, adding up to 1]
    #[arg(long, value_name = "SRC")]
    pub a: Option<PathBuf>,

    /// The weights of y
    #[arg(long, value_name = "SRC")]
    pub b: Option<PathBuf>,

    /// The finest length that counts; epsilon is this to the power
    #[arg(
        long,
        value_name = "L",
        default_value = "0.05",
        allow_negative_numbers = true,
        help_heading = "Problem"
    )]
    pub blur: f64,

    /// The weight of the entropy, in place of --blur
    #[arg(
        long,
        value_name = "E",
        conflicts_with = "blur",
        allow_negative_numbers = true,
        help_heading = "Problem"
    )]
    pub epsilon: Option<f64>,

    /// 1 for the cost |x-y|, or 2 for |x-y|^2/2; --p 1 says the same
    #[arg(long, value_name = "P", help_heading = "Problem")]
    pub power: Option<u32>,

    /// The cost as a formula in x and y, or @FILE
    #[arg(long, value_name = "FORMULA", allow_hyphen_values = true, help_heading = "Problem")]
    pub cost: Option<String>,

    /// A parameter of --cost
    #[arg(long, value_name = "NAME=SRC", value_parser = power_or_binding(), help_heading = "Problem")]
    pub p: Vec<Binding>,

    /// Let mass appear or vanish sooner than travel further than this
    #[arg(long, value_name = "L", allow_negative_numbers = true, help_heading = "Problem")]
    pub reach: Option<f64>,

    /// The same for x alone
    #[arg(long, value_name = "L", conflicts_with = "reach", help_heading = "Problem")]
    pub reach_x: Option<f64>,

    /// The same for y alone
    #[arg(long, value_name = "L", conflicts_with = "reach", help_heading = "Problem")]
    pub reach_y: Option<f64>,

    /// Give the plain entropic cost, which is not 0 for equal clouds
    #[arg(long, help_heading = "Problem")]
    pub no_debias: bool,

    /// The share of the mass by which the plan may miss its marginals [default: 1e-3]
    #[arg(long, value_name = "T", allow_negative_numbers = true, help_heading = "Solver")]
    pub tol: Option<f64>,

    /// The most iterations [default: 10000]
    #[arg(long, value_name = "N", help_heading = "Solver")]
    pub maxiter: Option<usize>,

    /// The type to compute in [default: f32 for .npy files of f32, else f64]
    #[arg(long, value_enum, help_heading = "Solver")]
    pub dtype: Option<FloatType>,

    #[command(flatten)]
    pub engine: EngineOptions,

    /// Write where each point of x goes: the mean of its targets
    #[arg(short, long, value_name = "FILE", help_heading = "Output")]
    pub output: Option<PathBuf>,

    /// Write that for these points in place of x
    #[arg(long, value_name = "SRC", requires = "output", help_heading = "Output")]
    pub map: Option<PathBuf>,

    /// Write the largest entries of each row of the plan, as rows i,j,mass
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub plan: Option<PathBuf>,

    /// How many those are
    #[arg(long, value_name = "K", default_value = "1", value_parser = at_least_one, requires = "plan", help_heading = "Output")]
    pub k: usize,

    #[command(flatten)]
    pub records: RecordOptions,
}

/// `--p` gives parameters in every command, and Python's `p` is the power. A bare digit is a binding with no name.
fn power_or_binding() -> impl TypedValueParser<Value = Binding> {
    OsStringValueParser::new().try_map(|text| match text.to_str() {
        Some(power @ ("1" | "2")) => Ok(Binding { name: String::new(), source: power.into() }),
        _ => parse_binding(&text),
    })
}
