//! Registers as 32 lanes, and the loop that applies an operation to them.

use crate::ptx::{Class, Type};

pub const WARP: usize = 32;

/// One register of a warp. The bits above the width of a value are arbitrary, so readers mask them.
pub type Lanes = [u64; WARP];
/// An index into a warp's registers.
pub type Reg = usize;
/// A set of lanes.
pub type Mask = u32;
/// An operation on the registers of the given lanes.
pub type Compute = Box<dyn Fn(&mut [Lanes], Mask) + Send + Sync>;

/// The members of a mask, lowest first.
#[inline]
pub fn lanes_of(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize % WARP);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// The lanes in which a predicate is true.
#[inline]
pub fn true_lanes(predicate: &Lanes) -> Mask {
    predicate.iter().enumerate().fold(0, |mask, (lane, value)| mask | (*value as Mask & 1) << lane)
}

#[inline]
pub fn broadcast(register: &mut Lanes, mask: Mask, value: u64) {
    if mask == Mask::MAX {
        *register = [value; WARP];
    } else {
        lanes_of(mask).for_each(|lane| register[lane] = value);
    }
}

/// Builds `result = f(inputs)` for each lane, with the host's vector instructions where it has them.
pub fn lanewise(
    result: Reg,
    inputs: [Reg; 3],
    f: impl Fn(u64, u64, u64) -> u64 + Send + Sync + 'static,
) -> Compute {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("popcnt")
    {
        // SAFETY: the processor has these features.
        return Box::new(move |registers, mask| unsafe { apply_avx2(registers, mask, result, inputs, &f) });
    }
    Box::new(move |registers, mask| apply(registers, mask, result, inputs, &f))
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma,popcnt")]
fn apply_avx2(
    registers: &mut [Lanes],
    mask: Mask,
    result: Reg,
    inputs: [Reg; 3],
    f: &impl Fn(u64, u64, u64) -> u64,
) {
    apply(registers, mask, result, inputs, f);
}

#[inline(always)]
fn apply(
    registers: &mut [Lanes],
    mask: Mask,
    result: Reg,
    [a, b, c]: [Reg; 3],
    f: &impl Fn(u64, u64, u64) -> u64,
) {
    // Computing every lane is faster than skipping some, unless nearly all are idle.
    if mask.count_ones() <= 4 {
        for lane in lanes_of(mask) {
            registers[result][lane] = f(registers[a][lane], registers[b][lane], registers[c][lane]);
        }
        return;
    }
    let (a, b, c) = (&registers[a], &registers[b], &registers[c]);
    let mut values = [0; WARP];
    for lane in 0..WARP {
        values[lane] = f(a[lane], b[lane], c[lane]);
    }
    let result = &mut registers[result];
    if mask == Mask::MAX {
        *result = values;
    } else {
        for (lane, (old, new)) in result.iter_mut().zip(values).enumerate() {
            *old = if u64::from(mask) & 1 << lane != 0 { new } else { *old };
        }
    }
}

/// Reads lanes as integers of one type, without branches.
#[derive(Clone, Copy)]
pub struct Integer {
    pub mask: u64,
    /// The sign bit, or zero for an unsigned type.
    pub sign: u64,
}

impl Integer {
    pub fn of(ty: Type) -> Self {
        Self { mask: u64::MAX >> (64 - ty.bits), sign: u64::from(ty.class == Class::Signed) << (ty.bits - 1) }
    }

    /// A number whose unsigned order is the order of the type.
    #[inline]
    pub fn rank(self, lane: u64) -> u64 {
        (lane & self.mask) ^ self.sign
    }

    /// The value, extended to 64 bits.
    #[inline]
    pub fn extend(self, lane: u64) -> u64 {
        self.rank(lane).wrapping_sub(self.sign)
    }

    #[inline]
    pub fn value(self, lane: u64) -> i128 {
        i128::from(self.rank(lane)) - i128::from(self.sign)
    }
}
