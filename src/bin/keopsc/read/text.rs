//! Turns the bytes of a text file into a string, whatever program saved them.

use std::io::Read;

use super::unreadable;
use crate::failure::{Failure, Result};

/// How much of a file shows whether it is text.
const SAMPLE: u64 = 4096;

/// Formats that people mistake for tables: their first bytes, their name, and the way out.
const OTHER_FORMATS: [(&[u8], &str, &str); 7] = [
    (b"PK\x03\x04", "a zip archive (.npz, .xlsx, .pt)", "save one array with numpy.save, or as CSV"),
    (b"\x1f\x8b", "compressed with gzip", "unpack it, or pass <(zcat FILE)"),
    (b"\xd0\xcf\x11\xe0", "an Excel workbook", "save the sheet as CSV"),
    (b"\x89HDF", "an HDF5 file", "save one array with numpy.save"),
    (b"PAR1\x15", "a Parquet file", "save the table as CSV, or with numpy.save"),
    (b"MATLAB 5.0", "a MATLAB file", "save the matrix with writematrix"),
    (b"MATLAB 7.3", "a MATLAB file", "save the matrix with writematrix"),
];

#[derive(Clone, Copy)]
enum Encoding {
    Bytes,
    Utf16(fn([u8; 2]) -> u16),
    Utf32(fn([u8; 4]) -> u32),
}

/// Reads UTF-8, UTF-16, UTF-32 or Latin-1, and drops the byte-order mark.
pub fn read(mut file: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    // Looking at the start first refuses a large binary file without loading it.
    file.by_ref().take(SAMPLE).read_to_end(&mut bytes).map_err(unreadable)?;
    let encoding = recognise(&bytes)?;
    file.read_to_end(&mut bytes).map_err(unreadable)?;
    let mut text = decode(bytes, encoding).ok_or_else(|| {
        Failure::input("the text is cut short or damaged in the middle of a character")
            .fix("save the file again, as UTF-8")
    })?;
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(text)
}

fn recognise(start: &[u8]) -> Result<Encoding> {
    if let Some((_, name, fix)) = OTHER_FORMATS.iter().find(|(magic, ..)| start.starts_with(magic)) {
        return Err(Failure::input(format!("the file is {name}")).fix(fix));
    }
    // Without a byte-order mark, UTF-16 shows as ASCII with a zero in every other byte.
    let ascii_at = |place: usize| {
        let units = start.as_chunks::<2>().0;
        let ascii = units.iter().filter(|unit| unit[1 - place] == 0 && matches!(unit[place], 9..=126));
        ascii.count() * 4 > units.len() * 3
    };
    match start {
        [0xff, 0xfe, 0, 0, ..] => Ok(Encoding::Utf32(u32::from_le_bytes)),
        [0, 0, 0xfe, 0xff, ..] => Ok(Encoding::Utf32(u32::from_be_bytes)),
        [0xff, 0xfe, ..] => Ok(Encoding::Utf16(u16::from_le_bytes)),
        [0xfe, 0xff, ..] => Ok(Encoding::Utf16(u16::from_be_bytes)),
        _ if ascii_at(0) => Ok(Encoding::Utf16(u16::from_le_bytes)),
        _ if ascii_at(1) => Ok(Encoding::Utf16(u16::from_be_bytes)),
        _ if start.iter().any(|&byte| byte < b'\t') => {
            Err(Failure::input("the file is neither text nor in the .npy format")
                .fix("save the array with numpy.save, or as CSV"))
        }
        _ => Ok(Encoding::Bytes),
    }
}

fn decode(bytes: Vec<u8>, encoding: Encoding) -> Option<String> {
    match encoding {
        // The legacy code pages agree on ASCII, so the choice of Latin-1 can change no number.
        Encoding::Bytes => Some(String::from_utf8(bytes).unwrap_or_else(|error| {
            let bytes = error.as_bytes();
            bytes
                .strip_prefix("\u{feff}".as_bytes())
                .unwrap_or(bytes)
                .iter()
                .map(|&b| char::from(b))
                .collect()
        })),
        Encoding::Utf16(unit) => {
            let (units, []) = bytes.as_chunks() else { return None };
            char::decode_utf16(units.iter().copied().map(unit)).map(|c| c.ok()).collect()
        }
        Encoding::Utf32(unit) => {
            let (units, []) = bytes.as_chunks() else { return None };
            units.iter().copied().map(unit).map(char::from_u32).collect()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "µm\r\n1.5\r\n-2\r\n";

    #[test]
    fn every_encoding_gives_the_same_text() {
        let marked = format!("\u{feff}{TEXT}");
        let mut files: Vec<Vec<u8>> = vec![TEXT.chars().map(|c| c as u8).collect()];
        for text in [TEXT, &marked] {
            files.push(text.into());
            files.push(text.encode_utf16().flat_map(u16::to_le_bytes).collect());
            files.push(text.encode_utf16().flat_map(u16::to_be_bytes).collect());
        }
        files.push(marked.chars().flat_map(|c| u32::from(c).to_le_bytes()).collect());
        files.push(marked.chars().flat_map(|c| u32::from(c).to_be_bytes()).collect());
        for file in files {
            assert_eq!(read(file.as_slice()).unwrap(), TEXT, "{file:?}");
        }
    }

    #[test]
    fn other_formats_are_named() {
        let message = |bytes: &[u8]| read(bytes).unwrap_err().to_string();
        assert!(message(b"PK\x03\x04 and more").contains(".npz"));
        assert!(message(b"\x1f\x8b\x08").contains("gzip"));
        assert!(message(&1.5_f64.to_le_bytes()).contains("neither text nor"));
        assert!(message(b"\xff\xfe1\x002").contains("cut short"));
    }

    #[test]
    fn an_endless_binary_stream_is_refused() {
        assert!(read(std::io::repeat(0)).is_err());
    }
}
