//! Work on a whole folder: listing, checking and evicting.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use crate::folder::{self, Folder, Found, Item, Kind};
use crate::{CacheError, Key};

/// No living writer takes this long, even with the clocks of a shared file system somewhat apart.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

/// One line of a listing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EntryInfo {
    pub key: Key,
    pub target: String,
    pub compiler: String,
    pub label: String,
    /// The size of the entry's file.
    pub bytes: u64,
    pub pinned: bool,
    pub last_used: SystemTime,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Verified {
    pub sound: usize,
    /// The entries that would not be loaded, because of their content, owner or mode.
    pub damaged: Vec<PathBuf>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Removed {
    pub entries: usize,
    /// The size of all the files removed, temporary ones included.
    pub bytes: u64,
}

impl Removed {
    fn delete(&mut self, item: &Item) -> Result<(), CacheError> {
        if folder::delete(&item.path)? {
            self.entries += usize::from(matches!(item.kind, Kind::Entry(_)));
            self.bytes = self.bytes.saturating_add(item.bytes);
        }
        Ok(())
    }
}

pub(crate) fn list(folder: &Folder) -> Result<Vec<EntryInfo>, CacheError> {
    let mut listing = Vec::new();
    for (key, item) in entries(&folder.scan()?).rev() {
        if let Found::Sound(entry, _) = folder.read(key)? {
            listing.push(EntryInfo {
                key,
                target: entry.target,
                compiler: entry.compiler,
                label: entry.label,
                bytes: item.bytes,
                pinned: folder.is_pinned(key),
                last_used: item.modified,
            });
        }
    }
    Ok(listing)
}

pub(crate) fn verify(folder: &Folder) -> Result<Verified, CacheError> {
    let mut verified = Verified::default();
    for (key, item) in entries(&folder.scan()?) {
        match folder.read(key)? {
            Found::Sound(..) => verified.sound += 1,
            Found::Damaged | Found::Untrusted(_) => verified.damaged.push(item.path.clone()),
            Found::Nothing => {}
        }
    }
    Ok(verified)
}

pub(crate) fn prune(folder: &Folder, max_bytes: u64) -> Result<Removed, CacheError> {
    let items = folder.scan()?;
    let mut removed = sweep(folder, &items)?;
    let mut kept = Vec::new();
    for (key, item) in entries(&items) {
        match folder.read(key) {
            Ok(Found::Damaged | Found::Untrusted(_)) => removed.delete(item)?,
            Ok(Found::Nothing) => {}
            // An I/O error is no evidence of damage.
            Ok(Found::Sound(..)) | Err(_) => kept.push((key, item)),
        }
    }
    evict(folder, &kept, max_bytes, None, &mut removed)?;
    Ok(removed)
}

/// Like `prune`, but it reads no entry and spares `newest`. Pinned entries do not count, so that many of them
/// cannot crowd out all others.
pub(crate) fn enforce_limit(folder: &Folder, max_bytes: u64, newest: Key) -> Result<(), CacheError> {
    let items = folder.scan()?;
    let mut removed = sweep(folder, &items)?;
    let unpinned: Vec<_> = entries(&items).filter(|(key, _)| !folder.is_pinned(*key)).collect();
    evict(folder, &unpinned, max_bytes, Some(newest), &mut removed)?;
    tracing::debug!("evicted {} cache entries, freeing {} bytes", removed.entries, removed.bytes);
    Ok(())
}

pub(crate) fn clear(folder: &Folder) -> Result<Removed, CacheError> {
    let mut removed = Removed::default();
    folder.scan()?.iter().try_for_each(|item| removed.delete(item))?;
    Ok(removed)
}

fn entries(items: &[Item]) -> impl DoubleEndedIterator<Item = (Key, &Item)> {
    items.iter().filter_map(|item| match item.kind {
        Kind::Entry(key) => Some((key, item)),
        Kind::Pin(_) | Kind::Temporary => None,
    })
}

/// Removes what a killed writer leaves: a temporary file, or a pin with no entry.
fn sweep(folder: &Folder, items: &[Item]) -> Result<Removed, CacheError> {
    let mut removed = Removed::default();
    for item in items.iter().filter(|item| item.modified.elapsed().is_ok_and(|age| age > ABANDONED_AFTER)) {
        let abandoned = match item.kind {
            Kind::Entry(_) => false,
            Kind::Pin(key) => matches!(folder.entry_path(key).try_exists(), Ok(false)),
            Kind::Temporary => true,
        };
        if abandoned {
            removed.delete(item)?;
        }
    }
    Ok(removed)
}

fn evict(
    folder: &Folder,
    oldest_first: &[(Key, &Item)],
    max_bytes: u64,
    spared: Option<Key>,
    removed: &mut Removed,
) -> Result<(), CacheError> {
    let mut total: u128 = oldest_first.iter().map(|(_, item)| u128::from(item.bytes)).sum();
    for &(key, item) in oldest_first {
        // The pin is looked up at the last moment, as it may be newer than the scan.
        if total > u128::from(max_bytes) && Some(key) != spared && !folder.is_pinned(key) {
            removed.delete(item)?;
            total -= u128::from(item.bytes);
        }
    }
    Ok(())
}
