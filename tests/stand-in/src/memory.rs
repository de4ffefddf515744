//! Global memory: allocations at addresses that are far apart and never reused.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use crate::{Fault, FaultKind, lock};

/// The least distance between allocations, so that an overrun never lands in a neighbour.
const GAP: u64 = 1 << 32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AccessKind {
    Read,
    Write,
    Atomic,
}

impl AccessKind {
    pub fn describe(self, len: usize) -> String {
        let noun = match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Atomic => "atomic update",
        };
        format!("{noun} of {len} bytes")
    }
}

pub struct Allocation {
    pub base: u64,
    pub size: usize,
    pub device: usize,
    pub contents: Mutex<Contents>,
}

impl Allocation {
    pub fn contains(&self, address: u64) -> bool {
        address.wrapping_sub(self.base) < self.size as u64
    }
}

pub struct Contents {
    bytes: Vec<u8>,
    /// One bit for each byte.
    written: Vec<u64>,
}

impl Contents {
    /// Checks an access and returns its bytes.
    #[inline]
    pub fn access(&mut self, offset: usize, len: usize, kind: AccessKind) -> Result<&mut [u8], Fault> {
        let end = offset.saturating_add(len);
        if end > self.bytes.len() {
            return Err(fault(FaultKind::OutOfBounds, self.bytes.len(), offset, len, kind));
        }
        let mut at = offset;
        while at < end {
            let count = (64 - at % 64).min(end - at);
            let bits = (u64::MAX >> (64 - count)) << (at % 64);
            let word = &mut self.written[at / 64];
            if kind == AccessKind::Write {
                *word |= bits;
            } else if *word & bits != bits {
                let first = at / 64 * 64 + (bits & !*word).trailing_zeros() as usize;
                let fault = fault(FaultKind::Unwritten, self.bytes.len(), offset, len, kind);
                return Err(fault.at(format_args!("byte {first} was never written")));
            }
            at += count;
        }
        Ok(&mut self.bytes[offset..end])
    }
}

#[cold]
fn fault(fault: FaultKind, size: usize, offset: usize, len: usize, kind: AccessKind) -> Fault {
    let access = kind.describe(len);
    fault.because(format!("{access} at offset {} of a global allocation of {size} bytes", offset as isize))
}

/// The unified address space of all devices.
#[derive(Default)]
pub struct AddressSpace(Mutex<BTreeMap<u64, Slot>>);

struct Slot {
    size: usize,
    /// `None` once freed.
    allocation: Option<Arc<Allocation>>,
}

impl AddressSpace {
    pub fn allocate(&self, device: usize, size: usize) -> u64 {
        // Zeroed vectors take no physical memory until they are touched.
        let contents = Mutex::new(Contents { bytes: vec![0; size], written: vec![0; size.div_ceil(64)] });
        let mut slots = lock(&self.0);
        let end = slots.last_key_value().map_or(0, |(base, slot)| base + slot.size as u64);
        let base = end.next_multiple_of(GAP) + GAP;
        slots.insert(
            base,
            Slot { size, allocation: Some(Arc::new(Allocation { base, size, device, contents })) },
        );
        base
    }

    pub fn free(&self, base: u64) {
        if let Some(slot) = lock(&self.0).get_mut(&base) {
            slot.allocation = None;
        }
    }

    /// The allocation at or near `address`. Its contents check the exact bounds.
    pub fn find(&self, address: u64) -> Result<Arc<Allocation>, Fault> {
        let near = |base: u64, size: usize| -> Range<u64> { base - GAP / 2..base + size as u64 + GAP / 2 };
        let slots = lock(&self.0);
        match slots.range(..=address.saturating_add(GAP / 2)).next_back() {
            Some((&base, slot)) if near(base, slot.size).contains(&address) => {
                slot.allocation.clone().ok_or_else(|| {
                    let (offset, size) = (address.wrapping_sub(base) as i64, slot.size);
                    FaultKind::UseAfterFree
                        .because(format!("offset {offset} of a freed allocation of {size} bytes"))
                })
            }
            _ => Err(FaultKind::OutOfBounds.because(format!("no global allocation is near {address:#x}"))),
        }
    }

    /// Checks that a range lies in a live allocation.
    pub fn check(&self, address: u64, len: usize, kind: AccessKind) -> Result<(), Fault> {
        let allocation = self.find(address)?;
        let offset = address.wrapping_sub(allocation.base) as usize;
        if offset.saturating_add(len) > allocation.size {
            return Err(fault(FaultKind::OutOfBounds, allocation.size, offset, len, kind));
        }
        Ok(())
    }

    /// Passes the checked bytes of a copy or a fill to `visit`.
    pub fn access<T>(
        &self,
        address: u64,
        len: usize,
        kind: AccessKind,
        visit: impl FnOnce(&mut [u8]) -> T,
    ) -> Result<T, Fault> {
        let allocation = self.find(address)?;
        let offset = address.wrapping_sub(allocation.base) as usize;
        lock(&allocation.contents).access(offset, len, kind).map(visit)
    }
}
