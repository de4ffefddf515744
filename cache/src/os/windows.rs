//! Windows. The default folder is in the user's profile, which is private, and access control lists are not checked.

use std::fs::{self, File, Metadata};
use std::io;
use std::path::Path;

pub(crate) mod trust {
    use super::{Metadata, Path};
    use crate::CacheError;

    pub(crate) fn check(_: &Path, _: &Metadata) -> Result<(), CacheError> {
        Ok(())
    }

    pub(crate) fn check_ancestry(_: &Path) -> Result<(), CacheError> {
        Ok(())
    }
}

pub(crate) fn is_writable(folder: &Path) -> bool {
    tempfile::tempfile_in(folder).is_ok()
}

pub(crate) fn make_readable(_: &File) -> io::Result<()> {
    Ok(())
}

pub(crate) fn create_private(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)
}

pub(crate) fn open_to_read(path: &Path) -> io::Result<(File, Metadata)> {
    let file = File::open(path)?;
    file.metadata().map(|metadata| (file, metadata))
}
