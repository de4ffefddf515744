//! Integer variables, look-ups and lists of pairs.

mod integers;
mod listed;
mod listing;
mod search;

use keopsc::ndarray::Array2;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

/// Rows of very different lengths, in no order and with gaps. No pair comes twice.
fn table([rows, columns]: [usize; 2], seed: u64) -> Array2<i64> {
    let (mut rng, mut table) = (StdRng::seed_from_u64(seed), Array2::from_elem([rows, columns], -1));
    for mut row in table.rows_mut() {
        let (share, shift) = (rng.random::<f64>().powi(4), rng.random_range(0..columns));
        (0..columns)
            .filter(|_| rng.random_bool(share))
            .for_each(|j| row[(j + shift) % columns] = (columns - 1 - j) as i64);
    }
    table
}

fn mask_of(table: &Array2<i64>) -> Array2<f64> {
    Array2::from_shape_fn(table.dim(), |(i, j)| table.row(i).iter().any(|&own| own == j as i64).into())
}
