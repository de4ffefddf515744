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

#[test]
fn verify_passes_on_every_engine() {
    let outcome = Sandbox::with_gpu().keopsc("doctor --verify");
    assert_mentions(
        outcome.succeeds(),
        &["cuda:0 f32", "native f64", "interpreter f32", "gradients", "\nAll "],
    );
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
    let outcome = sandbox.keopsc("doctor --verify");
    outcome.fails(1, &["do not match the reference"]);
    assert_mentions(&outcome.stdout, &["FAILED", "Gaussian on native in f32, 7 x 4: the error", "fell back"]);
    assert!(!outcome.stdout.contains("on interpreter"), "{}", outcome.stdout);
}
