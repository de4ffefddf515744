//! Where reductions run.

use std::fmt;
use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use keopsc_cache::Cache;
use keopsc_runtime::cpu::Cpu;
use keopsc_runtime::cuda::{Gpu, Module};
use ndarray::ArrayD;

use super::binding::Binding;
use super::inspect::Architecture;
use super::instance::Instance;
use super::plan::FarState;
use super::recent::Recent;
use super::{Args, Device, DeviceArray, Float, Operand, Output, Plan, Reduction, Target};
use crate::api::Workspace;
use crate::base::{Dtype, Error, ErrorKind, Result, bad_input, lock};
use crate::compiler::codegen::cuda::UTILITIES;
use crate::exec::cuda::blas::Libraries;
use crate::exec::cuda::{LoadUtilities, Utilities};
use crate::exec::diagnostics::Overrides;
use crate::exec::tiering::Work;
use crate::exec::{Budget, Builder, Built, Communicator, Executable, Executor, Memory, Pool, Ranks};

/// Loaded programs that an engine keeps. Others are loaded again from the cache.
const LOADED: usize = 128;
/// Workspaces that an engine keeps for later calls. Each concurrent call has its own.
const IDLE_WORKSPACES: usize = 4;
/// Pairs times components that one core takes about 30 µs for, which is the least that a call on a GPU takes.
const TINY_JOB: u64 = 1 << 19;
const MOST_THREADS: usize = 4096;

/// The settings of an [`Engine`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct EngineBuilder {
    device: Device,
    threads: Option<usize>,
    cache_dir: Option<PathBuf>,
    memory: Option<usize>,
    cpu_target: Option<Target>,
    communicator: Communicator,
    local_rank: usize,
    overrides: Overrides,
}

/// Once, and on stderr, since few programs listen to `tracing`.
fn warn_if_unoptimised() {
    use std::io::Write;
    const WARNING: &str = "keopsc was built without optimisation, and is up to 100 times slower. Use --release, or add to Cargo.toml:
    [profile.dev.package.\"*\"]
    opt-level = 3";
    static SAID: std::sync::Once = std::sync::Once::new();
    if cfg!(unoptimised) {
        SAID.call_once(|| _ = writeln!(std::io::stderr(), "{WARNING}"));
    }
}

impl EngineBuilder {
    /// The default is [`Device::Auto`].
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// The most CPU threads for one call. The default is one for each core, or `OMP_NUM_THREADS` if that is
    /// less. Results do not depend on it.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// The folder of compiled kernels. The default is `KEOPSC_CACHE`, or else one in the user's cache folder.
    pub fn cache_dir(self, folder: impl Into<PathBuf>) -> Self {
        Self { cache_dir: Some(folder.into()), ..self }
    }

    /// A budget in bytes for the working memory of one call, on the host and on each GPU. Larger arrays stream through
    /// it, and a job that cannot keep to it is refused. The default is a share of what is free.
    pub fn memory(self, bytes: usize) -> Self {
        Self { memory: Some(bytes), ..self }
    }

    /// Uses a lower CPU level than this machine's, or another tuning, as `KEOPSC_CPU` does.
    pub fn cpu_target(self, target: Target) -> Self {
        Self { cpu_target: Some(target), ..self }
    }

    /// Shares every job with other processes. All ranks must make the same calls, one at a time, on views of the same
    /// arrays, such as those of a mapped file. Each reads only its shard, and gets the whole result or an error.
    pub fn ranks(self, ranks: impl Ranks + 'static) -> Self {
        Self { communicator: Communicator::new(Arc::new(ranks)), ..self }
    }

    /// This process's number among those of its job on this machine. With it, [`Device::Auto`] gives them the GPUs in
    /// turn. The default is 0.
    pub fn local_rank(self, local_rank: usize) -> Self {
        Self { local_rank, ..self }
    }

    #[doc(hidden)]
    pub fn overrides(self, overrides: Overrides) -> Self {
        Self { overrides, ..self }
    }

    /// Opens the device. A CPU engine never touches a GPU.
    pub fn build(mut self) -> Result<Engine> {
        warn_if_unoptimised();
        self.overrides.exact_allocations |= keopsc_runtime::cuda::is_sanitized()?;
        let threads = self.threads.unwrap_or_else(Pool::default_threads);
        if !(1..=MOST_THREADS).contains(&threads) {
            return Err(bad_input!("the number of threads must be from 1 to {MOST_THREADS}, not {threads}"));
        }
        if self.communicator.rank() >= self.communicator.size() {
            return Err(bad_input!("there is no {:?}", self.communicator));
        }
        let host = Cpu::host()?;
        let cpu = match self.cpu_target {
            None => host,
            Some(Target(Architecture::Cpu(level, tuning))) if host.level.compatible().contains(&level) => {
                Cpu { level, tuning: tuning.unwrap_or(host.tuning) }
            }
            Some(target) => {
                let own = host.level.name();
                return Err(bad_input!("this CPU, {own}, cannot run code for {target}"));
            }
        };
        Ok(Engine::with(self.device.open(self.local_rank)?, cpu, threads, self))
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
    cpu: Cpu,
    gpus: Vec<Arc<Gpu>>,
    devices: OnceLock<Vec<Engine>>,
    without_gpu: OnceLock<Engine>,
    pool: Pool,
    cache: OnceLock<Cache>,
    loaded: Recent<(u64, Dtype), Arc<Executable>, LOADED>,
    /// Fixed kernels, by their GPU's ordinal and their name.
    modules: Recent<(usize, &'static str), Module, LOADED>,
    /// On its first GPU.
    libraries: OnceLock<Arc<Libraries>>,
    idle: Mutex<Vec<Workspace>>,
    /// The trees and lists of the latest plans that used the far field, by their instance.
    trees: Mutex<Vec<((u64, Dtype), FarState)>>,
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Engine").field(&self.0.settings).finish()
    }
}

const UTILITIES_NAME: &str = "orders, boxes, sums over axes and gathers";

impl LoadUtilities for Engine {
    fn utilities(&self, gpu: &Arc<Gpu>) -> Result<Utilities> {
        Ok(Utilities(self.module(gpu, UTILITIES_NAME, UTILITIES)?.0))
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

    /// The threads of a call on an engine that sets none.
    pub fn default_threads() -> usize {
        Pool::default_threads().min(Pool::limit().load(Relaxed))
    }

    /// Limits the threads of every engine in the process from now on, or lifts that limit. Calls that are running obey it too.
    pub fn limit_threads(most: Option<usize>) {
        Pool::limit().store(most.unwrap_or(usize::MAX).max(1), Relaxed);
    }

    fn with(gpus: Vec<Arc<Gpu>>, cpu: Cpu, threads: usize, settings: EngineBuilder) -> Self {
        Self(Arc::new(Shared {
            settings,
            cpu,
            gpus,
            devices: OnceLock::new(),
            without_gpu: OnceLock::new(),
            pool: Pool::new(threads),
            cache: OnceLock::new(),
            loaded: Recent::default(),
            modules: Recent::default(),
            libraries: OnceLock::new(),
            idle: Mutex::default(),
            trees: Mutex::default(),
        }))
    }

    /// An engine for each device of this process, which shares its jobs with no other device or rank.
    pub(crate) fn devices(&self) -> &[Self] {
        let Shared { settings, cpu, gpus, pool, devices, .. } = &*self.0;
        if gpus.len() <= 1 && settings.communicator.size() == 1 {
            return std::slice::from_ref(self);
        }
        devices.get_or_init(|| {
            let always_compiles = settings.overrides.always_compiles || settings.communicator.size() > 1;
            let overrides = Overrides { always_compiles, ..settings.overrides };
            let alone =
                EngineBuilder { communicator: Communicator::default(), overrides, ..settings.clone() };
            let device = |gpus: &[Arc<Gpu>]| Self::with(gpus.to_vec(), *cpu, pool.threads(), alone.clone());
            if gpus.is_empty() { vec![device(&[])] } else { gpus.chunks(1).map(device).collect() }
        })
    }

    /// The engine to compile a job on host arrays for. [`Device::Auto`] leaves to the CPU what that ends before a GPU would
    /// have started.
    pub(super) fn for_host_job(&self, pairs: u64, instance: &Instance) -> &Self {
        let Shared { settings, cpu, gpus, pool, without_gpu, .. } = &*self.0;
        let components: usize = instance.variables.iter().map(|variable| variable.dim).sum();
        let is_tiny = pairs.saturating_mul(components.max(1) as u64) <= TINY_JOB;
        if !is_tiny || settings.device != Device::Auto || gpus.is_empty() || settings.communicator.size() > 1
        {
            return self;
        }
        without_gpu.get_or_init(|| Self::with(Vec::new(), *cpu, pool.threads(), settings.clone()))
    }

    pub(crate) fn ranks(&self) -> &Communicator {
        &self.0.settings.communicator
    }

    pub(crate) fn gpus(&self) -> &[Arc<Gpu>] {
        &self.0.gpus
    }

    pub(super) fn executor<'a>(&'a self, executable: &'a Executable, budget: Budget) -> Executor<'a> {
        Executor { executable, pool: self.pool(), communicator: self.ranks(), budget, loader: self }
    }

    pub(super) fn shared() -> Result<&'static Self> {
        static SHARED: OnceLock<Result<Engine>> = OnceLock::new();
        SHARED.get_or_init(|| Self::new(Device::Auto)).as_ref().map_err(Error::clone)
    }

    /// Checks the arrays, compiles what is needed, and sizes the work. No working memory is allocated yet.
    pub fn plan<T: Float>(&self, reduction: &Reduction, args: &Args<'_, T>) -> Result<Plan<T>> {
        let binding = T::bind(reduction, args);
        self.ranks().agree(binding.and_then(|binding| T::plan(self, reduction, &binding, self.budget())))
    }

    /// Plans for a part of a budget that the caller manages, on an engine without ranks. A job that needs more takes
    /// the least that it can, and its workspace is not passed on to other plans.
    pub(crate) fn plan_within<T: Float>(
        &self,
        reduction: &Reduction,
        args: &Args<'_, T>,
        bytes: usize,
    ) -> Result<Plan<T>> {
        T::plan(self, reduction, &T::bind(reduction, args)?, Budget::Part(bytes))
    }

    fn run_bound<T: Float>(&self, reduction: &Reduction, binding: &Binding<'_, T>) -> Result<Vec<Output<T>>> {
        binding.check_room_for_outputs()?;
        T::plan(self, reduction, binding, self.budget())?.run_bound(binding)
    }

    /// Runs a reduction that has one output of values, and returns that.
    pub fn run<T: Float>(&self, reduction: &Reduction, args: &Args<'_, T>) -> Result<ArrayD<T>> {
        let outputs = T::bind(reduction, args).and_then(|binding| {
            binding.check_has_shapes()?;
            match binding.instance().outputs.iter().filter(|output| !output.is_indices).count() {
                1 => self.run_bound(reduction, &binding),
                count => Err(bad_input!("`run` returns one array of values, and this reduction has {count}")
                    .advise("use `run_all`")),
            }
        });
        Ok(self.ranks().agree(outputs)?.into_iter().find_map(Output::into_values).expect("there is one"))
    }

    /// Runs a reduction, and returns every output, values before indices.
    pub fn run_all<T: Float>(&self, reduction: &Reduction, args: &Args<'_, T>) -> Result<Vec<Output<T>>> {
        let binding = T::bind(reduction, args);
        self.ranks().agree(binding.and_then(|binding| self.run_bound(reduction, &binding)))
    }

    /// Fills the cache with every kernel that the declared variables can need on a target, whatever N and M are, and
    /// keeps them from eviction. Returns how many had to be compiled. The target need not be this machine.
    pub fn precompile(&self, reduction: &Reduction, target: Target, dtype: Dtype) -> Result<usize> {
        let architecture = if let Architecture::Cuda(number) = target.0 { number } else { 0 };
        let (instance, settings) = (reduction.as_declared()?, reduction.settings());
        settings.check_reach(dtype)?;
        let separated = (settings.accuracy > 0.0).then(|| reduction.separate(&instance).ok()).flatten();
        let precompile = |instance| {
            self.build(instance, dtype, |builder| builder.precompile(&target.machines(), architecture))
        };
        // They belong to no reduction, so they do not count as its kernels.
        self.precompile_module(UTILITIES_NAME, UTILITIES, target)?;
        let parts = separated.iter().flat_map(|separated| &separated.programs);
        [&instance].into_iter().chain(parts).map(|instance| Ok(precompile(instance)?.1)).sum()
    }

    /// Copies an array to this engine's first GPU.
    pub fn upload<'a, T: Float>(&self, array: impl Into<Operand<'a, T>>) -> Result<DeviceArray<T>> {
        let array = array.into();
        self.retrying(|| DeviceArray::upload(self.gpu()?, &array))
    }

    /// Makes an array of zeros on this engine's first GPU.
    pub fn zeros<T: Float>(&self, shape: &[usize]) -> Result<DeviceArray<T>> {
        self.retrying(|| DeviceArray::zeros(self.gpu()?, shape))
    }

    /// The same for indices: see [`Destination::device_indices`](crate::Destination::device_indices).
    pub fn index_zeros(&self, shape: &[usize]) -> Result<DeviceArray<i64>> {
        self.retrying(|| DeviceArray::zeros(self.gpu()?, shape))
    }

    /// Waits for the work that is queued on this engine's GPUs, and reports a fault in any of it.
    pub fn synchronize(&self) -> Result<()> {
        Ok(self.gpus().iter().try_for_each(|gpu| gpu.synchronize())?)
    }

    pub(crate) fn gpu(&self) -> Result<&Arc<Gpu>> {
        self.0.gpus.first().ok_or_else(|| {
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

    /// The same for fixed source, which has no formula to lower.
    fn build_fixed<R>(
        &self,
        name: &str,
        build: impl FnOnce(&Builder<'_>) -> Result<R>,
    ) -> Result<(R, usize)> {
        let builder = Builder {
            cache: &|| self.0.cache.get_or_init(|| Cache::open(self.0.settings.cache_dir.as_deref())),
            lower: &|_| unreachable!("there is no formula"),
            label: name.to_owned(),
            compiled: AtomicUsize::new(0),
        };
        Ok((build(&builder)?, builder.compiled.into_inner()))
    }

    /// Fixed CUDA source, loaded on one of its GPUs, and the number of kernels that were compiled for it.
    pub(crate) fn module(&self, gpu: &Arc<Gpu>, name: &'static str, source: &str) -> Result<(Module, usize)> {
        let key = (gpu.ordinal(), name);
        if let Some(module) = self.0.modules.find(|&known| known == key) {
            return Ok((module, 0));
        }
        let (module, compiled) = self.build_fixed(name, |builder| builder.module(gpu, source))?;
        Ok((self.0.modules.insert(key, module), compiled))
    }

    /// As [`Self::precompile`], for fixed CUDA source. A CPU needs none.
    pub(crate) fn precompile_module(&self, name: &str, source: &str, target: Target) -> Result<usize> {
        let Architecture::Cuda(architecture) = target.0 else { return Ok(0) };
        Ok(self.build_fixed(name, |builder| builder.precompile_module(source, architecture))?.1)
    }

    /// cuBLAS and cuSOLVER on its first GPU, which are looked for once.
    pub(crate) fn libraries(&self) -> Option<&Arc<Libraries>> {
        self.gpus().first().map(|gpu| self.0.libraries.get_or_init(|| Arc::new(Libraries::open(gpu))))
    }

    /// Whether a job may run on the CPU although there is a GPU.
    pub(crate) fn is_auto(&self) -> bool {
        self.0.settings.device == Device::Auto
    }

    /// The loaded program for a job of this many pairs, with the kernels that were compiled and the seconds that that took.
    pub(super) fn executable(
        &self,
        instance: &Instance,
        dtype: Dtype,
        pairs: u64,
    ) -> Result<(Arc<Executable>, (usize, f64))> {
        let pairs = match self.0.loaded.find(|&key| key == (instance.id, dtype)) {
            Some(loaded) if loaded.deferred.as_ref().is_some_and(|deferred| deferred.is_due(pairs)) => {
                u64::MAX
            }
            Some(loaded) => return Ok((loaded, (0, 0.0))),
            None => pairs,
        };
        let start = Instant::now();
        let (executable, compiled) = self.load(instance, dtype, pairs)?;
        Ok((executable, (compiled, start.elapsed().as_secs_f64())))
    }

    /// Builds for the fastest engine that the device setting allows, that works, and whose compile these pairs pay for.
    fn load(&self, instance: &Instance, dtype: Dtype, pairs: u64) -> Result<(Arc<Executable>, usize)> {
        let (device, cpu, overrides) = (&self.0.settings.device, self.0.cpu, self.0.settings.overrides);
        // Ranks must take the same engine, and a GPU that was asked for is used.
        let may_defer = matches!(device, Device::Auto | Device::Cpu)
            && self.ranks().size() == 1
            && !overrides.always_compiles;
        let work = Work { pairs: if may_defer { pairs } else { u64::MAX }, threads: self.0.pool.threads() };
        let (executable, compiled) = self.build(instance, dtype, |builder| {
            let interpreter = |deferred| Executable { deferred, ..builder.interpreter(cpu.level) };
            let on_gpus = || match builder.cuda(self.gpus(), overrides, work) {
                Err(error)
                    if error.is_out_of_memory() && (self.release_workspaces() | self.unload_kernels()) =>
                {
                    builder.cuda(self.gpus(), overrides, work)
                }
                built => built,
            };
            let built = match (!self.gpus().is_empty()).then(on_gpus) {
                Some(Err(error)) if *device == Device::Auto => {
                    keopsc_cache::warn!("using the CPU instead of the GPU: {error}");
                    builder.native(cpu, work)
                }
                Some(built) => Ok(built?),
                None if *device == Device::Interpreter => return Ok(interpreter(None)),
                None => builder.native(cpu, work),
            };
            Ok(match built {
                Ok(Built::Ready(executable)) => executable,
                Ok(Built::Deferred(deferred)) => interpreter(Some(deferred)),
                Err(error) => {
                    keopsc_cache::warn!("using the interpreter, which is slower: {error}");
                    interpreter(None)
                }
            })
        })?;
        Ok((self.0.loaded.insert((instance.id, dtype), Arc::new(executable)), compiled))
    }

    pub(crate) fn pool(&self) -> &Pool {
        &self.0.pool
    }

    pub(crate) fn budget(&self) -> Budget {
        self.0.settings.memory.map_or(Budget::Free, Budget::Stated)
    }

    pub(super) fn take_workspace(&self) -> Workspace {
        lock(&self.0.idle).pop().unwrap_or_default()
    }

    /// The memory of the workspace that the next plan will take.
    pub(super) fn idle_memory(&self) -> Memory {
        lock(&self.0.idle).last().map(Workspace::held).unwrap_or_default()
    }

    /// Frees the workspaces that no plan is using, and says whether there were any.
    pub(crate) fn release_workspaces(&self) -> bool {
        let idle = std::mem::take(&mut *lock(&self.0.idle));
        !idle.is_empty()
    }

    /// Forgets the loaded kernels, which frees those that no plan is using. Says whether there were any.
    pub(super) fn unload_kernels(&self) -> bool {
        self.0.loaded.clear() | self.0.modules.clear()
    }

    /// Tries again without the idle workspaces, if a GPU is out of memory.
    fn retrying<R>(&self, allocate: impl Fn() -> Result<R>) -> Result<R> {
        allocate().or_else(|error| {
            if error.is_out_of_memory() && self.release_workspaces() { allocate() } else { Err(error) }
        })
    }

    pub(super) fn take_trees(&self, key: (u64, Dtype)) -> Option<FarState> {
        lock(&self.0.trees).extract_if(.., |kept| kept.0 == key).next().map(|kept| kept.1)
    }

    /// With a stated budget nothing is kept, since the next call may need all of it.
    pub(super) fn keep_trees(&self, key: (u64, Dtype), state: FarState) {
        let mut trees = lock(&self.0.trees);
        trees.extend((self.budget() == Budget::Free).then_some((key, state)));
        if trees.len() > IDLE_WORKSPACES {
            trees.remove(0);
        }
    }

    pub(super) fn keep_workspace(&self, workspace: Workspace) {
        let mut idle = lock(&self.0.idle);
        if idle.len() < IDLE_WORKSPACES {
            idle.push(workspace);
        }
    }
}
