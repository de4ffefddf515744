//! Dense factors on a GPU, by cuSOLVER and cuBLAS.
//!
//! Each result is multiplied by a random vector with keopsc's own kernels, and must leave a residual that rounding
//! explains. One that does not ends the use of both libraries, and the caller does the work on the host.

mod cholesky;
mod gram;
mod solves;

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

pub use solves::Solves;

use super::{Dense, PANEL};
use crate::base::Result;
use crate::exec::cuda::blas::{Blas, Libraries, View};
use crate::exec::{Allocator, Buffer, Memory, pieces};

/// The vectors of a check.
const CHECKED: usize = 4;

/// For matrices up to a size. It holds memory only during a call.
#[derive(Clone)]
pub struct Offload<T> {
    blas: Blas,
    libraries: Arc<Libraries>,
    allocator: Allocator,
    size: usize,
    /// The most rows of a panel.
    height: usize,
    /// What cuSOLVER takes on the GPU and on the host, if it is there.
    workspace: Option<[usize; 2]>,
    element: PhantomData<T>,
}

/// The rounding errors of a sum of this many terms, relative to the norms of its factors, with a wide margin.
fn rounding<T: Dense>(terms: usize) -> f64 {
    T::ROUNDING * (32.0 + 4.0 * (terms as f64).sqrt())
}

/// A sign that looks random.
fn sign(row: usize) -> f64 {
    let mixed = (row as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    if (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 63 == 0 { 1.0 } else { -1.0 }
}

impl<T: Dense> Offload<T> {
    pub fn new(
        blas: Blas,
        libraries: Arc<Libraries>,
        allocator: Allocator,
        [size, height]: [usize; 2],
    ) -> Self {
        let bytes = libraries.cusolver().map(|cusolver| cusolver.potrf_bytes(size, size_of::<T>() == 4));
        let workspace = bytes.and_then(|bytes| bytes.map_err(|error| libraries.fail(error)).ok());
        Self { blas, libraries, allocator, size, height: height.max(PANEL), workspace, element: PhantomData }
    }

    pub fn memory(&self) -> Memory {
        let (side, [on_gpu, on_host]) = (self.size.saturating_add(1), self.workspace.unwrap_or_default());
        let vectors = Memory::of::<f64>(&[2 * CHECKED, side.max(3 * self.height)]);
        let arrays =
            Memory::of::<T>(&[side.saturating_add(self.height), side]) + &vectors + Memory::host(on_gpu);
        let staging = Memory::of::<T>(&[PANEL, side]) + vectors + Memory::host(on_host.saturating_add(8));
        arrays.on_gpu(self.blas.gpu()) + self.blas.memory() + staging
    }

    pub fn blas(&self) -> &Blas {
        &self.blas
    }

    /// Gives `None` if the host must do the work.
    pub fn attempt<R>(&self, work: impl FnOnce() -> Result<R>) -> Result<Option<R>> {
        self.libraries.attempt(work)
    }

    fn alloc<E: bytemuck::Zeroable>(&self, shape: &[usize]) -> Result<Buffer<E>> {
        self.allocator.alloc(Some(self.blas.gpu()), shape, "a factor")
    }

    fn arrays(&self, shape: [usize; 2]) -> Result<Arrays<'_, T>> {
        assert!(shape[0] <= self.size && shape[1] <= self.size + 1, "{shape:?} was not planned");
        let len = self.size.max(self.height);
        Ok(Arrays {
            offload: self,
            square: self.alloc(&shape)?,
            panel: self.alloc(&[self.height * shape[0]])?,
            vectors: self.alloc(&[CHECKED, len])?,
            staging: self.allocator.zeros(&[PANEL * shape[0]], "a staging buffer")?,
        })
    }
}

/// The memory of one call.
struct Arrays<'o, T> {
    offload: &'o Offload<T>,
    square: Buffer<T>,
    panel: Buffer<T>,
    vectors: Buffer<f64>,
    staging: Buffer<T>,
}

impl<T: Dense> Arrays<'_, T> {
    /// The start of the panel's memory, as a row-major matrix.
    fn panel(&self, [rows, columns]: [usize; 2]) -> View {
        View::of(&self.panel).rows(0..rows * columns).reshaped(columns)
    }

    fn vector(&self, number: usize, len: usize) -> View {
        let start = number * self.vectors.shape[1];
        View::of(&self.vectors).reshaped(1).rows(start..start + len)
    }

    fn set_vector(&self, number: usize, values: impl Iterator<Item = f64>) -> Result<View> {
        let values: Vec<_> = values.collect();
        self.vectors.device().upload(number * self.vectors.shape[1] * size_of::<f64>(), &values)?;
        Ok(self.vector(number, values.len()))
    }

    fn get_vector(&self, number: usize, len: usize) -> Result<Vec<f64>> {
        let mut values = vec![0.0; len];
        self.vectors.device().download(number * self.vectors.shape[1] * size_of::<f64>(), &mut values)?;
        Ok(values)
    }

    /// Fails unless each entry of a residual is within its bound.
    fn check(&self, what: &str, (number, len): (usize, usize), bound: impl Fn(usize) -> f64) -> Result<()> {
        let residual = self.get_vector(number, len)?;
        match residual.iter().enumerate().all(|(row, value)| value.abs() <= bound(row)) {
            true => Ok(()),
            false => Err(self.offload.libraries.fail(format_args!("{what} has too large a residual"))),
        }
    }

    /// Uploads a matrix of at most [`PANEL`] rows into the panel.
    fn stage(
        &mut self,
        shape @ [rows, columns]: [usize; 2],
        entry: impl Fn(usize, usize) -> T,
    ) -> Result<View> {
        let staging = &mut self.staging[..rows * columns];
        for (row, line) in staging.chunks_mut(columns).enumerate() {
            line.iter_mut().enumerate().for_each(|(column, place)| *place = entry(row, column));
        }
        self.panel.device().upload(0, staging)?;
        Ok(self.panel(shape))
    }

    /// Downloads the panel.
    fn fetch(&mut self, [rows, columns]: [usize; 2]) -> Result<&[T]> {
        self.panel.device().download(0, &mut self.staging[..rows * columns])?;
        Ok(&self.staging[..rows * columns])
    }

    /// Writes a lower triangle, and zeros in the rest of its diagonal tiles.
    fn upload_lower(&mut self, lower: View, entry: impl Fn(usize, usize) -> T) -> Result<()> {
        pieces(0..lower.shape[0], PANEL).try_for_each(|rows| {
            let entry = |row, column| {
                if column <= rows.start + row { entry(rows.start + row, column) } else { T::default() }
            };
            let panel = self.stage([rows.len(), rows.end], entry)?;
            self.offload.blas.copy(block(lower, &rows), panel)
        })
    }

    /// Gives `take` each row of a lower triangle, up to its diagonal entry.
    fn download_lower(&mut self, lower: View, mut take: impl FnMut(usize, &[T])) -> Result<()> {
        pieces(0..lower.shape[0], PANEL).try_for_each(|rows| {
            self.offload.blas.copy(self.panel([rows.len(), rows.end]), block(lower, &rows))?;
            let lines = self.fetch([rows.len(), rows.end])?.chunks(rows.end);
            rows.zip(lines).for_each(|(row, line)| take(row, &line[..=row]));
            Ok(())
        })
    }
}

/// These rows, up to the end of their diagonal tile.
fn block(lower: View, rows: &Range<usize>) -> View {
    lower.rows(rows.clone()).columns(0..rows.end)
}
