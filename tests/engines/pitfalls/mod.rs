//! Faults that users of kernel reductions have met elsewhere, each on all three engines.

mod batches;
mod degenerate;
mod derivatives;
mod few_rows;
mod meaning;
mod neighbours;
mod passes;
mod precision;
mod rewrites;
mod selections;
mod sizes;
mod wide;
