//! The caller's rows, which are read a tile at a time and never copied whole.

use std::ops::Range;
use std::sync::Arc;

use keopsc_runtime::cuda::Gpu;

use super::status::{Stage, Watch};
use crate::api::{Engine, Float, Operand};
use crate::base::{Error, Result, bad_input};
use crate::exec::{Allocator, Buffer, Data, system, zeroed};
use crate::linalg::dense::is_finite;

/// The values that a check reads at a time, and between two reports.
const PIECE: usize = 1 << 10;
const REPORTED: usize = 1 << 22;

/// The rows of an array, or some of them. One on a GPU is copied to the host, for the checks and the factors.
#[derive(Clone, Debug)]
pub struct Points<'a, T> {
    name: &'static str,
    array: Operand<'a, T>,
    /// What the array is a copy of.
    original: Option<Box<Operand<'a, T>>>,
    selected: Option<Arc<[usize]>>,
    /// What is subtracted from each column as it is read.
    offsets: Option<Arc<[f64]>>,
    len: usize,
    dim: usize,
    strides: [isize; 2],
}

impl<'a, T: Float> Points<'a, T> {
    /// An array of one axis is one column.
    pub fn new(name: &'static str, array: impl Into<Operand<'a, T>>) -> Result<Self> {
        let given = array.into();
        let (array, original) = match given.downloaded()? {
            Some(copy) => (copy, Some(Box::new(given))),
            None => (given, None),
        };
        let (len, dim, strides) = match (&array.shape[..], &array.strides[..]) {
            (&[len], &[stride]) => (len, 1, [stride, 0]),
            (&[len, dim], &[row, column]) if dim > 0 => (len, dim, [row, column]),
            (shape, _) => {
                return Err(bad_input!("{name} has shape {shape:?}")
                    .advise("it needs one row for each point, and at least one column"));
            }
        };
        Ok(Self { name, array, original, selected: None, offsets: None, len, dim, strides })
    }

    /// Rows of an array's shape, to plan with. It reads nothing.
    pub fn like(name: &'static str, array: &Operand<'_, T>) -> Result<Self> {
        let mut zeros = Operand::from(T::default());
        (zeros.shape, zeros.strides) = (array.shape.clone(), array.shape.iter().map(|_| 0).collect());
        Self::new(name, zeros)
    }

    pub fn of_slice(name: &'static str, values: &'a [T], dim: usize) -> Self {
        let view =
            ndarray::ArrayView2::from_shape((values.len() / dim, dim), values).expect("the shape fits");
        Self::new(name, view).expect("it is a matrix on the host")
    }

    pub fn ones(len: usize, dim: usize) -> Self {
        let mut array = Operand::from(T::from_f64(1.0));
        (array.shape, array.strides) = ([len, dim][..].into(), [0; 2][..].into());
        Self::new("v", array).expect("it is a matrix on the host")
    }

    /// A matrix that a solver has made.
    pub fn shared(name: &'static str, values: impl Into<Arc<Buffer<f64>>>) -> Self {
        Self::new(name, Operand::shared(values.into())).expect("it is a matrix on the host")
    }

    pub fn select(&self, rows: Arc<[usize]>) -> Self {
        let rows =
            if self.is_selection() { rows.iter().map(|&row| self.original(row)).collect() } else { rows };
        Self { len: rows.len(), selected: Some(rows), ..self.clone() }
    }

    /// The same rows less these offsets, for what reads them and does not take their [`Self::array`].
    pub fn centred(&self, offsets: &[f64]) -> Self {
        Self { offsets: Some(offsets.into()), ..self.clone() }
    }

    /// The same rows, read with all their digits.
    pub fn widened(&self) -> Points<'a, f64> {
        let Self { name, len, dim, strides, .. } = *self;
        Points {
            name,
            array: self.array.widened(),
            original: self.original.as_ref().and_then(|array| array.in_double()).map(Box::new),
            selected: self.selected.clone(),
            offsets: self.offsets.clone(),
            len,
            dim,
            strides,
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn dim(&self) -> usize {
        self.dim
    }

    pub fn bytes(&self) -> usize {
        self.len.saturating_mul(self.dim).saturating_mul(size_of::<T>())
    }

    pub fn is_selection(&self) -> bool {
        self.selected.is_some()
    }

    /// The caller's array, with all its rows.
    pub fn array(&self) -> Operand<'a, T> {
        self.array.clone()
    }

    /// The caller's array as a matrix, if it is on this GPU and has just these rows.
    pub fn on_gpu(&self, gpu: &Arc<Gpu>) -> Option<Operand<'a, T>> {
        let mut array =
            *self.original.clone().filter(|_| self.selected.is_none() && self.offsets.is_none())?;
        array.shape.resize(2, 1);
        array.strides.resize(2, 1);
        let is_there =
            matches!(array.data(), Data::Device(memory) if memory.gpu().ordinal() == gpu.ordinal());
        is_there.then_some(array)
    }

    /// The number of a row in the caller's array.
    pub fn original(&self, row: usize) -> usize {
        self.selected.as_ref().map_or(row, |selected| selected[row])
    }

    /// Reads part of a row.
    pub fn read(&self, row: usize, column: usize, out: &mut [T]) {
        let offset = self.original(row) as isize * self.strides[0] + column as isize * self.strides[1];
        self.array.data().read(offset, self.strides[1], out);
        if let Some(offsets) = &self.offsets {
            out.iter_mut()
                .zip(&offsets[column..])
                .for_each(|(value, offset)| *value = T::from_f64(value.to_f64() - offset));
        }
    }

    /// Copies rows to the start of a row-major tile. The last of them fills any rows to spare, so that one plan serves
    /// every tile.
    pub fn gather(&self, rows: Range<usize>, tile: &mut [T]) {
        let (own, spare) = tile.split_at_mut(rows.len() * self.dim);
        if self.selected.is_none()
            && self.offsets.is_none()
            && self.strides[0] == self.strides[1] * self.dim as isize
        {
            self.array.data().read(rows.start as isize * self.strides[0], self.strides[1], own);
        } else {
            rows.zip(own.chunks_exact_mut(self.dim)).for_each(|(row, out)| self.read(row, 0, out));
        }
        spare.chunks_exact_mut(self.dim).for_each(|row| row.copy_from_slice(&own[own.len() - self.dim..]));
    }

    pub fn to_buffer(&self, allocator: &Allocator) -> Result<Buffer<T>> {
        system::check_host_has(self.bytes(), &format!("a copy of {}", self.name))?;
        let mut values = allocator.zeros(&[self.len, self.dim], self.name)?;
        self.gather(0..self.len, &mut values);
        Ok(values)
    }

    pub fn to_vec(&self) -> Result<Vec<T>> {
        self.to_buffer(&Allocator::default()).map(Buffer::into_vec)
    }

    pub fn check_not_empty(&self) -> Result<()> {
        if self.len == 0 { Err(bad_input!("{} has no rows", self.name)) } else { Ok(()) }
    }

    pub fn check_same_len(&self, other: &Points<'_, T>) -> Result<()> {
        self.check_same("rows", other, self.len, other.len)
    }

    pub fn check_same_dim(&self, other: &Points<'_, T>) -> Result<()> {
        self.check_same("columns", other, self.dim, other.dim)
    }

    fn check_same(&self, what: &str, other: &Points<'_, T>, own: usize, others: usize) -> Result<()> {
        if own == others {
            return Ok(());
        }
        Err(bad_input!("{} has {own} {what}, and {} has {others}", self.name, other.name))
    }

    pub fn check_shape(&self, rows: usize, columns: usize) -> Result<()> {
        if (self.len, self.dim) == (rows, columns) {
            return Ok(());
        }
        let Self { name, len, dim, .. } = self;
        Err(bad_input!("{name} has shape ({len}, {dim}), and must have shape ({rows}, {columns})"))
    }

    /// Each rank reads its shard.
    pub fn check_finite(&self, engine: &Engine, watch: &Watch) -> Result<()> {
        engine.ranks().agree(self.check_rows(engine.ranks().shard(self.len), watch))
    }

    pub fn check_rows(&self, rows: Range<usize>, watch: &Watch) -> Result<()> {
        let (mut piece, step) = ([T::default(); PIECE], (REPORTED / self.dim).max(1));
        for row in rows.clone() {
            if (row - rows.start).is_multiple_of(step) {
                watch.report(Stage::Checking, row - rows.start, rows.len())?;
            }
            for start in (0..self.dim).step_by(PIECE) {
                let piece = &mut piece[..PIECE.min(self.dim - start)];
                self.read(row, start, piece);
                if !is_finite(piece) {
                    let place = piece.iter().position(|value| !is_finite(&[*value])).unwrap_or(0);
                    return Err(self.not_finite(piece[place], row, start + place));
                }
            }
        }
        Ok(())
    }

    fn not_finite(&self, value: T, row: usize, column: usize) -> Error {
        let help = match value.to_f64().is_nan() {
            true => "remove the rows with missing values, or fill them in".to_owned(),
            false => format!("every value must be finite in {}", T::DTYPE),
        };
        bad_input!("{} has {value} in row {row}, column {column} (counting from 0)", self.name).advise(help)
    }

    /// Checks that it has one weight for each point of `of`.
    pub fn check_weights(&self, of: &Points<'_, T>) -> Result<()> {
        self.check_shape(of.len, 1)?;
        self.check_rows(0..self.len, &Watch::default())?;
        let Some(row) = (0..self.len).find(|&row| self.first(row) < T::default()) else { return Ok(()) };
        Err(bad_input!("{} has {} in row {row} (counting from 0)", self.name, self.first(row))
            .advise("a weight must not be negative"))
    }

    /// The first number of a row.
    pub fn first(&self, row: usize) -> T {
        self.get(row, 0)
    }

    pub fn get(&self, row: usize, column: usize) -> T {
        let mut value = [T::default()];
        self.read(row, column, &mut value);
        value[0]
    }
}

/// A result, or an error if there is no memory for it.
pub fn zeros<T: Float>(rows: usize, columns: usize, purpose: &str) -> Result<ndarray::Array2<T>> {
    let len = rows.saturating_mul(columns);
    system::check_host_has(len.saturating_mul(size_of::<T>()), purpose)?;
    Ok(ndarray::Array2::from_shape_vec((rows, columns), zeroed(len, purpose)?).expect("the shape fits"))
}
