//! Builds the engine that the options describe.

use std::thread;

use keopsc::{Device, Engine};
use keopsc_runtime::cuda;

use crate::failure::Result;
use crate::options::EngineOptions;
use crate::team;

pub fn build(options: &EngineOptions) -> Result<Engine> {
    let (mut device, mut threads) = (options.device.device.clone(), options.threads);
    // The ranks on one machine divide its GPUs and its cores, unless the options name them.
    if let Some((rank, ranks @ 2..)) = team::place_on_machine() {
        if options.device.is_any_gpu
            && let Ok(gpus @ 2..) = cuda::device_count()
        {
            device = Device::Cuda(rank % gpus);
        }
        threads = threads.or_else(|| {
            let (own, machine) =
                (thread::available_parallelism().ok()?.get(), keopsc_runtime::cpu::online()?);
            Some(own.min(machine / ranks).max(1))
        });
    }
    let mut builder = team::share(Engine::builder()).device(device);
    if let Some(threads) = threads {
        builder = builder.threads(threads);
    }
    if let Some(bytes) = options.memory {
        builder = builder.memory(bytes);
    }
    Ok(builder.build()?)
}
