//! Computes an electron-density-like map of protein 1TII, checks it, and draws a slice through its ring.
//!
//!     cargo run --release --example protein_map

mod common;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use common::{Result, largest, picture, read_atoms};
use keopsc::ndarray::{Array1, Array2, Axis, array, s};
use keopsc::{Args, Device, Engine, Reduction};

/// The width of an atom's Gaussian, in ångströms.
const SIGMA: f64 = 1.5;
/// Grid points along each axis.
const SIDE: usize = 64;
const TOLERANCE: f64 = 1e-5;
/// The file starts with the five subunits of the ring, which have this many atoms each.
const SUBUNIT_ATOMS: usize = 740;
const PICTURE_SIDE: usize = 640;

/// Sums a Gaussian on each atom of protein 1TII over a 64 x 64 x 64 grid.
#[derive(Parser)]
struct Options {
    /// auto, cpu, interpreter, cuda or cuda:N
    #[arg(long, default_value = "auto")]
    device: Device,
    /// Compute only this many grid points, spread over the grid, and draw nothing
    #[arg(long, value_name = "N")]
    rows: Option<NonZeroUsize>,
    /// Where the picture goes
    #[arg(short, long, value_name = "FILE", default_value = "target/1tii.png")]
    output: PathBuf,
}

fn main() -> ExitCode {
    common::exit_code(run(&Options::parse()))
}

fn run(options: &Options) -> Result<()> {
    let atoms = facing_the_ring(&read_atoms()?);
    let grid = Grid::around(&atoms);
    let all = SIDE.pow(3);
    let rows = options.rows.map_or(all, |rows| rows.get().min(all));
    // An odd step visits every point once. This one, near the golden ratio of the grid, spreads them evenly.
    let step = if rows == all { 1 } else { 162_013 };
    let cells: Vec<[usize; 3]> = (0..rows)
        .map(|row| row * step % all)
        .map(|at| [at % SIDE, at / SIDE % SIDE, at / SIDE / SIDE])
        .collect();

    let x = Array2::from_shape_fn((rows, 3), |(row, axis)| grid.coordinate(axis, cells[row][axis]) as f32);
    let y = atoms.mapv(|coordinate| coordinate as f32);
    let density = Reduction::sum("Exp(-SqDist(x,y)/(2*Square(sigma)))")?;
    let args = Args::new().i("x", &x).j("y", &y).param("sigma", SIGMA as f32);
    let mut plan = Engine::new(options.device.clone())?.plan(&density, &args)?;
    let mut map = Array1::zeros(rows);
    let start = Instant::now();
    plan.run_into(&args, &mut map)?;
    let seconds = start.elapsed().as_secs_f64();

    println!("engine: {}", plan.engine());
    println!(
        "{rows} grid points by {} atoms in {seconds:.3} s, after {:.3} s of compiling",
        y.nrows(),
        plan.report().compile_seconds()
    );
    let expected = dense_map(&atoms, &grid, &cells);
    // A few points may all miss the protein, whose maximum is above the 1 of a single atom.
    let error = largest(&(map.mapv(f64::from) - &expected)) / largest(&expected).max(1.0);
    println!("largest error against dense f64: {error:.1e} of the map's maximum");
    if error.is_nan() || error > TOLERANCE {
        return Err(format!("the error is above {TOLERANCE:e}").into());
    }

    if rows == all {
        let volume = map.into_shape_with_order((SIDE, SIDE, SIDE))?;
        let (slice, enlarge) = (volume.index_axis(Axis(0), grid.layer_of_the_ring()), interpolation());
        let levels = enlarge.dot(&slice.mapv(f64::from)).dot(&enlarge.t());
        picture::write((&levels / largest(&levels)).view(), &options.output)?;
    }
    Ok(())
}

/// Moves the ring's centre to the origin, and turns its five-fold axis to z.
fn facing_the_ring(atoms: &Array2<f64>) -> Array2<f64> {
    let mean = |from: usize, to: usize| atoms.slice(s![from..to, ..]).sum_axis(Axis(0)) / (to - from) as f64;
    let centre = mean(0, 5 * SUBUNIT_ATOMS);
    let spoke = |subunit: usize| mean(subunit * SUBUNIT_ATOMS, (subunit + 1) * SUBUNIT_ATOMS) - &centre;
    let unit = |v: Array1<f64>| &v / v.dot(&v).sqrt();
    let (u, next) = (unit(spoke(0)), spoke(1));
    let v = unit(&next - &u * u.dot(&next));
    let rotation = array![
        [u[0], u[1], u[2]],
        [v[0], v[1], v[2]],
        [u[1] * v[2] - u[2] * v[1], u[2] * v[0] - u[0] * v[2], u[0] * v[1] - u[1] * v[0]],
    ];
    (atoms - &centre).dot(&rotation.t())
}

/// A cube that is centred on the ring's axis, and holds every atom with a margin.
struct Grid {
    corner: [f64; 3],
    spacing: f64,
}

impl Grid {
    fn around(atoms: &Array2<f64>) -> Self {
        let heights = atoms.column(2);
        let middle =
            (heights.fold(f64::MAX, |a, &b| a.min(b)) + heights.fold(f64::MIN, |a, &b| a.max(b))) / 2.0;
        let centre = [0.0, 0.0, middle];
        let reach = largest(&(atoms - &Array1::from(centre.to_vec()))) + 2.0 * SIGMA;
        Self { corner: centre.map(|at| at - reach), spacing: 2.0 * reach / (SIDE - 1) as f64 }
    }

    fn coordinate(&self, axis: usize, index: usize) -> f64 {
        self.corner[axis] + self.spacing * index as f64
    }

    fn layer_of_the_ring(&self) -> usize {
        (-self.corner[2] / self.spacing).round() as usize
    }
}

/// Sums over every atom in f64. A Gaussian is a product over the axes, so three tables hold all the exponentials.
fn dense_map(atoms: &Array2<f64>, grid: &Grid, cells: &[[usize; 3]]) -> Array1<f64> {
    let [along_x, along_y, along_z] = [0, 1, 2].map(|axis| {
        Array2::from_shape_fn((SIDE, atoms.nrows()), |(index, atom)| {
            let distance = (grid.coordinate(axis, index) - atoms[[atom, axis]]) / SIGMA;
            // Beyond 20 sigma a factor is under 1e-86, and products of three would be slow subnormal numbers.
            (-0.5 * distance.powi(2).min(400.0)).exp()
        })
    });
    cells.iter().map(|&[x, y, z]| (&along_x.row(x) * &along_y.row(y)).dot(&along_z.row(z))).collect()
}

/// Lanczos weights, from grid points to pixels.
fn interpolation() -> Array2<f64> {
    const LOBES: f64 = 4.0;
    let sinc =
        |t: f64| if t == 0.0 { 1.0 } else { (std::f64::consts::PI * t).sin() / (std::f64::consts::PI * t) };
    let weights = Array2::from_shape_fn((PICTURE_SIDE, SIDE), |(pixel, index)| {
        let offset = (pixel * (SIDE - 1)) as f64 / (PICTURE_SIDE - 1) as f64 - index as f64;
        if offset.abs() < LOBES { sinc(offset) * sinc(offset / LOBES) } else { 0.0 }
    });
    &weights / &weights.sum_axis(Axis(1)).insert_axis(Axis(1))
}
