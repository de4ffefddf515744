//! The empirical neural tangent kernel of a convolutional network with 1.57 million weights, on 200 images.
//!
//!     cargo run --release --example ntk
//!
//! A dense layer adds (a_i|a_j)·(g_i|g_j), for its input a and the slope g of the output by its pre-activation. The
//! convolution's Jacobian e has only 250 entries, so it adds (e_i|e_j). No larger Jacobian is ever formed.

mod common;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use common::{Result, check, largest, normal, peak_memory, picture};
use keopsc::ndarray::{Array1, Array2, Array3, ArrayView2, s};
use keopsc::{Args, Device, Engine, Reduce, Reduction};

const SIDE: usize = 28;
const WINDOW: usize = 5;
const CHANNELS: usize = 10;
const HIDDEN: usize = 200;
const CLASSES: usize = 5;
const ZOOM: usize = 2;

/// Computes the NTK of a small convolutional network on striped images, and draws it.
#[derive(Parser)]
struct Options {
    /// auto, cpu, interpreter, cuda, or GPUs as cuda:0,1,2
    #[arg(long, default_value = "auto")]
    device: Device,
    #[arg(long, default_value_t = 200)]
    images: usize,
    /// Where the picture goes
    #[arg(short, long, value_name = "FILE", default_value = "target/ntk.png")]
    output: PathBuf,
}

fn main() -> ExitCode {
    common::exit_code(run(&Options::parse()))
}

fn run(options: &Options) -> Result<()> {
    let (count, factors) = (options.images, Factors::of(&striped_images(options.images))?);
    let Factors { a, g, h, e } = &factors;
    let ntk = Reduction::new(Reduce::None, "(ai|aj)*(gi|gj) + (hi|hj) + (ei|ej)")?;
    let args =
        Args::new().i("ai", a).i("gi", g).i("hi", h).i("ei", e).j("aj", a).j("gj", g).j("hj", h).j("ej", e);
    let mut plan = Engine::new(options.device.clone())?.plan(&ntk, &args)?;
    let (mut kernel, start) = (Array2::zeros((count, count)), Instant::now());
    plan.run_into(&args, &mut kernel)?;
    println!(
        "the NTK of {count} images on the {} engine: {:.3} s",
        plan.engine(),
        start.elapsed().as_secs_f64()
    );

    let gram = |factor: &Array2<f32>| factor.dot(&factor.t());
    let expected = gram(a) * gram(g) + gram(h) + gram(e);
    check(
        "largest error against dense products",
        largest(&(&kernel - &expected)) / largest(&expected).max(1e-30),
        2e-5,
    )?;

    let [low, high] = [f32::min, f32::max].map(|pick| kernel.iter().copied().reduce(pick).unwrap_or(0.0));
    let level = |(row, column)| f64::from((kernel[[row / ZOOM, column / ZOOM]] - low) / (high - low));
    picture::write(Array2::from_shape_fn((count * ZOOM, count * ZOOM), level).view(), &options.output)?;
    println!("{}", peak_memory());
    Ok(())
}

/// Noisy stripes, in order of their direction.
fn striped_images(count: usize) -> Array3<f32> {
    let (mut images, phases) = (normal::<f32, _>((count, SIDE, SIDE), 1), normal::<f32, _>(count, 2));
    for ((image, row, column), pixel) in images.indexed_iter_mut() {
        let (sin, cos) = ((image * CLASSES / count) as f32 * 0.12).sin_cos();
        *pixel = 0.3 * *pixel + (0.5 * (sin * row as f32 + cos * column as f32) + 0.4 * phases[image]).sin();
    }
    images
}

/// What a forward and a backward pass give, with a row for each image. A framework would supply these.
struct Factors {
    /// The scaled input of the hidden layer, and the output's slope by that layer's pre-activation.
    a: Array2<f32>,
    g: Array2<f32>,
    /// The scaled input of the last layer.
    h: Array2<f32>,
    e: Array2<f32>,
}

impl Factors {
    fn of(images: &Array3<f32>) -> Result<Self> {
        let (count, flat, taps) = (images.dim().0, SIDE * SIDE * CHANNELS, WINDOW * WINDOW);
        let (filters, dense) = (normal::<f32, _>((taps, CHANNELS), 3), normal::<f32, _>((flat, HIDDEN), 4));
        let last: Array1<f32> = normal(HIDDEN, 5);
        let [flat_scale, hidden_scale] = [flat, HIDDEN].map(|inputs| (2.0 / inputs as f32).sqrt());
        let is_on = |value: f32| f32::from(value > 0.0);
        let [a, g, h, e] = [flat, HIDDEN, HIDDEN, taps * CHANNELS].map(|width| Array2::zeros((count, width)));
        let mut factors = Self { a, g, h, e };
        for (number, image) in images.outer_iter().enumerate() {
            let patches = patches(image);
            let a =
                patches.dot(&filters).into_shape_with_order(flat)?.mapv(|value| value.max(0.0) * flat_scale);
            let h = a.dot(&dense).mapv(|value| value.max(0.0) * hidden_scale);
            let g = h.mapv(is_on) * &last * hidden_scale;
            let slopes = (dense.dot(&g) * a.mapv(is_on) * flat_scale)
                .into_shape_with_order((SIDE * SIDE, CHANNELS))?;
            let e = patches.t().dot(&slopes).flatten().to_owned();
            for (factor, row) in
                [(&mut factors.a, a), (&mut factors.g, g), (&mut factors.h, h), (&mut factors.e, e)]
            {
                factor.slice_mut(s![number, ..]).assign(&row);
            }
        }
        Ok(factors)
    }
}

/// The scaled window around each pixel, with zeros outside the image.
fn patches(image: ArrayView2<'_, f32>) -> Array2<f32> {
    Array2::from_shape_fn((SIDE * SIDE, WINDOW * WINDOW), |(pixel, tap)| {
        let place =
            [pixel / SIDE + tap / WINDOW, pixel % SIDE + tap % WINDOW].map(|at| at.wrapping_sub(WINDOW / 2));
        image.get(place).map_or(0.0, |value| value / WINDOW as f32)
    })
}
