//! A kernel that is known to fit its points, and the reductions that solvers make of it.

use keopsc_grammar::Expr;

use super::{Family, Kernel};
use crate::api::{Args, Float, Operand, Reduce, Reduction};
use crate::base::{Axis, Error, Result, bad_input, suggestion};
use crate::exec::Settings;
use crate::solve::reductions::shared;

/// The names of the vector in a product, and of the cotangent in its gradient.
pub const VECTOR: &str = "keopsc_vector";
pub const COTANGENT: &str = "keopsc_cotangent";
/// The name of a row's weight.
pub const WEIGHT: &str = "keopsc_weight";
/// The ways to write the linear kernel, as they are printed.
const LINEAR: [&str; 6] = ["x|y", "y|x", "Scalprod(x,y)", "Scalprod(y,x)", "Sum(x*y)", "Sum(y*x)"];

pub type Params<T> = Vec<(String, Vec<T>)>;

/// A formula of another's value, with the other's intermediates in front. That one is on one line, with no comments.
pub fn within(text: &str, formula: impl FnOnce(&str) -> String) -> String {
    let (intermediates, result) = text.split_at(text.rfind(';').map_or(0, |place| place + 1));
    format!("{intermediates}{}", formula(result))
}

impl Kernel {
    /// The formula on one line, with no comments, and its checked parameters, for points of this dimension.
    pub(in crate::solve) fn parts<T: Float>(&self, dim: usize) -> Result<(String, Params<T>)> {
        let tree = keopsc_grammar::parse(&self.text).map_err(|error| Error::syntax(error, &self.text))?;
        let mut params = Vec::new();
        for (name, value) in self.params() {
            let rounded: Vec<T> = value.iter().map(|&value| T::from_f64(value)).collect();
            if name == "x" || name == "y" {
                return Err(bad_input!("`{name}` is a point of the kernel, so it cannot be a parameter"));
            } else if value.is_empty() || !crate::linalg::dense::is_finite(&rounded) {
                return Err(bad_input!(
                    "the parameter `{name}` must hold finite {} numbers, not {value:?}",
                    T::DTYPE
                ));
            } else if self.family != Family::Formula
                && ["sigma", "period"].contains(&name)
                && ![1, dim].contains(&value.len())
            {
                return Err(bad_input!(
                    "`{name}` has {} values, and the points have {dim} columns",
                    value.len()
                )
                .advise("give one value, or one for each column"));
            } else if tree.exprs().contains(&Expr::Name(name.to_owned())) {
                params.push((name.to_owned(), rounded));
            } else {
                let names = tree
                    .exprs()
                    .iter()
                    .filter_map(|expr| if let Expr::Name(name) = expr { Some(name.as_str()) } else { None });
                let help = suggestion(name, names)
                    .unwrap_or_else(|| format!("leave it out: the kernel is `{}`", self.text));
                return Err(bad_input!("the kernel does not use the parameter `{name}`").advise(help));
            }
        }
        Ok((tree.to_string(), params))
    }

    /// Checks the formula and the parameters, for points of this dimension.
    pub(in crate::solve) fn check<T: Float>(&self, dim: usize) -> Result<Checked<T>> {
        let (text, params) = self.parts(dim)?;
        let mut checked = Checked {
            entries: shared(Reduce::None, Axis::J, &self.text, None)?,
            is_linear: LINEAR.contains(&text.replace(' ', "").as_str()),
            is_radial: self.family == Family::Radial,
            text,
            params,
            dim,
            block: 1,
            tolerance: 0.0,
            accuracy: 0.0,
        };
        let point = Operand::placeholder(None, [1, dim])?;
        let shapes = checked.entries.output_shapes(&checked.args().i("x", point.clone()).j("y", point))?;
        let entries = shapes[0][2];
        checked.block = entries.isqrt();
        if checked.block.pow(2) != entries {
            return Err(bad_input!("the kernel's formula has dimension {entries}")
                .advise("a kernel gives a number, or a square matrix in row-major order"));
        }
        Ok(checked)
    }
}

#[derive(Clone)]
pub struct Checked<T> {
    /// Gives the entries themselves.
    pub entries: Reduction,
    /// On one line, with no comments.
    text: String,
    params: Params<T>,
    pub dim: usize,
    /// The rows of the matrix that a pair gives.
    pub block: usize,
    pub is_linear: bool,
    is_radial: bool,
    /// Of its fused products.
    pub tolerance: f64,
    pub accuracy: f64,
}

impl<T: Float> Checked<T> {
    pub fn args(&self) -> Args<'_, T> {
        self.params.iter().fold(Args::new(), |args, (name, value)| args.param(name, value))
    }

    pub fn params(&self) -> impl Iterator<Item = (&str, &[T])> {
        self.params.iter().map(|(name, value)| (name.as_str(), &value[..]))
    }

    pub fn length_of(&self, name: &str) -> usize {
        self.params.iter().find(|(own, _)| own == name).map_or(0, |(_, value)| value.len())
    }

    /// The width along each column, if it is a function of distance alone.
    pub fn widths(&self) -> Option<Vec<T>> {
        let (_, sigma) = self.params.iter().find(|(name, _)| self.is_radial && name == "sigma")?;
        Some(sigma.iter().copied().cycle().take(self.dim).collect())
    }

    /// A formula of the kernel's value, with its intermediates in front.
    pub fn within(&self, formula: impl FnOnce(&str) -> String) -> String {
        within(&self.text, formula)
    }

    pub fn with_accuracy(self, accuracy: f64) -> Result<Self> {
        Settings::default().with_accuracy(accuracy)?.check_reach(T::DTYPE).map(|()| Self { accuracy, ..self })
    }

    pub fn aliases(&self) -> impl Iterator<Item = String> {
        let params = self.params.iter().map(|(name, value)| format!("{name}=Pm({})", value.len()));
        [format!("x=Vi({})", self.dim), format!("y=Vj({})", self.dim)].into_iter().chain(params)
    }

    /// The columns T of an array whose rows hold p×T matrices.
    pub fn columns_of(&self, name: &str, width: usize) -> Result<usize> {
        if width == 0 {
            return Err(bad_input!("{name} must have at least one column"));
        } else if width.is_multiple_of(self.block) {
            return Ok(width / self.block);
        }
        let block = self.block;
        Err(bad_input!(
            "the kernel has {block}×{block} blocks, so the columns of {name} must be a multiple of {block}, not {width}"
        ))
    }

    /// The sum that is Kᵀ·W·v, for a scalar kernel.
    pub fn weighted_product(&self) -> Result<Reduction> {
        shared(Reduce::Sum, Axis::I, &self.within(|result| format!("({result})*({WEIGHT}*{VECTOR})")), None)
    }

    /// The sum that is K·v over j, or Kᵀ·v over i.
    pub fn product(&self, columns: usize, transposed: bool) -> Result<Reduction> {
        let (p, axis) = (self.block, usize::from(!transposed));
        let formula = self.within(|result| match p {
            1 => format!("({result})*{VECTOR}"),
            _ => format!("TensorDot({result},{VECTOR},[{p},{p}],[{p},{columns}],[{axis}],[0])"),
        });
        shared(Reduce::Sum, if transposed { Axis::I } else { Axis::J }, &formula, None)?
            .tolerance(self.tolerance)?
            .accuracy(self.accuracy)
    }
}
