//! The part of XLA's foreign function interface that a handler needs, as of version 0.1. Later versions add fields at the
//! ends of these structures.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr;

use crate::array::entries;

pub const S32: c_int = 4;
pub const S64: c_int = 5;
pub const U32: c_int = 8;
pub const U64: c_int = 9;
pub const F32: c_int = 11;
pub const F64: c_int = 12;
const METADATA: c_int = 1;
const ARRAY: c_int = 1;
const STRING: c_int = 4;
const UNKNOWN_ERROR: c_int = 2;

pub type Error = *mut c_void;

/// Most structures start with their size, and a list of extensions.
#[repr(C)]
struct Versioned<T> {
    size: usize,
    extension: *const Extension,
    body: T,
}

type Function<T, R = Error> = unsafe extern "C" fn(*mut Versioned<T>) -> R;

/// # Safety
/// The body must be what XLA documents for the function.
unsafe fn call<T, R>(function: Function<T, R>, body: T) -> (R, T) {
    let mut arguments = Versioned { size: size_of::<Versioned<T>>(), extension: ptr::null(), body };
    // SAFETY: the caller's promise.
    (unsafe { function(&raw mut arguments) }, arguments.body)
}

#[repr(C)]
struct Extension {
    size: usize,
    kind: c_int,
    next: *const Extension,
    /// Only in an extension of that kind.
    metadata: *mut Metadata,
}

#[repr(C)]
struct Metadata {
    size: usize,
    version: Versioned<[c_int; 2]>,
    traits: u32,
}

#[repr(C)]
struct Message(*const c_char, c_int);

#[repr(C)]
struct Api {
    version: Versioned<[c_int; 2]>,
    _internal: usize,
    create_error: Function<Message>,
    _get_message: usize,
    destroy_error: Function<Error, ()>,
    _register_handler: usize,
    /// From the context to the stream.
    get_stream: Function<[usize; 2]>,
    _types_and_states: [usize; 4],
    /// From the context, the bytes and their alignment to their address.
    allocate: Function<[usize; 4]>,
    /// The context, the bytes and their address.
    free: Function<[usize; 3]>,
}

#[repr(C)]
struct Layout {
    dtype: c_int,
    data: *mut c_void,
    rank: usize,
    dims: *const usize,
}

#[repr(C)]
struct Buffers {
    len: usize,
    _kinds: *const c_int,
    buffers: *const *const Versioned<Layout>,
}

#[repr(C)]
struct Span(*const u8, usize);

#[repr(C)]
struct Numbers {
    dtype: c_int,
    len: usize,
    data: *const usize,
}

#[repr(C)]
struct Attributes {
    len: usize,
    kinds: *const c_int,
    names: *const *const Span,
    values: *const *const c_void,
}

/// A reference to one is to a frame that XLA has filled, and whose call is still running.
#[repr(C)]
pub struct CallFrame {
    size: usize,
    extension: *const Extension,
    api: *const Versioned<Api>,
    context: usize,
    _stage: c_int,
    arguments: Versioned<Buffers>,
    results: Versioned<Buffers>,
    attributes: Versioned<Attributes>,
}

/// An array in row-major order.
#[derive(Clone, Copy)]
pub struct Buffer<'a> {
    pub dtype: c_int,
    pub data: *mut c_void,
    pub shape: &'a [usize],
}

impl CallFrame {
    /// XLA's first call only asks for the handler's version. This answers it, and says whether this call was that one.
    pub fn answer_query(&self) -> bool {
        // SAFETY: an extension says its kind, and that of metadata points to a structure that is ours to fill.
        unsafe {
            let is_query = !self.extension.is_null() && (*self.extension).kind == METADATA;
            if is_query {
                let metadata = (*self.extension).metadata;
                let size = size_of::<Versioned<[c_int; 2]>>();
                (*metadata).version = Versioned { size, extension: ptr::null(), body: [0, 1] };
                (*metadata).traits = 0;
            }
            is_query
        }
    }

    pub fn context(&self) -> Context {
        // SAFETY: the table of functions is static.
        Context { api: unsafe { &(*self.api).body }, handle: self.context }
    }

    pub fn arguments(&self) -> impl Iterator<Item = Buffer<'_>> {
        self.arguments.body.iter()
    }

    pub fn results(&self) -> impl Iterator<Item = Buffer<'_>> {
        self.results.body.iter()
    }

    fn attribute(&self, name: &str, kind: c_int) -> Option<*const c_void> {
        let Attributes { len, kinds, names, values } = self.attributes.body;
        // SAFETY: each of the three lists has an entry for each attribute.
        unsafe {
            let is_it = |span: &*const Span| entries((**span).0, (**span).1) == name.as_bytes();
            let place = entries(names, len).iter().position(is_it)?;
            (entries(kinds, len)[place] == kind).then(|| entries(values, len)[place])
        }
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        // SAFETY: the value of a string is a span.
        let Span(first, len) = *unsafe { &*self.attribute(name, STRING)?.cast() };
        // SAFETY: and that has so many bytes.
        std::str::from_utf8(unsafe { entries(first, len) }).ok()
    }

    pub fn integers(&self, name: &str) -> Option<&[usize]> {
        // SAFETY: the value of an array is this structure.
        let Numbers { dtype, len, data } = *unsafe { &*self.attribute(name, ARRAY)?.cast() };
        // SAFETY: it has so many entries of that type, which is as wide as ours.
        (dtype == S64).then(|| unsafe { entries(data, len) })
    }
}

impl Buffers {
    fn iter(&self) -> impl Iterator<Item = Buffer<'_>> {
        // SAFETY: the list has so many buffers, and each has a length for each axis.
        unsafe {
            entries(self.buffers, self.len).iter().map(|&buffer| {
                let Layout { dtype, data, rank, dims } = (*buffer).body;
                Buffer { dtype, data, shape: entries(dims, rank) }
            })
        }
    }
}

/// It must not be used once its call has ended.
#[derive(Clone, Copy)]
pub struct Context {
    api: &'static Api,
    handle: usize,
}

// SAFETY: the table of functions never changes, and has no extension that we read.
unsafe impl Sync for Api {}

impl Context {
    pub fn error(self, message: &str) -> Error {
        let text = CString::new(message.replace('\0', " ")).unwrap_or_default();
        // SAFETY: XLA copies the text.
        unsafe { call(self.api.create_error, Message(text.as_ptr(), UNKNOWN_ERROR)) }.0
    }

    fn ask<const N: usize>(self, function: Function<[usize; N]>, mut body: [usize; N]) -> Option<usize> {
        body[0] = self.handle;
        // SAFETY: these functions take the context and plain numbers, and an error is ours to destroy.
        unsafe {
            let (error, body) = call(function, body);
            if !error.is_null() {
                call(self.api.destroy_error, error);
            }
            error.is_null().then_some(body[N - 1])
        }
    }

    pub fn stream(self) -> Option<usize> {
        self.ask(self.api.get_stream, [0; 2])
    }

    pub fn allocate(self, bytes: usize) -> Option<Allocation> {
        let address = self.ask(self.api.allocate, [0, bytes, 256, 0])?;
        Some(Allocation { context: self, bytes, address })
    }
}

/// Memory on the call's GPU, which XLA takes back in the order of its stream.
pub struct Allocation {
    context: Context,
    bytes: usize,
    pub address: usize,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.context.ask(self.context.api.free, [0, self.bytes, self.address]);
    }
}
