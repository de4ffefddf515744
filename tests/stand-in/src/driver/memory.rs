//! Allocations, copies and fills. A call checks its ranges at once, and its work checks them again when it runs.

use super::pinned::PinnedRange;
use super::queues::Kind;
use super::{Context, Driver, Handle};
use crate::counters::Counter;
use crate::memory::AccessKind::{self, Read, Write};
use crate::{Fault, FaultKind, Status};

impl Driver {
    /// The device whose live allocation holds an address.
    pub fn device_holding(&self, address: u64) -> Option<usize> {
        let allocation = self.memory.find(address).ok()?;
        allocation.contains(address).then_some(allocation.device)
    }
}

impl Context<'_> {
    /// The free and the total bytes of the device.
    pub fn memory_info(&self) -> (usize, usize) {
        let device = &self.state().devices[self.device];
        (device.free_bytes(), device.total_bytes)
    }

    pub fn allocate(&self, size: usize) -> Result<u64, Status> {
        if size == 0 {
            return Err(Status::InvalidValue);
        }
        let mut state = self.state();
        let device = &mut state.devices[self.device];
        if size > device.free_bytes() {
            return Err(Status::OutOfMemory);
        }
        let address = self.driver.memory.allocate(self.device, size);
        device.resources.allocations.insert(address, size);
        device.resources.allocated_bytes += size;
        state.raise_peaks();
        Ok(address)
    }

    /// Frees memory without waiting for the work that uses it.
    pub fn free(&self, address: u64) -> Result<(), Status> {
        self.disown(address)?;
        self.driver.memory.free(address);
        Ok(())
    }

    /// Frees memory that the stream's earlier work may still use.
    pub fn free_after(&self, address: u64, stream: Handle) -> Result<(), Status> {
        self.check_stream(stream)?;
        if self.capture_free(stream, address) {
            return Ok(());
        }
        self.disown(address)?;
        let free = move |context: Context| {
            context.driver.memory.free(address);
            Ok(())
        };
        self.submit(stream, Kind::Other, free).map(drop)
    }

    /// Takes an allocation off the books.
    fn disown(&self, address: u64) -> Result<(), Status> {
        if address == 0 {
            return Ok(());
        }
        let refuse = |fault| self.refuse(Status::InvalidValue, fault);
        let allocation = self.driver.memory.find(address).map_err(|fault| refuse(fault.at("in a free")))?;
        let owned = &mut self.state().devices[allocation.device].resources;
        let inside =
            || FaultKind::OutOfBounds.because(format!("{address:#x} is freed but starts no allocation"));
        owned.allocated_bytes -= owned.allocations.remove(&address).ok_or_else(|| refuse(inside()))?;
        Ok(())
    }

    /// Queues a copy from pageable memory, which is read now.
    pub fn upload(&self, target: u64, source: &[u8], stream: Handle) -> Result<(), Status> {
        self.check_range(target, source.len(), Write)?;
        let staged = source.to_vec();
        self.submit(stream, Kind::Transfer, move |context| context.write(target, &staged))?;
        self.count(Counter::BytesToDevice, source.len() as u64);
        Ok(())
    }

    pub fn upload_pinned(&self, target: u64, source: PinnedRange, stream: Handle) -> Result<(), Status> {
        let len = source.len();
        self.check_range(target, len, Write)?;
        let copy = move |context: Context| source.access(|bytes| context.write(target, bytes))?;
        self.submit(stream, Kind::Transfer, copy)?;
        self.count(Counter::BytesToDevice, len as u64);
        Ok(())
    }

    /// A copy to pageable memory: waits for the stream, and gives `receive` the bytes, unless there are none.
    pub fn download(
        &self,
        source: u64,
        len: usize,
        stream: Handle,
        receive: impl FnOnce(&[u8]),
    ) -> Result<(), Status> {
        self.synchronize_stream(stream)?;
        let outcome = self.touch(source, len, Read, |bytes| receive(bytes));
        outcome.map_err(|fault| self.refuse(Status::InvalidValue, fault))?;
        self.count(Counter::BytesToHost, len as u64);
        Ok(())
    }

    pub fn download_pinned(&self, target: PinnedRange, source: u64, stream: Handle) -> Result<(), Status> {
        let len = target.len();
        self.check_range(source, len, Read)?;
        self.submit(stream, Kind::Transfer, move |context| {
            target.access(|host| context.touch(source, len, Read, |bytes| host.copy_from_slice(bytes)))?
        })?;
        self.count(Counter::BytesToHost, len as u64);
        Ok(())
    }

    pub fn copy(&self, target: u64, source: u64, len: usize, stream: Handle) -> Result<(), Status> {
        self.check_range(source, len, Read)?;
        self.check_range(target, len, Write)?;
        let copy = move |context: Context| {
            let mut staged = Vec::new();
            context.touch(source, len, Read, |bytes| staged = bytes.to_vec())?;
            context.write(target, &staged)
        };
        self.submit(stream, Kind::Other, copy).map(drop)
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
        self.check_range(target, len, Write)?;
        let fill = move |context: Context| {
            context.touch(target, len, Write, |bytes| bytes.as_chunks_mut().0.fill(value))
        };
        self.submit(stream, Kind::Other, fill).map(drop)
    }

    fn check_range(&self, address: u64, len: usize, kind: AccessKind) -> Result<(), Status> {
        if len == 0 {
            return Ok(());
        }
        let outcome = self.driver.memory.check(address, len, kind);
        outcome.map_err(|fault| self.refuse(Status::InvalidValue, fault.at("in a copy or a fill")))
    }

    fn write(&self, target: u64, source: &[u8]) -> Result<(), Fault> {
        self.touch(target, source.len(), Write, |bytes| bytes.copy_from_slice(source))
    }

    fn touch(
        &self,
        address: u64,
        len: usize,
        kind: AccessKind,
        visit: impl FnOnce(&mut [u8]),
    ) -> Result<(), Fault> {
        if len == 0 {
            return Ok(());
        }
        self.driver.memory.access(address, len, kind, visit).map_err(|fault| fault.at("in a copy or a fill"))
    }
}
