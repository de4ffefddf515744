//! Files as memory, and the disk space behind them.

use std::fs::File;
use std::io;

pub use memmap2::{Mmap, MmapMut};

pub use crate::os::files::*;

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
