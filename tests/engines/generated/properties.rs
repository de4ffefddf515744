//! Random formulas, reductions, batches, ranges, blocks and budgets.

use std::ops::Range;

use keopsc::{Axis, Dtype, EngineKind, Reduce, SumScheme};
use rand::RngExt;
use rand::seq::SliceRandom;

use super::check::{Case, Tally};
use super::formulas::Generator;
use super::reference::{Clause, Job};
use crate::support;

fn seeds(first: u64, [quick, full]: [u64; 2]) -> Range<u64> {
    let setting = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let first = setting("KEOPSC_TEST_SEED").unwrap_or(first);
    first..first + setting("KEOPSC_TEST_CASES").unwrap_or(if support::is_full() { full } else { quick })
}

fn clause(generator: &mut Generator, over: Axis, depth: usize, needs_values: bool) -> Clause {
    use Reduce::*;
    let k = generator.pick(&[1, 2, 3, 5, 17, 70]);
    let reduce = match generator.below(if needs_values { 10 } else { 11 }) {
        0..=3 => Sum,
        4 => None,
        5 => generator.pick(&[Min, Max, MinArgMin, MaxArgMax]),
        6 => generator.pick(&[KMin(k), KMax(k), KMinArgKMin(k), KMaxArgKMax(k)]),
        7..=9 => generator.pick(&[LogSumExp, LogSumExp, SumSoftMaxWeight, SumSoftMaxWeight, MaxSumShiftExp]),
        _ => generator.pick(&[ArgMin, ArgMax, ArgKMin(k), ArgKMax(k)]),
    };
    let dim = generator.dim();
    let [own, weight_dim] = [(); 2].map(|()| generator.pick(&[1, dim]));
    let formula = generator.formula(own, depth);
    let is_weighted =
        reduce == SumSoftMaxWeight || matches!(reduce, LogSumExp | MaxSumShiftExp) && generator.below(2) == 0;
    let weight = is_weighted.then(|| generator.formula(weight_dim, depth - 1));
    let weight = weight.map(|weight| if reduce == LogSumExp { generator.positive(weight) } else { weight });
    let masked =
        |weight| if generator.below(2) == 0 { generator.condition(weight_dim, 1) * weight } else { weight };
    Clause { reduce, over, formula, weight: weight.map(masked) }
}

/// Cuts `0..len` into pieces, some of them empty.
fn pieces(generator: &mut Generator, len: usize, count: usize) -> Vec<Range<usize>> {
    let mut cuts: Vec<_> = (1..count).map(|_| generator.below(len + 1)).chain([0, len]).collect();
    cuts.sort_unstable();
    cuts.windows(2).map(|cut| cut[0]..cut[1]).collect()
}

/// Ranges, blocks, both or neither.
fn restrict(generator: &mut Generator, job: &mut Job) {
    let count = 1 + generator.below(5);
    if generator.rng.random_bool(0.3) {
        let mut ranges = Vec::new();
        let by_rows = generator.rng.random_bool(0.5);
        let (outer, inner) = if by_rows { (job.n, job.m) } else { (job.m, job.n) };
        for a in pieces(generator, outer, count) {
            for b in pieces(generator, inner, 4).into_iter().filter(|_| generator.rng.random_bool(0.6)) {
                ranges.push(if by_rows {
                    [a.start, a.end, b.start, b.end]
                } else {
                    [b.start, b.end, a.start, a.end]
                });
            }
        }
        ranges.shuffle(&mut generator.rng);
        job.ranges = Some(ranges);
    }
    if generator.rng.random_bool(0.2) {
        let sides = pieces(generator, job.n, count).into_iter().zip(pieces(generator, job.m, count));
        job.blocks = Some(sides.map(|(rows, columns)| [rows.len(), columns.len()]).collect());
    }
}

/// Makes the first points of each y those of the x of its dimension. Says whether there was any such pair.
fn make_points_coincide(case: &mut Case) -> bool {
    let rows = case.arrays.clone();
    let mut has_changed = false;
    for (name, y) in &mut case.arrays {
        if let Some(x) = name.strip_prefix('y').and_then(|dim| rows.get(&format!("x{dim}"))) {
            y.iter_mut().zip(x).for_each(|(y, x)| *y = *x);
            has_changed = true;
        }
    }
    has_changed
}

fn random_case(seed: u64, order: usize) -> Case {
    let generator = &mut Generator::new(seed);
    let (usual, count) = (generator.pick(&[Axis::J, Axis::J, Axis::I]), generator.pick(&[1, 1, 1, 1, 2, 3]));
    let depth = (generator.pick(&[2, 3, 3, 4]) - usize::from(order > 1 || count > 1)).max(1);
    let clauses = (0..count).map(|number| {
        let over = generator.pick(&[usual, usual, usual, Axis::I, Axis::J]);
        clause(generator, over, depth, order > 0 && number == 0)
    });
    let mut job = Job::new(clauses.collect(), 0, 0);

    let formulas = job.clauses.iter().flat_map(|clause| clause.weight.iter().chain([&clause.formula]));
    let work: usize = formulas.map(|formula| 20 + job.measure(formula).1).sum();
    let batches: [&[usize]; 8] = [&[], &[], &[], &[], &[1], &[3], &[2, 2], &[2, 1, 3]];
    job.batch = generator.pick(&batches).to_vec();
    let pairs = [400_000, 30_000, 10_000, 4_000][order] / work / job.batch.iter().product::<usize>();
    [job.n, job.m] = [(); 2].map(|()| generator.pick(&[5, 40, 300])).map(|most| 1 + generator.below(most));
    while job.n * job.m > pairs.max(6) {
        let side = if generator.rng.random_ratio(job.n as u32, (job.n + job.m) as u32) {
            &mut job.n
        } else {
            &mut job.m
        };
        *side = (*side * 2 / 3).max(1);
    }
    match generator.below(60) {
        0 => job.n = 0,
        1 => job.m = 0,
        _ => {}
    }
    restrict(generator, &mut job);
    job.scheme = generator.pick(&[SumScheme::Block, SumScheme::Block, SumScheme::Kahan, SumScheme::F64]);

    // On a lattice, terms tie and arguments land on kinks.
    let (on_lattice, dtype) = (generator.rng.random_bool(0.3), generator.pick(&[Dtype::F32, Dtype::F64]));
    let holds_shift = job.clauses.iter().any(|clause| clause.reduce == Reduce::MaxSumShiftExp);
    let mut case = Case::new(job, dtype, seed, |_, rng| match on_lattice {
        true => f64::from(rng.random_range(-3..=3)) / 2.0,
        false => rng.random_range(-1.5..1.5),
    });
    for (_, ramp) in case.arrays.iter_mut().filter(|(name, _)| name.starts_with("ramp")) {
        ramp.rows_mut()
            .into_iter()
            .for_each(|row| row.into_iter().zip(0..).for_each(|(knot, k)| *knot = f64::from(k)));
    }
    let coincide = generator.rng.random_bool(0.3) && make_points_coincide(&mut case);
    case.is_generic = !on_lattice && !holds_shift && !coincide;
    case.squeeze = generator.pick(&[1, 1, 3, 100]);
    for _ in 0..order {
        let mut names: Vec<_> =
            case.arrays.keys().filter(|name| !["rows", "columns"].contains(&&name[..])).cloned().collect();
        names.shuffle(&mut generator.rng);
        names.truncate(1 + generator.below(4));
        case.derive(
            generator.rng.random_bool(0.65),
            if names.is_empty() { vec!["rows".into()] } else { names },
        );
    }
    case
}

fn check(seeds: Range<u64>, orders: &[usize], kind: EngineKind) {
    let mut tally = Tally::default();
    for seed in seeds {
        let order = orders[seed as usize % orders.len()];
        tally.check(&format!("seed {seed}"), &random_case(seed, order), &[kind]);
    }
    tally.finish();
}

const ORDERS: [usize; 8] = [1, 2, 1, 1, 2, 1, 2, 3];

#[test]
fn random_values_on_the_interpreter() {
    check(seeds(0, [500, 4000]), &[0], EngineKind::Interpreter);
}

#[test]
fn random_values_on_native() {
    check(seeds(300_000, [16, 240]), &[0], EngineKind::Native);
}

#[test]
fn random_values_on_cuda() {
    check(seeds(20_050, [12, 192]), &[0], EngineKind::Cuda);
}

#[test]
fn random_derivatives_on_the_interpreter() {
    check(seeds(30_000, [200, 1600]), &ORDERS, EngineKind::Interpreter);
}

#[test]
fn random_derivatives_on_native() {
    check(seeds(40_000, [8, 64]), &ORDERS, EngineKind::Native);
}

#[test]
fn random_derivatives_on_cuda() {
    check(seeds(50_000, [8, 64]), &ORDERS, EngineKind::Cuda);
}
