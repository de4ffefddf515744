//! Copies that overlap kernels.

use std::sync::Arc;
use std::{ptr, slice};

use cudarc::driver::sys;

use super::api::Api;
use super::driver::check;
use super::gpu::insist;
use super::{Buffer, Event, Gpu};
use crate::Error;

/// Copies that go through a ring of pinned pieces on the host.
///
/// Copies are ordered among themselves. Those that [overlap](Self::set_overlap) kernels have a stream of their own, and
/// are ordered with kernels only by [`Self::follow`] and [`Self::precede`]. A buffer must outlive its copies, which have
/// ended after [`Self::wait`] or a drop.
#[derive(Debug)]
pub struct CopyQueue {
    gpu: Arc<Gpu>,
    own_stream: sys::CUstream,
    /// That one, or the stream of the kernels.
    stream: sys::CUstream,
    ring: *mut u8,
    piece_bytes: usize,
    /// For each piece, the end of its latest copy; and one more for `precede`.
    events: Vec<Event>,
    pieces: [Piece; Self::PIECES],
    next: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Piece {
    Free,
    /// In use until its event.
    Marked,
    /// A call failed, so it may be in use until the stream is idle.
    Unknown,
}

// SAFETY: the driver's handles are not tied to a thread, and the ring is reached only through `&mut self`.
unsafe impl Send for CopyQueue {}
// SAFETY: as above.
unsafe impl Sync for CopyQueue {}

impl CopyQueue {
    /// The pieces in the ring.
    pub const PIECES: usize = 4;
    /// A piece's size is a multiple of this, so no element lies in two.
    pub const ALIGNMENT: usize = 16;

    pub fn new(gpu: &Arc<Gpu>, piece_bytes: usize) -> Result<Self, Error> {
        gpu.check_not_capturing()?;
        let _current = gpu.enter()?;
        let piece_bytes = piece_bytes.max(1).next_multiple_of(Self::ALIGNMENT);
        // From here on, a failure releases what was made by dropping `copy_queue`.
        let mut copy_queue = Self {
            gpu: Arc::clone(gpu),
            own_stream: ptr::null_mut(),
            stream: ptr::null_mut(),
            ring: ptr::null_mut(),
            piece_bytes,
            events: (0..=Self::PIECES).map(|_| Event::new(gpu)).collect::<Result<_, _>>()?,
            pieces: [Piece::Free; Self::PIECES],
            next: 0,
        };
        let (mut stream, mut ring) = (ptr::null_mut(), ptr::null_mut());
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the pointers are to locals, and the ring has the size that is zeroed.
        unsafe {
            check("cuStreamCreate", gpu.api.cuStreamCreate(&mut stream, flags))?;
            (copy_queue.own_stream, copy_queue.stream) = (stream, stream);
            check("cuMemHostAlloc", gpu.api.cuMemHostAlloc(&mut ring, Self::PIECES * piece_bytes, 0))?;
            copy_queue.ring = ring.cast();
            copy_queue.ring.write_bytes(0, Self::PIECES * piece_bytes);
        }
        Ok(copy_queue)
    }

    pub fn gpu(&self) -> &Arc<Gpu> {
        &self.gpu
    }

    pub fn piece_bytes(&self) -> usize {
        self.piece_bytes
    }

    /// Sends later copies to its own stream, or to that of this thread's kernels.
    pub fn set_overlap(&mut self, overlaps: bool) -> Result<(), Error> {
        self.gpu.check_not_capturing()?;
        let stream = if overlaps { self.own_stream } else { self.gpu.stream() };
        if stream != self.stream {
            (0..Self::PIECES).try_for_each(|number| self.settle(number).map(drop))?;
            self.stream = stream;
        }
        Ok(())
    }

    /// Makes later copies wait for an event.
    pub fn follow(&mut self, event: &Event) -> Result<(), Error> {
        let _current = self.gpu.enter()?;
        // SAFETY: both handles are live.
        check("cuStreamWaitEvent", unsafe { self.gpu.api.cuStreamWaitEvent(self.stream, event.handle, 0) })
    }

    /// Makes later kernels wait for the copies so far.
    pub fn precede(&mut self) -> Result<(), Error> {
        let (gpu, event) = (&self.gpu, &self.events[Self::PIECES]);
        let _current = gpu.enter()?;
        event.record_on(self.stream)?;
        // SAFETY: both handles are live.
        check("cuStreamWaitEvent", unsafe { self.gpu.api.cuStreamWaitEvent(gpu.stream(), event.handle, 0) })
    }

    /// Queues a copy to a range of a buffer. `fill` makes each piece, given its position in the range.
    pub fn send(
        &mut self,
        (buffer, offset): (&Buffer, usize),
        bytes: usize,
        mut fill: impl FnMut(usize, &mut [u8]),
    ) -> Result<(), Error> {
        for position in (0..bytes).step_by(self.piece_bytes) {
            let (number, len) = (self.next, self.piece_bytes.min(bytes - position));
            fill(position, &mut self.settle(number)?[..len]);
            self.queue(number, (buffer, offset + position), len, |api, device, host, stream| {
                // SAFETY: `queue` gives ranges of `len` bytes, and keeps both alive and untouched during the copy.
                check("cuMemcpyHtoDAsync", unsafe {
                    api.cuMemcpyHtoDAsync_v2(device, host.cast(), len, stream)
                })
            })?;
        }
        Ok(())
    }

    /// Copies a range of a buffer to the host. `take` gets each piece, with its position in the range, while the
    /// next ones are on their way.
    pub fn fetch(
        &mut self,
        (buffer, offset): (&Buffer, usize),
        bytes: usize,
        mut take: impl FnMut(usize, &[u8]),
    ) -> Result<(), Error> {
        let (first, size) = (self.next, self.piece_bytes);
        let (count, len) = (bytes.div_ceil(size), |piece: usize| size.min(bytes - piece * size));
        let mut queued = 0;
        for piece in 0..count {
            while queued < count.min(piece + Self::PIECES) {
                let len = len(queued);
                // The stream orders this after any earlier copy from the same piece.
                self.queue(self.next, (buffer, offset + queued * size), len, |api, device, host, stream| {
                    // SAFETY: as in `send`.
                    check("cuMemcpyDtoHAsync", unsafe {
                        api.cuMemcpyDtoHAsync_v2(host.cast(), device, len, stream)
                    })
                })?;
                queued += 1;
            }
            take(piece * size, &self.settle((first + piece) % Self::PIECES)?[..len(piece)]);
        }
        Ok(())
    }

    /// Starts a copy between a piece and a range of a buffer, and moves on in the ring.
    fn queue(
        &mut self,
        number: usize,
        (buffer, offset): (&Buffer, usize),
        len: usize,
        copy: impl FnOnce(&Api, u64, *mut u8, sys::CUstream) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let Some((device, _current)) = buffer.enter(offset, len)? else { return Ok(()) };
        self.pieces[number] = Piece::Unknown;
        copy(self.gpu.api, device, self.ring.wrapping_add(number * self.piece_bytes), self.stream)?;
        self.events[number].record_on(self.stream)?;
        (self.pieces[number], self.next) = (Piece::Marked, (number + 1) % Self::PIECES);
        Ok(())
    }

    /// Waits until no copy uses a piece.
    fn settle(&mut self, number: usize) -> Result<&mut [u8], Error> {
        match self.pieces[number] {
            Piece::Free => {}
            Piece::Marked => self.events[number].wait()?,
            Piece::Unknown => self.wait()?,
        }
        self.pieces[number] = Piece::Free;
        // SAFETY: the piece lies in the ring, which is initialised. No copy uses it, and none can start while it is
        // borrowed.
        Ok(unsafe { slice::from_raw_parts_mut(self.ring.add(number * self.piece_bytes), self.piece_bytes) })
    }

    /// Blocks until all copies have ended.
    pub fn wait(&self) -> Result<(), Error> {
        let _current = self.gpu.enter()?;
        for (piece, event) in self.pieces.iter().zip(&self.events) {
            match piece {
                Piece::Free => {}
                Piece::Marked => event.wait()?,
                Piece::Unknown => self.gpu.wait_for_all()?,
            }
        }
        // SAFETY: `self` owns the stream.
        check("cuStreamSynchronize", unsafe { self.gpu.api.cuStreamSynchronize(self.own_stream) })
    }
}

impl Drop for CopyQueue {
    fn drop(&mut self) {
        let gpu = &self.gpu;
        if !self.own_stream.is_null() {
            insist(|| self.wait());
            // SAFETY: `self` owns the stream, and does not use it again.
            gpu.release("cuStreamDestroy", |api| unsafe { api.cuStreamDestroy_v2(self.own_stream) });
        }
        if !self.ring.is_null() {
            // SAFETY: `self` owns the ring, and its copies have ended.
            gpu.release("cuMemFreeHost", |api| unsafe { api.cuMemFreeHost(self.ring.cast()) });
        }
    }
}
