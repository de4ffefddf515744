//! Branches, calls and barriers.

use super::form::Form;
use super::names::{Scope, Symbol, elements};
use super::{Decoded, Decoder};
use crate::machine::kernel::{BarrierVote, Collective, Op};
use crate::machine::lanes::Reg;
use crate::ptx::{Operand, Type};

fn name<'a>(operand: &Operand<'a>) -> Decoded<&'a str> {
    match operand {
        Operand::Name(name) => Ok(name),
        _ => Err("expected a name".into()),
    }
}

impl<'a> Decoder<'a> {
    pub fn branch(&mut self, form: &mut Form<'a>, condition: Option<(Reg, bool)>) -> Decoded<()> {
        form.take("uni");
        let [target] = form.operands()?;
        self.emit(Op::Branch { label: self.label(name(target)?)?, condition });
        Ok(())
    }

    /// A jump table becomes a chain of comparisons.
    pub fn indexed_branch(&mut self, form: &mut Form<'a>) -> Decoded<()> {
        form.require_any(&["idx"])?;
        form.take("uni");
        let [index, table] = form.operands()?;
        let Some(Symbol::BranchTargets(targets)) = self.names.find(name(table)?) else {
            return Err("expected a list of branch targets".into());
        };
        let index = self.input(index, Type::U32)?;
        for (case, target) in (0..).zip(targets) {
            let chosen = self.temporary([index; 3], move |index, _, _| (index as u32 == case).into());
            self.emit(Op::Branch { label: self.label(name(target)?)?, condition: Some((chosen, true)) });
        }
        self.emit(Op::Trap);
        Ok(())
    }

    /// Inlines the callee, whose parameters become other names for the caller's arguments.
    pub fn call(&mut self, form: &mut Form<'a>) -> Decoded<()> {
        form.take("uni");
        let (results, callee, arguments) = match form.operands {
            [Operand::List(results), callee, arguments] => (&results[..], callee, elements(arguments)),
            [Operand::List(results), callee] => (&results[..], callee, &[][..]),
            [callee, arguments] => (&[][..], callee, elements(arguments)),
            [callee] => (&[][..], callee, &[][..]),
            _ => return Err("indirect calls are not supported".into()),
        };
        let callee = name(callee)?;
        let function = self.module.functions.iter().find(|function| function.name == callee);
        let function = function.ok_or_else(|| format!("the module does not define `{callee}`"))?;
        if self.calls.iter().any(|(caller, _)| *caller == callee) {
            return Err(format!("`{callee}` is recursive"));
        }
        let mut scope = Scope::default();
        for (formal, actual) in
            function.results.iter().zip(results).chain(function.parameters.iter().zip(arguments))
        {
            scope.symbols.insert(formal.name, self.names.find(name(actual)?).ok_or("unknown argument")?);
        }
        let after = self.new_label();
        let caller_scopes = self.names.scopes.split_off(1);
        self.names.scopes.push(scope);
        self.calls.push((callee, after));
        self.block(&function.body)?;
        self.calls.pop();
        self.names.scopes.splice(1.., caller_scopes);
        self.bind(after);
        Ok(())
    }

    pub fn leave(&mut self, form: &mut Form<'a>) -> Decoded<()> {
        form.take("uni");
        let [] = form.operands()?;
        self.emit(match (form.name, self.calls.last()) {
            ("trap", _) => Op::Trap,
            ("ret", Some(&(_, label))) => Op::Branch { label, condition: None },
            _ => Op::Exit,
        });
        Ok(())
    }

    /// Only barriers for the whole block are known, so their number does not matter.
    pub fn barrier(&mut self, form: &mut Form<'a>) -> Decoded<()> {
        form.take("cta");
        form.take("aligned");
        let op = if form.take("warp") {
            form.require_any(&["sync"])?;
            let [members] = form.operands()?;
            Op::Collective { members: self.input(members, Type::U32)?, action: Collective::Synchronize }
        } else if form.require_any(&["sync", "red"])? == "sync" {
            let [_number] = form.operands()?;
            Op::Barrier(None)
        } else {
            form.take_type()?;
            let outcome: fn(u32, u32) -> u32 = match form.require_any(&["popc", "and", "or"])? {
                "popc" => |ayes, _| ayes,
                "and" => |ayes, threads| (ayes == threads).into(),
                _ => |ayes, _| (ayes > 0).into(),
            };
            let [result, _number, predicate] = form.operands()?;
            let (result, predicate) = (self.output(result)?, self.input(predicate, Type::PRED)?);
            Op::Barrier(Some(BarrierVote { result, predicate, outcome }))
        };
        self.emit(op);
        Ok(())
    }

    /// Memory is sequentially consistent here, so a fence has nothing to do.
    pub fn fence(&mut self, form: &mut Form<'a>) -> Decoded<()> {
        form.take_any(&["sc", "acq_rel"]);
        form.require_any(&["cta", "gl", "gpu", "sys"]).map(drop)
    }
}
