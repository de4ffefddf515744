//! The syntax tree of PTX. It borrows its names from the source.

mod lexer;
mod parser;

pub use parser::parse;

use crate::{Fault, FaultKind};

#[derive(Default)]
pub struct Module<'a> {
    /// The major and minor version of the instruction set.
    pub version: (u32, u32),
    pub target: u32,
    pub variables: Vec<Variable<'a>>,
    pub functions: Vec<Function<'a>>,
}

#[derive(Default)]
pub struct Function<'a> {
    pub name: &'a str,
    pub is_kernel: bool,
    pub results: Vec<Variable<'a>>,
    pub parameters: Vec<Variable<'a>>,
    /// From `__launch_bounds__`.
    pub max_threads: Option<u32>,
    pub body: Vec<Statement<'a>>,
}

pub struct Variable<'a> {
    pub name: &'a str,
    pub space: Space,
    pub element: Type,
    /// In bytes. `None` for dynamic shared memory.
    pub size: Option<usize>,
    pub align: usize,
    pub initial: Vec<Operand<'a>>,
}

pub enum Statement<'a> {
    Block(Vec<Statement<'a>>),
    /// One register, or with a count the registers `name0`, `name1` and so on.
    Register(&'a str, Option<usize>),
    Variable(Variable<'a>),
    Label(&'a str),
    BranchTargets(&'a str, Vec<Operand<'a>>),
    Instruction(Instruction<'a>),
}

pub struct Instruction<'a> {
    pub line: usize,
    pub guard: Option<Operand<'a>>,
    /// With its modifiers, as in `fma.rn.f32`.
    pub opcode: &'a str,
    pub operands: Vec<Operand<'a>>,
}

pub enum Operand<'a> {
    Name(&'a str),
    /// `!p`
    Negated(&'a str),
    /// `d|p`
    Pair(&'a str, &'a str),
    Integer(u64),
    /// The bits of an `f32`.
    Single(u32),
    /// The bits of an `f64`.
    Double(u64),
    /// `[base+offset]`
    Address(Box<Operand<'a>>, u64),
    /// `{a, b}` or `(a, b)`
    List(Vec<Operand<'a>>),
}

impl Operand<'_> {
    /// The bits of a literal when it is used as `ty`.
    pub fn literal(&self, ty: Type) -> Option<u64> {
        match *self {
            Self::Single(bits) if ty == Type::F64 => Some(f64::from(f32::from_bits(bits)).to_bits()),
            Self::Double(bits) if ty == Type::F32 => Some((f64::from_bits(bits) as f32).to_bits().into()),
            Self::Integer(value) if ty == Type::PRED => Some((value != 0).into()),
            Self::Single(bits) => Some(bits.into()),
            Self::Integer(bits) | Self::Double(bits) => Some(bits),
            _ => None,
        }
    }
}

/// A state space. Constant memory counts as global.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Space {
    Global,
    Shared,
    Local,
    Param,
}

impl Space {
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "global" | "const" => Some(Self::Global),
            "shared" | "shared::cta" => Some(Self::Shared),
            "local" => Some(Self::Local),
            "param" | "param::entry" | "param::func" => Some(Self::Param),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    Unsigned,
    Signed,
    Float,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Type {
    pub class: Class,
    pub bits: u32,
}

impl Type {
    pub const PRED: Self = Self { class: Class::Unsigned, bits: 1 };
    pub const U32: Self = Self { class: Class::Unsigned, bits: 32 };
    pub const U64: Self = Self { class: Class::Unsigned, bits: 64 };
    pub const F32: Self = Self { class: Class::Float, bits: 32 };
    pub const F64: Self = Self { class: Class::Float, bits: 64 };

    pub fn named(name: &str) -> Option<Self> {
        let class = match name {
            "pred" => return Some(Self::PRED),
            "b8" | "b16" | "b32" | "b64" | "u8" | "u16" | "u32" | "u64" => Class::Unsigned,
            "s8" | "s16" | "s32" | "s64" => Class::Signed,
            "f32" | "f64" => Class::Float,
            _ => return None,
        };
        Some(Self { class, bits: name[1..].parse().ok()? })
    }

    pub fn bytes(self) -> usize {
        self.bits.div_ceil(8) as usize
    }
}

/// The report for a line that cannot be parsed or decoded.
pub fn unsupported(source: &str, line: usize, reason: &str) -> Fault {
    FaultKind::Unsupported.because(reason).at(quote(source, line))
}

/// Cites a line, counted from 1.
pub fn quote(source: &str, line: usize) -> String {
    let words: Vec<_> = source.lines().nth(line - 1).unwrap_or_default().split_whitespace().collect();
    format!("PTX line {line}: {}", words.join(" "))
}
