//! Writes the nodes of one function, for a group of columns at once.
//!
//! The columns share each loop. With the rows that an engine adds, a loop over components thereby becomes the
//! register tile of a matrix product.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::forms::{Form, Forms};
use super::hoist::{Hoisting, Origin};
use crate::base::{Dtype, Function, Ty};
use crate::compiler::graph::{Array, Binary, Compare, Graph, Guards, NodeId, Op, Unary};
use crate::compiler::ir::{self, Builder, Dialect, Index, Place, Reg, Scope, Space};

/// A vector, at one column.
#[derive(Clone, Debug)]
pub enum Value {
    Registers(Vec<Reg>),
    Memory { first: Place, stride: isize },
    Fused,
}

impl Value {
    /// Reserves scratch memory for a vector.
    pub fn scratch(builder: &Builder, dim: usize, ty: Ty) -> Self {
        let stride = ty.slots(builder.dtype());
        Self::Memory { first: Place::new(builder.scratch(dim * stride), 0), stride: stride as isize }
    }

    /// The address of a component of a vector in memory.
    pub fn place(&self, index: &Index) -> Place {
        let Self::Memory { first, stride } = self else { unreachable!("the vector is not in memory") };
        Place { index: first.index.clone() + index * *stride, ..*first }
    }
}

/// Runs `write` for each index below `dim`: unrolled, or once inside a loop.
pub fn sweep(builder: &Builder, dim: usize, unrolled: bool, mut write: impl FnMut(&Index)) {
    if unrolled {
        (0..dim).for_each(|k| write(&k.into()))
    } else {
        builder.repeat(dim, |index| write(&index))
    }
}

pub fn call(builder: &Builder, function: Function, args: &[Reg]) -> Reg {
    match builder.dialect() {
        Dialect::Cpu => crate::compiler::math::expand(builder, function, args),
        Dialect::Gpu => builder.op(ir::Op::Call(function), args),
    }
}

/// The two factors of a guarded product, each made 0 where a guard on the other is.
pub fn guarded_factors(builder: &Builder, guards: Guards, a: Reg, b: Reg) -> [Reg; 2] {
    let zero = builder.real(0.0);
    let cleared = |value, guard, guards| {
        if guards { builder.select(builder.equal(guard, zero), zero, value) } else { value }
    };
    [cleared(a, b, guards.0[1]), cleared(b, a, guards.0[0])]
}

/// Some thread of a warp has a pair that falls back in most groups of real data, so each computes only its own, side by side.
fn fall_back_singly(
    b: &Builder,
    hoisting: &mut Hoisting<'_>,
    (forms, exact): (&Forms, NodeId),
    masks: &[Reg],
    results: &[Reg],
) {
    let number = |column: usize| b.real(column as f64);
    let last_of = |is_left: &dyn Fn(usize) -> Reg| {
        (0..masks.len()).fold(b.real(-1.0), |last, column| b.select(is_left(column), number(column), last))
    };
    // NaN marks them, since masks that had to outlive the loops would be packed into a register on the usual path too.
    results
        .iter()
        .zip(masks)
        .for_each(|(&result, &mask)| b.assign(result, b.select(mask, b.real(f64::NAN), result)));
    let falls_back = |column: usize| b.op(ir::Op::NotEqual, &[results[column]; 2]);
    let chosen = b.variable(last_of(&falls_back));
    b.scope(Scope::Chosen(chosen), || {
        let exact = Values::of_one_column(b, hoisting, forms, true).element(exact, 0, &0.into());
        for (column, &result) in results.iter().enumerate() {
            b.assign(result, b.select(b.equal(chosen, number(column)), exact, result));
        }
        b.assign(chosen, last_of(&|column| b.and(falls_back(column), b.less(number(column), chosen))));
    });
}

pub struct Values<'a> {
    pub builder: &'a Builder,
    pub graph: &'a Graph,
    pub forms: &'a Forms,
    pub columns: usize,
    /// If this is one column of a group, taken by itself in a rare branch, its place in the group.
    pub alone: Option<usize>,
    /// Whether products have their guards.
    guards: bool,
    values: FxHashMap<NodeId, Vec<Value>>,
}

impl<'a> Values<'a> {
    /// Computes every node of the function. `reduced` has the results of the kernel's own reducers.
    pub fn compute<'g: 'a>(
        builder: &'a Builder,
        hoisting: &mut Hoisting<'g>,
        forms: &'a Forms,
        columns: usize,
        reduced: &[(NodeId, Value)],
    ) -> Self {
        let values = reduced.iter().map(|(id, value)| (*id, vec![value.clone()])).collect();
        Self { builder, graph: hoisting.graph, forms, columns, alone: None, guards: true, values }
            .defined(hoisting)
    }

    /// As [`Self::compute`], but a value may be NaN for want of its guards.
    pub fn compute_unguarded<'g: 'a>(
        builder: &'a Builder,
        hoisting: &mut Hoisting<'g>,
        forms: &'a Forms,
        columns: usize,
    ) -> Self {
        let values = FxHashMap::default();
        Self { builder, graph: hoisting.graph, forms, columns, alone: None, guards: false, values }
            .defined(hoisting)
    }

    fn defined(mut self, hoisting: &mut Hoisting<'_>) -> Self {
        let (builder, forms) = (self.builder, self.forms);
        let (stored, computed): (Vec<NodeId>, Vec<NodeId>) =
            forms.order.iter().partition(|&&id| hoisting.origin(id, forms.home) == Origin::Memory);
        self.define_all(hoisting, &stored);
        if builder.dialect() == Dialect::Gpu {
            stored.iter().for_each(|&id| self.load_if_short(id));
        }
        self.define_all(hoisting, &computed);
        self
    }

    /// Computes every node for a group of one column. A `rare` one adds up its components as [`Self::rare`] does.
    pub fn of_one_column<'g: 'a>(
        builder: &'a Builder,
        hoisting: &mut Hoisting<'g>,
        forms: &'a Forms,
        rare: bool,
    ) -> Self {
        let (alone, values) = (rare.then_some(0), FxHashMap::default());
        let mut this =
            Self { builder, graph: hoisting.graph, forms, columns: 1, alone, guards: true, values };
        this.define_all(hoisting, &forms.order);
        this
    }

    /// The same, where what is still to be computed may be NaN for want of its guards.
    pub fn unguarded(&self) -> Self {
        Self { guards: false, values: self.values.clone(), ..*self }
    }

    /// Loads of a column's record that stand together become vector loads.
    fn load_if_short(&self, id: NodeId) {
        let node = self.graph.node(id);
        if node.ty == Ty::Real && node.dim <= 4 && self.value(id, 0).place(&0.into()).space == Space::Columns
        {
            (0..self.columns * node.dim)
                .for_each(|k| _ = self.element(id, k / node.dim, &(k % node.dim).into()));
        }
    }

    fn define_all(&mut self, hoisting: &mut Hoisting<'_>, order: &[NodeId]) {
        for &id in order {
            let value = match (hoisting.origin(id, self.forms.home), self.graph.node(id).op) {
                (Origin::Reducer, _) => continue,
                (Origin::Computed, Op::Fallback(mask, exact, estimate)) => {
                    self.fall_back(hoisting, id, [mask, exact, estimate])
                }
                (Origin::Computed, _) => self.define(id),
                (Origin::Memory, _) => {
                    let (first, stride) = hoisting.locate(id, self.forms.home);
                    let moves = matches!(first.space, Space::Columns | Space::Expanded | Space::Input(_));
                    let at = |column| Place {
                        column: if moves { self.alone.unwrap_or(column) } else { 0 },
                        ..first.clone()
                    };
                    (0..self.columns)
                        .map(|column| Value::Memory { first: at(column), stride: stride as isize })
                        .collect()
                }
            };
            self.values.insert(id, value);
        }
    }

    /// Computes a rare root for one column.
    pub fn rare(&self, hoisting: &mut Hoisting<'_>, id: NodeId, column: usize) -> Reg {
        self.deferred(hoisting, id, id, column)
    }

    /// Computes what was deferred for `owner` at one column, and gives one of those nodes.
    fn deferred(&self, hoisting: &mut Hoisting<'_>, owner: NodeId, id: NodeId, column: usize) -> Reg {
        let values = self.values.iter().map(|(&id, values)| (id, vec![values[column].clone()])).collect();
        let mut this = Self { columns: 1, alone: Some(column), values, ..*self };
        this.define_all(hoisting, &self.forms.deferred[&owner]);
        this.element(id, 0, &0.into())
    }

    /// One branch serves the whole group of columns, and few of them need what is in it.
    fn fall_back(
        &self,
        hoisting: &mut Hoisting<'_>,
        id: NodeId,
        [mask, exact, estimate]: [NodeId; 3],
    ) -> Vec<Value> {
        let (b, forms) = (self.builder, self.forms);
        let scalars = |this: &Self, id| {
            (0..this.columns).map(|column| this.element(id, column, &0.into())).collect::<Vec<_>>()
        };
        let masks = scalars(self, mask);
        let results: Vec<Reg> =
            scalars(self, estimate).into_iter().map(|estimate| b.variable(estimate)).collect();
        b.scope(Scope::Any(masks[1..].iter().fold(masks[0], |any, &mask| b.or(any, mask))), || {
            let alone = (b.dialect() == Dialect::Gpu).then(|| Forms::new(hoisting, forms.home, &[exact]));
            if let Some(alone) = alone.filter(|alone| alone.suits_one_thread) {
                return fall_back_singly(b, hoisting, (&alone, exact), &masks, &results);
            }
            for (column, (&result, &mask)) in results.iter().zip(&masks).enumerate() {
                b.scope(Scope::Any(mask), || {
                    b.assign(result, b.select(mask, self.deferred(hoisting, id, exact, column), result))
                });
            }
        });
        results.into_iter().map(|result| Value::Registers(vec![b.settle(result)])).collect()
    }

    pub fn value(&self, id: NodeId, column: usize) -> &Value {
        &self.values[&id][column]
    }

    fn define(&self, id: NodeId) -> Vec<Value> {
        let node = self.graph.node(id);
        let each_column = |value: &dyn Fn(usize) -> Value| (0..self.columns).map(value).collect::<Vec<_>>();
        match (self.forms.of(id), node.op) {
            (Form::InPlace, Op::Linear(map, a)) => each_column(&|column| {
                let (map, whole) = (self.graph.map(map), self.value(a, column));
                let Value::Memory { stride, .. } = whole else { unreachable!("a view is of memory") };
                let step = map.axes.first().map_or(0, |axis| axis.strides[1]);
                Value::Memory { first: whole.place(&map.offsets[1].into()), stride: stride * step }
            }),
            (_, Op::Dot(dot, a, b)) => super::dots::define(self, id, dot, [a, b]),
            (_, Op::Warp(..) | Op::Scan(..)) => {
                each_column(&|column| super::warping::define(self, id, column))
            }
            (Form::Fused, _) => each_column(&|_| Value::Fused),
            (_, op) if !op.is_elementwise() && !matches!(op, Op::Pick(..)) => super::nests::define(self, id),
            (Form::Registers, _) => each_column(&|column| {
                Value::Registers((0..node.dim).map(|k| self.evaluate(id, column, &k.into())).collect())
            }),
            _ => {
                let stored = each_column(&|_| Value::scratch(self.builder, node.dim, node.ty));
                self.builder.repeat(node.dim, |index| {
                    for (column, value) in stored.iter().enumerate() {
                        self.builder.store(value.place(&index), self.evaluate(id, column, &index));
                    }
                });
                stored
            }
        }
    }

    /// One component of a node. A scalar stands for its broadcast.
    pub fn element(&self, id: NodeId, column: usize, index: &Index) -> Reg {
        self.element_of(id, self.value(id, column), column, index)
    }

    pub fn element_of(&self, id: NodeId, value: &Value, column: usize, index: &Index) -> Reg {
        let node = self.graph.node(id);
        let index = if node.dim == 1 { &Index::from(0) } else { index };
        match value {
            Value::Registers(regs) => regs[index.constant().expect("loops read memory, not registers")],
            Value::Memory { .. } => self.builder.load(value.place(index), node.ty),
            Value::Fused => self.evaluate(id, column, index),
        }
    }

    /// Applies an element-wise node or an outer product at one index, after the fused nodes below it.
    fn evaluate(&self, id: NodeId, column: usize, index: &Index) -> Reg {
        if let Op::Pick(list, places) = self.graph.node(id).op {
            let Value::Memory { first, stride } = self.value(list, column) else {
                unreachable!("a list is hoisted")
            };
            let at = self.element(places, column, index);
            return self.builder.gather(first.clone(), *stride, at, self.graph.node(id).ty);
        }
        if let Op::Contract(map, guards, a, b) = self.graph.node(id).op {
            let (along, width) = self.graph.map(map).outer().expect("no other product is fused");
            let places = index.in_matrix(width);
            let factors =
                [self.element(a, column, &places[1 - along]), self.element(b, column, &places[along])];
            return self.product(guards, factors);
        }
        let is_fused = |id| self.forms.of(id) == Form::Fused && self.graph.node(id).op.is_elementwise();
        let apply = |id, fused: &FxHashMap<NodeId, Reg>| {
            let operand = |a| fused.get(&a).copied().unwrap_or_else(|| self.element(a, column, index));
            let args: SmallVec<[Reg; 3]> =
                self.graph.node(id).op.operands().into_iter().map(operand).collect();
            self.apply(id, &args, index)
        };
        let mut fused = FxHashMap::default();
        let below = self.graph.node(id).op.operands().into_iter().filter(|&a| is_fused(a));
        for below in self.graph.needed(below, is_fused).into_iter().filter(|&a| is_fused(a)) {
            fused.insert(below, apply(below, &fused));
        }
        apply(id, &fused)
    }

    pub fn product(&self, guards: Guards, [a, b]: [Reg; 2]) -> Reg {
        let guards = if self.guards { guards } else { Guards::NONE };
        let (builder, [x, y]) = (self.builder, guarded_factors(self.builder, guards, a, b));
        let product = builder.mul(x, y);
        if let (Guards([true, false]), guard, _) | (Guards([false, true]), _, guard) = (guards, a, b) {
            builder.note_guard(product, builder.equal(guard, builder.real(0.0)), [a, b]);
        }
        product
    }

    fn apply(&self, id: NodeId, args: &[Reg], index: &Index) -> Reg {
        let (b, node) = (self.builder, self.graph.node(id));
        let op = match node.op {
            Op::Const(bits) => return b.constant(f64::from_bits(bits), node.ty),
            Op::Iota => return b.count(index),
            Op::Unary(Unary::Same, a) if self.graph.node(a).ty == node.ty => return args[0],
            Op::Unary(Unary::Same, _) if node.ty == Ty::Double => ir::Op::Widen,
            Op::Unary(Unary::Same, _) => ir::Op::Narrow,
            Op::Unary(Unary::Neg, _) => ir::Op::Neg,
            Op::Unary(Unary::Abs, _) => ir::Op::Abs,
            Op::Unary(Unary::Floor, _) => ir::Op::Floor,
            Op::Unary(Unary::Sqrt, _) => ir::Op::Sqrt,
            Op::Unary(Unary::LooseSqrt, _) => ir::Op::LooseSqrt,
            Op::Unary(Unary::Call(function), _) => return call(b, function, args),
            Op::Binary(Binary::Atan2, ..) => return call(b, Function::Atan2, args),
            Op::Binary(Binary::Pow, ..) => return call(b, Function::Pow, args),
            Op::Binary(Binary::Add, ..) => ir::Op::Add,
            Op::Binary(Binary::Sub, ..) => ir::Op::Sub,
            Op::Binary(Binary::Mul(guards), ..) => return self.product(guards, [args[0], args[1]]),
            Op::Binary(Binary::Div, ..) => ir::Op::Div,
            Op::Binary(Binary::LooseDiv, ..) => ir::Op::LooseDiv,
            Op::Binary(Binary::PushShort, ..) => ir::Op::PushShort,
            Op::Binary(Binary::PackHalves, ..) => ir::Op::PackHalves,
            Op::MulAdd(..) => ir::Op::MulAdd,
            Op::Select(..) => ir::Op::Select,
            Op::Compare(compare, a, _) => {
                let op = match compare {
                    Compare::Less => ir::Op::Less,
                    Compare::LessEq => ir::Op::LessEq,
                    Compare::Equal => ir::Op::Equal,
                    Compare::NotEqual => ir::Op::NotEqual,
                    Compare::NotLess => ir::Op::NotLess,
                };
                if self.graph.node(a).ty == Ty::Double && b.dtype() == Dtype::F32 {
                    // The difference of two indices keeps its sign when it is narrowed.
                    return b.op(op, &[b.narrow(b.sub(args[0], args[1])), b.real(0.0)]);
                }
                op
            }
            op => unreachable!("{op:?} is not element-wise, or was expanded by `simplify`"),
        };
        b.op(op, args)
    }

    /// Stores a whole node, for each column.
    pub fn write(&self, id: NodeId, first: Place, stride: usize) {
        let dim = self.graph.node(id).dim;
        sweep(self.builder, dim, self.forms.unrolled(dim, [(id, dim)]), |index| {
            for column in 0..self.columns {
                let place = Place {
                    space: first.space,
                    column,
                    index: first.index.clone() + index * stride as isize,
                };
                self.builder.store(place, self.element(id, column, index));
            }
        });
    }

    pub fn write_ports(&self, sinks: &[(Array, NodeId)]) {
        for (port, &(_, id)) in sinks.iter().enumerate() {
            self.write(id, Place::new(Space::Output(port as u32), 0), 1);
        }
    }
}
