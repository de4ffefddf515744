//! What can go wrong with the cache.

use std::io;
use std::path::{Path, PathBuf};

use crate::Key;

#[derive(Debug, thiserror::Error)]
pub enum CacheError {
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    /// The folder is missing, untrusted or read-only, for the reason given.
    #[error("{0}")]
    Unavailable(String),
    #[error("the cache has no entry {0}")]
    Missing(Key),
}

impl CacheError {
    /// An adapter for `map_err`.
    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.to_owned(), cause }
    }

    pub(crate) fn is_not_found(&self) -> bool {
        matches!(self, Self::Io { cause, .. } if cause.kind() == io::ErrorKind::NotFound)
    }
}
