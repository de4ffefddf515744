//! Python's arrays, read and written in place.

use std::ffi::{c_char, c_int, c_void};
use std::ops::Range;
use std::sync::Arc;
use std::{ptr, slice};

use keopsc::ndarray::{
    ArrayBase, ArrayView, ArrayViewD, ArrayViewMutD, Axis, Dimension, IxDyn, RawData, ShapeBuilder,
    StrideShape,
};
use keopsc::{Destination, Dtype, Float, Output};
use keopsc_runtime::cuda::{Buffer, Gpu};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCapsule, PyDict, PyTuple};
use pyo3::{ffi, intern};
use smallvec::SmallVec;

use crate::device_array::DeviceArray;
use crate::error::{Failure, Result, bad_value};
use crate::{cuda_interface, dlpack};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    F16,
    F32,
    F64,
    I64,
    I32,
    I16,
    I8,
    U64,
    U32,
    U16,
    U8,
    Bool,
}

impl Element {
    pub fn of<T: Float>() -> Self {
        if T::DTYPE == Dtype::F32 { Self::F32 } else { Self::F64 }
    }

    const ALL: [(Self, &str); 12] = [
        (Self::F16, "float16"),
        (Self::F32, "float32"),
        (Self::F64, "float64"),
        (Self::I64, "int64"),
        (Self::I32, "int32"),
        (Self::I16, "int16"),
        (Self::I8, "int8"),
        (Self::U64, "uint64"),
        (Self::U32, "uint32"),
        (Self::U16, "uint16"),
        (Self::U8, "uint8"),
        (Self::Bool, "bool"),
    ];

    pub fn name(self) -> &'static str {
        Self::ALL[self as usize].1
    }

    pub fn size(self) -> usize {
        [2, 4, 8, 8, 4, 2, 1, 8, 4, 2, 1, 1][self as usize]
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::F32 | Self::F64)
    }

    fn named(variable: &str, family: &str, bits: usize) -> Result<Self> {
        let found = Self::ALL
            .into_iter()
            .find(|(element, name)| 8 * element.size() == bits && name.starts_with(family));
        found.map(|found| found.0).ok_or_else(|| match family {
            "object" => not_floats(variable, family),
            _ => not_floats(variable, &format!("{family}{bits}")),
        })
    }
}

pub fn bad_type(message: String) -> Failure {
    Failure(PyTypeError::new_err(message))
}

pub fn not_floats(variable: &str, dtype: &str) -> Failure {
    bad_type(format!("`{variable}` has dtype {dtype}, and must have float32 or float64"))
}

struct Numpy {
    ndarray: Py<PyAny>,
    generic: Py<PyAny>,
    empty: Py<PyAny>,
    dtypes: Vec<Py<PyAny>>,
}

fn numpy(py: Python<'_>) -> PyResult<&Numpy> {
    static NUMPY: PyOnceLock<Numpy> = PyOnceLock::new();
    NUMPY.get_or_try_init(py, || {
        let module = py.import("numpy")?;
        let get = |name| module.getattr(name).map(Bound::unbind);
        let dtypes =
            Element::ALL.iter().map(|(_, name)| module.call_method1("dtype", (name,)).map(Bound::unbind));
        Ok(Numpy {
            ndarray: get("ndarray")?,
            generic: get("generic")?,
            empty: get("empty")?,
            dtypes: dtypes.collect::<PyResult<_>>()?,
        })
    })
}

pub fn is_numpy(object: &Bound<'_, PyAny>) -> bool {
    numpy(object.py()).is_ok_and(|numpy| object.is_exact_instance(numpy.ndarray.bind(object.py())))
}

pub fn is_numpy_scalar(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    object.get_type().is_subclass(numpy(object.py())?.generic.bind(object.py()))
}

/// A new NumPy array.
pub fn empty<'py>(py: Python<'py>, shape: &[usize], element: Element) -> PyResult<Bound<'py, PyAny>> {
    let numpy = numpy(py)?;
    numpy.empty.bind(py).call1((PyTuple::new(py, shape)?, &numpy.dtypes[element as usize]))
}

/// A NumPy array with these values.
pub fn to_numpy<'py, T: Float, D: Dimension>(
    py: Python<'py>,
    values: ArrayView<'_, T, D>,
) -> Result<Bound<'py, PyAny>> {
    let copy = empty(py, values.shape(), Element::of::<T>())?;
    Array::read("the copy", &copy)?.view_mut::<T>().assign(&values);
    Ok(copy)
}

pub fn outputs_to_numpy<T: Float>(py: Python<'_>, outputs: Vec<Output<T>>) -> Result<Vec<Bound<'_, PyAny>>> {
    let copy = |output| match output {
        Output::Indices(indices) => {
            let copy = empty(py, indices.shape(), Element::I64)?;
            Array::read("the copy", &copy)?.view_mut::<i64>().assign(&indices);
            Ok(copy)
        }
        values => to_numpy(py, values.into_values().expect("it holds values").view()),
    };
    outputs.into_iter().map(copy).collect()
}

/// What `__array_struct__` points to. It is the same in every version of NumPy.
#[repr(C)]
struct Interface {
    two: c_int,
    ndim: c_int,
    kind: c_char,
    size: c_int,
    flags: c_int,
    shape: *const isize,
    strides: *const isize,
    data: *mut c_void,
}

const ALIGNED_AND_NOT_SWAPPED: c_int = 0x300;
const WRITEABLE: c_int = 0x400;

/// Memory that Python owns.
pub struct Array {
    address: usize,
    pub shape: SmallVec<[usize; 4]>,
    /// In elements.
    pub strides: SmallVec<[isize; 4]>,
    pub element: Element,
    is_writable: bool,
    pub buffer: Option<Buffer>,
    /// Whether its owner reads, writes and frees it in the order of the stream that the call goes to.
    pub is_in_stream: bool,
    /// Whether it is a `DeviceArray`. The call's stream must then take turns with keopsc's own.
    pub is_own: bool,
    _owner: Py<PyAny>,
}

/// # Safety
/// `first` must point to `len` entries, unless `len` is not positive.
pub unsafe fn entries<'a, E>(first: *const E, len: impl TryInto<usize>) -> &'a [E] {
    let len = len.try_into().unwrap_or(0);
    // SAFETY: the caller's promise.
    if len > 0 { unsafe { slice::from_raw_parts(first, len) } } else { &[] }
}

pub fn compact_strides(shape: &[usize]) -> SmallVec<[isize; 4]> {
    (1..=shape.len()).map(|axis| shape[axis..].iter().product::<usize>() as isize).collect()
}

impl Array {
    /// Takes a NumPy array, a DLPack capsule, anything that makes one, or anything with CUDA's array interface.
    pub fn read(name: &str, object: &Bound<'_, PyAny>) -> Result<Self> {
        Self::read_for(name, object, None)
    }

    /// The same for a call that goes to another library's stream, to which any capsule belongs.
    pub fn read_for(name: &str, object: &Bound<'_, PyAny>, stream: Option<usize>) -> Result<Self> {
        let py = object.py();
        if object.is_instance(numpy(py)?.ndarray.bind(py))? {
            Self::from_numpy(name, object)
        } else if object.is_instance_of::<PyCapsule>() {
            Ok(Self { is_in_stream: stream.is_some(), ..Self::from_capsule(name, object)? })
        } else if let Ok(own) = object.cast::<DeviceArray>() {
            let is_in_stream = !own.get().is_shared();
            Ok(Self { is_in_stream, is_own: true, ..Self::from_capsule(name, &own.get().capsule(py)?)? })
        } else if object.hasattr(intern!(py, "__dlpack__"))?
            && (stream.is_none() || cuda_interface::stream_of(object) != stream)
        {
            Self::from_producer(name, object)
        } else if let Some(interface) = cuda_interface::Interface::read(name, object)? {
            Self::from_cuda_interface(name, object, interface, stream)
        } else {
            Err(bad_type(format!("`{name}` must be an array, not a {}", object.get_type().name()?)))
        }
    }

    fn from_numpy(name: &str, object: &Bound<'_, PyAny>) -> Result<Self> {
        if !object.is_exact_instance(numpy(object.py())?.ndarray.bind(object.py()))
            && object.hasattr("mask")?
        {
            return Err(bad_type(format!("`{name}` is a masked array: fill it, or drop its masked rows")));
        }
        let capsule = object.getattr(intern!(object.py(), "__array_struct__"))?;
        // SAFETY: the GIL is held, and the call checks its argument.
        let interface =
            unsafe { ffi::PyCapsule_GetPointer(capsule.as_ptr(), ptr::null()) }.cast::<Interface>();
        // SAFETY: NumPy's capsule holds this structure, and a reference to the array.
        let interface = unsafe { interface.as_ref() }.ok_or_else(|| PyErr::fetch(object.py()))?;
        let element = match interface.kind as u8 {
            b'f' => Element::named(name, "float", 8 * interface.size as usize),
            b'i' => Element::named(name, "int", 8 * interface.size as usize),
            b'u' => Element::named(name, "uint", 8 * interface.size as usize),
            b'b' => Ok(Element::Bool),
            _ => Err(not_floats(name, &object.getattr("dtype")?.to_string())),
        }?;
        // SAFETY: both have an entry for each axis.
        let (shape, strides) =
            unsafe { (entries(interface.shape, interface.ndim), entries(interface.strides, interface.ndim)) };
        if interface.flags & ALIGNED_AND_NOT_SWAPPED != ALIGNED_AND_NOT_SWAPPED {
            let copy = object.call_method1("astype", (element.name(),))?;
            return Ok(Self { is_writable: false, ..Self::from_numpy(name, &copy)? });
        }
        Ok(Self {
            address: interface.data.expose_provenance(),
            shape: shape.iter().map(|&len| len as usize).collect(),
            strides: strides.iter().map(|stride| stride / element.size() as isize).collect(),
            element,
            is_writable: interface.flags & WRITEABLE != 0,
            buffer: None,
            is_in_stream: false,
            is_own: false,
            _owner: capsule.unbind(),
        })
    }

    fn from_producer(name: &str, object: &Bound<'_, PyAny>) -> Result<Self> {
        let (device_type, ordinal): (i32, usize) = object.call_method0("__dlpack_device__")?.extract()?;
        let options = PyDict::new(object.py());
        let gpu = matches!(device_type, dlpack::CUDA | dlpack::CUDA_MANAGED)
            .then(|| Gpu::open(ordinal))
            .transpose()?;
        if let Some(gpu) = &gpu {
            // The producer makes our stream wait for its own.
            options.set_item("stream", gpu.stream_handle())?;
        }
        options.set_item("max_version", (1, 0))?;
        let capsule = object.call_method("__dlpack__", (), Some(&options)).or_else(|error| {
            if !error.is_instance_of::<PyTypeError>(object.py()) {
                return Err(error);
            }
            options.del_item("max_version")?;
            object.call_method("__dlpack__", (), Some(&options))
        })?;
        Self::from_capsule(name, &capsule)
    }

    fn from_capsule(name: &str, capsule: &Bound<'_, PyAny>) -> Result<Self> {
        let (tensor, is_writable) =
            dlpack::borrow(capsule).filter(|(tensor, _)| tensor.lanes == 1).ok_or_else(|| {
                bad_type(format!("`{name}` gives no DLPack tensor of a known kind, or one that is used up"))
            })?;
        let families = ["int", "uint", "float", "object", "bfloat", "complex", "bool"];
        let element = Element::named(
            name,
            families.get(usize::from(tensor.code)).unwrap_or(&"float"),
            tensor.bits.into(),
        )?;
        // SAFETY: DLPack gives a length for each axis.
        let shape: SmallVec<_> =
            unsafe { entries(tensor.shape, tensor.ndim) }.iter().map(|&len| len as usize).collect();
        let strides = match tensor.strides.is_null() {
            true => compact_strides(&shape),
            // SAFETY: and a stride, if any.
            false => unsafe { entries(tensor.strides, tensor.ndim) }
                .iter()
                .map(|&stride| stride as isize)
                .collect(),
        };
        let address = tensor.data.expose_provenance() + tensor.byte_offset as usize;
        let array = Self {
            address,
            shape,
            strides,
            element,
            is_writable,
            buffer: None,
            is_in_stream: false,
            is_own: false,
            _owner: capsule.clone().unbind(),
        };
        array.check_address(name, tensor.data.is_null())?;
        match tensor.device_type {
            dlpack::CPU | dlpack::CUDA_HOST => Ok(array),
            dlpack::CUDA | dlpack::CUDA_MANAGED => array.on_gpu(name, &Gpu::open(tensor.device_id as usize)?),
            other => Err(bad_value(format!(
                "`{name}` is on a device of DLPack type {other}, and not on a CPU or a CUDA GPU"
            ))),
        }
    }

    fn from_cuda_interface(
        name: &str,
        object: &Bound<'_, PyAny>,
        interface: cuda_interface::Interface,
        call_stream: Option<usize>,
    ) -> Result<Self> {
        let cuda_interface::Interface { gpu, address, is_writable, shape, strides, typestr, stream } =
            interface;
        let dtype = object.py().import("numpy")?.call_method1("dtype", (typestr,))?;
        let known = Element::ALL.into_iter().map(|own| own.0);
        let element = (known.zip(&numpy(object.py())?.dtypes))
            .find_map(|(element, known)| dtype.eq(known).is_ok_and(|is_equal| is_equal).then_some(element))
            .ok_or_else(|| not_floats(name, &dtype.to_string()))?;
        let size = element.size() as isize;
        let strides = match strides {
            None => compact_strides(&shape),
            Some(bytes) if bytes.len() == shape.len() && bytes.iter().all(|stride| stride % size == 0) => {
                bytes.iter().map(|stride| stride / size).collect()
            }
            Some(_) => {
                return Err(bad_value(format!(
                    "`{name}` does not have a stride of whole elements for each axis"
                )));
            }
        };
        if let Some(stream) = stream.filter(|_| stream != call_stream) {
            // SAFETY: the interface promises a live stream of the array's GPU.
            unsafe { gpu.follow(stream) }?;
        }
        let (shape, _owner) = (shape.into(), object.clone().unbind());
        let array = Self {
            address,
            shape,
            strides,
            element,
            is_writable,
            buffer: None,
            is_in_stream: stream.is_some() && stream == call_stream,
            is_own: false,
            _owner,
        };
        array.check_address(name, address == 0)?;
        array.on_gpu(name, &gpu)
    }

    fn check_address(&self, name: &str, is_null: bool) -> Result<()> {
        if !self.shape.contains(&0) && (is_null || !self.address.is_multiple_of(self.element.size())) {
            return Err(bad_value(format!("`{name}` has no memory, or misaligned memory")));
        }
        Ok(())
    }

    fn on_gpu(mut self, name: &str, gpu: &Arc<Gpu>) -> Result<Self> {
        if self.extent().start < self.address {
            return Err(bad_value(format!(
                "`{name}` is on a GPU and has a negative stride, which is not supported"
            )));
        }
        // SAFETY: the owner keeps the memory, and a call waits for its run unless the array `is_in_stream`.
        self.buffer = Some(unsafe { Buffer::borrowed(gpu, self.address as u64, self.extent().len()) });
        self.strides.iter_mut().for_each(|stride| *stride = (*stride).max(0));
        Ok(self)
    }

    /// A copy on the host of an array on a GPU, with the same strides.
    pub fn downloaded(self, py: Python<'_>) -> Result<Self> {
        let Some(buffer) = &self.buffer else { return Ok(self) };
        let mut copy =
            Self::read("the copy", &empty(py, &[buffer.bytes().next_multiple_of(8)], Element::U8)?)?;
        buffer.download(0, &mut copy.view_mut::<u8>().into_slice().expect("it is new")[..buffer.bytes()])?;
        Ok(Self { shape: self.shape, strides: self.strides, element: self.element, ..copy })
    }

    pub fn address(&self) -> usize {
        self.address
    }

    pub fn gpu(&self) -> Option<&Arc<Gpu>> {
        self.buffer.as_ref().map(Buffer::gpu)
    }

    fn place(&self) -> Option<usize> {
        self.gpu().map(|gpu| gpu.ordinal())
    }

    /// The addresses from its lowest byte to its highest.
    fn extent(&self) -> Range<usize> {
        if self.shape.contains(&0) {
            return self.address..self.address;
        }
        let size = self.element.size();
        let reaches = self
            .shape
            .iter()
            .zip(&self.strides)
            .map(|(&len, stride)| (len as isize - 1).wrapping_mul(*stride).wrapping_mul(size as isize));
        reaches.fold(self.address..self.address + size, |Range { start, end }, reach| {
            start.wrapping_add_signed(reach.min(0))..end.wrapping_add_signed(reach.max(0))
        })
    }

    pub fn may_overlap(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.extent(), other.extent());
        self.place() == other.place() && ours.start.max(theirs.start) < ours.end.min(theirs.end)
    }

    /// The lowest element, and the steps that reach the others from there.
    fn layout<E>(&self) -> (*mut E, StrideShape<IxDyn>) {
        assert!(self.buffer.is_none() && size_of::<E>() == self.element.size());
        if self.shape.contains(&0) {
            return (ptr::dangling_mut(), IxDyn(&self.shape).into());
        }
        let steps: SmallVec<[usize; 4]> = self.strides.iter().map(|stride| stride.unsigned_abs()).collect();
        (ptr::with_exposed_provenance_mut(self.extent().start), IxDyn(&self.shape).strides(IxDyn(&steps)))
    }

    fn oriented<S: RawData>(&self, mut view: ArrayBase<S, IxDyn>) -> ArrayBase<S, IxDyn> {
        (0..view.ndim()).filter(|&axis| self.strides[axis] < 0).for_each(|axis| view.invert_axis(Axis(axis)));
        view
    }

    /// The elements of an array on the host. `E` must be a type of numbers.
    pub fn view<E>(&self) -> ArrayViewD<'_, E> {
        let (first, shape) = self.layout::<E>();
        // SAFETY: the owner keeps the memory, and any bits make a number. If Python writes meanwhile, the crate's
        // atomic reads see old or new values.
        self.oriented(unsafe { ArrayViewD::from_shape_ptr(shape, first) })
    }

    pub fn view_mut<E>(&mut self) -> ArrayViewMutD<'_, E> {
        let (first, shape) = self.layout::<E>();
        // SAFETY: as above. It is new, or has passed `check_destination` and overlaps no operand.
        self.oriented(unsafe { ArrayViewMutD::from_shape_ptr(shape, first) })
    }

    pub fn check_destination(&self, name: &str, element: Element) -> Result<()> {
        let mut axes: SmallVec<[_; 4]> =
            self.strides.iter().zip(&self.shape).filter(|axis| *axis.1 > 1).collect();
        let is_compact = axes
            .iter()
            .rev()
            .try_fold(1, |step, &(&stride, &len)| (stride == step).then(|| step * len as isize))
            .is_some();
        axes.sort_unstable_by_key(|(stride, _)| stride.unsigned_abs());
        let is_distinct = axes.iter().try_fold(0, |reach, &(stride, len)| {
            (stride.unsigned_abs() > reach).then(|| reach + stride.unsigned_abs() * (len - 1))
        });
        let fault = match () {
            _ if self.element != element => {
                return Err(bad_type(format!(
                    "`{name}` has dtype {}, and must have {}",
                    self.element.name(),
                    element.name()
                )));
            }
            _ if self.shape.contains(&0) => return Ok(()),
            _ if !self.is_writable => "is read-only or misaligned, or can only be copied",
            _ if is_distinct.is_none() => "has entries that share memory",
            _ if self.buffer.is_some() && !is_compact => "is on a GPU, so it must be contiguous",
            _ => return Ok(()),
        };
        Err(bad_value(format!("`{name}` {fault}")))
    }

    pub fn destination<T: Float>(&mut self) -> Result<Destination<'_, T>> {
        Ok(match self.buffer {
            Some(ref buffer) => Destination::on_device(buffer, &self.shape, self.element == Element::I64)?,
            None if self.element == Element::I64 => Destination::indices(self.view_mut()),
            None => self.view_mut::<T>().into(),
        })
    }
}

/// The rows of an array of whole numbers, such as ranges.
pub fn rows<const WIDTH: usize>(name: &str, object: &Bound<'_, PyAny>) -> Result<Vec<[usize; WIDTH]>> {
    let array = Array::read(name, object)?;
    if array.element != Element::I64 || array.buffer.is_some() || array.shape.get(1..) != Some(&[WIDTH]) {
        return Err(bad_value(format!("`{name}` must have {WIDTH} whole numbers in each row")));
    }
    let view = array.view::<i64>().into_dimensionality::<keopsc::ndarray::Ix2>().expect("it has two axes");
    if view.iter().any(|&entry| entry < 0) {
        return Err(bad_value(format!("`{name}` has a negative entry")));
    }
    Ok(view.rows().into_iter().map(|row| std::array::from_fn(|place| row[place] as usize)).collect())
}
