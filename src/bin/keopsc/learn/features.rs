//! Turns the columns of a table into features, in the same way at `fit` and at `predict`.

use std::collections::BTreeMap;

use keopsc::Float;
use keopsc::solve::Model;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::array::{Array, Origin};
use crate::failure::{Result, bad_input, counted};
use crate::read::frame::{Frame, Profile, Reading, Row, bad_cell, is_identifier};
use crate::read::labels::{folded, is_unlabelled, whole};
use crate::read::table::{is_absent, shown};
use crate::read::too_large;

/// A column with more categories keeps the commonest.
const MOST_LEVELS: usize = 16;

/// What a model keeps of its table, as JSON in its metadata.
#[derive(Serialize, Deserialize)]
pub struct Record {
    pub features: Vec<Feature>,
    /// What `fit` printed.
    pub summary: Vec<String>,
}

impl Record {
    pub fn of<T: Float>(model: &Model<'_, T>) -> Option<Self> {
        let record: Self = serde_json::from_str(model.metadata()).ok()?;
        (record.features.iter().map(Feature::width).sum::<usize>() == model.dim()).then_some(record)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Feature {
    pub name: String,
    #[serde(flatten)]
    pub kind: Kind,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Kind {
    /// `fill` stands for a missing value.
    Number { fill: Option<f64> },
    /// Seconds since 1970.
    Date { fill: Option<f64>, day_first: Option<bool> },
    /// One-hot, but two levels that are all share a column. `partial` says that there were others.
    Category { levels: Vec<String>, partial: bool },
}

/// Letter case does not tell categories apart, nor does `1.0` differ from `1`.
fn level_of(text: &str) -> Option<String> {
    let is_missing = is_unlabelled(&text.to_uppercase()) || ["?", ".", "\\N"].contains(&text);
    (!is_missing).then(|| whole(text).unwrap_or_else(|| folded(text)))
}

/// How the user wants a column taken.
#[derive(Clone, Copy)]
pub struct Wish {
    pub is_named: bool,
    pub is_categorical: bool,
}

impl Feature {
    /// The feature, or why the column is left out.
    pub fn learn(
        name: &str,
        profile: &Profile,
        wish: Wish,
    ) -> Result<std::result::Result<Self, &'static str>> {
        let is_key =
            is_identifier(name) && (profile.is_whole() || !profile.is_numeric()) && profile.present > 0;
        // A name such as `row` or `no` may well be data, unless no value comes twice.
        let is_unique = profile.levels().is_none_or(|levels| levels.count() == profile.rows);
        if !wish.is_named
            && (is_key && (is_unique || name.to_lowercase().contains("id"))
                || profile.rows > 2 && profile.counts_rows())
        {
            return Ok(Err("an identifier"));
        } else if profile.present == 0 {
            return Ok(Err("empty"));
        } else if !wish.is_named && profile.levels().is_some_and(|levels| levels.count() == 1) {
            return Ok(Err("constant"));
        }
        let is_code = profile.has_codes && profile.is_whole() && !wish.is_named;
        let kind = match if wish.is_categorical || is_code { None } else { profile.reading(None)? } {
            Some(Reading::Date { is_day_first }) => {
                Kind::Date { fill: None, day_first: profile.shows_date_order().then_some(is_day_first) }
            }
            Some(_) => Kind::Number { fill: None },
            None => match Self::categories(name, profile, wish)? {
                Some(kind) => kind,
                None => return Ok(Err("too many different values")),
            },
        };
        Ok(Ok(Self { name: name.to_owned(), kind }))
    }

    fn categories(name: &str, profile: &Profile, wish: Wish) -> Result<Option<Kind>> {
        let mut counts = BTreeMap::<String, usize>::new();
        for (text, count) in profile.levels().into_iter().flatten() {
            level_of(text).into_iter().for_each(|level| *counts.entry(level).or_default() += count);
        }
        let (different, mut counts) = (counts.len(), Vec::from_iter(counts));
        counts.sort_by_key(|level| std::cmp::Reverse(level.1));
        counts.truncate(if wish.is_categorical { different } else { MOST_LEVELS });
        let covered: usize = counts.iter().map(|level| level.1).sum();
        let is_too_varied = 2 * covered < profile.present || 2 * different > profile.present.max(8);
        if counts.is_empty() || is_too_varied && !wish.is_named {
            return Ok(None);
        } else if let Some((level, _)) =
            counts.iter().find(|level| level.0.contains(char::REPLACEMENT_CHARACTER))
        {
            return Err(bad_input!(
                "column {}: {} has a letter that is not in UTF-8",
                shown(name),
                shown(level)
            )
            .fix("save the file as UTF-8"));
        }
        let mut levels: Vec<String> = counts.into_iter().map(|level| level.0).collect();
        levels.sort();
        Ok(Some(Kind::Category { partial: levels.len() < different, levels }))
    }

    pub fn width(&self) -> usize {
        match &self.kind {
            Kind::Category { levels, partial: false } if levels.len() == 2 => 1,
            Kind::Category { levels, .. } => levels.len(),
            _ => 1,
        }
    }

    /// Of its columns in a point.
    pub fn names(&self) -> Vec<String> {
        let Kind::Category { levels, .. } = &self.kind else { return vec![self.name.clone()] };
        levels[levels.len() - self.width()..].iter().map(|level| format!("{}={level}", self.name)).collect()
    }

    /// `None` for a category.
    fn reading(&self, profile: &Profile) -> Result<Option<Reading>> {
        let (day_first, is_date) = match self.kind {
            Kind::Category { .. } => return Ok(None),
            Kind::Date { day_first, .. } => (day_first, true),
            Kind::Number { .. } => (None, false),
        };
        let reading = profile.numeric(day_first)?;
        if profile.present > 0 && matches!(reading, Reading::Date { .. }) != is_date {
            let [found, fitted] = if is_date { ["numbers", "dates"] } else { ["dates", "numbers"] };
            return Err(bad_input!(
                "column {} has {found}, and the model was fitted to {fitted}",
                shown(&self.name)
            ));
        }
        Ok(Some(reading))
    }
}

/// The points, and what happened to each feature's cells.
pub struct Encoded {
    pub points: Array,
    /// The cells that were missing.
    pub filled: Vec<usize>,
    pub warnings: Vec<String>,
}

/// `columns` has the column of each feature, and then any that `kept` looks at. With `learns`, a missing number gets its column's mean.
pub fn encode(
    (frame, columns): (&dyn Frame, &[usize]),
    (features, profiles): (&mut [Feature], &[Profile]),
    mut kept: impl FnMut(Row<'_>) -> bool,
    learns: bool,
) -> Result<Encoded> {
    let readings = features
        .iter()
        .zip(profiles)
        .map(|(own, profile)| own.reading(profile))
        .collect::<Result<Vec<_>>>()?;
    let (dim, mut values) = (features.iter().map(Feature::width).sum::<usize>(), Vec::new());
    values.try_reserve_exact(profiles[0].rows.saturating_mul(dim)).map_err(|_| too_large())?;
    let (mut filled, mut unknown) = (vec![0; features.len()], vec![None; features.len()]);
    // Each spelling is looked up once.
    let mut places = vec![FxHashMap::<String, Option<usize>>::default(); features.len()];
    frame.scan(columns, &mut |row| {
        for (chosen, feature) in features.iter().enumerate().take(if kept(row) { usize::MAX } else { 0 }) {
            let text = row.cell(chosen);
            match (&feature.kind, readings[chosen]) {
                (Kind::Category { levels, partial }, _) => {
                    let place = places[chosen].get(text).copied().unwrap_or_else(|| {
                        let place = level_of(text).and_then(|level| levels.binary_search(&level).ok());
                        places[chosen].extend(place.map(|_| (text.to_owned(), place)));
                        place
                    });
                    match place.is_none().then(|| level_of(text).is_none()) {
                        Some(true) => filled[chosen] += 1,
                        Some(false) if !partial => {
                            unknown[chosen].get_or_insert_with(|| (text.to_owned(), 0)).1 += 1
                        }
                        _ => {}
                    }
                    match feature.width() < levels.len() {
                        true => values.push(place.map_or(0.5, |place| place as f64)),
                        false => {
                            values.extend((0..levels.len()).map(|level| f64::from(place == Some(level))))
                        }
                    }
                }
                (Kind::Number { fill } | Kind::Date { fill, .. }, _)
                    if is_absent(text) && (learns || fill.is_some()) =>
                {
                    filled[chosen] += 1;
                    values.push(fill.unwrap_or(f64::NAN));
                }
                (_, reading) => {
                    let value =
                        reading.and_then(|reading| reading.value(text)).filter(|value| value.is_finite());
                    values.push(
                        value.ok_or_else(|| bad_cell(row.place, &frame.describe(columns[chosen]), text))?,
                    );
                }
            }
        }
        Ok(())
    })?;
    let mut first = 0;
    for feature in features.iter_mut().filter(|_| learns) {
        if let Kind::Number { fill } | Kind::Date { fill, .. } = &mut feature.kind {
            let known = || values[first..].iter().step_by(dim).filter(|value| !value.is_nan());
            let count = known().count() as f64;
            let mean = known().map(|value| value / count).sum();
            values[first..]
                .iter_mut()
                .step_by(dim)
                .filter(|value| value.is_nan())
                .for_each(|value| *value = mean);
            *fill = Some(mean);
        }
        first += feature.width();
    }
    let warning = |(feature, unknown): (&Feature, Option<(String, usize)>)| {
        let (text, rows) = unknown.map(|(text, rows)| (shown(&text), counted(rows, "row")))?;
        Some(format!(
            "column {}: categories that the model has not seen, such as {text}, count as missing in {rows}",
            shown(&feature.name)
        ))
    };
    let points = Array::parsed(vec![values.len() / dim, dim], values, Origin::Table);
    Ok(Encoded {
        points: Array {
            names: features.iter().flat_map(Feature::names).collect(),
            is_chosen: true,
            ..points
        },
        filled,
        warnings: features.iter().zip(unknown).filter_map(warning).collect(),
    })
}

/// The columns that were filled in, and how often.
pub fn filled_in(features: &[Feature], filled: &[usize]) -> Option<String> {
    let columns = features.iter().zip(filled).filter(|own| *own.1 > 0);
    let listed: Vec<String> = columns.map(|(feature, count)| format!("{} ({count})", feature.name)).collect();
    (!listed.is_empty()).then(|| format!("missing values filled in: {}", listed.join(", ")))
}
