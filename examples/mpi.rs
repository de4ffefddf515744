//! Shares a nearest-neighbour search among MPI ranks.
//!
//!     cargo build --release --features mpi --example mpi
//!     mpirun -n 3 target/release/examples/mpi

use keopsc::mpi::traits::Communicator;
use keopsc::ndarray::Array2;
use keopsc::{Args, Engine, Reduce, Reduction};

fn main() {
    let universe = keopsc::mpi::initialize().expect("MPI is started once");
    let world = universe.world();
    // Returning would finalise MPI, which waits for ranks that may be waiting for this one.
    if let Err(error) = search(&world) {
        eprintln!("rank {}: {error}", world.rank());
        world.abort(1);
    }
}

fn search(communicator: &impl Communicator) -> keopsc::Result<()> {
    let engine = Engine::builder().communicator(communicator).build()?;
    // Every rank passes the same arrays, and reads only its share of them. Large ones would be mapped files.
    let cloud =
        |points, step: f32| Array2::from_shape_fn((points, 3), |(i, k)| ((3 * i + k) as f32 * step).sin());
    let (x, y) = (cloud(20_000, 0.7), cloud(50_000, 1.3));
    let nearest = Reduction::new(Reduce::Min, "Sqrt(SqDist(x,y))")?;
    let distances = engine.run(&nearest, &Args::new().i("x", &x).j("y", &y))?;
    // Every rank has the whole result.
    if communicator.rank() == 0 {
        let mean = distances.sum() / distances.len() as f32;
        println!("mean distance to the nearest point, on {} ranks: {mean}", communicator.size());
    }
    Ok(())
}
