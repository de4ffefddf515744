//! The memory contract: budgets, streaming, several devices and ranks, faults, and leaks.
//!
//! The heap and the stand-in are counted and set for the whole process, so these tests have a binary of their own, and
//! take turns.

mod books;
mod budgets;
#[path = "../engines/support/driver.rs"]
mod driver;
mod far_field;
mod faults;
mod graphs;
mod growth;
mod jobs;
mod libraries;
mod pruning;
mod sharing;
mod solvers;
