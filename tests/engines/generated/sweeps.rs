//! Sizes on both sides of every threshold of the planner, with few distinct kernels.

use keopsc::diagnostics::Variant;
use keopsc::{Axis, Dtype, EngineKind, Reduce, SumScheme};
use rand::RngExt;
use rand::rngs::StdRng;

use super::check::{Case, Tally};
use super::reference::{Clause, Expr, Job, Role, call};
use crate::support::{KINDS, is_full};

/// Around the lengths of vectors, groups, warps, and tiles of columns and rows.
const EDGES: [usize; 11] = [1, 4, 8, 16, 32, 64, 96, 128, 192, 256, 512];

fn around(edges: &[usize]) -> impl Iterator<Item = usize> {
    edges.iter().flat_map(|edge| edge - 1..=edge + 1)
}

/// Ragged in N, ragged in M, and split over j, with the kernel that a GPU takes for each.
fn sizes() -> Vec<([usize; 2], Variant)> {
    let ragged =
        |edges| around(edges).zip([3, 9, 1, 5].into_iter().cycle()).flat_map(|(a, b)| [[a, b], [b, a]]);
    let split = around(&[1024, 2048]).chain([5003]).map(|m| [2, m]);
    let both = [[0, 0], [65, 67], [193, 129]].into_iter().chain(is_full().then_some([1023, 1027]));
    let short = ragged(&EDGES).chain(split).chain(both.clone());
    let tall = ragged(&[128, 256, 512]).chain(around(&[4096]).map(|n| [n, 3])).chain([[2, 2049]]).chain(both);
    short.map(|size| (size, Variant::Short)).chain(tall.map(|size| (size, Variant::Tall))).collect()
}

fn clause(reduce: Reduce, formula: &Expr, weight: Option<&Expr>) -> Clause {
    Clause { reduce, over: Axis::J, formula: formula.clone(), weight: weight.cloned() }
}

fn squared_distance(dim: usize) -> Expr {
    call("SqDist", [Expr::variable("x", Role::I, dim), Expr::variable("y", Role::J, dim)])
}

fn gaussian(dim: usize, width: usize) -> Expr {
    let scale = call("Exp", [Expr::variable("l", Role::Parameter, 1)]) * dim;
    call("Exp", [-squared_distance(dim) / scale]) * Expr::variable("b", Role::J, width)
}

fn uniform(_: &str, rng: &mut StdRng) -> f64 {
    rng.random_range(-1.0..1.0)
}

/// Few different values, so that terms tie. The offset `h` is sometimes one of `specials`.
fn lattice(specials: &[f64], share: f64) -> impl FnMut(&str, &mut StdRng) -> f64 {
    move |name, rng| match name {
        "h" if rng.random_bool(share) => specials[rng.random_range(0..specials.len())],
        "b" => rng.random_range(0.5..2.0),
        _ => f64::from(rng.random_range(-4..=4)) / 2.0,
    }
}

/// The interpreter takes both precisions. To save compiles, the other engines take one each, by turns.
fn precisions(turn: usize) -> [(Dtype, Vec<EngineKind>); 2] {
    let kinds = |other| if is_full() { KINDS.to_vec() } else { vec![KINDS[0], KINDS[other]] };
    [(Dtype::F32, kinds(2 - turn % 2)), (Dtype::F64, kinds(1 + turn % 2))]
}

/// Checks the values, and then the gradients by these variables.
fn check(tally: &mut Tally, mut case: Case, by: &[&str], kinds: &[EngineKind]) {
    tally.check("values", &case, kinds);
    if !by.is_empty() {
        case.derive(true, by.iter().map(|&name| name.into()).collect());
        tally.check("gradients", &case, kinds);
    }
}

fn sweep_sizes(
    clauses: &[Clause],
    by: &[&str],
    turn: usize,
    mut entry: impl FnMut(&str, &mut StdRng) -> f64,
) {
    let mut tally = Tally::default();
    for (dtype, kinds) in precisions(turn) {
        // In a quick run, the two precisions share the sizes out.
        let has_turn =
            |number: usize| is_full() || (number + dtype as usize + clauses.len()).is_multiple_of(2);
        for (number, ([n, m], variant)) in sizes().into_iter().enumerate().filter(|own| has_turn(own.0)) {
            let mut case = Case::new(Job::new(clauses.to_vec(), n, m), dtype, number as u64, &mut entry);
            // A tall row tile does not fit in the least memory.
            let squeeze = if number % 13 == 0 && variant == Variant::Short { 100 } else { 1 };
            (case.probes, case.squeeze, case.variant) = (0, squeeze, Some(variant));
            check(&mut tally, case, by, &kinds);
        }
    }
    tally.finish();
}

#[test]
fn sums_of_any_size() {
    sweep_sizes(&[clause(Reduce::Sum, &gaussian(3, 1), None)], &["x", "y", "l"], 0, uniform);
}

#[test]
fn exponential_reductions_of_any_size() {
    let (f, b) = (squared_distance(1) * -4.0, Expr::variable("b", Role::J, 2));
    let clauses = [clause(Reduce::LogSumExp, &f, None), clause(Reduce::SumSoftMaxWeight, &f, Some(&b))];
    sweep_sizes(&clauses, &["x", "b"], 1, uniform);
}

#[test]
fn ordering_reductions_of_any_size() {
    let f = squared_distance(2) + Expr::variable("h", Role::J, 1);
    let clauses = [clause(Reduce::KMinArgKMin(3), &f, None), clause(Reduce::MaxArgMax, &f, None)];
    sweep_sizes(&clauses, &["x", "h"], 0, lattice(&[f64::NAN], 0.1));
}

#[test]
fn unreduced_terms_of_any_size() {
    let f = Expr::variable("x", Role::I, 2) * Expr::variable("w", Role::Pair, 1)
        + (call("I", []) - call("J", []));
    sweep_sizes(&[clause(Reduce::None, &f, None)], &["x", "w"], 1, uniform);
}

/// Each width takes a kernel of its own, so the compiling engines share the widths out.
fn sweep_widths(job: impl Fn(usize) -> Job, by: &[&str]) {
    let mut tally = Tally::default();
    for (number, width) in around(&[16, 32, 64, 128, 256]).chain([1, 2, 5, 513]).enumerate() {
        for (dtype, turn) in [(Dtype::F32, 0), (Dtype::F64, 1)] {
            let compiled = match (width, turn) {
                _ if is_full() => &KINDS[1..],
                (17, 1) => &KINDS[1..2],
                (129, 0) => &KINDS[2..],
                _ => &[],
            };
            let mut case = Case::new(job(width), dtype, number as u64, uniform);
            case.probes = 1;
            check(&mut tally, case, by, &[&KINDS[..1], compiled].concat());
        }
    }
    tally.finish();
}

#[test]
fn inputs_of_any_width() {
    let job = |dim| {
        let nearest = clause(Reduce::KMinArgKMin(2), &squared_distance(dim), None);
        Job::new(vec![clause(Reduce::Sum, &gaussian(dim, 1), None), nearest], 5, 7)
    };
    sweep_widths(job, &["x", "y"]);
}

#[test]
fn outputs_of_any_width() {
    let job = |width| {
        let (f, b) = (gaussian(2, width), Expr::variable("b", Role::J, width));
        let clauses = vec![
            clause(Reduce::Sum, &f, None),
            clause(Reduce::SumSoftMaxWeight, &-squared_distance(2), Some(&b)),
            clause(Reduce::LogSumExp, &f, None),
            clause(Reduce::KMaxArgKMax(2), &f, None),
        ];
        Job::new(clauses, 3, 6)
    };
    sweep_widths(job, &["x", "b"]);
}

const SPECIALS: [f64; 3] = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY];

#[test]
fn any_k_with_ties_and_specials() {
    let mut tally = Tally::default();
    for (turn, (k, dim)) in
        [(1, 2), (2, 1), (10, 3), (100, 1), (1000, 1), (64, 1), (65, 1)].into_iter().enumerate()
    {
        let f = squared_distance(1) + Expr::variable("h", Role::Pair, dim);
        let clauses = [Reduce::KMinArgKMin(k), Reduce::KMaxArgKMax(k)].map(|reduce| clause(reduce, &f, None));
        for (dtype, mut kinds) in precisions(turn) {
            if ![10, 1000].contains(&k) && !is_full() {
                kinds.truncate(1);
            }
            for (number, m) in [0, k - 1, k, k + 1, 2 * k + 3, 2100].into_iter().enumerate() {
                let job = Job::new(clauses.to_vec(), if m < 100 { 35 } else { 2 }, m);
                let mut case =
                    Case::new(job, dtype, number as u64, lattice(&SPECIALS, [0.02, 0.5][number % 2]));
                (case.probes, case.squeeze) = (0, [1, 1, 100][(number + turn) % 3]);
                let by: &[&str] = if k < 1000 || m == k + 1 || is_full() { &["x", "h"] } else { &[] };
                check(&mut tally, case, by, &kinds);
            }
        }
    }
    tally.finish();
}

#[test]
fn every_reduction_with_specials() {
    use Reduce::*;
    let (f, b) = (squared_distance(1) + Expr::variable("h", Role::Pair, 1), Expr::variable("b", Role::J, 2));
    let plain = [Sum, Min, Max, ArgMin, ArgMax, KMin(2), ArgKMax(2), LogSumExp, None];
    let weighted = [LogSumExp, SumSoftMaxWeight, MaxSumShiftExp].map(|reduce| clause(reduce, &f, Some(&b)));
    let clauses = [&plain.map(|reduce| clause(reduce, &f, Option::None))[..], &weighted].concat();
    let mut tally = Tally::default();
    for (turn, scheme) in [SumScheme::Block, SumScheme::Kahan, SumScheme::F64].into_iter().enumerate() {
        for (dtype, mut kinds) in precisions(turn) {
            if scheme != SumScheme::Block && !is_full() {
                kinds.truncate(1);
            }
            let mixes =
                [(&SPECIALS[..], 1.0), (&SPECIALS[1..], 1.0), (&SPECIALS[2..], 1e9), (&[-1e4, 1e4], 2.0)];
            for (number, (specials, count)) in mixes.into_iter().enumerate() {
                for [n, m] in [[40, 1], [40, 3], [9, 70], [3, 2100]] {
                    let job = Job { scheme, ..Job::new(clauses.clone(), n, m) };
                    let entry = lattice(specials, (count / m as f64).min(0.7));
                    check(&mut tally, Case::new(job, dtype, number as u64, entry), &[], &kinds);
                }
            }
        }
    }
    tally.finish();
}

/// A term of minus infinity is how a caller masks a pair, and it must not reach any gradient.
#[test]
fn gradients_of_masked_exponential_reductions() {
    let (f, b) = (Expr::variable("h", Role::J, 1) - squared_distance(2), Expr::variable("b", Role::J, 2));
    let clauses = [Reduce::LogSumExp, Reduce::SumSoftMaxWeight].map(|reduce| clause(reduce, &f, Some(&b)));
    let mut tally = Tally::default();
    for (dtype, kinds) in precisions(0) {
        for m in [12, 70, 600] {
            let case = Case::new(Job::new(clauses.to_vec(), 5, m), dtype, 0, lattice(&SPECIALS[2..], 0.5));
            check(&mut tally, case, &["x", "y", "h", "b"], &kinds);
        }
    }
    tally.finish();
}
