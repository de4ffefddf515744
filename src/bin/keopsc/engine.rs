//! Builds the engine that the options describe.

use keopsc::{Device, Engine};
use keopsc_runtime::cuda;

use crate::failure::Result;
use crate::options::EngineOptions;
use crate::ranks;

pub fn build(options: &EngineOptions) -> Result<Engine> {
    let (mut device, mut threads) = (options.device.device.clone(), options.threads);
    // The ranks on one machine divide its GPUs and its cores, unless the options name them.
    let local_rank = ranks::local_rank();
    if options.device.is_any_gpu && device != Device::Auto {
        device = Device::Cuda(local_rank % cuda::device_count()?.max(1));
    }
    if let ranks @ 2.. = ranks::ranks_on_machine() {
        threads = threads.or_else(|| {
            let (own, machine) = (Engine::default_threads(), keopsc_runtime::cpu::online()?);
            Some(own.min(machine / ranks).max(1))
        });
    }
    let mut builder = ranks::share(Engine::builder()).device(device).local_rank(local_rank);
    if let Some(threads) = threads {
        builder = builder.threads(threads);
    }
    if let Some(bytes) = options.memory {
        builder = builder.memory(bytes);
    }
    Ok(builder.build()?)
}
