//! Sizes past what an f32, a 32-bit offset or a grid can count.

use keopsc::ndarray::{Array1, Array3, array, aview1, s};
use keopsc::{Args, EngineKind, Output, Reduce};

use crate::support::arrays::flat;
use crate::support::reductions::{gradient, reduce, sum};
use crate::support::{KINDS, assert_gives, is_full, plan, run, run_all};

/// From here on, f32 has only the even numbers.
const EXACT: usize = 1 << 24;

#[test]
fn an_index_that_f32_cannot_hold_is_exact() {
    let mut y = vec![0f32; EXACT + 2];
    y[EXACT + 1] = -1.0;
    for kind in KINDS {
        // The stand-in takes ten seconds over every column.
        let args = Args::new().i("x", &[0.0]).j("y", &y);
        let args = match kind == EngineKind::Cuda && !is_full() {
            true => args.ranges(&[[0, 1, EXACT - 1000, EXACT + 2]]),
            false => args,
        };
        let outputs = run_all(kind, &reduce(Reduce::ArgMin, "x+y"), &args);
        assert_eq!(outputs, [Output::Indices(array![[16777217]].into_dyn())], "{kind}");
    }
}

#[test]
fn a_formula_tells_apart_indices_that_f32_cannot() {
    let (one, corner) = (aview1(&[1f32]), [[EXACT, EXACT + 4, EXACT, EXACT + 4]]);
    let ones = one.broadcast(EXACT + 4).unwrap();
    let args = Args::new().i("x", ones).j("y", ones).ranges(&corner);
    // The digits count the pairs off the diagonal, those within a band, and those below the diagonal.
    let digits = sum("x*y*(100*(I()!=J())+10*(Abs(I()-J())<=1)+(J()<I()))");
    for kind in KINDS {
        let counts = run(kind, &digits, &args);
        assert_eq!(counts.slice(s![EXACT - 1.., 0]), aview1(&[0.0, 320.0, 331.0, 332.0, 323.0]), "{kind}");
    }
}

#[test]
fn three_billion_outputs_are_planned_without_being_allocated() {
    let one = aview1(&[1f32]);
    let points = one.broadcast((30, 10000, 1)).unwrap();
    let args = Args::new().i("x", points).j("y", points);
    for kind in KINDS {
        let plan = plan(kind, &reduce(Reduce::None, "x*y"), &args);
        assert_eq!(plan.output_shapes(), [[30, 10000, 10000, 1]]);
        assert!(plan.explain().contains("pairs: 3000000000\n"), "{}", plan.explain());
        // A GPU holds the output before it goes to the host.
        let output = if kind == EngineKind::Cuda { 12_000_000_000 } else { 0 };
        assert!((1..output + (1 << 30)).contains(&plan.memory()), "{kind} plans {} bytes", plan.memory());
    }
}

#[test]
fn a_backward_pass_works_past_half_a_million_rows() {
    let x = Array1::from_shape_fn((1 << 19) + 3, |i| (i % 7) as f64);
    let args = Args::new().i("x", &x).j("y", &[1.0, 2.0]).with("e", 1.0);
    let (dx, dy) = (flat(&(6.0 * &x)), x.pow2().sum());
    assert_gives(&gradient(&sum("x*x*y"), &["x", "y"]), &args, &[&dx, &[dy, dy]], 0.0);
}

#[test]
fn there_can_be_more_batch_elements_than_a_grid_has_rows() {
    let x = Array3::from_shape_fn((70001, 1, 1), |(batch, ..)| batch as f64);
    let args = Args::new().i("x", &x).j("y", &[1.0, 2.0]);
    assert_gives(&sum("x*y"), &args, &[&flat(&(3.0 * &x))], 0.0);
    assert_gives(&gradient(&sum("x*y"), &["y"]), &args.with("e", 1.0), &[&[x.sum(); 2]], 0.0);
}
