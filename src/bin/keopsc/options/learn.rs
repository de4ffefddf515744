//! The options of `fit` and `predict`, and those by which `compile` prepares for them.

use std::path::PathBuf;

use clap::builder::BoolishValueParser;
use clap::{ArgAction, Args, ValueEnum};

use super::{Binding, EngineOptions, FloatType, RecordOptions, at_least_one, binding};

#[derive(Args)]
pub struct FitOptions {
    /// A table with the features and the target in named columns
    #[arg(requires = "target", required_unless_present = "x", conflicts_with_all = ["x", "y"])]
    pub table: Option<PathBuf>,

    /// The column to predict; one of text makes a classifier
    #[arg(
        long,
        value_name = "COLUMN",
        requires = "table",
        conflicts_with = "x",
        help_heading = "From a table"
    )]
    pub target: Vec<String>,

    /// The columns to use [default: all others but identifiers]
    #[arg(
        long,
        value_name = "COLUMN",
        requires = "table",
        conflicts_with = "x",
        help_heading = "From a table"
    )]
    pub features: Vec<String>,

    /// Columns to leave out
    #[arg(
        long,
        value_name = "COLUMN",
        requires = "table",
        conflicts_with = "x",
        help_heading = "From a table"
    )]
    pub drop: Vec<String>,

    /// Columns to take as categories, even if they hold numbers
    #[arg(
        long,
        value_name = "COLUMN",
        requires = "table",
        conflicts_with = "x",
        help_heading = "From a table"
    )]
    pub categorical: Vec<String>,

    /// The training points, with a row for each
    #[arg(long, value_name = "SRC", allow_hyphen_values = true, requires = "y")]
    pub x: Option<PathBuf>,

    /// The targets, with a row for each point; with --classify, the labels
    #[arg(long, value_name = "SRC", allow_hyphen_values = true, requires = "x")]
    pub y: Option<PathBuf>,

    /// Take the targets as class labels, which may be text or numbers
    #[arg(long)]
    pub classify: bool,

    /// Weigh each class inversely to its size
    #[arg(long)]
    pub balanced: bool,

    /// A weight for each point; with a table, the name of their column
    #[arg(long, value_name = "SRC", allow_hyphen_values = true)]
    pub weights: Option<PathBuf>,

    /// falkon: regression or classification on centres; gp: a Gaussian process
    #[arg(long, value_enum, ignore_case = true, default_value = "falkon")]
    pub model: ModelKind,

    /// Fit no intercept
    #[arg(long)]
    pub no_intercept: bool,

    /// gaussian or rbf, laplacian, matern[:NU], rational_quadratic, periodic, linear, polynomial[:DEGREE], ntk[:DEPTH],
    /// a formula in x and y, or @FILE [default: gaussian; matern:1.5 for gp]
    #[arg(long, value_name = "NAME|FORMULA", allow_hyphen_values = true, help_heading = "Kernel")]
    pub kernel: Option<String>,

    /// The kernel's width, or one for each column; short for --p sigma=S [default: chosen from the data]
    #[arg(long, value_name = "S", value_delimiter = ',', action = ArgAction::Set, allow_negative_numbers = true, help_heading = "Kernel")]
    pub sigma: Vec<f64>,

    /// Set a parameter of the kernel
    #[arg(long, value_name = "NAME=SRC", value_parser = binding(), num_args = 1.., help_heading = "Kernel")]
    pub p: Vec<Binding>,

    #[command(flatten)]
    pub solver: SolverOptions,
    #[command(flatten)]
    pub falkon: FalkonOptions,
    #[command(flatten)]
    pub process: ProcessOptions,
    #[command(flatten)]
    pub engine: EngineOptions,

    /// The model file to write
    #[arg(short, long, value_name = "MODEL", help_heading = "Output")]
    pub output: PathBuf,
    #[command(flatten)]
    pub records: RecordOptions,
}

#[derive(Args)]
#[command(next_help_heading = "Solver")]
pub struct SolverOptions {
    /// auto, direct or iterative; for gp: auto, cholesky, vecchia or iterative
    #[arg(long, value_name = "NAME", default_value = "auto")]
    pub method: String,

    /// The seed of all random choices
    #[arg(long, value_name = "S", default_value = "0")]
    pub seed: u64,

    /// The most iterations [default: 100; 200 for gp]
    #[arg(long, value_name = "N")]
    pub maxiter: Option<usize>,

    /// Interpolate the products with the kernel matrix, to a relative error of E
    #[arg(long, value_name = "E", allow_negative_numbers = true)]
    pub accuracy: Option<f64>,

    /// The model's type [default: that of the widest float .npy, or f64 if that would lose digits]
    #[arg(long, value_enum, ignore_case = true)]
    pub dtype: Option<FloatType>,
}

#[derive(Args)]
#[command(next_help_heading = "Falkon")]
pub struct FalkonOptions {
    /// The weight of the model's squared norm, beside the mean loss [default: chosen from the data]
    #[arg(long, value_name = "L", allow_negative_numbers = true)]
    pub penalty: Option<f64>,

    /// Standardise the features [default: chosen from the data, unless a stated number has their units]
    #[arg(long, value_name = "yes|no", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub standardize: Option<bool>,

    /// The loss; logistic needs --classify, or targets of -1 and 1 [default: squared]
    #[arg(long, value_enum, ignore_case = true)]
    pub loss: Option<Loss>,

    /// How many centres to draw from the rows [default: 1000, and up to 4000 while validation gains by them]
    #[arg(long, alias = "centres", value_name = "M", value_parser = at_least_one)]
    pub centers: Option<usize>,

    /// Take these rows, from 0, as the centres
    #[arg(long, alias = "centre-rows", value_name = "SRC")]
    pub center_rows: Option<PathBuf>,

    /// Take these points as the centres
    #[arg(long, alias = "centre-points", value_name = "SRC", allow_hyphen_values = true, conflicts_with_all = ["centers", "center_rows"])]
    pub center_points: Option<PathBuf>,

    /// Move the centres by k-means
    #[arg(long)]
    pub kmeans: bool,

    /// The relative residual at which the fit has converged [default: 1e-4 in f32, 1e-7 in f64]
    #[arg(long, value_name = "R", allow_negative_numbers = true)]
    pub rtol: Option<f64>,

    /// Add E times M to the diagonal of the centres' matrix [default: 0]
    #[arg(long, value_name = "E", allow_negative_numbers = true)]
    pub jitter: Option<f64>,
}

#[derive(Args)]
#[command(next_help_heading = "Gaussian process")]
pub struct ProcessOptions {
    /// Learn a parameter of the kernel from this value on; one that --p sets is not learned
    #[arg(long, value_name = "NAME=SRC", value_parser = binding(), num_args = 1..)]
    pub start: Vec<Binding>,

    /// What the kernel is multiplied by [default: learned]
    #[arg(long, value_name = "V", allow_negative_numbers = true)]
    pub variance: Option<f64>,

    /// The variance of the noise, or one for each point [default: learned]
    #[arg(long, value_name = "SRC", allow_hyphen_values = true)]
    pub noise: Option<PathBuf>,

    /// The neighbours of a point in Vecchia's likelihood [default: 31]
    #[arg(long, alias = "neighbours", value_name = "M", value_parser = at_least_one)]
    pub neighbors: Option<usize>,
}

impl FitOptions {
    /// An option that is given, though it belongs to the other kind of model.
    pub fn misplaced(&self) -> Option<&'static str> {
        let (falkon, process) = (&self.falkon, &self.process);
        let others = match self.model {
            ModelKind::Falkon => &[
                ("--start", !process.start.is_empty()),
                ("--variance", process.variance.is_some()),
                ("--noise", process.noise.is_some()),
                ("--neighbors", process.neighbors.is_some()),
            ][..],
            ModelKind::Gp => &[
                ("--classify", self.classify),
                ("--balanced", self.balanced),
                ("--penalty", falkon.penalty.is_some()),
                ("--standardize", falkon.standardize.is_some()),
                ("--loss", falkon.loss.is_some()),
                ("--centers", falkon.centers.is_some()),
                ("--center-rows", falkon.center_rows.is_some()),
                ("--center-points", falkon.center_points.is_some()),
                ("--kmeans", falkon.kmeans),
                ("--rtol", falkon.rtol.is_some()),
                ("--jitter", falkon.jitter.is_some()),
            ],
        };
        others.iter().find_map(|&(name, is_given)| is_given.then_some(name))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum ModelKind {
    Falkon,
    Gp,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Loss {
    Squared,
    Logistic,
}

#[derive(Args)]
pub struct PredictOptions {
    /// A file that fit wrote
    pub model: PathBuf,

    /// A table with the model's columns, in any order; if it has the target too, prints the test score
    #[arg(required_unless_present = "x", conflicts_with_all = ["x", "y"])]
    pub table: Option<PathBuf>,

    /// Columns of the table to copy to the output
    #[arg(long, value_name = "COLUMN", requires = "table", conflicts_with = "x")]
    pub keep: Vec<String>,

    /// The points, with a row for each
    #[arg(long, value_name = "SRC")]
    pub x: Option<PathBuf>,

    /// The true targets or labels; prints the test score
    #[arg(long, value_name = "SRC")]
    pub y: Option<PathBuf>,

    #[command(flatten)]
    pub engine: EngineOptions,

    /// Where the predictions go: .npy, .tsv, .png for a grid, or else CSV [default: CSV on stdout, unless --y is given]
    #[arg(short, long, value_name = "FILE", help_heading = "Output")]
    pub output: Option<PathBuf>,

    /// Write a classifier's score for each class in place of its label
    #[arg(long, help_heading = "Output")]
    pub scores: bool,

    /// Write a logistic classifier's probability for each class in place of its label
    #[arg(long, conflicts_with = "scores", help_heading = "Output")]
    pub probabilities: bool,

    /// Write a Gaussian process's standard deviations after its means
    #[arg(long, group = "posterior", help_heading = "Output")]
    pub std: bool,

    /// Write K joint samples of a Gaussian process in place of its means
    #[arg(long, value_name = "K", value_parser = at_least_one, group = "posterior", help_heading = "Output")]
    pub samples: Option<usize>,

    /// Leave the noise of a new observation out of those
    #[arg(long, requires = "posterior", help_heading = "Output")]
    pub no_noise: bool,

    /// The seed of the samples
    #[arg(long, value_name = "S", default_value = "0", requires = "samples", help_heading = "Output")]
    pub seed: u64,
    #[command(flatten)]
    pub records: RecordOptions,
}

/// The fit that `compile` and `explain` take in place of a formula.
#[derive(Args)]
#[command(next_help_heading = "For fit and predict")]
pub struct PreparedFitOptions {
    /// The kernel, as for fit
    #[arg(
        long,
        value_name = "NAME|FORMULA",
        requires = "dim",
        conflicts_with_all = ["formula", "reduce", "k", "weight", "over", "sum", "grad"]
    )]
    pub kernel: Option<String>,

    /// The columns of a point
    #[arg(long, value_name = "D", value_parser = at_least_one, requires = "kernel", conflicts_with = "formula")]
    pub dim: Option<usize>,

    /// The columns of the targets, or the number of classes
    #[arg(long, value_name = "T", default_value = "1", value_parser = at_least_one, conflicts_with = "formula")]
    pub outputs: usize,

    /// As for fit; its value changes no kernel
    #[arg(long, value_name = "S", conflicts_with = "formula")]
    pub sigma: Option<f64>,
}
