//! Executes a decoded kernel: one block after another, switching between warps at barriers.

mod history;
pub mod kernel;
pub mod lanes;
mod spaces;
mod warp;

use std::sync::Arc;

use self::kernel::{Kernel, Op, Preset};
use self::lanes::{WARP, true_lanes};
use self::spaces::Spaces;
use self::warp::{Path, Warp};
use crate::memory::AddressSpace;
use crate::{Fault, FaultKind, ptx};

/// A fault and the lane that caused it, boxed to keep results small.
type LaneFault = Box<(usize, Fault)>;

/// The shape of a launch.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared_bytes: u32,
}

impl Geometry {
    pub(crate) fn threads(&self) -> u64 {
        volume(self.block)
    }
}

fn volume(extents: [u32; 3]) -> u64 {
    extents.iter().fold(1, |volume, &extent| volume.saturating_mul(extent.into()))
}

fn coordinates(index: u64, extents: [u32; 3]) -> [u64; 3] {
    let [x, y, _] = extents.map(u64::from);
    [index % x, index / x % y, index / x / y]
}

/// A launch that is within the device's limits. It owns its arguments, so it can run at any later time.
pub struct Launch {
    pub kernel: Arc<Kernel>,
    pub geometry: Geometry,
    pub parameters: Vec<u8>,
    pub device: usize,
}

impl Launch {
    /// Returns the instructions of all the threads, and the sectors that they touched.
    pub fn run(&self, memory: &AddressSpace) -> Result<[u64; 2], Fault> {
        let threads = self.geometry.threads() as usize;
        let mut spaces = Spaces::new(self, memory);
        let mut warps: Vec<_> = (0..threads.div_ceil(WARP))
            .map(|index| Warp::new(index, threads, self.kernel.register_count))
            .collect();
        for index in 0..volume(self.geometry.grid) {
            let block = coordinates(index, self.geometry.grid);
            for warp in &mut warps {
                self.fill_presets(warp, block, index == 0);
                warp.resume_at(0);
            }
            spaces.start_block();
            self.run_block(&mut warps, &mut spaces).map_err(|(pc, thread, fault)| {
                let (name, thread) = (&self.kernel.name, coordinates(thread as u64, self.geometry.block));
                let line = ptx::quote(&self.kernel.source, self.kernel.lines[pc]);
                fault.at(format_args!("kernel `{name}`, block {block:?}, thread {thread:?}; {line}"))
            })?;
        }
        Ok([warps.iter().map(|warp| warp.executed).sum(), spaces.sectors])
    }

    fn fill_presets(&self, warp: &mut Warp, block: [u64; 3], first_block: bool) {
        let geometry = &self.geometry;
        for &(register, preset) in &self.kernel.presets {
            if first_block || matches!(preset, Preset::BlockIndex(_)) {
                warp.registers[register] = std::array::from_fn(|lane| match preset {
                    Preset::Constant(value) => value,
                    Preset::ThreadIndex(axis) => {
                        coordinates((warp.index * WARP + lane) as u64, geometry.block)[axis]
                    }
                    Preset::BlockSize(axis) => geometry.block[axis].into(),
                    Preset::BlockIndex(axis) => block[axis],
                    Preset::GridSize(axis) => geometry.grid[axis].into(),
                    Preset::Lane => lane as u64,
                    Preset::Warp => warp.index as u64,
                    Preset::DynamicSharedBytes => geometry.dynamic_shared_bytes.into(),
                });
            }
        }
    }

    /// A fault comes with its program counter and thread.
    fn run_block(&self, warps: &mut [Warp], spaces: &mut Spaces) -> Result<(), (usize, usize, Fault)> {
        loop {
            for warp in warps.iter_mut() {
                let first_thread = warp.index * WARP;
                warp.run(&self.kernel, spaces)
                    .map_err(|(pc, fault)| (pc, first_thread + fault.0, fault.1))?;
            }
            let stopped = warps.iter().find_map(|warp| warp.waiting.first().map(|path| (warp.index, *path)));
            let Some((index, Path { pc, lanes })) = stopped else { return Ok(()) };
            let paths = warps.iter().flat_map(|warp| &warp.waiting);
            let arrived: u32 = paths.filter(|path| path.pc == pc).map(|path| path.lanes.count_ones()).sum();
            let threads = self.geometry.threads() as u32;
            let divergent = |detail: String| {
                Err((
                    pc,
                    index * WARP + lanes.trailing_zeros() as usize,
                    FaultKind::DivergentBarrier.because(detail),
                ))
            };
            let Op::Barrier(vote) = &self.kernel.ops[pc] else {
                return divergent(format!("lanes {lanes:#010x} wait for others that never arrive"));
            };
            if arrived != threads {
                return divergent(format!("{arrived} of {threads} threads arrive"));
            }
            if let Some(vote) = vote {
                let ayes =
                    |warp: &Warp| (true_lanes(&warp.registers[vote.predicate]) & warp.present).count_ones();
                let outcome = (vote.outcome)(warps.iter().map(ayes).sum(), threads);
                warps.iter_mut().for_each(|warp| warp.registers[vote.result] = [outcome.into(); WARP]);
            }
            spaces.history.barrier();
            warps.iter_mut().for_each(|warp| warp.resume_at(pc + 1));
        }
    }
}
