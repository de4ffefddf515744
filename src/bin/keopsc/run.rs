//! `keopsc run`.

use std::fmt::Debug;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use keopsc::{Output, Plan};
use ndarray::ArrayD;
use npyz::AutoSerialize;

use crate::failure::{Failure, Result, counted};
use crate::formula::Formula;
use crate::inputs::Inputs;
use crate::job::{self, Element, Job, Layout};
use crate::options::{Precision, RunOptions};
use crate::progress::Bar;
use crate::write::destination::{Delivery, Destination};
use crate::write::format::Format;

pub fn execute(options: &RunOptions) -> Result<()> {
    let formula = Formula::new(&options.formula)?;
    let mut destinations = Destination::check_all(options.output.iter().chain(&options.report))?;
    let report = destinations.pop_if(|_| options.report.is_some());
    let inputs = Inputs::load(&options.arrays)?;
    let grad = &options.formula.grad;
    match options.formula.dtype.unwrap_or_else(|| inputs.default_precision()) {
        Precision::F32 => run(options, &Job::<f32>::new(formula, &inputs, grad)?, destinations, report),
        Precision::F64 => run(options, &Job::<f64>::new(formula, &inputs, grad)?, destinations, report),
    }
}

fn run<T: Element>(
    options: &RunOptions,
    job: &Job<T>,
    destinations: Vec<Destination>,
    report: Option<Destination>,
) -> Result<()> {
    let destinations = one_for_each(job.layouts.len(), destinations)?;
    let args = job.args();
    let engine = job::engine(&options.engine)?;
    let start = Instant::now();
    let mut plan = engine.plan(&job.reduction, &args)?;
    // Planning, less compiling, is part of what one run costs.
    let planning = start.elapsed().saturating_sub(Duration::from_secs_f64(plan.report().compile_seconds()));
    let bar = Bar::watch(&mut plan, options.repeat);
    let (mut outputs, mut best) = (Vec::new(), Duration::MAX);
    for _ in 0..options.repeat {
        // Freed first, so that repeats take no more memory than one run.
        outputs.clear();
        let start = Instant::now();
        outputs = plan.run(&args)?;
        best = best.min(planning + start.elapsed());
        bar.next_repeat();
    }
    drop(bar);
    tracing::info!("{} pairs in {best:.3?} on the {} engine", plan.report().pairs_evaluated(), plan.engine());

    let mut delivery = Delivery::default();
    for ((output, layout), destination) in outputs.iter().zip(&job.layouts).zip(&destinations) {
        let format = Format::named_by(destination.name()).unwrap_or(Format::Csv);
        delivery.write(destination, |out| match output {
            Output::Values(values) => write_array(values, layout, format, out),
            Output::Indices(indices) => write_array(indices, layout, format, out),
            _ => Err(io::Error::other("this kind of output has no file format")),
        })?;
    }
    if let Some(destination) = &report {
        delivery.write(destination, |out| writeln!(out, "{:#}", figures(&plan, best)))?;
    }
    delivery.commit()
}

fn one_for_each(outputs: usize, destinations: Vec<Destination>) -> Result<Vec<Destination>> {
    if destinations.is_empty() {
        return Ok((0..outputs).map(|_| Destination::stdout()).collect());
    }
    if destinations.len() != outputs {
        let (outputs, files) = (counted(outputs, "output"), counted(destinations.len(), "file"));
        return Err(Failure::input(format!("the run has {outputs}, but -o names {files}"))
            .fix("give one -o for each output: values before indices, gradients in the order of --grad"));
    }
    for path in destinations.iter().map(Destination::name).filter(|path| Format::named_by(path).is_none()) {
        if path.extension().is_some_and(|extension| extension != "txt") {
            tracing::warn!("{} will hold CSV: the only other format is .npy", path.display());
        }
    }
    Ok(destinations)
}

fn write_array<A>(array: &ArrayD<A>, layout: &Layout, format: Format, out: &mut dyn Write) -> io::Result<()>
where
    A: AutoSerialize + Clone + Debug,
{
    let array = array.to_shape(layout.shape.as_slice()).map_err(io::Error::other)?;
    format.write(array.view(), layout.row_axes, out)
}

fn figures<T: Element>(plan: &Plan<T>, best: Duration) -> serde_json::Value {
    let report = plan.report();
    serde_json::json!({
        "engine": plan.engine().to_string(),
        "kernels_compiled": report.kernels_compiled(),
        "compile_seconds": report.compile_seconds(),
        "run_seconds": best.as_secs_f64(),
        "planned_bytes": report.planned_bytes(),
        "peak_bytes": report.peak_bytes(),
        "pairs_evaluated": report.pairs_evaluated(),
        "launches": report.launches(),
    })
}
