//! Mocks of the routines of cuBLAS and cuSOLVER that keopsc calls, in plain loops on column-major matrices.
//!
//! Each waits for its stream, and touches only the entries that the real one may. Those count as bytes over the bus.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::sync::Mutex;

use super::memory::{cuMemcpyDtoHAsync_v2, cuMemcpyHtoDAsync_v2};
use super::streams::cuStreamSynchronize;
use crate::Handle;

/// Of `trsm`, `syrk` and `potrf`: the calls so far, and the first that gives a wrong result.
static CALLS: Mutex<[(&str, u64, u64); 3]> =
    Mutex::new([("trsm", 0, u64::MAX), ("syrk", 0, u64::MAX), ("potrf", 0, u64::MAX)]);

const INVALID_VALUE: u32 = 7;
const WORKSPACE_BYTES: usize = 512;

/// Gives the calls of a routine so far. After `right` more, its results are off by a part in a hundred.
///
/// # Safety
/// `name` must end in a NUL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stand_in_library_calls(name: *const c_char, right: u64) -> u64 {
    // SAFETY: the caller's promise.
    let (name, mut calls) = (unsafe { CStr::from_ptr(name) }, CALLS.lock().unwrap());
    let Some(entry) = calls.iter_mut().find(|entry| entry.0.as_bytes() == name.to_bytes()) else {
        return u64::MAX;
    };
    entry.2 = entry.1.saturating_add(right);
    entry.1
}

/// Counts a call, and gives the factor on its result.
fn count(routine: usize) -> f64 {
    let entry = &mut CALLS.lock().unwrap()[routine];
    entry.1 += 1;
    if entry.1 > entry.2 { 1.01 } else { 1.0 }
}

fn status(code: u32) -> Result<(), u32> {
    if code == 0 { Ok(()) } else { Err(code) }
}

#[derive(Clone, Copy)]
struct Matrix {
    address: u64,
    shape: [usize; 2],
    leading: usize,
    bytes: usize,
    /// 0 for the lower triangle, 1 for the upper, and 2 for all.
    fill: c_int,
    stream: Handle,
}

impl Matrix {
    fn rows_of(self, column: usize) -> Range<usize> {
        [column..self.shape[0], 0..column + 1, 0..self.shape[0]][self.fill as usize].clone()
    }

    fn start_of(self, column: usize) -> u64 {
        self.address + ((column * self.leading + self.rows_of(column).start) * self.bytes) as u64
    }

    /// By columns, with zeros outside its triangle.
    fn read(self) -> Result<Vec<Vec<f64>>, u32> {
        status(if self.leading < self.shape[0].max(1) { INVALID_VALUE } else { 0 })?;
        let column = |column| {
            let (rows, mut values) = (self.rows_of(column), vec![0.0; self.shape[0]]);
            let mut bytes = vec![0; rows.len() * self.bytes];
            // SAFETY: the buffer has that length, and a copy to pageable memory ends before the call returns.
            status(unsafe {
                cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr(), self.start_of(column), bytes.len(), self.stream)
            })?;
            for (value, bytes) in values[rows].iter_mut().zip(bytes.chunks(self.bytes)) {
                *value = bytes.try_into().map_or_else(
                    |_| f32::from_ne_bytes(bytes.try_into().unwrap()).into(),
                    f64::from_ne_bytes,
                );
            }
            Ok(values)
        };
        (0..self.shape[1]).map(column).collect()
    }

    fn write(self, entry: impl Fn(usize, usize) -> f64) -> Result<(), u32> {
        for column in 0..self.shape[1] {
            let mut bytes = Vec::new();
            for value in self.rows_of(column).map(|row| entry(row, column)) {
                if self.bytes == 4 {
                    bytes.extend((value as f32).to_ne_bytes())
                } else {
                    bytes.extend(value.to_ne_bytes())
                }
            }
            // SAFETY: the buffer has that length, and is read before the call returns.
            status(unsafe {
                cuMemcpyHtoDAsync_v2(self.start_of(column), bytes.as_ptr(), bytes.len(), self.stream)
            })?;
        }
        // SAFETY: the driver checks the handle.
        status(unsafe { cuStreamSynchronize(self.stream) })
    }
}

/// Solves op(A)·X = alpha·B, or X·op(A) = alpha·B.
fn trsm([a, b]: [Matrix; 2], is_right: bool, transposes: bool, alpha: f64) -> Result<(), u32> {
    let (triangle, sides, size, factor) = (a.read()?, b.read()?, a.shape[0], alpha * count(0));
    // From the right it is op(A)ᵀ·Xᵀ = Bᵀ.
    let transposes = transposes != is_right;
    let entry = |i: usize, k: usize| if transposes { triangle[i][k] } else { triangle[k][i] };
    let order: Vec<_> =
        if (a.fill == 0) != transposes { (0..size).collect() } else { (0..size).rev().collect() };
    let solve = |side: usize| {
        let mut x = vec![0.0; size];
        for (done, &i) in order.iter().enumerate() {
            let known: f64 = order[..done].iter().map(|&k| entry(i, k) * x[k]).sum();
            x[i] = (if is_right { sides[i][side] } else { sides[side][i] } - known) / entry(i, i);
        }
        x
    };
    let solved: Vec<_> = (0..b.shape[usize::from(!is_right)]).map(solve).collect();
    b.write(|row, column| factor * if is_right { solved[row][column] } else { solved[column][row] })
}

/// C = alpha·op(A)·op(A)ᵀ + beta·C.
fn syrk([a, c]: [Matrix; 2], transposes: bool, [alpha, beta]: [f64; 2]) -> Result<(), u32> {
    let (columns, old, factor) = (a.read()?, c.read()?, alpha * count(1));
    let dot = |i: usize, j: usize| match transposes {
        true => columns[i].iter().zip(&columns[j]).map(|(a, b)| a * b).sum::<f64>(),
        false => columns.iter().map(|column| column[i] * column[j]).sum(),
    };
    c.write(|row, column| factor * dot(row, column) + beta * old[column][row])
}

/// Of a lower triangle. It gives the row, from 1, whose pivot is not positive, or else 0.
fn potrf(a: Matrix) -> Result<i32, u32> {
    let (mut columns, factor) = (a.read()?, count(2));
    for own in 0..columns.len() {
        let (done, rest) = columns.split_at_mut(own);
        for earlier in done {
            rest[0][own..]
                .iter_mut()
                .zip(&earlier[own..])
                .for_each(|(entry, other)| *entry -= other * earlier[own]);
        }
        let root = rest[0][own].sqrt();
        if !root.is_normal() {
            return Ok(own as i32 + 1);
        }
        rest[0].iter_mut().for_each(|entry| *entry /= root);
    }
    a.write(|row, column| factor * columns[column][row]).map(|()| 0)
}

/// Exports functions that return 0 or a status. A library's handle points to its stream.
macro_rules! routines {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        /// # Safety
        /// Pointers must be as NVIDIA documents them for the function of this name.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
            // SAFETY: the caller's promise.
            let run = || -> Result<(), u32> { unsafe { $body } };
            run().err().unwrap_or(0)
        }
    )*};
}

macro_rules! handles {
    ($($create:ident, $destroy:ident $(, $set_stream:ident)?;)*) => {$(routines! {
        fn $create(handle: *mut *mut Handle) {
            handle.write(Box::into_raw(Box::new(0)));
            Ok(())
        }

        fn $destroy(handle: *mut Handle) {
            drop(Box::from_raw(handle));
            Ok(())
        }

        $(fn $set_stream(handle: *mut Handle, stream: Handle) {
            handle.write(stream);
            Ok(())
        })?
    })*};
}

handles! {
    cublasCreate_v2, cublasDestroy_v2, cublasSetStream_v2;
    cusolverDnCreate, cusolverDnDestroy, cusolverDnSetStream;
    cusolverDnCreateParams, cusolverDnDestroyParams;
}

macro_rules! in_each_type {
    ($($real:ty: $trsm:ident, $syrk:ident;)*) => {$(routines! {
        fn $trsm(
            handle: *const Handle, side: c_int, fill: c_int, operation: c_int, diagonal: c_int, m: c_int, n: c_int,
            alpha: *const $real, a: u64, lda: c_int, b: u64, ldb: c_int,
        ) {
            status(if diagonal == 0 { 0 } else { INVALID_VALUE })?;
            let (shape, bytes, stream) = ([m as usize, n as usize], size_of::<$real>(), *handle);
            let a = Matrix { address: a, shape: [shape[side as usize]; 2], leading: lda as usize, bytes, fill, stream };
            trsm([a, Matrix { address: b, shape, leading: ldb as usize, fill: 2, ..a }], side == 1, operation != 0, (*alpha).into())
        }

        fn $syrk(
            handle: *const Handle, fill: c_int, operation: c_int, n: c_int, k: c_int,
            alpha: *const $real, a: u64, lda: c_int, beta: *const $real, c: u64, ldc: c_int,
        ) {
            let (shape, bytes, stream) = (if operation == 0 { [n, k] } else { [k, n] }, size_of::<$real>(), *handle);
            let c = Matrix { address: c, shape: [n as usize; 2], leading: ldc as usize, bytes, fill, stream };
            let a = Matrix { address: a, shape: shape.map(|len| len as usize), leading: lda as usize, fill: 2, ..c };
            syrk([a, c], operation != 0, [(*alpha).into(), (*beta).into()])
        }
    })*};
}

in_each_type! {
    f32: cublasStrsm_v2, cublasSsyrk_v2;
    f64: cublasDtrsm_v2, cublasDsyrk_v2;
}

routines! {
    fn cusolverDnXpotrf_bufferSize(
        _handle: *const Handle, _params: *const Handle, _fill: c_int, _n: i64, _stored: c_int, _a: u64, _lda: i64,
        _computed: c_int, device_bytes: *mut usize, host_bytes: *mut usize,
    ) {
        device_bytes.write(WORKSPACE_BYTES);
        host_bytes.write(WORKSPACE_BYTES);
        Ok(())
    }

    fn cusolverDnXpotrf(
        handle: *const Handle, _params: *const Handle, fill: c_int, n: i64, stored: c_int, a: u64, lda: i64,
        computed: c_int, on_device: u64, device_bytes: usize, on_host: *mut c_void, host_bytes: usize, info: u64,
    ) {
        let is_valid = fill == 0 && stored == computed && device_bytes.min(host_bytes) >= WORKSPACE_BYTES;
        status(if is_valid { 0 } else { INVALID_VALUE })?;
        let (bytes, stream) = (if stored == 0 { 4 } else { 8 }, *handle);
        on_host.cast::<u8>().write_bytes(0, WORKSPACE_BYTES);
        status(cuMemcpyHtoDAsync_v2(on_device, on_host.cast(), WORKSPACE_BYTES, stream))?;
        let row = potrf(Matrix { address: a, shape: [n as usize; 2], leading: lda as usize, bytes, fill, stream })?;
        status(cuMemcpyHtoDAsync_v2(info, row.to_ne_bytes().as_ptr(), size_of::<i32>(), stream))
    }
}
