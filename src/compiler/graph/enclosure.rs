//! Bounds on a distance or a dot product from a matrix product, which rule out most of the pairs of a top-k.
//!
//! On x86 the bound comes from points quantised to int16, which multiply 1.5 times as fast as f32 and 3 times as
//! fast as f64. It is off by up to about √D/30000 of |x|² + |y|², so it cannot tell apart the points of a cluster
//! that is under about 2% of the data's size.

use super::difference::centre_of;
use super::dots::{Int16, largest_size, plain, summing_error};
use super::factors::{Weights, apply, diagonal};
use super::metric::Distance;
use super::{Dot, Term};
use crate::base::Dtype;

/// The root of a squared norm, with room for underflow. NaN if products with the point could overflow.
fn safe_length(size: Term<'_>, dim: usize, dtype: Dtype) -> Term<'_> {
    let largest = largest_size(dtype);
    size.less(largest).select(size + dim as f64 / largest, f64::NAN).sqrt()
}

/// Weights w for which Σ w·x² is at least |x|·|A|·|x|, whatever the units of the components are.
fn dominating(matrix: Term<'_>, dim: usize, dtype: Dtype) -> Term<'_> {
    let diagonal = diagonal(matrix, dim).abs();
    let units = diagonal.equals(0.0).select(1.0, diagonal.sqrt());
    let [rows, columns] = [false, true].map(|transposed| apply(matrix.abs(), 1.0 / units, transposed));
    // The addend covers underflow.
    (rows + columns) * units * 0.5 + 1.0 / largest_size(dtype)
}

impl<'g> Distance<'g> {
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
        let summed = summing_error(dim, dtype) * if matches!(dot, Some(Dot::Tensor(_))) { 9.0 } else { 4.0 };
        let round = |(point, size)| Int16::new(point, safe_length(size, dim, dtype), dtype);
        let balanced = self.balanced().filter(|_| dot == Some(Dot::Int16));
        let shorts = balanced.map(|[a, b]| [(a, sizes[0]), (b, sizes[1])].map(round));
        let share = summed + shorts.map_or(0.0, |_| Int16::error(dim));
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
}

/// Bounds on the product of a row and a column as multiply-adds would compute it, or NaN. It is x·c + x·(y - c) for
/// the centre c, so that the 16 bits go to what tells the columns apart.
pub fn enclose_dot<'g>(x: Term<'g>, y: Term<'g>, dtype: Dtype) -> [Term<'g>; 2] {
    let (dim, centre) = (x.dim(), centre_of(y));
    let [row_length, column_length, centre_length] =
        [x, y - centre, centre].map(|point| safe_length(plain(point, point), dim, dtype));
    let (row, column) = (Int16::new(x, row_length, dtype), Int16::new(y - centre, column_length, dtype));
    // The product by the centre and the exact product cost one such error each, and the third covers all the rest.
    let share = 3.0 * summing_error(dim, dtype);
    let error = column_length * (share + Int16::error(dim)) + centre_length * share;
    let error = error * Int16::LENGTH;
    [-error, error]
        .map(|error| row.dot(column).mul_add(column.unit, error).mul_add(row.unit, plain(x, centre)))
}
