//! Counts of calls to the stand-in driver.

use super::{counter, stand_in};

/// What some work has asked of the driver, from this thread.
#[derive(Debug)]
pub struct Traffic {
    pub calls: u64,
    pub waits: u64,
    /// Over the bus, both ways.
    pub bytes: u64,
    pub launches: u64,
}

pub fn traffic(work: impl FnOnce()) -> Option<Traffic> {
    let names = ["calls", "waits", "bytes_to_device", "bytes_to_host", "launches"];
    let read = || names.map(|name| counter(&format!("thread_{name}")).unwrap_or(0));
    let (before, (), after) = (read(), work(), read());
    let [calls, waits, up, down, launches] = std::array::from_fn(|k| after[k] - before[k]);
    stand_in().map(|_| Traffic { calls, waits, bytes: up + down, launches })
}
