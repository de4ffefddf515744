//! What the user has asked for, and what it means once the dimensions are known.

use std::sync::Arc;

use keopsc_grammar::{Expr, Tree};

use super::calculus;
use super::call::check_size;
use super::checks::Check;
use super::elaborate::{Scope, inline_variable};
use super::readings::Reading;
use super::reductions::{Outcome, Reduce};
use super::variables::{Declarations, Shape, Variable};
use crate::base::{Axis, Error, Result, Ty, bad_input, suggestion};
use crate::compiler::graph::{Graph, Op, Part, Root, Sweep, Term, Through, VarId, substitute};

#[derive(Debug)]
pub struct Formula {
    pub text: String,
    tree: Tree,
}

impl Formula {
    pub fn parse(text: &str, declarations: &mut Declarations) -> Result<Arc<Self>> {
        let tree = keopsc_grammar::parse(text).map_err(|error| Error::syntax(error, text))?;
        for index in 0..tree.exprs().len() {
            if let Some(variable) = inline_variable(&tree, index).map_err(|error| error.in_text(text))? {
                declarations
                    .add(variable)
                    .map_err(|error| error.label(tree.span_at(index), "here").in_text(text))?;
            }
        }
        Ok(Arc::new(Self { text: text.to_owned(), tree }))
    }

    /// Refuses a whole number that was rounded as it was read, since it could be compared with an integer variable.
    fn check_whole_numbers(&self) -> Result<()> {
        for (index, expr) in self.tree.exprs().iter().enumerate() {
            let (&Expr::Number(value), span) = (expr, self.tree.span_at(index)) else { continue };
            if let Some(whole) = self.text[span.start..span.end]
                .parse()
                .ok()
                .filter(|&whole: &u64| u128::from(whole) != value as u128)
            {
                return Err(bad_input!("{whole} has more digits than a number in a formula can have")
                    .label(span, "here")
                    .advise("give it as an integer parameter")
                    .in_text(&self.text));
            }
        }
        Ok(())
    }
}

#[derive(Clone, Debug)]
pub struct Clause {
    pub reduce: Reduce,
    pub over: Axis,
    /// Whether the rows are reduced in their turn.
    pub is_over_both: bool,
    /// Whether the pairs with i = j are left out.
    pub excludes_self: bool,
    pub formula: Arc<Formula>,
    pub weight: Option<Arc<Formula>>,
}

/// Replaces the outputs by their derivatives. The seeds are new variables: cotangents or tangents.
#[derive(Clone, Debug, PartialEq)]
pub struct Derivation {
    pub reverse: bool,
    pub by: Vec<String>,
    pub seeds: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Recipe {
    pub clauses: Vec<Clause>,
    pub declarations: Declarations,
    pub derivations: Vec<Derivation>,
    pub half: Option<Half>,
    pub pairing: Pairing,
    /// Whether the outputs are those of each [`Check`], in place of its own.
    pub is_check: bool,
}

/// Which pairs there are, as far as the graph depends on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pairing {
    #[default]
    All,
    /// Those of ranges or blocks.
    Kept,
    Listed,
    /// Those of some gathered rows, for which `ArgWhere` finds up to this many indices.
    Rows(usize),
}

/// The log-sum and its gradient, as two reductions. Both come from one graph, so they round each term alike: one that is
/// the shift then has a power of exactly 1, however large it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Half {
    /// The log-sum, and then what is [`SAVED`].
    Forward,
    /// The gradient, which has those as its last variables.
    Backward,
}

pub const SAVED: [&str; 2] = ["the saved sums", "the saved shifts"];

/// A recipe as a simplified graph.
pub struct Meaning {
    pub graph: Graph,
    pub roots: Vec<Root>,
    /// For each root, its shape and what a larger K would add to it.
    pub shapes: Vec<(Shape, f64)>,
    pub other_readings: Vec<(VarId, Reading)>,
    /// The given variables, then the seeds.
    pub variables: Vec<Variable>,
    pub checks: Vec<Check>,
}

impl Recipe {
    pub fn is_where(&self) -> bool {
        !self.is_check && self.clauses.iter().any(|clause| clause.reduce == Reduce::ArgWhere)
    }

    pub fn is_seed(&self, name: &str) -> bool {
        self.derivations.iter().flat_map(|derivation| &derivation.seeds).any(|seed| seed == name)
            || self.half == Some(Half::Backward) && SAVED.contains(&name)
    }

    /// The index that no clause reduces, if there is one.
    pub fn rows(&self) -> Option<Axis> {
        let mut reduced =
            self.clauses.iter().filter(|clause| clause.reduce != Reduce::None).map(|clause| clause.over);
        let over = reduced.next().unwrap_or(Axis::J);
        let is_whole = self.is_check || self.clauses.iter().any(|clause| clause.is_over_both);
        (reduced.all(|other| other == over) && !is_whole).then_some(over.other())
    }

    /// A line for a person, as in a listing of the cache.
    pub fn summary(&self) -> String {
        let clauses = self.clauses.iter().map(|clause| {
            let words: Vec<&str> = clause.formula.text.split_whitespace().take(100).collect();
            format!("{} of {}", clause.reduce.name(), words.join(" ").chars().take(100).collect::<String>())
        });
        self.derivations.iter().fold(clauses.collect::<Vec<_>>().join(" and "), |summary, derivation| {
            let kind = if derivation.reverse { "gradient" } else { "derivative" };
            format!("{kind} by {} of {summary}", derivation.by.join(", "))
        })
    }

    pub fn meaning(&self, given: &[Variable]) -> Result<Meaning> {
        let graph = Graph::gathering([Axis::I, Axis::J].map(|axis| match self.pairing {
            Pairing::Rows(_) => self.rows() == Some(axis),
            pairing => pairing == Pairing::Listed,
        }));
        let (mut outcomes, mut other_readings) = (Vec::new(), Vec::new());
        for clause in &self.clauses {
            let formulas = [&clause.formula].into_iter().chain(&clause.weight);
            if given.iter().any(|variable| variable.limb.is_some()) {
                formulas.clone().try_for_each(|formula| formula.check_whole_numbers())?;
            }
            let order = formulas.map(|formula| calculus::order(&formula.tree)).sum::<usize>()
                + self.derivations.len();
            let (mut scope, outer_order) =
                (Scope::new(&graph, given, order), if self.derivations.is_empty() { 0 } else { order });
            let mut elaborate =
                |formula| elaborate(&mut scope, formula).map(|term| term.with_curvature(outer_order));
            let (value, weight) =
                (elaborate(&clause.formula)?, clause.weight.as_deref().map(elaborate).transpose()?);
            outcomes.extend(clause.reduce.expand(value, weight, (clause, self.pairing))?);
            other_readings.extend(scope.other_readings);
        }
        let checks = graph.lookups().into_iter().map(|lookup| Check::new(&graph, lookup, given)).collect();
        if self.is_check {
            outcomes = Check::outcomes(&graph);
        }
        let (mut variables, first) = (given.to_vec(), outcomes[0]);
        for derivation in &self.derivations {
            outcomes = derivation.apply(&graph, (&outcomes, self.rows()), &mut variables)?;
            check_size(&graph)?;
        }
        if self.half.is_some() {
            let saved = saved_sums(first);
            saved
                .iter()
                .zip(SAVED)
                .try_for_each(|(like, name)| seed(name, like, &mut variables).map(drop))?;
            outcomes.splice(..0, [first].into_iter().chain(saved));
        }
        let roots: Vec<Root> =
            outcomes.iter().map(|outcome| Root { node: outcome.term.id, extent: outcome.extent }).collect();
        let shapes = outcomes.iter().map(|outcome| (outcome.shape, outcome.padding)).collect();
        Ok(Meaning { graph, roots, shapes, other_readings, variables, checks })
    }
}

/// The results of a log-sum's own reducer, which is the last in its graph.
fn saved_sums(log_sum: Outcome<'_>) -> [Outcome<'_>; 2] {
    let graph = log_sum.term.graph;
    let reducer = |id| if let Op::Reduce(reduce, _) = graph.node(id).op { Some(reduce) } else { None };
    let reduce =
        graph.needed([log_sum.term.id], |_| true).into_iter().rev().find_map(reducer).expect("it has one");
    [Part::Values, Part::Shift].map(|part| Outcome { term: graph.reduce(reduce, part), ..log_sum })
}

impl Meaning {
    /// Takes one half of a graph that has both, once no pass is left that would round them differently.
    pub fn into_half(mut self, half: Half) -> Self {
        let (first_input, outputs) = (self.variables.len() - SAVED.len(), 1 + SAVED.len());
        if half == Half::Forward {
            self.variables.retain(|variable| variable.shape.is_none());
            self.roots.truncate(outputs);
            self.shapes.truncate(outputs);
            return self;
        }
        let (graph, (saved, gradients)) = (Graph::default(), self.roots[1..].split_at(SAVED.len()));
        let input = |id| {
            let place = first_input + saved.iter().position(|root| root.node == id)?;
            Some(graph.input(VarId(place), self.variables[place].dim, self.variables[place].varies))
        };
        let copies = substitute(&self.graph, gradients.iter().map(|root| root.node), &graph, input);
        let roots =
            gradients.iter().zip(copies).map(|(&root, copy)| Root { node: copy.id, ..root }).collect();
        Self { graph, roots, shapes: self.shapes.split_off(outputs), ..self }
    }
}

fn elaborate<'g>(scope: &mut Scope<'g>, formula: &'g Formula) -> Result<Term<'g>> {
    scope.elaborate(&formula.tree).map_err(|error| error.in_text(&formula.text))
}

impl Derivation {
    fn apply<'g>(
        &self,
        graph: &'g Graph,
        (outcomes, rows): (&[Outcome<'g>], Option<Axis>),
        variables: &mut Vec<Variable>,
    ) -> Result<Vec<Outcome<'g>>> {
        let mut values: Vec<Outcome<'g>> =
            outcomes.iter().filter(|outcome| outcome.term.node().ty == Ty::Real).copied().collect();
        if values.is_empty() {
            // Indices alone are a flat function of the variables.
            values.extend(
                outcomes.iter().map(|outcome| Outcome { term: graph.zeros(outcome.term.dim()), ..*outcome }),
            );
        }
        if self.reverse && self.seeds.len() != values.len() {
            return Err(bad_input!(
                "there are {} outputs of values, and {} cotangents",
                values.len(),
                self.seeds.len()
            )
            .advise("give one cotangent for each output of values"));
        }
        let by = self.by.iter().map(|name| as_outcome(graph, name, variables)).collect::<Result<Vec<_>>>()?;
        let (from, to) = if self.reverse { (&values, &by) } else { (&by, &values) };
        let seeds = self
            .seeds
            .iter()
            .zip(from)
            .map(|(name, like)| seed(name, like, variables))
            .collect::<Result<Vec<_>>>()?;

        let terms =
            |outcomes: &[Outcome<'g>]| outcomes.iter().map(|outcome| outcome.term).collect::<Vec<_>>();
        let sweep = Sweep::new(graph, &terms(&values), &terms(&by));
        let derivatives = match self.reverse {
            true => sweep.reverse(
                &seeds,
                &values.iter().map(|value| value.extent).collect::<Vec<_>>(),
                Through::Reducers(rows),
            ),
            false => sweep.forward(&seeds),
        };
        Ok(derivatives
            .into_iter()
            .zip(to)
            .map(|(term, like)| Outcome { term, padding: 0.0, ..*like })
            .collect())
    }
}

fn as_outcome<'g>(graph: &'g Graph, name: &str, variables: &[Variable]) -> Result<Outcome<'g>> {
    let Some(id) = variables.iter().position(|variable| variable.answers_to(name)) else {
        let labels: Vec<String> =
            variables.iter().filter(|own| own.is_visible()).map(Variable::label).collect();
        let help = suggestion(name, labels.iter().map(String::as_str));
        return Err(bad_input!("cannot differentiate by `{name}`, which is not a variable")
            .advise(help.unwrap_or_else(|| format!("the variables are {}", labels.join(", ")))));
    };
    let Variable { dim, varies, shape, .. } = variables[id];
    Ok(Outcome {
        term: graph.input(VarId(id), dim, varies),
        extent: varies,
        shape: shape.unwrap_or(Shape::Like(VarId(id))),
        padding: 0.0,
    })
}

fn seed<'g>(name: &str, like: &Outcome<'g>, variables: &mut Vec<Variable>) -> Result<Term<'g>> {
    if variables.iter().any(|variable| variable.answers_to(name)) {
        return Err(
            bad_input!("`{name}` is a variable already").advise("give the tangent or cotangent a new name")
        );
    }
    let (dim, varies) = (like.term.dim(), like.extent);
    variables.push(Variable {
        name: Some(name.to_owned()),
        position: None,
        varies,
        dim,
        shape: Some(like.shape),
        limb: None,
    });
    Ok(like.term.graph.input(VarId(variables.len() - 1), dim, varies))
}
