//! Disk space, owners and permissions.

use std::ffi::CString;
use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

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

/// Makes temporary files or folders with this mode, less the umask.
pub fn with_mode<'a>(mode: u32) -> tempfile::Builder<'a, 'a> {
    let mut builder = tempfile::Builder::new();
    builder.permissions(Permissions::from_mode(mode));
    builder
}

/// Gives a file the owner and the permissions of another, as far as it can.
pub fn imitate(file: &File, old: &Metadata) {
    // Only root may give a file away, and some file systems have neither owners nor modes.
    let _ = fchown(file, None, Some(old.gid()));
    let _ = file.set_permissions(old.permissions());
    let _ = fchown(file, Some(old.uid()), None);
}

/// What all names of one file share.
#[derive(PartialEq, Eq)]
pub struct Identity(u64, u64);

/// Of a regular file.
pub fn identity(path: &Path) -> Option<Identity> {
    fs::metadata(path).ok().filter(Metadata::is_file).map(|file| Identity(file.dev(), file.ino()))
}

/// Whether it is a named pipe.
pub fn is_pipe(file: &Metadata) -> bool {
    file.file_type().is_fifo()
}

/// Whether standard output goes to it.
pub fn is_stdout(file: &Metadata) -> bool {
    let stdout = io::stdout().as_fd().try_clone_to_owned().and_then(|fd| File::from(fd).metadata());
    stdout.is_ok_and(|stdout| (stdout.dev(), stdout.ino()) == (file.dev(), file.ino()))
}

/// Standard input, with no buffer.
pub fn stdin() -> io::Result<File> {
    io::stdin().as_fd().try_clone_to_owned().map(File::from)
}
