//! Loading modules and launching their kernels.

use std::collections::HashMap;
use std::sync::Arc;

use super::limits::DEFAULT_SHARED;
use super::queues::Kind;
use super::{Context, Handle};
use crate::counters::Counter;
use crate::decode::decode;
use crate::image::Image;
use crate::machine::kernel::Kernel;
use crate::machine::{Geometry, Launch};
use crate::memory::AccessKind;
use crate::ptx::{self, Operand, Space, Variable};
use crate::{Fault, FaultKind, Status};

/// The newest PTX that a CUDA 13.0 driver accepts.
const NEWEST_PTX: (u32, u32) = (9, 0);

pub struct Module {
    functions: HashMap<String, Handle>,
    /// The addresses of its global variables.
    pub globals: Vec<u64>,
}

#[derive(Clone)]
pub struct Function {
    pub kernel: Arc<Kernel>,
    /// For each thread. Zero if the image was PTX, which does not say.
    pub registers: u32,
    pub max_dynamic_shared: u32,
}

impl Context<'_> {
    pub fn load_module(&self, image: &[u8]) -> Result<Handle, Status> {
        let (image, arch) = (Image::read(image).ok_or(Status::InvalidImage)?, self.driver.config.arch);
        if image.arch.is_some_and(|built| built / 10 != arch / 10 || built > arch) {
            return Err(Status::NoBinaryForGpu);
        }
        let no_ptx = || FaultKind::Unsupported.because("the cubin holds no PTX; compile it with -lineinfo");
        let source: Arc<str> = image.ptx.ok_or_else(|| self.refuse(Status::NotSupported, no_ptx()))?.into();
        let syntax = ptx::parse(&source).map_err(|fault| self.refuse(Status::InvalidPtx, fault))?;
        if image.arch.is_none() && syntax.version > NEWEST_PTX {
            return Err(Status::UnsupportedPtxVersion);
        } else if syntax.target > arch {
            return Err(Status::InvalidPtx);
        }

        let memory = &self.driver.memory;
        let variables = || syntax.variables.iter().filter(|variable| variable.space == Space::Global);
        let allocate = |variable: &Variable| memory.allocate(self.device, variable.size.unwrap_or(0));
        let globals: HashMap<_, _> =
            variables().map(|variable| (variable.name, allocate(variable))).collect();
        let entries = syntax.functions.iter().filter(|function| function.is_kernel);
        let kernels: Vec<_> = variables()
            .try_for_each(|variable| self.initialize(variable, &globals))
            .and_then(|()| entries.map(|entry| decode(&source, &syntax, &globals, entry, arch)).collect())
            .map_err(|fault| {
                globals.values().for_each(|&address| memory.free(address));
                self.refuse(Status::InvalidPtx, fault)
            })?;

        let mut state = self.state();
        let mut module = Module { functions: HashMap::new(), globals: globals.into_values().collect() };
        for kernel in kernels {
            let handle = state.new_handle();
            module.functions.insert(kernel.name.clone(), handle);
            let function = Function {
                registers: image.registers.get(&kernel.name).copied().unwrap_or(0),
                max_dynamic_shared: DEFAULT_SHARED.saturating_sub(kernel.shared.bytes as u32),
                kernel: Arc::new(kernel),
            };
            state.devices[self.device].resources.functions.insert(handle, function);
        }
        let handle = state.new_handle();
        state.devices[self.device].resources.modules.insert(handle, module);
        Ok(handle)
    }

    /// Writes a global variable's initial values, and leaves zeros after them.
    fn initialize(&self, variable: &Variable, globals: &HashMap<&str, u64>) -> Result<(), Fault> {
        let mut initial = Vec::new();
        for value in &variable.initial {
            let bits = match value {
                Operand::Name(name) => globals.get(name).copied(),
                _ => value.literal(variable.element),
            };
            let unknown =
                || FaultKind::Unsupported.because(format!("the initial value of `{}`", variable.name));
            initial.extend(&bits.ok_or_else(unknown)?.to_le_bytes()[..variable.element.bytes()]);
        }
        initial.resize(variable.size.unwrap_or(0), 0);
        let address = globals[variable.name];
        self.driver
            .memory
            .access(address, initial.len(), AccessKind::Write, |bytes| bytes.copy_from_slice(&initial))
    }

    pub fn unload_module(&self, module: Handle) -> Result<(), Status> {
        self.with_resources(|owned| {
            let module = owned.modules.remove(&module).ok_or(Status::InvalidHandle)?;
            for function in module.functions.values() {
                owned.functions.remove(function);
            }
            module.globals.iter().for_each(|&address| self.driver.memory.free(address));
            Ok(())
        })
    }

    pub fn function(&self, module: Handle, name: &str) -> Result<Handle, Status> {
        self.with_resources(|owned| {
            let module = owned.modules.get(&module).ok_or(Status::InvalidHandle)?;
            module.functions.get(name).copied().ok_or(Status::NotFound)
        })
    }

    pub(super) fn function_at(&self, function: Handle) -> Result<Function, Status> {
        self.with_resources(|owned| owned.functions.get(&function).cloned()).ok_or(Status::InvalidHandle)
    }

    /// Queues a launch. `argument` writes the bytes of the parameter with the given index.
    ///
    /// As with the real driver, a fault inside the kernel is returned by the calls that follow.
    pub fn launch(
        &self,
        function: Handle,
        geometry: Geometry,
        stream: Handle,
        mut argument: impl FnMut(usize, &mut [u8]) -> Result<(), Status>,
    ) -> Result<(), Status> {
        let function = self.function_at(function)?;
        function.check(&geometry).map_err(|(status, fault)| self.refuse(status, fault))?;
        let mut parameters = vec![0; function.kernel.parameters.bytes];
        for (index, range) in function.kernel.parameters.variables.iter().enumerate() {
            argument(index, &mut parameters[range.clone()])?;
        }
        let launch = Launch { kernel: function.kernel, geometry, parameters, device: self.device };
        self.submit(stream, Kind::Launch, move |context| {
            let [instructions, sectors] = launch.run(&context.driver.memory)?;
            context.count(Counter::Instructions, instructions);
            context.count(Counter::Sectors, sectors);
            Ok(())
        })?;
        self.count(Counter::Launches, 1);
        Ok(())
    }
}
