//! The reductions of dMaSIF on protein 1TII: it samples the surface, finds normals and curvatures, and trains a
//! convolution on batches of changing size, in flat memory.
//!
//!     cargo run --release --example protein_surface

mod common;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use common::{Result, normal, peak_memory, picture, read_atoms};
use keopsc::ndarray::{Array1, Array2, Axis, Ix2, s};
use keopsc::{Args, Device, Engine, Reduce, Reduction};

/// The surface is where the soft distance to the atoms has this value. Lengths are in ångströms.
const LEVEL: f32 = 1.05;
const SMOOTHNESS: f32 = 0.8;
const SAMPLES_FOR_AN_ATOM: usize = 20;
const RESOLUTION: f32 = 1.0;
const SCALE: f32 = 2.0;
const CHANNELS: usize = 8;
const PICTURE_SIDE: usize = 560;

/// Builds a protein's surface, draws its mean curvature, and trains a convolution to predict that.
#[derive(Parser)]
struct Options {
    /// auto, cpu, interpreter, cuda, or GPUs as cuda:0,1,2
    #[arg(long, default_value = "auto")]
    device: Device,
    /// Use only the first atoms
    #[arg(long, default_value_t = 5469)]
    atoms: usize,
    /// Training steps
    #[arg(long, default_value_t = 300)]
    steps: usize,
    /// Where the picture goes
    #[arg(short, long, value_name = "FILE", default_value = "target/surface.png")]
    output: PathBuf,
}

fn main() -> ExitCode {
    common::exit_code(run(&Options::parse()))
}

fn run(options: &Options) -> Result<()> {
    let (engine, all) = (Engine::new(options.device.clone())?, read_atoms()?.mapv(|at| at as f32));
    let atoms = all.slice(s![..options.atoms.min(all.nrows()), ..]);
    let atoms = &atoms - &atoms.mean_axis(Axis(0)).ok_or("there are no atoms")?;

    let start = Instant::now();
    let (x, normals) = sample_surface(&engine, &atoms)?;
    println!(
        "{} atoms give {} surface points in {:.2} s",
        atoms.nrows(),
        x.nrows(),
        start.elapsed().as_secs_f64()
    );
    let (frames, start) = (frames(&normals), Instant::now());
    let curvatures = mean_curvatures(&engine, &x, &frames)?;
    println!("curvatures in {:.2} s", start.elapsed().as_secs_f64());

    let shade =
        |(curvature, normal): (&f32, &f32)| f64::from((0.55 + 1.5 * curvature) * (0.7 + 0.3 * normal));
    let levels: Vec<f64> = curvatures.iter().zip(normals.column(2)).map(shade).collect();
    let reach = common::largest(x.slice(s![.., ..2])) as f32 * 1.03;
    let radius = (0.45 * RESOLUTION * PICTURE_SIDE as f32 / reach).ceil() as isize;
    picture::write(picture::scatter(x.view(), &levels, reach, PICTURE_SIDE, radius).view(), &options.output)?;

    train(&engine, &x, &frames, &curvatures, options.steps)?;
    println!("{}", peak_memory());
    Ok(())
}

fn matrix(engine: &Engine, reduction: &Reduction, args: &Args<'_, f32>) -> Result<Array2<f32>> {
    Ok(engine.run(reduction, args)?.into_dimensionality::<Ix2>()?)
}

/// Moves points around the atoms onto the level set, and keeps one in each cell of a grid. Returns their normals too.
fn sample_surface(engine: &Engine, atoms: &Array2<f32>) -> Result<(Array2<f32>, Array2<f32>)> {
    // One pass gives the soft distance and its slope: the largest exponent, then sums relative to it.
    let soft = Reduction::weighted(Reduce::MaxSumShiftExp, "-Norm2(x-a)/s", "Concat(1,Normalize(x-a))")?;
    let owners: Vec<usize> =
        (0..atoms.nrows() * SAMPLES_FOR_AN_ATOM).map(|point| point / SAMPLES_FOR_AN_ATOM).collect();
    let mut x = atoms.select(Axis(0), &owners) + 2.0 * normal::<f32, _>((owners.len(), 3), 1);
    let (mut cells, mut normals) = (BTreeMap::new(), Array2::zeros(x.dim()));
    for is_last in [false, false, false, false, true] {
        let sums = matrix(engine, &soft, &Args::new().i("x", &x).j("a", atoms).param("s", SMOOTHNESS))?;
        for (number, (mut point, sums)) in x.outer_iter_mut().zip(sums.outer_iter()).enumerate() {
            let (excess, slope) =
                (-SMOOTHNESS * (sums[0] + sums[1].ln()) - LEVEL, &sums.slice(s![2..]) / sums[1]);
            let steepness = slope.dot(&slope).sqrt().max(1e-6);
            normals.row_mut(number).assign(&(slope / steepness));
            if !is_last {
                point.scaled_add((-excess / steepness).clamp(-1.5, 1.5), &normals.row(number));
            } else if excess.abs() < 0.05 {
                cells
                    .entry([0, 1, 2].map(|axis| (point[axis] / RESOLUTION).floor() as i32))
                    .or_insert(number);
            }
        }
    }
    let kept: Vec<usize> = cells.into_values().collect();
    Ok((x.select(Axis(0), &kept), normals.select(Axis(0), &kept)))
}

/// For each point, the normal and two tangents.
fn frames(normals: &Array2<f32>) -> Array2<f32> {
    let frame = |normal: [f32; 3]| {
        let ([x, y, z], sign) = (normal, normal[2].signum());
        let a = -1.0 / (sign + z);
        [x, y, z, 1.0 + sign * x * x * a, sign * x * y * a, -sign * x, x * y * a, sign + y * y * a, -y]
    };
    normals.outer_iter().map(|normal| frame([normal[0], normal[1], normal[2]])).collect::<Vec<_>>().into()
}

/// Half the trace of the linear map that best takes tangent steps to changes of the normal.
fn mean_curvatures(engine: &Engine, x: &Array2<f32>, frames: &Array2<f32>) -> Result<Array1<f32>> {
    let moments = Reduction::sum(
        "W = Exp(-SqDist(x,y)*Square(2-(n|m))/(2*Square(t))); P = MatVecMult(uv,y-x);
         W*TensorProd(P,Concat(P,MatVecMult(uv,m-n)))",
    )?;
    let (normals, tangents) = frames.view().split_at(Axis(1), 3);
    let args =
        Args::new().i("x", x).i("n", normals).i("uv", tangents).j("y", x).j("m", normals).param("t", SCALE);
    Ok(matrix(engine, &moments, &args)?.map_axis(Axis(1), |sums| {
        let (a, b, d) = (sums[0] + 0.01, sums[1], sums[5] + 0.01);
        (d * sums[2] - b * sums[6] - b * sums[3] + a * sums[7]) / (2.0 * (a * d - b * b))
    }))
}

/// Each batch is a few patches of random sizes, as molecules would be: a point meets only those of its own patch.
fn train(
    engine: &Engine,
    x: &Array2<f32>,
    frames: &Array2<f32>,
    targets: &Array1<f32>,
    steps: usize,
) -> Result<()> {
    const NAMES: [&str; 4] = ["A1", "B1", "A2", "B2"];
    let convolution = Reduction::sum(
        "W = Exp(-SqDist(x,y)*Square(2-(Extract(F,0,3)|m))); H = ReLU(MatVecMult(A1,MatVecMult(F,y-x))+B1);
         W*ReLU(MatVecMult(A2,H)+B2)*f",
    )?;
    let backward = convolution.gradient(NAMES, "e")?;
    let mut weights =
        [3, 1, CHANNELS, 1].map(|inputs| 0.3 * normal::<f32, _>(CHANNELS * inputs, inputs as u64));
    let features = Array2::from_shape_fn((x.nrows(), CHANNELS), |(_, channel)| [0.05, -0.05][channel % 2]);
    let (x, sizes, start) = (x / (SCALE * 2f32.sqrt()), normal::<f32, _>((steps, 4), 7), Instant::now());
    let (mut first, mut loss) = (0, 0.0);
    for (step, sizes) in sizes.outer_iter().enumerate() {
        let blocks = sizes.mapv(|size| [((500.0 + 100.0 * size) as usize).min(x.nrows() / 4); 2]).to_vec();
        let len: usize = blocks.iter().map(|[rows, _]| rows).sum();
        first = (first + len) % (x.nrows() - len + 1);
        let [x, frames, features] =
            [&x, frames, &features].map(|array| array.slice(s![first..first + len, ..]));
        let args =
            Args::new().i("x", x).i("F", frames).j("y", x).j("m", frames.slice(s![.., ..3])).j("f", features);
        let args = NAMES
            .iter()
            .zip(&weights)
            .fold(args.blocks(&blocks), |args, (name, values)| args.param(name, values));
        let errors =
            matrix(engine, &convolution, &args)?.sum_axis(Axis(1)) - targets.slice(s![first..first + len]);
        loss += errors.pow2().mean().unwrap_or(0.0);
        let cotangent = (errors / len as f32).insert_axis(Axis(1));
        let gradients = engine
            .run_all(&backward, &args.with("e", cotangent.broadcast((len, CHANNELS)).ok_or("a column")?))?;
        for (values, gradient) in
            weights.iter_mut().zip(gradients.into_iter().filter_map(keopsc::Output::into_values))
        {
            values.scaled_add(-0.2, &gradient);
        }
        let every = steps.div_ceil(3);
        if (step + 1).is_multiple_of(every) {
            let (loss, seconds) = (std::mem::take(&mut loss) / every as f32, start.elapsed().as_secs_f64());
            println!("step {}: {seconds:.1} s, mean squared error {loss:.5}, {}", step + 1, peak_memory());
        }
    }
    Ok(())
}
