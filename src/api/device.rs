//! The devices that can be asked for.

use std::str::FromStr;
use std::sync::Arc;

use keopsc_runtime::cuda::{Gpu, device_count};

use crate::base::{Error, Result, bad_input};

/// Which engine to use.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// A GPU if it can be used, and otherwise [`Self::Cpu`]. It is the first, unless the engine has a
    /// [local rank](crate::EngineBuilder::local_rank). Tiny jobs on host arrays stay on the CPU.
    #[default]
    Auto,
    /// Compiled CPU code if it is cached or there is a C compiler, and otherwise the interpreter.
    Cpu,
    /// The SIMD interpreter, which needs no compiler.
    Interpreter,
    /// This GPU. It never falls back.
    Cuda(usize),
    /// These GPUs, which share each job. They may differ in size and model. It never falls back.
    Gpus(Vec<usize>),
}

impl Device {
    /// The GPUs that it stands for. A CPU engine never touches one.
    pub(super) fn open(&self, local_rank: usize) -> Result<Vec<Arc<Gpu>>> {
        let ordinals = match self {
            Self::Cpu | Self::Interpreter => return Ok(Vec::new()),
            Self::Auto => return Ok(usable_gpu(local_rank).into_iter().collect()),
            Self::Cuda(ordinal) => std::slice::from_ref(ordinal),
            Self::Gpus(ordinals) => ordinals,
        };
        if ordinals.is_empty() {
            return Err(Error::input("the list of GPUs is empty"));
        }
        if let Some(place) = (1..ordinals.len()).find(|&place| ordinals[..place].contains(&ordinals[place])) {
            return Err(bad_input!("GPU {} is listed twice", ordinals[place]));
        }
        ordinals.iter().map(|&ordinal| Ok(Gpu::open(ordinal)?)).collect()
    }
}

fn usable_gpu(local_rank: usize) -> Option<Arc<Gpu>> {
    let opened = device_count().and_then(|count| Gpu::open(local_rank % count.max(1)));
    match &opened {
        Err(error) if error.has_no_gpu() => tracing::debug!("using the CPU: {error}"),
        Err(error) => keopsc_cache::warn!("using the CPU, since the GPU cannot be opened: {error}"),
        Ok(_) => {}
    }
    opened.ok()
}

/// Reads `auto`, `cpu`, `interpreter`, `cuda`, `cuda:N` or `cuda:N,N,…`.
impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "interpreter" => Ok(Self::Interpreter),
            "cuda" => Ok(Self::Cuda(0)),
            _ => {
                let ordinals = name.strip_prefix("cuda:").and_then(|list| {
                    list.split(',').map(|ordinal| ordinal.trim().parse().ok()).collect::<Option<Vec<_>>>()
                });
                match ordinals {
                    Some(ordinals) if ordinals.len() == 1 => Ok(Self::Cuda(ordinals[0])),
                    Some(ordinals) => Ok(Self::Gpus(ordinals)),
                    None => Err(bad_input!("unknown device `{name}`")
                        .advise("use `auto`, `cpu`, `interpreter`, `cuda`, or GPUs by number as `cuda:0,1`")),
                }
            }
        }
    }
}
