//! Faults that are planted in the CUDA source, each of which `doctor --verify --device cuda` must catch.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use crate::support::{Outcome, Sandbox, assert_mentions};

/// NVRTC, but for one edit to each source that has the text.
const EDITOR: &str = r#"
    #define _GNU_SOURCE
    #include <dlfcn.h>
    #include <stdio.h>
    #include <stdlib.h>
    #include <string.h>
    int nvrtcCreateProgram(void *program, char *source, char *name, int count, void *headers, void *names) {
        char *after = strstr(source, getenv("PLANT_AFTER")), *old = getenv("PLANT_OLD");
        char *at = after ? strstr(after, old) : NULL;
        if (at && asprintf(&source, "%.*s%s%s", (int)(at - source), source, getenv("PLANT_NEW"), at + strlen(old)) < 0)
            abort();
        __typeof__(nvrtcCreateProgram) *real = dlsym(RTLD_NEXT, "nvrtcCreateProgram");
        return real(program, source, name, count, headers, names);
    }
"#;

/// Replaces the first `old` that follows `after`.
fn planted(after: &str, old: &str, new: &str) -> Sandbox {
    let mut sandbox = Sandbox::with_gpu();
    let nvrtc = PathBuf::from(std::env::var_os("KEOPSC_NVRTC").expect("scripts/test sets KEOPSC_NVRTC"));
    for library in fs::read_dir(nvrtc.parent().unwrap()).unwrap().map(Result::unwrap) {
        if library.file_name().to_string_lossy().starts_with("libnvrtc") {
            symlink(library.path(), sandbox.path("libraries").join(library.file_name())).unwrap();
        }
    }
    sandbox.write("editor.c", EDITOR);
    let mut compiler = sandbox.program("cc");
    compiler.args(["-shared", "-fPIC", "editor.c", "-o", "editor.so", "-Wl,--no-as-needed"]).arg(nvrtc);
    Outcome::from(compiler.output().unwrap()).succeeds();
    let editor = sandbox.path("editor.so");
    sandbox.set("KEOPSC_NVRTC", editor).set("STAND_IN_SMS", "132").set("KEOPSC_SANITIZE", "0");
    sandbox.set("PLANT_AFTER", after).set("PLANT_OLD", old).set("PLANT_NEW", new);
    sandbox
}

fn verify(sandbox: &Sandbox, check: &str) -> Outcome {
    let outcome =
        Outcome::from(sandbox.command("doctor --verify --device cuda --check").arg(check).output().unwrap());
    outcome.fails(1, &["do not match the reference"]);
    outcome
}

#[test]
fn an_overrun_from_one_region_into_the_next() {
    let old = "real *packed_0 = panel + lane*";
    // A Gaussian's column has four slots, so this is the first past the panel.
    let sandbox = planted(" pack_columns(", old, &format!("if (lane == 0) panel[own.lanes*4] = 0; {old}"));
    // In one allocation, it changes no result.
    assert_eq!(sandbox.gaussian(20, 30, "--device cuda").0, "cuda");
    let outcome = verify(&sandbox, "Gaussian in batches");
    assert_mentions(&outcome.stderr, &["out-of-bounds access: write", "kernel `pack`"]);
}

#[test]
fn a_wrong_tail_in_the_tall_kernel_alone() {
    let outcome = verify(&planted(" pairs_tall(", "left >= 1;", "left >= 2;"), "Gaussian over i");
    assert_mentions(&outcome.stdout, &["in f32, 1061 x 1061, pairs_tall: the error"]);
}

#[test]
fn a_wrong_fragment_that_the_check_of_the_tensor_cores_does_not_reach() {
    let sandbox = planted("struct ShortProduct", "at(2 * m + 1, step)", "at(1, step)");
    let outcome = verify(&sandbox, "whole matrix, 24-D");
    assert_mentions(&outcome.stdout, &["in f32, 1061 x 1061, pairs_tall: the error"]);
    assert!(!outcome.stdout.contains("in f64,"), "{}", outcome.stdout);
}

#[test]
fn tensor_cores_that_fail_their_check() {
    let mut sandbox = Sandbox::with_gpu();
    sandbox.set("STAND_IN_FAULTY_MMA", "1");
    assert_mentions(&verify(&sandbox, "whole matrix, 24-D").stdout, &["the tensor cores failed their check"]);
}
