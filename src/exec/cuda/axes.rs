//! Sums an array over some of its axes on a GPU, in double precision and in a fixed order, or gathers it along one.

use smallvec::SmallVec;

use super::utilities::{Element, Utilities};
use crate::base::Result;

/// The axes that the kernel takes. No array has more that are longer than 1.
const MOST_AXES: usize = 64;
/// About how many threads fill a GPU.
const THREADS: usize = 1 << 16;

/// An address, its type, and its stride along each axis.
pub type Array<'a> = (u64, Element, &'a [isize]);

impl Utilities {
    /// Copies the listed points of an array of three axes to row-major records of this shape, or back.
    pub fn copy_records(
        &self,
        (array, element, strides): (u64, Element, [isize; 3]),
        [points, records]: [u64; 2],
        [count, inner, dim]: [usize; 3],
        scatters: bool,
    ) -> Result<()> {
        let (len, [along, across, component]) = (count * inner * dim, strides.map(|stride| stride as u64));
        let args =
            [array, element as u64, points, records, len as u64, inner as u64, dim as u64, scatters.into()];
        if len == 0 {
            Ok(())
        } else {
            self.launch("copy_records", len, &args, (&[along, across, component], 3))
        }
    }

    /// Sums over the axes along which `to` has stride 0. It adds to the old values, or else to `initial`.
    pub fn sum_axes(
        &self,
        shape: &[usize],
        from: Option<Array<'_>>,
        to: Array<'_>,
        initial: Option<f64>,
    ) -> Result<()> {
        let axes = |are_kept| {
            (0..shape.len()).rev().filter(move |&axis| shape[axis] != 1 && (to.2[axis] != 0) == are_kept)
        };
        let [count, terms] =
            [true, false].map(|are_kept| axes(are_kept).map(|axis| shape[axis]).product::<usize>());
        if count == 0 || terms == 0 {
            return Ok(());
        }
        let (kept, all) = (axes(true).count(), || axes(true).chain(axes(false)));
        let mut words = SmallVec::<[u64; 32]>::from_slice(&[kept as u64, all().count() as u64]);
        words.extend(all().flat_map(|axis| {
            [shape[axis] as u64, from.map_or(0, |from| from.2[axis] as u64), to.2[axis] as u64]
        }));
        let ((address, element, _), terms) = from.map_or((to, 0), |from| (from, terms));
        let team = terms.min(THREADS / count).next_power_of_two().min(32);
        let sizes = [count, terms, team, initial.is_none().into()].map(|size| size as u64);
        let args = [
            address,
            element as u64,
            to.0,
            to.1 as u64,
            sizes[0],
            sizes[1],
            sizes[2],
            sizes[3],
            initial.unwrap_or(0.0).to_bits(),
        ];
        self.launch("sum_axes", count * team, &args, (&words, 2 + 3 * MOST_AXES))
    }
}
