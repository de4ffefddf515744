//! The targets in a table. Rows that lack them are passed over.

use crate::array::{Array, Origin};
use crate::failure::Result;
use crate::read::frame::{self, Frame, Reading, bad_cell, profiles};
use crate::read::labels::{Labels, is_unlabelled};
use crate::read::table::is_absent;

pub enum Known {
    Values(Array),
    Labels(Labels),
}

/// The targets that are known, and for each row whether it has them. Unless `are_labels` says, text and booleans are labels.
pub fn read(frame: &dyn Frame, columns: &[usize], are_labels: Option<bool>) -> Result<(Known, Vec<bool>)> {
    let (found, mut has_target) = (profiles(frame, columns, |_| true)?, Vec::new());
    let is_text = || {
        Ok::<_, crate::failure::Failure>(
            columns.len() == 1 && matches!(found[0].reading(None)?, None | Some(Reading::Boolean)),
        )
    };
    if are_labels.map_or_else(is_text, Ok)? {
        // Among numbers, `?` is no class.
        let is_missing = |text: &str| is_unlabelled(text) || found[0].is_numeric() && is_absent(text);
        let labels = frame::labels(frame, columns[0], |text| {
            has_target.push(!is_missing(text));
            !is_missing(text)
        })?;
        return Ok((Known::Labels(labels), has_target));
    }
    let (readings, mut values) =
        (found.iter().map(|own| own.numeric(None)).collect::<Result<Vec<_>>>()?, Vec::new());
    frame.scan(columns, &mut |row| {
        let is_known = (0..columns.len()).all(|chosen| !is_absent(row.cell(chosen)));
        has_target.push(is_known);
        for (chosen, reading) in readings.iter().enumerate().filter(|_| is_known) {
            let value = reading.value(row.cell(chosen)).filter(|value| value.is_finite());
            values
                .push(value.ok_or_else(|| {
                    bad_cell(row.place, &frame.describe(columns[chosen]), row.cell(chosen))
                })?);
        }
        Ok(())
    })?;
    let array = Array::parsed(vec![values.len() / columns.len(), columns.len()], values, Origin::Table);
    Ok((Known::Values(array), has_target))
}
