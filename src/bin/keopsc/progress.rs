//! A progress bar, shown only on a terminal and only once the work has proved long.

use std::io::{self, IsTerminal};
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use keopsc::{Float, Plan};

const QUIET_FOR: Duration = Duration::from_secs(1);
const STEPS: u64 = 10_000;

/// Dropping it clears the bar.
pub struct Bar(Arc<State>);

struct State {
    start: Instant,
    repeats: u64,
    repeats_done: AtomicU64,
    shown: OnceLock<ProgressBar>,
}

impl Bar {
    pub fn watch<T: Float>(plan: &mut Plan<T>, repeats: usize) -> Self {
        let state = Arc::new(State {
            start: Instant::now(),
            repeats: repeats as u64,
            repeats_done: AtomicU64::new(0),
            shown: OnceLock::new(),
        });
        if io::stderr().is_terminal() {
            let state = state.clone();
            plan.on_progress(move |progress| {
                state.show(progress.done() as f64 / progress.total().max(1) as f64);
                ControlFlow::Continue(())
            });
        }
        Self(state)
    }

    pub fn next_repeat(&self) {
        self.0.repeats_done.fetch_add(1, Ordering::Relaxed);
    }
}

impl State {
    fn show(&self, share_of_repeat: f64) {
        let elapsed = self.start.elapsed();
        if elapsed < QUIET_FOR {
            return;
        }
        let bar = self.shown.get_or_init(|| {
            let style = ProgressStyle::with_template("{wide_bar} {percent:>3}%  {elapsed} spent{msg}");
            let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
            ProgressBar::new(STEPS).with_style(style).with_elapsed(elapsed)
        });
        let share =
            (self.repeats_done.load(Ordering::Relaxed) as f64 + share_of_repeat) / self.repeats as f64;
        // The bar's own estimate would miss the work done before it appeared.
        if let Ok(left) = Duration::try_from_secs_f64(elapsed.as_secs_f64() * (1.0 - share) / share) {
            bar.set_message(format!(", {:#} left", HumanDuration(left)));
        }
        bar.set_position((share * STEPS as f64) as u64);
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        if let Some(bar) = self.0.shown.get() {
            bar.finish_and_clear();
        }
    }
}
