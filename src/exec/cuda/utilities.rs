//! The module of `utilities.h`, which is loaded only by the calls that need it.

use std::sync::Arc;

use keopsc_runtime::cuda::{Gpu, Module};

use crate::base::Result;

const THREADS: usize = 256;

/// Loads it through the cache, and keeps it.
pub trait LoadUtilities: Sync {
    fn utilities(&self, gpu: &Arc<Gpu>) -> Result<Utilities>;
}

pub struct Utilities(pub Module);

impl Utilities {
    /// Its last argument is a structure of `len` words, which starts with these `words`.
    pub(super) fn launch(
        &self,
        name: &str,
        threads: usize,
        args: &[u64],
        (words, len): (&[u64], usize),
    ) -> Result<()> {
        let mut last = super::staging::Argument::from_slice(words);
        last.resize(len, 0);
        Ok(self.0.function(name)?.launch_with_struct(threads.div_ceil(THREADS), THREADS, args, &last)?)
    }
}

/// As the source has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    Single,
    Double,
    Index,
    Position,
}

impl Element {
    pub fn real<T>() -> Self {
        if size_of::<T>() == size_of::<f32>() { Self::Single } else { Self::Double }
    }
}
