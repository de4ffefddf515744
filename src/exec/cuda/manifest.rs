//! Where one launch finds each of its arrays, and the table of ports that says so.

use std::ops::Range;

use keopsc_runtime::cuda::CopyQueue;

use crate::base::{Axis, Scalar};
use crate::compiler::codegen::cuda::table_words;
use crate::compiler::graph::Array;
use crate::compiler::lower::{EntryPoint, KernelIr};
use crate::exec::{Bound, Job, Order, Shard, Slice, arena};

pub fn slice_bytes(bytes: usize) -> usize {
    bytes.checked_next_multiple_of(CopyQueue::ALIGNMENT).unwrap_or(usize::MAX)
}

/// Where an entry point finds an array.
#[expect(clippy::large_enum_variant, reason = "a box would allocate in every call")]
enum Place<'a, T> {
    Nowhere,
    Device(&'a Bound<'a, T>, u64),
    /// With its bytes in the staging buffer.
    Staged(&'a Bound<'a, T>, Slice<'a, T>, Range<usize>),
}

/// The places of an entry point's sources, and then of its sinks.
#[derive(Clone, Copy)]
pub struct Manifest<'a, 's, T> {
    pub kernel: &'a KernelIr,
    pub entry_point: &'a EntryPoint,
    pub job: &'a Job<'a, T>,
    pub temporaries: &'a [Option<u64>],
    pub shard: &'s Shard,
    /// The order of the points, and the places of those in the shard. Their indices follow the table, unless the device has them.
    pub permuted: Option<(Order<'a>, &'s Range<usize>)>,
}

impl<'a, 's, T: Scalar> Manifest<'a, 's, T> {
    fn table_bytes(&self) -> usize {
        slice_bytes(table_words(self.entry_point, self.job.problem.geometry.batch.len()) * size_of::<i64>())
    }

    pub fn index_bytes(&self) -> Range<usize> {
        self.table_bytes()
            ..self.table_bytes()
                + self
                    .permuted
                    .filter(|(order, _)| order.on_device.is_none())
                    .map_or(0, |(_, places)| places.len() * size_of::<u32>())
    }

    fn places(self) -> impl Iterator<Item = Place<'a, T>> + use<'a, 's, T> {
        let mut used = slice_bytes(self.index_bytes().end);
        self.entry_point.sources.iter().chain(&self.entry_point.sinks).map(move |&array| {
            let Some(bound) = self.job.bound(array) else { return Place::Nowhere };
            if let Array::Temporary(number) = array
                && let Some(address) = self.temporaries[number]
            {
                return Place::Device(bound, address);
            }
            if let Some(address) = bound.device_address() {
                return Place::Device(bound, address);
            }
            let slice = Slice::new(bound, &self.job.problem.geometry, self.kernel, self.shard)
                .in_order(self.job.order(bound.varies.axis()));
            let bytes = used..used + slice.bytes();
            used = slice_bytes(bytes.end);
            Place::Staged(bound, slice, bytes)
        })
    }

    fn slices(
        self,
        ports: Range<usize>,
    ) -> impl Iterator<Item = (Slice<'a, T>, Range<usize>)> + use<'a, 's, T> {
        self.places().take(ports.end).skip(ports.start).filter_map(|place| match place {
            Place::Staged(_, slice, bytes) => Some((slice, bytes)),
            _ => None,
        })
    }

    pub fn sources(self) -> impl Iterator<Item = (Slice<'a, T>, Range<usize>)> + use<'a, 's, T> {
        self.slices(0..self.entry_point.sources.len())
    }

    pub fn sinks(self) -> impl Iterator<Item = (Slice<'a, T>, Range<usize>)> + use<'a, 's, T> {
        self.slices(self.entry_point.sources.len()..usize::MAX)
    }

    pub fn sink_bytes(self) -> Range<usize> {
        self.sinks().map(|(_, bytes)| bytes).reduce(|all, next| all.start..next.end).unwrap_or(0..0)
    }

    /// The format is described where the entry points read it, in `gpu.h`. Sources are found from the table,
    /// wherever that is, and sinks from the address of the staging `buffer`.
    pub fn write_table(self, table: &mut Vec<i64>, buffer: u64, [lanes, columns]: [Option<Axis>; 2]) {
        let geometry = &self.job.problem.geometry;
        let (rank, words) = (geometry.batch.len(), table_words(self.entry_point, geometry.batch.len()));
        arena::reserve(table, words);
        table.extend([rank].iter().chain(&geometry.batch).map(|&len| len as i64));
        for (port, place) in self.places().enumerate() {
            // A slice is in the order of the places. A whole array is read by the points' indices.
            let is_whole = matches!(place, Place::Device(..));
            let is_relative = !is_whole && port < self.entry_point.sources.len();
            let mut record =
                |address: u64, bound: &Bound<'_, T>, strides: &[isize], batch: &dyn Fn(usize) -> isize| {
                    let layout = bound.layout(strides);
                    let mut strides = [layout.along(lanes), layout.along(columns), layout.component];
                    if is_whole && self.permuted.is_some() {
                        strides.swap(0, 1);
                    }
                    table.extend([address as i64, i64::from(is_relative)]);
                    table.extend(strides.into_iter().chain((0..rank).map(batch)).map(|stride| stride as i64));
                };
            match place {
                Place::Nowhere => table.extend(
                    [geometry.first(lanes) as i64].into_iter().chain(std::iter::repeat_n(0, 4 + rank)),
                ),
                Place::Device(bound, address) => record(address, bound, &bound.strides, &|axis| {
                    bound.batch_stride(&bound.strides, geometry, axis)
                }),
                Place::Staged(bound, slice, bytes) => {
                    let (origin, batch, mut strides) = slice.addressing();
                    strides.insert_many(0, std::iter::repeat_n(0, bound.batch_rank()));
                    let shift = bytes.start as isize + origin * slice.element_bytes() as isize;
                    let batch =
                        |axis: usize| batch * geometry.batch[axis + 1..].iter().product::<usize>() as isize;
                    record(
                        if is_relative { 0 } else { buffer }.wrapping_add_signed(shift as i64),
                        bound,
                        &strides,
                        &batch,
                    );
                }
            }
        }
    }
}
