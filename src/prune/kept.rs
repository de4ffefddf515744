//! A tree that is kept for columns which stay the same. It names the columns that each of a few rows must visit.

use std::sync::Arc;

use super::keys;
use super::traversal::{Capacity, Traversal, TraversalContext, TraversalOptions};
use crate::base::{Axis, Scalar};
use crate::compiler::graph::Array;
use crate::compiler::interval::tape::Side;
use crate::compiler::interval::{Input, IntervalTape};
use crate::exec::{Bound, Geometry, Pool};
use crate::spatial::tree::{self, Nodes, Tree};
use crate::spatial::{GRAIN, MOST_KEYS, PointSet, Sorter, Subset, Summary, record_words};

/// Rows are i, and every array is on the host.
pub struct KeptTree {
    tape: IntervalTape,
    order: Arc<Vec<u32>>,
    nodes: Arc<Nodes>,
}

/// The variables of a call with no batch.
type Arrays<'a, T> = (&'a [Bound<'a, T>], &'a Geometry);

fn point_sets<'a, T: Scalar>(
    tape: &IntervalTape,
    (variables, geometry): Arrays<'a, T>,
) -> [PointSet<'a, T>; 3] {
    [(Side::Neither, None), (Side::Rows, Some(Axis::I)), (Side::Columns, Some(Axis::J))].map(
        |(side, axis)| {
            let component = |&Input { array, component, .. }: &Input| {
                (if let Array::Variable(id) = array { Some(&variables[id.0]) } else { None }, component)
            };
            PointSet::new(tape.inputs(side).iter().map(component), geometry, 0, axis)
        },
    )
}

fn sample<'a, T>(point_set: &'a PointSet<'a, T>, len: usize, count: usize) -> Summary<'a, T> {
    Summary::on_host(point_set, Arc::new(Subset(std::slice::from_ref(&(0..len))).sample(count)))
}

impl KeptTree {
    /// The most memory that making one takes.
    pub fn bytes(tape: &IntervalTape, columns: usize) -> usize {
        let words = 1 + record_words(tape.coordinates(Side::Columns).len().min(MOST_KEYS));
        columns * words * size_of::<u32>()
            + tree::bytes(columns.div_ceil(GRAIN), tape.inputs(Side::Columns).len())
    }

    /// There is at least one row and one column. The rows only help to choose what the columns are ordered by.
    pub fn new<T: Scalar>(tape: IntervalTape, arrays @ (_, geometry): Arrays<'_, T>, pool: &Pool) -> Self {
        let [parameters, rows, columns] = &point_sets(&tape, arrays);
        let capacity = Capacity { height: 1, columns: 1, tile: 1, seeds_in_tile: 1 };
        let samples = [sample(rows, geometry.n, keys::SAMPLE), sample(columns, geometry.m, keys::SAMPLE)];
        let keys = keys::choose(
            &tape,
            &mut Traversal::new(&tape, &sample(parameters, 1, 1), capacity).machine,
            &samples,
        );
        let mut order: Vec<u32> = (0..geometry.m as u32).collect();
        Sorter { keys: &keys[1], grain: GRAIN, chunk: geometry.m.next_power_of_two(), pool }
            .sort(columns, &mut order);
        let order = Arc::new(order);
        let points = Summary::on_host(columns, Arc::clone(&order));
        let mut tree = Tree::new(&points, &points, GRAIN, pool);
        tape.most_repeats().into_iter().for_each(|most| tree.drop_repeats(most, &order));
        Self { tape, order, nodes: tree.nodes }
    }

    /// Compressed rows, in which the columns ascend. `None` if there would be more than `most` of them.
    pub fn candidates<T: Scalar>(
        &self,
        arrays @ (_, geometry): Arrays<'_, T>,
        tolerance: f64,
        most: usize,
    ) -> Option<[Vec<u32>; 2]> {
        let (tape, [parameters, rows, columns]) = (&self.tape, &point_sets(&self.tape, arrays));
        let (rows, columns) =
            (&sample(rows, geometry.n, geometry.n), &Summary::on_host(columns, Arc::clone(&self.order)));
        let tree = &Tree { points: columns, tile: GRAIN, nodes: Arc::clone(&self.nodes) };
        // Its lists of tiles grow as they must.
        let capacity = Capacity {
            height: 1,
            columns: geometry.m.min(64 * GRAIN + 2 * tape.largest_k()),
            tile: GRAIN,
            seeds_in_tile: GRAIN,
        };
        let mut traversal = Traversal::new(tape, &sample(parameters, 1, 1), capacity);
        let context = TraversalContext {
            tape,
            rows,
            tree,
            tolerance: tolerance / (2.0 + tolerance),
            thinning: 1,
            counts: false,
        };
        let (mut offsets, mut found) = (vec![0], Vec::with_capacity(16 * GRAIN));
        for row in 0..geometry.n {
            traversal.survey(
                context,
                row..row + 1,
                TraversalOptions { height: 1, part: 1, is_pointwise: true },
            );
            if found.len() + traversal.candidates.len() * GRAIN > most {
                return None;
            }
            traversal
                .candidates
                .iter()
                .for_each(|candidate| found.extend(tree.entries(candidate.tile as usize)));
            found[offsets[row] as usize..].sort_unstable();
            offsets.push(found.len() as u32);
        }
        Some([offsets, found])
    }
}
