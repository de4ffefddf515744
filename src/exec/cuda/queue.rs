//! The queue of one GPU, with the memory that it keeps from call to call.

use std::sync::Arc;

use keopsc_runtime::cuda::{self, CopyQueue, Event};
use smallvec::SmallVec;

use super::launch::{Run, Running};
use super::sizes::{Lists, REGIONS, Region};
use super::staging::{STAGING_BUFFERS, Staging};
use super::work_list::WorkList;
use super::{Loaded, Scratch, Tiling, padded, pair_kernel};
use crate::base::{Result, Scalar, live_bytes};
use crate::exec::{self, Allocator, Buffer, Enqueue, Launch, Monitor, RowTile};

/// It grows only for a larger job.
pub struct Queue {
    allocator: Allocator,
    /// It is dropped before the buffers, since that waits for its copies.
    copy_queue: Option<CopyQueue>,
    /// One for everything, or exact ones: for each temporary, and then for each region of the latest kernel.
    buffers: Vec<Arc<Buffer<u8>>>,
    /// Its own buffers, while those of a call are from the allocator of the caller's stream.
    idle: Option<Vec<Arc<Buffer<u8>>>>,
    /// As [`Staging`] has them.
    events: Vec<Event>,
    running: Running,
    row_tiles: Vec<RowTile>,
    list: WorkList,
    table: Vec<i64>,
}

/// Where a kernel finds its regions, and the temporaries that stay on the device.
pub struct Addresses<'a> {
    regions: [(&'a cuda::Buffer, usize); REGIONS],
    pub temporaries: SmallVec<[Option<u64>; 8]>,
}

impl<'a> Addresses<'a> {
    /// The buffer and the offset of a byte of a region.
    pub fn byte(&self, region: Region, byte: usize) -> (&'a cuda::Buffer, usize) {
        let (buffer, offset) = self.regions[region.number()];
        (buffer, offset + byte)
    }

    pub fn of(&self, region: Region) -> u64 {
        let (buffer, offset) = self.byte(region, 0);
        buffer.address() + offset as u64
    }
}

impl Queue {
    pub fn new(allocator: &Allocator) -> Self {
        let (buffers, events, running, row_tiles, list, table) = Default::default();
        let allocator = allocator.clone();
        Self { allocator, copy_queue: None, buffers, idle: None, events, running, row_tiles, list, table }
    }

    /// Gives the buffer and the offset of each piece of the workspace in turn, given its bytes.
    fn carve<'a>(
        buffers: &'a [Arc<Buffer<u8>>],
        is_exact: bool,
    ) -> impl FnMut(usize) -> (&'a Arc<Buffer<u8>>, usize) {
        let (mut count, mut end) = (0, 0);
        move |bytes| {
            let place = if is_exact { (&buffers[count], 0) } else { (&buffers[0], end) };
            (count, end) = (count + 1, end + padded(bytes));
            place
        }
    }

    fn lists(&self) -> Lists {
        Lists {
            piece_bytes: self.copy_queue.as_ref().map_or(0, CopyQueue::piece_bytes),
            row_tiles: self.row_tiles.capacity(),
            items: self.list.items.capacity(),
            intervals: self.list.intervals.capacity(),
            table_words: self.table.capacity(),
        }
    }

    /// Keeps the first `kept` buffers, and replaces the others. The old ones go first, so that both are never held.
    fn replace(
        &mut self,
        Loaded { gpu, .. }: &Loaded,
        kept: usize,
        sizes: impl IntoIterator<Item = usize>,
    ) -> Result<()> {
        self.buffers.truncate(kept);
        for bytes in sizes {
            self.buffers.push(Arc::new(self.allocator.workspace(gpu, bytes)?));
        }
        live_bytes(Some(gpu.ordinal()), self.allocator.count().live.on(Some(gpu)));
        Ok(())
    }
}

fn addresses_of<'a>(
    resident: &[Option<usize>],
    take: &mut impl FnMut(usize) -> (&'a Arc<Buffer<u8>>, usize),
) -> SmallVec<[Option<u64>; 8]> {
    let address = |&bytes: &Option<usize>| {
        let (buffer, offset) = take(bytes.unwrap_or(0));
        bytes.map(|_| buffer.device().address() + offset as u64)
    };
    resident.iter().map(address).collect()
}

impl exec::Queue for Queue {
    /// Exact allocations for a kernel's regions come with its launch.
    fn reserve(&mut self, tiling: &dyn exec::Tiling) -> Result<()> {
        let Tiling { code: code @ Loaded { gpu, overrides, .. }, resident, device_bytes, .. } =
            tiling.downcast();
        if gpu.has_stream_allocator() && self.idle.is_none() {
            self.idle = Some(std::mem::take(&mut self.buffers));
        }
        if overrides.exact_allocations {
            self.replace(code, 0, resident.iter().map(|bytes| bytes.unwrap_or(0)))?;
        } else if self.buffers.first().is_none_or(|held| held.device().bytes() < *device_bytes) {
            self.replace(code, 0, [*device_bytes])?;
        }
        for (events, count) in [(&mut self.events, STAGING_BUFFERS + 1), (&mut self.running.events, 2)] {
            while events.len() < count {
                events.push(Event::new(gpu)?);
            }
        }
        Ok(())
    }

    fn scratch(&self, tiling: &dyn exec::Tiling) -> Option<Scratch> {
        let Tiling { code, resident, .. } = tiling.downcast();
        let (bytes, temporaries) = resident.split_last()?;
        let mut take = Self::carve(&self.buffers, code.overrides.exact_allocations);
        let temporaries = addresses_of(temporaries, &mut take);
        let (buffer, offset) = take(bytes.filter(|&bytes| bytes > 0)?);
        Some(Scratch { buffer: Arc::clone(buffer), offset, temporaries })
    }

    fn excess(&self, tiling: &dyn exec::Tiling) -> usize {
        let Tiling { lists, .. } = tiling.downcast();
        self.lists().max(*lists).bytes() - lists.bytes()
    }

    fn end_call(&mut self, monitor: &Monitor<'_>) -> Result<()> {
        if let Some(own) = self.idle.take() {
            self.buffers = own;
        }
        (0..2).try_for_each(|_| self.running.wait_for_one(monitor))
    }
}

impl<T: Scalar> Enqueue<T> for Queue {
    fn enqueue(&mut self, tiling: &dyn exec::Tiling, launch: Launch<'_, T>) -> Result<usize> {
        let Launch { number, kernel, csr, role, job, is_caller, .. } = launch;
        let Tiling { code, kernels, permuted, resident, .. } = tiling.downcast();
        let permuted = permuted.iter().find(|permuted| csr.is_permuted && permuted.0 == number);
        let (sizes, _current) =
            (permuted.map_or(&kernels[number], |permuted| &permuted.1), code.gpu.enter()?);
        let is_exact = code.overrides.exact_allocations;
        if is_exact {
            self.replace(code, resident.len(), sizes.regions)?;
        }
        let Self { copy_queue, buffers, events, running, row_tiles, list, table, .. } = self;
        let mut take = Self::carve(buffers, is_exact);
        let temporaries = addresses_of(resident, &mut take);
        let addresses = &Addresses {
            temporaries,
            regions: sizes.regions.map(take).map(|(buffer, offset)| (buffer.device(), offset)),
        };
        let (gpu, code, entry) =
            (&code.gpu, &code.kernels[number], pair_kernel(number, kernel, sizes.variant));
        let ((has_copied, is_used, unfetched), write_words) = (Default::default(), &code.write_words);
        let staging = Staging {
            kernel,
            sizes,
            job,
            addresses,
            gpu,
            write_words,
            copy_queue,
            has_copied,
            events,
            table,
            is_used,
            unfetched,
        };
        Run { code, entry, staging, list, is_caller, tiles: 0, lists: 0, running }
            .run(csr, role, row_tiles)?;
        Ok(sizes.lists().bytes())
    }
}
