//! Finds each point's nearest among those before it, by a top-k with a mask.
//!
//! Nearness is distance in units of the widths for a radial kernel, and correlation for any other.

use std::ops::Range;

use ndarray::{ArrayView2, ArrayViewMut2};

use super::{ABSENT, SetBlocks};
use crate::api::{Args, Destination, Operand, Reduce, Reduction};
use crate::base::{Axis, Result};
use crate::exec::Memory;
use crate::solve::kernel::Checked;
use crate::solve::planner::{Allowance, Planner};
use crate::solve::points::Points;
use crate::solve::reductions::shared;
use crate::solve::status::Stage;

/// The rows of a search, unless an eighth of the points is more. Each search orders its columns again.
const SLAB: usize = 1 << 15;
const FIRST_SLAB: usize = 1 << 10;
const JOB: (&str, &str) = ("the search for neighbours", "");

pub struct Search {
    allowance: Allowance,
    pub neighbors: usize,
    slab: usize,
}

impl Search {
    /// For at most `rows` rows among `len` points, on the engine's first device.
    pub fn plan(
        planner: &mut Planner<'_>,
        kernel: &Checked<f64>,
        [rows, len]: [usize; 2],
        neighbors: usize,
    ) -> Result<Self> {
        let (device, slab) =
            (&planner.engine.devices()[0], planner.allow(SLAB.max(len / 8)).max(16).min(rows.max(1)));
        let held = Memory::of::<f64>(&[len, kernel.dim + 1]) + Memory::of::<i64>(&[slab, neighbors]);
        let allowance = planner.defer(device, |planner| {
            planner.reserve(held.clone());
            if kernel.widths().is_none() {
                planner.temporary(|planner| SetBlocks::new(planner, kernel, [len, 1]))?;
            }
            let [x, y, norms] = [[slab, kernel.dim], [len, kernel.dim], [len, 1]]
                .map(|shape| Operand::placeholder(None, shape));
            planner
                .plan(device, &reduction(kernel, neighbors.max(1))?, &bind(kernel, [x?, y?, norms?], 0))
                .map(drop)
        })?;
        Ok(Self { allowance: Allowance { held, ..allowance }, neighbors, slab })
    }

    /// Writes the sets of the points at these places of an order. Their neighbours come before them, and before `end`.
    pub fn run(
        &self,
        kernel: &Checked<f64>,
        (x, order): (&Points<'_, f64>, &dyn Fn(usize) -> usize),
        (places, end): (Range<usize>, usize),
        sets: &mut [u32],
    ) -> Result<()> {
        let (Allowance { engine, meter, watch, .. }, count, dim) =
            (&self.allowance, self.neighbors, kernel.dim);
        sets.chunks_mut(count + 1)
            .zip(places.clone())
            .for_each(|(set, place)| set[count] = order(place) as u32);
        if count == 0 {
            return Ok(());
        }
        let mut points = meter.allocator.zeros(&[places.end, dim], "a copy of x")?;
        points.chunks_mut(dim).enumerate().for_each(|(place, out)| x.read(order(place), 0, out));
        let mut norms = meter.allocator.zeros(&[places.end], "the diagonal")?;
        if let Some(widths) = kernel.widths() {
            points.iter_mut().zip(widths.iter().cycle()).for_each(|(value, width)| *value /= width);
        } else {
            let mut blocks = self
                .allowance
                .planner()
                .fit(JOB, |planner| SetBlocks::new(planner, kernel, [places.end, 1]))?;
            blocks.diagonal(kernel, x, order, &mut norms)?;
            norms.iter_mut().for_each(|norm| *norm = if *norm > 0.0 { norm.sqrt().recip() } else { 0.0 });
        }
        let view = |rows: Range<usize>| {
            ArrayView2::from_shape((rows.len(), dim), &points[rows.start * dim..rows.end * dim])
                .expect("the shape fits")
        };
        let mut found = meter.allocator.zeros::<i64>(&[self.slab, count], "the neighbours")?;
        let (reduction, mut start) = (reduction(kernel, count)?, places.start);
        while start < places.end {
            watch.report(Stage::Evaluating, start - places.start, places.len())?;
            // A slab is no longer than what is before it, so the mask hides few columns, and pruning works.
            let rows = start
                ..places
                    .end
                    .min(start + if start < end { start.max(FIRST_SLAB).min(self.slab) } else { self.slab });
            let columns = 0..rows.end.min(end);
            let args = bind(
                kernel,
                [view(rows.clone()).into(), view(columns.clone()).into(), norms[columns].into()],
                start,
            );
            let mut plan =
                self.allowance.planner().fit(JOB, |planner| planner.plan(engine, &reduction, &args))?;
            let out = ArrayViewMut2::from_shape((rows.len(), count), &mut found[..rows.len() * count])
                .expect("the shape fits");
            plan.run(&args, Destination::indices(out))?;
            let own = sets[(start - places.start) * (count + 1)..].chunks_mut(count + 1);
            for ((place, set), found) in rows.clone().zip(own).zip(found.chunks(count)) {
                let index = |&other| {
                    usize::try_from(other)
                        .ok()
                        .filter(|&other| other < place)
                        .map_or(ABSENT, |other| order(other) as u32)
                };
                set.iter_mut().zip(found.iter().map(index)).for_each(|(member, index)| *member = index);
            }
            start = rows.end;
        }
        Ok(())
    }
}

fn reduction(kernel: &Checked<f64>, count: usize) -> Result<Reduction> {
    let masked = |distance: &str| format!("IfElse(J()<I()+keopsc_first,{distance},1e300)");
    let formula = match kernel.widths() {
        Some(_) => masked("SqDist(x,y)"),
        None => kernel.within(|value| masked(&format!("-Abs({value})*keopsc_norm"))),
    };
    shared(Reduce::ArgKMin(count), Axis::J, &formula, None)
}

fn bind<'a>(kernel: &'a Checked<f64>, [x, y, norms]: [Operand<'a, f64>; 3], first: usize) -> Args<'a, f64> {
    let args = if kernel.widths().is_some() { Args::new() } else { kernel.args().j("keopsc_norm", norms) };
    args.i("x", x).j("y", y).param("keopsc_first", first as f64).settled(true)
}
