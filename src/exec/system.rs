//! What the host has free, and the shares of free memory that a job may take.

use std::fs::read_to_string;

use std::path::Path;
use std::sync::LazyLock;

use super::Place;
use crate::base::{Result, bad_input};

/// Less than this is taken without asking the system, which would cost a small call more than its work.
const UNASKED_BYTES: usize = 32 << 20;
/// The same in a process whose own limits leave it little.
const UNASKED_UNDER_LIMITS: usize = 64 << 10;

pub fn is_worth_asking(bytes: usize) -> bool {
    static IS_TIGHT: LazyLock<bool> = LazyLock::new(|| host_free() < 32 * UNASKED_BYTES);
    bytes > UNASKED_BYTES || bytes > UNASKED_UNDER_LIMITS && *IS_TIGHT
}

/// The part of the free memory that a job may take. A GPU's driver needs the rest, for code and stacks.
pub fn share(place: Place<'_>, free: usize) -> usize {
    if place.is_some() { free / 5 * 4 } else { free / 2 }
}

/// The bytes that this process can still get: the least that the machine, its control groups and its own limits leave.
pub fn host_free() -> usize {
    let machine = keopsc_runtime::available_memory();
    let groups = free_in_groups(Path::new("/sys/fs/cgroup"), &read("/proc/self/cgroup"));
    [machine, groups, free_under_limits()].into_iter().flatten().min().unwrap_or(usize::MAX)
}

/// What `ulimit -d` and `ulimit -v` leave. They count memory that is never touched too.
pub fn free_under_limits() -> Option<usize> {
    let (status, limits) = (read("/proc/self/status"), read("/proc/self/limits"));
    let left = |limit, used| Some(field(&limits, limit)?.saturating_sub(field(&status, used)? << 10));
    [left("Max data size", "VmData:"), left("Max address space", "VmSize:")].into_iter().flatten().min()
}

pub fn last_level_cache() -> Option<usize> {
    let size = read("/sys/devices/system/cpu/cpu0/cache/index3/size");
    Some(size.trim_end().strip_suffix('K')?.parse::<usize>().ok()? << 10)
}

fn read(path: &str) -> String {
    read_to_string(path).unwrap_or_default()
}

/// Refuses what the system would promise, and then kill the process for using.
pub fn check_host_has(bytes: usize, purpose: &str) -> Result<()> {
    match is_worth_asking(bytes).then(host_free) {
        Some(free) if free < bytes => {
            Err(bad_input!("{purpose} would take {bytes} bytes of memory, and only {free} are free"))
        }
        _ => Ok(()),
    }
}

/// The number after `name`, on the first line that starts with it.
fn field(text: &str, name: &str) -> Option<usize> {
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}

/// `membership` has a line of `number:controllers:path` for each hierarchy. Cached files count as free.
fn free_in_groups(root: &Path, membership: &str) -> Option<usize> {
    let in_hierarchy = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (root, [limit, used], cached) = match controllers {
            "" => (root.to_owned(), ["memory.max", "memory.current"], ["active_file ", "inactive_file "]),
            "memory" => (
                root.join("memory"),
                ["memory.limit_in_bytes", "memory.usage_in_bytes"],
                ["total_active_file ", "total_inactive_file "],
            ),
            _ => return None,
        };
        let in_group = |group: &Path| {
            let read = |name| read_to_string(root.join(group).join(name)).ok();
            let (limit, used) = (field(&read(limit)?, "")?, field(&read(used)?, "")?);
            let stat = read("memory.stat").unwrap_or_default();
            let cached: usize = cached.iter().filter_map(|name| field(&stat, name)).sum();
            Some(limit.saturating_sub(used.saturating_sub(cached)))
        };
        Path::new(path.trim_start_matches('/')).ancestors().filter_map(in_group).min()
    };
    membership.lines().filter_map(in_hierarchy).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_enclosing_group_counts_and_cached_files_are_free() {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in [
            ("job/memory.max", "1000\n"),
            ("job/memory.current", "900\n"),
            ("job/memory.stat", "anon 600\ninactive_file 200\nactive_file 100\n"),
            ("job/step/memory.max", "max\n"),
            ("job/step/memory.current", "10\n"),
            ("memory/memory.limit_in_bytes", "500\n"),
            ("memory/memory.usage_in_bytes", "450\n"),
        ] {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        assert_eq!(free_in_groups(root.path(), "0::/job/step\n"), Some(400));
        assert_eq!(free_in_groups(root.path(), "5:cpu:/job\n4:memory:/unseen/container\n"), Some(50));
        assert_eq!(free_in_groups(root.path(), "0::/\n"), None);
    }
}
