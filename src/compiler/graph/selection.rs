//! Links a pair to its places in the K least terms of its row, for the derivatives of that reducer.
//!
//! A short list is compared whole. A long one is searched, so that a pair costs log K.

use super::{Domain, Graph, Part, Reduce, Reducer, Term};

/// Up to this K, comparing every index in all lanes at once is faster than a search in each lane.
const LONGEST_COMPARED: usize = 32;

pub struct Selection<'g> {
    /// The pairs that the reducer selected.
    pub domain: Domain,
    k: usize,
    /// Of one term.
    dim: usize,
    lookup: Lookup<'g>,
}

enum Lookup<'g> {
    /// For each entry of the list, whether it is the current pair's.
    Mask(Term<'g>),
    /// For each component, whether the current pair is in the list, and if so the place of its entry.
    Place { found: Term<'g>, place: Term<'g> },
}

impl<'g> Selection<'g> {
    pub fn of(graph: &'g Graph, reduce: Reduce, k: usize) -> Self {
        let (over, dim) = (reduce.domain.over(), graph.node(reduce.value).dim);
        let indices = graph.reduce(reduce, Part::Indices);
        let (domain, position) = match reduce.domain {
            Domain::Pairs { .. } => (Domain::Pairs { over, support: Some(indices.id) }, graph.position(over)),
            points => (points, graph.index(over)),
        };
        // A list that is gathered for each pair cannot be searched.
        let lookup = match k <= LONGEST_COMPARED || graph.gathers(over) {
            true => Lookup::Mask(indices.equals(position)),
            false => search(graph.reduce(reduce, Part::Keys), k, position),
        };
        Self { domain, k, dim, lookup }
    }

    /// The current pair's entries of a list, and 0 where it has none.
    pub fn take(&self, list: Term<'g>) -> Term<'g> {
        match self.lookup {
            Lookup::Mask(mask) => mask.select(list, 0.0).sum_of_pieces(self.dim),
            Lookup::Place { found, place } => found.select(list.pick(place), 0.0),
        }
    }

    /// The list of the selected pairs' terms.
    pub fn collect(&self, terms: Term<'g>) -> Term<'g> {
        let terms = terms.repeat(self.dim);
        match self.lookup {
            Lookup::Mask(mask) => {
                let value = mask.select(terms.tile(self.k), 0.0).id;
                let reduce = Reduce { reducer: Reducer::Sum, domain: self.domain, value, weight: None };
                terms.graph.reduce(reduce, Part::Values)
            }
            Lookup::Place { found, place } => {
                found.select(terms, 0.0).placed(place.id, self.k * self.dim, self.domain)
            }
        }
    }
}

/// Finds by bisection the last key that is below those of the next position.
fn search<'g>(keys: Term<'g>, k: usize, position: Term<'g>) -> Lookup<'g> {
    let dim = keys.dim() / k;
    let (components, first) = (keys.graph.iota(dim), position * k as f64);
    let end = first + k as f64;
    let (mut low, mut left) = (components, k);
    while left > 1 {
        let middle = low + (left / 2 * dim) as f64;
        low = keys.pick(middle).less(end).select(middle, low);
        left -= left / 2;
    }
    let rank = (keys.pick(low) - first).real();
    let found = (rank - (k - 1) as f64 / 2.0).abs().less(k as f64 / 2.0);
    Lookup::Place { found, place: found.select(rank, 0.0) * dim as f64 + components }
}
