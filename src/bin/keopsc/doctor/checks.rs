//! What `doctor --verify` runs: each reduction, beside its meaning written out by hand.

use keopsc::{Axis, Error, Reduce, Reduction, SumScheme};

use super::reference::{Fold, Formula, Over, Pair, Term};

const GAUSSIAN: &str = "Exp(-SqDist(x,y)/l)*b";

pub struct Check {
    pub name: &'static str,
    pub reduction: Reduction,
    /// The variables that the reduction takes, a letter each.
    pub variables: &'static str,
    /// The width of `x` and `y`, and that of `b`.
    pub widths: [usize; 2],
    pub sparse: bool,
    /// One for each output of values.
    pub formulas: Vec<Formula>,
}

impl Check {
    fn new(name: &'static str, reduction: Reduction, variables: &'static str, formula: Formula) -> Self {
        Self { name, reduction, variables, widths: [3, 1], sparse: false, formulas: vec![formula] }
    }
}

fn scalar(fold: Fold, term: Term) -> Formula {
    Formula { term, width: 1, fold, over: Over::J }
}

fn sum(width: usize, over: Over, term: Term) -> Formula {
    Formula { term, width, fold: Fold::Sum, over }
}

fn convolution(p: &Pair, component: usize) -> f64 {
    p.gaussian() * p.b[component]
}

/// The derivative of the convolution by one component of `x`.
fn slope(p: &Pair, component: usize) -> f64 {
    -2.0 * (p.x[component] - p.y[component]) / p.l * convolution(p, 0)
}

pub fn all() -> Result<Vec<Check>, Error> {
    let gaussian = || Reduction::sum(GAUSSIAN);
    let plain = sum(1, Over::J, convolution);
    Ok(vec![
        Check::new("Gaussian", gaussian()?, "xybl", plain),
        Check::new("Gaussian over i", gaussian()?.over(Axis::I), "xybl", sum(1, Over::I, convolution)),
        Check { sparse: true, ..Check::new("Gaussian on ranges", gaussian()?, "xybl", plain) },
        Check { widths: [37, 1], ..Check::new("Gaussian, 37-D points", gaussian()?, "xybl", plain) },
        Check { widths: [70, 1], ..Check::new("Gaussian, 70-D points", gaussian()?, "xybl", plain) },
        Check {
            widths: [2, 19],
            ..Check::new("Gaussian, 19-D signal", gaussian()?, "xybl", sum(19, Over::J, convolution))
        },
        Check::new(
            "Cauchy, Kahan sum",
            Reduction::sum("b/(1+SqDist(x,y)/l)")?.sum_scheme(SumScheme::Kahan),
            "xybl",
            scalar(Fold::Sum, |p, _| p.b[0] / (1.0 + p.square_distance() / p.l)),
        ),
        Check::new(
            "Sqrt, Log, Sin, Tanh",
            Reduction::sum("r = Norm2(x-y); Log(1+r) + Sin(3*r)*Tanh(b)")?.sum_scheme(SumScheme::F64),
            "xyb",
            scalar(Fold::Sum, |p, _| {
                let r = p.square_distance().sqrt();
                (1.0 + r).ln() + (3.0 * r).sin() * p.b[0].tanh()
            }),
        ),
        Check::new(
            "LogSumExp",
            Reduction::new(Reduce::LogSumExp, "b-20*SqDist(x,y)")?,
            "xyb",
            scalar(Fold::LogSumExp, |p, _| p.b[0] - 20.0 * p.square_distance()),
        ),
        Check {
            widths: [3, 2],
            ..Check::new(
                "SumSoftMaxWeight",
                Reduction::weighted(Reduce::SumSoftMaxWeight, "(x|y)", "b")?,
                "xyb",
                Formula { width: 2, ..scalar(Fold::SoftMax(|p, c| p.b[c]), |p, _| p.x.dot(&p.y)) },
            )
        },
        Check::new(
            "Max_ArgMax",
            Reduction::new(Reduce::MaxArgMax, "(x|y)")?,
            "xy",
            scalar(Fold::Largest, |p, _| p.x.dot(&p.y)),
        ),
        Check::new(
            "KMin_ArgKMin, K = 5",
            Reduction::new(Reduce::KMinArgKMin(5), "SqDist(x,y)")?,
            "xy",
            scalar(Fold::Smallest(5), |p, _| p.square_distance()),
        ),
        Check::new(
            "whole matrix",
            Reduction::new(Reduce::None, GAUSSIAN)?,
            "xybl",
            scalar(Fold::All, convolution),
        ),
        Check {
            name: "gradients by x, y, b, l",
            reduction: gaussian()?.gradient(["x", "y", "b", "l"], "e")?,
            variables: "xyble",
            widths: [3, 1],
            sparse: false,
            formulas: vec![
                sum(3, Over::J, |p, c| p.e[0] * slope(p, c)),
                sum(3, Over::I, |p, c| -p.e[0] * slope(p, c)),
                sum(1, Over::I, |p, _| p.e[0] * p.gaussian()),
                sum(1, Over::Both, |p, _| p.e[0] * convolution(p, 0) * p.square_distance() / (p.l * p.l)),
            ],
        },
        Check::new(
            "derivative along x",
            gaussian()?.directional([("x", "u")])?,
            "xyblu",
            scalar(Fold::Sum, |p, _| (0..3).map(|c| p.u[c] * slope(p, c)).sum()),
        ),
    ])
}
