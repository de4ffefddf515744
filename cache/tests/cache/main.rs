//! The cache changes time, never results. These are the fixtures; the tests are in the modules.

mod damage;
mod folders;
#[cfg(target_os = "linux")]
mod killing;
mod processes;
mod storing;
mod upkeep;

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use keopsc_cache::{Cache, Key, Origin, Request};
use tempfile::TempDir;

const ORIGIN: Origin = Origin { compiler: "cc 14", label: "a \"kernel\"", pinned: false };
const PINNED: Origin = Origin { pinned: true, ..ORIGIN };

fn private_dir() -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    chmod(dir.path(), 0o700);
    dir
}

fn fresh() -> (TempDir, Cache) {
    let dir = private_dir();
    let cache = Cache::open(Some(dir.path()));
    assert_eq!(cache.problem(), None);
    (dir, cache)
}

fn request(source: &str) -> Request<'_> {
    Request { source, target: "sm_90", flags: &[] }
}

fn key(source: &str) -> Key {
    request(source).key()
}

fn payload(source: &str) -> Vec<u8> {
    source.repeat(40).into_bytes()
}

fn put(cache: &Cache, source: &str, origin: Origin) {
    cache.put(&request(source), &payload(source), &origin).unwrap();
}

/// Whether there is a hit, which must hold the right bytes.
fn has(cache: &Cache, source: &str) -> bool {
    cache.get(key(source)).inspect(|bytes| assert!(*bytes == payload(source))).is_some()
}

fn file(cache: &Cache, source: &str) -> PathBuf {
    cache.dir().unwrap().join(format!("{}.keopsc", key(source)))
}

fn count_files(dir: &Path) -> usize {
    fs::read_dir(dir).unwrap().count()
}

fn chmod(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

fn backdate(path: &Path, hours: u64) {
    File::open(path).unwrap().set_modified(SystemTime::now() - Duration::from_secs(3600 * hours)).unwrap();
}
