//! A stage's kernels on the host: in double precision at many pairs at once, and over one pair of boxes.

use crate::base::{Function, Interval, Lanes};
use crate::compiler::graph::Guards;
use crate::compiler::interval::KernelTape;
use crate::compiler::interval::tape::{Operation, Reg, Side, Step, vectorized};
use crate::spatial::{AXES, CellTree, Grid};

/// The labels of the row and the column of any pair but those on the diagonal. Proxies have them too.
pub const OFF_DIAGONAL: [f64; 2] = [-1.0, -2.0];

/// For the rows and the columns, something of each axis.
pub type Sides<V> = [[V; AXES]; 2];

pub struct Kernel<'a> {
    pub tape: &'a KernelTape,
    /// The register that each axis is read into.
    pub axes: Sides<Option<Reg>>,
    /// The parameters and the labels.
    fixed: Vec<(Reg, f64)>,
    /// The steps without those that only widen a bound, and for each register the one that then holds its value.
    steps: Vec<(Reg, Step)>,
    holders: Vec<Reg>,
    /// The nanoseconds for one pair.
    pub time: f64,
}

/// What a function of one argument changes quickly with.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scale {
    /// A change of about 1, at the top of its range.
    Exponential,
    /// The same near 0.
    Sigmoid,
    /// The same anywhere.
    Periodic,
    /// A change of about its distance from a pole.
    Pole(i8),
}

impl Scale {
    /// With the register of the argument.
    pub fn of(step: &Step) -> Option<(Self, Reg)> {
        use Function::*;
        let scale = match step.operation {
            Operation::Div => return Some((Self::Pole(0), step.operands[1])),
            Operation::Call(Exp | Exp2 | Expm1) => Self::Exponential,
            Operation::Call(Tanh | Erf | Atan) => Self::Sigmoid,
            Operation::Call(Log1p) => Self::Pole(-1),
            Operation::Sqrt | Operation::Call(Log | Rsqrt | Pow) => Self::Pole(0),
            Operation::Floor | Operation::Call(_) => Self::Periodic,
            _ => return None,
        };
        Some((scale, step.operands[0]))
    }
}

impl<'a> Kernel<'a> {
    /// `param` gives a component of one of the parameters.
    pub fn new(tape: &'a KernelTape, dims: [usize; 2], param: impl Fn(usize, usize) -> f64) -> Self {
        let (mut axes, mut fixed) = (Sides::default(), Vec::new());
        for &(reg, variable, component) in &tape.inputs {
            match dims.get(variable) {
                Some(&dim) if component < dim => axes[variable][component] = Some(reg),
                Some(_) => fixed.push((reg, OFF_DIAGONAL[variable])),
                None => fixed.push((reg, param(variable - 3, component))),
            }
        }
        let (mut steps, mut holders, mut time) = (Vec::new(), Vec::new(), 0.0);
        for (reg, step) in tape.steps.steps.iter().enumerate() {
            let is_copy = matches!(step.operation, Operation::Copy | Operation::Widen(_));
            holders.push(if is_copy { holders[step.operands[0]] } else { reg });
            if !is_copy && step.operation != Operation::Input {
                steps.push((reg, Step { operands: step.operands.map(|operand| holders[operand]), ..*step }));
                time += match step.operation {
                    _ if step.side == Side::Neither => 0.0,
                    Operation::Div | Operation::Sqrt | Operation::Call(Function::Rsqrt) => 1.5,
                    Operation::Call(_) => 10.0,
                    _ => 0.3,
                };
            }
        }
        Self { tape, axes, fixed, steps, holders, time }
    }

    pub fn count(&self) -> usize {
        self.tape.outputs.len()
    }

    /// The values of the parameters.
    pub fn fixed(&self) -> impl Iterator<Item = f64> {
        self.fixed.iter().map(|own| own.1)
    }

    /// For each kernel, a bound on its size between any points of two trees.
    pub fn sizes(&self, trees: &[CellTree; 2]) -> Vec<f64> {
        let whole = |grid: &Grid, axis: usize| {
            Interval::new(grid.low[axis], grid.low[axis] + grid.unit[axis] * grid.width(0, axis) as f64)
        };
        let mut registers = self.intervals();
        self.bound(
            &trees.each_ref().map(|tree| std::array::from_fn(|axis| whole(&tree.grid, axis))),
            &mut registers,
        );
        self.tape.outputs.iter().map(|&reg| registers[reg].get(0).abs().high.min(f64::INFINITY)).collect()
    }

    /// Those that vary with the points.
    pub fn steps(&self) -> impl Iterator<Item = &(Reg, Step)> {
        self.steps.iter().filter(|(_, step)| step.side != Side::Neither)
    }

    pub fn output(&self, kernel: usize) -> Reg {
        self.holders[self.tape.outputs[kernel]]
    }

    /// Registers for [`Self::bound`].
    pub fn intervals(&self) -> Vec<Lanes> {
        let mut registers = vec![Lanes::ZERO; self.holders.len()];
        self.fixed.iter().for_each(|&(reg, value)| registers[reg] = Lanes::all(Interval::point(value)));
        self.tape.steps.run(Side::Neither, &mut registers);
        registers
    }

    /// Sets the first lane of every register.
    pub fn bound(&self, boxes: &Sides<Interval>, registers: &mut [Lanes]) {
        for (reg, own) in self.axes.as_flattened().iter().zip(boxes.as_flattened()) {
            reg.iter().for_each(|&reg| registers[reg].set(0, *own));
        }
        [Side::Rows, Side::Columns]
            .into_iter()
            .for_each(|side| self.tape.steps.run_lanes::<1>(side, registers));
    }
}

/// The value of each register at some pairs.
#[derive(Clone)]
pub struct Samples {
    values: Vec<f64>,
    capacity: usize,
    pub len: usize,
}

impl Samples {
    pub fn new(kernel: &Kernel<'_>, capacity: usize) -> Self {
        let mut samples =
            Self { values: vec![0.0; kernel.holders.len() * capacity], capacity, len: capacity };
        kernel.fixed.iter().for_each(|&(reg, value)| samples.of_mut(reg).fill(value));
        kernel
            .steps
            .iter()
            .filter(|(_, step)| step.side == Side::Neither)
            .for_each(|&(reg, step)| samples.step(reg, step));
        samples
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&*self.values)
    }

    #[inline(always)]
    pub fn of(&self, reg: Reg) -> &[f64] {
        &self.values[reg * self.capacity..][..self.len]
    }

    #[inline(always)]
    pub fn of_mut(&mut self, reg: Reg) -> &mut [f64] {
        &mut self.values[reg * self.capacity..][..self.len]
    }

    /// Runs the steps from a register on. Those before it, and the axes, have been set.
    pub fn run(&mut self, kernel: &Kernel<'_>, first: Reg) {
        vectorized(
            #[inline(always)]
            || {
                for &(reg, step) in kernel.steps().filter(|step| step.0 >= first) {
                    self.step(reg, step);
                }
            },
        );
    }

    #[inline(always)]
    fn step(&mut self, reg: Reg, step: Step) {
        let (earlier, rest) = self.values.split_at_mut(reg * self.capacity);
        let result = &mut rest[..self.len];
        if let Operation::Constant(value) = step.operation {
            return result.fill(value);
        }
        let operand = |place: usize| &earlier[step.operands[place] * self.capacity..][..self.len];
        let (first, second, third) = (operand(0), operand(1), operand(2));
        macro_rules! each {
            (|$a:pat_param, $b:pat_param, $c:pat_param| $value:expr) => {
                for (((result, &$a), &$b), &$c) in result.iter_mut().zip(first).zip(second).zip(third) {
                    *result = $value;
                }
            };
        }
        match step.operation {
            Operation::Input | Operation::Constant(_) | Operation::Copy | Operation::Widen(_) => {}
            Operation::Union | Operation::Lowest | Operation::Others => {
                unreachable!("these only bound a value")
            }
            Operation::Neg => each!(|a, _, _| -a),
            Operation::Abs => each!(|a, _, _| a.abs()),
            Operation::Floor => each!(|a, _, _| a.floor()),
            Operation::Sqrt => each!(|a, _, _| a.sqrt()),
            Operation::Square => each!(|a, _, _| a * a),
            Operation::Add => each!(|a, b, _| a + b),
            Operation::Sub => each!(|a, b, _| a - b),
            Operation::AddSquare => each!(|a, b, _| a + b * b),
            Operation::Mul(Guards([left, right])) => {
                each!(|a, b, _| if left & (a == 0.0) | right & (b == 0.0) { 0.0 } else { a * b })
            }
            Operation::Div => each!(|a, b, _| a / b),
            Operation::Least => each!(|a, b, _| if b < a { b } else { a }),
            Operation::Greatest => each!(|a, b, _| if b > a { b } else { a }),
            Operation::Compare(compare) => each!(|a, b, _| f64::from(compare.eval(a, b))),
            Operation::IsNan => each!(|a, _, _| f64::from(a.is_nan())),
            Operation::Select => each!(|mask, a, b| if mask != 0.0 { a } else { b }),
            Operation::Call(Function::Rsqrt) => each!(|a, _, _| 1.0 / a.sqrt()),
            Operation::Call(function) => each!(|a, b, _| function.eval(a, b)),
        }
    }
}
