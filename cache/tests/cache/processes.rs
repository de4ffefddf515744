//! Writers that race, are killed, or run under odd settings. Each child is this test program again.

use std::process::{Command, Stdio};

use keopsc_cache::Verified;

use crate::*;

const ROLE: &str = "CACHE_TEST_ROLE";

/// Runs the calling test in a child with a role, after the shell commands in `setup`.
fn child(dir: &Path, role: &str, setup: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("{setup}\nexec \"$@\""), "sh"]).arg(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap()]);
    command.env(ROLE, role).env("KEOPSC_CACHE", dir).stdout(Stdio::null());
    command
}

fn role() -> Option<String> {
    std::env::var(ROLE).ok()
}

#[test]
fn eight_processes_fill_one_empty_cache() {
    if let Some(role) = role() {
        let cache = Cache::open(None);
        put(&cache, &role, PINNED);
        put(&cache, "shared", if role == "3" { PINNED } else { ORIGIN });
        for _ in 0..50 {
            put(&cache, "shared", ORIGIN);
            put(&cache, "evictable", ORIGIN);
            assert!(has(&cache, &role) && has(&cache, "shared"));
            assert!(cache.verify().unwrap().damaged.is_empty());
            cache.prune(u64::MAX).unwrap();
        }
        return;
    }
    let parent = private_dir();
    let dir = parent.path().join("new/cache");
    let roles = ["0", "1", "2", "3", "4", "5", "6", "7"];
    let statuses =
        roles.map(|role| child(&dir, role, "").spawn()).map(|child| child.unwrap().wait().unwrap());
    assert!(statuses.iter().all(|status| status.success()));
    let cache = Cache::open(Some(&dir));
    assert_eq!(cache.prune(0).unwrap().entries, 1);
    assert!(roles.iter().all(|role| has(&cache, role)) && has(&cache, "shared"));
    assert_eq!(count_files(&dir), 2 * 9);
}

#[test]
fn eviction_during_use_gives_hits_or_misses() {
    let (_dir, cache) = fresh();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for _ in 0..100 {
                    put(&cache, "a", ORIGIN);
                    assert!(cache.get(key("a")).is_none_or(|bytes| bytes == payload("a")));
                    cache.prune(0).unwrap();
                }
            });
        }
    });
    assert_eq!(cache.verify().unwrap(), Verified::default());
}

#[test]
fn a_write_that_is_cut_short_keeps_the_old_entry() {
    if role().is_some() {
        assert!(Cache::open(None).put(&request("a"), &[7; 100_000], &ORIGIN).is_err());
        return;
    }
    let (dir, cache) = fresh();
    put(&cache, "a", ORIGIN);
    // Past a limit on file size the writer is killed or, if it ignores the signal, fails as on a full disk.
    let limits = "ulimit -c 0; ulimit -f 8";
    assert!(child(dir.path(), "full", &format!("trap '' XFSZ; {limits}")).status().unwrap().success());
    assert_eq!(count_files(dir.path()), 1);
    assert_eq!(child(dir.path(), "killed", limits).status().unwrap().code(), None);
    assert_eq!(count_files(dir.path()), 2);
    assert!(has(&cache, "a"));
    assert_eq!(cache.clear().unwrap().entries, 1);
    assert_eq!(count_files(dir.path()), 0);
}

#[test]
fn modes_do_not_depend_on_the_umask() {
    if role().is_some() {
        return put(&Cache::open(None), "a", ORIGIN);
    }
    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    for umask in ["000", "077", "277"] {
        let parent = private_dir();
        let dir = parent.path().join("new/cache");
        assert!(child(&dir, "writer", &format!("umask {umask}")).status().unwrap().success());
        let entry = file(&Cache::open(Some(&dir)), "a");
        assert_eq!([mode(dir.parent().unwrap()), mode(&dir), mode(&entry)], [0o700, 0o700, 0o644]);
    }
}

#[test]
fn an_empty_variable_means_the_users_cache_folder() {
    if role().is_some() {
        return put(&Cache::open(None), "a", ORIGIN);
    }
    let home = private_dir();
    let mut command = child(Path::new(""), "writer", "");
    assert!(command.env("HOME", home.path()).env_remove("XDG_CACHE_HOME").status().unwrap().success());
    let caches = if cfg!(target_os = "macos") { "Library/Caches" } else { ".cache" };
    assert!(has(&Cache::open(Some(&home.path().join(caches).join("keopsc"))), "a"));
}
