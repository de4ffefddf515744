//! Sorts 64-bit keys on a GPU, with the kernels of `sort.h`.

use keopsc_runtime::cuda::{Function, Module};

use crate::base::Result;

/// As the source has it.
const SORTED_IN_BLOCK: usize = 2048;
const THREADS: usize = 256;

pub struct Sorter {
    step: Function,
    in_blocks: Function,
}

impl Sorter {
    pub fn new(module: &Module) -> std::result::Result<Self, keopsc_runtime::Error> {
        Ok(Self { step: module.function("sort_step")?, in_blocks: module.function("sort_in_blocks")? })
    }

    /// Sorts each aligned run of the keys at this address. The length of a run is a power of two.
    pub fn sort(&self, keys: u64, count: usize, run: usize) -> Result<()> {
        let run = run.min(count.next_power_of_two());
        let args = |a: usize, b: usize| [keys, count as u64, a as u64, b as u64];
        let in_blocks =
            |first, last| self.in_blocks.launch(count.div_ceil(SORTED_IN_BLOCK), THREADS, &args(first, last));
        if run > 1 {
            in_blocks(2, run.min(SORTED_IN_BLOCK))?;
        }
        for merged in (SORTED_IN_BLOCK.ilog2() + 1..=run.ilog2()).map(|power| 1usize << power) {
            for half in (SORTED_IN_BLOCK.ilog2()..merged.ilog2()).rev().map(|power| 1 << power) {
                self.step.launch(
                    count.next_multiple_of(2 * half).div_ceil(2 * THREADS),
                    THREADS,
                    &args(half, usize::from(2 * half == merged)),
                )?;
            }
            in_blocks(merged, merged)?;
        }
        Ok(())
    }
}
