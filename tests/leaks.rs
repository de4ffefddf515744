//! What a process holds: heap memory, device resources, and threads across a fork.
//!
//! These are counted for the whole process, so the tests have a binary of their own, and take turns.

#[path = "engines/support/driver.rs"]
mod driver;

use std::alloc::{GlobalAlloc, Layout, System};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use driver::{counter, stand_in};
use keopsc::ndarray::Array2;
use keopsc::{Args, Device, Engine, ErrorKind, Reduction};

const DEVICES: [Device; 3] = [Device::Interpreter, Device::Cpu, Device::Cuda(0)];
/// For the test harness, which allocates on its own threads.
const SLACK: usize = 8 << 10;

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call goes unchanged to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(LIVE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    stand_in();
    turn
}

fn device_resources() -> [Option<u64>; 7] {
    [
        "live_bytes",
        "live_allocations",
        "live_pinned",
        "live_modules",
        "live_streams",
        "live_events",
        "contexts",
    ]
    .map(counter)
}

#[test]
fn ten_thousand_calls_of_changing_size_leave_memory_flat() {
    let _turn = take_turn();
    let forward = Reduction::sum("Exp(-p*Square(x-y))").unwrap();
    let points = [1f32; 20];
    for device in DEVICES {
        let engine = Engine::new(device).unwrap();
        let call = |number: usize| {
            let (n, m) = (2 + number % 7, 2 + number % 11);
            let (ranges, blocks) = ([[0, n, 1, m]], [[1, 1], [n - 1, m - 1]]);
            let args = Args::new().i("x", &points[..n]).j("y", &points[..m]).param("p", number as f32);
            let (args, terms) = match number % 3 {
                0 => (args, m),
                1 => (args.ranges(&ranges), m - 1),
                _ => (args.blocks(&blocks), m - 1),
            };
            assert_eq!(engine.run(&forward, &args).unwrap()[[1, 0]], terms as f32);
            let backward = forward.gradient(["x", "y", "p"], "e").unwrap();
            assert_eq!(engine.run_all(&backward, &args.with("e", 1.0)).unwrap().len(), 3);
        };
        (0..7 * 11 * 3).for_each(call);
        let (heap, resources) = (LIVE.load(Relaxed), device_resources());
        (0..5000).for_each(call);
        let after = LIVE.load(Relaxed);
        assert!(after <= heap + SLACK, "{device:?}: {heap} bytes became {after}");
        assert_eq!(device_resources(), resources, "{device:?}");
    }
}

#[test]
fn a_reduction_that_is_parsed_again_for_each_call_leaves_memory_flat() {
    let _turn = take_turn();
    for device in DEVICES {
        let engine = Engine::new(device).unwrap();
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
        let mut plan =
            Engine::builder().device(device).threads(2).build().unwrap().plan(&slopes, &args).unwrap();
        let before = LIVE.load(Relaxed);
        PEAK.store(before, Relaxed);
        plan.run_into(&args, &mut jacobian[..]).unwrap();
        let (used, planned) = (PEAK.load(Relaxed) - before, plan.memory());
        // The first run also starts the second thread.
        assert!(used <= planned + 4 * SLACK, "{device:?} planned {planned} bytes, and used {used}");
        assert!(planned < size_of_val(&jacobian[..]) / 16, "{device:?} planned {planned} bytes");
        assert!(jacobian.iter().all(|&slope| slope == -2.0));
    }
}

#[test]
fn a_dropped_engine_holds_nothing_on_the_device_and_a_cpu_engine_takes_nothing() {
    let _turn = take_turn();
    let holds_nothing = || device_resources().into_iter().flatten().all(|count| count == 0);
    for device in [Device::Cuda(0), Device::Cpu, Device::Interpreter] {
        let engine = Engine::new(device).unwrap();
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
        let engine = Engine::builder().device(device).threads(4).build().unwrap();
        let is_right =
            |engine: &Engine| engine.run(&product, &args).map(|sums| sums.iter().all(|&sum| sum == 1500.0));
        assert!(is_right(&engine).unwrap());
        let inherited = engine.clone();
        let in_child = move || match (is_right(&inherited), device) {
            (Err(error), Device::Cuda(_)) => {
                error.kind() != ErrorKind::Input && error.to_string().contains("fork")
            }
            (outcome, _) => outcome.unwrap(),
        };
        assert!(holds_in_a_child(in_child), "{device:?}");
        assert!(is_right(&engine).unwrap());
    }
}
