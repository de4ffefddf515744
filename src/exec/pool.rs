//! Shares tasks among workers. The calling thread is the first of them.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use rayon::{ThreadPool, ThreadPoolBuilder};
use smallvec::SmallVec;

use crate::base::lock;

/// The most tasks that a worker takes at once.
const GRAIN: usize = 16;

/// The most workers in any pool's call.
static LIMIT: AtomicUsize = AtomicUsize::new(usize::MAX);

pub struct Pool {
    threads: usize,
    /// Started on first use, with the id of the process that owns it.
    helpers: Mutex<Option<(u32, Arc<ThreadPool>)>>,
}

impl Pool {
    pub fn new(threads: usize) -> Self {
        Self { threads, helpers: Mutex::new(None) }
    }

    /// One for each core, or fewer if `OMP_NUM_THREADS` says so, as it does in the workers of joblib and of torchrun.
    pub fn default_threads() -> usize {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        // It may list a number for each level of nesting. Like OpenMP, we pass over one that is not valid.
        let asked = std::env::var("OMP_NUM_THREADS")
            .ok()
            .and_then(|list| list.split(',').next()?.trim().parse().ok());
        asked.map_or(cores, |asked: std::num::NonZeroUsize| cores.min(asked.get()))
    }

    pub fn limit() -> &'static AtomicUsize {
        &LIMIT
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    fn helpers(&self) -> Option<Arc<ThreadPool>> {
        let mut helpers = lock(&self.helpers);
        // A forked child has the pool's memory but none of its threads, so it must neither use it nor shut it down.
        std::mem::forget(helpers.take_if(|(owner, _)| *owner != std::process::id()));
        if helpers.is_none() {
            match ThreadPoolBuilder::new()
                .num_threads(self.threads - 1)
                .thread_name(|k| format!("keopsc-{k}"))
                .build()
            {
                Ok(pool) => *helpers = Some((std::process::id(), Arc::new(pool))),
                Err(error) => {
                    keopsc_cache::warn!("running on one thread, since no other could be started: {error}")
                }
            }
        }
        helpers.as_ref().map(|(_, pool)| Arc::clone(pool))
    }

    /// The same as [`Self::for_each`], for tasks that need no memory of their own.
    pub fn in_parallel<I: Send>(
        &self,
        count: usize,
        tasks: impl Iterator<Item = I> + Send,
        work: impl Fn(I) + Sync,
    ) {
        self.for_each(&mut vec![(); self.threads()], count, tasks, |(), task| work(task));
    }

    /// Runs about `count` tasks, in any order. Which worker takes a task must not matter to its result.
    pub fn for_each<W: Send, I: Send>(
        &self,
        workers: &mut [W],
        count: usize,
        tasks: impl Iterator<Item = I> + Send,
        work: impl Fn(&mut W, I) + Sync,
    ) {
        let useful = workers.len().min(count.min(LIMIT.load(Relaxed)).max(1));
        let (first, others) = workers[..useful].split_first_mut().expect("there is a worker");
        let Some(helpers) = (useful > 1).then(|| self.helpers()).flatten() else {
            return tasks.for_each(|task| work(first, task));
        };
        let (tasks, grain) = (Mutex::new(tasks.fuse()), (count / (128 * useful)).clamp(1, GRAIN));
        let drain = |worker: &mut W| {
            loop {
                let taken: SmallVec<[I; GRAIN]> = lock(&tasks).by_ref().take(grain).collect();
                if taken.is_empty() {
                    break;
                }
                taken.into_iter().for_each(|task| work(worker, task));
            }
        };
        let (count, others) = (others.len(), Mutex::new(others.iter_mut()));
        let help = || {
            let worker = lock(&others).next();
            worker.into_iter().for_each(drain)
        };
        side_by_side(&helpers, count, &help, &mut || drain(first));
    }
}

/// It is not generic, so that rayon's machinery is compiled once.
fn side_by_side(helpers: &ThreadPool, count: usize, help: &(dyn Fn() + Sync), own: &mut dyn FnMut()) {
    helpers.in_place_scope(|scope| {
        (0..count).for_each(|_| scope.spawn(|_| help()));
        own();
    });
}

impl Drop for Pool {
    fn drop(&mut self) {
        std::mem::forget(lock(&self.helpers).take_if(|(owner, _)| *owner != std::process::id()));
    }
}
