//! The vertices of a PLY file, in text or binary.

use std::io::{BufRead, BufReader};

use csv::StringRecord;
use encoding_rs_io::DecodeReaderBytesBuilder;
use ply_rs_bw::parser::{Parser, Reader};
use ply_rs_bw::ply::{
    ElementDef, Encoding, Header, Property, PropertyAccess, PropertyAccessResult, PropertyType,
};

use super::{Frame, Names, Place, Row, Visit, coordinates};
use crate::failure::{Failure, Result, bad_input};
use crate::read::stored::Stored;

pub struct Ply {
    stored: Stored,
    header: Header,
    names: Names,
}

/// The scalars of one element.
struct Cells(StringRecord);

impl PropertyAccess for Cells {
    fn new() -> Self {
        Self(StringRecord::new())
    }

    fn set_property(&mut self, _: &str, property: Property) -> PropertyAccessResult {
        self.0.push_field(&match property {
            Property::Char(value) => value.to_string(),
            Property::UChar(value) => value.to_string(),
            Property::Short(value) => value.to_string(),
            Property::UShort(value) => value.to_string(),
            Property::Int(value) => value.to_string(),
            Property::UInt(value) => value.to_string(),
            Property::Float(value) => format!("{:?}", f64::from(value)),
            Property::Double(value) => format!("{value:?}"),
            _ => return PropertyAccessResult::Ignored,
        });
        PropertyAccessResult::Set
    }
}

fn damaged(error: impl std::fmt::Display) -> Failure {
    let reason = error.to_string();
    bad_input!("the PLY file is damaged or cut short: {}", reason.lines().next().unwrap_or_default())
}

/// The header, and a reader of what follows it.
fn read_header(stored: &Stored) -> Result<(Header, Reader<impl BufRead>)> {
    // An editor may have added a byte-order mark. With none, the bytes pass through as they are.
    let decoded = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(stored.reader()?);
    let mut reader = Reader::new(BufReader::new(decoded));
    Ok((Parser::<Cells>::new().read_header(&mut reader).map_err(damaged)?, reader))
}

impl Ply {
    pub fn open(stored: Stored) -> Result<Self> {
        let header = read_header(&stored)?.0;
        let properties =
            header.elements.get("vertex").into_iter().flat_map(|vertex| vertex.properties.values());
        let scalars = properties.filter(|own| matches!(own.data_type, PropertyType::Scalar(_)));
        let names: Names = scalars.map(|own| own.name.clone()).collect();
        if names.is_empty() {
            return Err(Failure::input("the PLY file has no vertices"));
        }
        Ok(Self { stored, header, names })
    }

    fn element(&self, reader: &mut impl BufRead, kind: &ElementDef) -> Result<StringRecord> {
        let (parser, mut line) = (Parser::<Cells>::new(), String::new());
        let cells = match self.header.encoding {
            Encoding::BinaryBigEndian => parser.read_big_endian_element(reader, kind),
            Encoding::BinaryLittleEndian => parser.read_little_endian_element(reader, kind),
            Encoding::Ascii => {
                while line.trim().is_empty() && reader.read_line(&mut line).map_err(damaged)? > 0 {}
                // The text may have more digits than its declared type.
                let words: StringRecord = line.split_whitespace().collect();
                if kind.properties.values().all(|own| matches!(own.data_type, PropertyType::Scalar(_))) {
                    let (found, declared) = (words.len(), kind.properties.len());
                    let fault = || damaged(format!("a {} has {found} of its {declared} values", kind.name));
                    return (found == declared).then_some(words).ok_or_else(fault);
                }
                parser.read_ascii_element(line.trim(), kind)
            }
        };
        cells.map(|cells| cells.0).map_err(damaged)
    }
}

impl Frame for Ply {
    fn names(&self) -> &Names {
        &self.names
    }

    fn usual_columns(&self) -> Vec<usize> {
        coordinates(&self.names)
    }

    fn scan(&self, columns: &[usize], visit: &mut Visit<'_>) -> Result<()> {
        let mut reader = read_header(&self.stored)?.1;
        // An element with no properties takes no bytes, so nothing would bound its count.
        for kind in self.header.elements.values().filter(|kind| !kind.properties.is_empty()) {
            for number in 1..=kind.count as u64 {
                let record = &self.element(reader.get_mut(), kind)?;
                if kind.name == "vertex" {
                    visit(Row { place: Place("vertex", number), record, columns })?;
                }
            }
            if kind.name == "vertex" {
                break;
            }
        }
        Ok(())
    }
}
