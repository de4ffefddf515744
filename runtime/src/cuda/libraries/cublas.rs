//! Triangular solves and symmetric updates by cuBLAS.

use std::ffi::c_int;
use std::ptr;
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::cublas::sys::{
    cublasDiagType_t as Diagonal, cublasFillMode_t as Fill, cublasHandle_t as Handle,
    cublasOperation_t as Operation, cublasSideMode_t as Side, cudaStream_t,
};

use super::{Matrix, check, int};
use crate::Error;
use crate::cuda::Gpu;
use crate::library::functions;

functions!(Api -> u32 {
    fn cublasCreate_v2(handle: *mut Handle);
    fn cublasDestroy_v2(handle: Handle);
    fn cublasSetStream_v2(handle: Handle, stream: cudaStream_t);
    fn cublasStrsm_v2(
        handle: Handle, side: Side, fill: Fill, operation: Operation, diagonal: Diagonal, m: c_int, n: c_int,
        alpha: *const f32, a: u64, lda: c_int, b: u64, ldb: c_int,
    );
    fn cublasDtrsm_v2(
        handle: Handle, side: Side, fill: Fill, operation: Operation, diagonal: Diagonal, m: c_int, n: c_int,
        alpha: *const f64, a: u64, lda: c_int, b: u64, ldb: c_int,
    );
    fn cublasSsyrk_v2(
        handle: Handle, fill: Fill, operation: Operation, n: c_int, k: c_int,
        alpha: *const f32, a: u64, lda: c_int, beta: *const f32, c: u64, ldc: c_int,
    );
    fn cublasDsyrk_v2(
        handle: Handle, fill: Fill, operation: Operation, n: c_int, k: c_int,
        alpha: *const f64, a: u64, lda: c_int, beta: *const f64, c: u64, ldc: c_int,
    );
});

/// A handle of cuBLAS, whose work goes in order with the GPU's other work.
#[derive(Debug)]
pub struct Cublas {
    gpu: Arc<Gpu>,
    api: Api,
    handle: Mutex<Handle>,
}

// SAFETY: a handle is not tied to a thread, and the lock keeps it to one at a time.
unsafe impl Send for Cublas {}
// SAFETY: as above.
unsafe impl Sync for Cublas {}

/// The triangle of a column-major matrix that holds the lower one of it, or of its transpose.
fn fill(is_transposed: bool) -> Fill {
    if is_transposed { Fill::CUBLAS_FILL_MODE_UPPER } else { Fill::CUBLAS_FILL_MODE_LOWER }
}

fn operation(transposes: bool) -> Operation {
    if transposes { Operation::CUBLAS_OP_T } else { Operation::CUBLAS_OP_N }
}

fn check_shapes(square: Matrix, other: Matrix) -> Result<(), Error> {
    if square.shape == [other.shape[0]; 2] && square.is_single == other.is_single {
        return Ok(());
    }
    Err(Error::InvalidArgument(format!("{square:?} does not go with {other:?}")))
}

impl Cublas {
    /// Gives `None` if it is not installed. `KEOPSC_CUBLAS` may name the library, or be 0.
    pub fn open(gpu: &Arc<Gpu>) -> Result<Option<Self>, Error> {
        let Some(library) = super::open("cublas", "KEOPSC_CUBLAS", [13, 12])? else { return Ok(None) };
        // SAFETY: the signatures are those of `cublas_api.h`, and the library is never closed.
        let api =
            unsafe { Api::find(library) }.map_err(|reason| Error::Library { name: "cublas", reason })?;
        let (_current, mut handle) = (gpu.enter()?, ptr::null_mut());
        // SAFETY: the pointer is to a local.
        check("cublasCreate", unsafe { api.cublasCreate_v2(&mut handle) })?;
        Ok(Some(Self { gpu: Arc::clone(gpu), api, handle: Mutex::new(handle) }))
    }

    fn call(&self, name: &'static str, call: impl FnOnce(&Api, Handle) -> u32) -> Result<(), Error> {
        let (_current, handle) = (self.gpu.enter()?, crate::lock(&self.handle));
        // SAFETY: both handles are live.
        check("cublasSetStream", unsafe { self.api.cublasSetStream_v2(*handle, self.gpu.stream().cast()) })?;
        check(name, call(&self.api, *handle))
    }

    /// Queues the replacement of x with L⁻¹·x, or with L⁻ᵀ·x.
    pub fn trsm(&self, lower: Matrix, transposes: bool, x: Matrix) -> Result<(), Error> {
        check_shapes(lower, x)?;
        let ((lda, is_upper), (ldb, is_right)) = (lower.column_major()?, x.column_major()?);
        // Memory that holds xᵀ is solved from the right, by the transpose.
        let side = if is_right { Side::CUBLAS_SIDE_RIGHT } else { Side::CUBLAS_SIDE_LEFT };
        let (m, n) = (int(x.shape[usize::from(is_right)])?, int(x.shape[usize::from(!is_right)])?);
        let (fill, operation) = (fill(is_upper), operation(transposes ^ is_upper ^ is_right));
        let (diagonal, a, b) = (Diagonal::CUBLAS_DIAG_NON_UNIT, lower.address, x.address);
        // SAFETY: the matrices are the caller's promise, and the factor is read before the call returns.
        self.call("cublasTrsm", |api, handle| unsafe {
            match x.is_single {
                true => {
                    api.cublasStrsm_v2(handle, side, fill, operation, diagonal, m, n, &1.0, a, lda, b, ldb)
                }
                false => {
                    api.cublasDtrsm_v2(handle, side, fill, operation, diagonal, m, n, &1.0, a, lda, b, ldb)
                }
            }
        })
    }

    /// Queues the addition of sign·x·xᵀ to a lower triangle.
    pub fn syrk(&self, lower: Matrix, sign: f32, x: Matrix) -> Result<(), Error> {
        check_shapes(lower, x)?;
        let ((ldc, is_upper), (lda, transposes)) = (lower.column_major()?, x.column_major()?);
        let (fill, operation, n, k) =
            (fill(is_upper), operation(transposes), int(x.shape[0])?, int(x.shape[1])?);
        let (a, c) = (x.address, lower.address);
        // SAFETY: as above.
        self.call("cublasSyrk", |api, handle| unsafe {
            match x.is_single {
                true => api.cublasSsyrk_v2(handle, fill, operation, n, k, &sign, a, lda, &1.0, c, ldc),
                false => {
                    api.cublasDsyrk_v2(handle, fill, operation, n, k, &sign.into(), a, lda, &1.0, c, ldc)
                }
            }
        })
    }
}

impl Drop for Cublas {
    fn drop(&mut self) {
        let handle = *self.handle.get_mut().unwrap_or_else(PoisonError::into_inner);
        if let Ok(_current) = self.gpu.enter() {
            // SAFETY: `self` owns the handle. The call waits for the work that uses it.
            unsafe { self.api.cublasDestroy_v2(handle) };
        }
    }
}
