//! Runs the stages over listed pairs, for one batch element after another.

use std::cell::Cell;

use super::{Chunk, Listed, WORKSPACE, element_of, stages_of};
use crate::api::binding::Binding;
use crate::api::instance::Instance;
use crate::api::plan::chunks::{DeviceArena, Points, Store};
use crate::api::plan::dense::Arrays;
use crate::api::plan::launch::Launch;
use crate::api::slabs::Slabs;
use crate::api::summed::{self, DeviceMemory, Summed};
use crate::api::{Engine, Float, Workspace};
use crate::base::{Axis, Error, Result};
use crate::compiler::graph::{Source, Stages, Target, Varies};
use crate::exec::cuda::LoadUtilities;
use crate::exec::{
    ABSENT, Bound, Data, Geometry, Kept, Monitor, Problem, Settings, compact_strides, strided, zeroed,
};

/// One batch element.
struct Element<'a, T> {
    plan: &'a Listed,
    engine: &'a Engine,
    instance: &'a Instance,
    geometry: &'a Geometry,
    monitor: &'a Monitor<'a>,
    arena: Option<&'a DeviceArena<'a>>,
    /// Its number among the list's.
    batch: usize,
    variables: &'a [Bound<'a, T>],
    outputs: &'a [Bound<'a, T>],
    temporaries: &'a [Bound<'a, T>],
}

/// The array, with all but its batch axes taken as components.
fn flattened<'a, T: Clone>(array: &Bound<'a, T>) -> Bound<'a, T> {
    Bound { varies: Varies::ONCE, component_axes: array.shape.len() - array.batch_rank(), ..array.clone() }
}

fn summed<'a, T: Float>(
    target: &'a Bound<'a, T>,
    whole: &Geometry,
    arena: Option<&'a DeviceArena<'a>>,
) -> Result<Summed<'a, T>> {
    let element = Slabs::of_elements(whole).get(0);
    let memory = arena.filter(|_| !target.data.is_on_host()).map(|arena| DeviceMemory {
        utilities: arena.utilities,
        buffer: arena.buffer,
        offset: arena.take(summed::bytes(target, &element, whole)),
    });
    Summed::new(target, memory, &element, whole)
}

impl Listed {
    /// Returns the most that it took on a device.
    pub fn run<T: Float>(
        &self,
        (engine, binding): (&Engine, &Binding<'_, T>),
        outputs: &[Bound<'_, T>],
        (monitor, workspace): (&Monitor<'_>, &mut Workspace),
    ) -> Result<usize> {
        let (list, instance, whole) =
            (binding.pairs.expect("its pairs are listed"), binding.instance(), &binding.geometry);
        let gpu = binding
            .variables
            .iter()
            .chain(outputs)
            .find_map(|array| array.data.device())
            .map(|buffer| buffer.gpu());
        let lent = gpu
            .map(|gpu| Ok::<_, Error>((engine.utilities(gpu)?, workspace.lend(gpu, self.device_bytes)?)))
            .transpose()?;
        let arena = lent.as_ref().map(|(utilities, buffer)| DeviceArena {
            utilities,
            buffer: buffer.device(),
            used: Cell::new(0),
        });
        let (arena, element, (Stages { stages, temporaries }, _)) =
            (arena.as_ref(), element_of(whole), stages_of(instance));
        let holder = arena.filter(|_| binding.variables.iter().any(|array| !array.data.is_on_host()));
        let stores =
            temporaries.iter().map(|&(varies, dim)| Store::new(holder, element.len(varies.axis()) * dim));
        let mut stores = stores.collect::<Result<Vec<_>>>()?;
        let temporaries = stores
            .iter_mut()
            .zip(temporaries)
            .map(|(store, &(varies, dim))| store.writable(&element, varies, dim));
        let temporaries = &temporaries.collect::<Arrays<'_, T>>()[..];

        // An array of pairs has none of the list's own batch axes.
        let geometries = [binding.geometry_of(Varies::ONCE), binding.geometry_of(Varies::PAIR)];
        let within = |varies, batch: usize| match varies {
            Varies::PAIR => (&*geometries[1], batch / list.batches()),
            _ => (&*geometries[0], batch),
        };
        let extents = || instance.outputs.iter().map(|output| output.extent);
        let flat: Arrays<'_, T> = outputs.iter().map(flattened).collect();
        let sums = flat.iter().zip(extents()).map(|(output, varies)| {
            let geometry = within(varies, 0).0;
            summed::is_broadcast(output, geometry).then(|| summed(output, geometry, arena)).transpose()
        });
        let mut sums = sums.collect::<Result<Vec<_>>>()?;
        for batch in 0..whole.batches() {
            let variables = binding.variables.iter().zip(&instance.variables).map(|(array, variable)| {
                let (geometry, batch) = within(variable.varies, batch);
                array.element(geometry, batch)
            });
            let written = outputs.iter().zip(extents()).zip(&mut sums).map(|((output, varies), sum)| {
                let (geometry, batch) = within(varies, batch);
                let own = output.element(geometry, batch);
                let Some(sum) = sum else { return Ok(own) };
                let Bound { data, offset, .. } = sum.part(&element)?;
                Ok(Bound { data, offset, strides: compact_strides(&own.shape), ..own })
            });
            let (variables, written): (Vec<_>, _) =
                (variables.collect(), written.collect::<Result<Vec<_>>>()?);
            let (variables, outputs) = (&variables[..], &written[..]);
            let own = Element {
                plan: self,
                engine,
                instance,
                geometry: &element,
                monitor,
                arena,
                batch: batch % list.batches(),
                variables,
                outputs,
                temporaries,
            };
            for number in 0..stages.len() {
                let used = arena.map(|arena| arena.used.get());
                own.stage(number, workspace)?;
                arena.zip(used).into_iter().for_each(|(arena, used)| arena.used.set(used));
            }
            drop(written);
            for (sum, varies) in
                sums.iter_mut().zip(extents()).filter_map(|(sum, varies)| Some((sum.as_mut()?, varies)))
            {
                let (geometry, batch) = within(varies, batch);
                let slab = Slabs::of_elements(geometry).get(batch);
                sum.add(&slab, &slab.geometry(geometry))?;
            }
        }
        sums.into_iter().flatten().try_for_each(Summed::finish)?;
        let deferred = self.executables.iter().filter_map(|executable| executable.deferred.as_ref());
        deferred.for_each(|deferred| deferred.add((list.len() * geometries[1].batches()) as u64));
        Ok(workspace.held().with(None, 0).min(&self.memory).largest())
    }
}

/// Where a stage's program writes one of its targets.
enum Written<'a, T> {
    Values(Store<'a, T>),
    /// Places in the rows of a chunk, and the indices of all the rows if those go to a GPU.
    Places(Vec<i64>, Vec<i64>),
    Sum(Summed<'a, T>),
}

/// Which list of a chunk has the points of an array that varies in this way: its rows, their others, or the pairs' numbers.
fn list_of(rows: Axis, varies: Varies) -> (usize, Axis) {
    varies.axis().map_or((2, Axis::I), |axis| (usize::from(axis != rows), axis))
}

impl<'a, T: Float> Element<'a, T> {
    fn source(&self, source: Source) -> Option<&Bound<'a, T>> {
        match source {
            Source::Variable(id) => Some(&self.variables[id.0]),
            Source::Temporary(number) => Some(&self.temporaries[number]),
            Source::Index(_) | Source::Place(_) => None,
        }
    }

    fn target(&self, target: Target) -> &Bound<'a, T> {
        match target {
            Target::Output(number) => &self.outputs[number],
            Target::Temporary(number) => &self.temporaries[number],
        }
    }

    fn launch(
        &self,
        number: usize,
        problem: &Problem,
        arrays: [&[Bound<'_, T>]; 2],
        workspace: &mut Workspace,
    ) -> Result<()> {
        let Self { plan, engine, monitor, .. } = *self;
        let (program, executable) = (&stages_of(self.instance).1[number], &plan.executables[number]);
        let bytes = WORKSPACE * plan.chunk_bytes;
        let held = bytes.min(plan.sizes[number].workspace);
        Launch { engine, program, executable, problem, bytes, held, monitor }.run(arrays, workspace)?;
        monitor.report();
        monitor.check()
    }

    fn stage(&self, number: usize, workspace: &mut Workspace) -> Result<()> {
        let Self { plan, arena, .. } = *self;
        let (stage, sizes) = (&stages_of(self.instance).0.stages[number], plan.sizes[number]);
        let (element, pool) = (self.geometry.clone(), self.engine.pool());
        let Some((rows, side)) =
            stage.rows.and_then(|rows| Some((rows, plan.sides[rows as usize].as_ref()?)))
        else {
            let variables: Arrays<'_, T> =
                stage.sources.iter().filter_map(|source| self.source(source.0).cloned()).collect();
            let outputs: Arrays<'_, T> =
                stage.targets.iter().map(|target| self.target(target.0).clone()).collect();
            let problem =
                Problem::new(&plan.executables[number].program, element, &Kept::All, Settings::DENSE);
            return self.launch(number, &problem, [&variables, &outputs], workspace);
        };

        let len = |varies, dim| {
            dim * match stage.in_program(varies) {
                Varies::ONCE => 0,
                varies => sizes.most[usize::from(varies == Varies::PAIR)],
            }
        };
        let beside = |array: Option<&Bound<'_, T>>| {
            arena.filter(|_| array.is_some_and(|array| !array.data.is_on_host()))
        };
        let read = stage
            .sources
            .iter()
            .map(|&(source, varies, dim)| Store::new(beside(self.source(source)), len(varies, dim)));
        let mut read = read.collect::<Result<Vec<_>>>()?;
        let written = stage.targets.iter().map(|&(target, varies, dim)| {
            let array = self.target(target);
            Ok(match array.data {
                _ if varies == Varies::ONCE => Written::Sum(summed(array, &element, arena)?),
                Data::Indices(_) | Data::DeviceIndices(_) => {
                    let all = if array.data.is_on_host() { 0 } else { side.adjacency.rows * dim };
                    Written::Places(zeroed(len(varies, dim), "indices")?, zeroed(all, "indices")?)
                }
                _ => Written::Values(Store::new(beside(Some(array)), len(varies, dim))?),
            })
        });
        let mut written = written.collect::<Result<Vec<_>>>()?;
        let mut lists = [0, 1, 1].map(|kind| Points::new(arena, sizes.most[kind]));
        let sources = stage.sources.iter().map(|source| source.1);
        let numbers_pairs =
            sources.chain(stage.targets.iter().map(|target| target.1)).any(|varies| varies == Varies::PAIR);
        let whole = Slabs::of_elements(&element).get(0);

        for chunk in side.chunks(self.batch, sizes.each, plan.chunk_bytes) {
            chunk.list(&mut lists, numbers_pairs);
            let problem = chunk.problem(&plan.executables[number]);
            let mut variables = Arrays::new();
            for (&(source, varies, dim), store) in stage.sources.iter().zip(&mut read) {
                let (list, axis) = list_of(rows, varies);
                match (self.source(source), source) {
                    (Some(array), _) if varies == Varies::ONCE => {
                        variables.push(array.clone());
                        continue;
                    }
                    (Some(array), _) => store.gather((array, axis), &lists[list], pool)?,
                    (_, Source::Place(_)) => {
                        let other = plan.sides[rows.other() as usize]
                            .as_ref()
                            .expect("a stage has ranked those pairs");
                        store.number(&lists[list], |pair| other.places[pair as usize])
                    }
                    _ => store.number(&lists[list], |point| point),
                }
                variables.push(store.readable(&problem.geometry, stage.in_program(varies), dim));
            }
            let outputs =
                stage.targets.iter().zip(&mut written).map(|(&(_, varies, dim), written)| match written {
                    Written::Values(store) => {
                        Ok(store.writable(&problem.geometry, stage.in_program(varies), dim))
                    }
                    Written::Places(places, _) => {
                        Ok(Bound::compact(Data::Indices(strided(places)), &problem.geometry, Varies::I, dim))
                    }
                    Written::Sum(sum) => sum.part(&element),
                });
            self.launch(
                number,
                &problem,
                [&variables, &outputs.collect::<Result<Arrays<'_, T>>>()?],
                workspace,
            )?;
            for (&(target, varies, dim), written) in stage.targets.iter().zip(&mut written) {
                let (array, (list, axis)) = (self.target(target), list_of(rows, varies));
                match written {
                    Written::Values(store) => store.scatter((array, axis), &lists[list], pool)?,
                    Written::Places(places, all) => {
                        chunk.write_indices(places.chunks(dim), (array, axis), all)
                    }
                    Written::Sum(sum) => sum.add(&whole, &element)?,
                }
            }
        }
        stage.targets.iter().zip(written).try_for_each(|(&(target, ..), written)| {
            match (written, self.target(target)) {
                (Written::Sum(sum), _) => sum.finish(),
                (Written::Places(_, all), &Bound { data: Data::DeviceIndices(buffer), offset, .. }) => {
                    Ok(buffer.upload(offset as usize * size_of::<i64>(), &all)?)
                }
                _ => Ok(()),
            }
        })
    }
}

impl Chunk<'_> {
    fn list(&self, [rows, others, pairs]: &mut [Points; 3], numbers_pairs: bool) {
        rows.restart().extend(self.rows);
        let (others, pairs) = (others.restart(), pairs.restart());
        for (&row, count) in self.rows.iter().zip(1..) {
            others.extend(&self.adjacency.others[self.entries(row)]);
            others.resize(count * self.width, ABSENT);
            if numbers_pairs {
                pairs.extend(self.entries(row).map(|entry| self.adjacency.number(entry)));
                pairs.resize(count * self.width, ABSENT);
            }
        }
    }

    /// Turns places in its rows into points, in an array on the host, or else in a copy of the array.
    fn write_indices<'p, T>(
        &self,
        places: impl Iterator<Item = &'p [i64]>,
        (array, axis): (&Bound<'_, T>, Axis),
        copy: &mut [i64],
    ) {
        let layout = array.layout(&array.strides);
        for (&row, places) in self.rows.iter().zip(places) {
            let others = &self.adjacency.others[self.entries(row)];
            for (component, &place) in places.iter().enumerate() {
                let index = usize::try_from(place).map_or(-1, |place| others[place].into());
                match array.data {
                    Data::Indices(all) => all.write(
                        array.offset + row as isize * layout.along(Some(axis)) + layout.offset_of(component),
                        0,
                        1,
                        |_| index,
                    ),
                    _ => copy[row as usize * places.len() + component] = index,
                }
            }
        }
    }
}
