//! Arrays as the engines see them: memory, and a stride for each role.

use bytemuck::{Pod, Zeroable};
use keopsc_runtime::cuda::Buffer;
use keopsc_runtime::strided::Strided;
use smallvec::SmallVec;

use super::Foreign;
use crate::base::{Axis, Error, ErrorKind, Result, Scalar};
use crate::compiler::graph::Varies;

pub type Dims = SmallVec<[usize; 4]>;
pub type Strides = SmallVec<[isize; 4]>;

/// The sizes of a job. The batch, N and M multiply to a number that fits in `isize`, two at a time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Geometry {
    pub batch: Dims,
    pub n: usize,
    pub m: usize,
    /// What `I()` and `J()` start from, in a slab of a larger job.
    pub first: [usize; 2],
}

impl Geometry {
    pub fn batches(&self) -> usize {
        self.batch.iter().product()
    }

    /// The points of one batch element along an axis. Along no axis, there is one.
    pub fn len(&self, axis: Option<Axis>) -> usize {
        axis.map_or(1, |axis| if axis == Axis::I { self.n } else { self.m })
    }

    pub fn first(&self, axis: Option<Axis>) -> isize {
        axis.map_or(0, |axis| self.first[axis as usize] as isize)
    }

    pub fn points(&self, axis: Option<Axis>) -> usize {
        self.batches() * self.len(axis)
    }

    /// The batch axes, then the indices that `varies` has.
    pub fn leading_shape(&self, varies: Varies) -> Dims {
        let mut shape = Dims::from_slice(&self.batch);
        [Axis::I, Axis::J]
            .into_iter()
            .filter(|&axis| varies.with(axis))
            .for_each(|axis| shape.push(self.len(Some(axis))));
        shape
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Data<'a, T> {
    Values(Strided<'a, T>),
    /// Values that are converted as they are read.
    Foreign(Foreign<'a, T>),
    Indices(Strided<'a, i64>),
    Device(&'a Buffer),
    DeviceIndices(&'a Buffer),
}

/// Lends a slice to be read and written through shared references.
pub fn strided<E: Pod>(values: &mut [E]) -> Strided<'_, E> {
    Strided::of_mut(ndarray::ArrayViewMut1::from(values))
}

impl<T: Scalar> Data<'_, T> {
    /// Reads the host's values that are `stride` apart from `offset` on.
    #[inline(always)]
    pub fn read(&self, offset: isize, stride: isize, out: &mut [T]) {
        match *self {
            Self::Values(values) => {
                values.read(offset, stride, out.len()).zip(out).for_each(|(value, out)| *out = value);
            }
            Self::Foreign(values) => values.read(offset, stride, out),
            Self::Indices(_) | Self::Device(_) | Self::DeviceIndices(_) => {
                unreachable!("these are not values on the host")
            }
        }
    }

    /// The same values: where they lie, if they can be lent, or else in `spare`.
    #[inline(always)]
    pub fn lend<'s>(&'s self, offset: isize, stride: isize, spare: &'s mut [T]) -> &'s [T] {
        if let (Self::Values(values), 1) = (self, stride)
            && let Some(values) = values.slice(offset, spare.len())
        {
            return values;
        }
        self.read(offset, stride, spare);
        spare
    }
}

impl<'a, T> Data<'a, T> {
    pub fn device(&self) -> Option<&'a Buffer> {
        if let Self::Device(buffer) | Self::DeviceIndices(buffer) = *self { Some(buffer) } else { None }
    }

    pub fn is_on_host(&self) -> bool {
        self.device().is_none()
    }

    pub fn is_indices(&self) -> bool {
        matches!(self, Self::Indices(_) | Self::DeviceIndices(_))
    }

    pub fn element_bytes(&self) -> usize {
        if self.is_indices() { size_of::<i64>() } else { size_of::<T>() }
    }
}

/// An array whose axes are known: batch axes, the indices of `varies`, and `component_axes` axes of components.
#[derive(Clone, Debug)]
pub struct Bound<'a, T> {
    pub data: Data<'a, T>,
    /// Of its first entry.
    pub offset: isize,
    pub shape: Dims,
    pub strides: Strides,
    pub varies: Varies,
    pub component_axes: usize,
}

/// Strides by role, in elements. A role that an array lacks has stride 0.
#[derive(Clone, Copy, Debug)]
pub struct AxisStrides {
    i: isize,
    j: isize,
    pub component: isize,
    /// For components in K rows: the length of a row, and the stride between rows.
    ranks: Option<(usize, isize)>,
}

impl AxisStrides {
    pub fn along(&self, axis: Option<Axis>) -> isize {
        axis.map_or(0, |axis| if axis == Axis::I { self.i } else { self.j })
    }

    /// The stride between components, if it is the same for all.
    pub fn even_component(&self) -> Option<isize> {
        self.ranks.is_none().then_some(self.component)
    }

    /// Whether one stride does not reach all the components.
    pub fn is_uneven(&self) -> bool {
        self.ranks.is_some_and(|(len, stride)| stride != len as isize * self.component)
    }

    pub fn offset_of(&self, component: usize) -> isize {
        match self.ranks {
            None => component as isize * self.component,
            Some((len, stride)) => {
                (component / len) as isize * stride + (component % len) as isize * self.component
            }
        }
    }
}

impl<'a, T> Bound<'a, T> {
    /// A row-major array with every batch axis, and one axis of components.
    pub fn compact(data: Data<'a, T>, geometry: &Geometry, varies: Varies, dim: usize) -> Self {
        let mut shape = geometry.leading_shape(varies);
        shape.push(dim);
        Self { data, offset: 0, strides: compact_strides(&shape), shape, varies, component_axes: 1 }
    }

    /// That of its first entry, if it is on a GPU.
    pub fn device_address(&self) -> Option<u64> {
        Some(self.data.device()?.address() + (self.offset as usize * self.data.element_bytes()) as u64)
    }

    pub fn batch_rank(&self) -> usize {
        self.shape.len() - self.component_axes - self.varies.indices()
    }

    pub fn len(&self, axis: Axis) -> Option<usize> {
        self.varies.with(axis).then(|| self.shape[self.place_of(axis)])
    }

    fn place_of(&self, axis: Axis) -> usize {
        self.batch_rank() + usize::from(axis == Axis::J && self.varies.with(Axis::I))
    }

    pub fn layout(&self, strides: &[isize]) -> AxisStrides {
        let along = |axis| if self.varies.with(axis) { strides[self.place_of(axis)] } else { 0 };
        let last = self.shape.len().saturating_sub(1);
        AxisStrides {
            i: along(Axis::I),
            j: along(Axis::J),
            component: if self.component_axes > 0 { strides[last] } else { 0 },
            ranks: (self.component_axes == 2 && self.shape[last - 1] > 1)
                .then(|| (self.shape[last], strides[last - 1])),
        }
    }

    /// The stride along an axis of the job's batch. It is 0 where this array is broadcast.
    pub fn batch_stride(&self, strides: &[isize], geometry: &Geometry, axis: usize) -> isize {
        let own = (axis + self.batch_rank()).checked_sub(geometry.batch.len());
        own.filter(|&own| self.shape[own] > 1).map_or(0, |own| strides[own])
    }

    pub fn batch_offset(&self, geometry: &Geometry, mut batch: usize) -> isize {
        let mut offset = self.offset;
        for (axis, &len) in geometry.batch.iter().enumerate().rev() {
            offset += (batch % len) as isize * self.batch_stride(&self.strides, geometry, axis);
            batch /= len;
        }
        offset
    }
}

impl<T: Scalar> Bound<'_, T> {
    /// One batch element, as an array with no batch.
    pub fn element(&self, geometry: &Geometry, batch: usize) -> Self {
        let (shape, strides) =
            (self.shape[self.batch_rank()..].into(), self.strides[self.batch_rank()..].into());
        Self { offset: self.batch_offset(geometry, batch), shape, strides, ..*self }
    }

    /// Writes each entry of an output, given its place in row-major order. Values must be on the host. Indices become -1.
    pub fn fill(&self, value: impl Fn(usize) -> T) -> Result<()> {
        let mut done = 0;
        for_each_line(&self.shape, &self.strides, |offset, stride, len| {
            match self.data {
                Data::Values(values) => values.write(offset, stride, len, |k| value(done + k)),
                Data::Indices(indices) => indices.write(offset, stride, len, |_| -1),
                // One on a device is compact.
                Data::DeviceIndices(buffer) => {
                    buffer.fill(offset as usize * size_of::<i64>(), len * size_of::<i64>(), u8::MAX)?
                }
                Data::Foreign(_) | Data::Device(_) => unreachable!("these are not values on the host"),
            }
            done += len;
            Ok(())
        })
    }
}

/// Joins as many of the last axes into one line as it can, up to the `first`: the axes left, the stride and the length.
pub fn last_line(shape: &[usize], strides: &[isize], first: usize) -> (usize, isize, usize) {
    let (mut outer, mut stride, mut len) = (shape.len(), 0, 1);
    while outer > first && (len == 1 || shape[outer - 1] == 1 || strides[outer - 1] == stride * len as isize)
    {
        outer -= 1;
        (stride, len) = (if len == 1 { strides[outer] } else { stride }, len * shape[outer]);
    }
    (outer, stride, len)
}

pub fn compact_strides(shape: &[usize]) -> Strides {
    let mut strides: Strides = smallvec::smallvec![1; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].saturating_mul(shape[axis] as isize);
    }
    strides
}

/// Covers an array with lines of (offset, stride, length), in row-major order, and as few of them as it can.
pub fn for_each_line<E>(
    shape: &[usize],
    strides: &[isize],
    mut visit: impl FnMut(isize, isize, usize) -> std::result::Result<(), E>,
) -> std::result::Result<(), E> {
    let (outer, stride, len) = last_line(shape, strides, 0);
    for mut line in 0..if len == 0 { 0 } else { shape[..outer].iter().product() } {
        let mut offset = 0;
        for axis in (0..outer).rev() {
            offset += (line % shape[axis]) as isize * strides[axis];
            line /= shape[axis];
        }
        visit(offset, stride, len)?;
    }
    Ok(())
}

/// Allocates, or says how much could not be had.
pub fn zeroed<T: Zeroable>(len: usize, purpose: &str) -> Result<Vec<T>> {
    bytemuck::allocation::try_zeroed_vec(len).map_err(|()| {
        let bytes = len as u128 * size_of::<T>() as u128;
        Error::new(ErrorKind::Failed, format!("cannot allocate {bytes} bytes for {purpose}"))
    })
}
