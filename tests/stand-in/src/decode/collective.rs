//! Instructions that exchange values between the lanes of a warp.

use std::sync::LazyLock;

use super::form::Form;
use super::names::elements;
use super::{Decoded, Decoder};
use crate::machine::kernel::{Collective, Op};
use crate::machine::lanes::{Lanes, Mask, Reg, broadcast, lanes_of, true_lanes};
use crate::ptx::{Operand, Type};

/// The bits of an `f32` that TF32 keeps.
pub const TF32_BITS: u32 = 0xffff_e000;

impl<'a> Decoder<'a> {
    pub fn shuffle(&mut self, form: &mut Form<'a>) -> Decoded<()> {
        form.require_any(&["sync"])?;
        form.require_any(&["b32"])?;
        // Each mode gives the source lane and whether it is in range.
        let source: fn(i32, i32, i32, i32) -> (i32, bool) =
            match form.require_any(&["up", "down", "bfly", "idx"])? {
                "up" => |lane, b, _, bound| (lane - b, lane - b >= bound),
                "down" => |lane, b, _, bound| (lane + b, lane + b <= bound),
                "bfly" => |lane, b, _, bound| (lane ^ b, lane ^ b <= bound),
                _ => |lane, b, segment, bound| {
                    let source = (lane & segment) | (b & !segment);
                    (source, source <= bound)
                },
            };
        let [results, value, b, c, members] = form.operands()?;
        let (result, in_range) = match results {
            Operand::Pair(result, in_range) => (self.named_output(result)?, self.named_output(in_range)?),
            result => (self.output(result)?, self.named_output("_")?),
        };
        let mut input = |operand| self.input(operand, Type::U32);
        let (value, b, c, members) = (input(value)?, input(b)?, input(c)?, input(members)?);
        let exchange = move |registers: &mut [Lanes], mask: Mask| {
            let values = registers[value];
            for lane in lanes_of(mask) {
                let (b, c) = (registers[b][lane] as i32, registers[c][lane] as i32);
                let segment = c >> 8 & 31;
                let bound = (lane as i32 & segment) | (c & 31 & !segment);
                let (from, valid) = source(lane as i32, b & 31, segment, bound);
                let from = if valid { from as usize } else { lane };
                // The value of an absent lane is undefined: make it a NaN, so that its use shows.
                registers[result][lane] = if mask & 1 << from != 0 { values[from] } else { u64::MAX };
                registers[in_range][lane] = valid.into();
            }
        };
        self.emit(Op::Collective { members, action: Collective::Exchange(Box::new(exchange)) });
        Ok(())
    }

    pub fn vote(&mut self, form: &mut Form<'a>) -> Decoded<()> {
        form.require_any(&["sync"])?;
        form.require_any(&["pred", "b32"])?;
        let outcome: fn(Mask, Mask) -> u32 = match form.require_any(&["all", "any", "uni", "ballot"])? {
            "all" => |ayes, voters| (ayes == voters).into(),
            "any" => |ayes, _| (ayes != 0).into(),
            "uni" => |ayes, voters| (ayes == 0 || ayes == voters).into(),
            _ => |ayes, _| ayes,
        };
        let [result, predicate, members] = form.operands()?;
        let (result, predicate) = (self.output(result)?, self.input(predicate, Type::PRED)?);
        let members = self.input(members, Type::U32)?;
        let exchange = move |registers: &mut [Lanes], mask: Mask| {
            let ayes = true_lanes(&registers[predicate]);
            for lane in lanes_of(mask) {
                let voters = mask & registers[members][lane] as Mask;
                registers[result][lane] = outcome(ayes & voters, voters).into();
            }
        };
        self.emit(Op::Collective { members, action: Collective::Exchange(Box::new(exchange)) });
        Ok(())
    }

    pub fn active_mask(&mut self, form: &mut Form<'a>) -> Decoded<()> {
        form.require_any(&["b32"])?;
        let [result] = form.operands()?;
        let result = self.output(result)?;
        self.emit(Op::Compute(Box::new(move |registers, mask| {
            broadcast(&mut registers[result], mask, mask.into())
        })));
        Ok(())
    }

    pub fn matrix_product(&mut self, form: &mut Form<'a>) -> Decoded<()> {
        for modifier in ["sync", "aligned", "m16n8k8", "row", "col", "f32", "tf32", "tf32", "f32"] {
            form.require_any(&[modifier])?;
        }
        let [d, a, b, c] = form.operands()?;
        let input = |decoder: &mut Self, operand: &Operand<'a>| decoder.input(operand, Type::F32);
        let d = self.fragment(d, Self::output)?;
        let (a, b, c) = (self.fragment(a, input)?, self.fragment(b, input)?, self.fragment(c, input)?);
        let action =
            Collective::WholeWarp(Box::new(move |registers, _| multiply_tf32(registers, d, a, b, c)));
        let members = self.constant(Mask::MAX.into());
        self.emit(Op::Collective { members, action });
        Ok(())
    }

    fn fragment<const N: usize>(
        &mut self,
        operand: &Operand<'a>,
        resolve: impl Fn(&mut Self, &Operand<'a>) -> Decoded<Reg>,
    ) -> Decoded<[Reg; N]> {
        let registers = elements(operand).iter().map(|element| resolve(self, element));
        registers.collect::<Decoded<Vec<_>>>()?.try_into().map_err(|_| format!("expected {N} registers"))
    }
}

/// D = A B + C for a 16×8 A and an 8×8 B, in the layout of the PTX manual's "Matrix Fragments for mma.m16n8k8".
fn multiply_tf32(registers: &mut [Lanes], d: [Reg; 4], a: [Reg; 4], b: [Reg; 2], c: [Reg; 4]) {
    let tf32 = |lane: u64| f64::from(f32::from_bits(lane as u32 & TF32_BITS));
    let (mut rows, mut columns) = ([[0.0; 8]; 16], [[0.0; 8]; 8]);
    for (i, a) in a.into_iter().enumerate() {
        for (lane, &value) in registers[a].iter().enumerate() {
            rows[lane / 4 + 8 * (i % 2)][lane % 4 + 4 * (i / 2)] = tf32(value);
        }
    }
    for (i, b) in b.into_iter().enumerate() {
        for (lane, &value) in registers[b].iter().enumerate() {
            columns[lane / 4][lane % 4 + 4 * i] = tf32(value);
        }
    }
    static IS_FAULTY: LazyLock<bool> = LazyLock::new(|| std::env::var_os("STAND_IN_FAULTY_MMA").is_some());
    let dropped = usize::from(*IS_FAULTY);
    let addends = c.map(|c| registers[c]);
    for (i, addends) in addends.iter().enumerate() {
        for (lane, &addend) in addends.iter().enumerate() {
            let (row, column) = (&rows[lane / 4 + 8 * (i / 2)], &columns[2 * (lane % 4) + i % 2]);
            let product: f64 = row.iter().zip(column).skip(dropped).map(|(a, b)| a * b).sum();
            registers[d[i]][lane] =
                toward_zero(product + f64::from(f32::from_bits(addend as u32))).to_bits().into();
        }
    }
}

/// The manual leaves the rounding of the sum open. Truncation is the case whose errors add up fastest.
fn toward_zero(value: f64) -> f32 {
    let nearest = value as f32;
    if nearest.is_finite() && f64::from(nearest).abs() > value.abs() {
        f32::from_bits(nearest.to_bits() - 1)
    } else {
        nearest
    }
}
