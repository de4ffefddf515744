//! A kernel matrix as an operator.

use std::fmt;
use std::ops::{ControlFlow, Range};

use ndarray::{Array2, ArrayViewMut2, Axis};

use super::costs::{Account, Costs};
use super::kernel::Kernel;
use super::matrix::{Blocks, KernelMatrix, Product, Storage};
use super::planner::Planner;
use super::points::{Points, zeros};
use super::status::{Status, Watch};
use crate::api::{Engine, Float, Operand};
use crate::base::{Result, bad_input};
use crate::exec::Memory;
use crate::linalg::cg::overflow;
use crate::linalg::dense::is_finite;

/// The matrix K of a kernel between the rows of x and those of y, for products with a fixed number of columns.
///
/// It is stored, recomputed or reassociated, as the engine's budget allows.
///
/// ```
/// use keopsc::ndarray::{Array2, array};
/// use keopsc::solve::{Kernel, Operator};
/// use keopsc::{Device, Engine};
///
/// let (x, y) = (array![0.0, 1.0, 2.0], array![0.0, 1.0]);
/// let mut k = Operator::new(&Engine::new(Device::Cpu)?, &Kernel::formula("1+SqDist(x,y)")?, &x, &y, 1)?;
/// assert_eq!(k.apply(&[1.0, 10.0])?, array![[21.0], [12.0], [25.0]]);
/// assert_eq!(k.apply_transposed(&[1.0, 0.0, 1.0])?, array![[6.0], [4.0]]);
/// assert_eq!(k.apply_normal(&[1.0, 0.0])?, array![[30.0], [14.0]]);
///
/// let mut block = Array2::zeros((1, 2));
/// k.block(2..3, 0..2, block.view_mut())?;
/// assert_eq!(block, array![[5.0, 2.0]]);
/// # Ok::<(), keopsc::Error>(())
/// ```
pub struct Operator<'a, T> {
    engine: Engine,
    points: [Points<'a, T>; 2],
    columns: usize,
    block: usize,
    matrix: KernelMatrix<'a, T>,
    blocks: Blocks<'a, T>,
    account: Account,
}

impl<T: Float> fmt::Debug for Operator<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operator")
            .field("storage", &self.storage())
            .field("costs", &self.account.costs())
            .finish_non_exhaustive()
    }
}

impl<'a, T: Float> Operator<'a, T> {
    /// Checks the points, compiles, and sizes the work for vectors of this many `columns`. Nothing large is allocated
    /// before the first product.
    pub fn new(
        engine: &Engine,
        kernel: &Kernel,
        x: impl Into<Operand<'a, T>>,
        y: impl Into<Operand<'a, T>>,
        columns: usize,
    ) -> Result<Self> {
        Self::with_tolerance(engine, kernel, x, y, columns, 0.0)
    }

    /// The same, but a recomputed K·v or Kᵀ·v may skip pairs, as with
    /// [`Reduction::tolerance`](crate::Reduction::tolerance).
    pub fn with_tolerance(
        engine: &Engine,
        kernel: &Kernel,
        x: impl Into<Operand<'a, T>>,
        y: impl Into<Operand<'a, T>>,
        columns: usize,
        tolerance: f64,
    ) -> Result<Self> {
        Self::agreed(engine, kernel, [x.into(), y.into()], columns, [tolerance, 0.0], Watch::default())
    }

    /// The same, but a recomputed product may interpolate, as with [`Reduction::accuracy`](crate::Reduction::accuracy).
    pub fn with_accuracy(
        engine: &Engine,
        kernel: &Kernel,
        x: impl Into<Operand<'a, T>>,
        y: impl Into<Operand<'a, T>>,
        columns: usize,
        accuracy: f64,
    ) -> Result<Self> {
        Self::agreed(engine, kernel, [x.into(), y.into()], columns, [0.0, accuracy], Watch::default())
    }

    /// The same with a callback that can cancel a product, for the Python package. It is not part of the stable API.
    #[doc(hidden)]
    pub fn watched(
        engine: &Engine,
        kernel: &Kernel,
        points: [Operand<'a, T>; 2],
        columns: usize,
        accuracy: f64,
        callback: fn(Status) -> ControlFlow<()>,
    ) -> Result<Self> {
        Self::agreed(engine, kernel, points, columns, [0.0, accuracy], Watch::new(callback))
    }

    /// Plans on every rank, and fails on all if it fails on one.
    fn agreed(
        engine: &Engine,
        kernel: &Kernel,
        points: [Operand<'a, T>; 2],
        columns: usize,
        errors: [f64; 2],
        watch: Watch,
    ) -> Result<Self> {
        engine.ranks().agree(Self::plan(engine, kernel, points, columns, errors, watch))
    }

    fn plan(
        engine: &Engine,
        kernel: &Kernel,
        [x, y]: [Operand<'a, T>; 2],
        columns: usize,
        [tolerance, accuracy]: [f64; 2],
        watch: Watch,
    ) -> Result<Self> {
        super::status::check_amount("tolerance", tolerance)?;
        let (x, y) = (Points::new("x", x)?, Points::new("y", y)?);
        x.check_same_dim(&y)?;
        x.check_not_empty().and_then(|()| y.check_not_empty())?;
        let mut kernel = kernel.check::<T>(x.dim())?.with_accuracy(accuracy)?;
        kernel.tolerance = tolerance;
        let sides = kernel.columns_of("the vectors", columns)?;
        let mut planner = Planner::new(engine, &watch)?;
        let (blocks, matrix) = planner.fit(("the kernel operator", ""), |planner| {
            // The weights, and a compact copy of v.
            planner.reserve(Memory::of::<T>(&[x.len()]) + Memory::of::<T>(&[y.len(), columns]));
            let blocks = Blocks::new(planner, &kernel, [&x, &y])?;
            let matrix = match &planner.vectors([x.len(), y.len()], accuracy == 0.0)?.0 {
                Some(blas) => KernelMatrix::on_gpu(planner, (blas, &kernel), [&x, &y], sides, (true, true))?
                    .keep(planner),
                None => KernelMatrix::stored_or_fused(planner, &kernel, [&x, &y], sides, true)?,
            };
            Ok((blocks, matrix))
        })?;
        let (account, block) = (planner.finish(), kernel.block);
        x.check_finite(engine, &watch).and_then(|()| y.check_finite(engine, &watch))?;
        Ok(Self { engine: engine.clone(), points: [x, y], columns, block, matrix, blocks, account })
    }

    /// The memory that it needs, and what it has cost so far.
    pub fn costs(&self) -> Costs {
        self.account.costs()
    }

    /// How K is kept between products.
    pub fn storage(&self) -> Storage {
        self.matrix.storage()
    }

    /// K·v, for a v with a row for each row of y.
    pub fn apply<'v>(&mut self, v: impl Into<Operand<'v, T>>) -> Result<Array2<T>> {
        self.product(v.into(), [1, 0])
    }

    /// Kᵀ·v, for a v with a row for each row of x.
    pub fn apply_transposed<'v>(&mut self, v: impl Into<Operand<'v, T>>) -> Result<Array2<T>> {
        self.product(v.into(), [0, 1])
    }

    /// Kᵀ·W·K·v. Each entry of K is evaluated at most once, or twice on a GPU if the points have under 16 columns.
    pub fn apply_normal<'v>(&mut self, v: impl Into<Operand<'v, T>>) -> Result<Array2<T>> {
        self.product(v.into(), [1, 1])
    }

    /// Sets the diagonal of W, with a weight for each row of x. It starts as all ones.
    pub fn set_weights<'w>(&mut self, weights: impl Into<Operand<'w, T>>) -> Result<()> {
        let weights = Points::new("the array of weights", weights)?;
        weights.check_weights(&self.points[0])?;
        // The old ones go first, so that both are never held.
        *self.matrix.weights_mut() = None;
        *self.matrix.weights_mut() = Some(weights.to_buffer(&self.account.meter.allocator)?);
        Ok(())
    }

    /// Writes the block between these rows of x and of y into the caller's memory, which may have any strides. With p×p
    /// blocks, it has p rows or columns for each point. It is not shared among devices or ranks.
    pub fn block(
        &mut self,
        rows: Range<usize>,
        columns: Range<usize>,
        mut out: ArrayViewMut2<'_, T>,
    ) -> Result<()> {
        for (range, (points, name)) in [&rows, &columns].into_iter().zip(self.points.iter().zip(["x", "y"])) {
            if range.start > range.end || range.end > points.len() {
                return Err(bad_input!("{name} has {} rows, so it has no rows {range:?}", points.len()));
            }
        }
        let shape = (rows.len() * self.block, columns.len() * self.block);
        if out.dim() != shape {
            return Err(bad_input!("the block has shape {shape:?}, and its destination {:?}", out.dim()));
        }
        self.account.start_call();
        self.blocks.for_each_tile([rows, columns], &Watch::default(), |[top, left], [height, width], tile| {
            let mut own = out.slice_axis_mut(Axis(0), (top..top + height).into());
            own.slice_axis_inplace(Axis(1), (left..left + width).into());
            own.indexed_iter_mut().for_each(|((row, column), entry)| *entry = tile.get(row, column));
        })
    }

    /// `sides` says which of x and y has as many rows as v, and as the result.
    fn product(&mut self, v: Operand<'_, T>, sides: [usize; 2]) -> Result<Array2<T>> {
        self.account.start_call();
        let product = || {
            let v = Points::new("v", v)?;
            v.check_shape(self.points[sides[0]].len(), self.columns)?;
            v.check_finite(&self.engine, &Watch::default())?;
            let mut out = zeros(self.points[sides[1]].len(), self.columns, "the product")?;
            let values = out.as_slice_mut().expect("it is row-major");
            let copy = (sides[0] == 1).then(|| v.to_buffer(&self.account.meter.allocator)).transpose()?;
            let product = match (&copy, sides[1]) {
                (Some(v), 0) => Product::Forward(v),
                (Some(v), _) => Product::Normal(v),
                (None, _) => Product::Transposed(&v),
            };
            self.matrix.run(product, 1.0, values)?;
            if is_finite(values) { Ok(out) } else { Err(overflow()) }
        };
        let result = product();
        self.engine.ranks().agree(result)
    }
}
