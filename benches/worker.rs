//! keopsc's side of the benchmarks, driven by `benches/run`.
//!
//! A process holds one job. It reads the job and then one request a line, as JSON, and answers each with a line.

use std::error::Error;
use std::ffi::c_char;
use std::fs;
use std::hint::black_box;
use std::io::stdin;
use std::time::Instant;

use bytemuck::Pod;
use keopsc::ndarray::{ArrayD, Axis};
use keopsc::{
    Args, Destination, Device, DeviceArray, Emit, Engine, Float, Output, Plan, Pruning, Reduce, Reduction,
    Target,
};
use keopsc_runtime::cuda::{Gpu, KernelTimer};
use serde_json::{Value, from_value, json};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    if !std::env::args().any(|argument| argument == "serve") {
        println!("Run the benchmarks with benches/run.");
        return Ok(());
    }
    let job = receive()?.ok_or("no job was given")?;
    let served = if job["dtype"] == "f64" { serve::<f64>(&job) } else { serve::<f32>(&job) };
    if let Err(error) = served {
        println!("{}", json!({ "error": error.to_string() }));
    }
    Ok(())
}

fn receive() -> Result<Option<Value>> {
    let mut line = String::new();
    Ok(if stdin().read_line(&mut line)? == 0 { None } else { Some(serde_json::from_str(&line)?) })
}

fn text<'a>(object: &'a Value, key: &str) -> Result<&'a str> {
    Ok(object[key].as_str().ok_or_else(|| format!("`{key}` must be a string"))?)
}

fn reduction(job: &Value) -> Result<Reduction> {
    let reduce = Reduce::from_name(text(job, "reduce")?, from_value(job["k"].clone())?)?;
    let formula = text(job, "formula")?;
    let reduction = match job["weight"].as_str() {
        Some(weight) => Reduction::weighted(reduce, formula, weight)?,
        None => Reduction::new(reduce, formula)?,
    };
    let reduction = reduction.declare(from_value::<Vec<String>>(job["aliases"].clone())?)?;
    let pruning = if job["prune"] == true { Pruning::Auto } else { Pruning::Never };
    let reduction = reduction.pruning(pruning).tolerance(job["tolerance"].as_f64().unwrap_or(0.0))?;
    let reduction = reduction.accuracy(job["accuracy"].as_f64().unwrap_or(0.0))?;
    let reduction = reduction.precision(job["precision"].as_str().unwrap_or("exact").parse()?);
    let by: Vec<String> = from_value(job["gradients"].clone())?;
    Ok(if by.is_empty() { reduction } else { reduction.gradient(by, "e")? })
}

/// The job's arrays, each from a file of raw numbers.
fn read_inputs<T: Pod>(job: &Value) -> Result<Vec<(&str, ArrayD<T>)>> {
    let mut inputs = Vec::new();
    for (name, file) in job["inputs"].as_object().into_iter().flatten() {
        let shape: Vec<usize> = from_value(file["shape"].clone())?;
        let values = bytemuck::pod_collect_to_vec(&fs::read(text(file, "path")?)?);
        inputs.push((name.as_str(), ArrayD::from_shape_vec(shape, values)?));
    }
    Ok(inputs)
}

/// Where a run writes.
enum Buffer<T> {
    Host(Output<T>),
    Device(DeviceArray<T>),
    DeviceIndices(DeviceArray<i64>),
}

impl<T: Float> Buffer<T> {
    fn destination(&mut self) -> Result<Destination<'_, T>> {
        match self {
            Self::Host(Output::Values(values)) => Ok(values.into()),
            Self::Host(Output::Indices(indices)) => Ok(Destination::indices(indices.view_mut())),
            Self::Host(_) => Err("unknown kind of output".into()),
            Self::Device(values) => Ok(values.into()),
            Self::DeviceIndices(indices) => Ok(Destination::device_indices(indices)),
        }
    }

    fn to_f64(&self) -> Result<ArrayD<f64>> {
        match self {
            Self::Host(Output::Values(values)) => Ok(values.mapv(T::to_f64)),
            Self::Host(Output::Indices(indices)) => Ok(indices.mapv(|index| index as f64)),
            Self::Host(_) => Err("unknown kind of output".into()),
            Self::Device(values) => Ok(values.to_host()?.mapv(T::to_f64)),
            Self::DeviceIndices(indices) => Ok(indices.to_host()?.mapv(|index| index as f64)),
        }
    }
}

/// A plan that has run once.
struct Warm<T> {
    reduction: Reduction,
    accuracy: f64,
    plan: Plan<T>,
    buffers: Vec<Buffer<T>>,
}

impl<T: Float> Warm<T> {
    fn new(job: &Value, engine: &Engine, args: &Args<'_, T>, on_device: bool) -> Result<Self> {
        let reduction = reduction(job)?;
        let mut plan = engine.plan(&reduction, args)?;
        let buffers = plan.run(args)?.into_iter().map(|output| match output {
            Output::Values(values) if on_device => Ok(Buffer::Device(engine.zeros(values.shape())?)),
            Output::Indices(indices) if on_device => {
                Ok(Buffer::DeviceIndices(engine.index_zeros(indices.shape())?))
            }
            output => Ok(Buffer::Host(output)),
        });
        let accuracy = job["accuracy"].as_f64().unwrap_or(0.0);
        Ok(Self { reduction, accuracy, buffers: buffers.collect::<Result<_>>()?, plan })
    }

    /// Plans and runs on an engine that has nothing but the kernels.
    fn time_afresh(&mut self, engine: &Engine, args: &Args<'_, T>) -> Result<Value> {
        // The far field loads its kernels as it runs, and the engine keeps its trees for the same points and accuracy.
        match self.accuracy {
            0.0 => drop(engine.plan(&self.reduction, args)?),
            accuracy => drop(engine.run_all(&self.reduction.clone().accuracy(1.01 * accuracy)?, args)?),
        }
        let mut all: Vec<_> = self.buffers.iter_mut().map(Buffer::destination).collect::<Result<_>>()?;
        let start = Instant::now();
        let mut plan = engine.plan(&self.reduction, args)?;
        plan.run_into_all(args, &mut all)?;
        engine.synchronize()?;
        let (seconds, report) = (start.elapsed().as_secs_f64(), plan.report());
        Ok(json!({ "seconds": seconds, "share": report.share_visited(), "peak_bytes": report.peak_bytes() }))
    }

    /// The least time that the GPU spends in the kernels of one run, over runs that go on for `seconds`.
    fn time_kernels(&mut self, gpu: &Gpu, seconds: f64, args: &Args<'_, T>) -> Result<Value> {
        let mut all: Vec<_> = self.buffers.iter_mut().map(Buffer::destination).collect::<Result<_>>()?;
        let (start, mut best) = (Instant::now(), f64::INFINITY);
        loop {
            let timer = KernelTimer::start(gpu);
            self.plan.run_into_all(args, &mut all)?;
            best = best.min(timer.elapsed()?.as_secs_f64());
            if start.elapsed().as_secs_f64() >= seconds {
                return Ok(json!({ "seconds": best }));
            }
        }
    }

    fn answer(&mut self, engine: &Engine, request: &Value, args: &Args<'_, T>) -> Result<Value> {
        let seconds = request["seconds"].as_f64().unwrap_or(0.0);
        match text(request, "do")? {
            "time" => {
                let calls = request["calls"].as_u64().unwrap_or(1);
                let best = match self.buffers.as_mut_slice() {
                    [only] => best_time(engine, seconds, calls, || {
                        Ok(self.plan.run_into(args, only.destination()?)?)
                    })?,
                    several => {
                        let mut all: Vec<_> =
                            several.iter_mut().map(Buffer::destination).collect::<Result<_>>()?;
                        best_time(engine, seconds, calls, || Ok(self.plan.run_into_all(args, &mut all)?))?
                    }
                };
                let report = self.plan.report();
                Ok(
                    json!({ "seconds": best, "launches": report.launches(), "pairs": report.pairs_evaluated() }),
                )
            }
            "count" => {
                let mut all: Vec<_> =
                    self.buffers.iter_mut().map(Buffer::destination).collect::<Result<_>>()?;
                let mut run =
                    || self.plan.run_into_all(args, &mut all).map_err(Box::from).and_then(|()| counters());
                let (before, after) = (run()?, run()?);
                let [calls, launches, waits, sent, fetched] = std::array::from_fn(|k| after[k] - before[k]);
                Ok(json!({ "calls": calls, "launches": launches, "waits": waits, "bytes": sent + fetched }))
            }
            "time without a plan" => {
                let calls = request["calls"].as_u64().unwrap_or(1);
                let call = || Ok(black_box(self.reduction.run(args)).map(drop)?);
                Ok(json!({ "seconds": best_time(engine, seconds, calls, call)? }))
            }
            "values" => {
                let rows: Vec<usize> = from_value(request["rows"].clone())?;
                let values: Vec<f64> = self.buffers[0].to_f64()?.select(Axis(0), &rows).into_iter().collect();
                Ok(json!({ "values": values }))
            }
            other => Err(format!("unknown request `{other}`").into()),
        }
    }
}

/// The totals of the stand-in driver.
fn counters() -> Result<[u64; 5]> {
    let names = [c"calls", c"launches", c"waits", c"bytes_to_device", c"bytes_to_host"];
    // SAFETY: the driver is loaded already, this is the function's signature, and the names end in a null.
    unsafe {
        let driver = libloading::Library::new("libcuda.so.1")?;
        let counter = driver.get::<unsafe extern "C" fn(*const c_char) -> u64>("stand_in_counter")?;
        Ok(names.map(|name| counter(name.as_ptr())))
    }
}

/// The least time for one call, over batches of `calls` that go on for `seconds`.
fn best_time(engine: &Engine, seconds: f64, calls: u64, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    let (start, mut best) = (Instant::now(), f64::INFINITY);
    loop {
        let batch = Instant::now();
        (0..calls).try_for_each(|_| call())?;
        engine.synchronize()?;
        best = best.min(batch.elapsed().as_secs_f64() / calls as f64);
        if start.elapsed().as_secs_f64() >= seconds {
            return Ok(best);
        }
    }
}

fn serve<T: Float + Pod>(job: &Value) -> Result<()> {
    let inputs = read_inputs::<T>(job)?;
    let blocks: Option<Vec<[usize; 2]>> = from_value(job["blocks"].clone())?;
    let device: Device = text(job, "device")?.parse()?;
    let ordinal = if let Device::Cuda(ordinal) = device { Some(ordinal) } else { None };
    let on_device = ordinal.is_some() && job["on host"] != true;
    let gpu = || -> Result<_> { Ok(Gpu::open(ordinal.ok_or("the device is not one GPU")?)?) };

    let start = Instant::now();
    let engine = Engine::new(device)?;
    let engine_seconds = start.elapsed().as_secs_f64();

    let to_upload = inputs.iter().filter(|_| on_device);
    let uploaded: Vec<_> = to_upload.map(|(_, array)| engine.upload(array)).collect::<keopsc::Result<_>>()?;
    let mut args = blocks.as_ref().map_or_else(Args::new, |blocks| Args::new().blocks(blocks));
    for (position, (name, array)) in inputs.iter().enumerate() {
        args = if on_device { args.with(name, &uploaded[position]) } else { args.with(name, array) };
    }

    let mut warm = None;
    while let Some(request) = receive()? {
        let start = Instant::now();
        let since_launch = || engine_seconds + start.elapsed().as_secs_f64();
        let target = || -> Result<Target> { Ok(text(&request, "target")?.parse()?) };
        let answer = match text(&request, "do")? {
            "name target" => json!({ "target": target()?.to_string() }),
            "name gpu" => json!({ "name": gpu()?.name(), "multiprocessors": gpu()?.multiprocessors() }),
            "precompile" => {
                let kernels = engine.precompile(&reduction(job)?, target()?, T::DTYPE)?;
                json!({ "seconds": since_launch(), "kernels": kernels })
            }
            "emit" => {
                let reduction = reduction(job)?;
                fs::write(text(&request, "path")?, reduction.emit(Emit::Cubin, target()?, T::DTYPE)?)?;
                json!({ "explanation": reduction.explain(target()?, T::DTYPE)? })
            }
            "plan" => {
                let plan = &warm.insert(Warm::new(job, &engine, &args, on_device)?).plan;
                json!({ "seconds": since_launch(), "engine": plan.engine().to_string() })
            }
            "time afresh" => {
                let engine = Engine::new(text(job, "device")?.parse()?)?;
                warm.as_mut().ok_or("there is no plan yet")?.time_afresh(&engine, &args)?
            }
            "time kernels" => {
                let seconds = request["seconds"].as_f64().unwrap_or(0.0);
                warm.as_mut().ok_or("there is no plan yet")?.time_kernels(&*gpu()?, seconds, &args)?
            }
            _ => warm.as_mut().ok_or("there is no plan yet")?.answer(&engine, &request, &args)?,
        };
        println!("{answer}");
    }
    Ok(())
}
