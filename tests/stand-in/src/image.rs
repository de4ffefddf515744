//! Module images: PTX text, or a cubin that carries its PTX because it was built with `-lineinfo`.

use std::collections::HashMap;

pub const ELF_MAGIC: &[u8] = b"\x7fELF";
pub const ELF_HEADER_BYTES: usize = 64;
const MACHINE_CUDA: usize = 190;
const SECTION_HEADER_BYTES: usize = 64;
const SYMBOL_BYTES: usize = 24;

pub struct Image {
    /// `None` for a cubin without line information.
    pub ptx: Option<String>,
    /// The architecture of a cubin.
    pub arch: Option<u32>,
    /// The registers for each thread that ptxas gave each kernel of a cubin.
    pub registers: HashMap<String, u32>,
}

impl Image {
    /// Returns `None` for anything that is neither a cubin nor PTX.
    pub fn read(bytes: &[u8]) -> Option<Self> {
        if !bytes.starts_with(ELF_MAGIC) {
            let text = str::from_utf8(until_nul(bytes)).ok().filter(|text| text.contains(".version"))?;
            return Some(Self { ptx: Some(text.to_owned()), arch: None, registers: HashMap::new() });
        }
        let sections = sections(bytes.get(..cubin_len(bytes)?)?)?;
        // Version 8 of the ABI moved the architecture to the second byte of the flags.
        let arch = field(bytes, if bytes[8] >= 8 { 49 } else { 48 }, 1)? as u32;
        let ptx =
            sections.get(".nv_debug_ptx_txt").map(|text| String::from_utf8_lossy(text).replace('\0', "\n"));
        Some(Self { ptx, arch: Some(arch), registers: register_counts(&sections)? })
    }
}

/// The length of the cubin that starts with `header`: its two header tables come last.
pub fn cubin_len(header: &[u8]) -> Option<usize> {
    if field(header, 18, 2)? != MACHINE_CUDA {
        return None;
    }
    let table_end = |offset, shape| {
        field(header, offset, 8)?.checked_add(field(header, shape, 2)? * field(header, shape + 2, 2)?)
    };
    Some(table_end(32, 54)?.max(table_end(40, 58)?))
}

fn field(bytes: &[u8], offset: usize, len: usize) -> Option<usize> {
    let bytes = bytes.get(offset..)?.get(..len)?;
    Some(bytes.iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte)))
}

fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or(bytes)
}

fn string(table: &[u8], offset: usize) -> Option<&str> {
    str::from_utf8(until_nul(table.get(offset..)?)).ok()
}

fn sections(elf: &[u8]) -> Option<HashMap<&str, &[u8]>> {
    let table = elf.get(field(elf, 40, 8)?..)?.chunks_exact(SECTION_HEADER_BYTES);
    let headers: Vec<_> = table.take(field(elf, 60, 2)?).collect();
    let contents = |header| elf.get(field(header, 24, 8)?..)?.get(..field(header, 32, 8)?);
    let names = contents(headers.get(field(elf, 62, 2)?)?)?;
    // Sections for shared memory have a size but no contents.
    let named = |&header| Some((string(names, field(header, 0, 4)?)?, contents(header).unwrap_or_default()));
    headers.iter().map(named).collect()
}

/// Reads `.nv.info`, whose records are a format, an attribute, and a value or the length of a payload.
fn register_counts(sections: &HashMap<&str, &[u8]>) -> Option<HashMap<String, u32>> {
    const WITH_PAYLOAD: u8 = 4;
    const REGISTER_COUNT: u8 = 0x2f;
    let mut counts = HashMap::new();
    let mut records = sections.get(".nv.info").copied().unwrap_or_default();
    while let [format, attribute, ..] = *records {
        let payload = if format == WITH_PAYLOAD { field(records, 2, 2)? } else { 0 };
        if attribute == REGISTER_COUNT {
            let name = field(sections.get(".symtab")?, field(records, 4, 4)? * SYMBOL_BYTES, 4)?;
            counts.insert(string(sections.get(".strtab")?, name)?.to_owned(), field(records, 8, 4)? as u32);
        }
        records = records.get(4 + payload..)?;
    }
    Some(counts)
}
