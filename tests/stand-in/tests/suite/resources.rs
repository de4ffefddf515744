//! Images, devices, contexts and what they own.

use keopsc_stand_in::{Config, Driver, FaultKind, Status};

use crate::harness::{Gpu, assert_report, compile, compile_with, line};

const EMPTY: &str = "KERNEL k() {}";

#[test]
fn images_for_other_architectures_and_garbage_are_rejected() {
    let gpu = Gpu::new(EMPTY, 86);
    let load = |image: &[u8]| gpu.context().load_module(image).map(drop);
    let cubin = compile(EMPTY, 80);
    assert_eq!(load(&cubin), Ok(()));
    assert_eq!(load(&compile(EMPTY, 89)), Err(Status::NoBinaryForGpu));
    assert_eq!(load(&compile(EMPTY, 75)), Err(Status::NoBinaryForGpu));
    assert_eq!(load(&compile_with(EMPTY, &["-arch=compute_90"])), Err(Status::InvalidPtx));
    assert_eq!(load(b".version 99.0\n.target sm_75\n"), Err(Status::UnsupportedPtxVersion));
    assert_eq!(load(b".version 9.0\n.entry k( {"), Err(Status::InvalidPtx));
    assert_eq!(load(b"not a kernel"), Err(Status::InvalidImage));
    for len in (0..cubin.len()).step_by(97) {
        assert_eq!(load(&cubin[..len]), Err(Status::InvalidImage));
    }
    assert_eq!(gpu.context().function(gpu.module, "other"), Err(Status::NotFound));
}

#[test]
fn the_last_release_reports_each_kind_of_leak() {
    let gpu = Gpu::new(EMPTY, 90);
    let (context, handle) = (gpu.context(), gpu.driver.retain(0).unwrap());
    context.allocate(100).unwrap();
    context.allocate_pinned(10).unwrap();
    context.create_stream(false);
    context.create_event();
    gpu.driver.release(0).unwrap();
    assert!(gpu.driver.reports().is_empty());
    gpu.driver.release(0).unwrap();
    let reports: Vec<_> = gpu.driver.reports().iter().map(ToString::to_string).collect();
    let leaked = ["allocations (100 bytes)", "pinned buffers", "modules", "streams", "events"];
    assert_eq!(reports, leaked.map(|what| format!("leak: device 0 still has 1 {what}")));
    assert_eq!(gpu.driver.enter(handle).err(), Some(Status::ContextIsDestroyed));
}

#[test]
fn leaks_are_reported_on_request() {
    let gpu = Gpu::new(EMPTY, 90);
    assert_eq!(gpu.driver.report_leaks(), 1);
    assert_report(&gpu.driver, FaultKind::Leak, &["1 modules"]);
    gpu.context().unload_module(gpu.module).unwrap();
    assert_eq!(gpu.driver.report_leaks(), 0);
}

#[test]
fn each_device_has_its_own_memory_and_handles() {
    let driver = Driver::new(Config { devices: vec![1000, 50], ..Config::default() });
    let [large, small] = [0, 1].map(|n| driver.enter(driver.retain(n).unwrap()).unwrap());
    assert_eq!(driver.retain(2), Err(Status::InvalidDevice));
    assert_eq!(small.allocate(51), Err(Status::OutOfMemory));
    let (first, foreign) = (large.allocate(600).unwrap(), small.allocate(50).unwrap());
    assert_eq!(large.allocate(401), Err(Status::OutOfMemory));
    large.free(first).unwrap();
    assert_eq!((large.memory_info(), small.memory_info()), ((1000, 1000), (0, 50)));
    let counters = ["live_bytes", "peak_bytes", "live_allocations", "contexts"];
    assert_eq!(counters.map(|name| driver.counter(name).unwrap()), [50, 650, 1, 2]);
    let counters = ["live_bytes:0", "peak_bytes:0", "live_bytes:1", "peak_bytes:1", "live_bytes:2"];
    assert_eq!(counters.map(|name| driver.counter(name)), [Some(0), Some(600), Some(50), Some(50), None]);
    driver.reset_peaks();
    assert_eq!(["peak_bytes", "peak_bytes:0"].map(|name| driver.counter(name).unwrap()), [50, 0]);

    let module = large.load_module(&compile("KERNEL k(int* out) { *out = 1; }", 90)).unwrap();
    let function = large.function(module, "k").unwrap();
    let argument = |_, bytes: &mut [u8]| {
        bytes.copy_from_slice(&foreign.to_le_bytes());
        Ok(())
    };
    assert_eq!(small.launch(function, line(1, 1), 0, argument), Err(Status::InvalidHandle));
    large.launch(function, line(1, 1), 0, argument).unwrap();
    assert_eq!((large.synchronize(), small.synchronize()), (Err(Status::IllegalAddress), Ok(())));
    assert_report(&driver, FaultKind::OutOfBounds, &["belongs to device 1"]);
    assert_eq!(["launches:0", "launches:1"].map(|name| driver.counter(name).unwrap()), [1, 0]);
}

#[test]
fn threads_share_a_driver_and_count_their_own_work() {
    let gpu = Gpu::new("KERNEL k(int* total) { atomicAdd(total, 1); }", 90);
    let (gpu, total) = (&gpu, gpu.upload(&[0]));
    std::thread::scope(|scope| {
        for launches in 1..=4 {
            scope.spawn(move || {
                (0..launches).for_each(|_| gpu.run("k", line(10, 50), &[total]).unwrap());
                assert_eq!(gpu.driver.counter("thread_launches"), Some(launches));
                assert_eq!(gpu.driver.counter("thread_bytes_to_device"), Some(0));
            });
        }
    });
    assert_eq!(gpu.download::<i32>(total, 1), [5000]);
    let counters = ["launches", "bytes_to_device", "bytes_to_host"];
    assert_eq!(counters.map(|name| gpu.driver.counter(name).unwrap()), [10, 4, 4]);
}

#[test]
fn memory_can_be_resized_and_taken_away() {
    let driver = Driver::new(Config { devices: vec![1000], ..Config::default() });
    driver.set_memory(2, 300);
    let context = driver.enter(driver.retain(2).unwrap()).unwrap();
    context.allocate(100).unwrap();
    driver.take_memory(2, 150);
    assert_eq!((driver.device_count(), context.memory_info()), (3, (50, 300)));
    assert_eq!(context.allocate(51), Err(Status::OutOfMemory));
    driver.set_memory(2, 10);
    assert_eq!(context.memory_info(), (0, 10));
}
