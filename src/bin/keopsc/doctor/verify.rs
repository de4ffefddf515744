//! `keopsc doctor --verify`: runs each check at each size on each engine.

use keopsc::{EngineKind, Float, Output};
use rayon::prelude::*;

use super::checks::{self, Check, Mode};
use super::data::{Data, Pairs};
use super::reference::{Expected, Over, Reference};
use super::solvers::{self, Solver};
use super::subject::Subject;
use super::table::Table;
use super::trial::Trial;
use crate::failure::{Result, bad_input};
use crate::options::DoctorOptions;

/// For f32 and for f64.
const TOLERANCES: [f64; 2] = [1e-5, 1e-12];
/// The tallest row tile and a ragged one, by two splits of two full tiles and a ragged one.
const LEAST_SIZE: [usize; 2] = [521, 1061];
/// The entries of a matrix that a check holds: a few of the GPU's staging buffers.
const MOST_PAIRS: usize = 25_000_000;

pub fn execute(subjects: &[Subject], options: &DoctorOptions) -> Result<()> {
    let (checks, solvers) = chosen(&options.check)?;
    let size = options.size.map_or(LEAST_SIZE, |[n, m]| [n.max(LEAST_SIZE[0]), m.max(LEAST_SIZE[1])]);
    let mut table = Table::start(subjects)?;
    compile(subjects, &checks);
    for check in &checks {
        let (large, small) = (large_size(check, size), small_sizes(check));
        for size in small.into_iter().chain([large]) {
            let data = Data::new(size, check.layout);
            let reference = Reference::new(&data, &check.forward);
            let expected = check.formulas.iter().map(|&formula| reference.evaluate(formula)).collect();
            let case = Case { check, data: &data, reference, expected, is_large: size == large };
            for (number, subject) in subjects.iter().enumerate() {
                if !check.on_device || subject.kind == EngineKind::Cuda {
                    case.run::<f32>(number, subject, &mut table);
                    case.run::<f64>(number, subject, &mut table);
                }
            }
        }
        table.end_row(&check.name)?;
    }
    for solver in solvers {
        for (number, subject) in subjects.iter().enumerate() {
            solve::<f32>(solver, size, (number, subject), &mut table);
            solve::<f64>(solver, size, (number, subject), &mut table);
        }
        table.end_row(solver.name())?;
    }
    table.finish()
}

/// Those whose names have one of these texts, or all.
fn chosen(texts: &[String]) -> Result<(Vec<Check>, Vec<Solver>)> {
    let mut checks = checks::all()?;
    let matches = |name: &str, text: &String| name.to_lowercase().contains(&text.to_lowercase());
    let names = || checks.iter().map(|check| check.name.as_str()).chain(Solver::ALL.map(Solver::name));
    if let Some(text) = texts.iter().find(|text| !names().any(|name| matches(name, text))) {
        return Err(bad_input!("--check: no check has `{text}` in its name")
            .fix(format!("the checks are: {}", names().collect::<Vec<_>>().join("; "))));
    }
    let is_chosen = |name: &str| texts.is_empty() || texts.iter().any(|text| matches(name, text));
    checks.retain(|check| is_chosen(&check.name));
    Ok((checks, Solver::ALL.into_iter().filter(|solver| is_chosen(solver.name())).collect()))
}

/// Compiles for the GPUs on every core. The runs then go one at a time, so that a fault names its cause.
fn compile(subjects: &[Subject], checks: &[Check]) {
    for subject in subjects.iter().filter(|subject| subject.kind == EngineKind::Cuda) {
        checks.par_iter().with_max_len(1).for_each(|check| {
            let trial =
                Trial { subject, setup: &subject.setups[0], check, data: &Data::new([7, 4], check.layout) };
            rayon::join(|| trial.compile::<f32>(), || trial.compile::<f64>());
        });
    }
}

/// N and M, none a multiple of a tile: tiny, middling, many rows, and so few that j is split.
fn small_sizes(check: &Check) -> Vec<[usize; 2]> {
    let long = if check.layout.points.max(check.layout.signal) > 20 { 7_000 } else { 70_000 };
    match check.mode {
        Mode::Budget | Mode::Pruned => Vec::new(),
        Mode::Plain => vec![[7, 4], [257, 131], [long + 1, 13], [5, long + 3]],
    }
}

/// The size at which every kernel of the check reaches its main loop.
fn large_size(check: &Check, [n, m]: [usize; 2]) -> [usize; 2] {
    let least = LEAST_SIZE[1];
    // A matrix is written along whichever axis suits its layout.
    let turns = check.holds_pairs() || check.formulas.iter().any(|formula| formula.over() != Over::J);
    let n = if check.holds_pairs() { n.min(MOST_PAIRS / m) } else { n };
    let n = if turns { n.max(least) } else { n };
    match (check.mode, check.layout.pairs) {
        (Mode::Budget, _) => [n.max(4 * least), m.max(4 * least)],
        (_, Pairs::Ranges) => [n, m.max(2 * least)],
        _ => [n, m],
    }
}

fn solve<T: Float>(
    solver: Solver,
    size: [usize; 2],
    (number, subject): (usize, &Subject),
    table: &mut Table,
) {
    let outcome = solver.error::<T>(subject.engine(), size);
    let error = outcome.and_then(|(error, used)| subject.did_the_work(used).map(|()| error));
    let size = format!("{} x {}", size[0], size[1]);
    table.add((solver.name(), &size), (number, T::DTYPE), solvers::TOLERANCES, error);
}

/// One check at one size.
struct Case<'a> {
    check: &'a Check,
    data: &'a Data,
    reference: Reference<'a>,
    /// For each output of values.
    expected: Vec<Expected>,
    is_large: bool,
}

impl Case<'_> {
    fn run<T: Float>(&self, number: usize, subject: &Subject, table: &mut Table) {
        let [n, m] = self.data.size;
        // The reference has only some rows, so all the others must at least agree among the variants.
        let mut first = None;
        for setup in subject.setups.iter().filter(|setup| self.is_large || setup.variant.is_none()) {
            let trial = Trial { subject, setup, check: self.check, data: self.data };
            let Some(outcome) = trial.run::<T>().transpose() else { continue };
            let error = outcome.map(|outcome| {
                table.kernels[number].extend(outcome.kernels);
                let Some(results) = self.results(outcome.outputs) else { return f64::INFINITY };
                let first = first.get_or_insert_with(|| results.clone());
                let errors = results.iter().zip(first).map(|((formula, values), (_, first))| {
                    let expected = &self.expected[*formula];
                    expected.error(values).max(expected.gap(values, first) / 2.0)
                });
                errors.fold(0.0, f64::max)
            });
            let variant = setup.variant.map_or(String::new(), |variant| format!(", {}", variant.name()));
            let size = format!("{n} x {m}{variant}");
            table.add((&self.check.name, &size), (number, T::DTYPE), TOLERANCES, error);
        }
    }

    /// Each output as values, with the number of its formula. Gives nothing if the outputs are not the check's.
    fn results<T: Float>(&self, outputs: Vec<Output<T>>) -> Option<Vec<(usize, Vec<f64>)>> {
        let (mut results, mut seen) = (Vec::new(), 0_usize);
        for output in outputs {
            seen += usize::from(matches!(output, Output::Values(_)));
            let formula = *self.check.formulas.get(seen.checked_sub(1)?)?;
            let values = match output {
                Output::Values(values) => values.into_iter().map(T::to_f64).collect(),
                indices => self.reference.picked(formula, indices.into_indices()?.as_slice()?),
            };
            results.push((seen - 1, values));
        }
        (seen == self.check.formulas.len()).then_some(results)
    }
}
