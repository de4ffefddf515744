//! Windows. It compiles no CPU kernel, so it has no compilers to manage. `unix/` documents each item.

use std::ffi::c_void;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Generated C takes `long` for 64 bits, and is called in the System V way.
pub const RUNS_COMPILED_KERNELS: bool = false;
pub const DRIVER: &str = "nvcuda.dll";
pub const NVRTC: [&str; 2] = ["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"];

pub unsafe fn open_library(path: &Path) -> Result<libloading::Library, libloading::Error> {
    // SAFETY: the caller vouches for the library.
    unsafe { libloading::Library::new(path.as_os_str()) }
}

/// 126 is `ERROR_MOD_NOT_FOUND`.
pub fn is_absent(_: &str, reason: &str) -> bool {
    reason.contains("os error 126")
}

pub unsafe fn file_at(_: *const c_void) -> Option<PathBuf> {
    None
}

pub fn in_own_group(command: &mut Command) -> &mut Command {
    command
}

pub fn kill_group(_: u32) {}

pub fn wait_without_reaping(_: u32) {}

pub fn is_executable(_: &Path) -> bool {
    false
}

pub fn online_cores() -> Option<usize> {
    std::thread::available_parallelism().ok().map(usize::from)
}

#[allow(missing_docs)]
pub mod files {
    use std::fs::{File, Metadata};
    use std::io;
    use std::os::windows::io::AsHandle;
    use std::path::Path;

    /// [`reserve`] fails in time if there is less.
    pub fn room(_: &File) -> u64 {
        u64::MAX
    }

    /// NTFS allocates a file's space when it grows.
    pub fn reserve(file: &File, bytes: u64) -> io::Result<()> {
        file.set_len(bytes)
    }

    pub fn unnamed_in(_: &Path) -> Option<File> {
        None
    }

    pub fn link(_: &File, _: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// A new file takes the access rights of its folder.
    pub fn with_mode<'a>(_: u32) -> tempfile::Builder<'a, 'a> {
        tempfile::Builder::new()
    }

    pub fn imitate(_: &File, _: &Metadata) {}

    /// An open handle would keep the file from being replaced.
    #[derive(PartialEq, Eq)]
    pub struct Identity(std::path::PathBuf);

    pub fn identity(path: &Path) -> Option<Identity> {
        path.canonicalize().ok().filter(|path| path.is_file()).map(Identity)
    }

    pub fn is_pipe(_: &Metadata) -> bool {
        false
    }

    pub fn is_stdout(_: &Metadata) -> bool {
        false
    }

    pub fn stdin() -> io::Result<File> {
        io::stdin().as_handle().try_clone_to_owned().map(File::from)
    }
}

#[allow(missing_docs)]
pub mod signals {
    use std::ffi::c_int;

    /// Windows lets nobody shorten a mapped file.
    pub fn report_file_faults() {}

    pub fn stopping() -> Vec<c_int> {
        vec![libc::SIGINT, libc::SIGTERM]
    }

    pub fn die_by(signal: c_int) -> ! {
        std::process::exit(128 + signal)
    }
}
