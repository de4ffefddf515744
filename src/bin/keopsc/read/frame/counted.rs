//! Points under their count: a scanner's `.pts`, and a molecule's `.xyz`.

use std::io::{BufRead, BufReader};

use csv::StringRecord;

use super::{Frame, Names, Place, Row, Visit, coordinates};
use crate::failure::{Result, bad_input, counted};
use crate::read::stored::Stored;
use crate::read::table::is_number;
use crate::read::{text, unreadable};

/// With the cells in a row.
#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Scan(usize),
    /// A line of remarks follows the count, and each row starts with an element.
    Molecule(usize),
}

fn cells(line: &str) -> impl Iterator<Item = &str> {
    let has_blanks = line.trim().contains([' ', '\t']);
    line.split(move |c: char| c.is_whitespace() || c == ';' || c == ',' && !has_blanks)
        .map(|cell| cell.trim_end_matches(','))
        .filter(|cell| !cell.is_empty())
}

impl Kind {
    pub fn of(start: &str) -> Option<Self> {
        let mut lines = start.lines();
        lines.next()?.trim().parse::<u64>().ok()?;
        let [second, third]: [Vec<&str>; 2] =
            [(); 2].map(|()| cells(lines.next().unwrap_or_default()).collect());
        let is_point = |cells: &[&str]| cells.len() >= 3 && cells[..3].iter().all(|cell| is_number(cell));
        match third.split_first() {
            Some((element, rest))
                if is_point(rest)
                    && (!is_number(element) || !is_point(&second) && element.parse::<u8>().is_ok()) =>
            {
                Some(Self::Molecule(third.len()))
            }
            _ => [second, third]
                .iter()
                .find(|row| !row.is_empty())
                .filter(|row| is_point(row))
                .map(|row| Self::Scan(row.len())),
        }
    }
}

pub struct Counted {
    stored: Stored,
    kind: Kind,
    names: Names,
}

impl Counted {
    pub fn new(stored: Stored, kind: Kind) -> Self {
        let (known, width) = match kind {
            Kind::Molecule(width) => ("element x y z", width),
            Kind::Scan(6) => ("x y z red green blue", 6),
            Kind::Scan(width @ (4 | 7)) => ("x y z intensity red green blue", width),
            Kind::Scan(width) => ("x y z", width),
        };
        let names = known.split(' ').chain(std::iter::repeat("")).take(width).map(String::from).collect();
        Self { stored, kind, names }
    }
}

impl Frame for Counted {
    fn names(&self) -> &Names {
        &self.names
    }

    fn usual_columns(&self) -> Vec<usize> {
        coordinates(&self.names)
    }

    fn scan(&self, columns: &[usize], visit: &mut Visit<'_>) -> Result<()> {
        let (is_molecule, mut record) = (matches!(self.kind, Kind::Molecule(_)), StringRecord::new());
        // The latest count, its line, and the rows since.
        let (mut count, mut counted_at, mut rows) = (0, 0, 0);
        let miscounted = |line, count, found: &str| {
            bad_input!(
                "line {line} announces {}, as a .pts or .xyz file does, but there are {found}",
                counted(count, "point")
            )
            .fix("correct the count, or give every row the same number of values")
        };
        for (text, line) in BufReader::new(text::reader(&self.stored)?).lines().zip(1..) {
            record.clear();
            record.extend(cells(&text.map_err(unreadable)?));
            if record.is_empty() || is_molecule && line == 2 {
                continue;
            } else if rows == count {
                let next = record[0].parse().ok().filter(|_| record.len() == 1);
                (count, counted_at, rows) =
                    (next.ok_or_else(|| miscounted(counted_at, count, "more"))?, line, 0);
                if is_molecule && line > 1 {
                    return Err(bad_input!("line {line}: a second frame of the molecule starts")
                        .fix("save one frame"));
                }
            } else if record.len() == self.names.len() {
                rows += 1;
                visit(Row { place: Place("line", line), record: &record, columns })?;
            } else {
                return Err(bad_input!(
                    "line {line} has {}, but the first point has {}",
                    counted(record.len(), "value"),
                    self.names.len()
                ));
            }
        }
        if rows == count { Ok(()) } else { Err(miscounted(counted_at, count, &rows.to_string())) }
    }
}
