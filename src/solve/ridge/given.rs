//! The same solver for a system whose product the caller gives.

use std::ops::ControlFlow;

use ndarray::{Array2, ArrayView2};

use super::Ridge;
use super::reduced::{Reduced, Resident};
use crate::api::Engine;
use crate::base::Result;
use crate::exec::Buffer;
use crate::linalg::cg::{CgState, Rule};
use crate::linalg::{LinearOperator, Outcome};
use crate::solve::planner::Planner;
use crate::solve::points::Points;
use crate::solve::status::cancelled;
use crate::solve::system::{Krylov, LowRankVecchia};

/// `Break` cancels the solve.
type Product<'a> = dyn FnMut(&[f64], &mut [f64]) -> ControlFlow<()> + 'a;

impl LinearOperator<f64> for &mut Product<'_> {
    fn apply(&mut self, vectors: &Buffer<f64>, out: &mut Buffer<f64>) -> Result<()> {
        self(vectors, out).continue_value().ok_or_else(cancelled)
    }
}

impl Ridge {
    /// Solves A·α = y, where `product` applies a symmetric A to row-major vectors, for the Python package. The kernel on
    /// some points, plus a diagonal, may be given to precondition it. A `reduced` form of A takes the place of `product`, if the
    /// vectors can stay on a GPU. It is not part of the stable API.
    #[doc(hidden)]
    pub fn solve_given(
        &self,
        engine: &Engine,
        like: Option<(ArrayView2<'_, f64>, &[f64])>,
        y: ArrayView2<'_, f64>,
        reduced: Option<Reduced<'_>>,
        mut product: &mut Product<'_>,
    ) -> Result<(Array2<f64>, Outcome)> {
        let (y, mut planner) = (Points::new("y", y)?, Planner::new(engine, &self.watch)?);
        // Not every product's formula is one that a kernel may have.
        let like = like.and_then(|(x, diagonal)| {
            Some((self.kernel.check::<f64>(x.ncols()).ok()?, Points::new("x", x).ok()?, diagonal))
        });
        let like =
            like.filter(|(kernel, x, diagonal)| [x.len() * kernel.block, diagonal.len()] == [y.len(); 2]);
        let reduced = reduced.filter(|own| own.suits_a_gpu() && own.shifts.dim() == (y.len(), y.dim()));
        let (vectors, mut resident, mut preconditioner) = planner.fit(("the solve", ""), |planner| {
            let vectors = planner.vectors([y.len(); 2], reduced.is_some())?;
            planner.reserve(Krylov::memory(&vectors, y.len(), y.dim()));
            let resident = vectors
                .0
                .as_ref()
                .zip(reduced)
                .map(|(blas, own)| Resident::plan(planner, blas, own))
                .transpose()?;
            let preconditioner = like
                .as_ref()
                .map(|(kernel, x, _)| {
                    LowRankVecchia::plan(planner, kernel, x, (&vectors, y.dim()), self.sizes)
                })
                .transpose()?;
            Ok((vectors, resident, preconditioner))
        })?;
        let operator: &mut dyn LinearOperator<f64> = match &mut resident {
            Some(resident) => resident.upload().map(|()| resident)?,
            None => &mut product,
        };
        if let Some((own, (_, _, diagonal))) = preconditioner.as_mut().zip(like) {
            own.set_diagonal(&|row| diagonal[row])?;
        }
        let rule = Rule { max_iterations: self.max_iterations, tolerance: self.tolerance.unwrap_or(0.0) };
        let mut krylov = Krylov {
            engine,
            watch: &self.watch,
            preconditioner: preconditioner.as_mut(),
            rule,
            iterations: 0,
        };
        let mut state = CgState::new(&planner.allocator(), &vectors, y.len(), y.dim())?;
        y.gather(0..y.len(), &mut state.right);
        let outcome = krylov.start(operator, &mut state)?;
        let outcome = krylov.finish(&planner.allocator(), operator, &mut state, outcome)?;
        Ok((
            Array2::from_shape_vec((y.len(), y.dim()), state.solution.into_vec()).expect("the shape fits"),
            outcome,
        ))
    }
}
