//! Chooses the width and the penalty for one sample of rows and centres.

use super::leave_one_out::{LeaveOneOut, Validation};
use super::scores::Baseline;
use crate::api::Float;
use crate::base::Result;

use crate::solve::falkon::{Data, Falkon, FalkonPlan};

use crate::solve::planner::Allowance;

use crate::solve::scaling::Scaling;

/// The least and the greatest penalty that are tried, over the kernel's diagonal.
const PENALTIES: [f64; 2] = [1e-13, 1e2];
/// The widths of a first look, as powers of 2 times the data's spread.
const OCTAVES: [i32; 6] = [0, 2, 4, -2, -4, -6];
/// A step must lower the loss by this share, or it is not worth its time.
const GAIN: f64 = 1e-3;
pub const MOST_STEPS: usize = 12;
#[derive(Clone)]
pub struct Choice {
    pub scaling: Option<Scaling>,
    /// If it is chosen.
    pub sigma: Option<f64>,
    /// `None` before any was tried.
    pub penalty: Option<f64>,
    pub validation: Option<Validation>,
}

impl Choice {
    pub fn loss(&self) -> f64 {
        self.validation.map_or(f64::INFINITY, |validation| validation.risk)
    }

    pub fn beats(&self, other: &Self) -> bool {
        self.loss() < other.loss() * (1.0 - GAIN)
    }

    pub fn apply(&self, mut falkon: Falkon) -> Falkon {
        falkon.scaling.clone_from(&self.scaling);
        falkon.kernel =
            self.sigma.into_iter().fold(falkon.kernel, |kernel, sigma| kernel.param("sigma", &[sigma]));
        falkon
    }
}

/// Multiplies a setting by `factor`, or else divides it, for as long as that gains.
fn descend(
    mut best: Choice,
    factor: f64,
    mut attempt: impl FnMut(&Choice, f64) -> Result<Choice>,
) -> Result<Choice> {
    for factor in [factor, factor.recip()] {
        let mut steps = 0;
        while steps < MOST_STEPS
            && let next = attempt(&best, factor)?
            && next.beats(&best)
        {
            (best, steps) = (next, steps + 1);
        }
        if steps > 0 {
            break;
        }
    }
    Ok(best)
}

/// Fits to one sample, which are scored by leaving rows out.
pub struct Selection<'p, 'a, T> {
    pub allowance: &'p Allowance,
    pub falkon: Falkon,
    pub data: Data<'a, T>,
    pub left_out: LeaveOneOut,
    pub baseline: &'p Baseline,
    pub chooses_penalty: bool,
}

impl<'a, T: Float> Selection<'_, 'a, T> {
    pub fn plan(&self, choice: &Choice) -> Result<FalkonPlan<'a, T>> {
        FalkonPlan::new(self.allowance.planner(), &choice.apply(self.falkon.clone()), self.data.clone())
    }

    fn score(&self, plan: &mut FalkonPlan<'a, T>, choice: &Choice, penalty: f64) -> Result<Choice> {
        _ = plan.solve(penalty)?;
        let found = self.left_out.score(self.baseline, &self.data, plan.fitted(&self.left_out.rows)?);
        let mut shared = [found.risk, found.freedom];
        self.allowance.engine.ranks().broadcast(&mut shared)?;
        let validation = Some(Validation { risk: shared[0], freedom: shared[1], ..found });
        Ok(Choice { penalty: Some(penalty), validation, ..choice.clone() })
    }

    /// With `sweeps` it comes down by decades from well above the choice's penalty, and otherwise looks only beside that.
    pub fn choose_penalty(
        &self,
        plan: &mut FalkonPlan<'a, T>,
        choice: &Choice,
        sweeps: bool,
    ) -> Result<Choice> {
        let unit = (plan.prepare()? * self.data.mean_weight()).max(f64::MIN_POSITIVE.sqrt());
        let [least, most] = PENALTIES.map(|penalty| unit * penalty);
        let mut score = |penalty: f64| self.score(plan, choice, penalty);
        let mut top = choice.penalty.unwrap_or(most);
        if !self.chooses_penalty {
            return score(top);
        } else if !sweeps
            && let near = score(top)?
            && near.loss().is_finite()
        {
            return descend(near, 10f64.sqrt().recip(), |best, factor| {
                score((best.penalty.unwrap_or(unit) * factor).clamp(least, most))
            });
        }
        top = (top * 100.0).min(most);
        let (mut best, mut penalty, mut worse) = (score(top)?, top, 0);
        while worse < 2 && penalty > 5.0 * least {
            penalty /= 10.0;
            let next = score(penalty)?;
            worse = if next.loss() > best.loss() * 1.02 || next.loss().is_infinite() { worse + 1 } else { 0 };
            best = if next.beats(&best) { next } else { best };
        }
        // The best may lie above where it began.
        while best.penalty == Some(top) && top < most / 5.0 {
            top *= 10.0;
            let next = score(top)?;
            best = if next.beats(&best) || best.loss().is_infinite() { next } else { best };
        }
        Ok(best)
    }

    /// Tries the choice's width times a factor.
    pub fn widen(&self, choice: &Choice, factor: f64, sweeps: bool) -> Result<Choice> {
        let choice = &Choice { sigma: choice.sigma.map(|sigma| sigma * factor), ..choice.clone() };
        self.choose_penalty(&mut self.plan(choice)?, choice, sweeps || choice.penalty.is_none())
    }

    /// Looks at widths far apart, around the choice's.
    pub fn scan_widths(&self, choice: &Choice) -> Result<Choice> {
        let mut best = self.widen(choice, 1.0, true)?;
        for octave in OCTAVES.into_iter().skip(1).filter(|_| choice.sigma.is_some()) {
            let next =
                self.widen(&Choice { penalty: best.penalty, ..choice.clone() }, 2f64.powi(octave), true)?;
            best = if next.beats(&best) { next } else { best };
        }
        Ok(best)
    }

    /// Moves a scored choice's width in steps of this factor, narrower first.
    pub fn refine_width(&self, choice: Choice, step: f64, sweeps: bool) -> Result<Choice> {
        if choice.sigma.is_none() {
            Ok(choice)
        } else {
            descend(choice, step.recip(), |best, factor| self.widen(best, factor, sweeps))
        }
    }
}
