//! A plan over listed pairs. Each of its stages is a dense program, which runs on one chunk of gathered rows after another.
//!
//! Rows are taken by descending length, so that those of a chunk have about as many pairs. Ranges keep each to its own.

mod run;

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use super::chunks::ALIGNMENT;
use super::launch::Load;
use super::placement;
use crate::api::binding::Binding;
use crate::api::instance::Instance;
use crate::api::{Engine, EngineKind, Float, inspect, summed};
use crate::base::{Axis, Error, Result};
use crate::compiler::graph::{Source, Stage, Stages, Target, Varies};
use crate::compiler::language::Shape;
use crate::exec::{
    Adjacency, Budget, Executable, Fit, Geometry, Kept, Memory, PairList, Placement, Problem, Settings, fit,
    system,
};
use crate::prune::Pruner;

/// The most that a chunk takes, on a CPU and on a GPU.
const CHUNK_BYTES: [usize; 2] = [16 << 20, 256 << 20];
/// A program's workspace may take this many times as much.
const WORKSPACE: usize = 4;
const FEWEST_BYTES: usize = 1 << 10;
/// A chunk of more places than this ends where rows are under half as long as its first.
const FEW_PLACES: usize = 1 << 12;
/// For the views of an array, and for the ranges of a chunk's rows of one length.
const SUNDRY_BYTES: [usize; 2] = [1 << 10, 256];

pub struct Listed {
    /// For each stage.
    pub executables: Vec<Arc<Executable>>,
    sizes: Vec<Sizes>,
    /// For each axis that a stage has its rows on.
    sides: [Option<Side>; 2],
    chunk_bytes: usize,
    /// What it takes beside its programs' workspace, on the host and on a GPU that holds arrays.
    pub own_bytes: usize,
    device_bytes: usize,
    pub memory: Memory,
    /// In all its kernels.
    pub pairs: u64,
}

struct Side {
    adjacency: Adjacency,
    /// The rows of each batch element of the list, longest first.
    order: Vec<u32>,
    /// If a stage of the other side needs them: see [`Adjacency::places`].
    places: Vec<u32>,
}

/// Of one stage.
#[derive(Clone, Copy, Default)]
struct Sizes {
    /// The bytes of a chunk for each row, and for each place in a row.
    each: [usize; 2],
    /// The most rows, and the most places, in a chunk.
    most: [usize; 2],
    /// Its program's part of the budget.
    workspace: usize,
}

/// Some rows, each with as many places as the first has pairs.
struct Chunk<'a> {
    adjacency: &'a Adjacency,
    /// Of the list.
    batch: usize,
    rows: &'a [u32],
    width: usize,
}

impl Side {
    fn new(list: &PairList, (axis, len): (Axis, usize), stages: &[Stage]) -> Result<Self> {
        let adjacency = match axis {
            Axis::I if stages.iter().any(|stage| stage.rows == Some(axis) && stage.ranks) => list.ascending(),
            Axis::I => list.adjacency.clone(),
            Axis::J => list.transposed(len)?,
        };
        let mut order = Vec::with_capacity(list.batches() * len);
        for batch in 0..list.batches() {
            order.extend(0..len as u32);
            order[batch * len..]
                .sort_unstable_by_key(|&row| (Reverse(adjacency.entries(batch, row as usize).len()), row));
        }
        let mut sources = stages.iter().flat_map(|stage| &stage.sources);
        let places = if sources.any(|source| source.0 == Source::Place(axis.other())) {
            adjacency.places()
        } else {
            Vec::new()
        };
        Ok(Self { adjacency, order, places })
    }

    fn bytes(&self) -> usize {
        self.adjacency.own_bytes() + (self.order.len() + self.places.len()) * size_of::<u32>()
    }

    fn chunks(
        &self,
        batch: usize,
        [row, place]: [usize; 2],
        bytes: usize,
    ) -> impl Iterator<Item = Chunk<'_>> {
        let adjacency = &self.adjacency;
        let mut rest = &self.order[batch * adjacency.rows..][..adjacency.rows];
        std::iter::from_fn(move || {
            let len = |&row: &u32| adjacency.entries(batch, row as usize).len();
            let width = len(rest.first()?);
            let alike = rest.partition_point(|row| 2 * len(row) >= width).max(FEW_PLACES / width.max(1));
            let count = alike.min(bytes / (row + width * place)).clamp(1, rest.len());
            Some(Chunk { adjacency, batch, rows: rest.split_off(..count)?, width })
        })
    }
}

impl Chunk<'_> {
    fn entries(&self, row: u32) -> Range<usize> {
        self.adjacency.entries(self.batch, row as usize)
    }

    fn problem(&self, executable: &Executable) -> Problem {
        let (mut rectangles, mut first) = (Vec::new(), 0);
        while let Some(len @ 1..) = self.rows.get(first).map(|&row| self.entries(row).len()) {
            let end = self.rows.partition_point(|&row| self.entries(row).len() >= len);
            rectangles.push([std::mem::replace(&mut first, end), end, 0, len]);
        }
        let geometry =
            Geometry { batch: Default::default(), n: self.rows.len(), m: self.width, first: [0; 2] };
        Problem::new(&executable.program, geometry, &Kept::Rectangles(rectangles), Settings::DENSE)
    }
}

fn stages_of(instance: &Instance) -> (&Stages, &[Instance]) {
    let (stages, programs) = instance.stages.as_ref().expect("its pairs are listed");
    (stages, programs)
}

/// Of one batch element.
fn element_of(geometry: &Geometry) -> Geometry {
    Geometry { batch: Default::default(), ..*geometry }
}

impl Listed {
    pub fn new<T: Float>(
        engine: &Engine,
        binding: &Binding<'_, T>,
        budget: Budget,
        load: Load<'_>,
    ) -> Result<Self> {
        let (list, (Stages { stages, .. }, programs)) =
            (binding.pairs.expect("its pairs are listed"), stages_of(binding.instance()));
        let executables = programs.iter().map(load).collect::<Result<Vec<_>>>()?;
        let placement = placement(engine, &executables[0], &binding.variables, &[], binding.instance())?;
        let [of_i, of_j] = [Axis::I, Axis::J].map(|axis| {
            let is_needed = stages.iter().any(|stage| stage.rows == Some(axis));
            is_needed.then(|| Side::new(list, (axis, binding.geometry.len(Some(axis))), stages)).transpose()
        });
        let mut plan = Self {
            executables,
            sizes: Vec::new(),
            sides: [of_i?, of_j?],
            chunk_bytes: 0,
            own_bytes: 0,
            device_bytes: 0,
            memory: Memory::default(),
            pairs: 0,
        };
        let most =
            CHUNK_BYTES[usize::from(plan.executables[0].kind == EngineKind::Cuda)].min(budget.bytes() / 2);
        let everywhere = engine.executor(&plan.executables[0], budget).everywhere(budget.bytes());
        let sizes = std::iter::successors(Some(most), |&bytes| {
            (bytes > 0).then_some(if bytes > FEWEST_BYTES { bytes / 4 } else { 0 })
        });
        let sized = sizes.map(|bytes| {
            plan.size(engine, (binding, &placement), bytes).map(|()| (bytes, plan.memory.clone()))
        });
        let Fit { plan: bytes, memory, .. } = fit(&everywhere, Some(engine.ranks()), sized)?;
        budget.check(&memory)?;
        system::check_host_has(memory.host, "the workspace for these pairs")?;
        if bytes != plan.chunk_bytes {
            plan.size(engine, (binding, &placement), bytes)?;
        }
        Ok(plan)
    }

    /// Plans for chunks of this many bytes, and a few times as many for each program.
    fn size<T: Float>(
        &mut self,
        engine: &Engine,
        (binding, given): (&Binding<'_, T>, &Placement),
        bytes: usize,
    ) -> Result<()> {
        let (Stages { stages, temporaries }, _) = stages_of(binding.instance());
        let (list, element) = (binding.pairs.expect("its pairs are listed"), element_of(&binding.geometry));
        let array_bytes =
            |len: usize, size: usize| len.saturating_mul(size).saturating_add(ALIGNMENT + SUNDRY_BYTES[0]);
        let (mut workspace, mut chunk_bytes, mut pairs) = (Memory::default(), 0, 0);
        self.sizes.clear();
        for (stage, executable) in stages.iter().zip(&self.executables) {
            let is_on_host = |source| match source {
                Source::Variable(id) => given.on_host[id.0].is_some(),
                Source::Temporary(_) => given.holder.is_none(),
                Source::Index(_) | Source::Place(_) => true,
            };
            let sources = stage
                .sources
                .iter()
                .map(|&(source, varies, _)| is_on_host(source).then(|| stage.in_program(varies)));
            let targets = stage.targets.iter().map(|target| Some(stage.in_program(target.1)));
            let placement = Placement {
                on_host: sources.chain(targets).collect(),
                variables: stage.sources.len(),
                holder: given.holder,
            };
            let mut sizes = Sizes { each: [4, 8], ..Sizes::default() };
            let mut measure = |problem: Problem, repeats: usize| {
                let executor = engine.executor(executable, Budget::Part(WORKSPACE * bytes));
                let memory = executor
                    .plan::<Pruner>(&problem, (placement.clone(), 0), usize::MAX, &|| engine.idle_memory())?
                    .memory;
                let ranges = problem.csrs.iter().map(|csr| csr.block_rows(0).len()).max().unwrap_or(0);
                workspace = std::mem::take(&mut workspace)
                    .max(&(memory.clone() + Memory::host(ranges * SUNDRY_BYTES[1])));
                pairs += problem.pairs(&executable.program) * repeats as u64;
                Ok::<_, Error>(memory.largest())
            };
            let Some(side) = stage.rows.and_then(|rows| self.sides[rows as usize].as_ref()) else {
                let problem = Problem::new(&executable.program, element.clone(), &Kept::All, Settings::DENSE);
                self.sizes.push(Sizes { workspace: measure(problem, 0)?, ..sizes });
                continue;
            };
            let is_indices = |target| matches!(target, Target::Output(number) if binding.instance().outputs[number].is_indices);
            let sources = stage
                .sources
                .iter()
                .filter(|source| source.1 != Varies::ONCE)
                .map(|&(_, varies, dim)| (varies, dim * size_of::<T>()));
            let targets = stage.targets.iter().map(|&(target, varies, dim)| {
                (varies, dim * if is_indices(target) { 8 } else { size_of::<T>() })
            });
            let mut fixed = (3 + stage.sources.len() + 2 * stage.targets.len()) * array_bytes(0, 0);
            for (varies, bytes) in sources.chain(targets) {
                match stage.in_program(varies) {
                    // A sum over the chunks is in double precision.
                    Varies::ONCE => fixed += 3 * bytes + 8,
                    varies => sizes.each[usize::from(varies == Varies::PAIR)] += bytes,
                }
            }
            let held = sizes.each;
            let of_rows =
                executable.program.temporaries.iter().filter(|temporary| temporary.varies == Varies::I);
            sizes.each[0] +=
                of_rows.map(|own| own.port.dim * own.port.ty.slots(T::DTYPE) * size_of::<T>()).sum::<usize>();
            for chunk in (0..list.batches()).flat_map(|batch| side.chunks(batch, sizes.each, bytes)) {
                let repeats = binding.geometry.batches() / list.batches();
                sizes.workspace = sizes.workspace.max(measure(chunk.problem(executable), repeats)?);
                sizes.most =
                    [sizes.most[0].max(chunk.rows.len()), sizes.most[1].max(chunk.rows.len() * chunk.width)];
            }
            chunk_bytes = chunk_bytes.max(fixed + sizes.most[0] * held[0] + sizes.most[1] * held[1]);
            self.sizes.push(sizes);
        }
        let kept = temporaries.iter().map(|&(varies, dim)| {
            array_bytes(element.len(varies.axis()).saturating_mul(dim), size_of::<T>())
        });
        let sums = binding.instance().outputs.iter().map(|&output| {
            let (shape, geometry) = (binding.shape_of(output).0, binding.geometry_of(output.extent));
            let Shape::Like(id) = output.shape else { return 0 };
            let (len, own) = (shape.iter().product(), &binding.variables[id.0]);
            usize::from(summed::is_broadcast(own, &geometry))
                * (array_bytes(len, 8) + array_bytes(summed::element_len(own), size_of::<T>()))
        });
        let arrays = kept.chain(sums).fold(chunk_bytes, usize::saturating_add);
        // Indices reach a GPU through the host.
        let indices = binding.instance().outputs.iter().filter(|output| output.is_indices);
        let staged: usize =
            indices.map(|output| array_bytes(element.len(output.extent.axis()) * output.dim, 8)).sum();
        let has_gpu = self.executables[0].kind == EngineKind::Cuda;
        let lists: usize = self.sides.iter().flatten().map(Side::bytes).sum();
        self.own_bytes = arrays.saturating_add(
            lists + usize::from(has_gpu) * staged + binding.variables.len() * SUNDRY_BYTES[0],
        );
        self.device_bytes = arrays;
        let on_gpus = engine
            .gpus()
            .iter()
            .filter(|_| has_gpu)
            .fold(Memory::host(self.own_bytes), |all, gpu| all.with(Some(gpu), arrays));
        (self.chunk_bytes, self.pairs, self.memory) = (bytes, pairs, workspace + on_gpus);
        Ok(())
    }

    pub fn explain(&self, instance: &Instance, sizes: String) -> String {
        let (Stages { stages, .. }, programs) = stages_of(instance);
        let mut text = String::new();
        for (number, (stage, Sizes { most: [rows, _], .. })) in stages.iter().zip(&self.sizes).enumerate() {
            let how = match stage.rows {
                Some(axis) => format!(
                    "the listed pairs of each {}, in chunks of up to {rows} rows",
                    ["i", "j"][axis as usize]
                ),
                None => "all the points".into(),
            };
            let kernels =
                inspect::explanation(&programs[number], &self.executables[number].program, |_| Vec::new());
            text += &format!("stage {}: {how}\n{kernels}", number + 1);
        }
        format!("{text}sizes: {sizes}\npairs: {}\n", self.pairs)
    }
}
