//! Where input comes from, and what happens to output files.

use std::fs;
use std::os::unix::fs::{FileTypeExt, symlink};

use ndarray::array;

use crate::support::{Sandbox, assert_mentions};

const RUN: &str = "\"$0\" run --device interpreter";

#[test]
fn a_file_is_known_by_its_content() {
    let sandbox = Sandbox::new();
    sandbox.save("binary.csv", &[2], [1_u8, 2]);
    sandbox.write("text.npy", "\u{feff}y;z\r\n0,5;1\r\n");
    sandbox.run("x*y --i x=binary.csv --j y=text.npy").prints("0.5,1.0\n1.0,2.0\n");
}

#[test]
fn pipes_are_read_once() {
    let sandbox = Sandbox::new();
    sandbox.save("x.npy", &[2], [1.0, 2.0]);
    for script in [
        format!("cat x.npy | {RUN} 'x*y' --i x=- --j y=-"),
        format!("cat x.npy | {RUN} 'x*y' --i x=/dev/stdin --j y=/dev/stdin"),
        format!("{RUN} 'x*y' --i x=<(cat x.npy) --j y=<(echo 3)"),
    ] {
        sandbox.shell(&script).prints("3.0\n6.0\n");
    }
}

#[test]
fn a_path_need_not_be_utf8() {
    Sandbox::new().shell(&format!("echo 4 > $'\\xe9=.csv' && {RUN} x --i x=$'\\xe9=.csv'")).prints("4.0\n");
}

#[test]
fn a_skipped_row_that_may_be_a_missing_value_is_reported() {
    let sandbox = Sandbox::new();
    for table in ["1\n\n2\n", "1,1\n,\n2,2\n"] {
        sandbox.write("x.csv", table);
        let outcome = sandbox.run("Elem(x,0) --i x=x.csv");
        assert_eq!(outcome.numbers(), [1.0, 2.0]);
        assert_mentions(&outcome.stderr, &["warning: x.csv: line 2: empty rows are skipped"]);
    }
}

#[test]
fn each_output_goes_to_its_file_in_its_format() {
    let sandbox = Sandbox::new();
    let job = "x*y --i x=1,-1 --j y=3,0.5 --reduce Max_ArgMax --dtype f32";
    sandbox.run(&format!("{job} -o values.NPY -o indices.csv")).prints("");
    assert_eq!(sandbox.load::<f32>("values.NPY"), array![[3.0], [-0.5]].into_dyn());
    assert_eq!(sandbox.read("indices.csv"), "0\n1\n");
    sandbox.run(&format!("{job} -o - -o indices.npy")).prints("3.0\n-0.5\n");
    assert_eq!(sandbox.load::<i64>("indices.npy"), array![[0], [1]].into_dyn());

    sandbox.run(&format!("{job} -o a.npy")).fails(2, &["2 outputs, but -o names 1 file"]);
    sandbox.run(&format!("{job} -o a.npy -o ./a.npy")).fails(2, &["named for two outputs"]);
    assert!(!sandbox.path("a.npy").exists());
    assert_mentions(&sandbox.run("x --i x=1 -o a.npz").stderr, &["warning: a.npz will hold CSV"]);
}

#[test]
fn csv_reads_back_to_the_same_bits() {
    let sandbox = Sandbox::new();
    let values = [0.0, 1.0, 0.1 + 0.2, -1e-300, 1.7e308, f64::INFINITY];
    sandbox.save("x.npy", &[3, 2], values);
    sandbox.run("x --i x=x.npy -o x.csv").prints("");
    sandbox.run("x --i x=x.csv -o x.npy").prints("");
    assert_eq!(sandbox.load::<f64>("x.npy").as_slice().unwrap(), values);
}

#[test]
fn outputs_are_checked_before_anything_is_compiled() {
    let sandbox = Sandbox::new();
    for option in ["-o nowhere/a.npy", "-o .", "--report nowhere/report.json"] {
        sandbox.keopsc(&format!("run x --i x=1 {option}")).fails(2, &["cannot write"]);
    }
    assert!(sandbox.cache_entries().is_empty());
}

#[test]
fn a_failed_run_leaves_every_file_as_it_was() {
    let sandbox = Sandbox::new();
    sandbox.write("a.csv", "old");
    sandbox.write("report.json", "old");
    let files = "-o a.csv --report report.json";
    for (line, code) in [
        (format!("x+ --i x=1 {files}"), 2),
        (format!("x --i x=absent.npy {files}"), 2),
        (format!("x --i x=1 --device cuda {files}"), 1),
        (format!("x --i x=1 --reduce Min_ArgMin {files} -o /dev/full"), 1),
    ] {
        sandbox.keopsc(&format!("run {line}")).fails(code, &["error: "]);
        assert_eq!([sandbox.read("a.csv"), sandbox.read("report.json")], ["old"; 2]);
    }
    let names = fs::read_dir(sandbox.path("")).unwrap().map(|file| file.unwrap().file_name());
    assert_eq!(names.filter(|name| name != "cache").count(), 2);
}

#[test]
fn links_devices_and_descriptors_are_written_through() {
    let sandbox = Sandbox::new();
    symlink("real.csv", sandbox.path("link.csv")).unwrap();
    sandbox.run("x --i x=1 -o link.csv --report /dev/null").prints("");
    assert_eq!(sandbox.read("real.csv"), "1.0\n");
    assert!(sandbox.path("link.csv").is_symlink());
    assert!(fs::metadata("/dev/null").unwrap().file_type().is_char_device());

    sandbox.run("x --i x=1 -o /dev/stdout").prints("1.0\n");
    let appended =
        format!("{RUN} x --i x=2 -o /dev/stdout >> real.csv && {RUN} x --i x=3 -o /dev/fd/3 3>> real.csv");
    sandbox.shell(&appended).prints("");
    assert_eq!(sandbox.read("real.csv"), "1.0\n2.0\n3.0\n");
    sandbox
        .shell(&format!("mkfifo pipe && {{ timeout 60 cat pipe & {RUN} x --i x=4 -o pipe; wait; }}"))
        .prints("4.0\n");
}

#[test]
fn a_closed_pipe_ends_the_output_quietly() {
    let sandbox = Sandbox::new();
    sandbox.save("x.npy", &[200_000], (0..200_000).map(f64::from));
    sandbox.shell(&format!("{RUN} x --i x=x.npy --report report.json | head -1")).prints("0.0\n");
    assert_eq!(sandbox.json("report.json")["engine"], "interpreter");
}
