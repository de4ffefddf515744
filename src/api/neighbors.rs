//! Nearest neighbours in one call.

use ndarray::Array2;

use super::{Args, Engine, Float, Operand, Output, Reduce, Reduction};
use crate::base::{Result, bad_input};

/// What [`nearest`] finds. Each array has a row for each query, with its nearest point first.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Neighbors<T> {
    /// Euclidean, and not squared.
    pub distances: Array2<T>,
    /// Rows of the points. A tie goes to the lowest.
    pub indices: Array2<usize>,
}

/// The `k` nearest of `points` to each of `queries`, exactly, on the default engine.
///
/// ```
/// let points: Vec<[f32; 3]> = vec![[0.0, 0.0, 0.0], [3.0, 4.0, 0.0], [9.0, 9.0, 9.0]];
/// let found = keopsc::nearest(&[[3.0, 4.0, 0.0]], &points, 2)?;
/// assert_eq!(points[found.indices[[0, 1]]], [0.0; 3]);
/// assert_eq!(found.distances[[0, 1]], 5.0);
/// # Ok::<(), keopsc::Error>(())
/// ```
pub fn nearest<'a, T: Float>(
    queries: impl Into<Operand<'a, T>>,
    points: impl Into<Operand<'a, T>>,
    k: usize,
) -> Result<Neighbors<T>> {
    Engine::shared()?.nearest(queries, points, k)
}

impl Engine {
    /// [`nearest`], on this engine.
    pub fn nearest<'a, T: Float>(
        &self,
        queries: impl Into<Operand<'a, T>>,
        points: impl Into<Operand<'a, T>>,
        k: usize,
    ) -> Result<Neighbors<T>> {
        let search = Reduction::new(Reduce::KMinArgKMin(k), "SqDist(queries,points)")?;
        let mut found = self.run_all(&search, &Args::new().i("queries", queries).j("points", points))?;
        let indices = found.pop().and_then(Output::into_indices).expect("indices come last");
        let squares = found.pop().and_then(Output::into_values).expect("values come first");
        let shape = (indices.shape()[0], k);
        if indices.len() != shape.0 * k {
            return Err(bad_input!("`nearest` takes no batches").advise("use `Reduce::KMinArgKMin`"));
        }
        if let Some(place) = squares.iter().position(|square| !square.to_f64().is_finite()) {
            return Err(bad_input!("query {} has fewer than {k} points at a finite distance", place / k));
        }
        let distances = squares.iter().map(|square| T::from_f64(square.to_f64().sqrt())).collect();
        let indices = indices.iter().map(|&index| index as usize).collect();
        Ok(Neighbors {
            distances: Array2::from_shape_vec(shape, distances).expect("the length was checked"),
            indices: Array2::from_shape_vec(shape, indices).expect("the length was checked"),
        })
    }
}
