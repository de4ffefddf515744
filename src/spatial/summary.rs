//! What the host sees of points that may be on a GPU. They are ordered where they are, and only samples and boxes are copied.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::order::{Orders, Sorter};
use super::points::{Line, PointSet, Subset};
use super::tree::LONGEST_TILE;
use crate::base::{Interval, Result, Scalar};
use crate::exec::Order;
use crate::exec::cuda::PointList;

/// One side's points, with a list on the GPU if that holds some of their inputs.
pub struct Points<'a, T> {
    point_set: PointSet<'a, T>,
    list: Option<PointList<'a>>,
    /// Whether the host has arrays to gather or to scatter in their order.
    is_streamed: bool,
}

/// A list of points. One on a GPU lasts until its side makes the next.
pub struct Listed<'a> {
    pub len: usize,
    /// It is empty if only the GPU needs it.
    pub on_host: Arc<Vec<u32>>,
    pub on_device: Option<PointList<'a>>,
}

impl Listed<'_> {
    /// Its points, which may have to be copied from the GPU.
    pub fn points(&self) -> Result<Arc<Vec<u32>>> {
        match self.on_device.filter(|_| self.on_host.len() < self.len) {
            Some(list) => list.download(self.len).map(Arc::new),
            None => Ok(Arc::clone(&self.on_host)),
        }
    }

    pub fn order(&self, places: Range<usize>) -> Order<'_> {
        let address = self.on_device.map(|list| list.address(places.start));
        Order::listed(self.on_host.get(places).unwrap_or_default()).with_address(address)
    }
}

/// What stands for a run of this many points, if they are on a GPU. On the host they stand for themselves.
#[derive(Clone, Copy)]
pub enum Detail {
    First(usize),
    /// The two corners of their bounding box.
    Corners(usize),
}

impl Detail {
    /// The points in a run, and the entries that stand for it.
    fn sizes(self) -> [usize; 2] {
        match self {
            Self::First(run) => [run, 1],
            Self::Corners(run) => [run, 2],
        }
    }

    /// The memory of a copy.
    pub fn bytes(self, points: usize, dim: usize) -> usize {
        let [run, each] = self.sizes();
        points.div_ceil(run) * each * (dim * size_of::<f64>() + size_of::<u32>()) + dim * 128
    }
}

/// A list of points that the host can read, through the entries that stand for them.
pub struct Summary<'a, T> {
    whole: &'a PointSet<'a, T>,
    copied: Option<PointSet<'a, T>>,
    entries: Arc<Vec<u32>>,
    pub len: usize,
    /// Each `run` of points has `each` entries.
    pub run: usize,
    pub each: usize,
}

impl<'a, T> Summary<'a, T> {
    /// Of points that are on the host.
    pub fn on_host(whole: &'a PointSet<'a, T>, entries: Arc<Vec<u32>>) -> Self {
        Self { whole, copied: None, len: entries.len(), entries, run: 1, each: 1 }
    }

    pub fn point_set(&self) -> &PointSet<'a, T> {
        self.copied.as_ref().unwrap_or(self.whole)
    }

    pub fn entries(&self) -> &[u32] {
        &self.entries
    }

    /// The entries of these places, which start with a run.
    pub fn of(&self, places: Range<usize>) -> &[u32] {
        &self.entries
            [places.start / self.run * self.each..places.end.min(self.len).div_ceil(self.run) * self.each]
    }
}

impl<T: Scalar> Summary<'_, T> {
    /// Orders a sample.
    pub fn sort(&mut self, sorter: Sorter<'_>) {
        let entries: &mut Vec<u32> = Arc::make_mut(&mut self.entries);
        sorter.sort(self.copied.as_ref().unwrap_or(self.whole), entries);
    }
}

impl<'a, T: Scalar> Points<'a, T> {
    pub fn new(point_set: PointSet<'a, T>, list: Option<PointList<'a>>, is_streamed: bool) -> Self {
        let has_host_lines = point_set.lines.iter().any(|line| matches!(line, Line::Host { .. }));
        Self {
            list: list.filter(|_| point_set.is_on_device()),
            point_set,
            is_streamed: is_streamed || has_host_lines,
        }
    }

    fn listed(&self, points: Arc<Vec<u32>>) -> Result<Listed<'a>> {
        self.list.map(|list| list.upload(&points)).transpose()?;
        Ok(Listed { len: points.len(), on_host: points, on_device: self.list })
    }

    /// At most `count` points, spread over the subset.
    pub fn sample(&self, subset: Subset<'_>, count: usize) -> Result<Summary<'_, T>> {
        self.summarise(&self.listed(Arc::new(subset.sample(count)))?, Detail::First(1))
    }

    /// Orders on the GPU if that holds any key. The host keeps its own orders, within a capacity.
    pub fn order(
        &self,
        subset: Subset<'_>,
        sorter: Sorter<'_>,
        (orders, capacity): (&mut Orders, usize),
    ) -> Result<Listed<'a>> {
        let on_device = sorter.keys.iter().filter_map(|key| match self.point_set.lines[key.input] {
            Line::Device(line) => Some((line, [key.origin, key.scale])),
            _ => None,
        });
        let (coordinates, len): (SmallVec<[_; super::MOST_KEYS]>, _) = (on_device.collect(), subset.len());
        let Some(list) = self.list.filter(|_| !coordinates.is_empty()) else {
            return self.listed(orders.get(sorter, &self.point_set, subset.list(), capacity));
        };
        match subset.0 {
            [only] => list.number(only.clone())?,
            _ => list.upload(&subset.list())?,
        }
        list.sort(len, &coordinates, sorter.grain)?;
        let on_host = Arc::new(if self.is_streamed { list.download(len)? } else { Vec::new() });
        Ok(Listed { len, on_host, on_device: Some(list) })
    }

    pub fn summarise(&self, listed: &Listed<'_>, detail: Detail) -> Result<Summary<'_, T>> {
        let (whole, len, [run, each]) = (&self.point_set, listed.len, detail.sizes());
        let Some(list) = listed.on_device else {
            return Ok(Summary::on_host(whole, Arc::clone(&listed.on_host)));
        };
        let entries = len.div_ceil(run) * each;
        let mut copies: Vec<Vec<f64>> = whole.lines.iter().map(|_| Vec::with_capacity(entries)).collect();
        let (mut on_device, mut values) = (Vec::with_capacity(whole.dim()), [0.0; LONGEST_TILE]);
        for (input, (line, copy)) in whole.lines.iter().zip(&mut copies).enumerate() {
            if let &Line::Device(line) = line {
                on_device.push((line, copy));
                continue;
            }
            for points in listed.on_host.chunks(run) {
                let values = &mut values[..if each == 1 { 1 } else { points.len() }];
                whole.read(input, &points[..values.len()], values);
                let Interval { low, high } = Interval::of(values);
                copy.extend(&[low, high][..each]);
            }
        }
        list.summarise((len, run, each == 2), &mut on_device)?;
        let copied = Some(PointSet { lines: copies.into_iter().map(Line::Copied).collect() });
        Ok(Summary { whole, copied, entries: Arc::new((0..entries as u32).collect()), len, run, each })
    }
}
