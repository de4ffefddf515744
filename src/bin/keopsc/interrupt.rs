//! Ctrl-C, SIGTERM and SIGHUP. A thread of its own removes what is unfinished and ends the process, so the work need not
//! reach a point where it could stop.

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{fs, mem, thread};

use keopsc_runtime::{cc, signals};

static POSTPONED: Mutex<()> = Mutex::new(());
static UNFINISHED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

pub fn watch() {
    signals::report_file_faults();
    let (registered, is_registered) = std::sync::mpsc::channel::<()>();
    // Registering in the thread leaves the signals' default action in place if no thread can be had.
    let spawned = thread::Builder::new().name("signals".into()).stack_size(256 << 10).spawn(move || {
        if let Some(signal) = wait(signals::stopping(), || drop(registered)) {
            mem::forget(postpone());
            abandon_work();
            signals::die_by(signal);
        }
    });
    if spawned.is_ok() {
        _ = is_registered.recv();
    }
}

#[cfg(unix)]
fn wait(signals: Vec<i32>, on_registered: impl FnOnce()) -> Option<i32> {
    let signals = signal_hook::iterator::Signals::new(signals);
    on_registered();
    signals.ok()?.forever().next()
}

/// On Windows, `signal_hook` can only set a flag.
#[cfg(windows)]
fn wait(signals: Vec<i32>, on_registered: impl FnOnce()) -> Option<i32> {
    let last = std::sync::Arc::new(std::sync::atomic::AtomicUsize::new(0));
    signals
        .into_iter()
        .for_each(|signal| _ = signal_hook::flag::register_usize(signal, last.clone(), signal as usize));
    on_registered();
    loop {
        thread::sleep(std::time::Duration::from_millis(50));
        if let signal @ 1.. = last.load(std::sync::atomic::Ordering::Relaxed) {
            return Some(signal as i32);
        }
    }
}

/// While this is held, a signal waits.
pub fn postpone() -> MutexGuard<'static, ()> {
    POSTPONED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The files that a signal removes.
pub fn unfinished_files() -> MutexGuard<'static, Vec<PathBuf>> {
    UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Removes the unfinished files and stops the compilers. The process must end next.
pub fn abandon_work() {
    let files = unfinished_files();
    files.iter().for_each(|file| _ = fs::remove_file(file));
    mem::forget(files);
    cc::abandon_all();
}
