//! Cuts a job into smaller ones that run in turn, so that its memory does not grow with the batch, nor with its rows
//! times a parameter's size.
//!
//! Batch elements are independent. So are the rows of a reduction, and its derivatives are sums over them. A *slab* is
//! the same reduction on some batch elements, or on some rows of one, and what it has no axis of is summed over the slabs.

use std::ops::Range;

use smallvec::SmallVec;

use super::binding::Binding;
use super::summed;
use crate::base::Axis;
use crate::compiler::graph::{Array, Varies};
use crate::compiler::language::Shape;
use crate::compiler::lower::Program;
use crate::exec::{BlockCsr, Bound, Dims, Geometry, Kept, even};

/// Fewer rows would leave lanes empty, and save no memory.
const FEWEST_ROWS: usize = 64;

/// A box of the batch and of the rows.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Slabs {
    /// The length of each batch axis and then of the rows: in the job, and in a full slab.
    whole: Dims,
    extents: Dims,
    rows: Axis,
}

pub struct Slab {
    ranges: SmallVec<[Range<usize>; 4]>,
    rows: Axis,
}

/// The bytes that grow with a job.
struct Growth {
    /// For each batch element, beside its rows.
    element: usize,
    row: usize,
    /// The part of `row` that holds a parameter's gradient until it is summed.
    parameter: usize,
    /// What cutting the rows adds.
    row_sums: usize,
}

impl Growth {
    fn of<T>(program: &Program, binding: &Binding<'_, T>, rows: Axis) -> Self {
        let mut growth = Self { element: 0, row: 0, parameter: 0, row_sums: 0 };
        let geometry = &binding.geometry;
        for (number, temporary) in program.temporaries.iter().enumerate() {
            let (port, axis) = (temporary.port, temporary.varies.axis());
            let mut bytes = port.dim * port.ty.slots(program.dtype) * size_of::<T>();
            if program.kernels.iter().any(|kernel| kernel.support == Some(number)) {
                bytes += BlockCsr::selected_bytes(port.dim, 0);
            }
            if axis != Some(rows) {
                growth.element = growth.element.saturating_add(bytes.saturating_mul(geometry.len(axis)));
                continue;
            }
            let mut sums = program.kernels.iter().filter(|kernel| kernel.rows.is_none());
            growth.row += bytes;
            if sums.any(|kernel| kernel.pack_columns.sources.contains(&Array::Temporary(number))) {
                growth.parameter += bytes;
            }
        }
        for gradient in binding.gradients() {
            let element = summed::element_len(gradient).saturating_mul(size_of::<T>());
            match (summed::is_broadcast(gradient, geometry), gradient.len(rows)) {
                (true, Some(len)) => growth.row = growth.row.saturating_add(element / len.max(1)),
                (true, None) => growth.element = growth.element.saturating_add(element),
                (false, Some(_)) => {}
                (false, None) => {
                    growth.row_sums = growth.row_sums.saturating_add(summed::total_bytes(gradient) + element)
                }
            }
        }
        growth
    }
}

impl Slabs {
    fn whole(geometry: &Geometry, rows: Axis) -> Self {
        let whole = geometry.leading_shape(rows.into());
        Self { extents: Dims::from_slice(&whole), whole, rows }
    }

    /// One for each batch element.
    pub fn of_elements(geometry: &Geometry) -> Self {
        let mut slabs = Self::whole(geometry, Axis::I);
        slabs.extents[..geometry.batch.len()].fill(1);
        slabs
    }

    /// The largest that take about this many bytes. With no `rows`, the reduction has none that are independent.
    pub fn within<T>(bytes: usize, program: &Program, binding: &Binding<'_, T>, rows: Option<Axis>) -> Self {
        let mut slabs = Self::whole(&binding.geometry, rows.unwrap_or(Axis::I));
        if slabs.whole.contains(&0) {
            return slabs;
        }
        let (growth, last) = (Growth::of(program, binding, slabs.rows), slabs.whole.len() - 1);
        let len = slabs.whole[last];
        let mut count = bytes / growth.row.saturating_mul(len).saturating_add(growth.element).max(1);
        for axis in (0..last).rev() {
            slabs.extents[axis] = even(slabs.whole[axis], count);
            count /= slabs.whole[axis];
        }
        let cut = even(len, (bytes / growth.parameter.max(1)).max(FEWEST_ROWS));
        if rows.is_some() && (len - cut).saturating_mul(growth.parameter) > growth.row_sums {
            slabs.extents[last] = cut;
        }
        slabs
    }

    pub fn count(&self) -> usize {
        self.whole
            .iter()
            .zip(&self.extents)
            .map(|(len, &extent)| len.div_ceil(extent.max(1)).max(1))
            .product()
    }

    pub fn cuts_rows(&self) -> bool {
        self.extents.last() != self.whole.last()
    }

    /// Whether the slabs' parts of an array overlap.
    pub fn overlap<T>(&self, array: &Bound<'_, T>, geometry: &Geometry) -> bool {
        summed::is_broadcast(array, geometry) || self.cuts_rows() && !array.varies.with(self.rows)
    }

    pub fn get(&self, mut number: usize) -> Slab {
        let mut ranges = smallvec::smallvec![0..0; self.whole.len()];
        for (range, (&len, &extent)) in ranges.iter_mut().zip(self.whole.iter().zip(&self.extents)).rev() {
            let count = len.div_ceil(extent.max(1)).max(1);
            let start = number % count * extent;
            (*range, number) = (start..len.min(start + extent), number / count);
        }
        Slab { ranges, rows: self.rows }
    }

    /// The numbers of enough slabs to have one of each size and of each set of pairs, with how many there are like it.
    pub fn kinds(&self, has_ranges: bool) -> SmallVec<[(usize, usize); 4]> {
        let mut kinds: SmallVec<_> = smallvec::smallvec![(0, 1)];
        if self.whole == self.extents {
            return kinds;
        }
        for (axis, (&len, &extent)) in self.whole.iter().zip(&self.extents).enumerate() {
            let count = len.div_ceil(extent.max(1)).max(1);
            let own: Vec<(usize, usize)> = match count {
                _ if has_ranges && axis + 1 == self.whole.len() => {
                    (0..count).map(|place| (place, 1)).collect()
                }
                _ if count * extent == len => vec![(0, count)],
                _ => vec![(0, count - 1), (count - 1, 1)],
            };
            let extend = |&(number, like): &(usize, usize)| {
                own.iter().map(move |own| (number * count + own.0, like * own.1))
            };
            kinds = kinds.iter().flat_map(extend).collect();
        }
        kinds
    }
}

impl Slab {
    fn own_rows(&self) -> &Range<usize> {
        &self.ranges[self.ranges.len() - 1]
    }

    pub fn geometry(&self, whole: &Geometry) -> Geometry {
        let (batch, rows) =
            (self.ranges[..whole.batch.len()].iter().map(Range::len).collect(), self.own_rows());
        match self.rows {
            Axis::I => Geometry { batch, n: rows.len(), m: whole.m, first: [rows.start, 0] },
            Axis::J => Geometry { batch, n: whole.n, m: rows.len(), first: [0, rows.start] },
        }
    }

    pub fn kept(&self, whole: &Kept) -> Kept {
        let Kept::Rectangles(rectangles) = whole else { return Kept::All };
        let (rows, first) = (self.own_rows(), 2 * self.rows as usize);
        let clipped = rectangles.iter().filter_map(|&(mut rectangle)| {
            let own = &mut rectangle[first..first + 2];
            own.iter_mut().for_each(|row| *row = (*row).clamp(rows.start, rows.end) - rows.start);
            (own[0] < own[1]).then_some(rectangle)
        });
        Kept::Rectangles(clipped.collect())
    }

    /// Its part of one of the job's arrays.
    pub fn view<'a, T: Clone>(&self, array: &Bound<'a, T>) -> Bound<'a, T> {
        let (mut view, rank) = (array.clone(), array.batch_rank());
        let batch = self.ranges[self.ranges.len() - 1 - rank..].iter().zip(0..rank);
        let batch = batch.filter(|&(_, axis)| array.shape[axis] > 1);
        let place = rank + usize::from(self.rows == Axis::J && array.varies == Varies::PAIR);
        for (range, axis) in batch.chain(array.varies.with(self.rows).then_some((self.own_rows(), place))) {
            view.offset += range.start as isize * array.strides[axis];
            view.shape[axis] = range.len();
        }
        view
    }
}

impl<'a, T> Binding<'a, T> {
    /// For each output that is a gradient, the variable whose shape it has.
    pub(super) fn gradients(&self) -> impl Iterator<Item = &Bound<'a, T>> {
        let like = |shape| if let Shape::Like(id) = shape { Some(&self.variables[id.0]) } else { None };
        self.matched.instance.outputs.iter().filter_map(move |output| like(output.shape))
    }
}
