//! Generated tests: random formulas and sweeps, against a reference that shares nothing with the compiler.
//!
//! `KEOPSC_TEST_SEED` sets the first seed of the random tests, and `KEOPSC_TEST_CASES` how many seeds each takes.

mod check;
mod formulas;
mod functions;
mod properties;
mod reference;
mod shrink;
mod sweeps;
mod wide;
