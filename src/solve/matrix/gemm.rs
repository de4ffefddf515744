//! Multiplies by a row panel of a matrix, where the panel is.

use std::ops::Range;

use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{MatMut, MatRef};

use super::shard::Columns;
use super::tiles::Tiles;
use crate::api::{Args, Destination, Engine, Float, Operand, Reduce, Reduction};
use crate::base::{Axis, Result};
use crate::exec::{Buffer, Pruning};
use crate::linalg::dense::{self, Update, for_each_entry, matrix, matrix_mut};
use crate::solve::kernel::{Checked, VECTOR, WEIGHT};
use crate::solve::planner::{Metered, Planner};
use crate::solve::points::Points;
use crate::solve::reductions::shared;

/// The columns of a panel that one thread takes at a time.
const COLUMNS: usize = 128;

/// The two products with a panel `k` that is on a GPU: k·v, and kᵀ·(w·u).
pub fn reductions() -> Result<[Reduction; 2]> {
    Ok([shared(Reduce::Sum, Axis::J, "k*v", None)?, shared(Reduce::Sum, Axis::I, "k*(w*u)", None)?])
}

/// A row panel: its number, its points, and its entries. For fused products, those are the points' coordinates.
pub struct Panel<'a, T> {
    pub number: usize,
    pub points: Range<usize>,
    pub entries: &'a Buffer<T>,
}

/// For a panel K and the vectors v and u, it makes u = K·v and adds Kᵀ·W·u to a sum.
pub struct Gemm<'a, T> {
    engine: Engine,
    /// The rows of the matrix for each point.
    block: usize,
    /// How a panel on the host is laid out. It is row-major on a GPU.
    is_column_major: bool,
    u: Tiles<T>,
    part: Tiles<T>,
    pub on_gpu: Option<OnGpu<'a, T>>,
}

pub struct OnGpu<'a, T> {
    plans: [Metered<T>; 2],
    pub fused: Option<Fused<'a, T>>,
    pub v: Tiles<T>,
    /// A weight for each row, and 0 for the rows that only fill up a panel.
    pub weights: Tiles<T>,
}

/// What two fused passes take beside a panel's points.
pub struct Fused<'a, T> {
    kernel: Checked<T>,
    y: Points<'a, T>,
    copy: Tiles<T>,
}

/// The arguments that stand for a panel's entries, and the names of v, u and the weights.
fn bind<'k, T: Float>(
    panel: Operand<'k, T>,
    fused: Option<(&'k Checked<T>, Operand<'k, T>)>,
) -> (Args<'k, T>, [&'static str; 3]) {
    match fused {
        Some((kernel, y)) => (kernel.args().i("x", panel).j("y", y), [VECTOR, VECTOR, WEIGHT]),
        None => (Args::new().ij("k", panel), ["v", "u", "w"]),
    }
}

impl<T: Float> Fused<'_, T> {
    /// For a pass over a panel, which it counts.
    fn arrays(&mut self, plan: &Metered<T>, panel: &Panel<'_, T>) -> Result<(&Checked<T>, Operand<'_, T>)> {
        plan.meter.add_pairs((panel.points.len() * self.y.len()) as u64);
        Ok((&self.kernel, Operand::of_buffer(self.copy.gather(0, &self.y, 0..self.y.len())?)))
    }
}

impl<'a, T: Float> Gemm<'a, T> {
    /// With a `fused` kernel, the panels hold points.
    pub fn new(
        planner: &mut Planner<'_>,
        engine: &Engine,
        (panels, fused): (&Tiles<T>, Columns<'_, 'a, T>),
        [block, columns]: [usize; 2],
        is_column_major: bool,
    ) -> Result<Self> {
        let (place, height, mut on_gpu) = (panels.gpu.as_ref(), panels.shape[0], None);
        let width = fused.map_or(panels.shape[1], |(_, y)| y.len());
        let [u, part] = [height, width].map(|len| Tiles::new(planner, place, [len, columns], true));
        if place.is_some() {
            let [v, weights] =
                [[width, columns], [height, 1]].map(|shape| Tiles::new(planner, place, shape, true));
            let fused = fused.map(|(kernel, y)| Fused {
                kernel: kernel.clone(),
                y: y.clone(),
                copy: Tiles::new(planner, place, [width, y.dim()], true),
            });
            let [forward, backward] = match &fused {
                Some(Fused { kernel, .. }) => [kernel.product(columns, false)?, kernel.weighted_product()?]
                    .map(|own| own.pruning(Pruning::Never)),
                None => reductions()?,
            };
            let arrays =
                fused.as_ref().map(|own| own.copy.placeholder().map(|y| (&own.kernel, y))).transpose()?;
            let (k, [of_v, of_u, of_w]) = bind(panels.placeholder()?, arrays);
            let forward = planner.plan(engine, &forward, &k.clone().j(of_v, v.placeholder()?))?;
            let backward = planner.plan(
                engine,
                &backward,
                &k.i(of_w, weights.placeholder()?).i(of_u, u.placeholder()?),
            )?;
            on_gpu = Some(OnGpu { plans: [forward, backward], fused, v, weights });
        }
        Ok(Self { engine: engine.clone(), block, is_column_major, u, part, on_gpu })
    }

    fn view<'k>(&self, Panel { points, entries, .. }: &Panel<'k, T>) -> MatRef<'k, T> {
        let whole = match self.is_column_major {
            true => MatRef::from_column_major_slice(entries, entries.shape[0], entries.shape[1]),
            false => matrix(entries, entries.shape[1]),
        };
        whole.subrows(0, points.len() * self.block)
    }

    pub fn forward(&mut self, panel: &Panel<'_, T>, v: &[T]) -> Result<()> {
        let Some(gpu) = &mut self.on_gpu else {
            let (k, v) = (self.view(panel), matrix(v, self.u.shape[1]));
            let u = host_vectors(&mut self.u)?.subrows_mut(0, k.nrows());
            dense::multiply(self.engine.pool(), u, Update::Set, k, v);
            return Ok(());
        };
        let v = gpu.v.gather(0, &Points::of_slice("v", v, self.u.shape[1]), 0..gpu.v.shape[0])?;
        let arrays = gpu.fused.as_mut().map(|own| own.arrays(&gpu.plans[0], panel)).transpose()?;
        let (k, [of_v, ..]) = bind(Operand::of_buffer(panel.entries), arrays);
        gpu.plans[0].run(&k.j(of_v, Operand::of_buffer(v)), Destination::of_buffer(self.u.scratch()?))
    }

    /// Copies u into a row-major matrix.
    pub fn read(&mut self, out: &mut [T]) -> Result<()> {
        if self.on_gpu.is_some() {
            return self.u.read().map(|u| out.copy_from_slice(&u[..out.len()]));
        }
        let u = host_vectors(&mut self.u)?;
        for_each_entry(matrix_mut(out, u.ncols()), |row, column, entry| *entry = u[(row, column)]);
        Ok(())
    }

    /// Takes u from these of the caller's rows, or subtracts it from them.
    pub fn write(&mut self, points: &Range<usize>, rows: &Points<'_, T>, subtracts: bool) -> Result<()> {
        let (block, [_, columns]) = (self.block, self.u.shape);
        let write = |u: MatMut<'_, T>| {
            for_each_entry(u.subrows_mut(0, points.len() * block), |row, column, entry| {
                let mut value = [T::default()];
                rows.read(points.start + row / block, row % block * columns + column, &mut value);
                *entry = if subtracts { value[0] - *entry } else { value[0] };
            });
        };
        if self.on_gpu.is_none() {
            return host_vectors(&mut self.u).map(write);
        } else if subtracts {
            self.u.read()?;
        }
        let load = |tile: &mut [T]| {
            write(matrix_mut(tile, columns));
            tile[points.len() * block * columns..].fill(T::default());
            Ok(())
        };
        self.u.load(0, None, load).map(drop)
    }

    /// `weights` has one for each point of the whole matrix, or is empty.
    pub fn backward(&mut self, panel: &Panel<'_, T>, weights: &[T], sum: &mut [f64]) -> Result<()> {
        let (block, rows) = (self.block, panel.points.len() * self.block);
        let weight =
            |row: usize| weights.get(panel.points.start + row / block).copied().unwrap_or(T::from_f64(1.0));
        if let Some(gpu) = &mut self.on_gpu {
            let w = gpu.weights.load(panel.number, Some(panel.points.clone()), |tile| {
                tile.fill(T::default());
                tile[..rows].iter_mut().enumerate().for_each(|(row, entry)| *entry = weight(row));
                Ok(())
            })?;
            let [k, w, u] = [panel.entries, w, self.u.scratch()?].map(Operand::of_buffer);
            let arrays = gpu.fused.as_mut().map(|own| own.arrays(&gpu.plans[1], panel)).transpose()?;
            let (k, [_, of_u, of_w]) = bind(k, arrays);
            gpu.plans[1].run(&k.i(of_w, w).i(of_u, u), Destination::of_buffer(self.part.scratch()?))?;
            sum.iter_mut().zip(self.part.read()?).for_each(|(sum, part)| *sum += part.to_f64());
            return Ok(());
        }
        let (k, mut u) = (self.view(panel), host_vectors(&mut self.u)?.subrows_mut(0, rows));
        if !weights.is_empty() {
            for_each_entry(u.rb_mut(), |row, _, entry| *entry = *entry * weight(row));
        }
        let (u, columns) = (u.rb(), u.ncols());
        let tasks =
            dense::row_blocks(host_vectors(&mut self.part)?, COLUMNS).zip(sum.chunks_mut(COLUMNS * columns));
        self.engine.pool().in_parallel(k.ncols().div_ceil(COLUMNS), tasks, |((start, mut part), sum)| {
            let k = k.subcols(start, part.nrows());
            T::multiply(part.rb_mut(), Update::Set, k.transpose(), u);
            for_each_entry(part, |row, column, entry| sum[row * columns + column] += entry.to_f64());
        });
        Ok(())
    }
}

/// On the host, vectors are column-major: faer's products are fastest so.
fn host_vectors<T: Float>(tiles: &mut Tiles<T>) -> Result<MatMut<'_, T>> {
    let [rows, columns] = tiles.shape;
    Ok(MatMut::from_column_major_slice_mut(tiles.scratch()?, rows, columns))
}
