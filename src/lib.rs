//! A compiler for KeOps-style kernel reductions.
//!
//! keopsc computes `a[i] = Reduce over j of F(x[i], y[j], p)` for a formula F, without storing the N×M matrix. The
//! formula is compiled to tiled CUDA or to CPU vector code, and kept in an on-disk cache.
//!
//! ```
//! use keopsc::ndarray::array;
//! use keopsc::{Args, Reduction};
//!
//! let x = array![[0.0, 0.0], [1.0, 0.0]];
//! let y = array![[0.0, 0.0], [0.0, 1.0], [3.0, 4.0]];
//! let b = [1.0, 2.0, 3.0];
//!
//! let conv = Reduction::sum("Exp(-SqDist(x,y)/l)*b")?;
//! let args = Args::new().i("x", &x).j("y", &y).j("b", &b).param("l", 0.5);
//! let a = conv.run(&args)?; // dimensions come from the arrays
//! assert_eq!(a.shape(), [2, 1]);
//! assert!((a[[0, 0]] - (1.0 + 2.0 * f64::exp(-2.0))).abs() < 1e-12);
//!
//! let [dx, dl] = conv.vjp(["x", "l"], &args, 1.0)?;
//! assert_eq!((dx.shape(), dl.ndim()), (x.shape(), 0));
//! # Ok::<(), keopsc::Error>(())
//! ```
//!
//! A [`Reduction`] says what to compute, and [`Args`] binds its variables. An [`Engine`] chooses the device. A
//! [`Plan`] states its memory before it runs, and writes into the caller's arrays.
//!
//! The default features are `solve`, for the solvers, and `cli`, for the command. A debug build is fast only with this in
//! your `Cargo.toml`:
//!
//! ```toml
//! [profile.dev.package."*"]
//! opt-level = 3
//! ```

#![forbid(unsafe_code)]
#![warn(missing_docs)]
// The executor has parts that only the solvers call.
#![cfg_attr(not(feature = "solve"), allow(dead_code, unused_imports))]

mod api;
mod base;
mod compiler;
mod exec;
mod farfield;
#[cfg(feature = "solve")]
mod linalg;
mod prune;
#[cfg(feature = "solve")]
pub mod solve;
mod spatial;

#[cfg(feature = "mpi")]
pub use keopsc_runtime::communicator::mpi;
pub use {half, ndarray};

pub use api::{
    Args, Destination, Device, DeviceArray, Emit, Engine, EngineBuilder, EngineKind, Float, Neighbors,
    Operand, Output, Plan, Reduce, Reduction, Report, Search, Target, Usage, nearest,
};
pub use base::Precision;
pub use base::{Axis, Dtype, Error, ErrorKind, Result};
pub use compiler::lower::SumScheme;
#[doc(hidden)]
pub use exec::diagnostics;
pub use exec::{Element, Integer, PairList, Progress, Pruning, Ranks, SparseRows};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
