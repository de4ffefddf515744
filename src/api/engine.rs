//! Where reductions run.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, OnceLock};

use keopsc_cache::Cache;
use keopsc_runtime::cpu::Level;
use keopsc_runtime::cuda::{Gpu, device_count};
use ndarray::ArrayD;

use super::binding::Binding;
use super::inspect::Architecture;
use super::instance::Instance;
use super::plan::Workspace;
use super::recent::{Recent, lock};
use super::{Args, DeviceArray, Operand, Output, Plan, Reduction, Target};
use crate::compile::{Builder, Executable};
use crate::cpu::Pool;
use crate::error::{Error, ErrorKind, Result};
use crate::float::{Dtype, Float};
use crate::schedule::Machine;

/// Loaded programs that an engine keeps. Others are loaded again from the cache.
const LOADED: usize = 128;
/// Workspaces that an engine keeps for later calls. Each concurrent call has its own.
const IDLE_WORKSPACES: usize = 4;
const MOST_THREADS: usize = 4096;

/// Which engine to use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The first GPU if it can be used, and otherwise [`Self::Cpu`].
    #[default]
    Auto,
    /// Compiled CPU code if it is cached or there is a C compiler, and otherwise the interpreter.
    Cpu,
    /// The SIMD interpreter, which needs no compiler.
    Interpreter,
    /// This GPU. It never falls back.
    Cuda(usize),
}

/// Reads `auto`, `cpu`, `interpreter`, `cuda` or `cuda:N`.
impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "interpreter" => Ok(Self::Interpreter),
            "cuda" => Ok(Self::Cuda(0)),
            _ => name
                .strip_prefix("cuda:")
                .and_then(|ordinal| ordinal.parse().ok())
                .map(Self::Cuda)
                .ok_or_else(|| {
                    Error::input(format!("unknown device `{name}`"))
                        .advise("use `auto`, `cpu`, `interpreter`, `cuda`, or one GPU as `cuda:N`")
                }),
        }
    }
}

/// The engine that a plan runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EngineKind {
    /// Tiled CUDA, compiled by NVRTC.
    Cuda,
    /// C with vector types, compiled by the system's compiler.
    Native,
    /// The SIMD interpreter.
    Interpreter,
}

impl fmt::Display for EngineKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["cuda", "native", "interpreter"][*self as usize])
    }
}

/// The settings of an [`Engine`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct EngineBuilder {
    device: Device,
    threads: Option<usize>,
    cache_dir: Option<PathBuf>,
    memory: Option<usize>,
    cpu_target: Option<Target>,
}

impl EngineBuilder {
    /// The default is [`Device::Auto`].
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// The most CPU threads for one call. The default is one for each core. Results do not depend on it.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// The folder of compiled kernels. The default is `KEOPSC_CACHE`, or else one in the user's cache folder.
    pub fn cache_dir(self, folder: impl Into<PathBuf>) -> Self {
        Self { cache_dir: Some(folder.into()), ..self }
    }

    /// A budget for the working memory of one call, in bytes. A job that cannot keep to it is refused.
    pub fn memory(self, bytes: usize) -> Self {
        Self { memory: Some(bytes), ..self }
    }

    /// Uses a lower CPU level than this machine's, as `KEOPSC_CPU` does.
    pub fn cpu_target(self, target: Target) -> Self {
        Self { cpu_target: Some(target), ..self }
    }

    /// Opens the device. A CPU engine never touches a GPU.
    pub fn build(self) -> Result<Engine> {
        let threads =
            self.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
        if !(1..=MOST_THREADS).contains(&threads) {
            return Err(Error::input(format!(
                "the number of threads must be from 1 to {MOST_THREADS}, not {threads}"
            )));
        }
        let host = Level::host()?;
        let level = match self.cpu_target {
            None => host,
            Some(Target(Architecture::Cpu(level))) if host.compatible().contains(&level) => level,
            Some(target) => {
                return Err(Error::input(format!("this CPU, {}, cannot run code for {target}", host.name())));
            }
        };
        let gpu = match self.device {
            Device::Cpu | Device::Interpreter => None,
            Device::Cuda(ordinal) => Some(Gpu::open(ordinal)?),
            Device::Auto => match device_count().and_then(|_| Gpu::open(0)) {
                Ok(gpu) => Some(gpu),
                Err(error) if error.is_missing() => {
                    tracing::debug!("using the CPU: {error}");
                    None
                }
                Err(error) => {
                    tracing::warn!("using the CPU, since the GPU cannot be opened: {error}");
                    None
                }
            },
        };
        let pool = Pool::new(threads);
        Ok(Engine(Arc::new(Shared {
            settings: self,
            level,
            gpu,
            pool,
            cache: OnceLock::new(),
            loaded: Recent::default(),
            idle: Mutex::default(),
        })))
    }
}

/// A device, with its threads, its loaded kernels and its workspaces. It is cheap to clone, and can be shared by
/// threads.
///
/// ```
/// use keopsc::{Args, Device, Engine, Reduction};
///
/// let engine = Engine::builder().device(Device::Cpu).threads(2).memory(1 << 20).build()?;
/// let x: Vec<f32> = (0..1000).map(|k| k as f32).collect();
/// let args = Args::new().i("x", &x).j("y", &x);
///
/// let mut plan = engine.plan(&Reduction::sum("Step(1-Abs(x-y))")?, &args)?;
/// assert!(plan.memory() <= 1 << 20);
/// let mut neighbours = vec![0.0; 1000];
/// plan.run_into(&args, &mut neighbours[..])?;
/// assert_eq!(neighbours[..3], [2.0, 3.0, 3.0]);
/// # Ok::<(), keopsc::Error>(())
/// ```
#[derive(Clone)]
pub struct Engine(Arc<Shared>);

struct Shared {
    settings: EngineBuilder,
    level: Level,
    gpu: Option<Arc<Gpu>>,
    pool: Pool,
    cache: OnceLock<Cache>,
    loaded: Recent<(u64, Dtype), Arc<Executable>, LOADED>,
    idle: Mutex<Vec<Workspace>>,
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Engine").field(&self.0.settings).finish()
    }
}

impl Engine {
    /// An engine with the default settings.
    pub fn new(device: Device) -> Result<Self> {
        Self::builder().device(device).build()
    }

    /// Starts from the default settings.
    pub fn builder() -> EngineBuilder {
        EngineBuilder::default()
    }

    pub(super) fn shared() -> Result<&'static Self> {
        static SHARED: OnceLock<Result<Engine>> = OnceLock::new();
        SHARED.get_or_init(|| Self::new(Device::Auto)).as_ref().map_err(Error::clone)
    }

    /// Checks the arrays, compiles what is needed, and sizes the work. No working memory is allocated yet.
    pub fn plan<T: Float>(&self, reduction: &Reduction, args: &Args<'_, T>) -> Result<Plan<T>> {
        Plan::new(self, reduction, &Binding::new(reduction, args)?, args)
    }

    /// Runs a reduction that has one output of values, and returns that.
    pub fn run<T: Float>(&self, reduction: &Reduction, args: &Args<'_, T>) -> Result<ArrayD<T>> {
        let binding = Binding::new(reduction, args)?;
        let count = binding.instance().outputs.iter().filter(|output| !output.is_indices).count();
        if count != 1 {
            return Err(Error::input(format!(
                "`run` returns one array of values, and this reduction has {count}"
            ))
            .advise("use `run_all`"));
        }
        let outputs = Plan::new(self, reduction, &binding, args)?.run_bound(&binding)?;
        Ok(outputs.into_iter().find_map(Output::into_values).expect("there is one"))
    }

    /// Runs a reduction, and returns every output, values before indices.
    pub fn run_all<T: Float>(&self, reduction: &Reduction, args: &Args<'_, T>) -> Result<Vec<Output<T>>> {
        let binding = Binding::new(reduction, args)?;
        Plan::new(self, reduction, &binding, args)?.run_bound(&binding)
    }

    /// Fills the cache with every kernel that the declared variables can need on a target, whatever N and M are, and
    /// keeps them from eviction. Returns how many had to be compiled. The target need not be this machine.
    pub fn precompile(&self, reduction: &Reduction, target: Target, dtype: Dtype) -> Result<usize> {
        let (machine, architecture) = match target.0 {
            Architecture::Cpu(level) => (Machine::Native(level), 0),
            Architecture::Cuda(number) => (Machine::for_gpu(number), number),
        };
        Ok(self
            .build(&reduction.as_declared()?, dtype, |builder| builder.precompile(machine, architecture))?
            .1)
    }

    /// Copies an array to this engine's GPU.
    pub fn upload<'a, T: Float>(&self, array: impl Into<Operand<'a, T>>) -> Result<DeviceArray<T>> {
        DeviceArray::upload(self.gpu()?, &array.into())
    }

    /// Makes an array of zeros on this engine's GPU.
    pub fn zeros<T: Float>(&self, shape: &[usize]) -> Result<DeviceArray<T>> {
        DeviceArray::zeros(self.gpu()?, shape)
    }

    fn gpu(&self) -> Result<&Arc<Gpu>> {
        self.0.gpu.as_ref().ok_or_else(|| {
            Error::new(ErrorKind::Unavailable, "this engine has no GPU").advise("make it with `Device::Cuda`")
        })
    }

    /// The result, and the number of kernels that were compiled for it.
    fn build<R>(
        &self,
        instance: &Instance,
        dtype: Dtype,
        build: impl FnOnce(&Builder<'_>) -> Result<R>,
    ) -> Result<(R, usize)> {
        let builder = Builder {
            cache: &|| self.0.cache.get_or_init(|| Cache::open(self.0.settings.cache_dir.as_deref())),
            lower: &|machine| instance.lower(dtype, machine),
            label: format!("{} in {dtype}", instance.summary),
            compiled: AtomicUsize::new(0),
        };
        Ok((build(&builder)?, builder.compiled.into_inner()))
    }

    pub(super) fn loaded(&self, instance: &Instance, dtype: Dtype) -> Option<Arc<Executable>> {
        self.0.loaded.find(|&key| key == (instance.id, dtype))
    }

    /// Builds for the fastest engine that the device setting allows, and that works.
    pub(super) fn load(&self, instance: &Instance, dtype: Dtype) -> Result<(Arc<Executable>, usize)> {
        let (device, level) = (self.0.settings.device, self.0.level);
        let (executable, compiled) = self.build(instance, dtype, |builder| {
            match self.0.gpu.as_ref().map(|gpu| builder.cuda(gpu)) {
                Some(Err(error)) if device == Device::Auto => {
                    tracing::warn!("using the CPU instead of the GPU: {error}")
                }
                Some(result) => return result,
                None if device == Device::Interpreter => return Ok(builder.interpreter(level)),
                None => {}
            }
            Ok(builder.native(level).unwrap_or_else(|error| {
                tracing::warn!("using the interpreter, which is slower: {error}");
                builder.interpreter(level)
            }))
        })?;
        Ok((self.0.loaded.insert((instance.id, dtype), Arc::new(executable)), compiled))
    }

    pub(super) fn pool(&self) -> &Pool {
        &self.0.pool
    }

    pub(super) fn budget(&self) -> Option<usize> {
        self.0.settings.memory
    }

    pub(super) fn take_workspace(&self) -> Workspace {
        lock(&self.0.idle).pop().unwrap_or_default()
    }

    pub(super) fn keep_workspace(&self, workspace: Workspace) {
        let mut idle = lock(&self.0.idle);
        if idle.len() < IDLE_WORKSPACES {
            idle.push(workspace);
        }
    }
}
