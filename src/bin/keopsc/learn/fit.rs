//! `keopsc fit`.

use std::io::{self, IsTerminal};
use std::slice;
use std::time::Instant;

use keopsc::solve::{Costs, Estimator, GaussianProcess, Model};
use keopsc::{Engine, Float};

use super::data::{Data, Targets};
use super::features::Record;
use super::summary::Findings;
use super::{Account, drawing, kernel};
use crate::failure::{Failure, Result, bad_input, counted};
use crate::inputs::index_list;
use crate::options::{FitOptions, FloatType, Loss, ModelKind};
use crate::progress::Bar;
use crate::records::Records;
use crate::write::destination::{Delivery, Destination};
use crate::{engine, source};

enum Learner {
    Falkon(Estimator),
    Process(GaussianProcess),
}

pub fn execute(options: &FitOptions) -> Result<()> {
    if let Some(option) = options.misplaced() {
        let (own, other) = if options.model == ModelKind::Gp { ("gp", "falkon") } else { ("falkon", "gp") };
        return Err(bad_input!("{option} has no meaning for --model {own}")
            .fix(format!("leave it out, or give --model {other}")));
    }
    let learner = match options.model {
        ModelKind::Falkon => Learner::Falkon(estimator(options)?),
        ModelKind::Gp => Learner::Process(process(options)?),
    };
    let (destinations, records) = Records::start(slice::from_ref(&options.output), &options.records)?;
    let destination = &destinations[0];
    if destination.is_stdout() && io::stdout().is_terminal() {
        return Err(
            Failure::input("a model is binary, and would garble the terminal").fix("name a file with -o")
        );
    }
    let data = Data::load(options)?;
    let learner = match (learner, &data.targets) {
        (Learner::Falkon(estimator), Targets::Classes(..)) => Learner::Falkon(estimator.classifier()),
        _ if options.balanced => return Err(Failure::input("--balanced needs classes").fix("add --classify")),
        (learner, _) => learner,
    };

    match options.solver.dtype.map_or_else(|| data.default_precision(), Ok)? {
        FloatType::F32 => fit::<f32>(options, learner, &data, destination, records),
        FloatType::F64 => fit::<f64>(options, learner, &data, destination, records),
    }
}

fn estimator(options: &FitOptions) -> Result<Estimator> {
    let (solver, falkon) = (&options.solver, &options.falkon);
    let kernel =
        kernel::parse(options.kernel.as_deref().unwrap_or("gaussian"), &options.sigma, &options.p, &[])?;
    let mut estimator = Estimator::new(kernel)
        .seed(solver.seed)
        .intercept(!options.no_intercept)
        .method(solver.method.parse()?);
    if let Some(source) = &falkon.center_rows {
        let rows = index_list(source)?;
        if let Some(count) = falkon.centers.filter(|&count| count != rows.len()) {
            let listed = counted(rows.len(), "row");
            return Err(bad_input!("--centers is {count}, but --center-rows lists {listed}")
                .fix("give only one of them"));
        }
        estimator = estimator.center_rows(rows);
    } else if let Some(source) = &falkon.center_points {
        let points = source::array(source)?.to_f64();
        let points = if points.ndim() == 1 { points.insert_axis(ndarray::Axis(1)) } else { points };
        let unfit = |_| Failure::input("--center-points needs a row for each centre");
        estimator = estimator.center_points(points.view().into_dimensionality().map_err(unfit)?);
    }
    estimator = falkon
        .centers
        .filter(|_| falkon.center_rows.is_none())
        .into_iter()
        .fold(estimator, Estimator::centers);
    estimator = falkon.penalty.into_iter().fold(estimator, Estimator::penalty);
    estimator = falkon.standardize.into_iter().fold(estimator, Estimator::standardize);
    estimator = falkon.rtol.into_iter().fold(estimator, Estimator::tolerance);
    estimator = falkon.jitter.into_iter().fold(estimator, Estimator::jitter);
    estimator = solver.maxiter.into_iter().fold(estimator, Estimator::max_iterations);
    estimator = solver.accuracy.into_iter().fold(estimator, Estimator::accuracy);
    estimator = if falkon.kmeans { estimator.kmeans() } else { estimator };
    Ok(if falkon.loss == Some(Loss::Logistic) { estimator.logistic() } else { estimator })
}

fn process(options: &FitOptions) -> Result<GaussianProcess> {
    let (solver, own) = (&options.solver, &options.process);
    let kernel = kernel::parse(
        options.kernel.as_deref().unwrap_or("matern:1.5"),
        &options.sigma,
        &options.p,
        &own.start,
    )?;
    let mut process = GaussianProcess::new(kernel)
        .seed(solver.seed)
        .intercept(!options.no_intercept)
        .method(solver.method.parse()?);
    if let Some(source) = &own.noise {
        process = process.noise(&kernel::vector("the noise", source)?);
    }
    process = own.variance.into_iter().fold(process, GaussianProcess::variance);
    process = own.neighbors.into_iter().fold(process, GaussianProcess::neighbors);
    process = solver.maxiter.into_iter().fold(process, GaussianProcess::max_iterations);
    Ok(solver.accuracy.into_iter().fold(process, GaussianProcess::accuracy))
}

impl Learner {
    fn drawing(self, bar: &Option<Bar>) -> Self {
        match self {
            _ if bar.is_none() => self,
            Self::Falkon(estimator) => Self::Falkon(estimator.on_progress(drawing(bar.clone()))),
            Self::Process(process) => Self::Process(process.on_progress(drawing(bar.clone()))),
        }
    }

    fn fit<'a, T: Float>(&self, engine: &Engine, data: &'a Data) -> Result<(Model<'a, T>, Findings, Costs)> {
        let (x, y, weights) = data.operands::<T>();
        let log = |costs: Costs| {
            tracing::info!(
                "at most {} bytes of working memory on the {} engine",
                costs.planned_bytes(),
                costs.engine()
            )
        };
        match self {
            Self::Falkon(estimator) => {
                let mut plan = match weights {
                    Some(weights) => estimator.plan_weighted(engine, x, y, weights)?,
                    None => estimator.plan(engine, x, y)?,
                };
                log(plan.costs());
                let (model, summary) = plan.fit()?;
                let findings =
                    Findings::of_estimator(&model, &summary, matches!(data.targets, Targets::Classes(..)));
                Ok((model, findings, plan.costs()))
            }
            Self::Process(process) => {
                let mut plan = match weights {
                    Some(weights) => process.plan_weighted(engine, x, y, weights)?,
                    None => process.plan(engine, x, y)?,
                };
                log(plan.costs());
                let (model, summary) = plan.fit()?;
                let findings = Findings::of_process(&model, &summary, data.x.rows());
                Ok((model, findings, plan.costs()))
            }
        }
    }
}

fn fit<T: Float>(
    options: &FitOptions,
    learner: Learner,
    data: &Data,
    destination: &Destination,
    records: Records,
) -> Result<()> {
    let (engine, bar, mut account) = (engine::build(&options.engine)?, Bar::start(), Account::default());
    let learner = learner.drawing(&bar);
    let mut once = || -> Result<_> {
        let start = Instant::now();
        let (model, findings, costs) = learner.fit::<T>(&engine, data)?;
        Ok((model, findings, account.add(costs, start.elapsed())))
    };
    (1..options.records.repeat).try_for_each(|_| once().map(drop))?;
    let (model, Findings { mut lines, warning, figures: own }, mut figures) = once()?;
    bar.iter().for_each(Bar::clear);
    figures.as_object_mut().into_iter().for_each(|figures| figures.extend(own.clone()));
    let (model, targets) = match (&data.targets, &data.target_names[..]) {
        // Each output is a score for the same column.
        (Targets::Classes(classes, _), names) => {
            let names = names.iter().cycle().take(model.outputs()).cloned().collect();
            (model.with_classes(classes.clone())?, names)
        }
        // One column may be written as a row.
        (_, names) if names.len() != model.outputs() => (model, Vec::new()),
        (_, names) => (model, names.to_vec()),
    };
    let mut model = model.with_names(data.x.names.clone(), targets)?;
    if let Some(Record { features, summary }) = &data.record {
        lines.splice(..0, summary.iter().map(|line| line.replace(char::is_control, " ")));
        let record = Record { features: features.clone(), summary: lines.clone() };
        model =
            model.with_metadata(serde_json::to_string(&record).expect("it has only text and finite numbers"));
    }
    let mut delivery = Delivery::default();
    delivery.write(destination, |out| model.write_to(out))?;
    warning.inspect(|warning| tracing::warn!("{warning}"));
    records.commit_and_say(delivery, &figures, &lines.join("\n"))
}
