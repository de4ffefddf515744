//! What Krylov solvers do with their vectors, on the host or a GPU. Vectors are the columns of a row-major buffer.

use super::cg::{dots, overflow};
use super::dense::{Dense, is_finite};
use crate::base::Result;
use crate::exec::cuda::blas::{Blas, View};
use crate::exec::{Allocator, Buffer, Communicator, Memory};

/// Where the vectors are. On a GPU there is one rank.
#[derive(Clone, Default)]
pub struct Vectors(pub Option<Blas>);

impl Vectors {
    pub fn memory<T>(&self, shape: &[usize]) -> Memory {
        Memory::default().with(self.0.as_ref().map(Blas::gpu), Memory::of::<T>(shape).host)
    }

    /// On a GPU it holds anything.
    pub fn alloc<T: Dense>(&self, allocator: &Allocator, shape: &[usize]) -> Result<Buffer<T>> {
        allocator.alloc(self.0.as_ref().map(Blas::gpu), shape, "the solver's vectors")
    }

    pub fn zero<T: Dense>(&self, values: &mut Buffer<T>) -> Result<()> {
        let Some(blas) = &self.0 else {
            values.fill(T::default());
            return Ok(());
        };
        blas.fill(View::of(values), 0.0)
    }

    pub fn copy<T: Dense>(&self, values: &mut Buffer<T>, others: &Buffer<T>) -> Result<()> {
        let Some(blas) = &self.0 else {
            values.copy_from_slice(others);
            return Ok(());
        };
        blas.copy(View::of(values), View::of(others))
    }

    /// values = a·values + b·others, with an a and a b for each column. What has a coefficient of 0 does not count.
    pub fn axpby<T: Dense, C>(
        &self,
        (values, others): (&mut Buffer<T>, &Buffer<T>),
        columns: &[C],
        coefficients: impl Fn(&C) -> [f64; 2],
    ) -> Result<()> {
        if let Some(blas) = &self.0 {
            return blas.axpby_columns(View::of(values), View::of(others), |own| coefficients(&columns[own]));
        }
        let term = |factor: f64, value: T| if factor == 0.0 { 0.0 } else { factor * value.to_double() };
        for (values, others) in values.chunks_exact_mut(columns.len()).zip(others.chunks_exact(columns.len()))
        {
            for ((value, &other), [a, b]) in
                values.iter_mut().zip(others).zip(columns.iter().map(&coefficients))
            {
                *value = T::from_double(term(a, *value) + term(b, other));
            }
        }
        Ok(())
    }

    /// Multiplies each column by its factor.
    pub fn scale<T: Dense, C>(
        &self,
        values: &mut Buffer<T>,
        columns: &[C],
        factor: impl Fn(&C) -> f64,
    ) -> Result<()> {
        if let Some(blas) = &self.0 {
            return blas.axpby_columns(View::of(values), View::ONES, |own| [factor(&columns[own]), 0.0]);
        }
        for (value, factor) in values.iter_mut().zip(columns.iter().map(&factor).cycle()) {
            *value = T::from_double(if factor == 0.0 { 0.0 } else { factor * value.to_double() });
        }
        Ok(())
    }

    /// As [`dots`].
    pub fn dots<T: Dense>(
        &self,
        [left, right]: [&Buffer<T>; 2],
        sums: &mut [f64],
        ranks: &Communicator,
    ) -> Result<()> {
        let Some(blas) = &self.0 else { return dots(left, right, sums, ranks) };
        blas.dots(sums, View::of(left), View::of(right))?;
        if is_finite(sums) { Ok(()) } else { Err(overflow()) }
    }

    /// For each column, a power of two near its largest entry. Dividing by it keeps squares from overflowing or underflowing.
    pub fn scales<T: Dense>(&self, values: &Buffer<T>, out: &mut [f64]) -> Result<()> {
        if let Some(blas) = &self.0 {
            blas.largest(out, View::of(values))?;
        } else {
            out.fill(0.0);
            for row in values.chunks_exact(out.len()) {
                out.iter_mut().zip(row).for_each(|(most, value)| *most = value.to_double().abs().max(*most));
            }
        }
        // The logarithm of the very largest numbers rounds up to an exponent that does not exist.
        let power = |largest: f64| largest.max(f64::MIN_POSITIVE).log2().floor().min(1023.0).exp2();
        out.iter_mut().for_each(|largest| *largest = power(*largest));
        Ok(())
    }
}
