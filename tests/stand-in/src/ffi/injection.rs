//! Counts the driver's calls, and makes a chosen one fail.

use std::cell::Cell;
use std::sync::{LazyLock, Mutex};

use super::current;
use crate::{Status, config, lock};

#[derive(Default)]
struct Calls {
    made: u64,
    injected: u64,
    /// The number of the call that fails, and how.
    doomed: Option<(u64, Status)>,
}

/// `cuInit` refuses a variable that cannot be read.
static CALLS: LazyLock<Mutex<Calls>> =
    LazyLock::new(|| Mutex::new(Calls { doomed: config::failure().ok().flatten(), ..Calls::default() }));

thread_local! {
    static THREAD_CALLS: Cell<u64> = const { Cell::new(0) };
}

pub fn fail_at(n: u64, status: Status) {
    let mut calls = lock(&CALLS);
    calls.doomed = (n > 0).then(|| (calls.made.saturating_add(n), status));
}

pub fn counter(name: &str) -> Option<u64> {
    match name {
        "calls" => Some(lock(&CALLS).made),
        "thread_calls" => Some(THREAD_CALLS.get()),
        "injected" => Some(lock(&CALLS).injected),
        _ => None,
    }
}

/// Makes the call of the entry point `name`, unless it is the one to fail.
pub fn intercept(name: &str, call: impl FnOnce() -> Result<(), Status>) -> Result<(), Status> {
    // These describe errors or come from NVRTC.
    if name.starts_with("cuGet") {
        return call();
    }
    let Some(status) = count_call() else { return call() };
    let named = |words: &[&str]| words.iter().any(|word| name.contains(word));
    // Nobody could clean up after a release or a wait that did nothing.
    if named(&["Free", "Destroy", "Unload", "Release", "Synchronize"]) {
        call().ok();
    }
    let in_context = !named(&["cuInit", "cuDriver", "cuDevice", "Current"]);
    if status.is_sticky()
        && in_context
        && let Ok(context) = current()
    {
        context.poison(status);
    }
    Err(status)
}

fn count_call() -> Option<Status> {
    let calls = &mut *lock(&CALLS);
    calls.made += 1;
    THREAD_CALLS.set(THREAD_CALLS.get() + 1);
    let (_, status) = calls.doomed.take_if(|(number, _)| *number == calls.made)?;
    calls.injected += 1;
    Some(status)
}
