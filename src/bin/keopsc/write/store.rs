//! The memory into which a job writes one output. It is reserved before any work, and a large one is never on the heap.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::marker::PhantomData;

use indicatif::HumanBytes;
use keopsc_runtime::files::{self, MmapMut};
use ndarray::{ArrayViewD, ArrayViewMutD};

use super::destination::{Delivery, Destination, SYNCED_AT_ONCE, cannot_write};
use super::format::{Format, Item, npy_header};
use super::temporary::{Temporary, folder_of};
use crate::array::shape_text;
use crate::failure::{Failure, Result, bad_input};

const MOST_ON_HEAP: usize = 8 << 20;

/// The shape of an output, and how many of its axes run down the rows of a table.
pub struct FileLayout {
    pub shape: Vec<usize>,
    pub row_axes: usize,
}

pub struct Store<'a, A> {
    destination: &'a Destination,
    layout: &'a FileLayout,
    memory: Memory,
    item: PhantomData<A>,
}

enum Memory {
    /// The `.npy` file itself, and the length of its header.
    Final(MmapMut, usize, Temporary),
    /// A file with no name, from which the output is written afterwards.
    Scratch(MmapMut),
    /// The words that hold the bytes, and the number of bytes.
    Heap(Vec<u64>, usize),
}

impl<'a, A: Item> Store<'a, A> {
    pub fn reserve(destination: &'a Destination, layout: &'a FileLayout) -> Result<Self> {
        destination.check_picture(layout.shape.iter().fold(1, |len, &own| own.saturating_mul(len)))?;
        let memory = Memory::reserve::<A>(destination, &layout.shape).map_err(|error| {
            let (name, shape) = (destination.name().display(), shape_text(&layout.shape));
            bad_input!("there is no room for the output of shape {shape} to {name}: {error}")
                .fix("write it to a .npy file on a disk with more room, or split the job")
        })?;
        Ok(Self { destination, layout, memory, item: PhantomData })
    }

    fn values(&mut self) -> &mut [A] {
        bytemuck::cast_slice_mut(match &mut self.memory {
            Memory::Final(file, header, _) => &mut file[*header..],
            Memory::Scratch(file) => &mut file[..],
            Memory::Heap(words, bytes) => &mut bytemuck::cast_slice_mut(words)[..*bytes],
        })
    }

    /// The values in row-major order, in any shape of their number.
    pub fn view_mut(&mut self, shape: &[usize]) -> ArrayViewMutD<'_, A> {
        ArrayViewMutD::from_shape(shape, self.values()).expect("the shape is that of the output")
    }

    pub fn deliver(mut self, delivery: &mut Delivery) -> Result<()> {
        let (destination, FileLayout { shape, row_axes }) = (self.destination, self.layout);
        if let Memory::Final(file, _, temporary) = self.memory {
            let flush = |start| file.flush_range(start, SYNCED_AT_ONCE.min(file.len() - start));
            let flushed = (0..file.len()).step_by(SYNCED_AT_ONCE).try_for_each(flush);
            let staged = flushed.and_then(|()| delivery.stage(temporary));
            return staged.map_err(|error| Failure::job(cannot_write(destination.name(), &error)));
        }
        let array = ArrayViewD::from_shape(&shape[..], &*self.values()).expect("it was reserved so");
        delivery.write(destination, |out| destination.format().write(array, *row_axes, out))
    }
}

impl Memory {
    fn reserve<A: Item>(destination: &Destination, shape: &[usize]) -> io::Result<Self> {
        let bytes = shape.iter().try_fold(size_of::<A>(), |bytes, &len| bytes.checked_mul(len.max(1)));
        if bytes.is_none_or(|bytes| bytes > isize::MAX as usize / 2) {
            return Err(io::Error::other("it is larger than any disk"));
        }
        let len = shape.iter().product::<usize>();
        let Some(target) = destination.file() else { return Self::scratch(len * size_of::<A>(), None) };
        let temporary = Temporary::beside(target)?;
        if destination.format() != Format::Npy {
            let scratch = Self::scratch(len * size_of::<A>(), Some(folder_of(target)))?;
            // Each value takes a separator, and no text is shorter than that of zero.
            check_room(&temporary.file, len * (format!("{:?}", A::zeroed()).len() + 1))?;
            return Ok(scratch);
        }
        let header = npy_header::<A>(shape);
        match map_new(&temporary.file, header.len() + len * size_of::<A>()) {
            Ok(mut file) => {
                file[..header.len()].copy_from_slice(&header);
                Ok(Self::Final(file, header.len(), temporary))
            }
            Err(error) if error.kind() == ErrorKind::Unsupported => Self::scratch(len * size_of::<A>(), None),
            Err(error) => Err(error),
        }
    }

    /// A large one goes in `folder`, or else among the system's temporary files.
    fn scratch(bytes: usize, folder: Option<&std::path::Path>) -> io::Result<Self> {
        if bytes <= MOST_ON_HEAP {
            let words = bytemuck::allocation::try_zeroed_vec(bytes.div_ceil(size_of::<u64>()));
            return Ok(Self::Heap(words.map_err(|()| ErrorKind::OutOfMemory)?, bytes));
        }
        match folder.map(|folder| map_new(&tempfile::tempfile_in(folder)?, bytes)) {
            Some(Err(error)) if error.kind() == ErrorKind::Unsupported => {}
            Some(mapped) => return mapped.map(Self::Scratch),
            None => {}
        }
        tempfile::tempfile().and_then(|file| map_new(&file, bytes)).map(Self::Scratch).map_err(|error| {
            io::Error::other(format!("{error}, in {} (TMPDIR says where)", std::env::temp_dir().display()))
        })
    }
}

/// Fails with `Unsupported` on a file system that cannot map files.
fn map_new(file: &File, bytes: usize) -> io::Result<MmapMut> {
    check_room(file, bytes)?;
    files::reserve(file, bytes as u64)?;
    files::map_mut(file).map_err(|error| match error.kind() {
        ErrorKind::OutOfMemory => error,
        _ => io::Error::new(ErrorKind::Unsupported, error),
    })
}

fn check_room(file: &File, bytes: usize) -> io::Result<()> {
    let (needed, room) = (bytes as u64, files::room(file));
    if needed <= room {
        return Ok(());
    }
    let size = HumanBytes(needed);
    Err(io::Error::other(format!("it takes {needed} bytes ({size}), and a file there can have {room}")))
}
