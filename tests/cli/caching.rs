//! The cache changes time and never results, and `keopsc cache` keeps it in order.

use std::fs;

use crate::support::{BOUND, GAUSSIAN, Outcome, Sandbox, assert_close, assert_mentions};

fn compiled(sandbox: &Sandbox) -> u64 {
    sandbox.gaussian(20, 30, "").1
}

fn damage_every_entry(sandbox: &Sandbox, damage: fn(&mut Vec<u8>)) {
    for entry in sandbox.cache_entries() {
        let mut bytes = fs::read(&entry).unwrap();
        damage(&mut bytes);
        fs::write(entry, bytes).unwrap();
    }
}

#[test]
fn a_damaged_entry_is_a_miss_and_then_a_hit() {
    for sandbox in [Sandbox::new(), Sandbox::with_gpu()] {
        let cold = compiled(&sandbox);
        assert!(cold > 0);
        for damage in [
            |bytes: &mut Vec<u8>| bytes.truncate(bytes.len() / 2),
            |bytes: &mut Vec<u8>| bytes[500] ^= 1,
            Vec::clear,
        ] {
            damage_every_entry(&sandbox, damage);
            assert_eq!([compiled(&sandbox), compiled(&sandbox)], [cold, 0]);
        }
    }
}

#[test]
fn eight_racing_processes_agree_and_a_ninth_compiles_nothing() {
    let sandbox = Sandbox::new();
    let expected = sandbox.gaussian_problem(20, 30);
    let racers: Vec<_> =
        (0..8).map(|_| sandbox.command(&format!("run {GAUSSIAN} {BOUND}")).spawn().unwrap()).collect();
    let outcomes: Vec<Outcome> =
        racers.into_iter().map(|racer| racer.wait_with_output().unwrap().into()).collect();
    for outcome in &outcomes {
        outcome.prints(&outcomes[0].stdout);
        assert_close(&outcome.numbers(), &expected, 1e-12);
    }
    assert_eq!(sandbox.gaussian(20, 30, ""), ("native".to_owned(), 0));
    assert_eq!(fs::read_dir(sandbox.path("cache")).unwrap().count(), sandbox.cache_entries().len());
}

#[test]
fn a_failing_compiler_leaves_no_entry() {
    let mut sandbox = Sandbox::new();
    sandbox.fake_compiler("cc \"$@\"; echo 'out of ink' >&2; exit 1");
    sandbox.keopsc("compile x --var x=Vi(1)").fails(1, &["out of ink"]);
    assert_mentions(&sandbox.keopsc("run x --i x=1").stderr, &["warning: ", "out of ink"]);
    assert_eq!(sandbox.gaussian(20, 30, "").0, "interpreter");
    assert!(sandbox.cache_entries().is_empty());
}

#[test]
fn an_unusable_folder_costs_a_warning() {
    let mut sandbox = Sandbox::new();
    sandbox.write("file", "");
    sandbox.set("KEOPSC_CACHE", sandbox.path("file/cache"));
    assert_eq!(sandbox.gaussian(20, 30, "").0, "native");
    assert_mentions(&sandbox.keopsc("run x --i x=1").stderr, &["warning: ", "KEOPSC_CACHE"]);
    sandbox.keopsc("cache list").fails(1, &["KEOPSC_CACHE"]);
}

#[test]
fn prune_spares_what_compile_made_and_clear_does_not() {
    let sandbox = Sandbox::new();
    assert!(sandbox.keopsc("cache list").succeeds().starts_with("0 kernels"));
    sandbox.keopsc("compile x --var x=Vi(1) --dtype f32").succeeds();
    let pinned = sandbox.cache_entries().len();
    let all = pinned + compiled(&sandbox) as usize;
    let listing = sandbox.keopsc("cache list").succeeds().to_owned();
    assert_eq!((listing.lines().count(), listing.matches("pinned").count()), (all + 1, pinned), "{listing}");

    for (action, left) in [("prune", all), ("prune --max-size 0", pinned), ("clear", 0)] {
        assert_mentions(sandbox.keopsc(&format!("cache {action}")).succeeds(), &["removed"]);
        assert_eq!(sandbox.cache_entries().len(), left, "{action}");
    }
}

#[test]
fn verify_finds_damage_and_prune_removes_it() {
    let sandbox = Sandbox::new();
    let count = compiled(&sandbox);
    sandbox.keopsc("cache verify").prints(&format!("{count} sound, 0 damaged\n"));
    damage_every_entry(&sandbox, |bytes| bytes[500] ^= 1);
    let outcome = sandbox.keopsc("cache verify");
    outcome.fails(1, &["damaged", "cache prune"]);
    assert_mentions(&outcome.stdout, &[sandbox.cache_entries()[0].file_name().unwrap().to_str().unwrap()]);
    sandbox.keopsc("cache prune").succeeds();
    sandbox.keopsc("cache verify").prints("0 sound, 0 damaged\n");
}
