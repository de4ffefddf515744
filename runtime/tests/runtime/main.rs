//! Tests of all that the runtime does without a GPU.

mod cc;
mod driver;
mod native;
mod nvrtc;
mod support;
