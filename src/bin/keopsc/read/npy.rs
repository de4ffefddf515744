//! Reads NumPy's `.npy` format. No size in a header is trusted before the bytes are there.

use std::io::{ErrorKind, Read, Seek};

use keopsc_runtime::files;
use npyz::{DType, Endianness, NpyHeader, Order, TypeChar, TypeStr};

use super::labels::{self, Labels};
use super::stored::Stored;
use super::unreadable;
use crate::array::{Array, Bytes, Origin, shape_text};
use crate::encoding::Encoding;
use crate::failure::{Failure, Result, bad_input};

pub const MAGIC: &[u8] = b"\x93NUMPY";
/// The most that version 1 allows, and far more than an array of plain numbers needs.
const LONGEST_HEADER: usize = u16::MAX as usize;

/// A file of any type of item.
pub struct Npy {
    kind: TypeStr,
    shape: Vec<usize>,
    fortran: bool,
    bytes: Bytes,
}

impl Npy {
    pub fn into_array(self) -> Result<Array> {
        let Self { kind, shape, fortran, bytes } = self;
        if kind.type_char() == TypeChar::Complex {
            return Err(Failure::input("the array holds complex numbers")
                .fix("formulas take real and imaginary parts side by side: save a.view(a.real.dtype)"));
        }
        let letter = kind.type_char().to_str().chars().next().unwrap_or_default();
        let encoding =
            Encoding::new(letter, kind.size_field() as usize, kind.endianness() == Endianness::Big);
        Ok(Array {
            names: Vec::new(),
            is_chosen: false,
            grid: Vec::new(),
            too_long: None,
            bytes,
            encoding: encoding.ok_or_else(|| not_numbers(&kind))?,
            shape,
            fortran,
            origin: Origin::Npy,
        })
    }

    /// Labels may also be strings, which zeros pad to one width.
    pub fn into_labels(self, points: usize) -> Result<Labels> {
        let unit =
            if self.kind.endianness() == Endianness::Big { u32::from_be_bytes } else { u32::from_le_bytes };
        let is_unicode = match self.kind.type_char() {
            TypeChar::UnicodeStr => true,
            TypeChar::ByteStr => false,
            _ => return Labels::of_numbers(&self.into_array()?, points),
        };
        labels::check_shape(&self.shape, points)?;
        let (bytes, width) = (self.bytes.as_slice(), self.kind.num_bytes().unwrap_or(0));
        let names = (0..points).map(|row| &bytes[row * width..][..width]).map(|item| {
            let letter = |&letter| char::from_u32(unit(letter)).unwrap_or(char::REPLACEMENT_CHARACTER);
            let padded: String = match str::from_utf8(item) {
                _ if is_unicode => item.as_chunks().0.iter().map(letter).collect(),
                Ok(text) => text.into(),
                Err(_) => item.iter().copied().map(char::from).collect(),
            };
            padded.trim_end_matches('\0').to_owned()
        });
        Labels::of_names(names, |row| format!("row {row} (counting from 0)"))
    }
}

fn not_numbers(kind: &TypeStr) -> Failure {
    bad_input!("the array's type '{kind}' is not a number type")
        .fix("save a.astype(float), or for class labels a.astype(str)")
}

pub fn read(stored: &Stored) -> Result<Npy> {
    let mut reader = stored.reader()?;
    let header = read_header(&mut reader)?;
    let start = reader.stream_position().map_err(unreadable)? as usize;
    let DType::Plain(kind) = header.dtype() else { return Err(has_fields()) };
    let item_bytes = kind.num_bytes().ok_or_else(|| not_numbers(&kind))?;
    let shape: Vec<usize> = header.shape().iter().map(|&length| length as usize).collect();
    let needed = shape.iter().product::<usize>().saturating_mul(item_bytes);
    // Some file systems cannot map a file, but a copy of it can be.
    let bytes =
        bytes_from(stored, start).or_else(|_| bytes_from(&Stored::of_stream(stored.reader()?)?, start))?;
    let (found, shown) = (bytes.as_slice().len(), shape_text(&shape));
    if found < needed {
        return Err(damaged(format!(
            "the file is cut short: shape {shown} needs {needed} bytes of data, and there are {found}"
        )));
    } else if found > needed {
        return Err(bad_input!("the file goes on after its array of shape {shown}")
            .fix("save each array to a file of its own"));
    }
    Ok(Npy { kind, shape, fortran: header.order() == Order::Fortran, bytes })
}

fn bytes_from(stored: &Stored, start: usize) -> Result<Bytes> {
    match stored {
        Stored::Memory(bytes) => Ok(Bytes::Read(bytes[start..].into())),
        Stored::File(file) => match files::map(file) {
            Ok(mapped) if start <= mapped.len() => Ok(Bytes::Mapped(mapped, start)),
            Ok(_) => Err(cut_in_header()),
            Err(error) => {
                Err(Failure::job(format!("cannot map the array, or a copy of it in TMPDIR: {error}")))
            }
        },
    }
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

#[cfg(test)]
mod tests {
    use ndarray::{ArrayD, array};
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

    fn piped(bytes: &[u8]) -> Result<Array> {
        read(&Stored::of_stream(bytes)?)?.into_array()
    }

    /// The outcome through a pipe, and from a file.
    fn both_ways(bytes: &[u8]) -> [Result<Array>; 2] {
        let mut file = tempfile::tempfile().unwrap();
        std::io::Write::write_all(&mut file, bytes).unwrap();
        [piped(bytes), read(&Stored::File(file.into())).and_then(Npy::into_array)]
    }

    fn values(bytes: &[u8]) -> ArrayD<f64> {
        let [piped, mapped] = both_ways(bytes).map(Result::unwrap);
        assert!(matches!(mapped.bytes, Bytes::Mapped(..)));
        assert_eq!(piped.to_f64(), mapped.to_f64());
        piped.to_f64()
    }

    fn refusal(bytes: &[u8]) -> String {
        let [piped, mapped] = both_ways(bytes).map(|outcome| outcome.unwrap_err().to_string());
        assert_eq!(piped, mapped);
        piped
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
                assert_eq!(piped(&bytes).unwrap().encoding.is_float(), kind.starts_with('f'));
            }
        }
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
    fn a_long_stream_is_whole_and_not_on_the_heap() {
        let data: Vec<u8> = (0..1_100_000_u64).flat_map(u64::to_be_bytes).collect();
        let array = piped(&file(1, &header(">u8", "False", "(1100000,)"), &data)).unwrap();
        assert!(matches!(array.bytes, Bytes::Mapped(..)) && array.values().eq((0..1_100_000).map(f64::from)));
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
            if let Ok(array) = piped(&bytes) {
                prop_assert_eq!(array.to_f64().len(), 6);
            }
        }
    }
}
