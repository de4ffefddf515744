//! Shows what a reduction compiles to, for any target.

use std::fmt::{self, Write};
use std::str::FromStr;

use keopsc_runtime::cpu::{Cpu, Level, Tuning};

use super::Reduction;
use super::instance::Instance;
use crate::base::{Dtype, Error, ErrorKind, Result, bad_input};
use crate::compiler::graph::{Phase, listing};
use crate::compiler::language::Meaning;
use crate::compiler::lower::{KernelIr, Options, Program};
use crate::compiler::schedule::Machine;
use crate::compiler::{codegen, pipeline};
use crate::exec::load;

/// A kind of machine to compile for, read from its name: `sm_90` and so on, `x86-64-v1` to `x86-64-v4`, `aarch64`,
/// or `host` for this machine's CPU.
///
/// A CPU's level may be followed by `-zen`, for AMD's from Zen 3 on, or by `-generic`. Kernels for either run on any
/// CPU of the level. A level alone stands for both, and shows the generic code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Target(pub(super) Architecture);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Architecture {
    Cpu(Level, Option<Tuning>),
    Cuda(u32),
}

impl Target {
    /// Whether it is a GPU.
    pub fn is_cuda(self) -> bool {
        matches!(self.0, Architecture::Cuda(_))
    }

    pub(super) fn machine(self) -> Machine {
        match self.0 {
            Architecture::Cpu(level, tuning) => {
                Machine::Native(Cpu { level, tuning: tuning.unwrap_or(Tuning::Generic) })
            }
            Architecture::Cuda(number) => Machine::for_gpu(number),
        }
    }

    /// Every machine whose kernels a run on this target may ask for.
    pub(super) fn machines(self) -> Vec<Machine> {
        match (self.0, self.machine()) {
            (Architecture::Cpu(level, None), _) => {
                Tuning::ALL.map(|tuning| Machine::Native(Cpu { level, tuning })).into()
            }
            // A GPU whose tensor cores fail their check needs the plain kernels.
            (_, Machine::TensorGpu) => vec![Machine::TensorGpu, Machine::Gpu],
            (_, machine) => vec![machine],
        }
    }
}

impl FromStr for Target {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        if name == "host" {
            return Ok(Cpu::host().map(|cpu| Self(Architecture::Cpu(cpu.level, Some(cpu.tuning))))?);
        }
        let (level, tuning) = Tuning::split_off(name);
        let cpu = Level::from_name(level).map(|level| Architecture::Cpu(level, tuning));
        let gpu = || {
            name.strip_prefix("sm_")?
                .parse()
                .ok()
                .filter(|number| (10..1000).contains(number))
                .map(Architecture::Cuda)
        };
        cpu.or_else(gpu).map(Self).ok_or_else(|| {
            bad_input!("unknown target `{name}`")
                .advise("use `host`, a GPU such as `sm_90`, `x86-64-v1` to `x86-64-v4`, or `aarch64`")
        })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Architecture::Cpu(level, tuning) => {
                write!(f, "{}{}", level.name(), tuning.map_or("", Tuning::suffix))
            }
            Architecture::Cuda(number) => write!(f, "sm_{number}"),
        }
    }
}

/// A stage of compilation. Its content is for reading, and may change from release to release.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Emit {
    /// The graph, and the functions of every kernel.
    Ir,
    /// CUDA or C.
    Source,
    /// PTX, which needs NVRTC.
    Ptx,
    /// GPU machine code, which needs NVRTC.
    Cubin,
    /// The graph as the formula and its derivatives give it.
    Graph,
    /// The graph once compound functions are expanded, and roundings traded for speed.
    Simplified,
    /// The graph with its fused multiply-adds.
    Fused,
    /// The graph with the target's matrix products.
    Gemms,
    /// The terms of each kernel as a program over intervals, for pruning.
    Tape,
}

impl Reduction {
    /// A stage of compilation for the declared variables. From the source on, it is the kernel that does the most work when
    /// N is large.
    pub fn emit(&self, stage: Emit, target: Target, dtype: Dtype) -> Result<Vec<u8>> {
        let phase = match stage {
            Emit::Graph => Some(Phase::Elaborated),
            Emit::Simplified => Some(Phase::Simplified),
            Emit::Fused => Some(Phase::Fused),
            Emit::Gemms => Some(Phase::Specialised),
            Emit::Ir | Emit::Tape | Emit::Source | Emit::Ptx | Emit::Cubin => None,
        };
        let instance = self.as_declared()?;
        if let Some(phase) = phase {
            let Meaning { mut graph, mut roots, variables, .. } =
                pipeline::prepare(self.recipe(), &self.recipe().declarations.variables, phase)?;
            if phase == Phase::Specialised {
                let options = Options { dtype, machine: target.machine(), numerics: self.numerics() };
                (graph, roots) = pipeline::specialise(&graph, &roots, options);
            }
            return Ok(format!("graph:\n{}", listing(&graph, &roots, |id| variables[id.0].label())).into());
        }
        let program = instance.lower(dtype, target.machine());
        if stage == Emit::Ir {
            return Ok(format!("graph:\n{}{program}", instance.listing()).into());
        }
        if stage == Emit::Tape {
            let tape = |(kernel, number): (&KernelIr, usize)| {
                format!(
                    "kernel {number}:\n{}",
                    kernel.tape.as_ref().map_or("  no bounds\n".into(), ToString::to_string)
                )
            };
            return Ok(program.kernels.iter().zip(1..).map(tape).collect::<String>().into());
        }
        let over_pairs = program.kernels.iter().filter(|kernel| kernel.columns.is_some());
        let kernel = over_pairs
            .max_by_key(|kernel| (kernel.rows.is_some() && kernel.support.is_none(), kernel.cost))
            .ok_or_else(|| {
                Error::input("the result does not depend on the pairs, so there is no pair kernel")
            })?;
        match (target.0, stage) {
            (Architecture::Cpu(level, _), Emit::Source) => Ok(codegen::c::source(kernel, level).into()),
            (Architecture::Cpu(..), _) => Err(bad_input!("PTX and cubins are for GPUs, not for {target}")
                .advise("choose a target such as `sm_90`")),
            (Architecture::Cuda(_), Emit::Source) => Ok(codegen::cuda::tall_source(kernel).into()),
            (Architecture::Cuda(number), _) => {
                let compiled = load::compile_cuda(&codegen::cuda::tall_source(kernel), number)?;
                if stage == Emit::Ptx {
                    return Ok(compiled.ptx.into());
                }
                compiled.cubin.ok_or_else(|| {
                    Error::new(ErrorKind::Unavailable, format!("this NVRTC makes only PTX for {target}"))
                        .advise("set KEOPSC_NVRTC to version 12.2 or later")
                })
            }
        }
    }

    /// Describes, for a person, how the declared variables would be reduced on a target.
    pub fn explain(&self, target: Target, dtype: Dtype) -> Result<String> {
        let instance = self.as_declared()?;
        Ok(format!(
            "target: {target}\n{}",
            explanation(&instance, &instance.lower(dtype, target.machine()), |_| Vec::new())
        ))
    }
}

/// `sizes` gives further lines for a kernel.
pub(super) fn explanation(
    instance: &Instance,
    program: &Program,
    sizes: impl Fn(usize) -> Vec<String>,
) -> String {
    let variables: Vec<String> =
        instance.variables.iter().filter(|own| own.is_visible()).map(ToString::to_string).collect();
    let mut text = format!(
        "reduction: {}\ntype: {}\nvariables: {}\ngraph:\n{}",
        instance.summary,
        program.dtype,
        variables.join(", "),
        instance.listing()
    );
    for (number, kernel) in program.kernels.iter().enumerate() {
        let _ = writeln!(text, "kernel {}: {}", number + 1, kernel.summary());
        if kernel.columns.is_some() {
            let crate::compiler::ir::Panels { params, rows, columns, state } = kernel.panels;
            let _ =
                writeln!(text, "  about {} operations for each pair, in {}", kernel.cost, kernel.schedule);
            let _ = writeln!(
                text,
                "  packs {params} values once, {rows} for each row and {columns} for each column; {state} of state for each row"
            );
        }
        text.extend(sizes(number).iter().map(|line| format!("  {line}\n")));
    }
    text
}
