//! Loaded GPU code, and launches of it.

use std::ffi::{CString, c_void};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cudarc::driver::sys::{self, CUresult};

use super::Gpu;
use super::driver::{self, check};
use crate::Error;

const MAX_BLOCKS: usize = i32::MAX as usize;
const MAX_THREADS: usize = 1024;
/// Every driver takes 4,096 bytes of parameters.
const MAX_ARGUMENTS: usize = 4096 / size_of::<u64>();

/// A loaded image. It is unloaded when it and all its functions have been dropped.
#[derive(Clone, Debug)]
pub struct Module(Arc<Loaded>);

#[derive(Debug)]
struct Loaded {
    gpu: Arc<Gpu>,
    handle: sys::CUmodule,
    /// A graph can be replayed at any later time, so its code is never unloaded.
    is_in_graph: AtomicBool,
}

/// A kernel, which keeps its module loaded.
#[derive(Clone, Debug)]
pub struct Function {
    module: Arc<Loaded>,
    handle: sys::CUfunction,
    shared_bytes: u32,
}

// SAFETY: the driver's handles are not tied to a thread, and its calls are thread-safe.
unsafe impl Send for Loaded {}
// SAFETY: as above.
unsafe impl Sync for Loaded {}
// SAFETY: as above.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}

impl Module {
    pub(super) fn new(gpu: &Arc<Gpu>, image: &[u8]) -> Result<Self, Error> {
        let _current = gpu.enter()?;
        // The driver takes no length: a cubin must be aligned, and PTX must end in a NUL.
        let mut padded = vec![0_u64; image.len() / size_of::<u64>() + 1];
        bytemuck::cast_slice_mut(&mut padded)[..image.len()].copy_from_slice(image);
        let mut handle = ptr::null_mut();
        // SAFETY: the pointers are to locals, and the caller has made sure that the image is whole.
        let status = unsafe { gpu.api.cuModuleLoadData(&mut handle, padded.as_ptr().cast()) };
        check_image(gpu, "cuModuleLoadData", status)?;
        Ok(Self(Arc::new(Loaded { gpu: Arc::clone(gpu), handle, is_in_graph: AtomicBool::new(false) })))
    }

    /// The kernel of this name, declared `extern "C"`. An image that lacks it counts as rejected.
    pub fn function(&self, name: &str) -> Result<Function, Error> {
        let gpu = &self.0.gpu;
        let c_name = CString::new(name)
            .map_err(|_| Error::InvalidArgument(format!("{name:?} cannot name a kernel")))?;
        let _current = gpu.enter()?;
        let mut handle = ptr::null_mut();
        // SAFETY: the module is loaded, and the pointers are to locals.
        match unsafe { gpu.api.cuModuleGetFunction(&mut handle, self.0.handle, c_name.as_ptr()) } {
            CUresult::CUDA_ERROR_NOT_FOUND => {
                return Err(rejected(gpu, format!("it has no function `{name}`")));
            }
            // A driver that loads lazily may not have looked at the code before now.
            status => check_image(gpu, "cuModuleGetFunction", status)?,
        }
        Ok(Function { module: Arc::clone(&self.0), handle, shared_bytes: 0 })
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        // Unloading waits, which would end a capture.
        if self.is_in_graph.load(Relaxed) || self.gpu.is_capturing() {
            return;
        }
        // SAFETY: no function of the module is left, and its launches have ended.
        self.gpu.release_when_idle("cuModuleUnload", |api| unsafe { api.cuModuleUnload(self.handle) });
    }
}

impl Function {
    /// Gives each block this much dynamic shared memory.
    pub fn with_shared_bytes(self, bytes: usize) -> Result<Self, Error> {
        let (gpu, attribute) =
            (&self.module.gpu, sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
        if bytes > 0 {
            let _current = gpu.enter()?;
            // SAFETY: the module is loaded.
            check("cuFuncSetAttribute", unsafe {
                gpu.api.cuFuncSetAttribute(self.handle, attribute, bytes as i32)
            })?;
        }
        Ok(Self { shared_bytes: bytes as u32, ..self })
    }

    /// Queues a launch on a one-dimensional grid. With no blocks, nothing is launched.
    ///
    /// The caller must give one argument for each of the kernel's parameters, which are all 8 bytes wide, and must
    /// have sized the buffers for the source that it generated: nothing here can check either.
    pub fn launch(&self, blocks: usize, threads: usize, args: &[u64]) -> Result<(), Error> {
        self.launch_with_struct(blocks, threads, args, &[])
    }

    /// The same for a kernel whose last parameter is a structure of these words.
    pub fn launch_with_struct(
        &self,
        blocks: usize,
        threads: usize,
        args: &[u64],
        words: &[u64],
    ) -> Result<(), Error> {
        check_limits(blocks, threads, args.len() + words.len())?;
        if blocks == 0 {
            return Ok(());
        }
        let gpu = &self.module.gpu;
        let _current = gpu.enter()?;
        let mut pointers = [ptr::null_mut::<c_void>(); MAX_ARGUMENTS];
        pointers
            .iter_mut()
            .zip(args.iter().chain(words.first()))
            .for_each(|(pointer, arg)| *pointer = ptr::from_ref(arg).cast_mut().cast());
        if gpu.is_capturing() {
            self.module.is_in_graph.store(true, Relaxed);
        }
        let (grid, block, shared_bytes) = (blocks as u32, threads as u32, self.shared_bytes);
        let (args, extra) = (pointers.as_mut_ptr(), ptr::null_mut());
        gpu.timing.around(gpu, || {
            // SAFETY: the module is loaded. By the contract above there is a pointer for each parameter, and the
            // driver only reads through them, before it returns.
            check("cuLaunchKernel", unsafe {
                gpu.api.cuLaunchKernel(
                    self.handle,
                    grid,
                    1,
                    1,
                    block,
                    1,
                    1,
                    shared_bytes,
                    gpu.stream(),
                    args,
                    extra,
                )
            })
        })
    }
}

fn check_limits(blocks: usize, threads: usize, arguments: usize) -> Result<(), Error> {
    let excess = if blocks > MAX_BLOCKS {
        format!("{blocks} blocks: the limit is {MAX_BLOCKS}")
    } else if !(1..=MAX_THREADS).contains(&threads) {
        format!("{threads} threads in a block: it takes 1 to {MAX_THREADS}")
    } else if arguments > MAX_ARGUMENTS {
        format!("{arguments} arguments: the limit is {MAX_ARGUMENTS}")
    } else {
        return Ok(());
    };
    Err(Error::InvalidArgument(format!("cannot launch a kernel with {excess}")))
}

fn check_image(gpu: &Gpu, call: &'static str, status: CUresult) -> Result<(), Error> {
    match status {
        CUresult::CUDA_ERROR_INVALID_IMAGE
        | CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU
        | CUresult::CUDA_ERROR_INVALID_PTX
        | CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION
        | CUresult::CUDA_ERROR_JIT_COMPILER_NOT_FOUND
        | CUresult::CUDA_ERROR_JIT_COMPILATION_DISABLED
        | CUresult::CUDA_ERROR_INVALID_SOURCE => Err(rejected(gpu, driver::describe(status))),
        _ => check(call, status),
    }
}

fn rejected(gpu: &Gpu, reason: String) -> Error {
    match driver::driver_version() {
        Ok(driver_version) => Error::RejectedImage { driver_version, arch: gpu.arch(), reason },
        Err(error) => error,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn launches_are_checked_on_both_sides_of_each_limit() {
        assert!(check_limits((1 << 31) - 1, 1024, 512).is_ok());
        assert!(check_limits(0, 1, 0).is_ok());
        for (blocks, threads, arguments) in [(1 << 31, 1, 0), (1, 0, 0), (1, 1025, 0), (1, 1, 513)] {
            assert!(check_limits(blocks, threads, arguments).is_err(), "{blocks}, {threads}, {arguments}");
        }
    }
}
