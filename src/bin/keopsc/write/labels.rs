//! Class labels, as a column of text or a `.npy` vector.

use std::io::{self, Write};

use super::format::{Format, npy_header_of};
use crate::read::labels::needs_apostrophe;

/// In a `.npy` file they are integers or floats if all of `classes` are, and otherwise strings.
pub fn write<'a>(
    format: Format,
    classes: &[String],
    mut labels: impl ExactSizeIterator<Item = &'a str>,
    out: &mut dyn Write,
) -> io::Result<()> {
    if format == Format::Csv {
        return labels.try_for_each(|label| {
            let guard = if needs_apostrophe(label) { "'" } else { "" };
            match label.contains([',', ';', '\t', '"', '\n', '\r'])
                || label.starts_with('#')
                || label.trim() != label
            {
                true => writeln!(out, "\"{guard}{}\"", label.replace('"', "\"\"")),
                false => writeln!(out, "{guard}{label}"),
            }
        });
    }
    let width = classes.iter().map(|class| class.chars().count()).max().unwrap_or(0).max(1);
    let integer = |label: &str| label.parse::<i64>().ok().map(i64::to_le_bytes);
    let float = |label: &str| label.parse::<f64>().ok().map(f64::to_le_bytes);
    type Encode = fn(&str) -> Option<[u8; 8]>;
    let numeric: [(&str, Encode); 2] = [("'<i8'", integer), ("'<f8'", float)];
    let numeric = numeric.into_iter().find(|(_, encode)| classes.iter().all(|class| encode(class).is_some()));
    let descr = numeric.map_or(format!("'<U{width}'"), |(descr, _)| descr.to_owned());
    out.write_all(&npy_header_of(&descr, &[labels.len()]))?;
    labels.try_for_each(|label| match numeric {
        Some((_, encode)) => out.write_all(&encode(label).unwrap_or_default()),
        None => {
            let mut padded = label.chars().map(u32::from).chain(std::iter::repeat(0)).take(width);
            padded.try_for_each(|letter| out.write_all(&letter.to_le_bytes()))
        }
    })
}
