//! MINRES (Paige and Saunders, 1975), for symmetric systems that are not positive definite.

use super::cg::{CgState, Rule, System, dots};
use super::{Outcome, Stop};
use crate::base::Result;
use crate::exec::{Allocator, Buffer, Memory};

/// The recurrences of one right-hand side: Lanczos's, and that of the rotations which make its matrix triangular.
#[derive(Clone, Copy, Default)]
struct Column {
    /// Its largest entry, by which it is divided so that no square overflows or underflows.
    scale: f64,
    norm: f64,
    /// Lanczos's latest off-diagonal entry, and the largest entry so far.
    beta: f64,
    largest: f64,
    /// The cosine and the sine of the latest rotation, and of the one before.
    rotations: [[f64; 2]; 2],
    /// The residual's norm by the recurrence, with a sign.
    left: f64,
    /// The relative residual when it was last computed afresh.
    checked: f64,
    stop: Option<Stop>,
}

/// What it takes beside the vectors of conjugate gradients.
pub fn memory(rows: usize, columns: usize) -> Memory {
    Memory::of::<f64>(&[2, rows, columns]) + Memory::of::<(Column, [f64; 2])>(&[columns])
}

/// Solves from zero, with no preconditioner, since that would have to be definite. The residual never grows.
pub fn solve(
    allocator: &Allocator,
    state: &mut CgState<f64>,
    system: &mut System<'_, f64>,
    rule: Rule,
) -> Result<Outcome> {
    let (right, solution, [best, previous, current, next]) = state.parts();
    let (count, ranks) = (right.shape[1], system.ranks);
    let new = || allocator.zeros::<f64>(&right.shape, "the solver's vectors");
    let (mut directions, mut sums, mut alphas) = ([new()?, new()?], vec![0.0; count], vec![0.0; count]);
    let largest = |number| {
        right.iter().skip(number).step_by(count).fold(f64::MIN_POSITIVE, |most, value| value.abs().max(most))
    };
    let new_column = |number| Column { scale: largest(number), checked: f64::INFINITY, ..Column::default() };
    let mut columns: Vec<_> = (0..count).map(new_column).collect();
    let (mut iterations, places) = (0, || (0..count).cycle().enumerate().take(right.len()));
    solution.fill(0.0);
    loop {
        system.operator.apply(solution, current)?;
        places().for_each(|(k, own)| current[k] = right[k] / columns[own].scale - current[k]);
        dots(current, current, &mut sums, ranks)?;
        for (own, column) in columns.iter_mut().enumerate() {
            column.left = sums[own].sqrt();
            column.norm = if iterations == 0 { column.left.max(f64::MIN_POSITIVE) } else { column.norm };
            let residual = column.left / column.norm;
            let (to, from) =
                if residual < column.checked { (&mut *best, &*solution) } else { (&mut *solution, &*best) };
            (own..right.len()).step_by(count).for_each(|k| to[k] = from[k]);
            column.stop = match column.stop {
                _ if residual.min(column.checked) <= rule.tolerance => Some(Stop::Converged),
                Some(Stop::Converged) if residual < column.checked / 2.0 => None,
                Some(Stop::Converged) => Some(Stop::Stalled),
                stop => stop,
            };
            (column.checked, column.beta, column.rotations) =
                (residual.min(column.checked), 0.0, [[1.0, 0.0]; 2]);
        }
        let is_active = |columns: &[Column]| columns.iter().any(|column| column.stop.is_none());
        if !is_active(&columns) || iterations == rule.max_iterations {
            break;
        }
        places().for_each(|(k, own)| {
            current[k] = if columns[own].stop.is_none() { current[k] / columns[own].left } else { 0.0 }
        });
        directions.iter_mut().chain([&mut *previous]).for_each(|vectors| vectors.fill(0.0));
        while is_active(&columns) && iterations < rule.max_iterations {
            let worst =
                columns.iter().fold(0.0, |worst, column| (column.left / column.norm).abs().max(worst));
            (system.report)(iterations, worst)?;
            system.operator.apply(current, next)?;
            places().for_each(|(k, own)| next[k] -= columns[own].beta * previous[k]);
            dots(current, next, &mut alphas, ranks)?;
            places().for_each(|(k, own)| next[k] -= alphas[own] * current[k]);
            dots(next, next, &mut sums, ranks)?;
            for (own, column) in columns.iter_mut().enumerate() {
                column.advance(
                    [alphas[own], sums[own].sqrt()],
                    rule,
                    (own, count),
                    [current, next],
                    &mut directions,
                    solution,
                );
            }
            std::mem::swap(previous, current);
            std::mem::swap(current, next);
            iterations += 1;
        }
    }
    places().for_each(|(k, own)| solution[k] *= columns[own].scale);
    let stops = columns.iter().map(|column| column.stop.unwrap_or(Stop::IterationLimit));
    let residual = columns.iter().fold(0.0, |worst, column| column.checked.max(worst));
    Ok(Outcome {
        iterations,
        residual,
        stop: stops.max_by_key(|&stop| stop as u8).unwrap_or(Stop::Converged),
    })
}

impl Column {
    /// Takes in one more column of Lanczos's matrix, moves the solution, and normalises the next vector.
    fn advance(
        &mut self,
        [alpha, beta]: [f64; 2],
        rule: Rule,
        (own, count): (usize, usize),
        [current, next]: [&mut Buffer<f64>; 2],
        [latest, earlier]: &mut [Buffer<f64>; 2],
        solution: &mut [f64],
    ) {
        let ([[cosine, sine], [earlier_cosine, earlier_sine]], places) =
            (self.rotations, (own..next.len()).step_by(count));
        let (two_above, turned) = (earlier_sine * self.beta, earlier_cosine * self.beta);
        let (above, diagonal) = (cosine * turned + sine * alpha, cosine * alpha - sine * turned);
        let pivot = diagonal.hypot(beta);
        self.largest = self.largest.max(alpha.abs()).max(beta);
        self.stop = self.stop.or((pivot <= 64.0 * f64::EPSILON * self.largest).then_some(Stop::Singular));
        if self.stop.is_some() {
            return places.for_each(|k| next[k] = 0.0);
        }
        let rotation = [diagonal / pivot, beta / pivot];
        for k in places {
            (latest[k], earlier[k]) =
                ((current[k] - above * latest[k] - two_above * earlier[k]) / pivot, latest[k]);
            solution[k] += rotation[0] * self.left * latest[k];
            next[k] /= beta.max(f64::MIN_POSITIVE);
        }
        (self.rotations, self.beta, self.left) = ([rotation, [cosine, sine]], beta, -rotation[1] * self.left);
        self.stop =
            (self.left.abs() <= rule.tolerance.max(f64::EPSILON) * self.norm).then_some(Stop::Converged);
    }
}
