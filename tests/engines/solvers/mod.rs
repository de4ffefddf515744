//! The solvers, against dense arithmetic. Their memory, and jobs on several devices, are tested in `tests/memory`.

mod bad_input;
mod estimator;
mod falkon;
mod kernels;
mod model;
mod operator;
mod process;
mod resident;
mod ridge;
mod sinkhorn;

use keopsc::ndarray::{self, Array2, concatenate, s};
use keopsc::solve::Storage;
use keopsc::{Engine, EngineKind};

use crate::support::arrays::{random, squared_distances};
use crate::support::engine;

/// The dimension and the outputs of most tests, which then share their compiled kernels.
const DIM: usize = 4;
const OUTPUTS: usize = 2;

fn cpu() -> &'static Engine {
    engine(EngineKind::Native)
}

/// How a kernel of narrow points is kept where there is room. A GPU never writes it.
fn with_room(kind: EngineKind) -> Storage {
    if kind == EngineKind::Cuda { Storage::Recomputed } else { Storage::Stored }
}

/// Points, and smooth targets with some noise.
fn data(len: usize, seed: u64) -> (Array2<f64>, Array2<f64>) {
    let x = random((len, DIM), seed);
    let y = (x.dot(&random((DIM, OUTPUTS), 1)) * 2.0).sin() + random((len, OUTPUTS), seed + 1) * 0.1;
    (x, y)
}

fn single(array: &Array2<f64>) -> Array2<f32> {
    array.mapv(|value| value as f32)
}

fn rms(array: &Array2<f64>) -> f64 {
    array.pow2().mean().unwrap().sqrt()
}

fn gaussian(x: &Array2<f64>, y: &Array2<f64>, sigma: f64) -> Array2<f64> {
    (squared_distances(x, y) / (-2.0 * sigma * sigma)).exp()
}

/// Gauss-Jordan elimination. A positive definite matrix needs no pivoting.
pub fn solve(matrix: &Array2<f64>, right: &Array2<f64>) -> Array2<f64> {
    let (size, mut both) = (matrix.nrows(), concatenate![ndarray::Axis(1), *matrix, *right]);
    for k in 0..size {
        let pivot = &both.row(k) / both[[k, k]];
        for mut row in both.outer_iter_mut() {
            let factor = row[k];
            row.scaled_add(-factor, &pivot);
        }
        both.row_mut(k).assign(&pivot);
    }
    both.slice_move(s![.., size..])
}
