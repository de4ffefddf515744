//! Values on a grid, as a PNG in the colours of viridis.

use std::io::{self, Write};

/// The width and the height, if the grid has this many points.
pub fn size(grid: Option<[usize; 2]>, values: usize) -> io::Result<[usize; 2]> {
    let fault = match grid {
        Some([width, height]) if width * height == values => return Ok([width, height]),
        Some([width, height]) => format!(
            "a picture needs one value for each of the grid's {} points, and there are {values}",
            width * height
        ),
        None => "a picture needs points on a grid of two axes, such as grid:0:1:400,0:1:300".into(),
    };
    Err(io::Error::other(fault))
}

/// The second axis runs upwards. The colours span the finite values, and NaN is transparent.
pub fn write(
    grid: Option<[usize; 2]>,
    values: impl Iterator<Item = f64>,
    out: &mut dyn Write,
) -> io::Result<()> {
    let values: Vec<f64> = values.collect();
    let [width, height] = size(grid, values.len())?;
    let finite = || values.iter().copied().filter(|value| value.is_finite());
    let (least, most) = (finite().fold(f64::INFINITY, f64::min), finite().fold(f64::NEG_INFINITY, f64::max));
    let pixel = |&value: &f64| {
        let share = (value / 2.0 - least / 2.0) / (most / 2.0 - least / 2.0).max(f64::MIN_POSITIVE);
        let colour = colorous::VIRIDIS.eval_continuous(if share > 0.0 { share.min(1.0) } else { 0.0 });
        [colour.r, colour.g, colour.b, if value.is_nan() { 0 } else { u8::MAX }]
    };
    let pixels: Vec<u8> = values.chunks(width).rev().flatten().flat_map(pixel).collect();
    let mut encoder = png::Encoder::new(out, width as u32, height as u32);
    encoder.set_color(png::ColorType::Rgba);
    encoder.add_text_chunk("Comment".into(), format!("viridis from {least:?} to {most:?}"))?;
    let mut writer = encoder.write_header()?;
    writer.write_image_data(&pixels)?;
    Ok(writer.finish()?)
}
