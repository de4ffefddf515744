//! MINRES (Paige and Saunders, 1975), for symmetric systems that are not positive definite.

use super::cg::{CgState, Rule, System, replace_if};
use super::{Outcome, Stop, Vectors};
use crate::base::Result;
use crate::exec::{Allocator, Memory};

/// The recurrences of one right-hand side: Lanczos's, and that of the rotations which make its matrix triangular.
#[derive(Clone, Copy, Default)]
struct Column {
    /// A power of two near its largest entry, by which it is divided so that no square overflows or underflows.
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
    /// Whether that was its least.
    is_best: bool,
    /// Lanczos's latest diagonal entry.
    alpha: f64,
    /// The latest direction is this combination of the Lanczos vector and the two directions before it.
    weights: [f64; 3],
    /// How far the solution moves along it.
    step: f64,
    /// What normalises the next Lanczos vector. It is 0 once the column has stopped.
    normaliser: f64,
    stop: Option<Stop>,
}

/// What it takes beside the vectors of conjugate gradients.
pub fn memory(vectors: &Vectors, rows: usize, columns: usize) -> Memory {
    vectors.memory::<f64>(&[2, rows, columns]) + Memory::of::<(Column, [f64; 2])>(&[columns])
}

/// Solves from zero, with no preconditioner, since that would have to be definite. The residual never grows.
pub fn solve(
    allocator: &Allocator,
    state: &mut CgState<f64>,
    system: &mut System<'_, f64>,
    rule: Rule,
) -> Result<Outcome> {
    state.in_place(false, |state| iterate(allocator, state, system, rule))
}

fn iterate(
    allocator: &Allocator,
    state: &mut CgState<f64>,
    system: &mut System<'_, f64>,
    rule: Rule,
) -> Result<Outcome> {
    let vectors = &state.vectors.clone();
    let (right, solution, [best, previous, current, next]) = state.parts();
    let (count, ranks, new) = (right.shape[1], system.ranks, || vectors.alloc(allocator, &right.shape));
    let (latest, earlier, mut sums) = (&mut new()?, &mut new()?, vec![0.0; count]);
    vectors.scales(right, &mut sums)?;
    let new_column = |&scale| Column { scale, checked: f64::INFINITY, ..Column::default() };
    let (mut columns, mut iterations): (Vec<_>, _) = (sums.iter().map(new_column).collect(), 0);
    loop {
        system.operator.apply(solution, current)?;
        vectors.axpby((current, right), &columns, |column| [-1.0, column.scale.recip()])?;
        vectors.dots([current, current], &mut sums, ranks)?;
        for (column, square) in columns.iter_mut().zip(&sums) {
            column.left = square.sqrt();
            column.norm = if iterations == 0 { column.left.max(f64::MIN_POSITIVE) } else { column.norm };
            let residual = column.left / column.norm;
            column.is_best = residual < column.checked;
            column.stop = match column.stop {
                _ if residual.min(column.checked) <= rule.tolerance => Some(Stop::Converged),
                Some(Stop::Converged) if residual < column.checked / 2.0 => None,
                Some(Stop::Converged) => Some(Stop::Stalled),
                stop => stop,
            };
            (column.checked, column.beta, column.rotations) =
                (residual.min(column.checked), 0.0, [[1.0, 0.0]; 2]);
        }
        vectors.axpby((best, solution), &columns, |column| replace_if(column.is_best))?;
        vectors.copy(solution, best)?;
        let is_active = |columns: &[Column]| columns.iter().any(|column| column.stop.is_none());
        if !is_active(&columns) || iterations == rule.max_iterations {
            break;
        }
        vectors.scale(
            current,
            &columns,
            |column| if column.stop.is_none() { column.left.recip() } else { 0.0 },
        )?;
        [&mut *latest, earlier, previous].into_iter().try_for_each(|values| vectors.zero(values))?;
        while is_active(&columns) && iterations < rule.max_iterations {
            let worst =
                columns.iter().fold(0.0, |worst, column| (column.left / column.norm).abs().max(worst));
            (system.report)(iterations, worst)?;
            system.operator.apply(current, next)?;
            vectors.axpby((next, previous), &columns, |column| [1.0, -column.beta])?;
            vectors.dots([current, next], &mut sums, ranks)?;
            columns.iter_mut().zip(&sums).for_each(|(column, &alpha)| column.alpha = alpha);
            vectors.axpby((next, current), &columns, |column| [1.0, -column.alpha])?;
            vectors.dots([next, next], &mut sums, ranks)?;
            columns.iter_mut().zip(&sums).for_each(|(column, square)| column.advance(square.sqrt(), rule));
            vectors.axpby((earlier, latest), &columns, |column| [column.weights[2], column.weights[1]])?;
            vectors.axpby((earlier, current), &columns, |column| [1.0, column.weights[0]])?;
            std::mem::swap(latest, earlier);
            vectors.axpby((solution, latest), &columns, |column| [1.0, column.step])?;
            vectors.scale(next, &columns, |column| column.normaliser)?;
            std::mem::swap(previous, current);
            std::mem::swap(current, next);
            iterations += 1;
        }
    }
    vectors.scale(solution, &columns, |column| column.scale)?;
    let stops = columns.iter().map(|column| column.stop.unwrap_or(Stop::IterationLimit));
    let residual = columns.iter().fold(0.0, |worst, column| column.checked.max(worst));
    Ok(Outcome {
        iterations,
        residual,
        stop: stops.max_by_key(|&stop| stop as u8).unwrap_or(Stop::Converged),
    })
}

impl Column {
    /// Takes in one more column of Lanczos's matrix, and finds how the vectors move.
    fn advance(&mut self, beta: f64, rule: Rule) {
        let ([[cosine, sine], [earlier_cosine, earlier_sine]], alpha) = (self.rotations, self.alpha);
        let (two_above, turned) = (earlier_sine * self.beta, earlier_cosine * self.beta);
        let (above, diagonal) = (cosine * turned + sine * alpha, cosine * alpha - sine * turned);
        let pivot = diagonal.hypot(beta);
        self.largest = self.largest.max(alpha.abs()).max(beta);
        self.stop = self.stop.or((pivot <= 64.0 * f64::EPSILON * self.largest).then_some(Stop::Singular));
        if self.stop.is_some() {
            (self.weights, self.step, self.normaliser) = Default::default();
            return;
        }
        let rotation = [diagonal / pivot, beta / pivot];
        self.weights = [1.0, -above, -two_above].map(|weight| weight / pivot);
        (self.step, self.normaliser) = (rotation[0] * self.left, beta.max(f64::MIN_POSITIVE).recip());
        (self.rotations, self.beta, self.left) = ([rotation, [cosine, sine]], beta, -rotation[1] * self.left);
        self.stop =
            (self.left.abs() <= rule.tolerance.max(f64::EPSILON) * self.norm).then_some(Stop::Converged);
    }
}
