//! A reduction, compiled and sized for arrays of given shapes.

use std::fmt;
use std::marker::PhantomData;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Instant;

use keopsc_runtime::strided::Strided;
use ndarray::ArrayViewMut1;
use smallvec::SmallVec;

use super::binding::{Binding, Matched, describe_shape};
use super::{Args, Destination, Engine, EngineKind, Output, Reduction, inspect, unbroadcast};
use crate::compile::{Code, Executable};
use crate::error::{Error, Result};
use crate::float::Float;
use crate::graph::Varies;
use crate::language::Shape;
use crate::run::{
    Bound, Chunking, Data, Dims, Job, Kept, Monitor, Problem, Progress, ProgressCallback, for_each_line,
    zeroed,
};
use crate::{cpu, cuda};

/// What a plan has cost.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Report {
    kernels_compiled: usize,
    compile_seconds: f64,
    planned_bytes: usize,
    peak_bytes: usize,
    pairs_evaluated: u64,
    launches: u64,
}

impl Report {
    /// The kernels that planning had to compile: 0 if the cache had them all.
    pub fn kernels_compiled(&self) -> usize {
        self.kernels_compiled
    }

    /// The time that planning spent compiling and loading kernels.
    pub fn compile_seconds(&self) -> f64 {
        self.compile_seconds
    }

    /// As [`Plan::memory`].
    pub fn planned_bytes(&self) -> usize {
        self.planned_bytes
    }

    /// The working memory that the latest run used.
    pub fn peak_bytes(&self) -> usize {
        self.peak_bytes
    }

    /// The pairs that the latest run visited, in all its passes.
    pub fn pairs_evaluated(&self) -> u64 {
        self.pairs_evaluated
    }

    /// How many work lists the latest run gave to its pair kernels.
    pub fn launches(&self) -> u64 {
        self.launches
    }
}

#[derive(Default)]
pub(super) struct Workspace {
    cpu: cpu::Workspace,
    cuda: cuda::Workspace,
}

enum Layout {
    Cpu(cpu::Layout),
    Cuda(cuda::Layout),
}

/// A reduction, compiled and sized. Made by [`Engine::plan`].
///
/// It runs on any arrays of the shapes, and with the ranges, that it was planned for. Its workspace is allocated by
/// the first run, and reused by the others.
pub struct Plan<T> {
    engine: Engine,
    reduction: Reduction,
    matched: Arc<Matched>,
    executable: Arc<Executable>,
    problem: Problem,
    kept: Kept,
    layout: Layout,
    /// Of the variables, then of the outputs.
    shapes: Vec<Dims>,
    /// What summing gradients over broadcast axes takes.
    summing_bytes: usize,
    workspace: Option<Workspace>,
    callback: Option<Box<ProgressCallback>>,
    report: Report,
    element: PhantomData<T>,
}

impl<T> fmt::Debug for Plan<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan")
            .field("reduction", &self.reduction)
            .field("report", &self.report)
            .finish_non_exhaustive()
    }
}

impl<T> Drop for Plan<T> {
    fn drop(&mut self) {
        self.workspace.take().into_iter().for_each(|workspace| self.engine.keep_workspace(workspace));
    }
}

impl<T: Float> Plan<T> {
    pub(super) fn new(
        engine: &Engine,
        reduction: &Reduction,
        binding: &Binding<'_, T>,
        args: &Args<'_, T>,
    ) -> Result<Self> {
        let (instance, geometry, kept) = (binding.instance(), &binding.geometry, binding.kept(args)?);
        let mut report = Report::default();
        let executable = match engine.loaded(instance, T::DTYPE) {
            Some(executable) => executable,
            None => {
                let start = Instant::now();
                let (executable, compiled) = engine.load(instance, T::DTYPE)?;
                (report.kernels_compiled, report.compile_seconds) = (compiled, start.elapsed().as_secs_f64());
                executable
            }
        };
        let program = &executable.program;
        let problem = Problem::new(program, geometry.clone(), &kept);
        let summed = instance.outputs.iter().filter_map(|output| {
            if let Shape::Like(id) = output.shape { Some(&binding.variables[id.0]) } else { None }
        });
        let summed = summed.filter(|variable| unbroadcast::is_broadcast(variable, geometry));
        let summing_bytes =
            summed.map(|variable| unbroadcast::bytes(variable, geometry)).fold(0, usize::saturating_add);
        let budget = engine.budget().map(|budget| budget.saturating_sub(summing_bytes));
        let (bytes, layout) = match &executable.code {
            Code::Interpreter(code) | Code::Native(code) => {
                let layout = cpu::Layout::new::<T>(program, code, &problem, engine.pool().threads(), budget);
                (layout.bytes, Layout::Cpu(layout))
            }
            Code::Cuda(gpu, _) => {
                let output_bytes = instance.outputs.iter().map(|output| {
                    let element = if output.is_indices { size_of::<i64>() } else { size_of::<T>() };
                    geometry
                        .leading_shape(output.extent)
                        .into_iter()
                        .fold(output.dim * element, usize::saturating_mul)
                });
                let layout = cuda::Layout::new(
                    program,
                    &problem,
                    &binding.variables,
                    output_bytes,
                    gpu.multiprocessors(),
                    budget,
                );
                (layout.bytes, Layout::Cuda(layout))
            }
        };
        report.planned_bytes = bytes.saturating_add(summing_bytes);
        if let Some(budget) = engine.budget().filter(|&budget| budget < report.planned_bytes) {
            return Err(Error::input(format!("a memory budget of {budget} bytes is too small for this job"))
                .advise(format!("the smallest that works is {} bytes", report.planned_bytes)));
        }
        let shapes = binding.variables.iter().map(|variable| variable.shape.clone());
        let shapes =
            shapes.chain(instance.outputs.iter().map(|&output| binding.shape_of(output).0)).collect();
        Ok(Self {
            engine: engine.clone(),
            reduction: reduction.clone(),
            matched: Arc::clone(&binding.matched),
            executable,
            problem,
            kept,
            layout,
            shapes,
            summing_bytes,
            workspace: None,
            callback: None,
            report,
            element: PhantomData,
        })
    }

    /// The engine that it runs on.
    pub fn engine(&self) -> EngineKind {
        match self.executable.code {
            Code::Interpreter(_) => EngineKind::Interpreter,
            Code::Native(_) => EngineKind::Native,
            Code::Cuda(..) => EngineKind::Cuda,
        }
    }

    /// The bytes of working memory that a run takes, beside the caller's arrays. On a GPU, that includes the copies
    /// of the arrays that are on the host.
    pub fn memory(&self) -> usize {
        self.report.planned_bytes
    }

    /// The shape of each output.
    pub fn output_shapes(&self) -> Vec<Vec<usize>> {
        self.shapes[self.matched.instance.variables.len()..].iter().map(|shape| shape.to_vec()).collect()
    }

    /// What planning and the latest run have cost.
    pub fn report(&self) -> Report {
        self.report
    }

    /// Describes the plan for a person.
    pub fn explain(&self) -> String {
        let chunkings = match &self.layout {
            Layout::Cpu(layout) => layout.chunkings(),
            Layout::Cuda(layout) => layout.chunkings(),
        };
        let (program, geometry) = (&self.executable.program, &self.problem.geometry);
        let passes = inspect::explanation(&self.matched.instance, program, |number| {
            let Chunking { band, splits, lanes, window, .. } = chunkings[number];
            Some(format!(
                "bands of {band} rows, {lanes} rows a round, {window} columns a window, {splits} to a band in parallel"
            ))
        });
        let sizes =
            format!("N = {}, M = {}, batch {}", geometry.n, geometry.m, describe_shape(&geometry.batch));
        let pairs = self.problem.pairs(program);
        format!(
            "engine: {}\n{passes}sizes: {sizes}\npairs: {pairs}\nworking memory: {} bytes\n",
            self.engine(),
            self.memory()
        )
    }

    /// Sets what is called, on the thread that runs the plan, as the work goes on. `Break` cancels the run, which
    /// leaves its destinations partly written.
    pub fn on_progress(&mut self, callback: impl Fn(Progress) -> ControlFlow<()> + Send + Sync + 'static) {
        self.callback = Some(Box::new(callback));
    }

    /// Runs, and returns every output, values before indices.
    pub fn run(&mut self, args: &Args<'_, T>) -> Result<Vec<Output<T>>> {
        self.run_bound(&self.bind(args)?)
    }

    /// Runs a reduction that has one output, into the caller's memory.
    pub fn run_into<'d>(
        &mut self,
        args: &Args<'_, T>,
        destination: impl Into<Destination<'d, T>>,
    ) -> Result<()> {
        self.run_into_all(args, &mut [destination.into()])
    }

    /// Runs into the caller's memory, with one destination for each output.
    pub fn run_into_all(
        &mut self,
        args: &Args<'_, T>,
        destinations: &mut [Destination<'_, T>],
    ) -> Result<()> {
        self.execute(&self.bind(args)?, destinations)
    }

    fn bind<'a>(&self, args: &'a Args<'_, T>) -> Result<Binding<'a, T>> {
        let binding = Binding::new(&self.reduction, args)?;
        let (planned, given) = (&self.matched.instance.variables, &binding.instance().variables);
        let replan = "make a new plan; that compiles nothing unless a dimension changes";
        if !Arc::ptr_eq(&self.matched, &binding.matched) && planned != given {
            let list =
                |variables: &[_]| variables.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
            return Err(Error::input(format!("the plan is for {}, not for {}", list(planned), list(given)))
                .advise(replan));
        }
        if let Some(number) =
            (0..planned.len()).find(|&number| binding.variables[number].shape != self.shapes[number])
        {
            let (found, expected) =
                (describe_shape(&binding.variables[number].shape), describe_shape(&self.shapes[number]));
            return Err(Error::input(format!(
                "`{}` has shape {found}, but the plan is for {expected}",
                planned[number].label()
            ))
            .advise(replan));
        }
        if binding.kept(args)? != self.kept {
            return Err(Error::input("the ranges or blocks are not those of the plan").advise(replan));
        }
        Ok(binding)
    }

    pub(super) fn run_bound(&mut self, binding: &Binding<'_, T>) -> Result<Vec<Output<T>>> {
        let shapes = &self.shapes[binding.variables.len()..];
        let outputs = binding
            .instance()
            .outputs
            .iter()
            .zip(shapes)
            .map(|(output, shape)| Output::zeros(shape, output.is_indices));
        let mut outputs = outputs.collect::<Result<Vec<_>>>()?;
        self.execute(binding, &outputs.iter_mut().map(Output::as_destination).collect::<SmallVec<[_; 2]>>())?;
        Ok(outputs)
    }

    fn execute(&mut self, binding: &Binding<'_, T>, destinations: &[Destination<'_, T>]) -> Result<()> {
        let (instance, geometry) = (binding.instance(), &binding.geometry);
        if destinations.len() != instance.outputs.len() {
            return Err(Error::input(format!(
                "there are {} outputs, and {} destinations",
                instance.outputs.len(),
                destinations.len()
            )));
        }
        let outputs = destinations.iter().zip(&instance.outputs).enumerate();
        let outputs = outputs.map(|(number, (destination, &output))| {
            destination.bind(number, output, binding.shape_of(output))
        });
        let outputs = outputs.collect::<Result<Vec<_>>>()?;
        self.check_devices(binding, &outputs)?;

        // A gradient by a broadcast variable is first made for every batch element.
        let mut in_full = Vec::new();
        for (number, output) in
            outputs.iter().enumerate().filter(|(_, output)| unbroadcast::is_broadcast(output, geometry))
        {
            let len = geometry.batches().saturating_mul(unbroadcast::element_len(output));
            in_full.push((number, zeroed::<T>(len, "a gradient")?));
        }
        let mut written = outputs.clone();
        for (number, values) in &mut in_full {
            let data = Data::Values(Strided::of_mut(ArrayViewMut1::from(&mut values[..])));
            written[*number] =
                Bound::compact(data, geometry, outputs[*number].varies, instance.outputs[*number].dim);
        }
        self.run_job(&binding.variables, &written)?;
        drop(written);
        in_full
            .iter()
            .try_for_each(|(number, values)| unbroadcast::sum_into(values, geometry, &outputs[*number]))
    }

    fn check_devices(&self, binding: &Binding<'_, T>, outputs: &[Bound<'_, T>]) -> Result<()> {
        let own = if let Code::Cuda(gpu, _) = &self.executable.code { Some(gpu.ordinal()) } else { None };
        for (number, array) in binding.variables.iter().chain(outputs).enumerate() {
            if let Data::Device(buffer) = array.data
                && own != Some(buffer.gpu().ordinal())
            {
                let name = binding
                    .instance()
                    .variables
                    .get(number)
                    .map_or("a destination".into(), |variable| format!("`{}`", variable.label()));
                let runs = own.map_or("the CPU".into(), |ordinal| format!("GPU {ordinal}"));
                return Err(Error::input(format!(
                    "{name} is on GPU {}, and the plan runs on {runs}",
                    buffer.gpu().ordinal()
                )));
            }
        }
        Ok(())
    }

    fn run_job(&mut self, variables: &[Bound<'_, T>], outputs: &[Bound<'_, T>]) -> Result<()> {
        let (program, sparse) = (&self.executable.program, self.kept != Kept::All);
        outputs.iter().filter(|output| sparse && output.varies == Varies::PAIR).try_for_each(clear)?;
        let monitor = Monitor::new(self.callback.as_deref(), self.problem.pairs(program));
        let job = Job { problem: &self.problem, variables, outputs, monitor: &monitor };
        let workspace = self.workspace.get_or_insert_with(|| self.engine.take_workspace());
        match (&self.executable.code, &self.layout) {
            (Code::Interpreter(code) | Code::Native(code), Layout::Cpu(layout)) => {
                cpu::run(program, code, layout, &job, self.engine.pool(), &mut workspace.cpu)?
            }
            (Code::Cuda(gpu, code), Layout::Cuda(layout)) => {
                cuda::run(program, code, layout, &job, sparse, gpu, &mut workspace.cuda)?
            }
            _ => unreachable!("the layout was made for the code"),
        }
        monitor.report();
        self.report.peak_bytes = monitor.peak_bytes.into_inner() as usize + self.summing_bytes;
        (self.report.pairs_evaluated, self.report.launches) =
            (monitor.pairs.into_inner(), monitor.launches.into_inner());
        Ok(())
    }
}

/// Pairs that are not visited have the value 0.
fn clear<T: Float>(output: &Bound<'_, T>) -> Result<()> {
    match output.data {
        Data::Values(values) => for_each_line(&output.shape, &output.strides, |offset, stride, len| {
            values.write(offset, stride, len, |_| T::default());
            Ok(())
        }),
        Data::Device(buffer) => Ok(buffer.zero(0, buffer.bytes())?),
        Data::Indices(_) | Data::Foreign(_) => Ok(()),
    }
}
