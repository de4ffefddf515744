//! Drivers that are broken or refuse work. The root crate's tests cover one that runs kernels.

use keopsc_runtime::Error;
use keopsc_runtime::cuda::{Buffer, Function, Gpu, Module};
use keopsc_runtime::native::Kernel;

use crate::support::{Probe, assert_mentions, shared_library, write};

const _: () = {
    const fn is_shareable<T: Send + Sync>() {}
    is_shareable::<(Error, Kernel, Gpu, Buffer, Module, Function)>();
};

/// One sm_99 device that has 64 bytes and takes no image. `INIT` is the status of `cuInit`.
const FAKE: &str = r#"
    #include <string.h>
    int cuInit(void) { return INIT; }
    int cuDriverGetVersion(int *version) { *version = 12040; return 0; }
    int cuGetErrorString(int code, const char **text) { *text = "refused"; return 0; }
    int cuDeviceGetCount(int *count) { *count = 1; return 0; }
    int cuDeviceGetName(char *name) { strcpy(name, "Fake"); return 0; }
    int cuDeviceGetAttribute(int *value) { *value = 9; return 0; }
    int cuMemAlloc_v2(long *address, size_t bytes) { *address = 256; return bytes == 0 ? 1 : bytes > 64 ? 2 : 0; }
    int cuModuleLoadData(void) { return 209; }
    #define OK(name) int name(void) { return 0; }
    OK(cuDeviceGet) OK(cuDevicePrimaryCtxRetain) OK(cuDevicePrimaryCtxRelease_v2) OK(cuCtxSetCurrent)
    OK(cuCtxGetCurrent)
    OK(cuStreamCreate) OK(cuStreamSynchronize) OK(cuStreamDestroy_v2) OK(cuMemGetInfo_v2) OK(cuMemFree_v2)
    OK(cuMemcpyHtoDAsync_v2) OK(cuMemcpyDtoHAsync_v2) OK(cuMemsetD8Async) OK(cuModuleGetFunction)
    OK(cuCtxSynchronize) OK(cuStreamIsCapturing) OK(cuMemAllocAsync) OK(cuMemFreeAsync) OK(cuFuncSetAttribute)
    OK(cuModuleUnload) OK(cuLaunchKernel) OK(cuStreamWaitEvent) OK(cuEventCreate) OK(cuEventRecord)
    OK(cuEventSynchronize) OK(cuEventDestroy_v2) OK(cuMemHostAlloc) OK(cuMemFreeHost)
"#;

fn ask_with_driver(probe: &Probe, flags: &[&str]) -> String {
    let folder = tempfile::tempdir().unwrap();
    write(&folder.path().join("libcuda.so.1"), shared_library(FAKE, flags));
    // A toolkit's stub, which must never be taken for the driver.
    write(&folder.path().join("libcuda.so"), shared_library(FAKE, &["-DINIT=34"]));
    probe.ask(folder.path(), &[("LD_LIBRARY_PATH", &folder.path())])
}

#[test]
fn an_unusable_driver_is_an_error_that_names_the_cause() {
    let probe = Probe::new(|| Ok(Gpu::open(0)?.name().to_owned()));
    assert_eq!(ask_with_driver(&probe, &["-DINIT=0"]), "Fake");
    assert_mentions(ask_with_driver(&probe, &["-DINIT=100"]), &["no CUDA device 0", "sees 0"]);
    assert_mentions(ask_with_driver(&probe, &["-DINIT=34"]), &["no usable CUDA driver", "34: refused"]);
    let incomplete = ask_with_driver(&probe, &["-DINIT=0", "-DcuModuleLoadData=other"]);
    assert_mentions(incomplete, &["no function cuModuleLoadData", "install NVIDIA's driver"]);
}

#[test]
fn a_damaged_driver_is_not_taken_for_an_absent_one() {
    let probe = Probe::new(|| Ok(Gpu::open(0).unwrap_err().has_no_gpu().to_string()));
    assert_eq!(ask_with_driver(&probe, &["-DINIT=100"]), "true");
    assert_eq!(ask_with_driver(&probe, &["-DINIT=34"]), "false");
    let folder = tempfile::tempdir().unwrap();
    write(&folder.path().join("libcuda.so.1"), "damaged");
    assert_eq!(probe.ask(folder.path(), &[("LD_LIBRARY_PATH", &folder.path())]), "false");
}

#[test]
fn refusals_are_told_apart() {
    let probe = Probe::new(|| {
        let gpu = Gpu::open(0)?;
        let (memory, image) = (gpu.alloc(65).unwrap_err(), gpu.load(b"").unwrap_err());
        assert!(memory.is_out_of_memory() && !memory.is_rejected_image());
        assert!(image.is_rejected_image() && !image.is_out_of_memory());
        Ok(format!("{memory}; {image}; {}", Gpu::open(1).unwrap_err()))
    });
    let parts = ["allocate 65 bytes", "CUDA 12.4", "sm_99", "no CUDA device 1"];
    assert_mentions(ask_with_driver(&probe, &["-DINIT=0"]), &parts);
}

#[test]
fn copies_stay_inside_the_buffer() {
    let probe = Probe::new(|| {
        let gpu = Gpu::open(0)?;
        gpu.alloc(0)?.upload::<f32>(0, &[])?;
        let buffer = gpu.alloc(16)?;
        buffer.upload(8, &[1.0_f64])?;
        assert!(buffer.download(12, &mut [0.0_f64]).is_err() && buffer.zero(usize::MAX, 2).is_err());
        Ok(buffer.upload(9, &[1.0_f64]).unwrap_err().to_string())
    });
    assert_mentions(ask_with_driver(&probe, &["-DINIT=0"]), &["8 bytes at offset 9", "of 16 bytes"]);
}

#[test]
fn a_forked_child_gets_an_error() {
    let probe = Probe::new(|| {
        let gpu = Gpu::open(0)?;
        let mut status = -1;
        // SAFETY: the only other thread is the test harness, which waits and holds no lock that the child takes.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                let refused =
                    matches!((gpu.alloc(8), Gpu::open(0)), (Err(Error::Forked), Err(Error::Forked)));
                libc::_exit(i32::from(!refused));
            }
            libc::waitpid(child, &mut status, 0);
        }
        gpu.synchronize()?;
        Ok(format!("status {status}"))
    });
    assert_eq!(ask_with_driver(&probe, &["-DINIT=0"]), "status 0");
}
