//! Solvers: kernel operators, kernel ridge regression, Falkon, estimators, Gaussian processes and optimal transport.
//!
//! Each states its memory before it starts, keeps to the engine's budget, reports its progress, can be cancelled, and
//! says why it stopped. Arrays have one row for each point, are on the host or a GPU, and may have any strides or float type.
//! `docs/models.md`, `docs/solvers.md` and `docs/transport.md` are the manual.

mod costs;
mod estimator;
mod falkon;
mod kernel;
mod matrix;
mod model;
mod operator;
mod planner;
mod points;
mod process;
mod random;
mod reductions;
mod resident;
mod ridge;
mod scaling;
mod sinkhorn;
mod status;
mod system;
mod vecchia;

pub use costs::Costs;
pub use estimator::{Estimator, EstimatorPlan, Scores, Summary};
pub use falkon::{Falkon, FalkonPlan, Method};
pub use kernel::Kernel;
pub use matrix::Storage;
pub use model::{AnyModel, Model};
pub use operator::Operator;
pub use process::{
    GaussianProcess, LogLikelihood, Posterior, Process, ProcessMethod, ProcessPlan, ProcessSummary,
};
#[doc(hidden)]
pub use ridge::Reduced;
pub use ridge::{Cholesky, CholeskyPlan, Ridge, RidgePlan};
pub use scaling::Scaling;
pub use sinkhorn::{Cloud, Coupling, Divergence, Sinkhorn, SinkhornPlan};
pub use status::{Stage, Status};

pub use crate::linalg::{Outcome, Stop};
