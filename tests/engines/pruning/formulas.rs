//! Random formulas that fall off with some distance, with anything at all mixed in.
//!
//! They are in the points `x` and `y`, the scalars `a` and `b` beside them, the pairs of numbers `c` beside `y`, the
//! length `l`, and the scales `s` of the axes.

use rand::RngExt;
use rand::rngs::StdRng;

use super::clouds::pick;

const DISTANCES: [&str; 13] = [
    "SqDist(x,y)/Square(l)",
    "SqDist(x,y)/Square(l)",
    "SqDist(x/l,y/l)",
    "Norm2(x-y)/l",
    "Sum(Abs(x-y))/l",
    "Max(Abs(x-y))/l",
    "WeightedSqDist(s,x,y)/Square(l)",
    "SqNorm2((x-y)*s/l)",
    "Abs(I()-J())/(500*l)",
    "SqDist(x,y)/Square(l)+SqDist(a,b)",
    "Abs(Elem(x,0)-Elem(y,0)+0.1)/l",
    "(SqNorm2(x)+SqNorm2(y)-2*(x|y))/l",
    "SqDist(Sin(2*x),Sin(2*y))/Square(l)",
];

/// Functions of `r` that vanish, exactly or nearly, as it grows.
const PROFILES: [&str; 14] = [
    "Exp(-r)",
    "Exp(-r)",
    "Exp(-Square(r))",
    "Step(1-r)",
    "Pow(ReLU(1-r),3)",
    "(r<=1)",
    "IfElse(1-r,Cos(r),0)",
    "1-Clamp(r,0,1)",
    "Maximum(2-r,0)",
    "Inv(Pow(1+r,6))",
    "Matern32(r)",
    "Sigmoid(3-r)",
    "Exp(-r)*Rsqrt(r)",
    "Powf(1+r,-7.5)",
];

const UNARY: [&str; 26] = [
    "Exp", "Expm1", "Log", "Log1p", "XLogX", "Sqrt", "Rsqrt", "Sin", "Cos", "Tan", "Asin", "Acos", "Atan",
    "SinXDivX", "Sinh", "Cosh", "Tanh", "Erf", "Softplus", "Inv", "Square", "Abs", "Sign", "Floor", "ReLU",
    "Minus",
];

const BINARY: [&str; 12] = [
    "Add", "Subtract", "Mult", "Mult", "Divide", "Minimum", "Maximum", "Atan2", "Powf", "LessThan", "Equal",
    "NotEqual",
];

/// It may have poles, jumps and NaN.
fn anything(rng: &mut StdRng, depth: usize) -> String {
    match if depth == 0 { 0 } else { rng.random_range(0..6) } {
        0 => pick(rng, &["r", "r", "r", "a", "b", "b", "(a*b)", "(x|y)", "Elem(x-y,0)", "(J()/100)"]).into(),
        1..=3 => format!("{}({})", pick(rng, &UNARY), anything(rng, depth - 1)),
        4 => format!("{}({},{})", pick(rng, &BINARY), anything(rng, depth - 1), anything(rng, depth - 1)),
        _ => format!("{}({},{})", pick(rng, &BINARY), anything(rng, depth - 1), pick(rng, &[-2.0, 0.5, 3.0])),
    }
}

pub fn distance(rng: &mut StdRng) -> String {
    format!("r = {};", pick(rng, &DISTANCES))
}

pub fn weight(rng: &mut StdRng, is_tame: bool) -> String {
    match rng.random_range(0..if is_tame { 6 } else { 8 }) {
        0..6 => pick(rng, &["b", "b", "c", "a*b", "(x-y)", "Square(b)"]).into(),
        _ => anything(rng, 2),
    }
}

pub fn summand(rng: &mut StdRng, is_tame: bool) -> String {
    let profile = pick(rng, &PROFILES);
    match rng.random_range(0..if is_tame { 7 } else { 10 }) {
        0 => profile.into(),
        1..7 => format!("({profile})*{}", weight(rng, is_tame)),
        7 => format!("{}({profile})", pick(rng, &UNARY)),
        8 => format!("IfElse(2-r,{},0)", anything(rng, 3)),
        _ => format!("Concat(({profile})*b,{})", pick(rng, &PROFILES)),
    }
}

/// Its least terms tend to be the near ones.
pub fn ranked(rng: &mut StdRng) -> String {
    match rng.random_range(0..12) {
        0..5 => {
            pick(rng, &["r", "r", "r+b", "r*a", "Floor(r)", "Concat(r,-r)", "r+c", "Minimum(r,2)"]).into()
        }
        5 => format!("-({})", pick(rng, &PROFILES)),
        6 => "IfElse(b,r,1/(r-r))".into(),
        7 | 8 => format!("{}(r)", pick(rng, &UNARY)),
        9 => format!("r+{}", anything(rng, 2)),
        _ => anything(rng, 3),
    }
}

pub fn exponent(rng: &mut StdRng, is_tame: bool) -> String {
    match rng.random_range(0..if is_tame { 6 } else { 8 }) {
        0..6 => pick(rng, &["-r", "-r", "b-r", "a+5*b-r", "-Square(r)", "1000-r"]).into(),
        6 => "Log(Abs(b))-r".into(),
        _ => format!("{}-r", anything(rng, 2)),
    }
}
