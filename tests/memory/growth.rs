//! Nothing grows from call to call, and nothing is left behind.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;

use keopsc::ndarray::Array2;
use keopsc::{Args, Device, Engine, ErrorKind, Reduction};

use crate::books::{LIVE, SLACK, device_resources, heap_peak, holds_nothing, is_full, take_turn};

const DEVICES: [Device; 3] = [Device::Interpreter, Device::Cpu, Device::Cuda(0)];

#[test]
fn many_calls_of_changing_size_leave_memory_flat() {
    let _turn = take_turn();
    let forward = Reduction::sum("Exp(-p*Square(x-y))").unwrap();
    let points = [1f32; 20];
    for device in DEVICES {
        let engine = Engine::new(device.clone()).unwrap();
        let call = |number: usize| {
            let (n, m) = (2 + number % 7, 2 + number % 11);
            let (ranges, blocks) = ([[0, n, 1, m]], [[1, 1], [n - 1, m - 1]]);
            let args = Args::new().i("x", &points[..n]).j("y", &points[..m]).param("p", number as f32);
            let (args, terms) = match number % 3 {
                0 => (args, m),
                1 => (args.ranges(&ranges), m - 1),
                _ => (args.blocks(&blocks), m - 1),
            };
            let mut plan = engine.plan(&forward, &args).unwrap();
            assert!(number == 0 || plan.report().kernels_compiled() == 0);
            assert_eq!(plan.run(&args).unwrap().remove(0).into_values().unwrap()[[1, 0]], terms as f32);
            drop(plan);
            let backward = forward.gradient(["x", "y", "p"], "e").unwrap();
            assert_eq!(engine.run_all(&backward, &args.with("e", 1.0)).unwrap().len(), 3);
        };
        (0..7 * 11 * 3).for_each(call);
        let (heap, resources) = (LIVE.load(Relaxed), device_resources());
        (0..if is_full() { 100_000 } else { 2500 }).for_each(call);
        let after = LIVE.load(Relaxed);
        assert!(after <= heap + SLACK, "{device:?}: {heap} bytes became {after}");
        assert_eq!(device_resources(), resources, "{device:?}");
    }
}

#[test]
fn a_reduction_that_is_parsed_again_for_each_call_leaves_memory_flat() {
    let _turn = take_turn();
    for device in DEVICES {
        let engine = Engine::new(device.clone()).unwrap();
        let call = |_| {
            let args = Args::new().i("x", &[2.0]).j("y", &[3.0]);
            assert_eq!(engine.run(&Reduction::sum("x*y").unwrap(), &args).unwrap()[[0, 0]], 6.0);
        };
        (0..300).for_each(call);
        let (heap, resources) = (LIVE.load(Relaxed), device_resources());
        (0..500).for_each(call);
        let after = LIVE.load(Relaxed);
        assert!(after <= heap + SLACK, "{device:?}: {heap} bytes became {after}");
        assert_eq!(device_resources(), resources, "{device:?}");
    }
}

#[test]
fn a_jacobian_takes_no_more_memory_than_its_plan_states() {
    let _turn = take_turn();
    let (x, u) = (Array2::<f64>::ones((4000, 10)), Array2::zeros((100, 10)));
    let args = Args::new().i("x", &x).j("u", &u);
    let slopes = Reduction::new(keopsc::Reduce::None, "Grad(SqDist(x,u),u,1)").unwrap();
    for device in [Device::Interpreter, Device::Cpu] {
        let mut jacobian = vec![0.0; 4000 * 100 * 10];
        let mut plan = Engine::builder()
            .device(device.clone())
            .threads(2)
            .build()
            .unwrap()
            .plan(&slopes, &args)
            .unwrap();
        let (used, ()) = heap_peak(|| plan.run_into(&args, &mut jacobian[..]).unwrap());
        let planned = plan.memory();
        // The first run also starts the second thread.
        assert!(used <= planned + 4 * SLACK, "{device:?} planned {planned} bytes, and used {used}");
        assert!(planned < size_of_val(&jacobian[..]) / 16, "{device:?} planned {planned} bytes");
        assert!(jacobian.iter().all(|&slope| slope == -2.0));
    }
}

#[test]
fn a_warm_plan_allocates_nothing() {
    let _turn = take_turn();
    let (points, mut sums) = (Array2::<f64>::zeros((50, 3)), [0.0; 50]);
    let args = Args::new().i("x", &points).j("y", &points);
    for device in [Device::Interpreter, Device::Cpu] {
        let engine = Engine::builder().device(device).threads(1).build().unwrap();
        let mut plan = engine.plan(&Reduction::sum("Exp(-SqDist(x,y))").unwrap(), &args).unwrap();
        plan.run_into(&args, &mut sums[..]).unwrap();
        assert_eq!(heap_peak(|| plan.run_into(&args, &mut sums[..]).unwrap()).0, 0);
        assert_eq!(sums, [50.0; 50]);
    }
}

#[test]
fn a_dropped_engine_holds_nothing_on_the_device_and_a_cpu_engine_takes_nothing() {
    let _turn = take_turn();
    for device in [Device::Cuda(0), Device::Cpu, Device::Interpreter] {
        let engine = Engine::new(device.clone()).unwrap();
        let root = engine.run(&Reduction::sum("Rsqrt(x)").unwrap(), &Args::new().i("x", &[4.0])).unwrap();
        assert_eq!(root[[0, 0]], 0.5);
        assert!(device == Device::Cuda(0) || holds_nothing(), "{device:?}: {:?}", device_resources());
        drop(engine);
        assert!(holds_nothing(), "after {device:?}: {:?}", device_resources());
    }
}

/// Whether a forked child finds that this holds. An alarm ends a child that hangs.
fn holds_in_a_child(check: impl FnOnce() -> bool) -> bool {
    let mut status = 0;
    // SAFETY: the other tests wait for their turn, so they hold no lock that the child needs. The child never
    // returns into the harness.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(120);
            libc::_exit(i32::from(!catch_unwind(AssertUnwindSafe(check)).unwrap_or(false)));
        }
        assert!(child > 0 && libc::waitpid(child, &mut status, 0) == child);
    }
    status == 0
}

#[test]
fn a_forked_child_gets_the_answer_or_a_clear_error() {
    let _turn = take_turn();
    let (product, ones) = (Reduction::sum("Exp(x-y)").unwrap(), vec![1f32; 1500]);
    let args = Args::new().i("x", &ones).j("y", &ones);
    for device in DEVICES {
        let engine = Engine::builder().device(device.clone()).threads(4).build().unwrap();
        let is_right =
            |engine: &Engine| engine.run(&product, &args).map(|sums| sums.iter().all(|&sum| sum == 1500.0));
        assert!(is_right(&engine).unwrap());
        let inherited = engine.clone();
        let in_child = || match (is_right(&inherited), &device) {
            (Err(error), Device::Cuda(_)) => {
                error.kind() != ErrorKind::Input && error.to_string().contains("fork")
            }
            (outcome, _) => outcome.unwrap(),
        };
        assert!(holds_in_a_child(in_child), "{device:?}");
        assert!(is_right(&engine).unwrap());
    }
}
