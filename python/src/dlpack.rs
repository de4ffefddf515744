//! The structures of DLPack, and the capsules that hold them.

use std::ffi::{CStr, c_void};
use std::ptr;

use pyo3::ffi;
use pyo3::prelude::*;

pub const CPU: i32 = 1;
pub const CUDA: i32 = 2;
pub const CUDA_HOST: i32 = 3;
pub const CUDA_MANAGED: i32 = 13;
pub const INT: u8 = 0;
pub const FLOAT: u8 = 2;
const NAME: &CStr = c"dltensor";
const VERSIONED_NAME: &CStr = c"dltensor_versioned";
const READ_ONLY: u64 = 1;
/// What is written to a copy never reaches its owner.
const IS_COPIED: u64 = 2;

#[repr(C)]
pub struct Tensor {
    pub data: *mut c_void,
    pub device_type: i32,
    pub device_id: i32,
    pub ndim: i32,
    pub code: u8,
    pub bits: u8,
    pub lanes: u16,
    pub shape: *const i64,
    /// In elements, or null for row-major order.
    pub strides: *const i64,
    pub byte_offset: u64,
}

#[repr(C)]
struct Managed {
    tensor: Tensor,
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Managed),
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: *const c_void,
    flags: u64,
    tensor: Tensor,
}

fn pointer<T>(capsule: &Bound<'_, PyAny>, name: &CStr) -> Option<*mut T> {
    // SAFETY: the GIL is held, and the test takes any object.
    unsafe {
        (ffi::PyCapsule_IsValid(capsule.as_ptr(), name.as_ptr()) != 0)
            .then(|| ffi::PyCapsule_GetPointer(capsule.as_ptr(), name.as_ptr()).cast())
    }
}

/// The tensor in a capsule, and whether it may be written. The capsule is not consumed, so it frees the tensor itself.
pub fn borrow<'a>(capsule: &'a Bound<'_, PyAny>) -> Option<(&'a Tensor, bool)> {
    // SAFETY: the name says what the capsule holds for as long as it lives. Every version starts with its number.
    unsafe {
        if let Some(managed) = pointer::<Managed>(capsule, NAME) {
            return Some((&*managed.cast::<Tensor>(), true));
        }
        let versioned =
            pointer::<Versioned>(capsule, VERSIONED_NAME).filter(|first| *first.cast::<u32>() == 1)?;
        Some((&(*versioned).tensor, (*versioned).flags & (READ_ONLY | IS_COPIED) == 0))
    }
}

/// A capsule for a tensor whose memory and shape belong to `owner`.
pub fn export<'py>(
    py: Python<'py>,
    tensor: Tensor,
    owner: impl Send + 'static,
) -> PyResult<Bound<'py, PyAny>> {
    unsafe extern "C" fn delete(managed: *mut Managed) {
        // SAFETY: both boxes were made below, and DLPack calls a deleter once.
        unsafe { drop(Box::from_raw(Box::from_raw(managed).context.cast::<Box<dyn Send>>())) };
    }
    unsafe extern "C" fn delete_unless_consumed(capsule: *mut ffi::PyObject) {
        // SAFETY: a consumer renames the capsule when it takes the tensor over.
        unsafe {
            if ffi::PyCapsule_IsValid(capsule, NAME.as_ptr()) != 0 {
                delete(ffi::PyCapsule_GetPointer(capsule, NAME.as_ptr()).cast());
            }
        }
    }
    let context = Box::into_raw(Box::new(Box::new(owner) as Box<dyn Send>)).cast();
    let managed = ptr::from_mut(Box::leak(Box::new(Managed { tensor, context, deleter: delete })));
    // SAFETY: the name is static, and the call returns a new reference or sets an error.
    unsafe {
        Bound::from_owned_ptr_or_err(
            py,
            ffi::PyCapsule_New(managed.cast(), NAME.as_ptr(), Some(delete_unless_consumed)),
        )
    }
}
