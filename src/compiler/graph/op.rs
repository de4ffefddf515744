//! The graph's primitives.

use std::ops::BitOr;

use smallvec::{SmallVec, smallvec};

use crate::base::{Axis, Function, Precision, Ty};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NodeId(pub(super) u32);

impl NodeId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A variable's place in the list that the graph was built from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct VarId(pub usize);

impl VarId {
    /// Stands for the indices of points that are gathered.
    pub fn index(axis: Axis) -> Self {
        Self(usize::MAX - axis as usize)
    }

    pub fn as_index(self) -> Option<Axis> {
        [Axis::I, Axis::J].into_iter().find(|&axis| self == Self::index(axis))
    }
}

/// What a value varies with. It errs on the safe side: it may name an index that cancels out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Varies(u8);

impl Varies {
    pub const CONSTANT: Self = Self(0);
    /// With the parameters alone.
    pub const ONCE: Self = Self(1);
    pub const I: Self = Self(3);
    pub const J: Self = Self(5);
    pub const PAIR: Self = Self(7);

    pub fn with(self, axis: Axis) -> bool {
        self | axis.into() == self
    }

    /// How many of i and j.
    pub fn indices(self) -> usize {
        usize::from(self.with(Axis::I)) + usize::from(self.with(Axis::J))
    }

    /// The index, if there is exactly one.
    pub fn axis(self) -> Option<Axis> {
        [Axis::I, Axis::J].into_iter().find(|&axis| self == axis.into())
    }
}

impl From<Axis> for Varies {
    fn from(axis: Axis) -> Self {
        if axis == Axis::I { Self::I } else { Self::J }
    }
}

impl BitOr for Varies {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unary {
    Neg,
    Abs,
    Floor,
    Sqrt,
    Call(Function),
    /// Changes the type to the node's, or repeats a scalar to the node's dimension.
    Same,
    // `simplify` expands these, once their derivatives have been taken.
    /// Zero at zero, as in KeOps: the gradient of a distance stays finite where two points coincide.
    Rsqrt,
    Power(i32),
    XLogX,
    Sigmoid,
    Softplus,
    /// (1 + r)·exp(-r) and (1 + r + r²/3)·exp(-r), of r²/3 and r²/5, in which their slopes are finite at 0.
    Matern32,
    Matern52,
    /// The value, with no derivative.
    Frozen,
    /// Made by `simplify`.
    LooseSqrt,
}

/// Which factors of a product make it 0 when they are 0, even if the other is infinite or NaN.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Guards(pub [bool; 2]);

impl Guards {
    pub const NONE: Self = Self([false; 2]);
    pub const FIRST: Self = Self([true, false]);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Binary {
    Add,
    Sub,
    Mul(Guards),
    Div,
    Atan2,
    Pow,
    /// Made by `simplify`.
    LooseDiv,
    /// Made by `find_gemms`: [`crate::compiler::ir::Op::PushShort`].
    PushShort,
    /// Made by `find_gemms`: [`crate::compiler::ir::Op::PackHalves`].
    PackHalves,
}

/// A way to take the dot product of a row and a column. `dots` puts the points into the form that each needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dot {
    /// On tensor cores. For [`Precision::Exact`], each component is split into a high and a low part.
    Tensor(Precision),
    /// The same for longer vectors, which stream through shared memory, and are split there.
    Tiled(Precision),
    /// With (a₀ + b₁)·(a₁ + b₀) in place of a₀·b₀ + a₁·b₁, at the start of every few components.
    Winograd,
    /// Of the 16-bit whole numbers in the components.
    Int16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Compare {
    Less,
    LessEq,
    Equal,
    NotEqual,
    /// True for NaN too.
    NotLess,
}

impl Compare {
    pub fn eval(self, a: f64, b: f64) -> bool {
        match self {
            Self::Less => a < b,
            Self::LessEq => a <= b,
            Self::Equal => a == b,
            Self::NotEqual => a != b,
            Self::NotLess => a.partial_cmp(&b) != Some(std::cmp::Ordering::Less),
        }
    }
}

/// The reducers from which every reduction is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reducer {
    Sum,
    /// The k smallest terms of each component, ascending, and their indices. `find_gemms` may add a weight: a
    /// cheap lower bound on the term, or NaN. The term is then computed only where it could be among the k.
    TopK(usize),
    /// Σ weight·exp(value - shift), and a shift that keeps that in range. Until `simplify`, which masks them, the terms
    /// of weight 0 do not count. For that, the value must be as wide as the weight.
    ShiftedExp,
    /// Σ weight·exp(value) / Σ exp(value). `simplify` expands it.
    SoftMax,
    /// A vector of this length, to which each term is added at the places that the weight names.
    ScatterAdd(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    Values,
    Indices,
    /// For each component of a `TopK` reducer, the numbers index·k + rank, ascending: a table to search by index.
    Keys,
    Shift,
    /// The denominator of a softmax, after its shift.
    Total,
}

/// What a reducer runs over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Domain {
    /// The kept pairs of each point of the other axis. If there is a support, which is the `Indices` of a `TopK`
    /// reducer, then terms are 0 at the pairs that it does not name, and those need no visit.
    Pairs { over: Axis, support: Option<NodeId> },
    /// All the points of one axis.
    Points(Axis),
    /// The first few points of one axis.
    Sample(Axis),
}

impl Domain {
    pub fn over(self) -> Axis {
        match self {
            Self::Pairs { over, .. } | Self::Points(over) | Self::Sample(over) => over,
        }
    }

    pub fn support(self) -> Option<NodeId> {
        match self {
            Self::Pairs { support, .. } => support,
            Self::Points(_) | Self::Sample(_) => None,
        }
    }

    pub fn result(self) -> Varies {
        match self {
            Self::Pairs { over, .. } => over.other().into(),
            Self::Points(_) | Self::Sample(_) => Varies::ONCE,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Reduce {
    pub reducer: Reducer,
    pub domain: Domain,
    pub value: NodeId,
    pub weight: Option<NodeId>,
}

/// A wide term of a sum, which is a scalar of the pair times a column, or times a column less a row. The sum of such terms is
/// a GEMM. As the weight of a sum of exponentials, its scalar is 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorTerm {
    pub precision: Precision,
    /// Those of the scalar and of the vector.
    pub guards: Guards,
    pub scalar: NodeId,
    pub column: NodeId,
    pub row: Option<NodeId>,
    /// What tensor cores multiply the scalar by, unless the pair `falls_back` to the term itself.
    pub operand: NodeId,
    pub falls_back: NodeId,
    /// Whether a first component has the scalar alone. With a row, that is 0 for the pairs that fall back.
    pub has_total: bool,
}

/// Element-wise operations take operands of the node's dimension, or of dimension 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// The bits of an `f64`.
    Const(u64),
    Iota,
    Input(VarId),
    Position(Axis),
    Unary(Unary, NodeId),
    Binary(Binary, NodeId, NodeId),
    /// Made by `fuse`.
    MulAdd(NodeId, NodeId, NodeId),
    Compare(Compare, NodeId, NodeId),
    Select(NodeId, NodeId, NodeId),
    /// `out[..] += a[..]` over a [`Map`](super::Map): gathers, scatters and sums.
    Linear(u32, NodeId),
    /// `out[..] += a[..]·b[..]` over a map: every inner, outer and matrix product.
    Contract(u32, Guards, NodeId, NodeId),
    /// The smallest component. NaN if the first is NaN; any other NaN is skipped.
    Smallest(NodeId),
    /// The components of a vector that no pair changes, at places that vary with more than it does, and are in range.
    Pick(NodeId, NodeId),
    /// The soft time warping of two series, with a smoothing: the last cell, or the whole [`Table`](super::Table).
    Warp(NodeId, NodeId, NodeId),
    /// A table of this many columns, whose cells are their predecessors by three weights, plus a source.
    Scan(u32, [NodeId; 3], NodeId),
    Reduce(Reduce, Part),
    /// A select between scalars, whose second operand is computed only where the mask is set. It has no derivative.
    Fallback(NodeId, NodeId, NodeId),
    /// Made by `find_gemms`.
    Dot(Dot, NodeId, NodeId),
    /// Made by `find_gemms`, for one reducer. It is never computed as a whole.
    TensorTerm(TensorTerm),
}

impl Op {
    pub fn operands(self) -> SmallVec<[NodeId; 3]> {
        match self {
            Self::Const(_) | Self::Iota | Self::Input(_) | Self::Position(_) => SmallVec::new(),
            Self::Unary(_, a) | Self::Linear(_, a) | Self::Smallest(a) => smallvec![a],
            Self::Binary(_, a, b)
            | Self::Compare(_, a, b)
            | Self::Contract(_, _, a, b)
            | Self::Pick(a, b)
            | Self::Dot(_, a, b) => smallvec![a, b],
            Self::MulAdd(a, b, c) | Self::Select(a, b, c) | Self::Fallback(a, b, c) | Self::Warp(a, b, c) => {
                smallvec![a, b, c]
            }
            Self::Scan(_, [a, b, c], sources) => smallvec![a, b, c, sources],
            Self::TensorTerm(TensorTerm { scalar, column, row, operand, falls_back, .. }) => {
                [scalar, column, operand, falls_back].into_iter().chain(row).collect()
            }
            Self::Reduce(reduce, _) => {
                [Some(reduce.value), reduce.weight, reduce.domain.support()].into_iter().flatten().collect()
            }
        }
    }

    pub fn with_operands(self, new: impl Fn(NodeId) -> NodeId) -> Self {
        match self {
            Self::Const(_) | Self::Iota | Self::Input(_) | Self::Position(_) => self,
            Self::Unary(op, a) => Self::Unary(op, new(a)),
            Self::Binary(op, a, b) => Self::Binary(op, new(a), new(b)),
            Self::MulAdd(a, b, c) => Self::MulAdd(new(a), new(b), new(c)),
            Self::Compare(op, a, b) => Self::Compare(op, new(a), new(b)),
            Self::Select(mask, a, b) => Self::Select(new(mask), new(a), new(b)),
            Self::Linear(map, a) => Self::Linear(map, new(a)),
            Self::Contract(map, guards, a, b) => Self::Contract(map, guards, new(a), new(b)),
            Self::Smallest(a) => Self::Smallest(new(a)),
            Self::Pick(a, places) => Self::Pick(new(a), new(places)),
            Self::Fallback(mask, a, b) => Self::Fallback(new(mask), new(a), new(b)),
            Self::Warp(f, g, gamma) => Self::Warp(new(f), new(g), new(gamma)),
            Self::Scan(columns, weights, sources) => Self::Scan(columns, weights.map(&new), new(sources)),
            Self::Dot(dot, a, b) => Self::Dot(dot, new(a), new(b)),
            Self::TensorTerm(term) => {
                let [scalar, column, operand, falls_back] =
                    [term.scalar, term.column, term.operand, term.falls_back].map(&new);
                Self::TensorTerm(TensorTerm {
                    scalar,
                    column,
                    row: term.row.map(&new),
                    operand,
                    falls_back,
                    ..term
                })
            }
            Self::Reduce(Reduce { reducer, domain, value, weight }, part) => {
                let domain = match domain {
                    Domain::Pairs { over, support } => Domain::Pairs { over, support: support.map(&new) },
                    Domain::Points(_) | Domain::Sample(_) => domain,
                };
                Self::Reduce(Reduce { reducer, domain, value: new(value), weight: weight.map(&new) }, part)
            }
        }
    }

    pub fn is_elementwise(self) -> bool {
        use Op::*;
        matches!(self, Const(_) | Iota | Unary(..) | Binary(..) | MulAdd(..) | Compare(..) | Select(..))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    pub op: Op,
    pub dim: usize,
    pub ty: Ty,
    pub varies: Varies,
}
