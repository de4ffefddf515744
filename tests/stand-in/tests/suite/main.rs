//! Runs kernels compiled by the real NVRTC on the stand-in.

mod c_interface;
mod execution;
mod faults;
mod harness;
mod math;
mod resources;
mod streams;
mod warps;
