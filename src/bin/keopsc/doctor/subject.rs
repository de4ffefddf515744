//! An engine to check, and the ways in which it is made to run.

use keopsc::diagnostics::{Overrides, Variant};
use keopsc::{Args, Device, Engine, EngineBuilder, EngineKind, Reduction};

use crate::failure::{Failure, Result};

/// The fewest that need a merge.
pub const SPLITS: usize = 2;

pub struct Subject {
    pub name: String,
    pub kind: EngineKind,
    /// The planner's own choices come first.
    pub setups: Vec<Setup>,
}

pub struct Setup {
    /// The variant that it must run, if the planner does not choose.
    pub variant: Option<Variant>,
    pub settings: EngineBuilder,
    pub engine: Engine,
}

impl Subject {
    pub fn new(device: Device) -> Result<Self> {
        let kind = kind(&device);
        let setup = |variant: Option<Variant>| {
            let overrides = Overrides {
                variant,
                splits: variant.map(|_| SPLITS),
                exact_allocations: variant.is_some(),
                always_compiles: true,
                makes_ptx: false,
            };
            let settings = Engine::builder().device(device.clone()).overrides(overrides);
            Ok(Setup { variant, engine: settings.clone().build()?, settings })
        };
        let forced = [Variant::Tall, Variant::Short].into_iter().filter(|_| kind == EngineKind::Cuda);
        let setups = [None].into_iter().chain(forced.map(Some)).map(setup).collect::<Result<_>>()?;
        let subject = Self { name: name(&device), kind, setups };
        // A missing compiler is said once, and not for each run.
        let (probe, args) = (Reduction::sum("x*y")?, Args::new().i("x", &[1.0_f32]).j("y", &[1.0]));
        if kind == EngineKind::Cuda {
            subject.engine().plan(&probe, &args)?;
        }
        Ok(subject)
    }

    pub fn engine(&self) -> &Engine {
        &self.setups[0].engine
    }

    pub fn did_the_work(&self, used: EngineKind) -> Result<()> {
        if used == self.kind {
            Ok(())
        } else {
            Err(Failure::job(format!("it fell back to the {used} engine")))
        }
    }
}

fn kind(device: &Device) -> EngineKind {
    match device {
        Device::Cuda(_) => EngineKind::Cuda,
        Device::Cpu => EngineKind::Native,
        _ => EngineKind::Interpreter,
    }
}

pub fn name(device: &Device) -> String {
    if let Device::Cuda(ordinal) = device { format!("cuda:{ordinal}") } else { kind(device).to_string() }
}
