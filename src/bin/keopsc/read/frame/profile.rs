//! Learns how each column is written. What has two readings is refused, never guessed.

use rustc_hash::FxHashMap;

use super::{Frame, Place, Row, bad_cell, dates};
use crate::failure::{Failure, Result, bad_input};
use crate::read::labels::has_leading_zero;
use crate::read::table::{boolean, is_absent, is_integer, resembles_value, shown, with_decimal_mark};

/// A column with more different cells is not counted further.
const MOST_LEVELS: usize = 1000;
/// More different cells than this, if they look like numbers, are no categories.
const FEW_LEVELS: usize = 20;
const MARKS: [char; 2] = ['.', ','];

#[derive(Clone, Copy, PartialEq)]
pub enum Reading {
    /// With this decimal mark.
    Number(char),
    Boolean,
    Date {
        is_day_first: bool,
    },
}

impl Reading {
    pub fn value(self, text: &str) -> Option<f64> {
        match self {
            Self::Number(mark) => with_decimal_mark(text, mark),
            Self::Boolean => boolean(text),
            Self::Date { is_day_first } => dates::parse(text, is_day_first),
        }
    }
}

type Witness = Option<(Place, String)>;

fn note(witness: &mut Witness, place: Place, text: &str) {
    witness.get_or_insert_with(|| (place, text.to_owned()));
}

#[derive(Default)]
pub struct Profile {
    /// For messages.
    column: String,
    pub rows: usize,
    /// The cells that are not missing, and how many of those are of each kind.
    pub present: usize,
    numbers: usize,
    integers: usize,
    /// Those, and the likes of `2.0`.
    wholes: usize,
    booleans: usize,
    /// With the month first, and with the day first.
    dates: [usize; 2],
    /// Those that start like a number.
    measures: usize,
    /// How often each cell occurs, unless there are too many.
    levels: FxHashMap<String, usize>,
    /// A cell that needs each decimal mark, and one that can be read with either: `1,234`.
    marks: [Witness; 2],
    either_mark: Witness,
    /// The mark that the other columns need, if they agree.
    table_mark: Option<char>,
    is_continental: bool,
    either_order: Witness,
    not_number: Witness,
    not_date: Witness,
    /// Whether some integer is written as a code is: `007`.
    pub has_codes: bool,
    /// Of the whole numbers, their squares and their cubes.
    power_sums: [u64; 3],
}

/// Of the rows that are `kept`.
pub fn profiles(
    frame: &dyn Frame,
    columns: &[usize],
    mut kept: impl FnMut(Row<'_>) -> bool,
) -> Result<Vec<Profile>> {
    let is_continental = frame.is_continental();
    let new =
        |&column: &usize| Profile { column: frame.describe(column), is_continental, ..Profile::default() };
    let mut all: Vec<Profile> = columns.iter().map(new).collect();
    frame.scan(columns, &mut |row| {
        if kept(row) {
            all.iter_mut().enumerate().for_each(|(chosen, own)| own.see(row.place, row.cell(chosen)));
        }
        Ok(())
    })?;
    let is_needed =
        |mark: usize| all.iter().any(|own| own.numbers == own.present && own.marks[mark].is_some());
    let mark = (is_needed(0) != is_needed(1)).then(|| MARKS[usize::from(is_needed(1))]);
    all.iter_mut().for_each(|own| own.table_mark = mark);
    Ok(all)
}

fn add_powers(sums: [u64; 3], value: u64) -> [u64; 3] {
    std::array::from_fn(|power| sums[power].wrapping_add(value.wrapping_pow(power as u32 + 1)))
}

impl Profile {
    fn see(&mut self, place: Place, text: &str) {
        self.rows += 1;
        if self.levels.len() <= MOST_LEVELS {
            match self.levels.get_mut(text) {
                Some(count) => *count += 1,
                None => _ = self.levels.insert(text.to_owned(), 1),
            }
        }
        if is_absent(text) {
            return;
        }
        self.present += 1;
        // Once most cells are of no one kind, the column is text.
        let may_be = |count: usize| self.present < 100 || 4 * count > self.present;
        let (may_be_number, may_be_date) = (may_be(self.numbers), may_be(self.dates[0].max(self.dates[1])));
        self.measures += usize::from(resembles_value(text));
        if may_be_number && self.see_number(place, text) {
            self.numbers += 1;
            return note(&mut self.not_date, place, text);
        }
        note(&mut self.not_number, place, text);
        self.booleans += usize::from(boolean(text).is_some());
        if may_be_date {
            let day_first = dates::parse(text, true);
            let month_first =
                if dates::may_have_two_readings(text) { dates::parse(text, false) } else { day_first };
            self.dates[0] += usize::from(month_first.is_some());
            self.dates[1] += usize::from(day_first.is_some());
            match (day_first, month_first) {
                (None, None) => note(&mut self.not_date, place, text),
                (Some(one), Some(other)) if one != other => note(&mut self.either_order, place, text),
                _ => {}
            }
        }
    }

    fn see_number(&mut self, place: Place, text: &str) -> bool {
        let digits = text.strip_suffix(".0").or(text.strip_suffix(",0")).unwrap_or(text);
        if is_integer(digits) {
            self.wholes += 1;
            self.power_sums = add_powers(self.power_sums, digits.parse().unwrap_or(u64::MAX));
        }
        if is_integer(text) {
            self.integers += 1;
            self.has_codes |= text.len() > 2 && has_leading_zero(text);
            return true;
        }
        if (0..2).any(|mark| self.marks[mark].is_some() && with_decimal_mark(text, MARKS[mark]).is_some()) {
            return true;
        }
        match MARKS.map(|mark| with_decimal_mark(text, mark)) {
            [None, None] => return false,
            [Some(one), Some(other)] if one == other => {}
            [Some(_), Some(_)] => note(&mut self.either_mark, place, text),
            [_, comma] => note(&mut self.marks[usize::from(comma.is_some())], place, text),
        }
        true
    }

    pub fn is_whole(&self) -> bool {
        self.wholes == self.present
    }

    pub fn is_numeric(&self) -> bool {
        self.numbers == self.present
    }

    /// Whether its dates can be read in only one order of day and month.
    pub fn shows_date_order(&self) -> bool {
        self.dates[0] != self.dates[1]
    }

    /// Whether it has each number from 0 or from 1 once, in any order.
    pub fn counts_rows(&self) -> bool {
        let sums_from = |first: u64| (first..).take(self.rows).fold([0; 3], add_powers);
        self.wholes == self.rows && (0..2).any(|first| sums_from(first) == self.power_sums)
    }

    /// The different cells, and how often each occurs, unless they are very many.
    pub fn levels(&self) -> Option<impl Iterator<Item = (&str, usize)>> {
        (self.levels.len() <= MOST_LEVELS).then(|| self.levels.iter().map(|(text, &count)| (&**text, count)))
    }

    /// `None` for text. `is_day_first` settles dates such as `1/2/2020`.
    pub fn reading(&self, is_day_first: Option<bool>) -> Result<Option<Reading>> {
        let (dates, present) = (self.dates[0].max(self.dates[1]), self.present);
        if self.numbers == present {
            return self.decimal_mark().map(|mark| Some(Reading::Number(mark)));
        } else if self.booleans == present {
            return Ok(Some(Reading::Boolean));
        } else if dates == present {
            let is_day_first = match (&self.either_order, self.dates[0] == self.dates[1]) {
                (Some(cell), true) => is_day_first.ok_or_else(|| {
                    self.fault(cell, "may have the day or the month first")
                        .fix("write the dates as 2020-01-31")
                })?,
                _ => self.dates[1] == present,
            };
            return Ok(Some(Reading::Date { is_day_first }));
        } else if 2 * dates > present {
            let failure = match &self.not_date {
                Some(cell) => self.fault(cell, "is not a date, as most of the column is"),
                None => bad_input!("{}: some dates have the day first, and some the month", self.column),
            };
            return Err(failure.fix("write the dates as 2020-01-31"));
        }
        let has_many = self.levels.len() > FEW_LEVELS;
        let has_units = || self.levels.keys().filter(|text| has_unit(text)).count() * 2 > self.levels.len();
        let is_spoilt = 10 * self.numbers >= 9 * present
            || has_many && (2 * self.numbers > present || 2 * self.measures > present && has_units());
        if is_spoilt { Err(self.first_text()) } else { Ok(None) }
    }

    /// The same for a column that must not be text.
    pub fn numeric(&self, is_day_first: Option<bool>) -> Result<Reading> {
        self.reading(is_day_first)?.ok_or_else(|| self.first_text())
    }

    fn first_text(&self) -> Failure {
        let (place, text) = self.not_number.as_ref().expect("not all are numbers");
        bad_cell(*place, &self.column, text)
    }

    fn fault(&self, (place, text): &(Place, String), what: &str) -> Failure {
        bad_input!("{place}, {}: {} {what}", self.column, shown(text))
    }

    fn decimal_mark(&self) -> Result<char> {
        match (&self.marks, &self.either_mark, self.table_mark) {
            ([Some(point), Some((place, comma))], ..) => Err(self
                .fault(point, &format!("has a decimal point, but {place} has a comma in {}", shown(comma)))
                .fix("use one decimal mark throughout")),
            ([None, Some(_)], ..) => Ok(','),
            ([Some(_), None], ..) | (_, None, _) => Ok('.'),
            (.., Some(mark)) => Ok(mark),
            (_, Some(cell), None) => match (cell.1.contains(','), self.is_continental, self.integers > 0) {
                (false, false, _) | (false, true, false) => Ok('.'),
                (true, true, false) => Ok(','),
                _ => Err(self.fault(cell, "may have a decimal mark or a thousands separator").fix(format!(
                    "write {}0 for a fraction, or save the numbers without digit grouping",
                    cell.1
                ))),
            },
        }
    }
}

/// `$5`, `12%` or `3.5 kg`.
fn has_unit(text: &str) -> bool {
    let bare = text.trim_matches(|c: char| "$€£¥%() ".contains(c));
    let bare =
        bare.rsplit_once(' ').filter(|own| own.1.chars().all(char::is_alphabetic)).map_or(bare, |own| own.0);
    bare != text && MARKS.iter().any(|&mark| with_decimal_mark(bare, mark).is_some())
}
