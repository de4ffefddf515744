//! What the names of an array's columns say: their order, and which are no data.

use std::collections::HashSet;
use std::fmt::Display;
use std::rc::Rc;

use crate::array::Array;
use crate::failure::{Result, bad_input};
use crate::read::frame::{Names, is_identifier, listed};

/// Where the array has each of these names.
fn positions(array: &Array, names: &[String]) -> Vec<Option<usize>> {
    let own: Names = array.names.iter().cloned().collect();
    names.iter().map(|name| own.position(name)).collect()
}

/// The same, if it has them all, each in a column of its own.
fn places(array: &Array, names: &[String]) -> Option<Vec<usize>> {
    if array.names == names {
        return Some((0..names.len()).collect());
    }
    let found: Vec<usize> = positions(array, names).into_iter().collect::<Option<_>>()?;
    (HashSet::<_>::from_iter(&found).len() == found.len()).then_some(found)
}

/// Whether both have the same names, in any order.
pub fn have_same_names(array: &Array, other: &Array) -> bool {
    array.names.len() == other.names.len() && places(array, &other.names).is_some()
}

/// The array in the column order of `first`, if it has the same names. An order that the user chose for both stays.
pub fn ordered_like(array: Rc<Array>, first: &Array, name: &dyn Display) -> Rc<Array> {
    let Some(order) =
        places(&array, &first.names).filter(|order| order.len() == array.names.len() && !order.is_sorted())
    else {
        return array;
    };
    let (own, other) = (listed(&array.names), listed(&first.names));
    if array.is_chosen && first.is_chosen {
        tracing::warn!("{name} has the columns {own}, as chosen, and another array has {other}");
        return array;
    }
    tracing::warn!("the columns {own} of {name} are matched by name, and taken as {other}");
    Rc::new(array.with_columns(&order))
}

/// The columns that a model was fitted to, by their names if both have some.
pub fn as_fitted(array: Rc<Array>, fitted: &[String]) -> Result<Rc<Array>> {
    if fitted.is_empty() || array.names.is_empty() {
        return Ok(array);
    } else if let Some(order) = places(&array, fitted) {
        let is_same = order.len() == array.names.len() && order.is_sorted();
        return Ok(if is_same { array } else { Rc::new(array.with_columns(&order)) });
    }
    let found = positions(&array, fitted);
    let missing = found.iter().position(Option::is_none).unwrap_or(0);
    let name = &fitted[missing];
    if found.iter().enumerate().any(|(own, place)| place.is_some_and(|place| place != own)) {
        return Err(bad_input!("there is no column `{name}`, and others are not where the model had them")
            .fix(format!("give the columns {}", listed(fitted))));
    } else if array.names.len() == fitted.len() {
        tracing::warn!("there is no column `{name}`, so `{}` is taken for it", array.names[missing]);
    }
    Ok(array)
}

/// Leaves out each column that is named as an identifier and has different whole numbers, unless it was chosen.
pub fn without_identifiers(array: Array, file: &dyn Display) -> Array {
    let width = array.names.len();
    let identifies = |column: usize| {
        let mut values: Vec<f64> = array.values().skip(column).step_by(width).collect();
        values.sort_by(f64::total_cmp);
        values.is_sorted_by(|a, b| a < b) && values.iter().all(|value| value.fract() == 0.0)
    };
    let (dropped, kept): (Vec<usize>, Vec<usize>) = (0..width)
        .partition(|&column| !array.is_chosen && is_identifier(&array.names[column]) && identifies(column));
    if dropped.is_empty() || kept.is_empty() {
        return array;
    }
    for column in dropped {
        let name = &array.names[column];
        tracing::warn!(
            "{file}: `{name}` is left out as an identifier; to read it, choose the columns as {file}:1-{width}"
        );
    }
    array.with_columns(&kept)
}
