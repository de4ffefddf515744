//! Pictures, as PNG files.

use std::fs::{self, File};
use std::io::BufWriter;
use std::path::Path;

use keopsc::ndarray::{Array2, ArrayView2};

use super::Result;

/// Draws levels from 0 to 1, and says where.
pub fn write(levels: ArrayView2<'_, f64>, path: &Path) -> Result<()> {
    let encode = || -> Result<()> {
        path.parent().map(fs::create_dir_all).transpose()?;
        let mut encoder = png::Encoder::new(
            BufWriter::new(File::create(path)?),
            levels.ncols() as u32,
            levels.nrows() as u32,
        );
        encoder.set_color(png::ColorType::Rgb);
        encoder.set_compression(png::Compression::High);
        let mut writer = encoder.write_header()?;
        writer.write_image_data(&levels.iter().flat_map(|&level| colour(level)).collect::<Vec<_>>())?;
        Ok(writer.finish()?)
    };
    encode().map_err(|error| format!("cannot write {}: {error}", path.display()))?;
    println!("wrote {}", path.display());
    Ok(())
}

/// Draws 3-D points as discs of the given levels, seen along the last axis. The square shows -`reach` to `reach`.
pub fn scatter(
    points: ArrayView2<'_, f32>,
    levels: &[f64],
    reach: f32,
    side: usize,
    radius: isize,
) -> Array2<f64> {
    let (mut picture, mut order) = (Array2::zeros((side, side)), (0..points.nrows()).collect::<Vec<_>>());
    order.sort_by(|&a, &b| points[[a, 2]].total_cmp(&points[[b, 2]]));
    for point in order {
        let [column, row] = [points[[point, 0]], -points[[point, 1]]]
            .map(|at| ((at / reach + 1.0) * side as f32 / 2.0) as isize);
        for (down, across) in
            (-radius..=radius).flat_map(|down| (-radius..=radius).map(move |across| (down, across)))
        {
            let place = ((row + down) as usize, (column + across) as usize);
            if let Some(pixel) =
                picture.get_mut(place).filter(|_| down * down + across * across <= radius * radius)
            {
                *pixel = levels[point];
            }
        }
    }
    picture
}

/// A ramp from night blue through crimson to pale yellow, whose lightness in Oklab rises evenly.
fn colour(level: f64) -> [u8; 3] {
    let level = level.clamp(0.0, 1.0);
    let lightness = 0.14 + 0.84 * level;
    let chroma = 0.04 + 0.135 * (std::f64::consts::PI * (0.94 * level)).sin();
    let (sin, cos) = (265.0 + 200.0 * level).to_radians().sin_cos();
    let (a, b) = (chroma * cos, chroma * sin);
    let cones = [[0.396338, 0.215804], [-0.105561, -0.063854], [-0.089484, -1.291486]]
        .map(|[by_a, by_b]: [f64; 2]| (lightness + by_a * a + by_b * b).powi(3));
    [[4.076742, -3.307712, 0.230970], [-1.268438, 2.609757, -0.341319], [-0.004196, -0.703419, 1.707615]].map(
        |row: [f64; 3]| {
            let linear =
                row.iter().zip(cones).map(|(weight, cone)| weight * cone).sum::<f64>().clamp(0.0, 1.0);
            let encoded =
                if linear < 0.0031308 { 12.92 * linear } else { 1.055 * linear.powf(1.0 / 2.4) - 0.055 };
            (255.0 * encoded).round() as u8
        },
    )
}
