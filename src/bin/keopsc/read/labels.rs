//! Class labels: one number or one name for each point.

use std::collections::HashMap;
use std::fmt::Display;

use unicode_normalization::UnicodeNormalization;

use super::table::{self, Line, Separator};
use crate::array::{Array, shape_text};
use crate::failure::{Failure, Result, bad_input, counted};

/// As R, pandas and spreadsheets write a missing value. `None`, `?` and `-` may well name a class.
const MISSING: [&str; 5] = ["", "NA", "N/A", "<NA>", "NULL"];

/// The lines of a title and a header.
const MOST_ABOVE: usize = 8;

#[derive(Debug)]
pub struct Labels {
    /// In order: by value if all are numbers, and otherwise by name.
    pub classes: Vec<String>,
    /// For each point, the place of its class.
    pub of_rows: Vec<u32>,
}

/// Whether a cell has no label.
pub fn is_unlabelled(text: &str) -> bool {
    MISSING.contains(&text) || table::is_spreadsheet_error(text) || text.parse::<f64>().is_ok_and(f64::is_nan)
}

/// As a code has: `007`.
pub fn has_leading_zero(text: &str) -> bool {
    matches!(text.as_bytes(), [b'0', b'0'..=b'9', ..])
}

/// The plain spelling of a whole number such as `2.0`. A code or a long integer is no such number.
pub fn whole(text: &str) -> Option<String> {
    let value = table::with_decimal_mark(text, '.')
        .filter(|_| !text.contains(','))
        .or_else(|| text.strip_suffix(",0")?.parse().ok())?;
    // Adding 0 turns -0 into 0.
    (value.fract() == 0.0 && value.abs() < 2f64.powi(53) && !has_leading_zero(text))
        .then(|| (value + 0.0).to_string())
}

/// What is left of a word without its letter case, the encoding of its accents and a stray full stop.
pub fn folded(text: &str) -> String {
    let word = text.trim().strip_suffix('.').filter(|rest| rest.ends_with(char::is_alphabetic));
    word.unwrap_or(text.trim()).nfkc().flat_map(char::to_lowercase).collect()
}

/// The class that a label names: itself, or else the only one with its value or its letters.
pub fn class_named(classes: &[String], label: &str) -> Option<usize> {
    let value = |text: &str| {
        text.parse::<f64>()
            .ok()
            .filter(|_| !has_leading_zero(text) && text.len() < 16 || text.contains(['.', 'e']))
    };
    let is_alike = |class: &str| {
        folded(class) == folded(label) || value(class).is_some_and(|own| value(label) == Some(own))
    };
    let mut alike = (0..classes.len()).filter(|&class| is_alike(&classes[class]));
    classes
        .iter()
        .position(|class| class == label)
        .or_else(|| alike.next().filter(|_| alike.next().is_none()))
}

/// Takes off the apostrophe of [`needs_apostrophe`].
pub fn unguarded(text: &str) -> &str {
    text.strip_prefix('\'').filter(|rest| needs_apostrophe(rest)).unwrap_or(text)
}

/// Whether a label is saved after an apostrophe. A spreadsheet would take it for a formula, or drop its own apostrophe.
pub fn needs_apostrophe(label: &str) -> bool {
    let is_formula =
        |text: &str| text.trim_start().starts_with(['=', '+', '-', '@']) || text.starts_with(['\t', '\r']);
    is_formula(label.trim_start_matches('\''))
        && !label.replacen(',', ".", 1).parse::<f64>().is_ok_and(f64::is_finite)
}

/// Gives each different label a number, as they come.
#[derive(Default)]
pub struct Numbering {
    numbers: HashMap<String, u32>,
    of_rows: Vec<u32>,
}

impl Numbering {
    pub fn push(&mut self, name: &str, place: impl Fn() -> String) -> Result<()> {
        if !self.numbers.contains_key(name) {
            if is_unlabelled(name) {
                let shown = if name.is_empty() { "empty".into() } else { format!("`{name}`") };
                return Err(bad_input!("{}: the label is {shown}, which marks a missing value", place())
                    .fix("remove that point, or give it a class"));
            } else if name.contains(char::REPLACEMENT_CHARACTER) {
                return Err(bad_input!("{}: the label `{name}` has a letter that is not in UTF-8", place())
                    .fix("save the file as UTF-8"));
            }
            self.numbers.insert(name.to_owned(), self.numbers.len() as u32);
        }
        self.of_rows.push(self.numbers[name]);
        Ok(())
    }

    /// Labels stay as they are written, unless all are whole numbers.
    pub fn finish(self) -> Labels {
        let Self { numbers, mut of_rows } = self;
        let are_whole = numbers.keys().all(|name| whole(name).is_some());
        let names = numbers
            .into_iter()
            .map(|(name, number)| (whole(&name).filter(|_| are_whole).unwrap_or(name), number));
        let mut sorted: Vec<_> =
            names.map(|(name, number)| (name.parse::<f64>().ok(), name, number)).collect();
        if sorted.iter().any(|(value, ..)| value.is_none()) {
            sorted.iter_mut().for_each(|(value, ..)| *value = None);
        }
        sorted.sort_by(|first, second| first.partial_cmp(second).expect("no value is NaN"));
        let (mut classes, mut places) = (Vec::new(), vec![0; sorted.len()]);
        for (_, name, number) in sorted {
            classes.extend((classes.last() != Some(&name)).then_some(name));
            places[number as usize] = classes.len() as u32 - 1;
        }
        of_rows.iter_mut().for_each(|number| *number = places[*number as usize]);
        Labels { classes, of_rows }
    }
}

impl Labels {
    pub fn of_numbers(array: &Array, points: usize) -> Result<Self> {
        check_shape(&array.shape, points)?;
        // Adding 0 turns -0 into 0.
        Self::of_names(array.values().map(|value| (value + 0.0).to_string()), |row| {
            format!("row {row} (counting from 0)")
        })
    }

    /// `place` says where the label of a row stands.
    pub fn of_names<S: AsRef<str>>(
        names: impl Iterator<Item = S>,
        place: impl Fn(usize) -> String,
    ) -> Result<Self> {
        let mut numbering = Numbering::default();
        for (row, name) in names.enumerate() {
            numbering.push(name.as_ref(), || place(row))?;
        }
        Ok(numbering.finish())
    }

    /// What may be a mistake in them.
    pub fn doubts(&self) -> Vec<String> {
        let (mut spellings, mut doubts) = (HashMap::new(), Vec::new());
        // Single letters in both cases are the classes of handwriting.
        for class in self.classes.iter().filter(|class| class.chars().nth(1).is_some()) {
            if let Some(other) = spellings.insert(folded(class), class) {
                doubts.push(format!(
                    "`{other}` and `{class}` are taken as two classes; if they are one, spell them alike"
                ));
            }
        }
        let (classes, rows) = (self.classes.len(), self.of_rows.len());
        if classes > 20 && 4 * classes > rows {
            doubts.push(format!(
                "there are {classes} classes for {rows} rows; the labels may be measurements or identifiers"
            ));
        }
        doubts
    }

    /// A table of numbers, or one name on each line. A name looks like a header, so the number of points tells them apart.
    pub fn of_text(text: &str, points: usize, file: &dyn Display) -> Result<Self> {
        let mut lines = records(text)?;
        lines.retain(|line| !table::is_empty(line.text));
        lines.retain(|line| Separator::announced(line.text).is_none() && !line.text.starts_with("```"));
        if lines.len() > points {
            lines.retain(|line| !line.text.starts_with("# ") && line.text.trim() != "#");
        }
        // Names may stand above the numbers as a title would, but not among them.
        let is_numeric = |line: &Line| cells(line).last().is_some_and(|cell| table::resembles_value(cell));
        let above_numbers = lines.iter().take_while(|line| !is_numeric(line)).count();
        let numbers = (above_numbers < lines.len()).then(|| table::parse(text, file));
        let is_all_numbers = above_numbers <= 1 && lines[above_numbers..].iter().all(is_numeric);
        match numbers {
            Some(Ok(array)) if is_all_numbers || lines.len() != points => {
                let labels = Self::of_numbers(&array, points)?;
                // The numbers end the lines, or fill the last. Their spelling is part of them.
                let words = |line: &Line| {
                    let text = table::uncommented(line.text);
                    Separator::of(text)
                        .split(text)
                        .iter()
                        .map(|cell| cell.text.to_owned())
                        .collect::<Vec<_>>()
                };
                let mut rows = lines
                    .iter()
                    .rev()
                    .map(words)
                    .filter(|words| words.last().is_some_and(|word| table::is_number(word)));
                let mut texts: Vec<String> = match array.rows() {
                    1 => rows.next().into_iter().flatten().rev().take(points).collect(),
                    _ => rows.filter_map(|mut words| words.pop()).take(points).collect(),
                };
                texts.reverse();
                let is_same = texts.len() == points
                    && texts.iter().zip(array.values()).all(|(text, value)| text.parse() == Ok(value));
                if is_same { Self::of_names(texts.iter(), |row| format!("row {row}")) } else { Ok(labels) }
            }
            Some(Err(failure))
                if lines.iter().skip(1).all(|line| cells(line).iter().all(|cell| table::is_number(cell))) =>
            {
                Err(failure)
            }
            _ => Self::of_lines(&lines, points, file),
        }
    }

    fn of_lines(lines: &[Line], points: usize, file: &dyn Display) -> Result<Self> {
        let above = lines.len().checked_sub(points).filter(|&above| above <= MOST_ABOVE).unwrap_or(0);
        let (preamble, rows) = lines.split_at(above);
        // pandas leaves its index column unnamed, and R gives it no cell in the header.
        let has_index =
            preamble.last().zip(rows.first()).is_some_and(|(header, row)| match &cells(header)[..] {
                [first, _] => ["", "Unnamed: 0"].contains(&first.as_str()),
                [_] => header.text.starts_with('"') && quoted_pair(row).is_some(),
                _ => false,
            });
        let split = |line: &Line| quoted_pair(line).filter(|_| has_index).unwrap_or_else(|| cells(line));
        let name = |line: &Line| match (&mut split(line)[..], has_index) {
            ([name], false) | ([_, name], true) => Ok(std::mem::take(name)),
            ([_], true) => Ok(String::new()),
            (cells, _) => Err(bad_input!("line {} has {}", line.number, counted(cells.len(), "cell"))
                .fix("give one label on each line, in quotes if it has a comma")),
        };
        let names = rows.iter().map(name).collect::<Result<Vec<_>>>()?;
        let headers: Vec<String> =
            preamble.iter().filter(|_| !has_index).filter_map(|line| cells(line).pop()).collect();
        if names.len() != points || headers.iter().any(|header| names.contains(header)) {
            return Err(miscounted(lines.len(), points).fix("give one label on each line"));
        }
        match (headers.last(), names.split_first()) {
            (Some(_), _) if above > 1 => tracing::warn!(
                "{file}: the labels are taken to start on line {}",
                preamble[above - 1].number + 1
            ),
            (Some(header), _) => tracing::info!("{file}: `{header}` is taken as the header"),
            (None, Some((first, rest))) if !has_index && rest.len() > 20 && !rest.contains(first) => {
                tracing::warn!(
                    "{file}: `{first}` is taken as a class of one point; if it is a header, a label is missing"
                );
            }
            _ => {}
        }
        let names = names.iter().map(|name| unguarded(name));
        Self::of_names(names, |row| format!("line {}", rows[row].number))
    }
}

/// The lines, each joined with those that a quoted cell of it runs on into.
fn records(text: &str) -> Result<Vec<Line<'_>>> {
    let is_odd = |line: &Line| line.text.matches('"').count() % 2 == 1;
    // In `5" disk`, the mark opens nothing.
    let starts_cell = |line: &Line| {
        let before = line.text.split('"').next().unwrap_or_default();
        before.is_empty() || before.ends_with([',', ';', '\t'])
    };
    let offset = |line: &Line| line.text.as_ptr().addr() - text.as_ptr().addr();
    let (mut lines, mut records) = (table::every_line(text), Vec::new());
    while let Some(mut line) = lines.next() {
        if is_odd(&line) && starts_cell(&line) {
            let last = lines.find(is_odd).ok_or_else(|| {
                bad_input!("line {}: a quote is never closed", line.number)
                    .fix("close it, and write a quote inside a label twice")
            })?;
            line.text = &text[offset(&line)..offset(&last) + last.text.len()];
        }
        records.push(line);
    }
    Ok(records)
}

/// The cells of a line, without their quotes. Spaces separate nothing, since a name may have them.
fn cells(line: &Line) -> Vec<String> {
    let unquoted: String = line.text.split('"').step_by(2).collect();
    let marks = [(';', Separator::Semicolon), ('\t', Separator::Tab)];
    let separator =
        marks.into_iter().find(|&(mark, _)| unquoted.contains(mark)).map_or(Separator::Comma, |(_, by)| by);
    let name =
        |cell: table::Cell| if cell.quoted { cell.text.replace("\"\"", "\"") } else { cell.text.to_owned() };
    separator.split(line.text).into_iter().map(name).collect()
}

/// The cells of `"1" "cat"`, as R's `write.table` gives a row.
fn quoted_pair(line: &Line) -> Option<Vec<String>> {
    match Separator::Spaces.split(line.text)[..] {
        [index, name] if index.quoted && name.quoted => Some(vec![index.text.into(), name.text.into()]),
        _ => None,
    }
}

pub fn check_shape(shape: &[usize], points: usize) -> Result<()> {
    if shape.iter().filter(|&&len| len != 1).count() > 1 {
        return Err(bad_input!("the labels have shape {}", shape_text(shape))
            .fix("give one label for each point; for targets of several columns, fit without --classify"));
    }
    let count = shape.iter().product();
    if count == points { Ok(()) } else { Err(miscounted(count, points)) }
}

fn miscounted(labels: usize, points: usize) -> Failure {
    bad_input!("there are {} for {}", counted(labels, "label"), counted(points, "point"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str, points: usize) -> std::result::Result<String, String> {
        let labels = Labels::of_text(text, points, &"labels").map_err(|failure| failure.to_string())?;
        Ok(labels
            .of_rows
            .iter()
            .map(|&class| labels.classes[class as usize].as_str())
            .collect::<Vec<_>>()
            .join("|"))
    }

    #[test]
    fn names_are_read_as_they_are_saved() {
        for text in [
            "big cat\nC #1\nbig cat",
            "label\r\nbig cat \r\n\"C #1\"\r\n\r\nbig cat\r\n",
            "# from a survey\nbig cat;\nC #1;\nbig cat;\n",
            "Survey, 2024\n\nkind\nbig cat\nC #1\nbig cat\n",
            ",kind\n0,big cat\n1,C #1\n2,big cat\n",
            "\"\",\"x\"\n\"1\",\"big cat\"\n\"2\",\"C #1\"\n\"3\",\"big cat\"\n",
            "\"x\"\n\"1\" \"big cat\"\n\"2\" \"C #1\"\n\"3\" \"big cat\"\n",
        ] {
            assert_eq!(read(text, 3).as_deref(), Ok("big cat|C #1|big cat"), "{text:?}");
        }
        assert_eq!(read("\"a, \"\"b\"\"\"\n-\n+\n", 3).as_deref(), Ok("a, \"b\"|-|+"));
        assert_eq!(read("kind\n\"a\n\nb\"\n5\" disk\nc", 3).as_deref(), Ok("a\n\nb|5\" disk|c"));
        assert_eq!(read("ten\njack\n2\n3", 4).as_deref(), Ok("ten|jack|2|3"));
        assert_eq!(read("1st\n2nd\n1st", 3).as_deref(), Ok("1st|2nd|1st"));
        assert_eq!(read("-\n+\n-", 3).as_deref(), Ok("-|+|-"));
    }

    #[test]
    fn numbers_are_one_class_however_they_are_spelled_and_sort_by_value() {
        for text in ["10\n2.0\n-0\n2\n", "Title\ndigit\n1e1\n2\n0\n2\n", "10,2,0,2"] {
            assert_eq!(read(text, 4).as_deref(), Ok("10|2|0|2"), "{text:?}");
            assert_eq!(Labels::of_text(text, 4, &"labels").unwrap().classes, ["0", "2", "10"]);
        }
    }

    #[test]
    fn codes_and_fractions_keep_their_spelling() {
        for labels in ["01234|1234|007", "1.10|1.1|2.0", "9007199254740993|9007199254740992|1"] {
            assert_eq!(read(&format!("code\n{}", labels.replace('|', "\n")), 3).as_deref(), Ok(labels));
        }
    }

    #[test]
    fn missing_and_miscounted_labels_are_refused() {
        for (text, part) in [
            ("a\nNA\nb", "line 2: the label is `NA`"),
            ("a\n\"\"\nb", "line 2: the label is empty"),
            ("1\nnan\n2", "row 1 (counting from 0): the label is `NaN`"),
            ("1\nNA\n2", "line 2"),
            ("1\n#DIV/0!\n2", "line 2: the label is `#DIV/0!`"),
            ("a\n\nb", "2 labels for 3 points"),
            ("a\nb\na\nb", "4 labels for 3 points"),
            ("digit\n1\n2", "2 labels for 3 points"),
            ("1,a\n2,b\n3,a", "line 1 has 2 cells"),
            ("1,0.5\n0,1\n1,0", "shape (3, 2)"),
            ("a\n\"b\nc", "line 2: a quote is never closed"),
            ("", "0 labels for 3 points"),
        ] {
            let message = read(text, 3).unwrap_err();
            assert!(message.contains(part), "{text:?}: {message}");
        }
    }
}
