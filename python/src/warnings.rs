//! Turns the crate's warnings into Python's.

use std::ffi::CString;
use std::fmt;
use std::sync::{Mutex, PoisonError};

use pyo3::exceptions::PyUserWarning;
use pyo3::prelude::*;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

pyo3::create_exception!(keopsc, KeopscWarning, PyUserWarning, "Something that keopsc has worked around.");

/// Warnings wait here, since the threads that give them do not hold the GIL.
static PENDING: Mutex<Vec<String>> = Mutex::new(Vec::new());

pub fn install() {
    // The extension has its own copy of `tracing`, so only a second import can have set one.
    _ = tracing::subscriber::set_global_default(Collector);
}

pub fn flush(py: Python<'_>) -> PyResult<()> {
    let pending = std::mem::take(&mut *PENDING.lock().unwrap_or_else(PoisonError::into_inner));
    pending.into_iter().try_for_each(|message| {
        PyErr::warn(py, &py.get_type::<KeopscWarning>(), &CString::new(message).unwrap_or_default(), 1)
    })
}

struct Collector;

impl Subscriber for Collector {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::WARN
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::WARN)
    }

    fn event(&self, event: &Event<'_>) {
        let mut parts = Vec::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            parts.push(if field.name() == "message" {
                format!("{value:?}")
            } else {
                format!("{field}={value:?}")
            });
        });
        PENDING.lock().unwrap_or_else(PoisonError::into_inner).push(parts.join(", "));
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
