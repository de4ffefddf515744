//! An estimator that is sized for its data.

use std::fmt;
use std::sync::Arc;

use super::fit::{Fit, LATER};
use super::scores::{Scorer, Scores};
use super::{Estimator, centres};
use crate::api::{Engine, Float, Operand};
use crate::base::{ErrorKind, Result};
use crate::exec::Memory;
use crate::linalg::Outcome;
use crate::solve::costs::{Account, Costs};
use crate::solve::falkon::{Centers, DEFAULT_CENTERS, Data, Falkon, FalkonPlan, Method};
use crate::solve::matrix::{Fused, Storage};
use crate::solve::model::Model;
use crate::solve::planner::{Allowance, Planner};
use crate::solve::points::Points;
use crate::solve::scaling::Scaling;
use crate::solve::status::check_amount;

/// The most rows that are scored by leaving them out.
const VALIDATED: usize = 4000;
/// More centres than the default are taken only while n·M² stays below this.
const MOST_WORK: f64 = 2e12;

/// Centres that are not drawn, with their rows if they are rows.
pub type Given<'a, T> = Option<(Points<'a, T>, Option<Arc<[usize]>>)>;

/// What an [`Estimator`] has chosen, and how well that does. The model has the kernel and the scaling.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Summary {
    /// As it was stated or chosen.
    pub penalty: f64,
    /// The rows that are the centres. It is empty if they are other points.
    pub center_rows: Vec<usize>,
    /// On rows that the fit did not see, where that can be had without a second large fit.
    pub validation: Option<Scores>,
    /// On all the rows.
    pub training: Scores,
    /// Of the final fit.
    pub outcome: Outcome,
    /// Of the final fit.
    pub storage: Storage,
}

/// An estimator, compiled and sized. Made by [`Estimator::plan`].
pub struct EstimatorPlan<'a, T> {
    pub(super) settings: Estimator,
    pub(super) data: Data<'a, T>,
    /// The centres, if the user has named them.
    pub(super) given: Given<'a, T>,
    pub(super) is_count_stated: bool,
    /// The most centres of the final fit, and of one that serves to choose; and the most rows that are validated.
    pub(super) most: usize,
    pub(super) most_chosen: usize,
    pub(super) validated: usize,
    pub(super) fitting: Allowance,
    pub(super) scorer: Scorer,
    account: Account,
}

impl<T: Float> fmt::Debug for EstimatorPlan<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EstimatorPlan").field("costs", &self.account.costs()).finish_non_exhaustive()
    }
}

impl<'a, T: Float> EstimatorPlan<'a, T> {
    pub(super) fn new(
        settings: &Estimator,
        engine: &Engine,
        arrays: [Operand<'a, T>; 2],
        weights: Option<Operand<'a, T>>,
    ) -> Result<Self> {
        check_amount("penalty", settings.penalty.unwrap_or(0.0))?;
        let (data, planner) = (Data::new(arrays, weights)?, Planner::new(engine, &settings.falkon.watch)?);
        let len = data.x.len();
        let given = match (&settings.center_points, &settings.falkon.centers) {
            (Some(points), _) => {
                let points = Points::new("the array of centres", points.view())?;
                points.check_not_empty().and_then(|()| points.check_same_dim(&data.x.widened()))?;
                points.check_rows(0..points.len(), planner.watch)?;
                Some((Points::shared("the centres", points.to_buffer(&planner.allocator())?), None))
            }
            (None, Centers::Rows(_)) => settings
                .falkon
                .rows_of_centers(&data.x)
                .map(|rows| Some((data.x.select(rows.clone()), Some(rows))))?,
            (None, Centers::Drawn(_)) => None,
        };
        let is_count_stated = given.is_some()
            || settings.uses_kmeans
            || !matches!(settings.falkon.centers, Centers::Drawn(None));
        let most = match &given {
            Some((centres, _)) => centres.len(),
            None if is_count_stated => settings.falkon.rows_of_centers(&data.x)?.len(),
            None => ((MOST_WORK / len as f64).sqrt() as usize).clamp(DEFAULT_CENTERS, LATER[1]).min(len),
        };
        let (fitting, account) = (planner.allowance(Memory::default()), Account::default());
        let scorer = Scorer { allowance: fitting.clone(), slab: 0 };
        let (settings, most_chosen, validated) = (settings.clone(), most.min(LATER[1]), VALIDATED.min(len));
        let mut plan = Self {
            settings,
            data,
            given,
            is_count_stated,
            most,
            most_chosen,
            validated,
            fitting,
            scorer,
            account,
        };
        loop {
            match plan.size(planner.beside(&plan.held())) {
                Err(error) if error.kind() == ErrorKind::Input && plan.shrink() => {}
                result => return result.map(|()| plan),
            }
        }
    }

    /// What lives beside each fit: lists of rows, the folds, the columns' moments, and centres that are not rows.
    fn held(&self) -> Memory {
        let (Estimator { falkon, center_points, uses_kmeans, .. }, len) = (&self.settings, self.data.x.len());
        let lists = usize::from(self.data.weights.is_some()) * 2 + usize::from(falkon.is_logistic) * 2;
        let sampled = if self.chooses() || *uses_kmeans {
            len.min(self.most_rows().max(usize::from(*uses_kmeans) * centres::SAMPLED * self.most))
        } else {
            0
        };
        let points = 12 + usize::from(center_points.is_some() || *uses_kmeans) * self.most;
        Memory::of::<f64>(&[len, lists])
            + Memory::of::<usize>(&[4, sampled + 2 * self.validated + self.most])
            + Memory::of::<f64>(&[self.data.x.dim(), points])
    }

    /// Gives up some validation, and then some centres that were not stated.
    fn shrink(&mut self) -> bool {
        let before = (self.most, self.most_chosen, self.validated);
        (self.most_chosen, self.validated) = (
            (self.most_chosen / 2).max(self.most_chosen.min(32)),
            (self.validated / 2).max(self.validated.min(64)),
        );
        if !self.is_count_stated {
            self.most = self.most_chosen;
        }
        before != (self.most, self.most_chosen, self.validated)
    }

    /// Plans the largest of each of its parts.
    fn size(&mut self, planner: Planner<'_>) -> Result<()> {
        let (len, dim, job) = (self.data.x.len(), self.data.x.dim(), ("the fit", ""));
        let falkon = self.settings.template(self.settings.may_scale().then(|| Scaling::none(dim)));
        let some = |count: usize| self.data.x.select((0..count).map(|row| row % len).collect());
        let data = |rows: usize, count| Data {
            x: if rows < len { some(rows) } else { self.data.x.clone() },
            centres: some(count),
            ..self.data.clone()
        };

        let (mut predicting, kernel) =
            (planner.beside(&planner.held), falkon.kernel.scaled(falkon.scaling.as_ref()).check::<f64>(dim)?);
        let columns = kernel.columns_of("y", self.data.y.dim())?;
        let slab = predicting.fit(job, |planner| {
            let slab = Scorer::reserve(planner, &self.data);
            // Half is for a model in f64, a linear model's row panels, or centres that are read in tiles.
            let (before, copied) =
                (planner.reserved.clone(), self.most.min(planner.allow(self.most.saturating_mul(8)).max(16)));
            planner.reserve(Memory::of::<f64>(&[slab + self.most, self.data.y.dim()]));
            let points = Points::ones(slab, dim);
            Fused::new(planner, &kernel, [&points, &some(copied).widened()], columns, false)?;
            planner.reserve(planner.reserved.clone() - &before);
            Ok(slab)
        })?;
        // Only the folds of the logistic loss predict while a fit holds its memory.
        let held = if falkon.is_logistic { predicting.planned() } else { planner.held.clone() };
        let mut planned = predicting.planned();
        let mut include = |falkon: &Falkon, data| -> Result<()> {
            planned = FalkonPlan::new(planner.beside(&held), falkon, data)?.account.planned.max(&planned);
            Ok(())
        };
        include(&self.last(falkon.clone(), self.validated), data(len, self.most))?;
        if self.chooses() {
            include(&self.trial(falkon, self.validated), data(len.min(self.most_rows()), self.most_chosen))?;
        }
        if self.settings.uses_kmeans {
            let (mut planner, shape) =
                (planner.beside(&planner.held), [len.min(centres::SAMPLED * self.most), self.most, dim]);
            planned = planner
                .fit(job, |planner| centres::plan(planner, shape))
                .map(|_| planner.planned().max(&planned))?;
        }
        self.fitting = planner.beside(&held).allowance(planned.clone());
        let limit = if self.settings.falkon.is_logistic { predicting.planned() } else { planned.clone() };
        self.scorer = Scorer { allowance: planner.allowance(limit), slab };
        self.account = Account { planned, ..planner.finish() };
        Ok(())
    }

    /// Of a fit that serves to choose. They shrink with its centres.
    pub(super) fn most_rows(&self) -> usize {
        LATER[0].min(64 * self.most_chosen.max(32))
    }

    /// Whether anything is left to choose.
    pub(super) fn chooses(&self) -> bool {
        self.settings.penalty.is_none()
            || self.settings.chooses_width()
            || !self.is_count_stated && self.most > DEFAULT_CENTERS
    }

    /// The settings of a fit that serves to choose.
    pub(super) fn trial(&self, mut falkon: Falkon, validated: usize) -> Falkon {
        (falkon.is_logistic, falkon.accuracy, falkon.validated) = (false, 0.0, validated);
        (falkon.method, falkon.max_iterations, falkon.tolerance) = (Some(Method::Direct), Some(10), None);
        falkon.watch = falkon.watch.quiet();
        falkon
    }

    pub(super) fn last(&self, mut falkon: Falkon, validated: usize) -> Falkon {
        falkon.validated = validated;
        falkon
    }

    /// The most memory that it may need, and what it has cost so far.
    pub fn costs(&self) -> Costs {
        self.account.costs()
    }

    /// Chooses and fits. A model that predicts its own training data worse than their mean does is an error.
    ///
    /// The model borrows its centres from `x`.
    pub fn fit(&mut self) -> Result<(Model<'a, T>, Summary)> {
        self.account.start_call();
        self.fitting.engine.ranks().agree(Fit::new(self).and_then(Fit::run))
    }
}
