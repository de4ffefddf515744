//! Finds columns by name, by number or by range.

use std::collections::HashMap;
use std::ops::Deref;

use crate::failure::{Failure, Result, bad_input};
use crate::read::labels::folded;
use crate::read::table::shown;

/// The most names in a message.
const MOST_LISTED: usize = 30;

/// `Body Mass` and `body_mass` have the same.
fn key(name: &str) -> String {
    folded(name).replace(|c: char| c.is_whitespace() || c == '_', "")
}

/// The names of a table's columns. A table may have a column for each gene, so they are indexed.
pub struct Names {
    all: Vec<String>,
    by_key: HashMap<String, Vec<usize>>,
}

impl FromIterator<String> for Names {
    fn from_iter<I: IntoIterator<Item = String>>(names: I) -> Self {
        let (all, mut by_key) = (Vec::from_iter(names), HashMap::<_, Vec<_>>::new());
        for (column, name) in all.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
            by_key.entry(key(name)).or_default().push(column);
        }
        Self { all, by_key }
    }
}

impl Deref for Names {
    type Target = [String];

    fn deref(&self) -> &[String] {
        &self.all
    }
}

impl Names {
    /// The columns of exactly this name, or else those whose names differ in letter case and spacing.
    fn matches(&self, name: &str) -> Vec<usize> {
        let alike = self.by_key.get(&key(name)).filter(|_| !name.is_empty()).cloned().unwrap_or_default();
        let exact: Vec<usize> = alike.iter().copied().filter(|&column| self[column] == name).collect();
        if exact.is_empty() { alike } else { exact }
    }

    /// The one column of this name.
    pub fn position(&self, name: &str) -> Option<usize> {
        if let [column] = self.matches(name)[..] { Some(column) } else { None }
    }

    /// The same, or why there is none.
    pub fn find(&self, name: &str) -> Result<usize> {
        match self.matches(name)[..] {
            [column] => Ok(column),
            [first, second, ..] => {
                Err(bad_input!("columns {} and {} are both named {}", first + 1, second + 1, shown(name))
                    .fix("rename one of them"))
            }
            [] => Err(absent(self, name)),
        }
    }
}

fn absent(names: &[String], name: &str) -> Failure {
    let fix = if names.iter().all(String::is_empty) {
        format!("the columns have no names: give their numbers, from 1 to {}, or --header yes", names.len())
    } else if names.iter().any(|name| name.contains(char::REPLACEMENT_CHARACTER)) {
        "the header has letters that are not in UTF-8: save the file as UTF-8".into()
    } else {
        format!("the columns are {}", listed(names))
    };
    bad_input!("there is no column {}", shown(name)).fix(fix)
}

/// Names, numbers from 1, and ranges of either, with commas between them: `lon,lat`, `2-5` or `jan..dec`.
pub fn select(names: &Names, selection: &str) -> Result<Vec<usize>> {
    let one = |text: &str| {
        let number = text.trim().parse().ok().filter(|number| (1..=names.len()).contains(number));
        names.find(text.trim()).or_else(|failure| number.map(|number: usize| number - 1).ok_or(failure))
    };
    let range = |text: &str| {
        let marks = ["..", ":", "-"].into_iter().flat_map(|mark| text.match_indices(mark));
        let mut ends =
            marks.filter_map(|(at, mark)| one(&text[..at]).ok().zip(one(&text[at + mark.len()..]).ok()));
        ends.find(|(first, last)| first <= last).map(|(first, last)| first..=last)
    };
    if let Some(column) = names.position(selection) {
        return Ok(vec![column]);
    }
    let mut columns = Vec::new();
    for item in selection.split(',') {
        columns
            .extend(one(item).map(|column| column..=column).or_else(|failure| range(item).ok_or(failure))?);
    }
    Ok(columns)
}

/// Whether the name is one that row numbers and keys get: `id`, `penguin_id`, `PassengerId`, or none.
pub fn is_identifier(name: &str) -> bool {
    const WHOLE: [&str; 8] = ["", "index", "idx", "row", "rowid", "rownames", "no", "unnamed:0"];
    let mut words = name.split(|c: char| !c.is_alphanumeric());
    let is_camel = ["Id", "ID"]
        .iter()
        .any(|end| name.strip_suffix(end).is_some_and(|rest| rest.ends_with(char::is_lowercase)));
    WHOLE.contains(&&*key(name)) || words.any(|word| word.eq_ignore_ascii_case("id")) || is_camel
}

pub fn listed(names: &[String]) -> String {
    let first: Vec<String> = names.iter().take(MOST_LISTED).map(|name| shown(name)).collect();
    first.join(", ") + if names.len() > MOST_LISTED { ", ..." } else { "" }
}
