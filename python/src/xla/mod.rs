//! Handlers for XLA's foreign function interface, by which JAX's compiled programs run a reduction without Python.

mod abi;
mod subnormals;

use std::any::Any;
use std::collections::BTreeMap;
use std::error::Error;
use std::ffi::c_void;
use std::ptr;
use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use keopsc::ndarray::{ArrayViewD, ArrayViewMutD};
use keopsc::{Destination, Float, Operand, Plan};
use keopsc_runtime::cuda::{self, Gpu, StreamAllocator};
use pyo3::ffi;
use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::array::compact_strides;
use crate::call::gated;
use crate::engine::Engine;
use crate::routine::Routine;
use abi::{Buffer, CallFrame};
use subnormals::with_subnormals;

type Result<T> = std::result::Result<T, Box<dyn Error>>;
/// By the call's text, and then by its GPU.
type Callees = BTreeMap<String, BTreeMap<Option<usize>, Arc<Callee>>>;

const MOST_CALLEES: usize = 512;
/// A plan of no more bytes is kept, since making it takes a third of its call. A larger one must see what is free.
const SMALL_PLAN: usize = 1 << 20;

struct Callee {
    routine: Py<Routine>,
    engine: Py<Engine>,
    /// A plan of either precision, after the rank and the shape of each of its arrays.
    latest: Mutex<Option<(Shapes, Box<dyn Any + Send>)>>,
}

type Shapes = SmallVec<[usize; 32]>;

/// Python's function from the text of a call, and its GPU, to its routine and its engine. The text says all, so a program
/// that another process compiled runs too.
static RESOLVE: OnceLock<Py<PyAny>> = OnceLock::new();

fn callees() -> MutexGuard<'static, Callees> {
    static CALLEES: Mutex<Callees> = Mutex::new(BTreeMap::new());
    CALLEES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Capsules of the handlers for the CPU and for CUDA.
#[pyfunction]
pub fn xla_handlers(resolve: Bound<'_, PyAny>) -> PyResult<Vec<Bound<'_, PyAny>>> {
    let py = resolve.py();
    RESOLVE.get_or_init(|| resolve.unbind());
    let capsule = |handler: extern "C" fn(&CallFrame) -> abi::Error| {
        // SAFETY: the GIL is held, and a function needs no destructor.
        unsafe {
            Bound::from_owned_ptr_or_err(py, ffi::PyCapsule_New(handler as *mut c_void, ptr::null(), None))
        }
    };
    Ok(vec![capsule(handle::<false>)?, capsule(handle::<true>)?])
}

/// For when the default engine has changed.
#[pyfunction]
pub fn forget_xla_calls() {
    let forgotten = std::mem::take(&mut *callees());
    drop(forgotten);
}

fn callee(text: &str, gpu: Option<usize>) -> Result<Arc<Callee>> {
    if let Some(known) = callees().get(text).and_then(|by_gpu| by_gpu.get(&gpu)) {
        return Ok(Arc::clone(known));
    }
    let resolve = RESOLVE.get().ok_or("the handler has not been registered")?;
    let found = Python::try_attach(|py| {
        if callees().len() >= MOST_CALLEES {
            forget_xla_calls();
        }
        resolve.call1(py, (text, gpu))?.extract(py)
    });
    let (routine, engine) = found.ok_or("Python is shutting down")??;
    let found = Arc::new(Callee { routine, engine, latest: Mutex::default() });
    callees().entry(text.to_owned()).or_default().insert(gpu, Arc::clone(&found));
    Ok(found)
}

extern "C" fn handle<const IS_CUDA: bool>(frame: &CallFrame) -> abi::Error {
    if frame.answer_query() {
        return ptr::null_mut();
    }
    match with_subnormals(|| serve(frame, IS_CUDA)) {
        Ok(()) => ptr::null_mut(),
        Err(error) => frame.context().error(&error.to_string()),
    }
}

fn serve(frame: &CallFrame, is_cuda: bool) -> Result<()> {
    let Some(result) = frame.results().find(|result| !result.shape.contains(&0)) else { return Ok(()) };
    let gpu = match is_cuda {
        true => Some(Gpu::holding(result.data.addr() as u64)?.ok_or("the result is on no GPU")?),
        false => None,
    };
    let text = frame.text("call").ok_or("the call does not say what to compute")?;
    let callee = callee(text, gpu.as_ref().map(|gpu| gpu.ordinal()))?;
    let work = || match frame.arguments().next().map(|first| first.dtype) {
        Some(abi::F32) => run::<f32>(frame, &callee, gpu.as_ref()),
        _ => run::<f64>(frame, &callee, gpu.as_ref()),
    };
    gated(|| {
        let (Some(gpu), context) = (&gpu, frame.context()) else { return work() };
        let allocator: Rc<StreamAllocator> = Rc::new(move |bytes| {
            let memory = context.allocate(bytes)?;
            Some((memory.address as u64, Box::new(memory) as _))
        });
        let stream = context.stream().ok_or("XLA gives no stream")?;
        // SAFETY: both are XLA's own for the GPU of the result, and the workspace is freed before `work` returns.
        unsafe { gpu.on_stream(stream, Some(allocator), work) }?
    })?
}

/// An array of XLA's, with the type of its entries. An index is one 64-bit word, or a last axis of two 32-bit ones.
struct Array<'a> {
    data: *mut c_void,
    shape: &'a [usize],
    is_indices: bool,
    on_gpu: Option<cuda::Buffer>,
}

impl<'a> Array<'a> {
    fn new<T: Float>(Buffer { dtype, data, shape }: Buffer<'a>, gpu: Option<&Arc<Gpu>>) -> Result<Self> {
        let (shape, size) = match (dtype, shape) {
            (abi::F32, _) if size_of::<T>() == 4 => (shape, 4),
            (abi::F64, _) if size_of::<T>() == 8 => (shape, 8),
            (abi::S64, _) => (shape, 8),
            (abi::S32, [shape @ .., 2]) => (shape, 8),
            _ => return Err("the arrays must have one dtype, which is float32 or float64".into()),
        };
        let bytes = shape.iter().product::<usize>() * size;
        // SAFETY: XLA keeps the memory until the work that the call puts on its stream is done.
        let on_gpu = gpu.map(|gpu| unsafe { cuda::Buffer::borrowed(gpu, data.addr() as u64, bytes) });
        let data = if bytes == 0 { ptr::dangling_mut::<u64>().cast() } else { data };
        Ok(Self { data, shape, is_indices: matches!(dtype, abi::S32 | abi::S64), on_gpu })
    }

    fn operand<T: Float>(&self) -> Result<Operand<'_, T>> {
        Ok(match &self.on_gpu {
            _ if self.is_indices => return Err("an argument holds integers".into()),
            Some(buffer) => Operand::on_device(buffer, self.shape, &compact_strides(self.shape))?,
            // SAFETY: it has this shape and this type, and XLA does not write to it during the call.
            None => unsafe { ArrayViewD::from_shape_ptr(self.shape, self.data.cast::<T>()) }.into(),
        })
    }

    fn destination<T: Float>(&mut self) -> Result<Destination<'_, T>> {
        Ok(match &self.on_gpu {
            Some(buffer) => Destination::on_device(buffer, self.shape, self.is_indices)?,
            None if self.is_indices => {
                // SAFETY: it has this shape, XLA aligns it to 16 bytes or more, and a result is the call's alone.
                Destination::indices(unsafe { ArrayViewMutD::from_shape_ptr(self.shape, self.data.cast()) })
            }
            // SAFETY: likewise.
            None => unsafe { ArrayViewMutD::from_shape_ptr(self.shape, self.data.cast::<T>()) }.into(),
        })
    }
}

fn run<T: Float>(frame: &CallFrame, callee: &Callee, gpu: Option<&Arc<Gpu>>) -> Result<()> {
    let (routine, engine) = (callee.routine.get(), &callee.engine.get().0);
    let array = |buffer| Array::new::<T>(buffer, gpu);
    let arguments = frame.arguments().map(array).collect::<Result<SmallVec<[_; 8]>>>()?;
    let mut results = frame.results().map(array).collect::<Result<SmallVec<[_; 4]>>>()?;
    let mut args = routine.bound(arguments.iter().map(Array::operand::<T>))?;
    let (ranges, blocks) = (frame.integers("ranges"), frame.integers("blocks"));
    if let Some(ranges) = ranges {
        args = args.ranges(ranges.as_chunks().0);
    }
    if let Some(blocks) = blocks {
        args = args.blocks(blocks.as_chunks().0);
    }
    let mut destinations =
        results.iter_mut().map(Array::destination).collect::<Result<SmallVec<[_; 4]>>>()?;
    let shapes: Shapes = arguments
        .iter()
        .flat_map(|array| [array.shape.len()].into_iter().chain(array.shape.iter().copied()))
        .collect();
    let latest = || callee.latest.try_lock().ok().filter(|_| gpu.is_none() && ranges.or(blocks).is_none());
    let kept = latest().and_then(|mut latest| latest.take()).filter(|(known, _)| *known == shapes);
    let mut plan: Box<Plan<T>> = match kept.and_then(|(_, plan)| plan.downcast().ok()) {
        Some(plan) => plan,
        None => Box::new(engine.plan(&routine.reduction, &args)?),
    };
    plan.run_into_all(&args, &mut destinations)?;
    if let Some(mut latest) = latest().filter(|_| plan.memory() <= SMALL_PLAN) {
        plan.release_workspace();
        *latest = Some((shapes, plan));
    }
    Ok(())
}
