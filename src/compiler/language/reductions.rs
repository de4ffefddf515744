//! The reductions, as expansions into the graph's reducers.

use super::recipe::{Clause, Pairing};
use super::variables::Shape;
use crate::base::{Axis, Result, bad_input, suggestion};
use crate::compiler::graph::{self, Domain, MAX_DIM, Op, Part, Reducer, Term, Unary, Varies};

/// What is made of the terms F(i, j) of each row.
///
/// The ordering reductions treat each component alone, skip NaN, and give a tie to the lowest index. Where a
/// value is still the empty one (infinity), its index is -1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduce {
    /// The sum.
    Sum,
    /// The smallest term.
    Min,
    /// The largest term.
    Max,
    /// The index of the smallest term.
    ArgMin,
    /// The index of the largest term.
    ArgMax,
    /// Two outputs: the smallest term, and its index.
    MinArgMin,
    /// Two outputs: the largest term, and its index.
    MaxArgMax,
    /// The K smallest terms, ascending.
    KMin(usize),
    /// The indices of the K smallest terms.
    ArgKMin(usize),
    /// Two outputs: the K smallest terms, and their indices.
    KMinArgKMin(usize),
    /// The K largest terms, descending.
    KMax(usize),
    /// The indices of the K largest terms.
    ArgKMax(usize),
    /// Two outputs: the K largest terms, and their indices.
    KMaxArgKMax(usize),
    /// log Σ g·exp F, without overflow. The weight g is optional.
    LogSumExp,
    /// Σ g·exp F / Σ exp F, without overflow. It needs the weight g.
    SumSoftMaxWeight,
    /// m = max F, followed by Σ g·exp(F - m). The weight g is optional, and a term of weight 0 does not set m.
    /// Derivatives hold m fixed.
    MaxSumShiftExp,
    /// No reduction: the terms themselves, as an (N, M, D) array.
    None,
    /// The sum, over the number of terms. With no terms it is 0.
    Mean,
    /// Two outputs, which list the pairs whose term is not 0 as compressed rows: N + 1 offsets, and the indices, which
    /// ascend in each row. Their length is known only after a run, so it has no destinations of the caller's.
    ArgWhere,
}

/// Makes a reduction, given K.
type Make = fn(usize) -> Reduce;

const NAMES: &[(&str, Make)] = &[
    ("Sum", |_| Reduce::Sum),
    ("Min", |_| Reduce::Min),
    ("Max", |_| Reduce::Max),
    ("ArgMin", |_| Reduce::ArgMin),
    ("ArgMax", |_| Reduce::ArgMax),
    ("Min_ArgMin", |_| Reduce::MinArgMin),
    ("Max_ArgMax", |_| Reduce::MaxArgMax),
    ("KMin", Reduce::KMin),
    ("ArgKMin", Reduce::ArgKMin),
    ("KMin_ArgKMin", Reduce::KMinArgKMin),
    ("KMax", Reduce::KMax),
    ("ArgKMax", Reduce::ArgKMax),
    ("KMax_ArgKMax", Reduce::KMaxArgKMax),
    ("LogSumExp", |_| Reduce::LogSumExp),
    ("LogSumExpWeight", |_| Reduce::LogSumExp),
    ("SumSoftMaxWeight", |_| Reduce::SumSoftMaxWeight),
    ("SoftMax", |_| Reduce::SumSoftMaxWeight),
    ("Max_SumShiftExp", |_| Reduce::MaxSumShiftExp),
    ("Max_SumShiftExpWeight", |_| Reduce::MaxSumShiftExp),
    ("None", |_| Reduce::None),
    ("Mean", |_| Reduce::Mean),
    ("ArgWhere", |_| Reduce::ArgWhere),
];

/// One array that a reduction gives.
#[derive(Clone, Copy)]
pub struct Outcome<'g> {
    pub term: Term<'g>,
    pub extent: Varies,
    pub shape: Shape,
    /// What a larger K would add to it.
    pub padding: f64,
}

pub(super) fn reduced<'g>(
    reducer: Reducer,
    domain: Domain,
    value: Term<'g>,
    weight: Option<Term<'g>>,
    part: Part,
) -> Term<'g> {
    value.graph.reduce(
        graph::Reduce { reducer, domain, value: value.id, weight: weight.map(|weight| weight.id) },
        part,
    )
}

impl Reduce {
    /// Finds a reduction by its KeOps name, in any letter case. `k` goes with the `KMin` and `KMax` families alone.
    ///
    /// ```
    /// # use keopsc::Reduce;
    /// assert_eq!(Reduce::from_name("argkmin", Some(10))?, Reduce::ArgKMin(10));
    /// # Ok::<(), keopsc::Error>(())
    /// ```
    pub fn from_name(name: &str, k: Option<usize>) -> Result<Self> {
        let names = || NAMES.iter().map(|entry| entry.0);
        let Some((name, make)) = NAMES.iter().find(|entry| entry.0.eq_ignore_ascii_case(name)) else {
            let all = || format!("the reductions are {}", names().collect::<Vec<_>>().join(", "));
            return Err(bad_input!("unknown reduction `{name}`")
                .advise(suggestion(name, names()).unwrap_or_else(all)));
        };
        let reduce = make(k.unwrap_or(1));
        match (reduce.k(), k) {
            (Some(_), None) => Err(bad_input!("`{name}` needs K, the number of terms to keep")),
            (None, Some(_)) => {
                Err(bad_input!("`{name}` takes no K").advise("K goes with the `KMin` and `KMax` families"))
            }
            _ => Ok(reduce),
        }
    }

    pub(crate) fn with_k(self, k: usize) -> Self {
        NAMES.iter().find(|entry| entry.0 == self.name()).map_or(self, |entry| entry.1(k))
    }

    /// The value of a top-k's places that no term fills.
    fn padding(self) -> f64 {
        if matches!(self, Self::KMax(_) | Self::KMaxArgKMax(_)) { f64::NEG_INFINITY } else { f64::INFINITY }
    }

    pub(crate) fn k(self) -> Option<usize> {
        use Reduce::*;
        match self {
            KMin(k) | ArgKMin(k) | KMinArgKMin(k) | KMax(k) | ArgKMax(k) | KMaxArgKMax(k) => Some(k),
            _ => Option::None,
        }
    }

    pub(crate) fn name(self) -> &'static str {
        NAMES.iter().find(|entry| entry.1(self.k().unwrap_or(1)) == self).map_or("", |entry| entry.0)
    }

    pub(crate) fn check(self, weighted: bool) -> Result<()> {
        let name = self.name();
        match self {
            _ if self.k() == Some(0) => Err(bad_input!("K must be at least 1 for `{name}`")),
            Self::SumSoftMaxWeight if !weighted => Err(bad_input!("`{name}` needs a weight formula")),
            Self::LogSumExp | Self::SumSoftMaxWeight | Self::MaxSumShiftExp => Ok(()),
            _ if weighted => Err(bad_input!("`{name}` takes no weight")
                .advise("a weight goes with `LogSumExp`, `SumSoftMaxWeight` and `Max_SumShiftExp`")),
            _ => Ok(()),
        }
    }

    pub(crate) fn check_over_both(self) -> Result<()> {
        match self {
            Self::Sum | Self::Mean | Self::Min | Self::Max | Self::LogSumExp | Self::SumSoftMaxWeight => {
                Ok(())
            }
            _ => Err(bad_input!("`{}` cannot reduce both indices", self.name())
                .advise("`Sum`, `Mean`, `Min`, `Max`, `LogSumExp` and `SumSoftMaxWeight` can")),
        }
    }

    pub(crate) fn expand<'g>(
        self,
        f: Term<'g>,
        weight: Option<Term<'g>>,
        (&Clause { over, is_over_both, excludes_self, .. }, pairing): (&Clause, Pairing),
    ) -> Result<Vec<Outcome<'g>>> {
        use Reduce::*;
        let (graph, f, weight) = (f.graph, f.real(), weight.map(Term::real));
        let width = f
            .dim()
            .saturating_mul(self.k().unwrap_or(1))
            .max(weight.map_or(0, |weight| weight.dim() + f.dim()));
        if width > MAX_DIM {
            return Err(bad_input!(
                "`{}` would keep {width} values for each row, and the limit is {MAX_DIM}",
                self.name()
            ));
        }
        if let Some(weight) =
            weight.filter(|weight| f.dim() != 1 && weight.dim() != 1 && weight.dim() != f.dim())
        {
            return Err(bad_input!(
                "the formula has dimension {} and its weight has {}",
                f.dim(),
                weight.dim()
            )
            .advise("give them the same dimension, or make one of them a scalar"));
        }

        if self == ArgWhere && f.dim() > 1 {
            return Err(bad_input!(
                "`ArgWhere` takes one condition, and the formula has dimension {}",
                f.dim()
            )
            .advise("`Min` of conditions is true where all of them are, and `Max` where any is"));
        }

        let (domain, rows) = (Domain::Pairs { over, support: Option::None }, Domain::Points(over.other()));
        let unless_self = |term: Term<'g>, empty: f64| match excludes_self {
            true => graph.index(Axis::I).equals(graph.index(Axis::J)).select(empty, term),
            false => term,
        };
        let of_row = |reducer, value: Term<'g>, weight: Option<Term<'g>>, part| {
            let empty = match reducer {
                Reducer::TopK(_) => f64::INFINITY,
                Reducer::ShiftedExp | Reducer::SoftMax => f64::NEG_INFINITY,
                _ => 0.0,
            };
            reduced(reducer, domain, unless_self(value, empty), weight, part)
        };
        let reducer = |reducer, value: Term<'g>, weight: Option<Term<'g>>, part| {
            let own = |part| of_row(reducer, value, weight, part);
            match reducer {
                _ if !is_over_both => own(part),
                Reducer::ShiftedExp => {
                    reduced(reducer, rows, own(Part::Shift), Some(own(Part::Values)), part)
                }
                _ => reduced(reducer, rows, own(part), Option::None, part),
            }
        };
        let is_met = |set: f64, clear: f64| match f.node().op {
            Op::Select(mask, a, b)
                if let (Some(a), Some(b)) = (graph.term(a).as_constant(), graph.term(b).as_constant()) =>
            {
                let [a, b] = [a, b].map(|value| if value == 0.0 { clear } else { set });
                graph.term(mask).select(a, b)
            }
            _ => f.equals(0.0).select(clear, set),
        };
        let least = |f, part| reducer(Reducer::TopK(self.k().unwrap_or(1)), f, Option::None, part);
        // Each component of the weight has its own terms of weight 0, and so its own shift.
        let shifted = |part| {
            reducer(Reducer::ShiftedExp, f.repeat(weight.map_or(1, Term::dim).max(f.dim())), weight, part)
        };
        let terms = match self {
            None => {
                return Ok(vec![Outcome {
                    term: unless_self(f, 0.0),
                    extent: Varies::PAIR,
                    shape: Shape::Vector,
                    padding: 0.0,
                }]);
            }
            Sum => vec![reducer(Reducer::Sum, f, Option::None, Part::Values)],
            Mean => {
                let ones =
                    |domain| reduced(Reducer::Sum, domain, graph.constant(1.0), Option::None, Part::Values);
                // Counting in the loop over the pairs would keep it from skipping any.
                let count = match pairing {
                    Pairing::All if excludes_self => {
                        let all = ones(Domain::Points(over));
                        graph.index(over.other()).less(all).select(all - 1.0, all)
                    }
                    Pairing::All => ones(Domain::Points(over)),
                    _ => of_row(Reducer::Sum, graph.constant(1.0), Option::None, Part::Values),
                };
                let count = if is_over_both {
                    reduced(Reducer::Sum, rows, count, Option::None, Part::Values)
                } else {
                    count
                };
                vec![
                    reducer(Reducer::Sum, f, Option::None, Part::Values)
                        / count.equals(0.0).select(1.0, count),
                ]
            }
            // A list is filtered. Any other pairs are counted first, and then the least terms of each row are those that meet it.
            ArgWhere if pairing == Pairing::Listed => {
                let term = unless_self(is_met(1.0, 0.0), 0.0);
                return Ok(vec![Outcome { term, extent: Varies::PAIR, shape: Shape::Vector, padding: 0.0 }]);
            }
            ArgWhere => match pairing {
                Pairing::Rows(k) => {
                    vec![of_row(Reducer::TopK(k), is_met(0.0, f64::INFINITY), Option::None, Part::Indices)]
                }
                _ => vec![reducer(Reducer::Sum, is_met(1.0, 0.0), Option::None, Part::Values)],
            },
            SumSoftMaxWeight if is_over_both => {
                let [total, shift] =
                    [Part::Total, Part::Shift].map(|part| of_row(Reducer::SoftMax, f, weight, part));
                let means = total.equals(0.0).select(0.0, of_row(Reducer::SoftMax, f, weight, Part::Values));
                let masses = total.equals(0.0).select(f64::NEG_INFINITY, shift + total.log());
                vec![reduced(Reducer::SoftMax, rows, masses, Some(means), Part::Values)]
            }
            Min | KMin(_) => vec![least(f, Part::Values)],
            Max | KMax(_) => vec![-least(-f, Part::Values)],
            ArgMin | ArgKMin(_) => vec![least(f, Part::Indices)],
            ArgMax | ArgKMax(_) => vec![least(-f, Part::Indices)],
            MinArgMin | KMinArgKMin(_) => vec![least(f, Part::Values), least(f, Part::Indices)],
            MaxArgMax | KMaxArgKMax(_) => vec![-least(-f, Part::Values), least(-f, Part::Indices)],
            LogSumExp => {
                let sum = shifted(Part::Values);
                // A row with no mass has no derivative.
                vec![sum.equals(0.0).select(f64::NEG_INFINITY, shifted(Part::Shift) + sum.log())]
            }
            SumSoftMaxWeight => vec![reducer(Reducer::SoftMax, f, weight, Part::Values)],
            MaxSumShiftExp => {
                let size = weight.map(|weight| if f.dim() == 1 { weight.abs().sum() } else { weight });
                let counted = size.map_or(f, |size| size.equals(0.0).select(f64::NEG_INFINITY, f));
                let max = (-least(-counted, Part::Values)).unary(Unary::Frozen);
                let sum = match weight.filter(|weight| weight.dim() > f.dim()) {
                    // The components share the maximum, though not their own shifts, so it takes a kernel of its own.
                    Some(weight) => {
                        reducer(Reducer::Sum, weight.guarding((f - max).exp()), Option::None, Part::Values)
                    }
                    Option::None => {
                        let factor =
                            max.equals(f64::INFINITY).select(1.0, (shifted(Part::Shift) - max).exp());
                        shifted(Part::Values).guarding(factor)
                    }
                };
                let is_empty = max.equals(f64::NEG_INFINITY);
                vec![max.concat(is_empty.select(0.0, sum))]
            }
        };
        let shape = self.k().filter(|_| f.dim() > 1).map_or(Shape::Vector, Shape::Ranked);
        Ok(terms
            .into_iter()
            .map(|term| Outcome {
                term,
                extent: if is_over_both { Varies::ONCE } else { domain.result() },
                shape,
                padding: self.padding(),
            })
            .collect())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_language_reference_has_every_reduction() {
        let reference = include_str!("../../../docs/language.md");
        let names = super::NAMES.iter().map(|entry| entry.0);
        assert_eq!(
            names.filter(|name| !reference.contains(&format!("`{name}`"))).collect::<Vec<_>>(),
            [""; 0]
        );
    }
}
