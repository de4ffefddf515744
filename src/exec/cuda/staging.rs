//! Streams the host's arrays through the device, one slice at a time.
//!
//! Each entry point has a staging buffer: a piece of the workspace for its table of ports, and for the slices of host arrays that
//! one launch reads and writes. What fits in the launch's own argument goes there instead. Where a kernel has several tiles, a
//! staging buffer is loaded on the copy stream while earlier entry points run, and its results are fetched only when it is needed
//! again, so copies in both directions overlap the work.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use keopsc_runtime::cuda::{Buffer, CopyQueue, Event, Function, Gpu};
use smallvec::SmallVec;

use super::manifest::{Manifest, slice_bytes};
use super::queue::Addresses;
use super::sizes::{Region, Sizes};
use crate::base::{Axis, Result, Scalar, span};
use crate::compiler::codegen::cuda::{self, WRITTEN_WORDS};
use crate::compiler::lower::{EntryPoint, KernelIr};
use crate::exec::{Job, Order, Shard};

/// A work list of up to this many bytes is written by kernels, so that the host never waits for a pinned piece.
const WRITTEN_LIST_BYTES: usize = 64 << 10;

/// The structure that is a launch's last argument.
pub type Argument = SmallVec<[u64; 512]>;

/// One for each point entry point. The pair entry point has two for its arrays and two for its work list, used in turn.
pub const STAGING_BUFFERS: usize = 8;

#[derive(Clone, Copy, Debug)]
pub enum StagingBuffer {
    Points(cuda::PointEntry),
    Pairs(usize),
    List(usize),
}

impl StagingBuffer {
    pub fn number(self) -> usize {
        match self {
            Self::Points(entry) => entry as usize,
            Self::Pairs(turn) => 4 + turn,
            Self::List(turn) => 6 + turn,
        }
    }

    /// The indices that run across its entry point's lanes, and across its columns.
    fn axes(self, kernel: &KernelIr) -> [Option<Axis>; 2] {
        match self {
            Self::Points(cuda::PointEntry::Once) => [None; 2],
            Self::Points(cuda::PointEntry::PackColumns) => [kernel.columns, None],
            Self::Points(_) => [kernel.rows, None],
            _ => [kernel.rows, kernel.columns],
        }
    }

    /// The order of its entry point's points. The pair entry point sees only panels.
    fn order<'a, T>(self, kernel: &KernelIr, job: &Job<'a, T>) -> Option<Order<'a>> {
        job.order(self.axes(kernel)[0]).filter(|_| matches!(self, Self::Points(_)))
    }

    fn entry_point(self, kernel: &KernelIr) -> &EntryPoint {
        if let Self::Points(entry) = self { entry.entry_point(kernel) } else { &kernel.pairs }
    }
}

/// The staging buffers of one kernel, at work.
pub struct Staging<'a, T> {
    pub kernel: &'a KernelIr,
    pub sizes: &'a Sizes,
    pub job: &'a Job<'a, T>,
    pub addresses: &'a Addresses<'a>,
    pub gpu: &'a Arc<Gpu>,
    pub write_words: &'a Function,
    /// It is made for the first copy.
    pub copy_queue: &'a mut Option<CopyQueue>,
    pub has_copied: bool,
    /// For each staging buffer, the end of the latest entry point that used it. One more is for the first copy.
    pub events: &'a [Event],
    pub table: &'a mut Vec<i64>,
    pub is_used: [bool; STAGING_BUFFERS],
    /// The shards whose results have not been fetched.
    pub unfetched: [Option<(StagingBuffer, Shard)>; STAGING_BUFFERS],
}

/// The part of a segment that lies in a piece: where it starts in the segment, and its place in the piece.
fn overlap(segment: &Range<usize>, position: usize, len: usize) -> Option<(usize, Range<usize>)> {
    let (start, end) = (segment.start.max(position), segment.end.min(position + len));
    (start < end).then(|| (start - segment.start, start - position..end - position))
}

fn copy_words(words: &[i64], at: usize, position: usize, piece: &mut [u8]) {
    if let Some((first, place)) = overlap(&(at..at + size_of_val(words)), position, piece.len()) {
        piece[place.clone()].copy_from_slice(&cast_slice(words)[first..][..place.len()]);
    }
}

impl<'a, T: Scalar> Staging<'a, T> {
    /// The buffer and the offset of a byte of a staging buffer.
    fn at(&self, buffer: StagingBuffer, byte: usize) -> (&'a Buffer, usize) {
        self.addresses.byte(Region::StagingBuffer(buffer), byte)
    }

    fn manifest<'s>(&self, buffer: StagingBuffer, shard: &'s Shard) -> Manifest<'a, 's, T> {
        let Self { kernel, job, addresses, .. } = *self;
        Manifest {
            kernel,
            entry_point: buffer.entry_point(kernel),
            job,
            temporaries: &addresses.temporaries,
            shard,
            permuted: buffer.order(kernel, job).map(|order| {
                (order, if buffer.axes(kernel)[0] == kernel.rows { &shard.rows } else { &shard.columns })
            }),
        }
    }

    /// Where an entry point finds the indices of its points, or 0 if those are their places.
    pub fn order_address(&self, buffer: StagingBuffer, shard: &Shard) -> u64 {
        let manifest = self.manifest(buffer, shard);
        let start = self.addresses.of(Region::StagingBuffer(buffer));
        manifest.permuted.map_or(0, |(order, places)| match order.on_device {
            Some(address) => address + (places.start * size_of::<u32>()) as u64,
            None => start + manifest.index_bytes().start as u64,
        })
    }

    fn overlaps(&self) -> bool {
        self.sizes.overlaps && !self.gpu.is_capturing()
    }

    /// The copy queue, once its later copies are sure to follow the entry point that last used a staging buffer.
    fn copies_for(&mut self, buffer: StagingBuffer) -> Result<&mut CopyQueue> {
        let (overlaps, piece_bytes) = (self.overlaps(), self.sizes.lists().piece_bytes);
        if self.copy_queue.as_ref().is_none_or(|own| own.piece_bytes() < piece_bytes) {
            // The old one goes first, so that both are never held.
            (*self.copy_queue, self.has_copied) = (None, false);
            *self.copy_queue = Some(CopyQueue::new(self.gpu, piece_bytes)?);
        }
        let copy_queue = self.copy_queue.as_mut().expect("it was made");
        if !std::mem::replace(&mut self.has_copied, true) {
            copy_queue.set_overlap(overlaps)?;
            // The regions lie over memory that earlier kernels may still be using.
            if overlaps {
                self.events[STAGING_BUFFERS].record()?;
                copy_queue.follow(&self.events[STAGING_BUFFERS])?;
            }
        }
        if std::mem::take(&mut self.is_used[buffer.number()]) {
            copy_queue.follow(&self.events[buffer.number()])?;
        }
        Ok(copy_queue)
    }

    /// Fills memory that belongs to a staging buffer's entry point, ahead of the entry points launched next. `fill` makes each
    /// piece, given its position.
    pub fn send(
        &mut self,
        buffer: StagingBuffer,
        (to, bytes): ((&Buffer, usize), usize),
        mut fill: impl FnMut(usize, &mut [u8]),
    ) -> Result<()> {
        let is_short_list = matches!(buffer, StagingBuffer::List(_)) && bytes <= WRITTEN_LIST_BYTES;
        if is_short_list || self.gpu.is_capturing() {
            let mut words = [0; WRITTEN_WORDS];
            for piece in crate::exec::pieces(0..bytes, size_of_val(&words)) {
                fill(piece.start, &mut cast_slice_mut(&mut words)[..piece.len()]);
                let args = [
                    to.0.address() + (to.1 + piece.start) as u64,
                    piece.len().div_ceil(size_of::<u64>()) as u64,
                ];
                self.write_words.launch_with_struct(1, WRITTEN_WORDS, &args, &words)?;
            }
            return Ok(());
        }
        let (_span, overlaps, copy_queue) =
            (span!("upload", bytes), self.overlaps(), self.copies_for(buffer)?);
        copy_queue.send(to, bytes, fill)?;
        if overlaps {
            copy_queue.precede()?;
        }
        Ok(())
    }

    /// The reverse of [`Self::send`].
    pub fn fetch(
        &mut self,
        buffer: StagingBuffer,
        (from, bytes): ((&Buffer, usize), usize),
        take: impl FnMut(usize, &[u8]),
    ) -> Result<()> {
        let _span = span!("download", bytes);
        Ok(self.copies_for(buffer)?.fetch(from, bytes, take)?)
    }

    /// Fetches what the entry point that last used a staging buffer wrote.
    pub fn clear(&mut self, buffer: StagingBuffer) -> Result<()> {
        let Some((_, shard)) = self.unfetched[buffer.number()].take() else { return Ok(()) };
        let manifest = self.manifest(buffer, &shard);
        let all = manifest.sink_bytes();
        if all.is_empty() {
            return Ok(());
        }
        self.fetch(buffer, (self.at(buffer, all.start), all.len()), |position, piece| {
            for (slice, bytes) in manifest.sinks() {
                if let Some((first, place)) = overlap(&bytes, all.start + position, piece.len()) {
                    slice.write(first, &piece[place]);
                }
            }
        })
    }

    /// Sends what an entry point needs for a shard, and adds its `Table` to a launch's argument.
    pub fn load(&mut self, buffer: StagingBuffer, shard: &Shard, argument: &mut Argument) -> Result<()> {
        self.clear(buffer)?;
        let (manifest, mut table) = (self.manifest(buffer, shard), std::mem::take(self.table));
        let address = self.addresses.of(Region::StagingBuffer(buffer));
        manifest.write_table(&mut table, address, buffer.axes(self.kernel));
        let (sent, sinks) = (manifest.sources().last().map(|(_, bytes)| bytes.end), manifest.sink_bytes());
        let sent = sent.unwrap_or(manifest.index_bytes().end);
        assert!(
            sent.max(sinks.end) <= self.sizes.bytes_of(Region::StagingBuffer(buffer)),
            "a staging buffer was sized for its slices"
        );
        let fill = |position, piece: &mut [u8]| {
            copy_words(&table, 0, position, piece);
            if let Some(((order, places), (first, place))) =
                manifest.permuted.zip(overlap(&manifest.index_bytes(), position, piece.len()))
            {
                let indices = cast_slice_mut::<u8, u32>(&mut piece[place]).iter_mut();
                indices
                    .zip(places.start + first / size_of::<u32>()..)
                    .for_each(|(index, at)| *index = order.at(at) as u32);
            }
            for (slice, bytes) in manifest.sources() {
                if let Some((first, place)) = overlap(&bytes, position, piece.len()) {
                    slice.read(first, &mut piece[place]);
                }
            }
        };
        let start = argument.len();
        argument.resize(start + 1 + cuda::inline_words(manifest.entry_point), 0);
        match cast_slice_mut(&mut argument[start + 1..])
            .get_mut(..sent)
            .filter(|_| manifest.index_bytes().is_empty())
        {
            Some(inline) => fill(0, inline),
            None => {
                argument[start] = address;
                self.send(buffer, (self.at(buffer, 0), sent), fill)?;
            }
        }
        *self.table = table;
        // Pairs that are not visited have the value 0, and the gaps between slices are fetched too.
        let (memory, offset) = self.at(buffer, sinks.start);
        Ok(memory.zero(offset, sinks.len())?)
    }

    /// Sends a work list, and returns the addresses of its items and its intervals.
    pub fn load_list(&mut self, buffer: StagingBuffer, items: &[i64], intervals: &[i64]) -> Result<[u64; 2]> {
        let (second, address) =
            (slice_bytes(size_of_val(items)), self.addresses.of(Region::StagingBuffer(buffer)));
        let bytes = second + size_of_val(intervals);
        assert!(
            bytes <= self.sizes.bytes_of(Region::StagingBuffer(buffer)),
            "a staging buffer was sized for its list"
        );
        self.send(buffer, (self.at(buffer, 0), bytes), |position, piece| {
            copy_words(items, 0, position, piece);
            copy_words(intervals, second, position, piece);
        })?;
        Ok([address, address + second as u64])
    }

    /// Notes that the entry points launched so far are the last to use a staging buffer, and have written the results of a shard.
    pub fn leave(&mut self, buffer: StagingBuffer, written: Option<Shard>) -> Result<()> {
        if self.overlaps() {
            self.events[buffer.number()].record()?;
            self.is_used[buffer.number()] = true;
        }
        self.unfetched[buffer.number()] = written
            .filter(|_| !buffer.entry_point(self.kernel).sinks.is_empty())
            .map(|shard| (buffer, shard));
        Ok(())
    }

    /// Fetches all the results that go to the host.
    pub fn close(&mut self) -> Result<()> {
        for number in 0..STAGING_BUFFERS {
            if let Some((buffer, _)) = self.unfetched[number] {
                self.clear(buffer)?;
            }
        }
        Ok(())
    }
}
