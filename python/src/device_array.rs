//! Results that stay on a GPU.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use keopsc_runtime::cuda::{Buffer, Gpu};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::array::{Array, Element, empty};
use crate::call::detached;
use crate::cuda_interface::DEFAULT_STREAM;
use crate::dlpack;
use crate::error::{Result, bad_value};

struct Memory {
    buffer: Buffer,
    shape: Vec<i64>,
    element: Element,
    is_shared: AtomicBool,
}

/// A row-major array in a GPU's memory. Other libraries take it over with their `from_dlpack`, without a copy.
#[pyclass(frozen, module = "keopsc")]
pub struct DeviceArray(Arc<Memory>);

impl DeviceArray {
    pub fn new(gpu: &Arc<Gpu>, shape: &[usize], element: Element) -> Result<Self> {
        let bytes = shape.iter().try_fold(element.size(), |bytes, &len| bytes.checked_mul(len));
        let bytes = bytes.ok_or_else(|| bad_value(format!("an output of shape {shape:?} is too large")))?;
        let shape = shape.iter().map(|&len| len as i64).collect();
        Ok(Self(Arc::new(Memory {
            buffer: gpu.alloc(bytes)?,
            shape,
            element,
            is_shared: AtomicBool::new(false),
        })))
    }

    /// Whether another library may use it, on a stream that keopsc does not know.
    pub fn is_shared(&self) -> bool {
        self.0.is_shared.load(Relaxed)
    }

    pub fn capsule<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let Memory { shape, element, .. } = &*self.0;
        let tensor = dlpack::Tensor {
            data: ptr::without_provenance_mut(self.0.buffer.address() as usize),
            device_type: dlpack::CUDA,
            device_id: self.0.buffer.gpu().ordinal() as i32,
            ndim: shape.len() as i32,
            code: if *element == Element::I64 { dlpack::INT } else { dlpack::FLOAT },
            bits: 8 * element.size() as u8,
            lanes: 1,
            shape: shape.as_ptr(),
            strides: ptr::null(),
            byte_offset: 0,
        };
        dlpack::export(py, tensor, Arc::clone(&self.0))
    }
}

#[pymethods]
impl DeviceArray {
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.0.shape)
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        self.0.element.name()
    }

    /// A copy on the host.
    fn numpy<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        let shape: Vec<usize> = self.0.shape.iter().map(|&len| len as usize).collect();
        let copy = empty(py, &shape, self.0.element)?;
        let (array, buffer) = (Array::read("the copy", &copy)?, &self.0.buffer);
        // SAFETY: the array is new, compact and of the buffer's size, and NumPy gives an empty one an address too.
        let bytes = unsafe { std::slice::from_raw_parts_mut(array.address() as *mut u8, buffer.bytes()) };
        detached(py, || Ok(buffer.download(0, bytes)?))?;
        Ok(copy)
    }

    fn __dlpack_device__(&self) -> (i32, usize) {
        (dlpack::CUDA, self.0.buffer.gpu().ordinal())
    }

    /// Makes the consumer's stream wait for the values.
    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<isize>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, usize)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        _ = max_version;
        if copy == Some(true) || dl_device.is_some_and(|device| device != self.__dlpack_device__()) {
            return Err(PyBufferError::new_err("a DeviceArray is only shared in place; `numpy()` copies it"));
        }
        self.0.is_shared.store(true, Relaxed);
        // -1 asks for no order.
        if let Ok(stream) = stream.map_or(Ok(DEFAULT_STREAM), usize::try_from) {
            // SAFETY: DLPack promises a live stream of the array's GPU.
            unsafe { self.0.buffer.gpu().precede(stream) }.map_err(crate::error::Failure::from)?;
        }
        self.capsule(py)
    }

    /// It waits for the values, since some consumers ignore the interface's stream.
    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        self.0.is_shared.store(true, Relaxed);
        detached(py, || Ok(self.0.buffer.gpu().synchronize()?))?;
        let kind = if self.0.element == Element::I64 { 'i' } else { 'f' };
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("shape", self.shape(py)?)?;
        interface.set_item("typestr", format!("<{kind}{}", self.0.element.size()))?;
        interface.set_item("data", (self.0.buffer.address(), false))?;
        Ok(interface)
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        let ordinal = self.0.buffer.gpu().ordinal();
        Ok(format!("DeviceArray(shape={}, dtype={}, device=cuda:{ordinal})", self.shape(py)?, self.dtype()))
    }
}
