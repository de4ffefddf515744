//! Running totals of work, for the driver, for each device and for the calling thread.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Clone, Copy)]
pub enum Counter {
    Launches,
    Instructions,
    Sectors,
    BytesToDevice,
    BytesToHost,
    OverlappedCopies,
    Waits,
    Reports,
}

/// In the order of [`Counter`].
const NAMES: [&str; 8] = [
    "launches",
    "instructions",
    "sectors",
    "bytes_to_device",
    "bytes_to_host",
    "overlapped_copies",
    "waits",
    "reports",
];

thread_local! {
    static THREAD_TOTALS: [Cell<u64>; NAMES.len()] = const { [const { Cell::new(0) }; NAMES.len()] };
}

#[derive(Default)]
pub struct Counters([AtomicU64; NAMES.len()]);

impl Counters {
    pub fn add(&self, counter: Counter, amount: u64) {
        self.0[counter as usize].fetch_add(amount, Relaxed);
    }

    pub fn add_to_thread(counter: Counter, amount: u64) {
        THREAD_TOTALS.with(|totals| totals[counter as usize].update(|total| total + amount));
    }

    /// The total called `name`, or the calling thread's part of it for `thread_name`.
    pub fn get(&self, name: &str) -> Option<u64> {
        let index = |name| NAMES.iter().position(|known| *known == name);
        match name.strip_prefix("thread_") {
            Some(name) => index(name).map(|i| THREAD_TOTALS.with(|totals| totals[i].get())),
            None => index(name).map(|i| self.0[i].load(Relaxed)),
        }
    }
}
