//! An estimator's fit. It chooses on a small sample first, refines on a larger one, and ends on all the rows.

use std::sync::Arc;

use super::Estimator;
use super::centres::{self, kmeans};
use super::folds::choose_by_folds;
use super::leave_one_out::LeaveOneOut;
use super::plan::{EstimatorPlan, Given, Summary};
use super::scores::{Baseline, Loss, Tally};
use super::selection::{Choice, Selection};
use crate::api::Float;
use crate::base::{Error, ErrorKind, Result};
use crate::solve::falkon::{DEFAULT_CENTERS, Data, Falkon};
use crate::solve::kernel::Family;
use crate::solve::matrix::Storage;
use crate::solve::model::Model;
use crate::solve::planner::Allowance;
use crate::solve::points::Points;
use crate::solve::random::sample;
use crate::solve::scaling::{Moments, Scaling};

/// The rows and the centres of the first look, and the most of any fit that only serves to choose.
const FIRST: [usize; 2] = [4000, 500];
pub const LATER: [usize; 2] = [32_000, 4000];
/// The share of the baseline's loss that twice the centres must gain.
const WORTH_DOUBLING: f64 = 0.004;
/// The share of the loss that a common scale must gain over standardising.
const WORTH_RESCALING: f64 = 0.02;
/// A loss this many times the baseline's is worse than that, and not just level with it to the solver's tolerance.
const WORSE: f64 = 1.001;
/// More centres add nothing to a fit that has fewer degrees of freedom than this for each.
const CROWDED: f64 = 0.25;

/// The squared loss's penalty over the logistic one that smooths alike. Where classes overlap as Gaussians do, the log-odds are
/// the regression's scores over their residual variance.
fn logistic_gain(relative_loss: f64) -> f64 {
    4.0 / relative_loss.clamp(0.05, 1.0)
}

/// The data of one fit, read and centred.
pub struct Fit<'p, 'a, T> {
    plan: &'p EstimatorPlan<'a, T>,
    data: Data<'a, T>,
    /// The rows whose weight is not 0, and a list of them if there are others.
    count: usize,
    rows: Option<Vec<usize>>,
    baseline: Baseline,
}

impl<'p, 'a, T: Float> Fit<'p, 'a, T> {
    pub fn new(plan: &'p EstimatorPlan<'a, T>) -> Result<Self> {
        let (Allowance { engine, watch, .. }, Estimator { falkon, is_classifier, .. }) =
            (&plan.fitting, &plan.settings);
        let mut data = plan.data.clone();
        data.check_values(engine, watch)?;
        let weighted = || (0..data.x.len()).filter(|&row| data.weight(row) > 0.0);
        let count = weighted().count();
        let rows = (count < data.x.len()).then(|| weighted().collect());
        if count == 0 {
            return Err(Error::input("every weight is 0"));
        }
        let (mut moments, mut offsets) =
            (Moments::of(&data.y, |row| data.weight(row)), vec![0.0; data.y.dim()]);
        // A large mean would cost the fit its digits.
        if falkon.has_intercept && !falkon.is_logistic {
            std::mem::swap(&mut offsets, &mut moments.means);
            data.y = data.y.centred(&offsets);
        }
        Ok(Self {
            plan,
            data,
            count,
            rows,
            baseline: Baseline { moments, offsets, is_classifier: *is_classifier },
        })
    }

    /// At most `count` of the rows that have a weight.
    fn draw(&self, count: usize, seed: u64) -> Arc<[usize]> {
        let row = |&place: &usize| self.rows.as_ref().map_or(place, |rows| rows[place]);
        sample(self.count, count.min(self.count), seed).iter().map(row).collect()
    }

    /// At most this many rows and centres.
    fn sample(&self, [rows, count]: [usize; 2], given: &Given<'a, T>) -> Data<'a, T> {
        let (seed, data) = (self.plan.settings.falkon.seed, self.data.clone());
        let data = match given {
            Some((centres, rows)) if count >= centres.len() => {
                Data { centres: centres.clone(), rows: rows.clone(), ..data }
            }
            Some((centres, _)) => {
                Data { centres: centres.select(sample(centres.len(), count, seed)), rows: None, ..data }
            }
            None => data.with_center_rows(self.draw(count, seed)),
        };
        if rows >= data.x.len() {
            return data;
        }
        let rows = self.draw(rows, !seed);
        let (some, scale) = (
            |points: &Points<'a, T>| points.select(rows.clone()),
            data.scale * self.count as f64 / rows.len() as f64,
        );
        Data {
            x: some(&data.x),
            y: some(&data.y),
            weights: data.weights.as_ref().map(some),
            rows: None,
            scale,
            centres: data.centres,
        }
    }

    fn selection(
        &self,
        data: Data<'a, T>,
        settings: impl FnOnce(Falkon, usize) -> Falkon,
    ) -> Selection<'_, 'a, T> {
        let (EstimatorPlan { settings: estimator, fitting, validated, .. }, seed) =
            (self.plan, self.plan.settings.falkon.seed ^ 0x5eed);
        let rows = if data.x.is_selection() {
            sample(data.x.len(), data.x.len().min(*validated), seed)
        } else {
            self.draw(*validated, seed)
        };
        let (falkon, left_out) =
            (settings(estimator.template(None), rows.len()), LeaveOneOut::new(&data, rows));
        let chooses_penalty = estimator.penalty.is_none();
        Selection { allowance: fitting, falkon, data, left_out, baseline: &self.baseline, chooses_penalty }
    }

    fn trials(&self, sizes: [usize; 2], given: &Given<'a, T>) -> Selection<'_, 'a, T> {
        self.selection(self.sample(sizes, given), |falkon, validated| self.plan.trial(falkon, validated))
    }

    /// A choice for each scaling that is worth a try, with a width of the data's spread.
    fn starts(&self) -> Vec<Choice> {
        let (settings, dim) = (&self.plan.settings, self.data.x.dim());
        let like_squared = if settings.falkon.is_logistic { logistic_gain(0.5) } else { 1.0 };
        let (family, penalty) =
            (settings.falkon.kernel.family, settings.penalty.map(|penalty| penalty * like_squared));
        if !settings.may_scale() && !settings.chooses_width() {
            return vec![Choice { scaling: None, sigma: None, penalty, validation: None }];
        }
        let moments = Moments::of(&self.data.x, |row| self.data.weight(row));
        // Without an intercept, a shift would change what a dot product can express.
        let is_shifted = settings.falkon.has_intercept || family == Family::Radial;
        let rounded = |values: &[f64]| values.iter().map(|&value| T::from_f64(value).to_f64()).collect();
        let shift: Vec<f64> = if is_shifted { rounded(&moments.means) } else { vec![0.0; dim] };
        let start = |scale: Option<Vec<f64>>| {
            let spread = if family == Family::Periodic {
                1.0
            } else {
                moments.spread(scale.as_deref().unwrap_or(&vec![1.0; dim])) / 2f64.sqrt()
            };
            let scaling = scale.map(|scale| Scaling { shift: shift.clone(), scale });
            Choice { scaling, sigma: settings.chooses_width().then_some(spread), penalty, validation: None }
        };
        // Columns of one unit, such as pixels, often do better with a common scale.
        let common = vec![
            if family == Family::Radial {
                1.0
            } else {
                moments.spread(&vec![1.0; dim]) / (dim as f64).sqrt()
            };
            dim
        ];
        let tries_common = settings.may_scale() && settings.standardize.is_none() && moments.is_uneven();
        [start(settings.may_scale().then(|| moments.scales()))]
            .into_iter()
            .chain(tries_common.then(|| start(Some(common))))
            .collect()
    }

    /// The scaling and a rough width, from a small sample.
    fn first_look(&self) -> Result<Choice> {
        let mut starts = self.starts().into_iter();
        let first = starts.next().expect("there is one");
        if !self.plan.chooses() {
            return Ok(first);
        }
        let selection = self.trials(
            [FIRST[0].min(self.plan.most_rows()), FIRST[1].min(self.plan.most_chosen)],
            &self.plan.given,
        );
        let mut best = selection.refine_width(selection.scan_widths(&first)?, 2.0, true)?;
        let factor =
            best.sigma.zip(first.sigma).map_or(1.0, |(found, spread)| (found / spread).clamp(0.125, 2.0));
        for start in starts {
            let other = selection.refine_width(selection.widen(&start, factor, true)?, 2.0, true)?;
            best = if other.loss() < (1.0 - WORTH_RESCALING) * best.loss() { other } else { best };
        }
        Ok(best)
    }

    /// Refines the width on a larger sample, and doubles the centres while that pays. Gives their number too.
    fn refine(&self, choice: Choice, given: &Given<'a, T>) -> Result<(Choice, usize)> {
        let (plan, step) = (self.plan, 2f64.sqrt());
        let (mut count, most) = (plan.most_chosen.min(DEFAULT_CENTERS), plan.most_chosen);
        if !plan.settings.chooses_width() && (plan.is_count_stated || count == most) {
            return Ok((choice, plan.most));
        }
        let selection = self.trials([plan.most_rows(), count], given);
        let mut best = selection.refine_width(selection.widen(&choice, 1.0, false)?, step, false)?;
        while count < most
            && best.loss() > WORTH_DOUBLING
            && best.validation.is_some_and(|own| own.freedom > CROWDED * count as f64)
        {
            if 2 * count >= plan.most {
                // A trial would cost as much as the final fit.
                return Ok((best, plan.most));
            }
            let selection = self.trials([plan.most_rows(), most.min(2 * count)], given);
            let mut more = selection.widen(&best, 1.0, false)?;
            if more.sigma.is_some() && best.loss() - more.loss() > WORTH_DOUBLING / 2.0 {
                // More centres can follow a narrower kernel.
                let narrower = selection.widen(&more, step.recip(), false)?;
                more = if narrower.beats(&more) { narrower } else { more };
            }
            let is_worth_more = best.loss() - more.loss() >= WORTH_DOUBLING;
            if more.beats(&best) {
                (best, count) = (more, most.min(2 * count));
            }
            if !is_worth_more {
                break;
            }
        }
        Ok((best, if plan.is_count_stated { plan.most } else { count }))
    }

    pub fn run(self) -> Result<(Model<'a, T>, Summary)> {
        let (plan, len) = (self.plan, self.data.x.len());
        let (Estimator { falkon, penalty: stated, .. }, choice, mut given) =
            (&plan.settings, self.first_look()?, plan.given.clone());
        if plan.settings.uses_kmeans {
            let scales = choice.scaling.clone().unwrap_or_else(|| Scaling::none(self.data.x.dim())).scale;
            let moved = kmeans(
                plan.fitting.planner(),
                &self.sample([centres::SAMPLED * plan.most, plan.most], &given),
                &scales,
            )?;
            given = Some((Points::shared("the centres", moved), None));
        }
        let (mut choice, count) = self.refine(choice, &given)?;
        let mut last = self
            .selection(self.sample([len, count], &given), |falkon, validated| plan.last(falkon, validated));
        if falkon.is_logistic {
            let guess = choice.penalty.map(|penalty| penalty / logistic_gain(choice.loss()));
            let start = Choice { penalty: stated.or(guess), ..choice };
            choice = choose_by_folds(
                (&plan.fitting, &plan.scorer),
                (&last.falkon, &last.data),
                &self.baseline,
                (start, stated.is_none()),
            )?;
        }
        let mut fit = last.plan(&choice)?;
        if fit.storage() == Storage::Direct {
            // A penalty that was chosen on these rows hardly moves with more centres, where each try is costly.
            let is_settled = plan.settings.chooses_width()
                && len <= plan.most_rows()
                && (DEFAULT_CENTERS + 1..=plan.most_chosen).contains(&count);
            last.chooses_penalty &= !is_settled;
            choice = last.choose_penalty(&mut fit, &choice, false)?;
        }
        let penalty = choice.penalty.expect("it was stated or chosen");
        let outcome = fit.solve(penalty)?;
        let (mut model, storage, center_rows) = (fit.model()?, fit.storage(), fit.center_rows().to_vec());
        drop(fit);

        let loss = if falkon.is_logistic { Loss::Logistic } else { Loss::Squared };
        let training =
            plan.scorer.score(&model, &last.data, Tally::new(&self.baseline, &last.data, loss), |_| true)?;
        if training.relative_loss > WORSE {
            let message = format!(
                "the model is worse than the baseline on its own training data: its loss is {:.3} times as large",
                training.relative_loss
            );
            let help = match falkon.has_intercept {
                false => "fit an intercept, or leave out the width and the penalty so that they are chosen"
                    .to_owned(),
                true => format!("the fit {outcome}; leave out the solver's settings so that they are chosen"),
            };
            return Err(Error::new(ErrorKind::Failed, message).advise(help));
        }
        if falkon.has_intercept {
            model.header.intercept.resize(self.baseline.offsets.len(), 0.0);
            model
                .header
                .intercept
                .iter_mut()
                .zip(&self.baseline.offsets)
                .for_each(|(own, offset)| *own += offset);
        }
        let validation = choice.validation.filter(|own| own.risk.is_finite()).map(|own| own.scores);
        Ok((model, Summary { penalty, center_rows, validation, training, outcome, storage }))
    }
}
