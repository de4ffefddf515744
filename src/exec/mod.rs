//! Runs compiled kernels: arrays, work lists, the memory budget, and sharding among devices and ranks.

pub mod arena;
mod arrays;
mod backend;
mod blocks;
mod budget;
mod buffer;
pub mod cpu;
mod csr;
pub mod cuda;
pub mod diagnostics;
mod executor;
mod foreign;
mod gathering;
mod job;
pub mod load;
mod memory;
mod monitor;
mod pair_list;
mod permutation;
mod pool;
mod settings;
mod shard;
mod sparse;
mod states;
pub mod system;
pub mod tiering;
mod work;

pub use arrays::{
    AxisStrides, Bound, Data, Dims, Geometry, Strides, compact_strides, for_each_line, strided, zeroed,
};
pub use backend::{Backend, EngineKind, Enqueue, Launch, Level, Queue, Real, Speed, Tiling};
pub use blocks::{BlockSource, Blocks, Resources, SourceNeeds};
pub use budget::{Fit, fit};
pub use buffer::{Allocator, Buffer, Lease};
pub use csr::{BlockCsr, Kept};
pub use executor::{
    Budget, Communicator, Executor, Placement, Ranks, ShardPlan, Workload, Workspace, devices,
};
pub use foreign::{Element, Foreign, Integer};
pub use gathering::{ABSENT, Records};
pub use job::{Job, Problem};
pub use load::{Builder, Built, Executable};
pub use memory::{Memory, Place};
pub use monitor::{Monitor, Progress, ProgressCallback};
pub use pair_list::{Adjacency, PairList};
pub use permutation::{Order, Permutation};
pub use pool::Pool;
pub use settings::{Pruning, Settings};
pub use shard::{Shard, Slice};
pub use sparse::SparseRows;
pub use states::{Role, States};
pub use work::{Chunking, Limits, RowPanel, RowPanels, RowTile, even, parts, pieces};
