//! `keopsc compile`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use keopsc::solve::Estimator;
use keopsc::{Device, Dtype, Engine, ErrorKind, Reduction, Target};
use keopsc_runtime::cuda::{self, Gpu};

use crate::failure::{Failure, Result, bad_input, counted};
use crate::formula::Formula;
use crate::learn::kernel::PreparedFit;
use crate::options::{CompileOptions, KernelOptions, Stage};
use crate::write::destination::{Delivery, Destination, print};

pub fn execute(options: &CompileOptions) -> Result<()> {
    let fit = PreparedFit::new(&options.fit, &options.p, &options.formula.var)?;
    let formula =
        fit.as_ref().map_or_else(|| Formula::new(&options.formula), |fit| fit.entries().map(Formula::of))?;
    let gradient = match options.formula.grad.as_slice() {
        [] => None,
        variables => Some(formula.gradient(variables)?.0),
    };
    let targets = targets(&options.kernels)?;
    let dtypes = options.formula.dtype.map_or(vec![Dtype::F32, Dtype::F64], |dtype| vec![dtype.into()]);

    let mut delivery = Delivery::default();
    let emitted = gradient.as_ref().unwrap_or(&formula.reduction);
    let stage = options.kernels.emit;
    if let Some(stage) = stage {
        emit(emitted, stage, &targets, dtypes[0], &options.output, &mut delivery)?;
    }
    // The CPU engine compiles for any target, and takes no GPU context.
    let engine = Engine::new(Device::Cpu)?;
    for &target in &targets {
        let precompile = |&dtype| match &fit {
            Some(fit) => {
                Estimator::new(fit.kernel.clone()).precompile(&engine, fit.dim, fit.outputs, target, dtype)
            }
            None => {
                let reductions = [&formula.reduction].into_iter().chain(&gradient);
                reductions.map(|reduction| engine.precompile(reduction, target, dtype)).sum()
            }
        };
        match dtypes.iter().map(precompile).sum() {
            Ok(0) if stage.is_none() => print(&format!("{target}: every kernel is in the cache already\n"))?,
            Ok(count) if stage.is_none() => {
                print(&format!("{target}: compiled {}\n", counted(count, "kernel")))?
            }
            Ok(_) => {}
            // The IR and the source need no compiler, so they can be had where there is none.
            Err(error) if stage.is_some() && error.kind() == ErrorKind::Unavailable => {
                tracing::warn!("the kernels for {target} are not in the cache: {error}");
            }
            Err(error) => return Err(error.into()),
        }
    }
    delivery.commit()
}

/// The targets asked for, or else each kind of GPU present and the host. `--emit` takes the first of those.
pub fn targets(options: &KernelOptions) -> Result<Vec<Target>> {
    if !options.target.is_empty() {
        return Ok(options.target.clone());
    }
    let mut names = Vec::new();
    for ordinal in 0..cuda::device_count().unwrap_or(0) {
        let name = format!("sm_{}", Gpu::open(ordinal)?.arch());
        if !names.contains(&name) {
            names.push(name);
        }
    }
    if names.is_empty() && matches!(options.emit, Some(Stage::Ptx | Stage::Cubin)) {
        return Err(Failure::input("PTX and cubins are for a GPU, and there is none here")
            .fix("name one, as in --target sm_90"));
    }
    names.push("host".to_owned());
    let count = if options.emit.is_some() { 1 } else { names.len() };
    names[..count].iter().map(|name| Ok(name.parse()?)).collect()
}

/// Writes one stage of the kernel for each target.
pub fn emit(
    reduction: &Reduction,
    stage: Stage,
    targets: &[Target],
    dtype: Dtype,
    paths: &[PathBuf],
    delivery: &mut Delivery,
) -> Result<()> {
    let destinations = match paths {
        [] if targets.len() == 1 || stage != Stage::Cubin => {
            targets.iter().map(|_| Destination::stdout()).collect()
        }
        paths if paths.len() == targets.len() => Destination::check_all(paths)?,
        paths => {
            let (targets, files) = (counted(targets.len(), "target"), counted(paths.len(), "file"));
            return Err(bad_input!("--emit writes for {targets}, but -o names {files}")
                .fix("give one -o for each --target"));
        }
    };
    if stage == Stage::Cubin && io::stdout().is_terminal() && destinations.iter().any(Destination::is_stdout)
    {
        return Err(
            Failure::input("a cubin is binary, and would garble the terminal").fix("name a file with -o")
        );
    }
    for (&target, destination) in targets.iter().zip(&destinations) {
        let bytes = reduction.emit(stage.into(), target, dtype)?;
        delivery.write(destination, |out| out.write_all(&bytes))?;
    }
    Ok(())
}
