//! Arrays that stay on the GPU between calls.

use std::sync::Arc;

use bytemuck::Pod;
use keopsc_runtime::cuda::Gpu;
use ndarray::ArrayD;

use super::binding::{checked_len, describe_shape};
use super::{Float, Operand};
use crate::base::{Error, Result, bad_input};
use crate::exec::{Allocator, Buffer, zeroed};

/// A row-major array in a GPU's memory, made by [`Engine::upload`](crate::Engine::upload) or
/// [`Engine::zeros`](crate::Engine::zeros). It can be an argument or a destination, and is then not copied.
///
/// A run whose destinations are on the GPU returns once its work is queued. Whatever reads them comes after that work.
///
/// ```no_run
/// # use keopsc::{Args, Device, Engine, Reduction, ndarray::Array2};
/// let gpu = Engine::new(Device::Cuda(0))?;
/// let x = gpu.upload(&Array2::<f32>::ones((1000, 3)))?;
/// let mut sums = gpu.zeros(&[1000, 1])?;
/// let args = Args::new().i("x", &x).j("y", &x);
/// gpu.plan(&Reduction::sum("Exp(-SqDist(x,y))")?, &args)?.run_into(&args, &mut sums)?;
/// assert_eq!(sums.to_host()?[[0, 0]], 1000.0);
/// # Ok::<(), keopsc::Error>(())
/// ```
#[derive(Debug)]
pub struct DeviceArray<T> {
    pub(super) buffer: Buffer<T>,
}

impl<T: Float> DeviceArray<T> {
    pub(super) fn upload(gpu: &Arc<Gpu>, source: &Operand<'_, T>) -> Result<Self> {
        if !source.data().is_on_host() {
            return Err(Error::input("the array is on a GPU already"));
        }
        let array = Self::allocate(gpu, &source.shape)?;
        crate::exec::cuda::upload(source.data(), &source.shape, &source.strides, array.buffer.device(), 0)?;
        Ok(array)
    }
}

impl<T: Pod> DeviceArray<T> {
    fn allocate(gpu: &Arc<Gpu>, shape: &[usize]) -> Result<Self> {
        checked_len(shape, "an array")?;
        Allocator::default().alloc(Some(gpu), shape, "an array").map(|buffer| Self { buffer })
    }

    pub(super) fn zeros(gpu: &Arc<Gpu>, shape: &[usize]) -> Result<Self> {
        let array = Self::allocate(gpu, shape)?;
        array.buffer.device().zero(0, array.buffer.device().bytes())?;
        Ok(array)
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.buffer.shape
    }

    /// Copies it to the host.
    pub fn to_host(&self) -> Result<ArrayD<T>> {
        let mut values = zeroed(self.buffer.shape.iter().product(), "a copy of the device array")?;
        self.buffer.device().download(0, &mut values)?;
        Ok(ArrayD::from_shape_vec(self.shape(), values).expect("the shape was checked"))
    }

    /// Replaces its entries, which are given in row-major order.
    pub fn copy_from(&mut self, values: &[T]) -> Result<()> {
        self.check_len(values.len())?;
        Ok(self.buffer.device().upload(0, values)?)
    }

    /// Copies its entries into the caller's memory, in row-major order.
    pub fn copy_to(&self, values: &mut [T]) -> Result<()> {
        self.check_len(values.len())?;
        Ok(self.buffer.device().download(0, values)?)
    }

    fn check_len(&self, len: usize) -> Result<()> {
        if len == self.buffer.shape.iter().product::<usize>() {
            return Ok(());
        }
        let shape = describe_shape(&self.buffer.shape);
        Err(bad_input!("the device array has shape {shape}, and the slice has {len} entries"))
    }
}
