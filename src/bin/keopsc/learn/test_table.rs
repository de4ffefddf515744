//! The table of `predict MODEL TABLE`: the points and the true targets in it, and the table of predictions.

use std::io::{self, Write};
use std::path::Path;
use std::rc::Rc;

use keopsc::Float;
use keopsc::solve::Model;

use super::features::{self, Encoded, Feature, Kind, Record};
use super::score::Truth;
use super::targets::{self, Known};
use super::training_table::{chosen, name_of};
use crate::array::Array;
use crate::failure::{Failure, Result, bad_input};
use crate::read::frame::{Frame, Names, profiles};
use crate::source;
use crate::write::labels::cell;

pub struct TestTable {
    frame: Box<dyn Frame>,
    pub points: Rc<Array>,
    /// The targets that it has, and their rows.
    pub truth: Option<(Truth, Vec<usize>)>,
    /// The columns that go to the output.
    kept: Vec<usize>,
}

/// The column of a name that `fit` gave. In a table with no header, that is its number.
fn column_of(frame: &dyn Frame, name: &str) -> Result<usize> {
    let number = name.parse::<usize>().ok().and_then(|number| number.checked_sub(1));
    let unnamed = number.filter(|&column| frame.names().get(column).is_some_and(String::is_empty));
    unnamed.map_or_else(|| frame.names().find(name), Ok)
}

impl TestTable {
    pub fn load<T: Float>(source: &Path, keep: &[String], model: &Model<T>) -> Result<Self> {
        let (frame, all) = source::frame(source)?;
        let (kept, own) = (chosen(&*frame, keep, "--keep")?, &*frame);
        let number = |name: String| Feature { name, kind: Kind::Number { fill: None } };
        let mut features: Vec<Feature> = match (Record::of(model), model.features()) {
            (Some(record), _) => record.features,
            (None, []) if all.len() == model.dim() => {
                all.iter().map(|&column| name_of(own, column).map(number)).collect::<Result<_>>()?
            }
            (None, []) => {
                return Err(bad_input!(
                    "the model has no names for its {} columns, and the table has {}",
                    model.dim(),
                    all.len()
                )
                .fix("choose them, in the order of the training points, as in TABLE:a,b"));
            }
            (None, names) => names.iter().cloned().map(number).collect(),
        };
        let columns =
            features.iter().map(|feature| column_of(own, &feature.name)).collect::<Result<Vec<_>>>()?;
        let found = profiles(own, &columns, |_| true)?;
        let Encoded { points, filled, warnings } =
            features::encode((own, &columns), (&mut features, &found), |_| true, false)?;
        if points.rows() == 0 {
            return Err(Failure::input("the table has no rows"));
        }
        warnings
            .into_iter()
            .chain(features::filled_in(&features, &filled))
            .for_each(|warning| tracing::warn!("{warning}"));

        let names = &model.targets()
            [..if model.classes().is_empty() { model.targets().len() } else { model.targets().len().min(1) }];
        let targets: Option<Vec<usize>> = names.iter().map(|name| column_of(own, name).ok()).collect();
        let targets = targets.filter(|targets| !targets.is_empty());
        let truth = targets
            .map(|targets| targets::read(own, &targets, Some(!model.classes().is_empty())))
            .transpose()?;
        let truth = truth.filter(|own| own.1.contains(&true)).map(|(known, has_target)| {
            let truth = match known {
                Known::Values(values) => Truth::Values(Rc::new(values)),
                Known::Labels(labels) => Truth::of_labels(labels, model.classes()),
            };
            (truth, (0..has_target.len()).filter(|&row| has_target[row]).collect())
        });
        Ok(Self { frame, points: Rc::new(points), truth, kept })
    }

    /// The kept columns, and then those of `names`, whose cells `predicted` gives for each row.
    pub fn write(
        &self,
        (names, separator): (&[String], char),
        predicted: impl Fn(usize) -> Vec<String>,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let mut line =
            |cells: Vec<String>| writeln!(out, "{}", cells.join(separator.encode_utf8(&mut [0; 4])));
        let outputs: Names = names.iter().cloned().collect();
        let header = self.kept.iter().map(|&column| match &*self.frame.names()[column] {
            "" => format!("column_{}", column + 1),
            name if outputs.position(name).is_some() => format!("{name}_true"),
            name => name.to_owned(),
        });
        line(header.chain(names.iter().cloned()).map(|name| cell(&name).into()).collect())?;
        if self.kept.is_empty() {
            return (0..self.points.rows()).try_for_each(|row| line(predicted(row)));
        }
        let (mut rows, mut written) = (0..self.points.rows(), Ok(()));
        let scanned = self.frame.scan(&self.kept, &mut |row| {
            let number = rows.next().ok_or_else(|| Failure::job("the table has changed"))?;
            let kept = (0..self.kept.len()).map(|chosen| row.cell(chosen));
            if kept.clone().any(|text| text.contains(char::REPLACEMENT_CHARACTER)) {
                return Err(bad_input!(
                    "{} of the table has a letter that is not in UTF-8: save it as UTF-8",
                    row.place
                ));
            }
            written = line(kept.map(|text| cell(text).into()).chain(predicted(number)).collect());
            written.as_ref().map_err(Failure::job).copied()
        });
        written.and(scanned.map_err(|failure| io::Error::other(failure.to_string())))
    }
}
