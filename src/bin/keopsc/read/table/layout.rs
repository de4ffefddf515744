//! Finds where the numbers of a table start, and what the lines above them say about its columns.

use std::collections::HashSet;

use super::lines::{Cell, Line, Separator};
use super::{bad_cell, number};
use crate::failure::{Failure, Result, bad_input, counted};

/// More lines than any title and header take. A file of text is refused without reading all of it twice.
pub const LONGEST_PREAMBLE: usize = 1000;

pub struct TableFormat<'a> {
    pub separator: Separator,
    /// The titles and headers.
    pub preamble: Vec<Line<'a>>,
    pub first_row: Line<'a>,
    /// The cells in a row, its label included.
    pub width: usize,
    /// Whether the first column is an index, as pandas and R write it.
    pub labelled: bool,
    /// What the user has said.
    pub has_header: Option<bool>,
}

impl<'a> TableFormat<'a> {
    /// Gives `None` for a table with no values at all.
    pub fn find(lines: impl Iterator<Item = Line<'a>>, has_header: Option<bool>) -> Result<Option<Self>> {
        let mut lines = lines.peekable();
        let announced = lines.peek().and_then(|line| Separator::announced(line.text));
        let separator_of = |line: &Line| announced.unwrap_or_else(|| Separator::of(line.text));
        let mut preamble: Vec<Line> = Vec::new();
        while let Some(line) = lines.next() {
            let separator = separator_of(&line);
            let cells = separator.split(line.text);
            let numbers_from = |start| cells[start..].iter().all(|cell| number::value(cell.text).is_some());
            let has_numbers = |line: &Line| {
                separator
                    .split(line.text)
                    .iter()
                    .any(|cell| number::value(cell.text).is_some() && number::boolean(cell.text).is_none())
            };
            let has_no_header = preamble.last().is_none_or(|last| {
                separator.split(last.text).len() < cells.len()
                    && !announces_labels(&preamble, separator, &cells)
            });
            // `true` may name a column of numbers.
            let is_header = has_no_header
                && (has_header == Some(true) || !has_numbers(&line) && lines.peek().is_some_and(has_numbers));
            let labelled =
                cells.len() > 1 && numbers_from(1) && announces_labels(&preamble, separator, &cells);
            if !is_header && (labelled || numbers_from(0)) {
                let layout =
                    Self { separator, preamble, first_row: line, width: cells.len(), labelled, has_header };
                return layout.check_preamble().map(|()| Some(layout));
            }
            if preamble.len() == LONGEST_PREAMBLE {
                preamble.push(line);
                return Err(no_clean_row(&preamble, separator_of).unwrap_or_else(|| {
                    bad_input!("there are no numbers in the first {LONGEST_PREAMBLE} lines")
                        .fix("give a table with one row of numbers on each line")
                }));
            }
            preamble.push(line);
        }
        no_clean_row(&preamble, separator_of).map_or(Ok(None), Err)
    }

    /// The cells of the line just above the numbers.
    pub fn header(&self) -> Option<(Line<'a>, Vec<Cell<'a>>)> {
        self.preamble.last().map(|&line| (line, self.separator.split(line.text)))
    }

    /// The names of the columns of numbers: the first of the last lines that have a cell for each. The others hold units.
    pub fn names(&self) -> Option<Vec<String>> {
        let columns = self.width - usize::from(self.labelled);
        let fits = |cells: &Vec<Cell>| (columns..=self.width).contains(&cells.len());
        let cells_of = |line: &Line<'a>| {
            let mut cells = self.separator.split(line.text);
            cells.truncate(if self.ends_in_empty_columns(cells.len()) { self.width } else { cells.len() });
            cells
        };
        let is_distinct = |names: &Vec<String>| {
            names.iter().filter(|name| !name.is_empty()).collect::<HashSet<_>>().len() == columns
        };
        let names = |cells: Vec<Cell>| {
            cells[cells.len() - columns..].iter().map(|cell| cell.text.trim().to_owned()).collect()
        };
        // A title fits a single column too.
        let lines = self.preamble.iter().rev().take(if columns > 1 { 2 } else { 1 });
        let headers = lines.map(cells_of).take_while(fits);
        let is_named = |cells: &Vec<Cell>| {
            self.has_header == Some(true) || !cells.iter().any(|cell| number::parse(cell.text).is_some())
        };
        headers.take_while(is_named).last().map(names).filter(is_distinct)
    }

    /// Whether the first row has this many cells, with the empty ones at its end.
    fn ends_in_empty_columns(&self, cells: usize) -> bool {
        let ending =
            self.first_row.text.chars().rev().take_while(|&c| c.is_whitespace() || matches!(c, ',' | ';'));
        let empty = ending.filter(|c| matches!(c, ',' | ';' | '\t')).count();
        cells > self.width && cells == self.width + empty
    }

    /// Refuses to pass over a line that may be a spoilt row, or a header that does not fit the rows.
    fn check_preamble(&self) -> Result<()> {
        for (place, line) in self.preamble.iter().enumerate().rev() {
            let cells = self.separator.split(line.text);
            let values = cells.iter().filter(|cell| number::resembles_value(cell.text)).count();
            // Above the header, export details such as `Rows,40` are harmless.
            let is_header = place + 1 == self.preamble.len();
            let spoilt = if is_header && self.has_header == Some(true) {
                false
            } else if is_header {
                // Among names, `-` is the unit of a column that has none.
                let is_measured = |cell: &Cell| number::resembles_value(cell.text) && cell.text != "-";
                let is_name = |cell: &Cell| !cell.text.is_empty() && cell.text != "-";
                cells.iter().any(is_measured) || !cells.iter().any(is_name)
            } else {
                values * 2 > cells.len() && cells.len() == self.width
            };
            if spoilt && !(self.labelled && numbers_its_columns(&cells[1..])) {
                return Err(first_fault(line, &cells, self.labelled));
            }
        }
        match self.header() {
            // Between spaces, a name may be several words.
            Some((line, names)) if self.separator != Separator::Spaces && !self.labelled => {
                let fits = |line: &Line| self.separator.split(line.text).len() == self.width;
                if names.len() == 1
                    || self.ends_in_empty_columns(names.len())
                    || self.preamble.iter().any(fits) && names.len() <= self.width
                {
                    return Ok(());
                }
                Err(bad_input!(
                    "line {} has {}, but line {} has {}",
                    line.number,
                    counted(names.len(), "name"),
                    self.first_row.number,
                    counted(self.width, "value"),
                )
                .fix("give each column one name and one value in every row, or start a title with #"))
            }
            _ => Ok(()),
        }
    }
}

/// Whether the header leaves the first column of `row` unnamed: by an empty cell, or by having no cell for it.
fn announces_labels(preamble: &[Line], separator: Separator, row: &[Cell]) -> bool {
    let Some(header) = preamble.last().map(|line| separator.split(line.text)) else { return false };
    if header.len() + 1 == row.len() {
        return row[0].quoted && !row[1].quoted && header.iter().all(|name| name.quoted);
    }
    let unnamed = |names: &[Cell]| ["", "Unnamed: 0"].contains(&names[0].text);
    // A row of units may leave a cell empty under a name.
    let mut headers = preamble.iter().rev().take(3).map(|line| separator.split(line.text));
    header.len() == row.len() && headers.all(|names| names.len() != row.len() || unnamed(&names))
}

/// Whether `cells` are 0, 1, 2 and so on: the names that pandas gives to columns that have none.
pub fn numbers_its_columns(cells: &[Cell]) -> bool {
    cells.iter().enumerate().all(|(place, cell)| cell.text == place.to_string())
}

/// When no line is all numbers, the fault of the line that comes closest.
fn no_clean_row(lines: &[Line], separator_of: impl Fn(&Line) -> Separator) -> Option<Failure> {
    let rows = lines.iter().map(|line| (line, separator_of(line).split(line.text)));
    let values = |cells: &[Cell]| cells.iter().filter(|cell| number::resembles_value(cell.text)).count();
    let (line, cells) = rows.rev().max_by_key(|(_, cells)| values(cells))?;
    let failure = (values(&cells) > 0).then(|| first_fault(line, &cells, false))?;
    let is_name = |cell: &Cell| !cell.text.is_empty() && !number::resembles_value(cell.text);
    Some(if cells.iter().any(is_name) {
        failure.fix(
            "choose the columns of numbers, as in FILE:a,b or FILE:2-5; `fit TABLE --target` takes text too",
        )
    } else {
        failure
    })
}

fn first_fault(line: &Line, cells: &[Cell], labelled: bool) -> Failure {
    let is_fault = |&column: &usize| number::value(cells[column].text).is_none();
    let column = (usize::from(labelled)..cells.len()).find(is_fault).unwrap_or(0);
    bad_cell(line, column, cells[column].text)
}
