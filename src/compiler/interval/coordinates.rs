//! Finds what "near" means for a formula: the components to order the points by.
//!
//! In `Exp(-SqDist(x/s,y/s))*b`, those of `y` are compared with a row's and `b` is not, and their scales are 1/s.
//! A poor choice costs time, never accuracy.

use super::Input;
use super::tape::{Operation, Reg, Side, Step};
use crate::compiler::graph::Compare as Is;

#[derive(Clone, Copy, Debug)]
pub struct Coordinate {
    /// Its place among the inputs of its side.
    pub input: usize,
    /// The register in which it is combined with the most others, before any function could saturate.
    pub gauge: Reg,
}

fn operands(step: &Step) -> &[Reg] {
    if matches!(step.operation, Operation::Input | Operation::Constant(_)) { &[] } else { &step.operands }
}

/// Those of one side's inputs that are subtracted from or compared with the other side. Failing that, those that
/// meet it in any way, and failing that, all.
pub fn find(steps: &[Step], inputs: &[Input]) -> Vec<Coordinate> {
    use Operation::*;
    // A mask that leaves out equal values, such as i = j, rules out no box.
    let is_empty =
        |reg: Reg| matches!(steps[reg].operation, Constant(value) if value == 0.0 || value.is_infinite());
    let mut is_useless = vec![false; steps.len()];
    for &Step { operands: [mask, set, clear], .. } in steps.iter().filter(|step| step.operation == Select) {
        let Step { operation: Compare(compare @ (Is::Equal | Is::NotEqual)), operands: [a, ..], .. } =
            steps[mask]
        else {
            continue;
        };
        let (equal, other) = if compare == Is::Equal { (set, clear) } else { (clear, set) };
        if is_empty(equal) && !is_empty(other) {
            is_useless[mask] = true;
            // Indices are compared by their difference.
            is_useless[a] |= steps[a].operation == Sub
                && !steps
                    .iter()
                    .any(|user| !matches!(user.operation, Compare(_)) && operands(user).contains(&a));
        }
    }
    let is_meeting = |reg: Reg, step: &Step| {
        step.side == Side::Both
            && !is_useless[reg]
            && operands(step).iter().all(|&reg| steps[reg].side != Side::Both)
    };
    let feeding = |is_wanted: &dyn Fn(Reg, &Step) -> bool| {
        let mut feeds: Vec<bool> = steps.iter().enumerate().map(|(reg, step)| is_wanted(reg, step)).collect();
        for (reg, step) in steps.iter().enumerate().rev() {
            operands(step).iter().for_each(|&operand| feeds[operand] |= feeds[reg]);
        }
        let found: Vec<usize> = (0..inputs.len()).filter(|&input| feeds[inputs[input].reg]).collect();
        (!found.is_empty()).then_some(found)
    };
    let chosen =
        feeding(&|reg, step| is_meeting(reg, step) && matches!(step.operation, Add | Sub | Compare(_)))
            .or_else(|| feeding(&is_meeting))
            .unwrap_or_else(|| (0..inputs.len()).collect());

    // For each register that is plain arithmetic on the meetings, the set of the coordinates in it, modulo 128.
    let mut sets: Vec<Option<u128>> = vec![Some(0); steps.len()];
    let bit = |number: usize| 1u128 << (number % 128);
    chosen.iter().enumerate().for_each(|(number, &input)| sets[inputs[input].reg] = Some(bit(number)));
    for (reg, step) in steps.iter().enumerate().filter(|(_, step)| !operands(step).is_empty()) {
        let saturates = step.side == Side::Both && matches!(step.operation, Call(_) | Compare(_) | IsNan);
        sets[reg] =
            operands(step).iter().try_fold(0, |all, &reg| Some(all | sets[reg]?)).filter(|_| !saturates);
    }
    let coordinate = |(number, &input): (usize, &usize)| {
        let size = |reg: &Reg| sets[*reg].filter(|set| set & bit(number) != 0).map(u128::count_ones);
        Coordinate { input, gauge: (0..steps.len()).rev().max_by_key(size).unwrap_or(0) }
    };
    chosen.iter().enumerate().map(coordinate).collect()
}
