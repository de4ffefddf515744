//! CSV and its kin as a frame: finds the separator and the header, and checks each row's width.

use std::io::Read;

use csv::{ReaderBuilder, StringRecord};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Frame, Names, Place, Row, Visit, bare, dates};
use crate::failure::{Failure, Result, bad_input, counted};
use crate::read::stored::Stored;
use crate::read::table::{Separator, boolean, heads_smaller_values, is_absent, shown, with_decimal_mark};
use crate::read::text;

/// The separators, each winning a tie with those before it. A space stands for any run of blanks.
const SEPARATORS: [u8; 5] = *b" ,|;\t";
/// The records and the bytes that show the layout.
const SAMPLE: [usize; 2] = [100, 4 << 20];

pub struct Delimited {
    stored: Stored,
    separator: u8,
    names: Names,
    /// The records of titles, names and units.
    skipped: usize,
    header: Option<StringRecord>,
}

/// Visits records with their lines, while that gives `true`. Empty ones are left out.
fn records(
    text: impl Read,
    separator: u8,
    mut visit: impl FnMut(u64, &StringRecord) -> Result<bool>,
) -> Result<()> {
    let is_spaces = separator == b' ';
    let mut builder = ReaderBuilder::new();
    builder.has_headers(false).flexible(true).quoting(!is_spaces).delimiter(if is_spaces {
        0
    } else {
        separator
    });
    let (mut reader, mut record, mut words) =
        (builder.from_reader(text), StringRecord::new(), StringRecord::new());
    while reader.read_record(&mut record).map_err(|error| bad_input!("cannot read the file: {error}"))? {
        let line = record.position().map_or(0, csv::Position::line);
        if is_spaces {
            words.clear();
            words.extend(Separator::Spaces.split(&record[0]).iter().map(|cell| cell.text));
        }
        let is_blank = |cell: &str| cell.chars().all(|c| c.is_whitespace() || c == '\x1a');
        let is_empty = record.iter().all(is_blank) || record[0].starts_with("```");
        if !is_empty && !visit(line, if is_spaces { &words } else { &record })? {
            break;
        }
    }
    Ok(())
}

fn is_comment(record: &StringRecord) -> bool {
    ["#", "%", "//"].iter().any(|mark| record[0].trim_start().starts_with(mark))
}

fn number(text: &str) -> Option<f64> {
    with_decimal_mark(text.trim(), '.').or_else(|| with_decimal_mark(text.trim(), ','))
}

fn is_value(text: &str) -> bool {
    number(text).is_some() || dates::parse(text.trim(), true).or(dates::parse(text.trim(), false)).is_some()
}

/// The first records by one separator, and their commonest width.
struct Sample {
    separator: u8,
    records: Vec<(u64, StringRecord)>,
    width: usize,
    /// How many have that width.
    votes: usize,
}

impl Sample {
    fn new(start: &[u8], separator: u8) -> Result<Self> {
        let (mut found, mut widths) = (Vec::new(), FxHashMap::<usize, usize>::default());
        records(start, separator, |line, record| {
            *widths.entry(record.len()).or_default() += usize::from(!is_comment(record));
            found.push((line, record.clone()));
            Ok(widths.values().sum::<usize>() < SAMPLE[0])
        })?;
        let (votes, width) =
            widths.into_iter().map(|(width, votes)| (votes, width)).max().unwrap_or_default();
        Ok(Self { separator, records: found, width, votes })
    }

    /// The one that gives most records one width, or else a single column.
    fn best(start: &[u8]) -> Result<Self> {
        let first = String::from_utf8_lossy(&start[..start.len().min(8)]);
        if let Some(&mark) =
            first.trim_start_matches('"').strip_prefix("sep=").and_then(|rest| rest.as_bytes().first())
        {
            return Self::new(start, mark);
        }
        let all = SEPARATORS.iter().map(|&mark| Self::new(start, mark)).collect::<Result<Vec<_>>>()?;
        let rows = |own: &Self| own.records.iter().filter(|record| !is_comment(&record.1)).count();
        let marked = all.iter().any(|own| own.separator != b' ' && own.width > 1);
        // Words in a title, or in cells, are no sign of spaces as the separator.
        let is_likely =
            |own: &Self| own.width > 1 && (own.separator != b' ' || !marked && own.has_rows_of_words());
        let best =
            all.into_iter().filter(is_likely).max_by_key(|own| own.votes * SAMPLE[0] / rows(own).max(1));
        match best {
            Some(best) if best.separator == b',' && best.splits_decimals() => {
                Err(Failure::input("the rows may be two numbers each, or one with a decimal comma")
                    .fix("for one column add the first line `sep=;`, and for two add a header such as `a,b`"))
            }
            Some(best) => Ok(best),
            None => Self::new(start, b','),
        }
    }

    fn has_rows_of_words(&self) -> bool {
        let last = self.records.iter().rev().find(|record| record.1.len() == self.width);
        last.is_some_and(|record| record.1.iter().any(|cell| number(cell).is_some()))
    }

    fn splits_decimals(&self) -> bool {
        let is_whole = |cell: &str| cell.parse::<i64>().is_ok();
        let [(_, first), rest @ ..] = &self.records[..] else { return false };
        self.width == 2 && first.len() == 1 && rest.iter().all(|record| record.1.iter().all(is_whole))
    }

    /// The place of the first record that is no title and no comment.
    fn start(&self) -> Option<usize> {
        let is_padded = |record: &StringRecord| {
            self.width > 1 && record.iter().skip(1).all(|cell| cell.trim().is_empty())
        };
        // R names no row numbers, and a row or a header may end with a separator.
        let fits = |record: &StringRecord| match record.len() + 1 {
            len if len == self.width => self.width > 2,
            len if len == self.width + 2 => record[self.width].trim().is_empty(),
            len => len == self.width + 1,
        };
        let is_title = |place: usize| {
            let (record, next) = (&self.records[place].1, self.records.get(place + 1));
            let names_follow =
                next.is_some_and(|next| next.1.len() == self.width && !next.1.iter().any(is_value));
            // A row above the names may group them.
            let is_sparse = 2 * record.iter().filter(|cell| !cell.trim().is_empty()).count() <= self.width
                && self.width > 2;
            let is_remark = is_sparse && names_follow
                || is_comment(record) && (record.len() != self.width || names_follow);
            !fits(record)
                || is_padded(record) && !is_value(&record[0])
                || is_remark
                || record.len() < self.width && names_follow
                || record[0].starts_with("sep=")
        };
        // A line with numbers among names is a row, even a short one.
        let is_row =
            |record: &StringRecord| !is_comment(record) && record.len() > 2 && record.iter().all(is_value);
        (0..self.records.len()).find(|&place| !is_title(place) || is_row(&self.records[place].1))
    }

    /// Whether the record has a word where those below have numbers.
    fn is_unlike_rows(&self, place: usize) -> bool {
        let below = &self.records[place + 1..];
        self.records[place].1.iter().enumerate().any(|(column, cell)| {
            let values = below.iter().filter(|record| record.1.get(column).is_some_and(is_value)).count();
            !is_value(cell) && !is_absent(cell.trim()) && 2 * values > below.len()
        })
    }

    fn has_header(&self, place: usize) -> Result<bool> {
        let (line, first) = &self.records[place];
        let numbers = |record: &StringRecord| record.iter().filter_map(number).collect::<Vec<_>>();
        let below = self.records[place + 1..].iter().flat_map(|record| numbers(&record.1));
        if !first.iter().any(|cell| is_value(cell) || boolean(cell).is_some())
            || first[0].is_empty() && first.len() > 1 && &first[1] == "0"
            || self.is_unlike_rows(place)
        {
            Ok(true)
        } else if heads_smaller_values(&numbers(first), below) {
            Err(bad_input!("line {line} may be data, or a header of numbers")
                .fix("say which by --header yes or --header no"))
        } else {
            Ok(false)
        }
    }
}

impl Delimited {
    pub fn open(stored: Stored, has_header: Option<bool>) -> Result<Self> {
        let mut start = Vec::new();
        text::reader(&stored)?
            .take(SAMPLE[1] as u64)
            .read_to_end(&mut start)
            .map_err(crate::read::unreadable)?;
        if start.len() == SAMPLE[1] {
            start.truncate(memchr::memrchr2(b'\n', b'\r', &start).unwrap_or(0));
        }
        let sample = Sample::best(&start)?;
        let first = sample.start().ok_or_else(|| Failure::input("the file holds no table"))?;
        let (separator, top) = (sample.separator, &sample.records[first].1);
        if !has_header.map_or_else(|| sample.has_header(first), Ok)? {
            // NumPy writes the names as a comment.
            let comment = sample.records[..first].last().filter(|record| is_comment(&record.1));
            let words =
                comment.iter().flat_map(|record| &record.1).map(|cell| cell.trim_start_matches('#').trim());
            let mut names: Vec<String> = words.filter(|word| !word.is_empty()).map(String::from).collect();
            if names.len() != sample.width {
                names = vec![String::new(); sample.width];
            }
            return Ok(Self {
                stored,
                separator,
                names: Names::from_iter(names),
                skipped: first,
                header: None,
            });
        }
        let mut names: Vec<String> = top.iter().map(|name| bare(name).to_owned()).collect();
        if let Some(name) = names[0].strip_prefix("# ") {
            names[0] = name.to_owned();
        }
        let rows = &sample.records[first + 1..];
        let is_unused = |column: usize| {
            rows.iter().all(|row| row.1.get(column).is_none_or(|cell| cell.trim().is_empty()))
        };
        // R gives no name to the rows' own names. A stray separator in each row would look the same.
        let are_row_names = || {
            let firsts: Vec<&str> = rows.iter().map(|row| &row.1[0]).collect();
            let numbers: Option<Vec<u64>> = firsts.iter().map(|cell| cell.parse().ok()).collect();
            let is_distinct = firsts.iter().collect::<FxHashSet<_>>().len() == firsts.len();
            let is_split = |row: &(u64, StringRecord)| row.1.iter().any(|cell| cell.starts_with(" \""));
            numbers.map_or(is_distinct && !firsts.iter().any(|cell| is_value(cell)), |all| {
                all.is_sorted_by(|a, b| a < b)
            }) && !rows.iter().any(is_split)
        };
        if names.len() + 1 == sample.width && !is_unused(names.len()) && are_row_names() {
            names.insert(0, String::new());
        }
        while names.len() > 1 && names[names.len() - 1].is_empty() && is_unused(names.len() - 1) {
            names.pop();
        }
        // `-` is the unit of a column that has none.
        let has_dashes = || rows[0].1.iter().all(|cell| ["", "-"].contains(&cell.trim()));
        let has_units = rows.len() > 1
            && !rows[0].1.iter().any(is_value)
            && (has_dashes() || rows.len() > 2 && sample.is_unlike_rows(first + 1))
            && names.len() > 1;
        Ok(Self {
            stored,
            separator,
            names: Names::from_iter(names),
            skipped: first + 1 + usize::from(has_units),
            header: Some(top.clone()),
        })
    }

    fn check(&self, line: u64, record: &StringRecord) -> Result<()> {
        let width = self.names.len();
        let holds_rows = |cell: &str| {
            let is_row = |line: &str| line.matches(char::from(self.separator)).count() + 1 >= width;
            cell.split(['\n', '\r']).skip(1).any(is_row)
        };
        if memchr::memchr2(b'\n', b'\r', record.as_slice().as_bytes()).is_some()
            && record.iter().any(holds_rows)
        {
            return Err(bad_input!("line {line}: a quote is not closed before the next row")
                .fix("close it, and write a quote inside a cell twice"));
        } else if record.len() < width || record.iter().skip(width).any(|cell| !cell.trim().is_empty()) {
            let (start, cells) =
                (shown(&record.iter().collect::<Vec<_>>().join(",")), counted(record.len(), "cell"));
            return Err(bad_input!(
                "line {line}: {start} has {cells}, but the table has {}",
                counted(width, "column")
            )
            .fix("give every row a cell for each column, in quotes if it has the separator, and with no space before those"));
        }
        Ok(())
    }
}

impl Frame for Delimited {
    fn names(&self) -> &Names {
        &self.names
    }

    fn is_continental(&self) -> bool {
        self.separator == b';'
    }

    fn scan(&self, columns: &[usize], visit: &mut Visit<'_>) -> Result<()> {
        let (mut count, mut total) = (0, None);
        records(text::reader(&self.stored)?, self.separator, |line, record| {
            count += 1;
            // Files that were joined repeat their header.
            let is_header =
                self.header.as_ref().is_some_and(|header| header[0] == record[0] && header == record);
            let is_remark = record[0].starts_with("# ")
                || &record[0] == "#"
                || record.len() != self.names.len() && is_comment(record);
            if count > self.skipped && !is_header && !is_remark {
                self.check(line, record)?;
                let is_total = ["total", "totals", "grand total"]
                    .iter()
                    .any(|word| record[0].eq_ignore_ascii_case(word));
                total = match total {
                    Some((_, true)) | None if is_total => Some((line, total.is_none())),
                    other => other.map(|(line, _)| (line, false)),
                };
                visit(Row { place: Place("line", line), record, columns })?;
            }
            Ok(true)
        })?;
        match total {
            Some((line, true)) => {
                Err(bad_input!("line {line}: the last row is a total, and no observation").fix("remove it"))
            }
            _ => Ok(()),
        }
    }
}
