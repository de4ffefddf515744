//! Reads text tables as people save them. What has two readings is refused, never guessed.

mod doubts;
mod layout;
mod lines;
mod number;
#[cfg(test)]
mod tests;

use std::fmt::Display;
use std::io::{BufRead, BufReader, Read};

use self::doubts::Evidence;
pub use self::doubts::heads_smaller_values;
use self::layout::{LONGEST_PREAMBLE, TableFormat};
use self::lines::lines;
pub use self::lines::{Cell, Line, Separator, every_line, is_empty, uncommented};
pub use self::number::{
    boolean, diagnose, is_absent, is_integer, is_missing, is_spreadsheet_error, resembles_value, shown,
    with_decimal_mark,
};
use super::unreadable;
use crate::array::{Array, Origin};
use crate::encoding::text_too_long;
use crate::failure::{Failure, Result, bad_input, counted};

/// The text that is in memory at once.
const BLOCK: usize = 1 << 20;

pub fn is_number(text: &str) -> bool {
    number::parse(text).is_some()
}

pub fn parse(text: &str, file: &dyn Display) -> Result<Array> {
    read(text.as_bytes(), None, file)
}

/// Gives a matrix, of shape (0, 0) if the UTF-8 text holds no values. `file` names it in the log.
pub fn read(text: impl Read, has_header: Option<bool>, file: &dyn Display) -> Result<Array> {
    let mut text = BufReader::new(text);
    let mut next_lines = |len: usize| {
        let mut bytes = Vec::new();
        text.by_ref()
            .take(len as u64)
            .read_to_end(&mut bytes)
            .and_then(|_| text.read_until(b'\n', &mut bytes))
            .map_err(unreadable)?;
        Ok::<_, Failure>(String::from_utf8(bytes).expect("it ends with a line"))
    };
    let mut start = next_lines(BLOCK)?;
    while !matches!(TableFormat::find(lines(&start), has_header), Ok(Some(_)))
        && lines(&start).nth(LONGEST_PREAMBLE).is_none()
    {
        let more = next_lines(start.len())?;
        if more.is_empty() {
            break;
        }
        start += &more;
    }
    let Some(layout) = &TableFormat::find(lines(&start), has_header)? else {
        return Ok(Array::parsed(vec![0, 0], Vec::new(), Origin::Table));
    };
    let mut rows = Rows::default();
    rows.add(layout, &start)?;
    while let Some(block) = Some(next_lines(BLOCK)?).filter(|block| !block.is_empty()) {
        rows.add(layout, &block)?;
    }
    let Rows { values, evidence, too_long, gap, last_row, .. } = rows;
    evidence.settle(layout, &values, file)?;
    if let Some(line) = gap.filter(|&line| line < last_row) {
        tracing::warn!(
            "{file}: line {line}: empty rows are skipped; if they stand for missing values, remove those points from every file"
        );
    }
    let columns = layout.width - usize::from(layout.labelled);
    let rows = values.len() / columns;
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

#[derive(Default)]
struct Rows {
    values: Vec<f64>,
    evidence: Evidence,
    too_long: Option<i128>,
    /// The lines so far, and the last of them that was a row.
    lines: usize,
    last_row: usize,
    /// A blank line in a single column, or a row of bare separators, is also how missing values are saved.
    gap: Option<usize>,
}

impl Rows {
    fn add(&mut self, layout: &TableFormat, text: &str) -> Result<()> {
        let (mut cells, preamble_end) = (Vec::new(), layout.preamble.last().map_or(0, |line| line.number));
        for Line { text: whole, .. } in every_line(text) {
            self.lines += 1;
            let line = Line { number: self.lines, text: uncommented(whole) };
            if line.number <= preamble_end || is_empty(line.text) {
                let may_be_missing =
                    is_empty(whole) && (layout.width == 1 || whole.contains([',', ';', '\t']));
                self.gap = self.gap.or((may_be_missing && line.number > preamble_end).then_some(line.number));
                continue;
            }
            layout.separator.split_into(line.text, &mut cells);
            self.values.try_reserve(cells.len()).map_err(|_| super::too_large())?;
            for (column, cell) in cells.iter().enumerate().skip(usize::from(layout.labelled)) {
                let value = number::value(cell.text).ok_or_else(|| bad_cell(&line, column, cell.text))?;
                self.too_long = self.too_long.or_else(|| text_too_long(cell.text, value));
                self.values.push(value);
            }
            check_width(layout, &line, &cells)?;
            self.evidence.see(layout, &line, &cells);
            self.last_row = line.number;
        }
        Ok(())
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
        failure.fix("give every row the same number of values, or remove the rows that lack some")
    })
}

fn bad_cell(line: &Line, column: usize, text: &str) -> Failure {
    let (fault, fix) = number::diagnose(text);
    bad_input!("line {}, column {}: {fault}", line.number, column + 1).fix(fix)
}
