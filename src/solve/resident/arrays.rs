//! Arrays on a GPU that are planned at once, and allocated on first use.

use std::sync::{Arc, OnceLock};

use bytemuck::Pod;
use keopsc_runtime::cuda::Gpu;

use crate::api::{Args, Destination, Float, Operand};
use crate::base::Result;
use crate::exec::cuda::blas::View;
use crate::exec::{Allocator, Buffer, Memory, pieces};
use crate::solve::kernel::Checked;
use crate::solve::planner::Planner;
use crate::solve::points::Points;

/// The staging buffer through which the caller's rows are uploaded.
const STAGING_BYTES: usize = 4 << 20;

/// A row-major matrix.
pub struct Reserved<T> {
    allocator: Allocator,
    gpu: Arc<Gpu>,
    pub shape: [usize; 2],
    /// The rows of its staging buffer.
    staged: usize,
    buffer: OnceLock<Buffer<T>>,
}

impl<T: Pod> Reserved<T> {
    pub fn new(planner: &mut Planner<'_>, gpu: &Arc<Gpu>, shape: [usize; 2]) -> Self {
        planner.reserve(Memory::of::<T>(&shape).on_gpu(gpu));
        Self { allocator: planner.allocator(), gpu: gpu.clone(), shape, staged: 0, buffer: OnceLock::new() }
    }

    pub fn buffer(&self) -> Result<&Buffer<T>> {
        if let Some(buffer) = self.buffer.get() {
            return Ok(buffer);
        }
        let new = self.allocator.alloc(Some(&self.gpu), &self.shape, "the solver's arrays")?;
        Ok(self.buffer.get_or_init(|| new))
    }

    /// Writes its first entries.
    pub fn upload(&self, values: &[T]) -> Result<()> {
        Ok(self.buffer()?.device().upload(0, values)?)
    }

    pub fn download(&self, out: &mut [T]) -> Result<()> {
        Ok(self.buffer()?.device().download(0, out)?)
    }
}

impl<T: Float> Reserved<T> {
    /// With a staging buffer, for [`Self::write`] and [`Self::gather`].
    pub fn staged(planner: &mut Planner<'_>, gpu: &Arc<Gpu>, shape @ [rows, columns]: [usize; 2]) -> Self {
        let row_bytes = Memory::of::<T>(&[columns]).host;
        let staged = (planner.allow(STAGING_BYTES) / row_bytes).min(rows).max(1);
        planner.reserve(Memory::of::<T>(&[staged, columns]));
        Self { staged, ..Self::new(planner, gpu, shape) }
    }

    pub fn view(&self) -> Result<View> {
        self.buffer().map(View::of)
    }

    pub fn placeholder(&self) -> Result<Operand<'static, T>> {
        Operand::placeholder(Some(&self.gpu), self.shape)
    }

    pub fn operand(&self) -> Result<Operand<'_, T>> {
        self.buffer().map(Operand::of_buffer)
    }

    pub fn destination(&self) -> Result<Destination<'_, T>> {
        Destination::on_device(self.buffer()?.device(), &self.shape, false)
    }

    /// Uploads what `fill` makes of each range of rows.
    pub fn write(&self, mut fill: impl FnMut(std::ops::Range<usize>, &mut [T])) -> Result<View> {
        let ([len, columns], buffer) = (self.shape, self.buffer()?);
        let mut staging = self.allocator.zeros(&[self.staged, columns], "a staging buffer")?;
        for rows in pieces(0..len, self.staged) {
            let own = &mut staging[..rows.len() * columns];
            fill(rows.clone(), own);
            buffer.device().upload(rows.start * columns * size_of::<T>(), own)?;
        }
        Ok(View::of(buffer))
    }

    pub fn gather(&self, points: &Points<'_, T>) -> Result<View> {
        self.write(|rows, out| points.gather(rows, out))
    }
}

/// Points on a GPU: the caller's own array if that is there, or else a copy.
pub enum Placed<'a, T> {
    Given(Operand<'a, T>),
    /// With what it is a copy of, until it is uploaded.
    Copied(Reserved<T>, Option<Box<Points<'a, T>>>),
}

impl<'a, T: Float> Placed<'a, T> {
    pub fn new(planner: &mut Planner<'_>, gpu: &Arc<Gpu>, points: &Points<'a, T>) -> Self {
        let copy = || {
            Self::Copied(
                Reserved::staged(planner, gpu, [points.len(), points.dim()]),
                Some(Box::new(points.clone())),
            )
        };
        points.on_gpu(gpu).map_or_else(copy, Self::Given)
    }

    pub fn upload(&mut self) -> Result<()> {
        if let Self::Copied(copy, pending) = self {
            pending.iter().try_for_each(|points| copy.gather(points).map(drop))?;
            *pending = None;
        }
        Ok(())
    }

    pub fn placeholder(&self) -> Result<Operand<'_, T>> {
        match self {
            Self::Given(array) => Ok(array.clone()),
            Self::Copied(copy, _) => copy.placeholder(),
        }
    }

    pub fn operand(&self) -> Result<Operand<'_, T>> {
        match self {
            Self::Given(array) => Ok(array.clone()),
            Self::Copied(copy, _) => copy.operand(),
        }
    }

    pub fn view(&self) -> Result<View> {
        self.operand().map(|array| array.view())
    }
}

/// A kernel's parameters.
pub struct Parameters<T> {
    kernel: Checked<T>,
    values: Vec<Reserved<T>>,
    is_uploaded: bool,
}

impl<T: Float> Parameters<T> {
    pub fn new(planner: &mut Planner<'_>, gpu: &Arc<Gpu>, kernel: &Checked<T>) -> Self {
        let values =
            kernel.params().map(|(_, value)| Reserved::new(planner, gpu, [1, value.len()])).collect();
        Self { kernel: kernel.clone(), values, is_uploaded: false }
    }

    pub fn upload(&mut self) -> Result<()> {
        if !self.is_uploaded {
            self.values
                .iter()
                .zip(self.kernel.params())
                .try_for_each(|(own, (_, value))| own.upload(value))?;
        }
        self.is_uploaded = true;
        Ok(())
    }

    /// Until they are uploaded, the arrays serve only to plan.
    pub fn args(&self) -> Result<Args<'_, T>> {
        self.values.iter().zip(self.kernel.params()).try_fold(Args::new(), |args, (own, (name, value))| {
            let array = match self.is_uploaded {
                true => Operand::on_device(own.buffer()?.device(), &[value.len()], &[1]),
                false => Operand::placeholder(Some(&own.gpu), [value.len()]),
            };
            Ok(args.param(name, array?))
        })
    }
}
