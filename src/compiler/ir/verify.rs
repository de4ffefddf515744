//! Checks what the back ends rely on in a function: definition before use, balanced scopes, types, and the target's operations.

use super::{Dialect, Index, Instr, IrFunction, Op, Place, Reg, Scope, Space, Ty};

/// What is in force at one instruction.
struct Verifier<'a> {
    function: &'a IrFunction,
    dialect: Dialect,
    /// For each register, whether it has been written, and whether that is still in scope.
    written: Vec<bool>,
    visible: Vec<bool>,
    /// Each open scope, with the registers that it has defined.
    scopes: Vec<(Scope, Vec<Reg>)>,
}

type Verdict = Result<(), &'static str>;

fn require(holds: bool, fault: &'static str) -> Verdict {
    if holds { Ok(()) } else { Err(fault) }
}

impl IrFunction {
    /// Describes the first fault.
    pub fn verify(&self, dialect: Dialect) -> Result<(), String> {
        let none = vec![false; self.regs.len()];
        let mut verifier =
            Verifier { function: self, dialect, written: none.clone(), visible: none, scopes: Vec::new() };
        for (position, instr) in self.instrs.iter().enumerate() {
            verifier.step(instr).map_err(|fault| format!("{fault}, at instruction {position}: {instr:?}"))?;
        }
        Ok(require(verifier.scopes.is_empty(), "a scope is left open")?)
    }
}

impl Verifier<'_> {
    fn step(&mut self, instr: &Instr) -> Verdict {
        require(
            instr.read().iter().all(|reg| self.visible[reg.index()]),
            "a register is read outside its scope",
        )?;
        require(self.is_admitted(instr), "the target lacks the operation")?;
        require(self.has_types(instr), "the types do not fit")?;
        match instr {
            Instr::Count(_, index) | Instr::Offer { heap: index, .. } => self.check_counters(index)?,
            Instr::Load(_, place)
            | Instr::Store(place, _)
            | Instr::Gather(_, place, ..)
            | Instr::Scatter(place, ..) => self.check_place(place)?,
            Instr::Begin(scope) => self.scopes.push((*scope, Vec::new())),
            Instr::End => {
                let (_, defined) = self.scopes.pop().ok_or("no scope is open")?;
                defined.iter().for_each(|reg| self.visible[reg.index()] = false);
            }
            _ => {}
        }
        let Some(reg) = instr.written() else { return Ok(()) };
        if std::mem::replace(&mut self.written[reg.index()], true) {
            require(self.function.reg(reg).mutable, "a constant register is written twice")?;
            return require(self.visible[reg.index()], "a variable is written outside its scope");
        }
        self.visible[reg.index()] = true;
        self.scopes.last_mut().into_iter().for_each(|(_, defined)| defined.push(reg));
        Ok(())
    }

    fn check_counters(&self, index: &Index) -> Verdict {
        let is_open = |counter| {
            self.scopes.iter().any(|(scope, _)| matches!(*scope, Scope::Count(own, _) if own == counter))
        };
        require(
            index.terms.iter().all(|&(counter, _)| is_open(counter)),
            "a counter is used outside its loop",
        )
    }

    fn check_place(&self, place: &Place) -> Verdict {
        self.check_counters(&place.index)?;
        let group = self.scopes.iter().rev().find_map(|(scope, _)| match *scope {
            Scope::Columns(columns) => Some(columns),
            _ => scope.picks_a_column().then_some(1),
        });
        require(place.column < group.unwrap_or(1), "the group has no such column")?;
        let ports = match place.space {
            Space::Input(port) => Some((port, &self.function.inputs)),
            Space::Output(port) => Some((port, &self.function.outputs)),
            _ => None,
        };
        require(ports.is_none_or(|(port, all)| (port as usize) < all.len()), "there is no such port")
    }

    fn is_admitted(&self, instr: &Instr) -> bool {
        use Op::*;
        match instr {
            Instr::Op(
                _,
                CopySign | Poly(_) | SquaredPoly(_) | Fract | Scale | ScaleAdd | PowerOfTwo | Exponent
                | Mantissa | AddProduct | PushShort | AddShortProducts | ShortTotal,
                _,
            ) => self.dialect == Dialect::Cpu,
            Instr::Op(_, PackHalves | MaxInQuad | AnyInWarp, _)
            | Instr::Multiply(_)
            | Instr::Accumulate(..)
            | Instr::Begin(Scope::Chosen(_) | Scope::Full | Scope::Pieces | Scope::Present) => {
                self.dialect == Dialect::Gpu
            }
            _ => true,
        }
    }

    fn has_types(&self, instr: &Instr) -> bool {
        use Op::*;
        let ty = |reg: &Reg| self.function.reg(*reg).ty;
        match instr {
            Instr::Op(result, op, args) => {
                let (result, args): (Ty, Vec<Ty>) = (ty(result), args.iter().map(ty).collect());
                let numbers = |count| args == [result; 3][..count] && result != Ty::Mask;
                let reals = |count| numbers(count) && result == Ty::Real;
                match op {
                    Neg | Abs | Floor => numbers(1),
                    Add | Sub | Mul | Div => numbers(2),
                    Less | LessEq | Equal | NotEqual | NotLess => {
                        result == Ty::Mask && matches!(args[..], [a, b] if a == b && a != Ty::Mask)
                    }
                    And | Or => result == Ty::Mask && args == [Ty::Mask; 2],
                    AnyInWarp => result == Ty::Mask && args == [Ty::Mask],
                    Select => args == [Ty::Mask, result, result],
                    Widen => result == Ty::Double && args == [Ty::Real],
                    Narrow | Word(_) => result == Ty::Real && args == [Ty::Double],
                    Call(_) => reals(1) || reals(2),
                    Sqrt | LooseSqrt | Poly(_) | SquaredPoly(_) | Fract | PowerOfTwo | Exponent
                    | Mantissa | ShortTotal | MaxInQuad => reals(1),
                    LooseDiv | Min | Max | CopySign | Scale | PushShort | PackHalves => reals(2),
                    Fma | MulAdd | ScaleAdd | AddProduct | AddShortProducts => reals(3),
                }
            }
            Instr::Assign(variable, value) => ty(variable) == ty(value),
            Instr::Begin(Scope::Any(mask)) | Instr::Flag(mask, _) | Instr::Offer { mask, .. } => {
                ty(mask) == Ty::Mask
            }
            _ => true,
        }
    }
}

#[cfg(test)]
mod tests {
    use smallvec::smallvec;

    use super::*;
    use crate::base::Dtype;
    use crate::compiler::ir::{Counter, RegInfo};

    #[test]
    fn each_kind_of_fault_is_found() {
        let verdict = |instrs: &[Instr]| {
            let regs = vec![RegInfo { ty: Ty::Real, varying: true, mutable: false }; 2];
            let (inputs, outputs) = (Vec::new(), Vec::new());
            IrFunction { dtype: Dtype::F32, regs, instrs: instrs.to_vec(), inputs, outputs, scratch: 0 }
                .verify(Dialect::Gpu)
        };
        let (one, begin) = (|| Instr::Const(Reg(0), 1.0), || Instr::Begin(Scope::Count(Counter(0), 2)));
        let apply = |op| Instr::Op(Reg(1), op, smallvec![Reg(0)]);
        let store = |space| Instr::Store(Place::new(space, Counter(0)), Reg(0));
        assert_eq!(verdict(&[one(), begin(), apply(Op::Neg), store(Space::State), Instr::End]), Ok(()));
        for (instrs, fault) in [
            (&[apply(Op::Neg)][..], "read outside"),
            (&[begin(), one(), Instr::End, apply(Op::Neg)], "read outside"),
            (&[one(), one()], "written twice"),
            (&[begin()], "left open"),
            (&[Instr::End], "no scope"),
            (&[one(), apply(Op::Add)], "types"),
            (&[one(), Instr::Begin(Scope::Any(Reg(0))), Instr::End], "types"),
            (&[one(), apply(Op::Fract)], "target lacks"),
            (&[one(), store(Space::State)], "outside its loop"),
            (&[one(), begin(), store(Space::Output(0)), Instr::End], "no such port"),
        ] {
            assert!(verdict(instrs).unwrap_err().contains(fault), "{instrs:?}");
        }
    }
}
