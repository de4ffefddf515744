//! The exact likelihood, by a Cholesky factor of B.

use super::likelihood::{Gradient, Likelihood, Observations, Parameters, Terms, not_definite, nugget};
use crate::api::{Args, Engine, Operand};
use crate::base::Result;
use crate::exec::{Allocator, Memory, pieces};
use crate::linalg::dense::{self, Offload, PANEL, Packed, matrix_mut};
use crate::linalg::dot;
use crate::solve::kernel::{COTANGENT, Checked, VECTOR};
use crate::solve::matrix::Blocks;
use crate::solve::planner::Planner;
use crate::solve::points::Points;
use crate::solve::status::Watch;

/// The panels of B⁻¹'s columns that are found at a time.
const PANELS: usize = 4;

/// B's factor. Every rank makes its own.
pub struct Factored<'a> {
    engine: Engine,
    watch: Watch,
    allocator: Allocator,
    len: usize,
    blocks: Blocks<'a, f64>,
    lower: Option<Packed<f64>>,
    offload: Option<Offload<f64>>,
}

impl<'a> Factored<'a> {
    pub fn plan(planner: &mut Planner<'_>, kernel: &Checked<f64>, x: &Points<'a, f64>) -> Result<Self> {
        planner.uses_faer = true;
        planner.reserve(Memory::host(Packed::<f64>::bytes(x.len())) + Memory::of::<f64>(&[x.len()]));
        let (engine, watch, allocator) = (planner.engine.clone(), planner.watch.quiet(), planner.allocator());
        Ok(Self {
            engine,
            watch,
            allocator,
            len: x.len(),
            blocks: Blocks::new(planner, kernel, [x; 2])?,
            lower: None,
            offload: planner.offload([x.len(), 0], [0; 2])?,
        })
    }

    /// Returns what it has added to each diagonal entry.
    pub fn factor(&mut self, kernel: &Checked<f64>, ratio: &dyn Fn(usize) -> f64) -> Result<Vec<f64>> {
        let lower = self.lower.take().map_or_else(|| Packed::new(&self.allocator, self.len), Ok)?;
        let lower = self.lower.insert(lower);
        self.blocks.set_kernel(kernel);
        self.blocks.fill_lower(&mut lower.panels_mut(), &self.watch)?;
        let raise = |row| {
            let entry = &mut lower.row_mut(row)[row];
            let added = nugget(ratio(row), *entry);
            *entry += added;
            added
        };
        let (added, workers) = ((0..self.len).map(raise).collect(), (self.engine.pool(), &self.allocator));
        dense::factor_with(
            self.offload.as_ref(),
            workers,
            &mut lower.panels_mut(),
            0.0,
            &self.watch.factoring(),
        )?
        .map_err(|_| not_definite())?;
        Ok(added)
    }

    fn lower(&self) -> &Packed<f64> {
        self.lower.as_ref().expect("it was factored")
    }

    /// As [`Packed::solve`], for row-major vectors.
    pub fn solve(&self, vectors: &mut [f64], columns: usize) {
        self.lower().solve(self.engine.pool(), matrix_mut(vectors, columns));
    }
}

pub struct Exact<'a> {
    factored: Factored<'a>,
    gradient: Gradient,
    width: usize,
}

impl<'a> Exact<'a> {
    pub fn plan(
        planner: &mut Planner<'_>,
        learned: (&Checked<f64>, &[String]),
        x: &Points<'a, f64>,
        outputs: usize,
    ) -> Result<Self> {
        let (kernel, width) = (learned.0, (planner.allow(PANELS).max(1) * PANEL).min(x.len()));
        planner
            .reserve(Memory::of::<f64>(&[x.len(), width + outputs]) + Memory::of::<f64>(&[width, x.dim()]));
        let arrays = [
            x.array(),
            Operand::placeholder(None, [width, x.dim()])?,
            Operand::placeholder(None, [x.len(), width])?,
        ];
        let gradient = Gradient::plan(planner, &planner.engine.devices()[0], learned, &bind(kernel, arrays))?;
        Ok(Self { factored: Factored::plan(planner, kernel, x)?, gradient, width })
    }
}

fn bind<'a>(kernel: &'a Checked<f64>, [x, y, weights]: [Operand<'a, f64>; 3]) -> Args<'a, f64> {
    kernel.args().i("x", x).j("y", y).ij(VECTOR, weights).with(COTANGENT, 1.0)
}

impl Likelihood for Exact<'_> {
    fn evaluate(&mut self, data: &Observations<'_>, at: &Parameters, with_gradient: bool) -> Result<Terms> {
        let (kernel, len, outputs, width) =
            (at.kernel.check(data.x.dim())?, data.x.len(), data.outputs(), self.width);
        let ratio = |row: usize| at.ratio * data.noises[row];
        let (added, alpha) = (self.factored.factor(&kernel, &ratio)?, self.coefficients(data)?);
        let log_determinant = 2.0 * self.factored.lower().diagonal().map(f64::ln).sum::<f64>();
        let by_kernel = self.gradient.zeros();
        let mut terms = Terms {
            count: len as f64,
            quadratic: dot(&alpha, &data.y),
            log_determinant,
            by_kernel,
            ..Terms::default()
        };
        if !with_gradient {
            return Ok(terms);
        }
        let new = |shape: &[usize]| self.factored.allocator.zeros::<f64>(shape, "a panel");
        let (mut weights, mut points) = (new(&[len, width])?, new(&[width, data.x.dim()])?);
        // The derivative by B is (α·αᵀ/variance - outputs·B⁻¹)/2. It is symmetric, so the rows below a panel count twice.
        for own in pieces(0..len, width) {
            self.factored.watch.pulse()?;
            weights.fill(0.0);
            own.clone().for_each(|row| weights[row * width + row - own.start] = 1.0);
            self.factored.solve(&mut weights[own.start * width..], width);
            for (row, line) in weights.chunks_mut(width).enumerate().skip(own.start) {
                let (share, of_row) =
                    (if row < own.end { 0.5 } else { 1.0 }, &alpha[row * outputs..][..outputs]);
                for (entry, of_column) in line.iter_mut().zip(alpha[own.start * outputs..].chunks(outputs)) {
                    *entry = share * (dot(of_row, of_column) / at.variance - outputs as f64 * *entry);
                }
                if row < own.end && added[row] == ratio(row) {
                    terms.by_ratio += line[row - own.start] * added[row];
                }
            }
            data.x.gather(own, &mut points);
            let arrays = [data.x.array(), Operand::of_buffer(&points), Operand::of_buffer(&weights)];
            self.gradient.add(&bind(&kernel, arrays), &mut terms.by_kernel)?;
        }
        Ok(terms)
    }

    fn coefficients(&mut self, data: &Observations<'_>) -> Result<Vec<f64>> {
        let mut alpha = data.y.to_vec();
        self.factored.solve(&mut alpha, data.outputs());
        Ok(alpha)
    }
}
