//! The JSON header of the model file. A key that version 1 lacks reads as the value that changes nothing.

use serde_json::{Value, json};

use super::file::damaged;
use super::{Header, Model};
use crate::api::Float;
use crate::base::{Error, Result};
use crate::solve::kernel::{Family, Kernel};
use crate::solve::process::Process;
use crate::solve::scaling::Scaling;

/// Numbers are text, which every JSON reader passes on without rounding.
fn number(value: f64) -> Value {
    format!("{value:?}").into()
}

fn numbers(values: &[f64]) -> Value {
    values.iter().copied().map(number).collect()
}

pub fn write<T: Float>(model: &Model<'_, T>, is_linear: bool) -> Value {
    let params =
        model.kernel().params().map(|(name, values)| json!({"name": name, "values": numbers(values)}));
    let scaling =
        |Scaling { shift, scale }: &Scaling| json!({"shift": numbers(shift), "scale": numbers(scale)});
    let process = |process: &Process| {
        json!({
            "method": process.method.to_string(),
            "radial": model.kernel().family == Family::Radial,
            "neighbors": process.neighbors,
            "variance": number(process.variance),
            "noise": number(process.noise),
            "scales": numbers(&process.scales),
            "log_likelihood": number(process.log_likelihood),
            "standard_error": number(process.standard_error),
        })
    };
    let mut header = json!({
        "dtype": T::DTYPE.to_string(),
        "arithmetic": model.arithmetic().to_string(),
        "kernel": model.kernel().text(),
        "params": params.collect::<Vec<_>>(),
        "dim": model.dim(),
        "centers": model.coefficients().nrows(),
        "outputs": model.outputs(),
        "basis": if is_linear { "slopes" } else { "centers" },
        "scaling": model.scaling().map(scaling),
        "intercept": numbers(model.intercept()),
        "logistic": model.is_logistic(),
        "classes": model.classes(),
        "features": model.features(),
        "targets": model.targets(),
        "process": model.process().map(process),
    });
    if !model.metadata().is_empty() {
        header["metadata"] = model.metadata().into();
    }
    header
}

pub fn invalid(key: &str) -> Error {
    damaged(&format!("`{key}` in its header is not valid"))
}

pub fn count(object: &Value, key: &str) -> Result<usize> {
    let count = object[key].as_u64().and_then(|count| usize::try_from(count).ok());
    count.filter(|&count| count > 0).ok_or_else(|| invalid(key))
}

fn list<E>(object: &Value, key: &str, lengths: &[usize], read: fn(&Value) -> Option<E>) -> Result<Vec<E>> {
    let items = if object[key].is_null() { Some(&[][..]) } else { object[key].as_array().map(Vec::as_slice) };
    let items = items.filter(|items| lengths.is_empty() || lengths.contains(&items.len()));
    items.and_then(|items| items.iter().map(read).collect()).ok_or_else(|| invalid(key))
}

fn text(value: &Value) -> Option<String> {
    value.as_str().map(str::to_owned)
}

fn finite(value: &Value) -> Option<f64> {
    value.as_str()?.parse().ok().filter(|value: &f64| value.is_finite())
}

fn amount(value: &Value) -> Option<f64> {
    finite(value).filter(|&value| value >= 0.0)
}

/// `ratios` is the array that follows the coefficients of a Gaussian process.
pub fn read(header: &Value, ratios: Vec<f64>) -> Result<Header> {
    let (dim, outputs) = (count(header, "dim")?, count(header, "outputs")?);
    let mut kernel = Kernel::formula(header["kernel"].as_str().ok_or_else(|| invalid("kernel"))?)?;
    for param in header["params"].as_array().ok_or_else(|| invalid("params"))? {
        let name = param["name"].as_str().ok_or_else(|| invalid("params"))?;
        kernel = kernel.param(name, &list(param, "values", &[], |value| value.as_str()?.parse().ok())?);
    }
    let scaling = |object: &Value| -> Result<_> {
        Ok(Scaling {
            shift: list(object, "shift", &[dim], finite)?,
            scale: list(object, "scale", &[dim], amount)?,
        })
    };
    let process = |object: &Value| -> Result<_> {
        let number = |key, read: fn(&Value) -> Option<f64>| read(&object[key]).ok_or_else(|| invalid(key));
        Ok(Process {
            method: object["method"]
                .as_str()
                .and_then(|name| name.parse().ok())
                .ok_or_else(|| invalid("method"))?,
            neighbors: count(object, "neighbors")?,
            variance: number("variance", |value| amount(value).filter(|&variance| variance > 0.0))?,
            noise: number("noise", amount)?,
            scales: list(object, "scales", &[outputs], amount)?,
            log_likelihood: number("log_likelihood", finite)?,
            standard_error: number("standard_error", amount)?,
            ratios: ratios.into(),
        })
    };
    if header["process"]["radial"] == true {
        kernel.family = Family::Radial;
    }
    let present = |key| Some(&header[key]).filter(|object| !object.is_null());
    Ok(Header {
        kernel,
        dim,
        scaling: present("scaling").map(scaling).transpose()?,
        intercept: list(header, "intercept", &[0, outputs], finite)?,
        is_logistic: header["logistic"] == true,
        process: present("process").map(process).transpose()?,
        classes: list(header, "classes", &[0, outputs, outputs.max(2)], text)?,
        features: list(header, "features", &[0, dim], text)?,
        targets: list(header, "targets", &[0, outputs], text)?,
        metadata: text(&header["metadata"]).unwrap_or_default(),
    })
}
