//! Runs the `keopsc` binary as a user would.

mod bad_input;
mod caching;
mod compile;
mod derivatives;
mod digits;
mod doctor;
mod engines;
mod files;
mod formats;
mod graphs;
mod help;
mod learn;
mod planted;
#[cfg(feature = "mpi")]
mod ranks;
mod run;
mod scale;
mod support;
mod tables;
mod transport;
