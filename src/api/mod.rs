//! The public types, and the checks between them and the compiler.

mod args;
mod binding;
mod device_array;
mod engine;
mod inspect;
mod instance;
mod output;
mod plan;
mod recent;
mod reduction;
mod unbroadcast;

pub use args::{Args, Element, Operand};
pub use device_array::DeviceArray;
pub use engine::{Device, Engine, EngineBuilder, EngineKind};
pub use inspect::{Emit, Target};
pub use output::{Destination, Output};
pub use plan::{Plan, Report};
pub use reduction::Reduction;
