//! An operator's arguments, with the checks that point back into the formula.

use keopsc_grammar::Span;

use super::conditions::Masked;
use crate::base::{Error, Result, bad_input};
use crate::compiler::graph::{Graph, MAX_DIM, MAX_NODES, Op, Term};

#[derive(Clone)]
pub enum Value<'g> {
    Term(Term<'g>),
    List(Vec<Argument<'g>>),
}

#[derive(Clone)]
pub struct Argument<'g> {
    pub value: Value<'g>,
    pub masked: Option<Masked<'g>>,
    pub span: Span,
}

impl<'g> Argument<'g> {
    pub fn term(&self) -> Result<Term<'g>> {
        match self.value {
            Value::Term(term) => Ok(term),
            Value::List(_) => {
                Err(Error::input("expected a formula, found a list").label(self.span, "a list"))
            }
        }
    }

    fn integer(&self, low: i64, high: i64) -> Result<i64> {
        let error = |found: String| {
            bad_input!("expected a whole number from {low} to {high}, found {found}").label(self.span, "here")
        };
        match self.term()?.as_constant() {
            Some(value) if value.fract() == 0.0 && (low as f64..=high as f64).contains(&value) => {
                Ok(value as i64)
            }
            Some(value) => Err(error(value.to_string())),
            None => Err(error("a formula".into())),
        }
    }

    pub fn variable(&self) -> Result<Term<'g>> {
        let term = self.term().map(|term| term.lowest_limb().unwrap_or(term))?;
        match term.node().op {
            Op::Input(variable) if variable.as_index().is_none() => Ok(term),
            _ => Err(Error::input("a derivative is taken by a variable").label(self.span, "not a variable")),
        }
    }

    /// The items of a list, or the argument itself.
    pub fn items(&self) -> &[Self] {
        match &self.value {
            Value::List(items) => items,
            Value::Term(_) => std::slice::from_ref(self),
        }
    }

    pub fn with_dim(&self, dim: usize, why: &str) -> Result<Term<'g>> {
        let term = self.term()?;
        if term.dim() == dim {
            return Ok(term);
        }
        Err(bad_input!("expected dimension {dim}, found {}: {why}", term.dim())
            .label(self.span, format!("dimension {}", term.dim())))
    }
}

pub struct Call<'g> {
    pub graph: &'g Graph,
    pub name: &'g str,
    pub span: Span,
    pub args: Vec<Argument<'g>>,
}

impl<'g> Call<'g> {
    pub fn term(&self, position: usize) -> Result<Term<'g>> {
        self.args[position].term()
    }

    pub fn scalar(&self, position: usize) -> Result<Term<'g>> {
        self.args[position].with_dim(1, &format!("`{}` takes a scalar here", self.name))
    }

    /// The first `N` arguments, which must have one dimension, or dimension 1.
    pub fn broadcast<const N: usize>(&self) -> Result<[Term<'g>; N]> {
        self.broadcast_from(0)
    }

    pub fn broadcast_from<const N: usize>(&self, first: usize) -> Result<[Term<'g>; N]> {
        let mut terms = [self.term(first)?; N];
        let mut widest = 0;
        for position in 1..N {
            terms[position] = self.term(first + position)?;
            let (known, dim) = (terms[widest].dim(), terms[position].dim());
            if known != 1 && dim != 1 && known != dim {
                return Err(self
                    .mismatch(
                        [first + widest, first + position],
                        format!("cannot combine dimensions {known} and {dim}"),
                    )
                    .advise("give the operands the same dimension, or make one of them a scalar"));
            }
            if dim > known {
                widest = position;
            }
        }
        Ok(terms)
    }

    /// An error that shows the dimensions of these arguments.
    pub fn mismatch<const N: usize>(&self, positions: [usize; N], message: String) -> Error {
        positions.into_iter().fold(Error::input(message), |error, position| match self.term(position) {
            Ok(term) => error.label(self.args[position].span, format!("dimension {}", term.dim())),
            Err(_) => error,
        })
    }

    pub fn error(&self, position: usize, message: String) -> Error {
        Error::input(message).label(self.args[position].span, "here")
    }

    /// A whole number that `f64` holds exactly.
    pub fn whole(&self, position: usize) -> Result<f64> {
        Ok(self.integer(position, -(1 << 53), 1 << 53)? as f64)
    }

    pub fn integer(&self, position: usize, low: i64, high: i64) -> Result<i64> {
        self.args[position].integer(low, high)
    }

    pub fn size(&self, position: usize, low: usize, high: usize) -> Result<usize> {
        Ok(self.integer(position, low as i64, high as i64)? as usize)
    }

    pub fn dimension(&self, position: usize) -> Result<usize> {
        self.size(position, 1, MAX_DIM)
    }

    pub fn sizes(&self, position: usize, low: usize, high: usize) -> Result<Vec<usize>> {
        match &self.args[position].value {
            Value::List(items) => {
                items.iter().map(|item| Ok(item.integer(low as i64, high as i64)? as usize)).collect()
            }
            Value::Term(_) => {
                Err(self.error(position, "expected a list".into()).advise("write it as `[2,3]` or `[3]`"))
            }
        }
    }

    /// Checks the dimension of a result before it is built.
    pub fn result_dim(&self, dim: usize) -> Result<usize> {
        if dim <= MAX_DIM {
            return Ok(dim);
        }
        Err(bad_input!("`{}` would have dimension {dim}, and the limit is {MAX_DIM}", self.name)
            .label(self.span, "too wide"))
    }

    pub fn check_size(&self) -> Result<()> {
        check_size(self.graph).map_err(|error| error.label(self.span, "the limit is passed here"))
    }
}

pub fn check_size(graph: &Graph) -> Result<()> {
    if !graph.is_full() {
        return Ok(());
    }
    Err(bad_input!("the formula and its derivatives pass the limit of {MAX_NODES} operations")
        .advise("take fewer nested derivatives, or split the formula into several reductions"))
}
