//! Runs a plan, one slab after another.

use smallvec::SmallVec;

use super::far::FarPlan;
use super::sizing::{Sizer, Sizing};
use super::{Plan, placement};
use crate::api::binding::Binding;
use crate::api::summed::{self, DeviceMemory, Summed};
use crate::api::{Destination, Float, Workspace, shortened};
use crate::base::{Result, bad_input, lock};
use crate::compiler::graph::Varies;
use crate::exec::cuda::{Element, LoadUtilities};
use crate::exec::{Bound, Budget, Data, Executor, Job, Kept, Monitor, Settings};

/// Where pruning visits more than this share of the pairs, a forecast looks at the far field too.
const SKIPS_LITTLE: f64 = 0.05;

type Arrays<'a, T> = SmallVec<[Bound<'a, T>; 8]>;

/// What the slabs of one run share.
struct Run<'a, 'b, T> {
    sizer: Sizer<'a, 'b, T>,
    sizing: &'a mut Sizing,
    far: Option<&'a mut FarPlan>,
    planned_bytes: &'a mut usize,
    monitor: &'a Monitor<'a>,
    workspace: Workspace,
    /// The most that a slab has taken on a device.
    device_peak: usize,
}

impl<T: Float> Plan<T> {
    pub(in crate::api) fn execute(
        &mut self,
        binding: &Binding<'_, T>,
        destinations: &[Destination<'_, T>],
    ) -> Result<()> {
        let (wanted, mut outputs) = (&binding.instance().outputs, Arrays::new());
        if destinations.len() != wanted.len() {
            return Err(bad_input!(
                "there are {} outputs, and {} destinations",
                wanted.len(),
                destinations.len()
            ));
        }
        for (number, (destination, &output)) in destinations.iter().zip(wanted).enumerate() {
            outputs.push(destination.bind(number, output, binding.shape_of(output))?);
        }
        if self.has_left_gpu && !binding.variables.iter().chain(&outputs).all(|array| array.data.is_on_host())
        {
            let mut plan = Self::for_arrays(&self.engine, &self.reduction, binding, self.budget, true)?;
            plan.callback = self.callback.take();
            *self = plan;
        }
        placement(&self.engine, &self.executable, &binding.variables, &outputs, binding.instance())?;
        self.compile_if_due(binding);
        let has_gaps = self.ranges.is_some() || self.blocks.is_some();
        outputs.iter().filter(|output| has_gaps && output.varies == Varies::PAIR).try_for_each(clear)?;
        let shorter = self.shorter_variables(binding);
        for (output, short) in outputs.iter_mut().zip(self.shortened.iter().flat_map(|short| &short.outputs))
        {
            pad(&self.engine, output, short.padding)?;
            *output = shortened::view(output, short.dim);
        }

        let (engine, budget) = (&self.engine, self.budget);
        let monitor = Monitor::new(self.callback.as_deref(), self.sizing.pairs);
        let (executor, settings) = (engine.executor(&self.executable, budget), self.reduction.settings());
        let mut far = self.far.as_mut().and_then(|far| far.as_deref_mut().ok());
        far.iter_mut().for_each(|far| (far.findings, far.compiled) = Default::default());
        let mut run = Run {
            far,
            sizer: Sizer { engine, executor, binding, kept: &self.kept, settings },
            sizing: &mut self.sizing,
            planned_bytes: &mut self.report.planned_bytes,
            monitor: &monitor,
            workspace: self.workspace.take().unwrap_or_else(|| match budget {
                Budget::Part(_) => Workspace::default(),
                _ => engine.take_workspace(),
            }),
            device_peak: 0,
        };
        // A failure drops the workspace. That waits for what is queued on a GPU, which may use the caller's arrays.
        run.slabs(shorter.as_deref().unwrap_or(&binding.variables), &outputs)?;
        let Run { workspace, device_peak, .. } = run;
        self.workspace = Some(workspace);
        if let Some(Ok(far)) = &self.far {
            monitor.skip_the_rest();
            self.report.error = Some(far.findings.error);
            self.report.kernels_compiled += far.compiled.0;
            self.report.compile_seconds += far.compiled.1;
        }
        monitor.report();
        self.host_peak = monitor.peak_bytes.into_inner() as usize + self.sizing.shards.request.extra_bytes;
        self.report.peak_bytes = self.host_peak.max(device_peak);
        self.report.pairs_skipped = monitor.skipped.into_inner();
        (self.report.pairs_evaluated, self.report.launches) =
            (monitor.pairs.into_inner(), monitor.launches.into_inner());
        self.share = Some(self.report.share_visited());
        self.launches = std::mem::take(&mut lock(&monitor.pair_kernels));
        self.executable.deferred.iter().for_each(|deferred| deferred.add(self.pairs));
        Ok(())
    }

    /// Moves to compiled code once the runs so far would have paid for it, if that keeps to the memory of the plan.
    fn compile_if_due(&mut self, binding: &Binding<'_, T>) {
        if !self.may_compile
            || self.executable.deferred.as_ref().is_none_or(|deferred| !deferred.is_due(self.pairs))
        {
            return;
        }
        self.may_compile = false;
        if let Ok(mut plan) = Self::new(&self.engine, &self.reduction, binding, Budget::Part(self.memory()))
            && plan.memory() <= self.memory()
        {
            (plan.callback, plan.report.planned_bytes) = (self.callback.take(), self.memory());
            *self = plan;
        }
    }

    fn shorter_variables<'a>(&self, binding: &Binding<'a, T>) -> Option<Vec<Bound<'a, T>>> {
        let variables = binding.variables.iter().zip(&self.shortened.as_ref()?.variables);
        Some(variables.map(|(array, short)| shortened::view(array, short.dim)).collect())
    }

    pub(in crate::api) fn share_for(&mut self, binding: &Binding<'_, T>) -> Result<f64> {
        let placement =
            placement(&self.engine, &self.executable, &binding.variables, &[], binding.instance())?;
        let slab = self.sizing.slabs.get(0);
        let (geometry, variables) =
            (slab.geometry(&binding.geometry), binding.variables.iter().map(|array| slab.view(array)));
        let variables: Arrays<'_, T> = variables.collect();
        if let Some(Ok(far)) = &mut self.far {
            return far.forecast(&geometry, &variables);
        }
        let (share, settings) = (
            1.0 - self.skipped(binding)? as f64 / self.sizing.pairs.max(1) as f64,
            self.reduction.settings(),
        );
        self.advice.clear();
        if settings.tolerance > 0.0 && self.far.is_none() && share > SKIPS_LITTLE {
            let accuracy = settings.tolerance.clamp(T::DTYPE.pick(1e-5, 1e-12), 1e-2);
            let (executor, settings) =
                (self.engine.executor(&self.executable, self.budget), Settings { accuracy, ..settings });
            let sizer = Sizer { engine: &self.engine, executor, binding, kept: &self.kept, settings };
            if let Ok(mut far) = sizer.far(&self.reduction, &self.sizing, &placement) {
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

    fn skipped(&self, binding: &Binding<'_, T>) -> Result<u64> {
        let (engine, Sizing { slabs, problem, shards, .. }) = (&self.engine, &self.sizing);
        let (executor, settings) =
            (engine.executor(&self.executable, self.budget), self.reduction.settings());
        let sizer = Sizer { engine, executor, binding, kept: &self.kept, settings };
        let (shorter, monitor) = (self.shorter_variables(binding), &Monitor::default());
        let skipped = |number| {
            let (slab, request) =
                (slabs.get(number), (shards.request.placement.clone(), shards.request.extra_bytes));
            let own = (slabs.count() > 1).then(|| sizer.problem(slabs, &slab));
            let held = || executor.everywhere(usize::MAX);
            let planned =
                own.as_ref().map(|own| executor.plan(own, request, self.memory(), &held)).transpose()?;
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
        let (Sizing { slabs, problem, shards, .. }, workspace) = (&mut *self.sizing, &mut self.workspace);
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
