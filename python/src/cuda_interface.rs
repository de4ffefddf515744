//! Reads `__cuda_array_interface__`, by which Numba, PyCUDA and others lend their arrays.

use std::sync::Arc;

use keopsc_runtime::cuda::Gpu;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict, PyFloat};

use crate::array::is_numpy;
use crate::device_array::DeviceArray;
use crate::error::{Result, bad_value};

/// `CU_STREAM_LEGACY`.
pub const DEFAULT_STREAM: usize = 1;

pub struct Interface {
    pub gpu: Arc<Gpu>,
    pub address: usize,
    pub is_writable: bool,
    pub shape: Vec<usize>,
    /// In bytes, or `None` for row-major order.
    pub strides: Option<Vec<isize>>,
    /// As in `<f4`.
    pub typestr: String,
    /// Where the work that makes its values may still be queued.
    pub stream: Option<usize>,
}

/// An entry that is absent counts as `None`.
fn entry<'py, T: FromPyObjectOwned<'py>>(name: &str, interface: &Bound<'py, PyDict>, key: &str) -> Result<T> {
    let value = interface.get_item(key)?.unwrap_or_else(|| interface.py().None().into_bound(interface.py()));
    value
        .extract()
        .map_err(|_| bad_value(format!("the `__cuda_array_interface__` of `{name}` has no valid `{key}`")))
}

impl Interface {
    pub fn read(name: &str, object: &Bound<'_, PyAny>) -> Result<Option<Self>> {
        let Some(interface) = object.getattr_opt(intern!(object.py(), "__cuda_array_interface__"))? else {
            return Ok(None);
        };
        let interface =
            &object.py().get_type::<PyDict>().call1((interface,))?.cast_into().map_err(PyErr::from)?;
        if entry::<Option<Py<PyAny>>>(name, interface, "mask")?.is_some() {
            return Err(bad_value(format!("`{name}` is a masked array: fill it, or drop its masked rows")));
        }
        let (address, is_read_only): (usize, bool) = entry(name, interface, "data")?;
        let shape: Vec<usize> = entry(name, interface, "shape")?;
        // An empty array has no address that would tell its GPU.
        let gpu = if shape.contains(&0) { Some(Gpu::open(0)?) } else { Gpu::holding(address as u64)? };
        let stream = match entry(name, interface, "stream")? {
            Some(0) => {
                return Err(bad_value(format!(
                    "`{name}` names the stream 0, and must name 1 or 2 for a default stream"
                )));
            }
            // Only from version 3 on does no stream mean that the values are ready.
            None if entry::<u32>(name, interface, "version")? < 3 => Some(DEFAULT_STREAM),
            stream => stream,
        };
        Ok(Some(Self {
            gpu: gpu.ok_or_else(|| bad_value(format!("`{name}` gives an address that is on no GPU")))?,
            address,
            is_writable: !is_read_only,
            shape,
            strides: entry(name, interface, "strides")?,
            typestr: entry(name, interface, "typestr")?,
            stream,
        }))
    }
}

/// The stream that an array of another library names. Whatever is wrong with the array is said when it is read.
pub fn stream_of(object: &Bound<'_, PyAny>) -> Option<usize> {
    if is_numpy(object)
        || object.is_instance_of::<PyFloat>()
        || object.is_instance_of::<PyCapsule>()
        || object.is_instance_of::<DeviceArray>()
    {
        return None;
    }
    let interface = object.getattr_opt(intern!(object.py(), "__cuda_array_interface__")).ok()??;
    interface.get_item("stream").ok()?.extract().ok().filter(|&stream| stream != 0)
}

/// The GPU of an array that has only this interface, unless it is empty.
#[pyfunction]
pub fn gpu_holding(object: &Bound<'_, PyAny>) -> Option<usize> {
    // The call that follows says what is wrong, with the variable's name.
    let interface = Interface::read("", object).ok()??;
    (!interface.shape.contains(&0)).then(|| interface.gpu.ordinal())
}
