//! Allocations, copies and fills.

use super::{Context, Handle};
use crate::counters::Counter;
use crate::memory::AccessKind::{self, Read, Write};
use crate::{FaultKind, Status};

const PAGE: usize = 4096;

/// A buffer of host memory, with room to start it on a page.
pub struct Pinned {
    _storage: Vec<u8>,
    size: usize,
}

impl Context<'_> {
    /// The free and the total bytes of the device.
    pub fn memory_info(&self) -> (usize, usize) {
        let total = self.driver.config.devices[self.device];
        (total - self.with_resources(|owned| owned.allocated_bytes), total)
    }

    pub fn allocate(&self, size: usize) -> Result<u64, Status> {
        if size == 0 {
            return Err(Status::InvalidValue);
        }
        let mut state = self.state();
        let owned = &mut state.devices[self.device].resources;
        if size > self.driver.config.devices[self.device] - owned.allocated_bytes {
            return Err(Status::OutOfMemory);
        }
        let address = self.driver.memory.allocate(self.device, size);
        owned.allocations.insert(address, size);
        owned.allocated_bytes += size;
        state.peak_bytes = state.peak_bytes.max(state.total(|owned| owned.allocated_bytes));
        Ok(address)
    }

    pub fn free(&self, address: u64, stream: Handle) -> Result<(), Status> {
        if address == 0 {
            return Ok(());
        }
        self.submit(stream, || {
            let refuse = |fault| self.refuse(Status::InvalidValue, fault);
            let allocation =
                self.driver.memory.find(address).map_err(|fault| refuse(fault.at("in a free")))?;
            let owned = &mut self.state().devices[allocation.device].resources;
            let inside =
                || FaultKind::OutOfBounds.because(format!("{address:#x} is freed but starts no allocation"));
            owned.allocated_bytes -= owned.allocations.remove(&address).ok_or_else(|| refuse(inside()))?;
            self.driver.memory.free(address);
            Ok(())
        })
    }

    pub fn allocate_pinned(&self, size: usize) -> Result<*mut u8, Status> {
        let (mut storage, padded) = (Vec::new(), size.saturating_add(PAGE));
        storage.try_reserve_exact(padded).map_err(|_| Status::OutOfMemory)?;
        // Not zero, which a caller might come to rely on.
        storage.resize(padded, 0xff);
        let start = storage.as_mut_ptr().map_addr(|address| address.next_multiple_of(PAGE));
        self.with_resources(|owned| owned.pinned.insert(start.addr(), Pinned { _storage: storage, size }));
        Ok(start)
    }

    pub fn free_pinned(&self, address: usize) -> Result<(), Status> {
        let freed =
            self.state().devices.iter_mut().find_map(|device| device.resources.pinned.remove(&address));
        if freed.is_some() || address == 0 { Ok(()) } else { Err(Status::InvalidValue) }
    }

    /// Checks the host's side of a copy as far as that is possible: it must not overrun a pinned buffer.
    pub fn check_host_range(&self, address: usize, len: usize) -> Result<(), Status> {
        let pinned = self.with_resources(|owned| {
            owned.pinned.range(..=address).next_back().map(|(start, pinned)| (address - start, pinned.size))
        });
        match pinned {
            Some((offset, size)) if offset < size && len > size - offset => {
                let detail =
                    format!("copy of {len} bytes at offset {offset} of a pinned buffer of {size} bytes");
                Err(self.refuse(Status::InvalidValue, FaultKind::OutOfBounds.because(detail)))
            }
            _ if address == 0 => Err(Status::InvalidValue),
            _ => Ok(()),
        }
    }

    pub fn upload(&self, target: u64, source: &[u8], stream: Handle) -> Result<(), Status> {
        self.submit(stream, || {
            self.touch(target, source.len(), Write, |bytes| bytes.copy_from_slice(source))
        })?;
        self.driver.counters.add(Counter::BytesToDevice, source.len() as u64);
        Ok(())
    }

    /// Gives `receive` the bytes at `source`, unless there are none.
    pub fn download(
        &self,
        source: u64,
        len: usize,
        stream: Handle,
        receive: impl FnOnce(&[u8]),
    ) -> Result<(), Status> {
        self.submit(stream, || self.touch(source, len, Read, |bytes| receive(bytes)))?;
        self.driver.counters.add(Counter::BytesToHost, len as u64);
        Ok(())
    }

    pub fn copy(&self, target: u64, source: u64, len: usize, stream: Handle) -> Result<(), Status> {
        self.submit(stream, || {
            let mut staged = Vec::new();
            self.touch(source, len, Read, |bytes| staged = bytes.to_vec())?;
            self.touch(target, len, Write, |bytes| bytes.copy_from_slice(&staged))
        })
    }

    /// Writes `count` copies of a value of `N` bytes.
    pub fn fill<const N: usize>(
        &self,
        target: u64,
        value: [u8; N],
        count: usize,
        stream: Handle,
    ) -> Result<(), Status> {
        if !target.is_multiple_of(N as u64) {
            let fault =
                FaultKind::Misaligned.because(format!("fill with values of {N} bytes at {target:#x}"));
            return Err(self.refuse(Status::InvalidValue, fault));
        }
        let len = count.saturating_mul(N);
        self.submit(stream, || self.touch(target, len, Write, |bytes| bytes.as_chunks_mut().0.fill(value)))
    }

    fn touch(
        &self,
        address: u64,
        len: usize,
        kind: AccessKind,
        visit: impl FnOnce(&mut [u8]),
    ) -> Result<(), Status> {
        if len == 0 {
            return Ok(());
        }
        let outcome = self.driver.memory.access(address, len, kind, visit);
        outcome.map_err(|fault| self.refuse(Status::InvalidValue, fault.at("in a copy or a fill")))
    }
}
