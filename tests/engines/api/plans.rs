//! Reuse, progress, budgets and threads.

use std::ops::ControlFlow;
use std::sync::{Arc, Barrier, Mutex};

use keopsc::ndarray::{Array2, aview1};
use keopsc::{Args, EngineKind, ErrorKind, Plan, Progress, Reduction};
use miette::Diagnostic;

use super::refused;
use crate::support::arrays::{gaussian, random};
use crate::support::reductions::sum;
use crate::support::{KINDS, assert_close, plan, plan_on, settings, widened};

fn convolution() -> Reduction {
    sum("Exp(-SqDist(x,y))*b")
}

/// The arrays of a [`convolution`].
struct Cloud([Array2<f64>; 3]);

impl Cloud {
    fn new(n: usize, m: usize, seed: u64) -> Self {
        Self([random((n, 3), seed), random((m, 3), seed + 100), random((m, 2), seed + 200)])
    }

    fn args(&self) -> Args<'_, f64> {
        Args::new().i("x", &self.0[0]).j("y", &self.0[1]).j("b", &self.0[2])
    }

    #[track_caller]
    fn check(&self, plan: &mut Plan<f64>) {
        let [x, y, b] = &self.0;
        assert_close(
            &widened(&plan.run(&self.args()).unwrap()[0]),
            &gaussian(x, y).dot(b),
            1e-12,
            plan.engine(),
        );
    }
}

#[test]
fn a_plan_runs_on_new_arrays_of_its_shapes_and_refuses_others() {
    let cloud = Cloud::new(40, 70, 0);
    let ([x, y, b], narrow) = (&cloud.0, random((70, 1), 1));
    for kind in KINDS {
        let mut plan = plan(kind, &convolution(), &cloud.args());
        (0..3).for_each(|seed| Cloud::new(40, 70, seed).check(&mut plan));
        refused(plan.run(&Cloud::new(41, 70, 0).args()), &["`x`", "(41, 3)", "(40, 3)"]);
        refused(plan.run(&Args::new().i("x", x).j("y", y).j("b", &narrow)), &["b=Vj(2)", "b=Vj(1)"]);
        refused(plan.run(&Args::new().i("x", x).j("y", y)), &["`b`"]);
        refused(plan.run(&cloud.args().ranges(&[[0, 1, 0, 1]])), &["ranges"]);
        let reordered = plan.run(&Args::new().j("b", b).j("y", y).i("x", x)).unwrap();
        assert_close(&widened(&reordered[0]), &gaussian(x, y).dot(b), 1e-12, kind);
    }
}

#[test]
fn other_sizes_and_other_engines_compile_nothing() {
    for kind in [EngineKind::Native, EngineKind::Cuda] {
        let folder = tempfile::tempdir().unwrap();
        let compiled = [(5, 7), (1, 3000), (2000, 2)].map(|(n, m)| {
            let (engine, cloud) =
                (settings(kind).cache_dir(folder.path().join("kernels")), Cloud::new(n, m, 0));
            let mut plan = plan_on(kind, &engine.build().unwrap(), &convolution(), &cloud.args()).unwrap();
            cloud.check(&mut plan);
            plan.report().kernels_compiled()
        });
        assert!(compiled[0] > 0 && compiled[1..] == [0, 0], "{kind} compiled {compiled:?}");
    }
}

/// Records each report, and answers it.
fn watch(plan: &mut Plan<f64>, answer: fn(Progress) -> ControlFlow<()>) -> Arc<Mutex<Vec<Progress>>> {
    let (seen, caller) = (Arc::new(Mutex::new(Vec::new())), std::thread::current().id());
    let record = Arc::clone(&seen);
    plan.on_progress(move |progress| {
        assert_eq!(std::thread::current().id(), caller);
        record.lock().unwrap().push(progress);
        answer(progress)
    });
    seen
}

#[test]
fn progress_rises_to_the_number_of_pairs() {
    let cloud = Cloud::new(900, 1100, 0);
    for kind in KINDS {
        let mut plan = plan(kind, &convolution(), &cloud.args());
        let seen = watch(&mut plan, |_| ControlFlow::Continue(()));
        cloud.check(&mut plan);
        let seen = seen.lock().unwrap();
        assert!(seen.is_sorted_by_key(|progress| progress.done()), "{kind}: {seen:?}");
        assert!(seen.iter().all(|progress| progress.total() == 990_000), "{kind}: {seen:?}");
        assert_eq!(seen.last().unwrap().done(), 990_000, "{kind}");
    }
}

#[test]
fn a_cancelled_run_stops_early_and_the_plan_runs_again() {
    let cloud = Cloud::new(1500, 1500, 0);
    for kind in KINDS {
        // On one thread and in small pieces, the first report cannot be the last.
        let engine = settings(kind).threads(1).memory(200_000).build().unwrap();
        let mut plan = plan_on(kind, &engine, &convolution(), &cloud.args()).unwrap();
        let seen = watch(&mut plan, |_| ControlFlow::Break(()));
        assert_eq!(plan.run(&cloud.args()).unwrap_err().kind(), ErrorKind::Cancelled, "{kind}");
        assert!(matches!(seen.lock().unwrap()[..], [only] if only.done() < only.total()), "{kind}: {seen:?}");
        plan.on_progress(|_| ControlFlow::Continue(()));
        cloud.check(&mut plan);
    }
}

#[test]
fn a_trillion_pairs_can_be_cancelled_on_several_threads() {
    let one = aview1(&[1.0]);
    let ones = one.broadcast(1_000_000).unwrap();
    let args = Args::new().i("x", ones).j("y", ones);
    for kind in [EngineKind::Interpreter, EngineKind::Native] {
        let mut plan =
            plan_on(kind, &settings(kind).threads(4).build().unwrap(), &sum("Exp(x*y)"), &args).unwrap();
        watch(&mut plan, |_| ControlFlow::Break(()));
        assert_eq!(plan.run(&args).unwrap_err().kind(), ErrorKind::Cancelled, "{kind}");
    }
}

#[test]
fn a_budget_is_kept_down_to_the_least_that_the_refusal_names() {
    let cloud = Cloud::new(300, 700, 0);
    for kind in KINDS {
        let within =
            |budget| plan_on(kind, &settings(kind).memory(budget).build()?, &convolution(), &cloud.args());
        let help = refused(within(100), &["budget", "100 bytes"]).help().unwrap().to_string();
        let least: usize = help.split(' ').find_map(|word| word.parse().ok()).unwrap();
        refused(within(least - 1), &["budget", &least.to_string()]);
        for budget in [least, least + 1000, 2 * least, 10 * least, usize::MAX] {
            let mut plan = within(budget).unwrap();
            cloud.check(&mut plan);
            let (planned, peak) = (plan.memory(), plan.report().peak_bytes());
            assert!(0 < peak && peak <= planned && planned <= budget, "{kind}: {peak}, {planned}, {budget}");
        }
    }
}

#[test]
fn sixteen_threads_share_one_engine_and_one_reduction() {
    for kind in KINDS {
        let (engine, convolution) = (settings(kind).threads(3).build().unwrap(), convolution());
        let start = Barrier::new(16);
        let work = |thread: usize| {
            start.wait();
            for round in 0..6 {
                let cloud = Cloud::new(1 + 23 * thread, 1 + 90 * round, thread as u64);
                cloud.check(&mut plan_on(kind, &engine, &convolution, &cloud.args()).unwrap());
            }
        };
        std::thread::scope(|scope| {
            for thread in 0..16 {
                scope.spawn(move || work(thread));
            }
        });
    }
}
