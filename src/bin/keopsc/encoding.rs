//! The ways in which a file stores a number, and how the library reads each in place.

use bytemuck::{Pod, Zeroable, cast};
use half::f16;
use keopsc::{Element, Float, Integer, Operand};
use ndarray::{ArrayView, IxDyn, Shape};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encoding {
    /// As in NumPy: `f`, `i`, `u` or `b`.
    kind: char,
    size: usize,
    big_endian: bool,
}

const BIG_ENDIAN_HOST: bool = cfg!(target_endian = "big");

impl Encoding {
    pub const F64: Self = Self { kind: 'f', size: 8, big_endian: BIG_ENDIAN_HOST };

    /// `None` if no number is stored so.
    pub fn new(kind: char, size: usize, big_endian: bool) -> Option<Self> {
        Some(Self { kind, size, big_endian }).filter(|encoding| encoding.reader::<f64>().is_some())
    }

    pub fn size(self) -> usize {
        self.size
    }

    pub fn is_float(self) -> bool {
        self.kind == 'f'
    }

    /// `bytes` must fill `shape`.
    pub fn operand<T: Float>(self, bytes: &[u8], shape: Shape<IxDyn>) -> Operand<'_, T> {
        let is_native = self == Self { size: size_of::<T>(), ..Self::F64 };
        match bytemuck::try_cast_slice::<u8, T>(bytes) {
            Ok(values) if is_native => view(values, shape).into(),
            _ => (self.reader().expect("`new` checked it").operand)(bytes, shape),
        }
    }

    /// The same as an integer variable, unless it holds floats.
    pub fn integers<T: Float>(self, bytes: &[u8], shape: Shape<IxDyn>) -> Option<Operand<'_, T>> {
        (!self.is_float()).then(|| (self.reader().expect("`new` checked it").integers)(bytes, shape))
    }

    pub fn values(self, bytes: &[u8]) -> impl Iterator<Item = f64> {
        bytes.chunks_exact(self.size).map(self.reader::<f64>().expect("`new` checked it").value)
    }

    /// A whole number among these that f64 would round.
    pub fn too_long(self, bytes: &[u8]) -> Option<i128> {
        let items = if self.size == 8 && !self.is_float() { bytes.as_chunks().0 } else { &[] };
        items.iter().find_map(|&item| {
            let bits = if self.big_endian { u64::from_be_bytes(item) } else { u64::from_le_bytes(item) };
            if_too_long(if self.kind == 'i' { bits.cast_signed().into() } else { bits.into() })
        })
    }

    fn reader<T: Float>(self) -> Option<Reader<T>> {
        macro_rules! readers {
            ($($kind:literal: $($size:literal)+;)+) => {
                match (self.kind, self.size, self.big_endian) {
                    $($(
                        ($kind, $size, true) if $size > 1 => Some(Reader::of::<Item<$kind, [u8; $size], { $size > 1 }>>()),
                        ($kind, $size, _) => Some(Reader::of::<Item<$kind, [u8; $size], false>>()),
                    )+)+
                    _ => None,
                }
            };
        }
        readers! {
            'f': 2 4 8 16;
            'i': 1 2 4 8;
            'u': 1 2 4 8;
            'b': 1;
        }
    }
}

fn view<E>(items: &[E], shape: Shape<IxDyn>) -> ArrayView<'_, E, IxDyn> {
    ArrayView::from_shape(shape, items).expect("the bytes fill the shape")
}

struct Reader<T> {
    operand: fn(&[u8], Shape<IxDyn>) -> Operand<'_, T>,
    integers: fn(&[u8], Shape<IxDyn>) -> Operand<'_, T>,
    value: fn(&[u8]) -> f64,
}

impl<T: Float> Reader<T> {
    fn of<E: Element + Integer + Pod>() -> Self {
        Self {
            operand: |bytes, shape| Operand::converted(view::<E>(bytemuck::cast_slice(bytes), shape)),
            integers: |bytes, shape| Operand::integers(view::<E>(bytemuck::cast_slice(bytes), shape)),
            value: |bytes| bytemuck::from_bytes::<E>(bytes).value(),
        }
    }
}

/// One stored number, at any address.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
struct Item<const KIND: char, Bytes, const BIG_ENDIAN: bool>(Bytes);

impl<const KIND: char, Bytes: Pod + Sync, const BIG_ENDIAN: bool> Element for Item<KIND, Bytes, BIG_ENDIAN> {
    #[inline(always)]
    fn value(self) -> f64 {
        macro_rules! read {
            ($type:ty) => {
                if BIG_ENDIAN {
                    <$type>::from_be_bytes(cast(self.0))
                } else {
                    <$type>::from_le_bytes(cast(self.0))
                }
            };
        }
        match (KIND, size_of::<Bytes>()) {
            ('f', 2) => read!(f16).value(),
            ('f', 4) => read!(f32).value(),
            ('f', 8) => read!(f64),
            // The file does not say which long double it holds. Like NumPy, take this machine's.
            ('f', _) if cfg!(target_arch = "x86_64") => from_x87(read!(u128)),
            ('f', _) => from_quad(read!(u128)),
            ('i', 1) => read!(i8).value(),
            ('i', 2) => read!(i16).value(),
            ('i', 4) => read!(i32).value(),
            ('i', _) => read!(i64).value(),
            ('u', 1) => read!(u8).value(),
            ('u', 2) => read!(u16).value(),
            ('u', 4) => read!(u32).value(),
            ('u', _) => read!(u64).value(),
            _ => (read!(u8) != 0).value(),
        }
    }
}

impl<const KIND: char, Bytes: Pod + Sync, const BIG_ENDIAN: bool> Integer for Item<KIND, Bytes, BIG_ENDIAN> {
    #[inline(always)]
    fn whole(self) -> i128 {
        if size_of::<Bytes>() != 8 {
            return self.value() as i128;
        }
        let bits =
            if BIG_ENDIAN { u64::from_be_bytes(cast(self.0)) } else { u64::from_le_bytes(cast(self.0)) };
        if KIND == 'i' { bits.cast_signed().into() } else { bits.into() }
    }
}

/// The 80-bit format, padded: sign and exponent, then 64 bits that include the leading one.
fn from_x87(bits: u128) -> f64 {
    from_long_double((bits >> 64) as u16, bits << 65)
}

/// IEEE binary128: sign and exponent, then 112 bits of fraction.
fn from_quad(bits: u128) -> f64 {
    from_long_double((bits >> 112) as u16, bits << 16)
}

/// `fraction` holds the bits after the leading one, from its top bit down.
fn from_long_double(sign_and_exponent: u16, fraction: u128) -> f64 {
    let magnitude = match i32::from(sign_and_exponent & 0x7fff) {
        0x7fff if fraction != 0 => f64::NAN,
        biased => {
            let significand = (1 << 127 | fraction >> 1) as f64 / 2_f64.powi(127);
            // In two steps, so that neither power of two overflows while the product is in range.
            let exponent = (biased - 16383).clamp(-1100, 1100);
            significand * 2_f64.powi(exponent / 2) * 2_f64.powi(exponent - exponent / 2)
        }
    };
    if sign_and_exponent >> 15 == 1 { -magnitude } else { magnitude }
}

/// The number, if f64 would round it.
fn if_too_long(whole: i128) -> Option<i128> {
    (whole as f64 as i128 != whole).then_some(whole)
}

/// The same for the text of a whole number, which was read as this value. A longer one is only a way to write a large number.
pub fn text_too_long(text: &str, value: f64) -> Option<i128> {
    (2f64.powi(53)..=2f64.powi(64)).contains(&value.abs()).then(|| if_too_long(text.trim().parse().ok()?))?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_doubles_round_to_f64() {
        let x87 = |top: u128, significand: u128| from_x87(0xdead << 80 | top << 64 | significand);
        assert_eq!(x87(0xbfff, 0xc << 60), -1.5);
        assert_eq!(x87(0x3ffb, 0xcccc_cccc_cccc_cccd), 0.1);
        assert_eq!(x87(0, 0), 0.0);
        assert_eq!(x87(0x7fff, 1 << 63), f64::INFINITY);
        assert!(x87(0x7fff, 3 << 62).is_nan());
        assert_eq!(from_quad(0x3ffb_9999_9999_9999_9999_9999_9999_999a), 0.1);
        assert_eq!(from_quad(0xc000_4000 << 96), -2.5);
    }
}
