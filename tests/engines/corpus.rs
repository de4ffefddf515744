//! The conformance corpus of `tests/data/conformance`: values, `vjp` and `jvp`.

use std::env;
use std::process::Command;

use keopsc::diagnostics::Overrides;
use keopsc::ndarray::ArrayD;
use keopsc::{Args, Axis, Dtype, Engine, EngineKind, Float, Output, Reduce, Reduction, Result};
use keopsc_runtime::nvrtc::Nvrtc;
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use serde_json::Value;

use crate::support::arrays::{from_json, random, read};
use crate::support::{difference, engines, is_full, largest, plan_on, run_all, settings, widened};

const FILES: [&str; 6] = ["batches", "gradients", "kernels", "operators", "reductions", "syntax"];

fn cases_of(file: &str) -> Vec<Value> {
    let text = read(&format!("conformance/{file}.jsonl"));
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// A twentieth of the corpus, or in a full run all of it.
fn sample(seed: u64) -> Vec<Value> {
    let mut cases = FILES.map(cases_of).concat();
    assert_eq!(cases.len(), 359);
    if !is_full() {
        cases.shuffle(&mut StdRng::seed_from_u64(seed));
        cases.truncate(cases.len().div_ceil(20));
    }
    cases
}

fn reduction_of(case: &Value) -> Result<Reduction> {
    let k = case["k"].as_u64().map(|k| k as usize);
    let reduce = Reduce::from_name(case["reduction"].as_str().unwrap(), k)?;
    let formula = case["formula"].as_str().unwrap();
    let reduction = match case["weight"].as_str() {
        Some(weight) => Reduction::weighted(reduce, formula, weight)?,
        None => Reduction::new(reduce, formula)?,
    };
    let aliases = case["aliases"].as_array().unwrap().iter().map(|alias| alias.as_str().unwrap());
    reduction.over(if case["axis"] == 1 { Axis::J } else { Axis::I }).declare(aliases)
}

/// One call: what it adds to the case's inputs, and the outputs that it must give.
struct Call<'a> {
    name: &'static str,
    reduction: Reduction,
    seeds: Vec<(String, &'a Value)>,
    expected: Vec<&'a Value>,
}

fn calls_of(case: &Value) -> Result<Vec<Call<'_>>> {
    let forward = reduction_of(case)?;
    let listed = |outputs| Vec::from_iter(Value::as_array(outputs).unwrap());
    let mut calls = Vec::new();
    if let Some(gradients) = case["vjp"]["expect"].as_object() {
        calls.push(Call {
            name: "vjp",
            reduction: forward.gradient(gradients.keys(), "cotangent")?,
            seeds: vec![("cotangent".into(), &case["vjp"]["cotangent"])],
            expected: gradients.values().collect(),
        });
    }
    if let Some(tangents) = case["jvp"]["tangents"].as_object() {
        let tangent_of = |name: &String| format!("tangent_{name}");
        calls.push(Call {
            name: "jvp",
            reduction: forward.directional(tangents.keys().map(|name| (name, tangent_of(name))))?,
            seeds: tangents.iter().map(|(name, tangent)| (tangent_of(name), tangent)).collect(),
            expected: vec![&case["jvp"]["expect"]],
        });
    }
    calls.push(Call {
        name: "values",
        reduction: forward,
        seeds: Vec::new(),
        expected: listed(&case["expect"]),
    });
    Ok(calls)
}

fn mismatch<T: Float>(output: &Output<T>, expected: &ArrayD<f64>) -> Option<String> {
    if let Output::Indices(_) = output {
        // KeOps marks a missing index with 0, and keopsc with -1.
        return difference(&widened(output).mapv(|index| index.max(0.0)), expected, 0.0);
    }
    let tolerance = if T::DTYPE == Dtype::F64 { 1e-10 } else { 2e-5 };
    difference(&widened(output), expected, tolerance * largest(expected).max(1.0))
}

fn failures_of<T: Float>(case: &Value, kind: EngineKind, engine: &Engine) -> Result<Vec<String>> {
    let ranges: Option<Vec<[usize; 4]>> = serde_json::from_value(case["ranges"].clone()).unwrap();
    let mut failures = Vec::new();
    for call in calls_of(case)? {
        let arrays: Vec<(&String, ArrayD<T>)> = (case["inputs"].as_object().unwrap().iter())
            .chain(call.seeds.iter().map(|(name, seed)| (name, *seed)))
            .map(|(name, array)| (name, from_json(array).mapv(T::from_f64)))
            .collect();
        let args = ranges.as_ref().map_or(Args::new(), |ranges| Args::new().ranges(ranges));
        let args = arrays.iter().fold(args, |args, (name, array)| args.with(name, array));
        let outputs = plan_on(kind, engine, &call.reduction, &args)?.run(&args)?;
        assert_eq!(outputs.len(), call.expected.len(), "{}, {}", case["id"], call.name);
        for (number, (output, expected)) in outputs.iter().zip(call.expected).enumerate() {
            let found = mismatch(output, &from_json(expected));
            failures.extend(found.map(|found| format!("{}, output {number}: {found}", call.name)));
        }
    }
    Ok(failures)
}

/// Runs the cases, and only then fails, with all that went wrong. A compiled engine gets one in `every`.
fn check<T: Float>(cases: &[Value], engines: &[(EngineKind, Engine)], every: usize) {
    let mut failures = Vec::new();
    for (number, case) in cases.iter().enumerate() {
        // Compiling takes most of the suite's time, so the two compilers get every case only in a full run.
        let has_turn =
            |kind| kind == EngineKind::Interpreter || is_full() || number % every == kind as usize % every;
        for (kind, engine) in engines.iter().filter(|(kind, _)| has_turn(*kind)) {
            let found = failures_of::<T>(case, *kind, engine).unwrap_or_else(|error| vec![error.to_string()]);
            failures.extend(found.iter().map(|found| format!("{} on {kind}: {found}", case["id"])));
        }
    }
    assert!(failures.is_empty(), "{} failures in {}:\n{}", failures.len(), T::DTYPE, failures.join("\n"));
}

fn check_file(file: &str) {
    check::<f64>(&cases_of(file), engines(), 16);
}

#[test]
fn batches() {
    check_file("batches");
}

#[test]
fn gradients() {
    check_file("gradients");
}

#[test]
fn kernels() {
    check_file("kernels");
}

/// The operators are the longest file, so two threads share them.
fn check_half_of_the_operators(first: usize) {
    check::<f64>(&Vec::from_iter(cases_of("operators").into_iter().skip(first).step_by(2)), engines(), 16);
}

#[test]
fn operators_on_odd_lines() {
    check_half_of_the_operators(0);
}

#[test]
fn operators_on_even_lines() {
    check_half_of_the_operators(1);
}

#[test]
fn reductions() {
    check_file("reductions");
}

#[test]
fn syntax() {
    check_file("syntax");
}

#[test]
fn single_precision() {
    check::<f32>(&sample(0), engines(), 4);
}

/// NVRTC is chosen once in a process, so this starts another. Version 12.1 aborts on a ranking for `sm_90`.
#[test]
fn the_oldest_nvrtc() {
    let Some(oldest) = env::var_os("KEOPSC_TEST_OLD_NVRTC") else {
        return eprintln!("skipped: KEOPSC_TEST_OLD_NVRTC names no NVRTC");
    };
    if env::var_os("KEOPSC_NVRTC").as_ref() != Some(&oldest) {
        let mut test = Command::new(env::current_exe().unwrap());
        let output =
            test.args(["--exact", "corpus::the_oldest_nvrtc"]).env("KEOPSC_NVRTC", oldest).output().unwrap();
        return assert!(output.status.success(), "{output:?}");
    }
    assert_eq!(Nvrtc::find(None).unwrap().version(), (12, 1));
    // The cache's key leaves the compiler out.
    let cache = tempfile::tempdir().unwrap();
    let to_machine_code = Overrides { always_compiles: true, ..Overrides::default() };
    let engine = settings(EngineKind::Cuda).overrides(to_machine_code).cache_dir(cache.path());
    let gpu = [(EngineKind::Cuda, engine.build().unwrap())];
    let ranks = |case: &Value| case["reduction"].to_string().contains("Arg");
    let rankings: Vec<Value> = cases_of("reductions").into_iter().filter(ranks).collect();
    assert!(rankings.len() > 5);
    check::<f32>(&[rankings, sample(30)].concat(), &gpu, 3);
    let (x, products) =
        (random((40, 24), 1).mapv(|value| value as f32), Reduction::new(Reduce::ArgMax, "(x|y)").unwrap());
    let args = Args::new().i("x", &x).j("y", &x);
    assert_eq!(
        gpu[0].1.run_all(&products, &args).unwrap(),
        run_all(EngineKind::Interpreter, &products, &args)
    );
}

#[cfg(target_arch = "x86_64")]
mod lower_levels {
    use keopsc::Target;

    use super::{EngineKind, check, sample};
    use crate::support::settings;

    fn check_level(level: u64) {
        let (target, host) = (format!("x86-64-v{level}"), "host".parse::<Target>().unwrap().to_string());
        if target >= host || host.starts_with(&target) {
            return eprintln!("skipped: {target} is not below this CPU's level, {host}");
        }
        let engines = [EngineKind::Interpreter, EngineKind::Native]
            .map(|kind| (kind, settings(kind).cpu_target(target.parse().unwrap()).build().unwrap()));
        check::<f64>(&sample(level), &engines, 8);
        check::<f32>(&sample(level + 10), &engines, 8);
    }

    #[test]
    fn v1() {
        check_level(1);
    }

    #[test]
    fn v2() {
        check_level(2);
    }

    #[test]
    fn v3() {
        check_level(3);
    }
}
