use std::hint::black_box;

use keopsc_runtime::cc::CCompiler;
use keopsc_runtime::cpu::Cpu;
use keopsc_runtime::native::Kernel;

use crate::support::{Probe, assert_mentions, shared_library, strings};

fn source(body: &str) -> String {
    let inputs = "const float *a, const float *b, const float *c, const float *d";
    format!(
        "#include <math.h>\nvoid pairs(long n, long m, {inputs}, float *e, float *f, float *g) {{ {body} }}"
    )
}

fn image(body: &str) -> Vec<u8> {
    shared_library(&source(body), Cpu::host().unwrap().level.march_flag().as_slice())
}

fn apply(kernel: &Kernel, a: f32, b: f32) -> f32 {
    let mut out = [f32::NAN];
    kernel.call(0, 0, [&[a], &[b], &[], &[]], [&mut out, &mut [], &mut []]);
    out[0]
}

#[test]
fn every_argument_arrives_in_its_place() {
    let kernel =
        Kernel::load(&image("e[0] = n; e[1] = m; f[0] = *a; f[1] = *b; g[0] = *c; g[1] = powf(*d, *a);"));
    let mut out = [[0.0_f32; 2]; 3];
    kernel.unwrap().call(1, 2, [&[3.0], &[4.0], &[5.0], &[6.0]], out.each_mut().map(|out| &mut out[..]));
    assert_eq!(out, [[1.0, 2.0], [3.0, 4.0], [5.0, 216.0]]);
}

#[test]
fn kernels_stay_distinct_when_descriptors_are_reused() {
    let images = [image("*e = *a + *b;"), image("*e = *a * *b;")];
    // More than the usual limit on open files.
    let kernels: Vec<_> = (0..1100).map(|index| Kernel::load(&images[index % 2]).unwrap()).collect();
    for (index, kernel) in kernels.iter().enumerate() {
        assert_eq!(apply(kernel, 3.0, 4.0), [7.0, 12.0][index % 2]);
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn only_results_flush_to_zero_and_only_inside_the_call() {
    let product = Kernel::load(&image("*e = *a * *b;")).unwrap();
    assert_eq!(apply(&product, f32::MIN_POSITIVE, 0.5), 0.0);
    assert_eq!(apply(&product, f32::MIN_POSITIVE / 2.0, 2.0), f32::MIN_POSITIVE);
    assert!((black_box(f32::MIN_POSITIVE) * black_box(0.5)).is_subnormal());
}

#[test]
fn images_that_cannot_run_are_rejected() {
    let cases = [
        (Vec::new(), "cannot load"),
        (vec![b'x'; 4096], "cannot load"),
        (shared_library("void other(void) {}", &[]), "no function `pairs`"),
        (shared_library("void absent(void); void pairs(void) { absent(); }", &[]), "absent"),
    ];
    for (image, cause) in cases {
        let error = Kernel::load(&image).unwrap_err();
        assert!(error.is_rejected_image());
        assert_mentions(error, &[cause]);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn nothing_is_left_behind() {
    let probe = Probe::new(|| {
        let mapped = || std::fs::read_to_string("/proc/self/maps").unwrap().contains("keopsc-kernel");
        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let before = descriptors();
        let kernel =
            Kernel::load(&CCompiler::find()?.compile(&source(""), &strings(&["-shared", "-fPIC"]))?)?;
        let while_held = mapped();
        drop(kernel);
        Ok(format!("mapped: {while_held}, then {}; descriptors: {}", mapped(), descriptors() - before))
    });
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path();
    let answer = probe.ask(root, &[("TMPDIR", &root), ("PATH", &std::env::var_os("PATH").unwrap())]);
    assert_eq!(answer, "mapped: true, then false; descriptors: 0");
    assert_eq!(root.read_dir().unwrap().count(), 0);
}
