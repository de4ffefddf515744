//! Finds the tiles of columns that one row tile of rows must visit.
//!
//! It looks at the nearest tiles first. The terms of their columns, the seeds, set a threshold for every row of the
//! row tile. A walk down the tree then rules out each node whose terms cannot reach that threshold.

use std::ops::Range;

use super::costs::Effort;
use super::runs::{self, Candidate, MOST_NEAR, Run};
use super::threshold::Threshold;
use crate::base::{Interval, Lanes, Scalar, WIDTH};
use crate::compiler::interval::tape::{Machine, Side, vectorized};
use crate::compiler::interval::{Criterion, IntervalTape};
use crate::spatial::tree::{Tree, WideNode};
use crate::spatial::{PointSet, Summary};

/// Seeds beyond those that a top-k needs.
const SEEDS: usize = 48;
/// Wide nodes that a search looks into beyond one for each tile that it wants. After that, it heads straight down.
const DETOURS: usize = 24;
/// The most searches for the masses of one part. Each one's seeds serve them all.
const MOST_SEARCHES: usize = 16;
/// The columns that a top-k sees nearest first, beyond a few for each of its terms.
const NEAR_COLUMNS: usize = 384;
/// The deepest tree.
const MOST_LEVELS: usize = 8;

/// How closely rows are looked at. Closer looks take longer, and skip more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TraversalOptions {
    /// The rows of a row tile.
    pub height: usize,
    /// The rows that share their seeds.
    pub part: usize,
    /// Whether seeds are paired with each row, or with the part's box. A box loses terms that change sign in it.
    pub is_pointwise: bool,
}

/// What all the traversals of a block row share.
#[derive(Clone, Copy)]
pub struct TraversalContext<'a, T> {
    pub tape: &'a IntervalTape,
    pub rows: &'a Summary<'a, T>,
    pub tree: &'a Tree<'a, T>,
    /// The share of a mass that may be skipped.
    pub tolerance: f64,
    /// The columns of the block row for each one in the tree, which may hold only a sample.
    pub thinning: usize,
    /// Whether a node is counted, and not visited, if the tape's count has its value for all its pairs.
    pub counts: bool,
}

impl<T> TraversalContext<'_, T> {
    /// Whether anything but exact zeros can be skipped.
    pub fn has_seeds(&self) -> bool {
        self.tape.criteria.iter().any(|own| own.needs_seeds(own.lowest_threshold(), self.tolerance > 0.0))
    }

    /// How many tiles a row tile visits ahead of the others.
    pub fn near_tiles(&self) -> usize {
        match self.tape.largest_k() {
            0 => 0,
            count => (NEAR_COLUMNS + 8 * count).div_ceil(self.tree.tile).min(MOST_NEAR),
        }
    }
}

/// The memory of one thread.
pub struct Traversal<'a> {
    tape: &'a IntervalTape,
    pub machine: Machine<'a>,
    /// For each input, the values of the row tile's rows.
    rows: Vec<f64>,
    height: usize,
    /// The wide nodes that a search has opened, with the scores of the nodes that it has not taken, and the lowest.
    opened: Vec<(WideNode, [f64; WIDTH], f64)>,
    seeds: Vec<u32>,
    /// For each sixteen seeds, each input.
    seed_values: Vec<Lanes>,
    ranked: Vec<f64>,
    /// For each criterion: what holds for the row tile, for the part, for these seeds, and for one row with them.
    thresholds: [Vec<Threshold>; 4],
    pending: Vec<WideNode>,
    pub candidates: Vec<Candidate>,
    /// The nodes that are counted.
    pub whole: Vec<Run>,
    pub effort: Effort,
}

/// The most that a traversal holds.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub height: usize,
    pub columns: usize,
    pub tile: usize,
    /// The fewest columns of a whole tile that the host can read.
    pub seeds_in_tile: usize,
}

impl Capacity {
    fn tiles(self) -> usize {
        self.columns.div_ceil(self.tile)
    }

    fn seeds(self, tape: &IntervalTape) -> usize {
        (wanted_seeds(tape.largest_k(), 1) + self.tile).min(self.columns).next_multiple_of(WIDTH)
    }

    fn opened(self, tape: &IntervalTape) -> usize {
        self.seeds(tape).div_ceil(self.seeds_in_tile) + DETOURS + MOST_LEVELS
    }

    pub fn bytes(self, tape: &IntervalTape) -> usize {
        let seeds = self.seeds(tape);
        size_of::<Traversal<'_>>()
            + (tape.steps.steps.len() + seeds / WIDTH * tape.inputs(Side::Columns).len()) * size_of::<Lanes>()
            + self.height * tape.inputs(Side::Rows).len() * size_of::<f64>()
            + self.opened(tape) * size_of::<(WideNode, [f64; WIDTH], f64)>()
            + seeds * (size_of::<u32>() + size_of::<f64>())
            + 4 * tape.criteria.len() * size_of::<Threshold>()
            + MOST_LEVELS * WIDTH * size_of::<WideNode>()
            + self.tiles() * (size_of::<Candidate>() + tape.count.map_or(0, |_| size_of::<Run>()))
    }
}

/// Seeds that each stand for a `run` of columns take more tiles, and the far ones add little.
fn wanted_seeds(ranked: usize, run: usize) -> usize {
    SEEDS / run.min(4) + ranked + ranked / 2
}

impl<'a> Traversal<'a> {
    pub fn new<T: Scalar>(tape: &'a IntervalTape, parameters: &Summary<'_, T>, capacity: Capacity) -> Self {
        let mut machine = Machine::new(&tape.steps);
        for (number, input) in tape.inputs(Side::Neither).iter().enumerate() {
            let mut value = [0.0];
            parameters.point_set().read(number, &[0], &mut value);
            machine.registers[input.reg] = Lanes::all(Interval::point(value[0]));
        }
        machine.run(Side::Neither);
        let seeds = capacity.seeds(tape);
        Self {
            tape,
            machine,
            rows: vec![0.0; capacity.height * tape.inputs(Side::Rows).len()],
            height: 0,
            opened: Vec::with_capacity(capacity.opened(tape)),
            seeds: Vec::with_capacity(seeds),
            seed_values: vec![Lanes::ZERO; seeds / WIDTH * tape.inputs(Side::Columns).len()],
            ranked: Vec::with_capacity(seeds),
            thresholds: std::array::from_fn(|_| {
                tape.criteria.iter().map(|own| own.lowest_threshold()).collect()
            }),
            pending: Vec::with_capacity(MOST_LEVELS * WIDTH),
            candidates: Vec::with_capacity(capacity.tiles()),
            whole: Vec::with_capacity(tape.count.map_or(0, |_| capacity.tiles())),
            effort: Effort::default(),
        }
    }

    /// Leaves in `candidates` the tiles that the row tile must visit, in ascending order.
    pub fn survey<T: Scalar>(
        &mut self,
        context: TraversalContext<'_, T>,
        row_tile: Range<usize>,
        options: TraversalOptions,
    ) {
        // From here on, the entries that stand for the rows take their place.
        let (row_tile, point_set) = (context.rows.of(row_tile), context.rows.point_set());
        let part = options.part.div_ceil(context.rows.run) * context.rows.each;
        self.height = row_tile.len();
        for (input, values) in self.rows.chunks_mut(row_tile.len()).take(point_set.dim()).enumerate() {
            point_set.read(input, row_tile, values);
        }
        self.effort.reads += row_tile.len() * point_set.dim();
        for start in (0..row_tile.len()).step_by(part) {
            self.set_thresholds(context, start..row_tile.len().min(start + part), options.is_pointwise);
            let [all, own, ..] = &mut self.thresholds;
            combine(self.tape, all, own, if start == 0 { |_, _, own| own } else { Criterion::weaker });
        }
        self.set_rows(0..row_tile.len());
        self.distrust_mixed_signs(context.tree);
        let spent = vectorized(
            #[inline(always)]
            || self.walk(context),
        );
        self.effort.candidates += self.candidates.len();
        if context.tolerance > 0.0 {
            runs::spend(&mut self.candidates, 1.0 - spent);
        }
    }

    fn values(&self, input: usize, rows: Range<usize>) -> &[f64] {
        &self.rows[input * self.height..][rows]
    }

    fn set_rows(&mut self, rows: Range<usize>) {
        for (number, input) in self.tape.inputs(Side::Rows).iter().enumerate() {
            self.machine.registers[input.reg] = Lanes::all(Interval::of(self.values(number, rows.clone())));
        }
        self.machine.run(Side::Rows);
    }

    /// The row that is nearest to the middle of their box.
    fn central_row(&self, rows: Range<usize>) -> usize {
        const MOST: usize = 32;
        let step = rows.len().div_ceil(MOST);
        let mut distances = [0.0; MOST];
        for coordinate in self.tape.coordinates(Side::Rows) {
            let values = self.values(coordinate.input, rows.clone());
            let Interval { low, high } = Interval::of(values);
            let (middle, scale) = ((low + high) / 2.0, (high - low).recip());
            for (distance, value) in
                distances.iter_mut().zip(values.iter().step_by(step)).filter(|_| scale.is_normal())
            {
                *distance += ((value - middle) * scale).powi(2);
            }
        }
        let nearest = (1..rows.len().div_ceil(step))
            .fold(0, |best, k| if distances[k] < distances[best] { k } else { best });
        rows.start + nearest * step
    }

    /// Finds what holds for each row of a part.
    fn set_thresholds<T: Scalar>(
        &mut self,
        context: TraversalContext<'_, T>,
        rows: Range<usize>,
        is_pointwise: bool,
    ) {
        let criteria = &self.tape.criteria;
        self.thresholds[1]
            .iter_mut()
            .zip(criteria)
            .for_each(|(threshold, criterion)| *threshold = criterion.lowest_threshold());
        let (mut central, mut searches) = (None, 0);
        for (lead, &criterion) in criteria.iter().enumerate() {
            let ranked = if let Criterion::Rank { count, .. } = criterion {
                count.div_ceil(context.thinning)
            } else {
                0
            };
            if !criterion.needs_seeds(self.thresholds[1][lead], context.tolerance > 0.0)
                || ranked == 0 && searches == MOST_SEARCHES
            {
                continue;
            }
            searches += usize::from(ranked == 0);
            let row = *central.get_or_insert_with(|| self.central_row(rows.clone()));
            let each = context.rows.each;
            self.set_rows(row / each * each..(row / each + 1) * each);
            self.search(context.tree, criterion, wanted_seeds(ranked, context.tree.points.run));
            if self.seeds.len() < ranked.max(1) {
                continue;
            }
            self.read_seeds(context.tree.points.point_set());
            let step = if is_pointwise { each } else { rows.len() };
            for start in rows.clone().step_by(step) {
                self.set_rows(start..start + step);
                vectorized(
                    #[inline(always)]
                    || self.hear_seeds(lead, ranked),
                );
                let [.., all, own] = &mut self.thresholds;
                combine(
                    self.tape,
                    all,
                    own,
                    if start == rows.start { |_, _, own| own } else { Criterion::weaker },
                );
            }
            let [_, part, heard, _] = &mut self.thresholds;
            combine(self.tape, part, heard, Criterion::stronger);
        }
    }

    #[inline(always)]
    fn evaluate(tape: &IntervalTape, machine: &mut Machine<'_>, boxes: &[Lanes]) {
        for (input, lanes) in tape.inputs(Side::Columns).iter().zip(boxes) {
            machine.registers[input.reg] = *lanes;
        }
        machine.run(Side::Columns);
    }

    /// Takes the columns of the tiles that could hold the most important terms, best first.
    fn search<T: Scalar>(&mut self, tree: &Tree<'_, T>, criterion: Criterion, wanted: usize) {
        let lowest =
            |scores: &[f64; WIDTH]| scores.iter().fold(f64::INFINITY, |a, &b| if b < a { b } else { a });
        let (mut next, free) = (
            Some(tree.top()),
            wanted.min(tree.points.entries().len()).div_ceil(tree.tile / tree.points.run) + DETOURS,
        );
        self.opened.clear();
        self.seeds.clear();
        while self.seeds.len() < wanted {
            if let Some(wide_node) = next.take() {
                if self.opened.len() == free + MOST_LEVELS {
                    break;
                }
                Self::evaluate(self.tape, &mut self.machine, tree.boxes(wide_node));
                let mut scores = criterion.scores(&self.machine.registers);
                scores[tree.size(wide_node)..].fill(f64::INFINITY);
                self.opened.push((wide_node, scores, lowest(&scores)));
            }
            // A tie goes to the wide node that was opened last, which is the deepest.
            let is_late = self.opened.len() >= free;
            let open = self.opened.iter_mut().filter(|opened| opened.2 < f64::INFINITY);
            let best = open.reduce(|best, own| match is_late && own.0.level != best.0.level {
                true if own.0.level < best.0.level => own,
                false if own.2 <= best.2 => own,
                _ => best,
            });
            let Some((wide_node, scores, score)) = best else { break };
            let lane = scores.iter().position(|own| own == score).unwrap_or(0);
            scores[lane] = f64::INFINITY;
            *score = lowest(scores);
            let node = wide_node.parent * WIDTH + lane;
            match wide_node.level.checked_sub(1) {
                Some(level) => next = Some(WideNode { level, parent: node }),
                None if tree.has_nan(node) => {}
                None => self.seeds.extend(tree.entries(node)),
            }
        }
        self.effort.evaluations += self.opened.len();
    }

    fn read_seeds<T: Scalar>(&mut self, columns: &PointSet<'_, T>) {
        for (points, boxes) in self.seeds.chunks(WIDTH).zip(self.seed_values.chunks_mut(columns.dim())) {
            for (input, lanes) in boxes.iter_mut().enumerate() {
                columns.read(input, points, &mut lanes.low[..points.len()]);
                lanes.high = lanes.low;
            }
        }
        self.effort.reads += self.seeds.len() * columns.dim();
    }

    /// Finds the thresholds that the seeds set for the current rows: of every mass, and of the leading criterion if
    /// that ranks.
    #[inline(always)]
    fn hear_seeds(&mut self, lead: usize, ranked: usize) {
        let (criteria, thresholds) = (&self.tape.criteria, &mut self.thresholds[3]);
        thresholds
            .iter_mut()
            .zip(criteria)
            .for_each(|(threshold, criterion)| *threshold = criterion.lowest_threshold());
        self.ranked.clear();
        let boxes = self.seed_values.chunks(self.tape.inputs(Side::Columns).len());
        for (points, boxes) in self.seeds.chunks(WIDTH).zip(boxes) {
            Self::evaluate(self.tape, &mut self.machine, boxes);
            for (criterion, threshold) in criteria.iter().zip(&mut *thresholds) {
                criterion.add_terms(threshold, &self.machine.registers, points.len());
            }
            if let Criterion::Rank { value, .. } = criteria[lead] {
                let highs = &self.machine.registers[value].high[..points.len()];
                self.ranked
                    .extend(highs.iter().map(|&high| if high.is_nan() { f64::INFINITY } else { high }));
            }
            self.effort.evaluations += 1;
        }
        if ranked > 0 {
            thresholds[lead].level = *self.ranked.select_nth_unstable_by(ranked - 1, f64::total_cmp).1;
        }
    }

    /// Where weights of both signs could cancel, no term is small beside their sum.
    fn distrust_mixed_signs<T: Scalar>(&mut self, tree: &Tree<'_, T>) {
        let mut is_evaluated = false;
        for (criterion, threshold) in self.tape.criteria.iter().zip(&mut self.thresholds[0]) {
            let Criterion::Mass { signed: Some(weight), .. } = *criterion else { continue };
            if !std::mem::replace(&mut is_evaluated, true) {
                Self::evaluate(self.tape, &mut self.machine, tree.boxes(tree.top()));
            }
            let weights = self.machine.registers[weight].union(tree.size(tree.top()));
            if !(weights.low >= 0.0 || weights.high <= 0.0) {
                threshold.mass = 0.0;
            }
        }
    }

    /// A node is ruled out if all the columns could be skipped at its error cost. Returns the share of the allowed error
    /// that such nodes take.
    #[inline(always)]
    fn walk<T: Scalar>(
        &mut self,
        TraversalContext { tree, tolerance, counts, .. }: TraversalContext<'_, T>,
    ) -> f64 {
        let (tape, columns, mut spent) = (self.tape, tree.points.len as f64, 0.0);
        let ranked = tape.criteria.iter().find_map(|criterion| match *criterion {
            Criterion::Rank { value, .. } => Some(value),
            Criterion::Mass { .. } => None,
        });
        let count = tape.count.filter(|_| counts);
        self.candidates.clear();
        self.whole.clear();
        self.pending.push(tree.top());
        while let Some(wide_node) = self.pending.pop() {
            Self::evaluate(tape, &mut self.machine, tree.boxes(wide_node));
            self.effort.evaluations += 1;
            let (registers, mut costs) = (&self.machine.registers, [0.0; WIDTH]);
            for (criterion, &threshold) in tape.criteria.iter().zip(&self.thresholds[0]) {
                criterion.charge(&mut costs, registers, threshold, tolerance, tape.steps.dtype);
            }
            let waiting = self.pending.len();
            for (lane, &cost) in costs[..tree.size(wide_node)]
                .iter()
                .enumerate()
                .filter(|&(lane, &cost)| cost != 0.0 && !tree.is_spare(wide_node, lane))
            {
                let node = wide_node.parent * WIDTH + lane;
                let total = cost * tree.columns(wide_node.level, node) as f64;
                if count.is_some_and(|count| registers[count.term].get(lane) == Interval::point(count.value))
                {
                    self.whole.push(tree.tiles_of(wide_node.level, node));
                } else if cost * columns <= 1.0 {
                    spent += total;
                } else if wide_node.level > 0 {
                    self.pending.push(WideNode { level: wide_node.level - 1, parent: node });
                } else {
                    let distance =
                        ranked.map_or(0.0, |reg| registers[reg].low[lane] + registers[reg].high[lane]);
                    self.candidates.push(Candidate {
                        tile: node as u32,
                        distance: distance as f32,
                        cost: total,
                    });
                }
            }
            self.pending[waiting..].reverse();
        }
        spent
    }
}

fn combine(
    tape: &IntervalTape,
    all: &mut [Threshold],
    own: &[Threshold],
    rule: fn(Criterion, Threshold, Threshold) -> Threshold,
) {
    for ((&criterion, all), &own) in tape.criteria.iter().zip(all).zip(own) {
        *all = rule(criterion, *all, own);
    }
}
