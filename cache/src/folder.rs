//! The files of a trusted folder: their names, and each single operation on them.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::entry::{self, Entry};
use crate::os::{self, create_private, open_to_read, trust};
use crate::{CacheError, Key};

const ENTRY_SUFFIX: &str = ".keopsc";
const PIN_SUFFIX: &str = ".keopsc-pin";
const TEMPORARY_PREFIX: &str = ".keopsc-";
const TEMPORARY_SUFFIX: &str = ".tmp";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Entry(Key),
    Pin(Key),
    Temporary,
}

impl Kind {
    fn of(name: &str) -> Option<Self> {
        let key_before = |suffix| name.strip_suffix(suffix).and_then(Key::from_hex);
        let temporary = name.starts_with(TEMPORARY_PREFIX) && name.ends_with(TEMPORARY_SUFFIX);
        let keyed =
            key_before(ENTRY_SUFFIX).map(Self::Entry).or_else(|| key_before(PIN_SUFFIX).map(Self::Pin));
        keyed.or(temporary.then_some(Self::Temporary))
    }
}

/// One of our files, as a scan saw it.
pub(crate) struct Item {
    pub(crate) kind: Kind,
    pub(crate) path: PathBuf,
    pub(crate) bytes: u64,
    pub(crate) modified: SystemTime,
}

/// What is under an entry's name.
pub(crate) enum Found {
    Nothing,
    Sound(Entry, File),
    Damaged,
    Untrusted(CacheError),
}

#[derive(Debug)]
pub(crate) struct Folder {
    /// Free of symbolic links, so that it keeps naming the folder that was checked.
    path: PathBuf,
}

impl Folder {
    /// Creates the folder if need be, and checks that it is trusted and readable.
    pub(crate) fn open(path: &Path) -> Result<Self, CacheError> {
        let wanted = std::path::absolute(path).map_err(CacheError::io("find", path))?;
        let missing: Vec<&Path> = wanted.ancestors().take_while(|folder| !folder.exists()).collect();
        if let Some(parent) = missing.last().and_then(|outermost| outermost.parent()) {
            trust::check_ancestry(&resolve(parent)?)?;
        }
        for folder in missing.into_iter().rev() {
            create_private(folder).map_err(CacheError::io("create", folder))?;
        }
        let path = resolve(&wanted)?;
        // The trailing dot makes this fail for a file, and for a folder that cannot be entered.
        fs::read_dir(path.join(".")).map_err(CacheError::io("read the folder", &path))?;
        trust::check(&path, &fs::metadata(&path).map_err(CacheError::io("inspect", &path))?)?;
        trust::check_ancestry(&path)?;
        Ok(Self { path })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn is_writable(&self) -> bool {
        os::is_writable(&self.path)
    }

    pub(crate) fn entry_path(&self, key: Key) -> PathBuf {
        self.path.join(format!("{key}{ENTRY_SUFFIX}"))
    }

    fn pin_path(&self, key: Key) -> PathBuf {
        self.path.join(format!("{key}{PIN_SUFFIX}"))
    }

    pub(crate) fn read(&self, key: Key) -> Result<Found, CacheError> {
        let path = self.entry_path(key);
        let (file, metadata) = match open_to_read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Found::Nothing),
            opened => opened.map_err(CacheError::io("open", &path))?,
        };
        if !metadata.is_file() {
            return Ok(Found::Damaged);
        }
        // The open file is what is checked, so nothing can be swapped in after the check.
        if let Err(reason) = trust::check(&path, &metadata) {
            return Ok(Found::Untrusted(reason));
        }
        let entry = entry::decode(key, &file, metadata.len()).map_err(CacheError::io("read", &path))?;
        Ok(entry.map_or(Found::Damaged, |entry| Found::Sound(entry, file)))
    }

    pub(crate) fn write(&self, key: Key, encoded: &[u8], pinned: bool) -> Result<(), CacheError> {
        // The pin goes first, so that the entry is never seen without it.
        if pinned {
            self.pin(key)?;
        }
        self.publish(&self.entry_path(key), encoded, pinned)
    }

    pub(crate) fn is_pinned(&self, key: Key) -> bool {
        // When in doubt, the entry is kept.
        self.pin_path(key).try_exists().unwrap_or(true)
    }

    pub(crate) fn pin(&self, key: Key) -> Result<(), CacheError> {
        self.publish(&self.pin_path(key), &[], false)
    }

    /// A crash can tear a file that is not `durable`. The checksum shows that, but it takes a compiler to mend.
    fn publish(&self, path: &Path, content: &[u8], durable: bool) -> Result<(), CacheError> {
        let write = || {
            let mut names = tempfile::Builder::new();
            let temporary =
                names.prefix(TEMPORARY_PREFIX).suffix(TEMPORARY_SUFFIX).tempfile_in(&self.path)?;
            let mut file = temporary.as_file();
            file.write_all(content)?;
            os::make_readable(file)?;
            if durable {
                file.sync_all()?;
            }
            temporary.persist(path)?;
            Ok(())
        };
        write().map_err(CacheError::io("write", path))
    }

    /// Our files, least recently used first.
    pub(crate) fn scan(&self) -> Result<Vec<Item>, CacheError> {
        let mut items = Vec::new();
        for file in fs::read_dir(&self.path).map_err(CacheError::io("list", &self.path))? {
            let file = file.map_err(CacheError::io("list", &self.path))?;
            let Some(kind) = file.file_name().to_str().and_then(Kind::of) else { continue };
            let path = file.path();
            let metadata = match file.metadata() {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                inspected => inspected.map_err(CacheError::io("inspect", &path))?,
            };
            if !metadata.is_dir() {
                let modified = metadata.modified().map_err(CacheError::io("inspect", &path))?;
                items.push(Item { kind, path, bytes: metadata.len(), modified });
            }
        }
        items.sort_by(|a, b| (a.modified, &a.path).cmp(&(b.modified, &b.path)));
        Ok(items)
    }
}

/// Removes a file, and tells whether it was still there.
pub(crate) fn delete(path: &Path) -> Result<bool, CacheError> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        removed => removed.map(|()| true).map_err(CacheError::io("remove", path)),
    }
}

fn resolve(path: &Path) -> Result<PathBuf, CacheError> {
    fs::canonicalize(path).map_err(CacheError::io("find", path))
}
