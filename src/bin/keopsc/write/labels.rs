//! Class labels, as a column of text or a `.npy` vector.

use std::borrow::Cow;
use std::io::{self, Write};

use super::format::{Format, npy_header_of};
use crate::read::labels::needs_apostrophe;

/// Text as a cell of CSV, which stays text in a spreadsheet.
pub fn cell(text: &str) -> Cow<'_, str> {
    let guard = if needs_apostrophe(text) { "'" } else { "" };
    if text.contains([',', ';', '\t', '"', '\n', '\r']) || text.starts_with('#') || text.trim() != text {
        format!("\"{guard}{}\"", text.replace('"', "\"\"")).into()
    } else if guard.is_empty() {
        text.into()
    } else {
        format!("{guard}{text}").into()
    }
}

/// In a `.npy` file they are integers or floats if all of `classes` are, and otherwise strings.
pub fn write<'a>(
    format: Format,
    classes: &[String],
    mut labels: impl ExactSizeIterator<Item = &'a str>,
    out: &mut dyn Write,
) -> io::Result<()> {
    match format {
        Format::Csv(_) => return labels.try_for_each(|label| writeln!(out, "{}", cell(label))),
        Format::Png(grid) => {
            let place = |label| classes.iter().position(|class| class == label).unwrap_or(0) as f64;
            return super::picture::write(grid, labels.map(place), out);
        }
        Format::Npy => {}
    }
    let width = classes.iter().map(|class| class.chars().count()).max().unwrap_or(0).max(1);
    let integer = |label: &str| {
        label.parse::<i64>().ok().filter(|value| value.to_string() == label).map(i64::to_le_bytes)
    };
    let float = |label: &str| {
        label
            .parse::<f64>()
            .ok()
            .filter(|value| {
                [value.to_string(), format!("{value:?}")].contains(&label.into()) || label.contains('e')
            })
            .map(f64::to_le_bytes)
    };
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
