//! Arrays, ranges and settings that are refused.

use keopsc::ndarray::{Array1, Array2, ArrayD, aview1};
use keopsc::{Args, Destination, Device, Engine, EngineKind, Reduce, Reduction, SumScheme};

use super::refused;
use crate::support::reductions::{gradient, reduce, sum};
use crate::support::{KINDS, engine, plan, settings};

fn zeros(shape: &[usize]) -> ArrayD<f64> {
    ArrayD::zeros(shape)
}

/// Asserts that every engine refuses to plan, and has put nothing in its cache.
#[track_caller]
fn check(reduction: &Reduction, args: &Args<'_, f64>, words: &[&str]) {
    let folder = tempfile::tempdir().unwrap();
    for kind in KINDS {
        refused(settings(kind).cache_dir(folder.path()).build().unwrap().plan(reduction, args), words);
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_variable_must_be_given_once_with_a_role() {
    let (product, x) = (sum("x*y"), Args::new().i("x", &[1.0]));
    check(&product, &x, &["`y`", "missing"]);
    check(&product.clone().declare(["x=Vi(1)", "y=Vj(1)"]).unwrap(), &x, &["`y`", "missing"]);
    check(&product, &x.clone().j("y", &[1.0]).j("y", &[2.0]), &["`y`", "twice"]);
    check(&product, &x.clone().with("y", &[1.0]), &["`y`", "role"]);
    check(&product, &x.j("y", 1.0), &["`y`", "shape ()"]);
}

#[test]
fn an_array_must_fit_its_declaration() {
    let declared = sum("x").declare(["x=Vi(2)"]).unwrap();
    check(&declared, &Args::new().with("x", &zeros(&[2, 3])), &["`x`", "Vi(2)", "(2, 3)"]);
    check(&declared, &Args::new().with("x", &[0.0; 5]), &["`x`", "Vi(2)", "(5,)"]);
    check(&declared, &Args::new().j("x", &zeros(&[2, 2])), &["`x`", "Vi(2)", "Vj"]);
}

#[test]
fn a_width_must_be_within_the_limits() {
    check(&sum("x"), &Args::new().i("x", &zeros(&[4, 0])), &["`x`", "0"]);
    let wide = aview1(&[0.0]);
    check(&sum("x"), &Args::new().i("x", wide.broadcast((1, 1 << 40)).unwrap()), &["`x`", "16777216"]);
}

#[test]
fn arrays_must_agree_on_their_lengths_and_batches() {
    let [x, y, b, w] = [&[2, 4, 1][..], &[3, 5, 1], &[6, 1], &[4, 7]].map(zeros);
    check(&sum("y*b"), &Args::new().j("y", &y).j("b", &b), &["M", "`y`", "(3, 5, 1)", "`b`", "(6, 1)"]);
    check(&sum("w*b"), &Args::new().ij("w", &w).j("b", &b), &["M", "`w`", "`b`"]);
    check(
        &sum("x*y"),
        &Args::new().i("x", &x).j("y", &y),
        &["broadcast", "`x`", "(2, 4, 1)", "`y`", "(3, 5, 1)"],
    );
}

#[test]
fn ranges_must_be_in_bounds_and_disjoint() {
    let (product, args) = (sum("x*y"), Args::new().i("x", &[0.0; 4]).j("y", &[0.0; 5]));
    for outside in [[0, 5, 2, 3], [2, 3, 0, 6], [3, 2, 0, 1], [2, 3, 4, 3], [2, usize::MAX, 2, usize::MAX]] {
        check(
            &product,
            &args.clone().ranges(&[[0, 1, 0, 1], outside]),
            &["block 1", &format!("{outside:?}")],
        );
    }
    let overlapping = [[0, 2, 0, 2], [3, 4, 0, 5], [1, 3, 1, 4]];
    check(&product, &args.clone().ranges(&overlapping), &["0 and 2", "overlap"]);
    for blocks in [&[[2, 2], [2, 2]][..], &[[2, 2], [3, 3]], &[[usize::MAX, 5], [5, 0]], &[]] {
        check(&product, &args.clone().blocks(blocks), &["blocks", "N = 4", "M = 5"]);
    }
}

#[test]
fn a_seed_of_the_wrong_shape_is_refused_with_the_right_one() {
    let (x, y, transposed) = (zeros(&[4, 3]), zeros(&[5, 3]), zeros(&[3, 4]));
    let (product, args) = (sum("x*y"), Args::new().i("x", &x).j("y", &y));
    check(&gradient(&product, &["y"]), &args.clone().with("e", &transposed), &["`e`", "(3, 4)", "(4, 3)"]);
    check(&gradient(&product, &["y"]), &args, &["`e`", "missing"]);
    check(
        &product.directional([("y", "u")]).unwrap(),
        &args.clone().with("u", &x),
        &["`u`", "(4, 3)", "(5, 3)"],
    );
    check(&product.gradient(["x"], "y").unwrap(), &args, &["`y`"]);
}

#[test]
fn a_wrong_destination_is_refused_and_left_as_it_was() {
    let args = Args::new().i("x", &[1.0, 2.0]).j("y", &[3.0]);
    for kind in KINDS {
        let mut plan = plan(kind, &reduce(Reduce::MinArgMin, "x*y"), &args);
        let (mut values, mut others, mut long) = (Array2::ones((2, 1)), [1.0; 2], Array1::ones(3));
        refused(plan.run_into(&args, &mut values), &["2 outputs", "1 destination"]);
        let floats = &mut [(&mut values).into(), others.as_mut_slice().into()];
        refused(plan.run_into_all(&args, floats), &["output 1", "i64"]);
        let too_long = &mut [(&mut values).into(), Destination::indices(long.view_mut())];
        refused(plan.run_into_all(&args, too_long), &["output 1", "(2, 1)", "(3,)"]);
        assert_eq!(values, Array2::<f64>::ones((2, 1)), "{kind}");
    }
}

#[test]
fn an_output_that_no_memory_can_hold_is_an_error() {
    let one = aview1(&[1.0]);
    for (len, words) in [(1 << 24, "2251799813685248 bytes"), (1 << 40, "too large")] {
        let points = one.broadcast(len).unwrap();
        for kind in KINDS {
            let args = Args::new().i("x", points).j("y", points);
            let error = engine(kind).run(&reduce(Reduce::None, "x*y"), &args).unwrap_err();
            assert!(error.to_string().contains(words), "{kind}: {error}");
        }
    }
}

#[test]
fn run_refuses_a_reduction_that_has_no_single_array_of_values() {
    let args = Args::new().i("x", &[1.0]);
    refused(engine(EngineKind::Interpreter).run(&reduce(Reduce::ArgMin, "x"), &args), &["run_all"]);
}

#[test]
fn bad_settings_are_refused() {
    refused(Engine::builder().threads(0).build(), &["threads", "0"]);
    refused(Engine::builder().threads(usize::MAX).build(), &["threads"]);
    refused(Engine::builder().cpu_target("sm_90".parse().unwrap()).build(), &["sm_90"]);
    refused("gpu".parse::<Device>(), &["`gpu`", "`cuda`"]);
    refused("pairwise".parse::<SumScheme>(), &["`pairwise`", "`kahan`"]);
}
