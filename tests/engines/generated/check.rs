//! Runs a job on the engines, and compares what they give with the reference.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};

use keopsc::diagnostics::Variant;
use keopsc::ndarray::ArrayD;
use keopsc::{Args, Dtype, EngineKind, Float, Output, Reduction};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::reference::{
    Arrays, Ball, Job, Number, Role, Step, numbers, set_precision, with_rounded_distances,
};
use super::shrink::smaller_cases;
use crate::support;

/// The step of finite differences.
const STEP: f64 = 1.0 / (1 << 20) as f64;

#[derive(Clone)]
pub struct Case {
    pub job: Job,
    pub steps: Vec<Step>,
    /// Numbers that the working precision holds exactly.
    pub arrays: Arrays<f64>,
    pub dtype: Dtype,
    /// Asks for a budget this many times smaller than the memory that the job takes without one.
    pub squeeze: usize,
    /// The kernel that a GPU must run, whatever its size.
    pub variant: Option<Variant>,
    /// Whether the inputs are clear of kinks, so that finite differences apply.
    pub is_generic: bool,
    /// How many entries of each derivative are checked one by one. A weighted sum checks them all together.
    pub probes: usize,
    seed: u64,
}

/// The outcome of many cases.
#[derive(Default)]
pub struct Tally {
    failures: Vec<String>,
    compared: usize,
    /// Comparisons in which the reference pins the result to a thousandth.
    sharp: usize,
    /// Cases that pass only with their wide distances taken as rounded.
    excused: usize,
    cases: usize,
}

impl Tally {
    pub fn check(&mut self, label: &str, case: &Case, kinds: &[EngineKind]) {
        let Err(mut problem) = self.attempt(case, kinds) else { return };
        let mut case = case.clone();
        // A case is cut down only where that takes no compiles, and only while it fails in the same way.
        while problem.starts_with("interpreter,") && self.failures.len() < 5 {
            let is_alike = |other: &str| {
                other.starts_with("interpreter,") && other.contains("got NaN") == problem.contains("got NaN")
            };
            let fails = |smaller: Case| {
                let other = Self::default().attempt(&smaller, &kinds[..1]).err()?;
                is_alike(&other).then_some((smaller, other))
            };
            let Some(smaller) = smaller_cases(&case).into_iter().find_map(fails) else { break };
            (case, problem) = smaller;
        }
        self.failures.push(format!("{label}: {problem}\n{}", case.describe()));
    }

    fn attempt(&mut self, case: &Case, kinds: &[EngineKind]) -> Result<(), String> {
        set_precision(case.dtype);
        let mut is_excused = false;
        let outcome = catch_unwind(AssertUnwindSafe(|| match case.steps.is_empty() {
            true => case.check_values(kinds, self, &mut is_excused),
            false => case.check_derivatives(kinds, self, &mut is_excused),
        }));
        (self.cases, self.excused) = (self.cases + 1, self.excused + usize::from(is_excused));
        outcome.unwrap_or(Err("a panic".into()))
    }

    fn count(&mut self, balls: impl Iterator<Item = Ball>) {
        let is_sharp = |ball: Ball| ball.is_known() && ball.tolerance() <= 1e-3 * ball.value.abs().max(1.0);
        let (all, sharp) =
            balls.fold((0, 0), |(all, sharp), ball| (all + 1, sharp + usize::from(is_sharp(ball))));
        // Each output counts once, whatever its size.
        self.compared += usize::from(all > 0) * 100;
        self.sharp += (100 * sharp).checked_div(all).unwrap_or(0);
    }

    /// Also fails if the reference leaves so much undecided that a test of 20 outputs or more shows little.
    pub fn finish(self) {
        assert!(
            self.failures.is_empty(),
            "{} failures:\n\n{}",
            self.failures.len(),
            self.failures.join("\n\n")
        );
        let share = self.sharp as f64 / self.compared as f64;
        println!(
            "{} outputs, {:.0}% decided, {} cases excused",
            self.compared / 100,
            100.0 * share,
            self.excused
        );
        assert!(
            self.excused <= self.cases.div_ceil(50),
            "{} of {} cases are excused",
            self.excused,
            self.cases
        );
        assert!(share > 0.7 || self.compared < 2000, "the reference decides only {share} of the results");
    }
}

pub fn round_to(dtype: Dtype, value: f64) -> f64 {
    if dtype == Dtype::F32 { f64::from(value as f32) } else { value }
}

/// Runs on an engine of exactly this kind. Indices come back as numbers.
pub fn run<T: Float>(
    kind: EngineKind,
    reduction: &Reduction,
    args: &Args<'_, T>,
    (squeeze, variant): (usize, Option<Variant>),
) -> keopsc::Result<Vec<ArrayD<f64>>> {
    let (variant, settings) =
        (variant.filter(|_| kind == EngineKind::Cuda), support::settings_with(kind, variant));
    let mut plan = variant.map_or_else(|| support::engine(kind), support::gpu_with).plan(reduction, args)?;
    let (mut budget, free) = ((plan.memory() / squeeze).max(1), plan.memory());
    while budget < free {
        match settings.clone().memory(budget).build()?.plan(reduction, args) {
            Ok(tight) => {
                assert!(tight.memory() <= budget);
                plan = tight;
                break;
            }
            Err(error) if error.to_string().contains("too small") => budget += budget / 2 + 1024,
            Err(error) => return Err(error),
        }
    }
    assert_eq!(plan.engine(), kind);
    let to_numbers = |output| match output {
        Output::Values(values) => values.mapv(T::to_f64),
        indices => indices.into_indices().unwrap().mapv(|index| index as f64),
    };
    let outputs = plan.run(args)?.into_iter().map(to_numbers).collect();
    assert!(plan.report().peak_bytes() <= plan.memory());
    if let Some(variant) = variant {
        let kernels = plan.pair_kernels();
        let has_variant =
            |pass| kernels.iter().any(|kernel| (kernel.kernel, kernel.variant) == (pass, variant));
        let mut launched =
            kernels.iter().filter(|kernel| kernel.launches > 0 && has_variant(kernel.kernel)).peekable();
        // Kernels with arrays of pairs have only short row tiles.
        let has_choice = kernels.iter().any(|kernel| kernel.variant == variant);
        assert!(
            launched.peek().is_some() || !has_choice || plan.report().pairs_evaluated() == 0,
            "{kernels:?}"
        );
        assert!(launched.all(|kernel| kernel.variant == variant), "{kernels:?}");
    }
    Ok(outputs)
}

impl Case {
    /// `entry` draws an entry of the variable of that name.
    pub fn new(job: Job, dtype: Dtype, seed: u64, mut entry: impl FnMut(&str, &mut StdRng) -> f64) -> Self {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut arrays = Arrays::new();
        for variable in &job.variables {
            let mut batch = job.batch.clone();
            if variable.name != "rows" {
                batch.drain(..rng.random_range(0..=2 * batch.len()).saturating_sub(batch.len()));
                batch.iter_mut().filter(|_| rng.random_bool(0.3)).for_each(|extent| *extent = 1);
            }
            let draw = || round_to(dtype, entry(&variable.name, &mut rng));
            arrays.insert(
                variable.name.clone(),
                ArrayD::from_shape_simple_fn([batch, job.shape(variable)].concat(), draw),
            );
        }
        Self {
            job,
            steps: Vec::new(),
            arrays,
            dtype,
            squeeze: 1,
            variant: None,
            is_generic: false,
            probes: 2,
            seed,
        }
    }

    fn random(&self, shape: &[usize], rng: &mut StdRng) -> ArrayD<f64> {
        ArrayD::from_shape_simple_fn(shape, || round_to(self.dtype, rng.random_range(-1.0..1.0)))
    }

    fn reference_arrays(&self) -> Arrays<Number> {
        self.arrays.iter().map(|(name, array)| (name.clone(), numbers(array))).collect()
    }

    /// The shapes of the outputs of values.
    fn shapes(&self) -> Vec<Vec<usize>> {
        match self.steps.iter().rfind(|step| step.is_gradient) {
            Some(step) => step.by.iter().map(|name| self.arrays[name].shape().to_vec()).collect(),
            None => {
                let outputs = self.job.outputs(&self.reference_arrays(), 0);
                outputs
                    .iter()
                    .filter(|output| !output.is_indices)
                    .map(|output| output.array.shape().to_vec())
                    .collect()
            }
        }
    }

    /// Differentiates the outputs, with random seeds.
    pub fn derive(&mut self, is_gradient: bool, by: Vec<String>) {
        let shapes = match is_gradient {
            true => self.shapes(),
            false => by.iter().map(|name| self.arrays[name].shape().to_vec()).collect(),
        };
        let seeds: Vec<_> = (0..shapes.len()).map(|k| format!("seed{}_{k}", self.steps.len())).collect();
        self.seed += 1 << 32;
        let rng = &mut StdRng::seed_from_u64(self.seed);
        for (name, shape) in seeds.iter().zip(shapes) {
            self.arrays.insert(name.clone(), self.random(&shape, rng));
        }
        self.steps.push(Step { is_gradient, by, seeds });
    }

    fn texts(&self) -> impl Iterator<Item = (String, Option<String>)> {
        self.job.clauses.iter().map(|clause| {
            let defined = &mut BTreeSet::new();
            (clause.formula.text(defined), clause.weight.as_ref().map(|weight| weight.text(defined)))
        })
    }

    fn describe(&self) -> String {
        let Self { job: Job { clauses, scheme, ranges, blocks, .. }, steps, dtype, squeeze, .. } = self;
        let clauses = clauses.iter().zip(self.texts()).map(|(clause, (formula, weight))| {
            format!("  {:?} over {:?} of {formula}, weight {weight:?}\n", clause.reduce, clause.over)
        });
        let shapes: String =
            self.arrays.iter().map(|(name, array)| format!(" {name}{:?}", array.shape())).collect();
        let settings =
            format!("{dtype:?}, {scheme:?}, ranges {ranges:?}, blocks {blocks:?}, memory / {squeeze}");
        format!("{}  {settings}, derivatives {steps:?}\n {shapes}", String::from_iter(clauses))
    }

    fn reduction(&self, steps: &[Step]) -> keopsc::Result<Reduction> {
        let mut parts = self.job.clauses.iter().zip(self.texts()).map(|(clause, (formula, weight))| {
            let part = match weight {
                Some(weight) => Reduction::weighted(clause.reduce, &formula, &weight),
                None => Reduction::new(clause.reduce, &formula),
            };
            part.map(|part| part.over(clause.over))
        });
        let first = parts.next().unwrap()?;
        let joined = parts.try_fold(first, |joined, part| joined.and(part?))?.sum_scheme(self.job.scheme);
        steps.iter().try_fold(joined, |reduction, step| match step.is_gradient {
            true => reduction.gradient_of_all(&step.by, &step.seeds),
            false => reduction.directional(step.by.iter().zip(&step.seeds)),
        })
    }

    fn run_as<T: Float>(&self, kind: EngineKind) -> keopsc::Result<Vec<ArrayD<f64>>> {
        let arrays: Arrays<T> =
            self.arrays.iter().map(|(name, array)| (name.clone(), array.mapv(T::from_f64))).collect();
        // A batch of parameters can have the shape of a matrix.
        let mut args = Args::new().settled(true);
        for (name, array) in &arrays {
            args = match self
                .job
                .variables
                .iter()
                .find(|variable| variable.name == *name)
                .map(|variable| variable.role)
            {
                Some(Role::I) => args.i(name, array),
                Some(Role::J) => args.j(name, array),
                Some(Role::Pair) => args.ij(name, array),
                Some(Role::Parameter) => args.param(name, array),
                None => args.with(name, array),
            };
        }
        args = self.job.ranges.iter().fold(args, |args, ranges| args.ranges(ranges));
        args = self.job.blocks.iter().fold(args, |args, blocks| args.blocks(blocks));
        run(kind, &self.reduction(&self.steps)?, &args, (self.squeeze, self.variant))
    }

    fn run(&self, kind: EngineKind, shapes: &[Vec<usize>]) -> Result<Vec<ArrayD<f64>>, String> {
        let outputs =
            if self.dtype == Dtype::F32 { self.run_as::<f32>(kind) } else { self.run_as::<f64>(kind) };
        let outputs = outputs.map_err(|error| format!("{kind} fails: {error}"))?;
        let got: Vec<_> = outputs.iter().map(|output| output.shape().to_vec()).collect();
        if got == shapes { Ok(outputs) } else { Err(format!("{kind} gives shapes {got:?}, not {shapes:?}")) }
    }

    fn check_values(
        &self,
        kinds: &[EngineKind],
        tally: &mut Tally,
        is_excused: &mut bool,
    ) -> Result<(), String> {
        let evaluate = || self.job.outputs(&self.reference_arrays(), 0);
        let (expected, rounded) = (evaluate(), LazyCell::new(|| with_rounded_distances(evaluate)));
        let shapes: Vec<_> = expected.iter().map(|output| output.array.shape().to_vec()).collect();
        expected.iter().for_each(|output| tally.count(output.array.iter().map(Number::ball)));
        for &kind in kinds {
            for (number, (got, expected)) in self.run(kind, &shapes)?.iter().zip(&expected).enumerate() {
                for (entry, (&got, expected)) in got.iter().zip(&expected.array).enumerate() {
                    let rounded = || rounded[number].array.as_slice().unwrap()[entry].ball();
                    *is_excused |= compare(got, expected.ball(), rounded, || {
                        format!("{kind}, output {number}, entry {entry}")
                    })?;
                }
            }
        }
        Ok(())
    }

    /// A probe weighs the outputs. For a gradient, the one with random weights u checks ⟨Jᵀe, u⟩ = ⟨e, Ju⟩.
    fn check_derivatives(
        &self,
        kinds: &[EngineKind],
        tally: &mut Tally,
        is_excused: &mut bool,
    ) -> Result<(), String> {
        let (shapes, arrays) = (self.shapes(), self.reference_arrays());
        let results = kinds.iter().map(|&kind| self.run(kind, &shapes)).collect::<Result<Vec<_>, _>>()?;
        let rng = &mut StdRng::seed_from_u64(!self.seed);
        let zeros: Vec<_> = shapes.iter().map(|shape| ArrayD::<f64>::zeros(&shape[..])).collect();
        for (number, shape) in shapes.iter().enumerate().filter(|(_, shape)| !shape.contains(&0)) {
            for probe in 0..=self.probes {
                let (mut weights, len) = (zeros.clone(), zeros[number].len());
                let entry = (probe > 0).then(|| if probe == 2 { len - 1 } else { rng.random_range(0..len) });
                match entry {
                    Some(entry) => weights[number].as_slice_mut().unwrap()[entry] = 1.0,
                    None => weights[number] = self.random(shape, rng),
                }
                let weights: Vec<_> = weights.iter().map(numbers).collect();
                let evaluate = || self.job.weighed(&self.steps, &arrays, &weights, 0).ball();
                let expected = evaluate();
                tally.count([expected].into_iter());
                if !expected.value.is_finite() {
                    continue;
                }
                let difference = (self.is_generic && probe == 0).then(|| self.difference(&arrays, &weights));
                for (kind, outputs) in kinds.iter().zip(&results) {
                    let terms = outputs[number]
                        .iter()
                        .zip(&weights[number])
                        .filter(|(_, weight)| weight.value() != 0.0);
                    let got =
                        Number::sum(&Vec::from_iter(terms.map(|(&got, weight)| weight * Number::exact(got))))
                            .value();
                    let place = || format!("{kind}, derivative {number}, entry {entry:?}");
                    *is_excused |= compare(got, expected, || with_rounded_distances(evaluate), place)?;
                    if let Some((slope, _)) =
                        difference.filter(|(slope, doubt)| (got - slope).abs() > doubt + expected.tolerance())
                    {
                        return Err(format!(
                            "{}: got {got:e}, and finite differences give {slope:e}",
                            place()
                        ));
                    }
                }
            }
        }
        Ok(())
    }

    /// The last derivative by a central difference, and its doubt: the gap between the two one-sided differences,
    /// which covers curvature and any kink nearby, and the rounding.
    fn difference(&self, arrays: &Arrays<Number>, weights: &[ArrayD<Number>]) -> (f64, f64) {
        let (last, earlier) = self.steps.split_last().unwrap();
        set_precision(Dtype::F64);
        let [before, here, after] = [-STEP, 0.0, STEP].map(|step| {
            let (moved, weights) = last.perturb(arrays, weights, |value, slope| value + slope * step);
            self.job.weighed(earlier, &moved, &weights, 0).ball()
        });
        set_precision(self.dtype);
        let gap = (after.value - 2.0 * here.value + before.value).abs();
        ((after.value - before.value) / (2.0 * STEP), (gap + before.tolerance() + after.tolerance()) / STEP)
    }
}

/// Says whether it took `rounded`. That is unknown where a tie or a jump is within its reach, and there only `expected` counts.
fn compare(
    got: f64,
    expected: Ball,
    rounded: impl FnOnce() -> Ball,
    place: impl Fn() -> String,
) -> Result<bool, String> {
    if expected.admits(got) {
        return Ok(false);
    }
    let rounded = rounded();
    if rounded.is_known() && rounded.admits(got) {
        return Ok(true);
    }
    Err(format!("{}: got {got:e}, expected {:e} ± {:.1e}", place(), expected.value, expected.tolerance()))
}
