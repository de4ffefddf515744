//! `keopsc predict`.

use std::collections::HashMap;
use std::time::Instant;

use keopsc::Float;
use keopsc::solve::{AnyModel, Model};
use ndarray::{ArrayViewMut2, Axis};

use super::score::Truth;
use super::{Account, drawing};
use crate::array::{Array, Origin, shape_text};
use crate::failure::{Failure, Result, bad_input, counted};
use crate::inputs::Files;
use crate::options::PredictOptions;
use crate::progress::Bar;
use crate::records::Records;
use crate::write::destination::{Delivery, Destination};
use crate::write::format::Item;
use crate::write::store::{FileLayout, Store};
use crate::{engine, overwrite, precision, write};

pub fn execute(options: &PredictOptions) -> Result<()> {
    let (mut destinations, records) = Records::start(options.output.as_slice(), &options.records)?;
    destinations.iter().for_each(Destination::warn_of_unknown_format);
    let unnamed = if options.y.is_some() { Destination::nowhere } else { Destination::stdout };
    let destination = destinations.pop().unwrap_or_else(unnamed);
    overwrite::check_input(&options.model, false)
        .map_err(|failure| failure.within(options.model.display()))?;
    let (model, mut files) = (AnyModel::load(&options.model)?, Files::default());
    let x = files.load(&options.x)?;
    precision::check_fits_f64("--x", &x)?;
    match model {
        AnyModel::F32(model) if precision::fits_f32(&x) => {
            predict(options, model, files, &destination, records)
        }
        AnyModel::F32(model) => predict(options, model.to_f64()?, files, &destination, records),
        AnyModel::F64(model) => predict(options, model, files, &destination, records),
        _ => Err(Failure::job("the command line cannot use this kind of model")),
    }
}

fn predict<'a, T: Float + Item>(
    options: &'a PredictOptions,
    model: Model<T>,
    mut files: Files<'a>,
    destination: &Destination,
    records: Records,
) -> Result<()> {
    let model = &if options.no_noise { model.without_noise() } else { model };
    let (x, width) = (files.load(&options.x)?, width(options, model)?);
    let shape = points_shape(&x, model.dim()).map_err(|failure| failure.within(options.x.display()))?;
    let reordered = in_order(&x, model.features()).map_err(|failure| failure.within(options.x.display()))?;
    let truth =
        options.y.as_deref().map(|source| Truth::load(source, &mut files, shape[0], model)).transpose()?;
    let (engine, x, outputs) = (
        engine::build(&options.engine)?,
        reordered.as_ref().unwrap_or(&x).operand::<T>(&shape),
        model.outputs(),
    );
    let writes_labels = !model.classes().is_empty() && !options.scores && !options.probabilities;
    let (nowhere, layout) =
        (Destination::nowhere(), FileLayout { shape: vec![shape[0], width], row_axes: 1 });
    let mut store = Store::<T>::reserve(if writes_labels { &nowhere } else { destination }, &layout)?;
    let mut table: ArrayViewMut2<T> =
        store.view_mut(&layout.shape).into_dimensionality().expect("it has two axes");
    let (mut scores, mut rest) = table.view_mut().split_at(Axis(1), outputs);

    let (bar, mut account, mut figures) = (Bar::start(), Account::default(), serde_json::Value::Null);
    let posterior = model.posterior(&engine).on_progress(drawing(bar.clone()));
    for _ in 0..options.records.repeat {
        let start = Instant::now();
        let costs = model.predict_into(&engine, x.clone(), scores.view_mut(), drawing(bar.clone()))?;
        if options.std && shape[0] > 0 {
            rest.assign(&posterior.std(x.clone())?);
        }
        figures = account.add(costs, start.elapsed());
    }
    let samples = options
        .samples
        .filter(|_| shape[0] > 0)
        .map(|count| posterior.sample(x, count, options.seed))
        .transpose()?;
    bar.iter().for_each(Bar::clear);

    let labels = || scores.rows().into_iter().map(|row| model.class_of(row).unwrap_or_default());
    let summary = truth
        .map(|truth| truth.score(scores.view(), options.std.then(|| rest.view()), labels(), &mut figures));
    let mut delivery = Delivery::default();
    if writes_labels {
        delivery.write(destination, |out| {
            write::labels::write(destination.format(), model.classes(), labels(), out)
        })?;
    } else {
        samples.iter().flatten().zip(&mut table).for_each(|(sample, out)| *out = *sample);
        for mut row in table.rows_mut().into_iter().filter(|_| options.probabilities) {
            let shares = model.probabilities(row.slice_axis(Axis(0), (..outputs).into())).unwrap_or_default();
            row.iter_mut().zip(shares).for_each(|(out, share)| *out = T::from_f64(share));
        }
        store.deliver(&mut delivery)?;
    }
    match summary {
        Some(summary) => records.commit_and_say(delivery, &figures, &summary),
        None => records.commit(delivery, &figures),
    }
}

/// The columns of the output.
fn width<T: Float>(options: &PredictOptions, model: &Model<T>) -> Result<usize> {
    let per_output = options.samples.or(options.std.then_some(2));
    if per_output.is_some() && model.process().is_none() {
        return Err(Failure::input("--std and --samples need a Gaussian process, and this model is not one")
            .fix("fit it with --model gp"));
    } else if options.probabilities && !model.is_logistic() {
        return Err(Failure::input("--probabilities needs the logistic loss, and this model has none")
            .fix("fit it with --loss logistic"));
    }
    Ok(if options.probabilities {
        model.outputs().max(2)
    } else {
        model.outputs().saturating_mul(per_output.unwrap_or(1))
    })
}

/// A table with its columns in the model's order, if they have the model's names in another.
pub fn in_order(x: &Array, features: &[String]) -> Result<Option<Array>> {
    let key = |name: &String| name.to_lowercase();
    if features.is_empty() || x.names.is_empty() || x.names.iter().map(key).eq(features.iter().map(key)) {
        return Ok(None);
    }
    // An exact name comes last, so that it wins.
    let places: HashMap<_, _> =
        x.names.iter().map(key).zip(0..).chain(x.names.iter().cloned().zip(0..)).collect();
    let found: Vec<Option<usize>> =
        features.iter().map(|name| places.get(name).or(places.get(&key(name))).copied()).collect();
    let Some(missing) = found.iter().position(Option::is_none) else {
        let (values, columns): (Vec<_>, Vec<_>) =
            (x.values().collect(), found.into_iter().flatten().collect());
        let values =
            values.chunks(columns.len()).flat_map(|row| columns.iter().map(|&column| row[column])).collect();
        return Ok(Some(Array::parsed(x.shape.clone(), values, x.origin)));
    };
    let name = &features[missing];
    if found.iter().enumerate().any(|(own, place)| place.is_some_and(|place| place != own)) {
        return Err(bad_input!("there is no column `{name}`, and others are not where the model had them")
            .fix(format!("give the columns {}", features.join(", "))));
    }
    tracing::warn!("the points have no column `{name}`, so `{}` is taken for it", x.names[missing]);
    Ok(None)
}

/// The rows and columns of `x`. A vector is a column, but for one point that is typed on the command line.
pub fn points_shape(x: &Array, dim: usize) -> Result<[usize; 2]> {
    let shape = match x.shape[..] {
        [len] if len == dim && x.origin == Origin::CommandLine => [1, dim],
        [len] => [len, 1],
        [rows, columns] => [rows, columns],
        _ => {
            return Err(bad_input!("the points have shape {}", shape_text(&x.shape))
                .fix(format!("give one row of {} for each point", counted(dim, "column"))));
        }
    };
    if shape[1] != dim {
        let fitted = counted(dim, "column");
        return Err(bad_input!("the model was fitted to points of {fitted}, and these have {}", shape[1])
            .fix("give the columns of the training points, in the same order"));
    }
    Ok(shape)
}
