//! Resolves names and literals to registers, addresses and labels.

use std::collections::HashMap;
use std::ptr;

use super::{Decoded, Decoder};
use crate::machine::kernel::{LOCAL_TAG, Layout, Preset};
use crate::machine::lanes::{Reg, WARP};
use crate::ptx::{Operand, Space, Statement, Type, Variable};

#[derive(Clone, Copy)]
pub enum Symbol<'a> {
    /// A register, with the identity of the scope that declares it.
    Register(usize),
    Variable(&'a Variable<'a>),
    Label(usize),
    BranchTargets(&'a [Operand<'a>]),
}

#[derive(Default)]
pub struct Scope<'a> {
    /// The address of the block, so that all inlined copies of a function share their registers.
    identity: usize,
    pub symbols: HashMap<&'a str, Symbol<'a>>,
    /// The prefix and count of each declaration such as `%r<9>`.
    banks: HashMap<&'a str, usize>,
}

/// Registers and variables get their place when they are first used.
#[derive(Default)]
pub struct Names<'a> {
    pub scopes: Vec<Scope<'a>>,
    registers: HashMap<(usize, &'a str), Reg>,
    presets: HashMap<Preset, Reg>,
    addresses: HashMap<*const Variable<'a>, u64>,
}

impl<'a> Names<'a> {
    pub fn place(&mut self, variable: &Variable<'a>, address: u64) {
        self.addresses.insert(variable, address);
    }

    pub fn find(&self, name: &str) -> Option<Symbol<'a>> {
        let prefix = name.trim_end_matches(|c: char| c.is_ascii_digit());
        let number = name[prefix.len()..].parse::<usize>().ok();
        self.scopes.iter().rev().find_map(|scope| match (number, scope.banks.get(prefix)) {
            (Some(number), Some(&count)) if number < count => Some(Symbol::Register(scope.identity)),
            _ => scope.symbols.get(name).copied(),
        })
    }
}

impl<'a> Decoder<'a> {
    pub fn open_scope(&mut self, body: &'a [Statement<'a>]) {
        let mut scope = Scope { identity: body.as_ptr().addr(), ..Scope::default() };
        for statement in body {
            let (name, symbol) = match statement {
                Statement::Register(prefix, Some(count)) => {
                    scope.banks.insert(prefix, *count);
                    continue;
                }
                Statement::Register(name, None) => (*name, Symbol::Register(scope.identity)),
                Statement::Variable(variable) => (variable.name, Symbol::Variable(variable)),
                Statement::Label(name) => (*name, Symbol::Label(self.new_label())),
                Statement::BranchTargets(name, targets) => (*name, Symbol::BranchTargets(targets)),
                Statement::Block(_) | Statement::Instruction(_) => continue,
            };
            scope.symbols.insert(name, symbol);
        }
        self.names.scopes.push(scope);
    }

    pub fn new_label(&mut self) -> usize {
        self.kernel.labels.push(0);
        self.kernel.labels.len() - 1
    }

    /// Puts a label on the next op.
    pub fn bind(&mut self, label: usize) {
        self.kernel.labels[label] = self.kernel.ops.len();
    }

    pub fn label(&self, name: &str) -> Decoded<usize> {
        match self.names.find(name) {
            Some(Symbol::Label(label)) => Ok(label),
            _ => Err(format!("`{name}` is not a label")),
        }
    }

    pub fn new_register(&mut self) -> Reg {
        self.kernel.register_count += 1;
        self.kernel.register_count - 1
    }

    fn register_of(&mut self, scope: usize, name: &'a str) -> Reg {
        let known = self.names.registers.get(&(scope, name)).copied();
        known.unwrap_or_else(|| {
            let register = self.new_register();
            self.names.registers.insert((scope, name), register);
            register
        })
    }

    /// The carry flag of extended-precision arithmetic.
    pub fn carry(&mut self) -> Reg {
        self.register_of(0, "carry")
    }

    fn preset(&mut self, preset: Preset) -> Reg {
        self.names.presets.get(&preset).copied().unwrap_or_else(|| {
            let register = self.new_register();
            self.names.presets.insert(preset, register);
            self.kernel.presets.push((register, preset));
            register
        })
    }

    pub fn constant(&mut self, value: u64) -> Reg {
        self.preset(Preset::Constant(value))
    }

    fn address_of(&mut self, variable: &'a Variable<'a>) -> Decoded<u64> {
        if let Some(&address) = self.names.addresses.get(&ptr::from_ref(variable)) {
            return Ok(address);
        }
        let address = match (variable.space, variable.size) {
            (Space::Shared, None) => Layout::EXTRA,
            (Space::Shared, Some(size)) => self.kernel.shared.push(size, variable.align),
            (Space::Local | Space::Param, Some(size)) => {
                LOCAL_TAG | self.kernel.local.push(size, variable.align)
            }
            _ => return Err(format!("`{}` has no storage", variable.name)),
        };
        self.names.place(variable, address);
        Ok(address)
    }

    /// The register that an instruction writes. `_` discards the value.
    pub fn named_output(&mut self, name: &'a str) -> Decoded<Reg> {
        match self.names.find(name) {
            Some(Symbol::Register(scope)) => Ok(self.register_of(scope, name)),
            None if name == "_" => Ok(self.register_of(0, name)),
            _ => Err(format!("`{name}` is not a register")),
        }
    }

    pub fn output(&mut self, operand: &Operand<'a>) -> Decoded<Reg> {
        match operand {
            Operand::Name(name) => self.named_output(name),
            _ => Err("expected a register".into()),
        }
    }

    /// The register that holds an operand's value.
    pub fn input(&mut self, operand: &Operand<'a>, ty: Type) -> Decoded<Reg> {
        match *operand {
            Operand::Name(name) => match self.names.find(name) {
                Some(Symbol::Variable(variable)) => {
                    self.address_of(variable).map(|address| self.constant(address))
                }
                Some(_) => self.named_output(name),
                None => Ok(self.preset(special(name).ok_or_else(|| format!("unknown name `{name}`"))?)),
            },
            Operand::Negated(name) => {
                let predicate = self.named_output(name)?;
                Ok(self.temporary([predicate; 3], |value, _, _| !value))
            }
            _ => Ok(self.constant(operand.literal(ty).ok_or("expected a register or a number")?)),
        }
    }

    /// A predicate register and the value that it must have.
    pub fn condition(&mut self, guard: &Operand<'a>) -> Decoded<(Reg, bool)> {
        match guard {
            Operand::Negated(name) => Ok((self.named_output(name)?, false)),
            _ => Ok((self.output(guard)?, true)),
        }
    }
}

/// The members of a vector operand, or a scalar alone.
pub fn elements<'a, 'b>(operand: &'b Operand<'a>) -> &'b [Operand<'a>] {
    match operand {
        Operand::List(elements) => elements,
        scalar => std::slice::from_ref(scalar),
    }
}

fn special(name: &str) -> Option<Preset> {
    let (name, axis) = name.split_once('.').unwrap_or((name, ""));
    Some(match (name, ["x", "y", "z"].iter().position(|known| *known == axis)) {
        ("%tid", Some(axis)) => Preset::ThreadIndex(axis),
        ("%ntid", Some(axis)) => Preset::BlockSize(axis),
        ("%ctaid", Some(axis)) => Preset::BlockIndex(axis),
        ("%nctaid", Some(axis)) => Preset::GridSize(axis),
        ("%laneid", None) => Preset::Lane,
        ("%warpid", None) => Preset::Warp,
        ("%dynamic_smem_size", None) => Preset::DynamicSharedBytes,
        ("WARP_SZ", None) => Preset::Constant(WARP as u64),
        _ => return None,
    })
}
