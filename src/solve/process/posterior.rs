//! What a Gaussian process knows of new points beside their means: deviations, covariances and samples.

use faer::reborrow::ReborrowMut;
use ndarray::{Array2, Array3};

use super::cholesky::Factored;
use super::iterative::{FOR_PREDICTIONS, Iterated};
use super::likelihood::check_scalar;
use super::local::Conditional;
use super::{Process, ProcessMethod};
use crate::api::{Engine, Float, Operand};
use crate::base::{Error, Result};
use crate::exec::{Buffer, Memory, even, pieces, system};
use crate::linalg::add_multiple;
use crate::linalg::cg::CgState;
use crate::linalg::dense::{self, Pivots, Update, for_each_entry, matrix, matrix_mut};
use crate::solve::matrix::Blocks;
use crate::solve::model::Model;
use crate::solve::planner::Planner;
use crate::solve::points::{Points, zeros};
use crate::solve::random::Random;
use crate::solve::status::{Stage, Status, Watch};
use crate::solve::vecchia::{SetBlocks, members};

/// The new points of one solve, by a factor and by iterations.
const FACTORED: usize = 512;
const ITERATED: usize = 64;
/// The operations for a pair and a new point that iterations take. A factor takes 2, and n/3 once.
const ITERATING: usize = 80;

enum Inverse<'a> {
    Factored(Box<Factored<'a>>),
    Iterated(Box<(Iterated<'a>, Option<CgState<f64>>)>),
}

impl<T: Float> Model<'_, T> {
    /// The same Gaussian process, but its deviations, covariances and samples leave out the noise of a new observation.
    pub fn without_noise(mut self) -> Self {
        self.header.process.iter_mut().for_each(|process| process.noise = 0.0);
        self
    }

    /// A Gaussian process's standard deviations for new observations at these points, with a row for each.
    pub fn predict_std<'x>(&self, engine: &Engine, x: impl Into<Operand<'x, T>>) -> Result<Array2<T>> {
        self.posterior(engine).std(x)
    }

    /// What a Gaussian process can say of new points.
    pub fn posterior<'m>(&'m self, engine: &'m Engine) -> Posterior<'m, T> {
        Posterior { model: self, engine, watch: Watch::default() }
    }
}

/// The distribution of new observations under a Gaussian process. Made by [`Model::posterior`].
#[derive(Clone)]
#[must_use]
pub struct Posterior<'m, T> {
    model: &'m Model<'m, T>,
    engine: &'m Engine,
    watch: Watch,
}

impl<T: Float> std::fmt::Debug for Posterior<'_, T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Posterior").field("model", self.model).finish_non_exhaustive()
    }
}

impl<T: Float> Posterior<'_, T> {
    /// Sets what is called as the work goes on, from any thread. `Break` cancels it.
    pub fn on_progress(
        self,
        callback: impl Fn(Status) -> std::ops::ControlFlow<()> + Send + Sync + 'static,
    ) -> Self {
        Self { watch: Watch::new(callback), ..self }
    }

    /// The standard deviations, with a row for each point and a column for each output.
    pub fn std<'x>(&self, x: impl Into<Operand<'x, T>>) -> Result<Array2<T>> {
        self.with(x.into(), |process, x| {
            let mut out = zeros(x.len(), process.scales.len(), "the deviations")?;
            let mut put = |row, variance: f64| {
                let deviation = (variance * process.variance).sqrt();
                out.row_mut(row)
                    .iter_mut()
                    .zip(&process.scales)
                    .for_each(|(out, scale)| *out = T::from_f64(deviation * scale));
            };
            if process.method == ProcessMethod::Vecchia {
                self.model
                    .for_each_conditional(self.planner(0)?, x, false, |own| put(own.row, own.variance))?;
            } else {
                self.exact(process, x, None)?
                    .iter()
                    .enumerate()
                    .for_each(|(row, &variance)| put(row, variance));
            }
            Ok(out)
        })
    }

    /// The covariance between the points. An output's is this times the square of its [scale](Process::scales).
    pub fn covariance<'x>(&self, x: impl Into<Operand<'x, T>>) -> Result<Array2<T>> {
        self.with(x.into(), |process, x| {
            let (len, mut out) = (x.len(), zeros(x.len(), x.len(), "the covariance")?);
            let planner = self.planner(len.saturating_mul(2 * len))?;
            let mut values = planner.allocator().zeros(&[len, len], "the covariance")?;
            if process.method == ProcessMethod::Vecchia {
                let mut root = planner.allocator().zeros(&[len, len], "the covariance")?;
                root.iter_mut().step_by(len + 1).for_each(|entry| *entry = 1.0);
                self.correlate(process, x, &mut root)?;
                dense::multiply(
                    self.engine.pool(),
                    matrix_mut(&mut values, len),
                    Update::Set,
                    matrix(&root, len),
                    matrix(&root, len).transpose(),
                );
            } else {
                self.exact(process, x, Some(&mut values))?;
            }
            out.iter_mut()
                .zip(values.iter())
                .for_each(|(out, value)| *out = T::from_f64(value * process.variance));
            Ok(out)
        })
    }

    /// Joint samples, of shape (points, outputs, `count`). The exact methods take the square of the points in memory.
    pub fn sample<'x>(&self, x: impl Into<Operand<'x, T>>, count: usize, seed: u64) -> Result<Array3<T>> {
        let x = x.into();
        self.with(x.clone(), |process, points| {
            let (outputs, mut random) = (process.scales.len(), Random(seed));
            let mut means = zeros(points.len(), outputs, "the predictions")?;
            self.model.evaluate(self.planner(0)?, &Points::new("x", x)?, means.view_mut())?;
            let width = outputs.saturating_mul(count);
            let mut out = zeros(points.len(), width, "the samples")?;
            let mut values =
                self.planner(out.len())?.allocator().zeros(&[points.len(), width], "the samples")?;
            values.fill_with(|| random.normal());
            if count > 0 {
                self.correlate(process, points, &mut values)?;
            }
            for (((row, column), out), value) in out.indexed_iter_mut().zip(values.iter()) {
                *out = T::from_f64(
                    means[[row, column / count]].to_f64()
                        + value * process.variance.sqrt() * process.scales[column / count],
                );
            }
            Ok(out.into_shape_with_order((points.len(), outputs, count)).expect("the shape fits"))
        })
    }

    fn with<R>(
        &self,
        x: Operand<'_, T>,
        work: impl FnOnce(&Process, &Points<'_, f64>) -> Result<R>,
    ) -> Result<R> {
        let run = || {
            let unfit =
                || Error::input("the model is not a Gaussian process, so it has no deviations or samples");
            let (process, x) = (self.model.process().ok_or_else(unfit)?, Points::new("x", x)?);
            self.model.check_points(&x).and_then(|()| x.check_not_empty())?;
            work(process, &x.widened())
        };
        self.engine.ranks().agree(run())
    }

    /// Beside this many numbers.
    fn planner(&self, held: usize) -> Result<Planner<'_>> {
        let held = Memory::of::<f64>(&[held]);
        system::check_host_has(held.host, "the posterior")?;
        Ok(Planner::new(self.engine, &self.watch)?.beside(&held))
    }

    /// Gives independent normal columns the covariance of the points, over the variance.
    fn correlate(&self, process: &Process, x: &Points<'_, f64>, values: &mut Buffer<f64>) -> Result<()> {
        let (len, width, known) = (x.len(), values.shape[1], process.ratios.len());
        if process.method == ProcessMethod::Vecchia {
            let mut sum = vec![0.0; width];
            let take = |Conditional { row, neighbors, weights, variance }: Conditional<'_>| {
                sum.iter_mut()
                    .zip(&values[row * width..])
                    .for_each(|(sum, own)| *sum = own * variance.sqrt());
                // The training points' part is in the mean.
                for (place, point) in members(neighbors).filter(|&(_, point)| point >= known) {
                    add_multiple(&mut sum, -weights[place], &values[(point - known) * width..]);
                }
                values[row * width..][..width].copy_from_slice(&sum);
            };
            return self.model.for_each_conditional(self.planner(2 * len * width)?, x, true, take).map(drop);
        }
        let allocator = self.planner(len.saturating_mul(len + width))?.allocator();
        let mut root = allocator.zeros(&[len, len], "the covariance")?;
        let variances = self.exact(process, x, Some(&mut root))?;
        // Rounding leaves a covariance slightly indefinite, so pivots far below the largest are noise.
        let scale = vec![variances.iter().copied().fold(0.0, f64::max); len];
        let workers = (self.engine.pool(), &allocator);
        let Pivots { order, rank, .. } = dense::factor_pivoted(
            workers,
            matrix_mut(&mut root, len),
            (&scale, 1e-9),
            &self.watch.factoring(),
        )?;
        root.chunks_mut(len).enumerate().for_each(|(row, line)| line[row + 1..].fill(0.0));
        let mut product = allocator.zeros(&[len, width], "the samples")?;
        let (root, normals) = (matrix(&root, len).subcols(0, rank), matrix(values, width).subrows(0, rank));
        dense::multiply(self.engine.pool(), matrix_mut(&mut product, width), Update::Set, root, normals);
        order
            .iter()
            .zip(product.chunks(width))
            .for_each(|(row, line)| values[row * width..][..width].copy_from_slice(line));
        self.engine.ranks().broadcast(values)
    }

    /// Gives the variances, and writes the covariance if it is wanted. Both are over the process's variance.
    fn exact(
        &self,
        process: &Process,
        x: &Points<'_, f64>,
        mut covariance: Option<&mut Buffer<f64>>,
    ) -> Result<Vec<f64>> {
        let ([known, _], kernel) = (self.model.arrays(), check_scalar(self.model.kernel(), x.dim())?);
        let (len, count, is_joint) = (known.len(), x.len(), covariance.is_some());
        let mut planner = self.planner(count.saturating_mul(if is_joint { 2 * count + 1 } else { 1 }))?;
        let mut plan = |is_factored: bool| {
            planner.fit(("the prediction", ""), |planner| {
                let width = even(count, planner.allow(if is_factored { FACTORED } else { ITERATED }));
                planner.reserve(Memory::of::<f64>(&[len, width + if is_joint { count } else { width }]));
                let (prior, cross) = (
                    SetBlocks::new(planner, &kernel, [count, 1])?,
                    Blocks::new(planner, &kernel, [&known, x])?,
                );
                let inverse = match is_factored {
                    true => Inverse::Factored(Box::new(Factored::plan(planner, &kernel, &known)?)),
                    false => Inverse::Iterated(Box::new((
                        Iterated::plan(planner, &kernel, &known, width, 0)?,
                        None,
                    ))),
                };
                Ok((width, prior, cross, inverse))
            })
        };
        let is_factored =
            process.method == ProcessMethod::Cholesky || len / 3 <= ITERATING * count.max(ITERATED / 2);
        let (width, mut prior, mut blocks, mut inverse) = plan(is_factored).or_else(|_| plan(false))?;
        x.check_finite(self.engine, &self.watch)?;
        match &mut inverse {
            Inverse::Factored(factored) => {
                drop(self.engine.ranks().agree(factored.factor(&kernel, &|row| process.ratios[row]))?)
            }
            Inverse::Iterated(both) => both.1 = Some(both.0.start(&|row| process.ratios[row])?),
        }
        let new = |columns| planner.allocator().zeros::<f64>(&[len, columns], "the covariance");
        let (mut cross, mut solved, mut variances) =
            (new(if is_joint { count } else { width })?, new(width)?, vec![0.0; count]);
        prior.diagonal(&kernel, x, |row| row, &mut variances)?;
        if let Some(covariance) = &mut covariance {
            blocks.fill([0..len, 0..count], &self.watch, matrix_mut(&mut cross, count))?;
            blocks.set_points(0, x.clone());
            blocks.fill([0..count, 0..count], &self.watch, matrix_mut(covariance, count))?;
        }
        for own in pieces(0..count, width) {
            self.watch.report(Stage::Evaluating, own.start, count)?;
            if !is_joint {
                blocks.fill([0..len, own.clone()], &self.watch, matrix_mut(&mut cross, width))?;
            }
            let all = matrix(&cross, cross.shape[1]);
            let columns = all.subcols(if is_joint { own.start } else { 0 }, own.len());
            solved.fill(0.0);
            matrix_mut(&mut solved, width).subcols_mut(0, own.len()).copy_from(columns);
            inverse.solve(&mut solved)?;
            let mut solved = matrix_mut(&mut solved, width).subcols_mut(0, own.len());
            for_each_entry(solved.rb_mut(), |row, column, entry| {
                variances[own.start + column] -= *entry * columns[(row, column)]
            });
            if let Some(covariance) = &mut covariance {
                let part = matrix_mut(covariance, count).subcols_mut(own.start, own.len());
                dense::multiply(self.engine.pool(), part, Update::Subtract, all.transpose(), solved.as_ref());
            }
        }
        variances
            .iter_mut()
            .for_each(|variance| *variance = variance.max(0.0) + process.noise / process.variance);
        if let Some(covariance) = covariance {
            let mut square = matrix_mut(covariance, count);
            for row in 0..count {
                (0..row).for_each(|column| square[(column, row)] = square[(row, column)]);
                square[(row, row)] = variances[row];
            }
        }
        Ok(variances)
    }
}

impl Inverse<'_> {
    fn solve(&mut self, vectors: &mut Buffer<f64>) -> Result<()> {
        let columns = vectors.shape[1];
        match self {
            Self::Factored(factored) => factored.solve(vectors, columns),
            Self::Iterated(both) => {
                let (solver, state) = (&mut both.0, both.1.as_mut().expect("it has started"));
                state.right.copy_from_slice(vectors);
                // From zero, conjugate gradients never overstates a quadratic form, so a variance errs upwards.
                solver.solve(state, FOR_PREDICTIONS, false)?;
                vectors.copy_from_slice(&state.solution);
            }
        }
        Ok(())
    }
}
