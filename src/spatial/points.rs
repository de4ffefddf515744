//! Reads the points of one side of a kernel, in any order.

use std::ops::Range;

use crate::base::{Axis, Scalar};
use crate::exec::cuda::{self, Element};
use crate::exec::{Bound, Data, Geometry};

/// One component of every point.
pub(super) enum Line<'a, T> {
    /// With no data, it is the point's own index.
    Host {
        data: Option<Data<'a, T>>,
        offset: isize,
        stride: isize,
    },
    /// The host reads these only through a [`Summary`](super::Summary), which has them copied.
    Device(cuda::Line),
    Copied(Vec<f64>),
}

/// The inputs of one side, in one batch element.
pub struct PointSet<'a, T> {
    pub(super) lines: Vec<Line<'a, T>>,
}

impl<'a, T: Scalar> PointSet<'a, T> {
    /// Each component is one of a host array's, or with no array, the point's own index.
    pub fn new(
        components: impl Iterator<Item = (Option<&'a Bound<'a, T>>, usize)>,
        geometry: &Geometry,
        batch: usize,
        axis: Option<Axis>,
    ) -> Self {
        Self::anywhere(components.map(|(bound, component)| (bound, None, component)), geometry, batch, axis)
    }

    /// The same for arrays that may be on a GPU. Those come with the address of their first entry.
    pub fn anywhere(
        components: impl Iterator<Item = (Option<&'a Bound<'a, T>>, Option<u64>, usize)>,
        geometry: &Geometry,
        batch: usize,
        axis: Option<Axis>,
    ) -> Self {
        let line = |(bound, address, component): (Option<&Bound<'a, T>>, Option<u64>, usize)| {
            let Some(bound) = bound else {
                return Line::Host { data: None, offset: geometry.first(axis), stride: 1 };
            };
            let layout = bound.layout(&bound.strides);
            let (offset, stride) =
                (bound.batch_offset(geometry, batch) + layout.offset_of(component), layout.along(axis));
            let Some(address) = address else { return Line::Host { data: Some(bound.data), offset, stride } };
            let element = if bound.data.is_indices() { Element::Index } else { Element::real::<T>() };
            let bytes = (offset - bound.offset) * bound.data.element_bytes() as isize;
            Line::Device(cuda::Line { address: address.wrapping_add_signed(bytes as i64), element, stride })
        };
        let mut all = Self { lines: components.map(line).collect() };
        // Otherwise the host would need the order of the points for their positions alone.
        if all.is_on_device() {
            for line in &mut all.lines {
                if let Line::Host { data: None, offset, stride } = *line {
                    *line = Line::Device(cuda::Line {
                        address: offset as u64,
                        element: Element::Position,
                        stride,
                    });
                }
            }
        }
        all
    }

    pub fn dim(&self) -> usize {
        self.lines.len()
    }

    /// Whether any input is.
    pub(super) fn is_on_device(&self) -> bool {
        self.lines.iter().any(|line| matches!(line, Line::Device(_)))
    }

    /// One input of some points, as the engines see it.
    pub fn read(&self, input: usize, points: &[u32], values: &mut [f64]) {
        let (data, offset, stride) = match &self.lines[input] {
            &Line::Host { data, offset, stride } => (data, offset, stride),
            Line::Copied(all) => {
                return points.iter().zip(values).for_each(|(&point, value)| *value = all[point as usize]);
            }
            Line::Device(_) => unreachable!("it is read through a summary"),
        };
        let places = points.iter().map(|&point| offset + point as isize * stride).zip(values.iter_mut());
        match data {
            Some(Data::Values(array)) => {
                places.for_each(|(at, value)| array.read(at, 0, 1).for_each(|own| *value = own.to_double()))
            }
            Some(Data::Indices(array)) => {
                places.for_each(|(at, value)| array.read(at, 0, 1).for_each(|own| *value = own as f64))
            }
            Some(data) => places.for_each(|(at, value)| {
                let mut own = [T::default()];
                data.read(at, 0, &mut own);
                *value = own[0].to_double();
            }),
            None => places.for_each(|(at, value)| *value = at as f64),
        }
    }
}

/// Some points of a point set, as ascending intervals of their indices.
#[derive(Clone, Copy)]
pub struct Subset<'a>(pub &'a [Range<usize>]);

impl Subset<'_> {
    pub fn len(self) -> usize {
        self.0.iter().map(Range::len).sum()
    }

    pub fn list(self) -> Vec<u32> {
        let mut all = Vec::with_capacity(self.len());
        self.0.iter().for_each(|interval| all.extend(interval.start as u32..interval.end as u32));
        all
    }

    /// One from each of `count` equal stretches. Its place there varies, or a grid would yield only a plane.
    pub fn sample(self, count: usize) -> Vec<u32> {
        let len = self.len();
        let (count, mut intervals, mut passed) = (count.min(len), self.0, 0);
        let member = |number: usize| {
            let [start, end] = [number, number + 1].map(|number| number * len / count);
            let place = start + mix(number as u64) as usize % (end - start);
            while place - passed >= intervals[0].len() {
                (passed, intervals) = (passed + intervals[0].len(), &intervals[1..]);
            }
            (intervals[0].start + place - passed) as u32
        };
        (0..count).map(member).collect()
    }
}

/// Scrambles the bits of a word.
pub fn mix(word: u64) -> u64 {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let product = u128::from(word ^ ODD.rotate_left(17)) * u128::from(ODD);
    product as u64 ^ (product >> 64) as u64
}
