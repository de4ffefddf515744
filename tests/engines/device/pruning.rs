//! Pruning of arrays that are on the GPU.

use keopsc::ndarray::Array2;
use keopsc::{Args, Destination, EngineKind, Operand, Pruning, Reduce};

use super::{assert_only_enqueues, on_cpu, plain_engine, run_on_device};
use crate::support::arrays::random;
use crate::support::reductions::{gradient, reduce, sum};
use crate::support::{assert_close, counter, engine, widened};

const NARROW: &str = "Exp(-SqDist(x,y)*3000)*b";

fn fetched() -> u64 {
    counter("thread_bytes_to_host").unwrap_or(0)
}

#[test]
fn only_boxes_and_a_sample_go_to_the_host() {
    let (engine, x, mut y) = (engine(EngineKind::Cuda), random((2100, 2), 1), random((4500, 2), 2));
    (y[[17, 0]], y[[4000, 1]]) = (f64::NAN, f64::INFINITY);
    let reduction = reduce(Reduce::ArgKMin(4), "SqDist(x,y)");
    let expected = on_cpu(&reduction.clone().pruning(Pruning::Never), &Args::new().i("x", &x).j("y", &y));
    let (on_gpu, mut found) =
        ([&x, &y].map(|points| engine.upload(points).unwrap()), engine.index_zeros(&[2100, 4]).unwrap());
    let args = Args::new().i("x", &on_gpu[0]).j("y", &on_gpu[1]);
    let (mut plan, before) = (engine.plan(&reduction.pruning(Pruning::Always), &args).unwrap(), fetched());
    plan.run_into(&args, Destination::device_indices(&mut found)).unwrap();
    let (bytes, share) = (fetched() - before, plan.report().share_visited());
    assert_eq!(found.to_host().unwrap().mapv(|index| index as f64), expected[0]);
    assert_eq!(plan.forecast(&args).unwrap(), share);
    let copied = bytes as f64 / ((x.len() + y.len()) * size_of::<f64>()) as f64;
    assert!(share < 0.4 && copied < 0.125, "{share} visited, {copied} copied");
}

#[test]
fn a_search_that_leaves_out_each_point_itself_is_pruned_too() {
    let engine = plain_engine();
    let x = engine.upload(&random((30_000, 2), 1)).unwrap();
    let (args, reduction) =
        (Args::new().i("x", &x).j("y", &x), reduce(Reduce::ArgKMin(4), "IfElse(I()!=J(),SqDist(x,y),9)"));
    let share = engine.plan(&reduction.pruning(Pruning::Always), &args).unwrap().forecast(&args).unwrap();
    assert!(share < 0.3, "{share} visited");
}

/// A gradient of a log-sum is bounded by an earlier kernel's result, which stays on the GPU too.
#[test]
fn sums_keep_their_tolerance_wherever_each_array_is() {
    let (engine, e) = (engine(EngineKind::Cuda), Array2::ones((700, 1)));
    let arrays = [random((700, 2), 1), random((1500, 2), 2), random((1500, 1), 3)];
    let on_gpu = arrays.each_ref().map(|array| engine.upload(array).unwrap());
    let log_sum = gradient(&reduce(Reduce::LogSumExp, "b-SqDist(x,y)*3000"), &["x", "b"]);
    for (reduction, places) in [(sum(NARROW), &[7, 3, 4, 2, 1][..]), (log_sum, &[7])] {
        let bind = |places: usize| {
            let [x, y, b]: [Operand<'_, f64>; 3] = std::array::from_fn(|k| {
                if places >> k & 1 == 1 { (&on_gpu[k]).into() } else { (&arrays[k]).into() }
            });
            let args = Args::new().i("x", x).j("y", y).j("b", b);
            if reduction.output_shapes(&args).is_ok() { args } else { args.with("e", &e) }
        };
        let expected = on_cpu(&reduction.clone().pruning(Pruning::Never), &bind(0));
        for &places in places {
            let pruned = reduction.clone().pruning(Pruning::Always).tolerance(1e-7).unwrap();
            let mut plan = engine.plan(&pruned, &bind(places)).unwrap();
            let outputs = plan.run(&bind(places)).unwrap();
            assert!(plan.report().share_visited() < 0.6, "{places:03b}: {}", plan.report().share_visited());
            outputs
                .iter()
                .zip(&expected)
                .for_each(|(found, expected)| assert_close(&widened(found), expected, 1e-6, places));
        }
    }
}

#[test]
fn a_job_that_the_gpu_does_faster_than_the_host_plans_it_is_not_looked_at() {
    let engine = plain_engine();
    let [x, b] = [2, 1].map(|dim| engine.upload(&random((1500, dim), 1)).unwrap());
    let args = Args::new().i("x", &x).j("y", &x).j("b", &b);
    assert_only_enqueues(run_on_device(&engine, &mut engine.plan(&sum(NARROW), &args).unwrap(), &args).1);

    // Ordering these on one core takes longer than all their pairs, on any card.
    let x = random((20_000, 3), 1);
    let plan = engine.plan(&reduce(Reduce::Min, "SqDist(x,y)"), &Args::new().i("x", &x).j("y", &x)).unwrap();
    assert!(plan.explain().contains("not pruned"), "{}", plan.explain());
}
