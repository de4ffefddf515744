//! Counts the work of a run, reports it, and carries a cancellation to every thread.

use std::ops::ControlFlow;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use smallvec::SmallVec;

use crate::base::{Error, ErrorKind, Result, lock};
use crate::exec::diagnostics::PairKernel;

/// How far a run has come, in pairs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    done: u64,
    total: u64,
}

impl Progress {
    /// The pairs that have been visited, or skipped by pruning.
    pub fn done(self) -> u64 {
        self.done
    }

    /// The pairs that the run will visit or skip.
    pub fn total(self) -> u64 {
        self.total
    }
}

pub type ProgressCallback = dyn Fn(Progress) -> ControlFlow<()> + Send + Sync;

#[derive(Default)]
pub struct Monitor<'a> {
    callback: Option<&'a ProgressCallback>,
    total: u64,
    pub pairs: AtomicU64,
    pub skipped: AtomicU64,
    pub launches: AtomicU64,
    pub peak_bytes: AtomicU64,
    pub pair_kernels: Mutex<SmallVec<[PairKernel; 4]>>,
    cancelled: AtomicBool,
}

impl<'a> Monitor<'a> {
    pub fn new(callback: Option<&'a ProgressCallback>, total: u64) -> Self {
        Self { callback, total, ..Self::default() }
    }

    pub fn is_watched(&self) -> bool {
        self.callback.is_some()
    }

    pub fn add_pairs(&self, pairs: u64) {
        self.pairs.fetch_add(pairs, Relaxed);
    }

    pub fn add_skipped(&self, pairs: u64) {
        self.skipped.fetch_add(pairs, Relaxed);
    }

    /// Counts as skipped whatever has not been visited.
    pub fn skip_the_rest(&self) {
        self.skipped.store(self.total.saturating_sub(self.pairs.load(Relaxed)), Relaxed);
    }

    pub fn add_launch(&self) {
        self.launches.fetch_add(1, Relaxed);
    }

    pub fn add_gpu_launch(&self, launch: PairKernel) {
        self.add_launch();
        let mut entries = lock(&self.pair_kernels);
        match entries.iter_mut().find(|entry| entry.is_same(&launch)) {
            Some(entry) => entry.add(launch),
            None => entries.push(launch),
        }
    }

    pub fn note_bytes(&self, bytes: usize) {
        self.peak_bytes.fetch_max(bytes as u64, Relaxed);
    }

    /// Calls the callback. Only the thread that started the run does this.
    pub fn report(&self) {
        let done = self.pairs.load(Relaxed) + self.skipped.load(Relaxed);
        let progress = Progress { done: done.min(self.total), total: self.total };
        if self.callback.is_some_and(|callback| !self.is_cancelled() && callback(progress).is_break()) {
            self.cancel();
        }
    }

    /// Stops the other threads of a run that has failed.
    pub fn cancel(&self) {
        self.cancelled.store(true, Relaxed);
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancelled.load(Relaxed)
    }

    pub fn check(&self) -> Result<()> {
        if self.is_cancelled() {
            Err(Error::new(ErrorKind::Cancelled, "the run was cancelled"))
        } else {
            Ok(())
        }
    }
}
