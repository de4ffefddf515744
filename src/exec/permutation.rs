//! Points in another order than their arrays have. A block CSR then names their places in that order.

use crate::base::Axis;

/// The index of the point at each place. Places come in tiles, each of which is some tile of a list.
#[derive(Clone, Copy, Debug)]
pub struct Order<'a> {
    points: &'a [u32],
    tiles: &'a [u32],
    /// The logarithm of a tile's length.
    shift: u32,
    /// The address of the same list on the GPU that runs it. The host then has it only if it has arrays to gather.
    pub on_device: Option<u64>,
}

impl<'a> Order<'a> {
    pub fn listed(points: &'a [u32]) -> Self {
        Self { points, tiles: &[0], shift: usize::BITS - 1, on_device: None }
    }

    pub fn with_address(self, on_device: Option<u64>) -> Self {
        Self { on_device, ..self }
    }

    /// The tiles ascend, and their length is a power of two.
    pub fn tiled(points: &'a [u32], tiles: &'a [u32], tile: usize) -> Self {
        Self { points, tiles, shift: tile.ilog2(), on_device: None }
    }

    pub fn len(self) -> usize {
        let Some(&last) = self.tiles.last() else { return 0 };
        ((self.tiles.len() - 1) << self.shift)
            + (self.points.len() - ((last as usize) << self.shift)).min(1 << self.shift)
    }

    #[inline(always)]
    pub fn at(self, place: usize) -> usize {
        let tile = self.tiles[place >> self.shift] as usize;
        self.points[tile << self.shift | place & ((1 << self.shift) - 1)] as usize
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Permutation<'a> {
    pub row_axis: Axis,
    pub rows: Order<'a>,
    pub columns: Order<'a>,
}
