//! Centres by k-means: Lloyd's algorithm on a sample of the points.

use ndarray::ArrayViewMut1;

use crate::api::{Args, Destination, Float, Operand, Reduce};
use crate::base::{Axis, Result};
use crate::exec::{Buffer, Memory};
use crate::linalg::add_multiple;
use crate::solve::falkon::Data;
use crate::solve::planner::{Metered, Planner};
use crate::solve::reductions::shared;
use crate::solve::status::Stage;

/// The points of the sample, for each centre.
pub const SAMPLED: usize = 32;
const ITERATIONS: usize = 12;

pub fn plan(planner: &mut Planner<'_>, [len, count, dim]: [usize; 3]) -> Result<Metered<f64>> {
    planner.reserve(Memory::of::<f64>(&[len.saturating_add(count), dim + 1]));
    let args = Args::new()
        .i("x", Operand::placeholder(None, [len, dim])?)
        .j("y", Operand::placeholder(None, [count, dim])?);
    planner.plan(planner.engine, &shared(Reduce::ArgMin, Axis::J, "SqDist(x,y)", None)?, &args)
}

/// Moves the centres of `data`. Distances are in units of `scales`.
pub fn kmeans<T: Float>(mut planner: Planner<'_>, data: &Data<'_, T>, scales: &[f64]) -> Result<Buffer<f64>> {
    let shape @ [len, count, dim] = [data.x.len(), data.centres.len(), data.x.dim()];
    let (mut nearest, allocator) =
        (planner.fit(("k-means", ""), |planner| plan(planner, shape))?, planner.allocator());
    let (mut points, mut centres) =
        (data.x.widened().to_buffer(&allocator)?, data.centres.widened().to_buffer(&allocator)?);
    points
        .iter_mut()
        .chain(centres.iter_mut())
        .zip(scales.iter().cycle())
        .for_each(|(value, scale)| *value /= scale);
    let (mut labels, mut masses) = (allocator.zeros::<i64>(&[len], "the labels")?, vec![0.0; count]);
    let mut sums = allocator.zeros::<f64>(&[count, dim], "the centres")?;
    for iteration in 0..ITERATIONS {
        planner.watch.report(Stage::Iterating, iteration, ITERATIONS)?;
        let args = Args::new().i("x", Operand::of_buffer(&points)).j("y", Operand::of_buffer(&centres));
        nearest.run(&args, Destination::indices(ArrayViewMut1::from(&mut labels[..])))?;
        sums.fill(0.0);
        masses.fill(0.0);
        for (row, (point, &label)) in points.chunks(dim).zip(labels.iter()).enumerate() {
            let label = usize::try_from(label).unwrap_or(0);
            add_multiple(&mut sums[label * dim..][..dim], data.weight(row), point);
            masses[label] += data.weight(row);
        }
        for ((centre, sum), mass) in
            centres.chunks_mut(dim).zip(sums.chunks(dim)).zip(&masses).filter(|&(_, &mass)| mass > 0.0)
        {
            centre.iter_mut().zip(sum).for_each(|(centre, sum)| *centre = sum / mass);
        }
    }
    centres.iter_mut().zip(scales.iter().cycle()).for_each(|(value, scale)| *value *= scale);
    Ok(centres)
}
