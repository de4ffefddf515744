//! Cholesky factors by cuSOLVER.

use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::cusolver::sys::{
    cublasFillMode_t as Fill, cudaDataType as Type, cudaStream_t, cusolverDnHandle_t as Handle,
    cusolverDnParams_t as Params,
};

use super::{Matrix, check};
use crate::Error;
use crate::cuda::{Buffer, Gpu};
use crate::library::functions;

// The generic interface has sizes of 64 bits.
functions!(Api -> u32 {
    fn cusolverDnCreate(handle: *mut Handle);
    fn cusolverDnDestroy(handle: Handle);
    fn cusolverDnCreateParams(params: *mut Params);
    fn cusolverDnDestroyParams(params: Params);
    fn cusolverDnSetStream(handle: Handle, stream: cudaStream_t);
    fn cusolverDnXpotrf_bufferSize(
        handle: Handle, params: Params, fill: Fill, n: i64, stored: Type, a: u64, lda: i64, computed: Type,
        device_bytes: *mut usize, host_bytes: *mut usize,
    );
    fn cusolverDnXpotrf(
        handle: Handle, params: Params, fill: Fill, n: i64, stored: Type, a: u64, lda: i64, computed: Type,
        on_device: u64, device_bytes: usize, on_host: *mut c_void, host_bytes: usize, info: u64,
    );
});

const LOWER: Fill = Fill::CUBLAS_FILL_MODE_LOWER;
/// The start of the workspace takes the outcome, and the rest stays aligned.
const INFO_BYTES: usize = 256;

/// A handle of cuSOLVER, whose work goes in order with the GPU's other work.
#[derive(Debug)]
pub struct Cusolver {
    gpu: Arc<Gpu>,
    api: Api,
    handles: Mutex<(Handle, Params)>,
}

// SAFETY: the handles are not tied to a thread, and the lock keeps them to one at a time.
unsafe impl Send for Cusolver {}
// SAFETY: as above.
unsafe impl Sync for Cusolver {}

fn type_of(is_single: bool) -> Type {
    if is_single { Type::CUDA_R_32F } else { Type::CUDA_R_64F }
}

impl Cusolver {
    /// Gives `None` if it is not installed. `KEOPSC_CUSOLVER` may name the library, or be 0.
    pub fn open(gpu: &Arc<Gpu>) -> Result<Option<Self>, Error> {
        let Some(library) = super::open("cusolver", "KEOPSC_CUSOLVER", [12, 11])? else { return Ok(None) };
        // SAFETY: the signatures are those of `cusolverDn.h`, and the library is never closed.
        let api =
            unsafe { Api::find(library) }.map_err(|reason| Error::Library { name: "cusolver", reason })?;
        let (_current, mut handle, mut params) = (gpu.enter()?, ptr::null_mut(), ptr::null_mut());
        // SAFETY: the pointers are to locals, and a handle that is destroyed is not used again.
        unsafe {
            check("cusolverDnCreate", api.cusolverDnCreate(&mut handle))?;
            check("cusolverDnCreateParams", api.cusolverDnCreateParams(&mut params))
                .inspect_err(|_| _ = api.cusolverDnDestroy(handle))?;
        }
        Ok(Some(Self { gpu: Arc::clone(gpu), api, handles: Mutex::new((handle, params)) }))
    }

    /// The bytes that a factor of this many rows takes, on the GPU and on the host.
    pub fn potrf_bytes(&self, size: usize, is_single: bool) -> Result<[usize; 2], Error> {
        let (_current, handles) = (self.gpu.enter()?, crate::lock(&self.handles));
        let (n, kind, mut on_gpu, mut on_host) = (size as i64, type_of(is_single), 0, 0);
        // SAFETY: the handles are live, the matrix is not read, and the pointers are to locals.
        check("cusolverDnXpotrf_bufferSize", unsafe {
            self.api.cusolverDnXpotrf_bufferSize(
                handles.0,
                handles.1,
                LOWER,
                n,
                kind,
                0,
                n,
                kind,
                &mut on_gpu,
                &mut on_host,
            )
        })?;
        Ok([on_gpu.saturating_add(INFO_BYTES), on_host])
    }

    /// Replaces the lower triangle of a compact, column-major square with its factor, and waits. Says whether it is
    /// positive definite. The workspaces must have the [`Self::potrf_bytes`].
    pub fn potrf(&self, square: Matrix, on_gpu: &Buffer, on_host: &mut [u64]) -> Result<bool, Error> {
        let ([size, columns], kind) = (square.shape, type_of(square.is_single));
        let [device_bytes, host_bytes] = self.potrf_bytes(size, square.is_single)?;
        let has_room = device_bytes <= on_gpu.bytes() && host_bytes <= size_of_val(on_host);
        if !has_room || size != columns || square.strides != [1, size as isize] {
            return Err(Error::InvalidArgument(format!("cannot factor {square:?} in this workspace")));
        }
        let (_current, handles) = (self.gpu.enter()?, crate::lock(&self.handles));
        let (n, info, (handle, params)) = (size as i64, on_gpu.address(), *handles);
        // SAFETY: the handles are live, the matrix is the caller's promise, and the workspaces outlive the wait below.
        let queued = unsafe {
            check("cusolverDnSetStream", self.api.cusolverDnSetStream(handle, self.gpu.stream().cast()))?;
            let (workspace, host) = (info + INFO_BYTES as u64, on_host.as_mut_ptr().cast());
            let (a, bytes) = (square.address, device_bytes - INFO_BYTES);
            self.api.cusolverDnXpotrf(
                handle, params, LOWER, n, kind, a, n, kind, workspace, bytes, host, host_bytes, info,
            )
        };
        self.gpu.wait().and(check("cusolverDnXpotrf", queued))?;
        let mut row = [0_i32];
        on_gpu.download(0, &mut row)?;
        match row[0] {
            ..0 => Err(Error::Library {
                name: "cusolverDnXpotrf",
                reason: format!("it refused argument {}", row[0].unsigned_abs()),
            }),
            row => Ok(row == 0),
        }
    }
}

impl Drop for Cusolver {
    fn drop(&mut self) {
        let (handle, params) = *self.handles.get_mut().unwrap_or_else(PoisonError::into_inner);
        if let Ok(_current) = self.gpu.enter() {
            // SAFETY: `self` owns both, and each of its calls has waited for its work.
            unsafe {
                self.api.cusolverDnDestroyParams(params);
                self.api.cusolverDnDestroy(handle);
            }
        }
    }
}
