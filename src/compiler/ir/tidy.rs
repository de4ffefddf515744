//! The last passes over a function.

use std::collections::BTreeMap;

use super::{Instr, IrFunction, Reg, Scope, Space};

/// Removes operations whose result nothing reads, and scopes that are left empty.
pub fn remove_dead_code(function: &mut IrFunction) {
    let mut live = vec![false; function.regs.len()];
    let mut kept: Vec<Instr> = Vec::with_capacity(function.instrs.len());
    for instr in function.instrs.drain(..).rev() {
        if matches!(instr, Instr::Begin(_)) && kept.last() == Some(&Instr::End) {
            kept.pop();
        } else if instr.written().is_none_or(|reg| live[reg.index()] || function.regs[reg.index()].mutable) {
            instr.read().iter().for_each(|reg| live[reg.index()] = true);
            kept.push(instr);
        }
    }
    kept.reverse();
    function.instrs = kept;
}

/// Gives each scratch array its offset. An array takes over the room of an equal one that is no longer in use.
pub fn lay_out_scratch(function: &mut IrFunction, sizes: &[usize]) {
    // An array lives to the end of the outermost counted loop in which it is last used.
    let mut last_use = vec![0; sizes.len()];
    let mut used = Vec::new();
    let mut open = Vec::new();
    for (position, instr) in function.instrs.iter().enumerate() {
        match instr {
            Instr::Begin(scope) => open.push(matches!(scope, Scope::Count(..))),
            Instr::End => drop(open.pop()),
            Instr::Load(_, place) | Instr::Store(place, _) => {
                if let Space::Scratch(array) = place.space {
                    used.push(array as usize);
                }
            }
            _ => {}
        }
        if !open.contains(&true) {
            used.drain(..).for_each(|array| last_use[array] = position);
        }
    }

    let mut offsets = vec![None; sizes.len()];
    let mut taken: BTreeMap<(usize, usize, usize), usize> = BTreeMap::new();
    for (position, instr) in function.instrs.iter_mut().enumerate() {
        let (Instr::Load(_, place) | Instr::Store(place, _)) = instr else { continue };
        let Space::Scratch(array) = place.space else { continue };
        let (array, size) = (array as usize, sizes[array as usize]);
        let offset = *offsets[array].get_or_insert_with(|| {
            let released = taken.range((size, 0, 0)..(size, position, 0)).next().map(|(&key, _)| key);
            let offset = released.and_then(|key| taken.remove(&key)).unwrap_or_else(|| {
                function.scratch += size;
                function.scratch - size
            });
            taken.insert((size, last_use[array], array), offset);
            offset
        });
        place.space = Space::Scratch(0);
        place.index.offset += offset as isize;
    }
}

/// Numbers the registers in the order in which they are written, without gaps.
pub fn renumber(function: &mut IrFunction) {
    let mut numbers = vec![None; function.regs.len()];
    let old = std::mem::take(&mut function.regs);
    let mut rename = |reg: &mut Reg| {
        *reg = *numbers[reg.index()].get_or_insert_with(|| {
            function.regs.push(old[reg.index()]);
            Reg(function.regs.len() as u32 - 1)
        });
    };
    for instr in &mut function.instrs {
        match instr {
            Instr::Const(reg, _)
            | Instr::Count(reg, _)
            | Instr::Load(reg, _)
            | Instr::Store(_, reg)
            | Instr::Flag(reg, _)
            | Instr::Begin(Scope::Any(reg) | Scope::Chosen(reg)) => rename(reg),
            Instr::Op(reg, _, args) => args.iter_mut().chain([reg]).for_each(&mut rename),
            Instr::Assign(reg, value) | Instr::Gather(reg, _, _, value) | Instr::Scatter(_, reg, value) => {
                [value, reg].into_iter().for_each(&mut rename)
            }
            Instr::Offer { mask, value, index: [low, high], .. } => {
                [mask, value, low, high].into_iter().for_each(&mut rename)
            }
            Instr::Accumulate(_, columns) => columns.iter_mut().flatten().for_each(&mut rename),
            Instr::Begin(_) | Instr::End | Instr::Multiply(_) => {}
        }
    }
}
