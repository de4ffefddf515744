//! The CUDA engine. All its device memory is one workspace: copies of the host's arrays, temporaries and panels.

mod launch;
mod sizes;
mod staging;

use std::sync::Arc;

use keopsc_runtime::cuda::{Buffer, Function, Gpu, Module};

use sizes::Sizes;
use staging::Placed;
pub use staging::upload;

use crate::emit::cuda::{LANES, PointKernel, Variant};
use crate::error::Result;
use crate::float::Float;
use crate::lower::{Pass, Program};
use crate::run::{Band, Bound, Chunking, Data, Job, Problem, zeroed};
use crate::schedule::Products;

/// Every piece of the workspace starts on a multiple of this.
const ALIGNMENT: usize = 256;

fn padded(bytes: usize) -> usize {
    bytes.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX)
}

/// The kernels of one pass, loaded.
pub struct PassCode {
    points: [Option<Function>; 4],
    /// Tall and short.
    pairs: [Option<Function>; 2],
    tensor_check: Option<Function>,
}

impl PassCode {
    pub fn new(pass: &Pass, module: &Module) -> std::result::Result<Self, keopsc_runtime::Error> {
        let mut code = Self { points: Default::default(), pairs: Default::default(), tensor_check: None };
        for kernel in PointKernel::ALL.into_iter().filter(|kernel| kernel.exists(pass)) {
            code.points[kernel as usize] = Some(module.function(kernel.name())?);
        }
        for variant in Variant::all(pass) {
            code.pairs[variant as usize] = Some(module.function(variant.name())?);
        }
        if pass.schedule.products == Products::TensorCores {
            code.tensor_check = Some(module.function("check_products")?);
        }
        Ok(code)
    }

    /// Compares this pass's products on tensor cores, if it has any, with plain arithmetic on a small input.
    pub fn tensor_cores_agree(&self, gpu: &Arc<Gpu>) -> Result<bool> {
        let Some(check) = &self.tensor_check else { return Ok(true) };
        let (buffer, mut agree) = (gpu.alloc(size_of::<[i32; LANES]>())?, [0i32; LANES]);
        check.launch(1, LANES, &[buffer.address()])?;
        buffer.download(0, &mut agree)?;
        Ok(agree == [1; LANES])
    }
}

/// It is kept from call to call, and grows only for a larger job.
#[derive(Default)]
pub struct Workspace {
    buffer: Option<Buffer>,
    bands: Vec<Band>,
}

/// How a job is cut up, and the device memory that this takes.
pub struct Layout {
    passes: Vec<Sizes>,
    temporary_bytes: usize,
    pass_bytes: usize,
    pub bytes: usize,
}

impl Layout {
    /// `output_bytes` has the size of each output. Takes the smallest pieces if the budget is too small for any.
    pub fn new<T: Float>(
        program: &Program,
        problem: &Problem,
        variables: &[Bound<'_, T>],
        output_bytes: impl Iterator<Item = usize>,
        multiprocessors: usize,
        budget: Option<usize>,
    ) -> Self {
        let temporary_bytes = problem.temporary_bytes(program).map(padded).fold(0, usize::saturating_add);
        let fixed = variables
            .iter()
            .map(staging::bytes)
            .chain(output_bytes.map(padded))
            .fold(temporary_bytes, usize::saturating_add);
        let room = budget.map(|budget| budget.saturating_sub(fixed));
        let passes: Vec<Sizes> = (program.passes.iter().zip(&problem.patterns))
            .map(|(pass, pattern)| {
                Sizes::choose::<T>(pass, pattern, &problem.geometry, multiprocessors, room)
            })
            .collect();
        let pass_bytes = passes.iter().map(Sizes::bytes).max().unwrap_or(0);
        Self { passes, temporary_bytes, pass_bytes, bytes: fixed.saturating_add(pass_bytes) }
    }

    pub fn chunkings(&self) -> Vec<Chunking> {
        self.passes.iter().map(|sizes| sizes.chunking).collect()
    }
}

/// `sparse` says that some pairs are skipped, so that outputs for each pair must start as zeros.
pub fn run<T: Float>(
    program: &Program,
    code: &[PassCode],
    layout: &Layout,
    job: &Job<'_, T>,
    sparse: bool,
    gpu: &Arc<Gpu>,
    workspace: &mut Workspace,
) -> Result<()> {
    let problem = job.problem;
    let staged = job.variables.iter().chain(job.outputs).map(staging::bytes);
    let bytes = staged.fold(layout.temporary_bytes.saturating_add(layout.pass_bytes), usize::saturating_add);
    // The old one goes first, so that both are never held.
    let buffer = match workspace.buffer.take().filter(|buffer| buffer.bytes() >= bytes) {
        Some(buffer) => workspace.buffer.insert(buffer),
        None => workspace.buffer.insert(gpu.alloc(bytes)?),
    };
    job.monitor.note_bytes(bytes);

    let mut used = 0;
    let mut take = |bytes: usize| {
        used += bytes;
        used - bytes
    };
    let mut place = |bound| Placed::new(bound, buffer, take(staging::bytes(bound)));
    let variables: Vec<Placed<'_, T>> = job.variables.iter().map(&mut place).collect();
    let outputs: Vec<Placed<'_, T>> = job.outputs.iter().map(&mut place).collect();
    let shapes: Vec<Bound<'_, T>> = (program.temporaries.iter())
        .map(|temporary| {
            Bound::compact(Data::Device(buffer), &problem.geometry, temporary.varies, temporary.port.dim)
        })
        .collect();
    let temporaries: Vec<Placed<'_, T>> = (shapes.iter().zip(problem.temporary_bytes(program)))
        .map(|(bound, bytes)| Placed::within(bound, buffer, take(padded(bytes))))
        .collect();

    variables.iter().try_for_each(Placed::upload)?;
    outputs.iter().filter(|_| sparse).try_for_each(Placed::clear)?;
    for (((pass, code), sizes), pattern) in
        program.passes.iter().zip(code).zip(&layout.passes).zip(&problem.patterns)
    {
        let mut selected = None;
        if let Some(number) = pass.support {
            let mut indices = zeroed::<i64>(problem.temporary_len(program, number), "the selected indices")?;
            buffer.download(temporaries[number].offset, &mut indices)?;
            selected = Some(problem.select(program, pass, number, sizes.chunking.band, indices.into_iter()));
        }
        let run = launch::Run {
            pass,
            code,
            sizes,
            job,
            arrays: [&variables, &outputs, &temporaries],
            buffer,
            start: used,
        };
        run.run(selected.as_ref().unwrap_or(pattern), &mut workspace.bands)?;
    }
    // A fault in a kernel must be seen before any result is.
    gpu.synchronize()?;
    outputs.iter().try_for_each(Placed::download)
}
