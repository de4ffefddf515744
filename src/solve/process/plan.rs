//! A Gaussian process that is sized for its data.

use std::fmt;

use super::cholesky::Exact;
use super::iterative::Probed;
use super::likelihood::{Likelihood, Parameters, check_scalar};
use super::vecchia::Vecchia;
use super::{GaussianProcess, ProcessMethod, start};
use crate::api::{Engine, Float, Operand};
use crate::base::{Error, Result, bad_input};
use crate::exec::Memory;
use crate::linalg::Outcome;
use crate::solve::costs::{Account, Costs};
use crate::solve::falkon::Data;
use crate::solve::kernel::{Checked, Kernel};
use crate::solve::model::Model;
use crate::solve::planner::{Allowance, Planner};
use crate::solve::random::Random;
use crate::solve::status::check_amount;
use crate::solve::vecchia::{SetBlocks, check_sizes};

/// The most points for each method, where the user names none.
const MOST_FACTORED: usize = 3000;
const MOST_ITERATED: usize = 10_000;
/// With no more points, a Cholesky factor is as cheap as Vecchia's likelihood.
const FEW: usize = 400;
/// The points of the first stage.
pub const FIRST_POINTS: usize = 1000;
pub const JOB: (&str, &str) = ("the likelihood", "");

/// A log marginal likelihood.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LogLikelihood {
    /// Of the targets, in their own units.
    pub value: f64,
    /// It is 0 but for the iterative method.
    pub standard_error: f64,
    /// By the logarithms of the variance, of each value of the kernel's parameters, and of the noise.
    pub gradient: Vec<f64>,
}

/// How learning ended. The model has what was learned.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ProcessSummary {
    /// Its residual is the gain, in nats for each target, that another step promises.
    pub outcome: Outcome,
    /// The log-likelihood of the targets as independent noise around the process's mean.
    pub baseline: f64,
}

/// A Gaussian process, compiled and sized. Made by [`GaussianProcess::plan`].
pub struct ProcessPlan<'a, T> {
    pub(super) settings: GaussianProcess,
    pub(super) data: Data<'a, T>,
    pub(super) method: ProcessMethod,
    pub(super) allowance: Allowance,
    account: Account,
}

impl<T: Float> fmt::Debug for ProcessPlan<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProcessPlan")
            .field("method", &self.method)
            .field("costs", &self.account.costs())
            .finish_non_exhaustive()
    }
}

impl<'a, T: Float> ProcessPlan<'a, T> {
    pub(super) fn new(
        settings: &GaussianProcess,
        engine: &Engine,
        arrays: [Operand<'a, T>; 2],
        weights: Option<Operand<'a, T>>,
    ) -> Result<Self> {
        let data = Data::new(arrays, weights)?;
        let (len, mut planner) = (data.x.len(), Planner::new(engine, &settings.watch)?);
        check_settings(settings, len)?;
        let (allowance, account) = (planner.allowance(Memory::default()), Account::default());
        let mut plan = Self { settings: settings.clone(), data, method: settings.method, allowance, account };
        let kernel = plan.check(&start::complete(&settings.kernel, plan.data.x.dim()))?;
        let learned = (&kernel, &settings.kernel.unstated()[..]);
        // The targets, the noises, the order, and the model.
        planner = planner.beside(&Memory::of::<f64>(&[len, 2 * plan.data.y.dim() + 3]));
        let methods = match settings.method {
            ProcessMethod::Auto if len <= MOST_FACTORED => {
                vec![ProcessMethod::Cholesky, ProcessMethod::Iterative, ProcessMethod::Vecchia]
            }
            ProcessMethod::Auto if len <= MOST_ITERATED => {
                vec![ProcessMethod::Iterative, ProcessMethod::Vecchia]
            }
            ProcessMethod::Auto => vec![ProcessMethod::Vecchia],
            method => vec![method],
        };
        let mut fitted = Ok(());
        for method in methods {
            let job = format!("a Gaussian process on {len} points by the method `{method}`");
            plan.method = method;
            fitted = planner.fit(
                (&job, if method == ProcessMethod::Vecchia { "" } else { "use `vecchia`" }),
                |planner| {
                    planner
                        .temporary(|planner| SetBlocks::new(planner, &kernel, [len.min(FIRST_POINTS), 1]))?;
                    if !plan.is_small() {
                        planner
                            .temporary(|planner| Vecchia::plan(planner, learned, len, settings.neighbors))?;
                    }
                    plan.exact(planner, learned).map(drop)
                },
            );
            if fitted.is_ok() {
                break;
            }
        }
        fitted.map(|()| Self {
            allowance: planner.allowance(planner.planned()),
            account: planner.finish(),
            ..plan
        })
    }

    /// The memory that it needs, and what it has cost so far.
    pub fn costs(&self) -> Costs {
        self.account.costs()
    }

    /// The method that it uses.
    pub fn method(&self) -> ProcessMethod {
        self.method
    }

    /// Learns what is not stated. A search that does not converge is no error: its [`Outcome`] says so.
    ///
    /// The model borrows its points from `x`.
    pub fn fit(&mut self) -> Result<(Model<'a, T>, ProcessSummary)> {
        self.account.start_call();
        self.allowance.engine.ranks().agree(self.prepare().and_then(|prepared| self.learn(prepared)))
    }

    /// The likelihood at these values. With a noise for each point, `noise` is a factor on those.
    ///
    /// Its gradient is by all the parameters, so it is planned anew within the engine's budget.
    pub fn log_likelihood(&self, kernel: &Kernel, variance: f64, noise: f64) -> Result<LogLikelihood> {
        let evaluate = || {
            check_settings(&self.settings.clone().variance(variance).noise(&[noise]), self.data.x.len())?;
            let (prepared, at) =
                (self.prepare()?, Parameters { kernel: kernel.clone(), variance, ratio: noise / variance });
            let names: Vec<_> = kernel.params().map(|(name, _)| name.to_owned()).collect();
            let learned = (&self.check(kernel)?, &names[..]);
            let mut planner =
                Planner::new(&self.allowance.engine, &self.allowance.watch)?.beside(&self.allowance.held);
            let mut likelihood = match planner.fit(JOB, |planner| self.exact(planner, learned))? {
                Some(exact) => exact,
                None => Box::new(self.vecchia(planner, learned, self.data.x.len())?),
            };
            let mut stage = self.stage(&mut *likelihood, &prepared.data, self.data.x.len(), 0.0);
            let terms = stage.prepare(&at).and_then(|()| stage.evaluate(&at, true))?;
            let by_kernel = kernel
                .params()
                .flat_map(|(_, values)| values)
                .zip(&terms.by_kernel)
                .map(|(value, slope)| value * slope);
            let by_variance = terms.by_variance(variance, prepared.scales.len()) - terms.by_ratio;
            let gradient = [by_variance].into_iter().chain(by_kernel).chain([terms.by_ratio]).collect();
            Ok(LogLikelihood { gradient, ..prepared.log_likelihood(&terms, variance) })
        };
        self.allowance.engine.ranks().agree(evaluate())
    }

    pub(super) fn is_small(&self) -> bool {
        self.method == ProcessMethod::Cholesky && self.data.x.len() <= FEW
    }

    pub(super) fn check(&self, kernel: &Kernel) -> Result<Checked<f64>> {
        let checked = check_scalar(kernel, self.data.x.dim())?;
        // Only the iterative method has products to interpolate.
        checked.clone().with_accuracy(self.settings.accuracy).map(|_| checked)
    }

    /// The method's likelihood, unless that is Vecchia's.
    pub(super) fn exact(
        &self,
        planner: &mut Planner<'_>,
        (kernel, names): (&Checked<f64>, &[String]),
    ) -> Result<Option<Box<dyn Likelihood + 'a>>> {
        let (x, outputs) = (&self.data.x.widened(), self.data.y.dim());
        Ok(match self.method {
            ProcessMethod::Cholesky => Some(Box::new(Exact::plan(planner, (kernel, names), x, outputs)?)),
            ProcessMethod::Iterative => {
                let kernel = &kernel.clone().with_accuracy(self.settings.accuracy)?;
                Some(Box::new(Probed::plan(planner, (kernel, names), x, outputs, self.settings.seed)?))
            }
            _ => None,
        })
    }

    /// On `len` of the points.
    pub(super) fn vecchia(
        &self,
        mut planner: Planner<'_>,
        learned: (&Checked<f64>, &[String]),
        len: usize,
    ) -> Result<Vecchia> {
        let order = Random(self.settings.seed).permutation(self.data.x.len());
        let order = if len < order.len() { order[..len].into() } else { order };
        Ok(planner
            .fit(JOB, |planner| Vecchia::plan(planner, learned, len, self.settings.neighbors))?
            .in_order(order))
    }
}

fn check_settings(settings: &GaussianProcess, len: usize) -> Result<()> {
    check_sizes(len, settings.neighbors)?;
    let whole = start::complete(&settings.kernel, 1);
    if let Some(name) =
        whole.unstated().iter().find(|name| whole.value(name).is_some_and(|start| start.contains(&0.0)))
    {
        return Err(bad_input!("`{name}` cannot be learned from 0")
            .advise("give a start with the sign that it is to have"));
    }
    let noises = settings.noise.as_deref().unwrap_or(&[0.0]);
    noises.iter().try_for_each(|&noise| check_amount("noise", noise))?;
    match settings.variance {
        Some(variance) if !variance.is_normal() || variance < 0.0 => {
            Err(bad_input!("the variance must be finite and above 0, not {variance}"))
        }
        _ if settings.neighbors == 0 => Err(Error::input("a Gaussian process needs at least one neighbour")),
        _ if ![1, len].contains(&noises.len()) => {
            Err(bad_input!("the noise has {} values, and x has {len} rows", noises.len())
                .advise("give one value, or one for each row"))
        }
        _ => Ok(()),
    }
}
