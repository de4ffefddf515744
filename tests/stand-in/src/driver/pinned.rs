//! Pinned host memory, which a queued copy touches only when it runs.

use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use super::Context;
use crate::{Fault, FaultKind, Status, lock};

const PAGE: usize = 4096;

/// A buffer of host memory, with room to start it on a page.
pub struct Pinned {
    storage: Arc<Mutex<Vec<u8>>>,
    padding: usize,
    pub size: usize,
}

/// The host's side of a queued copy.
pub struct PinnedRange {
    storage: Weak<Mutex<Vec<u8>>>,
    bytes: Range<usize>,
}

impl PinnedRange {
    pub(super) fn len(&self) -> usize {
        self.bytes.len()
    }

    pub(super) fn access<T>(&self, visit: impl FnOnce(&mut [u8]) -> T) -> Result<T, Fault> {
        let freed = || FaultKind::UseAfterFree.because("a pinned buffer was freed before its copy had run");
        let storage = self.storage.upgrade().ok_or_else(freed)?;
        Ok(visit(&mut lock(&storage)[self.bytes.clone()]))
    }
}

impl Context<'_> {
    pub fn allocate_pinned(&self, size: usize) -> Result<*mut u8, Status> {
        let (mut storage, padded) = (Vec::new(), size.saturating_add(PAGE));
        storage.try_reserve_exact(padded).map_err(|_| Status::OutOfMemory)?;
        // Not zero, which a caller might come to rely on.
        storage.resize(padded, 0xff);
        let start = storage.as_mut_ptr().map_addr(|address| address.next_multiple_of(PAGE));
        let padding = start.addr() - storage.as_ptr().addr();
        let pinned = Pinned { storage: Arc::new(Mutex::new(storage)), padding, size };
        let mut state = self.state();
        state.devices[self.device].resources.pinned.insert(start.addr(), pinned);
        state.raise_peaks();
        Ok(start)
    }

    pub fn free_pinned(&self, address: usize) -> Result<(), Status> {
        let freed =
            self.state().devices.iter_mut().find_map(|device| device.resources.pinned.remove(&address));
        if freed.is_some() || address == 0 { Ok(()) } else { Err(Status::InvalidValue) }
    }

    /// The host's side of a copy, if it is pinned. It must then lie within one buffer.
    pub fn pinned_range(&self, address: usize, len: usize) -> Result<Option<PinnedRange>, Status> {
        if address == 0 {
            return Err(Status::InvalidValue);
        }
        let state = self.state();
        let before =
            state.devices.iter().filter_map(|device| device.resources.pinned.range(..=address).next_back());
        let mut offsets = before.map(|(start, pinned)| (address - start, pinned));
        let Some((offset, pinned)) = offsets.find(|(offset, pinned)| *offset < pinned.size) else {
            return Ok(None);
        };
        let (size, start) = (pinned.size, pinned.padding + offset);
        if len > size - offset {
            let detail = format!("copy of {len} bytes at offset {offset} of a pinned buffer of {size} bytes");
            return Err(self.refuse(Status::InvalidValue, FaultKind::OutOfBounds.because(detail)));
        }
        Ok(Some(PinnedRange { storage: Arc::downgrade(&pinned.storage), bytes: start..start + len }))
    }
}
