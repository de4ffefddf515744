//! The rows of a matrix that one device works on, cut into row panels of full width.

use std::ops::Range;

use ndarray::{ArrayViewMut2, ShapeBuilder};

use super::blocks::{Blocks, FEWEST, most_points};
use super::gemm::{Gemm, Panel};
use super::tiles::Tiles;
use super::{Product, WIDE};
use crate::api::{Destination, Engine, Float};
use crate::base::Result;
use crate::exec::{Buffer, Memory, Place, even, pieces};
use crate::linalg::dense::matrix_mut;
use crate::solve::kernel::Checked;
use crate::solve::planner::Planner;
use crate::solve::points::Points;
use crate::solve::status::Watch;

/// A panel on the host stays in the cache between its two products. One on a GPU must keep the device busy.
const HOST_PANEL_BYTES: usize = 8 << 20;
pub const DEVICE_PANEL_BYTES: usize = 256 << 20;
/// Every panel packs the columns' points again. With this many rows for each of their components, that costs little.
const ROWS_FOR_A_COMPONENT: usize = 8;
const TALLEST_FOR_PACKING: usize = 4096;

/// A matrix is a kernel between its rows and these other points, or else the rows themselves.
pub type Columns<'k, 'a, T> = Option<(&'k Checked<T>, &'k Points<'a, T>)>;

enum Source<'a, T> {
    /// The engine writes each panel where it stays.
    Direct(Blocks<'a, T>),
    /// A panel is put together on the host, from tiles.
    Tiled(Blocks<'a, T>),
    Points(Points<'a, T>),
}

pub struct Shard<'a, T> {
    pub rows: Range<usize>,
    /// The points of a panel, and of the columns.
    height: usize,
    width: usize,
    source: Source<'a, T>,
    panels: Tiles<T>,
    pub gemm: Gemm<'a, T>,
    /// What a product with Kᵀ has added up.
    pub sum: Tiles<f64>,
}

impl<'a, T: Float> Shard<'a, T> {
    pub fn new(
        planner: &mut Planner<'_>,
        (device, place): (&Engine, Place<'_>),
        (x, rows): (&Points<'a, T>, Range<usize>),
        matrix: Columns<'_, 'a, T>,
        (columns, may_fuse): (usize, bool),
    ) -> Result<Self> {
        // On a GPU, evaluating narrow points twice costs less than writing K and reading it twice.
        let fused = matrix
            .filter(|(kernel, _)| may_fuse && place.is_some() && kernel.dim < WIDE && kernel.block == 1);
        let matrix = matrix.filter(|_| fused.is_none());
        let wanted = if place.is_some() { DEVICE_PANEL_BYTES } else { HOST_PANEL_BYTES };
        let (block, width, packed) = matrix.map_or((1, x.dim(), 0), |(kernel, y)| {
            (kernel.block, y.len(), ROWS_FOR_A_COMPONENT * x.dim() / kernel.block.pow(2))
        });
        let row_bytes = Memory::of::<T>(&[block, width.saturating_mul(block).saturating_add(columns)]).host;
        let wanted = wanted.max(row_bytes.saturating_mul(packed.min(TALLEST_FOR_PACKING)));
        let most = (planner.allow(wanted) / row_bytes).min(most_points(planner, x));
        let (height, mut source) = (even(rows.len(), most.max(FEWEST)), Source::Points(x.clone()));
        if let Some((kernel, y)) = matrix {
            // A GPU reads the columns' points once, if it can hold them beside a panel.
            let most = most_points(planner, y).max(planner.allow(wanted) / (y.dim() * size_of::<T>()));
            let shape = [height, even(width, most / block.pow(2))];
            let is_direct = block == 1 && shape[1] == width;
            let blocks = Blocks::with_shape(planner, (device, place), kernel, [x, y], shape, !is_direct)?;
            source = if is_direct { Source::Direct(blocks) } else { Source::Tiled(blocks) };
        }
        let is_direct = matches!(source, Source::Direct(_));
        let panels = Tiles::new(planner, place, [height * block, width * block], !is_direct);
        let gemm = Gemm::new(planner, device, (&panels, fused), [block, columns], is_direct)?;
        let sum = Tiles::new(planner, None, [fused.map_or(width * block, |(_, y)| y.len()), columns], false);
        Ok(Self { rows, height, width, source, panels, gemm, sum })
    }

    /// The panels that are made only once, and all of them.
    pub fn stored(&self) -> [usize; 2] {
        let all = self.rows.len().div_ceil(self.height);
        if self.gemm.on_gpu.iter().any(|gpu| gpu.fused.is_some()) {
            return [0, all];
        }
        [if self.panels.capacity >= all { all } else { self.panels.capacity - 1 }, all]
    }

    /// Spends spare memory, where the panels are, on keeping them. A GPU that cannot hold the matrix keeps the points instead.
    pub fn keep(&mut self, planner: &mut Planner<'_>, may_store: bool) {
        let (more, spare) = (self.stored()[1].saturating_sub(1), planner.spare(self.panels.gpu.as_ref()));
        let weights = self.gemm.on_gpu.as_mut().map(|gpu| &mut gpu.weights);
        let beside = weights.as_ref().map_or(0, |weights| weights.tile_bytes());
        let affordable = |tiles: &Tiles<T>| (spare / (tiles.tile_bytes() + beside)).min(more);
        let stores_all = may_store && affordable(&self.panels) == more;
        let kept = match &mut self.source {
            Source::Direct(blocks) if weights.is_some() && !stores_all => &mut blocks.x,
            Source::Points(_) if weights.is_some() => &mut self.panels,
            Source::Direct(_) | Source::Tiled(_) if may_store => &mut self.panels,
            _ => return,
        };
        let more = affordable(kept);
        [kept].into_iter().chain(weights).for_each(|tiles| tiles.grow(planner, more));
    }

    /// K·v goes to `out`, which has this shard's rows. The other products go to [`Self::sum`].
    pub fn run(
        &mut self,
        product: Product<'_, T>,
        weights: &[T],
        mut out: &mut [T],
        watch: &Watch,
    ) -> Result<()> {
        let sum = self.sum.scratch()?;
        sum.fill(0.0);
        self.gemm.on_gpu.iter_mut().for_each(|gpu| gpu.v.forget());
        let out_width = out.len().checked_div(self.rows.len()).unwrap_or(0);
        for (number, points) in pieces(self.rows.clone(), self.height).enumerate() {
            watch.pulse()?;
            let entries =
                self.source.panel(&mut self.panels, number, [points.clone(), 0..self.width], watch)?;
            let panel = Panel { number, points, entries };
            if let Some(v) = product.vectors() {
                self.gemm.forward(&panel, v)?;
            }
            if let Product::Transposed(u) | Product::Weighted(u) | Product::Residual(_, u) = product {
                self.gemm.write(&panel.points, u, product.vectors().is_some())?;
            }
            if let Product::Forward(_) = product {
                self.gemm
                    .read(out.split_off_mut(..panel.points.len() * out_width).expect("it has those rows"))?;
            } else {
                self.gemm.backward(&panel, weights, sum)?;
            }
        }
        Ok(())
    }
}

impl<T: Float> Source<'_, T> {
    fn panel<'s>(
        &mut self,
        panels: &'s mut Tiles<T>,
        number: usize,
        ranges: [Range<usize>; 2],
        watch: &Watch,
    ) -> Result<&'s mut Buffer<T>> {
        let (points, [rows, columns]) = (Some(ranges[0].clone()), panels.shape);
        match self {
            Self::Direct(blocks) if panels.gpu.is_some() => panels
                .get(number, points, |tile| blocks.evaluate(number, ranges, Destination::of_buffer(tile))),
            // The CPU's lanes run down the rows.
            Self::Direct(blocks) => panels.load(number, points, |tile| {
                let view = ArrayViewMut2::from_shape((rows, columns).f(), tile).expect("the shape fits");
                blocks.evaluate(0, ranges, view.into())
            }),
            Self::Tiled(blocks) => {
                panels.load(number, points, |tile| blocks.fill(ranges, watch, matrix_mut(tile, columns)))
            }
            Self::Points(x) => panels.gather(number, x, ranges[0].clone()),
        }
    }
}
