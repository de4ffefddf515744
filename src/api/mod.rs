//! The public types, and the checks between them and the compiler.

mod args;
mod binding;
mod device;
mod device_array;
mod engine;
mod float;
mod inspect;
mod instance;
mod instantiated;
#[cfg(feature = "mpi")]
mod mpi;
mod neighbors;
mod output;
mod plan;
mod recent;
mod reduction;
mod report;
mod search;
mod shortened;
mod slabs;
mod summed;

pub use args::{Args, Operand};
pub use device::Device;
pub use device_array::DeviceArray;
pub use engine::{Engine, EngineBuilder};
pub use float::Float;
pub use inspect::{Emit, Target};
pub use neighbors::{Neighbors, nearest};
pub use output::{Destination, Output};
pub use plan::Plan;
pub(crate) use recent::Recent;
pub use reduction::Reduction;
pub use report::{Report, Usage};
pub use search::Search;

pub use crate::compiler::language::Reduce;
pub use crate::exec::EngineKind;

// Pruning is the only source of blocks.
type ShardPlan = crate::exec::ShardPlan<crate::prune::Pruner>;
type Workspace = crate::exec::Workspace<crate::prune::Pruner>;
