//! What the examples share.

#![allow(dead_code, reason = "each example uses a part")]

pub mod picture;

use std::error::Error;
use std::process::ExitCode;

use keopsc::Float;
use keopsc::ndarray::{Array, Array2, ShapeBuilder};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

pub type Result<T> = std::result::Result<T, Box<dyn Error>>;

pub fn exit_code(result: Result<()>) -> ExitCode {
    result.map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// The most memory that this process has had resident, in words.
pub fn peak_memory() -> String {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let kilobytes = line.and_then(|line| line.split_whitespace().next()?.parse::<usize>().ok());
    format!("peak memory: {}", kilobytes.map_or("unknown".into(), |kilobytes| megabytes(kilobytes << 10)))
}

pub fn megabytes(bytes: usize) -> String {
    format!("{:.1} MB", bytes as f64 / 1e6)
}

/// Seeded normal numbers.
pub fn normal<T: Float, S: ShapeBuilder>(shape: S, seed: u64) -> Array<T, S::Dim> {
    let mut rng = StdRng::seed_from_u64(seed);
    Array::from_shape_simple_fn(shape, || {
        let (radius, turn): (f32, f32) = (rng.random(), rng.random());
        T::from_f64(((-2.0 * (1.0 - radius).ln()).sqrt() * (std::f32::consts::TAU * turn).cos()).into())
    })
}

/// The largest magnitude, or NaN if there is one.
pub fn largest<'a, T: Float>(values: impl IntoIterator<Item = &'a T>) -> f64 {
    values.into_iter().map(|value| value.to_f64().abs()).max_by(f64::total_cmp).unwrap_or(0.0)
}

/// Prints an error, and fails if it is too large.
pub fn check(what: &str, error: f64, tolerance: f64) -> Result<()> {
    println!("{what}: {error:.1e}");
    if error <= tolerance { Ok(()) } else { Err(format!("that is above {tolerance:e}").into()) }
}

/// The points of a text with one on each line, and commas between coordinates.
pub fn read_points(text: &str) -> Result<Array2<f64>> {
    let fields = text.lines().flat_map(|line| line.split(','));
    let numbers: Vec<f64> =
        fields.map(|field| field.trim().parse()).collect::<std::result::Result<_, _>>()?;
    let rows = text.lines().count();
    Ok(Array2::from_shape_vec((rows, numbers.len() / rows.max(1)), numbers)?)
}

/// The atoms of protein 1TII, in ångströms.
pub fn read_atoms() -> Result<Array2<f64>> {
    read_points(include_str!("../data/1tii_atoms.csv"))
}
