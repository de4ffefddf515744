//! The bytes of one entry, as the crate's documentation lays them out.

use std::io::{self, Read};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::{Key, Request};

const MAGIC: [u8; 8] = *b"KEOPSC01";
const HEADER_BYTES: u64 = 8 + 8 + 8 + 32;

/// Where an entry came from. None of this is part of its key.
#[derive(Clone, Copy, Debug)]
pub struct Origin<'a> {
    /// The compiler and its version.
    pub compiler: &'a str,
    /// A description for listings.
    pub label: &'a str,
    /// Whether the entry was compiled ahead of time, and so must never be evicted.
    pub pinned: bool,
}

pub(crate) struct Entry {
    pub(crate) target: String,
    pub(crate) compiler: String,
    pub(crate) label: String,
    pub(crate) payload: Vec<u8>,
}

/// The magic and the two lengths.
type Preamble = [[u8; 8]; 3];

pub(crate) fn encode(key: Key, request: &Request, payload: &[u8], origin: &Origin) -> Vec<u8> {
    let manifest = json!({
        "target": request.target,
        "flags": request.flags,
        "compiler": origin.compiler,
        "label": origin.label,
    });
    let manifest = manifest.to_string().into_bytes();
    let preamble = [MAGIC, (manifest.len() as u64).to_le_bytes(), (payload.len() as u64).to_le_bytes()];
    [preamble.as_flattened(), &checksum(key, &preamble, &manifest, payload), &manifest, payload].concat()
}

/// Reads a file of `size` bytes. `None` means that it is not a sound entry for `key`.
pub(crate) fn decode(key: Key, mut file: impl Read, size: u64) -> io::Result<Option<Entry>> {
    let Some(body_bytes) = size.checked_sub(HEADER_BYTES) else { return Ok(None) };
    let (mut preamble, mut expected) = (Preamble::default(), [0; 32]);
    file.read_exact(preamble.as_flattened_mut())?;
    file.read_exact(&mut expected)?;
    let [_, manifest_bytes, payload_bytes] = preamble.map(u64::from_le_bytes);
    // Checked before reading on, so that neither a bad length nor a huge stray file costs memory.
    if preamble[0] != MAGIC || manifest_bytes.checked_add(payload_bytes) != Some(body_bytes) {
        return Ok(None);
    }
    let (mut manifest, mut payload) = (Vec::new(), Vec::new());
    file.by_ref().take(manifest_bytes).read_to_end(&mut manifest)?;
    file.take(payload_bytes).read_to_end(&mut payload)?;
    let sound = checksum(key, &preamble, &manifest, &payload) == expected;
    Ok(if sound { assemble(&manifest, payload) } else { None })
}

fn assemble(manifest: &[u8], payload: Vec<u8>) -> Option<Entry> {
    let manifest: Value = serde_json::from_slice(manifest).ok()?;
    let field = |name| manifest.get(name)?.as_str().map(str::to_owned);
    Some(Entry { target: field("target")?, compiler: field("compiler")?, label: field("label")?, payload })
}

/// Covers the key too, so that an entry under another's name counts as damaged.
fn checksum(key: Key, preamble: &Preamble, manifest: &[u8], payload: &[u8]) -> [u8; 32] {
    let parts = [&key.0, preamble.as_flattened(), manifest, payload];
    parts.into_iter().fold(Sha256::new(), Digest::chain_update).finalize().into()
}
