use std::fs;
use std::io::Read;
use std::process::Command;
use std::time::Duration;

use keopsc_runtime::Error;
use keopsc_runtime::cc::CCompiler;
use keopsc_runtime::cpu::Cpu;
use tempfile::tempdir;

use crate::support::{Probe, assert_mentions, shared_library, strings, write, write_script};

#[test]
fn the_setting_comes_before_the_path_and_has_no_fallback() {
    let probe = Probe::new(|| CCompiler::find().map(|compiler| compiler.version()));
    let folder = tempdir().unwrap();
    let root = folder.path();
    write(&root.join("cc"), "not executable");
    write_script(&root.join("gcc"), "echo first; echo more");
    write_script(&root.join("clang"), "echo second");
    assert_eq!(probe.ask(root, &[("PATH", &root)]), "first");
    assert_eq!(probe.ask(root, &[("PATH", &root), ("KEOPSC_CC", &"clang")]), "second");
    assert_eq!(probe.ask(root, &[("KEOPSC_CC", &"./clang")]), "second");
    assert_mentions(
        probe.ask(root, &[("PATH", &root), ("KEOPSC_CC", &"absent")]),
        &["KEOPSC_CC is \"absent\""],
    );
    assert_mentions(probe.ask(root, &[("PATH", &".")]), &["no C compiler", "install gcc"]);
}

#[test]
fn the_cpu_setting_caps_the_level_or_is_refused() {
    let probe = Probe::new(|| Cpu::host().map(|cpu| cpu.level.name().to_owned()));
    let root = std::env::temp_dir();
    assert_eq!(probe.ask(&root, &[("KEOPSC_CPU", &"x86-64-v4")]), probe.ask(&root, &[]));
    if cfg!(target_arch = "x86_64") {
        assert_eq!(probe.ask(&root, &[("KEOPSC_CPU", &"x86-64-v1")]), "x86-64-v1");
    }
    assert_mentions(probe.ask(&root, &[("KEOPSC_CPU", &"avx")]), &["KEOPSC_CPU", "\"avx\"", "x86-64-v3"]);
}

#[test]
fn a_failure_returns_the_log() {
    let error =
        CCompiler::find().unwrap().compile("int f(void) { return nonesuch; }", &strings(&["-shared"]));
    assert_mentions(error.unwrap_err(), &["kernel.c", "nonesuch"]);
}

#[test]
fn success_without_output_is_a_failure() {
    assert_mentions(CCompiler::named("true").unwrap().compile("", &[]).unwrap_err(), &["wrote no output"]);
}

#[test]
fn the_same_source_gives_the_same_bytes() {
    let build = || shared_library("int one(void) { return 1; }", &[]);
    assert!(build() == build());
}

#[test]
fn a_hung_compiler_is_killed_with_its_children() {
    let folder = tempdir().unwrap();
    let (script, pipe) = (folder.path().join("cc"), folder.path().join("pipe"));
    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    write_script(&script, &format!("(sleep 20; echo survived) > '{}' & wait", pipe.display()));
    // Holding both ends for now means that no `open` of the pipe can block.
    let both_ends = fs::File::options().read(true).write(true).open(&pipe).unwrap();
    let mut reader = fs::File::open(&pipe).unwrap();
    let compiler = CCompiler::named(script).unwrap().with_timeout(Duration::from_millis(300));
    assert!(matches!(compiler.compile("", &[]), Err(Error::CompileTimeout { .. })));
    drop(both_ends);
    let mut heard = String::new();
    reader.read_to_string(&mut heard).unwrap();
    assert_eq!(heard, "");
}
