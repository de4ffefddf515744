//! Reads text tables as people save them. What has two readings is refused, never guessed.

mod doubts;
mod layout;
mod lines;
mod number;
#[cfg(test)]
mod tests;

use std::fmt::Display;

use self::doubts::Evidence;
use self::layout::TableFormat;
pub use self::lines::{Cell, Line, Separator, every_line, is_empty};
use self::lines::{empty_rows, lines};
pub use self::number::{is_spreadsheet_error, resembles_value};
use crate::array::{Array, Origin};
use crate::encoding::text_too_long;
use crate::failure::{Failure, Result, bad_input, counted};

pub fn is_number(text: &str) -> bool {
    number::parse(text).is_some()
}

/// Gives a matrix, of shape (0, 0) if the text holds no values. `file` names it in the log.
pub fn parse(text: &str, file: &dyn Display) -> Result<Array> {
    match TableFormat::find(lines(text))? {
        Some(layout) => read_rows(text, &layout, file),
        None => Ok(Array::parsed(vec![0, 0], Vec::new(), Origin::Table)),
    }
}

fn read_rows(text: &str, layout: &TableFormat, file: &dyn Display) -> Result<Array> {
    let labels = usize::from(layout.labelled);
    let (mut values, mut cells, mut evidence) = (Vec::new(), Vec::new(), Evidence::default());
    let (mut last_row, mut too_long) = (layout.first_row.number, None);
    for line in lines(text).skip(layout.preamble.len()) {
        layout.separator.split_into(line.text, &mut cells);
        values.try_reserve(cells.len()).map_err(|_| super::too_large())?;
        for (column, cell) in cells.iter().enumerate().skip(labels) {
            let value = number::parse(cell.text).ok_or_else(|| bad_cell(&line, column, cell.text))?;
            too_long = too_long.or_else(|| text_too_long(cell.text, value));
            values.push(value);
        }
        check_width(layout, &line, &cells)?;
        evidence.see(layout, &line, &cells);
        last_row = line.number;
    }
    evidence.settle(layout, file)?;
    let columns = layout.width - labels;
    let rows = values.len() / columns;
    if last_row - layout.preamble.last().map_or(0, |line| line.number) > rows {
        warn_of_empty_rows(text, layout, last_row, file);
    }
    tracing::info!(
        "{file}: {} of {} from line {}{}",
        counted(rows, "row"),
        counted(columns, "column"),
        layout.first_row.number,
        if layout.labelled { ", beside an index column" } else { "" },
    );
    Ok(Array {
        too_long,
        names: layout.names().unwrap_or_default(),
        ..Array::parsed(vec![rows, columns], values, Origin::Table)
    })
}

/// A blank line in a single column, or a row of bare separators, is also how missing values are saved.
fn warn_of_empty_rows(text: &str, layout: &TableFormat, last_row: usize, file: &dyn Display) {
    let among_rows = layout.preamble.last().map_or(0, |line| line.number) + 1..last_row;
    let may_be_missing = |line: &Line| layout.width == 1 || line.text.contains([',', ';', '\t']);
    if let Some(line) = empty_rows(text).filter(may_be_missing).find(|line| among_rows.contains(&line.number))
    {
        tracing::warn!("{file}: line {}: empty rows are skipped; write nan for a missing value", line.number);
    }
}

fn check_width(layout: &TableFormat, line: &Line, cells: &[Cell]) -> Result<()> {
    // Under a row of one value, `2,5` is no more a decimal comma than it is a second value.
    let lone = layout.width == 1 && layout.separator == Separator::Spaces;
    let found = match cells {
        [cell] if lone && !cell.quoted && cell.text.contains(',') => 2,
        _ => cells.len(),
    };
    if found == layout.width {
        return Ok(());
    }
    let failure = bad_input!(
        "line {}: {} has {}, but line {} has {}",
        line.number,
        number::shown(line.text.trim()),
        counted(found, "value"),
        layout.first_row.number,
        layout.width,
    );
    Err(if found + layout.width == 3 && (lone || layout.separator == Separator::Comma) {
        failure.fix("give every row the same number of values; for decimal commas add the first line `sep=;`")
    } else {
        failure.fix("give every row the same number of values, with nan for a missing one")
    })
}

fn bad_cell(line: &Line, column: usize, text: &str) -> Failure {
    let (fault, fix) = number::diagnose(text);
    bad_input!("line {}, column {}: {fault}", line.number, column + 1).fix(fix)
}
