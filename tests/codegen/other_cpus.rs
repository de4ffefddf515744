//! The C for CPUs that this machine may not have: it is built for them, and run by emulation where that is possible.

use std::path::Path;
use std::process::Command;

use keopsc::{Dtype, Emit, Reduce, Reduction};

use super::{GAUSSIAN, declared, emit, sum};

/// Runs the kernel on fixed panels, and prints the state that it leaves.
const DRIVER: &str = r#"
int printf(const char *, ...);
static scalar params[64], rows[1 << 14], columns[1 << 14], state[1 << 14], scratch[1 << 14];
int main(void) {
  for (int k = 0; k < 1 << 14; k++) {
    params[k % 64] = -0.7, rows[k] = k * 37 % 101 * 0.01, columns[k] = k * 53 % 103 * 0.01;
    state[k] = k * 11 % 17 * 0.1;
  }
  pairs(80, 71, params, rows, columns, 0, 0, state, scratch);
  for (int k = 0; k < 1 << 12; k++) printf("%a\n", state[k] == state[k] ? (double)state[k] : -1.0);
}
"#;

fn samples() -> Vec<Reduction> {
    let reduce = |reduce, formula| declared(Reduction::new(reduce, formula).unwrap(), 3, 1);
    vec![
        sum(GAUSSIAN, 3),
        sum("Log(Norm2(x-y))*Floor(9*b)+Atan2(b,x|y)+Mod(I()-J(),3,0)", 3),
        sum(GAUSSIAN, 20),
        reduce(Reduce::LogSumExp, "b-SqDist(x,y)/l"),
        reduce(Reduce::KMin(3), "SqDist(x,y)"),
        declared(Reduction::new(Reduce::ArgKMin(3), "SqDist(x,y)").unwrap(), 20, 1),
    ]
}

fn build(folder: &Path, source: &str, compiler: &str, flags: &[&str]) -> std::path::PathBuf {
    let (file, program) = (folder.join("kernel.c"), folder.join("kernel"));
    std::fs::write(&file, source.to_owned() + DRIVER).unwrap();
    let mut command = Command::new(compiler);
    command
        .args(["-O1", "-ffp-contract=off", "-w"])
        .args(flags)
        .arg(&file)
        .arg("-o")
        .arg(&program)
        .arg("-lm");
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    program
}

fn printed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success() && !output.stdout.is_empty());
    String::from_utf8(output.stdout).unwrap()
}

fn has(tool: &str) -> bool {
    Command::new(tool).arg("--version").output().is_ok()
}

#[test]
#[cfg(target_arch = "x86_64")]
fn arm_code_gives_the_bits_that_it_gives_on_x86() {
    if !has("aarch64-linux-gnu-gcc") || !has("qemu-aarch64") || !is_x86_feature_detected!("fma") {
        return eprintln!("skipped: this needs aarch64-linux-gnu-gcc, qemu-aarch64 and a CPU with FMA");
    }
    let folder = tempfile::tempdir().unwrap();
    for (reduction, dtype) in samples().iter().flat_map(|sample| [(sample, Dtype::F32), (sample, Dtype::F64)])
    {
        let source = emit(reduction, Emit::Source, "aarch64", dtype);
        let here = printed(&mut Command::new(build(folder.path(), &source, "cc", &["-mfma"])));
        let program = build(folder.path(), &source, "aarch64-linux-gnu-gcc", &["-static"]);
        assert!(printed(Command::new("qemu-aarch64").arg(program)) == here, "{reduction:?} in {dtype}");
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn avx512_code_builds_and_its_loop_nest_agrees_with_that_for_avx2() {
    let folder = tempfile::tempdir().unwrap();
    for (reduction, dtype) in samples().iter().flat_map(|sample| [(sample, Dtype::F32), (sample, Dtype::F64)])
    {
        let mut sources = Vec::from(
            ["x86-64-v4", "x86-64-v4-zen"].map(|target| emit(reduction, Emit::Source, target, dtype)),
        );
        sources.dedup();
        for source in sources {
            build(folder.path(), &source, "cc", &["-march=x86-64-v4"]);
        }
    }
    // Built for the baseline, both take the portable forms of the vector operations, and so run anywhere.
    for (dim, tuning) in [(3, "generic"), (20, "generic"), (20, "zen")] {
        let reduction = sum(GAUSSIAN, dim);
        let [wide, narrow] = [4, 3].map(|level| {
            printed(&mut Command::new(build(
                folder.path(),
                &emit(&reduction, Emit::Source, &format!("x86-64-v{level}-{tuning}"), Dtype::F32),
                "cc",
                &[],
            )))
        });
        assert!(wide == narrow, "{reduction:?}");
    }
}

/// GCC would not clear them here, after its calls of the insertion.
#[test]
#[cfg(target_arch = "x86_64")]
fn a_ranking_clears_the_upper_halves_of_the_registers_as_it_returns() {
    let folder = tempfile::tempdir().unwrap();
    let (file, neighbours) =
        (folder.path().join("kernel.c"), Reduction::new(Reduce::ArgKMin(10), "SqDist(x,y)"));
    std::fs::write(&file, emit(&declared(neighbours.unwrap(), 3, 1), Emit::Source, "x86-64-v3", Dtype::F32))
        .unwrap();
    let assembly =
        printed(Command::new("cc").args(["-O2", "-w", "-march=x86-64-v3", "-S", "-o", "-"]).arg(file));
    assert!(assembly.contains("vzeroupper"));
}
