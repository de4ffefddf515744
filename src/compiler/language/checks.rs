//! Finds an index of `Lookup` that is out of range, by a reduction of its own.

use super::reductions::{Outcome, reduced};
use super::variables::{Shape, Variable};
use crate::base::{Axis, Error, bad_input};
use crate::compiler::graph::{Domain, Graph, Lookup, NodeId, Op, Part, Reducer, Term, Varies};

/// What a person needs to be told of one look-up.
#[derive(Clone, Debug)]
pub struct Check {
    tables: Vec<String>,
    count: usize,
    /// Those that the index is made of.
    arrays: Vec<(String, Varies)>,
    varies: Varies,
}

/// The variables that a node needs.
fn variables_of(graph: &Graph, id: NodeId, variables: &[Variable]) -> Vec<(String, Varies)> {
    let variable = |id| match graph.node(id).op {
        Op::Input(variable) => variables.get(variable.0).filter(|variable| variable.is_visible()),
        _ => None,
    };
    let needed = graph.needed([id], |_| true).into_iter().filter_map(variable);
    needed.map(|variable| (format!("`{}`", variable.label()), variable.varies)).collect()
}

impl Check {
    /// The outputs of [`Self::outcomes`]: the least wrong index or else infinity, then its i and its j in two limbs each.
    pub const VALUES: usize = 5;

    pub fn new(graph: &Graph, Lookup { table, index, count }: Lookup, variables: &[Variable]) -> Self {
        let tables = variables_of(graph, table, variables).into_iter().map(|table| table.0).collect();
        Self {
            tables,
            count,
            arrays: variables_of(graph, index, variables),
            varies: graph.node(index).varies,
        }
    }

    pub(super) fn outcomes(graph: &Graph) -> Vec<Outcome<'_>> {
        let outcome = |Lookup { index, count, .. }| {
            let (index, fine) = (graph.term(index), graph.constant(f64::INFINITY));
            let shown = index.real().abs().less(f64::INFINITY).select(index.real(), f64::NEG_INFINITY);
            let (wrong, none) = (index.if_index(count, fine, shown), graph.zeros(2));
            let least = |term, domain| {
                [Part::Values, Part::Indices].map(|part| reduced(Reducer::TopK(1), domain, term, None, part))
            };
            let parts: [Term<'_>; 3] = match (index.varies(), index.varies().axis()) {
                (Varies::PAIR, _) => {
                    let [of_rows, columns] = least(wrong, Domain::Pairs { over: Axis::J, support: None });
                    let [value, row] = least(of_rows, Domain::Points(Axis::I));
                    // Over listed pairs, that is a place in the row.
                    let column = graph.index(Axis::I).equals(row).select(columns.index_limbs(), 0.0);
                    let column = reduced(Reducer::Sum, Domain::Points(Axis::I), column, None, Part::Values);
                    [value, row.index_limbs(), column]
                }
                (_, Some(axis)) => {
                    let [value, point] = least(wrong, Domain::Points(axis));
                    [value, point.index_limbs(), point.index_limbs()]
                }
                _ => [wrong, none, none],
            };
            let term = parts[0].concat(parts[1]).concat(parts[2]);
            Outcome { term, extent: Varies::ONCE, shape: Shape::Vector, padding: 0.0 }
        };
        graph.lookups().into_iter().map(outcome).collect()
    }

    pub fn is_of_pairs(&self) -> bool {
        self.varies == Varies::PAIR
    }

    /// `pair` is the row of an array that has one for each listed pair, and `batch` says where the batch element is.
    pub fn error(&self, index: f64, [i, j]: [usize; 2], pair: Option<usize>, batch: &str) -> Error {
        let place = |(name, varies): &(String, Varies)| match (*varies, pair) {
            (Varies::I, _) => format!("row {i} of {name}"),
            (Varies::J, _) => format!("row {j} of {name}"),
            (Varies::PAIR, Some(pair)) => format!("row {pair} of {name}"),
            (Varies::PAIR, None) => format!("row {i}, column {j} of {name}"),
            _ => name.clone(),
        };
        let mut places: Vec<String> = self.arrays.iter().take(4).map(place).collect();
        let points = [(Axis::I, "i", i), (Axis::J, "j", j)].into_iter().filter(|own| self.varies.with(own.0));
        places
            .extend(points.filter(|_| self.arrays.is_empty()).map(|(_, name, at)| format!("{name} = {at}")));
        let from =
            if places.is_empty() { String::new() } else { format!(" from {}{batch}", places.join(" and ")) };
        let index = if index.is_finite() {
            format!("the index {index}")
        } else {
            "an index that is not finite".into()
        };
        let table = if let [table] = &self.tables[..] { table } else { "its table" };
        bad_input!("`Lookup` gets {index}{from}, which is out of range for {table}").advise(format!(
            "an index is a whole number from 0 to {}, also where a condition is false",
            self.count - 1
        ))
    }
}
