//! One suite for the interpreter, the native engine and CUDA, through the public API.

mod api;
mod corpus;
mod device;
mod far_field;
mod generated;
mod gpu;
mod graphs;
mod pitfalls;
mod points;
mod pruning;
mod ranks;
mod solvers;
mod streams;
mod support;
mod workloads;
