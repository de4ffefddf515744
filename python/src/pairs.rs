//! Which pairs a call keeps.

use keopsc::ndarray::Ix1;
use keopsc::{Args, Float};
use pyo3::prelude::*;

use crate::array::{self, Array, Element};
use crate::error::{Result, bad_value};

type Object<'py> = Bound<'py, PyAny>;

#[pyclass(frozen, module = "keopsc._native")]
pub struct PairList(keopsc::PairList);

#[pymethods]
impl PairList {
    /// From a padded table, or from offsets and indices. They are arrays of `int64` on the host.
    #[new]
    #[pyo3(signature = (first, indices=None, /))]
    fn new(first: &Object<'_>, indices: Option<&Object<'_>>) -> Result<Self> {
        let read = |object| match Array::read("pairs", object)? {
            array if array.element == Element::I64 && array.gpu().is_none() => Ok(array),
            _ => Err(bad_value("`pairs` must hold whole numbers")),
        };
        let (first, Some(indices)) = (read(first)?, indices.map(read).transpose()?) else {
            return Ok(Self(keopsc::PairList::padded(read(first)?.view::<i64>())?));
        };
        let flat = indices
            .view::<i64>()
            .into_dimensionality::<Ix1>()
            .map_err(|_| bad_value("the indices of `pairs` must have one axis"))?;
        Ok(Self(keopsc::PairList::compressed(first.view::<i64>(), flat)?))
    }
}

/// A list, or ranges and blocks.
pub type Pairs<'py> = Option<Object<'py>>;

#[derive(Default)]
pub struct Kept {
    ranges: Option<Vec<[usize; 4]>>,
    blocks: Option<Vec<[usize; 2]>>,
    list: Option<keopsc::PairList>,
}

impl Kept {
    pub fn read(pairs: Pairs<'_>) -> Result<Self> {
        let Some(pairs) = pairs else { return Ok(Self::default()) };
        if let Ok(list) = pairs.cast::<PairList>() {
            return Ok(Self { list: Some(list.get().0.clone()), ..Self::default() });
        }
        let (ranges, blocks): (Option<Object<'_>>, Option<Object<'_>>) = pairs.extract()?;
        let ranges = ranges.map(|ranges| array::rows("ranges", &ranges)).transpose()?;
        Ok(Self {
            ranges,
            blocks: blocks.map(|blocks| array::rows("blocks", &blocks)).transpose()?,
            list: None,
        })
    }

    pub fn apply<'a, T: Float>(&'a self, mut args: Args<'a, T>) -> Args<'a, T> {
        if let Some(ranges) = &self.ranges {
            args = args.ranges(ranges);
        }
        if let Some(blocks) = &self.blocks {
            args = args.blocks(blocks);
        }
        if let Some(list) = &self.list { args.pairs(list) } else { args }
    }
}
