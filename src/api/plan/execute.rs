//! What every run of a plan does, whatever its method.

use super::dense::Arrays;
use super::{Method, Plan, placement};
use crate::api::binding::Binding;
use crate::api::{Destination, Float, Output, Workspace};
use crate::base::{Result, bad_input, lock};
use crate::compiler::graph::LIMB_BITS;
use crate::compiler::language::Check;
use crate::exec::{Budget, Dims, Monitor};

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
            outputs.push(destination.bind(
                number,
                output,
                binding.shape_of(output),
                binding.as_bound(output.extent),
            )?);
        }
        if self.has_left_gpu && !binding.variables.iter().chain(&outputs).all(|array| array.data.is_on_host())
        {
            let mut plan = Self::for_arrays(&self.engine, &self.reduction, binding, self.budget, true)?;
            plan.callback = self.callback.take();
            *self = plan;
        }
        placement(&self.engine, &self.executables()[0], &binding.variables, &outputs, binding.instance())?;
        self.compile_if_due(binding);
        let checked = self.check_look_ups(binding)?;

        // A failure drops the workspace. That waits for what is queued on a GPU, which may use the caller's arrays.
        let (mut workspace, engine) = (self.take_workspace(), &self.engine);
        let (total, extra_bytes) = match &self.method {
            Method::Dense(dense) => (dense.sizing.pairs, dense.sizing.shards.request.extra_bytes),
            Method::Listed(listed) => (listed.pairs, listed.own_bytes),
        };
        let monitor = Monitor::new(self.callback.as_deref(), total);
        let device_peak = match &mut self.method {
            Method::Dense(dense) => dense.run(
                ((engine, &self.reduction, binding), self.budget),
                outputs,
                (&monitor, &mut workspace, &mut self.report),
            ),
            Method::Listed(listed) => listed.run((engine, binding), &outputs, (&monitor, &mut workspace)),
        }?;
        self.workspace = Some(workspace);
        monitor.report();
        self.host_peak = monitor.peak_bytes.into_inner() as usize + extra_bytes;
        self.report.planned_bytes =
            self.check.iter().fold(self.memory(), |own, check| own.max(check.memory()));
        self.report.peak_bytes = self.host_peak.max(device_peak).max(checked);
        self.report.pairs_skipped = monitor.skipped.into_inner();
        (self.report.pairs_evaluated, self.report.launches) =
            (monitor.pairs.into_inner(), monitor.launches.into_inner());
        self.share = Some(self.report.share_visited());
        self.launches = std::mem::take(&mut lock(&monitor.pair_kernels));
        Ok(())
    }

    pub(super) fn take_workspace(&mut self) -> Workspace {
        self.workspace.take().unwrap_or_else(|| match self.budget {
            Budget::Part(_) => Workspace::default(),
            _ => self.engine.take_workspace(),
        })
    }

    /// Refuses an index that is out of range. Returns the memory that looking took.
    fn check_look_ups(&mut self, binding: &Binding<'_, T>) -> Result<usize> {
        let (Some(plan), Some(own)) = (&mut self.check, binding.of_check()) else { return Ok(0) };
        (plan.workspace, plan.callback) = (self.workspace.take(), self.callback.take());
        let found = plan.run_bound(&own);
        (self.workspace, self.callback) = (plan.workspace.take(), plan.callback.take());
        for (check, found) in
            own.instance().checks.iter().zip(found?.into_iter().filter_map(Output::into_values))
        {
            let mut elements =
                found.as_slice().expect("it is new").as_chunks::<{ Check::VALUES }>().0.iter().enumerate();
            let Some((batch, found)) = elements.find(|(_, found)| found[0].to_f64() != f64::INFINITY) else {
                continue;
            };
            let [i, mut j] = [1, 3]
                .map(|low| found[low].to_f64() as usize + ((found[low + 1].to_f64() as usize) << LIMB_BITS));
            let pair = binding.pairs.filter(|_| check.is_of_pairs()).map(|list| {
                let rows = list.ascending();
                let entry = rows.entries(batch % list.batches(), i).start + j;
                j = rows.others[entry] as usize;
                rows.number(entry) as usize
            });
            return Err(check.error(
                found[0].to_f64(),
                [i, j],
                pair,
                &describe_element(&binding.geometry.batch, batch),
            ));
        }
        Ok(plan.report.peak_bytes)
    }

    /// Moves to compiled code once the runs so far would have paid for it, if that keeps to the memory of the plan.
    fn compile_if_due(&mut self, binding: &Binding<'_, T>) {
        let Method::Dense(dense) = &mut self.method else { return };
        if !dense.may_compile
            || dense.executable.deferred.as_ref().is_none_or(|deferred| !deferred.is_due(dense.pairs))
        {
            return;
        }
        dense.may_compile = false;
        if let Ok(mut plan) = Self::new(&self.engine, &self.reduction, binding, Budget::Part(self.memory()))
            && plan.memory() <= self.memory()
        {
            (plan.callback, plan.report.planned_bytes) = (self.callback.take(), self.memory());
            *self = plan;
        }
    }

    pub(in crate::api) fn share_for(&mut self, binding: &Binding<'_, T>) -> Result<f64> {
        match &mut self.method {
            Method::Dense(dense) => dense.share_for(
                (&self.engine, &self.reduction, binding),
                self.budget,
                self.report.planned_bytes,
            ),
            Method::Listed(_) => Ok(1.0),
        }
    }
}

fn describe_element(batch: &Dims, mut number: usize) -> String {
    let mut places = Vec::new();
    for &len in batch.iter().rev() {
        places.insert(0, (number % len).to_string());
        number /= len;
    }
    if batch.is_empty() { String::new() } else { format!(" in batch element {}", places.join(", ")) }
}
