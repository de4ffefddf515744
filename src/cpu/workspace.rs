//! The one allocation that a CPU run works in.

use bytemuck::Pod;

use crate::error::Result;
use crate::run::{Band, zeroed};

/// A cache line: vectors never straddle one, and threads never share one.
const ALIGNMENT: usize = 64;

pub fn padded(bytes: usize) -> usize {
    bytes.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX)
}

/// It is kept from call to call, and grows only for a larger job.
#[derive(Default)]
pub struct Workspace {
    bytes: Vec<u8>,
    bands: Vec<Band>,
}

impl Workspace {
    pub fn open(&mut self, bytes: usize) -> Result<(Memory<'_>, &mut Vec<Band>)> {
        if self.bytes.len() < bytes.saturating_add(ALIGNMENT) {
            // The old one goes first, so that both are never held.
            self.bytes = Vec::new();
            self.bytes = zeroed(bytes.saturating_add(ALIGNMENT), "the workspace")?;
        }
        let skip = self.bytes.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        Ok((Memory { rest: &mut self.bytes[skip..][..bytes], used: 0 }, &mut self.bands))
    }
}

/// Hands out the workspace piece by piece. What a piece holds at first is unspecified.
pub struct Memory<'a> {
    rest: &'a mut [u8],
    used: usize,
}

impl<'a> Memory<'a> {
    pub fn take<T: Pod>(&mut self, len: usize) -> &'a mut [T] {
        let bytes = len * size_of::<T>();
        let (piece, rest) = std::mem::take(&mut self.rest).split_at_mut(padded(bytes));
        (self.rest, self.used) = (rest, self.used + piece.len());
        bytemuck::cast_slice_mut(&mut piece[..bytes])
    }

    /// What is taken from the result comes back when that is dropped.
    pub fn reborrow(&mut self) -> Memory<'_> {
        Memory { rest: self.rest, used: self.used }
    }

    pub fn used(&self) -> usize {
        self.used
    }
}
