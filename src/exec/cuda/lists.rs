//! Lists of points on a GPU: it puts them in a k-d order, and sends the host only samples and bounding boxes.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use keopsc_runtime::cuda;
use smallvec::SmallVec;

use super::padded;
use super::sort::Sorter;
use super::staging::Argument;
use super::utilities::{Element, LoadUtilities, Utilities};
use crate::base::{Result, Scalar};
use crate::exec::{Buffer, pieces};

/// As the source has them.
const MOST_COORDINATES: usize = 7;
const MOST_LINES: usize = 128;
/// What goes to the host at once, at most and at least.
const PIECE_BYTES: [usize; 2] = [1 << 20, 2 * MOST_LINES * size_of::<f64>()];

/// One component of every point. The stride is in elements.
#[derive(Clone, Copy, Debug)]
pub struct Line {
    pub address: u64,
    pub element: Element,
    pub stride: isize,
}

impl Line {
    fn words(self) -> [u64; 3] {
        [self.address, self.element as u64, self.stride as u64]
    }
}

/// The part of a GPU's workspace that a source of blocks has asked for.
pub struct Scratch {
    pub buffer: Arc<Buffer<u8>>,
    pub offset: usize,
    /// The addresses of the temporaries that stay on the device.
    pub temporaries: SmallVec<[Option<u64>; 8]>,
}

/// The most points in each of two lists, and the most that are ordered together.
#[derive(Clone, Copy, Debug)]
pub struct ListSizes {
    pub lens: [usize; 2],
    pub ordered: usize,
}

impl ListSizes {
    /// For keys, and then for what goes to the host.
    fn work_bytes(self) -> usize {
        padded((self.lens[0].max(self.lens[1]).min(self.ordered) * size_of::<u64>()).max(PIECE_BYTES[1]))
    }

    fn start(self, list: usize) -> usize {
        self.work_bytes() + self.lens[..list].iter().map(|len| padded(len * size_of::<u32>())).sum::<usize>()
    }

    pub fn device_bytes(self) -> usize {
        self.start(2)
    }

    pub fn host_bytes(self) -> usize {
        self.work_bytes().min(PIECE_BYTES[0])
    }
}

pub struct PointLists<'a> {
    scratch: &'a Scratch,
    sizes: ListSizes,
    loader: &'a dyn LoadUtilities,
    utilities: OnceLock<Result<Utilities>>,
}

/// One of the two.
#[derive(Clone, Copy)]
pub struct PointList<'a> {
    lists: &'a PointLists<'a>,
    offset: usize,
}

impl<'a> PointLists<'a> {
    pub fn new(scratch: &'a Scratch, sizes: ListSizes, loader: &'a dyn LoadUtilities) -> Self {
        Self { scratch, sizes, loader, utilities: OnceLock::new() }
    }

    pub fn get(&'a self, list: usize) -> PointList<'a> {
        PointList { lists: self, offset: self.scratch.offset + self.sizes.start(list) }
    }
}

impl<'a> PointList<'a> {
    fn memory(self) -> &'a cuda::Buffer {
        self.lists.scratch.buffer.device()
    }

    fn utilities(self) -> Result<&'a Utilities> {
        let utilities = self.lists.utilities.get_or_init(|| self.lists.loader.utilities(self.memory().gpu()));
        utilities.as_ref().map_err(Clone::clone)
    }

    pub fn address(self, place: usize) -> u64 {
        self.memory().address() + (self.offset + place * size_of::<u32>()) as u64
    }

    fn work(self) -> u64 {
        self.memory().address() + self.lists.scratch.offset as u64
    }

    pub fn upload(self, points: &[u32]) -> Result<()> {
        Ok(self.memory().upload(self.offset, points)?)
    }

    pub fn download(self, len: usize) -> Result<Vec<u32>> {
        let mut points = vec![0; len];
        self.memory().download(self.offset, &mut points)?;
        Ok(points)
    }

    pub fn number(self, points: Range<usize>) -> Result<()> {
        self.utilities()?.launch(
            "number_points",
            points.len(),
            &[self.address(0), points.len() as u64, points.start as u64],
            (&[], 0),
        )
    }

    /// Makes each aligned run of 2^k points a cell of a k-d tree, down to `grain`, which is at least half a warp. Each
    /// coordinate is (value - origin)·scale.
    pub fn sort(self, len: usize, coordinates: &[(Line, [f64; 2])], grain: usize) -> Result<()> {
        let (utilities, keys) = (self.utilities()?, self.work());
        let sorter = Sorter::new(&utilities.0)?;
        let words =
            coordinates.iter().flat_map(|&(line, map)| line.words().into_iter().chain(map.map(f64::to_bits)));
        let words: Argument = words.collect();
        for chunk in pieces(0..len, self.lists.sizes.ordered) {
            let (points, count) = (self.address(chunk.start), chunk.len());
            for cell in (grain.ilog2() + 1..=count.next_power_of_two().ilog2()).rev().map(|power| 1 << power)
            {
                let args = [points, count as u64, keys, cell as u64, coordinates.len() as u64];
                utilities.launch("key_points", count, &args, (&words, 5 * MOST_COORDINATES))?;
                sorter.sort(keys, count, cell)?;
                utilities.launch("take_points", count, &args[..3], (&[], 0))?;
            }
        }
        Ok(())
    }

    /// Appends to each line's values, for each `cell` of the first `len` points, its first value or both its bounds.
    pub fn summarise(
        self,
        (len, cell, bounds): (usize, usize, bool),
        lines: &mut [(Line, &mut Vec<f64>)],
    ) -> Result<()> {
        lines.chunks_mut(MOST_LINES).try_for_each(|lines| {
            match lines.iter().all(|line| line.0.element == Element::Single) {
                true => self.summarise_as::<f32>((len, cell, bounds), lines),
                false => self.summarise_as::<f64>((len, cell, bounds), lines),
            }
        })
    }

    fn summarise_as<E: Scalar>(
        self,
        (len, cell, bounds): (usize, usize, bool),
        lines: &mut [(Line, &mut Vec<f64>)],
    ) -> Result<()> {
        let words: Argument = lines.iter().flat_map(|line| line.0.words()).collect();
        let (dim, each) = (lines.len(), 1 + usize::from(bounds));
        let most = (self.lists.sizes.host_bytes() / (dim * each * size_of::<E>())).min(len.div_ceil(cell));
        let mut values = vec![E::default(); most * dim * each];
        for piece in pieces(0..len, most.max(1) * cell) {
            let (cells, element) = (piece.len().div_ceil(cell), Element::real::<E>() as u64);
            let args = [
                self.address(piece.start),
                piece.len() as u64,
                cell as u64,
                bounds.into(),
                dim as u64,
                self.work(),
                element,
            ];
            self.utilities()?.launch("summarise", cells * dim, &args, (&words, 3 * MOST_LINES))?;
            let values = &mut values[..cells * dim * each];
            self.memory().download(self.lists.scratch.offset, values)?;
            for ((_, all), own) in lines.iter_mut().zip(values.chunks(cells * each)) {
                all.extend(own.iter().map(|value| value.to_double()));
            }
        }
        Ok(())
    }
}
