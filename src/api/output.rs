//! Where results go.

use keopsc_runtime::cuda;
use keopsc_runtime::strided::Strided;
use ndarray::{ArrayBase, ArrayD, ArrayViewMut, ArrayViewMut1, DataMut, Dimension};

use super::binding::{checked_len, describe_shape, len_of};
use super::instance::Derived;
use super::{DeviceArray, Float};
use crate::base::{Result, bad_input};
use crate::compiler::graph::Varies;
use crate::exec::{Bound, Buffer, Data, Dims, Strides, compact_strides, strided, zeroed};

/// One result of a reduction.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Output<T> {
    /// Values, in working precision.
    Values(ArrayD<T>),
    /// Indices along the reduced axis, with -1 for none.
    Indices(ArrayD<i64>),
}

impl<T> Output<T> {
    /// The array, if it holds values.
    pub fn into_values(self) -> Option<ArrayD<T>> {
        if let Self::Values(values) = self { Some(values) } else { None }
    }

    /// The array, if it holds indices.
    pub fn into_indices(self) -> Option<ArrayD<i64>> {
        if let Self::Indices(indices) = self { Some(indices) } else { None }
    }
}

impl<T: Float> Output<T> {
    pub(super) fn zeros(shape: &[usize], is_indices: bool) -> Result<Self> {
        fn array<E: bytemuck::Zeroable>(shape: &[usize], len: usize) -> Result<ArrayD<E>> {
            Ok(ArrayD::from_shape_vec(shape, zeroed(len, "an output")?).expect("the shape was checked"))
        }
        let len = checked_len(shape, "an output")?;
        Ok(if is_indices { Self::Indices(array(shape, len)?) } else { Self::Values(array(shape, len)?) })
    }

    pub(super) fn as_destination(&mut self) -> Destination<'_, T> {
        match self {
            Self::Values(values) => values.into(),
            Self::Indices(indices) => Destination::indices(indices.view_mut()),
        }
    }
}

/// The caller's memory for one output.
///
/// It is made with `into` from a mutable `ndarray` array or view of any strides, a mutable slice or a mutable
/// [`DeviceArray`]; and for indices, with [`Self::indices`] or [`Self::device_indices`]. It must have the output's shape, but may leave out a
/// last axis of length 1. A slice takes the entries in row-major order.
#[derive(Debug)]
pub struct Destination<'a, T> {
    data: Data<'a, T>,
    shape: Dims,
    strides: Strides,
    is_flat: bool,
}

impl<'a, T: Float> Destination<'a, T> {
    /// Memory for an output of indices.
    pub fn indices<D: Dimension>(view: ArrayViewMut<'a, i64, D>) -> Self {
        Self {
            shape: view.shape().into(),
            strides: view.strides().into(),
            data: Data::Indices(Strided::of_mut(view)),
            is_flat: false,
        }
    }

    /// A GPU's memory for an output of indices.
    pub fn device_indices(array: &'a mut DeviceArray<i64>) -> Self {
        let Buffer { shape, .. } = &array.buffer;
        Self {
            data: Data::DeviceIndices(array.buffer.device()),
            shape: shape.clone(),
            strides: compact_strides(shape),
            is_flat: false,
        }
    }

    /// Another library's row-major array on a GPU, for the Python package. It is not part of the stable API.
    #[doc(hidden)]
    pub fn on_device(buffer: &'a cuda::Buffer, shape: &[usize], is_indices: bool) -> Result<Self> {
        let data = if is_indices { Data::DeviceIndices(buffer) } else { Data::Device(buffer) };
        let strides = compact_strides(shape);
        buffer.check_holds(data.element_bytes(), shape, &strides)?;
        Ok(Self { data, shape: shape.into(), strides, is_flat: false })
    }

    pub(crate) fn of_buffer(buffer: &'a mut Buffer<T>) -> Self {
        let (shape, strides) = (buffer.shape.clone(), compact_strides(&buffer.shape));
        let data = match buffer.on_device() {
            Some(_) => Data::Device(buffer.device()),
            None => Data::Values(strided(buffer)),
        };
        Self { data, shape, strides, is_flat: false }
    }

    pub(super) fn bind(
        &self,
        number: usize,
        output: Derived,
        (shape, component_axes): (Dims, usize),
        varies: Varies,
    ) -> Result<Bound<'_, T>> {
        if output.is_indices != self.data.is_indices() {
            let (holds, needs) =
                if output.is_indices { ("indices", "i64".into()) } else { ("values", T::DTYPE.to_string()) };
            return Err(bad_input!(
                "output {number} holds {holds}, so its destination must be an array of {needs}"
            ));
        }
        let strides = match shape.split_last() {
            _ if self.shape == shape => Strides::from_slice(&self.strides),
            Some((1, leading)) if *self.shape == *leading => {
                self.strides.iter().copied().chain([1]).collect()
            }
            _ if self.is_flat && len_of(&shape) == Some(self.shape[0]) => compact_strides(&shape),
            _ => {
                let (expected, found) = (describe_shape(&shape), describe_shape(&self.shape));
                return Err(bad_input!(
                    "output {number} has shape {expected}, but its destination has shape {found}"
                ));
            }
        };
        Ok(Bound { data: self.data, offset: 0, shape, strides, varies, component_axes })
    }
}

impl<'a, T: Float, D: Dimension> From<ArrayViewMut<'a, T, D>> for Destination<'a, T> {
    fn from(view: ArrayViewMut<'a, T, D>) -> Self {
        Self {
            shape: view.shape().into(),
            strides: view.strides().into(),
            data: Data::Values(Strided::of_mut(view)),
            is_flat: false,
        }
    }
}

impl<'a, T: Float, S: DataMut<Elem = T>, D: Dimension> From<&'a mut ArrayBase<S, D>> for Destination<'a, T> {
    fn from(array: &'a mut ArrayBase<S, D>) -> Self {
        array.view_mut().into()
    }
}

impl<'a, T: Float> From<&'a mut [T]> for Destination<'a, T> {
    fn from(slice: &'a mut [T]) -> Self {
        Self { is_flat: true, ..ArrayViewMut1::from(slice).into() }
    }
}

impl<'a, T: Float> From<&'a mut DeviceArray<T>> for Destination<'a, T> {
    fn from(array: &'a mut DeviceArray<T>) -> Self {
        Self::of_buffer(&mut array.buffer)
    }
}
