//! Calls that only enqueue: what they ask of the driver, the caller's stream and allocator, and CUDA graphs.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use keopsc::ndarray::{Array2, Axis};
use keopsc::{Args, Destination, Device, DeviceArray, Engine, EngineKind, Reduce};
use keopsc_runtime::cuda::{Gpu, StreamAllocator};

use crate::support::arrays::{gaussian, random};
use crate::support::reductions::{reduce, sum};
use crate::support::{Traffic, assert_close, is_alone, stand_in, traffic};

const CUDA: EngineKind = EngineKind::Cuda;
const GAUSSIAN: &str = "Exp(-SqDist(x,y)/l)";

/// The shared engines allocate anew for each kernel, which waits.
fn plain_engine(device: Device) -> Engine {
    stand_in();
    Engine::new(device).unwrap()
}

/// Calls a function of the driver whose parameters are all words.
fn driver(name: &str, args: [usize; 3]) {
    // SAFETY: the driver is loaded already, and the callers pass what each function takes.
    let status = unsafe {
        let library = libloading::Library::new("libcuda.so.1").unwrap();
        library.get::<unsafe extern "C" fn(usize, usize, usize) -> u32>(name).unwrap()(
            args[0], args[1], args[2],
        )
    };
    assert_eq!(status, 0, "{name}");
}

/// The same for one that gives a handle through the argument at `place`.
fn made(name: &str, mut args: [usize; 3], place: usize) -> usize {
    let mut handle = 0usize;
    args[place] = (&raw mut handle).expose_provenance();
    driver(name, args);
    handle
}

/// Memory of a stream's pool.
struct Pooled {
    gpu: Arc<Gpu>,
    address: usize,
    stream: usize,
}

impl Drop for Pooled {
    fn drop(&mut self) {
        let _current = self.gpu.enter().unwrap();
        driver("cuMemFreeAsync", [self.address, self.stream, 0]);
    }
}

fn new_stream(gpu: &Gpu) -> usize {
    let _current = gpu.enter().unwrap();
    made("cuStreamCreate", [0, 1, 0], 0)
}

fn assert_is_gaussian(found: &DeviceArray<f64>, x: &Array2<f64>, y: &Array2<f64>) {
    let expected = gaussian(x, y).sum_axis(Axis(1)).insert_axis(Axis(1));
    assert_close(&found.to_host().unwrap(), &expected, 1e-13, CUDA);
}

#[test]
fn a_warm_call_on_device_arrays_is_three_launches_and_nothing_else() {
    let (engine, x, y) = (plain_engine(Device::Cuda(0)), random((300, 3), 1), random((700, 3), 2));
    let (on_gpu, mut sums) =
        ([&x, &y].map(|points| engine.upload(points).unwrap()), engine.zeros(&[300, 1]).unwrap());
    let args = Args::new().i("x", &on_gpu[0]).j("y", &on_gpu[1]).param("l", 1.0);
    for formula in [GAUSSIAN, "Exp(-SqDist(x/l,y/l))"] {
        let mut plan = engine.plan(&sum(formula), &args).unwrap();
        plan.run_into(&args, &mut sums).unwrap();
        if let Some(Traffic { waits, bytes, launches, .. }) =
            traffic(|| plan.run_into(&args, &mut sums).unwrap())
        {
            assert_eq!((waits, bytes, launches), (0, 0, 3), "{formula}");
        }
        assert_is_gaussian(&sums, &x, &y);
    }
}

#[test]
fn blocks_and_indices_on_the_device_need_no_wait_and_no_copy() {
    let engine = plain_engine(Device::Cuda(0));
    let x = engine.upload(&[0.0, 5.0, 6.0, 1.0, 9.0]).unwrap();
    let args = Args::new().i("x", &x).j("y", &x).blocks(&[[3, 3], [2, 2]]);
    let mut plan = engine.plan(&reduce(Reduce::ArgKMin(2), "Abs(x-y)"), &args).unwrap();
    let mut nearest = engine.index_zeros(&[5, 2]).unwrap();
    let mut run = || plan.run_into(&args, Destination::device_indices(&mut nearest)).unwrap();
    run();
    assert!(traffic(run).is_none_or(|traffic| (traffic.waits, traffic.bytes) == (0, 0)));
    assert!(nearest.to_host().unwrap().iter().eq(&[0, 1, 1, 2, 2, 1, 3, 4, 4, 3]));
}

#[test]
fn a_warm_call_on_small_host_arrays_makes_few_driver_calls() {
    let (engine, x, y) = (plain_engine(Device::Cuda(0)), random((300, 3), 1), random((700, 3), 2));
    let (args, reduction) = (Args::new().i("x", &x).j("y", &y).param("l", 1.0), sum(GAUSSIAN));
    let run = || drop(engine.run(&reduction, &args).unwrap());
    (0..2).for_each(|_| run());
    assert!(traffic(run).is_none_or(|traffic| traffic.calls <= 30));
}

#[test]
fn auto_keeps_a_tiny_host_job_on_the_cpu_until_it_gets_a_device_array() {
    let (engine, x, y) = (plain_engine(Device::Auto), random((10, 3), 1), random((100_000, 3), 2));
    let kind =
        |y| engine.plan(&sum(GAUSSIAN), &Args::new().i("x", &x).j("y", y).param("l", 1.0)).unwrap().engine();
    assert_eq!([kind(&x), kind(&y)], [EngineKind::Native, CUDA]);

    let (args, mut sums) =
        (Args::new().i("x", &x).j("y", &x).param("l", 1.0), engine.zeros(&[10, 1]).unwrap());
    engine.plan(&sum(GAUSSIAN), &args).unwrap().run_into(&args, &mut sums).unwrap();
    assert_is_gaussian(&sums, &x, &x);
}

#[test]
fn calls_on_other_streams_take_turns_with_the_one_workspace() {
    let (engine, gpu, x) = (plain_engine(Device::Cuda(0)), Gpu::open(0).unwrap(), random((90, 3), 1));
    let clouds = [2, 3, 4].map(|seed| random((200, 3), seed));
    let (on_gpu, reduction) = (engine.upload(&x).unwrap(), sum(GAUSSIAN));
    let mut results = clouds.each_ref().map(|_| engine.zeros(&[90, 1]).unwrap());
    let streams = clouds.each_ref().map(|_| new_stream(&gpu));
    for ((y, sums), stream) in clouds.iter().zip(&mut results).zip(streams) {
        let args = Args::new().i("x", &on_gpu).j("y", y).param("l", 1.0);
        let run = || engine.plan(&reduction, &args).unwrap().run_into(&args, sums).unwrap();
        // SAFETY: the stream is live.
        unsafe { gpu.on_stream(stream, None, run) }.unwrap();
    }
    clouds.iter().zip(&results).for_each(|(y, sums)| assert_is_gaussian(sums, &x, y));
    streams.into_iter().for_each(|stream| driver("cuStreamDestroy_v2", [stream, 0, 0]));
}

#[test]
fn the_workspace_comes_from_the_callers_allocator_and_shrinks_if_that_has_too_little() {
    let (engine, gpu) = (plain_engine(Device::Cuda(0)), Gpu::open(0).unwrap());
    let (x, y, stream) = (random((900, 3), 1), random((500, 3), 2), new_stream(&gpu));
    let (on_gpu, mut sums) =
        ([&x, &y].map(|points| engine.upload(points).unwrap()), engine.zeros(&[900, 1]).unwrap());
    let args = Args::new().i("x", &on_gpu[0]).j("y", &on_gpu[1]).param("l", 1.0);
    let mut plan = engine.plan(&sum(GAUSSIAN), &args).unwrap();
    let (most, lent) = (plan.usage()[1].planned_bytes() / 2, Rc::new(Cell::new(0)));
    let (own_gpu, count) = (Arc::clone(&gpu), Rc::clone(&lent));
    let allocator: Rc<StreamAllocator> = Rc::new(move |bytes| {
        let _current = own_gpu.enter().unwrap();
        let address = (bytes <= most).then(|| made("cuMemAllocAsync", [0, bytes, stream], 0))?;
        count.set(count.get() + 1);
        Some((address as u64, Box::new(Pooled { gpu: Arc::clone(&own_gpu), address, stream }) as _))
    });
    engine.synchronize().unwrap();
    for _ in 0..2 {
        let run = || plan.run_into(&args, &mut sums).unwrap();
        // SAFETY: the stream is live, and the allocator's memory is this GPU's.
        let found = traffic(|| unsafe { gpu.on_stream(stream, Some(Rc::clone(&allocator)), run) }.unwrap());
        assert!(found.is_none_or(|traffic| (traffic.waits, traffic.bytes) == (0, 0)));
    }
    assert_eq!(lent.get(), 2);
    driver("cuStreamSynchronize", [stream, 0, 0]);
    assert_is_gaussian(&sums, &x, &y);
    driver("cuStreamDestroy_v2", [stream, 0, 0]);
}

/// A capture forbids allocations and waits in the whole process, so this runs in one of its own.
#[test]
fn a_captured_call_is_replayed_on_new_values() {
    if !is_alone() {
        return;
    }
    let (engine, gpu) = (plain_engine(Device::Cuda(0)), Gpu::open(0).unwrap());
    let (y, stream) = (random((400, 3), 2), new_stream(&gpu));
    let [mut on_gpu, mut sums] = [3, 1].map(|dim| engine.zeros::<f64>(&[70, dim]).unwrap());
    let reduction = sum(GAUSSIAN).pruning(keopsc::Pruning::Always);
    let (_current, args) = (gpu.enter().unwrap(), Args::new().i("x", &on_gpu).j("y", &y).param("l", 1.0));
    let mut plan = engine.plan(&reduction, &args).unwrap();
    driver("cuStreamBeginCapture_v2", [stream, 0, 0]);
    // SAFETY: the stream is live.
    unsafe { gpu.on_stream(stream, None, || plan.run_into(&args, &mut sums)) }.unwrap().unwrap();
    // SAFETY: the same.
    let refusal = unsafe { gpu.on_stream(stream, None, || sums.to_host()) }.unwrap().unwrap_err();
    assert!(refusal.to_string().contains("cannot be captured"), "{refusal}");
    let graph = made("cuStreamEndCapture", [stream, 0, 0], 1);
    let executable = made("cuGraphInstantiateWithFlags", [0, graph, 0], 0);
    drop((plan, args, engine));
    for x in [3, 4].map(|seed| random((70, 3), seed)) {
        on_gpu.copy_from(x.as_slice().unwrap()).unwrap();
        driver("cuGraphLaunch", [executable, stream, 0]);
        driver("cuStreamSynchronize", [stream, 0, 0]);
        assert_is_gaussian(&sums, &x, &y);
        let mut back = vec![0.0; x.len()];
        on_gpu.copy_to(&mut back).unwrap();
        assert_eq!(back, x.as_slice().unwrap());
    }
}
