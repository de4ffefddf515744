//! The CUDA engine. All its device memory is one workspace: temporaries, panels, and staging buffers for the host's arrays.

mod axes;
pub mod blas;
mod copy;
mod launch;
mod lists;
mod manifest;
mod queue;
mod selection;
mod sizes;
mod sort;
mod staging;
mod utilities;
mod work_list;

use std::sync::Arc;

use keopsc_runtime::cuda::{Function, Gpu, Module};
use smallvec::SmallVec;

pub use copy::{PIECE as UPLOAD_PIECE, download, upload};
pub use lists::{Line, ListSizes, PointList, PointLists, Scratch};
use selection::{Selection, SelectionCode};
use sizes::{Lists, Sizes};
pub use utilities::{Element, LoadUtilities, Utilities};

use crate::base::Result;
use crate::compiler::codegen::cuda::{LANES, PointEntry, Tile, Variant};
use crate::compiler::graph::Array;
use crate::compiler::lower::{KernelIr, Program};
use crate::compiler::schedule::Products;
use crate::exec::diagnostics::{Overrides, PairKernel};
use crate::exec::{self, Allocator, Backend, Chunking, Level, Memory, Place, SourceNeeds, Speed, Workload};

/// Operations that a multiprocessor does in a nanosecond.
const OPERATIONS: f64 = 190.0;
/// Every piece of the workspace starts on a multiple of this.
const ALIGNMENT: usize = 256;

fn padded(bytes: usize) -> usize {
    bytes.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX)
}

/// The entry points of one kernel, loaded.
pub struct KernelCode {
    pack: Function,
    finish: Option<Function>,
    write_words: Function,
    takes_a_subwarp: [bool; 4],
    /// Tall and short.
    pairs: [Option<Function>; 2],
    tensor_check: Option<Function>,
    selection: Option<SelectionCode>,
}

impl KernelCode {
    pub fn new(kernel: &KernelIr, module: &Module) -> std::result::Result<Self, keopsc_runtime::Error> {
        let mut code = Self {
            pack: module.function("pack")?,
            finish: PointEntry::Finish.exists(kernel).then(|| module.function("finish")).transpose()?,
            write_words: module.function("write_words")?,
            takes_a_subwarp: PointEntry::ALL.map(|entry| entry.takes_a_subwarp(kernel)),
            pairs: Default::default(),
            tensor_check: None,
            selection: kernel.support.map(|_| SelectionCode::new(module)).transpose()?,
        };
        for variant in Variant::all(kernel) {
            code.pairs[variant as usize] =
                Some(module.function(variant.name())?.with_shared_bytes(Tile::of(kernel).dynamic_bytes())?);
        }
        if kernel.schedule.products == Products::TensorCores {
            code.tensor_check = Some(module.function("check_products")?);
        }
        Ok(code)
    }
}

/// A program's entry points, on one GPU.
#[derive(Clone)]
pub struct Loaded {
    pub gpu: Arc<Gpu>,
    pub kernels: Arc<[KernelCode]>,
    pub overrides: Overrides,
}

impl Loaded {
    /// Compares the products on tensor cores, if there are any, with plain arithmetic on a small input.
    pub fn tensor_cores_agree(&self) -> Result<bool> {
        for check in self.kernels.iter().filter_map(|kernel| kernel.tensor_check.as_ref()) {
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

/// A variant of a kernel, before any launch.
fn pair_kernel(number: usize, kernel: &KernelIr, variant: Variant) -> PairKernel {
    let on_tensor_cores = kernel.schedule.products == Products::TensorCores;
    PairKernel { kernel: number, variant, on_tensor_cores, launches: 0, full_tiles: 0, splits: 0 }
}

/// Every variant of the kernels that may visit all the pairs, with these launches of it.
pub fn pair_kernels(program: &Program, launches: &[PairKernel]) -> Vec<PairKernel> {
    let is_dense = |kernel: &KernelIr| kernel.rows.is_some() && kernel.support.is_none();
    let kernels = program.kernels.iter().enumerate().filter(|(_, kernel)| is_dense(kernel));
    kernels
        .flat_map(|(number, kernel)| {
            Variant::all(kernel).map(move |variant| pair_kernel(number, kernel, variant))
        })
        .map(|idle| launches.iter().copied().find(|entry| entry.is_same(&idle)).unwrap_or(idle))
        .collect()
}

impl Backend for Loaded {
    fn place(&self) -> Place<'_> {
        Some(&self.gpu)
    }

    fn speed(&self, _: usize, kernel: &KernelIr) -> Speed {
        // The number of cores must not change a result, so the host is taken to have one.
        let operation = 1.0 / OPERATIONS / self.gpu.multiprocessors().max(1) as f64;
        Speed { operation, interval: 20.0, tile: [Variant::Short.row_tile(kernel), 64] }
    }

    fn tile(&self, work: &Workload<'_>, source: &SourceNeeds, level: Level) -> Box<dyn exec::Tiling> {
        let Workload { program, problem, placement, .. } = *work;
        let stays = |number| level.keeps_temporaries && !source.temporaries.contains(&number);
        let temporaries = problem.temporary_bytes(program).enumerate();
        let resident: SmallVec<[_; 4]> = temporaries
            .map(|(number, bytes)| stays(number).then_some(bytes))
            .chain([Some(source.device_bytes)])
            .collect();
        let streamed = |array| match array {
            Array::Variable(id) => placement.on_host[id.0],
            Array::Output(number) => placement.on_host[placement.variables + number],
            Array::Temporary(number) => {
                resident[number].is_none().then_some(program.temporaries[number].varies)
            }
            Array::Position => None,
        };
        let sizes = |(kernel, csr, merges)| {
            // Where the indices are on the host, it makes a work list from them.
            let selection =
                Selection::of(program, kernel, &problem.geometry).filter(|own| stays(own.temporary));
            let all = selection.map(Selection::csr);
            let pairs = (kernel, all.as_ref().unwrap_or(csr), merges);
            Sizes::new(pairs, selection, &problem.geometry, &streamed, self, level.shrink)
        };
        let kernels: SmallVec<[Sizes; 1]> = work.kernels().map(sizes).collect();
        let permuted = source
            .largest
            .iter()
            .map(|&(number, ref csr)| (number, sizes((&program.kernels[number], csr, work.merges(number)))));
        let permuted: Vec<_> = permuted.collect();
        let all = || kernels.iter().chain(permuted.iter().map(|(_, sizes)| sizes));
        let lists = all().fold(Lists::default(), |lists, sizes| lists.max(sizes.lists()));
        let resident_bytes = resident.iter().flatten().copied().map(padded).fold(0, usize::saturating_add);
        let device_bytes = resident_bytes.saturating_add(all().map(Sizes::bytes).max().unwrap_or(0));
        // Temporaries leave half to panels that have had to shrink.
        let budget_bytes =
            device_bytes.max(resident_bytes.saturating_mul(if level.shrink > 0 { 2 } else { 1 }));
        Box::new(Tiling {
            code: self.clone(),
            kernels,
            permuted,
            resident,
            lists,
            device_bytes,
            budget_bytes,
        })
    }

    fn queue(&self, allocator: &Allocator) -> Box<dyn exec::Queue> {
        Box::new(queue::Queue::new(allocator))
    }
}

struct Tiling {
    code: Loaded,
    kernels: SmallVec<[Sizes; 1]>,
    /// For the kernels that may be pruned, by their numbers.
    permuted: Vec<(usize, Sizes)>,
    /// The bytes of each temporary that stays on the device, and last of the source's scratch memory.
    resident: SmallVec<[Option<usize>; 4]>,
    lists: Lists,
    device_bytes: usize,
    budget_bytes: usize,
}

impl exec::Tiling for Tiling {
    fn memory(&self) -> Memory {
        let sizes = (self.kernels.capacity() + self.permuted.capacity()) * size_of::<(usize, Sizes)>();
        Memory::host(self.lists.bytes() + sizes).with(self.code.place(), self.device_bytes)
    }

    fn budget(&self) -> Memory {
        self.memory().with(self.code.place(), self.budget_bytes)
    }

    fn chunking(&self, kernel: usize) -> Chunking {
        self.kernels[kernel].chunking
    }

    fn holds_temporary(&self, number: usize) -> bool {
        self.resident[number].is_some()
    }
}
