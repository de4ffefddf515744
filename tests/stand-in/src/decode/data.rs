//! Moves, loads, stores and atomics. None of the first three changes a bit of a value.

use super::form::Form;
use super::names::elements;
use super::rounding::Float;
use super::{Decoded, Decoder};
use crate::machine::kernel::{Access, Op, SHARED_TAG, Update};
use crate::machine::lanes::Integer;
use crate::ptx::{Class, Operand, Space, Type};

/// Hints about caches and ordering, which cannot change what a sequential machine computes.
const HINTS: &[&str] = &[
    "nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "weak", "volatile", "relaxed", "acquire", "release",
    "acq_rel", "cta", "gpu", "sys",
];

impl<'a> Decoder<'a> {
    pub fn move_value(&mut self, form: &mut Form<'a>) -> Decoded<()> {
        let ty = form.take_type()?;
        let part_bits = |parts: &[Operand]| match parts.len() {
            2 | 4 if ty.bits >= 16 => Ok(ty.bits / parts.len() as u32),
            _ => Err("expected two or four parts"),
        };
        match form.operands()? {
            [Operand::List(parts), whole] => {
                let (bits, whole) = (part_bits(parts)?, self.input(whole, ty)?);
                for (i, part) in (0..).zip(parts) {
                    let part = self.output(part)?;
                    self.compute(part, [whole; 3], move |whole, _, _| whole >> (i * bits));
                }
            }
            [whole, Operand::List(parts)] => {
                let (bits, whole) = (part_bits(parts)?, self.output(whole)?);
                let mut low = self.input(&parts[0], Type::U32)?;
                for (i, part) in (1..).zip(&parts[1..]) {
                    let (part, shift) = (self.input(part, Type::U32)?, i * bits);
                    self.compute(whole, [low, part, part], move |low, part, _| {
                        low & !(u64::MAX << shift) | part << shift
                    });
                    low = whole;
                }
            }
            _ => self.map(form, ty, 1, |value, _, _| value)?,
        }
        Ok(())
    }

    pub fn select(&mut self, form: &mut Form<'a>) -> Decoded<()> {
        let ty = form.take_type()?;
        self.map(form, ty, 3, |a, b, predicate| if predicate & 1 != 0 { a } else { b })
    }

    /// Only shared addresses differ from their generic form.
    pub fn convert_address(&mut self, form: &mut Form<'a>) -> Decoded<()> {
        form.require_any(&["u64"])?;
        let space = form.take_with(Space::named).ok_or("`cvta` has no known state space")?;
        let (keep, tag) = match (space, form.take("to")) {
            (Space::Shared, true) => (u32::MAX.into(), 0),
            (Space::Shared, false) => (u32::MAX.into(), SHARED_TAG),
            _ => (u64::MAX, 0),
        };
        self.map(form, Type::U64, 1, move |address, _, _| address & keep | tag)
    }

    fn access(
        &mut self,
        form: &mut Form<'a>,
        address: &Operand<'a>,
        ty: Type,
        count: usize,
    ) -> Decoded<Access> {
        while form.take_any(HINTS).is_some() {}
        let Operand::Address(base, offset) = address else { return Err("expected an address".into()) };
        let (space, bytes) = (form.take_with(Space::named), ty.bytes() * count);
        if space.is_none_or(|space| space == Space::Shared) {
            self.kernel.narrowest_shared_access = self.kernel.narrowest_shared_access.min(bytes);
        }
        Ok(Access {
            space,
            base: self.input(base, Type::U64)?,
            offset: *offset,
            element_bytes: ty.bytes(),
            bytes,
        })
    }

    pub fn load_or_store(&mut self, form: &mut Form<'a>) -> Decoded<()> {
        let ty = form.take_type()?;
        let [first, second] = form.operands()?;
        let (address, values) =
            if form.name == "st" { (first, elements(second)) } else { (second, elements(first)) };
        let count =
            form.take_with(|name| [("v2", 2), ("v4", 4), ("v8", 8)].into_iter().find(|v| v.0 == name));
        if values.len() != count.map_or(1, |(_, count)| count) {
            return Err("the number of registers does not match the vector".into());
        }
        let access = self.access(form, address, ty, values.len())?;
        let op = if form.name == "st" {
            Op::Store {
                access,
                values: values.iter().map(|value| self.input(value, ty)).collect::<Decoded<_>>()?,
            }
        } else {
            let results = values.iter().map(|result| self.output(result)).collect::<Decoded<_>>()?;
            Op::Load { access, results, element: Integer::of(ty) }
        };
        self.emit(op);
        Ok(())
    }

    pub fn copy_async(&mut self, form: &mut Form<'a>) -> Decoded<()> {
        form.require_any(&["async"])?;
        if form.take("wait_all") {
            self.emit(Op::WaitForCopies);
            return Ok(());
        }
        let [target, source, bytes] = form.operands()?;
        if bytes.literal(Type::U32) != Some(16) {
            return Err("expected a copy of 16 bytes".into());
        }
        // Each takes the next state space of the instruction.
        let [target, source] =
            [self.access(form, target, Type::U32, 4)?, self.access(form, source, Type::U32, 4)?];
        self.emit(Op::CopyAsync { target, source });
        Ok(())
    }

    pub fn atomic(&mut self, form: &mut Form<'a>) -> Decoded<()> {
        let ty = form.take_type()?;
        let (result, operands) = match form.operands {
            [result, operands @ ..] if form.name == "atom" => (self.output(result)?, operands),
            operands => (self.named_output("_")?, operands),
        };
        let ([address, a @ b] | [address, a, b]) = operands else {
            return Err("expected an address and one or two values".into());
        };
        let update = atomic_update(form, ty)?;
        let (access, inputs) = (self.access(form, address, ty, 1)?, [self.input(a, ty)?, self.input(b, ty)?]);
        self.emit(Op::Atomic { access, result, inputs, update });
        Ok(())
    }
}

fn atomic_update(form: &mut Form, ty: Type) -> Decoded<Update> {
    if ty.class == Class::Float {
        form.require_any(&["add"])?;
        return Ok(if ty == Type::F32 {
            Box::new(|old, a, _| (f32::from_lane(old).flush() + f32::from_lane(a).flush()).flush().to_lane())
        } else {
            Box::new(|old, a, _| (f64::from_lane(old) + f64::from_lane(a)).to_lane())
        });
    }
    let int = Integer::of(ty);
    Ok(match form.require_any(&["add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas"])? {
        "add" => Box::new(|old, a, _| old.wrapping_add(a)),
        "min" => Box::new(move |old, a, _| if int.rank(a) < int.rank(old) { a } else { old }),
        "max" => Box::new(move |old, a, _| if int.rank(a) > int.rank(old) { a } else { old }),
        "and" => Box::new(|old, a, _| old & a),
        "or" => Box::new(|old, a, _| old | a),
        "xor" => Box::new(|old, a, _| old ^ a),
        "inc" => Box::new(move |old, a, _| if old >= a & int.mask { 0 } else { old + 1 }),
        "dec" => Box::new(move |old, a, _| if old == 0 || old > a & int.mask { a } else { old - 1 }),
        "exch" => Box::new(|_, a, _| a),
        _ => Box::new(move |old, expected, new| if old == expected & int.mask { new } else { old }),
    })
}
