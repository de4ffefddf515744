//! How a pair body is tiled into registers. A schedule changes speed, and at most the rounding of sums.

use std::fmt;

use keopsc_runtime::cpu::Level;

use crate::body::{Body, Dialect, Instr, Op, Scope, Space};

/// What bodies are written for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Machine {
    Interpreter,
    Native(Level),
    Gpu,
}

impl Machine {
    pub fn dialect(self) -> Dialect {
        if self == Self::Gpu { Dialect::Gpu } else { Dialect::Cpu }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Schedule {
    /// Rows for each GPU thread, or vectors of rows on a CPU, in a tall band. A short band has one.
    pub rows: usize,
    /// Columns that are taken at once.
    pub columns: usize,
}

/// What one pair costs, read from a body that takes one column at a time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Costs {
    /// Operations that are executed, rare branches aside.
    pub executed: usize,
    /// Operations that are written.
    pub written: usize,
    /// Registers that each row holds from column to column.
    pub held: usize,
    pub loops: bool,
    pub branches: bool,
}

impl Costs {
    pub fn of(body: &Body) -> Self {
        let mut costs = Self::default();
        // For each open scope, how often it runs for a pair.
        let mut repeats: Vec<Option<usize>> = Vec::new();
        for instr in &body.instrs {
            let current = repeats.last().copied().flatten();
            match instr {
                Instr::Begin(Scope::Columns(_)) => repeats.push(Some(1)),
                Instr::Begin(Scope::Tiles) => repeats.push(None),
                Instr::Begin(Scope::Count(_, extent)) => {
                    costs.loops |= current.is_some_and(|times| times > 0);
                    repeats.push(current.map(|times| times.saturating_mul(*extent)));
                }
                Instr::Begin(Scope::Any(_)) => {
                    costs.branches = true;
                    repeats.push(current.map(|_| 0));
                }
                Instr::End => drop(repeats.pop()),
                Instr::Assign(..) if repeats.is_empty() => costs.held += 1,
                Instr::Load(_, place) if repeats.is_empty() && place.space == Space::Rows => costs.held += 1,
                _ => {
                    let size = match instr {
                        Instr::Op(_, Op::Poly(coefficients), _) => coefficients.0.len(),
                        Instr::Op(_, Op::Call(crate::function::Function::Exp2), _)
                            if body.dtype.bytes() == 4 =>
                        {
                            1
                        }
                        Instr::Op(_, Op::Call(_), _) => 30,
                        Instr::Op(_, Op::Div | Op::Sqrt, _) => 8,
                        Instr::Assign(..) => 0,
                        _ => 1,
                    };
                    costs.written += current.map_or(0, |_| size);
                    costs.executed = costs.executed.saturating_add(current.unwrap_or(0).saturating_mul(size));
                }
            }
        }
        costs
    }
}

impl Schedule {
    pub fn choose(machine: Machine, costs: Costs) -> Self {
        let (rows, columns, code_budget) = match machine {
            Machine::Interpreter => (1, if costs.loops || costs.branches { 4 } else { 1 }, 2000),
            Machine::Native(level) => {
                let registers = if matches!(level, Level::X86V4 | Level::Aarch64) { 32 } else { 16 };
                match () {
                    // A loop over components is a matrix product: its tile of sums fills most of the registers.
                    _ if costs.loops => (registers / 8, 4, 1200),
                    _ if costs.branches => (2, 4, 600),
                    _ => (registers / 4 - registers / 16, 1, 600),
                }
            }
            Machine::Gpu => {
                let rows = [4, 2].into_iter().find(|rows| rows * costs.held <= 96).unwrap_or(1);
                (rows, if costs.loops { 4 } else { 8 }, 1000)
            }
        };
        let mut schedule = Self { rows, columns };
        if let Ok(text) = std::env::var("KEOPSC_TUNE") {
            let v: Vec<usize> = text.split(',').map(|t| t.parse().unwrap()).collect();
            return Self { rows: v[0], columns: v[1] };
        }
        // Unrolling a large body gains nothing, and costs compile time.
        while schedule.rows * schedule.columns * costs.written > code_budget
            && schedule.rows * schedule.columns > 1
        {
            if schedule.columns >= schedule.rows { schedule.columns /= 2 } else { schedule.rows /= 2 }
        }
        schedule
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a register tile of {} by {} (rows by columns)", self.rows, self.columns)
    }
}
