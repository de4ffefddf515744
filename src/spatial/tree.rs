//! The columns in tiles, with the bounds of every input on each tile, on each sixteen tiles, and so on.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Summary;
use crate::base::{Interval, Lanes, Scalar, WIDTH};
use crate::exec::Pool;

/// The most columns in a tile.
pub const LONGEST_TILE: usize = 256;
/// The columns of one task.
const TASK: usize = 4096;

/// Up to sixteen nodes that have one parent. The nodes of level 0 are the tiles.
#[derive(Clone, Copy, Debug)]
pub struct WideNode {
    pub level: usize,
    /// The parent's number within the level above.
    pub parent: usize,
}

pub struct Tree<'a, T> {
    /// Some real points of every tile.
    pub points: &'a Summary<'a, T>,
    pub tile: usize,
    pub nodes: Arc<Nodes>,
}

/// What a tree is beside its points. It can be kept for as long as those stay the same.
#[derive(Clone)]
pub struct Nodes {
    /// For each level, its nodes and its first wide node.
    levels: SmallVec<[(usize, usize); 8]>,
    /// For each wide node, each input.
    boxes: Vec<Lanes>,
    /// For each wide node, a bit for each node that no row needs.
    spare: Vec<u16>,
}

/// The levels of a tree, and the wide nodes in all.
fn levels(tiles: usize) -> (SmallVec<[(usize, usize); 8]>, usize) {
    let (mut levels, mut nodes, mut wide_nodes) = (SmallVec::new(), tiles, 0);
    loop {
        levels.push((nodes, wide_nodes));
        nodes = nodes.div_ceil(WIDTH);
        wide_nodes += nodes;
        if nodes <= 1 {
            return (levels, wide_nodes);
        }
    }
}

pub fn bytes(tiles: usize, dim: usize) -> usize {
    levels(tiles).1 * (dim * size_of::<Lanes>() + size_of::<u16>())
        + tiles * size_of::<[u32; 2]>()
        + size_of::<Nodes>()
}

impl<'a, T: Scalar> Tree<'a, T> {
    /// There is at least one column, and one input. `extent` spans the same boxes as all the points.
    pub fn new(points: &'a Summary<'a, T>, extent: &Summary<'_, T>, tile: usize, pool: &Pool) -> Self {
        let (point_set, order, in_tile) =
            (extent.point_set(), extent.entries(), tile / extent.run * extent.each);
        let ((levels, wide_nodes), dim) = (levels(points.len.div_ceil(tile)), point_set.dim());
        let mut boxes = vec![Lanes::ZERO; wide_nodes * dim];
        let task = TASK.max(WIDTH * in_tile);
        let tasks = order.chunks(task).zip(boxes.chunks_mut(task / (WIDTH * in_tile) * dim));
        pool.in_parallel(order.len().div_ceil(task), tasks, |(points, boxes)| {
            let mut values = [0.0; LONGEST_TILE];
            for (number, points) in points.chunks(in_tile).enumerate() {
                for (input, lanes) in boxes[number / WIDTH * dim..][..dim].iter_mut().enumerate() {
                    point_set.read(input, points, &mut values[..points.len()]);
                    lanes.set(number % WIDTH, Interval::of(&values[..points.len()]));
                }
            }
        });
        for (&(children, below), &(nodes, first)) in levels.iter().zip(&levels[1..]) {
            for (node, input) in (0..nodes).flat_map(|node| (0..dim).map(move |input| (node, input))) {
                let all = boxes[(below + node) * dim + input].union(WIDTH.min(children - node * WIDTH));
                boxes[(first + node / WIDTH) * dim + input].set(node % WIDTH, all);
            }
        }
        Self { points, tile, nodes: Arc::new(Nodes { levels, boxes, spare: vec![0; wide_nodes] }) }
    }

    fn box_of(&self, tile: usize) -> impl Iterator<Item = Interval> {
        self.boxes(WideNode { level: 0, parent: tile / WIDTH })
            .iter()
            .map(move |lanes| lanes.get(tile % WIDTH))
    }

    fn is_one_point(&self, tile: usize) -> bool {
        self.box_of(tile).all(|own| own.low == own.high)
    }

    /// Whether [`Self::drop_repeats`] may find anything.
    pub fn has_repeats(&self, most: usize) -> bool {
        (0..self.tiles()).filter(|&tile| self.is_one_point(tile)).nth(most).is_some()
    }

    /// Of the tiles that hold nothing but one point, keeps those with its `most` lowest indices. A tie goes to these.
    pub fn drop_repeats(&mut self, most: usize, order: &[u32]) {
        let mut repeats = Vec::with_capacity(self.tiles());
        let tiles = order.chunks(self.tile).zip(0..).filter(|own| self.is_one_point(own.1 as usize));
        repeats.extend(tiles.map(|(points, tile)| [tile, points.iter().copied().min().unwrap_or(0)]));
        let point = |[tile, _]: [u32; 2]| self.box_of(tile as usize).map(|own| own.low.to_bits());
        repeats.sort_unstable_by(|&a, &b| point(a).cmp(point(b)).then(a[1].cmp(&b[1])));
        // Those that are kept lose their number.
        for place in (0..repeats.len()).rev() {
            if place < most || point(repeats[place - most]).ne(point(repeats[place])) {
                repeats[place][1] = u32::MAX;
            }
        }
        let Nodes { levels, spare, .. } = Arc::make_mut(&mut self.nodes);
        for [tile, _] in repeats.into_iter().filter(|own| own[1] != u32::MAX) {
            let mut node = tile as usize;
            for &(nodes, first) in &*levels {
                let bits = &mut spare[first + node / WIDTH];
                *bits |= 1 << (node % WIDTH);
                if (bits.count_ones() as usize) < WIDTH.min(nodes - node / WIDTH * WIDTH) {
                    break;
                }
                node /= WIDTH;
            }
        }
    }

    /// Whether no row needs one of a wide node's nodes.
    pub fn is_spare(&self, wide_node: WideNode, lane: usize) -> bool {
        self.nodes.spare[self.nodes.levels[wide_node.level].1 + wide_node.parent] >> lane & 1 == 1
    }

    /// The tiles of a node.
    pub fn tiles_of(&self, level: usize, node: usize) -> [u32; 2] {
        [node, node + 1].map(|node| self.tiles().min(node << (WIDTH.ilog2() as usize * level)) as u32)
    }

    pub fn tiles(&self) -> usize {
        self.nodes.levels[0].0
    }

    pub fn top(&self) -> WideNode {
        WideNode { level: self.nodes.levels.len() - 1, parent: 0 }
    }

    /// How many nodes a wide node has.
    pub fn size(&self, wide_node: WideNode) -> usize {
        WIDTH.min(self.nodes.levels[wide_node.level].0 - wide_node.parent * WIDTH)
    }

    pub fn boxes(&self, wide_node: WideNode) -> &[Lanes] {
        let dim = self.points.point_set().dim();
        &self.nodes.boxes[(self.nodes.levels[wide_node.level].1 + wide_node.parent) * dim..][..dim]
    }

    /// How many columns a node has.
    pub fn columns(&self, level: usize, node: usize) -> usize {
        let each = self.tile << (WIDTH.ilog2() as usize * level);
        each.min(self.points.len - node * each)
    }

    pub fn entries(&self, tile: usize) -> &'a [u32] {
        self.points.of(tile * self.tile..(tile + 1) * self.tile)
    }

    pub fn has_nan(&self, tile: usize) -> bool {
        let boxes = self.boxes(WideNode { level: 0, parent: tile / WIDTH });
        boxes.iter().any(|lanes| lanes.get(tile % WIDTH).is_unknown())
    }
}
