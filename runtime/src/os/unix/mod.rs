//! Linux and macOS.

pub mod files;
pub mod signals;

use std::ffi::{CStr, OsStr, c_void};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

pub const RUNS_COMPILED_KERNELS: bool = true;
/// The driver's own name. `libcuda.so` may be a toolkit's stub, which serves only to link.
pub const DRIVER: &str = "libcuda.so.1";
/// Names for the system's loader to look up in `LD_LIBRARY_PATH` and its own cache.
pub const NVRTC: [&str; 2] = ["libnvrtc.so.13", "libnvrtc.so.12"];

/// # Safety
/// The library's initialisers and finalisers must be sound to run.
pub unsafe fn open_library(path: &Path) -> Result<libloading::Library, libloading::Error> {
    // SAFETY: the caller vouches for the library.
    unsafe { Library::open(Some(path.as_os_str()), RTLD_NOW | RTLD_LOCAL) }.map(Into::into)
}

/// Whether the loader's reason says that there is no such library. Where it misses a dependency, it names that instead.
pub fn is_absent(name: &str, reason: &str) -> bool {
    reason.contains(name) && reason.to_lowercase().contains("no such file")
}

/// # Safety
/// The library that has the address must stay loaded during the call.
pub unsafe fn file_at(address: *const c_void) -> Option<PathBuf> {
    // SAFETY: `Dl_info` holds only raw pointers, which may be null. `dladdr` leaves in it a C string that
    // lives as long as the library.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let found = libc::dladdr(address, &mut info) != 0 && !info.dli_fname.is_null();
        found.then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}

pub fn in_own_group(command: &mut Command) -> &mut Command {
    command.process_group(0)
}

pub fn kill_group(leader: u32) {
    // SAFETY: `killpg` touches no memory. The leader is not reaped yet, so the group is still ours.
    unsafe { libc::killpg(leader as libc::pid_t, libc::SIGKILL) };
}

pub fn is_executable(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

pub fn wait_without_reaping(id: u32) {
    let mut info = std::mem::MaybeUninit::<libc::siginfo_t>::uninit();
    // SAFETY: `waitid` only writes to `info`.
    while unsafe { libc::waitid(libc::P_PID, id, info.as_mut_ptr(), libc::WEXITED | libc::WNOWAIT) } != 0
        && io::Error::last_os_error().kind() == io::ErrorKind::Interrupted
    {}
}

pub fn online_cores() -> Option<usize> {
    // SAFETY: the call takes no pointers.
    unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.try_into().ok()
}
