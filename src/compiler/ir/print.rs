//! A function as text, for `explain` and for snapshots.

use std::fmt;

use super::{Instr, IrFunction, Op, Place, Reg, Scope, Space, TensorProduct};

impl fmt::Display for Reg {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "v{}", self.0)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.space {
            Space::Scratch(_) => write!(f, "scratch")?,
            Space::Input(port) => write!(f, "input{port}")?,
            Space::Product(number) => write!(f, "product{number}")?,
            Space::Sums(number) => write!(f, "sums{number}")?,
            Space::Output(port) => write!(f, "output{port}")?,
            space => write!(f, "{}", format!("{space:?}").to_lowercase())?,
        }
        if self.column > 0 {
            write!(f, "+{}", self.column)?;
        }
        write!(f, "[{}]", self.index)
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Call(function) => f.write_str(function.name()),
            Self::Poly(coefficients) => write!(f, "poly{}", coefficients.0.len() - 1),
            Self::SquaredPoly(coefficients) => write!(f, "squared_poly{}", coefficients.0.len() - 3),
            _ => f.write_str(&format!("{self:?}").to_lowercase()),
        }
    }
}

impl fmt::Display for Instr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Const(reg, value) => write!(f, "{reg} = {value:?}"),
            Self::Op(reg, op, args) => {
                write!(f, "{reg} = {op}")?;
                args.iter().try_for_each(|arg| write!(f, " {arg}"))
            }
            Self::Count(reg, index) => write!(f, "{reg} = {index}"),
            Self::Load(reg, place) => write!(f, "{reg} = {place}"),
            Self::Store(place, reg) => write!(f, "{place} := {reg}"),
            Self::Gather(reg, place, step, at) => write!(f, "{reg} = {place} + {step}*{at}"),
            Self::Scatter(place, at, reg) => write!(f, "{place} + {at} := {reg}"),
            Self::Assign(reg, value) => write!(f, "{reg} := {value}"),
            Self::Begin(Scope::Count(counter, extent)) => write!(f, "for {counter} < {extent}"),
            Self::Begin(Scope::Any(mask)) => write!(f, "if any {mask}"),
            Self::Begin(Scope::Tiles) => write!(f, "for each tile"),
            Self::Begin(Scope::Pieces) => write!(f, "for each piece in shared memory"),
            Self::Begin(Scope::Sweep) => write!(f, "from the start of the tile"),
            Self::Begin(Scope::Columns(group)) => write!(f, "for columns, {group} at a time"),
            Self::Begin(Scope::Flagged) => write!(f, "for each flagged column"),
            Self::Begin(Scope::Chosen(column)) => write!(f, "for column {column}, until that is negative"),
            Self::Begin(Scope::Full) => write!(f, "if enough columns are flagged"),
            Self::Begin(Scope::Present) => write!(f, "if there is a column"),
            Self::Accumulate(sum, columns) => {
                write!(f, "sums{} += {} from columns[{}] times", sum.number, sum.len, sum.operand)?;
                columns
                    .iter()
                    .try_for_each(|[scalar, falls_back]| write!(f, " {scalar} (exactly if {falls_back})"))
            }
            Self::Flag(mask, column) => write!(f, "flag column {column} if any {mask}"),
            Self::End => Ok(()),
            Self::Multiply(TensorProduct { number, rows, columns, len, .. }) => {
                write!(f, "product{number} = {len} from rows[{rows}] times columns[{columns}]")
            }
            Self::Offer { heap, len, mask, value, index: [low, high], .. } => {
                write!(f, "where {mask}, offer {value} ({low} {high}) to the {len} best at state[{heap}]")
            }
        }
    }
}

impl fmt::Display for IrFunction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut indent = 4;
        for instr in &self.instrs {
            match instr {
                Instr::End => indent -= 2,
                _ => writeln!(f, "{:indent$}{instr}", "")?,
            }
            if let Instr::Begin(_) = instr {
                indent += 2;
            }
        }
        Ok(())
    }
}
