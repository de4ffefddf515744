//! The operators that are recurrences. The graph has no loops: each step is one operation on a whole vector.

use super::call::Call;
use super::operators::Operator;
use crate::error::Result;
use crate::graph::{MAX_DIM, Term, Unary};

pub const OPERATORS: &[Operator] =
    &[("BSpline(knots,f,n)", basis_splines), ("SoftDTW_SqDist(f,g,gamma)", soft_time_warping)];

/// The Cox–de Boor recursion, one step for each degree.
fn basis_splines<'g>(call: &Call<'g>) -> Result<Term<'g>> {
    let (knots, x, degree) = (call.term(0)?, call.scalar(1)?, call.size(2, 0, MAX_DIM)?);
    let count = knots.dim();
    if count < degree + 2 {
        return Err(
            call.mismatch([0], format!("splines of degree {degree} need at least {} knots", degree + 2))
        );
    }
    let below_end = x.less(knots.slice(1, count - 1)).select(1.0, 0.0);
    let mut basis = x.at_least(knots.slice(0, count - 1)).select(below_end, 0.0);
    for step in 1..=degree {
        call.check_size()?;
        let len = count - step;
        let (start, end) = (knots.slice(0, len), knots.slice(step, len));
        // A spline on an empty span is 0, which absorbs the division by that span.
        let (rising, falling) =
            (basis.guarding((x - start) / (end - start)), basis.guarding((end - x) / (end - start)));
        basis = rising.slice(0, len - 1) + falling.slice(1, len - 1);
    }
    Ok(basis)
}

/// The cells (k, l) of the cost table with one sum k + l, from `first` = k on.
#[derive(Clone, Copy)]
struct Diagonal<'g> {
    first: usize,
    costs: Term<'g>,
}

impl<'g> Diagonal<'g> {
    /// For the cells from `first` on, the cost at k - `back` on this diagonal, and the mask of those that have one.
    fn aligned(self, first: usize, len: usize, back: usize) -> Option<(Term<'g>, Term<'g>)> {
        let start = first.max(self.first + back);
        let end = (first + len).min(self.first + back + self.costs.dim());
        (start < end).then(|| {
            let costs =
                self.costs.slice(start - back - self.first, end - start).spread(start - first, 1, len);
            let present = self.costs.graph.constant(1.0).repeat(end - start).spread(start - first, 1, len);
            (costs, present.greater(0.0))
        })
    }
}

/// One step for each anti-diagonal of the table.
fn soft_time_warping<'g>(call: &Call<'g>) -> Result<Term<'g>> {
    let (f, g, gamma) = (call.term(0)?, call.term(1)?, call.scalar(2)?);
    let mut last = Diagonal { first: 0, costs: (f.slice(0, 1) - g.slice(0, 1)).square() };
    let mut before_last = None;
    for sum in 1..f.dim() + g.dim() - 1 {
        call.check_size()?;
        let first = sum.saturating_sub(g.dim() - 1);
        let len = sum.min(f.dim() - 1) + 1 - first;
        let predecessors: Vec<_> = [(Some(last), 0), (Some(last), 1), (before_last, 1)]
            .into_iter()
            .filter_map(|(diagonal, back)| diagonal?.aligned(first, len, back))
            .collect();
        let lower = |least: Term<'g>, &(cost, present): &(Term<'g>, Term<'g>)| {
            present.select(cost.less(least).select(cost, least), least)
        };
        // The soft minimum does not depend on the shift that keeps its exponentials in range.
        let least = predecessors.iter().fold(call.graph.constant(f64::INFINITY), lower).unary(Unary::Frozen);
        let weights =
            predecessors.iter().map(|&(cost, present)| present.select(((least - cost) / gamma).exp(), 0.0));
        let soft_least =
            least - gamma * weights.fold(call.graph.constant(0.0), |sum, weight| sum + weight).log();
        let costs = (f.slice(first, len) - g.strided(sum - first, len, -1)).square() + soft_least;
        (before_last, last) = (Some(last), Diagonal { first, costs });
    }
    Ok(last.costs)
}
