//! Kernels: formulas in `x` and `y`, with values for their parameters.

mod checked;
mod named;

pub use checked::{COTANGENT, Checked, Params, VECTOR, WEIGHT, within};
use keopsc_grammar::Expr;

use super::scaling::Scaling;
use crate::base::{Error, Result};

/// A kernel's own names may not start so.
const RESERVED: &str = "keopsc_";

/// A formula in the points `x` and `y`, with values for its parameters.
///
/// A formula of dimension p² is a matrix-valued kernel, with p×p blocks in row-major order. The arrays that it
/// multiplies have one row for each point, which holds a p×T matrix in row-major order.
///
/// ```
/// use keopsc::solve::Kernel;
///
/// let cauchy = Kernel::formula("1/(1+SqDist(x/s,y/s))")?.param("s", &[0.5, 2.0]);
/// assert_eq!("gaussian".parse::<Kernel>()?.param("sigma", &[6.0]), Kernel::gaussian(6.0));
/// # Ok::<(), keopsc::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Kernel {
    pub(super) family: Family,
    text: String,
    params: Vec<Param>,
}

/// What is known of a kernel beside its formula.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// A function of |x - y|/sigma.
    Radial,
    Periodic,
    DotProduct,
    /// The user's own, whose numbers may have the data's units.
    Formula,
}

#[derive(Clone, Debug)]
struct Param {
    name: String,
    value: Vec<f64>,
    /// If not, the value is only where a search starts.
    is_stated: bool,
}

impl PartialEq for Kernel {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text && self.params().eq(other.params())
    }
}

impl Kernel {
    /// Any formula in `x` and `y`. Its other variables are parameters, to be set by [`Self::param`].
    pub fn formula(text: &str) -> Result<Self> {
        let tree = keopsc_grammar::parse(text).map_err(|error| Error::syntax(error, text))?;
        for (index, expr) in tree.exprs().iter().enumerate() {
            let message = match expr {
                Expr::Call { name, .. }
                    if ["I", "J", "Vi", "Vj", "Vij", "Pm", "Var"].contains(&name.as_str()) =>
                {
                    format!(
                        "a kernel depends only on `x`, `y` and named parameters, so it cannot use `{name}`"
                    )
                }
                Expr::Name(name) if name.starts_with(RESERVED) => format!("the name `{name}` is reserved"),
                _ => continue,
            };
            return Err(Error::input(message).label(tree.span_at(index), "here").in_text(text));
        }
        Ok(Self { family: Family::Formula, text: text.to_owned(), params: Vec::new() })
    }

    /// Sets a parameter, or replaces its value. A named kernel's `sigma` may have a value for each column.
    pub fn param(self, name: &str, value: &[f64]) -> Self {
        self.with(Param { name: name.to_owned(), value: value.to_vec(), is_stated: true })
    }

    /// The same for a parameter that a [`GaussianProcess`](super::GaussianProcess) is to learn, from this value on. An
    /// [`Estimator`](super::Estimator) chooses such a `sigma`. The other solvers take the value as it is.
    pub fn start(self, name: &str, value: &[f64]) -> Self {
        self.with(Param { name: name.to_owned(), value: value.to_vec(), is_stated: false })
    }

    fn with(mut self, param: Param) -> Self {
        if self.family == Family::Radial && param.name == "sigma" && param.value.len() > 1 {
            self.text = named::BY_COLUMN.iter().fold(self.text, |text, (one, each)| text.replace(one, each));
        }
        match self.params.iter_mut().find(|known| known.name == param.name) {
            Some(known) => *known = param,
            None => self.params.push(param),
        }
        self
    }

    /// The formula.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// The name and the value of each parameter.
    pub fn params(&self) -> impl Iterator<Item = (&str, &[f64])> {
        self.params.iter().map(|param| (param.name.as_str(), param.value.as_slice()))
    }

    /// The rows of the matrix that a pair of points with `dim` columns gives: 1, or p for a kernel of p×p blocks.
    pub fn block_size(&self, dim: usize) -> Result<usize> {
        self.check::<f64>(dim).map(|checked| checked.block)
    }

    pub(super) fn value(&self, name: &str) -> Option<&[f64]> {
        self.params().find_map(|(own, value)| (own == name).then_some(value))
    }

    pub(super) fn has_stated(&self) -> bool {
        self.params.iter().any(|param| param.is_stated)
    }

    /// The formula's parameters that have no stated value, in the order of the text.
    pub(super) fn unstated(&self) -> Vec<String> {
        let Ok(tree) = keopsc_grammar::parse(&self.text) else { return Vec::new() };
        let stated = self.params.iter().filter(|param| param.is_stated).map(|param| param.name.as_str());
        let bound = tree.bindings().iter().map(|binding| binding.name.as_str());
        let mut known: std::collections::HashSet<_> =
            stated.chain(bound).chain(["x", "y", "pi", "inf"]).collect();
        let names = tree
            .exprs()
            .iter()
            .filter_map(|expr| if let Expr::Name(name) = expr { Some(name) } else { None });
        names.filter(|name| known.insert(name)).cloned().collect()
    }

    /// The kernel between scaled points. The compiler does that work once for each point.
    pub(super) fn scaled(&self, scaling: Option<&Scaling>) -> Self {
        let (Some(scaling), Ok(tree)) = (scaling, keopsc_grammar::parse(&self.text)) else {
            return self.clone();
        };
        let is_point =
            |&index: &usize| matches!(&tree.exprs()[index], Expr::Name(name) if name == "x" || name == "y");
        let mut starts: Vec<_> =
            (0..tree.exprs().len()).filter(is_point).map(|index| tree.span_at(index).start).collect();
        starts.sort_unstable();
        let mut text = self.text.clone();
        starts.iter().rev().for_each(|&start| text.insert_str(start, RESERVED));
        let [x, y] = ["x", "y"]
            .map(|point| format!("{RESERVED}{point} = ({point}-{RESERVED}shift)*{RESERVED}factor;"));
        let factors: Vec<_> = scaling.scale.iter().map(|scale| scale.recip()).collect();
        Self { text: format!("{x} {y} {text}"), ..self.clone() }
            .param(&format!("{RESERVED}shift"), &scaling.shift)
            .param(&format!("{RESERVED}factor"), &factors)
    }

    /// A stored model may have parameters that its kernel does not use.
    pub(super) fn without_unused(&self) -> Self {
        let tree = keopsc_grammar::parse(&self.text);
        let is_used =
            |name: &String| tree.as_ref().is_ok_and(|tree| tree.exprs().contains(&Expr::Name(name.clone())));
        let mut kernel = self.clone();
        kernel.params.retain(|param| is_used(&param.name));
        kernel
    }
}
