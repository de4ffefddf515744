//! Real programs, against the outputs of the tools that their users ran. The files are in `tests/data`.

mod ntk;
mod projection;
mod surfaces;

use serde_json::Value;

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
