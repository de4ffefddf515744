//! Runs the crate's code without the GIL, while Ctrl-C and `fork` still work.
//!
//! A child inherits locks, but not the threads that hold them. So a fork waits at a gate until every running call is
//! at a progress report, where it holds no lock that another call needs.

use std::cell::Cell;
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::sleep;
use std::time::{Duration, Instant};

use keopsc::solve::Status;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::error::{Failure, Result};
use crate::warnings;

/// Taking the GIL can cost 5 ms while another thread runs Python.
const SIGNAL_PERIOD: Duration = Duration::from_millis(100);
const GATE_PERIOD: Duration = Duration::from_micros(200);

// Plain counters, since the gate's own state must survive a fork at any moment.
static CALLS: AtomicUsize = AtomicUsize::new(0);
static FORKS: AtomicUsize = AtomicUsize::new(0);

struct Call {
    checked: Instant,
    progress: Option<Py<PyAny>>,
    told: Option<String>,
    raised: Option<PyErr>,
}

thread_local! {
    static CURRENT: Cell<Option<Call>> = const { Cell::new(None) };
}

fn enter() {
    CALLS.fetch_add(1, SeqCst);
    while FORKS.load(SeqCst) > 0 {
        leave();
        sleep(GATE_PERIOD);
        CALLS.fetch_add(1, SeqCst);
    }
}

fn leave() {
    CALLS.fetch_sub(1, SeqCst);
}

#[pyfunction]
pub fn before_fork(py: Python<'_>) {
    FORKS.fetch_add(1, SeqCst);
    py.detach(|| {
        while CALLS.load(SeqCst) > 0 {
            sleep(GATE_PERIOD);
        }
    });
}

#[pyfunction]
pub fn after_fork(in_child: bool) {
    if in_child {
        CALLS.store(0, SeqCst);
        FORKS.store(0, SeqCst);
    } else {
        _ = FORKS.fetch_update(SeqCst, SeqCst, |forks| forks.checked_sub(1));
    }
}

/// Runs `work`, whose progress callback should be [`pulse`] or [`report`].
pub fn detached<R: Send>(py: Python<'_>, work: impl FnOnce() -> keopsc::Result<R> + Send) -> Result<R> {
    watched(py, None, work)
}

/// The same, with a Python function for [`report`] to call.
pub fn watched<R: Send>(
    py: Python<'_>,
    progress: Option<Py<PyAny>>,
    work: impl FnOnce() -> keopsc::Result<R> + Send,
) -> Result<R> {
    CURRENT.set(Some(Call { checked: Instant::now(), progress, told: None, raised: None }));
    let outcome = py.detach(|| gated(work));
    if let Some(raised) = CURRENT.take().and_then(|call| call.raised) {
        return Err(raised.into());
    }
    warnings::flush(py)?;
    Ok(outcome.map_err(|fault| Failure(PyRuntimeError::new_err(fault)))??)
}

/// Runs `work` on a thread that does not hold the GIL. A panic becomes a message.
pub fn gated<R>(work: impl FnOnce() -> R) -> std::result::Result<R, String> {
    enter();
    let outcome = catch_unwind(AssertUnwindSafe(work));
    leave();
    outcome.map_err(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        format!("a fault in keopsc: {}", message.unwrap_or("unknown"))
    })
}

pub fn pulse() -> ControlFlow<()> {
    attend(None)
}

pub fn report(status: Status) -> ControlFlow<()> {
    attend(Some(status))
}

/// Runs Python from within a call. An exception cancels the call, and is raised when that ends.
pub fn call_back(work: impl FnOnce(Python<'_>) -> Result<()>) -> ControlFlow<()> {
    let Some(mut call) = CURRENT.take() else { return ControlFlow::Break(()) };
    leave();
    let outcome = Python::try_attach(work);
    enter();
    let flow =
        if matches!(outcome, Some(Ok(()))) { ControlFlow::Continue(()) } else { ControlFlow::Break(()) };
    call.raised = outcome.and_then(Result::err).map(PyErr::from);
    CURRENT.set(Some(call));
    flow
}

fn attend(status: Option<Status>) -> ControlFlow<()> {
    // Only the calling thread has one. It is out of its cell while Python runs, which may make calls of its own.
    let Some(mut call) = CURRENT.take() else { return ControlFlow::Continue(()) };
    let news = status.filter(|status| {
        call.progress.is_some() && {
            let now = Some(format!("{status:?}"));
            std::mem::replace(&mut call.told, now) != call.told
        }
    });
    let is_due = news.is_some() || call.checked.elapsed() > SIGNAL_PERIOD || FORKS.load(SeqCst) > 0;
    if is_due && call.raised.is_none() {
        leave();
        let outcome = Python::try_attach(|py| {
            py.check_signals()?;
            if let (Some(progress), Some(news)) = (&call.progress, news) {
                progress.call1(py, (news.stage().to_string(), news.done(), news.total(), news.residual()))?;
            }
            Ok(())
        });
        enter();
        (call.raised, call.checked) = (outcome.and_then(PyResult::err), Instant::now());
    }
    let flow = if call.raised.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
    CURRENT.set(Some(call));
    flow
}
