//! Linear operators, Krylov solvers, dense factors and a quasi-Newton method. It knows no kernel function.

pub mod bfgs;
pub mod cg;
pub mod dense;
pub mod minres;
mod operator;
mod outcome;
mod vectors;

pub use operator::{LinearOperator, Preconditioner, add_multiple, dot};
pub use outcome::{Outcome, Stop};
pub use vectors::Vectors;
