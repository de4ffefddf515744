//! The Jacobian of a variable-projection residual by 100 inducing points u and a lengthscale l, at 10000 points.
//!
//!     cargo run --release --example jacobian
//!
//! With A = [K; σ·I], c minimises |[y; 0] - A·c|, and r is the residual. A parameter that changes K by dK has the
//! column -[E; 0] - A·Z, where E = dK·c and Aᵀ·A·Z = dKᵀ·r - Kᵀ·E. Little but the result is ever held.

mod common;

use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use common::{Result, check, largest, megabytes, normal, peak_memory};
use keopsc::ndarray::{
    self, Array1, Array2, ArrayViewMut2, ArrayViewMut3, Ix2, ShapeBuilder, concatenate, s,
};
use keopsc::{Args, Axis, Device, Engine, Reduce, Reduction};

const INDUCING: usize = 100;
const DIM: usize = 10;
const SIGMA: f64 = 0.1;
/// The rows that are worked on at a time.
const TILE: usize = 500;
const BUDGET: usize = 12 << 20;

/// Computes the Jacobian, and checks it against differences.
#[derive(Parser)]
struct Options {
    /// auto, cpu, interpreter, cuda, or GPUs as cuda:0,1,2
    #[arg(long, default_value = "auto")]
    device: Device,
    #[arg(long, default_value_t = 10_000)]
    points: usize,
}

fn main() -> ExitCode {
    common::exit_code(run(&Options::parse()))
}

fn run(options: &Options) -> Result<()> {
    let x = normal::<f64, _>((options.points, DIM), 1);
    let y = x.column(0).sin() + 0.1 * normal::<f64, _>(options.points, 2);
    let engine = Engine::builder().device(options.device.clone()).memory(BUDGET).build()?;
    let (problem, u, l) =
        (Problem { engine, x, y, entries: of_kernel(Reduce::None, "K")? }, normal((INDUCING, DIM), 3), 2.0);

    let start = Instant::now();
    let jacobian = problem.jacobian(&u, l)?;
    let (size, seconds) = (megabytes(jacobian.len() * size_of::<f64>()), start.elapsed().as_secs_f64());
    println!("a Jacobian of {} by {} ({size}) in {seconds:.2} s", jacobian.nrows(), jacobian.ncols());

    let direction = normal::<f64, _>(jacobian.ncols(), 4);
    let moved = |step: f64| -> Result<Array1<f64>> {
        let u = &u + step * &direction.slice(s![..-1]).to_shape(u.dim())?;
        Ok(problem.fit(&u, l + step * direction[u.len()])?.residual)
    };
    let (found, expected) = (jacobian.dot(&direction), (moved(1e-6)? - moved(-1e-6)?) / 2e-6);
    check(
        "error against differences, in a random direction",
        largest(&(found - &expected)) / largest(&expected),
        1e-5,
    )?;
    println!("{}", peak_memory());
    Ok(())
}

fn of_kernel(reduce: Reduce, result: &str) -> Result<Reduction> {
    Ok(Reduction::new(reduce, &format!("K = Exp(-SqDist(x,u)/(2*Square(l))); {result}"))?)
}

struct Problem {
    engine: Engine,
    x: Array2<f64>,
    y: Array1<f64>,
    entries: Reduction,
}

struct Fit {
    /// The upper triangle R of A = Q·R.
    upper: Array2<f64>,
    c: Array1<f64>,
    residual: Array1<f64>,
}

impl Problem {
    fn tiles(&self) -> impl Iterator<Item = std::ops::Range<usize>> {
        (0..self.x.nrows()).step_by(TILE).map(|start| start..self.x.nrows().min(start + TILE))
    }

    fn matrix(&self, reduction: &Reduction, args: &Args<'_, f64>) -> Result<Array2<f64>> {
        Ok(self.engine.run(reduction, args)?.into_dimensionality::<Ix2>()?)
    }

    /// A QR of [A, b], into which Givens rotations take one row after another.
    fn fit(&self, u: &Array2<f64>, l: f64) -> Result<Fit> {
        let mut upper =
            concatenate![ndarray::Axis(1), SIGMA * Array2::eye(INDUCING), Array2::zeros((INDUCING, 1))];
        for rows in self.tiles() {
            let args = Args::new().i("x", self.x.slice(s![rows.clone(), ..])).j("u", u).param("l", l);
            let mut tile = Array2::zeros((rows.len(), INDUCING + 1));
            self.engine.plan(&self.entries, &args)?.run_into(&args, tile.slice_mut(s![.., ..INDUCING]))?;
            tile.column_mut(INDUCING).assign(&self.y.slice(s![rows]));
            for mut row in tile.outer_iter_mut() {
                for (k, mut pivot) in upper.outer_iter_mut().enumerate() {
                    let length = pivot[k].hypot(row[k]);
                    let (cos, sin) = (pivot[k] / length, row[k] / length);
                    ndarray::Zip::from(pivot.slice_mut(s![k..])).and(row.slice_mut(s![k..])).for_each(
                        |a, b| {
                            (*a, *b) = (cos * *a + sin * *b, cos * *b - sin * *a);
                        },
                    );
                }
            }
        }
        let (mut c, upper) =
            (upper.slice(s![.., INDUCING..]).to_owned(), upper.slice_move(s![.., ..INDUCING]));
        substitute(&upper, c.view_mut(), false);
        let args = Args::new().i("x", &self.x).j("u", u).param("l", l).j("c", &c);
        let fitted = self.matrix(&of_kernel(Reduce::Sum, "K*c")?, &args)?;
        let residual = concatenate![ndarray::Axis(0), &self.y - &fitted.column(0), -SIGMA * &c.column(0)];
        Ok(Fit { upper, c: c.column(0).to_owned(), residual })
    }

    fn jacobian(&self, u: &Array2<f64>, l: f64) -> Result<Array2<f64>> {
        let (Fit { upper, c, residual }, n, last) = (self.fit(u, l)?, self.x.nrows(), u.len());
        let base = Args::new().j("u", u).param("l", l);
        let args = base.clone().i("x", &self.x).j("c", &c).i("r", residual.slice(s![..n]));

        // E goes where the Jacobian will be. A point u[j] changes only column j of K, so its part needs no sum.
        let mut jacobian = Array2::zeros((n + INDUCING, last + 1));
        let by_points = (n, INDUCING, DIM).strides((last + 1, DIM, 1));
        let by_points =
            ArrayViewMut3::from_shape(by_points, jacobian.as_slice_mut().ok_or("it is row-major")?)?;
        self.engine.plan(&of_kernel(Reduce::None, "Grad(K,u,c)")?, &args)?.run_into(&args, by_points)?;
        self.engine
            .plan(&of_kernel(Reduce::Sum, "Grad(K,l,c)")?, &args)?
            .run_into(&args, jacobian.slice_mut(s![..n, last]))?;

        let over_i = |result| of_kernel(Reduce::Sum, result).map(|sum| sum.over(Axis::I));
        let mut z = -self
            .matrix(&over_i("K*E")?, &base.clone().i("x", &self.x).i("E", jacobian.slice(s![..n, ..])))?;
        for (j, slopes) in
            self.matrix(&over_i("Concat(Grad(K,u,r),Grad(K,l,r))")?, &args)?.outer_iter().enumerate()
        {
            z.slice_mut(s![j, j * DIM..(j + 1) * DIM]).scaled_add(1.0, &slopes.slice(s![..DIM]));
            z[[j, last]] += slopes[DIM];
        }
        substitute(&upper, z.view_mut(), true);
        substitute(&upper, z.view_mut(), false);

        let product = of_kernel(Reduce::Sum, "K*Z")?;
        for rows in self.tiles() {
            let change =
                self.matrix(&product, &base.clone().i("x", self.x.slice(s![rows.clone(), ..])).j("Z", &z))?;
            jacobian.slice_mut(s![rows, ..]).zip_mut_with(&change, |entry, change| *entry = -*entry - change);
        }
        jacobian.slice_mut(s![n.., ..]).assign(&(-SIGMA * &z));
        Ok(jacobian)
    }
}

/// Replaces `right` with R⁻¹ or R⁻ᵀ times it.
fn substitute(upper: &Array2<f64>, mut right: ArrayViewMut2<'_, f64>, transposed: bool) {
    // Reversing both axes makes an upper triangle a lower one.
    let lower = if transposed { upper.t() } else { upper.slice(s![..;-1, ..;-1]) };
    if !transposed {
        right.invert_axis(ndarray::Axis(0));
    }
    for k in 0..lower.nrows() {
        let solved = (&right.row(k) - lower.slice(s![k, ..k]).dot(&right.slice(s![..k, ..]))) / lower[[k, k]];
        right.row_mut(k).assign(&solved);
    }
}
