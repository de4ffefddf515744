//! The formula language: gives a syntax tree its meaning as a graph, and checks dimensions on the way.

mod calculus;
mod call;
mod checks;
mod complex;
mod conditions;
mod elaborate;
mod operators;
mod readings;
mod recipe;
mod reductions;
mod sequences;
mod tensors;
mod variables;

pub use checks::Check;
pub use readings::Reading;
pub use recipe::{Clause, Derivation, Formula, Half, Meaning, Pairing, Recipe, SAVED};
pub use reductions::Reduce;
pub use variables::{Declarations, Shape, Variable, describe_role};
