//! A damaged entry is a miss, and the next put mends it.

use std::process::Command;

use crate::*;

/// Tries each damaged form of an entry's file.
fn assert_all_miss(damage: impl Fn(&[u8]) -> Vec<Vec<u8>>) {
    let (_dir, cache) = fresh();
    put(&cache, "a", ORIGIN);
    let path = file(&cache, "a");
    for damaged in damage(&fs::read(&path).unwrap()) {
        fs::write(&path, &damaged).unwrap();
        assert_eq!(cache.get(key("a")), None);
        assert!(!path.exists());
        put(&cache, "a", ORIGIN);
        assert!(has(&cache, "a"));
    }
}

#[test]
fn truncation_at_every_length() {
    assert_all_miss(|sound| (0..sound.len()).map(|length| sound[..length].to_vec()).collect());
}

#[test]
fn every_flipped_bit() {
    assert_all_miss(|sound| {
        let flip = |bit: usize| {
            let mut bytes = sound.to_vec();
            bytes[bit / 8] ^= 1 << (bit % 8);
            bytes
        };
        (0..8 * sound.len()).map(flip).collect()
    });
}

#[test]
fn extra_bytes_zeroes_and_overflowing_lengths() {
    assert_all_miss(|sound| {
        vec![[sound, &[0]].concat(), vec![0; sound.len()], [&sound[..8], &[0xff; 16], &sound[24..]].concat()]
    });
}

#[test]
fn an_entry_under_another_key() {
    let (dir, cache) = fresh();
    put(&cache, "a", ORIGIN);
    fs::rename(file(&cache, "a"), file(&cache, "b")).unwrap();
    assert_eq!(cache.get(key("b")), None);
    assert_eq!(count_files(dir.path()), 0);
}

#[test]
fn a_named_pipe_blocks_nobody() {
    let (_dir, cache) = fresh();
    assert!(Command::new("mkfifo").arg(file(&cache, "a")).status().unwrap().success());
    assert!(!has(&cache, "a"));
}

#[test]
fn an_io_error_deletes_nothing() {
    let (dir, cache) = fresh();
    // A link to itself cannot be opened, even by root.
    std::os::unix::fs::symlink(file(&cache, "a"), file(&cache, "a")).unwrap();
    assert!(!has(&cache, "a"));
    assert!(cache.verify().is_err());
    cache.prune(u64::MAX).unwrap();
    assert_eq!(count_files(dir.path()), 1);
}
