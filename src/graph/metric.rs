//! Wide squared distances as matrix products: |x|² + |y|² - 2·x·y.
//!
//! That difference cancels where two points are much closer to each other than to the origin. So the origin moves to
//! the middle of the data, and each expansion says how far it can be trusted.

use super::difference::{Difference, Mapping};
use super::dots::{self, Shorts, largest_size, plain};
use super::factors::{Factors, Weights, apply};
use super::{Axis, Compare, Domain, Dot, Fold, NARROW, Part, Reduce, Term, Varies};
use crate::float::Dtype;

/// The error of an expanded distance is a few roundings of |x|² + |y|². It is kept if, with its slack, it is at
/// least this share of that sum, and so loses three bits at most.
const SMALLEST_SHARE: f64 = 0.125;
/// These bring the roundings of other forms to that scale. They were measured on whitened images and on Gaussian clouds.
/// Those of a map reach a distance through its root.
const SHARE_OF_REACH: f64 = 1.0 / 256.0;
/// So do those of the points, if the distance is taken from their differences.
const SHARE_IN_DIFFERENCES: f64 = 1.0 / 4.0;
/// The terms of a quadratic form that cancel have small partial sums.
const SHARE_OF_MIXED_TERMS: f64 = 1.0 / 8.0;
/// A narrow distance is expanded only to spare each pair a matrix of at least this many entries.
const SMALLEST_MATRIX: usize = 16;
/// Points of so few components are often close, and their differences cost little more than their product.
const MOST_SUBTRACTED: usize = 10;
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
    mapping: Option<Mapping<'g>>,
}

/// The difference of a row and a column, if just two of the vectors vary with the pair, and both are that.
fn squared_difference<'g>(factors: &Factors<'g>) -> Option<Difference<'g>> {
    let of_pair = Vec::from_iter(factors.vectors.iter().filter(|vector| vector.varies() == Varies::PAIR));
    let [&vector, &other] = of_pair[..] else { return None };
    (vector == other).then(|| Difference::of(vector, factors.dtype))?
}

fn diagonal(matrix: Term<'_>, dim: usize) -> Term<'_> {
    matrix.strided(0, dim, dim as isize + 1)
}

/// Weights w for which Σ w·x² is at least |x|·|A|·|x|, whatever the units of the components are.
fn dominating(matrix: Term<'_>, dim: usize, dtype: Dtype) -> Term<'_> {
    let diagonal = diagonal(matrix, dim).abs();
    let units = diagonal.equals(0.0).select(1.0, diagonal.sqrt());
    let [rows, columns] = [false, true].map(|transposed| apply(matrix.abs(), 1.0 / units, transposed));
    // The addend covers underflow.
    (rows + columns) * units * 0.5 + 1.0 / largest_size(dtype)
}

/// As [`Distance::expand`], where each point of one side has weights of its own, as in a mixture of Gaussians. The
/// other point's norm is then a second product.
pub fn expand_local<'g>(
    factors: &Factors<'g>,
    dot: Option<Dot>,
    slack: Option<Term<'g>>,
    dtype: Dtype,
) -> Option<(Term<'g>, Term<'g>)> {
    let is_plain = |difference: &Difference<'g>| difference.mapping.is_none() && factors.dim > NARROW;
    let [x, y] = squared_difference(factors).filter(is_plain)?.points;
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
    /// The distance that a sum is but for its scales, if it is one that is worth expanding.
    pub fn of(factors: &Factors<'g>) -> Option<Self> {
        let Difference { points, mapping } =
            squared_difference(factors).filter(|_| factors.vectors.len() == 2)?;
        let work = match (factors.weights, mapping) {
            (Weights::Full(_), Some(_)) => return None,
            (Weights::Full(matrix), None) => matrix.dim(),
            (_, mapping) => mapping.map_or(0, |mapping| mapping.work),
        };
        (factors.dim > NARROW || work >= SMALLEST_MATRIX).then_some(Self {
            weights: factors.weights,
            points,
            mapping,
        })
    }

    fn is_narrow(self) -> bool {
        self.points[0].dim() <= NARROW
    }

    /// For each point, the terms of the squared norm of its reach.
    fn squared_reach(self, mapping: Mapping<'g>) -> [Term<'g>; 2] {
        mapping.reach.map(|reach| match self.weights {
            Weights::Diagonal(weights) => weights.abs() * reach * reach,
            _ => reach.square(),
        })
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
                // A negative diagonal lets whole runs of terms cancel others.
                let is_indefinite = diagonal(matrix, x.dim()).smallest().less(0.0);
                let (norm, terms) = (plain(image, x), plain(image.abs() + rounded, x.abs()));
                let size = terms * is_indefinite.select(1.0, SHARE_OF_MIXED_TERMS);
                [norm, size.less(norm.abs()).select(norm.abs(), size)]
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

    /// For each point, how far the roundings of the maps can move the distance.
    fn margins_of_maps(self, sizes: [Term<'g>; 2]) -> [Term<'g>; 2] {
        let Some(mapping) = self.mapping else { return [sizes[0].graph.constant(0.0); 2] };
        // A vector v that is off by e moves its square by t·v² + (1 + 1/t)·e² at most, for any t. Both the exact
        // vector and the points are off.
        let (t, reach) = (mapping.error.sqrt() / 8.0, self.squared_reach(mapping));
        let share = 8.0 * mapping.error.powi(2) * (1.0 + 1.0 / t);
        [0, 1].map(|point| sizes[point] * (2.0 * t) + reach[point].sum() * share)
    }

    /// Bounds on the distance as exact differences would compute it, or NaN.
    pub fn enclose(self, dot: Option<Dot>, dtype: Dtype) -> [Term<'g>; 2] {
        let ([norms, sizes], dim, largest) = (self.norms(), self.points[0].dim(), largest_size(dtype));
        let dot = dot.filter(|_| !self.is_narrow());
        let sizes = match self.weights {
            // Two sums follow each other.
            Weights::Full(matrix) => self.points.map(|x| plain(2.0 * dominating(matrix, dim, dtype) * x, x)),
            _ => sizes,
        };
        // The norms and the product cost one such error each, and the exact distance two. Tensor cores, which
        // truncate three products, cost five more.
        let summed = summing_error(dim, dtype) * if dot == Some(Dot::Split) { 9.0 } else { 4.0 };
        let round = |(point, size)| Shorts::new(point, safe_length(size, dim, dtype), dtype);
        let balanced = self.balanced().filter(|_| dot == Some(Dot::Shorts));
        let shorts = balanced.map(|[a, b]| [(a, sizes[0]), (b, sizes[1])].map(round));
        let share = summed + shorts.map_or(0.0, |_| Shorts::error(dim));
        let add_product = |norms: Term<'g>| match shorts {
            Some([a, b]) => (a.dot(b) * (2.0 * a.unit)).mul_add(b.unit, norms),
            None => norms + self.product(dot),
        };
        let margins = self.margins_of_maps(sizes);
        let [row, column] = [0, 1].map(|point| {
            let margin = sizes[point] * share + dim as f64 / largest + margins[point];
            sizes[point].less(largest).select(margin, f64::NAN)
        });
        [(norms[0] - row) + (norms[1] - column), (norms[0] + row) + (norms[1] + column)].map(add_product)
    }

    /// The estimate of the distance, and the mask of the pairs where it cannot be trusted.
    pub fn expand(self, dot: Option<Dot>, slack: Option<Term<'g>>, dtype: Dtype) -> (Term<'g>, Term<'g>) {
        let [norms, sizes] = self.norms();
        let dot = dot.filter(|_| !self.is_narrow());
        let of_maps = match self.mapping {
            Some(mapping) => self.squared_reach(mapping).map(|terms| (-terms).smallest() * -SHARE_OF_REACH),
            None => [norms[0].graph.constant(0.0); 2],
        };

        let subtracts = self.points[0].dim() <= MOST_SUBTRACTED && self.mapping.is_some();
        let share = if subtracts { SHARE_IN_DIFFERENCES } else { 1.0 };
        let sizes = [0, 1].map(|point| sizes[point] * share + of_maps[point]);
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
            None if subtracts => {
                let difference = self.points[0] - self.points[1];
                let weighted = if let Weights::Diagonal(weights) = self.weights {
                    weights * difference
                } else {
                    difference
                };
                (plain(weighted, difference), floor(sizes[0] + sizes[1], slack))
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
