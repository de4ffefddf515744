//! One suite for the interpreter, the native engine and CUDA, through the public API.

mod api;
mod corpus;
mod generated;
mod pitfalls;
mod support;
mod workloads;
