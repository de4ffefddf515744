//! A strided matrix in a GPU's memory.

use std::ops::Range;

use crate::base::Scalar;
use crate::exec::Buffer;

/// A matrix of `f32` or `f64`. It does not keep its buffer alive, but a buffer is freed only after the queued work.
#[derive(Clone, Copy, Debug)]
pub struct View {
    pub(super) address: u64,
    pub shape: [usize; 2],
    pub(super) strides: [isize; 2],
    pub(super) is_single: bool,
}

impl View {
    /// Ones, of whatever shape is needed. Only element-wise operations and dot products take it.
    pub const ONES: Self = Self { address: 0, shape: [1, 1], strides: [0, 0], is_single: false };

    /// With a row for each entry of the buffer's first axis.
    pub fn of<T: Scalar>(buffer: &Buffer<T>) -> Self {
        let columns = buffer.shape[1..].iter().product();
        Self::strided::<T>(buffer.device(), [buffer.shape[0], columns], [columns as isize, 1])
    }

    pub fn strided<T: Scalar>(
        memory: &keopsc_runtime::cuda::Buffer,
        shape: [usize; 2],
        strides: [isize; 2],
    ) -> Self {
        Self { address: memory.address(), shape, strides, is_single: size_of::<T>() == 4 }
    }

    pub fn rows(self, rows: Range<usize>) -> Self {
        if self.address == 0 {
            return self;
        }
        assert!(rows.start <= rows.end && rows.end <= self.shape[0], "{rows:?} is outside {self:?}");
        let bytes = rows.start as isize * self.strides[0] * if self.is_single { 4 } else { 8 };
        let address = self.address.wrapping_add_signed(bytes as i64);
        Self { address, shape: [rows.len(), self.shape[1]], ..self }
    }

    pub fn columns(self, columns: Range<usize>) -> Self {
        self.transposed().rows(columns).transposed()
    }

    pub fn transposed(self) -> Self {
        Self { shape: [self.shape[1], self.shape[0]], strides: [self.strides[1], self.strides[0]], ..self }
    }

    /// With its last row first.
    pub fn reversed(self) -> Self {
        let last = self.rows(self.shape[0].saturating_sub(1)..self.shape[0]);
        Self { address: last.address, strides: [-self.strides[0], self.strides[1]], ..self }
    }

    /// The transpose, with its rows and its columns reversed. That of a lower triangle is a lower triangle.
    pub fn antitransposed(self) -> Self {
        self.reversed().transposed().reversed()
    }

    /// The same entries, which must be compact and row-major, in rows of this length.
    pub fn reshaped(self, columns: usize) -> Self {
        let len = self.shape[0] * self.shape[1];
        assert!(self.strides == [self.shape[1] as isize, 1] && len.is_multiple_of(columns), "{self:?}");
        Self { shape: [len / columns, columns], strides: [columns as isize, 1], ..self }
    }

    /// As a column.
    pub fn diagonal(self) -> Self {
        Self {
            shape: [self.shape[0].min(self.shape[1]), 1],
            strides: [self.strides[0] + self.strides[1], 1],
            ..self
        }
    }

    /// For cuBLAS and cuSOLVER.
    pub fn matrix(self) -> keopsc_runtime::cuda::Matrix {
        let Self { address, shape, strides, is_single } = self;
        keopsc_runtime::cuda::Matrix { address, shape, strides, is_single }
    }

    /// As a kernel's arguments, with its axes of length 1 broadcast to this shape.
    pub(super) fn arguments(self, shape: [usize; 2]) -> [u64; 4] {
        let stride = |axis: usize| {
            assert!([1, shape[axis]].contains(&self.shape[axis]), "{self:?} does not have shape {shape:?}");
            if self.shape[axis] == 1 { 0 } else { self.strides[axis] as u64 }
        };
        [self.address, stride(0), stride(1), self.is_single.into()]
    }
}
