//! The Sinkhorn divergence between two clouds of 5000 points, and the flow of one onto the other along its gradient.
//!
//!     cargo run --release --example sinkhorn

mod common;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use common::{Result, megabytes, normal, peak_memory, picture, read_points};
use keopsc::ndarray::{Array2, Axis, concatenate};
use keopsc::solve::{Cloud, Sinkhorn};
use keopsc::{Device, Engine};

const PICTURE_SIDE: usize = 240;

/// Moves a sphere onto a torus, and draws each step.
#[derive(Parser)]
struct Options {
    /// auto, cpu, interpreter, cuda, or GPUs as cuda:0,1,2
    #[arg(long, default_value = "auto")]
    device: Device,
    #[arg(long, default_value_t = 5000)]
    points: usize,
    /// Read the two clouds, with a point on each line and commas between coordinates
    #[arg(long, num_args = 2, value_names = ["X", "Y"])]
    clouds: Option<Vec<PathBuf>>,
    #[arg(long, default_value_t = 0.05)]
    blur: f64,
    /// The share of the way to its target that a point goes in a step
    #[arg(long, default_value_t = 0.6)]
    rate: f32,
    /// Take a fixed schedule with this ratio between blurs, as GeomLoss does
    #[arg(long)]
    scaling: Option<f64>,
    #[arg(long, default_value_t = 4)]
    steps: usize,
    /// Where the picture of 3-D clouds goes
    #[arg(short, long, value_name = "FILE", default_value = "target/sinkhorn.png")]
    output: PathBuf,
}

fn main() -> ExitCode {
    common::exit_code(run(&Options::parse()))
}

fn run(options: &Options) -> Result<()> {
    let read = |path| -> Result<Array2<f32>> {
        Ok(read_points(&std::fs::read_to_string(path)?)?.mapv(|at| at as f32))
    };
    let (mut x, y) = match &options.clouds {
        Some(paths) => (read(&paths[0])?, read(&paths[1])?),
        None => (sphere(options.points), torus(options.points)),
    };
    let (engine, target) = (Engine::new(options.device.clone())?, Cloud::new(&y));
    let sinkhorn = options.scaling.into_iter().fold(Sinkhorn::new(options.blur), Sinkhorn::scaling);
    let mut plan = sinkhorn.gradients([true, false]).plan(&engine, &Cloud::new(&x), &target)?;
    println!("on the {} engine, in {}", plan.costs().engine(), megabytes(plan.costs().planned_bytes()));

    // Each point keeps the colour of where it starts.
    let (levels, mut frames) = (x.column(0).mapv(|at| f64::from(0.62 + at)).to_vec(), Vec::new());
    for step in 0..options.steps {
        if x.ncols() == 3 {
            frames.push(picture::scatter(x.view(), &levels, 0.55, PICTURE_SIDE, 1));
        }
        let start = Instant::now();
        let result = plan.run(&Cloud::new(&x), &target)?;
        let (seconds, outcome) = (start.elapsed().as_secs_f64(), result.outcome());
        let gradient = result.point_gradients()[0].ok_or("the gradient was asked for")?;
        println!(
            "step {step}: divergence {:.7}, gradient norm {:.6e}, {} iterations, residual {:.1e}, {seconds:.4} s",
            result.value(),
            gradient.pow2().sum().sqrt(),
            outcome.iterations(),
            outcome.residual()
        );
        x.scaled_add(-options.rate * gradient.nrows() as f32, &gradient);
    }
    if !frames.is_empty() {
        picture::write(
            concatenate(Axis(1), &frames.iter().map(|frame| frame.view()).collect::<Vec<_>>())?.view(),
            &options.output,
        )?;
    }
    println!("{}", peak_memory());
    Ok(())
}

fn sphere(count: usize) -> Array2<f32> {
    let directions = normal::<f32, _>((count, 3), 1);
    0.3 * &directions / directions.pow2().sum_axis(Axis(1)).sqrt().insert_axis(Axis(1))
}

/// Tilted towards the viewer.
fn torus(count: usize) -> Array2<f32> {
    let point = |angles: keopsc::ndarray::ArrayView1<'_, f32>| {
        let ((sin, cos), (height, outward)) = ((10.0 * angles[0]).sin_cos(), (10.0 * angles[1]).sin_cos());
        let radius = 0.4 + 0.1 * outward;
        [radius * cos, 0.7 * radius * sin + 0.07 * height, 0.07 * height - 0.7 * radius * sin]
    };
    normal::<f32, _>((count, 2), 2).outer_iter().map(point).collect::<Vec<_>>().into()
}
