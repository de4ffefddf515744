//! Reads a table at an index that the points decide. The transpose of that is a scatter-add.

use super::{Domain, Graph, Node, NodeId, Op, Part, Reduce, Reducer, Term, Varies};

/// A use of `Lookup`, whose index must be checked before a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lookup {
    pub table: NodeId,
    pub index: NodeId,
    /// The entries of the table.
    pub count: usize,
}

impl Graph {
    pub fn lookups(&self) -> Vec<Lookup> {
        self.arena.borrow().lookups.clone()
    }

    /// Whether anything picks components from it. It must then be in memory.
    pub fn is_list(&self, id: NodeId) -> bool {
        self.arena.borrow().lists.contains(&id)
    }
}

impl<'g> Term<'g> {
    /// Entry `index` of a table whose entries have `dim` components. An index that is out of range reads the first.
    pub fn look_up(self, index: Self, dim: usize) -> Self {
        let (graph, count) = (self.graph, self.dim() / dim);
        let lookup = Lookup { table: self.id, index: index.id, count };
        let lookups = &mut graph.lookups();
        graph.arena.borrow_mut().lookups.extend(Some(lookup).filter(|lookup| !lookups.contains(lookup)));
        let places =
            index.if_index(count, index.real().floor(), graph.constant(0.0)) * dim as f64 + graph.iota(dim);
        self.by_limbs(|limb| limb.pick(places)).unwrap_or_else(|| self.pick(places))
    }

    /// `inside` where it is one of `count` indices, and else `outside`.
    pub fn if_index(self, count: usize, inside: Self, outside: Self) -> Self {
        let value = self.real();
        let inside =
            if self.is_whole() { inside } else { value.floor().equals(value).select(inside, outside) };
        value.at_least(0.0).select(value.less(count as f64).select(inside, outside), outside)
    }

    /// The components at these places, which are in range. A scalar stands for its broadcast.
    pub(super) fn pick(self, places: Self) -> Self {
        if self.unrepeated().dim() == 1 {
            return self.unrepeated().repeat(places.dim());
        }
        // The function that packs a list cannot read it back, so a table is read for each point at least, and a point's list for each pair.
        let varies = match self.varies() | places.varies() {
            _ if self.varies().axis().is_some() => Varies::PAIR,
            Varies::CONSTANT | Varies::ONCE => Varies::I,
            varies => varies,
        };
        self.graph.insert(Node {
            op: Op::Pick(self.id, places.id),
            dim: places.dim(),
            ty: self.node().ty,
            varies,
        })
    }

    /// The transpose of [`Self::pick`], summed over a domain.
    pub(super) fn placed(self, places: NodeId, len: usize, domain: Domain) -> Self {
        let value = self.real().repeat(self.graph.node(places).dim).id;
        self.graph.reduce(
            Reduce { reducer: Reducer::ScatterAdd(len), domain, value, weight: Some(places) },
            Part::Values,
        )
    }

    /// The transpose of a look-up, for one pair.
    pub(super) fn placed_alone(self, places: Self, len: usize) -> Self {
        let count = len / places.dim();
        self.graph.iota(len).equals(places.tile(count)).select(self.repeat(places.dim()).tile(count), 0.0)
    }
}
