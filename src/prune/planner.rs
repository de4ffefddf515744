//! Cuts a kernel into pieces for an engine: block rows that stay dense, and ordered rows with the tiles that they need.

use std::ops::Range;

use super::estimate::{self, CostEstimator, HOPE};
use super::keys;
use super::pieces::Lists;
use super::plan::{self, PrunePlan};
use super::traversal::{Capacity, Traversal};
use crate::base::{Axis, Result, Scalar};
use crate::compiler::graph::Array;
use crate::compiler::interval::tape::Side;
use crate::compiler::interval::{Input, IntervalTape};
use crate::compiler::lower::KernelIr;
use crate::exec::cuda::PointLists;
use crate::exec::{BlockCsr, Blocks, Bound, Data, Job, Permutation, Pool, Pruning, Shard};
use crate::spatial::tree::Tree;
use crate::spatial::{Orders, PointSet, Points, Subset};

#[derive(Clone, Copy)]
pub struct Planner<'a, T> {
    pub kernel: &'a KernelIr,
    pub tape: &'a IntervalTape,
    pub plan: &'a PrunePlan,
    pub csr: &'a BlockCsr,
    pub job: &'a Job<'a, T>,
    /// The address of an array, if it is on a GPU.
    pub address: &'a dyn Fn(Array) -> Option<u64>,
    pub lists: Option<&'a PointLists<'a>>,
    pub pool: &'a Pool,
}

/// Hands out the pieces, and gathers the rows between the pruned ones into as few as it can.
struct Outlet<'a> {
    visit: &'a mut dyn FnMut(Blocks<'_>) -> Result<()>,
    csr: &'a BlockCsr,
    whole: Shard,
    row_axis: Axis,
    /// The batch element and the row from which nothing has been handed out.
    next: (usize, usize),
    /// The most memory in use so far.
    bytes: usize,
}

impl Outlet<'_> {
    /// Hands out, with all their pairs, the rows before this one.
    fn reach(&mut self, (batch, row): (usize, usize)) -> Result<()> {
        let (first, start) = std::mem::replace(&mut self.next, (batch, row));
        let all = self.whole.rows.end;
        let spans = match first == batch {
            true => [(first..first + 1, start..row), (0..0, 0..0), (0..0, 0..0)],
            false => [(first..first + 1, start..all), (first + 1..batch, 0..all), (batch..batch + 1, 0..row)],
        };
        for (batches, rows) in
            spans.into_iter().filter(|(batches, rows)| !batches.is_empty() && !rows.is_empty())
        {
            let csr = self.csr.restricted(&Shard { batches, rows, ..self.whole.clone() }, &self.whole);
            if csr.most(|block_row| block_row.rows.len()) > 0 {
                (self.visit)(Blocks::whole(&csr))?;
            }
        }
        Ok(())
    }
}

impl<'a, T: Scalar> Planner<'a, T> {
    fn points(&self, side: Side, axis: Option<Axis>, batch: usize) -> Points<'a, T> {
        let Self { kernel, tape, plan, job, address, lists, .. } = *self;
        let component =
            |&Input { array, component, .. }: &Input| (job.bound(array), address(array), component);
        let point_set =
            PointSet::anywhere(tape.inputs(side).iter().map(component), &job.problem.geometry, batch, axis);
        // A forecast has neither outputs nor launches.
        let is_streamed = !job.outputs.is_empty()
            && kernel.arrays().any(|array| {
                address(array).is_none() && job.bound(array).is_some_and(|bound| bound.varies.axis() == axis)
            });
        let list = lists.map(|lists| lists.get(usize::from(side == Side::Columns)));
        Points::new(point_set, list, is_streamed || plan.merges && side == Side::Rows)
    }

    /// Gives every row of the block CSR to `visit` once. Returns the most bytes that it used, but for the kept orders.
    pub fn run(&self, orders: &mut Orders, visit: &mut dyn FnMut(Blocks<'_>) -> Result<()>) -> Result<usize> {
        let (Self { tape, plan, csr, pool, .. }, geometry) = (*self, &self.job.problem.geometry);
        let batches = csr.batches(geometry.batches());
        let (whole, start) = (Shard::whole(self.kernel, geometry), (batches.start, 0));
        let row_axis = self.kernel.rows.expect("a kernel with an interval tape has rows");
        let mut outlet =
            Outlet { visit, csr, whole, row_axis, next: start, bytes: plan.estimate_bytes(tape) };
        for batch in batches.clone() {
            let is_large =
                |rows: usize, columns| plan::is_large(tape, plan.settings, plan.rates, rows, columns);
            let mut large =
                csr.block_rows(batch).iter().filter(|own| is_large(own.rows.len(), own.columns)).peekable();
            if large.peek().is_none() {
                continue;
            }
            let parameters = self.points(Side::Neither, None, batch);
            let parameters = &parameters.sample(Subset(std::slice::from_ref(&(0..1))), 1)?;
            let points = &[
                self.points(Side::Rows, self.kernel.rows, batch),
                self.points(Side::Columns, self.kernel.columns, batch),
            ];
            let output = self
                .job
                .outputs
                .first()
                .filter(|_| plan.counts)
                .map(|output| output.element(geometry, batch));
            for block_row in large {
                let rows = Subset(std::slice::from_ref(&block_row.rows));
                let columns = Subset(&csr.intervals[block_row.intervals.clone()]);
                let estimator = CostEstimator { tape, plan, pool, parameters, points, rows, columns };
                prune(&estimator, (batch, block_row.rows.clone(), output.as_ref()), orders, &mut outlet)?;
            }
        }
        match outlet.next == start {
            true => (outlet.visit)(Blocks::whole(csr))?,
            false => outlet.reach((batches.end, 0))?,
        }
        Ok(outlet.bytes)
    }
}

/// Hands out those rows of a block row that are worth pruning.
fn prune<T: Scalar>(
    estimator: &CostEstimator<'_, T>,
    (batch, rows, output): (usize, Range<usize>, Option<&Bound<'_, T>>),
    orders: &mut Orders,
    outlet: &mut Outlet<'_>,
) -> Result<()> {
    let CostEstimator { tape, plan, pool, points: [row_points, column_points], .. } = *estimator;
    let (may_decline, columns) = (plan.settings.pruning == Pruning::Auto, estimator.columns.len());
    if may_decline && !estimator.has_negligible_pairs()? {
        return Ok(());
    }
    let capacity = Capacity { height: 1, columns: 1, tile: 1, seeds_in_tile: 1 };
    let keys =
        keys::choose(tape, &mut estimator.traversal(capacity).machine, &estimator.sample([keys::SAMPLE; 2])?);
    if may_decline && !estimator.is_worth_ordering(&keys)? {
        return Ok(());
    }

    outlet.bytes = outlet.bytes.max(plan.bytes_for(tape, rows.len(), columns));
    let [of_rows, of_seeds, of_tiles] = plan.details();
    let column_order =
        column_points.order(estimator.columns, estimator.sorter(&keys[1]), (orders, plan.kept))?;
    let seeds = column_points.summarise(&column_order, of_seeds)?;
    let mut tree = Tree::new(&seeds, &column_points.summarise(&column_order, of_tiles)?, plan.tile, pool);
    if let Some(most) = tape.most_repeats().filter(|&most| tree.has_repeats(most)) {
        tree.drop_repeats(most, &column_order.points()?);
    }
    let mut traversals: Vec<Traversal<'_>> =
        (0..plan.traversals).map(|_| estimator.traversal(plan.capacity(rows.len(), columns))).collect();
    let mut lists = None;
    for start in rows.clone().step_by(plan.rows) {
        let own = start..rows.end.min(start + plan.rows);
        let order = row_points.order(
            Subset(std::slice::from_ref(&own)),
            estimator.sorter(&keys[0]),
            (orders, plan.kept),
        )?;
        let summary = row_points.summarise(&order, of_rows)?;
        let context = estimator.context(&summary, &tree);
        let estimate = estimate::tune(&mut traversals[0], context, plan);
        tracing::debug!("rows {own:?} with {columns} columns: {estimate:?}");
        if may_decline && estimate.time() > HOPE.sqrt() * plan.rates.pair * columns as f64 {
            continue;
        }
        outlet.reach((batch, own.start))?;
        outlet.next = (batch, own.end);
        let (lists, mut left) = (lists.get_or_insert_with(|| Lists::new(plan, tree.tiles())), 0..order.len);
        while !left.is_empty() {
            let (csr, rows, tiles, counted) = lists.plan(
                (&mut traversals, pool),
                context,
                (batch, left.clone(), &column_order),
                estimate,
                plan,
            );
            left.start = rows.end;
            let skipped = (rows.len() * columns) as u64 - csr.pairs(batch + 1);
            let permutation =
                Permutation { row_axis: outlet.row_axis, rows: order.order(rows.clone()), columns: tiles };
            (outlet.visit)(Blocks { csr, permutation: Some(permutation), skipped })?;
            if let Some((count, output)) = tape.count.filter(|_| plan.counts).zip(output) {
                add_counted(
                    output,
                    outlet.row_axis,
                    order.on_host[rows].chunks(estimate.options.height).zip(counted),
                    count.value,
                );
            }
        }
    }
    Ok(())
}

/// Adds to the rows of each row tile the columns that were counted without a visit.
fn add_counted<'a, T: Scalar>(
    output: &Bound<'_, T>,
    axis: Axis,
    row_tiles: impl Iterator<Item = (&'a [u32], &'a u32)>,
    value: f64,
) {
    let (Data::Values(sums), stride) = (output.data, output.layout(&output.strides).along(Some(axis))) else {
        unreachable!("a CPU writes to the host")
    };
    for (rows, &columns) in row_tiles.filter(|own| *own.1 > 0) {
        for at in rows.iter().map(|&row| output.offset + row as isize * stride) {
            let sum: f64 = sums.read(at, 0, 1).map(T::to_double).sum();
            sums.write(at, 0, 1, |_| T::from_double(sum + value * f64::from(columns)));
        }
    }
}
