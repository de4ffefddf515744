//! Every function, through the interpreter, against a reference of higher precision.

use std::f64::consts::{FRAC_PI_2, LN_2, SQRT_2};

use astro_float_num::{BigFloat, Consts, RoundingMode};
use keopsc_runtime::cpu::{Cpu, Level};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::base::Function::{self, *};
use crate::base::{Dtype, Scalar};
use crate::compiler::ir::{Builder, Dialect, Instr, IrFunction, Op, Panels, Place, Port, Scope, Space, Ty};
use crate::compiler::math::expand;
use crate::exec::cpu::frame::{Frame, LANES};
use crate::exec::cpu::interpreter;
use crate::exec::cpu::tape::Tape;

const FUNCTIONS: [Function; 18] =
    [Exp, Exp2, Expm1, Log, Log1p, Sin, Cos, Tan, Asin, Acos, Atan, Sinh, Cosh, Tanh, Erf, Rsqrt, Atan2, Pow];
const BOUND_IN_ULP: f64 = 4.0;
const REFERENCE_BITS: usize = 128;

type Point = [f64; 2];

/// The level of this machine, and one that does not fuse.
fn levels() -> [Level; 2] {
    [Cpu::host().unwrap().level, Level::Generic]
}

fn ir_of(function: Function, dtype: Dtype) -> IrFunction {
    let builder = Builder::new(dtype, Dialect::Cpu);
    let args = [0_usize, 1].map(|index| builder.load(Place::new(Space::Input(0), index), Ty::Real));
    builder.store(Place::new(Space::Output(0), 0_usize), expand(&builder, function, &args));
    builder.finish(vec![Port { dim: 2, ty: Ty::Real }], vec![Port { dim: 1, ty: Ty::Real }])
}

fn interpret<T: Scalar>(function: Function, level: Level, points: &[Point]) -> Vec<f64> {
    let tape = Tape::new(&ir_of(function, T::PRECISION), Panels::default(), 0);
    let mut registers = vec![0_u64; interpreter::register_bytes(&tape, size_of::<T>()) / 8];
    let mut results = Vec::with_capacity(points.len());
    for group in points.chunks(LANES) {
        let input: [T; 2 * LANES] =
            std::array::from_fn(|k| T::from_double(group[k % LANES % group.len()][k / LANES]));
        let mut output = [T::default(); LANES];
        let frame = Frame { lanes: group.len(), input: &input, output: &mut output, ..Frame::default() };
        interpreter::run(&tape, level, frame, bytemuck::cast_slice_mut(&mut registers));
        results.extend(output[..group.len()].iter().map(|result| result.to_double()));
    }
    results
}

fn evaluate(function: Function, dtype: Dtype, level: Level, points: &[Point]) -> Vec<f64> {
    match dtype {
        Dtype::F32 => interpret::<f32>(function, level, points),
        Dtype::F64 => interpret::<f64>(function, level, points),
    }
}

fn min_normal(dtype: Dtype) -> f64 {
    dtype.pick(f32::MIN_POSITIVE.into(), f64::MIN_POSITIVE)
}

/// The exponent of the unit in the last place of a number.
fn last_place(value: f64, dtype: Dtype) -> i32 {
    libm::ilogb(value.abs().clamp(min_normal(dtype), dtype.max_finite())) - dtype.pick(23, 52)
}

fn to_big(value: f64) -> BigFloat {
    let (fraction, exponent) = libm::frexp(value);
    let mut big = BigFloat::from_f64(fraction, REFERENCE_BITS);
    if value != 0.0 {
        big.set_exponent(exponent);
    }
    big
}

/// big / 2^shift.
fn from_big(big: &BigFloat, shift: i32) -> f64 {
    let (words, _, sign, exponent, _) = big.as_raw_parts().expect("the reference is finite");
    let top = words.last().map_or(0.0, |&word| word as f64);
    libm::scalbn(top, exponent - 64 - shift) * f64::from(sign.to_int())
}

fn big_reference(function: Function, [x, y]: Point, constants: &mut Consts) -> BigFloat {
    let (p, mode) = (REFERENCE_BITS, RoundingMode::None);
    let (a, b, one) = (to_big(x), to_big(y), to_big(1.0));
    let exp = |t: &BigFloat, constants: &mut Consts| t.exp(p, mode, constants);
    let power = |base: f64, t: &BigFloat, constants: &mut Consts| {
        exp(&to_big(base).ln(p, mode, constants).mul(t, p, mode), constants)
    };
    match function {
        // Here the next term of each series is beyond the precision of the reference.
        Expm1 | Log1p | Sin | Tan | Asin | Atan | Sinh | Tanh if x.abs() < 1e-19 => a,
        Expm1 | Tanh | Erf if x < -50.0 => one.neg(),
        Tanh | Erf if x > 50.0 => one,
        Erf if x.abs() > 7.0 => to_big(x.signum()),
        Exp => exp(&a, constants),
        Exp2 => power(2.0, &a, constants),
        Expm1 => a.exp(2 * p, mode, constants).sub(&one, p, mode),
        Log => a.ln(p, mode, constants),
        Log1p => a.add(&one, 2 * p, mode).ln(p, mode, constants),
        Sin => a.sin(p, mode, constants),
        Cos => a.cos(p, mode, constants),
        Tan => a.tan(p, mode, constants),
        Asin => a.asin(p, mode, constants),
        Acos => a.acos(p, mode, constants),
        Atan => a.atan(p, mode, constants),
        Sinh => a.sinh(p, mode, constants),
        Cosh => a.cosh(p, mode, constants),
        Tanh => a.tanh(p, mode, constants),
        Rsqrt => a.sqrt(p, mode).reciprocal(p, mode),
        Pow if x < 0.0 && y % 2.0 != 0.0 => power(-x, &b, constants).neg(),
        Pow => power(x.abs(), &b, constants),
        Atan2 => {
            let transpose =
                constants.pi(p, mode).mul(&to_big(if y < 0.0 { x.signum() } else { 0.0 }), p, mode);
            a.div(&b, p, mode).atan(p, mode, constants).add(&transpose, p, mode)
        }
        Erf => {
            // erf x = 2/√π · e^(-x²) · Σ x (2x²)^k / (2k + 1)!!
            let square = a.mul(&a, p, mode);
            let (mut term, mut sum) = (a.clone(), a);
            for k in 1..20 + (30.0 * x.abs()) as i32 {
                term = term.mul(&square, p, mode).div(&to_big(f64::from(k) + 0.5), p, mode);
                sum = sum.add(&term, p, mode);
            }
            let scale = constants.pi(p, mode).sqrt(p, mode).mul(&exp(&square, constants), p, mode);
            sum.add(&sum, p, mode).div(&scale, p, mode)
        }
    }
}

/// A true value: the scalar library's, and in `f64` what that lacks, in ulp.
struct Truth {
    rounded: f64,
    correction: f64,
}

impl Truth {
    fn new(function: Function, dtype: Dtype, point: Point, constants: &mut Consts) -> Self {
        let rounded = function.eval(point[0], point[1]);
        let ordinary = rounded.is_normal() && point.iter().all(|arg| arg.is_finite() && *arg != 0.0);
        if dtype == Dtype::F32 || !ordinary {
            return Self { rounded, correction: 0.0 };
        }
        let exact = big_reference(function, point, constants);
        let lack = exact.sub(&to_big(rounded), REFERENCE_BITS, RoundingMode::None);
        Self { rounded, correction: from_big(&lack, last_place(rounded, dtype)) }
    }

    fn error_in_ulp(&self, result: f64, dtype: Dtype) -> f64 {
        let nearest = dtype.round(self.rounded);
        if !nearest.is_finite() || !result.is_finite() || self.rounded == 0.0 {
            let same = result == nearest || (result.is_nan() && nearest.is_nan());
            return if same { 0.0 } else { f64::INFINITY };
        }
        if result == 0.0 && self.rounded.abs() < min_normal(dtype) {
            return 0.0;
        }
        (libm::scalbn(result - self.rounded, -last_place(self.rounded, dtype)) - self.correction).abs()
    }
}

fn specials(dtype: Dtype) -> Vec<f64> {
    let (least, odd) =
        (libm::scalbn(1.0, last_place(0.0, dtype)), libm::scalbn(1.0, dtype.pick(24, 53)) - 1.0);
    let sizes =
        [0.0, least, min_normal(dtype), 0.5, 1.0, 2.0, 2.5, 3.0, odd, dtype.max_finite(), f64::INFINITY];
    sizes.into_iter().flat_map(|size| [size, -size]).chain([f64::NAN]).collect()
}

/// The neighbours of each argument at which a method changes, a result cancels, or the range ends.
fn awkward(function: Function, dtype: Dtype) -> Vec<f64> {
    let (min, max) = (min_normal(dtype), dtype.max_finite());
    let mut centres = vec![min, 0.5, 1.0];
    match function {
        Exp2 => centres.extend([min.log2(), max.log2()]),
        Exp | Expm1 | Sinh | Cosh | Tanh => {
            centres.extend([
                min.ln(),
                max.ln(),
                max.ln() + LN_2,
                20.0,
                40.0,
                LN_2 * 7.0 / 16.0,
                LN_2,
                2.0 * LN_2,
            ]);
        }
        Log | Log1p => centres.extend([SQRT_2, SQRT_2 / 2.0, SQRT_2 - 1.0, 1.0 - SQRT_2 / 2.0]),
        Sin | Cos | Tan => {
            // The larger multiples of π/2 are unusually close to a number of one precision or the other.
            let multiples =
                [0.5, 1.0, 2.0, 3.0, 4.0, 29.0, 58.0, 161.0, 322.0, 33_433.0, 204_551.0, 9_206_271.0];
            centres.extend(multiples.map(|multiple| multiple * FRAC_PI_2));
            centres.push(dtype.pick(131_072.0, 4_294_967_296.0));
        }
        Erf => centres.extend([4.0, 6.0]),
        Asin | Acos | Atan | Rsqrt | Atan2 | Pow => {}
    }
    let around = |centre: f64| {
        (-6..=6).map(move |step| centre + libm::scalbn(f64::from(step) / 2.0, last_place(centre, dtype)))
    };
    centres.into_iter().flat_map(around).flat_map(|x| [x, -x]).collect()
}

/// A number of either sign whose exponent is uniform in a range.
fn of_any_size(rng: &mut StdRng, exponents: std::ops::Range<i32>) -> f64 {
    let sign = if rng.random() { 1.0 } else { -1.0 };
    sign * libm::scalbn(rng.random_range(1.0..2.0), rng.random_range(exponents))
}

fn random_point(function: Function, dtype: Dtype, rng: &mut StdRng) -> Point {
    let top = dtype.pick(128, 1024);
    let mut number = || match rng.random_range(0..6) {
        0 => of_any_size(rng, last_place(0.0, dtype)..top),
        1 => of_any_size(rng, -60..36),
        2 => of_any_size(rng, -4..11),
        3 => of_any_size(rng, -60..0) + 1.0,
        _ => of_any_size(rng, -3..2),
    };
    let (x, y) = (dtype.round(number()), number());
    // This exponent spreads the powers over the whole range.
    let spread = rng.random_range(-1.02..1.02) * f64::from(top) / x.abs().log2();
    match (function, rng.random_range(0..4)) {
        (Pow, 0) => [x, spread.round()],
        (Pow, 1 | 2) => [x.abs(), spread],
        (Pow | Atan2, _) => [x, y],
        (Log | Rsqrt, 1..) => [x.abs(), 1.0],
        _ => [x, 1.0],
    }
}

fn points(function: Function, dtype: Dtype, random: usize) -> Vec<Point> {
    let mut rng = StdRng::seed_from_u64(function as u64);
    let seconds = if matches!(function, Atan2 | Pow) { specials(dtype) } else { vec![1.0] };
    let firsts = [specials(dtype), awkward(function, dtype)].concat();
    let mut points: Vec<Point> = firsts.iter().flat_map(|&x| seconds.iter().map(move |&y| [x, y])).collect();
    points.extend((0..random).map(|_| random_point(function, dtype, &mut rng)));
    if function == Pow {
        // Powers at both ends of the range.
        for base in (0..100).map(|_| dtype.round(rng.random_range(0.1..10.0))) {
            points.extend([min_normal(dtype), dtype.max_finite()].map(|end| [base, end.log(base)]));
        }
    }
    points.into_iter().map(|point| point.map(|arg| dtype.round(arg))).collect()
}

fn assert_accurate(dtype: Dtype, random: usize) {
    let mut constants = Consts::new().unwrap();
    for function in FUNCTIONS {
        let points = points(function, dtype, random);
        let truths: Vec<_> =
            points.iter().map(|&point| Truth::new(function, dtype, point, &mut constants)).collect();
        for level in levels() {
            let results = evaluate(function, dtype, level, &points);
            for ((point, truth), result) in points.iter().zip(&truths).zip(results) {
                let error = truth.error_in_ulp(result, dtype);
                assert!(
                    error <= BOUND_IN_ULP,
                    "{function:?}{point:?} = {result:e} on {level:?}: {error} ulp off"
                );
            }
        }
    }
}

#[test]
fn single_precision_is_within_the_bound() {
    assert_accurate(Dtype::F32, 50_000);
}

#[test]
fn double_precision_is_within_the_bound() {
    assert_accurate(Dtype::F64, 1_500);
}

/// A sum of terms with mixed signs shows the typical error, and programs compare such sums with a dense library's.
#[test]
fn exp2_is_typically_within_half_an_ulp() {
    let mut rng = StdRng::seed_from_u64(0);
    let points: Vec<Point> = (0..10_000).map(|_| [rng.random_range(-2.0..0.0_f32).into(), 0.0]).collect();
    for level in levels() {
        let results = evaluate(Exp2, Dtype::F32, level, &points);
        let squares = points.iter().zip(results).map(|([x, _], result)| (result / x.exp2() - 1.0).powi(2));
        let typical = (squares.sum::<f64>() / points.len() as f64).sqrt();
        assert!(typical < 4.5e-8, "{typical:e} on {level:?}");
    }
}

fn for_each_target(check: impl Fn(Dtype, Level)) {
    for dtype in [Dtype::F32, Dtype::F64] {
        levels().into_iter().for_each(|level| check(dtype, level));
    }
}

#[test]
fn landmarks_are_exact() {
    let landmarks = [
        (Exp, [0.0, 0.0], 1.0),
        (Exp, [-1e-30, 0.0], 1.0),
        (Exp2, [0.0, 0.0], 1.0),
        (Exp2, [-1e-30, 0.0], 1.0),
        (Exp2, [-7.0, 0.0], 0.0078125),
        (Log, [1.0, 0.0], 0.0),
        (Cos, [0.0, 0.0], 1.0),
        (Sin, [FRAC_PI_2, 0.0], 1.0),
        (Cosh, [0.0, 0.0], 1.0),
        (Acos, [1.0, 0.0], 0.0),
        (Tanh, [f64::INFINITY, 0.0], 1.0),
        (Erf, [f64::NEG_INFINITY, 0.0], -1.0),
        (Pow, [7.3, 0.0], 1.0),
        (Pow, [1.0, 1e30], 1.0),
        (Pow, [7.375, 1.0], 7.375),
        (Pow, [2.0, 3.0], 8.0),
        (Pow, [-2.0, -3.0], -0.125),
        (Pow, [16.0, 0.5], 4.0),
    ];
    for_each_target(|dtype, level| {
        for (function, point, expected) in landmarks {
            assert_eq!(
                evaluate(function, dtype, level, &[point]),
                [expected],
                "{function:?}{point:?}, {dtype}, {level:?}"
            );
        }
    });
}

#[test]
fn zeros_have_the_sign_that_c_gives_them() {
    for_each_target(|dtype, level| {
        for function in FUNCTIONS {
            let points = points(function, dtype, 0);
            for (&[x, y], result) in points.iter().zip(evaluate(function, dtype, level, &points)) {
                let expected = function.eval(x, y);
                if expected == 0.0 {
                    assert_eq!(
                        result.to_bits(),
                        expected.to_bits(),
                        "{function:?}({x}, {y}), {dtype}, {level:?}"
                    );
                }
            }
        }
    });
}

#[test]
fn bounded_functions_never_exceed_one() {
    for_each_target(|dtype, level| {
        let near = dtype.pick(1e-3, 1e-7);
        let peaks = [(Sin, FRAC_PI_2, near), (Cos, 0.0, near), (Tanh, 0.0, 25.0), (Erf, 0.0, 7.0)];
        let before_zero = [(Exp, -near * near, near * near), (Exp2, -near * near, near * near)];
        for (function, centre, radius) in peaks.into_iter().chain(before_zero) {
            let points: Vec<Point> =
                (-5000..=5000).map(|k| [centre + radius * (f64::from(k) / 5000.0), 0.0]).collect();
            let results = evaluate(function, dtype, level, &points);
            assert!(results.iter().all(|result| result.abs() <= 1.0), "{function:?}, {dtype}, {level:?}");
        }
    });
}

#[test]
fn a_rare_argument_leaves_its_neighbours_alone() {
    for_each_target(|dtype, level| {
        for function in FUNCTIONS {
            let common: Vec<Point> = (1..=8).map(|k| [0.11 * f64::from(k), 3.7]).collect();
            let rare = [0.0, -1.0, 1e30, f64::NAN].map(|x| [x, f64::INFINITY]);
            let mixed = evaluate(function, dtype, level, &[&common[..], &rare].concat());
            assert_eq!(
                mixed[..common.len()],
                evaluate(function, dtype, level, &common),
                "{function:?}, {dtype}"
            );
        }
    });
}

#[test]
fn the_scalar_library_is_called_in_fix_ups_only() {
    for (function, dtype) in
        FUNCTIONS.into_iter().flat_map(|function| [(function, Dtype::F32), (function, Dtype::F64)])
    {
        let mut in_fix_up = false;
        for instr in ir_of(function, dtype).instrs {
            match instr {
                Instr::Begin(Scope::Any(_)) => in_fix_up = true,
                Instr::End => in_fix_up = false,
                Instr::Op(_, Op::Call(_), _) => assert!(in_fix_up, "{function:?}, {dtype}"),
                _ => {}
            }
        }
    }
}
