//! Copies between some points of an array and a compact one, on the host or a GPU.

use super::cuda::{Element, Utilities};
use super::{Bound, Data, Pool};
use crate::base::{Axis, Result, Scalar};

/// A place in a list of points that names none. Its record is left as it is.
pub const ABSENT: u32 = u32::MAX;
/// The values that one task copies.
const TASK: usize = 1 << 15;

/// Takes a line's offset and stride, and its places in a record.
type VisitLine<'a> = dyn FnMut(isize, isize, std::ops::Range<usize>) + 'a;

/// The points along one axis of an array that has no batch axes.
pub struct Records<'a, 'b, T> {
    pub array: &'a Bound<'b, T>,
    pub axis: Axis,
}

impl<T: Scalar> Records<'_, '_, T> {
    /// The length and the stride of the other axis, if the array has that too.
    fn inner(&self) -> (usize, isize) {
        let other = self.axis.other();
        (self.array.len(other).unwrap_or(1), self.array.layout(&self.array.strides).along(Some(other)))
    }

    fn dim(&self) -> usize {
        self.array.shape.iter().rev().take(self.array.component_axes).product()
    }

    /// Visits the lines of one point: their offsets, their strides, and where its record has them.
    #[inline(always)]
    fn lines(&self) -> impl Fn(u32, &mut VisitLine<'_>) {
        let (layout, (count, step), dim) = (self.array.layout(&self.array.strides), self.inner(), self.dim());
        let len = if layout.is_uneven() { self.array.shape[self.array.shape.len() - 1] } else { dim };
        let (base, stride) = (self.array.offset, layout.along(Some(self.axis)));
        #[inline(always)]
        move |point, visit| {
            let first = base + point as isize * stride;
            if count == 1 && len == dim {
                return visit(first, layout.component, 0..dim);
            }
            for (inner, start) in
                (0..count).flat_map(|inner| (0..dim).step_by(len).map(move |start| (inner, start)))
            {
                let place = inner * dim + start;
                visit(
                    first + inner as isize * step + layout.offset_of(start),
                    layout.component,
                    place..place + len,
                );
            }
        }
    }

    fn in_task(&self) -> [usize; 2] {
        let width = (self.inner().0 * self.dim()).max(1);
        [width, TASK.div_ceil(width)]
    }

    pub fn gather(&self, pool: &Pool, points: &[u32], records: &mut [T]) {
        let ([width, count], lines, data) = (self.in_task(), self.lines(), self.array.data);
        let tasks = points.chunks(count).zip(records.chunks_mut(count * width));
        pool.in_parallel(points.len().div_ceil(count), tasks, |(points, records)| {
            for (&point, record) in
                points.iter().zip(records.chunks_mut(width)).filter(|own| *own.0 != ABSENT)
            {
                lines(point, &mut |offset, stride, places| match (data, &mut record[places]) {
                    (Data::Values(values), line)
                        if stride == 1
                            && line.len() > 4
                            && let Some(values) = values.slice(offset, line.len()) =>
                    {
                        line.copy_from_slice(values)
                    }
                    (_, line) => data.read(offset, stride, line),
                });
            }
        });
    }

    /// No point may come twice.
    pub fn scatter(&self, pool: &Pool, points: &[u32], records: &[T]) {
        let (Data::Values(values), [width, count], lines) = (self.array.data, self.in_task(), self.lines())
        else {
            unreachable!("it holds values on the host")
        };
        let tasks = points.chunks(count).zip(records.chunks(count * width));
        pool.in_parallel(points.len().div_ceil(count), tasks, |(points, records)| {
            for (&point, record) in points.iter().zip(records.chunks(width)).filter(|own| *own.0 != ABSENT) {
                lines(point, &mut |offset, stride, places| {
                    values.write(offset, stride, places.len(), |k| record[places.start + k])
                });
            }
        });
    }

    /// Either copy for an array on a GPU, given the addresses there of `count` points and of their records.
    pub fn copy_on_device(
        &self,
        utilities: &Utilities,
        [points, records]: [u64; 2],
        count: usize,
        scatters: bool,
    ) -> Result<()> {
        let (layout, (inner, step)) = (self.array.layout(&self.array.strides), self.inner());
        let array = self.array.device_address().expect("it is on a GPU");
        let strides = [layout.along(Some(self.axis)), step, layout.component];
        utilities.copy_records(
            (array, Element::real::<T>(), strides),
            [points, records],
            [count, inner, self.dim()],
            scatters,
        )
    }
}
