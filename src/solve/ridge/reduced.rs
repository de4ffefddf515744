//! A system whose product is a reduction, with its arrays and its vectors on one GPU.

use ndarray::ArrayView2;

use crate::api::{Args, Destination, Operand, Reduction};
use crate::base::{Result, bad_input};
use crate::exec::cuda::blas::{Blas, Sparse, View};
use crate::exec::{Buffer, Memory, Pruning, cuda};
use crate::linalg::LinearOperator;
use crate::solve::planner::Planner;
use crate::solve::points::Points;
use crate::solve::resident::{Repeated, Reserved};

/// A·v is a reduction of v, plus a multiple of each entry of v. It is for the Python package, and not part of the stable API.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct Reduced<'a> {
    pub reduction: &'a Reduction,
    /// They are on the host, and hold an array of the right shape for v.
    pub args: &'a Args<'a, f64>,
    /// The name of v, whose entries are those of the solver's vectors by batch element, row and component.
    pub unknown: &'a str,
    /// The columns of the solver's vectors for each batch element.
    pub components: usize,
    /// The multiples, in the shape of the solver's vectors.
    pub shifts: ArrayView2<'a, f64>,
}

impl Reduced<'_> {
    /// Whether its runs can do without the host, and it is small enough for indices of 32 bits.
    pub(super) fn suits_a_gpu(&self) -> bool {
        let settings = self.reduction.settings();
        let is_direct = settings.accuracy == 0.0 && settings.pruning != Pruning::Always;
        is_direct && self.shifts.len() < u32::MAX as usize
    }
}

pub struct Resident<'a> {
    system: Reduced<'a>,
    blas: Blas,
    plan: Repeated<f64>,
    /// A copy of each array, without its repeats.
    arrays: Vec<Reserved<f64>>,
    unknown: usize,
    image: Reserved<f64>,
    shifts: Reserved<f64>,
    /// For each entry of v, its place in the solver's vectors, and the inverse of that.
    places: [Reserved<u32>; 2],
}

/// The shape of an array's copy. An axis along which it repeats has length 1.
fn distinct(array: &Operand<'_, f64>, is_unknown: bool) -> Vec<usize> {
    let len = |(&len, &stride): (&usize, &isize)| if stride == 0 && !is_unknown { len.min(1) } else { len };
    array.shape.iter().zip(&array.strides).map(len).collect()
}

impl<'a> Resident<'a> {
    pub fn plan(planner: &mut Planner<'_>, blas: &Blas, system: Reduced<'a>) -> Result<Self> {
        let (gpu, entries, (rows, columns)) = (blas.gpu(), &system.args.entries, system.shifts.dim());
        let is_unknown = |name: &str, array: &Operand<'_, f64>| {
            name == system.unknown && array.shape.iter().product::<usize>() == rows * columns
        };
        let unknown = entries.iter().position(|entry| is_unknown(entry.name, &entry.operand));
        let unknown = unknown.filter(|_| {
            system.components > 0
                && columns.is_multiple_of(system.components)
                && entries.iter().all(|entry| entry.operand.data().is_on_host())
        });
        let unknown = unknown
            .ok_or_else(|| bad_input!("`{}` does not have the shape of the solution", system.unknown))?;
        let lens: Vec<usize> = entries
            .iter()
            .enumerate()
            .map(|(place, entry)| distinct(&entry.operand, place == unknown).iter().product())
            .collect();
        let staged = lens.iter().copied().max().unwrap_or(0).min(cuda::UPLOAD_PIECE);
        planner.reserve(Memory::of::<f64>(&[staged]) + Memory::of::<u32>(&[rows, columns]));
        let absent = gpu.alloc(0)?;
        let args =
            system.args.map(|place, array| Ok(array.moved(&absent, &distinct(array, place == unknown))))?;
        Ok(Self {
            plan: Repeated::new(planner, system.reduction, &args, [rows; 2])?,
            arrays: lens.into_iter().map(|len| Reserved::new(planner, gpu, [len, 1])).collect(),
            image: Reserved::new(planner, gpu, [rows * columns, 1]),
            shifts: Reserved::staged(planner, gpu, [rows, columns]),
            places: [(); 2].map(|()| Reserved::new(planner, gpu, [rows * columns, 1])),
            blas: blas.clone(),
            system,
            unknown,
        })
    }

    pub fn upload(&self) -> Result<()> {
        let Reduced { args, shifts, components, .. } = self.system;
        for (place, (entry, copy)) in args.entries.iter().zip(&self.arrays).enumerate() {
            let array = &entry.operand;
            if place != self.unknown {
                cuda::upload(
                    array.data(),
                    &distinct(array, false),
                    &array.strides,
                    copy.buffer()?.device(),
                    0,
                )?;
            }
        }
        self.shifts.gather(&Points::new("alpha", shifts)?)?;
        // The two layouts differ by a swap of their first two axes.
        let lens = [shifts.ncols() / components, shifts.nrows()];
        for (places, [outer, inner]) in self.places.iter().zip([lens, [lens[1], lens[0]]]) {
            let place = |k: usize| {
                (k / components % inner * outer + k / components / inner) * components + k % components
            };
            places.upload(&(0..shifts.len()).map(|k| place(k) as u32).collect::<Vec<_>>())?;
        }
        Ok(())
    }
}

impl LinearOperator<f64> for Resident<'_> {
    fn apply(&mut self, vectors: &Buffer<f64>, out: &mut Buffer<f64>) -> Result<()> {
        let Self { system, blas, arrays, unknown, image, places: [inward, outward], .. } = self;
        let (vectors, out) = (View::of(vectors), View::of(out));
        blas.sparse_product(arrays[*unknown].view()?, Sparse::gather(inward.buffer()?), vectors.reshaped(1))?;
        let args = system.args.map(|place, array| {
            Ok(array.moved(arrays[place].buffer()?.device(), &distinct(array, place == *unknown)))
        })?;
        let shape = &system.args.entries[*unknown].operand.shape;
        self.plan.evaluate(&args, Destination::on_device(image.buffer()?.device(), shape, false)?)?;
        blas.sparse_product(out.reshaped(1), Sparse::gather(outward.buffer()?), image.view()?)?;
        blas.axpby(out, (1.0, out), (1.0, self.shifts.view()?, vectors))
    }
}
