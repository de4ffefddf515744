//! Vectors of `f64`, on the host or on one GPU. Only scalars come back from there.

use crate::base::Result;
use crate::exec::cuda::blas::{Blas, Entrywise, View};
use crate::exec::{Allocator, Buffer, Memory, zeroed};
use crate::linalg::dot;

pub type Vector = Buffer<f64>;

#[derive(Clone)]
pub struct Algebra {
    pub blas: Option<Blas>,
    pub allocator: Allocator,
}

impl Algebra {
    pub fn memory(&self, len: usize, count: usize) -> Memory {
        Memory::default().with(self.blas.as_ref().map(Blas::gpu), Memory::of::<f64>(&[len, count]).host)
    }

    pub fn zeros(&self, len: usize) -> Result<Vector> {
        let vector = self.allocator.alloc(self.blas.as_ref().map(Blas::gpu), &[len, 1], "the potentials")?;
        self.blas.iter().try_for_each(|blas| blas.fill(View::of(&vector), 0.0))?;
        Ok(vector)
    }

    pub fn write(&self, out: &mut Vector, values: &[f64]) -> Result<()> {
        match out.on_device() {
            Some(memory) => memory.upload(0, values)?,
            None => out.copy_from_slice(values),
        }
        Ok(())
    }

    pub fn read(&self, vector: &Vector) -> Result<Vec<f64>> {
        let mut values = zeroed(vector.shape[0], "the potentials")?;
        match vector.on_device() {
            Some(memory) => memory.download(0, &mut values)?,
            None => values.copy_from_slice(vector),
        }
        Ok(values)
    }

    /// out = a·x.
    pub fn set(&self, out: &mut Vector, a: f64, x: &Vector) -> Result<()> {
        self.combine(out, 0.0, a, x)
    }

    /// out = kept·out + a·x. With a `kept` of 0, it may have held anything.
    pub fn combine(&self, out: &mut Vector, kept: f64, a: f64, x: &Vector) -> Result<()> {
        match &self.blas {
            Some(blas) => blas.axpby(View::of(out), (kept, View::of(out)), (a, View::ONES, View::of(x)))?,
            None if kept == 0.0 => out.iter_mut().zip(x.iter()).for_each(|(out, x)| *out = a * x),
            None => out.iter_mut().zip(x.iter()).for_each(|(out, x)| *out = kept * *out + a * x),
        }
        Ok(())
    }

    /// out = factor·out + offset.
    pub fn affine(&self, out: &mut Vector, factor: f64, offset: f64) -> Result<()> {
        match &self.blas {
            Some(blas) => {
                blas.axpby(View::of(out), (factor, View::of(out)), (offset, View::ONES, View::ONES))?
            }
            None => out.iter_mut().for_each(|out| *out = factor * *out + offset),
        }
        Ok(())
    }

    /// Multiplies entry by entry.
    pub fn weigh(&self, out: &mut Vector, weights: &Vector) -> Result<()> {
        match &self.blas {
            Some(blas) => blas.weigh(View::of(out), View::of(weights))?,
            None => out.iter_mut().zip(weights.iter()).for_each(|(out, weight)| *out *= weight),
        }
        Ok(())
    }

    pub fn apply(&self, out: &mut Vector, function: Entrywise) -> Result<()> {
        match &self.blas {
            Some(blas) => blas.entrywise(View::of(out), function)?,
            None => out.iter_mut().for_each(|out| *out = function.of(*out)),
        }
        Ok(())
    }

    pub fn dot(&self, x: &Vector, y: &Vector) -> Result<f64> {
        let Some(blas) = &self.blas else { return Ok(dot(x, y)) };
        let mut sum = [0.0];
        blas.dots(&mut sum, View::of(x), View::of(y)).map(|()| sum[0])
    }

    /// The largest magnitude.
    pub fn largest(&self, x: &Vector) -> Result<f64> {
        let Some(blas) = &self.blas else { return Ok(x.iter().fold(0.0, |most, x| x.abs().max(most))) };
        let mut most = [0.0];
        blas.largest(&mut most, View::of(x)).map(|()| most[0])
    }
}
