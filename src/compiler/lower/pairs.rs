//! The pair function: what each way to write it would cost, its schedule, and its code.

use keopsc_runtime::cpu::Cpu;

use super::fission::{self, Work};
use super::forms::Forms;
use super::hoist::Hoisting;
use super::kernels::Outline;
use super::reducers::{self, ReducerState};
use super::tensor_sums::Terms;
use super::values::Values;
use super::{EntryPoint, Options, close};
use crate::base::Axis;
use crate::compiler::ir::{Builder, Dialect, IrFunction, Scope};
use crate::compiler::schedule::{Costs, Machine, RowTiles, Schedule};

/// What the function computes, and for which target.
pub struct Pairs<'a> {
    pub outline: &'a Outline,
    pub forms: &'a Forms,
    pub options: Options,
}

/// One way to write it.
pub struct Candidate {
    pub reducers: Vec<ReducerState>,
    /// The components of wide sums that stay in registers.
    held_sums: usize,
    /// Whether a row's values stay in registers too.
    hoists: bool,
}

/// Whether a GPU writes an array of pairs through shared memory. Outputs are row-major, so single values along j need none.
pub fn is_staged_output(rows: Option<Axis>, dim: usize) -> bool {
    rows == Some(Axis::I) || dim > 1
}

impl Pairs<'_> {
    fn row_tiles(&self) -> RowTiles {
        match (self.outline.rows, self.outline.support) {
            (None, _) => RowTiles::OneRow,
            (_, Some(_)) => RowTiles::Short,
            _ => RowTiles::Any,
        }
    }

    /// It changes nothing: the operations are counted on a sketch for one column, which is thrown away.
    fn costs(&self, hoisting: &Hoisting<'_>, candidate: &Candidate) -> Costs {
        let (hoisting, Candidate { reducers, held_sums, .. }) = (&mut hoisting.clone(), candidate);
        let sketch = close(self.write_loop(hoisting, candidate, 1), hoisting, &self.outline.emitted).function;
        let (ranks, stored_sums) =
            (reducers.iter().any(ReducerState::ranks), reducers.iter().map(ReducerState::stored_sums).sum());
        let outputs = sketch.outputs.iter().filter(|port| is_staged_output(self.outline.rows, port.dim));
        let staged_components = sketch.inputs.iter().chain(outputs).map(|port| port.dim).sum();
        Costs { ranks, held_sums: *held_sums, stored_sums, staged_components, ..Costs::of(&sketch) }
    }

    pub fn schedule(
        &self,
        hoisting: &Hoisting<'_>,
        reducers: Vec<ReducerState>,
    ) -> (Candidate, Costs, Schedule) {
        let (machine, held_sums) =
            (self.options.machine, reducers.iter().map(ReducerState::stored_sums).sum());
        let priced = |candidate| (self.costs(hoisting, &candidate), candidate);
        // Reading a row's values again costs less than reading and writing its sums.
        let holding = [true, false]
            .into_iter()
            .filter(|_| self.row_tiles() == RowTiles::Any && machine.may_hold(held_sums));
        let held = holding
            .map(|hoists| Candidate {
                reducers: reducers.iter().map(ReducerState::in_registers).collect(),
                held_sums,
                hoists,
            })
            .map(priced)
            .find(|(costs, _)| costs.fit_a_gpu_thread());
        let (costs, candidate) =
            held.unwrap_or_else(|| priced(Candidate { reducers, held_sums: 0, hoists: true }));
        (candidate, costs, Schedule::choose(machine, costs, self.row_tiles()))
    }

    /// Writes the function as one loop, and after loop fission if the target gains by that.
    pub fn write(
        &self,
        hoisting: &mut Hoisting<'_>,
        (candidate, costs, schedule): &(Candidate, Costs, Schedule),
    ) -> (EntryPoint, Option<IrFunction>) {
        let (whole, emitted, mut fissioned) =
            (self.write_loop(hoisting, candidate, schedule.columns), &self.outline.emitted, None);
        if let (Machine::Native(Cpu { level, .. }), RowTiles::Any, Some(_)) =
            (self.options.machine, self.row_tiles(), self.outline.columns)
        {
            let (builder, work) = (self.options.builder(), Work { reducers: &candidate.reducers, emitted });
            fissioned =
                fission::write(&builder, hoisting, work, schedule.shape(level, *costs)).then_some(builder);
        }
        let mut whole = close(whole, hoisting, emitted);
        let IrFunction { inputs, outputs, scratch, .. } = &mut whole.function;
        let fissioned = fissioned.map(|builder| builder.finish(inputs.clone(), outputs.clone()));
        *scratch = fissioned.as_ref().map_or(*scratch, |fissioned| fissioned.scratch.max(*scratch));
        (whole, fissioned)
    }

    fn write_loop(
        &self,
        hoisting: &mut Hoisting<'_>,
        Candidate { reducers, hoists, .. }: &Candidate,
        group: usize,
    ) -> Builder {
        let builder =
            if *hoists { self.options.builder() } else { self.options.builder().without_hoisting() };
        let (forms, emitted) = (self.forms, &self.outline.emitted);
        let tensor_sums: Vec<_> = (0..)
            .zip(reducers)
            .filter_map(|(number, reducer)| reducer.hold_on_tensor_cores(&builder, hoisting, number))
            .collect();
        let others = reducers.iter().filter(|reducer| !reducer.is_on_tensor_cores());
        let held: Vec<ReducerState> = others.map(|reducer| reducer.hold(&builder)).collect();
        // A GPU thread that stopped for each candidate would hold up its warp. They take their candidates together.
        let (flagging, stepping): (Vec<&ReducerState>, Vec<&ReducerState>) =
            held.iter().partition(|reducer| {
                builder.dialect() == Dialect::Gpu
                    && reducer.ranks_scalars()
                    && reducer.forms_alone(hoisting).suits_one_thread
            });
        let offer_flagged = |hoisting: &mut Hoisting<'_>| {
            builder.scope(Scope::Flagged, || {
                flagging.iter().for_each(|reducer| reducer.offer_flagged(&builder, hoisting))
            })
        };
        let read_thresholds = || flagging.iter().for_each(|reducer| reducer.read_thresholds(&builder));
        // Leaves the terms of the sums on tensor cores, which the whole warp must add together.
        let step = |hoisting: &mut Hoisting<'_>, columns| -> Vec<Terms> {
            let values = Values::compute(&builder, hoisting, forms, columns, &[]);
            stepping.iter().for_each(|reducer| reducer.step(&values, hoisting));
            reducers::flag_rarely(&values, &flagging);
            values.write_ports(emitted);
            if builder.dialect() == Dialect::Gpu {
                builder.scope(Scope::Full, || {
                    offer_flagged(hoisting);
                    read_thresholds();
                });
            }
            tensor_sums.iter().map(|sums| sums.terms(&values)).collect()
        };
        let step_if_present = |hoisting: &mut Hoisting<'_>| {
            let terms: Vec<Terms> = tensor_sums.iter().map(|sums| vec![sums.no_term(&builder)]).collect();
            builder.scope(Scope::Present, || {
                let found = step(hoisting, 1).into_iter().flatten().flatten();
                terms
                    .iter()
                    .flatten()
                    .flatten()
                    .zip(found)
                    .for_each(|(&variable, value)| builder.assign(variable, value))
            });
            terms
        };
        read_thresholds();
        builder.scope(Scope::Tiles, || {
            let mut sweep = || {
                for &columns in &[group, 1][usize::from(group == 1)..] {
                    builder.scope(Scope::Columns(columns), || {
                        let may_lack_one = columns == 1 && !tensor_sums.is_empty();
                        let terms =
                            if may_lack_one { step_if_present(hoisting) } else { step(hoisting, columns) };
                        tensor_sums.iter().zip(terms).for_each(|(sums, terms)| sums.step(&builder, terms));
                    });
                }
            };
            if builder.dialect() == Dialect::Gpu {
                builder.scope(Scope::Pieces, sweep)
            } else {
                sweep()
            }
            held.iter().for_each(|reducer| reducer.end_tile(&builder));
            tensor_sums.iter().for_each(|sums| sums.end_tile(&builder));
        });
        offer_flagged(hoisting);
        held.iter().for_each(|reducer| reducer.release(&builder));
        tensor_sums.iter().for_each(|sums| sums.release(&builder));
        builder
    }
}
