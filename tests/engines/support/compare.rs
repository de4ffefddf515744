//! Comparisons of results with expected values.

use keopsc::ndarray::{ArrayD, ArrayRef, Dimension, aview1};
use keopsc::{Args, Float, Output, Reduction};

use super::{KINDS, run_all};

/// An output of either kind in f64, which holds every index exactly.
pub fn widened<T: Float>(output: &Output<T>) -> ArrayD<f64> {
    match output {
        Output::Values(values) => values.mapv(T::to_f64),
        Output::Indices(indices) => indices.mapv(|index| index as f64),
        _ => panic!("an unknown kind of output"),
    }
}

/// The largest finite magnitude, or 0.
pub fn largest<'a>(values: impl IntoIterator<Item = &'a f64>) -> f64 {
    values.into_iter().filter(|value| value.is_finite()).fold(0.0, |most, value| value.abs().max(most))
}

/// Describes the first difference. Shapes and non-finite entries must be the same, and the rest within `bound`.
pub fn difference<T: Float>(
    found: &ArrayRef<T, impl Dimension>,
    expected: &ArrayRef<f64, impl Dimension>,
    bound: f64,
) -> Option<String> {
    if found.shape() != expected.shape() {
        return Some(format!("the shape is {:?}, not {:?}", found.shape(), expected.shape()));
    }
    found.iter().zip(expected).enumerate().find_map(|(place, (found, &expected))| {
        let found = found.to_f64();
        let agrees =
            found == expected || (found.is_nan() && expected.is_nan()) || (found - expected).abs() <= bound;
        (!agrees).then(|| format!("entry {place} is {found:e}, not {expected:e} within {bound:.1e}"))
    })
}

/// Asserts that there is no [`difference`] beyond `tolerance` times the largest expected magnitude.
#[track_caller]
pub fn assert_close<T: Float>(
    found: &ArrayRef<T, impl Dimension>,
    expected: &ArrayRef<f64, impl Dimension>,
    tolerance: f64,
    context: impl std::fmt::Display,
) {
    if let Some(difference) = difference(found, expected, tolerance * largest(expected)) {
        panic!("{context}: {difference}");
    }
}

/// Asserts that every engine gives these outputs, each listed in row-major order, as in [`assert_close`].
#[track_caller]
pub fn assert_gives<T: Float>(
    reduction: &Reduction,
    args: &Args<'_, T>,
    expected: &[&[f64]],
    tolerance: f64,
) {
    for kind in KINDS {
        let outputs = run_all(kind, reduction, args);
        assert_eq!(outputs.len(), expected.len(), "the outputs of {reduction:?}");
        for (number, (output, expected)) in outputs.iter().zip(expected).enumerate() {
            let tolerance = if matches!(output, Output::Indices(_)) { 0.0 } else { tolerance };
            let context = format_args!("output {number} of {reduction:?} on {kind}");
            assert_close(&widened(output).flatten(), &aview1(expected), tolerance, context);
        }
    }
}
