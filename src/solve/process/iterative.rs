//! The exact likelihood by conjugate gradients, with random probes for the log-determinant and for the traces of its gradient.
//!
//! The probes have the preconditioner P as their covariance, so Lanczos's quadrature has only log det P⁻¹·B left to estimate.

use super::likelihood::{Gradient, Likelihood, Observations, Parameters, Terms, not_definite, nugget};
use crate::api::{Args, Engine, Operand};
use crate::base::{Error, ErrorKind, Result};
use crate::exec::{Allocator, Buffer, Memory};
use crate::linalg::cg::{CgState, Rule, Tridiagonal, dots};
use crate::linalg::{Preconditioner, Stop, Vectors};
use crate::solve::kernel::{COTANGENT, Checked, VECTOR};
use crate::solve::matrix::KernelMatrix;
use crate::solve::planner::{Allowance, Planner};
use crate::solve::points::Points;
use crate::solve::random::Random;
use crate::solve::status::Watch;
use crate::solve::system::{Diagonal, Krylov, LowRankVecchia, Shifted, Sizes};

/// With one output they make 16 columns.
const PROBES: usize = 15;
const MAX_ITERATIONS: usize = 2000;
/// What a solve may leave of a quadratic form, in nats, for the likelihood and for predictions.
const FOR_LIKELIHOOD: f64 = 1e-2;
pub const FOR_PREDICTIONS: f64 = 1e-7;

/// Solves with B.
pub struct Iterated<'a> {
    engine: Engine,
    watch: Watch,
    allocator: Allocator,
    shape: [usize; 2],
    accuracy: f64,
    preconditioner: LowRankVecchia<'a>,
    matrix: KernelMatrix<'a, f64>,
    diagonal: Buffer<f64>,
    vectors: Vectors,
}

impl<'a> Iterated<'a> {
    pub fn plan(
        planner: &mut Planner<'_>,
        kernel: &Checked<f64>,
        x: &Points<'a, f64>,
        columns: usize,
        seed: u64,
    ) -> Result<Self> {
        let vectors = planner.vectors([x.len(); 2], kernel.accuracy == 0.0)?;
        planner.reserve(CgState::<f64>::memory(&vectors, x.len(), columns) + Memory::of::<f64>(&[x.len()]));
        if let Some(blas) = &vectors.0 {
            planner.reserve(Memory::of::<f64>(&[x.len()]).on_gpu(blas.gpu()));
        }
        Ok(Self {
            engine: planner.engine.clone(),
            watch: planner.watch.quiet(),
            allocator: planner.allocator(),
            shape: [x.len(), columns],
            accuracy: kernel.accuracy,
            preconditioner: LowRankVecchia::plan(
                planner,
                kernel,
                x,
                (&vectors, columns),
                Sizes { seed, ..Sizes::default() },
            )?,
            matrix: match &vectors.0 {
                Some(blas) => KernelMatrix::on_gpu(planner, (blas, kernel), [x; 2], columns, (false, true))?,
                None => KernelMatrix::stored_or_fused(planner, kernel, [x; 2], columns, false)?,
            },
            diagonal: planner.allocator().zeros(&[0], "the noise")?,
            vectors,
        })
    }

    /// Takes each point's ratio, and gives the vectors of a solve.
    pub fn start(&mut self, ratio: &(dyn Fn(usize) -> f64 + Sync)) -> Result<CgState<f64>> {
        self.engine.ranks().agree(self.preconditioner.set_diagonal(ratio))?;
        let typical = self.preconditioner.trace() / self.shape[0] as f64;
        self.diagonal = self.allocator.zeros(&self.shape[..1], "the noise")?;
        self.diagonal.iter_mut().enumerate().for_each(|(row, entry)| *entry = nugget(ratio(row), typical));
        CgState::new(&self.allocator, &self.vectors, self.shape[0], self.shape[1])
    }

    /// A quadratic form is off by at most the residual's square over the least ratio, which sets the tolerance from the `error`.
    pub fn solve(&mut self, state: &mut CgState<f64>, error: f64, resumes: bool) -> Result<()> {
        let least = self.diagonal.iter().copied().fold(f64::INFINITY, f64::min);
        let mut tolerance = [(error * least / self.preconditioner.trace())
            .sqrt()
            .clamp(self.accuracy.clamp(1e-10, 1e-3), 1e-3)];
        self.engine.ranks().broadcast(&mut tolerance)?;
        let (rule, preconditioner) = (
            Rule { max_iterations: MAX_ITERATIONS, tolerance: tolerance[0] },
            Some(&mut self.preconditioner),
        );
        let mut krylov =
            Krylov { engine: &self.engine, watch: &self.watch, preconditioner, rule, iterations: 0 };
        let copy = self
            .vectors
            .0
            .as_ref()
            .map(|blas| self.allocator.upload(blas.gpu(), &self.diagonal))
            .transpose()?;
        let diagonal = Diagonal::Entries(copy.as_ref().unwrap_or(&self.diagonal));
        let operator = &mut Shifted::new(&self.allocator, &mut self.matrix, diagonal, self.shape)?;
        let outcome = if resumes { krylov.resume(operator, state) } else { krylov.start(operator, state) }?;
        match outcome.stop() {
            // A Cholesky factor would be left with such a residual too.
            Stop::Converged | Stop::Stalled => Ok(()),
            Stop::Singular => Err(not_definite()),
            _ => Err(Error::new(ErrorKind::Failed, format!("a solve with the covariance {outcome}"))
                .advise("allow more noise or more memory, or use another method")),
        }
    }
}

pub struct Probed<'a> {
    allowance: Allowance,
    x: Points<'a, f64>,
    names: Vec<String>,
    accuracy: f64,
    seed: u64,
    latest: Option<(Iterated<'a>, CgState<f64>)>,
}

impl<'a> Probed<'a> {
    pub fn plan(
        planner: &mut Planner<'_>,
        learned: (&Checked<f64>, &[String]),
        x: &Points<'a, f64>,
        outputs: usize,
        seed: u64,
    ) -> Result<Self> {
        let allowance = planner
            .defer(planner.engine, |planner| Self::parts(planner, learned, x, outputs, seed).map(drop))?;
        Ok(Self {
            allowance,
            x: x.clone(),
            names: learned.1.to_vec(),
            accuracy: learned.0.accuracy,
            seed,
            latest: None,
        })
    }

    fn parts(
        planner: &mut Planner<'_>,
        learned: (&Checked<f64>, &[String]),
        x: &Points<'a, f64>,
        outputs: usize,
        seed: u64,
    ) -> Result<(Gradient, Iterated<'a>)> {
        let vectors = Operand::placeholder(None, [x.len(), outputs + PROBES])?;
        let gradient = Gradient::plan(
            planner,
            planner.engine,
            learned,
            &bind(learned.0, [x.array(), vectors.clone(), vectors]),
        )?;
        planner.reserve(Memory::of::<f64>(&[x.len(), outputs + PROBES]));
        Ok((gradient, Iterated::plan(planner, learned.0, x, outputs + PROBES, seed)?))
    }
}

fn bind<'a>(kernel: &'a Checked<f64>, [x, left, right]: [Operand<'a, f64>; 3]) -> Args<'a, f64> {
    kernel.args().i("x", x.clone()).j("y", x).with(COTANGENT, left).j(VECTOR, right)
}

impl Likelihood for Probed<'_> {
    fn evaluate(&mut self, data: &Observations<'_>, at: &Parameters, with_gradient: bool) -> Result<Terms> {
        let (kernel, outputs) =
            (at.kernel.check(self.x.dim())?.with_accuracy(self.accuracy)?, data.outputs());
        let (len, columns, ranks) = (self.x.len(), outputs + PROBES, self.allowance.engine.ranks());
        self.latest = None;
        let parts = |planner: &mut Planner<'_>| {
            Self::parts(planner, (&kernel, &self.names), &self.x, outputs, self.seed)
        };
        let (mut gradient, mut solver) = self.allowance.planner().fit(("the likelihood", ""), parts)?;
        let ratio = |row: usize| at.ratio * data.noises[row];
        let mut state = solver.start(&ratio)?;
        solver.preconditioner.sample(&mut Random(!self.seed), &mut state.right)?;
        state
            .right
            .chunks_mut(columns)
            .zip(data.y.chunks(outputs))
            .for_each(|(right, y)| right[..outputs].copy_from_slice(y));
        state.lanczos = vec![Tridiagonal::default(); PROBES];
        solver.solve(&mut state, FOR_LIKELIHOOD, false)?;

        let lanczos = std::mem::take(&mut state.lanczos);
        let (CgState { right, solution, .. }, mut energies) = (&state, vec![0.0; columns]);
        let vectors = &mut solver.allocator.zeros(&solver.shape, "the solver's vectors")?;
        solver.preconditioner.solve(right, vectors)?;
        vectors
            .chunks_mut(columns)
            .zip(solution.chunks(columns))
            .for_each(|(to, from)| to[..outputs].copy_from_slice(&from[..outputs]));
        dots(right, vectors, &mut energies, ranks)?;
        let (quadratic, probes) = (energies[..outputs].iter().sum(), &energies[outputs..]);
        let estimates: Vec<_> =
            probes.iter().zip(&lanczos).map(|(energy, own)| energy * own.first_of_logarithm()).collect();
        let mean = estimates.iter().sum::<f64>() / PROBES as f64;
        let standard_error = (estimates.iter().map(|own| (own - mean).powi(2)).sum::<f64>()
            / (PROBES * (PROBES - 1)) as f64)
            .sqrt();
        let log_determinant = solver.preconditioner.log_determinant() + mean;
        let mut terms = Terms {
            count: len as f64,
            quadratic,
            log_determinant,
            standard_error,
            by_ratio: 0.0,
            by_kernel: gradient.zeros(),
        };
        if with_gradient {
            // Scaled so that the trace of the identity comes out exact, since the slope in the variance is.
            let factors = [0.5 / at.variance, -0.5 * (outputs * len) as f64 / probes.iter().sum::<f64>()];
            for (row, (line, solved)) in vectors.chunks_mut(columns).zip(solution.chunks(columns)).enumerate()
            {
                line.iter_mut()
                    .enumerate()
                    .for_each(|(column, value)| *value *= factors[usize::from(column >= outputs)]);
                if solver.diagonal[row] == ratio(row) {
                    terms.by_ratio += crate::linalg::dot(line, solved) * ratio(row);
                }
            }
            gradient.add(
                &bind(&kernel, [self.x.array(), Operand::of_buffer(solution), Operand::of_buffer(vectors)]),
                &mut terms.by_kernel,
            )?;
        }
        self.latest = Some((solver, state));
        Ok(terms)
    }

    fn coefficients(&mut self, data: &Observations<'_>) -> Result<Vec<f64>> {
        let ((solver, state), outputs) = (self.latest.as_mut().expect("it has evaluated"), data.outputs());
        for vectors in [&mut state.right, &mut state.solution] {
            vectors.chunks_mut(outputs + PROBES).for_each(|row| row[outputs..].fill(0.0));
        }
        solver.solve(state, FOR_PREDICTIONS, true)?;
        Ok(state.solution.chunks(outputs + PROBES).flat_map(|row| &row[..outputs]).copied().collect())
    }
}
