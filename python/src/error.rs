//! The crate's errors as Python exceptions.

use std::fmt::Write;

use keopsc::ErrorKind;
use miette::{Diagnostic, LabeledSpan};
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;

/// `?` turns both kinds of error into this, and PyO3 turns it into an exception.
pub struct Failure(pub PyErr);

pub type Result<T> = std::result::Result<T, Failure>;

pub fn bad_value(message: impl Into<String>) -> Failure {
    Failure(PyValueError::new_err(message.into()))
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        failure.0
    }
}

impl From<keopsc_runtime::Error> for Failure {
    fn from(error: keopsc_runtime::Error) -> Self {
        keopsc::Error::from(error).into()
    }
}

impl From<keopsc::Error> for Failure {
    fn from(error: keopsc::Error) -> Self {
        let mut message = error.to_string();
        message.extend(error.labels().into_iter().flatten().filter_map(|label| pointer(&error, &label)));
        if let Some(help) = error.help() {
            _ = write!(message, "\nhelp: {help}");
        }
        if error.kind() == ErrorKind::Input {
            bad_value(message)
        } else {
            Self(PyRuntimeError::new_err(message))
        }
    }
}

/// The line of the formula that a label points into, with the label under it.
fn pointer(error: &keopsc::Error, label: &LabeledSpan) -> Option<String> {
    let contents = error.source_code()?.read_span(label.inner(), 1, 1).ok()?;
    let text = std::str::from_utf8(contents.data()).ok()?;
    let (before, after) = text.split_at_checked(label.offset().checked_sub(contents.span().offset())?)?;
    let (before, after) = (before.rsplit('\n').next()?, after.split('\n').next()?);
    let indent = " ".repeat(before.chars().count());
    let carets = "^".repeat(after.get(..label.len()).unwrap_or(after).chars().count().max(1));
    Some(format!("\n    {before}{after}\n    {indent}{carets} {}", label.label().unwrap_or_default()))
}
