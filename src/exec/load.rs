//! Gets each kernel's code from the cache or from a compiler, and loads them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use keopsc_cache::{Cache, Origin, Request};
use keopsc_runtime::Error as RuntimeError;
use keopsc_runtime::cc::CCompiler;
use keopsc_runtime::cpu::{Cpu, Level};
use keopsc_runtime::cuda::{Gpu, Module, driver_version};
use keopsc_runtime::native::Kernel;
use keopsc_runtime::nvrtc::{Compiled, Nvrtc};

use crate::base::{Error, ErrorKind, Result, bad_input, span};
use crate::compiler::codegen;
use crate::compiler::ir::Dialect;
use crate::compiler::lower::{KernelIr, Program};
use crate::compiler::schedule::Machine;
use crate::exec::diagnostics::Overrides;
use crate::exec::tiering::{Deferred, Work};
use crate::exec::{Backend, EngineKind, cpu, cuda};

type RuntimeResult<T> = std::result::Result<T, RuntimeError>;

/// A longer function would take a compiler many seconds, and much of a thread's stack.
const MOST_COMPILED_INSTRUCTIONS: usize = 40_000;
/// The architectures of systems on a chip, whose cubins run on no other.
const TEGRA: [u32; 7] = [53, 62, 72, 87, 88, 101, 110];

/// A program, ready to run on one engine.
pub struct Executable {
    pub program: Program,
    pub kind: EngineKind,
    /// The CPU, or each of the engine's GPUs.
    pub backends: Vec<Box<dyn Backend>>,
    /// Whether it has the plain kernels, because a GPU failed the check of its tensor cores.
    pub lacks_tensor_cores: bool,
    /// Set if it is interpreted only because compiling has not paid so far.
    pub deferred: Option<Deferred>,
}

impl Executable {
    fn new<B: Backend + 'static>(
        program: Program,
        kind: EngineKind,
        backends: impl IntoIterator<Item = B>,
    ) -> Self {
        let backends = backends.into_iter().map(|backend| Box::new(backend) as _).collect();
        Self { program, kind, backends, lacks_tensor_cores: false, deferred: None }
    }
}

pub enum Built {
    Ready(Executable),
    /// The cache lacks it, and the work is too small to pay for it.
    Deferred(Deferred),
}

/// What a cache entry is made from.
struct Unit {
    source: String,
    target: String,
    flags: Vec<String>,
}

impl Unit {
    fn native(kernel: &KernelIr, level: Level) -> Self {
        Self {
            source: codegen::c::source(kernel, level),
            target: level.name().into(),
            flags: codegen::c::flags(kernel, level),
        }
    }

    fn cuda(kernel: &KernelIr, target: String) -> Self {
        Self::of_source(codegen::cuda::source(kernel), target)
    }

    fn of_source(source: String, target: String) -> Self {
        Self { source, flags: codegen::cuda::flags(&target), target }
    }

    fn request(&self) -> Request<'_> {
        Request { source: &self.source, target: &self.target, flags: &self.flags }
    }
}

enum Tool {
    C(CCompiler),
    Nvrtc(&'static Nvrtc),
}

impl Tool {
    fn compile(&self, unit: &Unit) -> RuntimeResult<Vec<u8>> {
        let _span = span!("compile", source_bytes = unit.source.len());
        match self {
            Self::C(compiler) => {
                let is_clang = compiler.version().contains("clang");
                let flags = unit
                    .flags
                    .iter()
                    .filter(|flag| !(is_clang && codegen::c::GCC_FLAGS.contains(&flag.as_str())));
                compiler.compile(&unit.source, &flags.cloned().collect::<Vec<_>>())
            }
            Self::Nvrtc(nvrtc) => nvrtc
                .compile(&unit.source, &unit.flags)
                .map(|compiled| compiled.cubin.unwrap_or(compiled.ptx.into())),
        }
    }

    fn version(&self) -> String {
        match self {
            Self::C(compiler) => compiler.version(),
            Self::Nvrtc(nvrtc) => format!("NVRTC {}.{}", nvrtc.version().0, nvrtc.version().1),
        }
    }
}

fn find_nvrtc() -> RuntimeResult<&'static Nvrtc> {
    Nvrtc::find(driver_version().ok())
}

/// NVRTC, if it can make machine code for this architecture.
fn nvrtc_for(architecture: u32) -> Result<&'static Nvrtc> {
    let nvrtc = find_nvrtc()?;
    if nvrtc.supported_archs().contains(&architecture) {
        return Ok(nvrtc);
    }
    let known: Vec<String> = nvrtc.supported_archs().iter().map(|known| format!("sm_{known}")).collect();
    Err(bad_input!("{} does not know the target sm_{architecture}", Tool::Nvrtc(nvrtc).version())
        .advise(format!("it knows {}", known.join(", "))))
}

pub fn compile_cuda(source: &str, architecture: u32) -> Result<Compiled> {
    Ok(nvrtc_for(architecture)?.compile(source, &codegen::cuda::flags(&format!("sm_{architecture}")))?)
}

/// On a CPU only the pair function counts, which is the first entry point. Its long point functions are interpreted.
fn check_size(program: &Program, machine: Machine) -> Result<()> {
    let most = MOST_COMPILED_INSTRUCTIONS;
    let compiled = if machine.dialect() == Dialect::Gpu { usize::MAX } else { 1 };
    let entry_points = program
        .kernels
        .iter()
        .flat_map(|kernel| codegen::cuda::entry_points(kernel).into_iter().take(compiled));
    let largest = entry_points.map(|entry_point| entry_point.function.instrs.len()).max().unwrap_or(0);
    if largest <= most {
        return Ok(());
    }
    Err(bad_input!("the formula needs {largest} instructions, and at most {most} are compiled")
        .advise("the interpreter runs formulas of any size"))
}

/// The compiles that one reduction needs.
pub struct Builder<'a> {
    /// Opens it on first use: the interpreter needs none.
    pub cache: &'a dyn Fn() -> &'a Cache,
    pub lower: &'a dyn Fn(Machine) -> Program,
    /// Describes the entries to a person.
    pub label: String,
    pub compiled: AtomicUsize,
}

impl Builder<'_> {
    pub fn interpreter(&self, level: Level) -> Executable {
        let program = (self.lower)(Machine::Interpreter);
        let code = program.kernels.iter().map(|kernel| cpu::KernelCode::new(kernel, None, level)).collect();
        Executable::new(program, EngineKind::Interpreter, [cpu::Loaded(code)])
    }

    pub fn native(&self, host: Cpu, work: Work) -> Result<Built> {
        let load = |cpu: Cpu, tool: Option<&Tool>| -> Result<Option<Built>> {
            let program = (self.lower)(Machine::Native(cpu));
            let is_small = check_size(&program, Machine::Native(cpu));
            let deferred = tool.and_then(|_| Deferred::of(&program, work));
            let units: Vec<Unit> = program
                .kernels
                .iter()
                .filter(|kernel| kernel.columns.is_some())
                .map(|kernel| Unit::native(kernel, cpu.level))
                .collect();
            let Some(mut libraries) = self
                .obtain(&units, tool.filter(|_| is_small.is_ok() && deferred.is_none()), |_, image| {
                    Kernel::load(image)
                })?
                .map(Vec::into_iter)
            else {
                return deferred
                    .map_or(is_small.map(|()| None), |deferred| Ok(Some(Built::Deferred(deferred))));
            };
            let code = program
                .kernels
                .iter()
                .map(|kernel| {
                    cpu::KernelCode::new(kernel, kernel.columns.and_then(|_| libraries.next()), host.level)
                })
                .collect();
            Ok(Some(Built::Ready(Executable::new(program, EngineKind::Native, [cpu::Loaded(code)]))))
        };
        match CCompiler::find() {
            Ok(compiler) => {
                Ok(load(host, Some(&Tool::C(compiler)))?.expect("the compiler makes what is missing"))
            }
            Err(missing) => {
                host.compatible().find_map(|cpu| load(cpu, None).transpose()).unwrap_or(Err(missing.into()))
            }
        }
    }

    /// GPUs of different models run one program, so that their states can be merged.
    pub fn cuda(&self, gpus: &[Arc<Gpu>], overrides: Overrides, work: Work) -> Result<Built> {
        let best = Machine::for_gpu(gpus.iter().map(|gpu| gpu.arch()).min().unwrap_or(0));
        let load = |program: &Program, machine, may_compile| -> Result<Option<Vec<cuda::Loaded>>> {
            check_size(program, machine)?;
            let load_on = |gpu: &Arc<Gpu>| {
                let loaded = |kernels: Vec<_>| cuda::Loaded {
                    gpu: Arc::clone(gpu),
                    kernels: kernels.into(),
                    overrides,
                };
                Ok(self.load_on(gpu, program, may_compile, overrides.makes_ptx)?.map(loaded))
            };
            gpus.iter().map(load_on).collect()
        };
        let program = (self.lower)(best);
        let deferred = Deferred::of(&program, work);
        let Some(loaded) = load(&program, best, deferred.is_none())? else {
            return Ok(Built::Deferred(deferred.expect("NVRTC makes what is missing")));
        };
        for on_gpu in &loaded {
            if !on_gpu.tensor_cores_agree()? {
                let name = on_gpu.gpu.name();
                keopsc_cache::warn!(
                    "not using the tensor cores of {name}: their products differ from plain ones"
                );
                let program = (self.lower)(Machine::Gpu);
                let loaded = load(&program, Machine::Gpu, true)?.expect("NVRTC makes what is missing");
                let plain = Executable::new(program, EngineKind::Cuda, loaded);
                return Ok(Built::Ready(Executable { lacks_tensor_cores: true, ..plain }));
            }
        }
        Ok(Built::Ready(Executable::new(program, EngineKind::Cuda, loaded)))
    }

    fn load_on(
        &self,
        gpu: &Arc<Gpu>,
        program: &Program,
        may_compile: bool,
        makes_ptx: bool,
    ) -> Result<Option<Vec<cuda::KernelCode>>> {
        let load = |target: String, tool: Option<&Tool>| {
            let target = if makes_ptx && tool.is_some() { target.replace("sm_", "compute_") } else { target };
            let units: Vec<Unit> =
                program.kernels.iter().map(|kernel| Unit::cuda(kernel, target.clone())).collect();
            self.obtain(&units, tool, |number, image| {
                cuda::KernelCode::new(&program.kernels[number], &gpu.load(image)?)
            })
        };
        best_code(gpu, may_compile, load)
    }

    /// Loads fixed CUDA source, through the cache.
    pub fn module(&self, gpu: &Arc<Gpu>, source: &str) -> Result<Module> {
        let load = |target, tool: Option<&Tool>| {
            self.obtain(&[Unit::of_source(source.to_owned(), target)], tool, |_, image| gpu.load(image))
        };
        Ok(best_code(gpu, true, load)?.and_then(|mut all| all.pop()).expect("NVRTC makes what is missing"))
    }

    /// As [`Self::precompile`], for fixed CUDA source.
    pub fn precompile_module(&self, source: &str, architecture: u32) -> Result<()> {
        self.check_cache()?;
        self.pin(
            &[Unit::of_source(source.to_owned(), format!("sm_{architecture}"))],
            Dialect::Gpu,
            architecture,
        )
    }

    fn check_cache(&self) -> Result<()> {
        if let Some(problem) = (self.cache)().problem() {
            return Err(Error::new(
                ErrorKind::Failed,
                format!("the cache would not keep the kernels: {problem}"),
            )
            .advise("set KEOPSC_CACHE to a folder that only you can write"));
        }
        Ok(())
    }

    /// Compiles what the cache lacks for a target that need not be this machine's, and pins it all.
    pub fn precompile(&self, machines: &[Machine], architecture: u32) -> Result<()> {
        self.check_cache()?;
        let mut units: Vec<Unit> = Vec::new();
        for &machine in machines {
            let program = (self.lower)(machine);
            check_size(&program, machine)?;
            let unit = |kernel: &KernelIr| match machine {
                Machine::Native(cpu) => kernel.columns.map(|_| Unit::native(kernel, cpu.level)),
                _ => Some(Unit::cuda(kernel, format!("sm_{architecture}"))),
            };
            let known: Vec<_> = units.iter().map(|unit| unit.request().key()).collect();
            let all = program.kernels.iter().filter_map(unit);
            units.extend(all.filter(|unit| !known.contains(&unit.request().key())));
        }
        self.pin(&units, machines[0].dialect(), architecture)
    }

    fn pin(&self, units: &[Unit], dialect: Dialect, architecture: u32) -> Result<()> {
        if self.obtain(units, None, |_, _| Ok(()))?.is_none() {
            let tool = if dialect == Dialect::Gpu {
                Tool::Nvrtc(nvrtc_for(architecture)?)
            } else {
                Tool::C(CCompiler::find()?)
            };
            self.obtain(units, Some(&tool), |_, _| Ok(()))?;
        }
        let pinned = units.iter().try_for_each(|unit| (self.cache)().pin(unit.request().key()));
        pinned.map_err(|error| Error::new(ErrorKind::Failed, format!("cannot store the kernels: {error}")))
    }

    /// Loads every unit. Those that the cache lacks are compiled side by side; with no tool, the answer is `None`.
    fn obtain<K>(
        &self,
        units: &[Unit],
        tool: Option<&Tool>,
        load: impl Fn(usize, &[u8]) -> RuntimeResult<K>,
    ) -> Result<Option<Vec<K>>> {
        let mut loaded = Vec::new();
        for (number, unit) in units.iter().enumerate() {
            let key = unit.request().key();
            loaded.push(match (self.cache)().get(key).map(|image| load(number, &image)) {
                Some(Err(error)) if error.is_rejected_image() => {
                    keopsc_cache::warn!("a cached kernel is dropped: {error}");
                    (self.cache)().remove(key);
                    None
                }
                found => found.transpose()?,
            });
        }
        let missing: Vec<usize> = (0..units.len()).filter(|&number| loaded[number].is_none()).collect();
        let Some(tool) = tool.filter(|_| !missing.is_empty()) else {
            return Ok(loaded.into_iter().collect());
        };
        for (&number, image) in
            missing.iter().zip(side_by_side(&missing, |&number| tool.compile(&units[number])))
        {
            let (image, unit, compiler) = (image?, &units[number], tool.version());
            tracing::debug!("compiled {} for {} with {compiler}", self.label, unit.target);
            self.compiled.fetch_add(1, Relaxed);
            let code = load(number, &image).map_err(|error| {
                if error.is_out_of_memory() {
                    return error.into();
                }
                Error::new(
                    ErrorKind::Failed,
                    format!("{error} (it was compiled for {} by {compiler})", unit.target),
                )
                .with_help(error.help())
            })?;
            loaded[number] = Some(code);
            if let Err(error) = (self.cache)().put(
                &unit.request(),
                &image,
                &Origin { compiler: &compiler, label: &self.label, pinned: false },
            ) {
                keopsc_cache::warn!("the kernel will have to be compiled again: {error}");
            }
        }
        Ok(loaded.into_iter().collect())
    }
}

/// Loads for the best target that the cache has or that NVRTC can make.
fn best_code<K>(
    gpu: &Gpu,
    may_compile: bool,
    load: impl Fn(String, Option<&Tool>) -> Result<Option<K>>,
) -> Result<Option<K>> {
    // NVRTC takes a while to load, so it is not even looked for while the cache has what is needed.
    let own = gpu.arch();
    let mut code = load(format!("sm_{own}"), None)?;
    if code.is_none() && may_compile {
        code = match find_nvrtc() {
            Ok(nvrtc) => load(target_for(nvrtc, own)?, Some(&Tool::Nvrtc(nvrtc)))?,
            Err(missing) => Some(
                runnable_on(own)
                    .skip(1)
                    .find_map(|lower| load(format!("sm_{lower}"), None).transpose())
                    .unwrap_or(Err(missing.into()))?,
            ),
        };
    }
    Ok(code)
}

/// The architectures whose cubins a GPU runs, best first: its own, and the earlier minor versions but for Tegra's.
fn runnable_on(own: u32) -> impl Iterator<Item = u32> {
    (own / 10 * 10..=own).rev().filter(move |other| *other == own || !TEGRA.contains(other))
}

/// Machine code if NVRTC can make any that the GPU runs. For a newer one, PTX, which its driver compiles.
fn target_among(known: &[u32], own: u32) -> Option<String> {
    let cubin = runnable_on(own).find(|other| known.contains(other)).map(|other| format!("sm_{other}"));
    let earlier = known.iter().filter(|&other| *other < own && !TEGRA.contains(other));
    cubin.or_else(|| earlier.max().map(|other| format!("compute_{other}")))
}

fn target_for(nvrtc: &'static Nvrtc, architecture: u32) -> Result<String> {
    target_among(nvrtc.supported_archs(), architecture).ok_or_else(|| {
        Error::new(
            ErrorKind::Unavailable,
            format!("{} no longer supports this GPU (sm_{architecture})", Tool::Nvrtc(nvrtc).version()),
        )
        .advise("use NVRTC 12: `pip install nvidia-cuda-nvrtc-cu12`, or set KEOPSC_NVRTC")
    })
}

/// Maps each item on a thread of its own, where one can be had.
fn side_by_side<I: Sync, O: Send>(items: &[I], work: impl Fn(&I) -> O + Sync) -> Vec<O> {
    let work = &work;
    std::thread::scope(|scope| {
        let spawn = |item| {
            std::thread::Builder::new().stack_size(16 << 20).spawn_scoped(scope, move || work(item)).ok()
        };
        let threads: Vec<_> = items.iter().map(spawn).collect();
        let finish = |(item, thread): (&I, Option<std::thread::ScopedJoinHandle<'_, O>>)| match thread {
            Some(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            None => work(item),
        };
        items.iter().zip(threads).map(finish).collect()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_that_nvrtc_does_not_know_never_gets_a_tegras_code() {
        let nvrtc_12_8 = [50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120];
        for (own, target) in [
            (90, "sm_90"),
            (87, "sm_87"),
            (103, "sm_100"),
            (121, "sm_120"),
            (110, "compute_100"),
            (130, "compute_120"),
        ] {
            assert_eq!(target_among(&nvrtc_12_8, own).unwrap(), target);
        }
        assert_eq!(target_among(&nvrtc_12_8, 37), None);
        assert!(runnable_on(103).eq([103, 102, 100]));
    }
}
