//! The reductions of dMaSIF on three molecules, each a diagonal block.

use keopsc::ndarray::{Array2, ArrayD, Axis, s, stack};
use keopsc::{Args, EngineKind, Reduce, Reduction};
use serde_json::Value;

use super::{aliases_of, formula_of, load};
use crate::support::arrays::from_json;
use crate::support::reductions::{gradient, joined, reduce};
use crate::support::{KINDS, assert_close, plan, run, run_all, widened};

/// The file's own.
const TOLERANCE: f64 = 1e-9;

fn file() -> Value {
    load("dmasif_ops.json")
}

/// An array with one row for each entry of its first axis.
fn rows(value: &Value) -> Array2<f64> {
    let array = from_json(value);
    let (count, len) = (array.shape()[0], array.len());
    array.into_shape_with_order((count, len / count)).unwrap()
}

/// The points of each molecule, against its atoms or its points.
fn blocks(file: &Value, columns: &str) -> Vec<[usize; 2]> {
    let counts = |key: &str| serde_json::from_value::<Vec<usize>>(file[key].clone()).unwrap();
    counts("point_counts").into_iter().zip(counts(columns)).map(Into::into).collect()
}

fn reduction_of(case: &Value) -> Reduction {
    let k = case["k"].as_u64().map(|k| k as usize);
    let kind = Reduce::from_name(case["reduction"].as_str().unwrap(), k).unwrap();
    reduce(kind, &formula_of(case, case["formula"].as_str().unwrap())).declare(aliases_of(case)).unwrap()
}

fn outputs<const N: usize>(
    kind: EngineKind,
    reduction: &Reduction,
    args: &Args<'_, f64>,
) -> [ArrayD<f64>; N] {
    Vec::from_iter(run_all(kind, reduction, args).iter().map(widened)).try_into().unwrap()
}

#[test]
fn the_soft_distance_and_its_gradients() {
    let file = file();
    let (case, blocks) = (&file["soft_distance"], blocks(&file, "atom_counts"));
    let [x, a, s] = ["x", "a", "s"].map(|name| rows(&file[name]));
    let args = Args::new().with("x", &x).with("a", &a).with("s", &s).blocks(&blocks);
    let forward = joined(case["reductions"].as_array().unwrap().iter().map(reduction_of));
    let backward = forward.gradient_of_all(["x", "a"], ["of_log", "of_sums"]).unwrap();
    for kind in KINDS {
        let [log, sums] = outputs(kind, &forward, &args);
        let (log, total) = (log.slice(s![.., 0]), sums.slice(s![.., 1]));
        let mean = &sums.slice(s![.., 0]) / &total;
        assert_close(&(-&mean * log), &from_json(&case["output"]), TOLERANCE, kind);

        let e = rows(&case["cotangent"]).remove_axis(Axis(1));
        let of_log = (-&e * &mean).insert_axis(Axis(1));
        let of_sums = stack![Axis(1), -&e * log / total, &e * &log * &mean / total];
        let gradients: [_; 2] =
            outputs(kind, &backward, &args.clone().with("of_log", &of_log).with("of_sums", &of_sums));
        for (found, name) in gradients.iter().zip(["x", "a"]) {
            assert_close(found, &rows(&case["gradients"][name]), TOLERANCE, format!("{name} on {kind}"));
        }
    }
}

#[test]
fn the_nearest_atoms() {
    let file = file();
    let (case, blocks) = (&file["knn"], blocks(&file, "atom_counts"));
    let [x, a] = ["x", "a"].map(|name| rows(&file[name]));
    let both = joined([reduction_of(case), reduce(Reduce::KMin(4), "SqDist(x,a)")]);
    for kind in KINDS {
        let [indices, distances] =
            outputs(kind, &both, &Args::new().with("x", &x).with("a", &a).blocks(&blocks));
        assert_close(&indices, &rows(&case["indices"]), 0.0, kind);
        assert_close(&distances, &rows(&case["squared_distances"]), TOLERANCE, kind);
    }
}

#[test]
fn the_normals_and_curvatures() {
    let file = file();
    let (normals, curvature, blocks) = (&file["normals"], &file["curvature"], blocks(&file, "point_counts"));
    let (x, n, uv) = (rows(&file["x"]), rows(&file["n"]), rows(&curvature["uv"]));
    let (scales, scale) = (from_json(&normals["t"]), from_json(&curvature["t"]));
    let points = Args::new().with("x", &x).with("y", &x).blocks(&blocks);
    for kind in KINDS {
        let sums = run(kind, &reduction_of(normals), &points.clone().with("m", &n).with("t", &scales));
        assert_close(&sums, &rows(&normals["sums"]), TOLERANCE, kind);
        let sums = sums.into_shape_with_order((x.nrows(), 2, 3)).unwrap();
        let units = &sums / &sums.pow2().sum_axis(Axis(2)).sqrt().insert_axis(Axis(2));
        assert_close(&units, &from_json(&normals["normalised"]), TOLERANCE, kind);

        let coarse = units.slice(s![.., 1, ..]);
        let args = points.clone().with("n", coarse).with("m", coarse).with("uv", &uv).with("t", &scale);
        assert_close(&run(kind, &reduction_of(curvature), &args), &rows(&curvature["sums"]), TOLERANCE, kind);
    }
}

#[test]
fn the_convolution_and_its_gradients_in_two_passes() {
    const WEIGHTS: [&str; 4] = ["A1", "B1", "A2", "B2"];
    let file = file();
    let (case, blocks) = (&file["convolution"], blocks(&file, "point_counts"));
    let [x, frames, f] = ["x", "F", "f"].map(|name| rows(&case["inputs"][name]));
    let weights = WEIGHTS.map(|name| from_json(&case["inputs"][name]).into_flat());
    let args = Args::new().with("x", &x).with("y", &x).with("F", &frames).with("f", &f).blocks(&blocks);
    let args = args.with("m", frames.slice(s![.., ..3]));
    let args = WEIGHTS.iter().zip(&weights).fold(args, |args, (name, weight)| args.with(name, weight));
    let (forward, e) = (reduction_of(case), rows(&case["cotangent"]));
    let by = [&["x", "F", "f"][..], &WEIGHTS, &["y"]].concat();
    let pairs: usize = blocks.iter().map(|[rows, columns]| rows * columns).sum();
    for kind in KINDS {
        assert_close(&run(kind, &forward, &args), &rows(&case["output"]), TOLERANCE, kind);

        let args = args.clone().with("e", &e);
        let mut plan = plan(kind, &gradient(&forward, &by), &args);
        let mut gradients = Vec::from_iter(plan.run(&args).unwrap().iter().map(widened));
        // One array has both roles.
        let dy = gradients.pop().unwrap();
        gradients[0] += &dy;
        for (found, name) in gradients.iter().zip(&by) {
            let expected = from_json(&case["gradients"][name]);
            assert_close(&found.flatten(), &expected.flatten(), TOLERANCE, format!("{name} on {kind}"));
        }
        assert_eq!(plan.report().pairs_evaluated(), 2 * pairs as u64, "{kind}");
    }
}
