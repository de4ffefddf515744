//! The type that a job is computed in when the user names none.

use keopsc::Dtype;

use crate::array::Array;
use crate::failure::{Result, bad_input};
use crate::options::FloatType;

/// f32 if a `.npy` array has it or a narrower float type, and it keeps the digits of all the others. Each array comes
/// with its name.
pub fn default_precision<'a>(
    arrays: impl IntoIterator<Item = (&'a str, &'a Array)> + Clone,
) -> Result<FloatType> {
    arrays.clone().into_iter().try_for_each(|(name, array)| check_fits_f64(name, array))?;
    let is_narrow =
        |array: &Array| !array.is_text() && array.encoding.is_float() && array.encoding.size() <= 4;
    let fits = |array: &Array| {
        is_narrow(array) || (array.is_text() || !array.encoding.is_float()) && fits_f32(array)
    };
    let arrays = || arrays.clone().into_iter().map(|(_, array)| array);
    Ok(if arrays().any(is_narrow) && arrays().all(fits) { FloatType::F32 } else { FloatType::F64 })
}

pub fn fits_f32(array: &Array) -> bool {
    array.encoding.size() <= if array.encoding.is_float() { 4 } else { 2 }
        || array.values().all(|value| Dtype::F32.holds(value))
}

pub fn check_fits_f64(name: &str, array: &Array) -> Result<()> {
    let Some(whole) = array.too_long.or_else(|| array.encoding.too_long(array.bytes.as_slice())) else {
        return Ok(());
    };
    Err(bad_input!("{whole} in `{name}` has more digits than f64 holds")
        .fix("subtract an offset, or use a larger unit; `run` and `fit` round it if you give --dtype f64"))
}
