//! The tables that have two readings. Each is refused unless some cell settles it.

use std::fmt::Display;

use super::layout::{TableFormat, numbers_its_columns};
use super::lines::{Cell, Line, Separator};
use super::number::{has_thousands, is_integer, mark_after_groups, parse, shown};
use crate::failure::{Result, bad_input};

const INDEX_NAMES: [&str; 7] = ["index", "idx", "id", "row", "rowid", "no", "no."];
/// More digits than a count is likely to have, and fewer than a float has after its decimal mark.
const FRACTION_DIGITS: usize = 9;

/// A cell, and the number of its line.
type Witness = Option<(usize, String)>;

/// How the cells use the point, or the comma.
#[derive(Default)]
struct Mark {
    first: Witness,
    /// Some cell, such as `0.5`, cannot be digits in groups of three.
    decimal: bool,
}

impl Mark {
    fn see(&mut self, mark: u8, line: &Line, text: &str) {
        if !self.decimal && text.as_bytes().contains(&mark) {
            self.first.get_or_insert_with(|| (line.number, text.into()));
            self.decimal = !has_thousands(text);
        }
    }
}

/// What the rows have shown so far.
#[derive(Default)]
pub struct Evidence {
    rows: usize,
    point: Mark,
    comma: Mark,
    some_integer: bool,
    some_integer_below_first_row: bool,
    some_fraction: bool,
    /// A row of two cells that looks like one number with a decimal comma: `0,05`.
    split_number: Witness,
    some_signed_second_cell: bool,
    /// The first cell of the latest row, while the first column counts up from 0 or 1.
    counter: Option<usize>,
    fractional_label: Witness,
}

impl Evidence {
    pub fn see(&mut self, layout: &TableFormat, line: &Line, cells: &[Cell]) {
        for cell in &cells[usize::from(layout.labelled)..] {
            if is_integer(cell.text) {
                self.some_integer = true;
                self.some_integer_below_first_row |= self.rows > 0;
            } else {
                self.some_fraction = true;
                let text = &cell.text[mark_after_groups(cell.text).unwrap_or(0)..];
                self.point.see(b'.', line, text);
                self.comma.see(b',', line, text);
            }
        }
        let first = cells[0].text;
        if let [_, second] = cells {
            let digits = second.text.len();
            let padded = digits > 1 && second.text.starts_with('0');
            if padded || first == "-0" || digits >= FRACTION_DIGITS && first.len() <= 3 {
                self.split_number.get_or_insert_with(|| (line.number, line.text.into()));
            }
            self.some_signed_second_cell |=
                second.text.starts_with('-') || second.quoted || line.text.contains(", ");
        }
        if self.rows == 0 {
            self.counter = first.parse().ok().filter(|&start| start <= 1);
        } else {
            self.counter = self.counter.map(|last| last + 1).filter(|&next| first.parse() == Ok(next));
        }
        if layout.labelled && !cells[0].quoted && parse(first).is_some_and(|label| label.fract() != 0.0) {
            self.fractional_label.get_or_insert_with(|| (line.number, first.into()));
        }
        self.rows += 1;
    }

    /// `file` names the table in a warning.
    pub fn settle(&self, layout: &TableFormat, values: &[f64], file: &dyn Display) -> Result<()> {
        self.decimal_mark(layout)?;
        self.comma_as_separator(layout)?;
        self.first_column(layout)?;
        self.first_row(layout, values, file)
    }

    fn decimal_mark(&self, layout: &TableFormat) -> Result<()> {
        // Semicolons come from the countries that write decimal commas, and points between thousands.
        let continental = layout.separator == Separator::Semicolon;
        let (line, text) = match (&self.point.first, &self.comma.first) {
            (Some((point_line, point)), Some((comma_line, comma))) => {
                return Err(bad_input!(
                    "line {point_line} has a point in {}, but line {comma_line} has a comma in {}",
                    shown(point),
                    shown(comma),
                )
                .fix("use one decimal mark throughout, and no thousands separator"));
            }
            (Some(cell), None) if !self.point.decimal && continental && self.some_integer => cell,
            (None, Some(cell)) if !self.comma.decimal && (!continental || self.some_integer) => cell,
            _ => return Ok(()),
        };
        Err(bad_input!("line {line}: {} may have a decimal mark or a thousands separator", shown(text))
            .fix(format!("write {text}0 for a fraction, or save the numbers without digit grouping")))
    }

    fn comma_as_separator(&self, layout: &TableFormat) -> Result<()> {
        let two_integers = layout.separator == Separator::Comma && layout.width == 2 && !self.some_fraction;
        if !two_integers || layout.labelled || self.some_signed_second_cell {
            return Ok(());
        }
        let row = layout.first_row;
        let witness = match layout.header() {
            Some((_, names)) if names.len() == 2 => None,
            Some((line, _)) if line.number + 1 == row.number => Some((row.number, row.text.into())),
            _ => self.split_number.clone(),
        };
        witness.map_or(Ok(()), |(line, text)| {
            Err(bad_input!("line {line}: {} may be two numbers, or one with a decimal comma", shown(&text))
                .fix("for one column add the first line `sep=;`, and for two add a header such as `a,b`"))
        })
    }

    fn first_column(&self, layout: &TableFormat) -> Result<()> {
        if let Some((line, text)) = &self.fractional_label {
            return Err(bad_input!(
                "line {line}: the first column has no name, like an index, but holds {}",
                shown(text)
            )
            .fix("name the column in the header if it is data, and remove it if it is not"));
        }
        let Some((line, names)) = layout.header() else { return Ok(()) };
        let named_as_index = INDEX_NAMES.iter().any(|name| names[0].text.eq_ignore_ascii_case(name));
        let left_out = layout.separator == Separator::Spaces && names.len() + 1 == layout.width;
        let counts = self.counter.is_some() && self.rows > 1 && layout.width > 1;
        if counts && !layout.labelled && (named_as_index || left_out) {
            return Err(bad_input!(
                "line {}: the first column counts the rows, so it may be an index or data",
                line.number
            )
            .fix("choose the columns to read, as in FILE:a,b or FILE:2-5"));
        }
        Ok(())
    }

    fn first_row(&self, layout: &TableFormat, values: &[f64], file: &dyn Display) -> Result<()> {
        let row = layout.first_row;
        if layout.has_header.is_some() {
            return Ok(());
        }
        let (first, below) = values.split_at(layout.width.min(values.len()));
        let is_bare = layout.header().is_none_or(|(_, names)| names.len() < layout.width);
        if is_bare && !layout.labelled && heads_smaller_values(first, below.iter().copied()) {
            return Err(bad_input!(
                "line {}: {} may be data, or a header of numbers",
                row.number,
                shown(row.text)
            )
            .fix("say which by --header yes or --header no"));
        }
        let floats_below = self.rows > 1 && !self.some_integer_below_first_row;
        if !layout.preamble.is_empty()
            || !floats_below
            || !numbers_its_columns(&layout.separator.split(row.text))
        {
            return Ok(());
        }
        // A column that starts with 0 is too common to refuse.
        if layout.width == 1 {
            tracing::warn!(
                "{file}: line {}: `0` is read as a value; if it is a header, remove it",
                row.number
            );
            return Ok(());
        }
        Err(bad_input!(
            "line {}: {} may be data, or the column names that pandas makes up",
            row.number,
            shown(row.text)
        )
        .fix("say which by --header yes or --header no"))
    }
}

/// Whether a first row looks like wavelengths or years: rising whole numbers, well above all the values below, some of which are fractions.
pub fn heads_smaller_values(first: &[f64], below: impl Iterator<Item = f64>) -> bool {
    let is_rising = first.len() > 1
        && first.is_sorted_by(|a, b| a < b)
        && first.iter().all(|value| value.fract() == 0.0 && *value < 1e6);
    let (mut count, mut has_fractions) = (0, false);
    is_rising
        && below
            .inspect(|value| (count, has_fractions) = (count + 1, has_fractions || value.fract() != 0.0))
            .all(|value| 2.0 * value.abs() < first[0])
        && has_fractions
        && count >= 2 * first.len()
}
