//! Each planted fault is reported, with the real driver's error code.

use keopsc_stand_in::FaultKind::{self, *};
use keopsc_stand_in::{Geometry, Status};

use crate::harness::{Gpu, assert_report, compile, compile_with, line};

/// Runs `body` in two blocks of 64 threads: it must pass when `bug` is 0, and be reported when `bug` is 1.
#[track_caller]
fn planted(body: &str, status: Status, kind: FaultKind, phrases: &[&str]) {
    let source = format!(
        "KERNEL k(int* data, int* out, int bug) {{
            __shared__ int tile[64];
            extern __shared__ int dynamic[];
            int t = threadIdx.x;
            {body}
        }}"
    );
    let gpu = Gpu::new(&source, 90);
    let geometry = Geometry { dynamic_shared_bytes: 256, ..line(2, 64) };
    let run = |bug| gpu.run("k", geometry, &[gpu.upload(&[1; 64]), gpu.output::<i32>(64), bug]);
    assert_eq!(run(0), Ok(()));
    assert!(gpu.driver.reports().is_empty());
    assert_eq!(run(1), Err(status));
    assert_report(&gpu.driver, kind, &[phrases, &["kernel `k`", "PTX line "]].concat());
    assert_eq!(gpu.run("k", geometry, &[]), Err(status), "the error must be sticky");
}

#[test]
fn out_of_bounds_global_access() {
    let check = |body, phrases| planted(body, Status::IllegalAddress, OutOfBounds, phrases);
    check("out[t] = data[t + bug];", &["read of 4 bytes at offset 256", "thread [63, 0, 0]", "ld.global"]);
    check("out[t - bug] = 1;", &["write of 4 bytes at offset -4", "st.global"]);
    check("out[t] = *(int*)((long long)data * (1 - bug));", &["no global allocation is near 0x0"]);
}

#[test]
fn out_of_bounds_shared_and_local_access() {
    let check = |body, phrases| planted(body, Status::IllegalAddress, OutOfBounds, phrases);
    check(
        "dynamic[t] = 1; tile[t + bug] = 2; __syncthreads(); out[t] = tile[0];",
        &["offset 256 of a shared"],
    );
    check("dynamic[t - bug] = 1;", &["offset -4 of a shared variable of 256 bytes"]);
    let local = "int own[8]; for (int i = 0; i < 8; i++) own[i] = data[i]; out[t] = own[t % 8 + bug];";
    check(local, &["offset 32 of a local variable of 32 bytes"]);
}

#[test]
fn misaligned_access() {
    let check = |body, phrases| planted(body, Status::MisalignedAddress, Misaligned, phrases);
    check(
        "int4 v = *(int4*)(data + (t == 9) * bug); out[t] = v.x + v.y + v.z + v.w;",
        &["16 bytes", "[9, 0, 0]"],
    );
    check("if (t == 0) *(int*)((char*)dynamic + bug) = 1;", &["st.shared"]);
    let local =
        "int own[8]; for (int i = 0; i < 8; i++) own[i] = data[i]; out[t] = *(int*)((char*)own + bug);";
    check(local, &["ld.local"]);
}

#[test]
fn reads_of_unwritten_memory() {
    let check = |body, phrases| planted(body, Status::LaunchFailed, Unwritten, phrases);
    check("if (t + bug < 64) out[t] = 1; __syncthreads(); data[t] = out[63 - t];", &["byte 252", "global"]);
    check(
        "if (t + bug < 64) tile[t] = 1; __syncthreads(); out[t] = tile[63 - t];",
        &["offset 252 of shared"],
    );
    // What the previous block left behind does not count.
    check("if (blockIdx.x * bug == 0) tile[t] = t; __syncthreads(); out[t] = tile[t];", &["block [1, 0, 0]"]);
}

#[test]
fn shared_memory_races() {
    let check = |body, phrases| planted(body, Status::LaunchFailed, Race, phrases);
    check("tile[t] = t; if (!bug) __syncthreads(); out[t] = tile[t % 32];", &["read of", "warp 0) wrote"]);
    check("tile[t] = t; if (!bug) __syncwarp(); out[t] = tile[t ^ 1];", &["read of", "wrote"]);
    check("tile[t] = t; if (bug) __syncwarp(); else __syncthreads(); out[t] = tile[t % 32];", &["wrote"]);
    check("dynamic[t >> bug] = t;", &["write of", "wrote"]);
    let overwrite =
        "dynamic[t] = t; __syncthreads(); out[t] = dynamic[63]; if (!bug) __syncthreads(); dynamic[t] = 0;";
    check(overwrite, &["write of", ") read"]);
    let early =
        "tile[t] = 0; __syncthreads(); atomicAdd(tile, 1); if (!bug) __syncthreads(); out[t] = tile[0];";
    check(early, &["updated"]);
}

#[test]
fn divergent_barriers() {
    let check = |body, phrases| planted(body, Status::LaunchFailed, DivergentBarrier, phrases);
    check("if (t + bug < 64) __syncthreads(); out[t] = 1;", &["63 of 64 threads", "bar.sync"]);
    check("for (int i = 0; i <= bug * (t / 32); i++) __syncthreads();", &["32 of 64 threads"]);
    check("if (t + bug < 64) out[t] = __shfl_xor_sync(~0u, t, 1); __syncthreads();", &[]);
    check("if (t < bug) __syncwarp(); else out[t] = __shfl_xor_sync(~0u, t, 1);", &["never arrive"]);
    check("__syncwarp(~0u - bug);", &["omits its own thread"]);
}

#[test]
fn traps() {
    planted("if (bug) __trap();", Status::LaunchFailed, Trap, &["trap;"]);
}

#[test]
fn use_after_free() {
    let gpu = Gpu::new("KERNEL k(int* data) { data[0]++; }", 90);
    let data = gpu.upload(&[0]);
    gpu.context().free(data).unwrap();
    gpu.upload(&[0]);
    assert_eq!(gpu.context().free(data), Err(Status::InvalidValue));
    assert_report(&gpu.driver, UseAfterFree, &["in a free"]);
    assert_eq!(gpu.context().upload(data, &[0], 0), Err(Status::InvalidValue));
    assert_report(&gpu.driver, UseAfterFree, &["in a copy"]);
    assert_eq!(gpu.run("k", line(1, 1), &[data]), Err(Status::IllegalAddress));
    assert_report(&gpu.driver, UseAfterFree, &["freed allocation of 4 bytes", "ld.global"]);
}

#[test]
fn bad_copies_fail_without_spoiling_the_context() {
    let gpu = Gpu::new("KERNEL k() {}", 90);
    let (context, buffer) = (gpu.context(), gpu.output::<u8>(200));
    let refused = |outcome, kind, phrase| {
        assert_eq!(outcome, Err(Status::InvalidValue));
        assert_report(&gpu.driver, kind, &[phrase]);
    };
    context.upload(buffer, &[7; 130], 0).unwrap();
    refused(context.upload(buffer + 1, &[0; 200], 0), OutOfBounds, "write of 200 bytes at offset 1");
    refused(context.download(buffer, 201, 0, |_| ()), OutOfBounds, "read of 201 bytes");
    refused(context.download(buffer, 131, 0, |_| ()), Unwritten, "byte 130");
    refused(context.copy(buffer + 150, buffer, 100, 0), OutOfBounds, "offset 150");
    refused(context.fill(buffer + 2, [0; 4], 1, 0), Misaligned, "fill");
    refused(context.free(buffer + 8), OutOfBounds, "starts no allocation");
    let pinned = context.allocate_pinned(10).unwrap().addr();
    refused(context.pinned_range(pinned, 11).map(drop), OutOfBounds, "pinned");
    context.copy(buffer + 130, buffer, 70, 0).unwrap();
    assert_eq!(gpu.download::<u8>(buffer, 200), [7; 200]);
}

#[test]
fn exceeded_launch_limits() {
    let source = "KERNEL free_size() {}
    KERNEL __launch_bounds__(64) bounded(int* out) {
        __shared__ int tile[256];
        tile[threadIdx.x] = 1; __syncthreads(); out[0] = tile[0];
    }
    KERNEL hungry(volatile float* data) {
        float kept[100];
        _Pragma(\"unroll\") for (int i = 0; i < 100; i++) kept[i] = data[i];
        _Pragma(\"unroll\") for (int i = 0; i < 100; i++) data[i] = kept[99 - i];
    }";
    let gpu = Gpu::new(source, 90);
    let data = gpu.upload(&[0; 100]);
    let refused = |kernel, geometry, status, phrase| {
        assert_eq!(gpu.run(kernel, geometry, &[data]), Err(status));
        assert_report(&gpu.driver, LaunchLimit, &[phrase]);
    };
    let shared = |dynamic_shared_bytes| Geometry { dynamic_shared_bytes, ..line(1, 64) };
    refused("free_size", line(0, 1), Status::InvalidValue, "grid");
    refused("free_size", line(1 << 31, 1), Status::InvalidValue, "grid");
    refused("free_size", Geometry { grid: [1, 65_536, 1], ..line(1, 1) }, Status::InvalidValue, "grid");
    refused("free_size", line(1, 1025), Status::InvalidValue, "block");
    refused("free_size", Geometry { block: [64, 32, 1], ..line(1, 1) }, Status::InvalidValue, "2048 threads");
    refused("bounded", line(1, 65), Status::InvalidValue, "the bound is 64");
    refused("bounded", shared(47 * 1024 + 1), Status::InvalidValue, "48128 are allowed");
    refused("hungry", line(1, 1024), Status::LaunchOutOfResources, "registers");

    let (context, bounded) = (gpu.context(), gpu.context().function(gpu.module, "bounded").unwrap());
    assert_eq!(context.set_function_attribute(bounded, 8, 226 * 1024 + 1), Err(Status::InvalidValue));
    context.set_function_attribute(bounded, 8, 226 * 1024).unwrap();
    assert_eq!(context.occupancy(bounded, 64, 100 * 1024), Ok(2));
    assert_eq!(gpu.run("bounded", shared(226 * 1024), &[data]), Ok(()));
}

#[test]
fn unknown_instructions_and_modifiers() {
    let gpu = Gpu::new("KERNEL k() {}", 90);
    for (instruction, reason) in [
        ("sad.u32 %0, %0, %0, %0;", "unknown instruction `sad`"),
        ("add.sat.s32 %0, %0, %0;", "unknown modifier `.sat` on `add`"),
        ("mov.u32 %0, %%clock;", "unknown name `%clock`"),
    ] {
        let source = format!(r#"KERNEL k(int* data) {{ asm("{instruction}" : "+r"(data[0])); }}"#);
        assert_eq!(gpu.context().load_module(&compile(&source, 90)), Err(Status::InvalidPtx));
        assert_report(&gpu.driver, Unsupported, &[reason, "PTX line ", &instruction[..7]]);
    }
    let bare = compile_with("KERNEL k() {}", &["-arch=sm_90"]);
    assert_eq!(gpu.context().load_module(&bare), Err(Status::NotSupported));
    assert_report(&gpu.driver, Unsupported, &["-lineinfo"]);
}
