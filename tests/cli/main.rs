//! Runs the `keopsc` binary as a user would.

mod bad_input;
mod caching;
mod compile;
mod derivatives;
mod doctor;
mod engines;
mod files;
mod run;
mod support;
