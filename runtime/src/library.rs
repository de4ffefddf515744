//! Opens and inspects shared libraries.

use std::error::Error as _;
use std::ffi::c_void;
use std::path::{Path, PathBuf};

use libloading::Library;

use crate::os;

/// Opens a library, or gives the loader's reason for refusing it.
///
/// Every symbol is bound at once, since one found missing later would end the process.
///
/// # Safety
/// The library's initialisers and finalisers must be sound to run.
pub(crate) unsafe fn open(path: &Path) -> Result<Library, String> {
    // SAFETY: the caller vouches for the library.
    let opened = unsafe { os::open_library(path) };
    opened.map_err(|error| error.source().map_or_else(|| error.to_string(), ToString::to_string))
}

/// The address of a symbol, if the library has it.
pub(crate) fn address(library: &Library, symbol: &str) -> Option<*const c_void> {
    // SAFETY: any symbol can be read as an untyped address.
    let found = unsafe { library.get::<*const c_void>(symbol.as_bytes()) };
    found.ok().map(|address| *address).filter(|address| !address.is_null())
}

/// Declares a table of a library's functions, with a method for each.
///
/// `cudarc` gives only the types. Its own functions go to whichever library the loader offers first, such as a
/// toolkit's stub of the driver, and panic if a symbol is missing.
macro_rules! functions {
    ($table:ident -> $status:ty { $(fn $name:ident($($argument:ident: $type:ty),* $(,)?);)* }) => {
        #[allow(non_snake_case)]
        #[derive(Debug)]
        pub(crate) struct $table {
            $($name: unsafe extern "C" fn($($type),*) -> $status,)*
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl $table {
            /// # Safety
            /// The functions must have these signatures, and the library must outlive the table.
            unsafe fn find(library: &libloading::Library) -> Result<Self, String> {
                Ok(Self {$(
                    // SAFETY: the caller's promise.
                    $name: *unsafe { library.get(stringify!($name)) }
                        .map_err(|_| concat!("it has no function ", stringify!($name)))?,
                )*})
            }

            $(pub(crate) unsafe fn $name(&self, $($argument: $type),*) -> $status {
                // SAFETY: the caller keeps the vendor's contract for this function.
                unsafe { (self.$name)($($argument),*) }
            })*
        }
    };
}

pub(crate) use functions;

/// The file in which the loader found a symbol.
pub(crate) fn file_of(library: &Library, symbol: &str) -> Option<PathBuf> {
    // SAFETY: the library is borrowed, and so stays loaded.
    unsafe { os::file_at(address(library, symbol)?) }
}
