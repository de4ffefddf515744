//! What `doctor --verify` runs: each reduction, beside its meaning written out in plain loops.

use keopsc::{Axis, Error, Pruning, Reduce, Reduction, SumScheme};

use super::data::{FileLayout, Pairs, dot};
use super::reference::{Formula, Over, Pair};

const GAUSSIAN: &str = "Exp(-SqDist(x,y)/l)*b";

/// How a check is run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Plain,
    /// In a part of the memory that it would take.
    Budget,
    Pruned,
}

pub struct Check {
    pub name: String,
    pub reduction: Reduction,
    pub layout: FileLayout,
    pub mode: Mode,
    /// Whether its inputs and outputs are on the GPU.
    pub on_device: bool,
    /// What the formulas read from [`Pair::forward`].
    pub forward: Vec<Formula>,
    /// One for each output of values.
    pub formulas: Vec<Formula>,
}

impl Check {
    fn new(name: &str, reduction: Reduction, variables: &'static str, formulas: &[Formula]) -> Self {
        let layout = FileLayout { variables, points: 3, signal: 1, pairs: Pairs::All, bits: 23 };
        let (name, formulas) = (name.to_owned(), formulas.to_vec());
        Self { name, reduction, layout, mode: Mode::Plain, on_device: false, forward: Vec::new(), formulas }
    }

    fn widths(self, points: usize, signal: usize) -> Self {
        Self { layout: FileLayout { points, signal, ..self.layout }, ..self }
    }

    fn pairs(self, pairs: Pairs) -> Self {
        Self { layout: FileLayout { pairs, ..self.layout }, ..self }
    }

    fn mode(self, mode: Mode) -> Self {
        let pruning = if mode == Mode::Pruned { Pruning::Always } else { Pruning::Auto };
        Self { mode, reduction: self.reduction.pruning(pruning), ..self }
    }

    fn on_device(self) -> Self {
        Self { name: format!("{}, device arrays", self.name), on_device: true, ..self }
    }

    /// Whether it reads or writes a value for each pair.
    pub fn holds_pairs(&self) -> bool {
        self.layout.variables.contains('w') || matches!(self.formulas[0], Formula::All(_))
    }
}

pub fn all() -> Result<Vec<Check>, Error> {
    Ok([sums()?, exponentials()?, rankings()?, matrices()?, derivatives()?].into_iter().flatten().collect())
}

fn scaled(out: &mut [f64], factor: f64, vector: &[f64]) {
    out.iter_mut().zip(vector).for_each(|(out, value)| *out = factor * value);
}

/// `factor * (x - y)`.
fn along_difference(out: &mut [f64], factor: f64, p: &Pair) {
    out.iter_mut().zip(p.x.iter().zip(p.y)).for_each(|(out, (x, y))| *out = factor * (x - y));
}

fn convolution(p: &Pair, out: &mut [f64]) {
    scaled(out, p.gaussian(), p.b);
}

fn gaussian(name: &str, points: usize, signal: usize) -> Result<Check, Error> {
    let formula = Formula::Sum(Over::J, signal, convolution);
    Ok(Check::new(name, Reduction::sum(GAUSSIAN)?, "xybl", &[formula]).widths(points, signal))
}

/// The widths are on both sides of what a warp holds in registers, and of what a thread does.
fn sums() -> Result<Vec<Check>, Error> {
    let scalar = |term| [Formula::Sum(Over::J, 1, term)];
    Ok(vec![
        gaussian("Gaussian", 3, 1)?,
        Check::new(
            "Gaussian over i",
            Reduction::sum(GAUSSIAN)?.over(Axis::I),
            "xybl",
            &[Formula::Sum(Over::I, 1, convolution)],
        ),
        gaussian("Gaussian on ranges", 3, 1)?.pairs(Pairs::Ranges),
        gaussian("Gaussian in batches", 3, 1)?.pairs(Pairs::Batches(3)),
        gaussian("Gaussian in a budget", 3, 1)?.mode(Mode::Budget),
        gaussian("Gaussian", 3, 1)?.on_device(),
        gaussian("Gaussian, 37-D points", 37, 1)?,
        gaussian("Gaussian, 70-D points", 70, 1)?,
        gaussian("Gaussian, 200-D points", 200, 1)?,
        gaussian("Gaussian, 19-D signal", 2, 19)?,
        gaussian("Gaussian, 170-D signal", 2, 170)?,
        Check::new(
            "L1 distance, 24-D",
            Reduction::sum("Exp(-Sum(Abs(x-y))/l)*b")?,
            "xybl",
            &scalar(|p, out| {
                let distance: f64 = p.x.iter().zip(p.y).map(|(x, y)| (x - y).abs()).sum();
                out[0] = (-distance / p.l).exp() * p.b[0];
            }),
        )
        .widths(24, 1),
        Check::new(
            "Cauchy, Kahan sum",
            Reduction::sum("b/(1+SqDist(x,y)/l)")?.sum_scheme(SumScheme::Kahan),
            "xybl",
            &scalar(|p, out| out[0] = p.b[0] / (1.0 + p.square_distance() / p.l)),
        ),
        Check::new(
            "Sqrt, Log, Sin, Tanh",
            Reduction::sum("r = Norm2(x-y); Log(1+r) + Sin(3*r)*Tanh(b)")?.sum_scheme(SumScheme::F64),
            "xyb",
            &scalar(|p, out| {
                let r = p.square_distance().sqrt();
                out[0] = (1.0 + r).ln() + (3.0 * r).sin() * p.b[0].tanh();
            }),
        ),
        Check::new(
            "compact support, pruned",
            Reduction::sum("ReLU(1-32*SqDist(x,y))*b")?,
            "xyb",
            &scalar(|p, out| out[0] = (1.0 - 32.0 * p.square_distance()).max(0.0) * p.b[0]),
        )
        .widths(2, 1)
        .mode(Mode::Pruned),
    ])
}

fn log_sum() -> Result<Reduction, Error> {
    Reduction::new(Reduce::LogSumExp, "b-20*SqDist(x,y)")
}

fn exponent(p: &Pair) -> f64 {
    p.b[0] - 20.0 * p.square_distance()
}

fn attention(values: &str) -> Result<Reduction, Error> {
    Reduction::weighted(Reduce::SumSoftMaxWeight, "(x|y)/8", values)
}

fn score(p: &Pair) -> f64 {
    p.dot() / 8.0
}

fn exponentials() -> Result<Vec<Check>, Error> {
    let softmax = Reduction::weighted(Reduce::SumSoftMaxWeight, "(x|y)", "b")?;
    Ok(vec![
        Check::new("LogSumExp", log_sum()?, "xyb", &[Formula::LogSumExp(exponent)]),
        Check::new("SumSoftMaxWeight", softmax, "xyb", &[Formula::SoftMax(|p| p.dot())]).widths(3, 2),
        Check::new("attention, 64-D", attention("b")?, "xyb", &[Formula::SoftMax(score)]).widths(64, 64),
    ])
}

fn rankings() -> Result<Vec<Check>, Error> {
    let nearest = |name, k| {
        let reduction = Reduction::new(Reduce::KMinArgKMin(k), "SqDist(x,y)")?;
        Ok::<_, Error>(Check::new(name, reduction, "xy", &[Formula::Smallest(k, |p| p.square_distance())]))
    };
    let largest = Reduction::new(Reduce::MaxArgMax, "(x|y)")?;
    Ok(vec![
        Check::new("Max_ArgMax", largest, "xy", &[Formula::Largest(|p| p.dot())]),
        nearest("KMin_ArgKMin, K = 5", 5)?,
        nearest("KMin_ArgKMin, 40-D", 10)?.widths(40, 1),
        nearest("KMin_ArgKMin, pruned", 5)?.widths(2, 1).mode(Mode::Pruned),
        nearest("pruned", 5)?.widths(2, 1).mode(Mode::Pruned).on_device(),
    ])
}

/// A whole matrix of products shows each entry of each tensor-core fragment, which a sum could hide.
fn matrices() -> Result<Vec<Check>, Error> {
    let whole = |formula| Reduction::new(Reduce::None, formula);
    let products = [Formula::All(|p| p.dot())];
    Ok(vec![
        Check::new("whole matrix", whole(GAUSSIAN)?, "xybl", &[Formula::All(|p| p.gaussian() * p.b[0])]),
        Check::new("whole matrix, 24-D", whole("(x|y)")?, "xy", &products).widths(24, 1),
        Check::new("whole matrix, 100-D", whole("(x|y)")?, "xy", &products).widths(100, 1),
        Check::new(
            "Vij weights",
            Reduction::sum("w*SqDist(x,y)")?,
            "xyw",
            &[Formula::Sum(Over::J, 1, |p, out| out[0] = p.w * p.square_distance())],
        ),
    ])
}

/// The factor of x - y in the convolution's gradient by x.
fn slope(p: &Pair) -> f64 {
    -2.0 / p.l * p.gaussian() * dot(p.e, p.b)
}

fn derivatives() -> Result<Vec<Check>, Error> {
    let convolution = Reduction::sum(GAUSSIAN)?;
    let by_x = |width| Formula::Sum(Over::J, width, |p, out| along_difference(out, slope(p), p));
    let by_y = |width| Formula::Sum(Over::I, width, |p, out| along_difference(out, -slope(p), p));
    let by_b = Formula::Sum(Over::I, 1, |p, out| scaled(out, p.gaussian(), p.e));
    let by_l = Formula::Sum(Over::Both, 1, |p, out| out[0] = -slope(p) * p.square_distance() / (2.0 * p.l));
    let by_all = |name| {
        let reduction = convolution.gradient(["x", "y", "b", "l"], "e")?;
        Ok::<_, Error>(Check::new(name, reduction, "xyble", &[by_x(3), by_y(3), by_b, by_l]))
    };
    let wide = |width| {
        let (name, reduction) = (format!("gradient, {width}-D points"), convolution.gradient(["x"], "e")?);
        Ok::<_, Error>(Check::new(&name, reduction, "xyble", &[by_x(width)]).widths(width, 1))
    };
    let along_x = Formula::Sum(Over::J, 1, |p, out| {
        out[0] = -2.0 / p.l * p.gaussian() * p.b[0] * (dot(p.u, p.x) - dot(p.u, p.y));
    });
    Ok(vec![
        by_all("gradients by x, y, b, l")?,
        by_all("gradients")?.on_device(),
        wide(64)?,
        wide(128)?,
        Check::new("derivative along x", convolution.directional([("x", "u")])?, "xyblu", &[along_x]),
        log_sum_gradients()?,
        attention_gradients()?,
        minimum_gradients()?,
        minimum_gradients()?.on_device(),
    ])
}

fn log_sum_gradients() -> Result<Check, Error> {
    fn slope(p: &Pair) -> f64 {
        -40.0 * p.e[0] * (exponent(p) - p.forward[0]).exp()
    }
    let formulas = [
        Formula::Sum(Over::J, 3, |p, out| along_difference(out, slope(p), p)),
        Formula::Sum(Over::I, 3, |p, out| along_difference(out, -slope(p), p)),
    ];
    let check =
        Check::new("gradients of LogSumExp", log_sum()?.gradient(["x", "y"], "e")?, "xybe", &formulas);
    Ok(Check { forward: vec![Formula::LogSumExp(exponent)], ..check })
}

fn attention_gradients() -> Result<Check, Error> {
    const WIDTH: usize = 32;
    fn weight(p: &Pair) -> f64 {
        (score(p) - p.forward[0]).exp()
    }
    fn slope(p: &Pair) -> f64 {
        weight(p) * (dot(p.e, p.b) - dot(p.e, &p.forward[1..])) / 8.0
    }
    let formulas = [
        Formula::Sum(Over::J, WIDTH, |p, out| scaled(out, slope(p), p.y)),
        Formula::Sum(Over::I, WIDTH, |p, out| scaled(out, slope(p), p.x)),
        Formula::Sum(Over::I, WIDTH, |p, out| scaled(out, weight(p), p.e)),
    ];
    // Centred values have the same gradients, and terms that do not cancel, as the error's scale assumes.
    let reduction = attention("b-1")?.gradient(["x", "y", "b"], "e")?;
    let check = Check::new("gradients of attention", reduction, "xybe", &formulas).widths(WIDTH, WIDTH);
    Ok(Check { forward: vec![Formula::LogSumExp(score), Formula::SoftMax(score)], ..check })
}

fn minimum_gradients() -> Result<Check, Error> {
    fn slope(p: &Pair) -> f64 {
        if p.forward[0] == p.j as f64 { 2.0 * p.e[0] } else { 0.0 }
    }
    let formulas = [
        Formula::Sum(Over::J, 3, |p, out| along_difference(out, slope(p), p)),
        Formula::Sum(Over::I, 3, |p, out| along_difference(out, -slope(p), p)),
    ];
    let reduction = Reduction::new(Reduce::Min, "SqDist(x,y)")?.gradient(["x", "y"], "e")?;
    let check = Check::new("gradients of Min", reduction, "xye", &formulas);
    // With so few bits the distances are exact in f32, so rounding cannot choose another neighbour.
    let layout = FileLayout { bits: 11, ..check.layout };
    Ok(Check { layout, forward: vec![Formula::ArgMin(|p| p.square_distance())], ..check })
}
