//! What the compiler knows of a kernel that helps to prune it: how to bound its terms, and when a term matters.

mod arithmetic;
mod conditions;
mod coordinates;
mod expand;
pub mod functions;
mod kernel;
pub mod tape;

pub use coordinates::Coordinate;
pub use kernel::{KernelTape, diagonal_values};

use expand::Expansion;
use tape::{Operation, Reg, Side, Steps};

use crate::base::{Axis, Dtype, Function};
use crate::compiler::graph::{
    Array, Binary, Graph, Node, NodeId, Op, Part, Reduce, Reducer, Root, Unary, Varies,
};

/// One component of an array.
#[derive(Clone, Copy, Debug)]
pub struct Input {
    pub reg: Reg,
    pub array: Array,
    pub component: usize,
}

/// One component of a reducer. A pair is skipped only if every criterion of its kernel allows it.
#[derive(Clone, Copy, Debug)]
pub enum Criterion {
    /// A term matters unless `count` others are below it.
    Rank { value: Reg, count: usize },
    /// A term is `size`·exp(`exponent`), and matters unless it is small beside the sum of all.
    Mass {
        size: Reg,
        exponent: Option<Reg>,
        /// The weight with its sign, if the error must be small beside the sum even where terms cancel.
        signed: Option<Reg>,
    },
}

#[derive(Clone, Debug)]
pub struct IntervalTape {
    pub steps: Steps,
    /// For each of the sides `Neither`, `Rows` and `Columns`.
    inputs: [Vec<Input>; 3],
    pub criteria: Vec<Criterion>,
    /// For the rows and for the columns, what they are ordered by.
    coordinates: [Vec<Coordinate>; 2],
    /// Whether columns with equal inputs have equal terms.
    is_complete: bool,
    pub count: Option<Count>,
}

/// A kernel whose only output is the sum of a term that is 0 or one other number. Boxes in which it is that number need no visit.
#[derive(Clone, Copy, Debug)]
pub struct Count {
    pub term: Reg,
    pub value: f64,
}

/// The bounds of a cut-off replace those of the terms that it guards if these take this many more steps, beyond twice as many.
const SPARE_STEPS: usize = 96;

/// The graph of a whole program, and the nodes that its temporaries hold.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub graph: &'a Graph,
    pub roots: &'a [Root],
    pub temporaries: &'a [NodeId],
    pub dtype: Dtype,
}

impl IntervalTape {
    /// For a kernel that computes these reducers and nothing else for a pair. Fails if they cannot be bounded.
    pub fn new(context: Context<'_>, reducers: &[Reduce], rows: Axis) -> Option<Self> {
        let graph = context.graph;
        let expand = |roots| Expansion::new(graph, roots, rows, context.dtype, true);
        let of_terms = || {
            let reducers: Vec<Reduce> = reducers.iter().map(|&reducer| with_self(graph, reducer)).collect();
            let weight = |reducer: &Reduce| reducer.weight.filter(|_| reducer.reducer == Reducer::ShiftedExp);
            let roots = reducers
                .iter()
                .flat_map(|reducer| [Some(reducer.value), weight(reducer)])
                .flatten()
                .collect();
            let mut expansion = expand(roots)?;
            let criteria = reducers.iter().map(|&reducer| criteria(context, reducer, &mut expansion));
            let criteria = criteria.collect::<Option<Vec<_>>>()?.concat();
            let count = count(context, &reducers, &expansion);
            Self::of(context, expansion, criteria).map(|tape| Self { count, ..tape })
        };
        let of_conditions = || {
            let indicator = conditions::indicator(graph, reducers, |mask| expand(vec![mask]).is_some())?;
            let size = indicator.equals(0.0).select(0.0, f64::INFINITY).id;
            let expansion = expand(vec![size])?;
            let criteria =
                vec![Criterion::Mass { size: expansion.component(size, 0), exponent: None, signed: None }];
            Self::of(context, expansion, criteria).map(|tape| Self { is_complete: false, ..tape })
        };
        let Some(terms) = of_terms() else { return of_conditions() };
        // Terms that are all alike where a condition holds leave a top-k nothing else to go by.
        let is_flat = |reducer: &Reduce| {
            matches!(reducer.reducer, Reducer::TopK(_))
                && values(graph, reducer.value).is_some_and(|values| values.len() == 2)
        };
        let (steps, are_flat) = (terms.steps.steps.len(), reducers.iter().all(is_flat));
        let is_better =
            |own: &Self| are_flat || own.has_distance() && steps > 2 * own.steps.steps.len() + SPARE_STEPS;
        Some(
            (are_flat || steps > SPARE_STEPS)
                .then(of_conditions)
                .flatten()
                .filter(is_better)
                .unwrap_or(terms),
        )
    }

    fn has_distance(&self) -> bool {
        let is_size =
            |operation| matches!(operation, Operation::Square | Operation::AddSquare | Operation::Abs);
        self.steps.steps.iter().any(|step| step.side == Side::Both && is_size(step.operation))
    }

    /// How many of the columns with equal inputs can matter, if that is not all of them.
    pub fn most_repeats(&self) -> Option<usize> {
        (self.is_complete && self.top_k_count() == self.criteria.len()).then(|| self.largest_k())
    }

    fn of(context: Context<'_>, expansion: Expansion<'_>, criteria: Vec<Criterion>) -> Option<Self> {
        let graph = context.graph;
        // An interval does not tell 0 from -0, which a quotient does.
        let is_signed = |reg: Reg| {
            let tape::Step { side, operation, .. } = expansion.steps[reg];
            matches!(side, Side::Columns | Side::Both)
                && !matches!(operation, Operation::Abs | Operation::Square)
        };
        let hides_something = |step: &tape::Step| match step.operation {
            Operation::Div => is_signed(step.operands[1]),
            Operation::Call(Function::Atan2 | Function::Pow | Function::Rsqrt) => {
                step.operands.into_iter().any(is_signed)
            }
            _ => false,
        };
        let is_complete = !expansion.has_tables && !expansion.steps.iter().any(hides_something);
        let mut inputs: [Vec<Input>; 3] = Default::default();
        for &(reg, id, component) in &expansion.inputs {
            let array = match graph.node(id).op {
                Op::Input(variable) => Array::Variable(variable),
                Op::Position(_) => Array::Position,
                _ => Array::Temporary(context.temporaries.iter().position(|&kept| kept == id)?),
            };
            inputs[expansion.steps[reg].side as usize].push(Input { reg, array, component });
        }
        let coordinates = [Side::Rows, Side::Columns]
            .map(|side| coordinates::find(&expansion.steps, &inputs[side as usize]));
        let steps = Steps::new(expansion.steps, context.dtype);
        let can_differ = !criteria.is_empty() && !inputs[Side::Columns as usize].is_empty();
        can_differ.then_some(Self { steps, inputs, criteria, coordinates, is_complete, count: None })
    }

    pub fn inputs(&self, side: Side) -> &[Input] {
        &self.inputs[side as usize]
    }

    pub fn coordinates(&self, side: Side) -> &[Coordinate] {
        &self.coordinates[usize::from(side == Side::Columns)]
    }

    /// The arrays that bounds are taken from.
    pub fn arrays(&self) -> impl Iterator<Item = Array> {
        self.inputs.iter().flatten().filter(|input| input.component == 0).map(|input| input.array)
    }

    /// Whether parts of the columns can be pruned apart. Their sums could cancel, which neither part would see.
    pub fn can_shard_columns(&self) -> bool {
        !self.criteria.iter().any(|criterion| matches!(criterion, Criterion::Mass { signed: Some(_), .. }))
    }

    pub fn top_k_count(&self) -> usize {
        self.criteria.iter().filter(|criterion| matches!(criterion, Criterion::Rank { .. })).count()
    }

    /// The most terms that a top-k keeps, or 0 if there is none.
    pub fn largest_k(&self) -> usize {
        let count =
            |criterion: &Criterion| if let Criterion::Rank { count, .. } = *criterion { count } else { 0 };
        self.criteria.iter().map(count).max().unwrap_or(0)
    }
}

impl std::fmt::Display for IntervalTape {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        for (reg, &tape::Step { operation, operands, side, .. }) in self.steps.steps.iter().enumerate() {
            let mut operands = operands.to_vec();
            operands.truncate(1 + operands.iter().rposition(|&operand| operand != operands[0]).unwrap_or(0));
            match (operation, self.inputs.iter().flatten().find(|input| input.reg == reg)) {
                (_, Some(input)) => {
                    writeln!(f, "  {reg} = {:?}[{}] of {side:?}", input.array, input.component)?
                }
                (Operation::Constant(value), _) => writeln!(f, "  {reg} = {value}")?,
                _ => writeln!(f, "  {reg} = {operation:?} {operands:?}")?,
            }
        }
        self.criteria.iter().try_for_each(|criterion| writeln!(f, "  {criterion:?}"))
    }
}

/// A top-k that leaves out i = j needs no more columns than a top-k of one more that does not.
fn with_self(graph: &Graph, reduce: Reduce) -> Reduce {
    let (Reducer::TopK(k), select @ Op::Select(mask, set, clear)) =
        (reduce.reducer, graph.node(reduce.value).op)
    else {
        return reduce;
    };
    let is_position = |id: &NodeId| matches!(graph.node(*id).op, Op::Position(_));
    let is_diagonal =
        graph.node(mask).varies == Varies::PAIR && graph.node(mask).op.operands().iter().all(is_position);
    let others = [(set, clear), (clear, set)]
        .into_iter()
        .find(|&(own, _)| graph.term(own).as_constant() == Some(f64::INFINITY));
    match others.filter(|_| is_diagonal && conditions::leaves_out_equals(graph, select)) {
        Some((_, value)) if graph.node(value).dim == graph.node(reduce.value).dim => {
            Reduce { reducer: Reducer::TopK(k + 1), value, ..reduce }
        }
        _ => reduce,
    }
}

/// The values of a scalar that only selects among constants.
fn values(graph: &Graph, id: NodeId) -> Option<Vec<f64>> {
    const MOST_NODES: usize = 64;
    let (mut values, mut pending) = (Vec::new(), vec![id]);
    for _ in 0..MOST_NODES {
        let Some(id) = pending.pop() else { return Some(values) };
        match graph.node(id) {
            Node { op: Op::Select(_, set, clear), dim: 1, .. } => pending.extend([set, clear]),
            _ => values.extend(Some(graph.term(id).as_constant()?).filter(|value| !values.contains(value))),
        }
    }
    None
}

fn count(
    Context { graph, roots, dtype, .. }: Context<'_>,
    reducers: &[Reduce],
    expansion: &Expansion<'_>,
) -> Option<Count> {
    let (&[reduce @ Reduce { reducer: Reducer::Sum, .. }], &[root]) = (reducers, roots) else { return None };
    let is_output = graph.node(root.node).op == Op::Reduce(reduce, Part::Values);
    let (&[0.0, value] | &[value, 0.0]) = &values(graph, reduce.value)?[..] else { return None };
    (is_output && value.is_finite())
        .then(|| Count { term: expansion.component(reduce.value, 0), value: dtype.round(value) })
}

fn criteria(context: Context<'_>, reducer: Reduce, expansion: &mut Expansion<'_>) -> Option<Vec<Criterion>> {
    let dim = |id| context.graph.node(id).dim;
    let values: Vec<Reg> = (0..dim(reducer.value)).map(|k| expansion.component(reducer.value, k)).collect();
    Some(match reducer.reducer {
        Reducer::ScatterAdd(_) | Reducer::SoftMax => return None,
        Reducer::TopK(count) => values.into_iter().map(|value| Criterion::Rank { value, count }).collect(),
        Reducer::Sum => {
            let sizes = values.into_iter().map(|value| expansion.apply(Operation::Abs, &[value]));
            sizes.map(|size| Criterion::Mass { size, exponent: None, signed: None }).collect()
        }
        Reducer::ShiftedExp => {
            // The terms without their weights count too: they set the shift, which later kernels rely on.
            let one = expansion.constant(1.0);
            let plain = |value| Criterion::Mass { size: one, exponent: Some(value), signed: None };
            let mut criteria: Vec<Criterion> = values.into_iter().map(plain).collect();
            let Some(weight) = reducer.weight else { return Some(criteria) };
            let is_inverted = is_inverted(context, reducer);
            for k in 0..dim(weight).max(dim(reducer.value)) {
                let (signed, exponent) =
                    (expansion.component(weight, k), expansion.component(reducer.value, k));
                let size = expansion.apply(Operation::Abs, &[signed]);
                criteria.push(Criterion::Mass {
                    size,
                    exponent: Some(exponent),
                    signed: is_inverted.then_some(signed),
                });
            }
            criteria
        }
    })
}

/// Whether the program takes the logarithm of a reducer's sum, or divides by it.
fn is_inverted(Context { graph, roots, .. }: Context<'_>, reducer: Reduce) -> bool {
    graph.needed(roots.iter().map(|root| root.node), |_| true).into_iter().any(|id| match graph.node(id).op {
        Op::Unary(Unary::Call(Function::Log), sum) | Op::Binary(Binary::Div | Binary::LooseDiv, _, sum) => {
            graph.node(sum).op == Op::Reduce(reducer, Part::Values)
        }
        _ => false,
    })
}
