//! `keopsc doctor`.

use crate::support::{Sandbox, assert_mentions};

#[test]
fn it_says_what_it_found() {
    let sandbox = Sandbox::with_gpu();
    let outcome = sandbox.keopsc("doctor");
    assert_mentions(outcome.succeeds(), &["CPU", "C compiler", "1 GPU", "sm_90", "NVRTC", "0 kernels"]);
    assert_mentions(&outcome.stdout, &["cuda:0, native, interpreter"]);
    assert!(!outcome.stdout.contains("to fix"), "{}", outcome.stdout);
}

#[test]
fn it_says_how_to_get_what_is_missing() {
    let mut sandbox = Sandbox::new();
    sandbox.hide_compilers();
    let outcome = sandbox.keopsc("doctor");
    assert_mentions(
        outcome.succeeds(),
        &["install gcc", "nvidia-smi", "pip install", "engines     interpreter\n"],
    );
    sandbox.fake_compiler("echo 'no assembler' >&2; exit 1");
    assert_mentions(sandbox.keopsc("doctor").succeeds(), &["no assembler", "engines     interpreter\n"]);
}

/// It takes minutes, so it runs only under `--full`.
#[test]
fn every_check_passes() {
    if std::env::var_os("KEOPSC_TEST_FULL").is_some() {
        let outcome = Sandbox::with_gpu().keopsc("doctor --verify --device cuda");
        assert_mentions(outcome.succeeds(), &["cuda:0 f64", "Sinkhorn", "\nAll "]);
        let outcome = Sandbox::new().keopsc("doctor --verify");
        assert_mentions(outcome.succeeds(), &["native f64", "gradients", "Sinkhorn", "\nAll "]);
    }
}

#[test]
fn verify_passes_on_every_engine() {
    let outcome = Sandbox::with_gpu().keopsc("doctor --verify --check Max_ArgMax");
    assert_mentions(outcome.succeeds(), &["cuda:0 f32", "native f64", "interpreter f32", "\nAll "]);
    assert_mentions(&outcome.stdout, &["cuda:0 ran 2 pairs_tall and 2 pairs_short kernels"]);
    assert_mentions(
        Sandbox::new().keopsc("doctor --verify --device interpreter").succeeds(),
        &["gradients", "Sinkhorn", "\nAll "],
    );
}

#[test]
fn verify_on_cuda_fails_unless_the_gpu_does_the_work() {
    let line = "doctor --verify --device cuda";
    Sandbox::new().keopsc(line).fails(1, &["driver", "help: "]);
    let mut sandbox = Sandbox::with_gpu();
    sandbox.keopsc(&format!("{line}:1")).fails(1, &["no CUDA device 1"]);
    sandbox.set("KEOPSC_NVRTC", "/nowhere/libnvrtc.so");
    sandbox.keopsc(line).fails(1, &["NVRTC"]);
}

#[test]
fn verify_refuses_options_that_would_check_nothing() {
    let sandbox = Sandbox::new();
    sandbox.keopsc("doctor --device cuda").fails(2, &["--verify"]);
    sandbox.keopsc("doctor --verify --check nothing").fails(2, &["`nothing`", "Gaussian; "]);
    sandbox.keopsc("doctor --verify --size 20000").fails(2, &["20000,5000"]);
    sandbox.keopsc("doctor --verify --device cpu --check device").fails(1, &["none of these checks"]);
}

#[test]
fn verify_catches_a_compiler_that_miscompiles() {
    let mut sandbox = Sandbox::new();
    // It turns each subtraction into an addition, in the first kernel only: the others fail, which is quick.
    sandbox.fake_compiler(
        r#"for word; do case $word in *.c)
               grep -q trial "$word" && break
               mkdir "$0.used" || exit 1
               sed -i -E 's/^( *[a-z_0-9 ]+ = [a-z_0-9]+) - ([a-z_0-9]+;)/\1 + \2/' "$word";;
           esac; done
           exec cc "$@""#,
    );
    let outcome = sandbox.keopsc("doctor --verify --check Gaussian");
    outcome.fails(1, &["do not match the reference"]);
    assert_mentions(&outcome.stdout, &["FAILED", "Gaussian on native in f32, 7 x 4: the error", "fell back"]);
    assert!(!outcome.stdout.contains("on interpreter"), "{}", outcome.stdout);
}
