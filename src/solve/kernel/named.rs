//! The kernels that have names.

use std::fmt::Write;
use std::str::FromStr;

use super::{Family, Kernel};
use crate::base::{Error, Result, bad_input, suggestion};

const NAMES: [&str; 9] = [
    "gaussian",
    "rbf",
    "laplacian",
    "matern",
    "rational_quadratic",
    "periodic",
    "linear",
    "polynomial",
    "ntk",
];
const DEEPEST: usize = 1000;
/// Beyond this, the exponential would underflow in `f32` where the kernel still counts.
const SMOOTHEST: f64 = 100.5;
/// How a radial kernel's formula changes for a width for each column.
pub const BY_COLUMN: [(&str, &str); 3] = [
    ("SqDist(x,y)/(2*Square(sigma))", "SqNorm2((x-y)/sigma)/2"),
    ("SqDist(x,y)/Square(sigma)", "SqNorm2((x-y)/sigma)"),
    ("Norm2(x-y)/sigma", "Norm2((x-y)/sigma)"),
];

impl Kernel {
    fn named(family: Family, text: impl Into<String>, defaults: &[(&str, f64)]) -> Self {
        let kernel = Self { family, text: text.into(), params: Vec::new() };
        defaults.iter().fold(kernel, |kernel, &(name, value)| kernel.start(name, &[value]))
    }

    fn radial(text: impl Into<String>, sigma: f64) -> Self {
        Self::named(Family::Radial, text, &[]).param("sigma", &[sigma])
    }

    /// `Exp(-SqDist(x,y)/(2*Square(sigma)))`.
    pub fn gaussian(sigma: f64) -> Self {
        Self::radial("Exp(-SqDist(x,y)/(2*Square(sigma)))", sigma)
    }

    /// `Exp(-Norm2(x-y)/sigma)`, with the Euclidean norm.
    pub fn laplacian(sigma: f64) -> Self {
        Self::radial("Exp(-Norm2(x-y)/sigma)", sigma)
    }

    /// The Matérn kernel for a `nu` of 0.5, 1.5 and so on to 100.5. The first is the Laplacian kernel, and an infinite
    /// `nu` gives the Gaussian one.
    pub fn matern(nu: f64, sigma: f64) -> Result<Self> {
        let text = match nu {
            0.5 => return Ok(Self::laplacian(sigma)),
            f64::INFINITY => return Ok(Self::gaussian(sigma)),
            1.5 => "Matern32(SqDist(x,y)/Square(sigma))".to_owned(),
            2.5 => "Matern52(SqDist(x,y)/Square(sigma))".to_owned(),
            _ if nu.fract() == 0.5 && nu <= SMOOTHEST => {
                // Horner's rule has the exponential inside, so that far pairs give 0 and not an overflow.
                let p = nu as usize;
                let mut text =
                    format!("r = Sqrt({}*(SqDist(x,y)/Square(sigma))); h{p} = Exp(-r);", 2 * p + 1);
                for k in (0..p).rev() {
                    _ = write!(text, " h{k} = h{p}+{}/{}*r*h{};", 2 * (p - k), (2 * p - k) * (k + 1), k + 1);
                }
                text + " h0"
            }
            _ => {
                return Err(bad_input!(
                    "a Matérn kernel's nu must be 0.5, 1.5 and so on to {SMOOTHEST}, or inf, not {nu}"
                ));
            }
        };
        Ok(Self::radial(text, sigma))
    }

    /// `Powf(1+SqDist(x,y)/Square(sigma)/(2*alpha),-alpha)`, a mixture of Gaussian kernels of many widths.
    pub fn rational_quadratic(sigma: f64, alpha: f64) -> Self {
        Self::radial("Powf(1+SqDist(x,y)/Square(sigma)/(2*alpha),-alpha)", sigma).param("alpha", &[alpha])
    }

    /// `Exp(-2*SqNorm2(Sin(pi*(x-y)/period)/sigma))`, which repeats along each column.
    pub fn periodic(sigma: f64, period: f64) -> Self {
        let kernel = Self::named(Family::Periodic, "Exp(-2*SqNorm2(Sin(pi*(x-y)/period)/sigma))", &[]);
        kernel.param("sigma", &[sigma]).param("period", &[period])
    }

    /// `(x|y)`. Its products are reassociated, so the matrix is never formed.
    pub fn linear() -> Self {
        Self::named(Family::DotProduct, "(x|y)", &[])
    }

    /// `Pow(gamma*(x|y)+offset,degree)`. Both parameters start at 1.
    pub fn polynomial(degree: u32) -> Self {
        Self::named(
            Family::DotProduct,
            format!("Pow(gamma*(x|y)+offset,{degree})"),
            &[("gamma", 1.0), ("offset", 1.0)],
        )
    }

    /// The neural tangent kernel of an infinitely wide network with `depth` hidden ReLU layers. The variance of the
    /// weights, `w`, starts at 2, and that of the biases, `c`, at 0.
    pub fn ntk(depth: usize) -> Result<Self> {
        if !(1..=DEEPEST).contains(&depth) {
            return Err(bad_input!("the depth must be from 1 to {DEEPEST}, not {depth}"));
        }
        let mut text =
            "d = Sum(0*x+1); S0 = w*(x|y)/d+c; p0 = w*SqNorm2(x)/d+c; q0 = w*SqNorm2(y)/d+c; T0 = S0;\n"
                .to_owned();
        for (k, l) in (0..depth).zip(1..) {
            _ = writeln!(
                text,
                "r{l} = Sqrt(ReLU(p{k}*q{k}-Square(S{k}))); D{l} = (pi-Atan2(r{l},S{k}))/(2*pi); \
                 S{l} = w*(r{l}/(2*pi)+D{l}*S{k})+c; p{l} = w*p{k}/2+c; q{l} = w*q{k}/2+c; T{l} = S{l}+w*D{l}*T{k};"
            );
        }
        Ok(Self::named(Family::DotProduct, format!("{text}T{depth}"), &[("w", 2.0), ("c", 0.0)]))
    }
}

/// Reads a formula, or a name: `gaussian` or `rbf`, `laplacian`, `matern`, `rational_quadratic`, `periodic`, `linear`,
/// `polynomial` and `ntk`. Three take a number: `matern:2.5`, `polynomial:2` and `ntk:1` are the defaults. Parameters
/// have only their [starting values](Kernel::start), and `sigma`, `alpha` and `period` start at 1.
impl FromStr for Kernel {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        fn number<N: FromStr>(text: Option<&str>, default: N, what: &str) -> Result<N> {
            text.map_or(Ok(default), |text| text.parse().map_err(|_| bad_input!("`{text}` is not {what}")))
        }
        let (name, option) =
            text.trim().split_once(':').map_or((text.trim(), None), |(name, rest)| (name, Some(rest)));
        let mut kernel = match (name.to_lowercase().as_str(), option) {
            ("gaussian" | "rbf", None) => Ok(Self::gaussian(1.0)),
            ("laplacian", None) => Ok(Self::laplacian(1.0)),
            ("rational_quadratic", None) => Ok(Self::rational_quadratic(1.0, 1.0)),
            ("periodic", None) => Ok(Self::periodic(1.0, 1.0)),
            ("linear", None) => Ok(Self::linear()),
            ("matern", nu) => Self::matern(number(nu, 2.5, "a smoothness")?, 1.0),
            ("polynomial", degree) => Ok(Self::polynomial(number(degree, 2, "a degree")?)),
            ("ntk", depth) => Self::ntk(number(depth, 1, "a depth")?),
            _ if name.chars().all(|letter| letter.is_alphanumeric() || letter == '_') => {
                let known = || format!("use a formula in `x` and `y`, or one of {}", NAMES.join(", "));
                Err(bad_input!("unknown kernel `{text}`")
                    .advise(suggestion(text, NAMES).unwrap_or_else(known)))
            }
            _ => Self::formula(text),
        }?;
        kernel.params.iter_mut().for_each(|param| param.is_stated = false);
        Ok(kernel)
    }
}
