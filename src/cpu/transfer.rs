//! Copies between arrays of any strides and the panels that a body's ports are laid out in.

use std::ops::Range;

use super::frame::LANES;
use crate::body::{Port, Ty};
use crate::float::Float;
use crate::graph::Axis;
use crate::lower::{Array, Stage};
use crate::run::{Bound, Data, Job};

/// The points or pairs of one call of a body.
pub struct Patch {
    pub batch: usize,
    pub lane_axis: Option<Axis>,
    pub lanes: Range<usize>,
    pub column_axis: Option<Axis>,
    pub columns: Range<usize>,
}

impl Patch {
    pub fn points(batch: usize, lane_axis: Option<Axis>, lanes: Range<usize>) -> Self {
        Self { batch, lane_axis, lanes, column_axis: None, columns: 0..1 }
    }
}

/// The lanes of one group of one component, in an array and in a panel.
struct Line {
    offset: isize,
    stride: isize,
    len: usize,
    slot: usize,
}

#[derive(Clone, Copy)]
pub struct Arrays<'a, T> {
    pub job: &'a Job<'a, T>,
    pub temporaries: &'a [Bound<'a, T>],
}

impl<T: Float> Arrays<'_, T> {
    fn bound(&self, array: Array) -> Option<&Bound<'_, T>> {
        match array {
            Array::Variable(id) => Some(&self.job.variables[id.0]),
            Array::Output(number) => Some(&self.job.outputs[number]),
            Array::Temporary(number) => Some(&self.temporaries[number]),
            Array::Position => None,
        }
    }

    /// With no array, the offsets are the points' own indices.
    #[inline(always)]
    fn for_each_line(
        &self,
        bound: Option<&Bound<'_, T>>,
        port: Port,
        [first, slots]: [usize; 2],
        patch: &Patch,
        mut visit: impl FnMut(Line),
    ) {
        let layout = bound.map(|bound| bound.layout(&bound.strides));
        let base = bound.map_or(0, |bound| bound.batch_offset(&self.job.problem.geometry, patch.batch));
        let (stride, column_stride) =
            layout.map_or((1, 0), |layout| (layout.along(patch.lane_axis), layout.along(patch.column_axis)));
        let (words, mut slot) = (port.ty.slots(T::DTYPE), first);
        for lane in patch.lanes.clone().step_by(LANES) {
            let len = LANES.min(patch.lanes.end - lane);
            for column in patch.columns.clone() {
                let start = base + lane as isize * stride + column as isize * column_stride;
                for component in 0..port.dim {
                    let offset = start + layout.map_or(0, |layout| layout.offset_of(component));
                    visit(Line { offset, stride, len, slot: slot + component * words });
                }
                slot += slots;
            }
        }
    }

    /// Spare lanes repeat the last one, so that they never send a body down a slow path.
    pub fn read(&self, stage: &Stage, offsets: &[usize], patch: &Patch, panel: &mut [T]) {
        let (panel, slots) = (panel.as_chunks_mut::<LANES>().0, offsets[offsets.len() - 1]);
        for ((&array, &port), &first) in stage.sources.iter().zip(&stage.body.inputs).zip(offsets) {
            let bound = self.bound(array);
            if let Some(Bound { data, .. }) = bound.filter(|_| port.ty == Ty::Real) {
                self.for_each_line(bound, port, [first, slots], patch, |line| {
                    match (data, &mut panel[line.slot]) {
                        // The usual case, with a constant length, unrolls.
                        (Data::Values(_), group) if line.len == LANES => {
                            data.read(line.offset, line.stride, group)
                        }
                        (_, group) => {
                            data.read(line.offset, line.stride, &mut group[..line.len]);
                            let last = group[line.len - 1];
                            group[line.len..].fill(last);
                        }
                    }
                });
                continue;
            }
            self.for_each_line(bound, port, [first, slots], patch, |line| {
                let indices: [i64; LANES] = std::array::from_fn(|lane| {
                    let offset = line.offset + lane.min(line.len - 1) as isize * line.stride;
                    match bound {
                        Some(Bound { data: Data::Indices(stored), .. }) => stored.read(offset, 0, 1).sum(),
                        _ => offset as i64,
                    }
                });
                for word in 0..Ty::Double.slots(T::DTYPE) {
                    panel[line.slot + word] = indices.map(|index| T::to_words(index as f64)[word]);
                }
            });
        }
    }

    pub fn write(&self, stage: &Stage, offsets: &[usize], patch: &Patch, panel: &[T]) {
        let (panel, slots) = (panel.as_chunks::<LANES>().0, offsets[offsets.len() - 1]);
        for ((&array, &port), &first) in stage.sinks.iter().zip(&stage.body.outputs).zip(offsets) {
            let bound = self.bound(array);
            match bound.map(|bound| bound.data) {
                Some(Data::Values(values)) => {
                    self.for_each_line(bound, port, [first, slots], patch, |line| {
                        let group = &panel[line.slot][..line.len];
                        values.write(line.offset, line.stride, line.len, |lane| group[lane]);
                    })
                }
                Some(Data::Indices(indices)) => {
                    self.for_each_line(bound, port, [first, slots], patch, |line| {
                        let (low, high) =
                            (&panel[line.slot], &panel[line.slot + Ty::Double.slots(T::DTYPE) - 1]);
                        indices.write(line.offset, line.stride, line.len, |lane| {
                            T::from_words([low[lane], high[lane]]) as i64
                        });
                    })
                }
                _ => unreachable!("the plan has checked that outputs are on the host"),
            }
        }
    }
}
