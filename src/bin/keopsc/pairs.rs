//! Reads the list of `--pairs`.

use std::path::{Path, PathBuf};

use keopsc::PairList;
use ndarray::{ArrayD, Axis};

use crate::array::shape_text;
use crate::failure::{Failure, Result, bad_input};
use crate::source;

/// From no file, from a padded table, or from offsets and indices. It comes with the number of its batch axes.
pub fn load(sources: &[PathBuf]) -> Result<Option<(PairList, usize)>> {
    let (list, batch_axes) = match sources {
        [] => return Ok(None),
        [table] => {
            let mut table = whole_numbers(table)?.0;
            while table.ndim() < 2 {
                table.insert_axis_inplace(Axis(table.ndim()));
            }
            (PairList::padded(table.view()), table.ndim() - 2)
        }
        [_, _, _, ..] => {
            return Err(bad_input!("--pairs has {} files", sources.len())
                .fix("give one table, or offsets and then indices"));
        }
        [offsets, indices] => {
            let ((offsets, is_text), found) = (whole_numbers(offsets)?, whole_numbers(indices)?.0);
            if found.shape().iter().filter(|&&len| len > 1).count() > 1 {
                let shape = shape_text(found.shape());
                return Err(bad_input!(
                    "{} has shape {shape}, but must be a list of indices",
                    indices.display()
                ));
            }
            // Text has the offsets of one list in a row or in a column.
            let is_one = is_text && offsets.shape().contains(&1);
            let offsets = if is_one { offsets.flatten().into_dyn() } else { offsets.view().into() };
            (PairList::compressed(offsets.view(), found.flatten().view()), offsets.ndim().saturating_sub(1))
        }
    };
    Ok(Some((list.map_err(Failure::from)?, batch_axes)))
}

/// The array, and whether it was text.
fn whole_numbers(file: &Path) -> Result<(ArrayD<i64>, bool)> {
    let array = source::array(file)?;
    let values = array.to_f64();
    let width = if values.ndim() > 1 { values.shape()[values.ndim() - 1] } else { 1 };
    match values.iter().enumerate().find(|(_, value)| value.fract() != 0.0) {
        Some((place, value)) => {
            let (file, row, column) = (file.display(), place / width + 1, place % width + 1);
            Err(bad_input!("{file}: row {row}, column {column}: {value:?} is not an index")
                .fix("give whole numbers, from 0"))
        }
        None => Ok((values.mapv(|value| value as i64), array.is_text())),
    }
}
