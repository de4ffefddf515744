//! Listed pairs, as compressed rows.

use std::ops::Range;
use std::sync::Arc;

use ndarray::{ArrayView, ArrayView1, Dimension};

use super::{Dims, Integer, zeroed};
use crate::base::{Error, Result, bad_input};

/// One more stands for none.
const MOST: usize = u32::MAX as usize - 1;

/// The pairs (i, j) of a graph, for [`Args::pairs`](crate::Args::pairs). It is cheap to clone.
///
/// The pairs are numbered in the order in which they are given, and one may come twice. A list with batch axes has other
/// pairs in each batch element, and their numbers run on from one to the next.
///
/// ```
/// use keopsc::{Args, PairList, Reduction, ndarray::array};
///
/// let (x, graph) = ([1.0, 2.0, 4.0], PairList::padded(array![[1, 2], [0, -1], [-1, -1]].view())?);
/// let sums = Reduction::sum("x*y")?.run(&Args::new().i("x", &x).j("y", &x).pairs(&graph))?;
/// assert_eq!(sums, array![[6.0], [2.0], [0.0]].into_dyn());
/// # Ok::<(), keopsc::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PairList {
    pub(crate) batch: Dims,
    pub(crate) adjacency: Adjacency,
    /// One more than the largest j.
    pub(crate) columns: usize,
}

/// For each batch element and each point of one axis, its pairs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Adjacency {
    pub rows: usize,
    offsets: Arc<Vec<u32>>,
    /// Each entry's point on the other axis.
    pub others: Arc<Vec<u32>>,
    /// Each entry's number in the caller's list, unless that is its own.
    numbers: Option<Arc<Vec<u32>>>,
}

fn too_long() -> Error {
    bad_input!("a list can have at most {MOST} pairs, among as many points")
}

impl PairList {
    /// Row i has the indices from `offsets[i]` to `offsets[i + 1]`, as [`Reduce::ArgWhere`](crate::Reduce::ArgWhere) gives
    /// them. Axes before the last of `offsets` are batch axes.
    pub fn compressed<O: Integer, I: Integer, D: Dimension>(
        offsets: ArrayView<'_, O, D>,
        indices: ArrayView1<'_, I>,
    ) -> Result<Self> {
        let Some((&len @ 1.., batch)) = offsets.shape().split_last() else {
            return Err(Error::input("the offsets of a list have N + 1 entries, and the first is 0"));
        };
        if indices.len() > MOST {
            return Err(too_long());
        }
        let mut ends = vec![0];
        for (place, offset) in offsets.iter().map(|offset| offset.whole()).enumerate() {
            let last = i128::from(ends[ends.len() - 1]);
            if offset < last || offset > indices.len() as i128 || place % len == 0 && offset != last {
                return Err(bad_input!("offset {place} of the list is {offset}").advise(format!(
                    "the offsets must ascend from 0 to the number of indices, {}",
                    indices.len()
                )));
            }
            ends.extend((place % len > 0).then_some(offset as u32));
        }
        if ends[ends.len() - 1] as usize != indices.len() {
            return Err(bad_input!(
                "the offsets of the list end at {}, and it has {} indices",
                ends[ends.len() - 1],
                indices.len()
            ));
        }
        let mut others = zeroed(indices.len(), "a list of pairs")?;
        for (place, (other, index)) in others.iter_mut().zip(&indices).enumerate() {
            *other = checked(index.whole(), || {
                (ends.partition_point(|&end| end as usize <= place) - 1) % (len - 1)
            })?;
        }
        Self::of(batch, len - 1, ends, others)
    }

    /// An (N, K) array with the indices of each row, and -1 for none, as [`Reduce::ArgKMin`](crate::Reduce::ArgKMin) gives them.
    /// Axes before those are batch axes.
    pub fn padded<I: Integer, D: Dimension>(table: ArrayView<'_, I, D>) -> Result<Self> {
        let &[ref batch @ .., rows, _] = table.shape() else {
            return Err(Error::input("a table of pairs has shape (N, K), with -1 for none"));
        };
        if table.len() > MOST || batch.iter().product::<usize>() * rows > MOST {
            return Err(too_long());
        }
        let (mut ends, mut others) = (vec![0], Vec::with_capacity(table.len()));
        for (number, row) in table.rows().into_iter().enumerate() {
            for index in row.iter().map(|index| index.whole()).filter(|&index| index != -1) {
                others.push(checked(index, || number % rows)?);
            }
            ends.push(others.len() as u32);
        }
        Self::of(batch, rows, ends, others)
    }

    pub(crate) fn of(batch: &[usize], rows: usize, offsets: Vec<u32>, others: Vec<u32>) -> Result<Self> {
        if offsets.len() > MOST || others.len() > MOST {
            return Err(too_long());
        }
        let columns = others.iter().max().map_or(0, |&largest| largest as usize + 1);
        let adjacency = Adjacency { rows, offsets: offsets.into(), others: others.into(), numbers: None };
        Ok(Self { batch: batch.into(), adjacency, columns })
    }

    /// The number of pairs, in all the batch elements.
    pub fn len(&self) -> usize {
        self.adjacency.others.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(crate) fn batches(&self) -> usize {
        self.batch.iter().product()
    }

    pub(crate) fn check_columns(&self, columns: usize) -> Result<()> {
        let Adjacency { rows, offsets, others, .. } = &self.adjacency;
        let beyond = || others.iter().position(|&other| other as usize >= columns);
        (self.columns > columns).then(beyond).flatten().map_or(Ok(()), |place| {
            let row = (offsets.partition_point(|&end| end as usize <= place) - 1) % rows;
            Err(bad_input!(
                "row {row} of the pairs has the index {}, which is out of range for M = {columns}",
                others[place]
            ))
        })
    }

    /// The pairs of each j, by ascending i.
    pub(crate) fn transposed(&self, columns: usize) -> Result<Adjacency> {
        let own = &self.adjacency;
        let mut offsets: Vec<u32> =
            zeroed(self.batches().saturating_mul(columns).saturating_add(2), "a list of pairs")?;
        let all = || {
            let rows = (0..self.batches()).flat_map(|batch| (0..own.rows).map(move |row| (batch, row)));
            rows.flat_map(|(batch, row)| {
                own.entries(batch, row)
                    .map(move |entry| (batch * columns + own.others[entry] as usize, row, entry))
            })
        };
        all().for_each(|(column, ..)| offsets[column + 2] += 1);
        (1..offsets.len()).for_each(|column| offsets[column] += offsets[column - 1]);
        let (mut others, mut numbers) =
            (zeroed(self.len(), "a list of pairs")?, zeroed(self.len(), "a list of pairs")?);
        all().for_each(|(column, row, entry)| {
            let next = &mut offsets[column + 1];
            (others[*next as usize], numbers[*next as usize]) = (row as u32, entry as u32);
            *next += 1;
        });
        offsets.pop();
        Ok(Adjacency {
            rows: columns,
            offsets: offsets.into(),
            others: others.into(),
            numbers: Some(numbers.into()),
        })
    }

    /// The pairs of each i, by ascending j.
    pub(crate) fn ascending(&self) -> Adjacency {
        let own = &self.adjacency;
        let rows = || own.offsets.windows(2).map(|ends| ends[0] as usize..ends[1] as usize);
        if rows().all(|row| own.others[row].is_sorted()) {
            return own.clone();
        }
        let mut numbers: Vec<u32> = (0..self.len() as u32).collect();
        rows().for_each(|row| {
            numbers[row].sort_unstable_by_key(|&number| (own.others[number as usize], number))
        });
        let others: Vec<u32> = numbers.iter().map(|&number| own.others[number as usize]).collect();
        Adjacency { others: others.into(), numbers: Some(numbers.into()), ..own.clone() }
    }
}

fn checked(index: i128, row: impl Fn() -> usize) -> Result<u32> {
    let is_index = (0..MOST as i128).contains(&index);
    is_index
        .then_some(index as u32)
        .ok_or_else(|| bad_input!("row {} of the pairs has the index {index}, which is out of range", row()))
}

impl Adjacency {
    pub fn entries(&self, batch: usize, row: usize) -> Range<usize> {
        let row = batch * self.rows + row;
        self.offsets[row] as usize..self.offsets[row + 1] as usize
    }

    pub fn number(&self, entry: usize) -> u32 {
        self.numbers.as_ref().map_or(entry as u32, |numbers| numbers[entry])
    }

    /// For each pair by its number, its place in its row.
    pub fn places(&self) -> Vec<u32> {
        let mut places = vec![0; self.others.len()];
        for ends in self.offsets.windows(2) {
            (ends[0]..ends[1])
                .for_each(|entry| places[self.number(entry as usize) as usize] = entry - ends[0]);
        }
        places
    }

    /// What it does not share with the caller's list, at most.
    pub fn own_bytes(&self) -> usize {
        self.numbers
            .as_ref()
            .map_or(0, |numbers| (2 * numbers.len() + self.offsets.capacity()) * size_of::<u32>())
    }
}
