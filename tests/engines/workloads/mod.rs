//! Real programs, against the outputs of the tools that their users ran. The files are in `tests/data`.

mod block_ridge;
mod empirical_ntk;
mod falkon;
mod ntk;
mod projection;
mod sinkhorn;
mod surfaces;

use keopsc::ndarray::{Array2, Axis, concatenate};
use keopsc::solve::Kernel;
use serde_json::Value;

use crate::support::arrays::from_json;

fn load(name: &str) -> Value {
    serde_json::from_str(&crate::support::arrays::read(name)).unwrap()
}

/// The named intermediates of a case, followed by a result.
fn formula_of(case: &Value, result: &str) -> String {
    let lets: Vec<(String, String)> = serde_json::from_value(case["lets"].clone()).unwrap();
    lets.iter().map(|(name, value)| format!("{name} = {value};\n")).collect::<String>() + result
}

fn aliases_of(case: &Value) -> impl Iterator<Item = &str> {
    case["aliases"].as_array().unwrap().iter().map(|alias| alias.as_str().unwrap())
}

/// An array with all its axes after the first flattened.
fn matrix(value: &Value) -> Array2<f64> {
    let array = from_json(value);
    let (rows, len) = (array.shape()[0], array.len());
    array.into_shape_with_order((rows, len / rows)).unwrap()
}

/// The empirical NTK of dense layers and of explicit Jacobians `e`, as a kernel with a block for the outputs, and its
/// points: each layer's factors, side by side.
fn empirical_kernel(dense: &Value, e: Option<&Value>) -> (Kernel, Array2<f64>) {
    let (mut parts, mut start) = (Vec::new(), 0);
    let mut product = |factor: &Value| {
        let (shape, part) = (from_json(factor).shape().to_vec(), matrix(factor));
        let [x, y] = ["x", "y"].map(|point| format!("Extract({point},{start},{})", part.ncols()));
        start += part.ncols();
        parts.push(part);
        match shape[1..] {
            [outputs, width] => format!("TensorDot({x},{y},[{outputs},{width}],[{outputs},{width}],[1],[1])"),
            _ => format!("({x}|{y})"),
        }
    };
    let layers = dense.as_array().unwrap().iter();
    let mut terms: Vec<_> =
        layers.map(|layer| format!("{}*{}", product(&layer["a"]), product(&layer["g"]))).collect();
    terms.extend(e.map(product));
    let views: Vec<_> = parts.iter().map(|part| part.view()).collect();
    (Kernel::formula(&terms.join("+")).unwrap(), concatenate(Axis(1), &views).unwrap())
}
