//! Builds fake tools, and runs a test again in a process with another environment.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;
use std::{env, fs, thread};

use keopsc_runtime::Error;
use keopsc_runtime::cc::CCompiler;

const CHILD: &str = "KEOPSC_TEST_CHILD";
const ANSWER: &str = "answer: ";

pub fn strings(words: &[&str]) -> Vec<String> {
    words.iter().map(|&word| word.to_owned()).collect()
}

pub fn shared_library(source: &str, more_flags: &[&str]) -> Vec<u8> {
    let flags = strings(&[&["-O1", "-shared", "-fPIC"], more_flags].concat());
    CCompiler::find().unwrap().compile(source, &flags).unwrap()
}

pub fn write(path: &Path, bytes: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

/// Another process writes the program, since one that a forking thread holds open for writing cannot be run.
pub fn write_script(path: &Path, body: &str) {
    let draft = path.with_extension("draft");
    write(&draft, format!("#!/bin/sh\n{body}\n"));
    assert!(Command::new("install").arg("-m755").arg(draft).arg(path).status().unwrap().success());
}

/// Asks a question in fresh processes, since settings and libraries are found once in each.
pub struct Probe(());

impl Probe {
    /// Must open the test: in a child, it answers the question and ends the process.
    pub fn new(question: impl FnOnce() -> Result<String, Error>) -> Self {
        if env::var_os(CHILD).is_some() {
            let answer =
                question().unwrap_or_else(|error| format!("{error}; {}", error.help().unwrap_or_default()));
            println!("{ANSWER}{answer}");
            std::process::exit(0);
        }
        Self(())
    }

    /// The answer in `folder`, with these environment variables and no others.
    pub fn ask(&self, folder: &Path, variables: &[(&str, &dyn AsRef<OsStr>)]) -> String {
        let output = Command::new(env::current_exe().unwrap())
            .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
            .current_dir(folder)
            .env_clear()
            .env(CHILD, "1")
            .envs(variables.iter().map(|(name, value)| (name, value.as_ref())))
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap().split_once(ANSWER).unwrap().1.trim_end().to_owned()
    }
}

#[track_caller]
pub fn assert_mentions(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    assert!(parts.iter().all(|part| text.contains(part)), "{text:?} lacks one of {parts:?}");
}
