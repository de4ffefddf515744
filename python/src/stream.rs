//! Runs a call on the stream of the library whose arrays it has.

use std::any::Any;
use std::rc::Rc;
use std::sync::Arc;

use keopsc_runtime::cuda::{Gpu, StreamAllocator};
use pyo3::prelude::*;

use crate::call::call_back;

pub struct Streams {
    pub gpu: Arc<Gpu>,
    /// With none, the call goes to keopsc's own.
    pub stream: Option<usize>,
    /// The library's allocator: it takes bytes, and gives their owner and their address, or `None` if it has no more.
    pub allocate: Option<Py<PyAny>>,
    /// Whether every array is in the order of that stream. If not, its owner may reuse one as soon as the call returns.
    pub is_ordered: bool,
}

impl Streams {
    pub fn run(self, work: impl FnOnce() -> keopsc::Result<()>) -> keopsc::Result<()> {
        let Self { gpu, stream, allocate, is_ordered } = self;
        let work = || {
            let result = work();
            let waited = if is_ordered { Ok(()) } else { gpu.synchronize() };
            result.and(waited.map_err(keopsc::Error::from))
        };
        let Some(stream) = stream else { return work() };
        // With no allocator, the call also follows keopsc's own stream, which follows those of the other arrays.
        let allocator = allocate.filter(|_| is_ordered).map(allocator);
        // SAFETY: the package passes only the current stream and the allocator of the arrays' own library.
        unsafe { gpu.on_stream(stream, allocator, work) }?
    }
}

fn allocator(allocate: Py<PyAny>) -> Rc<StreamAllocator> {
    Rc::new(move |bytes| {
        let mut memory: Option<(Py<PyAny>, u64)> = None;
        _ = call_back(|py| {
            memory = allocate.bind(py).call1((bytes,))?.extract()?;
            Ok(())
        });
        memory.map(|(owner, address)| (address, Box::new(owner) as Box<dyn Any + Send + Sync>))
    })
}
