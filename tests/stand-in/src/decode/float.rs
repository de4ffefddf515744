//! Floating-point instructions. The approximate ones are as accurate as the format allows.

use std::f64::consts::LN_2;

use super::form::Form;
use super::integer::{EQUAL, GREATER, LESS, UNORDERED, ordered_condition, satisfies};
use super::rounding::{Float, Rounding, saturate};
use super::{Decoded, Decoder};
use crate::ptx::Type;

impl<'a> Decoder<'a> {
    pub fn float<F: Float>(&mut self, form: &mut Form<'a>) -> Decoded<()> {
        match form.name {
            "add" | "sub" | "mul" | "fma" | "mad" => self.sum_or_product::<F>(form),
            "div" => match form.require_any(&["rn", "full", "approx"])? {
                // The reciprocal of a huge divisor is flushed to zero.
                "approx" => self.arithmetic(form, 2, |a: F, b, _| {
                    let reciprocal = (F::nearest(1.0) / b).flush();
                    if reciprocal.into() == 0.0 { a * reciprocal } else { a / b }
                }),
                _ => self.arithmetic(form, 2, |a: F, b, _| a / b),
            },
            "sqrt" => {
                form.require_any(&["rn", "approx"])?;
                self.arithmetic(form, 1, |a: F, _, _| a.root())
            }
            "rcp" => {
                let approximate = form.require_any(&["rn", "approx"])? == "approx";
                self.reciprocal::<F>(form, approximate, f64::recip)
            }
            "rsqrt" => {
                form.require_any(&["approx"])?;
                self.reciprocal::<F>(form, true, |a| a.sqrt().recip())
            }
            "ex2" => self.special_function::<F>(form, exp2),
            "lg2" => self.special_function::<F>(form, f64::log2),
            "sin" => self.special_function::<F>(form, f64::sin),
            "cos" => self.special_function::<F>(form, f64::cos),
            "tanh" => self.special_function::<F>(form, f64::tanh),
            "neg" => self.bitwise::<F>(form, 1, |a, _, _| a ^ F::SIGN),
            "abs" => self.bitwise::<F>(form, 1, |a, _, _| a & !F::SIGN),
            "copysign" => self.map(form, F::TYPE, 2, |sign, size, _| sign & F::SIGN | size & !F::SIGN),
            "min" | "max" => {
                let (largest, keep_nan) = (form.name == "max", form.take("NaN"));
                let pick = move |a, b| extremum::<F>(a, b, largest, keep_nan);
                if form.operands.len() == 4 {
                    self.bitwise::<F>(form, 3, move |a, b, c| pick(pick(a, b), c))
                } else {
                    self.bitwise::<F>(form, 2, move |a, b, _| pick(a, b))
                }
            }
            "setp" => {
                let condition = form.take_with(condition).ok_or("unknown comparison")?;
                self.bitwise::<F>(form, 2, move |a, b, _| {
                    satisfies(F::from_lane(a), F::from_lane(b), condition)
                })
            }
            "testp" => {
                let test: fn(f64) -> bool =
                    match form.require_any(&["finite", "infinite", "number", "notanumber"])? {
                        "finite" => f64::is_finite,
                        "infinite" => f64::is_infinite,
                        "number" => |a| !a.is_nan(),
                        _ => f64::is_nan,
                    };
                self.map(form, F::TYPE, 1, move |a, _, _| test(F::from_lane(a).into()).into())
            }
            _ => form.unknown(),
        }
    }

    fn sum_or_product<F: Float>(&mut self, form: &mut Form<'a>) -> Decoded<()> {
        let mode = form.take_with(Rounding::named).unwrap_or(Rounding::Nearest);
        match (form.name, mode) {
            ("add", Rounding::Nearest) => self.arithmetic(form, 2, |a: F, b, _| a + b),
            ("sub", Rounding::Nearest) => self.arithmetic(form, 2, |a: F, b, _| a - b),
            ("mul", Rounding::Nearest) => self.arithmetic(form, 2, |a: F, b, _| a * b),
            (_, Rounding::Nearest) => self.arithmetic(form, 3, |a: F, b, c| a.fma(b, c)),
            ("add" | "sub", _) => {
                let sign = if form.name == "add" { 1.0 } else { -1.0 };
                self.arithmetic(form, 2, move |a: F, b, _| mode.fma(b, F::nearest(sign), a))
            }
            ("mul", _) => {
                // The zero that leaves the sign of a zero product alone.
                let zero = if mode == Rounding::Down { 0.0 } else { -0.0 };
                self.arithmetic(form, 2, move |a: F, b, _| mode.fma(a, b, F::nearest(zero)))
            }
            _ => self.arithmetic(
                form,
                3,
                #[inline(always)]
                move |a: F, b, c| mode.fma(a, b, c),
            ),
        }
    }

    /// In double precision, `.approx.ftz` reads and writes only the upper 32 bits.
    fn reciprocal<F: Float>(
        &mut self,
        form: &mut Form<'a>,
        approximate: bool,
        f: impl Fn(f64) -> f64 + Send + Sync + 'static,
    ) -> Decoded<()> {
        const UPPER: u64 = u64::MAX << 32;
        if F::TYPE == Type::F64 && approximate && form.take("ftz") {
            self.map(form, F::TYPE, 1, move |a, _, _| {
                f(f64::from_lane(a & UPPER).flush()).flush().to_lane() & UPPER
            })
        } else {
            self.arithmetic(form, 1, move |a: F, _, _| F::nearest(f(a.into())))
        }
    }

    fn special_function<F: Float>(
        &mut self,
        form: &mut Form<'a>,
        f: impl Fn(f64) -> f64 + Send + Sync + 'static,
    ) -> Decoded<()> {
        if F::TYPE != Type::F32 {
            return form.unknown();
        }
        form.require_any(&["approx"])?;
        self.arithmetic(form, 1, move |a: f32, _, _| f(a.into()) as f32)
    }

    /// An instruction that computes a new number, under `.ftz` and `.sat`.
    fn arithmetic<F: Float>(
        &mut self,
        form: &mut Form<'a>,
        arity: usize,
        f: impl Fn(F, F, F) -> F + Send + Sync + 'static,
    ) -> Decoded<()> {
        let (result, inputs) = self.signature(form, F::TYPE, arity)?;
        if form.take("ftz") {
            let read = |lane| F::from_lane(lane).flush();
            self.compute(
                result,
                inputs,
                #[inline(always)]
                move |a, b, c| f(read(a), read(b), read(c)).flush().to_lane(),
            );
        } else {
            let read = F::from_lane;
            self.compute(
                result,
                inputs,
                #[inline(always)]
                move |a, b, c| f(read(a), read(b), read(c)).to_lane(),
            );
        }
        if form.take("sat") {
            self.compute(result, [result; 3], |value, _, _| saturate(F::from_lane(value)).to_lane());
        }
        Ok(())
    }

    /// An instruction that only inspects or rearranges its inputs, under `.ftz`.
    fn bitwise<F: Float>(
        &mut self,
        form: &mut Form<'a>,
        arity: usize,
        f: impl Fn(u64, u64, u64) -> u64 + Send + Sync + 'static,
    ) -> Decoded<()> {
        let (result, mut inputs) = self.signature(form, F::TYPE, arity)?;
        if form.take("ftz") {
            for input in &mut inputs[..arity] {
                *input = self.temporary([*input; 3], |value, _, _| F::from_lane(value).flush().to_lane());
            }
        }
        self.compute(result, inputs, f);
        Ok(())
    }
}

fn condition(name: &str) -> Option<u64> {
    match (name, name.strip_suffix('u')) {
        ("nan", _) => Some(UNORDERED),
        ("num", _) => Some(LESS | EQUAL | GREATER),
        (_, Some(ordered)) => Some(ordered_condition(ordered)? | UNORDERED),
        _ => ordered_condition(name),
    }
}

/// The smaller or the larger lane. Negative zero is below zero, and a NaN loses unless `keep_nan`.
#[inline(always)]
fn extremum<F: Float>(a: u64, b: u64, largest: bool, keep_nan: bool) -> u64 {
    let (x, y): (f64, f64) = (F::from_lane(a).into(), F::from_lane(b).into());
    let a_is_less = (x < y) | ((x == y) & (a & F::SIGN != 0));
    let pick_a = if x.is_nan() | y.is_nan() { x.is_nan() == keep_nan } else { a_is_less != largest };
    F::from_lane(if pick_a { a } else { b }).to_lane()
}

/// 2^x over the range of `f32`, to 3e-10. Unlike the C library's it vectorises, and most kernels lean on it.
#[inline(always)]
fn exp2(x: f64) -> f64 {
    /// Adding this rounds to an integer, and leaves that integer's biased exponent in the low bits.
    const SHIFTER: f64 = (3u64 << 51) as f64 + 1023.0;
    const TAYLOR: [f64; 8] = [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let x = x.clamp(-200.0, 200.0);
    let shifted = x + SHIFTER;
    let t = (x - (shifted - SHIFTER)) * LN_2;
    TAYLOR.iter().fold(1.0 / 40320.0, |sum, term| sum * t + term) * f64::from_bits(shifted.to_bits() << 52)
}
