//! Linear operators, Krylov solvers, dense factors and a quasi-Newton method. It knows no kernel function.

pub mod bfgs;
pub mod cg;
pub mod dense;
pub mod minres;
mod operator;
mod outcome;

pub use operator::{LinearOperator, Preconditioner, Shifted, add_multiple, dot};
pub use outcome::{Outcome, Stop};
