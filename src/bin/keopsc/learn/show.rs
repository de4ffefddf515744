//! `keopsc show`.

use std::path::Path;

use keopsc::Float;
use keopsc::solve::{AnyModel, Model};

use super::features::{Kind, Record};
use super::summary::short;
use crate::failure::{Failure, Result, counted};
use crate::write::destination::print;

pub fn execute(path: &Path) -> Result<()> {
    let lines = match AnyModel::load(path)? {
        AnyModel::F32(model) => describe(&model),
        AnyModel::F64(model) => describe(&model),
        _ => return Err(Failure::job("the command line cannot use this kind of model")),
    };
    // A model may come from anyone, and its names must not steer the terminal.
    print(&lines.iter().map(|line| line.replace(char::is_control, " ") + "\n").collect::<String>())
}

fn describe<T: Float>(model: &Model<T>) -> Vec<String> {
    let kind = match (model.process(), model.classes().is_empty(), model.is_logistic()) {
        (Some(_), ..) => "Gaussian process",
        (_, _, true) => "logistic classifier",
        (_, false, _) => "classifier",
        _ => "regression",
    };
    let sizes =
        [(model.dim(), "input"), (model.outputs(), "output"), (model.coefficients().nrows(), "centre")];
    let numbers = |values: &[f64]| values.iter().map(|&value| short(value)).collect::<Vec<_>>().join(", ");
    let mut targets = model.targets().to_vec();
    targets.dedup();
    let mut entries = vec![
        (
            "kind".to_owned(),
            format!(
                "{kind} in {}, with {}",
                T::DTYPE,
                sizes.map(|(count, noun)| counted(count, noun)).join(", ")
            ),
        ),
        ("target".into(), targets.join(", ")),
        ("classes".into(), model.classes().join(", ")),
        ("inputs".into(), model.features().join(", ")),
        ("kernel".into(), model.kernel().text().to_owned()),
    ];
    entries.extend(model.kernel().params().map(|(name, values)| (name.to_owned(), numbers(values))));
    entries
        .push(("scales".into(), model.scaling().map(|scaling| numbers(&scaling.scale)).unwrap_or_default()));
    entries.push(("intercept".into(), numbers(model.intercept())));
    if let Some(process) = model.process() {
        entries
            .extend([("variance".into(), short(process.variance)), ("noise".into(), short(process.noise))]);
    }
    let record = Record::of(model);
    let fills = record.iter().flat_map(|record| &record.features).filter_map(|feature| match feature.kind {
        Kind::Number { fill: Some(fill) } => Some(format!("{} {}", feature.name, short(fill))),
        _ => None,
    });
    entries.push(("for missing values".into(), fills.collect::<Vec<_>>().join(", ")));
    let lines =
        entries.into_iter().filter(|entry| !entry.1.is_empty()).map(|(name, text)| format!("{name}: {text}"));
    lines.chain(record.into_iter().flat_map(|record| record.summary)).collect()
}
