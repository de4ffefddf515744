//! Queued work runs late, so that each missing synchronisation shows.

use std::sync::LazyLock;

use keopsc_stand_in::{Context, FaultKind, Handle, Status};

use crate::harness::{Gpu, assert_report, compile, line};

/// A device with two streams, a pinned byte, and the device bytes `input` = 1 and `output` = 0.
struct Bench {
    gpu: Gpu,
    copies: Handle,
    compute: Handle,
    host: *mut u8,
    input: u64,
    output: u64,
}

impl Bench {
    fn new() -> Self {
        static IMAGE: LazyLock<Vec<u8>> =
            LazyLock::new(|| compile("KERNEL twice(char* in, char* out) { *out = 2 * *in; }", 90));
        let gpu = Gpu::load(&IMAGE, 90);
        let [copies, compute] = [false; 2].map(|blocking| gpu.context().create_stream(blocking));
        let host = gpu.context().allocate_pinned(1).unwrap();
        Self { copies, compute, host, input: gpu.upload(&[1u8]), output: gpu.upload(&[0u8]), gpu }
    }

    fn context(&self) -> Context<'_> {
        self.gpu.context()
    }

    fn host(&self) -> u8 {
        // SAFETY: the byte is allocated, and no copy runs during the call.
        unsafe { self.host.read() }
    }

    fn set_host(&self, value: u8) {
        // SAFETY: as above.
        unsafe { self.host.write(value) }
    }

    fn upload(&self, value: u8) {
        self.set_host(value);
        let pinned = self.context().pinned_range(self.host.addr(), 1).unwrap().unwrap();
        self.context().upload_pinned(self.input, pinned, self.copies).unwrap();
    }

    fn download(&self) {
        let pinned = self.context().pinned_range(self.host.addr(), 1).unwrap().unwrap();
        self.context().download_pinned(pinned, self.output, self.copies).unwrap();
    }

    fn launch(&self) {
        let twice = self.context().function(self.gpu.module, "twice").unwrap();
        let argument = |index: usize, bytes: &mut [u8]| {
            bytes.copy_from_slice(&[self.input, self.output][index].to_le_bytes());
            Ok(())
        };
        self.context().launch(twice, line(1, 1), self.compute, argument).unwrap();
    }

    fn order(&self, first: Handle, second: Handle) {
        let event = self.context().create_event();
        self.context().record_event(event, first).unwrap();
        self.context().wait_for_event(second, event).unwrap();
        self.context().destroy_event(event).unwrap();
    }

    fn result(&self) -> u8 {
        self.context().synchronize().unwrap();
        self.gpu.download(self.output, 1)[0]
    }
}

/// The outcome of `program` with its synchronisation, and without.
fn with_and_without(program: impl Fn(&Bench, bool) -> u8) -> [u8; 2] {
    [true, false].map(|careful| program(&Bench::new(), careful))
}

#[test]
fn a_launch_that_does_not_wait_for_its_upload_reads_the_old_input() {
    let results = with_and_without(|bench, careful| {
        bench.upload(5);
        if careful {
            bench.order(bench.copies, bench.compute);
        }
        bench.launch();
        bench.result()
    });
    assert_eq!(results, [10, 2]);
}

#[test]
fn an_upload_that_does_not_wait_for_a_launch_overwrites_its_input() {
    let results = with_and_without(|bench, careful| {
        bench.launch();
        if careful {
            bench.order(bench.compute, bench.copies);
        }
        bench.upload(5);
        assert_eq!(bench.gpu.driver.counter("overlapped_copies"), Some((!careful).into()));
        bench.order(bench.copies, bench.compute);
        bench.context().synchronize_stream(bench.compute).unwrap();
        bench.result()
    });
    assert_eq!(results, [2, 10]);
}

#[test]
fn an_upload_reads_pinned_memory_when_it_runs() {
    let results = with_and_without(|bench, careful| {
        bench.upload(5);
        if careful {
            bench.context().synchronize_stream(bench.copies).unwrap();
        }
        bench.set_host(7);
        bench.order(bench.copies, bench.compute);
        bench.launch();
        bench.result()
    });
    assert_eq!(results, [10, 14]);
}

#[test]
fn an_event_waits_for_nothing_that_was_queued_after_it() {
    let results = with_and_without(|bench, careful| {
        let (context, event) = (bench.context(), bench.context().create_event());
        bench.launch();
        bench.order(bench.compute, bench.copies);
        context.record_event(event, bench.copies).unwrap();
        bench.download();
        if careful {
            context.record_event(event, bench.copies).unwrap();
        }
        context.synchronize_event(event).unwrap();
        bench.host()
    });
    assert_eq!(results, [2, 0xff]);
}

#[test]
fn the_default_stream_waits_only_for_blocking_streams() {
    let results = with_and_without(|bench, blocking| {
        let stream = bench.context().create_stream(blocking);
        bench.context().fill(bench.output, [9], 1, stream).unwrap();
        bench.gpu.download(bench.output, 1)[0]
    });
    assert_eq!(results, [9, 0]);
}

#[test]
fn memory_that_is_freed_under_queued_work_is_reported() {
    let bench = Bench::new();
    bench.launch();
    bench.context().free(bench.input).unwrap();
    assert_eq!(bench.context().synchronize(), Err(Status::IllegalAddress));
    assert_report(&bench.gpu.driver, FaultKind::UseAfterFree, &["kernel `twice`"]);

    let bench = Bench::new();
    bench.download();
    bench.context().free_pinned(bench.host.addr()).unwrap();
    bench.context().destroy_stream(bench.copies).unwrap();
    assert_eq!(bench.context().synchronize(), Err(Status::IllegalAddress));
    assert_report(&bench.gpu.driver, FaultKind::UseAfterFree, &["pinned"]);
}
