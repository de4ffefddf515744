//! A plan over all the pairs, or those of ranges and blocks. It runs one slab after another.

use std::sync::Arc;

use smallvec::SmallVec;

use super::far::FarPlan;
use super::launch::Load;
use super::sizing::{Sizer, Sizing};
use super::{Plan, placement};
use crate::api::binding::Binding;
use crate::api::instance::Instance;
use crate::api::summed::{self, DeviceMemory, Summed};
use crate::api::{Engine, Float, Reduction, Report, Workspace, inspect, shortened};
use crate::base::Result;
use crate::compiler::graph::Varies;
use crate::compiler::separable::Obstacle;
use crate::exec::cuda::{Element, LoadUtilities};
use crate::exec::{Bound, Budget, Data, Executable, Executor, Job, Kept, Memory, Monitor, Settings};

/// Where pruning visits more than this share of the pairs, a forecast looks at the far field too.
const SKIPS_LITTLE: f64 = 0.05;

pub type Arrays<'a, T> = SmallVec<[Bound<'a, T>; 8]>;

pub struct Dense {
    /// What runs in place of the matched instance, if its K is far too large.
    shortened: Option<Arc<Instance>>,
    pub executable: Arc<Executable>,
    /// Whether it may still move from the interpreter to compiled code.
    pub may_compile: bool,
    /// The pairs of one kernel.
    pub pairs: u64,
    /// The pairs of each batch element, if there are slabs to make problems for.
    kept: Kept,
    pub sizing: Sizing,
    /// What runs in place of the executable, if the reduction has an accuracy; or why nothing does.
    far: Option<std::result::Result<Box<FarPlan>, Obstacle>>,
    /// What the latest forecast found that an accuracy would gain.
    advice: String,
}

/// What a method is told of its plan.
pub type Context<'a, 'b, T> = (&'a Engine, &'a Reduction, &'a Binding<'b, T>);

/// What the slabs of one run share.
struct Run<'a, 'b, T> {
    sizer: Sizer<'a, 'b, T>,
    sizing: &'a mut Sizing,
    far: Option<&'a mut FarPlan>,
    planned_bytes: &'a mut usize,
    monitor: &'a Monitor<'a>,
    workspace: &'a mut Workspace,
    /// The most that a slab has taken on a device.
    device_peak: usize,
}

impl Dense {
    /// Also gives the most memory that it takes in any one place.
    pub fn new<T: Float>(
        (engine, reduction, binding): Context<'_, '_, T>,
        (kept, budget): (Kept, Budget),
        has_left_gpu: bool,
        load: Load<'_>,
    ) -> Result<(Self, usize)> {
        let instance = binding.instance();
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
        let sizing = sizer.choose(binding.matched.recipe.rows(), &placement)?;
        let far = (settings.accuracy > 0.0).then(|| sizer.far(reduction, &sizing, &placement).map(Box::new));
        let bytes = match &far {
            Some(Ok(far)) => far.memory().largest() + sizing.shards.request.extra_bytes,
            _ => sizing.largest.largest(),
        };
        let (may_compile, pairs) =
            (!matches!(far, Some(Ok(_))) && !has_left_gpu, kept.pairs(&binding.geometry));
        let kept = if sizing.slabs.count() > 1 { kept } else { Kept::All };
        Ok((
            Self { shortened, executable, may_compile, pairs, kept, sizing, far, advice: String::new() },
            bytes,
        ))
    }

    pub fn interpolates(&self) -> bool {
        matches!(self.far, Some(Ok(_)))
    }

    pub fn planned(&self) -> Memory {
        let Sizing { slabs, shards, largest, .. } = &self.sizing;
        match &self.far {
            Some(Ok(far)) => far.memory() + Memory::host(shards.request.extra_bytes),
            _ if slabs.count() > 1 => shards.memory.clone().max(largest),
            _ => shards.memory.clone(),
        }
    }

    pub fn explain<T: Float>(&self, plan: &Plan<T>, mut sizes: String) -> String {
        let (program, Sizing { slabs, problem, shards, .. }) = (&self.executable.program, &self.sizing);
        let instance = self.shortened.as_deref().unwrap_or(&plan.matched.instance);
        let kernels = inspect::explanation(instance, program, |number| {
            let pruning = crate::prune::describe(shards, number, &program.kernels[number], problem.pruning);
            [shards.describe(number, plan.engine.ranks())].into_iter().chain(pruning).collect()
        });
        if slabs.count() > 1 {
            sizes += &format!(", in {} slabs", slabs.count());
        }
        let pairs = if slabs.count() > 1 { self.sizing.pairs } else { problem.pairs(program) };
        let visited =
            plan.share.map_or(String::new(), |share| format!("share visited: {:.3}%\n", 100.0 * share));
        let accuracy = plan.reduction.settings().accuracy;
        let far = match &self.far {
            None => self.advice.clone(),
            Some(Err(obstacle)) => format!("far field: not used, since {obstacle}\n"),
            Some(Ok(far)) => {
                let found = plan
                    .report
                    .error
                    .map_or(String::new(), |error| format!(", and the check found {error:.1e}"));
                format!("far field: the accuracy is {accuracy:e}{found}\n{}", far.findings.describe())
            }
        };
        format!("{kernels}sizes: {sizes}\npairs: {pairs}\n{visited}{far}")
    }

    /// Returns the most that it took on a device.
    pub fn run<T: Float>(
        &mut self,
        ((engine, reduction, binding), budget): (Context<'_, '_, T>, Budget),
        mut outputs: Arrays<'_, T>,
        (monitor, workspace, report): (&Monitor<'_>, &mut Workspace, &mut Report),
    ) -> Result<usize> {
        let has_gaps = binding.ranges.is_some() || binding.blocks.is_some();
        outputs.iter().filter(|output| has_gaps && output.varies == Varies::PAIR).try_for_each(clear)?;
        let shorter = self.shorter_variables(binding);
        for (output, short) in outputs.iter_mut().zip(self.shortened.iter().flat_map(|short| &short.outputs))
        {
            pad(engine, output, short.padding)?;
            *output = shortened::view(output, short.dim);
        }
        let (executor, settings) = (engine.executor(&self.executable, budget), reduction.settings());
        let mut far = self.far.as_mut().and_then(|far| far.as_deref_mut().ok());
        far.iter_mut().for_each(|far| (far.findings, far.compiled) = Default::default());
        let mut run = Run {
            far,
            sizer: Sizer { engine, executor, binding, kept: &self.kept, settings },
            sizing: &mut self.sizing,
            planned_bytes: &mut report.planned_bytes,
            monitor,
            workspace,
            device_peak: 0,
        };
        run.slabs(shorter.as_deref().unwrap_or(&binding.variables), &outputs)?;
        let device_peak = run.device_peak;
        if let Some(Ok(far)) = &self.far {
            monitor.skip_the_rest();
            report.error = Some(far.findings.error);
            report.kernels_compiled += far.compiled.0;
            report.compile_seconds += far.compiled.1;
        }
        self.executable.deferred.iter().for_each(|deferred| deferred.add(self.pairs));
        Ok(device_peak)
    }

    fn shorter_variables<'a, T: Float>(&self, binding: &Binding<'a, T>) -> Option<Vec<Bound<'a, T>>> {
        let variables = binding.variables.iter().zip(&self.shortened.as_ref()?.variables);
        Some(variables.map(|(array, short)| shortened::view(array, short.dim)).collect())
    }

    /// `bytes` is the plan's memory.
    pub fn share_for<T: Float>(
        &mut self,
        context @ (engine, reduction, binding): Context<'_, '_, T>,
        budget: Budget,
        bytes: usize,
    ) -> Result<f64> {
        let placement = placement(engine, &self.executable, &binding.variables, &[], binding.instance())?;
        let slab = self.sizing.slabs.get(0);
        let (geometry, variables) =
            (slab.geometry(&binding.geometry), binding.variables.iter().map(|array| slab.view(array)));
        let variables: Arrays<'_, T> = variables.collect();
        if let Some(Ok(far)) = &mut self.far {
            return far.forecast(&geometry, &variables);
        }
        let (share, settings) = (
            1.0 - self.skipped(context, budget, bytes)? as f64 / self.sizing.pairs.max(1) as f64,
            reduction.settings(),
        );
        self.advice.clear();
        if settings.tolerance > 0.0 && self.far.is_none() && share > SKIPS_LITTLE {
            let accuracy = settings.tolerance.clamp(T::DTYPE.pick(1e-5, 1e-12), 1e-2);
            let (executor, settings) =
                (engine.executor(&self.executable, budget), Settings { accuracy, ..settings });
            let sizer = Sizer { engine, executor, binding, kept: &self.kept, settings };
            if let Ok(mut far) = sizer.far(reduction, &self.sizing, &placement) {
                let gain = share / far.forecast(&geometry, &variables)?;
                if gain >= 2.0 {
                    self.advice = format!(
                        "far field: an accuracy of {accuracy:e} would visit {gain:.0} times fewer pairs\n"
                    );
                }
            }
        }
        Ok(share)
    }

    fn skipped<T: Float>(
        &self,
        (engine, reduction, binding): Context<'_, '_, T>,
        budget: Budget,
        bytes: usize,
    ) -> Result<u64> {
        let Sizing { slabs, problem, shards, .. } = &self.sizing;
        let (executor, settings) = (engine.executor(&self.executable, budget), reduction.settings());
        let sizer = Sizer { engine, executor, binding, kept: &self.kept, settings };
        let (shorter, monitor) = (self.shorter_variables(binding), &Monitor::default());
        let skipped = |number| {
            let (slab, request) =
                (slabs.get(number), (shards.request.placement.clone(), shards.request.extra_bytes));
            let own = (slabs.count() > 1).then(|| sizer.problem(slabs, &slab));
            let held = || executor.everywhere(usize::MAX);
            let planned = own.as_ref().map(|own| executor.plan(own, request, bytes, &held)).transpose()?;
            let variables =
                shorter.as_deref().unwrap_or(&binding.variables).iter().map(|array| slab.view(array));
            let (problem, variables) =
                (own.as_ref().unwrap_or(problem), &variables.collect::<Arrays<'_, T>>()[..]);
            let job = Job { problem, variables, outputs: &[], temporaries: &[], monitor, permutation: None };
            crate::prune::skipped(executor, planned.as_ref().unwrap_or(shards), &job)
        };
        (0..slabs.count()).map(skipped).sum()
    }
}

impl<T: Float> Run<'_, '_, T> {
    fn slabs(&mut self, variables: &[Bound<'_, T>], outputs: &[Bound<'_, T>]) -> Result<()> {
        let (whole, slabs) = (&self.sizer.binding.geometry, &self.sizing.slabs);
        if slabs.count() == 1 && !outputs.iter().any(|output| slabs.overlap(output, whole)) {
            return self.slab(variables, outputs, false);
        }
        let slabs = slabs.clone();
        let largest = &slabs.get(0);
        let on_device =
            outputs.iter().filter(|output| slabs.overlap(output, whole) && !output.data.is_on_host());
        let bytes = on_device.clone().map(|output| summed::bytes(output, largest, whole)).sum();
        let device =
            match on_device.clone().find_map(|output| output.data.device()).map(|buffer| buffer.gpu()) {
                Some(gpu) => Some((self.sizer.engine.utilities(gpu)?, self.workspace.lend(gpu, bytes)?)),
                None => None,
            };
        let mut end = 0;
        let summed = |output| {
            slabs
                .overlap(output, whole)
                .then(|| {
                    let memory =
                        device.as_ref().filter(|_| !output.data.is_on_host()).map(|(utilities, buffer)| {
                            let next = end + summed::bytes(output, largest, whole);
                            DeviceMemory {
                                utilities,
                                buffer: buffer.device(),
                                offset: std::mem::replace(&mut end, next),
                            }
                        });
                    Summed::new(output, memory, largest, whole)
                })
                .transpose()
        };
        let mut sums = outputs.iter().map(summed).collect::<Result<SmallVec<[_; 4]>>>()?;
        for slab in (0..slabs.count()).map(|number| slabs.get(number)) {
            let (geometry, problem) = (slab.geometry(whole), &mut self.sizing.problem);
            let moves_pairs = slabs.cuts_rows() && *self.sizer.kept != Kept::All;
            let is_new = moves_pairs
                || (&geometry.batch, geometry.n, geometry.m)
                    != (&problem.geometry.batch, problem.geometry.n, problem.geometry.m);
            match is_new {
                true => *problem = self.sizer.problem(&slabs, &slab),
                false => problem.geometry.first = geometry.first,
            }
            let written: Arrays<'_, T> = (outputs.iter().zip(&mut sums))
                .map(|(output, sum)| {
                    sum.as_mut().map_or_else(|| Ok(slab.view(output)), |sum| sum.part(&geometry))
                })
                .collect::<Result<_>>()?;
            self.slab(
                &variables.iter().map(|array| slab.view(array)).collect::<Arrays<'_, T>>(),
                &written,
                is_new,
            )?;
            drop(written);
            sums.iter_mut().flatten().try_for_each(|sum| sum.add(&slab, &geometry))?;
        }
        sums.into_iter().flatten().try_for_each(Summed::finish)
    }

    /// `is_new` says that the problem has changed since it was fitted.
    fn slab(&mut self, variables: &[Bound<'_, T>], outputs: &[Bound<'_, T>], is_new: bool) -> Result<()> {
        let (Sizing { slabs, problem, shards, .. }, workspace) = (&mut *self.sizing, &mut *self.workspace);
        let Sizer { engine, executor: executor @ Executor { executable, budget, .. }, binding, .. } =
            self.sizer;
        if let Some(far) = &mut self.far {
            far.run((self.monitor, workspace), &problem.geometry, [variables, outputs])?;
            self.device_peak = workspace.held().with(None, self.device_peak).largest();
            return Ok(());
        }
        let placement = placement(engine, executable, variables, outputs, binding.instance())?;
        let planned = &mut shards.request.placement;
        if is_new || *planned != placement {
            // With fewer arrays to stream, the job still keeps to what was planned.
            let keeps = placement.streams_no_more_than(planned);
            let most = if keeps && *planned != placement { *self.planned_bytes } else { usize::MAX };
            // Until it succeeds, no run may take the old plan for this problem's.
            planned.on_host.clear();
            let new = executor
                .plan(problem, (placement, shards.request.extra_bytes), most, &|| workspace.held())?;
            *shards = budget.check(&new.memory).map(|()| new)?;
            *self.planned_bytes = if keeps { *self.planned_bytes } else { 0 };
        }
        let hold = if slabs.count() > 1 { budget.bytes().min(*self.planned_bytes) } else { budget.bytes() };
        executor.open(
            (problem, shards),
            (workspace, hold),
            [&|| engine.release_workspaces(), &|| engine.unload_kernels()],
        )?;
        *self.planned_bytes = shards.memory.largest().max(*self.planned_bytes);
        self.device_peak = shards.memory.clone().with(None, self.device_peak).largest();
        if executor.communicator.size() > 1 {
            let shapes: Vec<_> = variables.iter().chain(outputs).map(|array| &array.shape).collect();
            let job =
                (binding.instance().listing(), T::DTYPE, shapes, &*slabs, problem.pairs(&executable.program));
            executor.communicator.agree_on(executor.fingerprint(shards, job), Ok(()))?;
        }
        let job =
            Job { problem, variables, outputs, temporaries: &[], monitor: self.monitor, permutation: None };
        executor.run(shards, &job, workspace)
    }
}

/// Pairs that are not visited have the value 0.
fn clear<T: Float>(output: &Bound<'_, T>) -> Result<()> {
    match output.data {
        Data::Device(buffer) => Ok(buffer.zero(0, buffer.bytes())?),
        _ => output.fill(|_| T::default()),
    }
}

/// Indices become -1.
fn pad<T: Float>(engine: &impl LoadUtilities, output: &Bound<'_, T>, value: f64) -> Result<()> {
    let (Data::Device(buffer), Some(address)) = (output.data, output.device_address()) else {
        return output.fill(|_| T::from_f64(value));
    };
    engine.utilities(buffer.gpu())?.sum_axes(
        &output.shape,
        None,
        (address, Element::real::<T>(), &output.strides),
        Some(value),
    )
}
