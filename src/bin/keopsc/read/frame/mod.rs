//! Data frames: tables whose columns have names, and types of their own.
//!
//! A frame is never in memory. It is scanned once to learn how its columns are written, and again for their values.

pub mod counted;
mod dates;
pub mod delimited;
mod names;
pub mod parquet;
pub mod ply;
mod profile;

use csv::StringRecord;

pub use self::names::{Names, is_identifier, listed, select};
pub use self::profile::{Profile, Reading, profiles};
use super::labels::{Labels, Numbering, unguarded};
use super::table::{diagnose, is_missing};
use super::too_large;
use crate::array::{Array, Origin};
use crate::encoding::text_too_long;
use crate::failure::{Failure, Result};

pub type Visit<'a> = dyn FnMut(Row<'_>) -> Result<()> + 'a;

pub trait Frame {
    /// Empty for a column that has none.
    fn names(&self) -> &Names;

    /// Gives each row's cells in these columns, as text.
    fn scan(&self, columns: &[usize], visit: &mut Visit<'_>) -> Result<()>;

    /// Those that are read if none are chosen.
    fn usual_columns(&self) -> Vec<usize> {
        (0..self.names().len()).collect()
    }

    /// Whether it has semicolons, which come from the countries that write decimal commas.
    fn is_continental(&self) -> bool {
        false
    }

    /// A column, for a message.
    fn describe(&self, column: usize) -> String {
        match &*self.names()[column] {
            "" => format!("column {}", column + 1),
            name => format!("column {}", super::table::shown(name)),
        }
    }
}

/// Where a row is: on a line, or at a number, from 1.
#[derive(Clone, Copy)]
pub struct Place(&'static str, u64);

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}", self.0, self.1)
    }
}

#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub place: Place,
    record: &'a StringRecord,
    columns: &'a [usize],
}

impl<'a> Row<'a> {
    /// In the `chosen`-th of the scanned columns.
    pub fn cell(&self, chosen: usize) -> &'a str {
        bare(&self.record[self.columns[chosen]])
    }
}

/// A cell without its padding. After a space, its quotes are still there.
fn bare(cell: &str) -> &str {
    let unquoted = cell.strip_prefix(' ').and_then(|rest| rest.trim().strip_prefix('"')?.strip_suffix('"'));
    unguarded(unquoted.unwrap_or(cell).trim())
}

/// The coordinates, if the frame has such names.
fn coordinates(names: &Names) -> Vec<usize> {
    let found: Vec<usize> = ["x", "y", "z"].into_iter().filter_map(|axis| names.position(axis)).collect();
    if found.is_empty() { (0..names.len()).collect() } else { found }
}

/// A matrix of these columns, none of whose cells may be missing.
pub fn array(frame: &dyn Frame, columns: &[usize]) -> Result<Array> {
    let found = profiles(frame, columns, |_| true)?;
    let readings = found.iter().map(|own| own.numeric(None)).collect::<Result<Vec<_>>>()?;
    let (rows, mut values, mut too_long) = (found.first().map_or(0, |own| own.rows), Vec::new(), None);
    values.try_reserve_exact(rows * columns.len()).map_err(|_| too_large())?;
    frame.scan(columns, &mut |row| {
        for (chosen, reading) in readings.iter().enumerate() {
            let text = row.cell(chosen);
            let value = reading
                .value(text)
                .ok_or_else(|| bad_cell(row.place, &frame.describe(columns[chosen]), text))?;
            too_long = too_long.or_else(|| text_too_long(text, value));
            values.push(value);
        }
        Ok(())
    })?;
    let mut names: Vec<String> = columns.iter().map(|&column| frame.names()[column].clone()).collect();
    if names.iter().any(String::is_empty) {
        names.clear();
    }
    let shape = vec![values.len() / columns.len(), columns.len()];
    Ok(Array { names, too_long, ..Array::parsed(shape, values, Origin::Table) })
}

/// Those of a column that are `kept`.
pub fn labels(frame: &dyn Frame, column: usize, mut kept: impl FnMut(&str) -> bool) -> Result<Labels> {
    let mut numbering = Numbering::default();
    frame.scan(&[column], &mut |row| match kept(row.cell(0)) {
        true => numbering.push(row.cell(0), || row.place.to_string()),
        false => Ok(()),
    })?;
    Ok(numbering.finish())
}

pub fn bad_cell(place: Place, column: &str, text: &str) -> Failure {
    let (fault, fix) = diagnose(text);
    let is_word = !is_missing(text) && text.starts_with(char::is_alphabetic);
    Failure::input(format!("{place}, {column}: {fault}")).fix(if is_word {
        "correct the cell, or leave the column out"
    } else {
        fix
    })
}
