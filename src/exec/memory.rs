//! Amounts of memory, in each place that has some.

use std::borrow::Borrow;
use std::ops::{Add, Sub};
use std::sync::Arc;

use keopsc_runtime::cuda::Gpu;
use smallvec::SmallVec;

/// A GPU, or the host.
pub type Place<'a> = Option<&'a Arc<Gpu>>;

/// Bytes on the host and on each GPU. A sum is for things that exist together, and stops at `usize::MAX`.
#[derive(Clone, Debug, Default)]
pub struct Memory {
    pub host: usize,
    /// By ordinal.
    gpus: SmallVec<[usize; 2]>,
}

impl Memory {
    pub fn host(bytes: usize) -> Self {
        Self { host: bytes, gpus: SmallVec::new() }
    }

    /// An array of this shape on the host.
    pub fn of<T>(shape: &[usize]) -> Self {
        Self::host(shape.iter().fold(size_of::<T>(), |bytes, &len| bytes.saturating_mul(len)))
    }

    /// The same, but for one place.
    pub fn with(mut self, place: Place<'_>, bytes: usize) -> Self {
        let Some(ordinal) = place.map(|gpu| gpu.ordinal()) else { return Self { host: bytes, ..self } };
        self.gpus.resize(self.gpus.len().max(ordinal + 1), 0);
        self.gpus[ordinal] = bytes;
        self
    }

    /// The host's bytes, on a GPU instead.
    pub fn on_gpu(self, gpu: &Arc<Gpu>) -> Self {
        Self::default().with(Some(gpu), self.host)
    }

    pub fn on(&self, place: Place<'_>) -> usize {
        place.map_or(self.host, |gpu| self.gpus.get(gpu.ordinal()).copied().unwrap_or(0))
    }

    /// The most in any one place.
    pub fn largest(&self) -> usize {
        self.gpus.iter().copied().fold(self.host, usize::max)
    }

    /// For things that never exist together.
    pub fn max(self, other: &Self) -> Self {
        self.zip(other, usize::max)
    }

    pub fn min(self, other: &Self) -> Self {
        self.clone() - &(self - other)
    }

    pub fn fits(&self, budget: &Self) -> bool {
        let mut gpus = self.gpus.iter().zip(budget.gpus.iter().chain(std::iter::repeat(&0)));
        self.host <= budget.host && gpus.all(|(bytes, budget)| bytes <= budget)
    }

    fn zip(mut self, other: &Self, combine: impl Fn(usize, usize) -> usize) -> Self {
        self.host = combine(self.host, other.host);
        for (ordinal, &bytes) in other.gpus.iter().enumerate() {
            self.gpus.resize(self.gpus.len().max(ordinal + 1), 0);
            self.gpus[ordinal] = combine(self.gpus[ordinal], bytes);
        }
        self
    }
}

impl<M: Borrow<Self>> Add<M> for Memory {
    type Output = Self;

    fn add(self, other: M) -> Self {
        self.zip(other.borrow(), usize::saturating_add)
    }
}

impl Sub<&Self> for Memory {
    type Output = Self;

    fn sub(self, other: &Self) -> Self {
        self.zip(other, usize::saturating_sub)
    }
}
