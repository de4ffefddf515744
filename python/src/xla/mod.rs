//! Handlers for XLA's foreign function interface, by which JAX's compiled programs run a reduction without Python.

mod abi;
mod arrays;
mod subnormals;

use std::any::Any;
use std::collections::BTreeMap;
use std::error::Error;
use std::ffi::c_void;
use std::ptr;
use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use keopsc::{Float, Plan};
use keopsc_runtime::cuda::{Gpu, StreamAllocator};
use pyo3::ffi;
use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::call::gated;
use crate::engine::Engine;
use crate::routine::Routine;
use abi::{Buffer, CallFrame};
use arrays::{Argument, Array, Integers, pair_list};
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
    /// A plan of either precision, after the dtype, the rank and the shape of each of its arrays.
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
    let mut dtypes = frame.arguments().chain(frame.results()).map(|array| array.dtype);
    let dtype = dtypes.find(|&dtype| matches!(dtype, abi::F32 | abi::F64));
    let work = || match dtype {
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

fn run<'a, T: Float>(frame: &'a CallFrame, callee: &Callee, gpu: Option<&Arc<Gpu>>) -> Result<()> {
    let (routine, engine) = (callee.routine.get(), &callee.engine.get().0);
    let array = |buffer| Array::new::<T>(buffer, gpu);
    let argument = |buffer: Buffer<'a>| match buffer.dtype {
        abi::S32 | abi::S64 | abi::U32 | abi::U64 => Integers::new(buffer, gpu).map(Argument::Integers),
        _ => array(buffer).map(Argument::Floats),
    };
    let arguments = frame.arguments().map(argument).collect::<Result<SmallVec<[_; 8]>>>()?;
    let mut results = frame.results().map(array).collect::<Result<SmallVec<[_; 4]>>>()?;
    let list = pair_list(arguments.get(routine.arity()..).unwrap_or_default())?;
    let mut args = routine.bound(arguments.iter().map(|argument| match argument {
        Argument::Floats(array) => array.operand::<T>(),
        Argument::Integers(integers) => Ok(integers.operand()),
    }))?;
    if let Some(list) = &list {
        args = args.pairs(list);
    }
    let (ranges, blocks) = (frame.integers("ranges"), frame.integers("blocks"));
    if let Some(ranges) = ranges {
        args = args.ranges(ranges.as_chunks().0);
    }
    if let Some(blocks) = blocks {
        args = args.blocks(blocks.as_chunks().0);
    }
    let mut destinations =
        results.iter_mut().map(Array::destination).collect::<Result<SmallVec<[_; 4]>>>()?;
    let kind = |Buffer { dtype, shape, .. }: Buffer<'a>| {
        [dtype as usize, shape.len()].into_iter().chain(shape.iter().copied())
    };
    let shapes: Shapes = frame.arguments().flat_map(kind).collect();
    let is_dense = ranges.or(blocks).is_none() && list.is_none();
    let latest = || callee.latest.try_lock().ok().filter(|_| gpu.is_none() && is_dense);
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
