//! Searches that keep their tree, and the jobs on which pruning could fall off a cliff.

use keopsc::ndarray::{Array1, Array2, s};
use keopsc::{Args, EngineKind, Operand, Pruning, Reduce, Reduction};

use crate::support::arrays::random;
use crate::support::reductions::{gradient, reduce, sum};
use crate::support::{KINDS, assert_close, engine, plan, run_all, widened};

/// The share of the pairs that it visits. The results are those of a dense run.
fn share(kind: EngineKind, reduction: &Reduction, args: &Args<'_, f64>) -> f64 {
    let mut pruned = plan(kind, &reduction.clone().pruning(Pruning::Always), args);
    let dense = run_all(EngineKind::Native, &reduction.clone().pruning(Pruning::Never), args);
    for (found, right) in pruned.run(args).unwrap().iter().zip(&dense) {
        assert_close(&widened(found), &widened(right), 1e-12, format_args!("{reduction:?} on {kind}"));
    }
    pruned.report().share_visited()
}

fn half_equal(count: usize) -> Array2<f64> {
    let mut points = random([count, 2], 1);
    points.slice_mut(s![..;2, ..]).fill(0.25);
    points
}

#[test]
fn a_condition_prunes_whatever_it_guards() {
    let (x, h, [inner, outer]) =
        (random([2000, 2], 1), random([2000, 32], 2), [64, 1024].map(|len| random(len, 3)));
    let args = Args::new().i("x", &x).j("y", &x).j("h", &h).param("U", &inner).param("V", &outer);
    let layer = "MatVecMult(V,ReLU(MatVecMult(U,y-x)))*h";
    let summed = sum(&format!("Step(0.003-SqDist(x,y))*{layer}"));
    assert!(share(EngineKind::Native, &summed, &args) < 0.2);
    assert!(
        share(EngineKind::Native, &gradient(&summed, &["x", "h", "V"]), &args.clone().with("e", 1.0)) < 0.2
    );
    for kind in [Reduce::Max, Reduce::LogSumExp] {
        assert!(
            share(
                EngineKind::Native,
                &reduce(kind, &format!("IfElse(SqDist(x,y)<0.003,{layer},-inf)")),
                &args
            ) < 0.2
        );
    }
}

#[test]
fn equal_points_take_linear_time_and_ties_go_to_the_lowest_index() {
    let nearest = reduce(Reduce::KMinArgKMin(10), "SqDist(x,y)");
    for reduction in [nearest.clone(), nearest.clone().excluding_self()] {
        let [few, many] = [4000, 16_000].map(|count| {
            let x = half_equal(count);
            share(EngineKind::Native, &reduction, &Args::new().i("x", &x).j("y", &x)) * count as f64
        });
        assert!(many < 1.5 * few && many < 1000.0, "{few} and {many} columns for each row");
    }
    let (gpu, x) = (engine(EngineKind::Cuda), half_equal(3000));
    let (copy, queries) = (gpu.upload(&x).unwrap(), x.slice(s![..64, ..]));
    let found = gpu
        .run_all(&nearest.clone().pruning(Pruning::Always), &Args::new().i("x", queries).j("y", &copy))
        .unwrap();
    assert_eq!(found[1], run_all(EngineKind::Native, &nearest, &Args::new().i("x", queries).j("y", &x))[1]);
}

#[test]
fn periodic_distances_prune_as_others_do() {
    let (x, kinds) = (random([8000, 2], 1) * 5.0, Array1::from_iter((0..8000).map(|k| k % 2)));
    let kinds = Operand::integers(kinds.view());
    let args = Args::new()
        .i("x", &x)
        .j("y", &x)
        .i("s", kinds.clone())
        .j("t", kinds)
        .param("L", 10.0)
        .param("T", &[0.02, 0.05, 0.05, 0.1]);
    let with = |difference| sum(&format!("d={difference}; (SqNorm2(d)<Lookup(T,2*s+t,1))*d*Lookup(T,s+t,1)"));
    let plain = share(EngineKind::Native, &with("x-y"), &args);
    for difference in ["Mod(x-y,L,-L/2)", "Mod(x-y+L/2,L,0)-L/2", "x-y-L*Round((x-y)/L,0)"] {
        let periodic = share(EngineKind::Native, &with(difference), &args);
        assert!(periodic < 1.25 * plain && periodic < 0.1, "{difference}: {periodic} against {plain}");
    }
}

#[test]
fn whole_boxes_inside_a_radius_are_counted_without_a_visit() {
    let x = random([2, 12_000, 2], 1);
    let args = Args::new().i("x", &x).j("y", &x);
    for formula in ["SqDist(x,y)<2", "0.5*Step(SqDist(x,y)-0.1)"] {
        assert!(share(EngineKind::Native, &sum(formula), &args) < 0.25, "{formula}");
    }
    let x = random([600, 1], 2);
    KINDS.into_iter().for_each(|kind| {
        _ = share(
            kind,
            &sum("Abs(x-y)<1"),
            &Args::new().i("x", &x).j("y", &x).blocks(&[[400, 100], [200, 500]]),
        )
    });
}

#[test]
fn a_search_gives_what_an_ordinary_run_does() {
    let (y, mut x) = (half_equal(6000), random([7, 2], 2) * 1.2);
    (x[[0, 0]], x[[0, 1]], x[[1, 0]]) = (0.25, 0.25, f64::NAN);
    let reductions = [
        reduce(Reduce::KMinArgKMin(20), "SqDist(x,y)").excluding_self(),
        reduce(Reduce::ArgWhere, "SqDist(x,y)<r"),
        reduce(Reduce::Mean, "SqDist(x,y)<r"),
        sum("(SqDist(x,y)<r)*y"),
    ];
    for (reduction, kind) in reductions.iter().flat_map(|reduction| KINDS.map(|kind| (reduction, kind))) {
        let search = engine(kind).search(reduction, &Args::new().j("y", &y)).unwrap();
        for (queries, radius) in
            [(x.slice(s![..1, ..]), 0.001), (x.slice(s![1..2, ..]), 0.01), (x.slice(s![2.., ..]), 0.002)]
        {
            let args = Args::new().i("x", queries).param("r", radius);
            let right = run_all(EngineKind::Interpreter, reduction, &args.clone().j("y", &y));
            for (found, right) in search.run_all(&args).unwrap().iter().zip(&right) {
                assert_close(
                    &widened(found),
                    &widened(right),
                    1e-13,
                    format_args!("{reduction:?} on {kind}"),
                );
            }
        }
    }
}
