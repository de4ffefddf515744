//! A kernel matrix as a linear operator: stored, recomputed or reassociated.

mod blocks;
mod fused;
mod gemm;
mod resident;
mod shard;
mod sharded;
mod tiles;

use std::fmt;

pub use blocks::Blocks;
pub use fused::Fused;
pub use gemm::reductions as device_reductions;
pub use resident::Resident;
pub use sharded::Sharded;
use tiles::Tiles;

use super::kernel::Checked;
use super::planner::Planner;
use super::points::Points;
use crate::api::Float;
use crate::base::Result;
use crate::exec::cuda::blas::{Blas, View};
use crate::exec::{Budget, Buffer, Memory};
use crate::linalg::Vectors;

/// With no stated budget, a kernel matrix is stored if it is no larger than this, or than its points.
const ALWAYS_STORED: usize = 64 << 20;
/// Up to this size it is also stored where reading an entry costs less than evaluating it.
const STORED_FOR_SPEED: usize = 1 << 30;
/// With fewer columns in a point, a fused product is as fast as reading the matrix.
const WIDE: usize = 16;

/// How a kernel matrix is kept between products.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Storage {
    /// It is evaluated once.
    Stored,
    /// The rows that fit are stored, and the others are recomputed.
    PartlyStored,
    /// Each product evaluates it again.
    Recomputed,
    /// The kernel is linear, so K·v is X·(Yᵀ·v).
    Reassociated,
    /// There are no products: one pass over it gives the normal equations, which are solved directly.
    Direct,
}

impl fmt::Display for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["stored", "partly stored", "recomputed", "reassociated", "direct"][*self as usize])
    }
}

#[derive(Clone, Copy)]
pub enum Product<'p, T> {
    /// K·v
    Forward(&'p [T]),
    /// Kᵀ·u
    Transposed(&'p Points<'p, T>),
    /// Kᵀ·W·u
    Weighted(&'p Points<'p, T>),
    /// Kᵀ·W·K·v
    Normal(&'p [T]),
    /// Kᵀ·W·(u - K·v), which is far more accurate than the difference of two products.
    Residual(&'p [T], &'p Points<'p, T>),
}

impl<'p, T> Product<'p, T> {
    fn vectors(self) -> Option<&'p [T]> {
        if let Self::Forward(v) | Self::Normal(v) | Self::Residual(v, _) = self { Some(v) } else { None }
    }
}

/// The kernel matrix between x and y, for row-major vectors of a fixed number of columns.
pub struct KernelMatrix<'a, T> {
    /// If it is on one GPU, it has none of the other parts.
    resident: Option<Box<Resident<'a, T>>>,
    /// The row panels of K, or with a linear kernel, of X. There are none if it needs only its fused products.
    rows: Option<Sharded<'a, T>>,
    /// K = X·Yᵀ: the row panels of Y, and two arrays with a row for each dimension.
    linear: Option<(Sharded<'a, T>, Tiles<T>)>,
    /// K·v and Kᵀ·v.
    fused: [Option<Fused<'a, T>>; 2],
    /// W·K·v, where the fused products interpolate and so serve for all the others too.
    image: Option<Tiles<T>>,
    /// The numbers in a row of v.
    width: usize,
    may_store: bool,
    /// One for each row of x, or none for all ones.
    weights: Option<Buffer<T>>,
}

impl<'a, T: Float> KernelMatrix<'a, T> {
    /// It recomputes a row panel at a time, until it is told to [`Self::keep`] them. With `all_products`, a GPU may take
    /// two fused passes instead.
    pub fn new(
        planner: &mut Planner<'_>,
        kernel: &Checked<T>,
        [x, y]: [&Points<'a, T>; 2],
        columns: usize,
        all_products: bool,
    ) -> Result<Self> {
        let matrix = (!kernel.is_linear).then_some((kernel, y));
        let (rows, mut linear) =
            (Some(Sharded::new(planner, x, matrix, Some(kernel), (columns, all_products))?), None);
        if kernel.is_linear {
            let between = Tiles::new(planner, None, [2 * x.dim(), columns], false);
            linear = Some((Sharded::new(planner, y, None, Some(kernel), (columns, false))?, between));
        }
        let may_store = may_store(planner, kernel, [x, y], STORED_FOR_SPEED);
        Ok(Self {
            resident: None,
            rows,
            linear,
            fused: [None, None],
            image: None,
            width: columns * kernel.block,
            may_store,
            weights: None,
        })
    }

    /// On one GPU, with its vectors. `all_products` is as for [`Self::stored_or_fused`].
    pub fn on_gpu(
        planner: &mut Planner<'_>,
        (blas, kernel): (&Blas, &Checked<T>),
        points: [&Points<'a, T>; 2],
        columns: usize,
        (all_products, stores): (bool, bool),
    ) -> Result<Self> {
        let may_store = stores && may_store(planner, kernel, points, STORED_FOR_SPEED);
        let resident = Resident::new(planner, (blas, kernel), points, columns, (all_products, may_store))?;
        Ok(Self { resident: Some(Box::new(resident)), may_store, ..Self::empty(columns * kernel.block) })
    }

    fn empty(width: usize) -> Self {
        let (resident, rows, linear, fused, image, weights) = Default::default();
        Self { resident, rows, linear, fused, image, width, may_store: false, weights }
    }

    /// Where the vectors of its products are best kept.
    pub fn vectors(&self) -> Vectors {
        Vectors(self.resident.as_ref().map(|resident| resident.blas.clone()))
    }

    pub fn resident(&mut self) -> Option<&mut Resident<'a, T>> {
        self.resident.as_deref_mut()
    }

    /// The same, with the diagonal of W there.
    pub fn resident_and_weights(&mut self) -> Result<Option<(&mut Resident<'a, T>, View)>> {
        let Some(resident) = self.resident.as_deref_mut() else { return Ok(None) };
        resident.weights(self.weights.as_deref()).map(|weights| Some((resident, weights)))
    }

    /// Stores all of it if that fits, and otherwise fuses K·v. With `all_products` it fuses Kᵀ·v too, and keeps what row panels
    /// it can for the others.
    pub fn stored_or_fused(
        planner: &mut Planner<'_>,
        kernel: &Checked<T>,
        points: [&Points<'a, T>; 2],
        columns: usize,
        all_products: bool,
    ) -> Result<Self> {
        let may_store = may_store(
            planner,
            kernel,
            points,
            if kernel.dim < WIDE { ALWAYS_STORED } else { STORED_FOR_SPEED },
        );
        let stored = |planner: &mut Planner<'_>| {
            Self::new(planner, kernel, points, columns, all_products)
                .map(|matrix| Self { may_store, ..matrix }.keep(planner))
        };
        let (before, matrix) = (planner.reserved.clone(), stored(planner)?);
        if planner.engine.ranks().all(matches!(matrix.storage(), Storage::Stored | Storage::Reassociated))? {
            return Ok(matrix);
        }
        planner.reserved = before;
        let mut fuse = |transposed| Fused::new(planner, kernel, points, columns, transposed);
        let fused = [Some(fuse(false)?), all_products.then(|| fuse(true)).transpose()?];
        let interpolates = all_products && fused.iter().flatten().all(Fused::interpolates);
        let image = interpolates.then(|| Tiles::new(planner, None, [points[0].len(), matrix.width], false));
        Ok(Self {
            fused,
            image,
            ..if all_products && !interpolates { stored(planner)? } else { Self { rows: None, ..matrix } }
        })
    }

    /// For K·v alone, with nothing stored.
    pub fn unstored(
        planner: &mut Planner<'_>,
        kernel: &Checked<T>,
        points: [&Points<'a, T>; 2],
        columns: usize,
    ) -> Result<Self> {
        if kernel.is_linear {
            return Self::new(planner, kernel, points, columns, false);
        }
        let fused = [Some(Fused::new(planner, kernel, points, columns, false)?), None];
        Ok(Self { fused, ..Self::empty(columns * kernel.block) })
    }

    /// Spends what the budget leaves on keeping things between products.
    pub fn keep(mut self, planner: &mut Planner<'_>) -> Self {
        self.resident.iter_mut().filter(|_| self.may_store).for_each(|resident| resident.keep(planner));
        let all = self.rows.iter_mut().chain(self.linear.as_mut().map(|(y, _)| y));
        all.flat_map(|rows| &mut rows.shards).for_each(|shard| shard.keep(planner, self.may_store));
        self
    }

    pub fn storage(&self) -> Storage {
        let counts = || self.rows.iter().flat_map(|rows| &rows.shards).map(|shard| shard.stored());
        match () {
            _ if let Some(resident) = &self.resident => resident.storage(),
            _ if self.linear.is_some() => Storage::Reassociated,
            _ if self.rows.is_some() && counts().all(|[stored, all]| stored == all) => Storage::Stored,
            _ if counts().all(|[stored, _]| stored == 0) => Storage::Recomputed,
            _ => Storage::PartlyStored,
        }
    }

    pub fn weights_mut(&mut self) -> &mut Option<Buffer<T>> {
        let shards = self.rows.iter_mut().flat_map(|rows| &mut rows.shards);
        shards.flat_map(|shard| &mut shard.gemm.on_gpu).for_each(|gpu| gpu.weights.forget());
        self.resident.iter_mut().for_each(|resident| resident.forget_weights());
        &mut self.weights
    }

    /// Writes the result, times `scale` unless it is K·v.
    pub fn run(&mut self, product: Product<'_, T>, scale: f64, out: &mut [T]) -> Result<()> {
        if let Some(resident) = &mut self.resident {
            return resident.run(product, self.weights.as_deref(), scale, out);
        }
        match (product, &mut self.fused) {
            (Product::Forward(v), [Some(fused), _]) => {
                return fused.run(&Points::of_slice("v", v, self.width), out.into());
            }
            (Product::Transposed(u), [_, Some(fused)]) if scale == 1.0 => return fused.run(u, out.into()),
            (Product::Transposed(u), _) => {
                let (weights, result) =
                    (self.weights_mut().take(), self.run(Product::Weighted(u), scale, out));
                *self.weights_mut() = weights;
                return result;
            }
            (
                Product::Weighted(_) | Product::Normal(_) | Product::Residual(..),
                [Some(forward), Some(transposed)],
            ) if let Some(image) = &mut self.image => {
                let (image, width) = (&mut image.scratch()?[..], self.width);
                match product.vectors() {
                    Some(v) => forward.run(&Points::of_slice("v", v, width), (&mut *image).into())?,
                    None => image.fill(T::default()),
                }
                let (weights, mut given) =
                    (self.weights.as_deref().unwrap_or_default(), vec![T::default(); width]);
                for (number, row) in image.chunks_exact_mut(width).enumerate() {
                    if let Product::Weighted(u) | Product::Residual(_, u) = product {
                        u.read(number, 0, &mut given);
                        row.iter_mut().zip(&given).for_each(|(own, &given)| *own = given - *own);
                    }
                    let factor =
                        T::from_f64(scale * weights.get(number).map_or(1.0, |weight| weight.to_f64()));
                    row.iter_mut().for_each(|own| *own = *own * factor);
                }
                return transposed.run(&Points::of_slice("v", image, width), out.into());
            }
            _ => {}
        }
        let (rows, weights) = (
            self.rows.as_mut().expect("it was planned for this"),
            self.weights.as_deref().unwrap_or_default(),
        );
        let Some((y, between)) = &mut self.linear else { return rows.run(product, weights, scale, out) };
        let half = between.shape[0] / 2 * self.width;
        let (inner, outer) = between.scratch()?.split_at_mut(half);
        if let Some(v) = product.vectors() {
            y.run(Product::Transposed(&Points::of_slice("v", v, self.width)), &[], 1.0, inner)?;
        }
        match product {
            Product::Forward(_) => return rows.run(Product::Forward(inner), &[], 1.0, out),
            Product::Normal(_) => rows.run(Product::Normal(inner), weights, scale, outer)?,
            Product::Residual(_, u) => rows.run(Product::Residual(inner, u), weights, scale, outer)?,
            Product::Transposed(_) | Product::Weighted(_) => rows.run(product, weights, scale, outer)?,
        }
        y.run(Product::Forward(outer), &[], 1.0, out)
    }

    /// Yᵀ·v, if the kernel is linear.
    pub fn collapse(&mut self, v: &[T]) -> Result<Option<Vec<T>>> {
        if let Some(resident) = &mut self.resident {
            return resident.collapse(v);
        }
        let Some((y, between)) = &mut self.linear else { return Ok(None) };
        let half = between.shape[0] / 2 * self.width;
        let slopes = &mut between.scratch()?[..half];
        y.run(Product::Transposed(&Points::of_slice("v", v, self.width)), &[], 1.0, slopes)?;
        Ok(Some(slopes.to_vec()))
    }
}

fn may_store<T: Float>(
    planner: &Planner<'_>,
    kernel: &Checked<T>,
    [x, y]: [&Points<'_, T>; 2],
    most: usize,
) -> bool {
    let bytes = Memory::of::<T>(&[x.len(), y.len(), kernel.block, kernel.block]).host;
    planner.engine.budget() != Budget::Free || bytes <= x.bytes().max(most)
}
