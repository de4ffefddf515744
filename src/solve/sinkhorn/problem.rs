//! One transport between two clouds: its potentials, and what every method does with them.
//!
//! Potentials are kept over ε, so the plan is a·b·exp(f + g - cost/ε). A side whose marginal has the penalty ρ·KL has the
//! softness λ = ε/ρ, which is 0 if the marginal must be met. The plan is then to have the weights times exp(-λ·f).

use super::algebra::{Algebra, Vector};
use super::cost::{Cost, Tuning};
use super::measure::Measure;
use super::once::JOB;
use super::passes::{self, Job, Passes};
use crate::base::{Error, ErrorKind, Result};
use crate::exec::cuda::blas::Entrywise;
use crate::linalg::Outcome;
use crate::solve::planner::{Allowance, Planner};

/// Those of a [`Side`].
const VECTORS: usize = 6;

/// A plan that keeps less than this share of the mass has met any marginal. Exponents are held back a little below it.
const NOTHING: f64 = 1e-60;

/// What the transports of one divergence share.
#[derive(Clone, Copy)]
pub struct Setup<'a> {
    pub allowance: &'a Allowance,
    pub cost: &'a Cost,
    pub tuning: Tuning,
    /// 1/ρ of each side.
    pub rates: [f64; 2],
    /// The last ε.
    pub eps: f64,
    pub tolerance: f64,
}

pub struct Side {
    pub weights: Vector,
    log_weights: Vector,
    pub potential: Vector,
    /// Its latest log-sums.
    pub sums: Vector,
    pub scratch: Vector,
    pub spare: Vector,
    mass: f64,
}

pub struct Problem<'a> {
    pub setup: Setup<'a>,
    pub algebra: Algebra,
    pub sides: [Side; 2],
    pub eps: f64,
    measures: [&'a Measure; 2],
    passes: Box<dyn Passes>,
}

/// The potentials over ε with which a method has ended.
#[derive(Clone)]
pub struct Solution {
    /// What each side's last log-sums were taken of, on the other side.
    pub read: [Vec<f64>; 2],
    pub potentials: [Vec<f64>; 2],
    /// The side whose marginal these potentials meet exactly, if any.
    pub exact: Option<usize>,
    pub tuning: Tuning,
    pub outcome: Outcome,
}

/// Plans a problem between clouds of these shapes.
pub fn reserve(
    planner: &mut Planner<'_>,
    (cost, tuning): (&Cost, Tuning),
    shapes: [[usize; 2]; 2],
) -> Result<(Algebra, Box<dyn Passes>)> {
    let (algebra, passes) = passes::plan(planner, (cost, tuning), shapes)?;
    planner.reserve(algebra.memory(shapes[0][0].saturating_add(shapes[1][0]), VECTORS));
    Ok((algebra, passes))
}

impl<'a> Problem<'a> {
    /// The potentials start at 0. `beside` reserves what the method will allocate.
    pub fn new<R>(
        setup: Setup<'a>,
        measures: [&'a Measure; 2],
        eps: f64,
        beside: impl Fn(&mut Planner<'_>, &Algebra) -> R,
    ) -> Result<(Self, R)> {
        let setup = Setup { tuning: setup.tuning.for_clouds(measures), ..setup };
        let shapes = measures.map(|own| [own.len(), own.dim()]);
        let (algebra, mut passes, reserved) = setup.allowance.planner().fit(JOB, |planner| {
            let (algebra, passes) = reserve(planner, (setup.cost, setup.tuning), shapes)?;
            let reserved = beside(planner, &algebra);
            Ok((algebra, passes, reserved))
        })?;
        passes.start(measures)?;
        let side = |measure: &Measure| {
            let zeros = || algebra.zeros(measure.len());
            let (mut weights, mut log_weights) = (zeros()?, zeros()?);
            algebra.write(&mut weights, &measure.weights)?;
            algebra
                .write(&mut log_weights, &measure.weights.iter().map(|own| own.ln()).collect::<Vec<_>>())?;
            let (potential, sums, scratch, spare) = (zeros()?, zeros()?, zeros()?, zeros()?);
            Ok::<_, Error>(Side { weights, log_weights, potential, sums, scratch, spare, mass: measure.mass })
        };
        let sides = [side(measures[0])?, side(measures[1])?];
        Ok((Self { setup, algebra, sides, eps, measures, passes }, reserved))
    }

    pub fn softness(&self, side: usize) -> f64 {
        self.eps * self.setup.rates[side]
    }

    /// The best potential for the other side's is the log-sum times minus this.
    pub fn damping(&self, side: usize) -> f64 {
        (1.0 + self.softness(side)).recip()
    }

    /// It keeps the potentials, in the cost's own units.
    pub fn set_eps(&mut self, eps: f64) -> Result<()> {
        let factor = std::mem::replace(&mut self.eps, eps) / eps;
        self.sides.iter_mut().try_for_each(|side| self.algebra.affine(&mut side.potential, factor, 0.0))
    }

    /// Takes the log-sums at the points of one side.
    pub fn pass(&mut self, side: usize) -> Result<()> {
        let [own, other] = self.sides.get_disjoint_mut([side, 1 - side]).expect("they differ");
        let job = Job { cost: self.setup.cost, measures: self.measures, side, eps: self.eps };
        let shift = other.exponents(&self.algebra)?;
        self.passes.run(job, &other.scratch, &mut own.sums)?;
        self.algebra.affine(&mut own.sums, 1.0, shift)
    }

    /// Gives one side the best potential for its latest log-sums.
    pub fn update(&mut self, side: usize) -> Result<()> {
        let (damping, own) = (self.damping(side), &mut self.sides[side]);
        self.algebra.set(&mut own.potential, -damping, &own.sums)
    }

    /// The mass that the plan is to have on one side. It leaves exp(-λ·f) in that side's scratch.
    pub fn target(&mut self, side: usize) -> Result<f64> {
        let (softness, own) = (self.softness(side), &mut self.sides[side]);
        self.algebra.set(&mut own.scratch, -softness, &own.potential)?;
        if softness == 0.0 {
            return self.algebra.affine(&mut own.scratch, 0.0, 1.0).map(|()| own.mass);
        }
        self.algebra.apply(&mut own.scratch, Entrywise::Exp)?;
        self.algebra.dot(&own.scratch, &own.weights)
    }

    /// The share of its mass by which one side misses its marginal, by its latest log-sums; and that mass. For each point,
    /// over its weight, it leaves the target in the scratch, and the size of the miss in the spare vector. `signed` gets target less marginal.
    pub fn miss(&mut self, side: usize, signed: Option<&mut Vector>) -> Result<(f64, f64)> {
        let (mass, algebra, own) = (self.target(side)?, &self.algebra, &mut self.sides[side]);
        algebra.set(&mut own.spare, 1.0, &own.potential)?;
        algebra.combine(&mut own.spare, 1.0, 1.0, &own.sums)?;
        algebra.apply(&mut own.spare, Entrywise::Exp)?;
        algebra.combine(&mut own.spare, -1.0, 1.0, &own.scratch)?;
        signed.into_iter().try_for_each(|out| algebra.set(out, 1.0, &own.spare))?;
        algebra.apply(&mut own.spare, Entrywise::Abs)?;
        Ok((own.mean(algebra, &own.spare)? * own.mass / mass.max(NOTHING * own.mass), mass))
    }

    /// About how far rounding moves one side's latest log-sums.
    pub fn rounding(&mut self, side: usize) -> Result<f64> {
        let [own, other] = self.sides.get_disjoint_mut([side, 1 - side]).expect("they differ");
        let (algebra, shift) = (&self.algebra, other.mean(&self.algebra, &other.potential)?);
        algebra.set(&mut own.scratch, 1.0, &own.sums)?;
        algebra.set(&mut other.scratch, 1.0, &other.potential)?;
        // The logarithms of the weights add about this.
        let mut size = 8.0;
        for side in [own, other] {
            algebra.affine(&mut side.scratch, 1.0, -shift)?;
            algebra.apply(&mut side.scratch, Entrywise::Abs)?;
            size += side.mean(algebra, &side.scratch)?;
        }
        Ok(0.5 * size * if self.setup.tuning.is_single { f32::EPSILON.into() } else { f64::EPSILON })
    }

    /// The typical number of the other side's points among which one point shares its mass, by its latest log-sums.
    pub fn perplexity(&mut self, side: usize) -> Result<f64> {
        let [own, other] = self.sides.get_disjoint_mut([side, 1 - side]).expect("they differ");
        let (algebra, job) = (
            &self.algebra,
            Job { cost: self.setup.cost, measures: self.measures, side, eps: self.eps / 2.0 },
        );
        let shift = other.exponents(algebra)?;
        // This adds up the squares of the shares.
        algebra.affine(&mut other.scratch, 2.0, 0.0)?;
        self.passes.run(job, &other.scratch, &mut own.scratch)?;
        Ok((2.0 * (own.mean(algebra, &own.sums)? - shift) - own.mean(algebra, &own.scratch)?).exp())
    }

    /// Ends with one more update of the side that is to be `exact`, or else of both, from their latest log-sums.
    pub fn finish(mut self, exact: Option<usize>, outcome: Outcome) -> Result<Solution> {
        let both = |own: &Self| {
            Ok::<_, Error>([
                own.algebra.read(&own.sides[0].potential)?,
                own.algebra.read(&own.sides[1].potential)?,
            ])
        };
        let read = both(&self)?;
        (0..2)
            .filter(|&side| exact.is_none_or(|exact| exact == side))
            .try_for_each(|side| self.update(side))?;
        Ok(Solution { read, potentials: both(&self)?, exact, tuning: self.setup.tuning, outcome })
    }
}

impl Side {
    /// It fails if one of them is not finite.
    fn mean(&self, algebra: &Algebra, values: &Vector) -> Result<f64> {
        Some(algebra.dot(values, &self.weights)? / self.mass)
            .filter(|mean| mean.is_finite())
            .ok_or_else(overflow)
    }

    /// Leaves them in the scratch, less a constant that keeps them small, and gives that.
    fn exponents(&mut self, algebra: &Algebra) -> Result<f64> {
        let shift = self.mean(algebra, &self.potential)?;
        algebra.set(&mut self.scratch, 1.0, &self.potential)?;
        algebra.affine(&mut self.scratch, 1.0, -shift)?;
        algebra.combine(&mut self.scratch, 1.0, 1.0, &self.log_weights).map(|()| shift)
    }
}

pub fn overflow() -> Error {
    Error::new(ErrorKind::Failed, "the potentials overflow").advise("scale the points, or use a larger blur")
}
