//! How far a solver has come.

use std::fmt;
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};

use crate::base::{Error, ErrorKind, Result, bad_input, lock};

/// What a solver is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Stage {
    /// Looking for values that are not finite.
    #[default]
    Checking,
    /// Evaluating the kernel.
    Evaluating,
    /// Factoring a matrix.
    Factoring,
    /// Iterating. The total is the most iterations that it may take.
    Iterating,
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["checking", "evaluating", "factoring", "iterating"][*self as usize])
    }
}

/// How far a solver has come. One status may be reported many times, so that a long step can be cancelled.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Status {
    stage: Stage,
    done: u64,
    total: u64,
    residual: Option<f64>,
}

impl Status {
    /// What it is doing. A stage may come more than once.
    pub fn stage(self) -> Stage {
        self.stage
    }

    /// The steps of this stage that are done.
    pub fn done(self) -> u64 {
        self.done
    }

    /// The steps of this stage.
    pub fn total(self) -> u64 {
        self.total
    }

    /// The relative residual, while it iterates.
    pub fn residual(self) -> Option<f64> {
        self.residual
    }
}

type Callback = dyn Fn(Status) -> ControlFlow<()> + Send + Sync;

/// The user's callback, if there is one, and what it was last told.
#[derive(Clone, Default)]
pub struct Watch {
    shared: Option<Arc<(Mutex<Status>, Box<Callback>)>>,
    is_quiet: bool,
}

impl fmt::Debug for Watch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_set() { "a callback" } else { "no callback" })
    }
}

impl Watch {
    pub fn new(callback: impl Fn(Status) -> ControlFlow<()> + Send + Sync + 'static) -> Self {
        Self { shared: Some(Arc::new((Mutex::default(), Box::new(callback)))), is_quiet: false }
    }

    /// For a step within an iteration, whose own stages are not worth reporting.
    pub fn quiet(&self) -> Self {
        Self { is_quiet: true, ..self.clone() }
    }

    pub fn is_set(&self) -> bool {
        self.shared.is_some()
    }

    fn tell(&self, new: Option<Status>) -> Result<()> {
        let Some((last, callback)) = self.shared.as_deref() else { return Ok(()) };
        let status = {
            let mut last = lock(last);
            *last = new.filter(|_| !self.is_quiet).unwrap_or(*last);
            *last
        };
        match callback(status) {
            ControlFlow::Continue(()) => Ok(()),
            ControlFlow::Break(()) => Err(cancelled()),
        }
    }

    pub fn report(&self, stage: Stage, done: usize, total: usize) -> Result<()> {
        self.tell(Some(Status { stage, done: done as u64, total: total as u64, residual: None }))
    }

    pub fn factoring(&self) -> impl Fn(usize, usize) -> Result<()> {
        |done, total| self.report(Stage::Factoring, done, total)
    }

    pub fn iteration(&self, done: usize, total: usize, residual: Option<f64>) -> Result<()> {
        self.tell(Some(Status { stage: Stage::Iterating, done: done as u64, total: total as u64, residual }))
    }

    /// Gives the callback a chance to cancel.
    pub fn pulse(&self) -> Result<()> {
        self.tell(None)
    }
}

/// Refuses a setting that is negative or not finite.
pub fn check_amount(name: &str, value: f64) -> Result<()> {
    if value.is_finite() && value >= 0.0 {
        return Ok(());
    }
    Err(bad_input!("the {name} must be finite and not negative, not {value}"))
}

pub fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "the solver was cancelled")
}
