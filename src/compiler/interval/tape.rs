//! A formula as scalar steps over intervals, and the machine that runs it for one box of rows against sixteen boxes
//! of columns.

use std::f64::consts::LOG2_E;

use super::arithmetic::Margin;
use super::functions;
use crate::base::{Dtype, Function, Interval, Lanes, WIDTH, lesser};
use crate::compiler::graph::{Compare, Guards};

/// The number of a step, and of the register that it writes.
pub type Reg = usize;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    /// The register is set from outside.
    Input,
    Constant(f64),
    Copy,
    Neg,
    Abs,
    Floor,
    Sqrt,
    Square,
    Add,
    Sub,
    /// A sum of squares, and one more.
    AddSquare,
    Mul(Guards),
    Div,
    Least,
    Greatest,
    Compare(Compare),
    IsNan,
    Select,
    Widen(Margin),
    Union,
    /// The two cases of a whole number: its lowest value, and the others.
    Lowest,
    Others,
    Call(Function),
}

/// What a register varies with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Neither,
    Rows,
    Columns,
    Both,
}

impl Side {
    pub fn with(self, other: Self) -> Self {
        [Self::Neither, Self::Rows, Self::Columns, Self::Both][self as usize | other as usize]
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub operation: Operation,
    /// Spare ones repeat the first.
    pub operands: [Reg; 3],
    /// Whether the result is rounded to single precision.
    pub narrows: bool,
    pub side: Side,
}

#[derive(Clone, Debug)]
pub struct Steps {
    pub dtype: Dtype,
    pub steps: Vec<Step>,
    /// The steps that must run when the parameters, the rows and the columns change.
    sections: [Vec<Reg>; 3],
}

impl Steps {
    pub fn new(steps: Vec<Step>, dtype: Dtype) -> Self {
        let mut sections: [Vec<Reg>; 3] = Default::default();
        for (reg, step) in steps.iter().enumerate().filter(|(_, step)| step.operation != Operation::Input) {
            sections[(step.side as usize).min(Side::Columns as usize)].push(reg);
        }
        Self { dtype, steps, sections }
    }

    /// The work of bounding sixteen boxes of columns, in simple steps.
    pub fn work(&self) -> usize {
        let work = |&reg: &Reg| match self.steps[reg].operation {
            Operation::Mul(_) | Operation::Div | Operation::Sqrt | Operation::Widen(_) => 2,
            Operation::Call(Function::Exp | Function::Exp2) => 8,
            Operation::Call(_) => 80,
            _ => 1,
        };
        self.sections[Side::Columns as usize].iter().map(work).sum()
    }

    /// Brings up to date what varies with one side, whose inputs have been set. `Columns` includes `Both`.
    #[inline(always)]
    pub fn run(&self, side: Side, registers: &mut [Lanes]) {
        self.run_lanes::<WIDTH>(side, registers);
    }

    /// The same for the first `N` lanes.
    #[inline(always)]
    pub fn run_lanes<const N: usize>(&self, side: Side, registers: &mut [Lanes]) {
        for &reg in &self.sections[side as usize] {
            let (earlier, rest) = registers.split_at_mut(reg);
            self.step::<N>(self.steps[reg], earlier, &mut rest[0]);
        }
    }

    #[inline(always)]
    fn step<const N: usize>(&self, step: Step, earlier: &[Lanes], result: &mut Lanes) {
        if let Operation::Constant(value) = step.operation {
            return *result = Lanes::all(Interval::point(value));
        }
        let [first, second, third] = step.operands;
        let (first, second, third) = (&earlier[first], &earlier[second], &earlier[third]);
        macro_rules! each_lane {
            (|$a:pat_param, $b:pat_param, $c:pat_param| $value:expr) => {
                for lane in 0..N {
                    let ($a, $b, $c) = (first.get(lane), second.get(lane), third.get(lane));
                    result.set(lane, $value);
                }
            };
        }
        let dtype = self.dtype;
        match step.operation {
            Operation::Input | Operation::Constant(_) => {}
            Operation::Copy => *result = *first,
            Operation::Neg => each_lane!(|a, _, _| a.negated()),
            Operation::Abs => each_lane!(|a, _, _| a.abs()),
            Operation::Floor => each_lane!(|a, _, _| a.rising(f64::floor)),
            Operation::Sqrt => each_lane!(|a, _, _| a.rising(f64::sqrt)),
            Operation::Square => each_lane!(|a, _, _| a.square()),
            Operation::Add => each_lane!(|a, b, _| a.plus(b)),
            Operation::Sub => each_lane!(|a, b, _| a.plus(b.negated())),
            Operation::AddSquare => each_lane!(|a, b, _| a.plus_square(b)),
            Operation::Mul(Guards::NONE) => each_lane!(|a, b, _| a.times(b, Guards::NONE)),
            Operation::Mul(guards) => each_lane!(|a, b, _| a.times(b, guards)),
            Operation::Div => each_lane!(|a, b, _| a.over(b)),
            Operation::Least => each_lane!(|a, b, _| a.least(b)),
            Operation::Greatest => each_lane!(|a, b, _| a.greatest(b)),
            Operation::Compare(Compare::Less) => each_lane!(|a, b, _| a.compare(Compare::Less, b)),
            Operation::Compare(compare) => each_lane!(|a, b, _| a.compare(compare, b)),
            Operation::IsNan => each_lane!(|a, _, _| a.nan_mask()),
            Operation::Select => each_lane!(|mask, a, b| mask.select(a, b)),
            Operation::Union => each_lane!(|a, b, _| a.union(b)),
            Operation::Lowest => each_lane!(|a, _, _| Interval::point(a.low)),
            Operation::Others => each_lane!(|a, _, _| Interval::new(lesser(a.low + 1.0, a.high), a.high)),
            Operation::Widen(margin) => each_lane!(|a, _, _| a.widened(margin)),
            Operation::Call(function @ (Function::Exp | Function::Exp2)) => {
                let scale = if function == Function::Exp { LOG2_E } else { 1.0 };
                each_lane!(|a, _, _| functions::exponential(a, scale, dtype))
            }
            Operation::Call(function) => each_lane!(|a, b, _| functions::bound(function, a, b, dtype)),
        }
        if step.narrows {
            for lane in 0..N {
                result.set(lane, result.get(lane).to_single());
            }
        }
    }
}

/// Runs `work`, which must be inlined, with the widest vectors that the CPU has. The results are the same with any.
#[inline(always)]
pub fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    pulp::Arch::new().dispatch(work)
}

/// The registers of a tape.
pub struct Machine<'a> {
    tape: &'a Steps,
    pub registers: Vec<Lanes>,
}

impl<'a> Machine<'a> {
    pub fn new(tape: &'a Steps) -> Self {
        Self { tape, registers: vec![Lanes::ZERO; tape.steps.len()] }
    }

    #[inline(never)]
    pub fn run(&mut self, side: Side) {
        vectorized(
            #[inline(always)]
            || self.tape.run(side, &mut self.registers),
        );
    }
}
