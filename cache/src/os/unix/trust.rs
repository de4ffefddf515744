//! Whether anyone but the user and root could have changed a file.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::CacheError;

const STICKY: u32 = 0o1000;
const GROUP_WRITE: u32 = 0o020;
const OTHERS_WRITE: u32 = 0o002;

/// Checks an entry, or the cache's own folder.
pub(crate) fn check(path: &Path, metadata: &Metadata) -> Result<(), CacheError> {
    check_owner(path, metadata)?;
    let mode = metadata.mode();
    if mode & OTHERS_WRITE != 0 || (mode & GROUP_WRITE != 0 && !group_is_private(path, metadata.gid())) {
        return Err(untrusted(path, "other users can write to it (`chmod go-w` stops that)"));
    }
    Ok(())
}

/// Checks that nobody else can swap what lies under `folder`, a path with no symbolic links.
pub(crate) fn check_ancestry(folder: &Path) -> Result<(), CacheError> {
    folder.ancestors().try_for_each(|path| {
        let metadata = fs::symlink_metadata(path).map_err(CacheError::io("inspect", path))?;
        // In a sticky folder, others can add names but not replace ours.
        if metadata.mode() & STICKY != 0 { check_owner(path, &metadata) } else { check(path, &metadata) }
    })
}

fn check_owner(path: &Path, metadata: &Metadata) -> Result<(), CacheError> {
    match metadata.uid() {
        owner if owner == 0 || owner == user() => Ok(()),
        owner => Err(untrusted(path, &format!("it belongs to another user (uid {owner})"))),
    }
}

fn untrusted(path: &Path, reason: &str) -> CacheError {
    CacheError::Unavailable(format!("{} is not trusted with compiled code, as {reason}", path.display()))
}

fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// Many systems give each user a group of their own and a umask of 002, which lets nobody else in.
fn group_is_private(path: &Path, group: u32) -> bool {
    match (fs::read_to_string("/etc/passwd"), fs::read_to_string("/etc/group")) {
        (Ok(users), Ok(groups)) => is_sole_member(user(), group, &users, &groups) && !may_have_acl(path),
        _ => false,
    }
}

/// With an access control list, the group bits stand for any user that it names.
#[cfg(target_os = "linux")]
fn may_have_acl(path: &Path) -> bool {
    use rustix::io::Errno;
    let size = rustix::fs::getxattr(path, "system.posix_acl_access", &mut [0u8; 0]);
    !matches!(size, Err(Errno::NODATA | Errno::NOTSUP))
}

#[cfg(not(target_os = "linux"))]
fn may_have_acl(_: &Path) -> bool {
    true
}

/// Whether the tables of users and of groups show `group` to be named after `user`, with no other member.
fn is_sole_member(user: u32, group: u32, users: &str, groups: &str) -> bool {
    let (user, group) = (user.to_string(), group.to_string());
    let Some([name, ..]) = rows(users).find(|[_, _, uid, _]| *uid == user) else { return false };
    let mut definitions = rows(groups).filter(|[_, _, gid, _]| *gid == group).peekable();
    rows(users).all(|[_, _, uid, gid]| gid != group || uid == user)
        && definitions.peek().is_some()
        && definitions.all(|[group_name, _, _, members]| group_name == name && ["", name].contains(&members))
}

/// The first four fields of each line that has so many.
fn rows(table: &str) -> impl Iterator<Item = [&str; 4]> {
    table.lines().filter_map(|line| line.split(':').take(4).collect::<Vec<_>>().try_into().ok())
}

#[cfg(test)]
mod tests {
    use super::is_sole_member;

    #[test]
    fn only_a_group_of_ones_own_is_private() {
        let ann = "ann:x:1000:1000::/home/ann:/bin/sh\n";
        assert!(is_sole_member(1000, 1000, ann, "staff:x:50:ann,bob\nann:x:1000:\n"));
        assert!(is_sole_member(1000, 1000, ann, "ann:x:1000:ann\n"));
        assert!(!is_sole_member(1000, 1000, ann, "ann:x:1000:ann,bob\n"));
        assert!(!is_sole_member(1000, 1000, ann, "users:x:1000:\n"));
        assert!(!is_sole_member(1000, 1000, ann, ""));
        assert!(!is_sole_member(1000, 1000, "", "ann:x:1000:\n"));
        assert!(!is_sole_member(1000, 1000, &format!("{ann}bob:x:1001:1000:::\n"), "ann:x:1000:\n"));
    }
}
