//! What `keopsc doctor` and the tests need to reach each GPU kernel, and to see that they did. It has no stable API.

pub use crate::compiler::codegen::cuda::Variant;

/// Choices that the planner otherwise makes from the sizes, the card and the environment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Overrides {
    /// For each kernel that has this variant, and can use it.
    pub variant: Option<Variant>,
    /// The parts that each row's columns are split into, as far as the budget has room for their states.
    pub splits: Option<usize>,
    /// Gives each region of the workspace an allocation of its exact size, anew for each kernel. A sanitizer then sees
    /// an overrun from one into the next, and a read of what an earlier kernel left. `KEOPSC_SANITIZE=1` sets it too.
    pub exact_allocations: bool,
    /// Compiles a long formula even for a job that is too small to pay for it.
    pub always_compiles: bool,
    /// Stops NVRTC at PTX, which spares two fifths of a compile where the driver runs PTX itself.
    pub makes_ptx: bool,
}

/// What one variant of one kernel did in a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PairKernel {
    /// The number of the kernel, from 0.
    pub kernel: usize,
    /// The variant.
    pub variant: Variant,
    /// Whether its products are on tensor cores.
    pub on_tensor_cores: bool,
    /// 0 if the planner chose another variant.
    pub launches: u64,
    /// The most full tiles of columns that one block took in a row.
    pub full_tiles: usize,
    /// The most blocks that shared the columns of a row.
    pub splits: usize,
}

impl PairKernel {
    /// Adds further launches of the same kernel.
    pub fn add(&mut self, other: Self) {
        self.launches += other.launches;
        self.full_tiles = self.full_tiles.max(other.full_tiles);
        self.splits = self.splits.max(other.splits);
    }

    /// Whether both describe the same kernel.
    pub fn is_same(&self, other: &Self) -> bool {
        (self.kernel, self.variant) == (other.kernel, other.variant)
    }
}
