//! The commands that run a solver: `keopsc fit`, `keopsc predict` and `keopsc transport`.

mod data;
mod features;
pub mod fit;
pub mod kernel;
pub mod predict;
mod score;
pub mod show;
mod summary;
mod targets;
mod test_table;
mod training_table;
pub mod transport;

use std::ops::ControlFlow;
use std::time::Duration;

use keopsc::solve::{Costs, Status};
use serde_json::{Value, json};

use crate::array::Array;
use crate::progress::Bar;

/// The shape of an array that has a row for each of `points`. Text may also give one column as a row.
fn shape_for(points: usize, array: &Array) -> Vec<usize> {
    if array.is_text() && array.shape == [1, points] { vec![points] } else { array.shape.clone() }
}

/// A solver's callback that draws `bar`.
fn drawing(bar: Option<Bar>) -> impl Fn(Status) -> ControlFlow<()> + Send + Sync + 'static {
    move |status| {
        if let Some(bar) = &bar {
            let (done, total) = (status.done(), status.total());
            let note = status
                .residual()
                .map(|residual| format!("{done} of at most {total}, residual {residual:.2e}"));
            bar.show(
                &status.stage().to_string(),
                done as f64 / total.max(1) as f64,
                &note.unwrap_or_default(),
            );
        }
        ControlFlow::Continue(())
    }
}

/// What the repeats of a job have cost.
#[derive(Default)]
struct Account {
    kernels_compiled: usize,
    compile_seconds: f64,
    best_seconds: Option<f64>,
}

impl Account {
    /// Adds a repeat, and gives the report so far.
    fn add(&mut self, costs: Costs, elapsed: Duration) -> Value {
        self.kernels_compiled += costs.kernels_compiled();
        self.compile_seconds += costs.compile_seconds();
        let seconds = (elapsed.as_secs_f64() - costs.compile_seconds()).max(0.0);
        self.best_seconds = Some(self.best_seconds.map_or(seconds, |best| best.min(seconds)));
        json!({
            "engine": costs.engine().to_string(),
            "kernels_compiled": self.kernels_compiled,
            "compile_seconds": self.compile_seconds,
            "run_seconds": self.best_seconds,
            "planned_bytes": costs.planned_bytes(),
            "peak_bytes": costs.peak_bytes(),
            "pairs_evaluated": costs.pairs_evaluated(),
        })
    }
}
