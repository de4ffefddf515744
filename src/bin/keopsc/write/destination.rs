//! Places to write to. They are checked before the work starts, and files change all together or not at all.

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};

use keopsc_runtime::files::{is_pipe, is_stdout};
use tempfile::{Builder, NamedTempFile};

use super::format::Format;
use super::temporary::{PREFIX, Temporary, folder_of};
use crate::failure::{Failure, Result, bad_input};
use crate::{interrupt, ranks};

/// As many symbolic links as Linux follows.
const MOST_LINKS: usize = 40;
/// No signal can end the process during a sync, so each is kept short.
pub const SYNCED_AT_ONCE: usize = 32 << 20;

pub struct Destination {
    /// As the user wrote it.
    name: PathBuf,
    kind: Kind,
    /// The width and the height of the grid that its values are on.
    grid: Option<[usize; 2]>,
}

#[derive(PartialEq)]
enum Kind {
    Stdout,
    /// A device, a pipe or an open descriptor, which cannot be replaced.
    Stream,
    /// A regular file that may not exist yet, with every link to it resolved.
    File(PathBuf),
    /// What nobody wants, as is all that an MPI rank but the first has to write.
    Nowhere,
}

impl Destination {
    pub fn stdout() -> Self {
        Self {
            name: "standard output".into(),
            grid: None,
            kind: if ranks::is_leader() { Kind::Stdout } else { Kind::Nowhere },
        }
    }

    pub fn nowhere() -> Self {
        Self { name: "a temporary file".into(), kind: Kind::Nowhere, grid: None }
    }

    pub fn on_grid(self, sizes: &[usize]) -> Self {
        Self { grid: sizes.try_into().ok(), ..self }
    }

    /// Checks that each path can be written and that no two are the same file. Nothing is changed.
    pub fn check_all<'a>(paths: impl IntoIterator<Item = &'a PathBuf>) -> Result<Vec<Self>> {
        let mut checked: Vec<Self> = Vec::new();
        for name in paths {
            let kind = Kind::check(name).map_err(|error| Failure::input(cannot_write(name, &error)))?;
            if matches!(kind, Kind::File(_)) && checked.iter().any(|other| other.kind == kind) {
                return Err(bad_input!("{} is named for two outputs", name.display())
                    .fix("give each output a file of its own"));
            }
            checked.push(Self { name: name.clone(), kind, grid: None });
        }
        Ok(checked)
    }

    pub fn name(&self) -> &Path {
        &self.name
    }

    pub fn is_stdout(&self) -> bool {
        self.kind == Kind::Stdout
    }

    pub fn is_nowhere(&self) -> bool {
        self.kind == Kind::Nowhere
    }

    /// The regular file that it is, if it is one.
    pub fn file(&self) -> Option<&Path> {
        if let Kind::File(path) = &self.kind { Some(path) } else { None }
    }

    /// The format in which it takes an array.
    pub fn format(&self) -> Format {
        match Format::named_by(&self.name) {
            Some(Format::Png(_)) => Format::Png(self.grid),
            named => named.unwrap_or(Format::Csv(',')),
        }
    }

    /// Refuses a picture of this many values, unless they fill its grid.
    pub fn check_picture(&self, values: usize) -> Result<()> {
        let Format::Png(grid) = self.format() else { return Ok(()) };
        super::picture::size(grid, values)
            .map(drop)
            .map_err(|error| Failure::input(cannot_write(&self.name, &error)))
    }

    pub fn warn_of_unknown_format(&self) {
        if Format::named_by(&self.name).is_none()
            && self.name.extension().is_some_and(|ending| ending != "txt")
        {
            tracing::warn!(
                "{} will hold CSV: the other formats are .npy, .tsv and .png",
                self.name.display()
            );
        }
    }
}

impl Kind {
    fn check(path: &Path) -> io::Result<Self> {
        if !ranks::is_leader() {
            return Ok(Self::Nowhere);
        }
        if path == Path::new("-") {
            return Ok(Self::Stdout);
        }
        match fs::metadata(path) {
            Ok(metadata) if is_stdout(&metadata) => return Ok(Self::Stdout),
            // Opening a pipe would wait for its reader, and closing it would end the reader's input.
            Ok(metadata) if is_pipe(&metadata) => return Ok(Self::Stream),
            Ok(metadata) => {
                File::options().append(true).open(path)?;
                if !metadata.is_file() {
                    return Ok(Self::Stream);
                }
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
        let file = resolve(path)?;
        if file.starts_with("/proc") && file.exists() {
            return Ok(Self::Stream);
        }
        Temporary::beside(&file)?;
        Ok(Self::File(file))
    }
}

/// Follows links, even to a file that does not exist, but not those by which `/proc` shows a descriptor.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    let mut path = std::path::absolute(path)?;
    for _ in 0..MOST_LINKS {
        let names_folder = path.as_os_str().as_encoded_bytes().ends_with(b"/");
        let (Some(folder), Some(name), false) = (path.parent(), path.file_name(), names_folder) else {
            return Err(ErrorKind::IsADirectory.into());
        };
        let folder = folder.canonicalize()?;
        let file = folder.join(name);
        match fs::read_link(&file) {
            Ok(target) if !folder.starts_with("/proc") => path = folder.join(target),
            _ => return Ok(file),
        }
    }
    Err(io::Error::other("too many levels of symbolic links"))
}

pub fn cannot_write(name: &Path, error: &io::Error) -> String {
    format!("cannot write {}: {error}", name.display())
}

/// Outputs on their way. If this is dropped before `commit`, every file stays as it was.
#[derive(Default)]
pub struct Delivery {
    staged: Vec<Temporary>,
    printed: bool,
}

impl Delivery {
    /// Several outputs to standard output are separated by a blank line.
    pub fn write(
        &mut self,
        destination: &Destination,
        content: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<()> {
        let fill = |sink: &mut dyn Write, lead: &[u8]| {
            let mut buffered = BufWriter::with_capacity(1 << 16, sink);
            buffered.write_all(lead)?;
            content(&mut buffered)?;
            buffered.flush()
        };
        let written = match &destination.kind {
            Kind::Stdout => {
                let follows = std::mem::replace(&mut self.printed, true);
                fill(&mut io::stdout().lock(), if follows { b"\n" } else { b"" })
            }
            Kind::Stream => {
                File::options().append(true).open(&destination.name).and_then(|mut file| fill(&mut file, b""))
            }
            Kind::File(path) => Temporary::beside(path).and_then(|temporary| {
                fill(&mut Syncing { file: &temporary.file, unsynced: 0 }, b"")?;
                self.stage(temporary)
            }),
            Kind::Nowhere => Ok(()),
        };
        match written {
            // A reader such as `head` has seen all that it wants.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            other => other.map_err(|error| Failure::job(cannot_write(&destination.name, &error))),
        }
    }

    pub fn has_printed(&self) -> bool {
        self.printed
    }

    /// Adds a file that has been written.
    pub fn stage(&mut self, temporary: Temporary) -> io::Result<()> {
        temporary.file.sync_all()?;
        self.staged.push(temporary);
        Ok(())
    }

    /// Renames each file into place. If one rename fails, those before it are undone.
    pub fn commit(self) -> Result<()> {
        let _all_or_none = interrupt::postpone();
        let mut replaced = Vec::new();
        for temporary in self.staged {
            let path = temporary.target.clone();
            let old =
                Builder::new().prefix(PREFIX).make_in(folder_of(&path), |link| fs::hard_link(&path, link));
            if let Err(error) = temporary.persist() {
                replaced.into_iter().for_each(|(path, old): (PathBuf, _)| restore(&path, old));
                return Err(Failure::job(cannot_write(&path, &error)));
            }
            replaced.push((path, old));
        }
        Ok(())
    }
}

/// Syncs a file as it grows.
struct Syncing<'a> {
    file: &'a File,
    unsynced: usize,
}

impl Write for Syncing<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.unsynced >= SYNCED_AT_ONCE {
            self.file.sync_data()?;
            self.unsynced = 0;
        }
        let written = self.file.write(&bytes[..bytes.len().min(SYNCED_AT_ONCE)])?;
        self.unsynced += written;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Puts back the file that `old` is a second link to, or removes `path` if there was none.
fn restore(path: &Path, old: io::Result<NamedTempFile<()>>) {
    let restored = match old {
        Ok(link) => link.into_temp_path().persist(path).map_err(|failed| failed.error),
        Err(error) if error.kind() == ErrorKind::NotFound => fs::remove_file(path),
        Err(error) => Err(error),
    };
    if let Err(error) = restored {
        tracing::warn!("{} has its new content, and the old could not be put back: {error}", path.display());
    }
}

/// Writes to standard output, which unlike `print!` does not panic on a closed pipe.
pub fn print(text: &str) -> Result<()> {
    Delivery::default().write(&Destination::stdout(), |out| out.write_all(text.as_bytes()))
}

#[cfg(test)]
mod tests {
    use std::fs::Permissions;
    use std::os::unix::fs::MetadataExt;
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    fn stage(paths: &[PathBuf]) -> Delivery {
        let mut delivery = Delivery::default();
        for destination in Destination::check_all(paths).unwrap() {
            delivery.write(&destination, |out| out.write_all(b"new")).unwrap();
        }
        delivery
    }

    fn names(folder: &Path) -> Vec<String> {
        let entries = fs::read_dir(folder).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    #[test]
    fn nothing_changes_before_the_commit() {
        let folder = tempfile::tempdir().unwrap();
        let paths = ["old", "fresh"].map(|name| folder.path().join(name));
        fs::write(&paths[0], "old").unwrap();
        drop(stage(&paths));
        assert_eq!(fs::read(&paths[0]).unwrap(), b"old");
        assert_eq!(names(folder.path()), ["old"]);
    }

    #[test]
    fn links_and_permissions_are_kept() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name| folder.path().join(name);
        fs::write(at("file"), "old").unwrap();
        fs::set_permissions(at("file"), Permissions::from_mode(0o640)).unwrap();
        symlink("file", at("link")).unwrap();
        symlink("absent", at("dangling")).unwrap();
        fs::write(at("usual"), "").unwrap();
        stage(&[at("link"), at("dangling")]).commit().unwrap();

        assert!(at("link").is_symlink() && at("dangling").is_symlink());
        assert_eq!([fs::read(at("file")).unwrap(), fs::read(at("absent")).unwrap()], [b"new"; 2]);
        let mode = |name| fs::metadata(at(name)).unwrap().mode() & 0o777;
        assert_eq!([mode("file"), mode("absent")], [0o640, mode("usual")]);
        assert_eq!(names(folder.path()), ["absent", "dangling", "file", "link", "usual"]);
    }

    #[test]
    fn a_failed_rename_undoes_the_earlier_ones() {
        let folder = tempfile::tempdir().unwrap();
        let paths = ["old", "fresh", "blocked"].map(|name| folder.path().join(name));
        fs::write(&paths[0], "old").unwrap();
        let delivery = stage(&paths);
        fs::create_dir(&paths[2]).unwrap();
        assert_eq!(delivery.commit().unwrap_err().exit_code(), 1);
        assert_eq!(fs::read(&paths[0]).unwrap(), b"old");
        assert_eq!(names(folder.path()), ["blocked", "old"]);
    }

    #[test]
    fn unwritable_and_repeated_paths_are_refused() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name| folder.path().join(name);
        symlink("file", at("link")).unwrap();
        symlink("loop", at("loop")).unwrap();
        for paths in [
            vec![at("")],
            vec![at("no/file")],
            vec![at("new/")],
            vec![at("loop")],
            vec![at("file"), at("link")],
        ] {
            assert_eq!(
                Destination::check_all(&paths).err().map(|failure| failure.exit_code()),
                Some(2),
                "{paths:?}"
            );
        }
    }
}
