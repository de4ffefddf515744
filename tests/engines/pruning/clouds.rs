//! Awkward points and weights.

use keopsc::ndarray::{Array, Array2, Array3, Axis, s, stack};
use rand::RngExt;
use rand::rngs::StdRng;

pub fn pick<T: Copy>(rng: &mut StdRng, choices: &[T]) -> T {
    choices[rng.random_range(0..choices.len())]
}

const NOT_FINITE: [f64; 3] = [f64::INFINITY, f64::NEG_INFINITY, f64::NAN];

/// Points in about the unit cube.
fn shape(rng: &mut StdRng, len: usize, dim: usize) -> Array2<f64> {
    let kind = rng.random_range(0..12);
    let centres = Array::from_shape_simple_fn((pick(rng, &[1, 3, 20]), dim), || rng.random::<f64>());
    let mut points = Array::from_shape_simple_fn((len, dim), || rng.random::<f64>());
    for (number, mut point) in points.rows_mut().into_iter().enumerate() {
        let centre = centres.row(rng.random_range(0..centres.nrows()));
        match kind {
            // Clusters, duplicates, a lattice, an ascending line, and a plane.
            0 | 1 => point.zip_mut_with(&centre, |x, centre| *x = centre + *x * 0.02),
            2 => point.assign(&centre),
            3 | 4 => point.mapv_inplace(|x| (x * 16.0).floor() / 16.0),
            5 => point.fill(number as f64 / len as f64),
            6 => point[dim - 1] = 0.5,
            _ => {}
        }
    }
    points
}

/// Replaces a few entries.
fn spoil(rng: &mut StdRng, array: &mut Array3<f64>, values: &[f64]) {
    for _ in 0..pick(rng, &[1, 3, 12]) {
        let (batches, len, dim) = array.dim();
        array[[batches, len, dim].map(|extent| rng.random_range(0..extent))] = pick(rng, values);
    }
}

/// `is_tame` keeps all entries moderate.
pub fn points(rng: &mut StdRng, [batches, len, dim]: [usize; 3], origin: f64, is_tame: bool) -> Array3<f64> {
    let each: Vec<_> = (0..batches).map(|_| shape(rng, len, dim) + origin).collect();
    let mut points = stack(Axis(0), &each.iter().map(|one| one.view()).collect::<Vec<_>>()).unwrap();
    match rng.random_range(0..12) {
        0 => points.slice_mut(s![.., .., 0]).mapv_inplace(|x| x + 0.7),
        1 if !is_tame => spoil(rng, &mut points, &[-40.0, 1e4, -1e12, 1e19, 3e38]),
        2 | 3 if !is_tame => spoil(rng, &mut points, &NOT_FINITE),
        _ => {}
    }
    points
}

pub fn weights(rng: &mut StdRng, shape: [usize; 3], is_tame: bool) -> Array3<f64> {
    let kind = rng.random_range(0..8);
    let mut weights = Array::from_shape_simple_fn(shape, || match kind {
        0 => 1.0,
        1 | 2 => rng.random_range(0.5..2.0),
        3 => f64::from(rng.random_ratio(1, 20)),
        4 if !is_tame => rng.random_range(-1.0..1.0) * 10f64.powf(rng.random_range(-12.0..12.0)),
        _ => rng.random_range(-1.0..1.0),
    });
    match rng.random_range(0..16) {
        0 if !is_tame => spoil(rng, &mut weights, &NOT_FINITE),
        1 if !is_tame => spoil(rng, &mut weights, &[0.0, 1e25, -1e25, 1e-41]),
        _ => {}
    }
    weights
}
