//! A Falkon fit in one precision. It keeps what does not depend on the penalty.

use std::sync::Arc;

use super::factors::{Curvature, Factor, Factors};
use super::features::{Features, Gram};
use super::logistic::{Newton, check_labels};
use super::method::Ways;
use super::normal::{Hessian, Normal, Passes};
use super::resident::{self, Loss, OnGpu};
use super::{Data, Falkon};
use crate::api::{Engine, Float};
use crate::base::{Dtype, Result};
use crate::exec::{Allocator, Buffer, Memory, pieces};
use crate::linalg::cg::{CgState, Rule};
use crate::linalg::dense::{Offload, SIDES, Update, matrix, matrix_mut};
use crate::linalg::{Outcome, Vectors};
use crate::solve::kernel::Checked;
use crate::solve::matrix::{Blocks, KernelMatrix, Storage};
use crate::solve::model::Solution;
use crate::solve::planner::Planner;

/// The rows whose leverages are found at a time.
const LEVERAGED: usize = 8 * SIDES;

pub struct Solver<'a, T> {
    settings: Falkon,
    engine: Engine,
    allocator: Allocator,
    data: Data<'a, T>,
    block: usize,
    /// Until the factors are made from them.
    centres: Option<Box<Blocks<'a, T>>>,
    pub factors: Option<Factors<T>>,
    matrix: Option<KernelMatrix<'a, T>>,
    features: Option<Features<'a, T>>,
    is_direct: bool,
    /// If the matrix is on one GPU.
    on_gpu: Option<OnGpu<T>>,
    offload: Option<Offload<T>>,

    gram: Option<Gram<T>>,
    /// The features of the rows that are validated.
    validated: Option<Buffer<T>>,
    /// The latest unknowns.
    beta: Option<Buffer<T>>,
}

/// What a fit gives for some of its rows: each output, and the leverage for a weight of 1.
pub struct Fitted {
    pub values: Vec<f64>,
    pub leverages: Vec<f64>,
    /// Of the type that they were computed in.
    pub rounding: f64,
}

impl<'a, T: Float> Solver<'a, T> {
    pub fn plan(planner: &mut Planner<'_>, settings: &Falkon, data: &Data<'a, T>) -> Result<Self> {
        let kernel = settings
            .kernel
            .scaled(settings.scaling.as_ref())
            .check::<T>(data.x.dim())?
            .with_accuracy(settings.accuracy)?;
        let job = format!("a fit with {} centres in {}", data.centres.len(), T::DTYPE);
        planner.uses_faer = true;
        let mut refusal = None;
        for ways in Ways::to_try(planner.engine, settings, &kernel, data)? {
            match planner.fit((&job, "use fewer centres"), |planner| {
                Self::build(planner, settings, (&kernel, data), ways)
            }) {
                Ok(solver) => {
                    let (size, features) = (
                        data.centres.len().saturating_mul(kernel.block).saturating_add(1),
                        solver.features.as_ref(),
                    );
                    let bytes = [
                        features.map_or(0, |own| own.device_bytes(size)),
                        solver.on_gpu.as_ref().map_or(0, OnGpu::factor_bytes),
                    ];
                    let offload = planner.offload([size, features.map_or(0, Features::height)], bytes)?;
                    return Ok(Self {
                        offload,
                        matrix: solver.matrix.map(|matrix| matrix.keep(planner)),
                        ..solver
                    });
                }
                Err(error) => refusal = Some(error),
            }
        }
        Err(refusal.expect("there is a way"))
    }

    fn build(
        planner: &mut Planner<'_>,
        settings: &Falkon,
        (kernel, data): (&Checked<T>, &Data<'a, T>),
        ways: Ways,
    ) -> Result<Self> {
        let (Data { x, y, centres, .. }, block) = (data, kernel.block);
        let (size, columns) = (centres.len().saturating_mul(block), kernel.columns_of("y", y.dim())?);
        let (unknowns, validated) =
            (size.saturating_add(1), if ways.is_direct { settings.validated * block } else { 0 });
        let place = planner.vectors([x.len(), centres.len()], ways.has_passes && kernel.accuracy == 0.0)?;
        // Beside the vectors of conjugate gradients there are those of a product, and the model.
        let state = CgState::<T>::memory(&place, unknowns, columns).max(&CgState::<T>::memory(
            &Vectors::default(),
            unknowns,
            columns,
        ));
        let vectors = state + Memory::of::<T>(&[5, unknowns, columns]);
        let model =
            Memory::of::<(f64, T)>(&[size.saturating_add(usize::from(kernel.is_linear) * x.dim()), columns]);
        let leverages =
            Memory::of::<T>(&[validated + validated.min(LEVERAGED), unknowns.saturating_add(columns)]);
        planner.reserve(
            Factors::<T>::memory(size)
                + vectors
                + model
                + leverages
                + Memory::of::<f64>(&[validated, columns + 1]),
        );
        if settings.is_logistic {
            planner.reserve(Newton::memory(y, size));
        }
        if ways.has_passes && data.weights.is_some() && (!settings.is_logistic || place.0.is_some()) {
            planner.reserve(Memory::of::<T>(&[x.len()]));
        }
        let blocks = planner.temporary(|planner| Blocks::new(planner, kernel, [centres; 2]))?;
        let features =
            ways.has_gram.then(|| Features::new(planner, kernel, [x, centres], columns)).transpose()?;
        let matrix = (ways.has_passes || kernel.is_linear).then(|| match &place.0 {
            Some(blas) => KernelMatrix::on_gpu(planner, (blas, kernel), [x, centres], columns, (true, true)),
            None if kernel.accuracy > 0.0 => {
                KernelMatrix::stored_or_fused(planner, kernel, [x, centres], columns, true)
            }
            None => KernelMatrix::new(planner, kernel, [x, centres], columns, true),
        });
        Ok(Self {
            matrix: matrix.transpose()?,
            settings: settings.clone(),
            engine: planner.engine.clone(),
            allocator: planner.allocator(),
            data: data.clone(),
            block,
            centres: Some(Box::new(blocks)),
            factors: None,
            offload: None,
            features,
            is_direct: ways.is_direct,
            on_gpu: place.0.map(|blas| OnGpu::plan(planner, &blas, [size, columns])),

            gram: None,
            validated: None,
            beta: None,
        })
    }

    pub fn storage(&self) -> Storage {
        self.matrix.as_ref().filter(|_| !self.is_direct).map_or(Storage::Direct, KernelMatrix::storage)
    }

    /// Checks the data and makes L, if that is still to do. The inner error is for a kernel that is not positive definite.
    pub fn prepare(&mut self) -> Result<Result<()>> {
        let (Some(blocks), Falkon { watch, .. }) = (&mut self.centres, &self.settings) else {
            return Ok(Ok(()));
        };
        let Data { y, weights, centres, .. } = &self.data;
        if !self.settings.is_checked {
            self.data.check_values(&self.engine, watch)?;
        }
        if self.settings.is_logistic {
            check_labels(y)?;
        }
        // On the host, the logistic loss applies the weights itself.
        let is_weighted = !self.is_direct && (!self.settings.is_logistic || self.on_gpu.is_some());
        if let (Some(matrix), Some(weights), true) = (&mut self.matrix, weights, is_weighted) {
            *matrix.weights_mut() = None;
            *matrix.weights_mut() = Some(weights.to_buffer(&self.allocator)?);
        }
        let (sizes, has_intercept) =
            ([centres.len(), centres.len() * self.block], self.settings.has_intercept && self.block == 1);
        let made = Factors::new(
            (&self.engine, &self.allocator, self.offload.as_ref()),
            blocks,
            sizes,
            (self.settings.jitter, has_intercept),
            watch,
        );
        Ok(self.engine.ranks().agree(made)?.map(|mut factors| {
            if self.is_direct {
                factors.centre();
            }
            (self.factors, self.centres) = (Some(factors), None);
        }))
    }

    /// Finds the unknowns. Iterations that fail give way to a direct solve, if one was planned.
    pub fn solve(&mut self, penalty: f64) -> Result<Outcome> {
        let outcome = self.solve_once(penalty)?;
        if outcome.converged() || self.is_direct || self.settings.is_logistic || self.features.is_none() {
            return Ok(outcome);
        }
        self.is_direct = true;
        self.factors.iter_mut().for_each(Factors::centre);
        self.solve_once(penalty)
    }

    fn solve_once(&mut self, penalty: f64) -> Result<Outcome> {
        let Self { settings: Falkon { watch, max_iterations, tolerance, .. }, allocator, data, .. } = &*self;
        let (watch, allocator, data, ranks) =
            (&watch.clone(), &allocator.clone(), &data.clone(), self.engine.ranks());
        let rule = Rule {
            max_iterations: max_iterations.unwrap_or(100),
            tolerance: tolerance.unwrap_or(T::DTYPE.pick(1e-4, 1e-7)),
        };
        let (factors, planned) = (self.factors.as_mut().expect("it was prepared"), "it was planned");
        let shape = [factors.unknowns, data.y.dim() / self.block];
        let known = self.beta.take().filter(|_| self.settings.is_warm);
        let beta =
            self.beta.insert(known.map_or_else(|| allocator.zeros(&shape, "the solver's vectors"), Ok)?);
        if self.settings.is_logistic {
            let polishes = self.settings.tolerance.is_none() && T::DTYPE == Dtype::F64;
            let newton = Newton {
                factors,
                features: self.features.as_mut().expect(planned),
                on_gpu: self.on_gpu.as_ref(),
                penalty,
                polishes,
                ranks,
                watch,
            };
            return newton.solve(allocator, (self.matrix.as_mut().expect(planned), data), beta, rule);
        }
        let vectors =
            self.matrix.as_ref().filter(|_| !self.is_direct).map(KernelMatrix::vectors).unwrap_or_default();
        let (mut work, mut passes) = (CgState::new(allocator, &vectors, shape[0], shape[1])?, None);
        let hessian: &mut dyn Hessian<T> = if self.is_direct {
            let (features, weight) =
                (self.features.as_mut().expect(planned), |row| data.scale * data.weight(row));
            let gram = self
                .gram
                .take()
                .map_or_else(|| features.gram(factors, (&data.x, Some(&data.y)), weight, watch), Ok)?;
            let gram = self.gram.insert(gram);
            work.right.copy_from_slice(&gram.right);
            factors.set_penalty(penalty, Curvature::Known(&gram.matrix), watch)?;
            &mut gram.matrix
        } else {
            let mean = data.mean_weight();
            let weight = |row: usize| {
                data.rows.as_ref().map_or(mean, |rows| data.weight(rows[row / self.block]))
                    / data.centres.len() as f64
            };
            factors.set_penalty(penalty, Curvature::OfCentres(&weight), watch)?;
            passes.insert(Passes::new(
                allocator,
                (self.matrix.as_mut().expect(planned), data),
                factors,
                &mut work.right,
            )?)
        };
        let report = &|done, residual| watch.iteration(done, rule.max_iterations, Some(residual));
        let outcome = match self.on_gpu.as_ref().filter(|_| !self.is_direct) {
            Some(arrays) => {
                let matrix = self.matrix.as_mut().expect(planned).resident_and_weights()?.expect(planned);
                let normal = resident::Normal::new(
                    (arrays, factors),
                    matrix,
                    (data, Loss::Squared(&data.y)),
                    penalty,
                )?;
                normal.solve(&mut work, rule, report)?
            }
            None => Normal { factors, hessian, penalty, beta }.solve(&mut work, rule, ranks, report)?,
        };
        beta.copy_from_slice(&work.solution);
        Ok(outcome)
    }

    /// Of the latest solve.
    pub fn solution(&mut self) -> Result<Solution> {
        let (factors, beta) = self.factors.as_ref().zip(self.beta.as_ref()).expect("it was solved");
        let vectors = |rows| self.allocator.zeros(&[rows, beta.shape[1]], "the solver's vectors");
        let mut alpha = vectors(factors.order.len())?;
        factors.expand(beta, &mut vectors(factors.unknowns)?, &mut alpha);
        let slopes = self.matrix.as_mut().map(|matrix| matrix.collapse(&alpha)).transpose()?.flatten();
        let widened = |values: &[T]| values.iter().map(|value| value.to_f64()).collect();
        let mut intercept: Vec<f64> = widened(&beta[factors.rank * beta.shape[1]..]);
        for (mean, row) in factors.means.iter().zip(beta.chunks(beta.shape[1])) {
            intercept
                .iter_mut()
                .zip(row)
                .for_each(|(intercept, beta)| *intercept -= mean.to_f64() * beta.to_f64());
        }
        Ok(Solution {
            coefficients: widened(&alpha),
            slopes: slopes.as_deref().map(widened),
            intercept,
            is_double: T::DTYPE == Dtype::F64,
        })
    }

    /// Of the latest solve, which was direct. The rows are the same in every call.
    pub fn fitted(&mut self, rows: &Arc<[usize]>) -> Result<Fitted> {
        let (factors, beta) = self.factors.as_ref().zip(self.beta.as_ref()).expect("it was solved");
        let (len, unknowns, columns, block) =
            (rows.len() * self.block, factors.unknowns, beta.shape[1], self.block);
        let (features, watch) = (self.features.as_mut().expect("it was planned"), &self.settings.watch);
        let make = || -> Result<_> {
            let mut all = self.allocator.zeros(&[unknowns, len], "the features")?;
            features.for_each_panel(
                factors,
                (&self.data.x.select(rows.clone()), 0..rows.len()),
                watch,
                |points, panel| {
                    let (start, width) = (points.start * block, points.len() * block);
                    all.chunks_mut(len)
                        .zip(panel.chunks(width))
                        .for_each(|(line, own)| line[start..][..width].copy_from_slice(own));
                },
            )?;
            Ok(all)
        };
        let all = self.validated.take().map_or_else(make, Ok)?;
        let all = self.validated.insert(all);
        let mut fitted = Fitted {
            values: Vec::with_capacity(len * columns),
            leverages: vec![0.0; len],
            rounding: T::ROUNDING,
        };
        let mut scratch = self.allocator.zeros::<T>(&[len.min(LEVERAGED), unknowns + columns], "a panel")?;
        for own in pieces(0..len, LEVERAGED) {
            watch.pulse()?;
            let (solved, values) =
                scratch[..own.len() * (unknowns + columns)].split_at_mut(own.len() * unknowns);
            solved
                .chunks_mut(own.len())
                .zip(all.chunks(len))
                .for_each(|(to, line)| to.copy_from_slice(&line[own.clone()]));
            T::multiply(
                matrix_mut(values, columns),
                Update::Set,
                matrix(solved, own.len()).transpose(),
                matrix(beta, columns),
            );
            factors.solve(Factor::R, matrix_mut(solved, own.len()));
            fitted.values.extend(values.iter().map(|value| value.to_f64()));
            for line in solved.chunks(own.len()) {
                let sums = fitted.leverages[own.clone()].iter_mut().zip(line);
                sums.for_each(|(sum, value)| *sum += self.data.scale * value.to_f64().powi(2));
            }
        }
        Ok(fitted)
    }
}
