//! Floating-point instructions and CUDA's math library, against the host's results over whole ranges.

use std::fmt::Write;

use bytemuck::Pod;

use crate::harness::{ARCHS, Gpu, line, random_bits, random_units};

/// An expression in `x` and `y`, its reference, and the error allowed in units in the last place.
type Case = (&'static str, fn(f64, f64) -> f64, f64);

/// The bounds are those of the CUDA programming guide for the worse precision, plus one for the reference.
const LIBRARY: &[Case] = &[
    ("exp(x)", |x, _| x.exp(), 3.0),
    ("exp2(x)", |x, _| x.exp2(), 3.0),
    ("expm1(x)", |x, _| x.exp_m1(), 2.0),
    ("log(x)", |x, _| x.ln(), 2.0),
    ("log2(x)", |x, _| x.log2(), 2.0),
    ("log1p(x)", |x, _| x.ln_1p(), 2.0),
    ("sin(x)", |x, _| x.sin(), 3.0),
    ("cos(x)", |x, _| x.cos(), 3.0),
    ("tan(x)", |x, _| x.tan(), 5.0),
    ("asin(x)", |x, _| x.asin(), 3.0),
    ("acos(x)", |x, _| x.acos(), 3.0),
    ("atan(x)", |x, _| x.atan(), 3.0),
    ("atan2(x, y)", f64::atan2, 4.0),
    ("sinh(x)", |x, _| x.sinh(), 4.0),
    ("cosh(x)", |x, _| x.cosh(), 3.0),
    ("tanh(x)", |x, _| x.tanh(), 3.0),
    ("erf(x)", |x, _| libm::erf(x), 3.0),
    ("pow(x, y)", f64::powf, 5.0),
    ("rsqrt(x)", |x, _| x.sqrt().recip(), 3.0),
    ("sqrt(x)", |x, _| x.sqrt(), 0.0),
    ("x / y", |x, y| x / y, 0.0),
    ("1 / x", |x, _| 1.0 / x, 0.0),
    ("fmod(x, y)", |x, y| x % y, 0.0),
    ("fmin(x, y)", |x, y| if x == y { f64::from_bits(x.to_bits() | y.to_bits()) } else { x.min(y) }, 0.0),
    ("fmax(x, y)", |x, y| if x == y { f64::from_bits(x.to_bits() & y.to_bits()) } else { x.max(y) }, 0.0),
    ("copysign(x, y)", f64::copysign, 0.0),
    ("-fabs(x)", |x, _| -x.abs(), 0.0),
    ("floor(x)", |x, _| x.floor(), 0.0),
    ("ceil(x)", |x, _| x.ceil(), 0.0),
    ("trunc(x)", |x, _| x.trunc(), 0.0),
    ("rint(x)", |x, _| x.round_ties_even(), 0.0),
    ("round(x)", |x, _| x.round(), 0.0),
    ("(float)x", |x, _| (x as f32).into(), 0.0),
    ("x == x ? (int)x : 0", |x, _| (x as i32).into(), 0.0),
    ("x == x ? (unsigned)x : 0", |x, _| (x as u32).into(), 0.0),
    ("x == x ? (long long)x : 0", |x, _| x as i64 as f64, 0.0),
    ("x == x ? (unsigned long long)x : 0", |x, _| x as u64 as f64, 0.0),
    (
        "(x < y) + 2 * !(x >= y) + 4 * (x != y)",
        |x, y| x.partial_cmp(&y).map_or(6.0, |o| [7.0, 0.0, 4.0][(o as i8 + 1) as usize]),
        0.0,
    ),
];

fn flush(x: f64) -> f64 {
    if (x as f32).is_subnormal() { 0f64.copysign(x) } else { x }
}

/// The float just below or at a number.
fn down(x: f64) -> f64 {
    let nearest = x as f32;
    (if f64::from(nearest) > x { nearest.next_down() } else { nearest }).into()
}

/// The product of two `f32` is exact in `f64`, which makes it a reference for directed rounding.
const SINGLE_ONLY: &[Case] = &[
    ("UNARY(ex2.approx.ftz)", |x, _| flush(flush(x).exp2()), 1.0),
    ("UNARY(sqrt.approx)", |x, _| x.sqrt(), 1.0),
    ("UNARY(sqrt.approx.ftz)", |x, _| flush(x).sqrt(), 1.0),
    ("UNARY(rsqrt.approx)", |x, _| x.sqrt().recip(), 1.0),
    ("UNARY(rsqrt.approx.ftz)", |x, _| flush(x).sqrt().recip(), 1.0),
    ("UNARY(rcp.approx.ftz)", |x, _| flush(flush(x).recip()), 1.0),
    ("BINARY(div.full)", |x, y| x / y, 1.0),
    ("__fmul_rd(x, y)", |x, y| down(x * y), 0.0),
    ("__fmul_ru(x, y)", |x, y| -down(-x * y), 0.0),
    ("__fmul_rz(x, y)", |x, y| down((x * y).abs()).copysign(x * y), 0.0),
    ("__double2float_rd((double)x * y)", |x, y| down(x * y), 0.0),
    ("__saturatef(x)", |x, _| if x > 0.0 { x.min(1.0) } else { 0.0 }, 0.0),
    ("fma(x, y, -(x * y))", |x, y| x.mul_add(y, -f64::from((x * y) as f32)), 0.0),
];

const INLINE_PTX: &str = r#"
#define UNARY(op) [=] { float r; asm(#op ".f32 %0, %1;" : "=f"(r) : "f"(x)); return r; }()
#define BINARY(op) [=] { float r; asm(#op ".f32 %0, %1, %2;" : "=f"(r) : "f"(x), "f"(y)); return r; }()
"#;

trait Real: Pod + Into<f64> {
    const NAME: &str;
    fn nearest(value: f64) -> Self;
    /// The distance from this number to the next one further from zero.
    fn spacing(self) -> f64;
}

macro_rules! real {
    ($type:ty, $name:literal) => {
        impl Real for $type {
            const NAME: &str = $name;
            fn nearest(value: f64) -> Self {
                value as Self
            }
            fn spacing(self) -> f64 {
                let size = self.abs().min(Self::MAX.next_down());
                (size.next_up() - size).into()
            }
        }
    };
}
real!(f32, "float");
real!(f64, "double");

/// All pairs of special values, then any bit patterns, then numbers of everyday sizes.
fn inputs<T: Real>() -> Vec<[T; 2]> {
    let special =
        [0.0, 1e-320, 1e-40, 0.5, 1.0, 2.0, 2.5, 3.0, 88.0, 709.0, 1e22, 3e38, 1e308, f64::INFINITY];
    let special: Vec<_> =
        special.into_iter().flat_map(|x| [x, -x]).chain([f64::NAN]).map(T::nearest).collect();
    let mut values: Vec<T> =
        special.iter().flat_map(|&x| special.iter().flat_map(move |&y| [x, y])).collect();
    let patterns =
        random_bits(1).map(|bits| bytemuck::pod_read_unaligned::<T>(&bits.to_le_bytes()[..size_of::<T>()]));
    values.extend(patterns.filter(|&x| !x.into().is_nan()).take(2000));
    for (seed, scale) in (2..).zip([0.01, 1.0, 10.0, 100.0, 800.0, 1e6]) {
        values.extend(random_units(seed).take(600).map(|unit| T::nearest((2.0 * unit - 1.0) * scale)));
    }
    values.as_chunks().0.to_vec()
}

fn check<T: Real>(cases: &[Case]) {
    let (mut source, real) = (INLINE_PTX.to_owned(), T::NAME);
    for (n, (expression, ..)) in cases.iter().enumerate() {
        let body = format!("{real} x = in[2 * i], y = in[2 * i + 1]; out[i] = {expression};");
        let each = "for (int i = threadIdx.x; i < n; i += blockDim.x)";
        writeln!(source, "KERNEL k{n}(const {real}* in, {real}* out, int n) {{ {each} {{ {body} }} }}")
            .unwrap();
    }
    let inputs = inputs::<T>();
    for arch in ARCHS {
        let gpu = Gpu::new(&source, arch);
        let input = gpu.upload(&inputs);
        for (n, (expression, reference, ulps)) in cases.iter().enumerate() {
            let output = gpu.output::<T>(inputs.len());
            gpu.run(&format!("k{n}"), line(1, 64), &[input, output, inputs.len() as u64]).unwrap();
            for (pair, got) in inputs.iter().zip(gpu.download::<T>(output, inputs.len())) {
                let [x, y] = pair.map(Into::into);
                let rounded = T::nearest(reference(x, y));
                let (got, want): (f64, f64) = (got.into(), rounded.into());
                let same = got.to_bits() == want.to_bits() || (got.is_nan() && want.is_nan());
                let close = *ulps > 0.0 && (got - want).abs() <= ulps * rounded.spacing();
                assert!(
                    same || close,
                    "sm_{arch}, {real} {expression} at {x:e}, {y:e}: {got:e}, not {want:e}"
                );
            }
        }
    }
}

#[test]
fn single_precision_matches_the_host() {
    check::<f32>(&[LIBRARY, SINGLE_ONLY].concat());
}

#[test]
fn double_precision_matches_the_host() {
    check::<f64>(&[LIBRARY, &[("fma(x, y, -(x * y))", |x, y| x.mul_add(y, -(x * y)), 0.0)]].concat());
}

#[test]
fn directed_sums_round_the_way_they_say() {
    let source = "KERNEL k(const double* in, double* out) {
        double one = in[0], tiny = in[1];
        out[0] = __dadd_ru(one, tiny); out[1] = __dadd_rd(one, -tiny); out[2] = __dadd_rz(-one, tiny);
        out[3] = __dadd_rd(one, -one); out[4] = __fma_ru(tiny, tiny, one); out[5] = __fma_rd(tiny, tiny, one);
        out[6] = __fmaf_rd(tiny, -tiny, one); out[7] = __ll2float_rz((long long)one * 33554431);
    }";
    let gpu = Gpu::new(source, 90);
    let output = gpu.output::<f64>(8);
    gpu.run("k", line(1, 1), &[gpu.upload(&[1.0, 1e-30]), output]).unwrap();
    let (above, below) = (1f64.next_up(), 1f64.next_down());
    let expected = [above, below, -below, -0.0, above, 1.0, 1f32.next_down().into(), 33_554_430.0];
    assert_eq!(gpu.download::<u64>(output, 8), expected.map(f64::to_bits));
}
