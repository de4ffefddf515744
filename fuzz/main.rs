//! Fuzzes the readers. As a test it mutates the samples from a fixed seed; `scripts/fuzz` links it with libFuzzer.

#![cfg_attr(fuzzing, no_main)]

mod targets;

// The readers of tables belong to the command, so they are compiled in here.
#[allow(unused)]
#[path = "../src/bin/keopsc"]
mod command {
    pub mod array;
    pub mod encoding;
    pub mod failure;
    pub mod read;
}
use command::{array, encoding, failure, read};

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    static CHOSEN: std::sync::LazyLock<fn(&[u8])> = std::sync::LazyLock::new(|| {
        let name = std::env::var("KEOPSC_FUZZ_TARGET").unwrap();
        let target = targets::ALL.iter().find(|target| target.name == name).expect("no such target");
        for (number, sample) in (target.samples)().iter().enumerate() {
            std::fs::write(format!("corpus/sample-{number}"), sample).unwrap();
        }
        target.check
    });
    CHOSEN(bytes)
});

#[cfg(not(fuzzing))]
fn main() {
    use rand::seq::IndexedRandom;
    use rand::{RngExt, SeedableRng};

    const CASES: usize = 3000;
    // Each damaged cache entry would print a warning.
    tracing_subscriber::fmt().with_writer(std::io::sink).init();
    for target in targets::ALL {
        let (samples, mut rng) = ((target.samples)(), rand::rngs::StdRng::seed_from_u64(0));
        let mut part = |bytes: &[u8]| {
            let start = rng.random_range(0..=bytes.len());
            start..bytes.len().min(start + rng.random_range(0..6))
        };
        let mut picker = rand::rngs::StdRng::seed_from_u64(1);
        for case in 0..CASES {
            let mut bytes = samples.choose(&mut picker).unwrap().clone();
            for _ in 0..case % 4 {
                let other = samples.choose(&mut picker).unwrap();
                bytes.splice(part(&bytes), other[part(other)].iter().copied());
            }
            if std::panic::catch_unwind(|| (target.check)(&bytes)).is_err() {
                panic!("the target `{}` failed on b\"{}\"", target.name, bytes.escape_ascii());
            }
        }
        println!("{}: {CASES} cases passed", target.name);
    }
}
