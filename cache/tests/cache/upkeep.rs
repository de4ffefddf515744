//! Listing, verifying, pruning, clearing and the size limit.

use keopsc_cache::{Removed, Verified};

use crate::*;

fn size(cache: &Cache, source: &str) -> u64 {
    fs::metadata(file(cache, source)).unwrap().len()
}

fn listed(cache: &Cache) -> Vec<Key> {
    cache.list().unwrap().iter().map(|info| info.key).collect()
}

#[test]
fn listing_and_verifying_tell_sound_from_damaged() {
    let (_dir, cache) = fresh();
    put(&cache, "a", ORIGIN);
    put(&cache, "b", PINNED);
    fs::write(file(&cache, "b"), "torn").unwrap();
    let [info] = &cache.list().unwrap()[..] else { panic!("expected one entry") };
    assert_eq!((info.key, info.bytes, info.pinned), (key("a"), size(&cache, "a"), false));
    assert_eq!([&info.target, &info.compiler, &info.label], ["sm_90", ORIGIN.compiler, ORIGIN.label]);
    assert_eq!(cache.verify().unwrap(), Verified { sound: 1, damaged: vec![file(&cache, "b")] });
    assert_eq!(cache.prune(u64::MAX).unwrap(), Removed { entries: 1, bytes: 4 });
}

#[test]
fn pruning_takes_the_least_recently_used_and_spares_the_pinned() {
    let (_dir, cache) = fresh();
    for (source, origin, hours) in [("p", PINNED, 9), ("a", ORIGIN, 8), ("b", ORIGIN, 7), ("c", ORIGIN, 6)] {
        put(&cache, source, origin);
        backdate(&file(&cache, source), hours);
    }
    assert!(has(&cache, "a"));
    let each = size(&cache, "a");
    assert_eq!(cache.prune(3 * each).unwrap(), Removed { entries: 1, bytes: each });
    assert_eq!(listed(&cache), ["a", "c", "p"].map(key));
    assert_eq!(cache.prune(0).unwrap().entries, 2);
    assert_eq!(listed(&cache), [key("p")]);
}

#[test]
fn leftovers_of_killed_writers_block_nobody_and_go_once_old() {
    let (dir, cache) = fresh();
    put(&cache, "kept", PINNED);
    let pin = |source| file(&cache, source).with_extension("keopsc-pin");
    let leftovers = [dir.path().join(".keopsc-Ab12Cd.tmp"), pin("unwritten")];
    fs::write(&leftovers[0], "KEOPSC01").unwrap();
    fs::write(&leftovers[1], "").unwrap();
    assert!(!has(&cache, "unwritten"));
    assert_eq!(cache.verify().unwrap(), Verified { sound: 1, damaged: vec![] });
    assert_eq!(cache.prune(0).unwrap(), Removed::default());
    assert_eq!(count_files(dir.path()), 4);

    leftovers.iter().chain([&pin("kept")]).for_each(|path| backdate(path, 2));
    assert_eq!(cache.prune(0).unwrap(), Removed { entries: 0, bytes: 8 });
    assert_eq!(count_files(dir.path()), 2);
}

#[test]
fn only_our_files_are_removed() {
    let (dir, cache) = fresh();
    let hex = key("x").to_string();
    let others = ["notes.tmp".into(), "model.keopsc".into(), format!("{}.keopsc", "é".repeat(32)), hex];
    for name in &others {
        fs::write(dir.path().join(name), "mine").unwrap();
        backdate(&dir.path().join(name), 9);
    }
    put(&cache, "a", PINNED);
    let bytes = size(&cache, "a");
    assert_eq!(cache.prune(0).unwrap(), Removed::default());
    assert_eq!(cache.clear().unwrap(), Removed { entries: 1, bytes });
    assert_eq!(count_files(dir.path()), others.len());
}

#[test]
fn puts_keep_the_size_near_the_limit() {
    const LIMIT: u64 = 60_000;
    let (_dir, cache) = fresh();
    let cache = cache.with_max_bytes(LIMIT);
    cache.put(&request("pinned"), &[0; 2 * LIMIT as usize], &PINNED).unwrap();
    for number in 0..500 {
        put(&cache, &number.to_string(), ORIGIN);
    }
    let (pinned, others): (Vec<_>, Vec<_>) = cache.list().unwrap().into_iter().partition(|info| info.pinned);
    let total: u64 = others.iter().map(|info| info.bytes).sum();
    assert!(total.abs_diff(LIMIT) < LIMIT / 10, "{total}");
    assert_eq!(pinned.len(), 1);
}

#[test]
fn an_entry_over_the_limit_survives_its_own_put() {
    let (_dir, cache) = fresh();
    let cache = cache.with_max_bytes(0);
    put(&cache, "a", ORIGIN);
    put(&cache, "b", ORIGIN);
    assert_eq!(listed(&cache), [key("b")]);
}
