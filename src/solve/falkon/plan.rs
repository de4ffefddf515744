//! A Falkon fit that is sized for its data. One in `f32` goes over to `f64` where that is what the answer takes.

use std::fmt;
use std::sync::Arc;

use super::method::IN_RESERVE;
use super::solver::{Fitted, Solver};
use super::{Data, Falkon, Method};
use crate::api::Float;
use crate::base::{Dtype, ErrorKind, Result};
use crate::exec::Memory;
use crate::linalg::{Outcome, Stop};
use crate::solve::costs::{Account, Costs};
use crate::solve::matrix::Storage;
use crate::solve::model::Model;
use crate::solve::planner::{Allowance, Planner};
use crate::solve::status::check_amount;

/// `f32` serves if every centre adds this share of its diagonal entry to the others.
const RESOLVED: f64 = 1e-3;

/// A Falkon fit, compiled and sized. Made by [`Falkon::plan`].
///
/// The first fit checks the data, and factors the centres' matrix. Later fits, with other penalties, reuse that factor,
/// the normal equations or the stored kernel, and all the memory.
pub struct FalkonPlan<'a, T> {
    settings: Falkon,
    data: Data<'a, T>,
    solver: Precision<'a, T>,
    allowance: Allowance,
    may_widen: bool,
    pub(in crate::solve) account: Account,
}

enum Precision<'a, T> {
    Own(Box<Solver<'a, T>>),
    Double(Box<Solver<'a, f64>>),
}

macro_rules! in_either {
    ($precision:expr, $solver:ident => $body:expr) => {
        match $precision {
            Precision::Own($solver) => $body,
            Precision::Double($solver) => $body,
        }
    };
}

impl<T: Float> fmt::Debug for FalkonPlan<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FalkonPlan")
            .field("kernel", &self.settings.kernel)
            .field("costs", &self.account.costs())
            .finish_non_exhaustive()
    }
}

impl<'a, T: Float> FalkonPlan<'a, T> {
    pub(in crate::solve) fn new(
        mut planner: Planner<'_>,
        settings: &Falkon,
        data: Data<'a, T>,
    ) -> Result<Self> {
        check_amount("jitter", settings.jitter)?;
        check_amount("tolerance", settings.tolerance.unwrap_or(0.0))?;
        let solver = Precision::Own(Box::new(Solver::plan(&mut planner, settings, &data)?));
        let (may_widen, mut planned) = (T::DTYPE == Dtype::F32, planner.planned());
        if may_widen && Memory::of::<f64>(&[data.centres.len(); 2]).host <= IN_RESERVE {
            planned = planner.afford(planned.clone() + &planned - &planner.held).max(&planned);
        }
        let allowance = planner.allowance(planned.clone());
        Ok(Self {
            settings: settings.clone(),
            data,
            solver,
            allowance,
            may_widen,
            account: Account { planned, ..planner.finish() },
        })
    }

    /// The memory that it needs, and what it has cost so far.
    pub fn costs(&self) -> Costs {
        self.account.costs()
    }

    /// How the kernel between the points and the centres is kept.
    pub fn storage(&self) -> Storage {
        in_either!(&self.solver, solver => solver.storage())
    }

    /// The rows that are the centres.
    pub fn center_rows(&self) -> &[usize] {
        self.data.rows.as_deref().unwrap_or_default()
    }

    /// The jitter that the first fit took.
    pub fn jitter(&self) -> Option<f64> {
        self.rank().map(|_| self.settings.jitter)
    }

    /// How many centres add something to the others, once it has fitted. The rest get coefficients of 0.
    pub fn rank(&self) -> Option<usize> {
        in_either!(&self.solver, solver => solver.factors.as_ref().map(|factors| factors.rank))
    }

    /// Fits with this penalty. A fit that does not converge is no error: its [`Outcome`] says so.
    ///
    /// The model borrows its centres from `x`.
    pub fn fit(&mut self, penalty: f64) -> Result<(Model<'a, T>, Outcome)> {
        self.account.start_call();
        let result = self.solve(penalty).and_then(|outcome| Ok((self.model()?, outcome)));
        self.allowance.engine.ranks().agree(result)
    }

    /// Factors the centres' matrix, and gives the mean of its diagonal.
    pub(in crate::solve) fn prepare(&mut self) -> Result<f64> {
        let mut prepared = in_either!(&mut self.solver, solver => solver.prepare());
        let is_lost = match (&prepared, &self.solver) {
            (Ok(Ok(())), Precision::Own(solver)) => {
                solver.factors.iter().any(|factors| factors.smallest < RESOLVED)
            }
            (prepared, _) => matches!(prepared, Ok(Err(_))),
        };
        if is_lost && self.widen()? {
            prepared = in_either!(&mut self.solver, solver => solver.prepare());
        }
        prepared??;
        Ok(in_either!(&self.solver, solver => solver.factors.as_ref().map_or(1.0, |factors| factors.typical)))
    }

    pub(in crate::solve) fn solve(&mut self, penalty: f64) -> Result<Outcome> {
        check_amount("penalty", penalty).and_then(|()| self.prepare())?;
        let outcome = in_either!(&mut self.solver, solver => solver.solve(penalty))?;
        if matches!(outcome.stop(), Stop::Stalled | Stop::Singular) && self.widen()? {
            self.solve(penalty)
        } else {
            Ok(outcome)
        }
    }

    /// Goes over to `f64`, if it is in `f32` and has the memory.
    fn widen(&mut self) -> Result<bool> {
        if !std::mem::take(&mut self.may_widen) {
            return Ok(false);
        }
        let mut settings = self.settings.clone();
        if settings.validated > 0 && self.storage() == Storage::Direct {
            settings.method = Some(Method::Direct);
        }
        match Solver::plan(&mut self.allowance.planner(), &settings, &self.data.widened()) {
            Ok(solver) => self.solver = Precision::Double(Box::new(solver)),
            Err(error) if error.kind() == ErrorKind::Input => {
                keopsc_cache::warn!("the fit stays in f32, which does not resolve its centres: {error}");
            }
            Err(error) => return Err(error),
        }
        Ok(matches!(self.solver, Precision::Double(_)))
    }

    /// Of the latest solve.
    pub(in crate::solve) fn model(&mut self) -> Result<Model<'a, T>> {
        let solution = in_either!(&mut self.solver, solver => solver.solution())?;
        let mut model = Model::new(self.settings.kernel.clone(), self.data.centres.clone(), solution)?;
        (model.header.scaling, model.header.is_logistic) =
            (self.settings.scaling.clone(), self.settings.is_logistic);
        Ok(model)
    }

    /// Of the latest solve, which was planned as a direct one.
    pub(in crate::solve) fn fitted(&mut self, rows: &Arc<[usize]>) -> Result<Fitted> {
        in_either!(&mut self.solver, solver => solver.fitted(rows))
    }
}
