//! Untrusted, read-only, unusable and vanishing folders.

use std::os::unix::fs::{chown, symlink};

use crate::*;

/// A private folder, and a cache inside it that holds the entry "old".
fn filled() -> (TempDir, PathBuf) {
    let parent = private_dir();
    let dir = parent.path().join("cache");
    put(&Cache::open(Some(&dir)), "old", PINNED);
    (parent, dir)
}

fn assert_unused(dir: &Path, reason: &str) {
    let cache = Cache::open(Some(dir));
    assert!(cache.problem().unwrap().contains(reason), "{:?}", cache.problem());
    assert_eq!(cache.dir(), None);
    assert!(!has(&cache, "old"));
    put(&cache, "new", ORIGIN);
    assert!(has(&cache, "new"));
    assert!(cache.list().is_err() && cache.clear().is_err() && cache.pin(key("new")).is_err());
}

#[test]
fn a_folder_that_others_can_write_is_not_used() {
    let (_parent, dir) = filled();
    for mode in [0o777, 0o702, 0o1777] {
        chmod(&dir, mode);
        assert_unused(&dir, "other users can write");
        assert_eq!(count_files(&dir), 2);
    }
}

#[test]
fn an_ancestor_that_others_can_write_must_be_sticky() {
    let (parent, dir) = filled();
    let elsewhere = private_dir();
    let link = elsewhere.path().join("link");
    symlink(&dir, &link).unwrap();
    chmod(parent.path(), 0o777);
    for path in [&dir, &link, &parent.path().join("absent")] {
        assert_unused(path, "other users can write");
    }
    assert_eq!(count_files(parent.path()), 1);
    chmod(parent.path(), 0o1777);
    assert!(has(&Cache::open(Some(&dir)), "old") && has(&Cache::open(Some(&link)), "old"));
}

#[test]
fn what_others_own_is_not_used() {
    const STRANGER: Option<u32> = Some(54321);
    let (parent, dir) = filled();
    let cache = Cache::open(Some(&dir));
    if let Err(error) = chown(file(&cache, "old"), STRANGER, None) {
        eprintln!("skipped, as only root can give files away: {error}");
        return;
    }
    assert!(!has(&cache, "old"));
    chown(&dir, None, STRANGER).unwrap();
    chmod(&dir, 0o770);
    assert_unused(&dir, "other users can write");
    chmod(&dir, 0o700);
    chown(parent.path(), STRANGER, None).unwrap();
    assert_unused(&dir, "belongs to another user");
}

#[test]
fn an_entry_that_others_can_write_is_a_miss_until_replaced() {
    let (_dir, cache) = fresh();
    put(&cache, "a", ORIGIN);
    chmod(&file(&cache, "a"), 0o666);
    assert!(!has(&cache, "a"));
    assert_eq!(cache.verify().unwrap().damaged, [file(&cache, "a")]);
    put(&cache, "a", ORIGIN);
    assert!(has(&cache, "a"));
}

#[test]
fn a_read_only_folder_is_read_and_never_changed() {
    let (_parent, dir) = filled();
    chmod(&dir, 0o555);
    let cache = Cache::open(Some(&dir));
    let before = cache.list().unwrap();
    assert!(cache.problem().unwrap().contains("read-only"));
    assert!(has(&cache, "old") && cache.pin(key("old")).is_ok());
    put(&cache, "new", PINNED);
    assert!(has(&cache, "new") && cache.pin(key("new")).is_err());

    cache.remove(key("old"));
    assert!(!has(&cache, "old"));
    cache.put(&request("old"), b"recompiled", &ORIGIN).unwrap();
    assert_eq!(cache.get(key("old")).unwrap(), b"recompiled");

    assert!(cache.prune(0).is_err() && cache.clear().is_err());
    assert_eq!((cache.list().unwrap(), count_files(&dir)), (before, 2));
    chmod(&dir, 0o700);
}

#[test]
fn a_file_is_no_folder() {
    let parent = private_dir();
    let notes = parent.path().join("notes");
    fs::write(&notes, "mine").unwrap();
    chmod(&notes, 0o600);
    assert_unused(&notes, "cannot read the folder");
    assert_unused(&notes.join("cache"), "cannot create");
    assert_unused(Path::new(""), "cannot find");
    assert_eq!(fs::read(&notes).unwrap(), b"mine");
}

#[test]
fn memory_keeps_to_the_limit() {
    let cache = Cache::open(Some(Path::new(""))).with_max_bytes(2 * payload("a").len() as u64);
    ["a", "b", "b", "c"].into_iter().for_each(|source| put(&cache, source, ORIGIN));
    assert_eq!(["a", "b", "c"].map(|source| has(&cache, source)), [false, true, true]);
}

#[test]
fn a_deleted_folder_comes_back() {
    let (dir, cache) = fresh();
    fs::remove_dir(dir.path()).unwrap();
    assert!(!has(&cache, "a"));
    put(&cache, "a", ORIGIN);
    assert!(has(&Cache::open(Some(dir.path())), "a"));
}
