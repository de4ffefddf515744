//! Instructions that exchange values between the lanes of a warp.

use super::form::Form;
use super::names::elements;
use super::tensor::TensorCore;
use super::{Decoded, Decoder};
use crate::machine::kernel::{Collective, Op};
use crate::machine::lanes::{Lanes, Mask, Reg, broadcast, lanes_of, true_lanes};
use crate::ptx::{Operand, Type};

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
        let is_bf16 = form.require_any(&["m16n8k8", "m16n8k16"])? == "m16n8k16";
        let operand = if is_bf16 { "bf16" } else { "tf32" };
        for modifier in ["sync", "aligned", "row", "col", "f32", operand, operand, "f32"] {
            form.require_any(&[modifier])?;
        }
        let [d, a, b, c] = form.operands()?;
        let input = |decoder: &mut Self, operand: &Operand<'a>| decoder.input(operand, Type::F32);
        let d = self.fragment(d, Self::output)?;
        let (a, b, c) = (self.fragment(a, input)?, self.fragment(b, input)?, self.fragment(c, input)?);
        let core = TensorCore::of(self.arch, is_bf16);
        let action =
            Collective::WholeWarp(Box::new(move |registers, _| core.multiply(registers, d, a, b, c)));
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
