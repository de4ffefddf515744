//! A decoded kernel: straight code with every call inlined, and the layout of its memory.

use std::ops::Range;
use std::sync::Arc;

use super::lanes::{Compute, Integer, Reg};
use crate::ptx::Space;

/// Each variable outside global memory sits alone in a window of addresses, so overruns hit nothing.
const WINDOW_BITS: u32 = 20;
/// The top bits of a generic address name its state space.
const TAG_SHIFT: u32 = 62;
pub const SHARED_TAG: u64 = 1 << TAG_SHIFT;
pub const LOCAL_TAG: u64 = 2 << TAG_SHIFT;
pub const PARAM_TAG: u64 = 3 << TAG_SHIFT;

#[inline]
pub fn space_of(generic: u64) -> Space {
    [Space::Global, Space::Shared, Space::Local, Space::Param][(generic >> TAG_SHIFT) as usize]
}

#[derive(Default)]
pub struct Kernel {
    pub name: String,
    pub source: Arc<str>,
    pub ops: Vec<Op>,
    /// The PTX line of each op.
    pub lines: Vec<usize>,
    /// The op at each label.
    pub labels: Vec<usize>,
    pub register_count: usize,
    /// Literals and special registers are ordinary registers, filled before the kernel starts.
    pub presets: Vec<(Reg, Preset)>,
    pub parameters: Layout,
    pub local: Layout,
    /// The static variables. Dynamic memory gets the window at [`Layout::EXTRA`].
    pub shared: Layout,
    /// The narrowest access that may reach shared memory, in bytes.
    pub narrowest_shared_access: usize,
    pub max_threads: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Preset {
    Constant(u64),
    ThreadIndex(usize),
    BlockSize(usize),
    BlockIndex(usize),
    GridSize(usize),
    Lane,
    Warp,
    DynamicSharedBytes,
}

pub enum Op {
    Compute(Compute),
    Load {
        access: Access,
        results: Vec<Reg>,
        element: Integer,
    },
    Store {
        access: Access,
        values: Vec<Reg>,
    },
    Atomic {
        access: Access,
        result: Reg,
        inputs: [Reg; 2],
        update: Update,
    },
    /// Its bytes arrive at the next [`Self::WaitForCopies`], and are NaNs until then.
    CopyAsync {
        target: Access,
        source: Access,
    },
    WaitForCopies,
    /// Taken by the lanes whose predicate has the given value, or by all.
    Branch {
        label: usize,
        condition: Option<(Reg, bool)>,
    },
    Barrier(Option<BarrierVote>),
    /// Waits for the lanes named by the register `members`.
    Collective {
        members: Reg,
        action: Collective,
    },
    Exit,
    Trap,
}

/// Gives the new contents of memory from the old ones and two operands.
pub type Update = Box<dyn Fn(u64, u64, u64) -> u64 + Send + Sync>;

pub enum Collective {
    /// Orders the warp's accesses to memory.
    Synchronize,
    Exchange(Compute),
    /// An exchange that is undefined if any lane has exited.
    WholeWarp(Compute),
}

pub struct BarrierVote {
    pub result: Reg,
    pub predicate: Reg,
    /// Gives the result from the number of true predicates and the number of threads.
    pub outcome: fn(u32, u32) -> u32,
}

pub struct Access {
    /// `None` for generic addressing.
    pub space: Option<Space>,
    pub base: Reg,
    pub offset: u64,
    pub element_bytes: usize,
    pub bytes: usize,
}

/// The variables of one state space, packed into one buffer.
#[derive(Clone, Default)]
pub struct Layout {
    pub variables: Vec<Range<usize>>,
    pub bytes: usize,
    extra: Range<usize>,
}

impl Layout {
    /// The address of a variable whose size is known only at the launch.
    pub const EXTRA: u64 = 1 << WINDOW_BITS;

    /// Adds a variable and returns its address.
    pub fn push(&mut self, size: usize, align: usize) -> u64 {
        let range = self.reserve(size, align);
        self.variables.push(range);
        (self.variables.len() as u64 + 1) << WINDOW_BITS
    }

    pub fn with_extra(mut self, size: usize) -> Self {
        self.extra = self.reserve(size, 16);
        self
    }

    fn reserve(&mut self, size: usize, align: usize) -> Range<usize> {
        let start = self.bytes.next_multiple_of(align);
        self.bytes = start + size;
        start..self.bytes
    }

    /// The variable whose window holds `address`, and the offset from its start.
    #[inline]
    pub fn nearest(&self, address: u64) -> Option<(&Range<usize>, isize)> {
        // A window starts a little before its variable, so that underruns are attributed to it.
        const MARGIN: u64 = 1 << (WINDOW_BITS - 2);
        let address = address & !PARAM_TAG;
        let window = (address + MARGIN) >> WINDOW_BITS;
        let variable =
            if window == 1 { &self.extra } else { self.variables.get((window as usize).wrapping_sub(2))? };
        Some((variable, address.wrapping_sub(window << WINDOW_BITS) as isize))
    }

    /// The part of the buffer that an access touches, if it stays inside one variable.
    #[inline]
    pub fn locate(&self, address: u64, len: usize) -> Option<Range<usize>> {
        let (variable, offset) = self.nearest(address)?;
        let start = variable.start + usize::try_from(offset).ok()?;
        (start + len <= variable.end).then_some(start..start + len)
    }
}
