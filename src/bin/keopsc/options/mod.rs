//! The commands and their options. The doc comments here are the help text.

mod learn;
mod transport;

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::str::FromStr;

use clap::builder::{BoolishValueParser, OsStringValueParser, TypedValueParser};
use clap::{Arg, ArgAction, Args, Parser, Subcommand, ValueEnum};
use clap_lex::OsStrExt;
use keopsc::{Device, Dtype, Emit, Precision, SumScheme, Target};
use miette::Diagnostic;

pub use self::learn::{FitOptions, Loss, ModelKind, PredictOptions, PreparedFitOptions};
pub use self::transport::TransportOptions;

const EXAMPLE: &str = "Example:
  keopsc run 'Exp(-SqDist(x,y)/l)*b' --i x=x.npy --j y=y.csv --j b=b.npy --p l=0.5 -o a.npy";
const FIT_EXAMPLE: &str = "Example:
  keopsc fit penguins.csv --target species -o model
  keopsc predict model new.csv --keep id -o predictions.csv
  keopsc fit --x X.npy --y Y.npy -o model
  keopsc predict model --x T.npy -o P.npy";
const TRANSPORT_EXAMPLE: &str = "Example:
  keopsc transport --x X.npy --y Y.npy --blur 0.05 -o moved.npy";
const SOURCES: &str =
    "SRC is a file (.npy, .npz, CSV, Parquet, PLY, .pts, .xyz, gzip), some of its columns as FILE:lon,lat,
- for standard input, numbers such as 0.5 or 1,2,3, or a grid such as grid:0:1:200,0:1:100.";

/// Computes a_i = Reduce_j F(x_i, y_j, p) for a formula F, without storing the N x M matrix
#[derive(Parser)]
#[command(name = "keopsc", version, after_help = EXAMPLE)]
pub struct CommandLine {
    #[command(subcommand)]
    pub command: Command,

    /// Log what happens; -vv and -vvv log more
    #[arg(short, long, action = ArgAction::Count, global = true, help_heading = "Logging")]
    pub verbose: u8,

    /// Whether text tables start with a header [default: told from their cells]
    #[arg(long, value_name = "yes|no", value_parser = BoolishValueParser::new(), hide_possible_values = true, global = true, help_heading = "Input")]
    pub header: Option<bool>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a reduction on arrays
    #[command(after_help = format!("{SOURCES}\n\n{EXAMPLE}"))]
    Run(RunOptions),
    /// Fit a kernel regression, a classifier or a Gaussian process
    #[command(after_help = format!("{SOURCES}\n\n{FIT_EXAMPLE}"))]
    Fit(FitOptions),
    /// Apply a fitted model to new points, and score it
    #[command(after_help = format!("{SOURCES}\n\n{FIT_EXAMPLE}"))]
    Predict(PredictOptions),
    /// Describe a fitted model
    Show {
        /// A file that fit wrote
        model: PathBuf,
    },
    /// Solve an optimal transport between two clouds of points
    #[command(after_help = format!("{SOURCES}\n\n{TRANSPORT_EXAMPLE}"))]
    Transport(TransportOptions),
    /// Fill the cache, so that runs of any size need no compiler
    #[command(mut_arg("formula", unless_kernel))]
    Compile(CompileOptions),
    /// Show how a reduction is compiled and scheduled; takes the options of run or of compile
    #[command(mut_arg("formula", unless_kernel))]
    Explain(ExplainOptions),
    /// Inspect or shrink the cache of compiled kernels
    #[command(subcommand)]
    Cache(CacheAction),
    /// Say what this machine has, and how to get what it lacks
    Doctor(DoctorOptions),
    /// Print a script that completes the commands and options in a shell
    Completions {
        /// The shell that will read it
        shell: clap_complete::Shell,
    },
}

impl Command {
    /// Whether MPI ranks do it together. They do any other command each for itself.
    pub fn is_shared(&self) -> bool {
        self.records().is_some() || matches!(self, Self::Explain(_))
    }

    pub fn records(&self) -> Option<&RecordOptions> {
        match self {
            Self::Run(RunOptions { records, .. })
            | Self::Fit(FitOptions { records, .. })
            | Self::Transport(TransportOptions { records, .. })
            | Self::Predict(PredictOptions { records, .. }) => Some(records),
            _ => None,
        }
    }
}

#[derive(Args)]
pub struct DoctorOptions {
    /// Also check each engine against a plain evaluation in f64
    #[arg(long)]
    pub verify: bool,

    /// Check only this device, and fail unless it does the work: cpu, interpreter, cuda or cuda:N
    #[arg(long, requires = "verify", value_parser = device)]
    pub device: Option<DeviceChoice>,

    /// The rows and columns of the largest runs, which take at least what fills a GPU's tiles [default: 521,1061]
    #[arg(long, value_name = "N,M", requires = "verify", value_parser = check_size)]
    pub size: Option<[usize; 2]>,

    /// Run only the checks with this text in their names; can be repeated
    #[arg(long, value_name = "TEXT", requires = "verify")]
    pub check: Vec<String>,
}

#[derive(Subcommand)]
pub enum CacheAction {
    /// List the kernels, the most recently used first
    List,
    /// Check every entry, and exit with 1 if one is damaged
    Verify,
    /// Remove damaged entries, then the least recently used ones that `compile` did not make
    Prune {
        /// The size to shrink to, such as 100M [default: 1G]
        #[arg(long, value_name = "SIZE", value_parser = size)]
        max_size: Option<usize>,
    },
    /// Remove every entry, even those that `compile` made
    Clear,
}

/// What is computed.
#[derive(Args)]
pub struct FormulaOptions {
    /// The formula, or @FILE to read it from a file
    #[arg(required = true)]
    pub formula: Option<String>,

    /// The reduction, by its KeOps name in any letter case: Min, ArgKMin, LogSumExp, None...
    #[arg(long, value_name = "NAME", default_value = "Sum")]
    pub reduce: String,

    /// How many values KMin and its kin keep
    #[arg(long, value_parser = at_least_one)]
    pub k: Option<usize>,

    /// The weight of LogSumExp or SumSoftMaxWeight, or @FILE
    #[arg(long, value_name = "FORMULA")]
    pub weight: Option<String>,

    /// The index that is reduced, or both
    #[arg(long, value_enum, ignore_case = true, default_value = "j")]
    pub over: Over,

    /// Leave out the pairs with i = j
    #[arg(long)]
    pub exclude_self: bool,

    /// How sums are accumulated: block, kahan or f64 [default: block]
    #[arg(long, value_name = "SCHEME", value_parser = by_library::<SumScheme>)]
    pub sum: Option<SumScheme>,

    /// The bits that wide f32 products keep on a GPU's tensor cores: exact, tf32 or bf16 [default: exact]
    #[arg(long, value_name = "BITS", value_parser = by_library::<Precision>)]
    pub precision: Option<Precision>,

    /// Declare a variable by a KeOps alias, such as 'x=Vi(3)'
    #[arg(long, value_name = "DECL")]
    pub var: Vec<String>,

    /// Give the gradient by this variable in place of the value
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub grad: Vec<String>,

    /// The type to compute in [default: for run, that of the widest float .npy, or f64 if that would lose digits]
    #[arg(long, value_enum, ignore_case = true)]
    pub dtype: Option<FloatType>,
}

/// What it is computed on.
#[derive(Args)]
#[command(next_help_heading = "Arrays")]
pub struct ArrayOptions {
    /// Bind a variable that has a row for each i; NAME may be a position, as in 0=x.npy
    #[arg(long, value_name = "NAME=SRC", value_parser = binding())]
    pub i: Vec<Binding>,

    /// Bind a variable that has a row for each j
    #[arg(long, value_name = "NAME=SRC", value_parser = binding())]
    pub j: Vec<Binding>,

    /// Bind a parameter
    #[arg(long, value_name = "NAME=SRC", value_parser = binding())]
    pub p: Vec<Binding>,

    /// Bind a variable that has a value for each pair
    #[arg(long, value_name = "NAME=SRC", value_parser = binding())]
    pub ij: Vec<Binding>,

    /// Keep only these blocks of pairs: one row i0,i1,j0,j1 for each
    #[arg(long, value_name = "FILE", conflicts_with = "blocks")]
    pub ranges: Option<PathBuf>,

    /// Keep only these diagonal blocks: one row rows,columns for each
    #[arg(long, value_name = "FILE")]
    pub blocks: Option<PathBuf>,

    /// Keep only the listed pairs: a table with each row's indices and -1 for none, or offsets and then indices
    #[arg(long, value_name = "FILE")]
    pub pairs: Vec<PathBuf>,

    /// What --grad applies to the values; a single number is broadcast [default: 1]
    #[arg(long, value_name = "SRC", requires = "grad")]
    pub cotangent: Option<PathBuf>,

    /// Give the derivative in this direction in place of the value
    #[arg(long, value_name = "NAME=SRC", value_parser = binding(), conflicts_with = "grad")]
    pub tangent: Vec<Binding>,
}

/// Where it is computed.
#[derive(Args)]
#[command(next_help_heading = "Engine")]
pub struct EngineOptions {
    /// auto, cpu, interpreter, cuda, cuda:N, or several GPUs as cuda:0,1
    #[arg(long, default_value = "auto", value_parser = device)]
    pub device: DeviceChoice,

    /// How many CPU threads to use [default: one for each core]
    #[arg(long, value_name = "N", value_parser = at_least_one)]
    pub threads: Option<usize>,

    /// The budget for working memory on each device, such as 512M or 2G [default: a share of what is free]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub memory: Option<usize>,
}

#[derive(Args)]
pub struct RunOptions {
    #[command(flatten)]
    pub formula: FormulaOptions,
    #[command(flatten)]
    pub arrays: ArrayOptions,
    #[command(flatten)]
    pub pruning: PruningOptions,
    #[command(flatten)]
    pub engine: EngineOptions,

    /// One file for each output, values before indices: .npy, or else CSV [default: CSV on stdout]
    #[arg(short, long, value_name = "FILE", help_heading = "Output")]
    pub output: Vec<PathBuf>,
    #[command(flatten)]
    pub records: RecordOptions,
}

/// Which pairs may be skipped.
#[derive(Args)]
#[command(next_help_heading = "Pruning")]
pub struct PruningOptions {
    /// Allow an error of T times the sum of |F| in each sum, or of T in a log-sum
    #[arg(long, value_name = "T")]
    pub tol: Option<f64>,

    /// Interpolate far pairs, to a relative error of E: linear time for points of up to 4 dimensions
    #[arg(long, value_name = "E", allow_negative_numbers = true)]
    pub accuracy: Option<f64>,

    /// Visit every pair
    #[arg(long)]
    pub no_prune: bool,
}

/// What is measured.
#[derive(Args)]
#[command(next_help_heading = "Output")]
pub struct RecordOptions {
    /// Run N times, and report the best time
    #[arg(long, value_name = "N", default_value = "1", value_parser = at_least_one)]
    pub repeat: usize,

    /// Write the engine, the times and the memory as JSON
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,

    /// Write a timeline of compiling, packing, copies, launches and live bytes, for Perfetto
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,
}

#[derive(Args)]
#[command(next_help_heading = "Kernels")]
pub struct KernelOptions {
    /// sm_NN, x86-64-vN or host [default: the GPU if there is one, and host]
    #[arg(long, value_name = "T", value_delimiter = ',', value_parser = by_library::<Target>)]
    pub target: Vec<Target>,

    /// Write this stage of the kernel for large N
    #[arg(long, value_name = "STAGE", value_enum, ignore_case = true)]
    pub emit: Option<Stage>,
}

#[derive(Args)]
pub struct CompileOptions {
    #[command(flatten)]
    pub formula: FormulaOptions,
    #[command(flatten)]
    pub kernels: KernelOptions,

    /// Where --emit writes, one file for each target [default: stdout]
    #[arg(short, long, value_name = "FILE", requires = "emit", help_heading = "Kernels")]
    pub output: Vec<PathBuf>,

    #[command(flatten)]
    pub fit: PreparedFitOptions,

    /// A parameter of --kernel; only its length matters
    #[arg(long, value_name = "NAME=SRC", value_parser = binding(), conflicts_with = "formula", help_heading = "For fit and predict")]
    pub p: Vec<Binding>,
}

#[derive(Args)]
pub struct ExplainOptions {
    #[command(flatten)]
    pub run: RunOptions,
    #[command(flatten)]
    pub kernels: KernelOptions,
    #[command(flatten)]
    pub fit: PreparedFitOptions,
}

fn unless_kernel(formula: Arg) -> Arg {
    formula.required(false).required_unless_present("kernel")
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Over {
    J,
    I,
    Ij,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum FloatType {
    #[value(alias = "float32")]
    F32,
    #[value(alias = "float64")]
    F64,
}

impl From<FloatType> for Dtype {
    fn from(precision: FloatType) -> Self {
        match precision {
            FloatType::F32 => Self::F32,
            FloatType::F64 => Self::F64,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Stage {
    Ir,
    Source,
    Ptx,
    Cubin,
    Graph,
    Simplified,
    Fused,
    Gemms,
    Tape,
}

impl From<Stage> for Emit {
    fn from(stage: Stage) -> Self {
        match stage {
            Stage::Ir => Self::Ir,
            Stage::Source => Self::Source,
            Stage::Ptx => Self::Ptx,
            Stage::Cubin => Self::Cubin,
            Stage::Graph => Self::Graph,
            Stage::Simplified => Self::Simplified,
            Stage::Fused => Self::Fused,
            Stage::Gemms => Self::Gemms,
            Stage::Tape => Self::Tape,
        }
    }
}

/// `NAME=SRC`.
#[derive(Clone)]
pub struct Binding {
    pub name: String,
    pub source: PathBuf,
}

fn binding() -> impl TypedValueParser<Value = Binding> {
    OsStringValueParser::new().try_map(|text: OsString| parse_binding(&text))
}

fn parse_binding(text: &OsStr) -> Result<Binding, &'static str> {
    match text.split_once("=").map(|(name, source)| (name.to_str().map(str::trim), source)) {
        Some((Some(name), source)) if !name.is_empty() && !source.is_empty() => {
            Ok(Binding { name: name.to_owned(), source: source.into() })
        }
        _ => Err("expected NAME=SRC, such as x=points.npy or l=0.5"),
    }
}

#[derive(Clone)]
pub struct DeviceChoice {
    pub device: Device,
    /// Whether a GPU will do, and none is named.
    pub is_any_gpu: bool,
}

fn device(text: &str) -> Result<DeviceChoice, String> {
    let device = by_library(text)?;
    let is_any_gpu = matches!(device, Device::Auto | Device::Cuda(_)) && !text.contains(':');
    Ok(DeviceChoice { device, is_any_gpu })
}

/// Parses with the library, and keeps its advice.
fn by_library<T: FromStr<Err = keopsc::Error>>(text: &str) -> Result<T, String> {
    text.parse().map_err(|error: keopsc::Error| match error.help() {
        Some(help) => format!("{error}; {help}"),
        None => error.to_string(),
    })
}

fn at_least_one(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|&count| count >= 1).ok_or("expected a whole number of at least 1")
}

/// The reference's time grows with N x M, and its memory with N + M.
fn check_size(text: &str) -> Result<[usize; 2], &'static str> {
    let count = |text: &str| at_least_one(text.trim()).ok().filter(|&count| count <= 100_000);
    let size = text.split_once(',').and_then(|(n, m)| Some([count(n)?, count(m)?]));
    size.ok_or("expected two whole numbers from 1 to 100000, such as 20000,5000")
}

/// Bytes, with an optional power of 1024: `512M`, `1.5GiB`.
fn size(text: &str) -> Result<usize, &'static str> {
    let upper = text.trim().to_ascii_uppercase();
    let (number, unit) = upper.split_at(upper.find(char::is_alphabetic).unwrap_or(upper.len()));
    let prefix = unit.strip_suffix("IB").or(unit.strip_suffix('B')).unwrap_or(unit);
    let power = ["", "K", "M", "G", "T"].iter().position(|&known| known == prefix);
    match (number.trim().parse::<f64>(), power) {
        (Ok(number), Some(power)) if number >= 0.0 => Ok((number * 1024_f64.powi(power as i32)) as usize),
        _ => Err("expected a size such as 65536, 512M or 2G"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_powers_of_1024() {
        for (text, bytes) in
            [("0", 0), ("100", 100), ("64k", 1 << 16), ("512MB", 1 << 29), ("1.5 GiB", 3 << 29)]
        {
            assert_eq!(size(text), Ok(bytes), "{text}");
        }
        for text in ["", "M", "-1M", "2X", "inf", "1,5G"] {
            assert!(size(text).is_err(), "{text}");
        }
    }
}
