//! Takes a graph over listed pairs apart into *stages*, each of which is a dense program on gathered arrays.
//!
//! A stage over the pairs takes some rows of a list at a time. Its i is a row, whichever axis those are on, and its j is a place
//! in the row. A variable of the other axis thereby becomes one of the pair. What needs all the points at once is a stage too.

use rustc_hash::FxHashMap;

use super::{Domain, Graph, Node, NodeId, Op, Reduce, Reducer, Root, Term, VarId, Varies};
use crate::base::{Axis, Ty};

/// What a stage reads. Indices come as [`Term::index_limbs`] gives them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Variable(VarId),
    Temporary(usize),
    /// Of a point.
    Index(Axis),
    /// Of a pair, among those that have the same point on the other axis.
    Place(Axis),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Output(usize),
    Temporary(usize),
}

pub struct Stage {
    /// With none, it takes all the points, and no pairs.
    pub rows: Option<Axis>,
    /// For each variable of its program: what that is, what it varies with in the job, and its dimension.
    pub sources: Vec<(Source, Varies, usize)>,
    /// The same for each output. One that varies with no index is a sum over the rows.
    pub targets: Vec<(Target, Varies, usize)>,
    /// Whether a row's pairs must ascend, so that a tie goes to the lowest index.
    pub ranks: bool,
}

pub struct Stages {
    pub stages: Vec<Stage>,
    /// What each varies with, and its dimension.
    pub temporaries: Vec<(Varies, usize)>,
}

/// The steps of a schedule take these rows in turn.
const KINDS: [Option<Axis>; 3] = [Some(Axis::I), Some(Axis::J), None];
const WHOLE: usize = 2;

/// For each kind, the first step that can compute a node.
type Ready = [usize; 3];

#[derive(Default)]
struct Schedule {
    ready: FxHashMap<NodeId, Ready>,
    steps: FxHashMap<NodeId, usize>,
    has_pairs: Vec<usize>,
}

impl Schedule {
    fn first(ready: Ready, kind: usize) -> usize {
        (ready[kind]..).find(|step| step % KINDS.len() == kind).expect("the kinds repeat")
    }

    /// What is done for each point rides on a step over the pairs, if it can.
    fn of_points(&self, ready: Ready, axis: Option<Axis>) -> usize {
        let riding = axis.map(|axis| Self::first(ready, axis as usize));
        riding.filter(|step| self.has_pairs.contains(step)).unwrap_or(Self::first(ready, WHOLE))
    }

    fn add(&mut self, id: NodeId, op: Op) {
        let later = |a: Ready, b: Ready| std::array::from_fn(|kind| a[kind].max(b[kind]));
        let mut ready = op.operands().iter().map(|operand| self.ready[operand]).fold([0; 3], later);
        if let Op::Reduce(Reduce { reducer, domain, .. }, _) = op {
            let is_of_pairs = matches!(domain, Domain::Pairs { .. });
            let is_sum = matches!(reducer, Reducer::Sum | Reducer::ScatterAdd(_));
            let step = match is_of_pairs {
                true => Self::first(ready, domain.over().other() as usize),
                false => self.of_points(ready, is_sum.then_some(domain.over())),
            };
            self.has_pairs.extend(is_of_pairs.then_some(step));
            self.steps.insert(id, step);
            ready = [step + 1; 3];
            ready[step % KINDS.len()] -= usize::from(is_of_pairs || step % KINDS.len() == WHOLE);
        }
        self.ready.insert(id, ready);
    }
}

impl Stages {
    /// Also gives the graph and the roots of each stage.
    pub fn new(graph: &Graph, roots: &[Root]) -> (Self, Vec<(Graph, Vec<Root>)>) {
        let mut schedule = Schedule::default();
        for id in graph.needed(roots.iter().map(|root| root.node), |_| true) {
            schedule.add(id, graph.node(id).op);
        }
        let step_of = |(number, root): (usize, &Root)| {
            let ready = schedule.ready[&root.node];
            // Only the step that finds places in a list can turn them into indices.
            let own = schedule.steps.get(&root.node).filter(|_| graph.node(root.node).ty == Ty::Double);
            let step = match root.extent {
                Varies::PAIR => Schedule::first(ready, Axis::I as usize),
                extent => own.copied().unwrap_or(schedule.of_points(ready, extent.axis())),
            };
            (step, Target::Output(number), *root)
        };
        let mut wanted: Vec<(usize, Target, Root)> = roots.iter().enumerate().map(step_of).collect();
        let (mut kept, mut stages, mut programs) = (Vec::<NodeId>::new(), Vec::new(), Vec::new());
        // Later steps go first: they say which results the earlier ones must keep.
        while let Some(step) = wanted.iter().map(|wanted| wanted.0).max() {
            let own: Vec<_> = wanted.extract_if(.., |wanted| wanted.0 == step).collect();
            let temporary = |id| {
                let earlier = *schedule.steps.get(&id).filter(|&&own| own != step)?;
                Some(kept.iter().position(|&known| known == id).unwrap_or_else(|| {
                    let root = Root { node: id, extent: graph.node(id).varies };
                    wanted.push((earlier, Target::Temporary(kept.len()), root));
                    kept.push(id);
                    kept.len() - 1
                }))
            };
            let (stage, program) = stage(graph, KINDS[step % KINDS.len()], &own, temporary);
            stages.insert(0, stage);
            programs.insert(0, program);
        }
        let temporaries =
            kept.iter().map(|&id| (graph.node(id).varies, stored_dim(graph.node(id)))).collect();
        (Self { stages, temporaries }, programs)
    }
}

impl Stage {
    /// What an array of the job varies with in its program.
    pub fn in_program(&self, varies: Varies) -> Varies {
        turned(self.rows, varies)
    }

    /// A graph whose rows are gathered, and whose columns are all the points of the other axis. It keeps its own axes.
    pub fn of_some_rows(old: &Graph, roots: &[Root], rows: Axis) -> (Self, (Graph, Vec<Root>)) {
        let (graph, mut sources) = (Graph::default(), Vec::new());
        let order = old.needed(roots.iter().map(|root| root.node), |_| true);
        let inputs = order.into_iter().filter_map(|id| {
            let Op::Input(variable) = old.node(id).op else { return None };
            let source = variable.as_index().map_or(Source::Variable(variable), Source::Index);
            Some((id, input(&graph, &mut sources, source, old.node(id), old.node(id).varies)))
        });
        let inputs: FxHashMap<NodeId, Term<'_>> = inputs.collect();
        let copies =
            super::substitute(old, roots.iter().map(|root| root.node), &graph, |id| inputs.get(&id).copied());
        let roots = roots.iter().zip(copies).map(|(&root, copy)| Root { node: copy.id, ..root }).collect();
        (Self { rows: Some(rows), sources, targets: Vec::new(), ranks: true }, (graph, roots))
    }
}

fn turned(rows: Option<Axis>, varies: Varies) -> Varies {
    match (rows, varies.axis()) {
        (Some(rows), Some(axis)) if axis == rows => Varies::I,
        (Some(_), Some(_)) => Varies::PAIR,
        _ => varies,
    }
}

fn stored_dim(node: Node) -> usize {
    node.dim * if node.ty == Ty::Double { 2 } else { 1 }
}

fn input<'g>(
    graph: &'g Graph,
    sources: &mut Vec<(Source, Varies, usize)>,
    source: Source,
    node: Node,
    varies: Varies,
) -> Term<'g> {
    let in_job = if let Source::Place(_) = source { Varies::PAIR } else { node.varies };
    sources.push((source, in_job, stored_dim(node)));
    let input = graph.input(VarId(sources.len() - 1), stored_dim(node), varies);
    if node.ty == Ty::Double { input.index_of_limbs() } else { input }
}

/// `temporary` numbers a node that an earlier stage computes.
fn stage(
    old: &Graph,
    rows: Option<Axis>,
    wanted: &[(usize, Target, Root)],
    mut temporary: impl FnMut(NodeId) -> Option<usize>,
) -> (Stage, (Graph, Vec<Root>)) {
    let turned = |varies| turned(rows, varies);
    // The terms at the pairs that a support leaves out are 0.
    let node_of = |id| match old.node(id) {
        node @ Node { op: Op::Reduce(reduce, part), .. } if rows.is_some() => {
            let domain = match reduce.domain {
                Domain::Pairs { .. } => Domain::Pairs { over: Axis::J, support: None },
                _ => Domain::Points(Axis::I),
            };
            Node { op: Op::Reduce(Reduce { domain, ..reduce }, part), varies: domain.result(), ..node }
        }
        node => node,
    };
    let (mut needed, mut pending) =
        (FxHashMap::default(), Vec::from_iter(wanted.iter().map(|own| own.2.node)));
    while let Some(id) = pending.pop() {
        needed.entry(id).or_insert_with(|| {
            let kept = temporary(id);
            pending.extend(node_of(id).op.operands().into_iter().filter(|_| kept.is_none()));
            kept
        });
    }
    let mut order = Vec::from_iter(needed);
    order.sort_unstable();

    let (graph, mut sources, mut ranks) = (Graph::default(), Vec::new(), false);
    let mut copies: FxHashMap<NodeId, NodeId> = FxHashMap::default();
    for (id, kept) in order {
        let (node, original) = (node_of(id), old.node(id));
        let mut read = |source, varies| input(&graph, &mut sources, source, original, varies);
        let copied = || node.op.with_operands(|operand| copies[&operand]);
        let copy = match (kept, node.op) {
            (Some(number), _) => read(Source::Temporary(number), turned(original.varies)),
            (_, Op::Input(variable)) => match (variable.as_index(), rows) {
                (Some(axis), None) => graph.position(axis),
                (index, _) => {
                    read(index.map_or(Source::Variable(variable), Source::Index), turned(node.varies))
                }
            },
            (_, Op::Position(axis)) if rows == Some(axis) => read(Source::Place(axis), Varies::PAIR),
            (_, Op::Position(_)) => graph.position(Axis::J),
            (_, Op::Reduce(reduce, _)) => {
                ranks |= matches!(reduce.reducer, Reducer::TopK(_));
                graph.insert(Node { op: copied(), ..node })
            }
            (_, Op::Pick(list, places)) => graph.term(copies[&list]).pick(graph.term(copies[&places])),
            _ => {
                let mut op = copied();
                if let Op::Linear(map, _) | Op::Contract(map, ..) = &mut op {
                    *map = graph.intern(old.map(*map));
                }
                graph.combine(op, node.dim, node.ty)
            }
        };
        copies.insert(id, copy.id);
    }
    let (mut roots, mut targets) = (Vec::new(), Vec::new());
    for &(_, target, Root { node, extent }) in wanted {
        let copy = graph.term(copies[&node]);
        let is_split = copy.node().ty == Ty::Double && matches!(target, Target::Temporary(_));
        let copy = if is_split { copy.index_limbs() } else { copy };
        roots.push(Root { node: copy.id, extent: turned(extent) });
        targets.push((target, extent, copy.dim()));
    }
    (Stage { rows, sources, targets, ranks }, (graph, roots))
}
