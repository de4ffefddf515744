//! `keopsc transport`.

use std::path::PathBuf;
use std::rc::Rc;
use std::time::Instant;

use keopsc::Float;
use keopsc::solve::{Cloud, Kernel, Sinkhorn};
use ndarray::Array2;
use serde_json::json;

use super::predict::points_shape;
use super::{Account, drawing, kernel, shape_for};
use crate::array::Array;
use crate::columns::ordered_like;
use crate::engine;
use crate::failure::{Failure, Result};
use crate::formula::text_of;
use crate::inputs::{Files, check_distinct};
use crate::options::{FloatType, TransportOptions};
use crate::precision::default_precision;
use crate::progress::Bar;
use crate::records::Records;
use crate::write::destination::{Delivery, Destination};
use crate::write::format::{Format, Item};

/// x and y, their weights, and the points to map.
struct Arrays {
    points: [Rc<Array>; 2],
    weights: [Option<Rc<Array>>; 2],
    new: Option<Rc<Array>>,
}

pub fn execute(options: &TransportOptions) -> Result<()> {
    let sinkhorn = solver(options)?;
    let paths: Vec<PathBuf> = options.output.iter().chain(&options.plan).cloned().collect();
    let (destinations, records) = Records::start(&paths, &options.records)?;
    destinations.iter().for_each(Destination::warn_of_unknown_format);
    let mut files = Files::default();
    let (x, y) = (files.load(&options.x)?, files.load(&options.y)?);
    let mut load = |source| Option::as_deref(source).map(|source| files.load(source)).transpose();
    let (weights, new) = ([load(&options.a)?, load(&options.b)?], load(&options.map)?);
    let like_x = |own, name| ordered_like(own, &x, &name);
    let arrays =
        Arrays { new: new.map(|own| like_x(own, "--map")), points: [x.clone(), like_x(y, "--y")], weights };

    let named = [("--x", &*arrays.points[0]), ("--y", &*arrays.points[1])];
    match options.dtype.map_or_else(|| default_precision(named), Ok)? {
        FloatType::F32 => transport::<f32>(options, sinkhorn, &arrays, &destinations, records),
        FloatType::F64 => transport::<f64>(options, sinkhorn, &arrays, &destinations, records),
    }
}

fn solver(options: &TransportOptions) -> Result<Sinkhorn> {
    let (powers, params): (Vec<_>, Vec<_>) = options.p.iter().cloned().partition(|own| own.name.is_empty());
    let mut powers =
        powers.iter().map(|own| if own.source.as_os_str() == "1" { 1 } else { 2 }).chain(options.power);
    let reaches = [options.reach_x, options.reach_y].map(|own| own.or(options.reach));
    let mut sinkhorn =
        Sinkhorn::new(options.blur).p(powers.next().unwrap_or(2)).debias(!options.no_debias).reaches(reaches);
    if powers.next().is_some() {
        return Err(Failure::input("the power is given twice").fix("give it once"));
    }
    check_distinct(&params, "values")?;
    if let Some(text) = &options.cost {
        let mut cost = Kernel::formula(&text_of(text)?)?;
        for own in &params {
            cost = cost
                .param(&own.name, &kernel::vector(&format!("the parameter `{}`", own.name), &own.source)?);
        }
        sinkhorn = sinkhorn.cost(cost);
    } else if let Some(own) = params.first() {
        return Err(Failure::input(format!("there is no cost that could use `{}`", own.name))
            .fix("give its formula by --cost"));
    }
    sinkhorn = options.epsilon.into_iter().fold(sinkhorn, Sinkhorn::epsilon);
    sinkhorn = options.tol.into_iter().fold(sinkhorn, Sinkhorn::tolerance);
    Ok(options.maxiter.into_iter().fold(sinkhorn, Sinkhorn::max_iterations))
}

fn transport<T: Float + Item>(
    options: &TransportOptions,
    sinkhorn: Sinkhorn,
    arrays: &Arrays,
    destinations: &[Destination],
    records: Records,
) -> Result<()> {
    let [x, y] = [0, 1].map(|side| {
        let own = &arrays.points[side];
        let points = own.operand::<T>(&own.shape);
        match &arrays.weights[side] {
            Some(weights) => Cloud::weighted(points, weights.operand::<T>(&shape_for(own.rows(), weights))),
            None => Cloud::new(points),
        }
    });
    let (engine, bar, mut account) = (engine::build(&options.engine)?, Bar::start(), Account::default());
    let sinkhorn = sinkhorn.on_progress(drawing(bar.clone()));
    let mut once = || {
        let (start, mut plan) = (Instant::now(), sinkhorn.plan(&engine, &x, &y)?);
        Ok::<_, Failure>((plan.run(&x, &y)?, account.add(plan.costs(), start.elapsed())))
    };
    let (divergence, mut figures) = (1..options.records.repeat).try_fold(once()?, |_, _| once())?;
    let (plan, outcome, mut delivery) = (divergence.plan(), divergence.outcome(), Delivery::default());

    let mut destinations = destinations.iter();
    if let Some(destination) = options.output.as_ref().and_then(|_| destinations.next()) {
        let means = match &arrays.new {
            Some(new) => {
                let dim = arrays.points[0].shape.get(1).copied().unwrap_or(1);
                let shape = points_shape(new, dim).map_or_else(|_| new.shape.clone(), Vec::from);
                plan.map_points(&engine, new.operand::<T>(&shape))?
            }
            None => plan.map(&engine)?.mapv(T::from_f64),
        };
        delivery.write(destination, |out| destination.format().write(means.view().into_dyn(), 1, out))?;
    }
    if let Some(destination) = destinations.next() {
        let (entries, columns) = plan.largest(&engine, options.k)?;
        let filled = entries.indexed_iter().filter(|(_, mass)| **mass > 0.0);
        let rows: Array2<f64> =
            filled.map(|(at, &mass)| [at.0 as f64, columns[at] as f64, mass]).collect::<Vec<_>>().into();
        delivery.write(destination, |out| match destination.format() {
            Format::Csv(mark) => rows
                .outer_iter()
                .try_for_each(|row| writeln!(out, "{}{mark}{}{mark}{:?}", row[0], row[1], row[2])),
            format => format.write(rows.view().into_dyn(), 1, out),
        })?;
    }
    bar.iter().for_each(Bar::clear);
    figures["value"] = json!(divergence.value());
    figures["iterations"] = json!(outcome.iterations());
    figures["residual"] = json!(outcome.residual());
    figures["converged"] = json!(outcome.converged());
    let name = if options.no_debias { "cost" } else { "divergence" };
    records.commit_and_say(delivery, &figures, &format!("{name} {:.6e}; {outcome}", divergence.value()))
}
