//! `keopsc predict`.

use std::rc::Rc;
use std::time::Instant;

use keopsc::Float;
use keopsc::solve::{AnyModel, Model};
use ndarray::{ArrayView2, ArrayViewMut2, Axis};

use super::score::Truth;
use super::test_table::TestTable;
use super::{Account, drawing};
use crate::array::{Array, Origin, shape_text};
use crate::columns::as_fitted;
use crate::failure::{Failure, Result, bad_input, counted};
use crate::inputs::Files;
use crate::options::PredictOptions;
use crate::progress::Bar;
use crate::records::Records;
use crate::write::destination::{Delivery, Destination};
use crate::write::format::{Format, Item};
use crate::write::store::{FileLayout, Store};
use crate::{engine, overwrite, precision, write};

pub fn execute(options: &PredictOptions) -> Result<()> {
    let (mut destinations, records) = Records::start(options.output.as_slice(), &options.records)?;
    destinations.iter().for_each(Destination::warn_of_unknown_format);
    let unnamed = if options.y.is_some() { Destination::nowhere } else { Destination::stdout };
    let destination = destinations.pop().unwrap_or_else(unnamed);
    overwrite::check_input(&options.model, false)
        .map_err(|failure| failure.within(options.model.display()))?;
    match AnyModel::load(&options.model)? {
        AnyModel::F32(model) => match Input::load(options, &model)? {
            input if precision::fits_f32(&input.points) => {
                predict(options, model, input, destination, records)
            }
            input => predict(options, model.to_f64()?, input, destination, records),
        },
        AnyModel::F64(model) => {
            let input = Input::load(options, &model)?;
            predict(options, model, input, destination, records)
        }
        _ => Err(Failure::job("the command line cannot use this kind of model")),
    }
}

struct Input {
    points: Rc<Array>,
    shape: [usize; 2],
    /// Of every point.
    truth: Option<Truth>,
    table: Option<TestTable>,
}

impl Input {
    fn load<T: Float>(options: &PredictOptions, model: &Model<T>) -> Result<Self> {
        let source = options.table.as_ref().or(options.x.as_ref()).expect("the options require one");
        let (within, mut files) = (|failure: Failure| failure.within(source.display()), Files::default());
        if options.table.is_some() {
            let table = TestTable::load(source, &options.keep, model).map_err(within)?;
            let (points, shape) = (table.points.clone(), [table.points.rows(), model.dim()]);
            return Ok(Self { points, shape, truth: None, table: Some(table) });
        }
        let points = files.load(source)?;
        precision::check_fits_f64("--x", &points)?;
        let points = as_fitted(points, model.features()).map_err(within)?;
        let shape = points_shape(&points, model.dim()).map_err(within)?;
        let truth = options
            .y
            .as_deref()
            .map(|source| Truth::load(source, &mut files, shape[0], model))
            .transpose()?;
        Ok(Self { points, shape, truth, table: None })
    }
}

fn predict<T: Float + Item>(
    options: &PredictOptions,
    model: Model<T>,
    Input { points, shape, truth, table: input }: Input,
    destination: Destination,
    records: Records,
) -> Result<()> {
    let model = &if options.no_noise { model.without_noise() } else { model };
    let (width, destination) = (width(options, model)?, &destination.on_grid(&points.grid));
    let as_table = match (&input, destination.format()) {
        (Some(input), Format::Csv(separator)) => Some((input, separator)),
        _ if options.keep.is_empty() => None,
        _ => return Err(Failure::input("--keep needs a table as the output").fix("name a .csv or .tsv file")),
    };
    let (engine, x, outputs) =
        (engine::build(&options.engine)?, points.operand::<T>(&shape), model.outputs());
    let writes_labels = !model.classes().is_empty() && !options.scores && !options.probabilities;
    destination.check_picture(shape[0] * if writes_labels { 1 } else { width })?;
    let (nowhere, layout) =
        (Destination::nowhere(), FileLayout { shape: vec![shape[0], width], row_axes: 1 });
    let mut store = Store::<T>::reserve(
        if writes_labels || as_table.is_some() { &nowhere } else { destination },
        &layout,
    )?;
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

    let known = input.as_ref().and_then(|input| input.truth.as_ref()).map(|(truth, rows)| {
        let [scores, rest] = [&scores, &rest].map(|all| all.select(Axis(0), rows));
        let own = truth.score(
            scores.view(),
            options.std.then(|| rest.view()),
            labels(model, scores.view()),
            &mut figures,
        );
        format!("test on {}: {own}\n{}", counted(rows.len(), "row"), truth.baseline(&mut figures))
    });
    let summary = truth
        .map(|truth| {
            truth.score(
                scores.view(),
                options.std.then(|| rest.view()),
                labels(model, scores.view()),
                &mut figures,
            )
        })
        .or(known);
    samples.iter().flatten().zip(&mut table).for_each(|(sample, out)| *out = *sample);
    for mut row in table.rows_mut().into_iter().filter(|_| options.probabilities) {
        let shares = model.probabilities(row.slice_axis(Axis(0), (..outputs).into())).unwrap_or_default();
        row.iter_mut().zip(shares).for_each(|(out, share)| *out = T::from_f64(share));
    }
    let mut delivery = Delivery::default();
    if let Some((input, separator)) = as_table {
        let cells = |row| match writes_labels {
            true => vec![write::labels::cell(model.class_of(table.row(row)).unwrap_or_default()).into()],
            false => table.row(row).iter().map(|value| format!("{value:?}")).collect(),
        };
        let names = column_names(options, model, writes_labels);
        delivery.write(destination, |out| input.write((&names, separator), cells, out))?;
    } else if writes_labels {
        delivery.write(destination, |out| {
            write::labels::write(destination.format(), model.classes(), labels(model, table.view()), out)
        })?;
    } else {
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

fn labels<'a, T: Float>(
    model: &'a Model<T>,
    scores: ArrayView2<'a, T>,
) -> impl ExactSizeIterator<Item = &'a str> {
    (0..scores.nrows()).map(move |row| model.class_of(scores.row(row)).unwrap_or_default())
}

/// Of the output, as a table.
fn column_names<T: Float>(options: &PredictOptions, model: &Model<T>, writes_labels: bool) -> Vec<String> {
    let (outputs, classes) = (model.outputs(), model.classes());
    let unnamed = |output: usize| match outputs == 1 || !classes.is_empty() {
        true => "prediction".to_owned(),
        false => format!("prediction_{}", output + 1),
    };
    let targets: Vec<String> = (0..outputs)
        .map(|output| model.targets().get(output).cloned().unwrap_or_else(|| unnamed(output)))
        .collect();
    let of_class = |class: &str| format!("{}_{class}", targets[0]);
    match options.samples {
        _ if writes_labels => targets[..1].to_vec(),
        _ if options.probabilities && classes.is_empty() && outputs == 1 => ["-1", "1"].map(of_class).into(),
        _ if options.probabilities && !classes.is_empty() => {
            classes.iter().map(|class| of_class(class)).collect()
        }
        _ if !classes.is_empty() => {
            classes[classes.len() - outputs..].iter().map(|class| of_class(class)).collect()
        }
        Some(count) => targets
            .iter()
            .flat_map(|name| (1..=count).map(move |sample| format!("{name}_{sample}")))
            .collect(),
        None if options.std => {
            targets.iter().cloned().chain(targets.iter().map(|name| format!("{name}_std"))).collect()
        }
        None => targets,
    }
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
