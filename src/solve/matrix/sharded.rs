//! A matrix whose rows are shared among the devices and the ranks.

use super::Product;
use super::blocks::place_of;
use super::shard::{Columns, Shard};
use crate::api::{Engine, Float};
use crate::base::Result;
use crate::exec::{Monitor, devices};
use crate::solve::kernel::Checked;
use crate::solve::planner::Planner;
use crate::solve::points::Points;
use crate::solve::status::Watch;

pub struct Sharded<'a, T> {
    engine: Engine,
    watch: Watch,
    len: usize,
    pub shards: Vec<Shard<'a, T>>,
}

impl<'a, T: Float> Sharded<'a, T> {
    /// `kernel` says only where the work is done. With none, that is the host. If it `may_fuse`, a GPU writes no
    /// panel for narrow points.
    pub fn new(
        planner: &mut Planner<'_>,
        x: &Points<'a, T>,
        matrix: Columns<'_, 'a, T>,
        kernel: Option<&Checked<T>>,
        (columns, may_fuse): (usize, bool),
    ) -> Result<Self> {
        planner.uses_faer = true;
        let (engine, mut workers, mut places) = (planner.engine, Vec::new(), Vec::new());
        let lens = [x.len(), matrix.map_or(1, |(_, y)| y.len())];
        for device in engine.devices() {
            let place = kernel.map(|kernel| place_of(planner, device, kernel, lens)).transpose()?.flatten();
            if places.is_empty() || place.is_some() {
                workers.push(device);
                places.push(place);
            }
        }
        let shard = |number| {
            let rows = devices::part(x.len(), &devices::fractions(engine.ranks(), &places, number));
            Shard::new(planner, (workers[number], places[number]), (x, rows), matrix, (columns, may_fuse))
        };
        let shards = (0..places.len()).map(shard).collect::<Result<_>>()?;
        Ok(Self { engine: engine.clone(), watch: planner.watch.clone(), len: x.len(), shards })
    }

    /// Writes the result on every rank, times `scale` unless it is K·v.
    pub fn run(&mut self, product: Product<'_, T>, weights: &[T], scale: f64, out: &mut [T]) -> Result<()> {
        let (ranks, is_forward) = (self.engine.ranks(), matches!(product, Product::Forward(_)));
        let width = if is_forward { out.len().checked_div(self.len).unwrap_or(0) } else { 0 };
        out.fill(T::default());
        let mut rest = &mut out[self.shards[0].rows.start * width..];
        let tasks = self
            .shards
            .iter_mut()
            .map(|shard| (rest.split_off_mut(..shard.rows.len() * width).expect("it has those rows"), shard));
        devices::side_by_side(&Monitor::default(), tasks, |(out, shard), _| {
            shard.run(product, weights, out, &self.watch).map(|()| 0)
        })?;
        if is_forward {
            return ranks.sum(out);
        }
        let (first, others) = self.shards.split_first_mut().expect("there is a device");
        let total = first.sum.scratch()?;
        for other in others {
            total.iter_mut().zip(other.sum.read()?).for_each(|(sum, part)| *sum += part);
        }
        ranks.sum(total)?;
        out.iter_mut().zip(total.iter()).for_each(|(out, sum)| *out = T::from_f64(sum * scale));
        Ok(())
    }
}
