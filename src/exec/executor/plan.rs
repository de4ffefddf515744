//! Who does which part of a job, and the memory that each place needs for it.

use std::hash::{Hash, Hasher};

use smallvec::SmallVec;

use super::shard_axis::ShardAxis;
use super::{Communicator, Executor, Workload, devices};
use crate::base::Result;
use crate::compiler::graph::Varies;
use crate::compiler::lower::KernelIr;
use crate::exec::arena::{Arena, padded};
use crate::exec::{BlockCsr, BlockSource, Bound, Chunking, Memory, Problem, Shard, Tiling};

/// What a rank sends in one step of an exchange.
const PIECE_BYTES: [usize; 2] = [256, 256 << 10];
/// The short lists of a call, and what each further thread, array and batch axis adds to them.
const BOOKKEEPING_BYTES: usize = 1 << 10;

/// Where a call's arrays are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    /// For each variable and then each output that is on the host, what it varies with.
    pub on_host: SmallVec<[Option<Varies>; 16]>,
    pub variables: usize,
    /// Which of the engine's GPUs holds the others. It then works alone.
    pub holder: Option<usize>,
}

impl Placement {
    pub fn streams_no_more_than(&self, other: &Self) -> bool {
        self.on_host.iter().zip(&other.on_host).all(|(own, other)| own.is_none() || other.is_some())
    }
}

/// What a plan is made for.
#[derive(Clone, Debug)]
pub struct Request {
    pub placement: Placement,
    /// What the caller needs on the host, or on the GPU that holds its arrays, and counts in the plan.
    pub extra_bytes: usize,
    /// `usize::MAX` is no limit.
    pub(super) budget: Memory,
    /// The part of the host's budget in which partial results meet. It must be the same on all ranks.
    pub(super) meeting: usize,
}

/// One device's part.
pub(super) struct DevicePlan<S> {
    /// Its place among the executable's back ends.
    pub device: usize,
    /// For each kernel, unless it works alone.
    pub shards: Vec<(Shard, BlockCsr)>,
    pub tiling: Box<dyn Tiling>,
    pub source: S,
}

pub struct ShardPlan<S> {
    pub(super) device_plans: SmallVec<[DevicePlan<S>; 1]>,
    pub(super) shard_axes: SmallVec<[ShardAxis; 4]>,
    /// For each kernel, each rank's shard, if there are several.
    pub(super) rank_shards: Vec<Shard>,
    /// Slots for the states of this rank's parts, and of all ranks'.
    pub(super) state_slots: [usize; 2],
    pub(super) piece_bytes: usize,
    /// Temporaries, states and pieces.
    pub(super) shared_bytes: usize,
    /// Block CSRs and other lists that outlive a kernel.
    pub(super) list_bytes: usize,
    pub request: Request,
    pub memory: Memory,
}

impl<S: BlockSource> ShardPlan<S> {
    /// Takes the least memory there is if the budget is too small.
    pub(super) fn new(executor: &Executor<'_>, problem: &Problem, request: Request) -> Result<Self> {
        let Request { placement, budget, meeting, extra_bytes } = &request;
        let (program, geometry, communicator) =
            (&executor.executable.program, &problem.geometry, executor.communicator);
        let (backends, threads) = (&executor.executable.backends, executor.pool.threads());
        let devices = placement.holder.map_or(0..backends.len(), |holder| holder..holder + 1);
        let parts = devices.len() * communicator.size();
        let state_slots = |kernel: &KernelIr| {
            let own = geometry
                .points(kernel.rows)
                .saturating_mul(kernel.panels.state)
                .saturating_mul(devices.len());
            [own, if communicator.size() > 1 { own.saturating_mul(communicator.size()) } else { 0 }]
        };
        let state_bytes =
            |slots: [usize; 2]| slots.map(|slots| padded(slots.saturating_mul(program.dtype.bytes())));
        let shard_axes: SmallVec<[ShardAxis; 4]> = (program.kernels.iter())
            .map(|kernel| {
                let [own, all] = state_bytes(state_slots(kernel));
                ShardAxis::choose(kernel, geometry, parts, own.saturating_add(all) <= *meeting)
            })
            .collect();
        let kernels = || program.kernels.iter().zip(&problem.csrs).zip(shard_axes.iter().copied());
        let merged = kernels().filter(|&(_, shard_axis)| shard_axis == ShardAxis::Columns);
        let state_slots = merged.map(|((kernel, _), _)| state_slots(kernel)).max().unwrap_or_default();

        let fraction = |rank: usize| rank as f64 / communicator.size() as f64;
        let rank_shards: Vec<Shard> = (kernels().filter(|_| communicator.size() > 1))
            .flat_map(|((kernel, csr), shard_axis)| {
                (0..communicator.size()).map(move |rank| {
                    shard_axis.shard(kernel, geometry, csr, fraction(rank)..fraction(rank + 1))
                })
            })
            .collect();
        let shards_of = |place: usize| -> Vec<(Shard, BlockCsr)> {
            let places: Vec<_> = backends[devices.clone()].iter().map(|backend| backend.place()).collect();
            kernels()
                .map(|((kernel, csr), shard_axis)| {
                    let fractions = devices::fractions(communicator, &places, place);
                    let mut shard = shard_axis.shard(kernel, geometry, csr, fractions);
                    if shard_axis == ShardAxis::None && place > 0 {
                        shard.batches = 0..0;
                    }
                    let csr = csr.restricted(&shard, &Shard::whole(kernel, geometry));
                    (shard, csr)
                })
                .collect()
        };
        let shards: Vec<_> = (0..devices.len()).filter(|_| parts > 1).map(shards_of).collect();

        let piece_bytes = match communicator.size() {
            1 => 0,
            size => padded((meeting / (size + 1)).clamp(PIECE_BYTES[0], PIECE_BYTES[1])),
        };
        let meeting_bytes =
            state_bytes(state_slots).iter().sum::<usize>() + piece_bytes * (communicator.size() + 1);
        let own_csrs = shards.iter().flatten().map(|(_, csr)| csr.bytes() + size_of::<(Shard, BlockCsr)>());
        let list_bytes = (problem.csrs.iter().map(BlockCsr::bytes).chain(own_csrs).sum::<usize>())
            + rank_shards.capacity() * size_of::<Shard>();
        let arrays = placement.on_host.len() + program.temporaries.len();
        let bookkeeping = BOOKKEEPING_BYTES
            + arrays * (2 * size_of::<Bound<'_, f64>>() + 64 * geometry.batch.len())
            + 256 * (threads + communicator.size())
            + 4 * BOOKKEEPING_BYTES * devices.len() * usize::from(devices.len() > 1);
        // Given which temporaries the host holds: the bytes of its arena, and all that it needs beside the devices.
        let common =
            |is_on_host: &dyn Fn(usize) -> bool| {
                let temporaries =
                    problem.temporary_bytes(program).enumerate().filter(|&(number, _)| is_on_host(number));
                let shared =
                    temporaries.map(|(_, bytes)| padded(bytes)).fold(meeting_bytes, usize::saturating_add);
                let selected_bytes = problem
                    .selected_bytes(program, is_on_host)
                    .saturating_mul(if parts > 1 { devices.len() + 1 } else { 1 });
                let others = [list_bytes, selected_bytes, bookkeeping, *extra_bytes];
                (shared, others.into_iter().fold(Arena::cost(shared), usize::saturating_add))
            };

        let beside = |tiling: &dyn Tiling| common(&|number| !tiling.holds_temporary(number)).1;
        let mut device_plans = SmallVec::<[DevicePlan<S>; 1]>::new();
        let lent = placement.holder.map_or(Memory::default(), |holder| {
            Memory::default().with(backends[holder].place(), *extra_bytes)
        });
        let (mut memory, budget) = (Memory::default(), &(budget.clone() - &lent));
        for (device, shards) in devices.clone().zip(shards.into_iter().chain([Vec::new()])) {
            let work =
                Workload { program, problem, placement, threads, shard_axes: &shard_axes, shards: &shards };
            let (tiling, source) = work.plan::<S>(&*backends[device], budget, &beside, devices.len())?;
            memory = memory.max(&(tiling.memory() + Memory::host(source.needs().bytes)));
            device_plans.push(DevicePlan { device, shards, tiling, source });
        }
        let (shared_bytes, common_bytes) = common(&|number| !device_plans[0].tiling.holds_temporary(number));
        // Each device has an equal part of the host's budget, so the least that works follows from the largest.
        memory.host = memory.host.saturating_mul(devices.len()).saturating_add(common_bytes);
        memory = memory + lent;
        Ok(Self {
            device_plans,
            shard_axes,
            rank_shards,
            state_slots,
            piece_bytes,
            shared_bytes,
            list_bytes,
            request,
            memory,
        })
    }

    /// Each device's source, with its part of a kernel unless it works alone.
    pub fn sources(&self, kernel: usize) -> impl Iterator<Item = (&S, Option<&BlockCsr>)> {
        self.device_plans
            .iter()
            .map(move |device_plan| (&device_plan.source, device_plan.shards.get(kernel).map(|(_, csr)| csr)))
    }

    /// Describes a kernel for a person.
    pub fn describe(&self, kernel: usize, communicator: &Communicator) -> String {
        let Chunking { row_tile, splits, lanes, column_panel, .. } =
            self.device_plans[0].tiling.chunking(kernel);
        let sizes = format!(
            "row tiles of {row_tile}, row panels of {lanes}, column panels of {column_panel}, split-K of {splits}"
        );
        let parts = self.device_plans.len() * communicator.size();
        match self.shard_axes[kernel] {
            ShardAxis::None => sizes,
            ShardAxis::Batches => format!("{sizes}; the batch is shared among {parts} devices"),
            ShardAxis::Rows => format!("{sizes}; rows are shared among {parts} devices"),
            ShardAxis::Columns => {
                format!("{sizes}; columns are shared among {parts} devices, whose states are merged")
            }
        }
    }

    /// All that must be the same on every rank for their exchanges to match.
    pub(super) fn hash(&self, executor: &Executor<'_>, hasher: &mut impl Hasher) {
        (self.device_plans.len(), &self.shard_axes, self.state_slots, self.piece_bytes).hash(hasher);
        for shard in &self.rank_shards {
            (&shard.batches, &shard.rows, &shard.columns).hash(hasher);
        }
        for (kernel, &shard_axis) in executor.executable.program.kernels.iter().zip(&self.shard_axes) {
            format!("{:?}", (&kernel.pairs.sinks, &kernel.finish.sinks, &kernel.finish.function.outputs))
                .hash(hasher);
            (shard_axis == ShardAxis::Columns).then(|| kernel.merge.to_string()).hash(hasher);
        }
    }
}
