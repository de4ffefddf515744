//! The kernel within each conditioning set, as one batched reduction.

use faer::MatMut;
use ndarray::{ArrayViewMut4, ShapeBuilder};

use super::{ABSENT, members};
use crate::api::{Args, Engine, Operand};
use crate::base::Result;
use crate::exec::{Allocator, Buffer, Memory, even, pieces};
use crate::linalg::dense::Dense;
use crate::linalg::{add_multiple, dot};
use crate::solve::kernel::Checked;
use crate::solve::planner::{Metered, Planner};
use crate::solve::points::Points;

const BATCH_BYTES: usize = 8 << 20;

pub struct SetBlocks {
    engine: Engine,
    allocator: Allocator,
    /// The sets in a batch, the points in a set, and the columns of a point.
    pub shape: [usize; 3],
    block: usize,
    plan: Metered<f64>,
    /// The points and the entries.
    buffers: Option<[Buffer<f64>; 2]>,
}

impl SetBlocks {
    /// For `count` sets of `size` points, on the engine's first device.
    pub fn new(planner: &mut Planner<'_>, kernel: &Checked<f64>, [count, size]: [usize; 2]) -> Result<Self> {
        let (engine, each) = (
            &planner.engine.devices()[0],
            Memory::of::<f64>(&[size, kernel.dim + size * kernel.block.pow(2)]).host,
        );
        let shape = [even(count, planner.allow(BATCH_BYTES) / each), size, kernel.dim];
        planner.reserve(Memory::host(each.saturating_mul(shape[0])));
        let points = Operand::placeholder(None, shape)?;
        let plan = planner.plan(engine, &kernel.entries, &Self::bind(kernel, points))?;
        Ok(Self {
            engine: engine.clone(),
            allocator: planner.allocator(),
            shape,
            block: kernel.block,
            plan,
            buffers: None,
        })
    }

    pub fn bind<'a>(kernel: &'a Checked<f64>, points: Operand<'a, f64>) -> Args<'a, f64> {
        kernel.args().i("x", points.clone()).j("y", points).settled(true)
    }

    /// The points of the latest batch.
    pub fn points(&self) -> Operand<'_, f64> {
        Operand::of_buffer(&self.buffers.as_ref().expect("it has evaluated")[0])
    }

    /// Gives a column-major matrix for each of these sets, which are at most a batch.
    pub fn evaluate(
        &mut self,
        kernel: &Checked<f64>,
        x: &Points<'_, f64>,
        sets: &[u32],
    ) -> Result<&mut [f64]> {
        let ([batch, size, dim], width) = (self.shape, self.block.pow(2));
        let new = |shape: &[usize]| self.allocator.zeros(shape, "a batch of neighbours");
        let buffers = self.buffers.take().map_or_else(
            || new(&self.shape).and_then(|points| Ok([points, new(&[batch, size, size, width])?])),
            Ok,
        )?;
        let [points, entries] = self.buffers.insert(buffers);
        let tasks = points.chunks_mut(size * dim).zip(sets.chunks(size));
        self.engine.pool().in_parallel(sets.len() / size, tasks, |(points, set)| {
            let rows = set.iter().map(|&point| if point == ABSENT { set[size - 1] } else { point });
            rows.zip(points.chunks_mut(dim)).for_each(|(row, out)| x.read(row as usize, 0, out));
        });
        // The CPU's lanes run down the rows.
        let layout = [batch, size, size, width].strides([size * size * width, width, size * width, 1]);
        let out = ArrayViewMut4::from_shape(layout, &mut entries[..]).expect("the shape fits");
        self.plan.evaluate(&Self::bind(kernel, Operand::of_buffer(points)), out.into())?;
        Ok(&mut entries[..sets.len() * size * width])
    }

    /// Writes the diagonal of K for some of the points. Its sets have one point each.
    pub fn diagonal(
        &mut self,
        kernel: &Checked<f64>,
        x: &Points<'_, f64>,
        row: impl Fn(usize) -> usize,
        out: &mut [f64],
    ) -> Result<()> {
        let block = self.block;
        for own in pieces(0..out.len() / block, self.shape[0].min(1 << 12)) {
            let sets: Vec<_> = own.clone().map(|place| row(place) as u32).collect();
            let entries = self
                .evaluate(kernel, x, &sets)?
                .chunks(block * block)
                .flat_map(|entries| entries.iter().step_by(block + 1));
            out[own.start * block..].iter_mut().zip(entries).for_each(|(out, entry)| *out = *entry);
        }
        Ok(())
    }
}

/// Regresses a set's last point on the others, and gives the variance that is left, if the block is positive definite.
///
/// `nugget` gives what to add to a point's diagonal entry, from its index and that entry. The block becomes its Cholesky factor.
/// `weights` gets what makes the regression's residual from the points' values, so its last is 1.
pub fn condition(
    block: &mut [f64],
    set: &[u32],
    nugget: impl Fn(usize, f64) -> f64,
    weights: &mut [f64],
) -> Option<f64> {
    let size = set.len();
    for (place, point) in members(set) {
        block[place * (size + 1)] += nugget(point, block[place * (size + 1)]);
    }
    for place in (0..size).filter(|&place| set[place] == ABSENT) {
        (0..size)
            .for_each(|other| block[place.min(other) * size + place.max(other)] = f64::from(other == place));
    }
    f64::cholesky(MatMut::from_column_major_slice_mut(block, size, size)).ok()?;
    let root = block[size * size - 1];
    weights.fill(0.0);
    weights[size - 1] = root;
    substitute_back(block, size, weights);
    Some(root * root)
}

/// Solves with the neighbours' part of a block that [`condition`] has factored. `values` has one for each neighbour.
pub fn solve_neighbors(factor: &[f64], values: &mut [f64]) {
    let size = values.len() + 1;
    for place in 0..values.len() {
        let (column, (own, later)) =
            (&factor[place * (size + 1)..], values[place..].split_first_mut().expect("there is one"));
        *own /= column[0];
        add_multiple(later, -*own, &column[1..]);
    }
    substitute_back(factor, size, values);
}

fn substitute_back(factor: &[f64], size: usize, values: &mut [f64]) {
    for place in (0..values.len()).rev() {
        let column = &factor[place * (size + 1)..];
        values[place] = (values[place] - dot(&column[1..], &values[place + 1..])) / column[0];
    }
}
