//! `keopsc compile` and `keopsc explain`.

use crate::support::{BOUND, DECLARED, GAUSSIAN, Sandbox, assert_mentions};

const SIZES: [(usize, usize); 5] = [(1, 1), (10, 10), (300, 457), (70_001, 3), (2, 70_001)];

/// Compiles for the default targets, and then runs with no compiler.
fn assert_precompiled_kernels_suffice(mut sandbox: Sandbox, engine: &str) {
    assert_mentions(
        sandbox.keopsc(&format!("compile {GAUSSIAN} {DECLARED} --grad x,b")).succeeds(),
        &["compiled"],
    );
    sandbox.hide_compilers();
    for dtype in ["--dtype f32", "--dtype f64"] {
        for (n, m) in SIZES {
            // `auto` keeps tiny jobs on the CPU.
            let engine = if n * m < 100_000 { "native" } else { engine };
            assert_eq!(sandbox.gaussian(n, m, dtype), (engine.to_owned(), 0), "{n} x {m}");
            for cotangent in
                ["1".to_owned(), vec!["2"; n.min(300)].join(",")].iter().take(1 + usize::from(n <= 300))
            {
                let options = format!("{dtype} --grad x,b --cotangent {cotangent} --report report.json");
                assert_eq!(
                    sandbox.keopsc(&format!("run {GAUSSIAN} {BOUND} {options}")).numbers().len(),
                    3 * n + m
                );
                let report = sandbox.json("report.json");
                assert!(report["engine"] == engine && report["kernels_compiled"] == 0, "{n} x {m}: {report}");
            }
        }
    }
    assert_mentions(
        sandbox.keopsc(&format!("compile {GAUSSIAN} {DECLARED}")).succeeds(),
        &["in the cache already"],
    );
}

#[test]
fn after_compile_the_cpu_needs_no_compiler() {
    assert_precompiled_kernels_suffice(Sandbox::new(), "native");
}

#[test]
fn after_compile_the_gpu_needs_no_compiler() {
    assert_precompiled_kernels_suffice(Sandbox::with_gpu(), "cuda");
}

#[test]
fn kernels_for_a_gpu_can_be_compiled_where_there_is_none() {
    let (builder, mut runner) = (Sandbox::new(), Sandbox::with_gpu());
    builder.keopsc(&format!("compile {GAUSSIAN} {DECLARED} --target sm_90 --dtype f32")).succeeds();
    runner.set("KEOPSC_CACHE", builder.path("cache")).hide_compilers();
    assert_eq!(runner.gaussian(20, 30, "--device cuda --dtype f32"), ("cuda".to_owned(), 0));
    runner.keopsc(&format!("run {GAUSSIAN} {BOUND} --device cuda --dtype f64")).fails(1, &["NVRTC"]);
}

#[test]
fn compile_takes_the_options_that_choose_the_reduction() {
    let mut sandbox = Sandbox::new();
    let jobs = ["--reduce ArgKMin --k 2 --over i", "--reduce LogSumExp --weight y --sum kahan"];
    for job in jobs {
        sandbox
            .keopsc(&format!("compile -x*y --var x=Vi(1) --var y=Vj(1) --target host --dtype f64 {job}"))
            .succeeds();
    }
    sandbox.hide_compilers();
    for job in jobs {
        sandbox.keopsc(&format!("run -x*y --i x=1,2 --j y=3,4 {job} --report report.json")).succeeds();
        assert_eq!(sandbox.json("report.json")["engine"], "native", "{job}");
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn kernels_for_a_lower_level_serve_where_there_is_no_compiler() {
    let mut sandbox = Sandbox::new();
    sandbox.keopsc(&format!("compile {GAUSSIAN} {DECLARED} --target x86-64-v2 --dtype f64")).succeeds();
    sandbox.hide_compilers();
    assert_eq!(sandbox.gaussian(20, 30, ""), ("native".to_owned(), 0));
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_level_is_compiled_in_both_tunings_and_either_serves_where_there_is_no_compiler() {
    if !is_x86_feature_detected!("avx2") {
        return eprintln!("skipped: the tunings differ only from AVX2 on");
    }
    for (target, has_compiler) in
        [("x86-64-v3", true), ("x86-64-v3-zen", false), ("x86-64-v3-generic", false)]
    {
        let mut sandbox = Sandbox::new();
        sandbox.save("x.npy", &[2, 20], (0..40).map(|k| f64::from(k / 20)));
        let line = format!("compile SqDist(x,y) --var x=Vi(20) --var y=Vj(20) --dtype f64 --target {target}");
        sandbox.keopsc(&line).succeeds();
        if !has_compiler {
            sandbox.hide_compilers();
        }
        for cpu in ["x86-64-v3-zen", "x86-64-v3-generic"] {
            sandbox.set("KEOPSC_CPU", cpu);
            let outcome = sandbox.keopsc("run SqDist(x,y) --i x=x.npy --j y=x.npy --report report.json");
            assert_eq!(outcome.numbers(), [20.0; 2]);
            let report = sandbox.json("report.json");
            assert!(report["engine"] == "native" && report["kernels_compiled"] == 0, "{target} on {cpu}");
        }
    }
}

#[test]
fn each_stage_can_be_emitted() {
    let sandbox = Sandbox::new();
    let emit =
        |options: &str| sandbox.keopsc(&format!("compile {GAUSSIAN} {DECLARED} --dtype f32 {options}"));
    for stage in ["graph", "simplified", "fused", "gemms", "ir", "tape"] {
        assert_mentions(&emit(&format!("--emit {stage}")).succeeds().to_lowercase(), &["exp"]);
    }
    assert_mentions(emit("--emit ptx --target sm_80").succeeds(), &[".target sm_80", ".f32"]);
    emit("--emit source --target sm_80 --target host -o a.cu -o a.c").prints("");
    assert!(sandbox.read("a.cu").contains("__global__") && !sandbox.read("a.c").contains("__global__"));
    emit("--emit cubin --target sm_80 -o a.cubin").prints("");
    assert!(std::fs::read(sandbox.path("a.cubin")).unwrap().starts_with(b"\x7fELF"));
}

#[test]
fn without_a_compiler_only_the_source_can_be_had() {
    let mut sandbox = Sandbox::new();
    sandbox.hide_compilers();
    let compile = |options| sandbox.keopsc(&format!("compile {GAUSSIAN} {DECLARED} {options}"));
    compile("--target host").fails(1, &["C compiler"]);
    compile("--target sm_90").fails(1, &["NVRTC"]);
    compile("--target sm_90 --emit ptx").fails(1, &["NVRTC"]);
    let source = compile("--target sm_90 --emit source");
    assert_mentions(&source.stderr, &["warning: the kernels for sm_90 are not in the cache"]);
    assert_eq!(source.succeeds(), compile("--target sm_90 --emit source --dtype f32").succeeds());
}

#[test]
fn compile_fails_if_the_cache_will_not_keep_the_kernels() {
    let mut sandbox = Sandbox::new();
    sandbox.write("file", "");
    sandbox.set("KEOPSC_CACHE", sandbox.path("file/cache"));
    sandbox.keopsc("compile x --var x=Vi(1)").fails(1, &["KEOPSC_CACHE"]);
}

#[test]
fn explain_takes_the_options_of_compile_or_of_run() {
    let sandbox = Sandbox::new();
    sandbox.gaussian_problem(20, 30);
    let explain =
        |options: String| sandbox.keopsc(&format!("explain {GAUSSIAN} {options}")).succeeds().to_owned();
    let declared = explain(format!("{DECLARED} --target sm_90 --dtype f64"));
    assert_mentions(&declared, &["sm_90", "exp"]);
    assert_eq!(explain(format!("{BOUND} --target sm_90")), declared);
    assert_ne!(explain(format!("{BOUND} --target sm_90 --grad x")), declared);
    assert_mentions(&explain(format!("{DECLARED} --target sm_90 --emit source")), &["__global__"]);

    let planned = explain(format!("{BOUND} --device interpreter --repeat 2 -o a.npy --report report.json"));
    assert_mentions(&planned, &["interpreter", "exp"]);
    assert!(!sandbox.path("a.npy").exists() && !sandbox.path("report.json").exists());
    assert_eq!(explain(format!("{BOUND} --device interpreter -o plan.txt")), "");
    assert_eq!(sandbox.read("plan.txt"), planned);
}
