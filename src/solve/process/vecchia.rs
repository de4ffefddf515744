//! Vecchia's likelihood: the product of each point's density given its neighbours.
//!
//! A term's derivative by its block has rank 1, so the gradient by the kernel is that of one batched product.

use std::sync::Arc;

use super::likelihood::{Gradient, Likelihood, Observations, Parameters, Terms, not_definite, nugget};
use crate::api::{Args, Engine, Operand};
use crate::base::Result;
use crate::exec::{Allocator, Buffer, Memory, pieces};
use crate::linalg::add_multiple;
use crate::solve::kernel::{COTANGENT, Checked, Kernel, VECTOR};
use crate::solve::planner::Planner;
use crate::solve::status::Watch;
use crate::solve::vecchia::{Search, SetBlocks, condition, members, solve_neighbors};

/// Neighbours are kept until the widths' proportions have changed by this factor.
const STALE: f64 = 1.2;

pub struct Vecchia {
    engine: Engine,
    watch: Watch,
    allocator: Allocator,
    /// The points that it covers, in the order of their conditioning.
    order: Arc<[usize]>,
    /// It takes every so many of the terms.
    pub stride: usize,
    search: Search,
    blocks: SetBlocks,
    gradient: Gradient,
    /// With the kernel that they were found for.
    sets: Option<(Buffer<u32>, Kernel)>,
}

impl Vecchia {
    /// It covers the first `len` points of an order.
    pub fn plan(
        planner: &mut Planner<'_>,
        learned: (&Checked<f64>, &[String]),
        len: usize,
        neighbors: usize,
    ) -> Result<Self> {
        let (kernel, size, engine) = (learned.0, neighbors.min(len - 1) + 1, planner.engine);
        planner.uses_faer = true;
        planner.reserve(Memory::of::<u32>(&[len, size + 2]));
        let (search, blocks) = (
            Search::plan(planner, kernel, [len, len], size - 1)?,
            SetBlocks::new(planner, kernel, [len, size])?,
        );
        planner.reserve(Memory::of::<f64>(&[blocks.shape[0], 3 * size + 3]));
        let vectors = Operand::placeholder(None, [blocks.shape[0], size, 1])?;
        let args = bind(kernel, [Operand::placeholder(None, blocks.shape)?, vectors.clone(), vectors]);
        let gradient = Gradient::plan(planner, &engine.devices()[0], learned, &args)?;
        let (engine, watch, allocator) = (engine.clone(), planner.watch.quiet(), planner.allocator());
        Ok(Self {
            engine,
            watch,
            allocator,
            order: Arc::new([]),
            stride: 1,
            search,
            blocks,
            gradient,
            sets: None,
        })
    }

    pub fn in_order(self, order: Arc<[usize]>) -> Self {
        Self { order, ..self }
    }
}

fn bind<'a>(kernel: &'a Checked<f64>, [points, left, right]: [Operand<'a, f64>; 3]) -> Args<'a, f64> {
    SetBlocks::bind(kernel, points).with(COTANGENT, left).j(VECTOR, right)
}

/// Whether two kernels have about the same nearest neighbours.
fn is_alike(old: &Kernel, new: &Kernel, widths: Option<Vec<f64>>) -> bool {
    let Some((widths, before)) = widths.zip(old.value("sigma")) else { return old == new };
    let changes = || widths.iter().zip(before.iter().cycle()).map(|(new, old)| (new / old).abs());
    changes().fold(0.0, f64::max) <= STALE * changes().fold(f64::INFINITY, f64::min)
}

impl Likelihood for Vecchia {
    fn prepare(&mut self, data: &Observations<'_>, kernel: &Kernel) -> Result<()> {
        let (checked, len) = (kernel.check(data.x.dim())?, self.order.len());
        if self.sets.as_ref().is_some_and(|(_, old)| is_alike(old, kernel, checked.widths())) {
            return Ok(());
        }
        self.sets = None;
        let mut sets = self.allocator.zeros(&[len, self.blocks.shape[1]], "the neighbours")?;
        self.search.run(&checked, (&data.x, &|place| self.order[place]), (0..len, len), &mut sets)?;
        self.sets = Some((sets, kernel.clone()));
        Ok(())
    }

    fn evaluate(&mut self, data: &Observations<'_>, at: &Parameters, with_gradient: bool) -> Result<Terms> {
        let ranks = self.engine.ranks().clone();
        let own = ranks.shard(self.order.len().div_ceil(self.stride));
        let mut terms = ranks.agree(self.sum(data, at, own, with_gradient))?;
        let mut sums = [terms.count, terms.quadratic, terms.log_determinant, terms.by_ratio];
        ranks.sum(&mut sums).and_then(|()| ranks.sum(&mut terms.by_kernel))?;
        [terms.count, terms.quadratic, terms.log_determinant, terms.by_ratio] = sums;
        Ok(terms)
    }

    fn coefficients(&mut self, data: &Observations<'_>) -> Result<Vec<f64>> {
        Ok(data.y.to_vec())
    }
}

impl Vecchia {
    fn sum(
        &mut self,
        data: &Observations<'_>,
        at: &Parameters,
        numbers: std::ops::Range<usize>,
        with_gradient: bool,
    ) -> Result<Terms> {
        let (kernel, [batch, size, _]) = (at.kernel.check(data.x.dim())?, self.blocks.shape);
        let (all, _) = self.sets.as_ref().expect("it was prepared");
        let new = |shape: &[usize]| self.allocator.zeros::<f64>(shape, "a batch of neighbours");
        let (mut left, mut right, mut parts) =
            (new(&[batch, size, 1])?, new(&[batch, size, 1])?, new(&[batch, 3])?);
        let mut sets = self.allocator.zeros::<u32>(&[batch, size], "a batch of neighbours")?;
        let mut terms =
            Terms { count: numbers.len() as f64, by_kernel: self.gradient.zeros(), ..Terms::default() };
        for own in pieces(numbers, batch) {
            self.watch.pulse()?;
            let sets = &mut sets[..own.len() * size];
            sets.chunks_mut(size)
                .zip(own.clone())
                .for_each(|(set, number)| set.copy_from_slice(&all[number * self.stride * size..][..size]));
            let blocks = self.blocks.evaluate(&kernel, &data.x, sets)?.chunks_mut(size * size);
            let tasks = blocks
                .zip(sets.chunks(size))
                .zip(left.chunks_mut(size).zip(right.chunks_mut(size)))
                .zip(parts.chunks_mut(3));
            self.engine.pool().in_parallel(own.len(), tasks, |(((block, set), (left, right)), parts)| {
                parts.copy_from_slice(
                    &term(data, at, (block, set), left, with_gradient.then_some(right))
                        .unwrap_or([f64::NAN; 3]),
                );
            });
            for parts in parts.chunks(3).take(own.len()) {
                terms.quadratic += parts[0];
                terms.log_determinant += parts[1];
                terms.by_ratio += parts[2];
            }
            if !(terms.quadratic + terms.log_determinant).is_finite() {
                return Err(not_definite());
            } else if with_gradient {
                left[own.len() * size..].fill(0.0);
                let [left, right] = [&left, &right].map(Operand::of_buffer);
                self.gradient
                    .add(&bind(&kernel, [self.blocks.points(), left, right]), &mut terms.by_kernel)?;
            }
        }
        Ok(terms)
    }
}

/// One point's quadratic term, its log-variance, and its slope in the ratio. The derivative by its block is left·rightᵀ.
fn term(
    data: &Observations<'_>,
    at: &Parameters,
    (block, set): (&mut [f64], &[u32]),
    left: &mut [f64],
    mut right: Option<&mut [f64]>,
) -> Option<[f64; 3]> {
    let (outputs, last, ratio) =
        (data.outputs(), set.len() - 1, |point: usize| at.ratio * data.noises[point]);
    let (mut squares, diagonal) = (0.0, block[block.len() - 1]);
    let variance = condition(block, set, |point, entry| nugget(ratio(point), entry), left)?;
    right.iter_mut().for_each(|right| right.fill(0.0));
    for output in 0..outputs {
        let values = members(set).map(|(place, point)| (place, data.y[point * outputs + output]));
        let residual: f64 = values.clone().map(|(place, value)| left[place] * value).sum();
        squares += residual * residual;
        if let Some(right) = &mut right {
            values.for_each(|(place, value)| right[place] += residual * value / (at.variance * variance));
        }
    }
    let by_ratio = right.map_or(0.0, |right| {
        right[last] = 0.0;
        solve_neighbors(block, &mut right[..last]);
        add_multiple(right, (squares / (at.variance * variance) - outputs as f64) / (2.0 * variance), left);
        let free = members(set).filter(|&(_, point)| nugget(ratio(point), diagonal) == ratio(point));
        free.map(|(place, point)| left[place] * right[place] * ratio(point)).sum()
    });
    Some([squares / variance, variance.ln(), by_ratio])
}
