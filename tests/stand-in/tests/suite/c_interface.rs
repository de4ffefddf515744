//! The shared library, as cudarc sees it. A process has one driver, so each test runs in a child.

use std::ffi::{CStr, c_char};
use std::process::Command;
use std::{env, fs, thread};

use cudarc::driver::sys::{self, CUdevice_attribute, CUresult};
use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg, result};
use cudarc::nvrtc::Ptx;
use libloading::Library;

use crate::harness::{compile, preload};

const SCALE: &str = "KERNEL scale(float* data, float factor) { data[threadIdx.x] *= factor; }";

/// Runs `test` in a child with the given variables. The parent gets the child's report file.
fn in_child(variables: &[(&str, &str)], test: impl FnOnce(&Library)) -> Option<String> {
    let executable = env::current_exe().unwrap();
    if env::var_os("STAND_IN_TEST_CHILD").is_some() {
        test(preload(executable.with_file_name("libkeopsc_stand_in.so")));
        return None;
    }
    let report = tempfile::NamedTempFile::new().unwrap();
    let output = Command::new(executable)
        .args(["--exact", thread::current().name().unwrap()])
        .env("STAND_IN_TEST_CHILD", "1")
        .env("STAND_IN_REPORT", report.path())
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && printed.contains("1 passed"), "{printed}");
    Some(fs::read_to_string(report).unwrap())
}

fn counter(library: &Library, name: &CStr) -> u64 {
    type Counter = unsafe extern "C" fn(*const c_char) -> u64;
    // SAFETY: that is the function's type, and the name ends in a NUL.
    unsafe { library.get::<Counter>("stand_in_counter").unwrap()(name.as_ptr()) }
}

fn threads(count: u32) -> LaunchConfig {
    LaunchConfig { grid_dim: (1, 1, 1), block_dim: (count, 1, 1), shared_mem_bytes: 0 }
}

#[test]
fn cudarc_runs_a_kernel_and_leaves_nothing_behind() {
    let variables = [("STAND_IN_DEVICES", "100,4096"), ("STAND_IN_ARCH", "75"), ("STAND_IN_SMS", "7")];
    let report = in_child(&variables, |library| {
        let context = CudaContext::new(1).unwrap();
        assert_eq!(context.name().unwrap(), "Stand-in sm_75");
        assert_eq!(context.compute_capability(), Ok((7, 5)));
        assert_eq!(context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT), Ok(7));
        let stream = context.new_stream().unwrap();
        let module = context.load_module(Ptx::from_binary(compile(SCALE, 75))).unwrap();
        let function = module.load_function("scale").unwrap();
        // SAFETY: the buffer is filled before it is read.
        let mut pinned = unsafe { context.alloc_pinned::<f32>(3) }.unwrap();
        pinned.as_mut_slice().unwrap().copy_from_slice(&[1.0, 2.0, 3.0]);
        let mut data = stream.clone_htod(&pinned).unwrap();
        // SAFETY: the arguments match the kernel's parameters.
        unsafe { stream.launch_builder(&function).arg(&mut data).arg(&2f32).launch(threads(3)) }.unwrap();
        assert_eq!(stream.clone_dtoh(&data.clone()).unwrap(), [2.0, 4.0, 6.0]);
        assert_eq!(stream.clone_dtoh(&stream.alloc_zeros::<u8>(2).unwrap()).unwrap(), [0, 0]);
        assert_eq!(result::mem_get_info(), Ok((4096 - 12, 4096)));
        let names = [c"thread_launches", c"live_bytes", c"live_modules", c"bytes_to_host", c"misspelt"];
        assert_eq!(names.map(|name| counter(library, name)), [1, 12, 1, 14, u64::MAX]);
    });
    assert_eq!(report.unwrap_or_default(), "");
}

#[test]
fn a_fault_is_sticky_and_reaches_the_report_file() {
    let report = in_child(&[], |library| {
        let context = CudaContext::new(0).unwrap();
        let stream = context.default_stream();
        let module = context.load_module(Ptx::from_binary(compile(SCALE, 90))).unwrap();
        let (function, mut data) =
            (module.load_function("scale").unwrap(), stream.clone_htod(&[1f32]).unwrap());
        // SAFETY: the stand-in stops the overrun.
        unsafe { stream.launch_builder(&function).arg(&mut data).arg(&2f32).launch(threads(2)) }.unwrap();
        let error = stream.synchronize().unwrap_err();
        assert_eq!(error.error_name(), Ok(c"CUDA_ERROR_ILLEGAL_ADDRESS"));
        assert_eq!(stream.alloc_zeros::<u8>(1).err(), Some(error));
        assert_eq!(counter(library, c"reports"), 1);
        type Report = unsafe extern "C" fn(usize, *mut u8, usize) -> usize;
        let mut text = [1; 14];
        // SAFETY: that is the function's type, and the buffer's length.
        let len =
            unsafe { library.get::<Report>("stand_in_report").unwrap()(0, text.as_mut_ptr(), text.len()) };
        assert!(len > text.len() && &text == b"out-of-bounds\0");
    });
    if let Some(report) = report {
        assert!(
            report.starts_with("stand-in: out-of-bounds access: read of 4 bytes at offset 4"),
            "{report}"
        );
    }
}

#[test]
fn calls_need_a_current_context_and_leaks_are_reported_at_exit() {
    let report = in_child(&[], |_| {
        // SAFETY: the memory is never read.
        let allocate = || unsafe { result::malloc_sync(24) }.map(drop).map_err(|error| error.0);
        assert_eq!(allocate(), Err(CUresult::CUDA_ERROR_NOT_INITIALIZED));
        result::init().unwrap();
        // SAFETY: device 0 exists, and the context is its own.
        unsafe {
            let context = result::primary_ctx::retain(0).unwrap();
            assert_eq!(allocate(), Err(CUresult::CUDA_ERROR_INVALID_CONTEXT));
            sys::cuCtxPushCurrent_v2(context).result().unwrap();
            assert_eq!(allocate(), Ok(()));
            assert_eq!(thread::spawn(allocate).join().unwrap(), Err(CUresult::CUDA_ERROR_INVALID_CONTEXT));
            sys::cuCtxPopCurrent_v2(std::ptr::null_mut()).result().unwrap();
        }
        assert_eq!(allocate(), Err(CUresult::CUDA_ERROR_INVALID_CONTEXT));
    });
    if let Some(report) = report {
        assert_eq!(report, "stand-in: leak: device 0 still has 1 allocations (24 bytes)\n");
    }
}

#[test]
fn an_empty_list_of_devices_means_no_device() {
    in_child(&[("STAND_IN_DEVICES", "")], |_| {
        assert_eq!(result::init().unwrap_err().0, CUresult::CUDA_ERROR_NO_DEVICE);
    });
}

fn fail_at(library: &Library, n: u64, code: CUresult) {
    // SAFETY: that is the function's type.
    unsafe { library.get::<extern "C" fn(u64, u32)>("stand_in_fail_at").unwrap()(n, code as u32) }
}

/// Retains device 0's context and makes it current.
fn open_context() {
    // SAFETY: device 0 exists, and the context is its own.
    unsafe { result::ctx::set_current(result::primary_ctx::retain(0).unwrap()).unwrap() }
}

fn allocate(bytes: usize) -> Result<u64, CUresult> {
    // SAFETY: the memory is never read.
    unsafe { result::malloc_sync(bytes) }.map_err(|error| error.0)
}

fn free(address: u64) -> Result<(), CUresult> {
    // SAFETY: the stand-in checks the address.
    unsafe { result::free_sync(address) }.map_err(|error| error.0)
}

#[test]
fn a_plain_failure_strikes_once_and_a_failed_release_still_frees() {
    let report = in_child(&[("STAND_IN_FAIL_AT", "5,2")], |library| {
        result::init().unwrap();
        open_context();
        let first = allocate(8).unwrap();
        assert_eq!(allocate(16), Err(CUresult::CUDA_ERROR_OUT_OF_MEMORY));
        let second = allocate(32).unwrap();
        assert_eq!([c"calls", c"injected", c"live_bytes"].map(|name| counter(library, name)), [6, 1, 40]);
        fail_at(library, 1, CUresult::CUDA_ERROR_UNKNOWN);
        fail_at(library, 0, CUresult::CUDA_ERROR_UNKNOWN);
        assert_eq!(free(first), Ok(()));
        fail_at(library, 1, CUresult::CUDA_ERROR_UNKNOWN);
        assert_eq!(free(second), Err(CUresult::CUDA_ERROR_UNKNOWN));
        assert_eq!(counter(library, c"live_bytes"), 0);
    });
    assert_eq!(report.unwrap_or_default(), "");
}

#[test]
fn a_sticky_failure_lasts_until_the_last_release() {
    let report = in_child(&[], |library| {
        result::init().unwrap();
        open_context();
        let sticky = CUresult::CUDA_ERROR_LAUNCH_TIMEOUT;
        fail_at(library, 2, sticky);
        let held = allocate(8).unwrap();
        assert_eq!((allocate(8), free(held)), (Err(sticky), Err(sticky)));
        assert_eq!([c"poisoned", c"live_bytes"].map(|name| counter(library, name)), [1, 8]);
        // SAFETY: nothing of the context is used again.
        unsafe { result::primary_ctx::release(0) }.unwrap();
        assert_eq!([c"poisoned", c"live_bytes"].map(|name| counter(library, name)), [0, 0]);
        open_context();
        assert_eq!(allocate(8).and_then(free), Ok(()));
    });
    assert_eq!(report.unwrap_or_default(), "");
}
