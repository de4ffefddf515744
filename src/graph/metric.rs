//! Wide squared distances as matrix products: |x|² + |y|² - 2·x·y.
//!
//! That difference cancels where two points are much closer to each other than to the origin. So the origin moves to
//! the middle of the data, and each expansion says how far it can be trusted.

use super::dots::{self, Shorts, plain, row_and_column};
use super::{Axis, Binary, Compare, Domain, Dot, Fold, Guards, Map, Op, Part, Reduce, Term, Varies};
use crate::float::Dtype;

/// The error of an expanded distance is a few roundings of |x|² + |y|². It is kept if it is at least this share of
/// that sum, and so loses three bits at most.
const SMALLEST_SHARE: f64 = 0.125;
/// Components beyond this, and NaN, would move the centre away from all the other points.
const LARGEST_FOR_CENTRE: f64 = 1e30;

/// Nothing overflows below this squared norm, and underflows lose less than its reciprocal for each component.
fn largest_size(dtype: Dtype) -> f64 {
    dtype.pick(1e30, 1e290)
}

/// The most that the roundings in one sum of components come to, as a share of the sum of their sizes.
pub fn summing_error(dim: usize, dtype: Dtype) -> f64 {
    let depth = dim.min(256 + dim / 64) as f64;
    (depth + 16.0) * dtype.pick(f32::EPSILON.into(), f64::EPSILON) / 2.0
}

/// The root of a squared norm, with room for underflow. NaN if products with the point could overflow.
pub fn safe_length(size: Term<'_>, dim: usize, dtype: Dtype) -> Term<'_> {
    let largest = largest_size(dtype);
    size.less(largest).select(size + dim as f64 / largest, f64::NAN).sqrt()
}

/// The weights of a squared distance. They vary with the parameters alone.
#[derive(Clone, Copy)]
enum Metric<'g> {
    Euclidean,
    Diagonal(Term<'g>),
    Full(Term<'g>),
}

/// The squared distance of a row from a column, both centred.
#[derive(Clone, Copy)]
pub struct Distance<'g> {
    metric: Metric<'g>,
    points: [Term<'g>; 2],
}

fn matrix_map(dim: usize, transposed: bool) -> Map {
    let (outer, inner) = if transposed { (1, dim as isize) } else { (dim as isize, 1) };
    Map::new([0; 3], [(dim, [1, outer, 0]), (dim, [0, inner, 1])])
}

fn apply<'g>(matrix: Term<'g>, vector: Term<'g>, transposed: bool) -> Term<'g> {
    matrix.contract(vector, Guards::NONE, matrix_map(vector.dim(), transposed), vector.dim())
}

impl<'g> Distance<'g> {
    /// The distance that `a·b` is, if it is one.
    pub fn of(a: Term<'g>, b: Term<'g>) -> Option<Self> {
        const MOST_FACTORS: usize = 16;
        let graph = a.graph;
        let (mut metric, mut differences, mut factors) = (Metric::Euclidean, Vec::new(), vec![a, b]);
        for _ in 0..MOST_FACTORS {
            let Some(factor) = factors.pop() else { break };
            match (factor.node().op, metric) {
                (_, Metric::Euclidean) if factor.varies() <= Varies::ONCE => {
                    metric = Metric::Diagonal(factor)
                }
                (_, Metric::Diagonal(weights)) if factor.varies() <= Varies::ONCE => {
                    metric = Metric::Diagonal(weights * factor)
                }
                (Op::Binary(Binary::Mul(Guards::NONE), x, y), _) => {
                    factors.extend([graph.term(x), graph.term(y)])
                }
                (Op::Contract(map, Guards::NONE, matrix, vector), Metric::Euclidean)
                    if graph.node(matrix).varies <= Varies::ONCE
                        && graph.node(matrix).dim == a.dim() * a.dim()
                        && graph.map(map) == matrix_map(a.dim(), false) =>
                {
                    metric = Metric::Full(graph.term(matrix));
                    factors.push(graph.term(vector));
                }
                (Op::Binary(Binary::Sub, x, y), _) if factor.dim() == a.dim() => differences.push((x, y)),
                _ => return None,
            }
        }
        let [first, second] = differences[..] else { return None };
        let (x, y) = row_and_column(graph.term(first.0), graph.term(first.1))?;
        (first == second && factors.is_empty()).then(|| {
            let centre = centre_of(y);
            Self { metric, points: [x - centre, y - centre] }
        })
    }

    /// Each point's squared norm, and the sizes that the roundings in them go by.
    fn norms(self) -> [[Term<'g>; 2]; 2] {
        let [row, column] = self.points.map(|x| match self.metric {
            Metric::Euclidean => [plain(x, x); 2],
            Metric::Diagonal(weights) => [plain(weights * x, x), plain((weights * x).abs(), x.abs())],
            Metric::Full(matrix) => {
                let image = apply(matrix, x, false);
                // The roundings of the matrix product have mixed signs, and grow as the root of their number.
                let rounded = apply(matrix.abs(), x.abs(), false) * (x.dim() as f64).sqrt().recip();
                [plain(image, x), plain(image.abs() + rounded, x.abs())]
            }
        });
        [0, 1].map(|part| [row[part], column[part]])
    }

    /// What the distance has besides the norms.
    fn product(self, dot: Option<Dot>) -> Term<'g> {
        let [x, y] = self.points;
        let row = match self.metric {
            Metric::Euclidean => -2.0 * x,
            Metric::Diagonal(weights) => -2.0 * (weights * x),
            Metric::Full(matrix) => -(apply(matrix, x, false) + apply(matrix, x, true)),
        };
        if dot == Some(Dot::Split) { dots::split(row, y) } else { plain(row, y) }
    }

    /// Two vectors whose product is half of [`Self::product`], and whose squared norms are the sizes.
    fn balanced(self) -> Option<[Term<'g>; 2]> {
        let [x, y] = self.points;
        match self.metric {
            Metric::Euclidean => Some([-x, y]),
            Metric::Diagonal(weights) => {
                let root = weights.abs().sqrt();
                Some([weights.less(0.0).select(root, -root) * x, root * y])
            }
            Metric::Full(_) => None,
        }
    }

    /// Bounds on the distance as exact differences would compute it, or NaN.
    pub fn enclose(self, dot: Option<Dot>, dtype: Dtype) -> Option<[Term<'g>; 2]> {
        let ([a, b], [norms, sizes]) = (self.balanced()?, self.norms());
        let (dim, largest) = (a.dim(), largest_size(dtype));
        // The norms and the product cost one such error each, and the exact distance two. Tensor cores, which
        // truncate three products, cost five more.
        let summed = summing_error(dim, dtype) * if dot == Some(Dot::Split) { 9.0 } else { 4.0 };
        let round = |(point, size)| Shorts::new(point, safe_length(size, dim, dtype), dtype);
        let shorts = (dot == Some(Dot::Shorts)).then(|| [(a, sizes[0]), (b, sizes[1])].map(round));
        let share = summed + shorts.map_or(0.0, |_| Shorts::error(dim));
        let add_product = |norms: Term<'g>| match shorts {
            Some([a, b]) => (a.dot(b) * (2.0 * a.unit)).mul_add(b.unit, norms),
            None => norms + self.product(dot),
        };
        let [row, column] =
            sizes.map(|size| size.less(largest).select(size * share + dim as f64 / largest, f64::NAN));
        Some(
            [(norms[0] - row) + (norms[1] - column), (norms[0] + row) + (norms[1] + column)].map(add_product),
        )
    }

    /// The estimate of the distance, and the mask of the pairs where it cannot be trusted.
    pub fn expand(self, dot: Option<Dot>, dtype: Dtype) -> (Term<'g>, Term<'g>) {
        let [norms, sizes] = self.norms();
        let (estimate, floor) = match self.balanced().filter(|_| dot == Some(Dot::Crossed)) {
            Some([a, b]) => {
                let (product, excess) = dots::crossed(a, b);
                let [row, column] = [0, 1].map(|point| norms[point] - 2.0 * excess[point]);
                // These sums can overflow before the distance does.
                let fits = |size: Term<'g>| size.less(dtype.max_finite() / 16.0);
                let floors = sizes.map(|size| fits(size).select(size * SMALLEST_SHARE, f64::INFINITY));
                (product.mul_add(product.graph.constant(2.0), row + column), floors[0] + floors[1])
            }
            None => ((norms[0] + norms[1]) + self.product(dot), (sizes[0] + sizes[1]) * SMALLEST_SHARE),
        };
        let size = if let Metric::Euclidean = self.metric { estimate } else { estimate.abs() };
        (estimate, floor.compare(Compare::NotLess, size))
    }
}

/// The mean of a few columns. A poor centre costs time, never accuracy.
pub fn centre_of(y: Term<'_>) -> Term<'_> {
    let sum = |value: Term<'_>| {
        y.graph.reduce(
            Reduce { fold: Fold::Sum, domain: Domain::Sample(Axis::J), value: value.id, weight: None },
            Part::Values,
        )
    };
    sum(y.abs().less(LARGEST_FOR_CENTRE).select(y, 0.0)) / sum(y.graph.constant(1.0))
}
