//! Wide neighbours, where a matrix product rules out pairs. The indices are those of exact differences.

use keopsc::ndarray::{Array1, Array2, s};
use keopsc::{Args, EngineKind, Float, Reduce, Reduction};

use crate::support::arrays::{random, squared_distances};
use crate::support::reductions::{joined, reduce};
use crate::support::{assert_gives, other_native_engines, plan_on, settings, widened};

const DIM: usize = 19;
const K: usize = 5;

/// Points of a small lattice, whose distances are exact and often tied, in two clusters at ±`offset`.
fn lattice(len: usize, offset: f64, seed: u64) -> Array2<f64> {
    let mut points = random((len, DIM), seed).mapv(|value| (value * 1.5).round());
    points.slice_mut(s![..;2, ..]).mapv_inplace(|value| value + offset);
    points.slice_mut(s![1..;2, ..]).mapv_inplace(|value| value - offset);
    points
}

/// The indices of the K least keys of each row. NaN and infinity are left out.
fn least(keys: &Array2<f64>) -> Vec<f64> {
    let of_row = |row: &[f64]| {
        let mut order = Vec::from_iter((0..row.len()).filter(|&j| row[j] < f64::INFINITY));
        order.sort_by(|&a, &b| row[a].partial_cmp(&row[b]).unwrap());
        Vec::from_iter(order.into_iter().map(|j| j as f64).chain([-1.0; K]).take(K))
    };
    keys.outer_iter().flat_map(|row| of_row(&row.to_vec())).collect()
}

fn assert_ranks<T: Float>(reduction: &Reduction, args: &Args<'_, T>, expected: &[f64]) {
    assert_gives(reduction, args, &[expected], 0.0);
    for engine in other_native_engines() {
        let outputs = plan_on(EngineKind::Native, engine, reduction, args).unwrap().run(args).unwrap();
        assert_eq!(Vec::from_iter(widened(&outputs[0])), expected, "{reduction:?} on {engine:?}");
    }
}

fn assert_ranks_points<T: Float>(reduction: &Reduction, points: [&Array2<f64>; 2], keys: &Array2<f64>) {
    let [x, y] = points.map(|points| points.mapv(T::from_f64));
    assert_ranks(reduction, &Args::new().i("x", &x).j("y", &y), &least(keys));
}

fn check<T: Float>(offset: f64, scale: f64) {
    let (mut x, mut y) = (lattice(37, offset, 1) * scale, lattice(150, offset, 2) * scale);
    (x[[5, 3]], y[[2, 0]], y[[7, 1]]) = (f64::NAN, f64::NAN, f64::INFINITY);
    assert_ranks_points::<T>(
        &reduce(Reduce::ArgKMin(K), "SqDist(x,y)"),
        [&x, &y],
        &squared_distances(&x, &y),
    );
}

#[test]
fn neighbours_are_exact_where_a_product_cancels_overflows_or_underflows() {
    // The product is off by far more than the gaps between the distances, and then its norms are infinite.
    for (offset, scale) in
        [(0.0, 1.0), (300.0, 1.0), (1e5, 1.0), (1e5, 2f64.powi(50)), (300.0, 2f64.powi(-62))]
    {
        check::<f32>(offset, scale);
    }
    for (offset, scale) in [(0.0, 1.0), (1e7, 1.0), (1e12, 2f64.powi(480)), (1e7, 2f64.powi(-510))] {
        check::<f64>(offset, scale);
    }
}

#[test]
fn a_distance_is_ranked_exactly_however_it_is_spelled() {
    let (x, y) = (lattice(37, 300.0, 1), lattice(150, 300.0, 2));
    let keys = squared_distances(&x, &y);
    assert_ranks_points::<f32>(&reduce(Reduce::ArgKMax(K), "Sum(-Square(x+y)*2)"), [&x, &-&y], &keys);
}

#[test]
fn dot_products_are_ranked_exactly() {
    for (offset, scale) in [(0.0, 1.0), (300.0, 1.0), (300.0, 2f64.powi(45)), (300.0, 2f64.powi(-60))] {
        let (mut x, mut y) =
            (lattice(37, offset, 1) * scale, (lattice(150, offset / 3.0, 2) + offset) * scale);
        (x[[5, 3]], y[[2, 0]], y[[7, 1]]) = (f64::NAN, f64::NAN, f64::INFINITY);
        x.row_mut(8).fill(0.0);
        let products = x.dot(&y.t());
        assert_ranks_points::<f32>(&reduce(Reduce::ArgKMin(K), "(x|y)"), [&x, &y], &products);
        assert_ranks_points::<f64>(&reduce(Reduce::ArgKMax(K), "(x|y)"), [&x, &y], &-products);
    }
}

/// Every component of these points rounds to 16 bits in the same direction, and by almost half a unit.
#[test]
fn a_bound_holds_where_all_its_roundings_add_up() {
    // A point of length 32000 keeps its scale. The first component makes up that length.
    let mut x = Array2::from_elem((1, DIM), 7341.49f64);
    x[[0, 0]] = (32000f64.powi(2) - x.slice(s![0, 1..]).pow2().sum()).sqrt();
    // The first columns put the centre at 0. Each later one then beats those before it by a little.
    let mut y = Array2::zeros((400, DIM));
    for (j, mut column) in y.rows_mut().into_iter().enumerate().skip(64) {
        column.assign(&(&x.row(0) * (1.0 - (400 - j) as f64 * 1e-8)));
    }
    assert_ranks_points::<f64>(
        &reduce(Reduce::ArgKMin(K), "SqDist(x,y)"),
        [&x, &y],
        &squared_distances(&x, &y),
    );
    assert_ranks_points::<f64>(&reduce(Reduce::ArgKMax(K), "(x|y)"), [&x, &y], &-x.dot(&y.t()));
}

#[test]
fn one_row_is_ranked_exactly_with_the_columns_in_the_lanes() {
    let (x, y) = (lattice(1, 30.0, 1), lattice(17_000, 30.0, 2));
    let (nearest, distances) = (reduce(Reduce::ArgKMin(K), "SqDist(x,y)"), squared_distances(&x, &y));
    assert_ranks_points::<f32>(&nearest, [&x, &y], &distances);
    assert_ranks_points::<f64>(&nearest, [&x, &y], &distances);
}

#[test]
fn ranks_do_not_depend_on_the_threads_that_their_splits_are_made_for() {
    let (x, y) = (lattice(70, 0.0, 1), lattice(9000, 0.0, 2));
    let (nearest, args) = (reduce(Reduce::ArgKMin(K), "SqDist(x,y)"), Args::new().i("x", &x).j("y", &y));
    let expected = least(&squared_distances(&x, &y));
    for threads in [1, 3, 40] {
        let engine = settings(EngineKind::Native).threads(threads).build().unwrap();
        assert_eq!(Vec::from_iter(widened(&engine.run_all(&nearest, &args).unwrap()[0])), expected);
    }
}

#[test]
fn a_monotonic_function_of_a_weighted_distance_is_ranked_exactly() {
    let (x, y) = (lattice(21, 0.0, 1) + 40.0, lattice(90, 0.0, 2) + 40.0);
    let weights = Array1::from_shape_fn(DIM, |k| [1.0, 4.0, 0.25][k % 3]);
    let signs = Array1::from_shape_fn(21, |i| if i % 3 == 0 { -2.0f64 } else { 0.5 });
    let distances = squared_distances(&(&x * weights.sqrt()), &(&y * weights.sqrt()));
    let expected = least(&Array2::from_shape_fn((21, 90), |(i, j)| distances[[i, j]] / signs[i]));
    let [x, y] = [x, y].map(|points| points.mapv(|value| value as f32));
    let [weights, signs] = [weights, signs].map(|values| values.mapv(|value| value as f32));
    let args = Args::new().i("x", &x).j("y", &y).param("w", &weights).i("a", &signs);
    assert_ranks(&reduce(Reduce::ArgKMax(K), "1-Sqrt(WeightedSqDist(w,x,y))/a"), &args, &expected);
}

/// Each column beats all before it in one of the two rankings, so a GPU's lists of candidates are as full as can be.
#[test]
fn every_column_may_be_a_candidate() {
    let nearest_and_furthest =
        joined([Reduce::ArgKMin(K), Reduce::ArgMax].map(|kind| reduce(kind, "SqDist(x,y)")));
    for (dim, n, m) in [(1, 500, 2051), (DIM, 70, 331), (70, 120, 2051), (70, 3, 67)] {
        let x = Array2::from_shape_fn((n, dim), |(i, k)| if k == 0 { (i % 2 * (m - 1)) as f64 } else { 1.0 });
        let y = Array2::from_shape_fn((m, dim), |(j, k)| if k == 0 { j as f64 } else { 1.0 });
        let nearest = least(&squared_distances(&x, &y));
        let furthest = Vec::from_iter((0..n).map(|i| ((1 - i % 2) * (m - 1)) as f64));
        let [x, y] = [x, y].map(|points| points.mapv(|value| value as f32));
        let args = Args::new().i("x", &x).j("y", &y);
        assert_gives(&reduce(Reduce::ArgKMin(K), "SqDist(x,y)"), &args, &[&nearest], 0.0);
        assert_gives(&nearest_and_furthest, &args, &[&nearest, &furthest], 0.0);
    }
}

#[test]
fn a_candidate_is_ranked_by_its_own_entry_of_a_matrix_whatever_its_interval() {
    let blocks = [[0, 30, 0, 3], [0, 30, 40, 300], [0, 30, 310, 311], [30, 45, 7, 10]];
    let is_kept =
        |i, j| blocks.iter().any(|&[i0, i1, j0, j1]| (i0..i1).contains(&i) && (j0..j1).contains(&j));
    let costs = random((45, 320), 1);
    let keys =
        Array2::from_shape_fn((45, 320), |(i, j)| if is_kept(i, j) { costs[[i, j]] } else { f64::NAN });
    let args = Args::new().ij("c", &costs).ranges(&blocks);
    assert_gives(&reduce(Reduce::ArgKMin(K), "c"), &args, &[&least(&keys)], 0.0);
}

#[test]
fn a_ranked_formula_may_read_the_index_that_it_ranks() {
    let x = [0.0f32, 1.0, 3.0];
    let others = reduce(Reduce::ArgKMin(2), "SqDist(x,y)+100*(I()==J())");
    assert_gives(&others, &Args::new().i("x", &x).j("y", &x), &[&[1.0, 2.0, 0.0, 2.0, 1.0, 0.0]], 0.0);
}
