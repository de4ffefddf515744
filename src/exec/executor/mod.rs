//! Runs a job's kernels on all who share it: the CPU or the GPUs of this process, and the other ranks.
//!
//! Each device gets a shard of a kernel, as a smaller block CSR. Where rows are shared, each writes its own results.
//! Where columns are, each stores its rows' states, and those meet through the reduction's own `merge`.

mod device;
pub mod devices;
mod exchange;
mod fitting;
mod plan;
mod ranks;
mod shard_axis;
mod workspace;

use std::hash::{Hash, Hasher};

use smallvec::SmallVec;

pub use device::Workload;
pub use fitting::Budget;
use plan::DevicePlan;
pub use plan::{Placement, ShardPlan};
pub use ranks::{Communicator, Ranks};
use shard_axis::ShardAxis;
use workspace::Device;
pub use workspace::Workspace;

use crate::base::{Result, Ty, live_bytes, span};
use crate::compiler::lower::KernelIr;
use crate::exec::cuda::LoadUtilities;
use crate::exec::{
    BlockCsr, BlockSource, Blocks, Bound, Data, Executable, Job, Launch, Pool, Problem, Real, Resources,
    Role, Shard, States, strided,
};

#[derive(Clone, Copy)]
pub struct Executor<'a> {
    pub executable: &'a Executable,
    pub pool: &'a Pool,
    pub communicator: &'a Communicator,
    pub budget: Budget,
    pub loader: &'a dyn LoadUtilities,
}

/// One kernel of one call.
struct Sweep<'a, T, S> {
    executor: Executor<'a>,
    plan: &'a ShardPlan<S>,
    job: &'a Job<'a, T>,
    number: usize,
    kernel: &'a KernelIr,
    /// The pairs that indices select.
    selected: Option<BlockCsr>,
}

impl Executor<'_> {
    /// Stands for a job and its plan among ranks.
    pub fn fingerprint(&self, plan: &ShardPlan<impl BlockSource>, job: impl Hash) -> u64 {
        let mut hasher = rustc_hash::FxHasher::default();
        job.hash(&mut hasher);
        plan.hash(self, &mut hasher);
        hasher.finish()
    }

    /// The pairs that this process visits, but for those that indices select.
    pub fn pairs(&self, plan: &ShardPlan<impl BlockSource>, problem: &Problem) -> u64 {
        if self.communicator.size() == 1 {
            return problem.pairs(&self.executable.program);
        }
        let shards = plan
            .device_plans
            .iter()
            .flat_map(|device_plan| device_plan.shards.iter().zip(&self.executable.program.kernels));
        let over_pairs = shards.filter(|(_, kernel)| kernel.rows.is_some());
        over_pairs.map(|((_, csr), _)| csr.pairs(problem.geometry.batches())).sum()
    }

    /// The workspace must be open. The job comes without temporaries.
    pub fn run<T: Real, S: BlockSource>(
        self,
        plan: &ShardPlan<S>,
        job: &Job<'_, T>,
        workspace: &mut Workspace<S>,
    ) -> Result<()> {
        let (program, problem) = (&self.executable.program, job.problem);
        let mut memory = workspace.shared.open(plan.shared_bytes)?;
        let mut temporaries = SmallVec::<[_; 4]>::with_capacity(program.temporaries.len());
        for (number, temporary) in program.temporaries.iter().enumerate() {
            let is_on_host = !plan.device_plans[0].tiling.holds_temporary(number);
            let len = if is_on_host { problem.temporary_len(program, number) } else { 0 };
            let data = match temporary.port.ty {
                Ty::Double => Data::Indices(strided(memory.take(len))),
                _ => Data::Values(strided(memory.take(len))),
            };
            temporaries.push(Bound::compact(data, &problem.geometry, temporary.varies, temporary.port.dim));
        }
        let [own_states, all_states] = plan.state_slots.map(|slots| memory.take::<T>(slots));
        let [own_piece, all_pieces] =
            [1, self.communicator.size()].map(|count| memory.take::<u8>(count * plan.piece_bytes));
        let job = &Job { temporaries: &temporaries, ..*job };
        live_bytes(None, plan.memory.host);

        for (number, kernel) in program.kernels.iter().enumerate() {
            let _span = span!("kernel", number = number + 1);
            // A GPU that holds the indices lists their pairs itself.
            let support =
                kernel.support.filter(|&support| !plan.device_plans[0].tiling.holds_temporary(support));
            let selected = support.map(|support| {
                let Data::Indices(indices) = temporaries[support].data else {
                    unreachable!("a support holds indices")
                };
                let row_tiles = plan.device_plans.iter().map(|own| own.tiling.chunking(number).row_tile);
                let indices = indices.read(0, 1, problem.temporary_len(program, support));
                problem.select(program, kernel, support, row_tiles.max().unwrap_or(1), indices)
            });
            let sweep = Sweep { executor: self, plan, job, number, kernel, selected };
            let used = sweep.run(&mut workspace.devices, [own_states, all_states])?;
            sweep.exchange([own_piece, all_pieces])?;
            let selected_bytes = sweep.selected.as_ref().map_or(0, BlockCsr::bytes);
            job.monitor.note_bytes(memory.used() + plan.list_bytes + selected_bytes + used);
        }
        workspace.devices[..plan.device_plans.len()]
            .iter_mut()
            .try_for_each(|device| device.queue.end_call(job.monitor))
    }
}

impl<T: Real, S: BlockSource> Sweep<'_, T, S> {
    /// Returns the bytes that the devices used on the host.
    fn run(&self, devices: &mut [Device<S>], [own, all]: [&mut [T]; 2]) -> Result<usize> {
        let (device_plans, communicator) = (&self.plan.device_plans[..], self.executor.communicator);
        let (rows, slots) = (self.job.problem.geometry.points(self.kernel.rows), self.kernel.panels.state);
        if self.plan.shard_axes[self.number] != ShardAxis::Columns || slots == 0 {
            return self.on_devices(device_plans, devices, |_| Role::Whole);
        }
        let own = &mut own[..device_plans.len() * rows * slots];
        let states = States { values: strided(own), rows, slots, order: None };
        let used = self.on_devices(device_plans, devices, |place| Role::Partial(states, place))?;
        let all = if communicator.size() > 1 {
            let _span = span!("exchange", bytes = size_of_val(own));
            let all = &mut all[..own.len() * communicator.size()];
            communicator.agree(Ok(()))?;
            communicator.all_gather(bytemuck::cast_slice(own), bytemuck::cast_slice_mut(all))?;
            all
        } else {
            own
        };
        let states = States { values: strided(all), rows, slots, order: None };
        self.on_devices(&device_plans[..1], devices, |_| {
            Role::Merge(states, device_plans.len() * communicator.size())
        })?;
        Ok(used)
    }

    fn on_devices<'r>(
        &self,
        device_plans: &[DevicePlan<S>],
        devices: &mut [Device<S>],
        role: impl Fn(usize) -> Role<'r, T> + Sync,
    ) -> Result<usize> {
        let tasks = device_plans.iter().zip(devices).enumerate();
        devices::side_by_side(self.job.monitor, tasks, |(place, (device_plan, device)), is_caller| {
            self.on_device(device_plan, role(place), is_caller, device)
        })
    }

    fn on_device(
        &self,
        device_plan: &DevicePlan<S>,
        role: Role<'_, T>,
        is_caller: bool,
        Device { queue, cache, .. }: &mut Device<S>,
    ) -> Result<usize> {
        let (problem, own) = (self.job.problem, device_plan.shards.get(self.number));
        let restricted = self.selected.as_ref().zip(own).map(|(selected, (shard, _))| {
            selected.restricted(shard, &Shard::whole(self.kernel, &problem.geometry))
        });
        let csr = restricted.as_ref().or(self.selected.as_ref()).or(own.map(|(_, csr)| csr));
        let csr = csr.unwrap_or(&problem.csrs[self.number]);
        let (number, kernel, pool, mut used) = (self.number, self.kernel, self.executor.pool, 0);
        let resources = Resources {
            pool,
            cache,
            scratch: queue.scratch(&*device_plan.tiling),
            loader: self.executor.loader,
        };
        let mut visit = |Blocks { csr, permutation, skipped }: Blocks<'_>| {
            let first_row = csr.batches(0).start * problem.geometry.len(kernel.rows);
            let role = role.in_order(permutation.map(|permutation| (first_row, permutation.rows)));
            let job = &Job { permutation, ..*self.job };
            job.monitor.add_skipped(skipped);
            let launch = Launch { number, kernel, csr, role, job, pool, is_caller };
            used = used.max(T::typed(&mut **queue).enqueue(&*device_plan.tiling, launch)?);
            job.monitor.check()
        };
        let choosing = match role {
            Role::Merge(..) => visit(Blocks::whole(csr)).map(|()| 0),
            _ => device_plan.source.for_each((number, kernel, csr), self.job, resources, &mut visit),
        };
        Ok(choosing? + used + restricted.map_or(0, |csr| csr.bytes()))
    }

    /// Gives every rank the results of the others' shards.
    fn exchange(&self, [own, all]: [&mut [u8]; 2]) -> Result<()> {
        let (communicator, shard_axis) = (self.executor.communicator, self.plan.shard_axes[self.number]);
        if communicator.size() == 1 || shard_axis == ShardAxis::None {
            return Ok(());
        }
        communicator.agree(Ok(()))?;
        let shards = &self.plan.rank_shards[self.number * communicator.size()..][..communicator.size()];
        let finished = self.kernel.finish.sinks.iter().filter(|_| shard_axis != ShardAxis::Columns);
        (self.kernel.pairs.sinks.iter().chain(finished)).try_for_each(|&array| {
            exchange::exchange(communicator, (self.kernel, self.job), array, shards, [own, all])
        })
    }
}
