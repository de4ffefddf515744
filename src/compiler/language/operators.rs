//! The table of operators. Each is an expansion into the graph's primitives.

use std::f64::consts::FRAC_1_SQRT_2;

use super::call::Call;
use super::{calculus, complex, sequences, tensors};
use crate::base::{Axis, Function, Result};
use crate::compiler::graph::{Binary, Compare, Term, Unary, Varies};

pub type Expansion = for<'g> fn(&Call<'g>) -> Result<Term<'g>>;

/// A signature, in which a parameter in brackets is optional, and the expansion.
pub type Operator = (&'static str, Expansion);

pub fn all() -> impl Iterator<Item = &'static Operator> {
    [
        ARITHMETIC,
        FUNCTIONS,
        STEPS,
        CONSTANTS,
        VECTORS,
        tensors::OPERATORS,
        sequences::OPERATORS,
        complex::OPERATORS,
        calculus::OPERATORS,
    ]
    .into_iter()
    .flatten()
}

pub fn name_of(operator: &Operator) -> &'static str {
    operator.0.split('(').next().unwrap_or_default()
}

pub fn find(name: &str) -> Option<&'static Operator> {
    all().find(|(signature, _)| signature.strip_prefix(name).is_some_and(|rest| rest.starts_with('(')))
}

pub fn arity(operator: &Operator) -> std::ops::RangeInclusive<usize> {
    let most = if operator.0.ends_with("()") { 0 } else { operator.0.matches(',').count() + 1 };
    most - operator.0.matches('[').count()..=most
}

const ARITHMETIC: &[Operator] = &[
    ("Add(f,g)", |c| c.broadcast().map(|[f, g]| f + g)),
    ("Subtract(f,g)", |c| c.broadcast().map(|[f, g]| f - g)),
    ("Mult(f,g)", |c| c.broadcast().map(|[f, g]| f * g)),
    ("Divide(f,g)", |c| c.broadcast().and_then(|[f, _]| Ok(f / divisor(c, 1)?))),
    ("Minus(f)", |c| Ok(-c.term(0)?)),
    ("Inv(f)", |c| Ok(1.0 / divisor(c, 0)?)),
    ("Square(f)", |c| Ok(c.term(0)?.square())),
    ("Pow(f,n)", |c| c.whole(1).and_then(|_| power(c))),
    ("Powf(f,g)", power),
    ("Abs(f)", |c| Ok(c.term(0)?.abs())),
    ("Minimum(f,g)", |c| c.broadcast().map(|[f, g]| is_nan(g).select(g, g.less(f).select(g, f)))),
    ("Maximum(f,g)", |c| c.broadcast().map(|[f, g]| is_nan(g).select(g, g.greater(f).select(g, f)))),
    // Every repeated part is computed once anyway.
    ("Factorize(f,g)", |c| c.term(1).and(c.term(0))),
    ("AutoFactorize(f)", |c| c.term(0)),
];

const FUNCTIONS: &[Operator] = &[
    ("Exp(f)", |c| function(c, Function::Exp)),
    ("Expm1(f)", |c| function(c, Function::Expm1)),
    ("Log(f)", |c| function(c, Function::Log)),
    ("Log1p(f)", |c| function(c, Function::Log1p)),
    ("XLogX(f)", |c| Ok(c.term(0)?.unary(Unary::XLogX))),
    ("Sqrt(f)", |c| Ok(c.term(0)?.sqrt())),
    ("Rsqrt(f)", |c| Ok(c.term(0)?.rsqrt())),
    ("Sin(f)", |c| function(c, Function::Sin)),
    ("Cos(f)", |c| function(c, Function::Cos)),
    ("Tan(f)", |c| function(c, Function::Tan)),
    ("Asin(f)", |c| function(c, Function::Asin)),
    ("Acos(f)", |c| function(c, Function::Acos)),
    ("Atan(f)", |c| function(c, Function::Atan)),
    ("Atan2(f,g)", |c| c.broadcast().map(|[f, g]| f.binary(Binary::Atan2, g))),
    ("SinXDivX(f)", |c| c.term(0).map(sinc)),
    ("Sinh(f)", |c| function(c, Function::Sinh)),
    ("Cosh(f)", |c| function(c, Function::Cosh)),
    ("Tanh(f)", |c| function(c, Function::Tanh)),
    ("Erf(f)", |c| function(c, Function::Erf)),
    ("Sigmoid(f)", |c| Ok(c.term(0)?.unary(Unary::Sigmoid))),
    ("Softplus(f)", |c| Ok(c.term(0)?.unary(Unary::Softplus))),
    ("GELU(f)", |c| {
        c.term(0).map(Term::real).map(|f| gate(0.5 + 0.5 * (f * FRAC_1_SQRT_2).call(Function::Erf), f))
    }),
    ("SiLU(f)", |c| c.term(0).map(Term::real).map(|f| gate(f.unary(Unary::Sigmoid), f))),
    ("Matern32(f)", |c| Ok(c.term(0)?.unary(Unary::Matern32))),
    ("Matern52(f)", |c| Ok(c.term(0)?.unary(Unary::Matern52))),
];

const STEPS: &[Operator] = &[
    ("LessThan(f,g)", |c| comparison(c, Compare::Less)),
    ("LessOrEqual(f,g)", |c| comparison(c, Compare::LessEq)),
    ("Equal(f,g)", |c| comparison(c, Compare::Equal)),
    ("NotEqual(f,g)", |c| comparison(c, Compare::NotEqual)),
    ("Sign(f)", |c| Ok(c.term(0)?.sign())),
    ("Step(f)", |c| Ok(c.term(0)?.less(0.0).select(0.0, 1.0))),
    ("ReLU(f)", |c| c.term(0).map(|f| f.less(0.0).select(0.0, f))),
    ("Clamp(f,lo,hi)", |c| c.broadcast().map(|[f, low, high]| f.clamp(low, high))),
    ("ClampInt(f,n,m)", |c| Ok(c.term(0)?.clamp(c.whole(1)?, c.whole(2)?))),
    ("DiffClampInt(f,n,m)", |c| {
        let f = c.term(0)?;
        Ok(f.less(c.whole(1)?).select(0.0, f.greater(c.whole(2)?).select(0.0, 1.0)))
    }),
    ("IfElse(f,g,h)", |c| c.broadcast().map(|[f, g, h]| f.at_least(0.0).select(g, h))),
    ("Mod(f,p,off)", |c| {
        let [f, period, offset] = c.broadcast()?;
        let f = period.unrepeated().as_constant().and_then(|period| f.congruent(period)).unwrap_or(f);
        Ok(f - period * ((f - offset) / period).floor())
    }),
    ("Floor(f)", |c| Ok(c.term(0)?.floor())),
    ("Round(f,n)", |c| Ok(round(c.term(0)?, c.integer(1, -30, 30)?))),
];

const CONSTANTS: &[Operator] = &[
    ("IntCst(n)", |c| Ok(c.graph.constant(c.whole(0)?))),
    ("IntInv(n)", |c| c.whole(0).and_then(|_| Ok(1.0 / divisor(c, 0)?))),
    ("RatCst(n,m)", |c| c.whole(1).and_then(|_| Ok(c.whole(0)? / divisor(c, 1)?))),
    ("Zero(d)", |c| Ok(c.graph.zeros(c.dimension(0)?))),
    ("I()", |c| Ok(c.graph.index(Axis::I))),
    ("J()", |c| Ok(c.graph.index(Axis::J))),
];

const VECTORS: &[Operator] = &[
    ("Sum(f)", |c| Ok(c.term(0)?.sum())),
    ("SumT(f,d)", |c| Ok(c.scalar(0)?.repeat(c.dimension(1)?))),
    ("Scalprod(f,g)", |c| c.broadcast().map(|[f, g]| dot(f, g))),
    ("SqNorm2(f)", |c| Ok(c.term(0)?.square().sum())),
    ("SqDist(f,g)", |c| c.broadcast().map(|[f, g]| (f - g).square().sum())),
    ("Norm2(f)", |c| Ok(c.term(0)?.square().sum().sqrt())),
    ("Normalize(f)", |c| c.term(0).map(|f| f * f.square().sum().rsqrt())),
    ("WeightedSqNorm(s,f)", |c| weighted_norm(c, c.term(1)?, &[0, 1, 2])),
    ("WeightedSqDist(s,f,g)", |c| c.broadcast_from(1).and_then(|[f, g]| weighted_norm(c, f - g, &[0, 1, 2]))),
    ("SqNormIso(s,f)", |c| weighted_norm(c, c.term(1)?, &[0])),
    ("SqNormDiag(s,f)", |c| weighted_norm(c, c.term(1)?, &[1])),
    ("SymSqNorm(s,f)", |c| weighted_norm(c, c.term(1)?, &[2])),
    ("Min(f)", |c| Ok(c.term(0)?.smallest())),
    ("Max(f)", |c| Ok(-(-c.term(0)?).smallest())),
    ("ArgMin(f)", |c| Ok(c.term(0)?.place_of_smallest())),
    ("ArgMax(f)", |c| Ok((-c.term(0)?).place_of_smallest())),
    ("Elem(f,m)", |c| c.term(0).and_then(|f| Ok(f.slice(c.size(1, 0, f.dim() - 1)?, 1)))),
    ("ElemT(f,d,m)", |c| {
        c.dimension(1).and_then(|dim| Ok(c.scalar(0)?.spread(c.size(2, 0, dim - 1)?, 1, dim)))
    }),
    ("Extract(f,m,d)", |c| {
        let f = c.term(0)?;
        let start = c.size(1, 0, f.dim() - 1)?;
        Ok(f.slice(start, c.size(2, 1, f.dim() - start)?))
    }),
    ("ExtractT(f,m,d)", |c| {
        let f = c.term(0)?;
        let dim = c.size(2, f.dim(), crate::compiler::graph::MAX_DIM)?;
        Ok(f.spread(c.size(1, 0, dim - f.dim())?, 1, dim))
    }),
    ("Concat(f,g)", |c| {
        let (f, g) = (c.term(0)?, c.term(1)?);
        c.result_dim(f.dim() + g.dim()).map(|_| f.concat(g))
    }),
    ("Lookup(table,k,d)", look_up),
    ("OneHot(f,d)", |c| {
        Ok(c.graph.iota(c.dimension(1)?).equals(round_half_up(c.scalar(0)?)).select(1.0, 0.0))
    }),
];

fn function<'g>(call: &Call<'g>, function: Function) -> Result<Term<'g>> {
    Ok(call.term(0)?.call(function))
}

/// A gate of 0 shuts out minus infinity too.
fn gate<'g>(gate: Term<'g>, f: Term<'g>) -> Term<'g> {
    gate.guarding(f)
}

fn look_up<'g>(call: &Call<'g>) -> Result<Term<'g>> {
    let (table, index, dim) = (call.term(0)?, call.scalar(1)?, call.dimension(2)?);
    if table.varies() > Varies::ONCE {
        return Err(call.error(0, "the table of `Lookup` must be a parameter".into()));
    } else if table.dim() % dim != 0 {
        return Err(call.mismatch(
            [0],
            format!("the table of `Lookup` is not made of whole entries of {dim} components"),
        ));
    }
    Ok(table.look_up(index, dim))
}

fn comparison<'g>(call: &Call<'g>, op: Compare) -> Result<Term<'g>> {
    call.broadcast().map(|[f, g]| f.compare(op, g).select(1.0, 0.0))
}

fn divisor<'g>(call: &Call<'g>, position: usize) -> Result<Term<'g>> {
    let term = call.term(position)?;
    if term.as_constant() == Some(0.0) {
        Err(call.error(position, "division by zero".into()))
    } else {
        Ok(term)
    }
}

fn power<'g>(call: &Call<'g>) -> Result<Term<'g>> {
    let [base, exponent] = call.broadcast()?;
    Ok(match exponent.as_constant() {
        Some(n) if n.fract() == 0.0 && n.abs() < 1e9 => base.power(n as i32),
        _ => base.binary(Binary::Pow, exponent),
    })
}

fn is_nan(f: Term<'_>) -> Term<'_> {
    f.compare(Compare::NotEqual, f)
}

pub fn dot<'g>(f: Term<'g>, g: Term<'g>) -> Term<'g> {
    if f.dim() == g.dim() { (f * g).sum() } else { f.sum() * g.sum() }
}

/// Near 0 the quotient's derivatives cancel, and its Taylor series takes over.
fn sinc(x: Term<'_>) -> Term<'_> {
    const TERMS: u32 = 7;
    let coefficient =
        |k: u32| (1..=2 * k + 1).fold(if k % 2 == 1 { -1.0 } else { 1.0 }, |c, n| c / f64::from(n));
    let series = (0..TERMS)
        .rev()
        .fold(x.graph.constant(coefficient(TERMS)), |sum, k| sum * x.square() + coefficient(k));
    x.abs().less(0.5).select(series, x.call(Function::Sin) / x)
}

/// ⌊f + ½⌋, without the rounding of that sum.
fn round_half_up(f: Term<'_>) -> Term<'_> {
    (f - f.floor()).at_least(0.5).select(f.floor() + 1.0, f.floor())
}

fn round(f: Term<'_>, digits: i64) -> Term<'_> {
    let power = Function::Pow.eval(10.0, digits.abs() as f64);
    let scaled = if digits < 0 { f / power } else { f * power };
    let whole = scaled.less(0.0).select(-round_half_up(scaled.abs()), round_half_up(scaled.abs()));
    if digits < 0 { whole * power } else { whole / power }
}

/// `forms` lists the powers of the dimension of `f` that the weight's dimension may be.
fn weighted_norm<'g>(call: &Call<'g>, f: Term<'g>, forms: &[u32]) -> Result<Term<'g>> {
    let weight = call.term(0)?;
    match forms.iter().find(|&&form| f.dim().pow(form) == weight.dim()) {
        Some(0) => Ok(weight * dot(f, f)),
        Some(1) => Ok(dot(weight * f, f)),
        Some(_) => Ok(dot(f, tensors::matrix_times_vector(weight, f))),
        None => {
            let dims: Vec<String> = forms.iter().map(|&form| f.dim().pow(form).to_string()).collect();
            let message = format!("the weight of `{}` must have dimension {}", call.name, dims.join(" or "));
            Err(call.mismatch([1, 0], message))
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_language_reference_has_every_operator() {
        let reference = include_str!("../../../docs/language.md");
        let missing: Vec<&str> = super::all()
            .map(|operator| operator.0)
            .filter(|signature| !reference.contains(&format!("`{signature}`")))
            .collect();
        assert_eq!(missing, [""; 0]);
    }
}
