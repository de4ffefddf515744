//! Turns the syntax tree of a kernel into ops, once for each module load.

mod collective;
mod control;
mod convert;
mod data;
mod float;
mod form;
mod integer;
mod names;
mod rounding;
mod tensor;

use std::collections::HashMap;
use std::sync::Arc;

use self::form::Form;
use self::names::{Names, Scope, Symbol};
use crate::Fault;
use crate::machine::kernel::{Kernel, Op, PARAM_TAG};
use crate::machine::lanes::{Reg, lanewise};
use crate::ptx::{self, Class, Function, Instruction, Module, Statement, Type};

/// The error says why an instruction is refused.
type Decoded<T> = Result<T, String>;

/// Decodes the kernel `entry` for a GPU of this architecture. `globals` gives the address of each of the module's global variables.
pub fn decode<'a>(
    source: &Arc<str>,
    module: &'a Module<'a>,
    globals: &HashMap<&str, u64>,
    entry: &'a Function<'a>,
    arch: u32,
) -> Result<Kernel, Fault> {
    let kernel = Kernel {
        name: entry.name.to_owned(),
        source: source.clone(),
        max_threads: entry.max_threads,
        narrowest_shared_access: 16,
        ..Kernel::default()
    };
    let mut decoder = Decoder { module, arch, kernel, names: Names::default(), calls: Vec::new(), line: 1 };
    let mut scope = Scope::default();
    for variable in &module.variables {
        scope.symbols.insert(variable.name, Symbol::Variable(variable));
        if let Some(&address) = globals.get(variable.name) {
            decoder.names.place(variable, address);
        }
    }
    for parameter in &entry.parameters {
        scope.symbols.insert(parameter.name, Symbol::Variable(parameter));
        let address = decoder.kernel.parameters.push(parameter.size.unwrap_or(0), parameter.align);
        decoder.names.place(parameter, PARAM_TAG | address);
    }
    decoder.names.scopes.push(scope);
    decoder.block(&entry.body).map_err(|reason| ptx::unsupported(source, decoder.line, &reason))?;
    decoder.emit(Op::Exit);
    Ok(decoder.kernel)
}

struct Decoder<'a> {
    module: &'a Module<'a>,
    arch: u32,
    kernel: Kernel,
    names: Names<'a>,
    /// The functions being inlined, each with the label to which it returns.
    calls: Vec<(&'a str, usize)>,
    line: usize,
}

impl<'a> Decoder<'a> {
    fn block(&mut self, body: &'a [Statement<'a>]) -> Decoded<()> {
        self.open_scope(body);
        for statement in body {
            match statement {
                Statement::Block(inner) => self.block(inner)?,
                Statement::Label(name) => self.bind(self.label(name)?),
                Statement::Instruction(instruction) => self.guarded(instruction)?,
                Statement::Register(..) | Statement::Variable(_) | Statement::BranchTargets(..) => {}
            }
        }
        self.names.scopes.pop();
        Ok(())
    }

    /// Only branches have conditions, so any other guarded instruction is branched around.
    fn guarded(&mut self, instruction: &'a Instruction<'a>) -> Decoded<()> {
        self.line = instruction.line;
        let mut form = Form::new(instruction);
        let condition = instruction.guard.as_ref().map(|guard| self.condition(guard)).transpose()?;
        if form.name == "bra" {
            self.branch(&mut form, condition)?;
        } else if let Some((predicate, wanted)) = condition {
            let label = self.new_label();
            self.emit(Op::Branch { label, condition: Some((predicate, !wanted)) });
            self.instruction(&mut form)?;
            self.bind(label);
        } else {
            self.instruction(&mut form)?;
        }
        self.line = instruction.line;
        form.finish()
    }

    fn instruction(&mut self, form: &mut Form<'a>) -> Decoded<()> {
        match form.name {
            "call" => self.call(form),
            "brx" => self.indexed_branch(form),
            "ret" | "exit" | "trap" => self.leave(form),
            "bar" | "barrier" => self.barrier(form),
            "membar" | "fence" => self.fence(form),
            "shfl" => self.shuffle(form),
            "vote" => self.vote(form),
            "activemask" => self.active_mask(form),
            "mma" => self.matrix_product(form),
            "cp" => self.copy_async(form),
            "mov" => self.move_value(form),
            "selp" => self.select(form),
            "ld" | "ldu" | "st" => self.load_or_store(form),
            "atom" | "red" => self.atomic(form),
            "cvta" => self.convert_address(form),
            "cvt" => self.convert(form),
            _ => match form.take_with(Type::named) {
                Some(Type::F32) => self.float::<f32>(form),
                Some(ty) if ty.class == Class::Float => self.float::<f64>(form),
                Some(ty) => self.integer(form, ty),
                None => form.unknown(),
            },
        }
    }

    fn emit(&mut self, op: Op) {
        self.kernel.ops.push(op);
        self.kernel.lines.push(self.line);
    }

    fn compute(
        &mut self,
        result: Reg,
        inputs: [Reg; 3],
        f: impl Fn(u64, u64, u64) -> u64 + Send + Sync + 'static,
    ) {
        self.emit(Op::Compute(lanewise(result, inputs, f)));
    }

    /// Computes into a new register.
    fn temporary(
        &mut self,
        inputs: [Reg; 3],
        f: impl Fn(u64, u64, u64) -> u64 + Send + Sync + 'static,
    ) -> Reg {
        let result = self.new_register();
        self.compute(result, inputs, f);
        result
    }

    /// The result and the `arity` inputs of a plain instruction. The last input is repeated to make three.
    fn signature(&mut self, form: &Form<'a>, ty: Type, arity: usize) -> Decoded<(Reg, [Reg; 3])> {
        if form.operands.len() != arity + 1 {
            return Err(format!("`{}` is known only with {} operands", form.name, arity + 1));
        }
        let mut input = |i: usize| self.input(&form.operands[i.min(arity)], ty);
        let inputs = [input(1)?, input(2)?, input(3)?];
        Ok((self.output(&form.operands[0])?, inputs))
    }

    /// Decodes a plain instruction that applies `f` to the bits of its inputs.
    fn map(
        &mut self,
        form: &Form<'a>,
        ty: Type,
        arity: usize,
        f: impl Fn(u64, u64, u64) -> u64 + Send + Sync + 'static,
    ) -> Decoded<()> {
        let (result, inputs) = self.signature(form, ty, arity)?;
        self.compute(result, inputs, f);
        Ok(())
    }
}
