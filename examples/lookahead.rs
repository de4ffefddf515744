//! Many kernel ridge regressions with 10 outputs that share one Cholesky factor: the test predictions as if a candidate
//! point joined the training set, for each candidate and each label.
//!
//!     cargo run --release --example lookahead
//!
//! The kernel is the empirical NTK of a network with one hidden layer, so it has 10×10 blocks. With K the training
//! matrix plus the ridge and f the present predictions, a candidate c needs no new factor:
//!
//!     V = K⁻¹·K[X,c]    S = K[c,c] + ridge·I - K[c,X]·V    f'[t] = f[t] + (K[t,c] - K[t,X]·V)·S⁻¹·(label - f[c])

mod common;

use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use common::{Result, check, largest, megabytes, normal, peak_memory};
use keopsc::ndarray::{Array2, Array3, ArrayView2, Axis, concatenate, s};
use keopsc::solve::{Kernel, Operator, Ridge};
use keopsc::{Args, Device, Engine, Reduction};

const INPUTS: usize = 32;
const WIDTH: usize = 64;
const OUTPUTS: usize = 10;
const RIDGE: f64 = 0.1;

/// Scores candidates for active learning. The full size is --train 2000 --test 4000.
#[derive(Parser)]
struct Options {
    /// auto, cpu, interpreter, cuda, or GPUs as cuda:0,1,2
    #[arg(long, default_value = "auto")]
    device: Device,
    #[arg(long, default_value_t = 1000)]
    train: usize,
    #[arg(long, default_value_t = 2000)]
    test: usize,
    #[arg(long, default_value_t = 8)]
    candidates: usize,
}

fn main() -> ExitCode {
    common::exit_code(run(&Options::parse()))
}

fn run(options: &Options) -> Result<()> {
    let (train, candidates) = (0..options.train, options.train + options.test..);
    let (test, total) = (train.end..candidates.start, candidates.start + options.candidates);
    let inputs = normal::<f64, _>((total, INPUTS), 1);
    let labels: Vec<usize> = inputs.slice(s![.., ..OUTPUTS]).outer_iter().map(arg_max).collect();
    let y = Array2::from_shape_fn((train.end, OUTPUTS), |(point, output)| f64::from(labels[point] == output));
    let (engine, network) = (Engine::new(options.device.clone())?, Network::at(&inputs)?);
    let (kernel, points) = network.as_kernel()?;

    let start = Instant::now();
    let plan = Ridge::new(kernel.clone()).plan_cholesky(&engine, points.slice(s![train.clone(), ..]))?;
    println!("a factor of {} rows needs {}", train.end * OUTPUTS, megabytes(plan.costs().planned_bytes()));
    let factor = plan.factor(RIDGE)?;
    println!("filled and factored in {:.1} s", start.elapsed().as_secs_f64());
    let alpha = factor.solve(&y)?;
    let f = network.times(&engine, alpha.view())?.into_shape_with_order((total, OUTPUTS))?;
    check("largest residual", largest(&(&f.slice(s![train.clone(), ..]) + RIDGE * &alpha - &y)), 1e-8)?;
    let accuracy = |f: ArrayView2<'_, f64>| {
        let hits =
            f.outer_iter().zip(&labels[test.clone()]).filter(|&(scores, &label)| arg_max(scores) == label);
        100.0 * hits.count() as f64 / test.len() as f64
    };
    println!("test accuracy: {:.2}%", accuracy(f.slice(s![test.clone(), ..])));

    let mut operator = Operator::new(&engine, &kernel, &points, &points, OUTPUTS)?;
    let mut column = Array2::zeros((total * OUTPUTS, OUTPUTS));
    for candidate in candidates.start..total {
        operator.block(0..total, candidate..candidate + 1, column.view_mut())?;
        let v = factor
            .solve(&column.slice(s![..train.end * OUTPUTS, ..]).to_shape((train.end, OUTPUTS * OUTPUTS))?)?;
        column -= &network.times(&engine, v.view())?;
        let schur = &column.slice(s![candidate * OUTPUTS..(candidate + 1) * OUTPUTS, ..])
            + RIDGE * Array2::eye(OUTPUTS);
        let surprises = Array2::eye(OUTPUTS) - f.row(candidate).insert_axis(Axis(1));
        let changes =
            column.slice(s![test.start * OUTPUTS..test.end * OUTPUTS, ..]).dot(&solve(schur, surprises));
        print!("candidate {}, with each label:", candidate - candidates.start);
        for change in changes.columns() {
            print!(
                " {:.2}",
                accuracy((&f.slice(s![test.clone(), ..]) + change.to_shape((test.len(), OUTPUTS))?).view())
            );
        }
        println!();
    }
    println!("all in {:.1} s\n{}", start.elapsed().as_secs_f64(), peak_memory());
    Ok(())
}

fn arg_max(scores: keopsc::ndarray::ArrayView1<'_, f64>) -> usize {
    (0..scores.len()).max_by(|&a, &b| scores[a].total_cmp(&scores[b])).unwrap_or(0)
}

/// Gauss-Jordan elimination, for a small positive definite matrix.
fn solve(matrix: Array2<f64>, right: Array2<f64>) -> Array2<f64> {
    let mut both = concatenate![Axis(1), matrix, right];
    for k in 0..matrix.nrows() {
        let pivot = &both.row(k) / both[[k, k]];
        for mut row in both.outer_iter_mut() {
            let factor = row[k];
            row.scaled_add(-factor, &pivot);
        }
        both.row_mut(k).assign(&pivot);
    }
    both.slice_move(s![.., matrix.nrows()..])
}

/// The factors of the NTK at each point: the layers' scaled inputs a and h, and the outputs' slopes g by the hidden
/// pre-activations. The kernel is (a|a')·g·g'ᵀ + (h|h')·I.
struct Network {
    a: Array2<f64>,
    h: Array2<f64>,
    g: Array3<f64>,
    product: Reduction,
}

impl Network {
    fn at(inputs: &Array2<f64>) -> Result<Self> {
        let (a, scale) = (inputs / (INPUTS as f64).sqrt(), (2.0 / WIDTH as f64).sqrt());
        let h = a.dot(&normal::<f64, _>((INPUTS, WIDTH), 2)).mapv(|value| value.max(0.0) * scale);
        let last = normal::<f64, _>((OUTPUTS, WIDTH), 3);
        let slope =
            |(point, output, unit)| if h[[point, unit]] > 0.0 { last[[output, unit]] * scale } else { 0.0 };
        let g = Array3::from_shape_fn((inputs.nrows(), OUTPUTS, WIDTH), slope);
        Ok(Self { a, h, g, product: Reduction::sum("(x|y)*z")? })
    }

    /// The kernel, and its points: the factors side by side.
    fn as_kernel(&self) -> Result<(Kernel, Array2<f64>)> {
        let part = |start, len| ["x", "y"].map(|point| format!("Extract({point},{start},{len})"));
        let ([ax, ay], [hx, hy], [gx, gy]) =
            (part(0, INPUTS), part(INPUTS, WIDTH), part(INPUTS + WIDTH, OUTPUTS * WIDTH));
        let shape = format!("[{OUTPUTS},{WIDTH}]");
        let text = format!("({ax}|{ay})*TensorDot({gx},{gy},{shape},{shape},[1],[1]) + ({hx}|{hy})*identity");
        let identity: Vec<f64> = Array2::eye(OUTPUTS).into_iter().collect();
        let g = self.g.to_shape((self.a.nrows(), OUTPUTS * WIDTH))?;
        Ok((Kernel::formula(&text)?.param("identity", &identity), concatenate![Axis(1), self.a, self.h, g]))
    }

    /// K[all points, X]·v, for a v with a 10×C matrix in the row of each training point. Taking g out of the sum
    /// leaves a matrix product for each layer, so no block of K is formed.
    fn times(&self, engine: &Engine, v: ArrayView2<'_, f64>) -> Result<Array2<f64>> {
        let (train, columns, total) = (v.nrows(), v.ncols() / OUTPUTS, self.a.nrows());
        let mut z = Array2::zeros((train, WIDTH * columns));
        for (point, mut z) in z.outer_iter_mut().enumerate() {
            z.assign(
                &self
                    .g
                    .index_axis(Axis(0), point)
                    .t()
                    .dot(&v.row(point).to_shape((OUTPUTS, columns))?)
                    .flatten(),
            );
        }
        let layer = |x: &Array2<f64>, z: ArrayView2<'_, f64>| {
            engine.run(&self.product, &Args::new().i("x", x).j("y", x.slice(s![..train, ..])).j("z", z))
        };
        let hidden = layer(&self.a, z.view())?.into_shape_with_order((total, WIDTH, columns))?;
        let mut out = layer(&self.h, v)?.into_shape_with_order((total, OUTPUTS, columns))?;
        for ((mut out, g), hidden) in out.outer_iter_mut().zip(self.g.outer_iter()).zip(hidden.outer_iter()) {
            out += &g.dot(&hidden);
        }
        Ok(out.into_shape_with_order((total * OUTPUTS, columns))?)
    }
}
