//! Kernel reductions.
