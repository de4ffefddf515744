//! Takes a reduction apart for the far field: into *stages* of sums over the pairs, each with its terms in the form
//! Σ row factor × K(x, y) × column weight, where only x and y need interpolating.
//!
//! The parts are programs of their own, which the usual passes compile. Those of single points, and the last, read *arrays*:
//! the variables, and then the results of the stages. Those of pairs read a stage's *features*, and reduce over j.

mod coordinates;
mod programs;
mod terms;

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use self::coordinates::Coordinates;
use self::programs::Programs;
use self::terms::Expansion;
use super::graph::{Domain, Graph, NodeId, Op, Part, Reduce, Reducer, Root, Term, Varies};
use super::interval::KernelTape;
use crate::base::{Axis, Dtype};

pub const MOST_AXES: usize = 4;

/// Why interpolation cannot help, for a person.
pub type Obstacle = String;

/// A graph that is ready to be lowered.
pub type Program = (Graph, Vec<Root>);

pub struct Stages {
    /// Each needs only the results of those before it.
    pub stages: Vec<Stage>,
    /// The index and the dimension of each result.
    pub results: Vec<(Axis, usize)>,
    /// The program that makes the outputs.
    pub last: usize,
    /// The indices and the dimension of each output, if a sum goes into another reducer, which may amplify its error.
    pub nested: Vec<(Varies, usize)>,
}

pub struct Stage {
    pub rows: Axis,
    pub features: Vec<Feature>,
    pub sums: Vec<Sum>,
    /// Its part of the results.
    pub results: Range<usize>,
    /// The program that computes those. `check` does too, and then Σ|F| for each sum that has no shift.
    pub exact: usize,
    pub check: usize,
    pub needs_results: bool,
    /// Whether its errors go on into another reducer or a quotient.
    pub feeds_others: bool,
    /// Whether a feature is `I()` or `J()` as a float.
    pub counts_points: bool,
    pub separation: Result<Separation, Obstacle>,
}

/// A value of the rows (as `Varies::I`), of the columns (as `Varies::J`) or of the parameters, which the pairs need.
pub struct Feature {
    pub varies: Varies,
    pub dim: usize,
    pub source: Source,
}

pub enum Source {
    /// The program that computes it, and the array that holds it already, if one does.
    Program(usize, Option<usize>),
    /// A number that only the row and the column of one index share.
    Label,
}

pub struct Sum {
    pub dim: usize,
    /// Its place among the stage's results.
    pub result: usize,
    /// Whether it is to be multiplied by the exponential of the next result.
    pub has_shift: bool,
    /// The sum that it is divided by, in a softmax.
    pub divisor: Option<usize>,
}

/// A feature, and one of its components.
pub type Component = (usize, usize);

/// The product of some components of one side, and of the exponentials of others.
#[derive(Clone, Debug, Default)]
pub struct Monomial {
    pub factors: Vec<Component>,
    pub exponents: Vec<Component>,
}

/// A *channel* is the sum of one kernel times one weight.
#[derive(Clone, Copy, Debug)]
pub struct Channel {
    pub kernel: usize,
    pub weight: usize,
}

pub struct Separation {
    /// For the rows and the columns.
    pub coordinates: [Vec<Component>; 2],
    /// The features that a mask on the diagonal compares.
    pub labels: Option<[usize; 2]>,
    pub params: Vec<usize>,
    pub factors: Vec<Monomial>,
    pub weights: Vec<Monomial>,
    pub channels: Vec<Channel>,
    /// For each component of each sum, the factor and the channel of each term.
    pub terms: Vec<Vec<Vec<[usize; 2]>>>,
    /// It reads the coordinates and the label of each side, then the weights followed by their sizes, then the parameters.
    /// It writes the channels, and then the same for |K| times the sizes.
    pub blocks: usize,
    tapes: [KernelTape; 2],
}

impl Separation {
    /// The kernels, with the variables of `blocks`.
    pub fn tape(&self, dtype: Dtype) -> &KernelTape {
        &self.tapes[dtype.pick(0, 1)]
    }

    pub fn kernels(&self) -> usize {
        self.tapes[0].outputs.len()
    }

    /// The values that `blocks` writes for a row, or the weights that it reads for a column, with their sizes.
    pub fn values(&self, side: usize) -> usize {
        2 * [self.channels.len(), self.weights.len()][side]
    }

    /// The components of one side's array of coordinates.
    pub fn width(&self, side: usize) -> usize {
        (self.coordinates[side].len() + usize::from(self.labels.is_some())).max(1)
    }
}

/// A reducer over the pairs, with the parts of it that are results.
struct PairReducer {
    reduce: Reduce,
    parts: &'static [Part],
}

impl PairReducer {
    fn new(reduce: Reduce, graph: &Graph) -> Result<Self, Obstacle> {
        let is_scaled_alike = graph.reduce(reduce, Part::Values).dim() == graph.node(reduce.value).dim;
        let parts: &[Part] = match reduce.reducer {
            _ if reduce.domain.support().is_some() => &[],
            Reducer::Sum => &[Part::Values],
            Reducer::ShiftedExp if is_scaled_alike => &[Part::Values, Part::Shift],
            Reducer::SoftMax => &[Part::Values, Part::Total, Part::Shift],
            _ => &[],
        };
        if parts.is_empty() {
            Err("only sums, log-sums and softmaxes are interpolated".into())
        } else {
            Ok(Self { reduce, parts })
        }
    }

    /// The terms of each of its sums.
    fn terms<'g>(&self, graph: &'g Graph) -> Vec<Term<'g>> {
        let value = graph.term(self.reduce.value);
        let weighted =
            || self.reduce.weight.map_or(value.exp(), |weight| graph.term(weight).guarding(value.exp()));
        match self.reduce.reducer {
            Reducer::Sum => vec![value],
            Reducer::SoftMax => vec![weighted(), value.exp()],
            _ => vec![weighted()],
        }
    }

    fn operands(&self) -> impl Iterator<Item = NodeId> {
        [self.reduce.value].into_iter().chain(self.reduce.weight)
    }
}

fn as_pair_reducer(op: Op) -> Option<Reduce> {
    if let Op::Reduce(reduce @ Reduce { domain: Domain::Pairs { .. }, .. }, _) = op {
        Some(reduce)
    } else {
        None
    }
}

/// Takes an elaborated graph of this many variables. Also returns the programs.
pub fn separate(graph: &Graph, roots: &[Root], variables: usize) -> Result<(Stages, Vec<Program>), Obstacle> {
    let nodes = graph.needed(roots.iter().map(|root| root.node), |_| true);
    if roots.iter().any(|root| root.extent == Varies::PAIR) {
        return Err("an output has a value for each pair".into());
    }
    // By how many reducers come before them, and by their rows.
    let mut groups: Vec<((usize, Axis), Vec<PairReducer>)> = Vec::new();
    let (mut depths, mut seen) = (FxHashMap::<NodeId, usize>::default(), FxHashSet::default());
    for &id in &nodes {
        let node = graph.node(id);
        if matches!(node.op, Op::Input(_)) && node.varies == Varies::PAIR {
            return Err("a variable has a value for each pair".into());
        }
        if matches!(node.op, Op::Pick(..)) {
            return Err("it looks values up in a table".into());
        }
        let depth = node.op.operands().iter().map(|operand| depths[operand]).max().unwrap_or(0);
        depths.insert(id, depth + usize::from(as_pair_reducer(node.op).is_some()));
        if let Some(reduce) = as_pair_reducer(node.op).filter(|&reduce| seen.insert(reduce)) {
            let (key, reducer) = ((depth, reduce.domain.over().other()), PairReducer::new(reduce, graph)?);
            match groups.iter_mut().find(|group| group.0 == key) {
                Some(group) => group.1.push(reducer),
                None => groups.push((key, vec![reducer])),
            }
        }
    }
    groups.sort_by_key(|group| group.0.0);

    let reduced = nodes.iter().map(|&id| graph.node(id).op).filter(|op| matches!(op, Op::Reduce(..)));
    let fed = graph.needed(reduced.flat_map(Op::operands), |_| true);
    let fed: FxHashSet<Reduce> =
        fed.into_iter().filter_map(|id| as_pair_reducer(graph.node(id).op)).collect();
    let (mut programs, mut results, mut stages) = (Programs::new(graph), Vec::new(), Vec::new());
    for ((depth, rows), reducers) in groups {
        let first = results.len();
        for PairReducer { reduce, parts } in &reducers {
            for result in parts.iter().map(|&part| graph.reduce(*reduce, part)) {
                programs.arrays.insert(result.id, variables + results.len());
                results.push((rows, result.dim()));
            }
        }
        let mut features = programs.features(rows, reducers.iter().flat_map(PairReducer::operands).collect());
        let [exact, check] = [false, true].map(|has_sizes| programs.exact(&features, &reducers, has_sizes));
        let terms: Vec<Term<'_>> = reducers.iter().flat_map(|reducer| reducer.terms(graph)).collect();
        let separation = Coordinates::find(graph, &terms, &features.diagonal, rows)
            .and_then(|coordinates| Ok((Expansion::new(graph, &terms, &coordinates, rows)?, coordinates)))
            .and_then(|(expansion, coordinates)| programs.separation(&mut features, &coordinates, expansion));
        stages.push(Stage {
            rows,
            sums: sums(graph, &reducers),
            results: first..results.len(),
            exact,
            check,
            needs_results: depth > 0,
            feeds_others: reducers.iter().any(|own| own.parts.len() > 1 || fed.contains(&own.reduce)),
            counts_points: features.counts_points,
            features: features.list,
            separation,
        });
    }
    if stages.is_empty() {
        return Err("nothing is summed over the pairs".into());
    }
    let last = programs.of_points(roots);
    let nested = roots
        .iter()
        .filter(|_| !fed.is_empty())
        .map(|root| (root.extent, graph.node(root.node).dim))
        .collect();
    Ok((Stages { stages, results, last, nested }, programs.list))
}

fn sums(graph: &Graph, reducers: &[PairReducer]) -> Vec<Sum> {
    let mut sums = Vec::new();
    let parts = reducers.iter().flat_map(|own| own.parts.iter().map(|&part| (own.reduce, part)));
    for (result, (reduce, part)) in parts.enumerate().filter(|(_, (_, part))| *part != Part::Shift) {
        let divisor = (reduce.reducer == Reducer::SoftMax && part == Part::Values).then_some(sums.len() + 1);
        let has_shift = reduce.reducer != Reducer::Sum && divisor.is_none();
        sums.push(Sum { dim: graph.reduce(reduce, part).dim(), result, has_shift, divisor });
    }
    sums
}
