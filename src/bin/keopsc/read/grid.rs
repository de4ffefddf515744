//! A regular grid given in place of a file: `grid:0:1:200,-1:1:400`, or with names, `grid:lon=-10:30:400,lat=35:60:250`.

use crate::array::{Array, Origin};
use crate::failure::{Result, bad_input};

pub const PREFIX: &str = "grid:";
const MOST_VALUES: usize = 1 << 28;

/// Each axis has both its ends. The first runs fastest, as in a picture.
pub fn parse(axes: &str) -> Result<Array> {
    let axis = |text: &str| {
        let (name, range) = text.split_once('=').unwrap_or(("", text));
        let [first, last, count] = range.split(':').map(str::trim).collect::<Vec<_>>()[..] else {
            return None;
        };
        let end = |text: &str| text.parse().ok().filter(|end: &f64| end.is_finite());
        Some((
            name.trim().to_owned(),
            ([end(first)?, end(last)?], count.parse().ok().filter(|&count| count > 0)?),
        ))
    };
    let read = |text| {
        axis(text).ok_or_else(|| {
            bad_input!("`{text}` is not an axis of a grid")
                .fix("write FIRST:LAST:COUNT for each, as in grid:0:1:200,-1:1:400")
        })
    };
    let (mut names, axes): (Vec<String>, Vec<([f64; 2], usize)>) =
        axes.split(',').map(read).collect::<Result<_>>()?;
    let len = axes.iter().fold(axes.len(), |len, axis| len.saturating_mul(axis.1));
    if len > MOST_VALUES {
        return Err(bad_input!("the grid has over {MOST_VALUES} coordinates, which is the limit"));
    }
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(|_| super::too_large())?;
    for mut point in 0..len / axes.len() {
        for &([first, last], count) in &axes {
            let share = (point % count) as f64 / (count - 1).max(1) as f64;
            values.push(first * (1.0 - share) + last * share);
            point /= count;
        }
    }
    if names.iter().any(String::is_empty) {
        names.clear();
    }
    let array = Array::parsed(vec![len / axes.len(), axes.len()], values, Origin::CommandLine);
    Ok(Array { names, grid: axes.iter().map(|axis| axis.1).collect(), ..array })
}
