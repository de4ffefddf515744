//! A content-addressed store of compiled kernels. Internal to keopsc, with no stable API.
//!
//! The cache changes time, never results: whatever happens to its folder, [`Cache::get`] gives the bytes that
//! were put, or nothing. Any number of threads and processes may share a folder, and none waits for a file lock.
//!
//! ```
//! use keopsc_cache::{Cache, Origin, Request};
//!
//! let parent = tempfile::tempdir()?;
//! let cache = Cache::open(Some(&parent.path().join("kernels")));
//! let request = Request { source: "void kernel(void) {}", target: "x86-64-v3", flags: &[] };
//! assert_eq!(cache.get(request.key()), None);
//! cache.put(&request, b"code", &Origin { compiler: "cc 14", label: "an example", pinned: false })?;
//! assert_eq!(cache.get(request.key()).as_deref(), Some(&b"code"[..]));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Format
//!
//! Integers are 64-bit and little-endian. A key is the SHA-256 of the format version (1) and then the source,
//! the target and each flag, each after its length in bytes. `KEY` below is its 64 lower-case hex digits.
//!
//! | File | Meaning |
//! |---|---|
//! | `KEY.keopsc` | An entry. Its modification time is its last use. |
//! | `KEY.keopsc-pin` | Empty; the entry is never evicted. As a file of its own, it survives any racing writer, and passes to the replacement of a damaged entry. |
//! | `.keopsc-RANDOM.tmp` | An entry being written, and then renamed into place. After an hour it counts as abandoned. |
//!
//! No other file in the folder is read or removed. An entry holds:
//!
//! | Bytes | Content |
//! |---|---|
//! | 8 | `KEOPSC01` |
//! | 8, 8 | the lengths of the manifest and of the payload |
//! | 32 | SHA-256 of the key's 32 bytes, the 24 bytes above, the manifest and the payload |
//! | | the manifest: a JSON object with `target`, `flags`, `compiler` and `label` |
//! | | the payload |
//!
//! # Trust
//!
//! Entries are executable code. Each of them, the folder and its ancestors must belong to the user or to root,
//! and be writable by nobody else. An ancestor may be writable if it is sticky, like `/tmp`, and a group may
//! write if the user is its only member. A folder that fails this is not used, and a read-only one is only read;
//! new entries then stay in memory, so that no exit can leave files behind.
//!
//! New folders have mode 0700 and files 0644, so `chmod 755` on a folder of root's shares it with all users.

#![forbid(unsafe_code)]

mod entry;
mod error;
mod folder;
mod key;
mod memory;
#[cfg_attr(unix, path = "os/unix/mod.rs")]
#[cfg_attr(windows, path = "os/windows.rs")]
mod os;
mod store;
mod upkeep;

pub use entry::Origin;
pub use error::CacheError;
pub use key::{Key, Request};
pub use store::{Cache, DEFAULT_MAX_BYTES};
pub use upkeep::{EntryInfo, Removed, Verified};

#[doc(hidden)]
pub use tracing;

/// Warns through `tracing`, or on stderr if the program has no subscriber.
#[macro_export]
macro_rules! warn {
    ($($message:tt)*) => {{
        use $crate::tracing::{dispatcher, subscriber::NoSubscriber};
        if dispatcher::get_default(|current| current.is::<NoSubscriber>()) {
            use std::io::Write;
            _ = writeln!(std::io::stderr(), "keopsc: warning: {}", format_args!($($message)*));
        } else {
            $crate::tracing::warn!($($message)*);
        }
    }};
}
