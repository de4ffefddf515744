//! What is compiled, and the hash that names it.

use std::fmt;

use sha2::{Digest, Sha256};

const FORMAT_VERSION: u64 = 1;

/// Everything that a compiler is shown.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    pub source: &'a str,
    pub target: &'a str,
    pub flags: &'a [String],
}

impl Request<'_> {
    pub fn key(&self) -> Key {
        let mut hash = Sha256::new_with_prefix(FORMAT_VERSION.to_le_bytes());
        for field in [self.source, self.target].into_iter().chain(self.flags.iter().map(String::as_str)) {
            hash.update((field.len() as u64).to_le_bytes());
            hash.update(field);
        }
        Key(hash.finalize().into())
    }
}

/// The SHA-256 of a [`Request`]. It prints as 64 hex digits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub(crate) [u8; 32]);

impl Key {
    /// The inverse of `Display`, accepting no other spelling.
    pub(crate) fn from_hex(hex: &str) -> Option<Self> {
        if hex.len() != 64 || !hex.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f')) {
            return None;
        }
        let mut bytes = [0; 32];
        for (place, byte) in bytes.iter_mut().enumerate() {
            *byte = u8::from_str_radix(&hex[2 * place..][..2], 16).ok()?;
        }
        Some(Self(bytes))
    }

    /// A number below `bound` that is uniformly distributed over keys.
    pub(crate) fn draw(self, bound: u64) -> u64 {
        let bits = self.0[..8].iter().fold(0, |bits, byte| bits << 8 | u64::from(*byte));
        bits.checked_rem(bound).unwrap_or(0)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.map(|byte| format!("{byte:02x}")).concat())
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Key({self})")
    }
}
