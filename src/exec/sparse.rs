//! A sparse matrix that is read as if it were dense and row-major.

use crate::base::{Result, Scalar, bad_input};

/// A matrix in compressed sparse rows (CSR). A reference to it is an [`Operand`](crate::Operand), which is made dense a
/// tile at a time. So it saves memory, and no arithmetic.
///
/// ```
/// # use keopsc::{Args, Reduction, SparseRows, ndarray::array};
/// let x = SparseRows::new(3, vec![0, 2, 2], vec![0, 2], vec![3.0, 4.0])?;
/// assert_eq!(Reduction::sum("Norm2(x)")?.run(&Args::<f64>::new().i("x", &x))?, array![[5.0], [0.0]].into_dyn());
/// # Ok::<(), keopsc::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct SparseRows {
    width: usize,
    offsets: Vec<usize>,
    columns: Vec<usize>,
    values: Vec<f64>,
}

impl SparseRows {
    /// Row i has the entries from `offsets[i]` to `offsets[i + 1]`, whose columns must ascend.
    pub fn new(width: usize, offsets: Vec<usize>, columns: Vec<usize>, values: Vec<f64>) -> Result<Self> {
        let ends = (offsets.first(), offsets.last());
        if ends != (Some(&0), Some(&values.len())) || !offsets.is_sorted() || columns.len() != values.len() {
            return Err(bad_input!(
                "the offsets of a sparse matrix must ascend from 0 to its number of entries"
            ));
        } else if width.saturating_mul(offsets.len()) > isize::MAX as usize {
            return Err(bad_input!("a sparse matrix of {width} columns has too many places to count"));
        }
        let is_sound = |own: &[usize]| own.is_sorted_by(|a, b| a < b) && own.last() < Some(&width);
        match offsets.windows(2).position(|ends| !is_sound(&columns[ends[0]..ends[1]])) {
            Some(row) => Err(bad_input!(
                "in row {row} of a sparse matrix, the columns must ascend and be below {width}"
            )),
            None => Ok(Self { width, offsets, columns, values }),
        }
    }

    /// Its rows and columns.
    pub fn shape(&self) -> [usize; 2] {
        [self.offsets.len() - 1, self.width]
    }

    pub(super) fn read<T: Scalar>(&self, mut offset: isize, stride: isize, mut out: &mut [T]) {
        out.fill(T::default());
        while !out.is_empty() {
            let (row, first) = (offset as usize / self.width, offset as usize % self.width);
            let len = if stride == 1 { out.len().min(self.width - first) } else { 1 };
            let (run, entries) =
                (out.split_off_mut(..len).expect("it has room"), self.offsets[row]..self.offsets[row + 1]);
            let (columns, values) = (&self.columns[entries.clone()], &self.values[entries]);
            let entries = columns.iter().zip(values).skip(columns.partition_point(|&column| column < first));
            for (column, &value) in entries.take_while(|&(&column, _)| column < first + len) {
                run[column - first] = T::from_double(value);
            }
            offset += stride * len as isize;
        }
    }
}
