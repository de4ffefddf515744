//! A compiler for KeOps-style kernel reductions.
//!
//! keopsc computes `a[i] = Reduce over j of F(x[i], y[j], p)`, and its derivatives, for a formula F that you give as text. It
//! never stores the N×M matrix of terms. That serves kernel sums, nearest neighbours, N-body forces, attention, regression and
//! optimal transport, on millions of points.
//!
//! # A first sum
//!
//! ```
//! use keopsc::ndarray::array;
//! use keopsc::{Args, Reduction};
//!
//! let x = array![[0.0, 0.0], [1.0, 0.0]];
//! let y = array![[0.0, 0.0], [0.0, 1.0], [3.0, 4.0]];
//! let b = [1.0, 2.0, 3.0];
//!
//! // x has a row for each i. y and b have one for each j, and l is a parameter.
//! let conv = Reduction::sum("Exp(-SqDist(x,y)/l)*b")?;
//! let args = Args::new().i("x", &x).j("y", &y).j("b", &b).param("l", 0.5);
//! let a = conv.run(&args)?;
//! assert_eq!(a.shape(), [2, 1]);
//! assert!((a[[0, 0]] - (1.0 + 2.0 * f64::exp(-2.0))).abs() < 1e-12);
//!
//! // The gradients of the sum of the outputs.
//! let [by_x, by_l] = conv.vjp(["x", "l"], &args, 1.0)?;
//! assert_eq!((by_x.shape(), by_l.ndim()), (x.shape(), 0));
//! # Ok::<(), keopsc::Error>(())
//! ```
//!
//! The dimensions and the precision, `f32` or `f64`, come from the arrays. The first run compiles the formula, and keeps the
//! code in `~/.cache/keopsc`.
//!
//! # Formulas
//!
//! A formula gives a vector for each pair. Operators work on each component, and a scalar broadcasts.
//!
//! | For | Write |
//! |---|---|
//! | Arithmetic | `+`, `-`, `*`, `/`, `**`, and the dot product `(x\|y)` |
//! | Distances | `SqDist(x,y)`, `Norm2(x-y)`, `WeightedSqDist(s,x,y)` |
//! | Functions | `Exp`, `Log`, `Sqrt`, `Rsqrt`, `Sin`, `Cos`, `Tanh`, `Erf`, `Abs`, `Sigmoid`, `Matern32` and more |
//! | Conditions | `(SqDist(x,y)<r)*b`, `IfElse(I()==J(),0,f)` |
//! | Vectors and matrices | `Sum(f)`, `Elem(f,0)`, `Concat(f,g)`, `MatVecMult(A,f)`, `TensorProd(f,g)` |
//! | Named parts | `r = Norm2(x-y)/l; (1+r)*Exp(-r)` |
//!
//! Every formula of [KeOps](https://www.kernel-operations.io) is accepted. `docs/language.md`, in the crate's source, lists all
//! the operators. A mistake gives an [`Error`] that points into the formula.
//!
//! # What to use
//!
//! | To | Use |
//! |---|---|
//! | Say what to compute | [`Reduction`], with a [`Reduce`] such as a sum, a log-sum-exp or the K least terms |
//! | Give it arrays | [`Args`], which takes [`ndarray`] arrays of any strides, slices and numbers |
//! | Find nearest neighbours | [`nearest`], or a [`Search`] for many queries |
//! | Differentiate | [`Reduction::vjp`], [`Reduction::jvp`], [`Reduction::gradient`] |
//! | Trade error for time | [`Reduction::tolerance`] for narrow kernels, [`Reduction::accuracy`] for wide ones |
//! | Choose the device, the threads or a memory budget | [`Engine`] |
//! | Know the memory beforehand, and write into your own arrays | [`Plan`] |
//! | Keep data on a GPU | [`DeviceArray`] |
#![cfg_attr(
    feature = "solve",
    doc = "| Fit a regression or a Gaussian process, or solve a transport | [`solve`] |"
)]
//!
//! # Setting up
//!
//! The crate builds with `cargo` alone. At run time it uses an NVIDIA GPU if it finds the driver and NVRTC, or else the CPU. The
//! CPU's code comes from a C compiler if there is one, and otherwise an interpreter runs the formula. **The CUDA engine has been
//! tested only on a simulated GPU.**
//!
//! | Feature | Adds | Default |
//! |---|---|---|
//! | `solve` | The solvers | On |
//! | `cli` | The `keopsc` command. A library has no use for it | On |
//! | `mpi` | Jobs over several machines. It needs Open MPI and libclang | Off |
//!
//! A debug build is fast only with this in your `Cargo.toml`:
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

#[cfg(doctest)]
#[doc = include_str!("../docs/rust.md")]
struct RustPage;
