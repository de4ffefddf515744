//! Lowers a graph to kernels over the pairs, each a handful of scalar functions.
//!
//! `kernels` sorts the reducers into kernels. `hoist` decides which function computes each node. `values` and `nests` write
//! vectors as registers or loops, `reducers` writes the reductions, and `pairs` the loop over them.

mod dots;
mod fission;
mod forms;
mod hoist;
mod kernels;
mod nests;
mod pairs;
mod powers;
mod print;
mod reducers;
mod sums;
mod tensor_sums;
mod top_k;
mod values;
mod verify;
mod warping;

pub use pairs::is_staged_output;
pub use sums::SumScheme;
pub use verify::verify;

use forms::Forms;
use hoist::{Class, Hoisting, Origin};
use kernels::Outline;
use pairs::Pairs;
use reducers::ReducerState;
use values::Values;

use crate::base::{Axis, Dtype, Precision};
use crate::compiler::graph::{Array, Dot, Graph, NARROW, NodeId, Op, Root, Varies};
use crate::compiler::interval::{self, IntervalTape};
use crate::compiler::ir::{Builder, Dialect, IrFunction, Panels, Place, Port, Space};
use crate::compiler::schedule::{Machine, Schedule};

/// A point that reads and writes more values than this is wide.
const WIDE_POINT: usize = 48;
/// A longer point function would cost more to compile than it is likely to save.
const MOST_POINT_INSTRUCTIONS: usize = 400;

/// A function, with the arrays behind its ports.
#[derive(Clone, Debug)]
pub struct EntryPoint {
    pub function: IrFunction,
    pub sources: Vec<Array>,
    pub sinks: Vec<Array>,
}

/// The functions that read or write the arrays of points.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Points {
    Once,
    Rows,
    Columns,
    Finish,
}

impl Points {
    pub const ALL: [Self; 4] = [Self::Once, Self::Rows, Self::Columns, Self::Finish];
}

/// One sweep over rows and columns: pack, visit the pairs, merge the splits, finish.
#[derive(Clone, Debug)]
pub struct KernelIr {
    /// The index that runs across lanes. With none, there is one row.
    pub rows: Option<Axis>,
    /// The index that is reduced. With none, the kernel only finishes its rows.
    pub columns: Option<Axis>,
    /// The temporary whose indices name the only pairs that matter.
    pub support: Option<usize>,
    /// Whether the first few columns are enough.
    pub is_sample: bool,
    pub panels: Panels,
    /// The slots at the start of a column's record that every pair reads.
    pub hot_columns: usize,
    pub once: EntryPoint,
    pub pack_rows: EntryPoint,
    pub pack_columns: EntryPoint,
    /// Writes the empty state.
    pub start: IrFunction,
    pub pairs: EntryPoint,
    /// The same after loop fission, for compiled CPU code. It has the ports of `pairs`, and no more scratch memory.
    pub fissioned: Option<IrFunction>,
    pub merge: IrFunction,
    pub finish: EntryPoint,
    pub schedule: Schedule,
    /// Whether it keeps the least terms with their indices. Each split must then find its own from scratch.
    pub ranks: bool,
    /// Whether it has no other reducer. Its results then do not depend on how the columns are split.
    pub only_ranks: bool,
    /// Operations for each pair.
    pub cost: usize,
    /// The same, with each loop counted once.
    pub written: usize,
    /// How to tell the pairs that cannot matter, if the terms can be bounded.
    pub tape: Option<IntervalTape>,
}

impl KernelIr {
    /// The pair function that is turned into source.
    pub fn compiled_pairs(&self) -> &IrFunction {
        self.fissioned.as_ref().unwrap_or(&self.pairs.function)
    }

    /// Whether CPU source has this function too. Short loops over wide points are where the interpreter is slowest.
    pub fn compiles(&self, which: Points) -> bool {
        let (EntryPoint { function, .. }, packed) = self.points(which);
        let ports: usize = function.inputs.iter().chain(&function.outputs).map(|port| port.dim).sum();
        which != Points::Once
            && !self.is_sample
            && (ports + packed).max(function.scratch) > WIDE_POINT
            && function.instrs.len() <= MOST_POINT_INSTRUCTIONS
    }

    /// A point function, and the slots that it packs.
    pub fn points(&self, which: Points) -> (&EntryPoint, usize) {
        match which {
            Points::Once => (&self.once, self.panels.params),
            Points::Rows => (&self.pack_rows, self.panels.rows),
            Points::Columns => (&self.pack_columns, self.panels.columns),
            Points::Finish => (&self.finish, 0),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Temporary {
    pub varies: Varies,
    pub port: Port,
}

#[derive(Clone, Debug)]
pub struct Program {
    pub dtype: Dtype,
    pub kernels: Vec<KernelIr>,
    pub temporaries: Vec<Temporary>,
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub dtype: Dtype,
    pub machine: Machine,
    pub numerics: Numerics,
}

/// What the user has chosen of the rounding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Numerics {
    pub scheme: SumScheme,
    pub precision: Precision,
}

impl Options {
    fn builder(self) -> Builder {
        Builder::new(self.dtype, self.machine.dialect())
    }
}

pub fn lower(graph: &Graph, roots: &[Root], options: Options) -> Program {
    // Later kernels go first: they say which results the earlier ones must keep.
    let mut kept = Vec::new();
    let outlines = kernels::outline(graph, roots);
    let mut kernels: Vec<KernelIr> =
        outlines.iter().rev().map(|outline| lower_kernel(graph, outline, options, &mut kept)).collect();
    kernels.reverse();
    let context = interval::Context { graph, roots, temporaries: &kept, dtype: options.dtype };
    for (kernel, outline) in kernels.iter_mut().zip(&outlines) {
        let reducers: Vec<_> = outline.reducers.iter().map(|reducer| reducer.reduce).collect();
        let rows = outline.rows.filter(|_| outline.support.is_none() && outline.emitted.is_empty());
        kernel.tape = rows.and_then(|rows| IntervalTape::new(context, &reducers, rows));
    }
    let temporary = |&id| Temporary { varies: graph.node(id).varies, port: port_of(graph, id) };
    Program { dtype: options.dtype, kernels, temporaries: kept.iter().map(temporary).collect() }
}

fn port_of(graph: &Graph, id: NodeId) -> Port {
    Port { dim: graph.node(id).dim, ty: graph.node(id).ty }
}

fn lower_kernel(graph: &Graph, outline: &Outline, options: Options, kept: &mut Vec<NodeId>) -> KernelIr {
    let mut hoisting = Hoisting::new(graph, outline, options.dtype, std::mem::take(kept));
    let builder = || options.builder();
    let support = outline.support.map(|indices| hoisting.temporary(indices));

    let mut roots: Vec<NodeId> =
        outline.reducers.iter().flat_map(|reducer| reducers::operands(graph, reducer)).collect();
    roots.extend(outline.emitted.iter().map(|&(_, id)| id));
    let bounded: Vec<NodeId> =
        outline.reducers.iter().filter_map(|reducer| reducers::bounded(reducer.reduce)).collect();
    let forms = Forms::with_rare(&hoisting, Class::Pair, &roots, &bounded);
    let has_tensor_sums =
        outline.reducers.iter().any(|reducer| tensor_sums::term_of(graph, reducer.reduce).is_some());
    let hot_columns = place_hot_columns(&mut hoisting, &forms, has_tensor_sums, options);
    let (mut state, function) = (0, Pairs { outline, forms: &forms, options });
    let reducers =
        outline.reducers.iter().map(|reducer| ReducerState::new(graph, reducer, &forms, options, &mut state));
    let chosen = function.schedule(&hoisting, reducers.collect());
    let (pairs, fissioned) = function.write(&mut hoisting, &chosen);
    let (reducers, costs, schedule) = (chosen.0.reducers, chosen.1, chosen.2);
    align_columns(&mut hoisting, options, true);
    let finish = finish_entry(builder(), &mut hoisting, &reducers, outline);
    let [pack_rows, pack_columns, once] =
        [Class::Row, Class::Column, Class::Once].map(|class| pack_entry(builder(), &mut hoisting, class));
    let on_state = |write: fn(&ReducerState, &Builder)| {
        let builder = builder();
        reducers.iter().for_each(|reducer| write(reducer, &builder));
        builder.finish(Vec::new(), Vec::new())
    };
    let [params, rows, columns] = [Class::Once, Class::Row, Class::Column].map(|class| hoisting.slots(class));
    *kept = hoisting.kept;
    KernelIr {
        rows: outline.rows,
        columns: outline.columns,
        support,
        is_sample: outline.is_sample,
        hot_columns,
        panels: Panels { params, rows, columns, state },
        once,
        pack_rows,
        pack_columns,
        start: on_state(ReducerState::start),
        pairs,
        fissioned,
        merge: on_state(ReducerState::merge),
        finish,
        schedule,
        ranks: costs.ranks,
        only_ranks: costs.ranks && reducers.iter().all(ReducerState::ranks),
        cost: costs.executed.max(1),
        written: costs.written,
        tape: None,
    }
}

/// Ends an entry point. Each sink is an array, and the node that was written to it.
fn close(builder: Builder, hoisting: &mut Hoisting<'_>, sinks: &[(Array, NodeId)]) -> EntryPoint {
    let ports =
        |arrays: &[(Array, NodeId)]| arrays.iter().map(|&(_, id)| port_of(hoisting.graph, id)).collect();
    let function = builder.finish(ports(&hoisting.sources), ports(sinks));
    let sources = hoisting.sources.drain(..).map(|(array, _)| array).collect();
    EntryPoint { function, sources, sinks: sinks.iter().map(|&(array, _)| array).collect() }
}

fn finish_entry(
    builder: Builder,
    hoisting: &mut Hoisting<'_>,
    reducers: &[ReducerState],
    outline: &Outline,
) -> EntryPoint {
    let is_own =
        |id: NodeId| matches!(hoisting.graph.node(id).op, Op::Reduce(reduce, _) if outline.has(reduce));
    let kept = hoisting.kept.iter().enumerate().filter(|&(_, &id)| is_own(id));
    let mut sinks: Vec<(Array, NodeId)> = kept.map(|(number, &id)| (Array::Temporary(number), id)).collect();
    sinks.extend(&outline.finished);
    let roots: Vec<NodeId> = sinks.iter().map(|&(_, id)| id).collect();
    let forms = Forms::new(hoisting, Class::Row, &roots);
    let results: Vec<_> =
        reducers.iter().flat_map(|reducer| reducer.finish(&builder, hoisting.graph)).collect();
    Values::compute(&builder, hoisting, &forms, 1, &results).write_ports(&sinks);
    close(builder, hoisting, &sinks)
}

fn pack_entry(builder: Builder, hoisting: &mut Hoisting<'_>, class: Class) -> EntryPoint {
    let packed = hoisting.packed(class).to_vec();
    let roots: Vec<NodeId> = packed.iter().map(|&(id, _)| id).collect();
    let forms = Forms::new(hoisting, class, &roots);
    let values = Values::compute(&builder, hoisting, &forms, 1, &[]);
    for (id, offset) in packed {
        values.write(
            id,
            Place::new(Space::Packed, offset),
            hoisting.graph.node(id).ty.slots(builder.dtype()),
        );
    }
    hoisting
        .padding(class)
        .iter()
        .for_each(|&slot| builder.store(Place::new(Space::Packed, slot), builder.real(0.0)));
    close(builder, hoisting, &[])
}

/// Lays out the start of each column's record: all that is read outside the rare branches. A GPU keeps that part in
/// shared memory. Returns its length.
fn place_hot_columns(
    hoisting: &mut Hoisting<'_>,
    forms: &Forms,
    has_tensor_sums: bool,
    options: Options,
) -> usize {
    let graph = hoisting.graph;
    let operands_of = |is_wanted: fn(Dot) -> bool| -> Vec<NodeId> {
        let ops = forms.order.iter().map(|&id| graph.node(id).op);
        ops.filter(|op| matches!(op, Op::Dot(dot, ..) if is_wanted(*dot))).flat_map(Op::operands).collect()
    };
    // Split operands go first, where they are aligned.
    let (mut nodes, streamed) =
        (operands_of(|dot| matches!(dot, Dot::Tensor(_))), operands_of(|dot| matches!(dot, Dot::Tiled(_))));
    let has_tensors = has_tensor_sums || !nodes.is_empty();
    // Copying a list to shared memory would cost more than the few reads of a search.
    let list = |&id: &NodeId| if let Op::Pick(list, _) = graph.node(id).op { Some(list) } else { None };
    let lists: Vec<NodeId> = forms.order.iter().filter_map(list).collect();
    let is_only_streamed = |id: &NodeId| {
        let mut users =
            forms.order.iter().map(|&user| graph.node(user).op).filter(|op| op.operands().contains(id));
        streamed.contains(id) && users.all(|op| matches!(op, Op::Dot(Dot::Tiled(_), ..)))
    };
    nodes.extend(forms.order.iter().filter(|id| !lists.contains(id) && !is_only_streamed(id)));
    for id in nodes {
        if hoisting.class(id) == Class::Column && hoisting.origin(id, Class::Pair) == Origin::Memory {
            let is_placed = hoisting.packed(Class::Column).iter().any(|&(placed, _)| placed == id);
            if graph.node(id).dim > NARROW && !is_placed {
                align_columns(hoisting, options, false);
            }
            hoisting.locate(id, Class::Pair);
        }
    }
    if has_tensors {
        // An odd number of 16-byte words keeps the fragments of different columns in different banks.
        hoisting.pad(Class::Column, (hoisting.slots(Class::Column) + 4).next_multiple_of(8) - 4);
    }
    let hot = align_columns(
        hoisting,
        options,
        forms.deferred.is_empty() && lists.is_empty() && streamed.is_empty(),
    );
    streamed.into_iter().for_each(|id| _ = hoisting.locate(id, Class::Pair));
    hot
}

/// A GPU reads a record by vector loads if it has a whole number of 16-byte words, or is all of one smaller word.
fn align_columns(hoisting: &mut Hoisting<'_>, options: Options, is_whole: bool) -> usize {
    let used = hoisting.slots(Class::Column);
    if options.machine.dialect() == Dialect::Gpu && (used > 2 || !is_whole) {
        hoisting.pad(Class::Column, used.next_multiple_of(16 / options.dtype.bytes()));
    }
    hoisting.slots(Class::Column)
}

impl KernelIr {
    /// All that it reads or writes.
    pub fn arrays(&self) -> impl Iterator<Item = Array> {
        let entry_points = [&self.pairs, &self.once, &self.pack_rows, &self.pack_columns, &self.finish];
        entry_points.into_iter().flat_map(|own| own.sources.iter().chain(&own.sinks)).copied()
    }
}
