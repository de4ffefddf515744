//! Decodes text: UTF-8, or UTF-16 with a byte-order mark. Any other byte becomes U+FFFD, which is in no number and no label.

use std::io::Read;

use encoding_rs::UTF_8;
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::stored::Stored;
use super::unreadable;
use crate::failure::Result;

pub fn reader(stored: &Stored) -> Result<impl Read> {
    Ok(DecodeReaderBytesBuilder::new().encoding(Some(UTF_8)).bom_override(true).build(stored.reader()?))
}

pub fn read(stored: &Stored) -> Result<String> {
    let mut text = String::new();
    reader(stored)?.read_to_string(&mut text).map_err(unreadable)?;
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "µm\r\n1.5\r\n-2\r\n";

    #[test]
    fn every_encoding_gives_the_same_text() {
        let read = |bytes: &[u8]| read(&Stored::Memory(bytes.into())).unwrap();
        let marked = format!("\u{feff}{TEXT}");
        let units = || marked.encode_utf16();
        let wide =
            [u16::to_le_bytes, u16::to_be_bytes].map(|bytes| units().flat_map(bytes).collect::<Vec<u8>>());
        for file in [TEXT.as_bytes(), marked.as_bytes(), &wide[0], &wide[1]] {
            assert_eq!(read(file), TEXT, "{file:?}");
        }
        assert_eq!(read(b"\xb5m\n1.5"), "\u{fffd}m\n1.5");
    }

    #[test]
    fn an_endless_binary_stream_is_refused() {
        assert!(Stored::of_stream(std::io::repeat(0)).is_err());
    }
}
