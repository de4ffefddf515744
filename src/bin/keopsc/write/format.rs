//! The formats of a result: `.npy`, CSV with commas or tabs, and PNG.

use std::fmt::Debug;
use std::io::{self, Write};
use std::path::Path;

use bytemuck::Pod;
use ndarray::ArrayViewD;
use npyz::AutoSerialize;

use super::picture;
use crate::array::shape_text;

/// A type of which an output holds values.
pub trait Item: AutoSerialize + Debug + Pod {
    fn widened(self) -> f64;
}

macro_rules! item {
    ($($t:ty),*) => {$(
        impl Item for $t {
            fn widened(self) -> f64 {
                self as f64
            }
        }
    )*};
}

item!(f32, f64, i64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Npy,
    /// With its separator.
    Csv(char),
    /// With the width and the height of the grid that the values are on, if they are.
    Png(Option<[usize; 2]>),
}

impl Format {
    /// The format that the extension of `path` asks for, if it asks for one.
    pub fn named_by(path: &Path) -> Option<Self> {
        match path.extension()?.to_str()?.to_ascii_lowercase().as_str() {
            "npy" => Some(Self::Npy),
            "csv" => Some(Self::Csv(',')),
            "tsv" | "tab" => Some(Self::Csv('\t')),
            "png" => Some(Self::Png(None)),
            _ => None,
        }
    }

    /// In CSV the first `row_axes` axes run down the rows, and the others along each row.
    pub fn write<A: Item>(
        self,
        array: ArrayViewD<A>,
        row_axes: usize,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        match self {
            Self::Npy => {
                out.write_all(&npy_header::<A>(array.shape()))?;
                array.iter().try_for_each(|value| out.write_all(bytemuck::bytes_of(value)))
            }
            Self::Png(grid) => picture::write(grid, array.iter().map(|value| value.widened()), out),
            Self::Csv(separator) => {
                let [_, columns] = table_shape(array.shape(), row_axes);
                // `Debug` gives the fewest digits that read back exactly, and an exponent at the extremes.
                array.iter().zip(1..).try_for_each(|(value, count)| {
                    write!(out, "{value:?}{}", if count % columns == 0 { '\n' } else { separator })
                })
            }
        }
    }
}

/// What comes before the values in a `.npy` file. Its length keeps them aligned.
pub fn npy_header<A: Item>(shape: &[usize]) -> Vec<u8> {
    npy_header_of(&A::default_dtype().descr(), shape)
}

/// The same, for the type that NumPy describes so, in quotes.
pub fn npy_header_of(descr: &str, shape: &[usize]) -> Vec<u8> {
    const START: &[u8] = b"\x93NUMPY\x01\x00";
    let shape = shape_text(shape);
    let text = format!("{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}, }}");
    let before = START.len() + size_of::<u16>();
    let width = (before + text.len() + 1).next_multiple_of(64) - before - 1;
    [START, &(width as u16 + 1).to_le_bytes(), format!("{text:width$}\n").as_bytes()].concat()
}

/// The rows and columns of an array written as CSV.
pub fn table_shape(shape: &[usize], row_axes: usize) -> [usize; 2] {
    let (rows, columns) = shape.split_at(row_axes.min(shape.len()));
    [rows.iter().product(), columns.iter().product()]
}

#[cfg(test)]
mod tests {
    use ndarray::array;

    use super::*;

    fn csv<T: Item>(array: ArrayViewD<T>, row_axes: usize) -> String {
        let mut text = Vec::new();
        Format::Csv(',').write(array, row_axes, &mut text).unwrap();
        String::from_utf8(text).unwrap()
    }

    #[test]
    fn csv_has_the_shortest_exact_digits() {
        let values = array![[0.1_f32, 1e-30, 2.0], [f32::NAN, f32::NEG_INFINITY, 1.0 / 3.0]];
        assert_eq!(csv(values.view().into_dyn(), 1), "0.1,1e-30,2.0\nNaN,-inf,0.33333334\n");
    }

    #[test]
    fn csv_folds_further_axes_into_rows_or_columns() {
        let cube = array![[[1_i64, 2], [3, 4]], [[5, 6], [7, 8]]].into_dyn();
        assert_eq!(csv(cube.view(), 1), "1,2,3,4\n5,6,7,8\n");
        assert_eq!(csv(cube.view(), 2), "1,2\n3,4\n5,6\n7,8\n");
        assert_eq!(csv(array![1_i64, 2].view().into_dyn(), 1), "1\n2\n");
        assert_eq!(csv(ndarray::arr0(1_i64).view().into_dyn(), 1), "1\n");
    }

    #[test]
    fn npy_is_in_row_major_order() {
        let mut bytes = Vec::new();
        Format::Npy.write(array![[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]].t().into_dyn(), 1, &mut bytes).unwrap();
        let npy = npyz::NpyFile::new(bytes.as_slice()).unwrap();
        assert_eq!(npy.shape(), [3, 2]);
        assert_eq!(npy.into_vec::<f64>().unwrap(), [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]);
    }
}
