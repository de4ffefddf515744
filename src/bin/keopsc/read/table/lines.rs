//! Cuts text into lines and lines into cells.
//!
//! A CSV parser would not do: it knows neither runs of spaces nor comments after the values.

use super::number;

#[derive(Clone, Copy)]
pub struct Line<'a> {
    /// From 1, as an editor counts.
    pub number: usize,
    pub text: &'a str,
}

/// The lines of `text` with any kind of line end, less comments and empty rows.
pub fn lines(text: &str) -> impl Iterator<Item = Line<'_>> {
    every_line(text)
        .map(|line| Line { text: uncommented(line.text), ..line })
        .filter(|line| !is_empty(line.text))
}

pub fn every_line(text: &str) -> impl Iterator<Item = Line<'_>> {
    let mut rest = text;
    let raw = std::iter::from_fn(move || {
        if rest.is_empty() {
            return None;
        }
        let end = memchr::memchr2(b'\n', b'\r', rest.as_bytes()).unwrap_or(rest.len());
        let (line, after) = rest.split_at(end);
        rest = after.strip_prefix("\r\n").or(after.get(1..)).unwrap_or_default();
        Some(line)
    });
    raw.zip(1..).map(|(text, number)| Line { number, text })
}

pub fn uncommented(line: &str) -> &str {
    let start = line.trim_start();
    if start.starts_with('%') || start.starts_with("//") || start.starts_with("```") {
        return "";
    }
    let opens_comment = |&at: &usize| {
        let (before, after) = line.split_at(at);
        let quoted = before.matches('"').count() % 2 == 1;
        let word = after.split([',', ';', '\t', ' ']).next().unwrap_or_default();
        // A spreadsheet fills a cell that is too narrow with `#`.
        let filled = word.len() > 2
            && word.bytes().all(|b| b == b'#')
            && after[word.len()..].starts_with([',', ';', '\t']);
        let starts_word = before.is_empty() || before.ends_with([' ', '\t']);
        starts_word && !quoted && !filled && !number::is_spreadsheet_error(word)
    };
    &line[..memchr::memchr_iter(b'#', line.as_bytes()).find(opens_comment).unwrap_or(line.len())]
}

pub fn is_empty(line: &str) -> bool {
    // A lone `""` is how pandas writes a missing value in a table of one column.
    line.chars().all(|c| c.is_whitespace() || matches!(c, ',' | ';' | '"' | '\x1a')) && line != "\"\""
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cell<'a> {
    pub text: &'a str,
    pub quoted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Separator {
    Comma,
    Semicolon,
    Tab,
    /// Any run of spaces and tabs.
    Spaces,
}

impl Separator {
    /// The separator that a first line such as `sep=;` announces, as for Excel.
    pub fn announced(line: &str) -> Option<Self> {
        match line.trim_matches('"').strip_prefix("sep=")?.chars().next()? {
            ',' => Some(Self::Comma),
            ';' => Some(Self::Semicolon),
            '\t' => Some(Self::Tab),
            _ => None,
        }
    }

    /// The separator of `line`, supposing that it is a row of numbers.
    pub fn of(line: &str) -> Self {
        let unquoted: String = line.split('"').step_by(2).collect::<Vec<_>>().join("0");
        let numbers_apart = |cell: &str| {
            cell.split_ascii_whitespace().filter(|word| number::parse(word).is_some()).count() > 1
                && !number::has_thousands(cell.trim())
        };
        let separates = |mark| unquoted.trim().contains(mark) && !unquoted.split(mark).any(numbers_apart);
        // In `1,\t2` the tab is padding, and in `1,5\t2` the comma is a decimal mark.
        let padded = unquoted.contains(",\t");
        if unquoted.contains(';') {
            Self::Semicolon
        } else if !padded && separates('\t') {
            Self::Tab
        } else if separates(',') {
            Self::Comma
        } else {
            Self::Spaces
        }
    }

    /// Replaces `cells` by those of `line`. Empty cells at the end are left out.
    pub fn split_into<'a>(self, line: &'a str, cells: &mut Vec<Cell<'a>>) {
        cells.clear();
        let marks = match self {
            Self::Comma => *b",,",
            Self::Semicolon => *b";;",
            Self::Tab => *b"\t\t",
            Self::Spaces => *b" \t",
        };
        let mut push = |text: &'a str| {
            let text = text.trim();
            match text.strip_prefix('"').and_then(|text| text.strip_suffix('"')) {
                Some(text) => cells.push(Cell { text: text.trim(), quoted: true }),
                None if text.is_empty() && self == Self::Spaces => {}
                None => cells.push(Cell { text, quoted: false }),
            }
        };
        let (mut start, mut in_quotes) = (0, false);
        for at in memchr::memchr3_iter(marks[0], marks[1], b'"', line.as_bytes()) {
            if line.as_bytes()[at] == b'"' {
                in_quotes = !in_quotes;
            } else if !in_quotes {
                push(&line[start..at]);
                start = at + 1;
            }
        }
        push(&line[start..]);
        while cells.len() > 1 && cells.last().is_some_and(|cell| cell.text.is_empty()) {
            cells.pop();
        }
    }

    pub fn split(self, line: &str) -> Vec<Cell<'_>> {
        let mut cells = Vec::new();
        self.split_into(line, &mut cells);
        cells
    }
}
