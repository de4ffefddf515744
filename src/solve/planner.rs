//! Fits a solver's buffers and plans into the engine's budget.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Instant;

use keopsc_runtime::cuda::Gpu;

use super::costs::{Account, Meter};
use super::status::{Stage, Watch};
use crate::api::{Args, Destination, Engine, Float, Output, Plan, Reduction};
use crate::base::{ErrorKind, Result, bad_input};
use crate::exec::cuda::blas::{self, Blas};
use crate::exec::{Allocator, Budget, Fit, Lease, Memory, Place, fit, system};
use crate::linalg::Vectors;
use crate::linalg::dense::{self, Offload};

/// At this level every tile is as small as it can be. Each level before it has half the memory of the last.
const SMALLEST: u32 = 18;
const STILL_FAST: u32 = 3;
/// What one reduction may take at level 0.
const PLAN_BYTES: usize = 256 << 20;

/// The rows from which a factor goes to the GPU, and from which `Device::Auto` loads the libraries for that.
const OFFLOADED: [usize; 2] = [256, 2048];
/// From this many, the host takes long enough for a warning if they are missing.
const SLOW_ON_HOST: usize = 10_000;

/// A plan whose workspace counts as the solver's.
pub struct Metered<T> {
    pub plan: Plan<T>,
    pub meter: Meter,
    workspace: Lease,
}

impl<T: Float> Metered<T> {
    pub fn run(&mut self, args: &Args<'_, T>, out: Destination<'_, T>) -> Result<()> {
        self.run_all(args, &mut [out])
    }

    pub fn run_all(&mut self, args: &Args<'_, T>, out: &mut [Destination<'_, T>]) -> Result<()> {
        self.plan.run_into_all(args, out).map(|()| self.workspace.set(self.plan.used()))
    }

    /// As [`Self::evaluate`], into new arrays.
    pub fn evaluate_all(&mut self, args: &Args<'_, T>) -> Result<Vec<Output<T>>> {
        let outputs = self.plan.run(args)?;
        self.workspace.set(self.plan.used());
        self.meter.add_pairs(self.plan.report().pairs_evaluated());
        Ok(outputs)
    }

    /// As [`Self::run`], where each of its pairs is an evaluation of the kernel.
    pub fn evaluate(&mut self, args: &Args<'_, T>, out: Destination<'_, T>) -> Result<()> {
        self.run(args, out).map(|()| self.meter.add_pairs(self.plan.report().pairs_evaluated()))
    }
}

/// Memory that a plan has set aside for parts that it makes later, one after another.
#[derive(Clone)]
pub struct Allowance {
    pub engine: Engine,
    pub watch: Watch,
    pub meter: Meter,
    pub limit: Memory,
    /// The part of the limit that the plan itself holds.
    pub held: Memory,
}

impl Allowance {
    pub fn planner(&self) -> Planner<'_> {
        let account = Account { meter: self.meter.clone(), ..Account::default() };
        Planner::within(&self.engine, &self.watch, account, [self.limit.clone(), self.limit.clone()])
            .beside(&self.held)
    }
}

/// Makes the parts of a solver, at one level of thrift. Each part reserves what it will allocate on first use.
pub struct Planner<'a> {
    pub engine: &'a Engine,
    pub watch: &'a Watch,
    /// Whether the next plan is the whole job, so that its progress is the solver's.
    pub reports_pairs: bool,
    /// Whether what it builds multiplies or factors matrices on the host.
    pub uses_faer: bool,
    pub account: Account,
    pub reserved: Memory,
    /// What others hold of the budget.
    pub held: Memory,
    /// The most that is held before the latest parts allocate.
    earlier: Memory,
    /// Whether the parts may stay on the GPU, and whether any does.
    may_reside: bool,
    resides: bool,
    level: u32,
    /// What may be taken for speed, and what may be taken at all.
    budget: Memory,
    limit: Memory,
}

impl<'a> Planner<'a> {
    pub fn new(engine: &'a Engine, watch: &'a Watch) -> Result<Self> {
        let (stated, free) = (engine.budget().bytes(), system::host_free());
        let mut limit = Memory::host(free.min(stated));
        for gpu in engine.gpus() {
            limit = limit.with(Some(gpu), system::share(Some(gpu), gpu.memory()?.0).min(stated));
        }
        let budget = limit.clone().with(None, system::share(None, free).min(stated));
        Ok(Self::within(engine, watch, Account::default(), [budget, limit]))
    }

    fn within(engine: &'a Engine, watch: &'a Watch, account: Account, [budget, limit]: [Memory; 2]) -> Self {
        let (reports_pairs, uses_faer, reserved, held, earlier, level) = Default::default();
        Self {
            engine,
            watch,
            reports_pairs,
            uses_faer,
            account,
            reserved,
            held,
            earlier,
            may_reside: false,
            resides: false,
            level,
            budget,
            limit,
        }
    }

    /// Another planner with the same budget and meter, for a part that lives beside this memory.
    pub fn beside(&self, held: &Memory) -> Self {
        let limits = [self.budget.clone(), self.limit.clone()];
        Self { held: held.clone(), ..Self::within(self.engine, self.watch, self.account.clone(), limits) }
    }

    pub fn allocator(&self) -> Allocator {
        self.account.meter.allocator.clone()
    }

    /// Reserves what `build` takes, for parts of that size or less that are made later on this engine.
    pub fn defer(&mut self, on: &Engine, build: impl FnOnce(&mut Self) -> Result<()>) -> Result<Allowance> {
        let (before, earlier) = (self.reserved.clone(), std::mem::take(&mut self.earlier));
        build(self)?;
        self.reserved = std::mem::replace(&mut self.earlier, earlier).max(&self.reserved);
        Ok(Allowance {
            engine: on.clone(),
            held: Memory::default(),
            ..self.allowance(self.reserved.clone() - &before)
        })
    }

    pub fn allowance(&self, limit: Memory) -> Allowance {
        let (engine, watch, meter) = (self.engine.clone(), self.watch.clone(), self.account.meter.clone());
        Allowance { engine, watch, meter, limit, held: self.held.clone() }
    }

    /// All of the budget, for parts that state no memory in advance.
    pub fn whole(&self) -> Allowance {
        self.allowance(self.limit.clone())
    }

    /// The most that its parts hold at once.
    pub fn planned(&self) -> Memory {
        self.reserved.clone().max(&self.earlier)
    }

    /// As much of this as the budget has.
    pub fn afford(&self, wanted: Memory) -> Memory {
        wanted.min(&self.budget)
    }

    /// What something that would like this many bytes may take.
    pub fn allow(&self, bytes: usize) -> usize {
        if self.level == SMALLEST { 0 } else { bytes >> self.level }
    }

    pub fn reserve(&mut self, memory: Memory) {
        self.reserved = memory + &self.reserved;
    }

    /// What the budget leaves in a place.
    pub fn spare(&self, place: Place<'_>) -> usize {
        self.budget.on(place).saturating_sub(self.reserved.on(place))
    }

    /// Builds a part that is dropped before the later ones allocate.
    pub fn temporary<P>(&mut self, build: impl FnOnce(&mut Self) -> Result<P>) -> Result<P> {
        let (before, built) = (self.reserved.clone(), build(self));
        self.earlier = std::mem::replace(&mut self.reserved, before).max(&self.earlier);
        built
    }

    /// Plans on the engine or on one of its devices.
    pub fn plan<T: Float>(
        &mut self,
        on: &Engine,
        reduction: &Reduction,
        args: &Args<'_, T>,
    ) -> Result<Metered<T>> {
        // The far field needs memory for each point.
        let wanted = if reduction.settings().accuracy > 0.0 {
            PLAN_BYTES.max(self.spare(None) / 2)
        } else {
            PLAN_BYTES
        };
        let mut plan = on.plan_within(reduction, args, self.allow(wanted))?;
        self.reserve(plan.planned());
        self.account.meter.add_plan(plan.engine(), &plan.report());
        if self.watch.is_set() {
            let watch = if self.reports_pairs { self.watch.clone() } else { self.watch.quiet() };
            plan.on_progress(move |pairs| {
                let result = watch.report(Stage::Evaluating, pairs.done() as usize, pairs.total() as usize);
                result.map_or(ControlFlow::Break(()), ControlFlow::Continue)
            });
        }
        let meter = self.account.meter.clone();
        Ok(Metered { plan, workspace: meter.allocator.lease(), meter })
    }

    /// Where an iterative solver keeps its vectors, for a matrix of this shape: on the GPU, if it has one to itself and
    /// the products do not interpolate. [`Self::fit`] asks again, and offers the host, if the parts do not fit there.
    pub fn vectors(&mut self, [rows, columns]: [usize; 2], is_wanted: bool) -> Result<Vectors> {
        let engine = self.engine;
        let ([gpu], 1, true) = (engine.gpus(), engine.ranks().size(), self.may_reside && is_wanted) else {
            return Ok(Vectors::default());
        };
        self.resides = true;
        let blas = self.blas(gpu, rows.max(columns))?;
        self.reserve(blas.memory());
        Ok(Vectors(Some(blas)))
    }

    fn blas(&self, gpu: &Arc<Gpu>, rows: usize) -> Result<Blas> {
        let start = Instant::now();
        let (module, compiled) = self.engine.module(gpu, blas::NAME, blas::SOURCE)?;
        self.account.meter.add_compiled(compiled, start.elapsed().as_secs_f64());
        Blas::new(gpu, &module, self.allocator(), rows)
    }

    /// Spends spare memory on making factors of this size on the GPU, from panels of this height. It needs `beside` too,
    /// and may use what is `idle` meanwhile.
    pub fn offload<T: Float>(
        &mut self,
        shape @ [size, _]: [usize; 2],
        [beside, idle]: [usize; 2],
    ) -> Result<Option<Offload<T>>> {
        let engine = self.engine;
        let pays = size >= OFFLOADED[usize::from(engine.is_auto())] && engine.ranks().size() == 1;
        let Some((libraries, gpu)) = pays.then(|| engine.libraries().zip(engine.gpus().first())).flatten()
        else {
            return Ok(None);
        };
        if size >= SLOW_ON_HOST {
            libraries.warn_if_missing();
        }
        let blas = match libraries.has_cublas().then(|| self.blas(gpu, size)) {
            Some(Err(error)) if engine.is_auto() || error.kind() == ErrorKind::Unavailable => None,
            loaded => loaded.transpose()?,
        };
        let offload = blas.map(|blas| Offload::new(blas, libraries.clone(), self.allocator(), shape));
        let Some(offload) = offload else { return Ok(None) };
        let memory = offload.memory() + Memory::host(beside).on_gpu(gpu) - &Memory::host(idle).on_gpu(gpu);
        let fits = [None, Some(gpu)].into_iter().all(|place| memory.on(place) <= self.spare(place));
        Ok(fits.then(|| self.reserve(memory)).map(|()| offload))
    }

    /// Builds at the first level that fits, on all ranks. A refusal names the `job`, and offers the `advice`.
    pub fn fit<P>(
        &mut self,
        (job, advice): (&str, &str),
        mut build: impl FnMut(&mut Self) -> Result<P>,
    ) -> Result<P> {
        let (engine, mut least) = (self.engine, Memory::host(usize::MAX));
        let (fast, slow) = ((self.budget.clone(), STILL_FAST), (self.limit.clone(), SMALLEST));
        for ((budget, deepest), may_reside) in [(&fast, true), (&fast, false), (&slow, true), (&slow, false)]
        {
            // If nothing took the offer of the GPU, this would build the same again.
            if !may_reside && !self.resides {
                continue;
            }
            (self.may_reside, self.resides) = (may_reside, false);
            let plans = (0..=*deepest).map(|level| {
                (self.level, self.reserved, self.earlier) = (level, self.held.clone(), Memory::default());
                Ok((build(self)?, self.planned()))
            });
            let Fit { plan, memory, fits } = match fit(budget, Some(engine.ranks()), plans) {
                // The other way may need no kernel that is missing, or can run on the CPU.
                Err(error)
                    if self.resides && (engine.is_auto() || error.kind() == ErrorKind::Unavailable) =>
                {
                    tracing::debug!("the solver's vectors stay on the host: {error}");
                    continue;
                }
                fitted => fitted?,
            };
            if fits && self.uses_faer {
                self.budget.host =
                    self.budget.host.min(dense::free_beside_products(engine.pool(), memory.host)?);
            }
            if fits {
                return Ok(plan);
            }
            if memory.largest() <= least.largest() {
                least = memory;
            }
        }
        let mut places = [None].into_iter().chain(engine.gpus().iter().map(Some));
        let place = places.find(|&place| least.on(place) > self.limit.on(place)).flatten();
        let (needed, free, smallest) = (least.on(place), self.limit.on(place), least.largest());
        let (mut shortage, mut advice) = (format!("only {} can be had", in_words(free)), advice.to_owned());
        if engine.budget() == Budget::Stated(free) {
            let or = if advice.is_empty() { "" } else { "; or " };
            shortage = format!("a memory budget of {free} bytes is too small");
            advice = format!("the smallest that works is {smallest} bytes{or}{advice}");
        }
        let place = place.map_or("", |_| " on a GPU");
        Err(bad_input!("{job} needs {} of memory{place} ({needed} bytes), and {shortage}", in_words(needed))
            .with_help((!advice.is_empty()).then_some(advice)))
    }

    pub fn finish(self) -> Account {
        Account { planned: self.planned(), ..self.account }
    }
}

fn in_words(bytes: usize) -> String {
    let power = (bytes.max(1).ilog10() / 3).min(6);
    let amount = bytes as f64 / 1000f64.powi(power as i32);
    let unit = ["B", "kB", "MB", "GB", "TB", "PB", "EB"][power as usize];
    format!("{amount:.*} {unit}", usize::from(power > 0 && amount < 100.0))
}
