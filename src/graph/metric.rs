//! Wide squared distances as matrix products: |x|² + |y|² - 2·x·y.
//!
//! That difference cancels where two points are much closer to each other than to the origin. So the origin moves to
//! the middle of the data, and each expansion says how far it can be trusted.

use super::dots::{self, Shorts, largest_size, plain};
use super::factors::{Factors, Weights, apply};
use super::{Axis, Binary, Compare, Domain, Dot, Fold, Op, Part, Reduce, Term, Varies};
use crate::float::Dtype;

/// The error of an expanded distance is a few roundings of |x|² + |y|². It is kept if, with its slack, it is at
/// least this share of that sum, and so loses three bits at most.
const SMALLEST_SHARE: f64 = 0.125;
/// Components beyond this, and NaN, would move the centre away from all the other points.
const LARGEST_FOR_CENTRE: f64 = 1e30;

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

/// The least estimate that can be trusted, for a sum of squared norms.
fn floor<'g>(size: Term<'g>, slack: Option<Term<'g>>) -> Term<'g> {
    match slack {
        Some(slack) => size.mul_add(size.graph.constant(SMALLEST_SHARE), -slack),
        None => size * SMALLEST_SHARE,
    }
}

/// The squared distance of a row from a column, both centred.
#[derive(Clone, Copy)]
pub struct Distance<'g> {
    weights: Weights<'g>,
    points: [Term<'g>; 2],
}

/// The centred row and column, if just two of the vectors vary with the pair, and both are their difference.
fn centred_points<'g>(factors: &Factors<'g>) -> Option<[Term<'g>; 2]> {
    let of_pair = Vec::from_iter(factors.vectors.iter().filter(|vector| vector.varies() == Varies::PAIR));
    let [difference, other] = of_pair[..] else { return None };
    let term = |id| difference.graph.term(id);
    let (a, b) = match difference.node().op {
        Op::Binary(Binary::Sub, a, b) => (term(a), term(b)),
        Op::Binary(Binary::Add, a, b) => (term(a), -term(b)),
        _ => return None,
    };
    let (x, y) = match (a.varies(), b.varies()) {
        (Varies::I, Varies::J) => (a, b),
        (Varies::J, Varies::I) => (b, a),
        _ => return None,
    };
    (difference == other && [x, y].iter().all(|point| point.unrepeated().dim() == factors.dim))
        .then(|| [x, y].map(|point| point - centre_of(y)))
}

/// As [`Distance::expand`], where each point of one side has weights of its own, as in a mixture of Gaussians. The
/// other point's norm is then a second product.
pub fn expand_local<'g>(
    factors: &Factors<'g>,
    dot: Option<Dot>,
    slack: Option<Term<'g>>,
    dtype: Dtype,
) -> Option<(Term<'g>, Term<'g>)> {
    let [x, y] = centred_points(factors)?;
    let (weights, own, other) = match (factors.side(Varies::I), factors.side(Varies::J)) {
        (Some(weights), None) => (factors.weigh(weights)?, x, y),
        (None, Some(weights)) => (factors.weigh(weights)?, y, x),
        _ => return None,
    };
    let (own_norm, other_norm) = (plain(weights * own, own), dots::product(dot, weights, other.square()));
    // With a negative weight the norms would not show the sizes of their terms. The addend covers underflow.
    let size =
        weights.smallest().less(0.0).select(f64::INFINITY, own_norm + weights.sum() / largest_size(dtype));
    let estimate = (own_norm + other_norm) + dots::product(dot, -2.0 * (weights * own), other);
    Some((estimate, floor(size + other_norm, slack).compare(Compare::NotLess, estimate)))
}

impl<'g> Distance<'g> {
    /// The distance that a sum is but for its scales, if it is one.
    pub fn of(factors: &Factors<'g>) -> Option<Self> {
        let points = centred_points(factors).filter(|_| factors.vectors.len() == 2)?;
        Some(Self { weights: factors.weights, points })
    }

    /// Each point's squared norm, and the sizes that the roundings in them go by.
    fn norms(self) -> [[Term<'g>; 2]; 2] {
        let [row, column] = self.points.map(|x| match self.weights {
            Weights::None => [plain(x, x); 2],
            Weights::Diagonal(weights) => [plain(weights * x, x), plain((weights * x).abs(), x.abs())],
            Weights::Full(matrix) => {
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
        let row = match self.weights {
            Weights::None => -2.0 * x,
            Weights::Diagonal(weights) => -2.0 * (weights * x),
            Weights::Full(matrix) => -(apply(matrix, x, false) + apply(matrix, x, true)),
        };
        dots::product(dot, row, y)
    }

    /// Two vectors whose product is half of [`Self::product`], and whose squared norms are the sizes.
    fn balanced(self) -> Option<[Term<'g>; 2]> {
        let [x, y] = self.points;
        match self.weights {
            Weights::None => Some([-x, y]),
            Weights::Diagonal(weights) => {
                let root = weights.abs().sqrt();
                Some([weights.less(0.0).select(root, -root) * x, root * y])
            }
            Weights::Full(_) => None,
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
    pub fn expand(self, dot: Option<Dot>, slack: Option<Term<'g>>, dtype: Dtype) -> (Term<'g>, Term<'g>) {
        let [norms, sizes] = self.norms();
        let (estimate, floor) = match self.balanced().filter(|_| dot == Some(Dot::Crossed)) {
            Some([a, b]) => {
                let (product, excess) = dots::crossed(a, b);
                let [row, column] = [0, 1].map(|point| norms[point] - 2.0 * excess[point]);
                // These sums can overflow before the distance does.
                let fits = |size: Term<'g>| size.less(dtype.max_finite() / 16.0);
                let side = usize::from(slack.is_some_and(|slack| slack.varies() == Varies::J));
                let floors = [0, 1].map(|point| {
                    fits(sizes[point])
                        .select(floor(sizes[point], slack.filter(|_| point == side)), f64::INFINITY)
                });
                (product.mul_add(product.graph.constant(2.0), row + column), floors[0] + floors[1])
            }
            None => ((norms[0] + norms[1]) + self.product(dot), floor(sizes[0] + sizes[1], slack)),
        };
        let size = if let Weights::None = self.weights { estimate } else { estimate.abs() };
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
