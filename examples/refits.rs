//! Ten Falkon fits in one process, with a linear kernel on wide data. None takes more memory than the first.
//!
//!     cargo run --release --example refits
//!
//! Each fit here starts from nothing, as in a search over settings. To change only the penalty, call `fit` again on one
//! plan, which is faster.

mod common;

use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use common::{Result, megabytes, normal, peak_memory};
use keopsc::ndarray::array;
use keopsc::solve::{Falkon, Kernel};
use keopsc::{Device, Engine};

const OUTPUTS: usize = 10;
/// Points, dimensions and centres.
const FULL_SIZE: [usize; 3] = [50_000, 51_000, 40_000];

/// Fits ten penalties, and plans the full size.
#[derive(Parser)]
struct Options {
    /// auto, cpu, interpreter, cuda, or GPUs as cuda:0,1,2
    #[arg(long, default_value = "auto")]
    device: Device,
    /// Divide the full size by this
    #[arg(long, default_value = "10")]
    shrink: std::num::NonZeroUsize,
}

fn main() -> ExitCode {
    common::exit_code(run(&Options::parse()))
}

fn run(options: &Options) -> Result<()> {
    let engine = Engine::new(options.device.clone())?;
    let falkon = |centres| Falkon::new(Kernel::linear()).centers(centres).max_iterations(10);

    // A plan reads no data, so one number can stand for X.
    let ([points, dim, centres], zero) = (FULL_SIZE, array![[0.0f32]]);
    let [x, y] = [dim, OUTPUTS].map(|width| zero.broadcast((points, width)).expect("it has one entry"));
    match falkon(centres).plan(&engine, x, y) {
        Ok(plan) => println!("the full size would need {} beside X", megabytes(plan.costs().planned_bytes())),
        Err(error) => println!("at the full size, {error}"),
    }

    let [points, dim, centres] = FULL_SIZE.map(|size| size / options.shrink);
    let (x, y) = (normal::<f32, _>((points, dim), 1), normal::<f32, _>((points, OUTPUTS), 2));
    println!("X is {points} by {dim} ({}), with {centres} centres", megabytes(x.len() * size_of::<f32>()));
    for step in 0..10 {
        let (penalty, start) = (1e-4 * 0.1f64.powf(f64::from(step) / 9.0), Instant::now());
        let mut plan = falkon(centres).plan(&engine, &x, &y)?;
        let (model, outcome) = plan.fit(penalty)?;
        let (seconds, error) =
            (start.elapsed().as_secs_f64(), (model.predict(&engine, &x)? - &y).pow2().mean());
        println!(
            "penalty {penalty:.1e}: {seconds:.2} s, residual {:.1e}, training error {:.4}, planned {}, {}",
            outcome.residual(),
            error.unwrap_or(0.0),
            megabytes(plan.costs().planned_bytes()),
            peak_memory()
        );
    }
    Ok(())
}
