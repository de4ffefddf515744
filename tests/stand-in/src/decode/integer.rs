//! Integer and bitwise instructions. Predicates are integers of one bit.

use super::form::Form;
use super::{Decoded, Decoder};
use crate::machine::lanes::{Integer, Reg};
use crate::ptx::Type;

/// The outcomes of a comparison. A condition is a set of them.
pub const LESS: u64 = 1;
pub const EQUAL: u64 = 2;
pub const GREATER: u64 = 4;
pub const UNORDERED: u64 = 8;

pub fn ordered_condition(name: &str) -> Option<u64> {
    match name {
        "lt" | "lo" => Some(LESS),
        "le" | "ls" => Some(LESS | EQUAL),
        "eq" => Some(EQUAL),
        "ne" => Some(LESS | GREATER),
        "ge" | "hs" => Some(GREATER | EQUAL),
        "gt" | "hi" => Some(GREATER),
        _ => None,
    }
}

#[inline]
pub fn satisfies<T: PartialOrd>(a: T, b: T, condition: u64) -> u64 {
    let outcome = (u64::from(a < b) * LESS) | (u64::from(a == b) * EQUAL) | (u64::from(a > b) * GREATER);
    u64::from(condition & if outcome == 0 { UNORDERED } else { outcome } != 0)
}

/// A mask of the lowest `count` bits.
#[inline]
fn low_bits(count: u64) -> u64 {
    !u64::MAX.unbounded_shl(count as u32)
}

impl<'a> Decoder<'a> {
    pub fn integer(&mut self, form: &mut Form<'a>, ty: Type) -> Decoded<()> {
        let (int, bits) = (Integer::of(ty), ty.bits);
        match form.name {
            "add" | "sub" | "addc" | "subc" => {
                let (result, [a, b, _]) = self.signature(form, ty, 2)?;
                self.add(form, int, result, a, b);
                Ok(())
            }
            "mul" | "mad" | "madc" => self.multiply(form, ty),
            // Division by zero is unspecified, and does not trap.
            "div" => self
                .map(form, ty, 2, move |a, b, _| int.value(a).checked_div(int.value(b)).unwrap_or(-1) as u64),
            "rem" => self
                .map(form, ty, 2, move |a, b, _| int.value(a).checked_rem(int.value(b)).unwrap_or(-1) as u64),
            "neg" => self.map(form, ty, 1, |a, _, _| a.wrapping_neg()),
            "abs" => self.map(form, ty, 1, move |a, _, _| (int.extend(a) as i64).unsigned_abs()),
            "min" => self.map(form, ty, 2, move |a, b, _| if int.rank(a) < int.rank(b) { a } else { b }),
            "max" => self.map(form, ty, 2, move |a, b, _| if int.rank(a) > int.rank(b) { a } else { b }),
            "setp" => {
                let condition = form.take_with(ordered_condition).ok_or("unknown comparison")?;
                self.map(form, ty, 2, move |a, b, _| satisfies(int.rank(a), int.rank(b), condition))
            }
            "and" => self.map(form, ty, 2, |a, b, _| a & b),
            "or" => self.map(form, ty, 2, |a, b, _| a | b),
            "xor" => self.map(form, ty, 2, |a, b, _| a ^ b),
            "not" => self.map(form, ty, 1, |a, _, _| !a),
            "shl" => self.map(form, ty, 2, |a, count, _| a.unbounded_shl(count as u32)),
            "shr" if int.sign == 0 => {
                self.map(form, ty, 2, move |a, count, _| (a & int.mask).unbounded_shr(count as u32))
            }
            "shr" => self.map(form, ty, 2, move |a, count, _| {
                (int.extend(a) as i64).unbounded_shr(count as u32) as u64
            }),
            "shf" => self.funnel_shift(form),
            "popc" => self.map(form, ty, 1, move |a, _, _| (a & int.mask).count_ones().into()),
            "clz" => {
                self.map(form, ty, 1, move |a, _, _| ((a & int.mask).leading_zeros() - (64 - bits)).into())
            }
            "brev" => self.map(form, ty, 1, move |a, _, _| a.reverse_bits() >> (64 - bits)),
            "bfind" if int.sign == 0 => {
                let as_shift = form.take("shiftamt");
                self.map(form, ty, 1, move |a, _, _| match (a & int.mask).checked_ilog2() {
                    Some(top) => (if as_shift { bits - 1 - top } else { top }).into(),
                    None => u64::MAX,
                })
            }
            "bfe" => {
                self.map(form, ty, 3, move |a, start, len| extract_field(int, a, start & 0xff, len & 0xff))
            }
            "bfi" => self.insert_field(form, ty),
            "prmt" => self.map(form, ty, 3, permute_bytes),
            _ => form.unknown(),
        }
    }

    /// Emits a sum or a difference, which takes the carry if its name ends in `c` and sets it given `.cc`.
    fn add(&mut self, form: &mut Form<'a>, int: Integer, result: Reg, a: Reg, b: Reg) {
        let (subtract, carry_in, carry_out) =
            (form.name.starts_with("sub"), form.name.ends_with('c'), form.take("cc"));
        if !carry_in && !carry_out {
            return if subtract {
                self.compute(result, [a, b, b], |a, b, _| a.wrapping_sub(b))
            } else {
                self.compute(result, [a, b, b], |a, b, _| a.wrapping_add(b))
            };
        }
        let exact = move |a: u64, b: u64, carry: u64| {
            let (a, b) = (i128::from(a & int.mask), i128::from(b & int.mask) + i128::from(carry & 1));
            if subtract { a - b } else { a + b }
        };
        let carry = self.carry();
        let inputs = [a, b, if carry_in { carry } else { self.constant(0) }];
        // The result may overwrite an input, so it is stored last.
        let sum = self.temporary(inputs, move |a, b, c| exact(a, b, c) as u64);
        if carry_out {
            self.compute(carry, inputs, move |a, b, c| (exact(a, b, c) & !i128::from(int.mask) != 0).into());
        }
        self.compute(result, [sum; 3], |sum, _, _| sum);
    }

    fn multiply(&mut self, form: &mut Form<'a>, ty: Type) -> Decoded<()> {
        let (int, has_addend) = (Integer::of(ty), form.name != "mul");
        let (result, inputs) = self.signature(form, ty, if has_addend { 3 } else { 2 })?;
        let product = if has_addend { self.named_output("_")? } else { result };
        if form.require_any(&["lo", "hi", "wide"])? == "hi" {
            self.compute(product, inputs, move |a, b, _| {
                (int.value(a).wrapping_mul(int.value(b)) >> ty.bits) as u64
            });
        } else {
            self.compute(product, inputs, move |a, b, _| int.extend(a).wrapping_mul(int.extend(b)));
        }
        if has_addend {
            self.add(form, int, result, product, inputs[2]);
        }
        Ok(())
    }

    fn funnel_shift(&mut self, form: &mut Form<'a>) -> Decoded<()> {
        let (left, wrap) =
            (form.require_any(&["l", "r"])? == "l", form.require_any(&["wrap", "clamp"])? == "wrap");
        self.map(form, Type::U32, 3, move |low, high, count| {
            let count = if wrap { count as u32 % 32 } else { (count as u32).min(32) };
            let both = high << 32 | low & low_bits(32);
            if left { both << count >> 32 } else { both >> count }
        })
    }

    fn insert_field(&mut self, form: &Form<'a>, ty: Type) -> Decoded<()> {
        let [result, field, base, start, len] = form.operands()?;
        let mut input = |operand| self.input(operand, ty);
        let (field, base, start, len) = (input(field)?, input(base)?, input(start)?, input(len)?);
        let shift = |value: u64, start: u64| value.unbounded_shl(start as u32 & 0xff);
        let mask = self.temporary([start, len, len], move |start, len, _| shift(low_bits(len & 0xff), start));
        let field = self.temporary([field, start, start], move |field, start, _| shift(field, start));
        let result = self.output(result)?;
        self.compute(result, [field, base, mask], |field, base, mask| field & mask | base & !mask);
        Ok(())
    }
}

fn extract_field(int: Integer, value: u64, start: u64, len: u64) -> u64 {
    let shifted = (int.value(value) >> start.min(64)) as u64;
    let negative = int.sign != 0 && len != 0 && shifted >> (len.min(64) - 1) & 1 != 0;
    if negative { shifted | !low_bits(len) } else { shifted & low_bits(len) }
}

/// Each nibble of `selectors` picks one of eight bytes, or with its top bit that byte's sign.
fn permute_bytes(low: u64, high: u64, selectors: u64) -> u64 {
    let bytes = (high << 32 | low & low_bits(32)).to_le_bytes();
    let pick = |i: u64| {
        let selector = selectors >> (4 * i);
        let byte = bytes[selector as usize & 7];
        if selector & 8 == 0 { byte } else { (byte as i8 >> 7) as u8 }
    };
    u32::from_le_bytes([0, 1, 2, 3].map(pick)).into()
}
