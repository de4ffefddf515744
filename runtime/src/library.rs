//! Opens and inspects shared libraries.

use std::error::Error as _;
use std::ffi::{CStr, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libloading::Library;
use libloading::os::unix::{Library as UnixLibrary, RTLD_LOCAL, RTLD_NOW};

/// Opens a library, or gives the loader's reason for refusing it.
///
/// Every symbol is bound at once, since one found missing later would end the process.
///
/// # Safety
/// The library's initialisers and finalisers must be sound to run.
pub(crate) unsafe fn open(path: &Path) -> Result<Library, String> {
    // SAFETY: the caller vouches for the library.
    let opened = unsafe { UnixLibrary::open(Some(path.as_os_str()), RTLD_NOW | RTLD_LOCAL) };
    opened
        .map(Library::from)
        .map_err(|error| error.source().map_or_else(|| error.to_string(), ToString::to_string))
}

/// The address of a symbol, if the library has it.
pub(crate) fn address(library: &Library, symbol: &str) -> Option<*const c_void> {
    // SAFETY: any symbol can be read as an untyped address.
    let found = unsafe { library.get::<*const c_void>(symbol.as_bytes()) };
    found.ok().map(|address| *address).filter(|address| !address.is_null())
}

/// Checks that the library has all these symbols, because `cudarc` panics on one that is missing.
pub(crate) fn require(library: &Library, symbols: &[&str]) -> Result<(), String> {
    match symbols.iter().find(|symbol| address(library, symbol).is_none()) {
        Some(symbol) => Err(format!("it has no function {symbol}")),
        None => Ok(()),
    }
}

/// The file in which the loader found a symbol.
pub(crate) fn file_of(library: &Library, symbol: &str) -> Option<PathBuf> {
    let address = address(library, symbol)?;
    // SAFETY: `Dl_info` holds only raw pointers, which may be null. `dladdr` leaves in it a C string that
    // lives as long as the borrowed library.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let found = libc::dladdr(address, &mut info) != 0 && !info.dli_fname.is_null();
        found.then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}
