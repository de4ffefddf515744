//! A reduction, compiled and sized for arrays of given shapes.

mod chunks;
mod dense;
mod execute;
mod far;
mod launch;
mod listed;
mod listing;
mod sizing;

use std::fmt;
use std::marker::PhantomData;
use std::ops::ControlFlow;
use std::sync::Arc;

use smallvec::SmallVec;

use self::dense::Dense;
pub(super) use self::far::FarState;
use self::listed::Listed;
use super::binding::{Binding, Matched, describe_shape};
use super::instance::Instance;
use super::{Args, Destination, Engine, EngineKind, Output, Reduction, Report, Usage};
use crate::api::{Float, Workspace};
use crate::base::{Error, Result, bad_input};
use crate::compiler::graph::Varies;
use crate::compiler::language::Variable;
use crate::exec::diagnostics::PairKernel;
use crate::exec::{
    Bound, Budget, Dims, Executable, Geometry, Memory, PairList, Place, Placement, Progress,
    ProgressCallback, Settings,
};

/// A reduction, compiled and sized. Made by [`Engine::plan`].
///
/// It runs on any arrays of the shapes, and with the ranges or the list of pairs, that it was planned for. Its workspace is allocated by
/// the first run, and reused by the others.
pub struct Plan<T> {
    engine: Engine,
    reduction: Reduction,
    matched: Arc<Matched>,
    method: Method,
    /// What runs first, if the formula has look-ups.
    check: Option<Box<Plan<T>>>,
    /// Whether it is on the CPU only because it is tiny.
    has_left_gpu: bool,
    geometry: Geometry,
    /// The caller's ranges, blocks and list.
    ranges: Option<Vec<[usize; 4]>>,
    blocks: Option<Vec<[usize; 2]>>,
    list: Option<PairList>,
    budget: Budget,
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

enum Method {
    Dense(Box<Dense>),
    Listed(Box<Listed>),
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
        let (mut report, pairs) = (
            Report::default(),
            binding.pairs.map_or_else(
                || kept.pairs(geometry),
                |list| (list.len() * binding.geometry_of(Varies::PAIR).batches()) as u64,
            ),
        );
        // Only compiled code can reach a device's arrays.
        let work =
            if binding.variables.iter().all(|array| array.data.is_on_host()) { pairs } else { u64::MAX };
        let compiler = if keeps_gpu || reduction.settings().accuracy > 0.0 {
            engine
        } else {
            engine.for_host_job(work, instance)
        };
        let mut load = |instance: &Instance| {
            let (executable, (kernels, seconds)) = compiler.executable(instance, T::DTYPE, work)?;
            report.kernels_compiled += kernels;
            report.compile_seconds += seconds;
            Ok(executable)
        };
        let has_left_gpu = !std::ptr::eq(compiler, engine);
        let (planned_bytes, method) = match binding.pairs {
            Some(_) => Listed::new(engine, binding, budget, &mut load)
                .map(|own| (own.memory.largest(), Method::Listed(Box::new(own)))),
            None => Dense::new((engine, reduction, binding), (kept, budget), has_left_gpu, &mut load)
                .map(|(own, bytes)| (bytes, Method::Dense(Box::new(own)))),
        }?;
        report.planned_bytes = planned_bytes;
        let check = binding.of_check().map(|binding| {
            let exact = reduction
                .with_settings(Settings { pruning: reduction.settings().pruning, ..Settings::DENSE });
            Self::for_arrays(engine, &exact, &binding, budget, keeps_gpu).map(Box::new)
        });
        let check = check.transpose()?;
        if let Some(Self { report: own, .. }) = check.as_deref() {
            report.planned_bytes = report.planned_bytes.max(own.planned_bytes);
            report.kernels_compiled += own.kernels_compiled;
            report.compile_seconds += own.compile_seconds;
        }
        let shapes = binding.variables.iter().map(|variable| Dims::from_slice(&variable.shape));
        let shapes =
            shapes.chain(instance.outputs.iter().map(|&output| binding.shape_of(output).0)).collect();
        Ok(Self {
            engine: engine.clone(),
            reduction: reduction.clone(),
            matched: Arc::clone(&binding.matched),
            method,
            check,
            has_left_gpu,
            geometry: geometry.clone(),
            ranges: binding.ranges.map(<[_]>::to_vec),
            blocks: binding.blocks.map(<[_]>::to_vec),
            list: binding.pairs.cloned(),
            budget,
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
        self.executables()[0].kind
    }

    fn executables(&self) -> &[Arc<Executable>] {
        match &self.method {
            Method::Dense(dense) => std::slice::from_ref(&dense.executable),
            Method::Listed(listed) => &listed.executables,
        }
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
        matches!(&self.method, Method::Dense(dense) if dense.interpolates())
    }

    pub(crate) fn planned(&self) -> Memory {
        let own = match &self.method {
            Method::Dense(dense) => dense.planned(),
            Method::Listed(listed) => listed.memory.clone(),
        };
        self.check.iter().fold(own, |own, check| own.max(&check.planned()))
    }

    /// By the latest run. A workspace may hold more, from a larger job.
    pub(crate) fn used(&self) -> Memory {
        let held = self.workspace.as_ref().map(Workspace::held).unwrap_or_default();
        held.min(&self.planned()).with(None, self.host_peak)
    }

    /// The shape of each output. For `ArgWhere`, it is that of the counts or the flags from which the list is made.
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
        match self.engine() {
            EngineKind::Cuda => {
                crate::exec::cuda::pair_kernels(&self.executables()[0].program, &self.launches)
            }
            _ => Vec::new(),
        }
    }

    /// Whether it does without tensor cores because they failed their check.
    #[doc(hidden)]
    pub fn lacks_tensor_cores(&self) -> bool {
        self.executables().iter().any(|executable| executable.lacks_tensor_cores)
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
        let Geometry { n, m, batch, .. } = &self.geometry;
        let sizes = format!("N = {n}, M = {m}, batch {}", describe_shape(batch));
        let is_waiting = self.executables().iter().any(|executable| executable.deferred.is_some());
        let waiting = if is_waiting { ", until compiling pays" } else { "" };
        let method = match &self.method {
            Method::Dense(dense) => dense.explain(self, sizes),
            Method::Listed(listed) => listed.explain(&self.matched.instance, sizes),
        };
        let mut text =
            format!("engine: {}{waiting}\n{method}working memory: {} bytes\n", self.engine(), self.memory());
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
        let outcome = self.bind(args).and_then(|binding| {
            binding.check_has_shapes()?;
            T::execute(self, &binding, destinations)
        });
        self.engine.ranks().agree(outcome)
    }

    fn bind<'a>(&self, args: &'a Args<'_, T>) -> Result<Binding<'a, T>> {
        let binding = T::bind(&self.reduction, args)?;
        let (planned, given) = (&self.matched.instance.variables, &binding.instance().variables);
        let replan = "make a new plan; that compiles nothing unless a dimension changes";
        if !Arc::ptr_eq(&self.matched, &binding.matched) && planned != given {
            let list = |variables: &[Variable]| {
                let text = |own: &Variable| format!("{own}{}", own.limb.map_or("", |_| " of integers"));
                variables.iter().filter(|own| own.is_visible()).map(text).collect::<Vec<_>>().join(", ")
            };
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
        } else if binding.pairs != self.list.as_ref() {
            return Err(Error::input("the listed pairs are not those of the plan").advise(replan));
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
        if self.matched.recipe.is_where() {
            T::list(self, binding, outputs.swap_remove(0))
        } else {
            Ok(outputs)
        }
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
