//! The bytes of a source, kept so that they can be read more than once.

use std::fs::File;
use std::io::{self, Cursor, ErrorKind, Read, Seek};
use std::rc::Rc;

use super::{formats, unreadable};
use crate::failure::{Failure, Result, bad_input};

/// A stream goes to a temporary file if it is longer.
const MOST_ON_HEAP: usize = 8 << 20;
/// How much of a file shows its format.
const SAMPLE: u64 = 4096;
/// What is compressed may expand to this many bytes, or else to this many times its size.
const FREE_BYTES: u64 = 256 << 20;
const MOST_EXPANSION: u64 = 200;

#[derive(Clone)]
pub enum Stored {
    File(Rc<File>),
    Memory(Rc<[u8]>),
}

pub trait Seekable: Read + Seek {}

impl<S: Read + Seek> Seekable for S {}

impl Stored {
    pub fn of_file(mut file: File) -> Result<Self> {
        let is_whole =
            file.metadata().is_ok_and(|own| own.is_file()) && file.stream_position().ok() == Some(0);
        if is_whole { Ok(Self::File(file.into())) } else { Self::of_stream(file) }
    }

    pub fn of_stream(mut stream: impl Read) -> Result<Self> {
        let mut start = Vec::new();
        stream.by_ref().take(MOST_ON_HEAP as u64).read_to_end(&mut start).map_err(unreadable)?;
        if start.len() < MOST_ON_HEAP {
            return Ok(Self::Memory(start.into()));
        }
        // An endless stream of no known format must not fill the disk.
        formats::of(&start[..SAMPLE as usize])?;
        let copied = tempfile::tempfile()
            .and_then(|mut copy| io::copy(&mut start.as_slice().chain(stream), &mut copy).map(|_| copy));
        copied.map(|copy| Self::File(copy.into())).map_err(|error| match error.kind() {
            ErrorKind::InvalidData | ErrorKind::InvalidInput | ErrorKind::UnexpectedEof => unreadable(error),
            _ => Failure::job(format!("cannot copy the data to a temporary file: {error}"))
                .fix("give it as a plain file, or set TMPDIR to a folder with more room"),
        })
    }

    /// The bytes that a decoder gives. `packed` says how many it has taken so far.
    pub fn unpacked<R: Read>(decoder: R, packed: impl Fn() -> u64) -> Result<Self> {
        let mut bounded = Bounded { decoder, packed, given: 0 };
        let stored = Self::of_stream(&mut bounded);
        check_expansion((bounded.packed)(), bounded.given)?;
        stored
    }

    pub fn file(&self) -> Option<&File> {
        if let Self::File(file) = self { Some(file) } else { None }
    }

    /// From the start, with no buffer. Only the latest reader of a file may be used.
    pub fn reader(&self) -> Result<Box<dyn Seekable + '_>> {
        let mut reader: Box<dyn Seekable> = match self {
            Self::File(file) => Box::new(&**file),
            Self::Memory(bytes) => Box::new(Cursor::new(&**bytes)),
        };
        reader.rewind().map_err(unreadable)?;
        Ok(reader)
    }

    pub fn start(&self) -> Result<Vec<u8>> {
        let mut start = Vec::new();
        self.reader()?.take(SAMPLE).read_to_end(&mut start).map_err(unreadable)?;
        Ok(start)
    }
}

pub fn check_expansion(packed: u64, unpacked: u64) -> Result<()> {
    if unpacked <= FREE_BYTES.max(packed.saturating_mul(MOST_EXPANSION)) {
        return Ok(());
    }
    Err(bad_input!(
        "the file expands to over {} MiB and over {MOST_EXPANSION} times its size, which is the limit",
        FREE_BYTES >> 20
    )
    .fix("if you trust it, save its data without compression"))
}

/// Ends once it is past the limit.
struct Bounded<R, F> {
    decoder: R,
    packed: F,
    given: u64,
}

impl<R: Read, F: Fn() -> u64> Read for Bounded<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if check_expansion((self.packed)(), self.given).is_err() {
            return Ok(0);
        }
        self.decoder.read(buffer).inspect(|&count| self.given += count as u64)
    }
}
