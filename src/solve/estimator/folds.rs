//! Chooses the logistic loss's penalty on rows that are held out, since it has no leave-one-out formula.

use super::leave_one_out::{Validation, fingerprints};
use super::scores::{Baseline, Loss, Scorer, Scores, Tally};
use super::selection::{Choice, MOST_STEPS};
use crate::api::Float;
use crate::base::Result;
use crate::solve::falkon::{Data, Falkon, FalkonPlan};
use crate::solve::planner::Allowance;
use crate::solve::points::Points;

const FOLDS: u64 = 5;
/// Folds are held out until this many rows have been.
const HELD_OUT: usize = 500;

/// It looks near the choice's penalty. Copies of a row share a fold.
pub fn choose_by_folds<T: Float>(
    (fitting, scorer): (&Allowance, &Scorer),
    (falkon, data): (&Falkon, &Data<'_, T>),
    baseline: &Baseline,
    (choice, chooses_penalty): (Choice, bool),
) -> Result<Choice> {
    let mut falkon = choice.apply(falkon.clone());
    (falkon.is_warm, falkon.tolerance, falkon.max_iterations) = (true, Some(1e-4), None);
    let folds: Vec<_> =
        (0..data.x.len()).map(fingerprints(data, falkon.seed)).map(|hash| (hash % FOLDS) as u8).collect();
    let (start, mut totals) =
        (choice.penalty.expect("there is one to start from"), Vec::<(f64, Vec<Scores>)>::new());
    let (mut held_out, mut masses) = (0, Vec::new());
    for fold in 0..FOLDS as u8 {
        let mut weights = fitting.meter.allocator.zeros::<f64>(&[data.x.len(), 1], "the weights")?;
        let mass = |is_held| {
            (0..folds.len())
                .filter(|&row| (folds[row] == fold) == is_held)
                .map(|row| data.weight(row))
                .sum::<f64>()
        };
        let [held, kept] = [true, false].map(mass);
        if held_out >= HELD_OUT || held == 0.0 || kept == 0.0 {
            continue;
        }
        (0..folds.len()).filter(|&row| folds[row] != fold).for_each(|row| weights[row] = data.weight(row));
        let mut plan = FalkonPlan::new(
            fitting.planner(),
            &falkon,
            Data { weights: Some(Points::shared("the weights", weights)), ..data.clone() },
        )?;
        let mut score = |penalty| -> Result<_> {
            _ = plan.solve(penalty)?;
            scorer.score(&plan.model()?, data, Tally::new(baseline, data, Loss::Logistic), |row| {
                folds[row] == fold
            })
        };
        if totals.is_empty() {
            // The first fold finds the range, from strong penalties down, since each fit starts from the last.
            for step in 0..if chooses_penalty { MOST_STEPS as i32 } else { 1 } {
                let penalty =
                    if chooses_penalty { start * 10f64.powf(2.0 - f64::from(step) * 0.75) } else { start };
                totals.push((penalty, vec![score(penalty)?]));
                if let [.., (_, before), (_, last)] = &totals[..]
                    && step >= 2
                    && last[0].relative_loss > before[0].relative_loss - 1e-3
                {
                    break;
                }
            }
        } else {
            totals
                .iter_mut()
                .try_for_each(|(penalty, scores)| score(*penalty).map(|own| scores.push(own)))?;
        }
        held_out += folds.iter().filter(|&&own| own == fold).count();
        masses.push(held);
    }
    let pool = |(penalty, folds): (f64, Vec<Scores>)| {
        let mean = |part: fn(&Scores) -> f64| {
            folds.iter().zip(&masses).map(|(own, mass)| part(own) * mass).sum::<f64>()
                / masses.iter().sum::<f64>()
        };
        let (error, baseline, relative_loss) =
            (mean(|own| own.error), mean(|own| own.baseline), mean(|own| own.relative_loss));
        let scores = Scores { error, baseline, relative_loss, rows: held_out };
        Choice {
            penalty: Some(penalty),
            validation: Some(Validation { scores, risk: relative_loss, freedom: 0.0 }),
            ..choice.clone()
        }
    };
    let best = totals.into_iter().map(pool).reduce(|best, next| if next.beats(&best) { next } else { best });
    Ok(best.unwrap_or(Choice { validation: None, ..choice.clone() }))
}
