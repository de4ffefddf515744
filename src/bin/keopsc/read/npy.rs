//! Reads NumPy's `.npy` format. No size in a header is trusted before the bytes are there.

use std::io::{ErrorKind, Read};

use half::f16;
use ndarray::{ArrayD, IxDyn, ShapeBuilder};
use npyz::{DType, Endianness, NpyHeader, Order, TypeChar};

use super::unreadable;
use crate::array::{Array, Origin, Values, shape_text};
use crate::failure::{Failure, Result};

pub const MAGIC: &[u8] = b"\x93NUMPY";
/// The most that version 1 allows, and far more than an array of plain numbers needs.
const LONGEST_HEADER: usize = u16::MAX as usize;
const CHUNK_BYTES: usize = 1 << 18;

/// Reads a whole file, magic included. `size` is its length, where that is known.
pub fn read(mut file: impl Read, size: Option<u64>) -> Result<Array> {
    let header = read_header(&mut file)?;
    let DType::Plain(kind) = header.dtype() else { return Err(has_fields()) };
    let body = Body {
        file,
        size,
        shape: header.shape().iter().map(|&length| length as usize).collect(),
        fortran: header.order() == Order::Fortran,
        big_endian: kind.endianness() == Endianness::Big,
    };
    let values = match (kind.type_char(), kind.size_field()) {
        (TypeChar::Float, 2) => Values::F32(body.read(|bytes| f16::from_le_bytes(bytes).to_f32())?),
        (TypeChar::Float, 4) => Values::F32(body.read(f32::from_le_bytes)?),
        (TypeChar::Float, 8) => Values::F64(body.read(f64::from_le_bytes)?),
        // The file does not say which long double it holds. Like NumPy, take this machine's.
        (TypeChar::Float, 16) if cfg!(target_arch = "x86_64") => Values::F64(body.read(from_x87)?),
        (TypeChar::Float, 16) => Values::F64(body.read(from_quad)?),
        (TypeChar::Bool, 1) => Values::F32(body.read(|[byte]| f32::from(byte != 0))?),
        (TypeChar::Int, 1) => Values::F32(body.read(|bytes| i8::from_le_bytes(bytes).into())?),
        (TypeChar::Int, 2) => Values::F32(body.read(|bytes| i16::from_le_bytes(bytes).into())?),
        (TypeChar::Int, 4) => Values::F64(body.read(|bytes| i32::from_le_bytes(bytes).into())?),
        (TypeChar::Int, 8) => Values::F64(body.read(|bytes| i64::from_le_bytes(bytes) as f64)?),
        (TypeChar::Uint, 1) => Values::F32(body.read(|bytes| u8::from_le_bytes(bytes).into())?),
        (TypeChar::Uint, 2) => Values::F32(body.read(|bytes| u16::from_le_bytes(bytes).into())?),
        (TypeChar::Uint, 4) => Values::F64(body.read(|bytes| u32::from_le_bytes(bytes).into())?),
        (TypeChar::Uint, 8) => Values::F64(body.read(|bytes| u64::from_le_bytes(bytes) as f64)?),
        (TypeChar::Complex, _) => {
            return Err(Failure::input("the array holds complex numbers")
                .fix("formulas take real and imaginary parts side by side: save a.view(a.real.dtype)"));
        }
        _ => {
            return Err(Failure::input(format!("the array's type '{kind}' is not a number type"))
                .fix("save a.astype(float)"));
        }
    };
    let origin = if kind.type_char() == TypeChar::Float { Origin::FloatNpy } else { Origin::IntegerNpy };
    Ok(Array { values, origin })
}

pub fn cut_in_header() -> Failure {
    damaged("the file ends inside its .npy header")
}

fn damaged(message: impl std::fmt::Display) -> Failure {
    Failure::input(message).fix("copy the file again, or save it again with numpy.save")
}

fn has_fields() -> Failure {
    Failure::input("the array has named fields")
        .fix("save numpy.lib.recfunctions.structured_to_unstructured(a)")
}

/// `npyz` allocates, recurses and multiplies as the header tells it to, so the text is vetted first.
fn read_header(file: &mut impl Read) -> Result<NpyHeader> {
    let mut take = |count: usize| {
        let mut bytes = vec![0; count];
        match file.read_exact(&mut bytes) {
            Ok(()) => Ok(bytes),
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => Err(cut_in_header()),
            Err(error) => Err(unreadable(error)),
        }
    };
    let mut bytes = take(MAGIC.len() + 2)?;
    let length = match (bytes[6], bytes[7]) {
        (1, 0) => take(2)?,
        (2 | 3, 0) => take(4)?,
        (major, minor) => return Err(damaged(format!("the .npy version {major}.{minor} is unknown"))),
    };
    bytes.extend(&length);
    let length = length.iter().rfold(0, |sum, &byte| sum << 8 | usize::from(byte));
    if length > LONGEST_HEADER {
        return Err(damaged(format!("the .npy header claims to be {length} bytes long")));
    }
    let mut text = take(length)?;
    if text.windows(2).any(|pair| pair == b"[(") {
        return Err(has_fields());
    }
    if text.iter().filter(|byte| b"([{".contains(byte)).count() > 4 {
        return Err(damaged("the .npy header is malformed"));
    }
    // Python 2 wrote the shape as (3L, 2L).
    for at in 1..text.len() {
        if text[at] == b'L' && text[at - 1].is_ascii_digit() {
            text[at] = b' ';
        }
    }
    check_byte_count(&text)?;
    bytes.extend(text);
    NpyHeader::from_reader(bytes.as_slice()).map_err(|error| {
        let reason = error.to_string();
        let reason = reason.split(": ").next().unwrap_or_default();
        damaged(format!("the .npy header is malformed ({reason})"))
    })
}

/// The numbers in a header are the size of an item and the lengths, so their product is the size of the data.
fn check_byte_count(header: &[u8]) -> Result<()> {
    let header = String::from_utf8_lossy(header);
    let words = header.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let mut numbers = words
        .map(|word| word.trim_start_matches(|c: char| !c.is_ascii_digit()))
        .filter(|number| !number.is_empty());
    let bytes = numbers.try_fold(1_isize, |bytes, n| bytes.checked_mul(n.parse::<isize>().ok()?.max(1)));
    bytes.map(drop).ok_or_else(|| damaged("the .npy header claims an impossible size"))
}

struct Body<R> {
    file: R,
    size: Option<u64>,
    shape: Vec<usize>,
    fortran: bool,
    big_endian: bool,
}

impl<R: Read> Body<R> {
    /// Reads items of `N` bytes, each of which `decode` sees in little-endian order.
    fn read<T, const N: usize>(mut self, decode: impl Fn([u8; N]) -> T) -> Result<ArrayD<T>> {
        let shape = shape_text(&self.shape);
        let needed = self.shape.iter().product::<usize>() * N;
        let too_large = |_| Failure::job(format!("there is not enough memory for an array of shape {shape}"));
        let mut items = Vec::new();
        if self.size.is_some_and(|size| size >= needed as u64) {
            items.try_reserve_exact(needed / N).map_err(too_large)?;
        }
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        while items.len() * N < needed {
            let done = items.len() * N;
            let wanted = CHUNK_BYTES.min(needed - done);
            chunk.clear();
            self.file.by_ref().take(wanted as u64).read_to_end(&mut chunk).map_err(unreadable)?;
            if chunk.len() < wanted {
                let found = done + chunk.len();
                return Err(damaged(format!(
                    "the file is cut short: shape {shape} needs {needed} bytes of data, and there are {found}"
                )));
            }
            let (raw, _) = chunk.as_chunks_mut::<N>();
            if self.big_endian {
                raw.iter_mut().for_each(|item| item.reverse());
            }
            items.try_reserve(raw.len()).map_err(too_large)?;
            items.extend(raw.iter().map(|&item| decode(item)));
        }
        if self.file.take(1).read_to_end(&mut chunk).map_err(unreadable)? > 0 {
            return Err(Failure::input(format!("the file goes on after its array of shape {shape}"))
                .fix("save each array to a file of its own"));
        }
        ArrayD::from_shape_vec(IxDyn(&self.shape).set_f(self.fortran), items).map_err(damaged)
    }
}

/// The 80-bit format, padded: sign and exponent, then 64 bits that include the leading one.
fn from_x87(bytes: [u8; 16]) -> f64 {
    let bits = u128::from_le_bytes(bytes);
    from_long_double((bits >> 64) as u16, bits << 65)
}

/// IEEE binary128: sign and exponent, then 112 bits of fraction.
fn from_quad(bytes: [u8; 16]) -> f64 {
    let bits = u128::from_le_bytes(bytes);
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

#[cfg(test)]
mod tests {
    use ndarray::array;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn file(version: u8, header: &str, data: &[u8]) -> Vec<u8> {
        let length = (header.len() as u32 + 1).to_le_bytes();
        let length = &length[..if version == 1 { 2 } else { 4 }];
        [MAGIC, &[version, 0], length, header.as_bytes(), b"\n", data].concat()
    }

    fn header(descr: &str, order: &str, shape: &str) -> String {
        format!("{{'descr': '{descr}', 'fortran_order': {order}, 'shape': {shape}, }}")
    }

    fn values(bytes: &[u8]) -> ArrayD<f64> {
        let piped = read(bytes, None).unwrap();
        assert_eq!(piped, read(bytes, Some(bytes.len() as u64)).unwrap());
        piped.to_f64()
    }

    fn refusal(bytes: &[u8]) -> String {
        read(bytes, Some(bytes.len() as u64)).unwrap_err().to_string()
    }

    #[test]
    fn every_type_is_read_in_both_byte_orders_and_every_version() {
        let cases: [(&str, &[u8], f64); 12] = [
            ("b1", &[1], 1.0),
            ("i1", &(-3_i8).to_le_bytes(), -3.0),
            ("i2", &(-300_i16).to_le_bytes(), -300.0),
            ("i4", &(-16_777_217_i32).to_le_bytes(), -16_777_217.0),
            ("i8", &(-1_i64 << 40).to_le_bytes(), -(2_f64.powi(40))),
            ("u1", &[200], 200.0),
            ("u2", &60_000_u16.to_le_bytes(), 60_000.0),
            ("u4", &u32::MAX.to_le_bytes(), 4_294_967_295.0),
            ("u8", &(1_u64 << 63).to_le_bytes(), 2_f64.powi(63)),
            ("f2", &0xbe00_u16.to_le_bytes(), -1.5),
            ("f4", &0.1_f32.to_le_bytes(), 0.1_f32.into()),
            ("f8", &0.1_f64.to_le_bytes(), 0.1),
        ];
        for (kind, little, expected) in cases {
            let big: Vec<u8> = little.iter().rev().copied().collect();
            for (version, order, data) in [(1, '<', little), (2, '>', &big), (3, '<', little)] {
                let bytes = file(version, &header(&format!("{order}{kind}"), "False", "(1,)"), data);
                assert_eq!(values(&bytes), array![expected].into_dyn(), "{order}{kind}");
                let origin = read(bytes.as_slice(), None).unwrap().origin;
                assert_eq!(origin == Origin::FloatNpy, kind.starts_with('f'));
            }
        }
    }

    #[test]
    fn long_doubles_round_to_f64() {
        let x87 =
            |top: u128, significand: u128| from_x87((0xdead << 80 | top << 64 | significand).to_le_bytes());
        assert_eq!(x87(0xbfff, 0xc << 60), -1.5);
        assert_eq!(x87(0x3ffb, 0xcccc_cccc_cccc_cccd), 0.1);
        assert_eq!(x87(0, 0), 0.0);
        assert_eq!(x87(0x7fff, 1 << 63), f64::INFINITY);
        assert!(x87(0x7fff, 3 << 62).is_nan());
        assert_eq!(from_quad(0x3ffb_9999_9999_9999_9999_9999_9999_999a_u128.to_le_bytes()), 0.1);
        assert_eq!(from_quad((0xc000_4000_u128 << 96).to_le_bytes()), -2.5);
    }

    #[test]
    fn shapes_and_memory_orders() {
        let read = |order, shape, data: &[u8]| values(&file(1, &header("|u1", order, shape), data));
        let matrix = array![[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]].into_dyn();
        assert_eq!(read("False", "(2, 3)", &[1, 2, 3, 4, 5, 6]), matrix);
        assert_eq!(read("True", "(2, 3)", &[1, 4, 2, 5, 3, 6]), matrix);
        assert_eq!(read("False", "(2L, 3L)", &[1, 2, 3, 4, 5, 6]), matrix);
        assert_eq!(read("False", "()", &[7]), ndarray::arr0(7.0).into_dyn());
        assert_eq!(read("False", "(0, 3)", &[]).shape(), [0, 3]);
    }

    #[test]
    fn an_array_longer_than_a_chunk_is_whole() {
        let data: Vec<u8> = (0..100_000_u32).flat_map(u32::to_be_bytes).collect();
        let read = values(&file(1, &header(">u4", "False", "(100000,)"), &data));
        assert!(read.iter().copied().eq((0..100_000).map(f64::from)));
    }

    #[test]
    fn a_file_cut_anywhere_is_refused() {
        let bytes = file(2, &header("<f8", "False", "(2,)"), &[0; 16]);
        for length in 0..bytes.len() {
            let message = refusal(&bytes[..length]);
            assert!(message.contains("ends inside") || message.contains("cut short"), "{message}");
        }
    }

    #[test]
    fn lying_headers_are_refused() {
        let shaped = |shape: &str| refusal(&file(1, &header("<f8", "False", shape), &[0; 16]));
        assert!(
            shaped("(100000000000000, 3)").contains("needs 2400000000000000 bytes of data, and there are 16")
        );
        assert!(shaped("(4294967296, 4294967296)").contains("impossible size"));
        assert!(shaped("(0, 0xffffffffffff, 0xffffffffffff)").contains("impossible size"));
        assert!(shaped("(1,)").contains("goes on after"));
        assert!(shaped("(-2,)").contains("negative"));
        assert!(shaped(&"(".repeat(30_000)).contains("malformed"));
        assert!(refusal(b"\x93NUMPY\x02\x00\xff\xff\xff\xff{").contains("4294967295 bytes long"));
        assert!(refusal(b"\x93NUMPY\x04\x00\x00\x00").contains("version 4.0"));
    }

    #[test]
    fn other_contents_are_named() {
        let typed = |descr| refusal(&file(1, &header(descr, "False", "(1,)"), &[0; 16]));
        assert!(typed("<c16").contains("complex"));
        assert!(typed("<U4").contains("not a number type"));
        assert!(typed("|O").contains("not a number type"));
        let fields = "{'descr': [('x', '<f8')], 'fortran_order': False, 'shape': (1,)}";
        assert!(refusal(&file(1, fields, &[0; 8])).contains("named fields"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn a_damaged_header_never_gives_more_than_the_file_holds(at in 6..70_usize, byte: u8) {
            let mut bytes = file(1, &header("<f8", "False", "(2, 3)"), &[0; 48]);
            bytes[at] = byte;
            if let Ok(array) = read(bytes.as_slice(), None) {
                prop_assert_eq!(array.to_f64().len(), 6);
            }
        }
    }
}
