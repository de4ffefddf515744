//! Files as memory, and the disk space behind them.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub use memmap2::{Mmap, MmapMut};

/// Maps a whole file for reading. If another process shortens it, an access raises `SIGBUS`.
pub fn map(file: &File) -> io::Result<Mmap> {
    // SAFETY: nothing can stop another process from writing to the file. Callers take the bytes as numbers, for which
    // any bits are valid, and never as lengths or offsets.
    unsafe { Mmap::map(file) }
}

/// Maps a whole temporary file of this process for writing. [`reserve`] its space first, or a full disk raises
/// `SIGBUS`.
pub fn map_mut(file: &File) -> io::Result<MmapMut> {
    // SAFETY: the file is this process's own, and is mapped once.
    unsafe { MmapMut::map_mut(file) }
}

/// The bytes that a new file beside this one can take, by the free space and by the process's limit.
pub fn room(file: &File) -> u64 {
    let (mut disk, mut limit) =
        (MaybeUninit::<libc::statvfs>::uninit(), MaybeUninit::<libc::rlimit>::uninit());
    // SAFETY: each call only writes to its local, and fills it if it returns 0.
    let (disk, limit) = unsafe {
        (
            (libc::fstatvfs(file.as_raw_fd(), disk.as_mut_ptr()) == 0).then(|| disk.assume_init()),
            (libc::getrlimit(libc::RLIMIT_FSIZE, limit.as_mut_ptr()) == 0).then(|| limit.assume_init()),
        )
    };
    // Some file systems report no size at all.
    let disk = disk.filter(|disk| disk.f_blocks > 0);
    #[allow(clippy::unnecessary_cast, reason = "the types differ among systems")]
    let free = disk.map(|disk| (disk.f_bavail as u64).saturating_mul(disk.f_frsize as u64));
    free.into_iter().chain(limit.map(|limit| limit.rlim_cur)).min().unwrap_or(u64::MAX)
}

/// Gives an empty file this many zeros, and the disk space for them.
pub fn reserve(file: &File, bytes: u64) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    loop {
        let len = bytes.try_into().map_err(|_| io::ErrorKind::FileTooLarge)?;
        // SAFETY: the call takes no pointers.
        match unsafe { libc::posix_fallocate(file.as_raw_fd(), 0, len) } {
            0 => return Ok(()),
            libc::EINTR => {}
            libc::EOPNOTSUPP | libc::EINVAL => break,
            code => return Err(io::Error::from_raw_os_error(code)),
        }
    }
    io::copy(&mut io::Read::take(io::repeat(0), bytes), &mut io::BufWriter::new(file))?;
    file.set_len(bytes)
}

/// A file in `folder` that has no name until [`link`] gives it one, so that no crash can leave it behind.
/// Not every system and file system can make one.
pub fn unnamed_in(folder: &Path) -> Option<File> {
    #[cfg(target_os = "linux")]
    {
        use std::os::unix::fs::OpenOptionsExt;
        let file = File::options().read(true).write(true).custom_flags(libc::O_TMPFILE).open(folder);
        file.ok().filter(|file| descriptor_path(file).exists())
    }
    #[cfg(not(target_os = "linux"))]
    {
        _ = folder;
        None
    }
}

/// Names a file that [`unnamed_in`] made. The name must be free.
pub fn link(file: &File, path: &Path) -> io::Result<()> {
    let text = |path: &Path| CString::new(path.as_os_str().as_bytes());
    let (old, new, here) = (text(&descriptor_path(file))?, text(path)?, libc::AT_FDCWD);
    // SAFETY: both paths are C strings.
    match unsafe { libc::linkat(here, old.as_ptr(), here, new.as_ptr(), libc::AT_SYMLINK_FOLLOW) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn descriptor_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}
