//! Falkon's preconditioner: two Cholesky factors in one buffer.
//!
//! L·Lᵀ = K_MM + jitter·M·I, with pivoting, so L has a column only for each centre that adds something. The unknowns are
//! β = Lᵀ·α, and then any intercept. R·Rᵀ is the matrix of their normal equations, or an estimate of it. The buffer has
//! M + 1 rows of M + 2: L is in its lower triangle, and Rᵀ in the upper triangle that starts in its second column.

use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{MatMut, MatRef};

use crate::api::{Engine, Float};
use crate::base::{Error, ErrorKind, Result};
use crate::exec::{Allocator, Buffer, Memory, pieces};
use crate::linalg::dense::{
    self, Offload, PANEL, Packed, Pivots, Update, for_each_entry, matrix, matrix_mut, panels_of, row_blocks,
};
use crate::solve::matrix::Blocks;
use crate::solve::status::{Stage, Watch};

/// A centre adds nothing if the others leave no more than this many rounding errors of its diagonal entry.
const NOTHING: f64 = 64.0;
/// After a failure, R's diagonal is raised by these multiples of what rounding may have taken from it.
const RETRIES: [f64; 5] = [0.0, 1.0, 16.0, 256.0, 65536.0];

#[derive(Clone, Copy)]
pub enum Factor {
    L,
    R,
}

/// What R is made from.
pub enum Curvature<'c, T> {
    /// The Gram matrix of the features.
    Known(&'c Packed<T>),
    /// A weight for each row of K_MM, so that the centres stand in for all the points.
    OfCentres(&'c dyn Fn(usize) -> f64),
}

pub struct Factors<T> {
    engine: Engine,
    allocator: Allocator,
    pub offload: Option<Offload<T>>,
    values: Buffer<T>,
    /// The row of K_MM for each row of L.
    pub order: Vec<usize>,
    pub rank: usize,
    /// The rank, and 1 for an intercept.
    pub unknowns: usize,
    /// The least share of its diagonal entry that a centre adds to the others.
    pub smallest: f64,
    /// The mean of K_MM's diagonal.
    pub typical: f64,
    /// What is subtracted from the features, if anything.
    pub means: Vec<T>,
}

impl<T: Float> Factors<T> {
    /// With the scratch memory of making either factor.
    pub fn memory(size: usize) -> Memory {
        let (side, panel) = (size.saturating_add(1), size.min(PANEL - 1) + 1);
        let scratch =
            Memory::of::<T>(&[size.saturating_add(2 * panel), panel]).max(&Pivots::memory::<T>(size));
        Memory::of::<T>(&[side, side.saturating_add(1)]) + Memory::of::<usize>(&[3, side]) + scratch
    }

    /// Makes L, for `count` centres that give `size` rows. The inner error is for a matrix that is not semi-definite.
    pub fn new(
        (engine, allocator, offload): (&Engine, &Allocator, Option<&Offload<T>>),
        centres: &mut Blocks<'_, T>,
        [count, size]: [usize; 2],
        (jitter, has_intercept): (f64, bool),
        watch: &Watch,
    ) -> Result<Result<Self>> {
        let mut values = allocator.zeros(&[size + 1, size + 2], "the preconditioner")?;
        let mut square = matrix_mut(&mut values, size + 2).submatrix_mut(0, 0, size, size);
        let mut fill = |mut square: MatMut<'_, T>| -> Result<(f64, Vec<f64>)> {
            let typical = centres.fill_lower(&mut panels_of(square.rb_mut()), watch)? / size as f64;
            let shift = |row| {
                square[(row, row)] = square[(row, row)] + T::from_f64(jitter * count as f64);
                square[(row, row)].to_f64()
            };
            Ok((typical, (0..size).map(shift).collect()))
        };
        let (typical, diagonal) = fill(square.rb_mut())?;
        let (rule, report) = ((&diagonal[..], NOTHING * T::ROUNDING), &watch.factoring());
        let pivots =
            match offload.map(|offload| offload.factor_pivoted(square.rb_mut(), rule, report)).transpose()? {
                Some(Some(pivots)) => pivots,
                tried => {
                    tried.map(|_| fill(square.rb_mut())).transpose()?;
                    dense::factor_pivoted((engine.pool(), allocator), square.rb_mut(), rule, report)?
                }
            };
        if pivots.rank == 0 {
            // The kernel is 0, and any factor serves.
            square[(0, 0)] = T::from_f64(1.0);
        }
        let facts = [pivots.rank as f64, pivots.smallest, typical, pivots.lowest.0 as f64, pivots.lowest.1];
        let mut shared: Vec<_> = pivots.order.into_iter().map(|row| row as f64).chain(facts).collect();
        engine.ranks().broadcast(&mut shared).and_then(|()| engine.ranks().broadcast(&mut values))?;
        let (order, &[rank, smallest, typical, row, lowest]) =
            shared.split_last_chunk().expect("they were added");
        if lowest < -T::ROUNDING.cbrt() {
            let centre = row as usize / (size / count);
            let message =
                format!("the kernel matrix of the centres is not positive definite, at centre {centre}");
            return Ok(Err(
                Error::new(ErrorKind::Failed, message).advise("check the kernel's formula, or give a jitter")
            ));
        }
        let (order, smallest) = (
            order.iter().map(|&row| row as usize).collect(),
            if rank < size as f64 { 0.0 } else { smallest },
        );
        let (engine, allocator, rank) = (engine.clone(), allocator.clone(), (rank as usize).max(1));
        Ok(Ok(Self {
            engine,
            allocator,
            offload: offload.cloned(),
            values,
            order,
            rank,
            unknowns: rank + usize::from(has_intercept),
            smallest,
            typical,
            means: Vec::new(),
        }))
    }

    /// With an intercept, has the features centred on those of the centres. A wide kernel's first is nearly constant, and
    /// would cancel with it.
    pub fn centre(&mut self) {
        if self.unknowns == self.rank {
            return;
        }
        let (size, mut sums) = (self.order.len(), vec![0.0; self.rank]);
        for (row, line) in self.values.chunks(size + 2).take(size).enumerate() {
            sums.iter_mut().zip(&line[..=row]).for_each(|(sum, entry)| *sum += entry.to_f64());
        }
        self.means = sums.into_iter().map(|sum| T::from_f64(sum / size as f64)).collect();
    }

    /// The buffer of both factors.
    pub fn values(&self) -> &Buffer<T> {
        &self.values
    }

    pub fn get(&self, factor: Factor) -> MatRef<'_, T> {
        let whole = matrix(&self.values, self.order.len() + 2);
        match factor {
            Factor::L => whole.submatrix(0, 0, self.rank, self.rank),
            Factor::R => whole.submatrix(0, 1, self.unknowns, self.unknowns).transpose(),
        }
    }

    fn r_mut(values: &mut Buffer<T>, unknowns: usize) -> MatMut<'_, T> {
        let width = values.shape[1];
        matrix_mut(values, width).submatrix_mut(0, 1, unknowns, unknowns).transpose_mut()
    }

    /// Makes R. It only preconditions, so a diagonal that is too small for the precision is raised without changing the answer.
    pub fn set_penalty(&mut self, penalty: f64, curvature: Curvature<'_, T>, watch: &Watch) -> Result<()> {
        let (rank, unknowns) = (self.rank, self.unknowns);
        for multiple in RETRIES {
            if let Curvature::OfCentres(weight) = curvature
                && self.square_on_gpu(weight, watch)?.is_none()
            {
                self.square(weight, watch)?;
            }
            let mut lower = Self::r_mut(&mut self.values, unknowns);
            match curvature {
                Curvature::Known(gram) => {
                    (0..unknowns).for_each(|row| {
                        lower
                            .rb_mut()
                            .row_mut(row)
                            .iter_mut()
                            .zip(gram.row(row))
                            .for_each(|(to, from)| *to = *from)
                    });
                }
                Curvature::OfCentres(weight) if unknowns > rank => {
                    lower.rb_mut().row_mut(rank).fill(T::default());
                    lower[(rank, rank)] = T::from_f64((0..self.order.len()).map(weight).sum());
                }
                Curvature::OfCentres(_) => {}
            }
            for row in 0..unknowns {
                let entry = lower[(row, row)].to_f64() + if row < rank { penalty } else { 0.0 };
                let raised = entry * (1.0 + multiple * T::ROUNDING * unknowns as f64);
                lower[(row, row)] = T::from_f64(if entry > 0.0 { raised } else { 1.0 });
            }
            let (workers, panels) = ((self.engine.pool(), &self.allocator), &mut panels_of(lower));
            // The host has the last word.
            let offload = self.offload.as_ref().filter(|_| multiple < RETRIES[RETRIES.len() - 1]);
            let is_definite = match offload.map(|offload| offload.factor(panels, 0.0)).transpose()?.flatten()
            {
                Some(is_definite) => is_definite,
                None => dense::factor(workers, panels, 0.0, &watch.factoring())?.is_ok(),
            };
            if is_definite {
                return Ok(());
            }
        }
        Err(crate::linalg::cg::overflow())
    }

    /// As [`Self::square`], or `None` if that is the host's work.
    fn square_on_gpu(&mut self, weight: impl Fn(usize) -> f64, watch: &Watch) -> Result<Option<()>> {
        let (Some(offload), size, rank) = (&self.offload, self.order.len(), self.rank) else {
            return Ok(None);
        };
        offload.attempt(|| {
            let (mut sum, lower) = (offload.gram(rank, None)?, matrix(&self.values, size + 2));
            for rows in pieces(0..size, PANEL) {
                watch.report(Stage::Factoring, rows.start, size)?;
                let roots: Vec<_> =
                    self.order[rows.clone()].iter().map(|&row| T::from_f64(weight(row).sqrt())).collect();
                let entry = |own: usize, column| match rows.start + own {
                    row if column <= row => lower[(row, column)] * roots[own],
                    _ => T::default(),
                };
                let panel = sum.stage([rows.len(), rank.min(rows.end)], entry)?;
                sum.add(panel.transposed())?;
            }
            let mut lower = Self::r_mut(&mut self.values, rank);
            sum.finish(|row, line| {
                lower.rb_mut().row_mut(row).iter_mut().zip(line).for_each(|(to, from)| *to = *from)
            })
        })
    }

    /// Writes Lᵀ·W·L where Rᵀ will be.
    fn square(&mut self, weight: impl Fn(usize) -> f64, watch: &Watch) -> Result<()> {
        let (size, rank, panel) = (self.order.len(), self.rank, self.rank.min(PANEL));
        let mut scaled = self.allocator.zeros(&[size, panel], "a panel")?;
        let mut tiles = self.allocator.zeros(&[2, panel, panel], "a tile")?;
        for own in pieces(0..rank, PANEL) {
            watch.report(Stage::Factoring, own.start / PANEL, rank.div_ceil(PANEL))?;
            let (above, mut below) =
                matrix_mut(&mut self.values, size + 2).subrows_mut(0, size).split_at_row_mut(own.start);
            let (lower, width) = (below.rb(), own.len());
            let entry =
                |row, column| if column <= row { lower[(row, own.start + column)] } else { T::default() };
            let mut scaled = matrix_mut(&mut scaled[..lower.nrows() * width], width);
            for_each_entry(scaled.rb_mut(), |row, column, place| {
                *place = T::from_f64(entry(row, column).to_f64() * weight(self.order[own.start + row]));
            });
            let scaled = scaled.rb();

            // The diagonal tile of the result overlaps that of L, so it goes through a copy.
            let (mut diagonal, mut result) =
                matrix_mut(&mut tiles[..2 * width * width], width).split_at_row_mut(width);
            for_each_entry(diagonal.rb_mut(), |row, column, place| *place = entry(row, column));
            let others = row_blocks(above.subcols_mut(own.start + 1, width), PANEL);
            let tasks = [(own.start, result.rb_mut())].into_iter().chain(others);
            let count = own.start / PANEL + 1;
            self.engine.pool().in_parallel(count, tasks, |(start, mut tile): (_, MatMut<'_, T>)| {
                let columns = lower.subcols(start, tile.nrows());
                if start < own.start {
                    return T::multiply(tile, Update::Set, columns.transpose(), scaled);
                }
                let ((_, columns), (first, rest)) = (columns.split_at_row(width), scaled.split_at_row(width));
                T::multiply(tile.rb_mut(), Update::Set, diagonal.rb().transpose(), first);
                T::multiply(tile, Update::Add, columns.transpose(), rest);
            });
            let corner = below.rb_mut().submatrix_mut(0, own.start + 1, width, width);
            for_each_entry(corner, |row, column, place| {
                if row <= column {
                    *place = result[(row, column)];
                }
            });
        }
        Ok(())
    }

    /// Replaces the first rows of a matrix with F⁻¹ times them.
    pub fn solve(&self, factor: Factor, vectors: MatMut<'_, T>) {
        let whole = self.get(factor);
        let panel = |rows: std::ops::Range<usize>| whole.submatrix(rows.start, 0, rows.len(), rows.end);
        dense::solve_lower(self.engine.pool(), panel, vectors.subrows_mut(0, whole.nrows()));
    }

    /// The same with F⁻ᵀ.
    pub fn solve_transposed(&self, factor: Factor, vectors: MatMut<'_, T>) {
        let whole = self.get(factor);
        let panel = |rows: std::ops::Range<usize>| whole.submatrix(rows.start, 0, rows.len(), rows.end);
        dense::solve_lower_transposed(self.engine.pool(), panel, vectors.subrows_mut(0, whole.nrows()));
    }

    /// Row-major vectors that have a row for each unknown.
    pub fn view<'v>(&self, vectors: &'v mut [T]) -> MatMut<'v, T> {
        matrix_mut(vectors, vectors.len() / self.unknowns)
    }

    /// Writes α for these unknowns. `scratch` is of their size.
    pub fn expand(&self, beta: &[T], scratch: &mut [T], alpha: &mut [T]) {
        scratch.copy_from_slice(beta);
        self.solve_transposed(Factor::L, self.view(scratch));
        alpha.fill(T::default());
        let columns = beta.len() / self.unknowns;
        for (&row, values) in self.order[..self.rank].iter().zip(scratch.chunks(columns)) {
            alpha[row * columns..][..columns].copy_from_slice(values);
        }
    }

    /// The transpose of that. It leaves the intercept's row alone.
    pub fn project(&self, product: &[T], out: &mut [T]) {
        let columns = out.len() / self.unknowns;
        for (&row, values) in self.order[..self.rank].iter().zip(out.chunks_mut(columns)) {
            values.copy_from_slice(&product[row * columns..][..columns]);
        }
        self.solve(Factor::L, self.view(out));
    }
}
