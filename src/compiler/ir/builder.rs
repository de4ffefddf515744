//! Writes a function, sharing repeated operations and folding the trivial ones.

use std::cell::RefCell;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::{Counter, Index, Instr, IrFunction, Op, Place, Port, Reg, RegInfo, Scope, Space, Ty, tidy};
use crate::base::Dtype;

/// Loop-invariant loads that are kept in registers. More would only spill.
const HOISTED_LOADS: usize = 48;

/// Which kind of machine a function is written for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dialect {
    Cpu,
    Gpu,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    Const(u64, Ty),
    Op(Op, SmallVec<[Reg; 3]>),
    /// An index is read whole, and word by word.
    Load(Place, Ty),
}

#[derive(Default)]
struct Draft {
    regs: Vec<RegInfo>,
    constants: FxHashMap<Reg, f64>,
    settled: FxHashSet<Reg>,
    /// For each product, the operation that adds it to a sum as well, and its factors.
    products: FxHashMap<Reg, (Op, [Reg; 2])>,
    /// For a product that a guard makes 0, the mask of that, and its factors without the guard.
    guarded: FxHashMap<Reg, (Reg, [Reg; 2])>,
    /// Constants and invariant loads, which go before everything else.
    prelude: Vec<Instr>,
    hoisted_loads: usize,
    instrs: Vec<Instr>,
    known: FxHashMap<Key, Reg>,
    /// For each open scope, what must be forgotten when it ends.
    scopes: Vec<Vec<Key>>,
    counters: u32,
    scratch: Vec<usize>,
}

impl Draft {
    fn fresh(&mut self, ty: Ty, varying: bool, mutable: bool) -> Reg {
        self.regs.push(RegInfo { ty, varying, mutable });
        Reg(self.regs.len() as u32 - 1)
    }

    fn may_change(&self, reg: Reg) -> bool {
        self.regs[reg.index()].mutable && !self.settled.contains(&reg)
    }

    fn remember_in_scope(&mut self, key: Key, reg: Reg) {
        if let Some(scope) = self.scopes.last_mut() {
            scope.push(key.clone());
        }
        self.known.insert(key, reg);
    }
}

/// Its methods take `&self`, so that calls nest as the expressions do.
type Pass<'a> = &'a dyn Fn(&mut IrFunction);

pub struct Builder {
    dtype: Dtype,
    dialect: Dialect,
    draft: RefCell<Draft>,
}

macro_rules! operations {
    ($($name:ident($($arg:ident),+) = $op:ident;)*) => {
        $(pub fn $name(&self, $($arg: Reg),+) -> Reg {
            self.op(Op::$op, &[$($arg),+])
        })*
    };
}

impl Builder {
    pub fn new(dtype: Dtype, dialect: Dialect) -> Self {
        Self { dtype, dialect, draft: RefCell::default() }
    }

    /// Leaves invariant loads where they are used, and their registers free.
    pub fn without_hoisting(self) -> Self {
        self.draft.borrow_mut().hoisted_loads = HOISTED_LOADS;
        self
    }

    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    pub fn dialect(&self) -> Dialect {
        self.dialect
    }

    fn register_type(&self, ty: Ty) -> Ty {
        if ty == Ty::Double && self.dtype == Dtype::F64 { Ty::Real } else { ty }
    }

    pub fn real(&self, value: f64) -> Reg {
        self.constant(value, Ty::Real)
    }

    pub fn constant(&self, value: f64, ty: Ty) -> Reg {
        let ty = self.register_type(ty);
        let value = if ty == Ty::Real { self.dtype.round(value) } else { value };
        let draft = &mut *self.draft.borrow_mut();
        let key = Key::Const(value.to_bits(), ty);
        if let Some(&reg) = draft.known.get(&key) {
            return reg;
        }
        let reg = draft.fresh(ty, false, false);
        draft.prelude.push(Instr::Const(reg, value));
        draft.constants.insert(reg, value);
        draft.known.insert(key, reg);
        reg
    }

    pub fn as_constant(&self, reg: Reg) -> Option<f64> {
        self.draft.borrow().constants.get(&reg).copied()
    }

    pub fn op(&self, op: Op, args: &[Reg]) -> Reg {
        if let Some(reg) = self.fold(op, args) {
            return reg;
        }
        let draft = &mut *self.draft.borrow_mut();
        let key = Key::Op(op, args.into());
        let constant = |position: usize| draft.constants.get(args.get(position)?).copied();
        // A mask has no literal, so a known one is still written. The selects that use it fold, and it dies.
        let truth = constant(0).zip(constant(1)).and_then(|(a, b)| match op {
            Op::Less => Some(a < b),
            Op::LessEq => Some(a <= b),
            Op::Equal => Some(a == b),
            _ => None,
        });
        if let Some(&reg) = draft.known.get(&key) {
            return reg;
        }
        let infos: SmallVec<[RegInfo; 3]> = args.iter().map(|arg| draft.regs[arg.index()]).collect();
        let ty = match op {
            Op::Less | Op::LessEq | Op::Equal | Op::NotEqual | Op::NotLess => Ty::Mask,
            Op::Select => infos[1].ty,
            Op::Widen => Ty::Double,
            Op::Narrow | Op::Word(_) => Ty::Real,
            _ => infos[0].ty,
        };
        let reg = draft.fresh(ty, infos.iter().any(|info| info.varying), false);
        draft.instrs.push(Instr::Op(reg, op, args.into()));
        draft.constants.extend(truth.map(|truth| (reg, f64::from(truth))));
        if !args.iter().any(|&arg| draft.may_change(arg)) {
            draft.remember_in_scope(key, reg);
            match op {
                Op::Mul => draft.products.insert(reg, (Op::MulAdd, [args[0], args[1]])),
                Op::Scale => draft.products.insert(reg, (Op::ScaleAdd, [args[0], args[1]])),
                _ => None,
            };
        }
        reg
    }

    /// Says that a product is 0 where a mask is set, and that of these factors elsewhere.
    pub fn note_guard(&self, product: Reg, is_zero: Reg, factors: [Reg; 2]) {
        let draft = &mut *self.draft.borrow_mut();
        if draft.products.contains_key(&product) && !factors.iter().any(|&factor| draft.may_change(factor)) {
            draft.guarded.insert(product, (is_zero, factors));
        }
    }

    /// `sum + term`, in one operation if the term is a product.
    pub fn accumulate(&self, sum: Reg, term: Reg) -> Reg {
        // A GPU predicates the multiply-add, which makes a guard free.
        let guarded = self.draft.borrow().guarded.get(&term).copied();
        if let (Some((is_zero, [a, b])), Dialect::Gpu) = (guarded, self.dialect) {
            return self.select(is_zero, sum, self.mul_add(a, b, sum));
        }
        let factors = self.draft.borrow().products.get(&term).copied();
        match factors {
            Some((op, [a, b])) => self.op(op, &[a, b, sum]),
            None => self.add(sum, term),
        }
    }

    /// Identities that hold for every operand, but for the sign of a zero.
    fn fold(&self, op: Op, args: &[Reg]) -> Option<Reg> {
        let is = |position: usize, value: f64| self.as_constant(args[position]) == Some(value);
        let kept = match op {
            Op::Select if is(0, 1.0) => args[1],
            Op::Select if is(0, 0.0) || args[1] == args[2] => args[2],
            Op::Mul if is(0, 0.0) && is(1, 0.0) => args[0],
            Op::MulAdd if is(0, 0.0) && is(1, 0.0) => args[2],
            Op::Widen | Op::Narrow | Op::Word(_) if self.dtype == Dtype::F64 => args[0],
            Op::Add | Op::Sub if is(1, 0.0) => args[0],
            Op::Add if is(0, 0.0) => args[1],
            Op::Mul if is(1, 1.0) => args[0],
            Op::Mul if is(0, 1.0) => args[1],
            Op::MulAdd if is(0, 1.0) => self.add(args[1], args[2]),
            Op::MulAdd if is(1, 1.0) => self.add(args[0], args[2]),
            Op::MulAdd if is(2, 0.0) => self.mul(args[0], args[1]),
            _ => return None,
        };
        // A variable may change before the result is used, so the result must be a copy.
        (!self.draft.borrow().may_change(kept) || matches!(op, Op::Widen | Op::Narrow)).then_some(kept)
    }

    operations! {
        neg(a) = Neg;
        abs(a) = Abs;
        add(a, b) = Add;
        sub(a, b) = Sub;
        mul(a, b) = Mul;
        mul_add(a, b, c) = MulAdd;
        min(a, b) = Min;
        max(a, b) = Max;
        less(a, b) = Less;
        less_eq(a, b) = LessEq;
        equal(a, b) = Equal;
        and(a, b) = And;
        or(a, b) = Or;
        select(mask, set, clear) = Select;
        widen(a) = Widen;
        narrow(a) = Narrow;
    }

    pub fn count(&self, index: &Index) -> Reg {
        if let Some(value) = index.constant() {
            return self.real(value as f64);
        }
        let draft = &mut *self.draft.borrow_mut();
        let reg = draft.fresh(Ty::Real, false, false);
        draft.instrs.push(Instr::Count(reg, index.clone()));
        reg
    }

    pub fn load(&self, place: Place, ty: Ty) -> Reg {
        let ty = self.register_type(ty);
        let draft = &mut *self.draft.borrow_mut();
        let key = Key::Load(place.clone(), ty);
        if let Some(&reg) = draft.known.get(&key) {
            return reg;
        }
        let reg = draft.fresh(ty, !matches!(place.space, Space::Params | Space::Columns), false);
        let invariant =
            matches!(place.space, Space::Params | Space::Rows) && place.index.constant().is_some();
        if invariant && draft.hoisted_loads < HOISTED_LOADS {
            draft.hoisted_loads += 1;
            draft.known.insert(key, reg);
            draft.prelude.push(Instr::Load(reg, place));
            return reg;
        }
        if !matches!(
            place.space,
            Space::State
                | Space::Scratch(_)
                | Space::Packed
                | Space::Output(_)
                | Space::Sums(_)
                | Space::Quarter
                | Space::Thresholds(_)
        ) {
            draft.remember_in_scope(key, reg);
        }
        draft.instrs.push(Instr::Load(reg, place));
        reg
    }

    /// The place is in a panel or in the state.
    pub fn gather(&self, first: Place, step: isize, at: Reg, ty: Ty) -> Reg {
        let reg = self.draft.borrow_mut().fresh(self.register_type(ty), true, false);
        self.push(Instr::Gather(reg, first, step, at));
        reg
    }

    pub fn store(&self, place: Place, value: Reg) {
        self.push(Instr::Store(place, value));
    }

    pub fn push(&self, instr: Instr) {
        self.draft.borrow_mut().instrs.push(instr);
    }

    /// A register that [`Self::assign`] can change. An operation reads the value that it has at that moment.
    pub fn variable(&self, initial: Reg) -> Reg {
        let draft = &mut *self.draft.borrow_mut();
        let reg = draft.fresh(draft.regs[initial.index()].ty, true, true);
        draft.instrs.push(Instr::Assign(reg, initial));
        reg
    }

    pub fn assign(&self, variable: Reg, value: Reg) {
        if variable != value {
            self.push(Instr::Assign(variable, value));
        }
    }

    /// Promises that a variable is assigned no more, so that operations on it can be shared.
    pub fn settle(&self, variable: Reg) -> Reg {
        self.draft.borrow_mut().settled.insert(variable);
        variable
    }

    /// Reserves an array of this many slots for each lane.
    pub fn scratch(&self, slots: usize) -> Space {
        let draft = &mut *self.draft.borrow_mut();
        draft.scratch.push(slots);
        Space::Scratch(draft.scratch.len() as u32 - 1)
    }

    /// Writes a scope. Registers that are made inside it cannot be used after it.
    pub fn scope(&self, scope: Scope, inside: impl FnOnce()) {
        self.push(Instr::Begin(scope));
        let mut draft = self.draft.borrow_mut();
        draft.scopes.push(Vec::new());
        // What was loaded for a group is of other columns. What a rare column needs is not worth a GPU's registers.
        let outer = (scope.picks_a_column() && self.dialect == Dialect::Gpu).then(|| {
            let moves = |space| matches!(space, Space::Columns | Space::Input(_));
            let loads =
                draft.known.extract_if(|key, _| matches!(key, Key::Load(place, _) if moves(place.space)));
            (Vec::from_iter(loads), std::mem::replace(&mut draft.hoisted_loads, HOISTED_LOADS))
        });
        drop(draft);
        inside();
        let draft = &mut *self.draft.borrow_mut();
        for key in draft.scopes.pop().unwrap_or_default() {
            draft.known.remove(&key);
        }
        if let Some((loads, hoisted_loads)) = outer {
            draft.known.extend(loads);
            draft.hoisted_loads = hoisted_loads;
        }
        draft.instrs.push(Instr::End);
    }

    /// Writes a loop over `0..extent`.
    pub fn repeat(&self, extent: usize, inside: impl FnOnce(Index)) {
        if extent == 0 {
            return;
        }
        let counter = Counter(self.draft.borrow().counters);
        self.draft.borrow_mut().counters += 1;
        self.scope(Scope::Count(counter, extent), || inside(counter.into()));
        self.draft.borrow_mut().counters -= 1;
    }

    pub fn finish(self, inputs: Vec<Port>, outputs: Vec<Port>) -> IrFunction {
        let Draft { regs, mut prelude, instrs, scratch, .. } = self.draft.into_inner();
        prelude.extend(instrs);
        let mut function =
            IrFunction { dtype: self.dtype, regs, instrs: prelude, inputs, outputs, scratch: 0 };
        let passes: [(&str, Pass<'_>); 4] = [
            ("building", &|_| {}),
            ("removing dead code", &tidy::remove_dead_code),
            ("laying out scratch", &|function| tidy::lay_out_scratch(function, &scratch)),
            ("renumbering", &tidy::renumber),
        ];
        for (name, pass) in passes {
            pass(&mut function);
            if cfg!(debug_assertions)
                && let Err(fault) = function.verify(self.dialect)
            {
                panic!("a function is bad after {name}: {fault}");
            }
        }
        function
    }
}
