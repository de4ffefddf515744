//! Keys, entries and pins.

use std::collections::HashSet;

use keopsc_cache::CacheError;

use crate::*;

#[test]
fn the_key_is_as_documented() {
    // From Python's hashlib.
    let request = Request { source: "source", target: "sm_90", flags: &["-O3".to_owned()] };
    assert_eq!(request.key().to_string(), "6ac662e45a4b20717e5276609508434eb05562fb6e62c85939ecf7988bd68bc6");
}

#[test]
fn fields_do_not_run_together() {
    let requests: [(&str, &str, &[&str]); 7] = [
        ("ab", "c", &[]),
        ("a", "bc", &[]),
        ("a", "b", &["c"]),
        ("a", "b", &["c", ""]),
        ("a", "b", &["c", "d"]),
        ("a", "b", &["d", "c"]),
        ("a", "b", &["cd"]),
    ];
    let keys = requests.map(|(source, target, flags)| {
        Request { source, target, flags: &flags.iter().map(|flag| flag.to_string()).collect::<Vec<_>>() }
            .key()
    });
    assert_eq!(HashSet::from(keys).len(), requests.len());
}

#[test]
fn entries_outlive_the_cache_that_wrote_them() {
    let (dir, cache) = fresh();
    assert!(!has(&cache, "a"));
    put(&cache, "a", ORIGIN);
    put(&cache, "", ORIGIN);
    let reopened = Cache::open(Some(dir.path()));
    assert!(has(&reopened, "a") && has(&reopened, ""));
    reopened.remove(key("a"));
    assert!(!has(&cache, "a") && has(&cache, ""));
}

#[test]
fn a_pin_passes_to_every_replacement() {
    let (_dir, cache) = fresh();
    put(&cache, "a", PINNED);
    put(&cache, "a", ORIGIN);
    assert!(cache.list().unwrap()[0].pinned);
    cache.remove(key("a"));
    put(&cache, "a", ORIGIN);
    assert!(cache.list().unwrap()[0].pinned);
}

#[test]
fn pinning_needs_an_entry() {
    let (_dir, cache) = fresh();
    assert!(matches!(cache.pin(key("absent")), Err(CacheError::Missing(_))));
    put(&cache, "a", ORIGIN);
    assert!(!cache.list().unwrap()[0].pinned);
    cache.pin(key("a")).unwrap();
    assert!(cache.list().unwrap()[0].pinned);
}

#[test]
fn a_failed_write_is_reported_and_served_from_memory() {
    let (dir, cache) = fresh();
    fs::create_dir(file(&cache, "a")).unwrap();
    let error = cache.put(&request("a"), &payload("a"), &ORIGIN).unwrap_err();
    assert!(error.to_string().starts_with("cannot write"), "{error}");
    assert!(has(&cache, "a"));
    assert_eq!(count_files(dir.path()), 1);
}
