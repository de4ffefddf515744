//! Pruning never changes an index, keeps sums within their tolerance, and skips what it should.
//!
//! `KEOPSC_TEST_SEED` sets the first seed of the random tests, and `KEOPSC_TEST_CASES` how many seeds each takes.

mod clouds;
mod decisions;
mod formulas;
mod properties;
mod uses;
