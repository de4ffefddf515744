//! Turns a syntax tree into terms of the graph, in one sweep.

use keopsc_grammar::{Category, Expr, ExprId, Infix, Prefix, Span, Tree};
use rustc_hash::{FxHashMap, FxHashSet};

use super::call::{Argument, Call, Value};
use super::readings::{Reading, other_readings};
use super::variables::{Variable, varies_of};
use super::{calculus, conditions, operators};
use crate::base::{Result, bad_input, suggestion};
use crate::compiler::graph::{Graph, Term, VarId};

/// A variable hides the constant of its name.
const CONSTANTS: [(&str, f64); 2] = [("pi", std::f64::consts::PI), ("inf", f64::INFINITY)];

/// The names that a formula can use. Those that it binds stay, for its weight.
pub struct Scope<'g> {
    graph: &'g Graph,
    variables: &'g [Variable],
    by_name: FxHashMap<&'g str, VarId>,
    intermediates: FxHashMap<&'g str, Argument<'g>>,
    /// The highest order of the derivatives that will be taken.
    order: usize,
    pub other_readings: FxHashSet<(VarId, Reading)>,
}

impl<'g> Scope<'g> {
    pub fn new(graph: &'g Graph, variables: &'g [Variable], order: usize) -> Self {
        let named = variables
            .iter()
            .enumerate()
            .filter(|(_, variable)| variable.is_visible())
            .filter_map(|(id, variable)| Some((variable.name.as_deref()?, VarId(id))));
        Self {
            graph,
            variables,
            by_name: named.collect(),
            intermediates: FxHashMap::default(),
            order,
            other_readings: FxHashSet::default(),
        }
    }

    pub fn elaborate(&mut self, tree: &'g Tree) -> Result<Term<'g>> {
        let mut values: Vec<Option<Argument<'g>>> = Vec::with_capacity(tree.exprs().len());
        let mut bindings = tree.bindings().iter().peekable();
        for (index, expr) in tree.exprs().iter().enumerate() {
            let span = tree.span_at(index);
            let mut take =
                |ids: &[ExprId]| ids.iter().filter_map(|id| values[id.index()].take()).collect::<Vec<_>>();
            let plain = |value| Argument { value, masked: None, span };
            let argument = match expr {
                Expr::Number(number) => plain(Value::Term(self.graph.constant(*number))),
                Expr::Name(name) => match self.intermediates.get(name.as_str()) {
                    Some(intermediate) => Argument { span, ..intermediate.clone() },
                    None => plain(Value::Term(self.look_up(name, span)?)),
                },
                Expr::List(items) => plain(list(take(items))?),
                Expr::Prefix(Prefix::Plus, operand) => {
                    let operand = take(&[*operand]).swap_remove(0);
                    Argument { masked: operand.masked, ..plain(Value::Term(operand.term()?)) }
                }
                Expr::Prefix(Prefix::Minus, operand) => self.apply("Minus", span, span, take(&[*operand]))?,
                Expr::Infix(op @ (Infix::Greater | Infix::GreaterOrEqual), left, right) => {
                    self.apply(operator_of(*op), span, span, take(&[*right, *left]))?
                }
                Expr::Infix(op, left, right) => {
                    self.apply(operator_of(*op), span, span, take(&[*left, *right]))?
                }
                Expr::Call { name, name_span, args } => {
                    if self.intermediates.contains_key(name.as_str())
                        || self.by_name.contains_key(name.as_str())
                    {
                        return Err(bad_input!("`{name}` is a variable, so it cannot be called")
                            .label(*name_span, "a variable")
                            .advise(
                                "write `*` for a product; a variable hides the operator of the same name",
                            ));
                    }
                    match inline_variable(tree, index)? {
                        Some(inline) => plain(Value::Term(self.by_position(&inline, span)?)),
                        None if name == "Ind" => plain(list(take(args))?),
                        None => self.apply(name, *name_span, span, take(args))?,
                    }
                }
            };
            if let Some(binding) = bindings.next_if(|binding| binding.value.index() == index) {
                argument.term()?;
                self.intermediates.insert(&binding.name, argument.clone());
            }
            values.push(Some(argument));
        }
        values[tree.root().index()].as_ref().expect("nothing uses the root").term()
    }

    pub fn input(&self, id: VarId) -> Term<'g> {
        let Variable { dim, varies, limb, .. } = self.variables[id.0];
        let input = |limb| self.graph.input(VarId(id.0 + limb), dim, varies);
        limb.map_or(input(0), |_| self.graph.integer(std::array::from_fn(input)))
    }

    fn by_position(&self, inline: &Variable, span: Span) -> Result<Term<'g>> {
        match self.variables.iter().position(|variable| variable.position == inline.position) {
            Some(id) => Ok(self.input(VarId(id))),
            None => Err(bad_input!("no array is given for `{inline}`").label(span, "here")),
        }
    }

    fn look_up(&self, name: &str, span: Span) -> Result<Term<'g>> {
        let variable = || self.by_name.get(name).map(|&id| self.input(id));
        let constant = || CONSTANTS.iter().find(|own| own.0 == name).map(|own| self.graph.constant(own.1));
        variable().or_else(constant).ok_or_else(|| {
            let names = self.intermediates.keys().chain(self.by_name.keys()).copied();
            let operator =
                operators::find(name).map(|operator| format!("to use the operator, write `{}`", operator.0));
            let given: Vec<String> = self
                .variables
                .iter()
                .filter(|variable| variable.is_visible())
                .take(12)
                .map(|variable| format!("`{}`", variable.label()))
                .collect();
            let help = operator.or_else(|| suggestion(name, names)).unwrap_or_else(|| match given.len() {
                0 => format!("give an array for `{name}`, or declare it, as in `{name}=Vi(3)`"),
                _ => format!(
                    "give an array for `{name}`, or declare it; the variables so far are {}",
                    given.join(", ")
                ),
            });
            bad_input!("unknown name `{name}`: the variable is missing").label(span, "not given").advise(help)
        })
    }

    fn apply(
        &mut self,
        name: &'g str,
        name_span: Span,
        span: Span,
        args: Vec<Argument<'g>>,
    ) -> Result<Argument<'g>> {
        let mut call = Call { graph: self.graph, name, span, args };
        let expansion = checked_operator(name, name_span, span, call.args.len())?.1;
        self.other_readings.extend(other_readings(&call));
        let is_curved = calculus::add_curvature(&mut call, self.order);
        let (term, masked) = conditions::expand(&call, expansion)?;
        call.check_size()?;
        if is_curved {
            term.mark_curved();
        }
        Ok(Argument { value: Value::Term(term), masked, span })
    }
}

/// Lists hold formulas alone, so that dropping one never recurses.
fn list(items: Vec<Argument<'_>>) -> Result<Value<'_>> {
    items.iter().try_for_each(|item| item.term().map(drop))?;
    Ok(Value::List(items))
}

fn operator_of(op: Infix) -> &'static str {
    match op {
        Infix::Add => "Add",
        Infix::Subtract => "Subtract",
        Infix::Multiply => "Mult",
        Infix::Divide => "Divide",
        Infix::Power => "Powf",
        Infix::Dot => "Scalprod",
        Infix::Less | Infix::Greater => "LessThan",
        Infix::LessOrEqual | Infix::GreaterOrEqual => "LessOrEqual",
        Infix::Equal => "Equal",
        Infix::NotEqual => "NotEqual",
    }
}

fn checked_operator(
    name: &str,
    name_span: Span,
    span: Span,
    count: usize,
) -> Result<&'static operators::Operator> {
    let Some(operator) = operators::find(name) else {
        return Err(bad_input!("unknown operator `{name}`")
            .label(name_span, "unknown")
            .with_help(suggestion(name, operators::all().map(operators::name_of))));
    };
    let arity = operators::arity(operator);
    if arity.contains(&count) {
        return Ok(operator);
    }
    let expected = match (*arity.start(), *arity.end()) {
        (1, 1) => "1 argument".into(),
        (least, most) if least == most => format!("{most} arguments"),
        (least, most) => format!("{least} or {most} arguments"),
    };
    Err(bad_input!("`{name}` takes {expected}, not {count}")
        .label(span, "here")
        .advise(format!("write `{}`", operator.0)))
}

/// The variable that a call such as `Var(0,3,1)` or `Vj(0,3)` stands for, if the node is such a call.
pub fn inline_variable(tree: &Tree, index: usize) -> Result<Option<Variable>> {
    let Expr::Call { name, args, .. } = &tree.exprs()[index] else { return Ok(None) };
    let keyword = Category::from_keyword(name);
    if keyword.is_none() && name != "Var" {
        return Ok(None);
    }
    let whole = |id: &ExprId| match tree.exprs()[id.index()] {
        Expr::Number(number) if number.fract() == 0.0 => Some(number as usize),
        _ => None,
    };
    let parts = match (keyword, args.iter().map(whole).collect::<Option<Vec<_>>>().as_deref()) {
        (Some(category), Some(&[position, dim])) => Some((position, dim, category)),
        (None, Some(&[position, dim, code])) => {
            Category::from_code(code).map(|category| (position, dim, category))
        }
        _ => None,
    };
    let (position, dim, category) = parts.ok_or_else(|| {
        bad_input!("`{name}` in a formula takes a position and a dimension, as whole numbers")
            .label(tree.span_at(index), "here")
            .advise("write `Vi(0,3)`, or `Var(0,3,c)` with c = 0 for i, 1 for j, 2 for a parameter and 3 for a pair")
    })?;
    Ok(Some(Variable {
        name: None,
        position: Some(position),
        varies: varies_of(category),
        dim,
        shape: None,
        limb: None,
    }))
}
