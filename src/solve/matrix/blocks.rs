//! Evaluates blocks of a kernel matrix, a tile at a time.

use std::ops::Range;

use faer::MatMut;
use faer::reborrow::ReborrowMut;
use ndarray::{ArrayViewMut2, ShapeBuilder};

use super::tiles::Tiles;
use crate::api::{Destination, Engine, EngineKind, Float, Operand};
use crate::base::{Error, Result, bad_input};
use crate::exec::{Place, even, pieces};
use crate::linalg::dense::{PANEL, for_each_entry};
use crate::solve::kernel::Checked;
use crate::solve::planner::{Metered, Planner};
use crate::solve::points::Points;
use crate::solve::status::{Stage, Watch};

/// A tile of entries.
const TILE_BYTES: usize = 4 << 20;
/// A tile of points, unless the points are so many that a sixteenth of them is more.
const POINT_BYTES: usize = 24 << 20;
/// A job of this many pairs is worth compiling for, whatever its kernel.
const TRIAL_PAIRS: usize = 1 << 30;
/// No tile has fewer points on a side, if there are as many.
pub const FEWEST: usize = 16;

/// How many of these points a tile may hold.
pub fn most_points<T: Float>(planner: &Planner<'_>, points: &Points<'_, T>) -> usize {
    (planner.allow(POINT_BYTES.max(points.bytes() / 16)) / (points.dim() * size_of::<T>())).max(FEWEST)
}

/// Where one of the engine's devices evaluates the kernel between this many points. `Device::Auto` leaves to the CPU a
/// job that does not pay for its compile, and may have to leave any.
pub fn place_of<'e, T: Float>(
    planner: &mut Planner<'_>,
    device: &'e Engine,
    kernel: &Checked<T>,
    lens: [usize; 2],
) -> Result<Place<'e>> {
    let Some(gpu) = device.gpus().first() else { return Ok(None) };
    let rows = lens[0].clamp(1, TRIAL_PAIRS / lens[1].clamp(1, TRIAL_PAIRS.isqrt()));
    let shape = if device.is_auto() { [rows, lens[1].clamp(1, TRIAL_PAIRS / rows)] } else { [1; 2] };
    let ([x, y], reserved) =
        (shape.map(|len| Operand::placeholder(None, [len, kernel.dim])), planner.reserved.clone());
    let trial = planner.plan(device, &kernel.entries, &kernel.args().i("x", x?).j("y", y?))?;
    planner.reserved = reserved;
    Ok((trial.plan.engine() == EngineKind::Cuda).then_some(gpu))
}

pub struct Blocks<'a, T> {
    kernel: Checked<T>,
    points: [Points<'a, T>; 2],
    plan: Metered<T>,
    pub x: Tiles<T>,
    y: Tiles<T>,
    /// Absent if every tile goes straight to its destination.
    entries: Option<Tiles<T>>,
    /// Whether those are written by columns, as the CPU's lanes run.
    is_column_major: bool,
}

impl<'a, T: Float> Blocks<'a, T> {
    /// With tiles that are about square, on the engine's first device.
    pub fn new(planner: &mut Planner<'_>, kernel: &Checked<T>, points: [&Points<'a, T>; 2]) -> Result<Self> {
        Self::square(planner, kernel, points, 1)
    }

    /// The same for a caller that reads columns, and likes a multiple of `grain` rows.
    pub fn by_columns(
        planner: &mut Planner<'_>,
        kernel: &Checked<T>,
        points: [&Points<'a, T>; 2],
        grain: usize,
    ) -> Result<Self> {
        let blocks = Self::square(planner, kernel, points, grain)?;
        Ok(Self { is_column_major: kernel.block == 1 && blocks.x.gpu.is_none(), ..blocks })
    }

    fn square(
        planner: &mut Planner<'_>,
        kernel: &Checked<T>,
        points: [&Points<'a, T>; 2],
        grain: usize,
    ) -> Result<Self> {
        let device = &planner.engine.devices()[0];
        let place = place_of(planner, device, kernel, points.map(Points::len))?;
        let side = (planner.allow(TILE_BYTES) / size_of::<T>()).isqrt() / kernel.block;
        let most = points.map(|points| most_points(planner, points)).into_iter().max().unwrap_or(0);
        let mut shape = points.map(|points| even(points.len(), side.min(most).max(FEWEST)));
        if grain > 1 && shape[0] > grain && points[0].len() > 8 * shape[0] {
            shape[0] = side.min(most).max(FEWEST) / grain * grain;
        }
        Self::with_shape(planner, (device, place), kernel, points, shape, true)
    }

    pub fn with_shape(
        planner: &mut Planner<'_>,
        (device, place): (&Engine, Place<'_>),
        kernel: &Checked<T>,
        points: [&Points<'a, T>; 2],
        shape @ [height, width]: [usize; 2],
        is_copied: bool,
    ) -> Result<Self> {
        let [x, y] = shape.map(|len| Tiles::new(planner, place, [len, kernel.dim], true));
        let plan = planner.plan(
            device,
            &kernel.entries,
            &kernel.args().i("x", x.placeholder()?).j("y", y.placeholder()?),
        )?;
        let entries =
            is_copied.then(|| Tiles::new(planner, place, [height, width * kernel.block.pow(2)], true));
        Ok(Self {
            kernel: kernel.clone(),
            points: points.map(Points::clone),
            plan,
            x,
            y,
            entries,
            is_column_major: false,
        })
    }

    /// Takes other points for the rows (side 0) or the columns.
    pub fn set_points(&mut self, side: usize, points: Points<'a, T>) {
        self.points[side] = points;
        [&mut self.x, &mut self.y][side].forget();
    }

    /// Takes other values for the kernel's parameters.
    pub fn set_kernel(&mut self, kernel: &Checked<T>) {
        self.kernel = kernel.clone();
    }

    /// Evaluates one tile, which fills its destination even if it has fewer points. Its rows stay as this `number`.
    pub fn evaluate(
        &mut self,
        number: usize,
        [rows, columns]: [Range<usize>; 2],
        out: Destination<'_, T>,
    ) -> Result<()> {
        self.plan.meter.add_pairs((rows.len() * columns.len()) as u64);
        let x = Operand::of_buffer(self.x.gather(number, &self.points[0], rows)?);
        let y = Operand::of_buffer(self.y.gather(0, &self.points[1], columns)?);
        self.plan.run(&self.kernel.args().i("x", x).j("y", y), out)
    }

    /// Evaluates one tile, and gives `take` its entries by row and column of the matrix.
    fn with_tile(&mut self, ranges: [Range<usize>; 2], take: impl FnOnce(Entries<'_, T>)) -> Result<()> {
        let mut entries = self.entries.take().expect("the tiles were planned to be copied");
        let result = (|| {
            let tile = entries.scratch()?;
            tile.shape = [self.x.shape[0], self.y.shape[0], self.kernel.block.pow(2)][..].into();
            let [height, width] = [self.x.shape[0], self.y.shape[0] * self.kernel.block.pow(2)];
            let (out, strides) = match self.is_column_major {
                true => (
                    ArrayViewMut2::from_shape((height, width).f(), &mut tile[..])
                        .expect("the shape fits")
                        .into(),
                    [1, height],
                ),
                false => (Destination::of_buffer(tile), [width, 1]),
            };
            self.evaluate(0, ranges.clone(), out)?;
            let values = entries.read()?;
            let tile = Entries { values, strides, block: self.kernel.block };
            if !crate::linalg::dense::is_finite(values) {
                return Err(tile.not_finite(&self.points, &ranges));
            }
            take(tile);
            Ok(())
        })();
        self.entries = Some(entries);
        result
    }

    /// Gives `take` each tile of a block, with its first row and column and its shape in that block.
    pub fn for_each_tile(
        &mut self,
        [rows, columns]: [Range<usize>; 2],
        watch: &Watch,
        mut take: impl FnMut([usize; 2], [usize; 2], Entries<'_, T>),
    ) -> Result<()> {
        let block = self.kernel.block;
        for own_rows in pieces(rows.clone(), self.x.shape[0]) {
            for own_columns in pieces(columns.clone(), self.y.shape[0]) {
                watch.pulse()?;
                let corner =
                    [(own_rows.start - rows.start) * block, (own_columns.start - columns.start) * block];
                let shape = [own_rows.len() * block, own_columns.len() * block];
                self.with_tile([own_rows.clone(), own_columns], |tile| take(corner, shape, tile))?;
            }
        }
        Ok(())
    }

    /// Writes a block at the top left of `out`.
    pub fn fill(&mut self, ranges: [Range<usize>; 2], watch: &Watch, mut out: MatMut<'_, T>) -> Result<()> {
        self.for_each_tile(ranges, watch, |[top, left], [height, width], tile| {
            let own = out.rb_mut().submatrix_mut(top, left, height, width);
            for_each_entry(own, |row, column, entry| *entry = tile.get(row, column));
        })
    }

    /// Writes the lower triangle of a square matrix into panels, and returns its trace.
    pub fn fill_lower(&mut self, panels: &mut [MatMut<'_, T>], watch: &Watch) -> Result<f64> {
        let (len, block, mut trace) = (self.points[0].len(), self.kernel.block, 0.0);
        for rows in pieces(0..len, self.x.shape[0]) {
            watch.report(Stage::Evaluating, rows.start, len)?;
            self.for_each_tile([rows.clone(), 0..rows.end], watch, |[top, left], [height, width], tile| {
                for (own, row) in (rows.start * block + top..).take(height).enumerate() {
                    let line = panels[row / PANEL].rb_mut().row_mut(row % PANEL);
                    let line = line.subcols_mut(left.min(row), (row + 1).saturating_sub(left).min(width));
                    line.iter_mut().enumerate().for_each(|(column, entry)| *entry = tile.get(own, column));
                    if (left..left + width).contains(&row) {
                        trace += tile.get(own, row - left).to_f64();
                    }
                }
            })?;
        }
        Ok(trace)
    }
}

/// A tile as the engine writes it, with the p×p entries of each pair together.
#[derive(Clone, Copy)]
pub struct Entries<'a, T> {
    values: &'a [T],
    strides: [usize; 2],
    block: usize,
}

impl<T: Float> Entries<'_, T> {
    #[inline(always)]
    pub fn get(&self, row: usize, column: usize) -> T {
        match self.block {
            1 => self.values[row * self.strides[0] + column * self.strides[1]],
            p => self.values[row / p * self.strides[0] + (column / p * p + row % p) * p + column % p],
        }
    }

    /// Copies the top of a column.
    pub fn read_column(&self, column: usize, out: &mut [T]) {
        match (self.block, self.strides) {
            (1, [1, height]) => out.copy_from_slice(&self.values[column * height..][..out.len()]),
            _ => out.iter_mut().enumerate().for_each(|(row, entry)| *entry = self.get(row, column)),
        }
    }

    fn not_finite(&self, points: &[Points<'_, T>; 2], ranges: &[Range<usize>; 2]) -> Error {
        let place = self.values.iter().position(|value| !value.to_f64().is_finite()).unwrap_or(0);
        let places = match self.strides {
            [width, 1] => [place / width, place % width / self.block.pow(2)],
            [_, height] => [place % height, place / height],
        };
        let [i, j] = [0, 1].map(|k| points[k].original((ranges[k].start + places[k]).min(ranges[k].end - 1)));
        bad_input!("the kernel is {} between rows {i} and {j} (counting from 0)", self.values[place])
            .advise("check the kernel's formula and parameters, scale the data, or use f64")
    }
}
