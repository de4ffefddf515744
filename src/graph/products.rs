//! Finds the wide contractions that are matrix products of the rows by the columns.
//!
//! A dot product of a row and a column is one already. A squared distance becomes |x|² + |y|² - 2·x·y, which halves
//! its work, and lets tensor cores do it. That difference cancels where two points are much closer to each other
//! than to the origin. So the origin moves to the middle of the data, and pairs that are still too close are redone.

use super::bounds;
use super::rebuild::{Care, rebuild};
use super::{
    Axis, Binary, Compare, Domain, Fold, Graph, Guards, Map, NARROW, Node, Op, Part, Reduce, Root, Term,
    Varies,
};
use crate::float::{Dtype, Ty};

/// The error of an expanded distance is a few roundings of |x|² + |y|². It is kept if it is at least this share of
/// that sum, and so loses three bits at most.
const SMALLEST_SHARE: f64 = 0.125;
/// Components beyond this, and NaN, would move the centre away from all the other points.
const LARGEST_FOR_CENTRE: f64 = 1e30;
/// Veltkamp's constant for the 11 bits of TF32.
const TF32_SPLITTER: f64 = 8193.0;
/// Tensor cores take this many components at a time.
const TENSOR_STEP: usize = 8;

/// What computes the products.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Multiplier {
    /// It has so many lanes in step that one of them would nearly always need the exact term of a ranking.
    Interpreter,
    Registers,
    TensorCores,
}

/// Contractions that an ordering or a comparison depends on keep their exact values. For an ordering, a product rules
/// out most pairs beforehand.
pub fn find_products(
    graph: &Graph,
    roots: &[Root],
    multiplier: Multiplier,
    dtype: Dtype,
) -> (Graph, Vec<Root>) {
    let tensor_cores = multiplier == Multiplier::TensorCores;
    // A bound needs the centre first, which would take its fold out of a pass that others share.
    let screens = multiplier != Multiplier::Interpreter && has_one_fold_of_pairs(graph, roots);
    rebuild(graph, roots, |context, id, graph, node: Node| {
        if let Op::Reduce(reduce @ Reduce { fold: Fold::Least(_), .. }, part) = node.op {
            let is_exact = context.facts[&context.old.node(id).op.operands()[0]].care == Care::Exact;
            let enclose = |term| {
                let (a, b) = as_dot(term).filter(|(a, _)| screens && is_exact && a.dim() > NARROW)?;
                Metric::of(a, b).and_then(|(metric, x, y)| metric.enclose(x, y, tensor_cores, dtype))
            };
            let lower = bounds::lower(graph.term(reduce.value), &enclose)?;
            return Some(graph.reduce(Reduce { weight: Some(lower.id), ..reduce }, part));
        }
        let exact = graph.insert(node);
        let (a, b) = as_dot(exact).filter(|(a, _)| a.dim() > NARROW)?;
        if node.varies != Varies::PAIR || context.facts[&id].care == Care::Exact {
            return None;
        }
        let (estimate, spoiled) = match Metric::of(a, b) {
            Some((metric, x, y)) => metric.expand(x, y, tensor_cores),
            None if tensor_cores && row_and_column(a, b).is_some() => {
                // Splitting turns infinities, and the largest finite numbers, into NaN.
                let estimate = split_dot(a, b);
                (estimate, estimate.abs().compare(Compare::NotLess, f64::INFINITY))
            }
            None => return None,
        };
        Some(graph.combine(Op::Redo(spoiled.id, exact.id, estimate.id), 1, Ty::Real))
    })
}

fn has_one_fold_of_pairs(graph: &Graph, roots: &[Root]) -> bool {
    let nodes = graph.needed(roots.iter().map(|root| root.node), |_| true);
    let mut folds = nodes.into_iter().filter_map(|id| match graph.node(id).op {
        Op::Reduce(reduce @ Reduce { domain: Domain::Pairs { support: None, .. }, .. }, _) => Some(reduce),
        _ => None,
    });
    folds.next().is_some_and(|first| folds.all(|other| other == first))
}

fn as_dot(term: Term<'_>) -> Option<(Term<'_>, Term<'_>)> {
    let Op::Contract(map, Guards::NONE, a, b) = term.node().op else { return None };
    let (a, b) = (term.graph.term(a), term.graph.term(b));
    (term.dim() == 1 && a.dim() == b.dim() && term.graph.map(map).is(a.dim(), [0, 1, 1])).then_some((a, b))
}

fn row_and_column<'g>(a: Term<'g>, b: Term<'g>) -> Option<(Term<'g>, Term<'g>)> {
    match (a.varies(), b.varies()) {
        _ if a.dim() != b.dim() || a.unrepeated() != a || b.unrepeated() != b => None,
        (Varies::I, Varies::J) => Some((a, b)),
        (Varies::J, Varies::I) => Some((b, a)),
        _ => None,
    }
}

fn dot<'g>(a: Term<'g>, b: Term<'g>) -> Term<'g> {
    (a * b).sum()
}

/// Three products of 11-bit parts give the accuracy of single precision.
fn split_dot<'g>(a: Term<'g>, b: Term<'g>) -> Term<'g> {
    let [a, b] = [a, b].map(|vector| {
        let scaled = vector * TF32_SPLITTER;
        let high = scaled - (scaled - vector);
        let len = vector.dim().next_multiple_of(TENSOR_STEP);
        // Two high parts and then their low parts are what one thread loads.
        let placed = |part: Term<'g>, start| {
            part.spread(0, 1, len)
                .linear(Map::new([start, 0, 0], [(len / 2, [4, 2, 0]), (2, [1, 1, 0])]), 2 * len)
        };
        placed(high, 0) + placed(vector - high, 2)
    });
    a.graph.combine(Op::SplitDot(a.id, b.id), 1, Ty::Real)
}

/// The weights of a squared distance. They vary with the parameters alone.
#[derive(Clone, Copy)]
enum Metric<'g> {
    Euclidean,
    Diagonal(Term<'g>),
    Full(Term<'g>),
}

fn matrix_map(dim: usize, transposed: bool) -> Map {
    let (outer, inner) = if transposed { (1, dim as isize) } else { (dim as isize, 1) };
    Map::new([0; 3], [(dim, [1, outer, 0]), (dim, [0, inner, 1])])
}

fn apply<'g>(matrix: Term<'g>, vector: Term<'g>, transposed: bool) -> Term<'g> {
    matrix.contract(vector, Guards::NONE, matrix_map(vector.dim(), transposed), vector.dim())
}

impl<'g> Metric<'g> {
    /// If `a·b` is a weighted squared distance of a row from a column: the weights, the row and the column.
    fn of(a: Term<'g>, b: Term<'g>) -> Option<(Self, Term<'g>, Term<'g>)> {
        const MOST_FACTORS: usize = 16;
        let graph = a.graph;
        let (mut metric, mut differences, mut factors) = (Self::Euclidean, Vec::new(), vec![a, b]);
        for _ in 0..MOST_FACTORS {
            let Some(factor) = factors.pop() else { break };
            match (factor.node().op, metric) {
                (_, Self::Euclidean) if factor.varies() <= Varies::ONCE => metric = Self::Diagonal(factor),
                (_, Self::Diagonal(weights)) if factor.varies() <= Varies::ONCE => {
                    metric = Self::Diagonal(weights * factor)
                }
                (Op::Binary(Binary::Mul(Guards::NONE), x, y), _) => {
                    factors.extend([graph.term(x), graph.term(y)])
                }
                (Op::Contract(map, Guards::NONE, matrix, vector), Self::Euclidean)
                    if graph.node(matrix).varies <= Varies::ONCE
                        && graph.node(matrix).dim == a.dim() * a.dim()
                        && graph.map(map) == matrix_map(a.dim(), false) =>
                {
                    metric = Self::Full(graph.term(matrix));
                    factors.push(graph.term(vector));
                }
                (Op::Binary(Binary::Sub, x, y), _) if factor.dim() == a.dim() => differences.push((x, y)),
                _ => return None,
            }
        }
        let [first, second] = differences[..] else { return None };
        let (x, y) = row_and_column(graph.term(first.0), graph.term(first.1))?;
        (first == second && factors.is_empty()).then_some((metric, x, y))
    }

    /// The [`Self::norm`] of each centred point, and the product that the distance has besides.
    fn terms(self, x: Term<'g>, y: Term<'g>, tensor_cores: bool) -> ([(Term<'g>, Term<'g>); 2], Term<'g>) {
        let centre = centre_of(y);
        let (x, y) = (x - centre, y - centre);
        let norms = [self.norm(x), self.norm(y)];
        let row = match self {
            Self::Euclidean => -2.0 * x,
            Self::Diagonal(weights) => -2.0 * (weights * x),
            Self::Full(matrix) => -(apply(matrix, x, false) + apply(matrix, x, true)),
        };
        (norms, if tensor_cores { split_dot(row, y) } else { dot(row, y) })
    }

    /// Bounds on the distance as exact differences would compute it, or NaN.
    fn enclose(self, x: Term<'g>, y: Term<'g>, tensor_cores: bool, dtype: Dtype) -> Option<[Term<'g>; 2]> {
        if let Self::Full(_) = self {
            return None;
        }
        // A sum of components is at most this many additions deep. Each costs the norms and the product one rounding
        // of the sizes, the exact distance two, and tensor cores, which truncate three products, five more.
        let depth = x.dim().min(256 + x.dim() / 64) as f64;
        let roundings = (depth + 16.0) * if tensor_cores { 9.0 } else { 4.0 };
        let share = roundings * dtype.pick(f32::EPSILON.into(), f64::EPSILON) / 2.0;
        // Nothing overflows below this size, and underflows lose less than its reciprocal for each component.
        let largest: f64 = dtype.pick(1e30, 1e290);
        let ([row, column], product) = self.terms(x, y, tensor_cores);
        let [row, column] = [row, column].map(|(norm, size)| {
            let slack = size.less(largest).select(size * share + x.dim() as f64 / largest, f64::NAN);
            [norm - slack, norm + slack]
        });
        Some([0, 1].map(|side| (row[side] + column[side]) + product))
    }

    /// The estimate of the distance, and the mask of the pairs where it cannot be trusted.
    fn expand(self, x: Term<'g>, y: Term<'g>, tensor_cores: bool) -> (Term<'g>, Term<'g>) {
        let ([(row_norm, row_size), (column_norm, column_size)], product) = self.terms(x, y, tensor_cores);
        let estimate = (row_norm + column_norm) + product;
        let floor = (row_size + column_size) * SMALLEST_SHARE;
        (
            estimate,
            floor.compare(
                Compare::NotLess,
                if let Self::Euclidean = self { estimate } else { estimate.abs() },
            ),
        )
    }

    /// A point's squared norm, and the size that the roundings in it go by.
    fn norm(self, x: Term<'g>) -> (Term<'g>, Term<'g>) {
        match self {
            Self::Euclidean => (dot(x, x), dot(x, x)),
            Self::Diagonal(weights) => (dot(weights * x, x), dot((weights * x).abs(), x.abs())),
            Self::Full(matrix) => {
                let image = apply(matrix, x, false);
                // The roundings of the matrix product have mixed signs, and grow as the root of their number.
                let rounded = apply(matrix.abs(), x.abs(), false) * (x.dim() as f64).sqrt().recip();
                (dot(image, x), dot(image.abs() + rounded, x.abs()))
            }
        }
    }
}

/// The mean of a few columns. A poor centre costs time, never accuracy.
fn centre_of(y: Term<'_>) -> Term<'_> {
    let sum = |value: Term<'_>| {
        y.graph.reduce(
            Reduce { fold: Fold::Sum, domain: Domain::Sample(Axis::J), value: value.id, weight: None },
            Part::Values,
        )
    };
    sum(y.abs().less(LARGEST_FOR_CENTRE).select(y, 0.0)) / sum(y.graph.constant(1.0))
}
