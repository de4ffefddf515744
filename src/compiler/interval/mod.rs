//! What the compiler knows of a kernel that helps to prune it: how to bound its terms, and when a term matters.

mod arithmetic;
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
use crate::compiler::graph::{Array, Binary, Graph, NodeId, Op, Part, Reduce, Reducer, Root, Unary};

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
}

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
        let weight = |reducer: &Reduce| reducer.weight.filter(|_| reducer.reducer == Reducer::ShiftedExp);
        let roots =
            reducers.iter().flat_map(|reducer| [Some(reducer.value), weight(reducer)]).flatten().collect();
        let mut expansion = Expansion::new(graph, roots, rows, context.dtype)?;
        let criteria = reducers.iter().map(|&reducer| criteria(context, reducer, &mut expansion));
        let criteria = criteria.collect::<Option<Vec<_>>>()?.concat();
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
        can_differ.then_some(Self { steps, inputs, criteria, coordinates })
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
