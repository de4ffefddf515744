//! Tells formats by their first bytes.

use encoding_rs::UTF_8;

use super::frame::counted;
use super::npy;
use crate::failure::{Failure, Result, bad_input};

#[derive(Debug)]
pub enum Format {
    Npy,
    Gzip,
    Zip,
    Parquet,
    Ply,
    Counted(counted::Kind),
    Text,
}

const AS_CSV: &str = "save the table as CSV or Parquet";
const AS_NPY: &str = "save one array with numpy.save";
const AS_PLY: &str = "save the points as PLY";
const UNPACK: &str = "unpack it, or compress it with gzip";

/// Formats that are not read: what they start with, their name, and the way out.
const REFUSED: [(&[&[u8]], &str, &str); 26] = [
    (&[b"\xd0\xcf\x11\xe0"], "an Excel workbook", "save the sheet as CSV"),
    (&[b"\xff\xfe\0\0", b"\0\0\xfe\xff"], "in UTF-32", "save it as UTF-8"),
    (&[b"\x89HDF"], "an HDF5 file", AS_NPY),
    (&[b"CDF\x01", b"CDF\x02"], "a NetCDF file", AS_NPY),
    (&[b"MATLAB 5.0", b"MATLAB 7.3"], "a MATLAB file", "save the matrix with writematrix"),
    (&[b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"], "a Python pickle", AS_NPY),
    (&[b"ARROW1", b"FEA1"], "an Arrow or Feather file", AS_CSV),
    (&[b"SQLite format"], "an SQLite database", AS_CSV),
    (&[b"RDX2\n", b"RDX3\n", b"X\n\0\0"], "R's own data file", AS_CSV),
    (&[b"<stata_dta>"], "a Stata file", AS_CSV),
    (&[b"$FL2"], "an SPSS file", AS_CSV),
    (&[b"BZh91AY&SY"], "compressed with bzip2", UNPACK),
    (&[b"\xfd7zXZ"], "compressed with xz", UNPACK),
    (&[b"\x28\xb5\x2f\xfd"], "compressed with Zstandard", UNPACK),
    (&[b"7z\xbc\xaf"], "a 7-Zip archive", UNPACK),
    (&[b"\x89PNG"], "a PNG image", AS_NPY),
    (&[b"\xff\xd8\xff"], "a JPEG image", AS_NPY),
    (&[b"%PDF"], "a PDF document", AS_CSV),
    (&[b"LASF"], "a LAS point cloud", AS_PLY),
    (&[b"# .PCD"], "a PCD point cloud", AS_PLY),
    (&[b"# vtk DataFile"], "a VTK file", AS_PLY),
    (
        &[b"%%MatrixMarket"],
        "a Matrix Market file",
        "read it with scipy.io.mmread, and save it with numpy.save",
    ),
    (&[b"<?xml", b"<!DOCTYPE", b"<!doctype", b"<html"], "XML or a web page", AS_CSV),
    (&[b"{\"", b"[{", b"{\n", b"[\n", b"{\r\n", b"[\r\n"], "JSON", AS_CSV),
    (&[b"version https://git-lfs"], "a Git LFS pointer", "fetch the data with `git lfs pull`"),
    (&[b"KEOPSCMD"], "a keopsc model", "give it to `keopsc predict`, before the data"),
];

pub fn of(start: &[u8]) -> Result<Format> {
    let known = [
        (npy::MAGIC, Format::Npy),
        (b"\x1f\x8b", Format::Gzip),
        (b"PK\x03\x04", Format::Zip),
        (b"PAR1\x15", Format::Parquet),
    ];
    if let Some((_, format)) = known.into_iter().find(|(magic, _)| start.starts_with(magic)) {
        return Ok(format);
    } else if !start.is_empty() && npy::MAGIC.starts_with(start) {
        return Err(npy::cut_in_header());
    }
    let text = UTF_8.decode(start).0;
    if text.split_whitespace().next() == Some("ply") && text.contains("format ") {
        return Ok(Format::Ply);
    }
    let has = |magic: &&[u8]| start.starts_with(magic) || text.as_bytes().starts_with(magic);
    let by_magic = REFUSED.iter().find(|own| own.0.iter().any(has)).map(|&(_, name, fix)| (name, fix));
    if let Some((name, fix)) = by_magic.or_else(|| by_keywords(&text)) {
        return Err(bad_input!("the file is {name}").fix(fix));
    } else if start.get(257..262) == Some(b"ustar") {
        return Err(Failure::input("the file is a tar archive").fix("unpack it"));
    } else if text.bytes().any(|byte| byte < b'\t') {
        return Err(Failure::input(
            "the file is neither text nor in the .npy format, or is UTF-16 with no byte-order mark",
        )
        .fix("save the array with numpy.save, or as CSV in UTF-8"));
    }
    Ok(counted::Kind::of(&text).map_or(Format::Text, Format::Counted))
}

/// Text formats that may have comments first.
fn by_keywords(text: &str) -> Option<(&'static str, &'static str)> {
    let lines =
        || text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with(['#', '%']));
    let is_triple = |text: &str| {
        text.split_whitespace()
            .map(|word| word.parse::<f64>().ok())
            .collect::<Option<Vec<_>>>()
            .is_some_and(|all| all.len() >= 3)
    };
    let (first, second) = (lines().next()?, lines().nth(1).unwrap_or_default());
    // A column of labels may start with `OFF` too.
    let counts = first.trim_start_matches(['S', 'T', 'C', 'N', '4']).strip_prefix("OFF");
    if counts.is_some_and(|counts| is_triple(counts) || counts.is_empty() && is_triple(second)) {
        Some(("an OFF mesh", AS_PLY))
    } else if first.starts_with("solid") && second.starts_with("facet") {
        Some(("an STL mesh", AS_PLY))
    } else if lines().filter(|line| line.strip_prefix("v ").is_some_and(is_triple)).count() > 2 {
        Some(("a Wavefront OBJ mesh", AS_PLY))
    } else if first.to_lowercase().starts_with("@relation") {
        Some(("an ARFF file", AS_CSV))
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_formats_are_named() {
        for (start, name) in [
            (&1.5_f64.to_le_bytes()[..], "neither text nor"),
            (b"1\x002\x00", "UTF-16"),
            (b"\xff\xfe\0\0", "UTF-32"),
            (b"# a cube\nOFF\n8 6 0\n0 0 0\n", "OFF"),
            (b"OFF8 6 0\n0 0 0\n", "OFF"),
            (b"%%MatrixMarket matrix\n2 2 1\n1 1 0.5", "Matrix Market"),
            (b"o cube\nv 0 0 0\nv 0 0 1\nv 0 1 0\n", "OBJ"),
        ] {
            assert!(of(start).unwrap_err().to_string().contains(name), "{name}");
        }
        assert!(matches!(of(b"\xef\xbb\xbfply \nformat ascii 1.0\n"), Ok(Format::Ply)));
        assert!(matches!(of(b"OFF\nON\nOFF\n"), Ok(Format::Text)));
    }
}
