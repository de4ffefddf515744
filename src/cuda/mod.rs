//! The CUDA engine. All its device memory is one workspace: temporaries, panels, and docks for the host's arrays.

mod docks;
mod launch;
mod sizes;
mod staging;

use std::sync::Arc;

use keopsc_runtime::cuda::{Conduit, Event, Function, Gpu, Module};
use smallvec::SmallVec;

use docks::{DOCKS, Docks};
use launch::List;
use sizes::{Lists, Sizes};
pub use staging::{DOWNLOAD_BYTES, download, upload};

use crate::emit::cuda::{LANES, PointKernel, Variant};
use crate::error::Result;
use crate::float::Float;
use crate::graph::{Array, Varies};
use crate::lower::{Pass, Program};
use crate::prune::Quotas;
use crate::run::{Band, Chunking, Job, Pattern, Problem, Role};
use crate::schedule::Products;
use crate::timeline;

/// Every piece of the workspace starts on a multiple of this.
const ALIGNMENT: usize = 256;

fn padded(bytes: usize) -> usize {
    bytes.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX)
}

/// The kernels of one pass, loaded.
pub struct PassCode {
    points: [Option<Function>; 4],
    takes_a_crew: [bool; 4],
    /// Tall and short.
    pairs: [Option<Function>; 2],
    tensor_check: Option<Function>,
}

impl PassCode {
    pub fn new(pass: &Pass, module: &Module) -> std::result::Result<Self, keopsc_runtime::Error> {
        let mut code = Self {
            points: Default::default(),
            takes_a_crew: PointKernel::ALL.map(|kernel| kernel.takes_a_crew(pass)),
            pairs: Default::default(),
            tensor_check: None,
        };
        for kernel in PointKernel::ALL.into_iter().filter(|kernel| kernel.exists(pass)) {
            code.points[kernel as usize] = Some(module.function(kernel.name())?);
        }
        for variant in Variant::all(pass) {
            code.pairs[variant as usize] = Some(module.function(variant.name())?);
        }
        if pass.schedule.products == Products::TensorCores {
            code.tensor_check = Some(module.function("check_products")?);
        }
        Ok(code)
    }
}

/// A program's kernels, on one GPU.
pub struct Loaded {
    pub gpu: Arc<Gpu>,
    pub passes: Vec<PassCode>,
}

impl Loaded {
    /// Compares the products on tensor cores, if there are any, with plain arithmetic on a small input.
    pub fn tensor_cores_agree(&self) -> Result<bool> {
        for check in self.passes.iter().filter_map(|pass| pass.tensor_check.as_ref()) {
            let (buffer, mut agree) = (self.gpu.alloc(size_of::<[i32; LANES]>())?, [0i32; LANES]);
            check.launch(1, LANES, &[buffer.address()])?;
            buffer.download(0, &mut agree)?;
            if agree != [1; LANES] {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// It is kept from call to call, and grows only for a larger job.
#[derive(Default)]
pub struct Workspace {
    conduit: Option<Conduit>,
    events: Vec<Event>,
    bands: Vec<Band>,
    list: List,
    table: Vec<i64>,
}

impl Workspace {
    pub fn device_bytes(&self) -> usize {
        self.conduit.as_ref().map_or(0, |conduit| conduit.buffer().bytes())
    }

    fn lists(&self) -> Lists {
        Lists {
            piece_bytes: self.conduit.as_ref().map_or(0, Conduit::piece_bytes),
            bands: self.bands.capacity(),
            items: self.list.items.capacity(),
            intervals: self.list.intervals.capacity(),
            table_words: self.table.capacity(),
        }
    }

    /// The bytes that it holds on the host beyond those of a layout.
    pub fn excess(&self, layout: &Layout) -> usize {
        self.lists().max(layout.lists).bytes() - layout.lists.bytes()
    }

    /// Takes all the device memory that a layout needs.
    pub fn open(&mut self, gpu: &Arc<Gpu>, layout: &Layout) -> Result<()> {
        let (held, piece) = (self.device_bytes(), self.lists().piece_bytes);
        if held < layout.device_bytes || piece < layout.lists.piece_bytes.max(1) {
            // The old one goes first, so that both are never held.
            self.conduit = None;
            timeline::live_bytes(Some(gpu.ordinal()), 0);
            self.conduit =
                Some(Conduit::new(gpu, held.max(layout.device_bytes), piece.max(layout.lists.piece_bytes))?);
        }
        while self.events.len() < DOCKS {
            self.events.push(Event::new(gpu)?);
        }
        timeline::live_bytes(Some(gpu.ordinal()), self.device_bytes());
        Ok(())
    }
}

/// What a job may take on the host and on the device.
#[derive(Clone, Copy)]
pub struct Room {
    pub host: usize,
    pub device: usize,
}

/// How a job is cut up, and the memory that this takes.
pub struct Layout {
    passes: SmallVec<[Sizes; 1]>,
    /// For the passes that may be pruned, by their numbers.
    placed: Vec<(usize, Sizes)>,
    /// The offset of each temporary that stays on the device.
    pub resident: SmallVec<[Option<usize>; 4]>,
    resident_bytes: usize,
    lists: Lists,
    pub device_bytes: usize,
}

impl Layout {
    /// Takes the smallest pieces if the room is too small for any. Each pass comes with its pairs, and with whether
    /// its states are merged with those of others. `streamed` has an entry for each variable and output on the host.
    pub fn new<'a, T: Float>(
        program: &Program,
        problem: &Problem,
        passes: impl Iterator<Item = (&'a Pass, &'a Pattern, bool)> + Clone,
        (streamed, quotas): (&dyn Fn(Array) -> Option<Varies>, &Quotas),
        (gpu, is_alone): (&Gpu, bool),
        room: Room,
    ) -> Self {
        let layout = |keeps_temporaries: bool| {
            let mut resident_bytes = 0usize;
            let resident: SmallVec<[_; 4]> = (problem.temporary_bytes(program).enumerate())
                .map(|(number, bytes)| {
                    // The host makes a work list from the indices of a support, and from what pruning reads.
                    let stays = keeps_temporaries
                        && !quotas.read(program, number)
                        && program.passes.iter().all(|pass| pass.support != Some(number));
                    let offset = stays.then_some(resident_bytes)?;
                    resident_bytes = offset.saturating_add(padded(bytes));
                    Some(offset)
                })
                .collect();
            let streamed = |array| match array {
                Array::Temporary(number) => {
                    resident[number].is_none().then_some(program.temporaries[number].varies)
                }
                Array::Position => None,
                _ => streamed(array),
            };
            let within = |shrink| {
                let sizes = |work: (&Pass, &Pattern, bool)| {
                    Sizes::new::<T>(work, &problem.geometry, &streamed, gpu, shrink)
                };
                let placed: Vec<_> = (passes.clone().enumerate())
                    .filter_map(|(number, (pass, _, merges))| {
                        Some((number, sizes((pass, &quotas.of(number)?.stand_in(), merges))))
                    })
                    .collect();
                let passes: SmallVec<[Sizes; 1]> = passes.clone().map(sizes).collect();
                let all = || passes.iter().chain(placed.iter().map(|(_, sizes)| sizes));
                let lists = all().fold(Lists::default(), |lists, sizes| lists.max(sizes.lists()));
                let device_bytes = resident_bytes.saturating_add(all().map(Sizes::bytes).max().unwrap_or(0));
                Self { passes, placed, resident: resident.clone(), resident_bytes, lists, device_bytes }
            };
            (0..sizes::MOST_SHRINK)
                .map(within)
                .find(|layout| layout.fits(room))
                .unwrap_or_else(|| within(sizes::MOST_SHRINK))
        };
        let temporaries = problem.temporary_bytes(program).fold(0, usize::saturating_add);
        let may_keep = is_alone && temporaries > 0 && temporaries <= room.device / 2;
        may_keep.then(|| layout(true)).filter(|layout| layout.fits(room)).unwrap_or_else(|| layout(false))
    }

    fn fits(&self, room: Room) -> bool {
        self.device_bytes <= room.device && self.host_bytes() <= room.host
    }

    pub fn host_bytes(&self) -> usize {
        self.lists.bytes() + self.placed.capacity() * size_of::<(usize, Sizes)>()
    }

    pub fn chunking(&self, pass: usize) -> Chunking {
        self.passes[pass].chunking
    }
}

/// Runs one pass in a workspace that is open, and returns the bytes that it used on the host.
pub fn run_pass<T: Float>(
    (number, pass, pattern): (usize, &Pass, &Pattern),
    role: Role<'_, T>,
    (code, layout): (&Loaded, &Layout),
    job: &Job<'_, T>,
    is_caller: bool,
    workspace: &mut Workspace,
) -> Result<usize> {
    let Workspace { conduit, events, bands, list, table } = workspace;
    let placed = layout.placed.iter().find(|placed| pattern.is_placed && placed.0 == number);
    let sizes = placed.map_or(&layout.passes[number], |placed| &placed.1);
    let docks = Docks {
        pass,
        sizes,
        job,
        resident: &layout.resident,
        start: layout.resident_bytes,
        conduit: conduit.as_mut().expect("the workspace is open"),
        events,
        table,
        is_used: [false; DOCKS],
        unfetched: Default::default(),
    };
    launch::Run { code: &code.passes[number], docks, list, is_caller, turns: [0; 2], running: [None; 2] }
        .run(pattern, role, bands)?;
    Ok(sizes.lists().bytes())
}
