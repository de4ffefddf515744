//! A Gram matrix that is summed over panels, which may first be solved with a triangle.

use faer::MatRef;

use super::{Arrays, Offload, rounding, sign};
use crate::base::Result;
use crate::exec::cuda::blas::View;
use crate::linalg::dense::Dense;

/// The numbers of its vectors: the probe, what the sum should make of that, and two for the moment.
const PROBE: usize = 0;
const EXPECTED: usize = 1;
const RESIDUAL: usize = 2;
const BETWEEN: usize = 3;

/// The triangle and the sum share one square.
pub struct GramSum<'o, T> {
    arrays: Arrays<'o, T>,
    /// Of each row of the triangle.
    norms: Vec<f64>,
    terms: usize,
}

impl<T: Dense> Offload<T> {
    /// Starts a sum of this size, within an [`Self::attempt`].
    pub fn gram(&self, size: usize, lower: Option<MatRef<'_, T>>) -> Result<GramSum<'_, T>> {
        let (mut arrays, mut norms) = (self.arrays([size, size + 1])?, Vec::new());
        let square = View::of(&arrays.square);
        self.blas.fill(square, 0.0)?;
        if let Some(lower) = lower {
            arrays.upload_lower(square.rows(0..lower.nrows()), |row, column| lower[(row, column)])?;
            let norm =
                |row| (0..=row).map(|column| lower[(row, column)].to_double().powi(2)).sum::<f64>().sqrt();
            norms.extend((0..lower.nrows()).map(norm));
        }
        arrays.set_vector(PROBE, (0..arrays.vectors.shape[1]).map(sign))?;
        self.blas.fill(arrays.vector(EXPECTED, size), 0.0)?;
        Ok(GramSum { arrays, norms, terms: 0 })
    }
}

impl<T: Dense> GramSum<'_, T> {
    fn sum(&self) -> View {
        let square = View::of(&self.arrays.square);
        square.columns(1..square.shape[1]).transposed()
    }

    /// Uploads a row-major panel.
    pub fn upload(&self, values: &[T], columns: usize) -> Result<View> {
        self.arrays.panel.device().upload(0, values)?;
        Ok(self.arrays.panel([values.len() / columns, columns]))
    }

    /// The same for one of at most [`PANEL`](crate::linalg::dense::PANEL) rows, given each entry.
    pub fn stage(&mut self, shape: [usize; 2], entry: impl Fn(usize, usize) -> T) -> Result<View> {
        self.arrays.stage(shape, entry)
    }

    /// Replaces the first rows of a panel with L⁻¹ times them.
    pub fn solve(&self, panel: View) -> Result<()> {
        let (arrays, Offload { blas, libraries, .. }, size) =
            (&self.arrays, self.arrays.offload, self.norms.len());
        let (lower, x) = (View::of(&arrays.square).rows(0..size).columns(0..size), panel.rows(0..size));
        let (probe, mut square) = (arrays.vector(PROBE, x.shape[1]), [0.0]);
        let [residual, between] = [RESIDUAL, BETWEEN].map(|number| arrays.vector(number, size));
        blas.gemm(residual, 1.0, [x, probe], 0.0)?;
        libraries.trsm(lower, false, x)?;
        blas.gemm(between, 1.0, [x, probe], 0.0)?;
        blas.multiply_lower(residual, -1.0, [lower, between], 1.0, false)?;
        blas.dots(&mut square, x.reshaped(1), x.reshaped(1))?;
        let bound = if square[0].is_finite() { rounding::<T>(size) * square[0].sqrt() } else { f64::NAN };
        arrays.check("a triangular solve", (RESIDUAL, size), |row| bound * self.norms[row] + underflow::<T>())
    }

    /// Adds x·xᵀ at the top left.
    pub fn add(&mut self, x: View) -> Result<()> {
        let (arrays, Offload { blas, libraries, .. }, [size, terms]) =
            (&self.arrays, self.arrays.offload, x.shape);
        libraries.syrk(self.sum().rows(0..size).columns(0..size), 1.0, x)?;
        let between = arrays.vector(BETWEEN, terms);
        blas.gemm(between, 1.0, [x.transposed(), arrays.vector(PROBE, size)], 0.0)?;
        blas.gemm(arrays.vector(EXPECTED, size), 1.0, [x, between], 1.0)?;
        self.terms += terms;
        Ok(())
    }

    /// Checks the sum, and gives `take` each of its rows, up to its diagonal entry.
    pub fn finish(mut self, take: impl FnMut(usize, &[T])) -> Result<()> {
        let (sum, arrays) = (self.sum(), &mut self.arrays);
        let (blas, size) = (&arrays.offload.blas, sum.shape[0]);
        blas.multiply_symmetric(arrays.vector(EXPECTED, size), -1.0, [sum, arrays.vector(PROBE, size)], 1.0)?;
        blas.copy(arrays.vector(BETWEEN, size), sum.diagonal())?;
        let diagonal = arrays.get_vector(BETWEEN, size)?;
        let trace: f64 = diagonal.iter().sum();
        let bound = if trace.is_finite() { rounding::<T>(self.terms) * trace.sqrt() } else { f64::NAN };
        arrays.check("a Gram matrix", (EXPECTED, size), |row| {
            bound * diagonal[row].sqrt() + underflow::<T>()
        })?;
        arrays.download_lower(sum, take)
    }
}

/// What products that underflow may leave.
fn underflow<T: Dense>() -> f64 {
    T::PRECISION.max_finite().sqrt().recip()
}
