//! An array as the user gave it, before the type of the computation is known. It is never copied.

use keopsc::{Float, Operand};
use keopsc_runtime::files::Mmap;
use ndarray::{ArrayD, IxDyn, ShapeBuilder};

use crate::encoding::Encoding;

#[derive(Debug)]
pub enum Bytes {
    Parsed(Vec<f64>),
    Read(Vec<u8>),
    /// A file, and where its values start.
    Mapped(Mmap, usize),
}

impl Bytes {
    pub fn as_slice(&self) -> &[u8] {
        match self {
            Self::Parsed(values) => bytemuck::cast_slice(values),
            Self::Read(bytes) => bytes,
            Self::Mapped(file, start) => &file[*start..],
        }
    }
}

/// Where an array came from. That decides how strictly its shape and its precision are meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Npy,
    Table,
    CommandLine,
}

#[derive(Debug)]
pub struct Array {
    /// Exactly as many as the shape takes.
    pub bytes: Bytes,
    pub encoding: Encoding,
    pub shape: Vec<usize>,
    pub fortran: bool,
    pub origin: Origin,
    /// A whole number of its text that f64 has rounded.
    pub too_long: Option<i128>,
    /// Of a table's columns, if its header gives each its own.
    pub names: Vec<String>,
    /// Whether the user has chosen its columns, and their order.
    pub is_chosen: bool,
    /// If it is a grid, the points along each axis.
    pub grid: Vec<usize>,
}

impl Array {
    /// Numbers from text, row after row.
    pub fn parsed(shape: Vec<usize>, values: Vec<f64>, origin: Origin) -> Self {
        Self {
            bytes: Bytes::Parsed(values),
            encoding: Encoding::F64,
            shape,
            fortran: false,
            origin,
            too_long: None,
            names: Vec::new(),
            is_chosen: false,
            grid: Vec::new(),
        }
    }

    /// A copy of some columns of a matrix.
    pub fn with_columns(&self, columns: &[usize]) -> Self {
        let ([rows, width], size) = ([self.shape[0], self.shape[1]], self.encoding.size());
        let (all, mut bytes) = (self.bytes.as_slice(), Vec::with_capacity(rows * columns.len() * size));
        for (row, column) in (0..rows).flat_map(|row| columns.iter().map(move |&column| (row, column))) {
            let place = if self.fortran { column * rows + row } else { row * width + column };
            bytes.extend_from_slice(&all[place * size..][..size]);
        }
        Self {
            bytes: Bytes::Read(bytes),
            shape: vec![rows, columns.len()],
            fortran: false,
            names: columns.iter().filter_map(|&column| self.names.get(column).cloned()).collect(),
            grid: self.grid.clone(),
            ..*self
        }
    }

    /// The length of the first axis.
    pub fn rows(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    pub fn is_text(&self) -> bool {
        self.origin != Origin::Npy
    }

    /// Whether this is a text file with no numbers, and so of unknown width.
    pub fn is_blank(&self) -> bool {
        self.origin == Origin::Table && self.shape.contains(&0)
    }

    /// The array in `shape`, which for a `.npy` file differs from its own by axes of length 1 at most.
    pub fn operand<T: Float>(&self, shape: &[usize]) -> Operand<'_, T> {
        self.encoding.operand(self.bytes.as_slice(), IxDyn(shape).set_f(self.fortran))
    }

    /// The same as an integer variable, if it is stored as integers.
    pub fn integers<T: Float>(&self, shape: &[usize]) -> Option<Operand<'_, T>> {
        self.encoding.integers(self.bytes.as_slice(), IxDyn(shape).set_f(self.fortran))
    }

    /// Whether it is stored as integers that `T` would round.
    pub fn is_rounded_by<T: Float>(&self) -> bool {
        let is_wide = !self.encoding.is_float() && self.encoding.size() > 2;
        self.has_long_integers() || is_wide && !self.values().all(|value| T::DTYPE.holds(value))
    }

    /// Whether it is stored as integers that f64 would round.
    pub fn has_long_integers(&self) -> bool {
        self.encoding.too_long(self.bytes.as_slice()).is_some()
    }

    /// The values, in the order in which they are stored.
    pub fn values(&self) -> impl Iterator<Item = f64> {
        self.encoding.values(self.bytes.as_slice())
    }

    /// A copy, for an array that is known to be small.
    pub fn to_f64(&self) -> ArrayD<f64> {
        let shape = IxDyn(&self.shape).set_f(self.fortran);
        ArrayD::from_shape_vec(shape, self.values().collect()).expect("the bytes fill the shape")
    }
}

/// A shape as NumPy prints it.
pub fn shape_text(shape: &[usize]) -> String {
    let lengths: Vec<String> = shape.iter().map(usize::to_string).collect();
    format!("({}{})", lengths.join(", "), if shape.len() == 1 { "," } else { "" })
}
