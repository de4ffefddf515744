//! Wide variables, outputs and cotangents.

use keopsc::ndarray::{Array1, Array2, Array3, ArrayView1, Axis, array, s};
use keopsc::{Args, Dtype, Emit, Reduce, Reduction};

use crate::support::arrays::{flat, random, squared_distances};
use crate::support::reductions::{gradient, joined, reduce, sum};
use crate::support::{assert_gives, is_full, with_slow};

#[test]
fn a_wide_parameter() {
    let (x, y, v) = (Array2::ones((1, 100)), Array2::zeros((2, 100)), Array2::ones((2, 120)));
    let s = Array1::from_elem(100, 10f32);
    let args = Args::new().i("x", &x).j("y", &y).j("v", &v).param("s", &s);
    assert_gives(&sum("Exp(-SqDist(x/s,y/s)/2)*v"), &args, &[&[1.2130613; 120]], 1e-6);
}

#[test]
fn the_last_component_of_a_wide_product_decides_the_index() {
    let (x, mut y) = (Array2::<f32>::ones((1, 99)), Array2::zeros((2, 99)));
    y[[1, 98]] = 1.0;
    assert_gives(&reduce(Reduce::ArgMax, "(x|y)"), &Args::new().i("x", &x).j("y", &y), &[&[1.0]], 0.0);
}

#[test]
fn a_wide_cotangent() {
    let (mut x, y, v) = (Array2::<f32>::zeros((1, 15)), Array2::zeros((1, 15)), Array2::ones((1, 120)));
    x[[0, 0]] = 1.0;
    let args = Args::new().i("x", &x).j("y", &y).j("v", &v).with("e", 1.0);
    let expected = flat(&x.mapv(|x| -72.78368 * f64::from(x)));
    assert_gives(&gradient(&sum("Exp(-SqDist(x,y)/2)*v"), &["x"]), &args, &[&expected], 1e-6);
}

#[test]
fn a_wide_product_times_a_wide_vector() {
    let (x, y, v) = (Array2::<f32>::ones((2, 1000)), Array2::ones((3, 1000)), Array2::ones((3, 10000)));
    let args = Args::new().i("x", &x).j("y", &y).j("v", &v);
    assert_gives(&sum("(x|y)*v"), &args, &[&vec![3000.0; 20000]], 0.0);
}

#[test]
fn reductions_and_their_gradients_are_right_around_each_width_switch() {
    let softmax = Reduction::weighted(Reduce::SumSoftMaxWeight, "(x|y)", "v").unwrap();
    let forward = joined([sum("(x|y)*v"), softmax, reduce(Reduce::Max, "(x|y)*v")]);
    let backward = forward.gradient_of_all(["x", "v"], ["e", "f", "g"]).unwrap();
    let widths = [16, 17, 64, 65, 128, 129];
    let pairs = match is_full() {
        true => widths.into_iter().flat_map(|dim| widths.map(|width| (dim, width))).collect(),
        false => vec![(16, 129), (65, 17)],
    };
    for (dim, width) in pairs {
        let (x, y, v) = (random((19, dim), 1), random((70, dim), 2), random((70, width), 3));
        let [e, f, g] = [4, 5, 6].map(|seed| random((19, width), seed));
        let row_sums = |matrix: &Array2<f64>| matrix.sum_axis(Axis(1)).insert_axis(Axis(1));
        let dots = x.dot(&y.t());
        let shares = dots.exp() / row_sums(&dots.exp());
        let means = shares.dot(&v);
        let mut by_dots = e.dot(&v.t()) + &shares * (f.dot(&v.t()) - row_sums(&(&f * &means)));
        let mut dv = dots.t().dot(&e) + shares.t().dot(&f);
        let most = Array2::from_shape_fn((19, width), |(i, k)| {
            let term = |j: usize| dots[[i, j]] * v[[j, k]];
            let j = (0..70).max_by(|&a, &b| term(a).total_cmp(&term(b))).unwrap();
            by_dots[[i, j]] += g[[i, k]] * v[[j, k]];
            dv[[j, k]] += g[[i, k]] * dots[[i, j]];
            term(j)
        });
        let args = Args::new().i("x", &x).j("y", &y).j("v", &v);
        assert_gives(&forward, &args, &[&flat(&dots.dot(&v)), &flat(&means), &flat(&most)], 1e-12);
        let args = args.with("e", &e).with("f", &f).with("g", &g);
        assert_gives(&backward, &args, &[&flat(&by_dots.dot(&y)), &flat(&dv)], 1e-12);
    }
}

/// A GPU's plain sum spans several pieces of shared memory, in registers or in memory by its width.
#[test]
fn wide_sums_take_in_every_piece_of_their_intervals() {
    let blocks = [[0, 9, 0, 1100], [0, 9, 1101, 1104], [9, 21, 30, 95], [9, 21, 600, 1200]];
    let is_kept =
        |i, j| blocks.iter().any(|&[i0, i1, j0, j1]| (i0..i1).contains(&i) && (j0..j1).contains(&j));
    let softmax = Reduction::weighted(Reduce::SumSoftMaxWeight, "(x|y)+a", "v").unwrap();
    let widths = [(3, 70), (24, 33), (24, 110), (3, 170), (80, 40)];
    for (dim, width) in widths.into_iter().take(if is_full() { 5 } else { 2 }) {
        let single = |array: Array2<f64>| array.mapv(|value| value as f32);
        let [x, y, v] = [((21, dim), 1), ((1200, dim), 2), ((1200, width), 3)]
            .map(|(shape, seed)| single(random(shape, seed) / 2.0));
        // The scores rise, so the shift keeps moving.
        let a = Array1::from_shape_fn(1200, |j| j as f32 / 64.0);
        let args = Args::new().i("x", &x).j("y", &y).j("v", &v).j("a", &a).ranges(&blocks);
        let [x, y, v] = [&x, &y, &v].map(|array| array.mapv(f64::from));
        let kept = Array2::from_shape_fn((21, 1200), |(i, j)| f64::from(is_kept(i, j)));
        let powers = (x.dot(&y.t()) + a.mapv(f64::from)).exp() * &kept;
        let means = powers.dot(&v) / powers.sum_axis(Axis(1)).insert_axis(Axis(1));
        assert_gives(&softmax, &args, &[&flat(&means)], 1e-5);
        assert_gives(&sum("(x|y)*v+0*a"), &args, &[&flat(&(x.dot(&y.t()) * &kept).dot(&v))], 1e-5);
    }
}

/// Whole numbers, whose products are exact. The long products of a pass share a GPU's registers and its stages.
#[test]
fn long_and_short_products_may_share_a_pass() {
    let whole = |shape, seed| random(shape, seed).mapv(|value| (value * 2.0).round() as f32);
    let formulas = ["(x|y)+(u|v)", "(x|y)+(u|v)+(Abs(x)|y)+(x|Abs(y))"];
    for (formula, other_dim) in [(0, 24), (0, 97), (1, 80)] {
        for (n, m) in [(3, 1), (35, 63), (250, 1101)] {
            let (x, y) = (whole((n, 65), 1), whole((m, 65), 2));
            let (u, v) = (whole((n, other_dim), 3), whole((m, other_dim), 4));
            let mut terms = x.dot(&y.t()) + u.dot(&v.t());
            if formula == 1 {
                terms += &(x.abs().dot(&y.t()) + x.dot(&y.abs().t()));
            }
            let args = Args::new().i("x", &x).j("y", &y).i("u", &u).j("v", &v);
            let expected = flat(&terms.mapv(f64::from));
            assert_gives(&reduce(Reduce::None, formulas[formula]), &args, &[&expected], 0.0);
        }
    }
}

#[test]
fn a_point_is_at_no_distance_from_itself_wherever_that_shows() {
    let x = random((20, 70), 1).mapv(|value| value as f32);
    let (diagonal, ones) = ([[1, 1]; 20], [1.0; 20]);
    let args = Args::new().i("x", &x).j("y", &x).blocks(&diagonal);
    for formula in
        ["1-Exp(-SqDist(x,y)/50)", "Sqrt(2-2/(1+SqDist(x,y)/50))", "SqDist(x,y)*Exp(-SqDist(x,y)/50)"]
    {
        assert_gives(&sum(&format!("1+1e6*({formula})")), &args, &[&ones], 0.0);
    }
    let identity = flat(&Array2::<f64>::eye(20));
    assert_gives(&reduce(Reduce::None, "Exp(-SqDist(x,y)/50)"), &args, &[&identity], 0.0);
}

/// The least values alone need not be exact, so their terms come from products, even one within another.
#[test]
fn products_may_feed_a_ranking_and_each_other() {
    for dim in with_slow([24], [70]) {
        let (x, mut y) =
            (random((21, dim), 1).mapv(|value| (value * 3.0).round()), random((90, dim), 2).round());
        y.slice_mut(s![50..71, ..]).assign(&x);
        let (squares, dots) = (squared_distances(&x, &y), x.dot(&y.t()));
        let least = |row: ArrayView1<'_, f64>| {
            let mut sorted = row.to_vec();
            sorted.sort_by(f64::total_cmp);
            sorted.into_iter().take(3)
        };
        let expected = Vec::from_iter(squares.rows().into_iter().flat_map(least));
        let nearest = reduce(Reduce::KMin(3), "SqDist(x,y)");
        assert_gives(&nearest, &Args::new().i("x", &x).j("y", &y), &[&expected], 1e-13);
        let twice = reduce(Reduce::None, "Sum(Square(x-y)*SqDist(x,y))");
        assert_gives(&twice, &Args::new().i("x", &x).j("y", &y), &[&flat(&squares.pow2())], 1e-13);
        let [x, y] = [x, y].map(|points| points.mapv(|value| value as f32));
        let args = Args::new().i("x", &x).j("y", &y);
        assert_gives(&nearest, &args, &[&expected], 1e-5);
        let nested = reduce(Reduce::None, "Sum(Square(x-y)*(x|y))");
        assert_gives(&nested, &args, &[&flat(&(squares * dots))], 1e-5);
    }
}

#[test]
fn wide_points_keep_their_indices_through_packing_and_finishing() {
    let (x, y, k) = (random((21, 1), 1).mapv(|x| x as f32), random((90, 1), 2).mapv(|y| y as f32), 70);
    let mut order: Vec<usize> = (0..90).collect();
    order.sort_by(|&a, &b| y[[a, 0]].total_cmp(&y[[b, 0]]));
    let (ranked, args) = (reduce(Reduce::KMinArgKMin(k), "y+0*x"), Args::new().i("x", &x).j("y", &y));
    let (values, indices): (Vec<f64>, Vec<f64>) =
        order[..k].iter().map(|&j| (f64::from(y[[j, 0]]), j as f64)).unzip();
    assert_gives(&ranked, &args, &[&values.repeat(21), &indices.repeat(21)], 0.0);

    let e = Array2::from_shape_fn((21, k), |(_, rank)| rank as f32);
    let mut dy = [0.0; 90];
    order[..k].iter().enumerate().for_each(|(rank, &j)| dy[j] = 21.0 * rank as f64);
    assert_gives(&gradient(&reduce(Reduce::KMin(k), "y+0*x"), &["y"]), &args.with("e", &e), &[&dy], 0.0);
}

/// Whole numbers, whose sums are exact. The rows of the products are shorter than a block of sums, as long, and longer.
#[test]
fn outer_products_are_summed_in_either_order() {
    let whole = |shape, seed| random(shape, seed).mapv(|value| (value * 3.0).round() as f32);
    for (dim, other) in [(40, 2), (23, 4), (9, 11), (3, 30)] {
        let (x, y, u, v) =
            (whole((19, dim), 1), whole((70, dim), 2), whole((19, other), 3), whole((70, other), 4));
        let b = whole((70, 1), 5);
        let entry = |i: usize, p: usize, q: usize| {
            (0..70).map(|j| f64::from((x[[i, p]] - y[[j, p]]) * (u[[i, q]] + v[[j, q]]) * b[[j, 0]])).sum()
        };
        let products = Array3::from_shape_fn((19, dim, other), |(i, p, q)| entry(i, p, q));
        let transposed = Vec::from_iter(products.view().permuted_axes([0, 2, 1]).iter().copied());
        let both = joined([
            sum("b*TensorProd(x-y,u+v)"),
            sum(&format!("TensorDot((x-y)*b,u+v,[{dim}],[{other}],[],[],[1,0])")),
        ]);
        let args = Args::new().i("x", &x).j("y", &y).i("u", &u).j("v", &v).j("b", &b);
        assert_gives(&both, &args, &[&Vec::from_iter(products), &transposed], 0.0);
    }
}

#[test]
fn a_large_tensor_product_is_right() {
    let (x, y) = (random((1, 20 * 8 * 27), 1), random((2, 27 * 3 * 64), 2));
    let expected = x.to_shape((160, 27)).unwrap().dot(&y.sum_axis(Axis(0)).to_shape((27, 192)).unwrap());
    let product = sum("TensorDot(x,y,[20,8,27],[27,3,64],[2],[0])");
    assert_gives(&product, &Args::new().i("x", &x).j("y", &y), &[&flat(&expected)], 1e-13);
}

#[test]
fn code_does_not_grow_with_the_dimension() {
    for target in ["sm_90", "x86-64-v3"] {
        let [narrow, wide] = [510, 51000].map(|dim| {
            let product = sum("(x|y)").declare([format!("x=Vi({dim})"), format!("y=Vj({dim})")]).unwrap();
            product.emit(Emit::Source, target.parse().unwrap(), Dtype::F32).unwrap().len()
        });
        assert!(wide < narrow + narrow / 4, "{target}: {narrow} bytes become {wide}");
    }
    let (x, y) = (random((2, 51000), 1), random((3, 51000), 2));
    let expected = x.dot(&y.t()).dot(&array![1.0, 1.0, 1.0]);
    assert_gives(&sum("(x|y)"), &Args::new().i("x", &x).j("y", &y), &[&flat(&expected)], 1e-12);
}
