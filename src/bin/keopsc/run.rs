//! `keopsc run`.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use keopsc::{Float, Plan};
use serde_json::{Value, json};

use crate::failure::{Result, bad_input, counted};
use crate::formula::Formula;
use crate::inputs::Inputs;
use crate::job::Job;
use crate::options::{FloatType, RunOptions};
use crate::progress::Bar;
use crate::records::Records;
use crate::write::destination::{Delivery, Destination};
use crate::write::format::Item;
use crate::write::store::{FileLayout, Store};
use crate::{engine, trace};

pub fn execute(options: &RunOptions) -> Result<()> {
    let formula = Formula::new(&options.formula)?.pruned(&options.pruning)?;
    let (destinations, records) = Records::start(&options.output, &options.records)?;
    let inputs = Inputs::load(&options.arrays, &formula)?;
    let destinations = destinations.into_iter().map(|own| own.on_grid(inputs.grid())).collect();
    let grad = &options.formula.grad;
    match options.formula.dtype.map_or_else(|| inputs.default_precision(), Ok)? {
        FloatType::F32 => run(options, &Job::<f32>::new(formula, &inputs, grad)?, destinations, records),
        FloatType::F64 => run(options, &Job::<f64>::new(formula, &inputs, grad)?, destinations, records),
    }
}

fn run<T: Float + Item>(
    options: &RunOptions,
    job: &Job<T>,
    destinations: Vec<Destination>,
    records: Records,
) -> Result<()> {
    let args = job.args();
    let kinds = job.reduction.outputs_are_indices(&args)?;
    let destinations = one_for_each(kinds.len(), destinations)?;
    let engine = engine::build(&options.engine)?;
    let outputs = destinations.iter().zip(&job.layouts).zip(kinds);
    let outputs =
        outputs.map(|((destination, layout), is_indices)| Output::reserve(destination, layout, is_indices));
    let mut outputs = outputs.collect::<Result<Vec<_>>>()?;

    let start = Instant::now();
    let mut plan = engine.plan(&job.reduction, &args)?;
    // Planning, less compiling, is part of what one run costs.
    let planning = start.elapsed().saturating_sub(Duration::from_secs_f64(plan.report().compile_seconds()));
    let (shapes, mut lists) = (plan.output_shapes(), Vec::new());
    let mut memory: Vec<_> =
        outputs.iter_mut().zip(&shapes).map(|(output, shape)| output.memory(shape)).collect();
    let once = |plan: &mut Plan<T>| match job.reduction.lists_pairs() {
        true => plan.run(&args).map(|found| lists = found),
        false => plan.run_into_all(&args, &mut memory),
    };
    let best = planning + best_run(&mut plan, once, options.records.repeat)?;
    tracing::info!("{} pairs in {best:.3?} on the {} engine", plan.report().pairs_evaluated(), plan.engine());

    let mut delivery = Delivery::default();
    tracing::trace_span!(target: trace::TIMELINE, "write")
        .in_scope(|| outputs.into_iter().try_for_each(|output| output.deliver(&mut delivery)))?;
    for (destination, list) in
        destinations.iter().zip(lists.into_iter().filter_map(keopsc::Output::into_indices))
    {
        let row_axes = (list.ndim() - 1).max(1);
        delivery.write(destination, |out| destination.format().write(list.view(), row_axes, out))?;
    }
    records.commit(delivery, &figures(&plan, best))
}

fn best_run<T: Float + Item>(
    plan: &mut Plan<T>,
    mut once: impl FnMut(&mut Plan<T>) -> keopsc::Result<()>,
    repeats: usize,
) -> Result<Duration> {
    let (bar, repeats_done) = (Bar::start(), Arc::new(AtomicUsize::new(0)));
    if let Some(bar) = bar.clone() {
        let repeats_done = Arc::clone(&repeats_done);
        plan.on_progress(move |progress| {
            let share = progress.done() as f64 / progress.total().max(1) as f64;
            bar.show("", (repeats_done.load(Relaxed) as f64 + share) / repeats as f64, "");
            ControlFlow::Continue(())
        });
    }
    let mut best = Duration::MAX;
    for _ in 0..repeats {
        let start = Instant::now();
        once(plan)?;
        best = best.min(start.elapsed());
        repeats_done.fetch_add(1, Relaxed);
    }
    bar.iter().for_each(Bar::clear);
    Ok(best)
}

enum Output<'a, T> {
    Values(Store<'a, T>),
    Indices(Store<'a, i64>),
}

impl<'a, T: Float + Item> Output<'a, T> {
    fn reserve(destination: &'a Destination, layout: &'a FileLayout, is_indices: bool) -> Result<Self> {
        match is_indices {
            true => Store::reserve(destination, layout).map(Self::Indices),
            false => Store::reserve(destination, layout).map(Self::Values),
        }
    }

    fn memory(&mut self, shape: &[usize]) -> keopsc::Destination<'_, T> {
        match self {
            Self::Values(store) => store.view_mut(shape).into(),
            Self::Indices(store) => keopsc::Destination::indices(store.view_mut(shape)),
        }
    }

    fn deliver(self, delivery: &mut Delivery) -> Result<()> {
        match self {
            Self::Values(store) => store.deliver(delivery),
            Self::Indices(store) => store.deliver(delivery),
        }
    }
}

fn one_for_each(outputs: usize, destinations: Vec<Destination>) -> Result<Vec<Destination>> {
    if destinations.is_empty() {
        return Ok((0..outputs).map(|_| Destination::stdout()).collect());
    }
    if destinations.len() != outputs {
        let (outputs, files) = (counted(outputs, "output"), counted(destinations.len(), "file"));
        return Err(bad_input!("the run has {outputs}, but -o names {files}")
            .fix("give one -o for each output: values before indices, gradients in the order of --grad"));
    }
    destinations.iter().for_each(Destination::warn_of_unknown_format);
    Ok(destinations)
}

fn figures<T: Float>(plan: &Plan<T>, best: Duration) -> Value {
    let report = plan.report();
    let memory = plan.usage().into_iter().map(|usage| {
        let place = usage.gpu().map_or("host".into(), |ordinal| format!("cuda:{ordinal}"));
        (place, json!({"planned_bytes": usage.planned_bytes(), "peak_bytes": usage.peak_bytes()}))
    });
    json!({
        "engine": plan.engine().to_string(),
        "kernels_compiled": report.kernels_compiled(),
        "compile_seconds": report.compile_seconds(),
        "run_seconds": best.as_secs_f64(),
        "planned_bytes": report.planned_bytes(),
        "peak_bytes": report.peak_bytes(),
        "memory": memory.collect::<Value>(),
        "pairs_evaluated": report.pairs_evaluated(),
        "share_visited": report.share_visited(),
        "measured_error": report.measured_error(),
        "launches": report.launches(),
    })
}
