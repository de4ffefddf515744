//! Cholesky factors, with and without pivoting.

use faer::MatMut;
use faer::reborrow::ReborrowMut;

use super::{Offload, rounding, sign};
use crate::base::Result;
use crate::exec::cuda::blas::View;
use crate::exec::pieces;
use crate::linalg::dense::{Dense, PANEL, Pivots};

impl<T: Dense> Offload<T> {
    /// As [`factor`](crate::linalg::dense::factor). It says whether the matrix is positive definite, and changes it only if so.
    pub fn factor(&self, panels: &mut [MatMut<'_, T>], shift: f64) -> Result<Option<bool>> {
        let (Some(cusolver), size) = (self.libraries.cusolver(), panels.iter().map(MatMut::nrows).sum())
        else {
            return Ok(None);
        };
        let bytes = cusolver.potrf_bytes(size, size_of::<T>() == 4).ok().zip(self.workspace);
        let Some(([on_gpu, on_host], _)) =
            bytes.filter(|(own, planned)| own[0] <= planned[0] && own[1] <= planned[1])
        else {
            return Ok(None);
        };
        self.attempt(|| {
            let entry = |row: usize, column| {
                let value = panels[row / PANEL][(row % PANEL, column)];
                if row == column { T::from_double(value.to_double() + shift) } else { value }
            };
            let roots: Vec<_> = (0..size).map(|row| entry(row, row).to_double().sqrt()).collect();
            if !roots.iter().all(|root| root.is_normal()) {
                return Ok(false);
            }
            let (mut arrays, blas) = (self.arrays([size; 2])?, &self.blas);
            let lower = View::of(&arrays.square).transposed();
            arrays.upload_lower(lower, entry)?;
            let probe = arrays.set_vector(0, roots.iter().enumerate().map(|(row, root)| sign(row) / root))?;
            let [residual, between] = [1, 2].map(|number| arrays.vector(number, size));
            blas.multiply_symmetric(residual, 1.0, [lower, probe], 0.0)?;

            let mut host = self.allocator.zeros(&[on_host.div_ceil(8)], "a workspace")?;
            let is_definite =
                cusolver.potrf(lower.matrix(), self.alloc::<u8>(&[on_gpu])?.device(), &mut host);
            if !is_definite.map_err(|error| self.libraries.fail(error))? {
                return Ok(false);
            }
            blas.multiply_lower(between, 1.0, [lower, probe], 0.0, true)?;
            blas.multiply_lower(residual, -1.0, [lower, between], 1.0, false)?;
            arrays.check("a Cholesky factor", (1, size), |row| {
                rounding::<T>(size) * (size as f64).sqrt() * roots[row]
            })?;
            arrays.download_lower(lower, |row, line| {
                panels[row / PANEL]
                    .rb_mut()
                    .row_mut(row % PANEL)
                    .iter_mut()
                    .zip(line)
                    .for_each(|(to, from)| *to = *from);
            })?;
            Ok(true)
        })
    }

    /// As [`factor_pivoted`](crate::linalg::dense::factor_pivoted). If it gives `None`, the matrix is spoilt.
    ///
    /// cuSOLVER has no such routine. keopsc's kernels make a panel of columns, and cuBLAS takes that from the rest.
    pub fn factor_pivoted(
        &self,
        mut matrix: MatMut<'_, T>,
        (scale, tolerance): (&[f64], f64),
        report: &dyn Fn(usize, usize) -> Result<()>,
    ) -> Result<Option<Pivots>> {
        let (size, blas, scale) =
            (matrix.nrows(), &self.blas, |row: usize| scale[row].max(f64::MIN_POSITIVE));
        self.attempt(|| {
            let (mut arrays, found) = (self.arrays([size; 2])?, self.alloc::<f64>(&[PANEL, 3])?);
            let lower = View::of(&arrays.square);
            arrays.upload_lower(lower, |row, column| matrix[(row, column)])?;
            let weight =
                |row| if scale(row) > f64::MIN_POSITIVE { sign(row) / scale(row).sqrt() } else { 0.0 };
            let (probe, residual) = (arrays.set_vector(0, (0..size).map(weight))?, arrays.vector(1, size));
            let left = arrays.set_vector(2, (0..size).map(|row| matrix[(row, row)].to_double()))?;
            let (scales, between) =
                (arrays.set_vector(3, (0..size).map(scale))?, self.alloc::<f64>(&[PANEL, 1])?);
            blas.multiply_symmetric(residual, 1.0, [lower, probe], 0.0)?;

            let mut pivots =
                Pivots { order: Vec::with_capacity(size), rank: 0, smallest: 1.0, lowest: (0, 0.0) };
            for own in pieces(0..size, PANEL) {
                report(own.start, size)?;
                let (shape, mut facts) = ([own.len(), size], [[0.0; 3]; PANEL]);
                let (panel, between) =
                    (arrays.panel(shape).transposed(), View::of(&between).rows(0..own.len()));
                for done in 0..own.len() {
                    blas.pivot(
                        (panel, done),
                        lower,
                        [left, scales, View::of(&found).rows(done..done + 1)],
                        tolerance,
                    )?;
                }
                self.libraries.syrk(lower, -1.0, panel)?;
                blas.gemm(between, 1.0, [panel.transposed(), probe], 0.0)?;
                blas.gemm(residual, -1.0, [panel, between], 1.0)?;
                found.device().download(0, facts[..own.len()].as_flattened_mut())?;
                for &[row, share, _] in facts[..own.len()].iter().take_while(|[row, ..]| *row >= 0.0) {
                    pivots.order.push(row as usize);
                    pivots.smallest = share;
                }
                let columns = arrays.fetch(shape)?;
                for row in 0..size {
                    own.clone()
                        .zip(columns.chunks(size))
                        .for_each(|(column, line)| matrix[(row, column)] = line[row]);
                }
                if pivots.order.len() < own.end {
                    break;
                }
            }
            blas.multiply_symmetric(residual, -1.0, [lower, probe], 1.0)?;
            let left = arrays.get_vector(2, size)?;
            pivots.rank = pivots.order.len();
            pivots.order.extend((0..size).filter(|&row| !left[row].is_nan()));
            let shares = pivots.order[pivots.rank..].iter().map(|&row| (row, left[row] / scale(row)));
            pivots.lowest = shares.fold((0, 0.0), |best, new| if new.1 < best.1 { new } else { best });
            // The factor of an indefinite matrix has no bound, so the host judges that.
            if pivots.order.len() != size || pivots.lowest.1 < -T::ROUNDING.cbrt() {
                return Ok(None);
            }
            arrays.check("a pivoted factor", (1, size), |row| {
                rounding::<T>(size) * (size as f64 * scale(row)).sqrt()
            })?;
            permute_rows(matrix.rb_mut().subcols_mut(0, pivots.rank), &pivots.order);
            Ok(Some(pivots))
        })
        .map(Option::flatten)
    }
}

/// Row k becomes what row `order[k]` was.
fn permute_rows<T: Copy>(mut matrix: MatMut<'_, T>, order: &[usize]) {
    let mut is_placed = vec![false; order.len()];
    for first in 0..order.len() {
        let mut row = first;
        while !std::mem::replace(&mut is_placed[row], true) && order[row] != first {
            crate::linalg::dense::pivoted::swap_rows(matrix.rb_mut(), row, order[row]);
            row = order[row];
        }
    }
}
