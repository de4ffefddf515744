//! The arithmetic of tensor cores.
//!
//! The PTX manual leaves the rounding open, so this follows published measurements of the hardware (MMA-Sim). Products
//! are exact. They and the addend are aligned to the largest exponent among them, where that of a product is the sum
//! of its factors'. Each is truncated there, and so is their sum.

use std::sync::LazyLock;

use crate::machine::lanes::{Lanes, Reg};

/// The bits of an `f32` that TF32 keeps.
pub const TF32_BITS: u32 = 0xffff_e000;

#[derive(Clone, Copy)]
pub struct TensorCore {
    /// Those that an aligned term keeps.
    fraction_bits: i32,
    /// The products that are added at once.
    block: usize,
    /// The numbers in a register of an operand: one in TF32, or two in bf16.
    packed: usize,
}

#[derive(Clone, Copy, Default)]
struct Term {
    value: f64,
    exponent: i32,
}

impl Term {
    fn of(bits: u32) -> Self {
        let value = f64::from(f32::from_bits(bits));
        // Subnormals have the least exponent, and a zero never sets the alignment.
        Self { value, exponent: if value == 0.0 { -400 } else { (bits >> 23 & 0xff).max(1) as i32 - 127 } }
    }
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

fn toward_zero(value: f64) -> f32 {
    let nearest = value as f32;
    if nearest.is_finite() && f64::from(nearest).abs() > value.abs() {
        f32::from_bits(nearest.to_bits() - 1)
    } else {
        nearest
    }
}

impl TensorCore {
    pub fn of(arch: u32, is_bf16: bool) -> Self {
        let (packed, (fraction_bits, block)) =
            (1 + usize::from(is_bf16), if arch >= 90 { (25, 8) } else { (24, 4) });
        Self { fraction_bits, block: block * packed, packed }
    }

    fn unpack(self, register: u64, terms: &mut [Term]) {
        match (register as u32, self.packed) {
            (bits, 1) => terms[0] = Term::of(bits & TF32_BITS),
            (bits, _) => terms[..2].copy_from_slice(&[Term::of(bits << 16), Term::of(bits & 0xffff_0000)]),
        }
    }

    fn add_block(self, addend: f32, row: &[Term], column: &[Term]) -> f32 {
        let product =
            |(a, b): (&Term, &Term)| Term { value: a.value * b.value, exponent: a.exponent + b.exponent };
        let (addend, products) = (Term::of(addend.to_bits()), row.iter().zip(column).map(product));
        let (plain, largest) = (products.clone())
            .fold((addend.value, addend.exponent), |(sum, most), term| {
                (sum + term.value, most.max(term.exponent))
            });
        if !plain.is_finite() {
            return plain as f32;
        }
        let scale = power_of_two(self.fraction_bits - largest);
        let units =
            products.fold((addend.value * scale) as i64, |sum, term| sum + (term.value * scale) as i64);
        toward_zero(units as f64 / scale)
    }

    /// D = A B + C for a 16×8 A and an 8×8 B, in the layout of the PTX manual's "Matrix Fragments for mma.m16n8k8".
    /// That of m16n8k16 differs only in having two neighbouring k in each register.
    pub fn multiply(self, registers: &mut [Lanes], d: [Reg; 4], a: [Reg; 4], b: [Reg; 2], c: [Reg; 4]) {
        let (mut rows, mut columns) = ([[Term::default(); 16]; 16], [[Term::default(); 16]; 8]);
        for (i, a) in a.into_iter().enumerate() {
            for (lane, &value) in registers[a].iter().enumerate() {
                self.unpack(
                    value,
                    &mut rows[lane / 4 + 8 * (i % 2)][self.packed * (lane % 4 + 4 * (i / 2))..],
                );
            }
        }
        for (i, b) in b.into_iter().enumerate() {
            for (lane, &value) in registers[b].iter().enumerate() {
                self.unpack(value, &mut columns[lane / 4][self.packed * (lane % 4 + 4 * i)..]);
            }
        }
        static IS_FAULTY: LazyLock<bool> =
            LazyLock::new(|| std::env::var_os("STAND_IN_FAULTY_MMA").is_some());
        if *IS_FAULTY {
            rows.iter_mut().for_each(|row| row[0] = Term::of(0));
        }
        let addends = c.map(|c| registers[c]);
        for (i, addends) in addends.iter().enumerate() {
            for (lane, &addend) in addends.iter().enumerate() {
                let (row, column) = (&rows[lane / 4 + 8 * (i / 2)], &columns[2 * (lane % 4) + i % 2]);
                let blocks = row[..8 * self.packed].chunks(self.block).zip(column.chunks(self.block));
                let sum = blocks.fold(f32::from_bits(addend as u32), |sum, (row, column)| {
                    self.add_block(sum, row, column)
                });
                registers[d[i]][lane] = sum.to_bits().into();
            }
        }
    }
}
