//! What a schedule is chosen from.

use rustc_hash::FxHashSet;

use crate::compiler::graph::Dot;
use crate::compiler::ir::{Instr, IrFunction, Op, Scope, Space};

/// What one pair costs, read from a function that takes one column at a time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Costs {
    /// Operations that are executed, rare branches aside.
    pub executed: usize,
    /// Operations that are written, rare branches aside.
    pub written: usize,
    /// Registers that each row holds from column to column.
    pub held: usize,
    /// The 32-bit words in each of them.
    pub words: usize,
    /// The components of wide sums that are among them, and those that are in memory.
    pub held_sums: usize,
    pub stored_sums: usize,
    /// The most operations in a loop over components, or 0 if there is none.
    pub loop_operations: usize,
    /// The slots of the short products on tensor cores, and the number of long ones.
    pub tensor_slots: usize,
    pub streamed_products: usize,
    /// The sums on tensor cores that a thread holds for each row.
    pub tensor_sums: usize,
    /// The components of the arrays of pairs that a GPU would take through shared memory.
    pub staged_components: usize,
    pub dot: Option<Dot>,
    pub branches: bool,
    /// Whether the rare branch has an insertion for each column.
    pub ranks: bool,
}

impl Costs {
    pub fn has_tensor_products(self) -> bool {
        self.tensor_slots + self.streamed_products + self.tensor_sums > 0
    }

    pub fn of(function: &IrFunction) -> Self {
        let mut costs = Self { words: function.dtype.bytes() / 4, ..Self::default() };
        // For each open scope: how often it runs for a pair, and the operations in it and in no deeper one.
        let mut open: Vec<(Option<usize>, usize)> = Vec::new();
        // A guard is a comparison that a loop over components does not change. Compiled code leaves it out of the loop.
        let (mut made_in_loops, mut guards) = (FxHashSet::default(), FxHashSet::default());
        for instr in &function.instrs {
            let current = open.last().and_then(|&(times, _)| times);
            match instr {
                Instr::Begin(Scope::Columns(_)) => open.push((Some(1), 0)),
                Instr::Begin(Scope::Tiles | Scope::Pieces | Scope::Sweep) => open.push((None, 0)),
                Instr::Begin(Scope::Count(_, extent)) => {
                    open.push((current.map(|times| times.saturating_mul(*extent)), 0));
                }
                Instr::Begin(Scope::Any(_) | Scope::Flagged | Scope::Chosen(_) | Scope::Full) => {
                    costs.branches = true;
                    open.push((current.map(|_| 0), 0));
                }
                Instr::Multiply(product) => {
                    costs.tensor_slots += if product.is_streamed { 0 } else { product.len };
                    costs.streamed_products += usize::from(product.is_streamed);
                    costs.executed += product.len / if product.is_streamed { 8 } else { 16 };
                }
                Instr::Accumulate(sum, _) => {
                    costs.tensor_sums += sum.len / 4;
                    costs.executed += sum.len / 8;
                }
                Instr::Begin(Scope::Present) => open.push((current, 0)),
                Instr::End => drop(open.pop()),
                Instr::Assign(..) if open.is_empty() => costs.held += 1,
                Instr::Load(_, place) if open.is_empty() && place.space == Space::Rows => costs.held += 1,
                _ => {
                    let size = match instr {
                        Instr::Op(_, Op::Poly(coefficients) | Op::SquaredPoly(coefficients), _) => {
                            coefficients.0.len()
                        }
                        Instr::Op(_, Op::Call(crate::base::Function::Exp2), _)
                            if function.dtype.bytes() == 4 =>
                        {
                            1
                        }
                        Instr::Op(_, Op::Call(_), _) => 30,
                        Instr::Op(_, Op::Div | Op::Sqrt, _) => 8,
                        Instr::Assign(..) => 0,
                        _ => 1,
                    };
                    costs.dot = match instr {
                        Instr::Op(_, Op::AddProduct, _) => Some(Dot::Winograd),
                        Instr::Op(_, Op::AddShortProducts, _) => Some(Dot::Int16),
                        _ => costs.dot,
                    };
                    if let Some((Some(2..), own)) = open.last_mut() {
                        match instr {
                            Instr::Op(mask, Op::Equal, operands)
                                if !operands.iter().any(|operand| made_in_loops.contains(operand)) =>
                            {
                                guards.insert(*mask);
                            }
                            Instr::Op(_, Op::Select, operands) if guards.contains(&operands[0]) => {}
                            Instr::Op(result, ..) | Instr::Load(result, _) => {
                                made_in_loops.insert(*result);
                                *own += usize::from(matches!(instr, Instr::Op(..)));
                            }
                            _ => {}
                        }
                        costs.loop_operations = costs.loop_operations.max(*own);
                    }
                    costs.written += if current.is_some_and(|times| times > 0) { size } else { 0 };
                    costs.executed = costs.executed.saturating_add(current.unwrap_or(0).saturating_mul(size));
                }
            }
        }
        costs
    }
}
