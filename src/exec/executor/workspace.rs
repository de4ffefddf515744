//! All the working memory of a call. It is kept for the next one, and grows only for a larger job.

use std::sync::Arc;

use keopsc_runtime::cuda::Gpu;

use super::{Executor, ShardPlan};
use crate::base::Error;
use crate::exec::arena::Arena;
use crate::exec::{Allocator, BlockSource, Buffer, Memory, Place, Queue};

pub(super) struct Device<S: BlockSource> {
    /// The ordinal of its GPU.
    gpu: Option<usize>,
    pub queue: Box<dyn Queue>,
    pub cache: S::Cache,
}

pub struct Workspace<S: BlockSource> {
    allocator: Allocator,
    pub(super) shared: Arena,
    /// Those of the latest plan come first, in its order.
    pub(super) devices: Vec<Device<S>>,
    lent: Option<Arc<Buffer<u8>>>,
}

impl<S: BlockSource> Default for Workspace<S> {
    fn default() -> Self {
        let allocator = Allocator::default();
        Self { shared: Arena::new(&allocator), allocator, devices: Vec::new(), lent: None }
    }
}

impl<S: BlockSource> Workspace<S> {
    /// What its buffers take.
    pub fn held(&self) -> Memory {
        self.allocator.count().live.clone()
    }

    /// Device memory that the caller has counted in its request, and holds over several runs.
    pub fn lend(&mut self, gpu: &Arc<Gpu>, bytes: usize) -> Result<Arc<Buffer<u8>>, Error> {
        if gpu.has_stream_allocator() {
            return Ok(Arc::new(self.allocator.workspace(gpu, bytes)?));
        }
        let suits = |own: &Arc<Buffer<u8>>| {
            own.device().gpu().ordinal() == gpu.ordinal() && own.device().bytes() >= bytes
        };
        let own = match self.lent.take().filter(suits) {
            Some(own) => own,
            None => Arc::new(self.allocator.workspace(gpu, bytes)?),
        };
        Ok(Arc::clone(self.lent.insert(own)))
    }

    /// Takes the device memory of a plan, or says where that failed.
    ///
    /// Each part keeps the size of the largest job that it has seen. If their sum would pass the `budget`, all go.
    pub(super) fn open<'a>(
        &mut self,
        executor: &Executor<'a>,
        plan: &ShardPlan<S>,
        budget: usize,
    ) -> Result<(), (Place<'a>, Error)> {
        let mut excess = self.shared.held().saturating_sub(Arena::cost(plan.shared_bytes));
        for (number, own) in plan.device_plans.iter().enumerate() {
            let backend = &executor.executable.backends[own.device];
            let gpu = backend.place().map(|gpu| gpu.ordinal());
            let found = self.devices.iter().position(|device| device.gpu == gpu).unwrap_or_else(|| {
                self.devices.reserve_exact(1);
                self.devices.push(Device {
                    gpu,
                    queue: backend.queue(&self.allocator),
                    cache: S::Cache::default(),
                });
                self.devices.len() - 1
            });
            self.devices.swap(number, found);
            let Device { queue, cache, .. } = &self.devices[number];
            excess += queue.excess(&*own.tiling)
                + S::cached_bytes(cache).saturating_sub(own.source.needs().cached_bytes);
        }
        if excess > 0 && plan.memory.host.saturating_add(excess) > budget {
            *self = Self::default();
            return self.open(executor, plan, usize::MAX);
        }
        plan.device_plans.iter().zip(&mut self.devices).try_for_each(|(own, device)| {
            let place = executor.executable.backends[own.device].place();
            device.queue.reserve(&*own.tiling).map_err(|error| (place, error))
        })
    }
}
