//! Makes the compressed rows of `ArgWhere`, once a run has counted each row's pairs or flagged the listed ones.
//!
//! The indices of a row are a top-k of terms that are 0 where the condition holds, and infinite elsewhere. Ties go to the lowest
//! index, so they ascend. Rows are gathered by their counts, so that a few long ones do not set K for all.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ndarray::ArrayD;

use super::Plan;
use super::chunks::{ALIGNMENT, DeviceArena, Points, Store};
use super::dense::Arrays;
use super::launch::Launch;
use crate::api::binding::Binding;
use crate::api::{Float, Output, Workspace};
use crate::base::{Axis, Error, ErrorKind, Result, bad_input};
use crate::compiler::graph::{MAX_DIM, Source, Varies};
use crate::exec::cuda::LoadUtilities;
use crate::exec::{
    Bound, Budget, Data, Fit, Geometry, Kept, Monitor, PairList, Placement, Problem, Settings, fit, strided,
    system, zeroed,
};
use crate::prune::Pruner;

const SMALLEST_K: usize = 16;
/// With no budget, the top-k of a chunk may take this much, or this many times the result. Sparser rows would prune worse.
const CHUNK: [usize; 2] = [64 << 20, 3];
/// A wide sum rounds differently in a top-k than in a count, which can move a pair across the condition.
const ATTEMPTS: usize = 4;

impl<T: Float> Plan<T> {
    pub(in crate::api) fn list(
        &mut self,
        binding: &Binding<'_, T>,
        found: Output<T>,
    ) -> Result<Vec<Output<T>>> {
        let (found, geometry) =
            (found.into_values().expect("counts and flags are values"), &binding.geometry);
        let (rows, found) = (self.matched.recipe.clauses[0].over.other(), found.into_raw_vec_and_offset().0);
        let (offsets, indices) = match binding.pairs {
            Some(list) => self.filter(list, rows, &found)?,
            None => {
                if let Some(most) =
                    found.iter().map(|count| count.to_f64()).find(|&count| count >= MAX_DIM as f64)
                {
                    self.check_room(found.iter().map(|count| count.to_f64()).sum::<f64>() as usize, 0)?;
                    return Err(bad_input!(
                        "a row has {most} pairs that meet the condition, and the limit is {}",
                        MAX_DIM - 1
                    ));
                }
                let counts = found.into_iter().map(|count| count.to_f64() as u32).collect();
                self.find(binding, rows, counts)?
            }
        };
        let mut shape = geometry.batch.to_vec();
        shape.push(geometry.len(Some(rows)) + 1);
        let array = |shape: &[usize], values| {
            Output::Indices(ArrayD::from_shape_vec(shape, values).expect("it has that shape"))
        };
        Ok(vec![array(&shape, offsets), array(&[indices.len()], indices)])
    }

    fn check_room(&self, pairs: usize, offsets: usize) -> Result<()> {
        let bytes = pairs.saturating_add(offsets).saturating_mul(size_of::<i64>());
        match self.budget {
            Budget::Stated(budget) if bytes > budget => Err(bad_input!(
                "{pairs} pairs meet the condition, and their list of {bytes} bytes is larger than the memory budget of {budget}"
            )),
            _ => system::check_host_has(bytes, &format!("the list of the {pairs} pairs that meet the condition")),
        }
        .map_err(|error| error.advise("narrow the condition, or take some of the rows at a time"))
    }

    /// The offsets for rows of these lengths, and room for their indices.
    fn compressed(&self, rows: Axis, counts: &[u32]) -> Result<(Vec<i64>, Vec<i64>)> {
        let (len, total) = (self.geometry.len(Some(rows)), counts.iter().map(|&count| count as usize).sum());
        self.check_room(total, counts.len() + self.geometry.batches())?;
        let (mut offsets, mut end) = (Vec::with_capacity(counts.len() + self.geometry.batches()), 0);
        for batch in 0..self.geometry.batches() {
            offsets.push(end);
            offsets.extend(counts[batch * len..][..len].iter().map(|&count| {
                end += i64::from(count);
                end
            }));
        }
        Ok((offsets, zeroed(total, "the list of pairs")?))
    }

    fn filter(&self, list: &PairList, rows: Axis, flags: &[T]) -> Result<(Vec<i64>, Vec<i64>)> {
        let adjacency = &if rows == Axis::I { list.ascending() } else { list.transposed(self.geometry.m)? };
        let kept = |batch: usize, row| {
            let is_kept = move |&entry: &usize| {
                flags[batch / list.batches() * list.len() + adjacency.number(entry) as usize] != T::default()
            };
            adjacency.entries(batch % list.batches(), row).filter(is_kept)
        };
        let all = || {
            (0..self.geometry.batches())
                .flat_map(|batch| (0..adjacency.rows).map(move |row| kept(batch, row)))
        };
        let (offsets, mut indices) =
            self.compressed(rows, &Vec::from_iter(all().map(|row| row.count() as u32)))?;
        indices
            .iter_mut()
            .zip(all().flatten())
            .for_each(|(index, entry)| *index = adjacency.others[entry].into());
        Ok((offsets, indices))
    }

    fn find(
        &mut self,
        binding: &Binding<'_, T>,
        rows: Axis,
        mut counts: Vec<u32>,
    ) -> Result<(Vec<i64>, Vec<i64>)> {
        let (len, kept, mut workspace) =
            (self.geometry.len(Some(rows)), binding.kept()?, self.take_workspace());
        if u32::try_from(len).is_err() {
            return Err(bad_input!("`ArgWhere` can have at most {} rows", u32::MAX));
        }
        for _ in 0..ATTEMPTS {
            let ((offsets, mut indices), mut is_right) = (self.compressed(rows, &counts)?, true);
            let bytes = match self.budget {
                // Ranks must cut alike, whatever each has free.
                Budget::Free if self.engine.ranks().size() > 1 => CHUNK[0],
                Budget::Free => (CHUNK[1] * size_of_val(&indices[..]))
                    .min(system::share(None, system::host_free()) / 2)
                    .max(CHUNK[0]),
                budget => budget.bytes() / 4,
            };
            for batch in 0..self.geometry.batches() {
                let (counts, offsets) = (&mut counts[batch * len..][..len], &offsets[batch * (len + 1)..]);
                let mut pending: Vec<u32> = (0..len as u32).filter(|&row| counts[row as usize] > 0).collect();
                while !pending.is_empty() {
                    let lens = || pending.iter().map(|&row| counts[row as usize] as usize);
                    // More than half of the rows are shorter than twice their mean.
                    let longest = lens().max().unwrap_or(0).min(2 * lens().sum::<usize>() / pending.len());
                    let k = (longest + 1).next_power_of_two().max(SMALLEST_K);
                    let own: Vec<u32> =
                        pending.extract_if(.., |&mut row| (counts[row as usize] as usize) < k).collect();
                    let mut take = |row: u32, found: &[i64]| {
                        let (count, first) = (&mut counts[row as usize], offsets[row as usize] as usize);
                        let found = &found[..found.partition_point(|&index| index >= 0)];
                        is_right &= std::mem::replace(count, found.len() as u32) == found.len() as u32;
                        if is_right {
                            indices[first..first + found.len()].copy_from_slice(found);
                        }
                    };
                    let job = (binding, batch, &kept);
                    if let Err(error) = self.top_k(job, (rows, &own, k), (&mut workspace, bytes), &mut take) {
                        // The longest row says what budget would do for all.
                        let longest = pending.iter().max_by_key(|&&row| counts[row as usize]);
                        if let Some(&row) = longest.filter(|_| error.kind() == ErrorKind::Input) {
                            let k = (counts[row as usize] as usize + 1).next_power_of_two();
                            self.top_k(job, (rows, &[row], k), (&mut workspace, bytes), &mut |_, _| {})?;
                        }
                        return Err(error);
                    }
                }
            }
            if is_right {
                self.workspace = Some(workspace);
                return Ok((offsets, indices));
            }
        }
        Err(Error::new(ErrorKind::Failed, "the pairs that meet the condition changed while they were listed"))
    }

    /// Gives `take` up to `k` indices for each of some rows, in chunks of this many bytes.
    fn top_k(
        &mut self,
        (binding, batch, kept): (&Binding<'_, T>, usize, &Kept),
        (axis, rows, k): (Axis, &[u32], usize),
        (workspace, bytes): (&mut Workspace, usize),
        take: &mut dyn FnMut(u32, &[i64]),
    ) -> Result<()> {
        let (engine, matched, columns) = (&self.engine, &self.matched, self.geometry.len(Some(axis.other())));
        let listing = match matched.listings.find(|&known| known == k) {
            Some(listing) => listing,
            None => matched.listings.insert(k, Arc::new(matched.instance.listing_rows(&matched.recipe, k)?)),
        };
        let ((stage, program), pairs) = (&*listing, (rows.len() as u64).saturating_mul(columns as u64));
        let gpu = binding.variables.iter().find_map(|array| array.data.device()).map(|buffer| buffer.gpu());
        let compiler = if self.has_left_gpu { engine.for_host_job(0, program) } else { engine };
        let (executable, (kernels, seconds)) =
            compiler.executable(program, T::DTYPE, gpu.map_or(pairs, |_| u64::MAX))?;
        self.report.kernels_compiled += kernels;
        self.report.compile_seconds += seconds;

        let width = |varies: Varies, dim| {
            usize::from(varies.with(axis)) * dim * if varies == Varies::PAIR { columns } else { 1 }
        };
        let gathered = size_of::<u32>()
            + stage
                .sources
                .iter()
                .map(|&(_, varies, dim)| width(varies, dim) * size_of::<T>())
                .sum::<usize>();
        let arrays = stage.sources.iter().map(|source| match source.0 {
            Source::Variable(id) => Some(binding.variables[id.0].element(&self.geometry, batch)),
            _ => None,
        });
        let arrays: Vec<_> = arrays.collect();
        let is_on_host =
            |array: &Option<Bound<'_, T>>| array.as_ref().is_none_or(|array| array.data.is_on_host());
        let on_host =
            stage.sources.iter().zip(&arrays).map(|(source, array)| is_on_host(array).then_some(source.1));
        let holder = gpu
            .filter(|_| !arrays.iter().all(is_on_host))
            .and_then(|gpu| engine.gpus().iter().position(|own| own.ordinal() == gpu.ordinal()));
        let placement = Placement {
            on_host: on_host.chain([Some(axis.into())]).collect(),
            variables: arrays.len(),
            holder,
        };
        let settings = Settings { pruning: self.reduction.settings().pruning, ..Settings::DENSE };
        let problem_of = |rows: &[u32]| {
            let [n, m] = if axis == Axis::I { [rows.len(), columns] } else { [columns, rows.len()] };
            let geometry = Geometry { batch: Default::default(), n, m, first: [0; 2] };
            Problem::new(&executable.program, geometry, &kept.of_rows(axis, rows), settings)
        };
        let (each, lists) =
            (gathered + k * size_of::<i64>(), 3 * self.geometry.points(Some(axis)) * size_of::<u32>());
        let executor = engine.executor(&executable, Budget::Part(self.budget.bytes()));
        let sizes = std::iter::successors(Some((bytes / each).clamp(1, rows.len())), |&most| {
            (most > 1).then_some(most / 2)
        })
        .map(|most| {
            let own = executor.everywhere(most * each + lists);
            let left = self.budget.bytes().saturating_sub(own.host);
            let planned = engine.executor(&executable, Budget::Part(left)).plan::<Pruner>(
                &problem_of(&rows[..most]),
                (placement.clone(), 0),
                usize::MAX,
                &|| workspace.held(),
            )?;
            Ok(((most, left), planned.memory + own))
        });
        let Fit { plan: (most, left), memory, .. } =
            fit(&executor.everywhere(self.budget.bytes()), Some(engine.ranks()), sizes)?;
        self.budget.check(&memory)?;
        self.report.planned_bytes = self.report.planned_bytes.max(memory.largest());
        self.report.peak_bytes = self.report.peak_bytes.max(memory.largest());

        let device_bytes = most * gathered + (1 + stage.sources.len()) * ALIGNMENT;
        let lent = gpu
            .map(|gpu| Ok::<_, Error>((engine.utilities(gpu)?, workspace.lend(gpu, device_bytes)?)))
            .transpose()?;
        let arena = lent.as_ref().map(|(utilities, buffer)| DeviceArena {
            utilities,
            buffer: buffer.device(),
            used: Cell::new(0),
        });
        let stores = stage.sources.iter().zip(&arrays).map(|(&(_, varies, dim), array)| {
            Store::new(arena.as_ref().filter(|_| !is_on_host(array)), most * width(varies, dim))
        });
        let (mut stores, mut points) =
            (stores.collect::<Result<Vec<_>>>()?, Points::new(arena.as_ref(), most));
        let (mut found, monitor) =
            (zeroed(most * k, "the list of pairs")?, &Monitor::new(self.callback.as_deref(), pairs));
        for rows in rows.chunks(most) {
            points.restart().extend(rows);
            let (problem, mut variables) = (&problem_of(rows), Arrays::new());
            for ((&(_, varies, dim), array), store) in stage.sources.iter().zip(&arrays).zip(&mut stores) {
                match array {
                    Some(array) if !varies.with(axis) => {
                        variables.push(array.clone());
                        continue;
                    }
                    Some(array) => store.gather((array, axis), &points, engine.pool())?,
                    None => store.number(&points, |point| point),
                }
                let mut array = store.readable(&problem.geometry, varies, dim);
                if (varies, axis) == (Varies::PAIR, Axis::J) {
                    (array.strides[0], array.strides[1]) = (dim as isize, (dim * columns) as isize);
                }
                variables.push(array);
            }
            let output =
                Bound::compact(Data::Indices(strided(&mut found)), &problem.geometry, axis.into(), k);
            Launch { engine, program, executable: &executable, problem, bytes: left, held: left, monitor }
                .run([&variables, &[output]], workspace)?;
            rows.iter().zip(found.chunks(k)).for_each(|(&row, found)| take(row, found));
        }
        self.report.pairs_evaluated += monitor.pairs.load(Relaxed);
        self.report.pairs_skipped += monitor.skipped.load(Relaxed);
        Ok(())
    }
}
