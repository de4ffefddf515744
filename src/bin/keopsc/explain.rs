//! `keopsc explain`: the plan of a run, or the kernels for a target. Nothing is run.

use std::path::PathBuf;

use keopsc::Float;

use crate::failure::{Failure, Result};
use crate::formula::Formula;
use crate::inputs::{Inputs, Variable};
use crate::job::Job;
use crate::learn::kernel::PreparedFit;
use crate::options::{ExplainOptions, FloatType, RunOptions};
use crate::write::destination::{Delivery, Destination};
use crate::write::format::Format;
use crate::{compile, engine};

pub fn execute(ExplainOptions { run: options, kernels, fit }: &ExplainOptions) -> Result<()> {
    let fit = PreparedFit::new(fit, &options.arrays.p, &options.formula.var)?;
    let mut formula = match &fit {
        Some(fit) => Formula::of(fit.entries()?),
        None => Formula::new(&options.formula)?.pruned(&options.pruning)?,
    };
    // A command line copied from `run` must not put text in place of that run's results.
    let paths: Vec<PathBuf> =
        options.output.iter().filter(|path| Format::named_by(path).is_none()).cloned().collect();
    let inputs = Inputs::load(&options.arrays, &formula)?;
    let has_arrays = fit.is_none() && !inputs.variables.is_empty();
    let default = || if has_arrays { inputs.default_precision() } else { Ok(FloatType::F32) };
    let precision = options.formula.dtype.map_or_else(default, Ok)?;
    if has_arrays && kernels.target.is_empty() && kernels.emit.is_none() {
        return deliver(&paths, || match precision {
            FloatType::F32 => plan::<f32>(options, formula, &inputs),
            FloatType::F64 => plan::<f64>(options, formula, &inputs),
        });
    }

    if has_arrays && options.formula.var.is_empty() {
        let aliases: Vec<String> = inputs.variables.iter().map(Variable::alias).collect();
        formula.reduction = formula.reduction.declare(aliases.iter().map(String::as_str))?;
    }
    let varied: Vec<&str> = inputs.tangents.iter().map(|(name, _)| name.as_str()).collect();
    let reduction = match options.formula.grad.as_slice() {
        [] if varied.is_empty() => formula.reduction,
        [] => formula.directional(&varied)?.0,
        variables => formula.gradient(variables)?.0,
    };
    let (targets, dtype) = (compile::targets(kernels)?, precision.into());
    if let Some(stage) = kernels.emit {
        let mut delivery = Delivery::default();
        compile::emit(&reduction, stage, &targets, dtype, &paths, &mut delivery)?;
        return delivery.commit();
    }
    deliver(&paths, || {
        let texts = targets.iter().map(|&target| Ok(reduction.explain(target, dtype)?.trim_end().to_owned()));
        Ok(texts.collect::<Result<Vec<_>>>()?.join("\n\n"))
    })
}

fn plan<T: Float>(options: &RunOptions, formula: Formula, inputs: &Inputs) -> Result<String> {
    let job = Job::<T>::new(formula, inputs, &options.formula.grad)?;
    let mut plan = engine::build(&options.engine)?.plan(&job.reduction, &job.args())?;
    plan.forecast(&job.args())?;
    Ok(plan.explain())
}

fn deliver(paths: &[PathBuf], explanation: impl FnOnce() -> Result<String>) -> Result<()> {
    if paths.len() > 1 {
        return Err(
            Failure::input("explain has one output, but -o names several files").fix("give one -o, or none")
        );
    }
    let destination = Destination::check_all(paths)?.pop().unwrap_or_else(Destination::stdout);
    let text = explanation()?;
    let mut delivery = Delivery::default();
    delivery.write(&destination, |out| writeln!(out, "{}", text.trim_end()))?;
    delivery.commit()
}
