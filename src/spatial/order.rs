//! Orders points so that each aligned run of 2^k of them is a cell of a k-d tree.
//!
//! Tiles of every size are then compact, and so are the groups of tiles.

use std::cmp::Ordering;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::points::{PointSet, mix};
use crate::base::Scalar;
use crate::exec::Pool;

/// The most components that points are ordered by.
pub const MOST_KEYS: usize = 7;
/// The smallest cell. Every tile and row tile is a multiple of it.
pub const GRAIN: usize = 16;
/// One task orders this many points from start to end, within its own cache.
const TASK: usize = 4096;
/// Points that are read at once.
const READ: usize = 256;
/// A larger cell is measured on a sample of its points.
const MEASURED: usize = 32;
/// Every key of a point that is not finite. Such points gather at the end, and spoil few tiles.
const NOT_FINITE: f32 = f32::MAX;

/// A component as it is ordered: (value - origin)·scale.
#[derive(Clone, Copy, Debug)]
pub struct Key {
    pub input: usize,
    pub origin: f64,
    pub scale: f64,
}

/// The words of a point while it is ordered: its keys, and last its index.
pub fn record_words(keys: usize) -> usize {
    if keys < 4 { 4 } else { MOST_KEYS + 1 }
}

#[derive(Clone, Copy)]
pub struct Sorter<'a> {
    pub keys: &'a [Key],
    /// The smallest cell, which is a power of two.
    pub grain: usize,
    /// The most points that are ordered together, which is one too. Fewer take less memory, and give larger tiles.
    pub chunk: usize,
    pub pool: &'a Pool,
}

impl Sorter<'_> {
    pub fn sort<T: Scalar>(&self, point_set: &PointSet<'_, T>, points: &mut [u32]) {
        match record_words(self.keys.len()) {
            _ if self.keys.is_empty() || points.len() <= self.grain => {}
            4 => self.sort_records::<T, 4>(point_set, points),
            _ => self.sort_records::<T, { MOST_KEYS + 1 }>(point_set, points),
        }
    }

    fn sort_records<T: Scalar, const N: usize>(&self, point_set: &PointSet<'_, T>, points: &mut [u32]) {
        let mut records = vec![[0.0; N]; points.len().min(self.chunk)];
        for points in points.chunks_mut(self.chunk) {
            let records = &mut records[..points.len()];
            let tasks = points.len().div_ceil(TASK);
            let parts = records.chunks_mut(TASK).zip(points.chunks(TASK));
            self.pool.in_parallel(tasks, parts, |(records, points)| {
                records
                    .chunks_mut(READ)
                    .zip(points.chunks(READ))
                    .for_each(|(to, from)| self.read(point_set, from, to));
            });
            let mut cell = points.len().next_power_of_two();
            while cell > TASK {
                self.pool.in_parallel(points.len().div_ceil(cell), records.chunks_mut(cell), |own| {
                    split(own, cell / 2)
                });
                cell /= 2;
            }
            let parts = records.chunks_mut(TASK).zip(points.chunks_mut(TASK));
            self.pool.in_parallel(tasks, parts, |(records, points)| {
                for half in (self.grain.ilog2()..cell.ilog2()).rev().map(|power| 1 << power) {
                    records.chunks_mut(2 * half).for_each(|own| split(own, half));
                }
                points.iter_mut().zip(records).for_each(|(point, record)| *point = record[N - 1].to_bits());
            });
        }
    }

    fn read<T: Scalar, const N: usize>(
        &self,
        point_set: &PointSet<'_, T>,
        points: &[u32],
        records: &mut [[f32; N]],
    ) {
        let values = &mut [0.0; READ][..points.len()];
        records.fill([0.0; N]);
        for (place, key) in self.keys.iter().enumerate() {
            point_set.read(key.input, points, values);
            for (record, value) in records.iter_mut().zip(&*values) {
                record[place] = ((value - key.origin) * key.scale) as f32;
            }
        }
        for (record, &point) in records.iter_mut().zip(points) {
            if !record.iter().fold(true, |all, key| all & key.is_finite()) {
                *record = [NOT_FINITE; N];
            }
            record[N - 1] = f32::from_bits(point);
        }
    }

    /// A digest of all that the order depends on.
    fn digest<T: Scalar>(&self, point_set: &PointSet<'_, T>, points: &[u32]) -> u64 {
        let sum = AtomicU64::new(mix((self.grain + self.chunk.min(points.len()) * TASK) as u64));
        self.pool.in_parallel(points.len().div_ceil(TASK), points.chunks(TASK), |points| {
            let mut own = 0u64;
            for points in points.chunks(READ) {
                let records = &mut [[0.0; MOST_KEYS + 1]; READ][..points.len()];
                self.read(point_set, points, records);
                for words in bytemuck::cast_slice::<_, u32>(records).chunks(MOST_KEYS + 1) {
                    let pairs = words.chunks(2).map(|pair| u64::from(pair[0]) << 32 | u64::from(pair[1]));
                    own = own.wrapping_add(pairs.fold(0, |hash, pair| mix(hash ^ pair)));
                }
            }
            sum.fetch_add(own, Relaxed);
        });
        sum.into_inner()
    }
}

/// Moves the `half` records that are lowest along the cell's longest side to its front.
fn split<const N: usize>(records: &mut [[f32; N]], half: usize) {
    if records.len() <= half {
        return;
    }
    let (mut low, mut high) = ([f32::MAX; N], [f32::MIN; N]);
    // An odd step does not keep time with a grid.
    let step = (records.len() / MEASURED).saturating_sub(1) | 1;
    for record in records.iter().step_by(step).filter(|record| record[0] != NOT_FINITE) {
        for key in 0..N {
            low[key] = if record[key] < low[key] { record[key] } else { low[key] };
            high[key] = if record[key] > high[key] { record[key] } else { high[key] };
        }
    }
    let side = |key: usize| high[key] - low[key];
    let longest = (1..N - 1).fold(0, |best, key| if side(key) > side(best) { key } else { best });
    records
        .select_nth_unstable_by(half, |a, b| a[longest].partial_cmp(&b[longest]).unwrap_or(Ordering::Equal));
}

/// The latest orders, for later kernels and calls on the same points.
///
/// An order is a function of the points, so keeping it changes no result.
#[derive(Default)]
pub struct Orders {
    kept: VecDeque<(u64, Subset, Arc<Vec<u32>>)>,
    points: usize,
}

/// The first and last index of an order and its length, which a digest is not trusted with.
type Subset = [usize; 3];

impl Orders {
    /// What an entry takes beside its points, in points.
    const ENTRY: usize = 64;

    /// The capacity for these orders, in points.
    pub fn capacity_for(points: usize, orders: usize) -> usize {
        points.saturating_add(orders.saturating_mul(Self::ENTRY))
    }

    pub fn bytes(&self) -> usize {
        self.points * size_of::<u32>()
    }

    /// Orders the points, unless that has been done. At most `capacity` points are kept.
    pub fn get<T: Scalar>(
        &mut self,
        sorter: Sorter<'_>,
        point_set: &PointSet<'_, T>,
        mut points: Vec<u32>,
        capacity: usize,
    ) -> Arc<Vec<u32>> {
        let (len, size) = (points.len(), Self::capacity_for(points.len(), 1));
        if size > capacity || len == 0 {
            sorter.sort(point_set, &mut points);
            return Arc::new(points);
        }
        let (digest, subset) =
            (sorter.digest(point_set, &points), [points[0] as usize, points[len - 1] as usize, len]);
        // Only the points of one interval are sure to be the same if their ends are.
        let is_interval = subset[1] - subset[0] + 1 == len;
        if let Some((.., order)) =
            self.kept.iter().find(|entry| is_interval && (entry.0, entry.1) == (digest, subset))
        {
            return Arc::clone(order);
        }
        while is_interval && self.points + size > capacity {
            self.points -=
                self.kept.pop_front().map_or(self.points, |(.., order)| Self::capacity_for(order.len(), 1));
        }
        sorter.sort(point_set, &mut points);
        let order = Arc::new(points);
        if is_interval {
            self.kept.push_back((digest, subset, Arc::clone(&order)));
            self.points += size;
        }
        order
    }
}
