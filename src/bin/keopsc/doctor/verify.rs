//! `keopsc doctor --verify`: runs the checks on each engine, and prints their errors.

use keopsc::{Args, Device, Engine, EngineKind, Float, Output};

use super::checks::{self, Check};
use super::reference::{Data, Expected};
use crate::failure::{Failure, Result, counted};
use crate::write::destination::print;

/// Enough rows that a GPU's multiprocessor gets two of the tallest bands.
const ROWS_PER_MULTIPROCESSOR: usize = 2048;
/// For f32 and for f64.
const TOLERANCES: [f64; 2] = [1e-5, 1e-12];
const COLUMN: usize = 17;

/// An engine to check.
pub struct Subject {
    pub name: String,
    pub device: Device,
    /// Zero for the CPU.
    pub multiprocessors: usize,
}

/// N and M, none a multiple of a tile: tiny, middling, enough rows for tall bands, and so few that j is split.
fn sizes(subjects: &[Subject]) -> [[usize; 2]; 4] {
    let filling = subjects.iter().map(|subject| subject.multiprocessors * ROWS_PER_MULTIPROCESSOR);
    [[7, 4], [257, 131], [filling.fold(70_000, usize::max) + 1, 13], [5, 70_003]]
}

pub fn execute(subjects: &[Subject]) -> Result<()> {
    let engines: Vec<Engine> =
        subjects.iter().map(|s| Ok(Engine::new(s.device.clone())?)).collect::<Result<_>>()?;
    let sizes = sizes(subjects);
    let listed = sizes.map(|[n, m]| format!("{n} x {m}")).join(", ");
    print(&format!("\nThe largest relative error against dense f64, over the sizes {listed}:\n\n"))?;
    let titles = subjects.iter().flat_map(|subject| ["f32", "f64"].map(|t| format!("{} {t}", subject.name)));
    print_row("", titles)?;

    let checks = checks::all()?;
    let mut faults = Vec::new();
    for check in &checks {
        let mut worst = vec![[0.0_f64; 2]; subjects.len()];
        for [n, m] in sizes {
            let data = Data::new([n, m], check.widths, check.sparse);
            let expected: Vec<Expected> =
                check.formulas.iter().map(|formula| formula.evaluate(&data)).collect();
            for ((subject, engine), worst) in subjects.iter().zip(&engines).zip(&mut worst) {
                let trial = Trial { subject, engine, check, data: &data, expected: &expected };
                for (slot, (dtype, outcome)) in
                    [("f32", trial.error::<f32>()), ("f64", trial.error::<f64>())].into_iter().enumerate()
                {
                    worst[slot] = worst[slot].max(*outcome.as_ref().unwrap_or(&f64::INFINITY));
                    let fault = match outcome {
                        Ok(error) if error <= TOLERANCES[slot] => continue,
                        Ok(error) => format!("the error {error:.1e} exceeds {:.0e}", TOLERANCES[slot]),
                        Err(failure) => failure.to_string(),
                    };
                    faults
                        .push(format!("{} on {} in {dtype}, {n} x {m}: {fault}\n", check.name, subject.name));
                }
            }
        }
        let cell = |(error, tolerance): (&f64, f64)| {
            format!("{}{error:.1e}", if *error > tolerance { "FAILED " } else { "" })
        };
        print_row(check.name, worst.iter().flat_map(|errors| errors.iter().zip(TOLERANCES).map(cell)))?;
    }

    let runs = counted(checks.len() * sizes.len() * subjects.len() * TOLERANCES.len(), "run");
    if faults.is_empty() {
        let [single, double] = TOLERANCES;
        return print(&format!("\nAll {runs} are within {single:.0e} in f32 and {double:.0e} in f64.\n"));
    }
    print(&format!("\n{}", faults.concat()))?;
    Err(Failure::job(format!("{} of {runs} do not match the reference", faults.len()))
        .fix("choose an engine that passed with --device, and report this output to keopsc's maintainers"))
}

fn print_row(title: &str, cells: impl Iterator<Item = String>) -> Result<()> {
    print(&format!("{title:<24}{}\n", cells.map(|cell| format!("{cell:>COLUMN$}")).collect::<String>()))
}

/// One check at one size on one engine.
struct Trial<'a> {
    subject: &'a Subject,
    engine: &'a Engine,
    check: &'a Check,
    data: &'a Data,
    expected: &'a [Expected],
}

impl Trial<'_> {
    fn error<T: Float>(&self) -> Result<f64> {
        let mut references = self.check.formulas.iter().zip(self.expected);
        let (mut latest, mut worst) = (None, 0.0_f64);
        for output in self.outputs::<T>()? {
            if matches!(output, Output::Values(_)) {
                latest = references.next();
            }
            worst = worst.max(match (output, latest) {
                (Output::Values(values), Some((_, expected))) => {
                    expected.error(&values.iter().map(|value| value.to_f64()).collect::<Vec<_>>())
                }
                (Output::Indices(indices), Some((formula, expected)))
                    if indices.len() == expected.values.len() =>
                {
                    expected.error(&formula.picked(self.data, &indices.into_iter().collect::<Vec<_>>()))
                }
                _ => f64::INFINITY,
            });
        }
        Ok(if references.next().is_some() { f64::INFINITY } else { worst })
    }

    fn outputs<T: Float>(&self) -> Result<Vec<Output<T>>> {
        let Data { x, y, b, e, u, l, ranges } = self.data;
        let [x, y, b, e, u] = [x, y, b, e, u].map(|array| array.mapv(T::from_f64));
        let l = [T::from_f64(*l)];
        let mut args = Args::new().i("x", &x).j("y", &y);
        for variable in self.check.variables.chars() {
            args = match variable {
                'b' => args.j("b", &b),
                'l' => args.param("l", &l),
                'e' => args.with("e", &e),
                'u' => args.with("u", &u),
                _ => args,
            };
        }
        if let Some(ranges) = ranges {
            args = args.ranges(ranges);
        }
        let mut plan = self.engine.plan(&self.check.reduction, &args)?;
        if self.subject.device == Device::Cpu && plan.engine() != EngineKind::Native {
            return Err(Failure::job(format!("it fell back to the {} engine", plan.engine())));
        }
        Ok(plan.run(&args)?)
    }
}
