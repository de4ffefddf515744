//! A reduction, compiled and sized for arrays of given shapes.

mod execute;
mod far;
mod sizing;

use std::fmt;
use std::marker::PhantomData;
use std::ops::ControlFlow;
use std::sync::Arc;

use smallvec::SmallVec;

use self::far::FarPlan;
pub(super) use self::far::FarState;
use self::sizing::{Sizer, Sizing};
use super::binding::{Binding, Matched, describe_shape};
use super::instance::Instance;
use super::{Args, Destination, Engine, EngineKind, Output, Reduction, Report, Usage, inspect, shortened};
use crate::api::{Float, Workspace};
use crate::base::{Error, Result, bad_input};
use crate::compiler::separable::Obstacle;
use crate::exec::diagnostics::PairKernel;
use crate::exec::{
    Bound, Budget, Dims, Executable, Geometry, Kept, Memory, Place, Placement, Progress, ProgressCallback,
};

/// A reduction, compiled and sized. Made by [`Engine::plan`].
///
/// It runs on any arrays of the shapes, and with the ranges, that it was planned for. Its workspace is allocated by
/// the first run, and reused by the others.
pub struct Plan<T> {
    engine: Engine,
    reduction: Reduction,
    matched: Arc<Matched>,
    /// What runs in place of the matched instance, if its K is far too large.
    shortened: Option<Arc<Instance>>,
    executable: Arc<Executable>,
    /// Whether it may still move from the interpreter to compiled code.
    may_compile: bool,
    /// Whether it is on the CPU only because it is tiny.
    has_left_gpu: bool,
    geometry: Geometry,
    /// The pairs of one kernel.
    pairs: u64,
    /// The pairs of each batch element, if there are slabs to make problems for.
    kept: Kept,
    /// The caller's ranges and blocks.
    ranges: Option<Vec<[usize; 4]>>,
    blocks: Option<Vec<[usize; 2]>>,
    budget: Budget,
    sizing: Sizing,
    /// What runs in place of the executable, if the reduction has an accuracy; or why nothing does.
    far: Option<std::result::Result<Box<FarPlan>, Obstacle>>,
    /// What the latest forecast found that an accuracy would gain.
    advice: String,
    /// Of the variables, then of the outputs.
    shapes: Vec<Dims>,
    workspace: Option<Workspace>,
    callback: Option<Box<ProgressCallback>>,
    report: Report,
    /// What the latest run used on the host.
    host_peak: usize,
    /// The share of the pairs that the latest run or forecast found.
    share: Option<f64>,
    /// What the latest run launched on GPUs.
    launches: SmallVec<[PairKernel; 4]>,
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
        self.release_workspace();
    }
}

impl<T> Plan<T> {
    /// Gives its workspace to the engine's other calls, until it runs again.
    pub fn release_workspace(&mut self) {
        let reusable = self.workspace.take().filter(|_| !matches!(self.budget, Budget::Part(_)));
        reusable.into_iter().for_each(|workspace| self.engine.keep_workspace(workspace));
    }
}

impl<T: Float> Plan<T> {
    pub(super) fn new(
        engine: &Engine,
        reduction: &Reduction,
        binding: &Binding<'_, T>,
        budget: Budget,
    ) -> Result<Self> {
        // A solver's plans are parts of a larger job.
        Self::for_arrays(engine, reduction, binding, budget, matches!(budget, Budget::Part(_)))
    }

    /// With `keeps_gpu`, even a tiny job stays on the engine's GPU.
    fn for_arrays(
        engine: &Engine,
        reduction: &Reduction,
        binding: &Binding<'_, T>,
        budget: Budget,
        keeps_gpu: bool,
    ) -> Result<Self> {
        reduction.settings().check_reach(T::DTYPE)?;
        let (instance, geometry, kept) = (binding.instance(), &binding.geometry, binding.kept()?);
        let (mut report, pairs) = (Report::default(), kept.pairs(geometry));
        // Only compiled code can reach a device's arrays.
        let work =
            if binding.variables.iter().all(|array| array.data.is_on_host()) { pairs } else { u64::MAX };
        let compiler = if keeps_gpu || reduction.settings().accuracy > 0.0 {
            engine
        } else {
            engine.for_host_job(work, instance)
        };
        let mut load = |instance: &Instance| {
            let (executable, compiled) = compiler.executable(instance, T::DTYPE, work)?;
            (report.kernels_compiled, report.compile_seconds) = compiled;
            Ok::<_, Error>(executable)
        };
        // The cache may have only the kernel for the whole K.
        let (executable, shortened) =
            match shortened::instance(reduction, binding)?.map(|short| (load(&short), short)) {
                Some((Ok(executable), short)) => (executable, Some(short)),
                _ => (load(instance)?, None),
            };
        let mut placement = placement(engine, &executable, &binding.variables, &[], instance)?;
        placement.on_host.extend(instance.outputs.iter().map(|output| Some(output.extent)));
        let (executor, settings) = (engine.executor(&executable, budget), reduction.settings());
        let sizer = Sizer { engine, executor, binding, kept: &kept, settings };
        let sizing = sizer.choose(reduction.recipe().rows(), &placement)?;
        let far = (settings.accuracy > 0.0).then(|| sizer.far(reduction, &sizing, &placement).map(Box::new));
        report.planned_bytes = match &far {
            Some(Ok(far)) => far.memory().largest() + sizing.shards.request.extra_bytes,
            _ => sizing.largest.largest(),
        };
        let shapes = binding.variables.iter().map(|variable| Dims::from_slice(&variable.shape));
        let shapes =
            shapes.chain(instance.outputs.iter().map(|&output| binding.shape_of(output).0)).collect();
        Ok(Self {
            engine: engine.clone(),
            reduction: reduction.clone(),
            matched: Arc::clone(&binding.matched),
            shortened,
            executable,
            may_compile: !matches!(far, Some(Ok(_))) && std::ptr::eq(compiler, engine),
            has_left_gpu: !std::ptr::eq(compiler, engine),
            far,
            advice: String::new(),
            geometry: geometry.clone(),
            pairs,
            kept: if sizing.slabs.count() > 1 { kept } else { Kept::All },
            ranges: binding.ranges.map(<[_]>::to_vec),
            blocks: binding.blocks.map(<[_]>::to_vec),
            budget,
            sizing,
            shapes,
            workspace: None,
            callback: None,
            report,
            host_peak: 0,
            share: None,
            launches: SmallVec::new(),
            element: PhantomData,
        })
    }

    /// The engine that it runs on.
    pub fn engine(&self) -> EngineKind {
        self.executable.kind
    }

    /// The most working memory that a run takes in any one place, in bytes. The caller's arrays do not count.
    pub fn memory(&self) -> usize {
        self.report.planned_bytes
    }

    /// The working memory on the host, and then on each GPU that has a part of the job.
    pub fn usage(&self) -> Vec<Usage> {
        let (planned, used) = (self.planned(), self.used());
        let gpus = self.engine.gpus().iter().map(Some).filter(|&place| planned.on(place) > 0);
        let usage = |place: Place<'_>| Usage {
            gpu: place.map(|gpu| gpu.ordinal()),
            planned_bytes: planned.on(place),
            peak_bytes: used.on(place),
        };
        [None].into_iter().chain(gpus).map(usage).collect()
    }

    pub(crate) fn interpolates(&self) -> bool {
        matches!(self.far, Some(Ok(_)))
    }

    pub(crate) fn planned(&self) -> Memory {
        let Sizing { slabs, shards, largest, .. } = &self.sizing;
        match &self.far {
            Some(Ok(far)) => far.memory() + Memory::host(shards.request.extra_bytes),
            _ if slabs.count() > 1 => shards.memory.clone().max(largest),
            _ => shards.memory.clone(),
        }
    }

    /// By the latest run. A workspace may hold more, from a larger job.
    pub(crate) fn used(&self) -> Memory {
        let held = self.workspace.as_ref().map(Workspace::held).unwrap_or_default();
        held.min(&self.planned()).with(None, self.host_peak)
    }

    /// The shape of each output.
    pub fn output_shapes(&self) -> Vec<Vec<usize>> {
        self.shapes[self.matched.instance.variables.len()..].iter().map(|shape| shape.to_vec()).collect()
    }

    /// What planning and the latest run have cost.
    pub fn report(&self) -> Report {
        self.report
    }

    /// Each variant of each kernel over all the pairs, with what it did in the latest run. A CPU has none.
    #[doc(hidden)]
    pub fn pair_kernels(&self) -> Vec<PairKernel> {
        match self.executable.kind {
            EngineKind::Cuda => crate::exec::cuda::pair_kernels(&self.executable.program, &self.launches),
            _ => Vec::new(),
        }
    }

    /// Whether it does without tensor cores because they failed their check.
    #[doc(hidden)]
    pub fn lacks_tensor_cores(&self) -> bool {
        self.executable.lacks_tensor_cores
    }

    /// The share of the pairs that a run on these arrays would visit. It orders the points, and with an accuracy sums a small
    /// sample of the pairs.
    ///
    /// A kernel whose terms need the result of an earlier one, as the gradient of a log-sum does, counts in full.
    pub fn forecast(&mut self, args: &Args<'_, T>) -> Result<f64> {
        let share = self.bind(args).and_then(|binding| T::forecast(self, &binding))?;
        Ok(*self.share.insert(share))
    }

    /// Describes the plan for a person. After a run or a [`Self::forecast`], that includes the share of pairs visited.
    pub fn explain(&self) -> String {
        let (program, geometry, Sizing { slabs, problem, shards, .. }) =
            (&self.executable.program, &self.geometry, &self.sizing);
        let instance = self.shortened.as_deref().unwrap_or(&self.matched.instance);
        let kernels = inspect::explanation(instance, program, |number| {
            let pruning = crate::prune::describe(shards, number, &program.kernels[number], problem.pruning);
            [shards.describe(number, self.engine.ranks())].into_iter().chain(pruning).collect()
        });
        let mut sizes =
            format!("N = {}, M = {}, batch {}", geometry.n, geometry.m, describe_shape(&geometry.batch));
        if slabs.count() > 1 {
            sizes += &format!(", in {} slabs", slabs.count());
        }
        let pairs = if slabs.count() > 1 { self.sizing.pairs } else { problem.pairs(program) };
        let waiting = self.executable.deferred.as_ref().map_or("", |_| ", until compiling pays");
        let visited =
            self.share.map_or(String::new(), |share| format!("share visited: {:.3}%\n", 100.0 * share));
        let accuracy = self.reduction.settings().accuracy;
        let far = match &self.far {
            None => self.advice.clone(),
            Some(Err(obstacle)) => format!("far field: not used, since {obstacle}\n"),
            Some(Ok(far)) => {
                let found = self
                    .report
                    .error
                    .map_or(String::new(), |error| format!(", and the check found {error:.1e}"));
                format!("far field: the accuracy is {accuracy:e}{found}\n{}", far.findings.describe())
            }
        };
        let mut text = format!(
            "engine: {}{waiting}\n{kernels}sizes: {sizes}\npairs: {pairs}\n{visited}{far}working memory: {} bytes\n",
            self.engine(),
            self.memory()
        );
        for Usage { gpu, planned_bytes, .. } in self.usage() {
            let place = gpu.map_or("the host".into(), |ordinal| format!("GPU {ordinal}"));
            text += &format!("  on {place}: {planned_bytes} bytes\n");
        }
        text
    }

    /// Sets what is called, on the thread that runs the plan, as the work goes on. `Break` cancels the run, which
    /// leaves its destinations partly written.
    pub fn on_progress(&mut self, callback: impl Fn(Progress) -> ControlFlow<()> + Send + Sync + 'static) {
        self.callback = Some(Box::new(callback));
    }

    /// Runs, and returns every output, values before indices.
    pub fn run(&mut self, args: &Args<'_, T>) -> Result<Vec<Output<T>>> {
        let outputs = self.bind(args).and_then(|binding| {
            binding.check_room_for_outputs()?;
            self.run_bound(&binding)
        });
        self.engine.ranks().agree(outputs)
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
        let outcome = self.bind(args).and_then(|binding| T::execute(self, &binding, destinations));
        self.engine.ranks().agree(outcome)
    }

    fn bind<'a>(&self, args: &'a Args<'_, T>) -> Result<Binding<'a, T>> {
        let binding = T::bind(&self.reduction, args)?;
        let (planned, given) = (&self.matched.instance.variables, &binding.instance().variables);
        let replan = "make a new plan; that compiles nothing unless a dimension changes";
        if !Arc::ptr_eq(&self.matched, &binding.matched) && planned != given {
            let list =
                |variables: &[_]| variables.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
            return Err(
                bad_input!("the plan is for {}, not for {}", list(planned), list(given)).advise(replan)
            );
        }
        if let Some(number) =
            (0..planned.len()).find(|&number| binding.variables[number].shape != self.shapes[number])
        {
            let (found, expected) =
                (describe_shape(&binding.variables[number].shape), describe_shape(&self.shapes[number]));
            return Err(bad_input!(
                "`{}` has shape {found}, but the plan is for {expected}",
                planned[number].label()
            )
            .advise(replan));
        }
        if (binding.ranges, binding.blocks) != (self.ranges.as_deref(), self.blocks.as_deref()) {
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
        T::execute(
            self,
            binding,
            &outputs.iter_mut().map(Output::as_destination).collect::<SmallVec<[_; 2]>>(),
        )?;
        Ok(outputs)
    }
}

/// Says where the variables and these outputs are, or why the plan cannot reach them.
fn placement<T: Float>(
    engine: &Engine,
    executable: &Executable,
    arrays: &[Bound<'_, T>],
    outputs: &[Bound<'_, T>],
    instance: &Instance,
) -> Result<Placement> {
    let gpus = if executable.kind == EngineKind::Cuda { engine.gpus() } else { &[] };
    let variables = arrays.len();
    let mut placement = Placement { on_host: SmallVec::new(), variables, holder: None };
    for (number, array) in arrays.iter().chain(outputs).enumerate() {
        placement.on_host.push(array.data.is_on_host().then_some(array.varies));
        let Some(buffer) = array.data.device() else { continue };
        let ordinal = buffer.gpu().ordinal();
        let device = gpus.iter().position(|gpu| gpu.ordinal() == ordinal);
        let obstacle = match (device, placement.holder) {
            _ if number >= variables && engine.ranks().size() > 1 => {
                "ranks exchange their results on the host".into()
            }
            _ if array.layout(&array.strides).is_uneven() => "its last two axes are not contiguous".into(),
            (Some(device), Some(holder)) if device != holder => {
                format!("another array is on GPU {}", gpus[holder].ordinal())
            }
            (Some(_), _) => {
                placement.holder = device;
                continue;
            }
            (None, _) if gpus.is_empty() => "the plan runs on the CPU".into(),
            (None, _) => {
                let ordinals: Vec<String> = gpus.iter().map(|gpu| gpu.ordinal().to_string()).collect();
                format!("the plan runs on GPU {}", ordinals.join(", "))
            }
        };
        let variable = instance.variables.get(number);
        let name = variable.map_or("a destination".into(), |variable| format!("`{}`", variable.label()));
        return Err(bad_input!("{name} is on GPU {ordinal}, and {obstacle}"));
    }
    Ok(placement)
}
