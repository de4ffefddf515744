//! Engines.

use std::ffi::c_int;
use std::path::PathBuf;
use std::sync::Arc;

use keopsc_runtime::cuda::{self, Gpu};
use pyo3::prelude::*;

use crate::call::detached;
use crate::error::Result;

#[pyclass(frozen, module = "keopsc._native")]
pub struct Engine(pub keopsc::Engine);

#[pymethods]
impl Engine {
    #[new]
    fn new(
        py: Python<'_>,
        device: &str,
        threads: Option<usize>,
        memory: Option<usize>,
        cache_dir: Option<PathBuf>,
    ) -> Result<Self> {
        let mut builder = keopsc::Engine::builder().device(device.parse()?);
        if let Some(threads) = threads {
            builder = builder.threads(threads);
        }
        if let Some(bytes) = memory {
            builder = builder.memory(bytes);
        }
        if let Some(folder) = cache_dir {
            builder = builder.cache_dir(folder);
        }
        detached(py, || builder.build()).map(Self)
    }
}

#[pyfunction]
pub fn gpu_count(py: Python<'_>) -> Result<usize> {
    detached(py, || Ok(cuda::device_count().unwrap_or(0)))
}

/// For threadpoolctl, which finds a library by its symbols.
#[unsafe(no_mangle)]
extern "C" fn keopsc_get_num_threads() -> c_int {
    keopsc::Engine::default_threads() as c_int
}

/// threadpoolctl lifts a limit by setting the number that it got before.
#[unsafe(no_mangle)]
extern "C" fn keopsc_set_num_threads(threads: c_int) {
    keopsc::Engine::limit_threads(None);
    let most = usize::try_from(threads).ok().filter(|&most| most < keopsc::Engine::default_threads());
    keopsc::Engine::limit_threads(most);
}

/// Times keopsc's kernels on a GPU by events, for the benchmarks.
#[pyclass(frozen, module = "keopsc._native")]
pub struct KernelTimer(cuda::KernelTimer, #[expect(dead_code, reason = "it keeps the GPU open")] Arc<Gpu>);

#[pymethods]
impl KernelTimer {
    #[new]
    fn new(ordinal: usize) -> Result<Self> {
        let gpu = Gpu::open(ordinal)?;
        Ok(Self(cuda::KernelTimer::start(&gpu), gpu))
    }

    fn seconds(&self, py: Python<'_>) -> Result<f64> {
        detached(py, || Ok(self.0.elapsed()?.as_secs_f64()))
    }
}
