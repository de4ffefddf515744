//! The IR: the functions, or scalar programs that all engines share.
//!
//! A function describes the work of one *lane*: one row of a kernel, or one point of a pack or finish step.
//! An engine runs many lanes at once, in SIMD registers or in threads. No lane's result depends on another's.

mod builder;
mod independence;
mod index;
mod print;
mod tidy;
mod verify;

use std::hash::{Hash, Hasher};

use smallvec::SmallVec;

pub use builder::{Builder, Dialect};
pub use index::{Counter, Index};

pub use crate::base::Ty;
use crate::base::{Dtype, Function, Precision};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Reg(u32);

impl Reg {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy, Debug)]
pub struct RegInfo {
    pub ty: Ty,
    /// Whether lanes can differ. An engine computes a uniform value once for all the rows that it holds.
    pub varying: bool,
    /// Whether [`Instr::Assign`] writes it. Every other register is written once.
    pub mutable: bool,
}

/// Polynomial coefficients, highest degree first.
#[derive(Clone, Copy, Debug)]
pub struct Coefficients(pub &'static [f64]);

impl Coefficients {
    /// The q, and the c and d, of an [`Op::SquaredPoly`].
    pub fn split_squared(self) -> (&'static [f64], [f64; 2]) {
        let (root, &last) = self.0.split_last_chunk().expect("it ends with c and d");
        (root, last)
    }
}

impl PartialEq for Coefficients {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl Eq for Coefficients {}

impl Hash for Coefficients {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.len().hash(state);
    }
}

/// A pure operation. Engines never fuse or reorder them, so a pair has the same value wherever it is computed.
///
/// `Double` operands are allowed from `Neg` to `Div`, and in `Select`, `Narrow` and `Word`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    Neg,
    Abs,
    Floor,
    Add,
    Sub,
    Mul,
    Div,
    Sqrt,
    /// Division and root within 2 ulp, which is cheaper on a GPU.
    LooseDiv,
    LooseSqrt,
    /// a·b + c, rounded once. Very slow on a CPU without the instruction.
    Fma,
    /// a·b + c, rounded once where the machine has the instruction, and twice elsewhere.
    MulAdd,
    /// Gives b if a is NaN. If b is NaN, a CPU gives b and a GPU a.
    Min,
    Max,
    Less,
    LessEq,
    Equal,
    NotEqual,
    NotLess,
    And,
    Or,
    /// b where the mask a is set, else c.
    Select,
    Widen,
    Narrow,
    /// A call to the scalar math library: on a GPU the usual way, on a CPU for rare arguments only.
    Call(Function),
    /// One of the words in which a panel holds a `Double`.
    Word(usize),
    // These three are for GPUs alone.
    /// The upper halves of the bits of a and of b, which are two bf16 numbers, with a's first.
    PackHalves,
    /// The largest among the four threads that share a row. The whole warp must take it.
    MaxInQuad,
    /// Whether a mask is set in any thread of the warp, all of which must ask.
    AnyInWarp,
    // The rest are for CPUs alone.
    CopySign,
    /// Horner's rule, by `MulAdd`.
    Poly(Coefficients),
    /// The same, but the last step but one multiplies the sum by itself: (q(a)² + c)·a + d.
    SquaredPoly(Coefficients),
    /// a - ⌊a⌋, in [0, 1], where 2^a is in range. Beyond that, anything in [0, 1]. NaN stays NaN.
    Fract,
    /// a·2^⌊b⌋ where 2^⌊b⌋ is a normal number. For a in [1, 2], a larger b gives infinity and a smaller b zero or
    /// a subnormal number. If b is NaN, a must be too.
    Scale,
    /// The same, plus c.
    ScaleAdd,
    /// 2^a, for a whole number up to the largest exponent. It is 0 for the one below the smallest.
    PowerOfTwo,
    /// ⌊log2 |a|⌋ of a normal number.
    Exponent,
    /// |a| / 2^⌊log2 |a|⌋ of a normal number.
    Mantissa,
    /// `MulAdd` into the register of c, in the order written, for a loop that has no register to spare.
    AddProduct,
    /// The bits of a, moved up by 16 to make room for b, rounded to a whole number. Any bits if that does not fit.
    PushShort,
    /// Takes the bits of a and b as 16-bit whole numbers, and adds their products to the 32-bit ones of c, two to each.
    AddShortProducts,
    /// The sum of the 32-bit whole numbers in the bits of a, which must fit in 32 bits.
    ShortTotal,
}

/// The memory that a function sees. Indices count slots of the working precision, but in ports, elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Space {
    /// What the function for parameters packed. The same for every lane.
    Params,
    /// What the row function packed for this lane.
    Rows,
    /// What the column function packed for the current column. The same for every lane.
    Columns,
    /// Where a pack function writes.
    Packed,
    /// The running reduction of this lane.
    State,
    /// The state that a merge takes in.
    Other,
    /// Wide intermediates. The number tells arrays apart until they are laid out, and is 0 afterwards.
    Scratch(u32),
    /// Scalar expansion: what one loop over a tile hands to the next, for each column.
    Expanded,
    /// A port: an array outside the workspace, at this lane's point or pair.
    Input(u32),
    Output(u32),
    /// The results of an [`Instr::Multiply`].
    Product(u32),
    /// The plain sums of an [`Instr::Accumulate`], of which each of a row's four threads has a quarter.
    Sums(u32),
    /// The state, from one slot further on for each of those threads than for the one before.
    Quarter,
    /// The largest of this many thresholds, which the splits of a row share. See [`Instr::Offer`].
    Thresholds(u32),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    pub space: Space,
    /// The column within a [`Scope::Columns`] group, for `Columns`, `Expanded` and ports.
    pub column: usize,
    pub index: Index,
}

impl Place {
    pub fn new(space: Space, index: impl Into<Index>) -> Self {
        Self { space, column: 0, index: index.into() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    /// Runs for each value of the counter below the extent, which is at least 1.
    Count(Counter, usize),
    /// Runs if the mask is set in this lane or a neighbour. It must change nothing in lanes where it is clear.
    Any(Reg),
    /// Runs for each tile of columns. A tile is short enough for a plain sum.
    Tiles,
    /// Runs for each piece of the tile that a GPU's shared memory holds. Within it, that piece is the tile.
    Pieces,
    /// Goes back to the first column of the tile.
    Sweep,
    /// Takes this many columns at a time from the tile, as long as it has them.
    Columns(usize),
    /// Runs for each column that an [`Instr::Flag`] has marked, as a group of that column alone, and clears the marks.
    Flagged,
    /// Runs on a GPU until the variable is negative, for the column of the group that it names, as a group of that
    /// column alone.
    Chosen(Reg),
    /// Runs on a GPU if this lane or a neighbour has no room to mark another group of columns.
    Full,
    /// Runs on a GPU if a group of one column has one for this thread. Threads that share a row take different ones.
    Present,
}

impl Scope {
    /// Whether each lane takes a column of its own choice.
    pub fn picks_a_column(self) -> bool {
        matches!(self, Self::Flagged | Self::Chosen(_))
    }
}

/// The dot product on tensor cores of `len` slots of the row and of the column.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TensorProduct {
    /// That of its [`Space::Product`].
    pub number: u32,
    /// The offsets in the panels.
    pub rows: usize,
    pub columns: usize,
    pub len: usize,
    pub precision: Precision,
    pub is_streamed: bool,
}

/// A sum on tensor cores, of a [`TensorTerm`](crate::compiler::graph::TensorTerm).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TensorSum {
    /// That of its [`Space::Sums`].
    pub number: u32,
    pub precision: Precision,
    /// The components of the term, and those of the operand, which is padded.
    pub dim: usize,
    pub len: usize,
    pub guards: [bool; 2],
    /// The offsets in the panels.
    pub operand: usize,
    pub column: usize,
    pub row: Option<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Instr {
    Const(Reg, f64),
    Op(Reg, Op, SmallVec<[Reg; 3]>),
    /// The value of an index, as a number.
    Count(Reg, Index),
    Load(Reg, Place),
    Store(Place, Reg),
    /// A load from the place plus the step times a whole number, which each lane has in the last register.
    Gather(Reg, Place, isize, Reg),
    /// A store of a value in working precision to a place of the state plus a whole number, which is in the first register.
    Scatter(Place, Reg, Reg),
    Assign(Reg, Reg),
    Begin(Scope),
    End,
    /// Marks a column of the group if the mask is set. On a CPU, a neighbour's mask does so too, each column of a tile
    /// has one, in their order, and the marks end with the tile.
    Flag(Reg, usize),
    /// Takes a product for every column of the group.
    Multiply(TensorProduct),
    /// Adds the terms of the group, given for each column its scalar and whether it falls back. The whole warp must do so.
    Accumulate(TensorSum, Vec<[Reg; 2]>),
    /// Where the mask is set and (value, index) is below the root of the lane's max-heap, replaces that root.
    /// The heap is in the state: `len` entries, each a value and then its index.
    Offer {
        heap: Index,
        len: usize,
        /// Whether the entries are kept in descending order.
        sorted: bool,
        /// Where the first split's state has `len` thresholds. Each is the least value so far, in any split, of the indices
        /// with one remainder. So `len` terms are no larger than the largest.
        thresholds: Option<usize>,
        mask: Reg,
        value: Reg,
        /// As [`Op::Word`] gives it: a CPU moves two words faster than a `Double`.
        index: [Reg; 2],
    },
}

impl Instr {
    pub fn written(&self) -> Option<Reg> {
        match *self {
            Self::Const(reg, _)
            | Self::Op(reg, ..)
            | Self::Count(reg, _)
            | Self::Load(reg, _)
            | Self::Gather(reg, ..)
            | Self::Assign(reg, _) => Some(reg),
            Self::Flag(..)
            | Self::Store(..)
            | Self::Scatter(..)
            | Self::Begin(_)
            | Self::End
            | Self::Multiply(_)
            | Self::Accumulate(..)
            | Self::Offer { .. } => None,
        }
    }

    pub fn read(&self) -> SmallVec<[Reg; 3]> {
        match *self {
            Self::Op(_, _, ref args) => args.clone(),
            Self::Accumulate(_, ref columns) => columns.as_flattened().into(),
            Self::Scatter(_, at, value) => smallvec::smallvec![at, value],
            Self::Flag(reg, _)
            | Self::Store(_, reg)
            | Self::Gather(.., reg)
            | Self::Assign(_, reg)
            | Self::Begin(Scope::Any(reg) | Scope::Chosen(reg)) => {
                smallvec::smallvec![reg]
            }
            Self::Offer { mask, value, index: [low, high], .. } => {
                smallvec::smallvec![mask, value, low, high]
            }
            Self::Const(..)
            | Self::Count(..)
            | Self::Load(..)
            | Self::Begin(_)
            | Self::End
            | Self::Multiply(_) => SmallVec::new(),
        }
    }
}

/// The shape of one element of an array that a function reads or writes. `Double` stands for `i64` in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Port {
    pub dim: usize,
    pub ty: Ty,
}

/// Slots for each row, for each column, and in all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Panels {
    pub params: usize,
    pub rows: usize,
    pub columns: usize,
    pub state: usize,
}

#[derive(Clone, Debug)]
pub struct IrFunction {
    pub dtype: Dtype,
    pub regs: Vec<RegInfo>,
    pub instrs: Vec<Instr>,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    /// Slots of scratch memory for each lane.
    pub scratch: usize,
}

impl IrFunction {
    pub fn reg(&self, reg: Reg) -> RegInfo {
        self.regs[reg.index()]
    }

    /// Where each port starts when they are laid end to end in a panel, and last, the slots of them all.
    pub fn port_offsets(&self, ports: &[Port]) -> Vec<usize> {
        let mut offsets = vec![0];
        for port in ports {
            offsets.push(offsets[offsets.len() - 1] + port.dim * port.ty.slots(self.dtype));
        }
        offsets
    }

    pub fn is_empty(&self) -> bool {
        self.instrs.is_empty()
    }
}
