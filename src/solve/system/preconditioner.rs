//! The preconditioner F·Fᵀ + V: a low rank, and Vecchia's approximation of what that leaves of K + D.
//!
//! The first suits smooth kernels and the second rough ones. V⁻¹ = Wᵀ·W for a sparse W, and Woodbury's identity joins them.

use faer::MatMut;
use faer::reborrow::{Reborrow, ReborrowMut};

use super::low_rank::LowRank;
use super::resident::Resident;
use super::whitening::Whitening;
use crate::api::Engine;
use crate::base::Result;
use crate::exec::cuda::blas::View;
use crate::exec::{Buffer, Memory, pieces};
use crate::linalg::dense::{self, Dense, Packed, Update, matrix, matrix_mut};
use crate::linalg::{Preconditioner, Vectors};
use crate::solve::kernel::Checked;
use crate::solve::planner::{Allowance, Planner};
use crate::solve::points::Points;
use crate::solve::random::Random;
use crate::solve::status::Stage;
use crate::solve::vecchia::{self, NEIGHBORS, Search, SetBlocks, condition, members};

const DEFAULT_RANK: usize = 512;
/// A shift below this many rounding errors of the trace would be lost in the products with F.
const LEAST_SHIFT: f64 = 64.0;
/// The low rank is enough if it leaves a trace of no more than this many shifts.
const ENOUGH: f64 = 8.0;
/// The rows of W·F that are made at a time.
const PANEL: usize = 512;

/// The sizes that are not stated shrink with the budget.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sizes {
    pub rank: Option<usize>,
    pub neighbors: Option<usize>,
    pub seed: u64,
}

/// The factor of I + Fᵀ·V⁻¹·F, with vectors of its size and of K's.
type Woodbury = (Packed<f64>, [Buffer<f64>; 2]);

pub struct LowRankVecchia<'a> {
    engine: Engine,
    allowance: Allowance,
    kernel: Checked<f64>,
    x: Points<'a, f64>,
    most: usize,
    seed: u64,
    columns: usize,
    search: Search,
    low_rank: Option<LowRank>,
    /// Absent if K is indefinite, when the preconditioner is the identity.
    whitening: Option<Whitening>,
    woodbury: Option<Woodbury>,
    vectors: Vectors,
    /// A copy of its factors, if the vectors are on a GPU.
    resident: Option<Resident>,
}

impl<'a> LowRankVecchia<'a> {
    pub fn plan(
        planner: &mut Planner<'_>,
        kernel: &Checked<f64>,
        x: &Points<'a, f64>,
        (vectors, columns): (&Vectors, usize),
        sizes: Sizes,
    ) -> Result<Self> {
        let (len, size, engine) = (x.len(), x.len().saturating_mul(kernel.block), planner.engine);
        vecchia::check_sizes(size, sizes.neighbors.unwrap_or(0))?;
        let most = sizes
            .rank
            .map_or(planner.allow(DEFAULT_RANK), |rank| rank.saturating_mul(kernel.block))
            .min(size);
        let neighbors = sizes.neighbors.unwrap_or(planner.allow(8 * NEIGHBORS).min(NEIGHBORS));
        let neighbors = if kernel.block == 1 { neighbors.min(len - 1) } else { 0 };
        planner.uses_faer = true;
        planner.reserve(LowRank::memory(size, most) + Memory::host(Packed::<f64>::bytes(most)));
        planner.reserve(
            Memory::of::<[u32; 3]>(&[size, neighbors + 1])
                + Memory::of::<f64>(&[size.saturating_add(most), columns]),
        );
        if let Some(blas) = &vectors.0 {
            planner.reserve(Resident::memory(blas, [size, neighbors + 1, most, columns]));
        }
        let mut search = None;
        let allowance = planner.defer(&engine.devices()[0], |planner| {
            LowRank::plan(planner, kernel, x, most)?;
            search = Some(planner.temporary(|planner| {
                planner.reserve(Memory::of::<usize>(&[len]));
                Search::plan(planner, kernel, [len, len], neighbors)
            })?);
            planner.temporary(|planner| Self::blocks(planner, kernel, [len, neighbors + 1, most]))?;
            planner.reserve(Memory::of::<f64>(&[PANEL.min(size), most]));
            Ok(())
        })?;
        let (engine, kernel, x, search) =
            (engine.clone(), kernel.clone(), x.clone(), search.expect("it was planned"));
        Ok(Self {
            engine,
            allowance,
            kernel,
            x,
            most,
            seed: sizes.seed,
            columns,
            search,
            low_rank: None,
            whitening: None,
            woodbury: None,
            vectors: vectors.clone(),
            resident: None,
        })
    }

    fn blocks(
        planner: &mut Planner<'_>,
        kernel: &Checked<f64>,
        [len, size, rank]: [usize; 3],
    ) -> Result<SetBlocks> {
        planner.reserve(Memory::of::<f64>(&[planner.engine.pool().threads(), size, rank]));
        SetBlocks::new(planner, kernel, [len, size])
    }

    /// The trace of K, once it has a diagonal.
    pub fn trace(&self) -> f64 {
        self.low_rank.iter().flat_map(|low_rank| low_rank.diagonal.iter()).sum()
    }

    /// Takes D, as a function of the row. Later calls reuse F and the neighbours.
    pub fn set_diagonal(&mut self, diagonal: &(dyn Fn(usize) -> f64 + Sync)) -> Result<()> {
        let new = || LowRank::new(&self.allowance, &self.kernel, &self.x, self.most, self.seed);
        let low_rank = self.low_rank.take().map_or_else(new, Ok)?;
        let (low_rank, size) = (self.low_rank.insert(low_rank), self.x.len() * self.kernel.block);
        let floor =
            (LEAST_SHIFT * f64::EPSILON * low_rank.diagonal.iter().sum::<f64>()).max(f64::EPSILON.powi(8));
        let shift = |row| diagonal(row).max(floor);
        let least = (0..size).map(shift).fold(f64::INFINITY, f64::min);
        let (known, ..) = (self.whitening.take(), self.woodbury.take(), self.resident.take());
        low_rank.grow(&self.allowance, &self.kernel, &self.x, (self.most, least))?;
        if low_rank.is_indefinite() || !dense::is_finite(&low_rank.left) {
            return Ok(());
        }
        let count = if low_rank.remainder() <= ENOUGH * least { 1 } else { self.search.neighbors + 1 };
        let mut whitening =
            known.filter(|known| known.sets.shape[1] == count).map_or_else(|| self.find_sets(count), Ok)?;
        self.regress(&mut whitening, &shift)?;
        self.woodbury = self.join(&whitening)?;
        self.whitening = self.woodbury.is_some().then_some(whitening);
        if let (Some(blas), Some(whitening), Some(low_rank), Some((factor, _))) =
            (&self.vectors.0, &self.whitening, &self.low_rank, &self.woodbury)
        {
            let workers = (blas, &self.allowance.meter.allocator);
            self.resident = Some(Resident::new(workers, (whitening, low_rank, factor), self.columns)?);
        }
        Ok(())
    }

    fn find_sets(&self, count: usize) -> Result<Whitening> {
        let (size, allocator) = (self.x.len() * self.kernel.block, &self.allowance.meter.allocator);
        let mut sets = allocator.zeros(&[size, count], "the neighbours")?;
        if count == 1 {
            sets.iter_mut().zip(0..).for_each(|(set, row)| *set = row);
        } else {
            let order = Random(self.seed).permutation(size);
            self.search.run(&self.kernel, (&self.x, &|place| order[place]), (0..size, size), &mut sets)?;
        }
        Ok(Whitening { sets, weights: allocator.zeros(&[size, count], "the preconditioner")? })
    }

    /// Finds W. A point whose block is not positive definite stands alone.
    fn regress(
        &self,
        Whitening { sets, weights }: &mut Whitening,
        shift: &(dyn Fn(usize) -> f64 + Sync),
    ) -> Result<()> {
        let (low_rank, pool, [len, size]) = (
            self.low_rank.as_ref().expect("it was made"),
            self.engine.pool(),
            [sets.shape[0], sets.shape[1]],
        );
        let alone = |row: usize| (low_rank.left[row].max(0.0) + shift(row)).sqrt().recip();
        if size == 1 {
            weights.iter_mut().enumerate().for_each(|(row, weight)| *weight = alone(row));
            return Ok(());
        }
        let rank = low_rank.rank;
        let mut blocks = self.allowance.planner().fit(("the preconditioner", ""), |planner| {
            Self::blocks(planner, &self.kernel, [len, size, rank])
        })?;
        let new = |_| self.allowance.meter.allocator.zeros::<f64>(&[size, rank], "a tile");
        let mut workers = (0..pool.threads()).map(new).collect::<Result<Vec<_>>>()?;
        for own in pieces(0..len, blocks.shape[0]) {
            self.allowance.watch.report(Stage::Factoring, own.start, len)?;
            let (sets, weights) = (&sets[own.start * size..own.end * size], &mut weights[own.start * size..]);
            let tasks = blocks
                .evaluate(&self.kernel, &self.x, sets)?
                .chunks_mut(size * size)
                .zip(sets.chunks(size))
                .zip(weights.chunks_mut(size));
            pool.for_each(&mut workers, own.len(), tasks, |rows, ((block, set), weights)| {
                members(set).for_each(|(place, point)| {
                    rows[place * rank..][..rank].copy_from_slice(low_rank.row(point))
                });
                let rows = faer::MatRef::from_row_major_slice(rows, size, rank);
                f64::multiply(
                    MatMut::from_column_major_slice_mut(block, size, size),
                    Update::Subtract,
                    rows,
                    rows.transpose(),
                );
                match condition(block, set, |point, _| shift(point), weights) {
                    Some(variance) => weights.iter_mut().for_each(|weight| *weight /= variance.sqrt()),
                    None => {
                        weights.fill(0.0);
                        weights[size - 1] = alone(set[size - 1] as usize);
                    }
                }
            });
        }
        Ok(())
    }

    fn join(&self, whitening: &Whitening) -> Result<Option<Woodbury>> {
        let (low_rank, pool, allocator) = (
            self.low_rank.as_ref().expect("it was made"),
            self.engine.pool(),
            &self.allowance.meter.allocator,
        );
        let (size, rank, watch) = (low_rank.left.len(), low_rank.rank, &self.allowance.watch);
        let (mut gram, mut panel) =
            (Packed::new(allocator, rank)?, allocator.zeros(&[PANEL.min(size), rank], "a panel")?);
        for own in pieces(0..if rank > 0 { size } else { 0 }, PANEL) {
            watch.pulse()?;
            let panel = &mut panel[..own.len() * rank];
            whitening.apply(pool, own.start, |row| low_rank.row(row), panel);
            gram.add_gram(pool, matrix(panel, rank));
        }
        drop(panel);
        let is_definite =
            dense::factor((pool, allocator), &mut gram.panels_mut(), 1.0, &watch.quiet().factoring())?
                .is_ok();
        let new = |rows| allocator.zeros(&[rows, self.columns], "the solver's vectors");
        Ok(is_definite.then_some((gram, [new(rank)?, new(size)?])))
    }

    /// The logarithm of its determinant. It is rank 0's that counts.
    pub fn log_determinant(&self) -> f64 {
        let of_w = self
            .whitening
            .iter()
            .flat_map(|own| own.weights.chunks(own.sets.shape[1]))
            .map(|weights| weights[weights.len() - 1].ln());
        2.0 * (self.woodbury.iter().flat_map(|(factor, _)| factor.diagonal()).map(f64::ln).sum::<f64>()
            - of_w.sum::<f64>())
    }

    /// Writes normal vectors whose covariance it is.
    pub fn sample(&mut self, random: &mut Random, out: &mut [f64]) -> Result<()> {
        out.fill_with(|| random.normal());
        if let (Some(whitening), Some((_, [small, _])), Some(low_rank)) =
            (&self.whitening, &mut self.woodbury, &self.low_rank)
        {
            whitening.invert(out);
            small.fill_with(|| random.normal());
            dense::multiply(
                self.engine.pool(),
                matrix_mut(out, self.columns),
                Update::Add,
                low_rank.factor(),
                matrix(small, self.columns),
            );
        }
        self.engine.ranks().broadcast(out)
    }
}

impl Preconditioner<f64> for LowRankVecchia<'_> {
    fn solve(&mut self, vectors: &Buffer<f64>, out: &mut Buffer<f64>) -> Result<()> {
        if vectors.on_device().is_some() {
            let Some(resident) = &self.resident else { return self.vectors.copy(out, vectors) };
            return resident.solve(View::of(vectors), View::of(out));
        }
        out.copy_from_slice(vectors);
        if let (Some(whitening), Some((factor, [small, scratch])), Some(low_rank)) =
            (&self.whitening, &mut self.woodbury, &self.low_rank)
        {
            let (pool, columns, features) = (self.engine.pool(), self.columns, low_rank.factor());
            if low_rank.rank > 0 {
                whitening.square(pool, out, scratch);
                let mut small = matrix_mut(small, columns);
                dense::multiply(
                    pool,
                    small.rb_mut(),
                    Update::Set,
                    features.transpose(),
                    matrix(out, columns),
                );
                factor.solve(pool, small.rb_mut());
                out.copy_from_slice(vectors);
                dense::multiply(pool, matrix_mut(out, columns), Update::Subtract, features, small.rb());
            }
            whitening.square(pool, out, scratch);
        }
        // Each rank has made its own.
        self.engine.ranks().broadcast(out)
    }
}
