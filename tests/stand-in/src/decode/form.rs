//! An instruction being decoded. Each modifier must be taken by someone, or the instruction is refused.

use super::Decoded;
use crate::ptx::{Instruction, Operand, Type};

pub struct Form<'a> {
    pub name: &'a str,
    modifiers: Vec<&'a str>,
    pub operands: &'a [Operand<'a>],
}

impl<'a> Form<'a> {
    pub fn new(instruction: &'a Instruction<'a>) -> Self {
        let mut parts = instruction.opcode.split('.');
        Self {
            name: parts.next().unwrap_or_default(),
            modifiers: parts.collect(),
            operands: &instruction.operands,
        }
    }

    /// Takes the first modifier that `meaning` knows.
    pub fn take_with<T>(&mut self, meaning: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let (index, value) =
            self.modifiers.iter().enumerate().find_map(|(i, name)| Some((i, meaning(name)?)))?;
        self.modifiers.remove(index);
        Some(value)
    }

    pub fn take_any(&mut self, names: &[&str]) -> Option<&'a str> {
        self.take_with(|name| names.contains(&name).then_some(name))
    }

    pub fn take(&mut self, name: &str) -> bool {
        self.take_any(&[name]).is_some()
    }

    pub fn require_any(&mut self, names: &[&str]) -> Decoded<&'a str> {
        self.take_any(names)
            .ok_or_else(|| format!("`{}` is known only with .{}", self.name, names.join(" or .")))
    }

    pub fn take_type(&mut self) -> Decoded<Type> {
        self.take_with(Type::named).ok_or_else(|| format!("`{}` has no known type", self.name))
    }

    pub fn operands<const N: usize>(&self) -> Decoded<&'a [Operand<'a>; N]> {
        self.operands.try_into().map_err(|_| format!("`{}` is known only with {N} operands", self.name))
    }

    pub fn unknown<T>(&self) -> Decoded<T> {
        Err(format!("unknown instruction `{}`", self.name))
    }

    pub fn finish(self) -> Decoded<()> {
        self.modifiers
            .first()
            .map_or(Ok(()), |name| Err(format!("unknown modifier `.{name}` on `{}`", self.name)))
    }
}
