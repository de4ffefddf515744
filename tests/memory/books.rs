//! Counts the heap, and reads the stand-in's own books.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::driver::{counter, stand_in};

/// For the test harness, which allocates on its own threads.
pub const SLACK: usize = 8 << 10;

pub static LIVE: AtomicUsize = AtomicUsize::new(0);
pub static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call goes unchanged to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        PEAK.fetch_max(LIVE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

pub fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    stand_in();
    // The harness allocates while it reports the last test and starts the next.
    std::thread::sleep(std::time::Duration::from_millis(50));
    turn
}

pub fn device_resources() -> [Option<u64>; 7] {
    [
        "live_bytes",
        "live_allocations",
        "live_pinned",
        "live_modules",
        "live_streams",
        "live_events",
        "contexts",
    ]
    .map(counter)
}

pub fn holds_nothing() -> bool {
    device_resources().into_iter().flatten().all(|count| count == 0)
}

/// The most that the heap grows during some work.
pub fn heap_peak<R>(work: impl FnOnce() -> R) -> (usize, R) {
    let before = LIVE.load(Relaxed);
    PEAK.store(before, Relaxed);
    let result = work();
    (PEAK.load(Relaxed) - before, result)
}

/// Whether the slow, exhaustive form of each test is wanted.
pub fn is_full() -> bool {
    std::env::var_os("KEOPSC_TEST_FULL").is_some()
}
