//! The training data of `fit TABLE`: which columns are used, and what is said of that.

use std::path::Path;

use super::features::{self, Encoded, Feature, Kind, Wish};
use super::targets::{self, Known};
use crate::array::Array;
use crate::failure::{Failure, Result, bad_input, counted};
use crate::options::FitOptions;
use crate::read::frame::{self, Frame, Names, Row, profiles};
use crate::read::table::shown;
use crate::source;

pub struct TrainingTable {
    pub points: Array,
    pub targets: Known,
    pub target_names: Vec<String>,
    pub weights: Option<Array>,
    pub features: Vec<Feature>,
    /// What was done, for the user.
    pub lines: Vec<String>,
}

/// The columns of an option's values, each once.
pub fn chosen(frame: &dyn Frame, selections: &[String], option: &str) -> Result<Vec<usize>> {
    let mut columns = Vec::new();
    for selection in selections {
        for column in frame::select(frame.names(), selection).map_err(|failure| failure.within(option))? {
            columns.extend((!columns.contains(&column)).then_some(column));
        }
    }
    Ok(columns)
}

/// Its name, or with no header its number.
pub fn name_of(frame: &dyn Frame, column: usize) -> Result<String> {
    match &*frame.names()[column] {
        "" => Ok((column + 1).to_string()),
        name if name.contains(char::REPLACEMENT_CHARACTER) => {
            Err(bad_input!("the name {} has a letter that is not in UTF-8", shown(name))
                .fix("save the file as UTF-8"))
        }
        name => frame.names().find(name).map(|_| name.to_owned()),
    }
}

/// Says of each row in turn whether it has a target.
fn with_target(has_target: &[bool]) -> impl FnMut(Row<'_>) -> bool {
    let mut rest = has_target.iter();
    move |_| rest.next() == Some(&true)
}

impl TrainingTable {
    pub fn load(source: &Path, options: &FitOptions) -> Result<Self> {
        let (frame, all) = source::frame(source)?;
        let frame = &*frame;
        let weights = Vec::from_iter(options.weights.iter().map(|name| name.to_string_lossy().into_owned()));
        let [target, named, dropped, categorical, weights] = [
            (&options.target, "--target"),
            (&options.features, "--features"),
            (&options.drop, "--drop"),
            (&options.categorical, "--categorical"),
            (&weights, "--weights"),
        ]
        .map(|(selections, option)| chosen(frame, selections, option));
        let (target, named, dropped, categorical, weights) =
            (target?, named?, dropped?, categorical?, weights?);
        let target_names = target.iter().map(|&column| name_of(frame, column)).collect::<Result<Vec<_>>>()?;
        let target_index: Names = target_names.iter().cloned().collect();
        let is_target = |column: usize| {
            target.contains(&column) || target_index.position(&frame.names()[column]).is_some()
        };
        if let Some(&column) = named.iter().find(|&&column| is_target(column)) {
            return Err(bad_input!("{} is the target, and among the features", frame.describe(column))
                .fix("leave it out of --features"));
        } else if options.classify && target.len() > 1 {
            return Err(Failure::input("a classifier has one column of labels").fix("give one --target"));
        }
        let is_label = options.classify || matches!(target[..], [only] if categorical.contains(&only));
        let (targets, has_target) = targets::read(frame, &target, is_label.then_some(true))?;
        let rows = has_target.iter().filter(|&&has| has).count();
        if rows == 0 {
            return Err(bad_input!("no row has a value for {}", target_names.join(", ")));
        }

        let mut columns = if named.is_empty() { all } else { named.clone() };
        columns
            .retain(|&column| !is_target(column) && !dropped.contains(&column) && !weights.contains(&column));
        let (mut used, mut found, mut features, mut left_out) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let has_header = frame.names().iter().any(|name| !name.is_empty());
        for (&column, profile) in columns.iter().zip(profiles(frame, &columns, with_target(&has_target))?) {
            let is_categorical = categorical.contains(&column);
            let wish = Wish { is_named: is_categorical || named.contains(&column), is_categorical };
            let name = if has_header { frame.names()[column].clone() } else { name_of(frame, column)? };
            let learned = Feature::learn(&name, &profile, wish).map_err(|failure| {
                failure.also("or leave the column out by --drop, or give it to --categorical")
            })?;
            match learned {
                Ok(feature) => {
                    features.push(Feature { name: name_of(frame, column)?, ..feature });
                    used.push(column);
                    found.push(profile);
                }
                Err(reason) if wish.is_named => {
                    return Err(bad_input!("{} cannot be used: it is {reason}", frame.describe(column)));
                }
                Err(reason) => left_out.push(format!(
                    "{} ({reason})",
                    if name.is_empty() { frame.describe(column) } else { name }
                )),
            }
        }
        if features.is_empty() {
            let reasons =
                if left_out.is_empty() { String::new() } else { format!(": {}", left_out.join(", ")) };
            return Err(bad_input!("no column is left as a feature{reasons}")
                .fix("name the columns to use by --features"));
        }
        let Encoded { points, filled, .. } =
            features::encode((frame, &used), (&mut features, &found), with_target(&has_target), true)?;

        let without = has_target.len() - rows;
        let mut lines = vec![format!("table: {}, target {}", counted(rows, "row"), target_names.join(", "))];
        lines.extend((without > 0).then(|| format!("left out: {} with no target", counted(without, "row"))));
        lines.extend(describe(&features));
        lines.extend(features::filled_in(&features, &filled));
        lines.extend((!left_out.is_empty()).then(|| format!("left out: {}", left_out.join(", "))));
        let weights = weights.first().map(|&column| weights_of(frame, column, &has_target)).transpose()?;
        Ok(Self { points, targets, target_names, weights, features, lines })
    }
}

fn weights_of(frame: &dyn Frame, column: usize, has_target: &[bool]) -> Result<Array> {
    let (Known::Values(given), has_weight) = targets::read(frame, &[column], Some(false))? else {
        unreachable!("they are no labels")
    };
    let mut given = given.values();
    let all = has_weight.iter().map(|&has| has.then(|| given.next()).flatten());
    let kept: Option<Vec<f64>> = all.zip(has_target).filter(|own| *own.1).map(|own| own.0).collect();
    let kept = kept.ok_or_else(|| bad_input!("{} lacks the weight of some row", frame.describe(column)))?;
    Ok(Array::parsed(vec![kept.len()], kept, crate::array::Origin::Table))
}

/// A line for each kind of feature.
fn describe(features: &[Feature]) -> impl Iterator<Item = String> {
    let entry = |Feature { name, kind }: &Feature| match kind {
        Kind::Number { .. } => ("numbers", name.clone()),
        Kind::Date { .. } => ("dates", name.clone()),
        Kind::Category { levels, partial } => (
            "categories",
            format!("{name} ({}{})", if *partial { "the commonest " } else { "" }, levels.len()),
        ),
    };
    ["numbers", "dates", "categories"].into_iter().filter_map(move |kind| {
        let names: Vec<String> =
            features.iter().map(entry).filter(|own| own.0 == kind).map(|own| own.1).collect();
        (!names.is_empty()).then(|| format!("{kind}: {}", names.join(", ")))
    })
}
