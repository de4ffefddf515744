//! `--device`, and what happens when something is missing.

use crate::support::{BOUND, GAUSSIAN, Sandbox, assert_mentions};

const JOB: &str = "run x*y --i x=1,2 --j y=3,4";

#[test]
fn each_device_gives_its_engine() {
    let mut sandbox = Sandbox::with_gpu();
    sandbox.set("STAND_IN_DEVICES", "100000000,100000000");
    for (device, engine) in [
        ("auto", "cuda"),
        ("cuda", "cuda"),
        ("cuda:1", "cuda"),
        ("cpu", "native"),
        ("interpreter", "interpreter"),
    ] {
        assert_eq!(sandbox.gaussian(300, 400, &format!("--device {device}")).0, engine);
    }
    assert_eq!(sandbox.gaussian(20, 30, "").0, "native", "a tiny job is not worth a GPU");
    sandbox.keopsc(&format!("{JOB} --device cuda:2")).fails(1, &["no CUDA device 2"]);
}

#[test]
fn with_no_compiler_the_interpreter_runs_and_says_why() {
    let mut sandbox = Sandbox::new();
    sandbox.hide_compilers();
    for device in ["--device auto", "--device cpu"] {
        assert_eq!(sandbox.gaussian(20, 30, device), ("interpreter".to_owned(), 0));
        assert_mentions(&sandbox.keopsc(&format!("{JOB} {device}")).stderr, &["warning: ", "C compiler"]);
    }
}

#[test]
fn the_cpu_engines_do_not_start_the_driver() {
    let mut sandbox = Sandbox::with_gpu();
    // The stand-in complains of this as soon as it is started.
    sandbox.set("STAND_IN_DEVICES", "nonsense");
    assert_mentions(&sandbox.keopsc(JOB).stderr, &["STAND_IN_DEVICES"]);
    for device in ["cpu", "interpreter"] {
        sandbox.keopsc(&format!("{JOB} --device {device}")).prints("7.0\n14.0\n");
    }
    let compiled = sandbox.keopsc("compile x --var x=Vi(1) --target sm_90 --dtype f32");
    assert_eq!((compiled.code, compiled.stderr.as_str()), (Some(0), ""));
}

#[test]
fn cuda_with_no_driver_says_so() {
    Sandbox::new().keopsc(&format!("{JOB} --device cuda")).fails(1, &["driver", "help: "]);
}

#[test]
fn with_no_nvrtc_cuda_fails_and_auto_falls_back() {
    let mut sandbox = Sandbox::with_gpu();
    sandbox.set("KEOPSC_NVRTC", "/nowhere/libnvrtc.so");
    sandbox.keopsc(&format!("{JOB} --device cuda")).fails(1, &["NVRTC", "pip install"]);
    assert_eq!(sandbox.gaussian(300, 400, "").0, "native");
    assert_mentions(&sandbox.keopsc(&format!("run {GAUSSIAN} {BOUND}")).stderr, &["warning: ", "NVRTC"]);
}

#[test]
fn an_invalid_cpu_level_is_bad_usage() {
    let mut sandbox = Sandbox::new();
    sandbox.set("KEOPSC_CPU", "avx9");
    for line in [JOB, "doctor"] {
        sandbox.keopsc(line).fails(2, &["KEOPSC_CPU", "x86-64-v3"]);
    }
}

#[test]
fn tensor_cores_that_fail_their_check_are_not_used() {
    let mut sandbox = Sandbox::with_gpu();
    let compile = "compile (x|y) --var x=Vi(24) --var y=Vj(24) --target sm_90 --dtype f32";
    sandbox.keopsc(compile).succeeds();
    sandbox.hide_compilers();
    sandbox.save("x.npy", &[1, 24], (1..=24).map(|k| k as f32));
    let job = "run (x|y) --i x=x.npy --j y=x.npy --device cuda";
    let sound = sandbox.keopsc(job);
    sound.prints("4900.0\n");
    assert_eq!(sound.stderr, "");

    sandbox.set("STAND_IN_FAULTY_MMA", "1");
    let faulty = sandbox.keopsc(job);
    assert_eq!(faulty.stdout, "4900.0\n");
    assert_mentions(&faulty.stderr, &["warning: ", "tensor cores"]);
}

#[test]
fn a_driver_that_is_there_and_unusable_gets_a_warning() {
    let mut sandbox = Sandbox::with_gpu();
    sandbox.set("STAND_IN_DEVICES", "");
    sandbox.keopsc(JOB).prints("7.0\n14.0\n");
    // A toolkit's stub fails every call with this code.
    sandbox.set("STAND_IN_DEVICES", "100000000").set("STAND_IN_FAIL_AT", "1,34");
    let outcome = sandbox.keopsc(JOB);
    assert_eq!(outcome.succeeds(), "7.0\n14.0\n");
    assert_mentions(&outcome.stderr, &["warning: using the CPU", "driver"]);
}

#[test]
fn the_tasks_of_srun_take_the_gpus_in_turn() {
    let mut sandbox = Sandbox::with_gpu();
    sandbox.set("STAND_IN_DEVICES", "100000000,100000000");
    sandbox.gaussian_problem(300, 400);
    for (task, device, gpu) in [("0", "auto", 0), ("1", "auto", 1), ("3", "cuda", 1), ("1", "cuda:0", 0)] {
        sandbox.set("SLURM_LOCALID", task);
        let outcome = sandbox.keopsc(&format!("explain {GAUSSIAN} {BOUND} --device {device}"));
        assert_mentions(outcome.succeeds(), &[&format!("on GPU {gpu}:")]);
    }
}
