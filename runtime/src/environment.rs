//! Reads environment variables.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

/// The value of a variable. An empty one counts as unset.
pub(crate) fn setting(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

/// The folders that a variable such as `PATH` lists.
///
/// Relative ones are left out: they would run code from whichever folder the user happens to be in.
pub(crate) fn folders(name: &str) -> Vec<PathBuf> {
    env::split_paths(&setting(name).unwrap_or_default()).filter(|folder| folder.is_absolute()).collect()
}
