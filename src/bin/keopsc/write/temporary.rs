//! A file that is being written, and that vanishes unless it is put in its place.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use keopsc_runtime::files;
use tempfile::Builder;

use crate::interrupt::unfinished_files;

pub const PREFIX: &str = ".keopsc-";

pub struct Temporary {
    pub file: File,
    /// The file whose place it can take.
    pub target: PathBuf,
    /// Where it is meanwhile. Where the file system allows, it has no name, so even SIGKILL leaves nothing.
    name: Option<PathBuf>,
}

impl Temporary {
    /// An empty file with the owner and permissions of `target`.
    pub fn beside(target: &Path) -> io::Result<Self> {
        let temporary = match files::unnamed_in(folder_of(target)) {
            Some(file) => Self { file, target: target.to_owned(), name: None },
            None => Self::named(target).map_err(|error| {
                io::Error::other(format!("its folder takes no new file ({})", error.kind()))
            })?,
        };
        if let Ok(old) = fs::metadata(target) {
            files::imitate(&temporary.file, &old);
        }
        Ok(temporary)
    }

    fn named(target: &Path) -> io::Result<Self> {
        let mut unfinished = unfinished_files();
        let mut builder = files::with_mode(0o666);
        builder.prefix(PREFIX);
        let (file, name) = builder.tempfile_in(folder_of(target))?.keep()?;
        unfinished.push(name.clone());
        Ok(Self { file, target: target.to_owned(), name: Some(name) })
    }

    /// Puts the file in its target's place, in one step. The caller postpones signals.
    pub fn persist(self) -> io::Result<()> {
        if let Some(name) = &self.name {
            return fs::rename(name, &self.target);
        }
        let link = |name: &Path| files::link(&self.file, name);
        let linked = Builder::new().prefix(PREFIX).make_in(folder_of(&self.target), link)?;
        Ok(linked.into_temp_path().persist(&self.target)?)
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        if let Some(name) = &self.name {
            let mut unfinished = unfinished_files();
            // After `persist` there is nothing left to remove.
            let _ = fs::remove_file(name);
            unfinished.retain(|other| other != name);
        }
    }
}

pub fn folder_of(file: &Path) -> &Path {
    file.parent().unwrap_or(file)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_named_file_is_listed_until_it_is_gone_or_in_place() {
        let folder = tempfile::tempdir().unwrap();
        let target = folder.path().join("a");
        let listed = || unfinished_files().iter().filter(|file| file.starts_with(folder.path())).count();
        let counts = || (listed(), fs::read_dir(folder.path()).unwrap().count());
        let (dropped, mut kept) = (Temporary::named(&target).unwrap(), Temporary::named(&target).unwrap());
        assert_eq!(counts(), (2, 2));
        drop(dropped);
        assert_eq!(counts(), (1, 1));
        kept.file.write_all(b"new").unwrap();
        kept.persist().unwrap();
        assert_eq!((counts(), fs::read(&target).unwrap()), ((0, 1), b"new".to_vec()));
    }
}
