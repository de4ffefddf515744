//! Engines.

use std::path::PathBuf;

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
    detached(py, || Ok(keopsc_runtime::cuda::device_count().unwrap_or(0)))
}
