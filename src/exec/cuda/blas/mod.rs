//! Algebra on a GPU's matrices, by a module of fixed kernels. Coefficients travel as kernel arguments.

mod libraries;
mod view;

use std::sync::{Arc, OnceLock};

use keopsc_runtime::cuda::{Function, Gpu, Module};
use smallvec::SmallVec;

pub use libraries::Libraries;
pub use view::View;

use crate::base::Result;
use crate::exec::{Allocator, Buffer, Memory, pieces};

pub const NAME: &str = "the solvers' algebra";
pub const SOURCE: &str = include_str!("kernels.cu");

// These are the source's.
const THREADS: usize = 256;
const TILE: [usize; 2] = [32, 16];
const GEMM_THREADS: usize = 128;
const DIAGONAL: usize = 64;
const COEFFICIENTS: usize = 16;

/// A GEMM splits its inner axis until it has this many blocks, but into no shorter parts than this.
const BLOCKS: usize = 2048;
const SHORTEST_SPLIT: usize = 256;
/// The entries that a thread of a dot product takes, before another block pays.
const FOLDED: usize = 8;

#[derive(Clone, Copy)]
enum Kernel {
    Axpby,
    AxpbyColumns,
    FoldColumns,
    GemmF32,
    GemmF64,
    AddSplits,
    Substitute,
    SparseProduct,
    SoftmaxJacobian,
    Entrywise,
    AxpbyEntries,
    CgScalars,
    ChoosePivot,
    PivotColumn,
}

const NAMES: [&str; 14] = [
    "axpby",
    "axpby_columns",
    "fold_columns",
    "gemm_f32",
    "gemm_f64",
    "add_splits",
    "substitute",
    "sparse_product",
    "softmax_jacobian",
    "entrywise",
    "axpby_entries",
    "cg_scalars",
    "choose_pivot",
    "pivot_column",
];

/// A function of one number. Exponents are held within ±[`Self::MOST`], so that products of a few stay finite and not 0.
#[derive(Clone, Copy)]
pub enum Entrywise {
    Exp,
    /// (1 - exp(-x))/x.
    MeanDecay,
    Abs,
    Reciprocal,
}

impl Entrywise {
    const MOST: f64 = 200.0;

    pub fn of(self, x: f64) -> f64 {
        let held = x.clamp(-Self::MOST, Self::MOST);
        match self {
            Self::Exp => held.exp(),
            Self::MeanDecay if x == 0.0 => 1.0,
            Self::MeanDecay => -(-held).exp_m1() / x,
            Self::Abs => x.abs(),
            Self::Reciprocal => x.recip(),
        }
    }
}

/// What conjugate gradients find from each of an iteration's dot products.
pub enum CgPhase {
    Momentum {
        is_first: bool,
    },
    /// A step must have a smaller square than this.
    Step {
        largest_square: f64,
    },
    /// A column is singular if its least residual is under this share of its latest.
    Residual {
        tolerance: f64,
        least_share: f64,
    },
}

/// A sparse matrix by rows. An index of `u32::MAX` stands for no entry.
#[derive(Clone, Copy)]
pub struct Sparse<'a> {
    /// Where each row starts, and the last ends. Without them, `indices` has a row for each row.
    pub starts: Option<&'a Buffer<u64>>,
    pub indices: &'a Buffer<u32>,
    /// Ones, if there are none.
    pub weights: Option<&'a Buffer<f64>>,
}

impl<'a> Sparse<'a> {
    /// The matrix that gathers these rows.
    pub fn gather(indices: &'a Buffer<u32>) -> Self {
        Self { starts: None, indices, weights: None }
    }
}

/// The kernels, with scratch memory for partial sums. Its clones share that, so they serve one solver.
#[derive(Clone)]
pub struct Blas(Arc<Shared>);

struct Shared {
    gpu: Arc<Gpu>,
    functions: Vec<Function>,
    allocator: Allocator,
    scratch_len: usize,
    scratch: OnceLock<Buffer<f64>>,
}

impl Blas {
    /// For matrices of about this many rows.
    pub fn new(gpu: &Arc<Gpu>, module: &Module, allocator: Allocator, rows: usize) -> Result<Self> {
        let functions = NAMES.iter().map(|name| Ok(module.function(name)?)).collect::<Result<_>>()?;
        let scratch_len = rows.saturating_mul(4).clamp(4 * THREADS, 1 << 20).next_multiple_of(THREADS);
        Ok(Self(Arc::new(Shared {
            gpu: gpu.clone(),
            functions,
            allocator,
            scratch_len,
            scratch: OnceLock::new(),
        })))
    }

    pub fn gpu(&self) -> &Arc<Gpu> {
        &self.0.gpu
    }

    pub fn memory(&self) -> Memory {
        Memory::default().with(Some(self.gpu()), self.0.scratch_len * size_of::<f64>())
    }

    fn scratch(&self) -> Result<&Buffer<f64>> {
        let Shared { gpu, allocator, scratch_len, scratch, .. } = &*self.0;
        if let Some(scratch) = scratch.get() {
            return Ok(scratch);
        }
        let new = allocator.alloc(Some(gpu), &[*scratch_len], "partial sums")?;
        Ok(scratch.get_or_init(|| new))
    }

    fn launch(&self, kernel: Kernel, [blocks, threads]: [usize; 2], arguments: &[&[u64]]) -> Result<()> {
        let arguments: SmallVec<[u64; 64]> = arguments.iter().copied().flatten().copied().collect();
        Ok(self.0.functions[kernel as usize].launch(blocks, threads, &arguments)?)
    }

    /// With a thread for each entry of `out`.
    fn for_each_entry(&self, kernel: Kernel, out: View, arguments: &[&[u64]]) -> Result<()> {
        let (first, shape) = (out.arguments(out.shape), out.shape.map(|len| len as u64));
        let all: SmallVec<[&[u64]; 8]> =
            [&first[..], &shape].into_iter().chain(arguments.iter().copied()).collect();
        self.launch(kernel, [(out.shape[0] * out.shape[1]).div_ceil(THREADS), THREADS], &all)
    }

    /// out = a·x + b·w·y, entry by entry. The operands are broadcast, and `out` may be one of them.
    pub fn axpby(&self, out: View, (a, x): (f64, View), (b, w, y): (f64, View, View)) -> Result<()> {
        let [x, y, w] = [x, y, w].map(|view| view.arguments(out.shape));
        self.for_each_entry(Kernel::Axpby, out, &[&[a.to_bits()], &x, &[b.to_bits()], &y, &w])
    }

    /// out += a·x.
    pub fn axpy(&self, out: View, a: f64, x: View) -> Result<()> {
        self.axpby(out, (1.0, out), (a, View::ONES, x))
    }

    /// out = a·x.
    pub fn scale(&self, out: View, a: f64, x: View) -> Result<()> {
        self.axpby(out, (a, x), (0.0, View::ONES, View::ONES))
    }

    /// Multiplies each entry by its weight.
    pub fn weigh(&self, x: View, weights: View) -> Result<()> {
        if weights.address == 0 { Ok(()) } else { self.axpby(x, (0.0, x), (1.0, weights, x)) }
    }

    /// It converts, if their types differ.
    pub fn copy(&self, out: View, x: View) -> Result<()> {
        self.scale(out, 1.0, x)
    }

    pub fn fill(&self, out: View, value: f64) -> Result<()> {
        self.scale(out, value, View::ONES)
    }

    /// out = a·out + b·x, with an a and a b for each column.
    pub fn axpby_columns(&self, out: View, x: View, coefficients: impl Fn(usize) -> [f64; 2]) -> Result<()> {
        pieces(0..out.shape[1], COEFFICIENTS).try_for_each(|own| {
            let mut pairs = [[0; 2]; COEFFICIENTS];
            pairs.iter_mut().zip(own.clone()).for_each(|(pair, k)| *pair = coefficients(k).map(f64::to_bits));
            let (out, x) = (out.columns(own.clone()), x.columns(own));
            self.for_each_entry(Kernel::AxpbyColumns, out, &[&x.arguments(out.shape), pairs.as_flattened()])
        })
    }

    /// The same with coefficients that are on the GPU, and are broadcast.
    pub fn axpby_entries(&self, out: View, x: View, [a, b]: [View; 2]) -> Result<()> {
        let [x, a, b] = [x, a, b].map(|view| view.arguments(out.shape));
        self.for_each_entry(Kernel::AxpbyEntries, out, &[&x, &a, &b])
    }

    /// Advances the scalars of conjugate gradients, which are compact and in `f64`.
    pub fn cg_scalars(&self, scalars: View, phase: CgPhase) -> Result<()> {
        let (phase, limits) = match phase {
            CgPhase::Momentum { is_first } => (0, [is_first.into(), 0.0]),
            CgPhase::Step { largest_square } => (1, [largest_square, 0.0]),
            CgPhase::Residual { tolerance, least_share } => (2, [tolerance, least_share]),
        };
        let arguments = [&[scalars.address, scalars.shape[1] as u64, phase][..], &limits.map(f64::to_bits)];
        self.launch(Kernel::CgScalars, [scalars.shape[1].div_ceil(THREADS), THREADS], &arguments)
    }

    /// For at most [`THREADS`] columns. It leaves that many entries alone at the start of the scratch memory.
    fn fold(&self, out: View, [x, y]: [View; 2], is_largest: bool) -> Result<()> {
        let launch = |out: View, x: View, y: View| {
            let (shape, kind) = (x.shape.map(|len| len as u64), [is_largest.into()]);
            let arguments =
                [&out.arguments(out.shape)[..], &shape, &x.arguments(x.shape), &y.arguments(x.shape), &kind];
            self.launch(Kernel::FoldColumns, [out.shape[0], THREADS], &arguments)
        };
        let [rows, columns] = x.shape;
        let room = (self.0.scratch_len - THREADS) / columns;
        let blocks = rows.div_ceil(THREADS / columns * FOLDED).min(room).min(BLOCKS);
        if blocks <= 1 {
            return launch(out, x, y);
        }
        let parts = View::of(self.scratch()?).rows(THREADS..THREADS + blocks * columns).reshaped(columns);
        launch(parts, x, y).and_then(|()| launch(out, parts, View::ONES))
    }

    fn fetch(&self, out: &mut [f64], views: [View; 2], is_largest: bool) -> Result<()> {
        let scratch = self.scratch()?;
        pieces(0..out.len(), THREADS).try_for_each(|own| {
            let row = View::of(scratch).rows(0..own.len()).transposed();
            self.fold(row, views.map(|view| view.columns(own.clone())), is_largest)?;
            Ok(scratch.device().download(0, &mut out[own])?)
        })
    }

    /// Writes the dot product of each column into a row.
    pub fn dots_into(&self, out: View, x: View, y: View) -> Result<()> {
        pieces(0..out.shape[1], THREADS).try_for_each(|own| {
            self.fold(out.columns(own.clone()), [x, y].map(|view| view.columns(own.clone())), false)
        })
    }

    /// Waits for the dot product of each column.
    pub fn dots(&self, out: &mut [f64], x: View, y: View) -> Result<()> {
        self.fetch(out, [x, y], false)
    }

    /// Waits for the largest magnitude in each column, which is NaN if an entry is.
    pub fn largest(&self, out: &mut [f64], x: View) -> Result<()> {
        self.fetch(out, [x, View::ONES], true)
    }

    /// out = alpha·a·b + beta·out. It suits a result with few columns.
    pub fn gemm(&self, out: View, alpha: f64, [a, b]: [View; 2], beta: f64) -> Result<()> {
        self.banded_gemm(out, alpha, [a, b], beta, a.shape[1] as isize)
    }

    /// The same with the lower triangle of a square, or with the transpose of that.
    pub fn multiply_lower(
        &self,
        out: View,
        alpha: f64,
        [lower, x]: [View; 2],
        beta: f64,
        transposes: bool,
    ) -> Result<()> {
        match transposes {
            true => self.banded_gemm(out.reversed(), alpha, [lower.antitransposed(), x.reversed()], beta, 0),
            false => self.banded_gemm(out, alpha, [lower, x], beta, 0),
        }
    }

    /// The same with the symmetric matrix that has this triangle.
    pub fn multiply_symmetric(&self, out: View, alpha: f64, [lower, x]: [View; 2], beta: f64) -> Result<()> {
        self.multiply_lower(out, alpha, [lower, x], beta, true)?;
        self.banded_gemm(out, alpha, [lower, x], 1.0, -1)
    }

    fn banded_gemm(&self, out: View, alpha: f64, [a, b]: [View; 2], beta: f64, band: isize) -> Result<()> {
        let (shape @ [rows, columns], inner) = (out.shape, a.shape[1]);
        assert!(a.shape[0] == rows && b.shape == [inner, columns], "{a:?} times {b:?} is not {out:?}");
        let tiles = rows.div_ceil(TILE[0]) * columns.div_ceil(TILE[1]);
        if tiles == 0 {
            return Ok(());
        }
        let most = (BLOCKS / tiles).min(self.0.scratch_len / (rows * columns)).min(inner / SHORTEST_SPLIT);
        let span = inner.div_ceil(most.max(1)).next_multiple_of(TILE[0]).max(1);
        let splits = inner.div_ceil(span).max(1);
        let launch = |out: View, beta: f64| {
            let sizes =
                [rows as u64, columns as u64, inner as u64, span as u64, band as u64, alpha.to_bits()];
            let [out, left, right] = [out, a, b].map(|view| view.arguments(view.shape));
            let kernel = if a.is_single { Kernel::GemmF32 } else { Kernel::GemmF64 };
            self.launch(
                kernel,
                [tiles * splits, GEMM_THREADS],
                &[&out, &sizes, &left, &right, &[beta.to_bits()]],
            )
        };
        if splits == 1 {
            return launch(out, beta);
        }
        let parts = View::of(self.scratch()?).rows(0..splits * shape[0] * columns).reshaped(columns);
        launch(parts, 0.0)?;
        self.for_each_entry(Kernel::AddSplits, out, &[&[parts.address, splits as u64, beta.to_bits()]])
    }

    /// Replaces x with L⁻¹·x. It reads nothing above the diagonal.
    pub fn solve_lower(&self, lower: View, x: View) -> Result<()> {
        let size = x.shape[0];
        pieces(0..size, DIAGONAL).try_for_each(|own| {
            let (panel, known, rest) = (lower.columns(own.clone()), x.rows(own.clone()), own.end..size);
            let [tile, solved] = [panel.rows(own.clone()), known].map(|view| view.arguments(view.shape));
            self.launch(Kernel::Substitute, [x.shape[1], DIAGONAL], &[&solved, &[own.len() as u64], &tile])?;
            self.gemm(x.rows(rest.clone()), -1.0, [panel.rows(rest), known], 1.0)
        })
    }

    /// The same with L⁻ᵀ.
    pub fn solve_lower_transposed(&self, lower: View, x: View) -> Result<()> {
        self.solve_lower(lower.antitransposed(), x.reversed())
    }

    /// Makes one more column of a panel of a pivoted Cholesky factor, as `choose_pivot` describes. The vectors are compact
    /// and in `f64`.
    pub fn pivot(
        &self,
        (panel, done): (View, usize),
        lower: View,
        [left, scale, pivot]: [View; 3],
        tolerance: f64,
    ) -> Result<()> {
        let rows = panel.shape[0];
        let choice = [pivot.address, left.address, scale.address, rows as u64, tolerance.to_bits()];
        self.launch(Kernel::ChoosePivot, [1, THREADS], &[&choice])?;
        let [panel, lower] = [panel, lower].map(|view| view.arguments(view.shape));
        let arguments = [&panel[..], &[rows as u64, done as u64], &lower, &[left.address, pivot.address]];
        self.launch(Kernel::PivotColumn, [rows.div_ceil(THREADS), THREADS], &arguments)
    }

    /// Writes the first rows of matrix·x.
    pub fn sparse_product(&self, out: View, matrix: Sparse<'_>, x: View) -> Result<()> {
        let Sparse { starts, indices, weights } = matrix;
        assert!(out.shape[0] <= starts.map_or(indices.shape[0], |starts| starts.shape[0] - 1));
        let arrays = [
            starts.map_or(0, |starts| starts.device().address()),
            indices.shape[1..].iter().product::<usize>() as u64,
            indices.device().address(),
            weights.map_or(0, |weights| weights.device().address()),
        ];
        self.for_each_entry(Kernel::SparseProduct, out, &[&x.arguments([x.shape[0], out.shape[1]]), &arrays])
    }

    /// Multiplies each row of x by its weight, and by the Jacobian of the softmax that has these probabilities.
    pub fn softmax_jacobian(&self, x: View, probabilities: View, weights: View) -> Result<()> {
        let [own, probabilities, weights] = [x, probabilities, weights].map(|view| view.arguments(x.shape));
        let arguments = [&own[..], &x.shape.map(|len| len as u64), &probabilities, &weights];
        self.launch(Kernel::SoftmaxJacobian, [x.shape[0].div_ceil(THREADS), THREADS], &arguments)
    }

    /// Replaces each entry by a function of it.
    pub fn entrywise(&self, x: View, function: Entrywise) -> Result<()> {
        self.for_each_entry(Kernel::Entrywise, x, &[&[function as u64, Entrywise::MOST.to_bits()]])
    }
}
