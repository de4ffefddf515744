//! The three engines, and ways to run on them that rule out a fallback.

use std::sync::OnceLock;

use keopsc::diagnostics::{Overrides, Variant};
use keopsc::ndarray::ArrayD;
use keopsc::{
    Args, Device, Engine, EngineBuilder, EngineKind, Float, Output, Plan, Reduction, Result, Target,
};

use super::stand_in;

/// Whether the slow, exhaustive form of each test is wanted.
pub fn is_full() -> bool {
    std::env::var_os("KEOPSC_TEST_FULL").is_some()
}

/// The quick cases, and in a full run the slow ones too.
pub fn with_slow<T>(quick: impl IntoIterator<Item = T>, slow: impl IntoIterator<Item = T>) -> Vec<T> {
    quick.into_iter().chain(slow.into_iter().filter(|_| is_full())).collect()
}

pub const KINDS: [EngineKind; 3] = [EngineKind::Interpreter, EngineKind::Native, EngineKind::Cuda];

/// The settings that select an engine.
pub fn settings(kind: EngineKind) -> EngineBuilder {
    settings_with(kind, None)
}

/// The same, with the variant that a GPU must take. Only exact allocations let the stand-in see every overrun.
pub fn settings_with(kind: EngineKind, variant: Option<Variant>) -> EngineBuilder {
    let exact_allocations = stand_in().is_some();
    // The stand-in ignores machine code. The other suites and a full run show that NVRTC can make it.
    let makes_ptx = stand_in().is_some() && !is_full();
    let overrides = Overrides { variant, splits: None, exact_allocations, always_compiles: true, makes_ptx };
    Engine::builder().overrides(overrides).device(match kind {
        EngineKind::Interpreter => Device::Interpreter,
        EngineKind::Native => Device::Cpu,
        _ => Device::Cuda(0),
    })
}

/// One shared engine of each kind.
pub fn engines() -> &'static [(EngineKind, Engine); 3] {
    static ENGINES: OnceLock<[(EngineKind, Engine); 3]> = OnceLock::new();
    ENGINES.get_or_init(|| KINDS.map(|kind| (kind, settings(kind).build().unwrap())))
}

/// The shared engine of this kind.
pub fn engine(kind: EngineKind) -> &'static Engine {
    &engines().iter().find(|(known, _)| *known == kind).unwrap().1
}

/// The shared GPU engine that takes this variant.
pub fn gpu_with(variant: Variant) -> &'static Engine {
    static ENGINES: [OnceLock<Engine>; 2] = [const { OnceLock::new() }; 2];
    ENGINES[variant as usize].get_or_init(|| settings_with(EngineKind::Cuda, Some(variant)).build().unwrap())
}

/// Native engines that multiply in other ways than the shared one: this CPU's other tuning, and 128-bit vectors.
pub fn other_native_engines() -> &'static [Engine] {
    static ENGINES: OnceLock<Vec<Engine>> = OnceLock::new();
    ENGINES.get_or_init(|| {
        let host = "host".parse::<Target>().unwrap().to_string();
        let retuned = match host.strip_suffix("-zen") {
            Some(level) => format!("{level}-generic"),
            None => host.replace("-generic", "-zen"),
        };
        let targets = [retuned.as_str(), "x86-64-v1"].into_iter().filter(|_| cfg!(target_arch = "x86_64"));
        let engine = |target: &str| settings(EngineKind::Native).cpu_target(target.parse().unwrap()).build();
        targets.map(|target| engine(target).unwrap()).collect()
    })
}

/// Plans on an engine that should be of this kind. `Device::Cpu` can fall back, which would hide a fault.
pub fn plan_on<T: Float>(
    kind: EngineKind,
    engine: &Engine,
    reduction: &Reduction,
    args: &Args<'_, T>,
) -> Result<Plan<T>> {
    let plan = engine.plan(reduction, args)?;
    assert_eq!(plan.engine(), kind, "{reduction:?} fell back to another engine");
    Ok(plan)
}

/// Plans on the shared engine of this kind.
pub fn plan<T: Float>(kind: EngineKind, reduction: &Reduction, args: &Args<'_, T>) -> Plan<T> {
    plan_on(kind, engine(kind), reduction, args)
        .unwrap_or_else(|error| panic!("{reduction:?} on {kind}: {error}"))
}

/// Every output, from the shared engine of this kind.
pub fn run_all<T: Float>(kind: EngineKind, reduction: &Reduction, args: &Args<'_, T>) -> Vec<Output<T>> {
    plan(kind, reduction, args).run(args).unwrap_or_else(|error| panic!("{reduction:?} on {kind}: {error}"))
}

/// The one output, which holds values.
pub fn run<T: Float>(kind: EngineKind, reduction: &Reduction, args: &Args<'_, T>) -> ArrayD<T> {
    let [output] = run_all(kind, reduction, args).try_into().expect("there is one output");
    output.into_values().expect("the output holds values")
}

/// Whether the calling test has the process to itself. If not, this runs it in a new one, where it must pass.
pub fn is_alone() -> bool {
    if std::env::var_os("KEOPSC_TEST_ALONE").is_some() {
        return true;
    }
    let (mut alone, test) =
        (std::process::Command::new(std::env::current_exe().unwrap()), std::thread::current());
    let output =
        alone.args(["--exact", test.name().unwrap()]).env("KEOPSC_TEST_ALONE", "1").output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
    false
}
