//! Jobs that between them use every kind of pass, on seeded arrays.

use std::fmt::Debug;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use keopsc::ndarray::{ArrayD, IxDyn, ShapeBuilder};
use keopsc::{Args, Destination, Device, Engine, EngineBuilder, Output, Plan, Reduce, Reduction, Result};
use miette::Diagnostic;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::books::{LIVE, heap_peak};
use crate::driver::{counter, reset_peaks, set_memory, stand_in, take_memory};

pub const KINDS: usize = 9;
pub const SUM: usize = 0;
pub const NEIGHBOURS: usize = 2;
pub const LOG_SUM_GRADIENT: usize = 5;
pub const PAIR_GRADIENT: usize = 7;
const WIDE: usize = 8;

fn reductions() -> &'static [Reduction; KINDS] {
    static ALL: OnceLock<[Reduction; KINDS]> = OnceLock::new();
    let make = || -> Result<_> {
        let log_sum = Reduction::new(Reduce::LogSumExp, "-p*SqDist(x,y)")?;
        Ok([
            Reduction::sum("Exp(-p*SqDist(x,y))*b")?,
            Reduction::weighted(Reduce::SumSoftMaxWeight, "p*(x|y)", "b")?,
            Reduction::new(Reduce::KMinArgKMin(3), "SqDist(x,y)")?,
            Reduction::new(Reduce::None, "(x|y)*w")?,
            Reduction::sum("w*b")?.over(keopsc::Axis::I),
            log_sum.gradient(["x", "y", "p"], "e")?,
            Reduction::new(Reduce::Min, "SqDist(x,y)")?.gradient(["x", "y"], "e")?,
            Reduction::sum("Sum(w*b)*p")?.gradient(["w", "b"], "e")?,
            Reduction::sum("Exp(-SqDist(x,y)/20)*b")?,
        ])
    };
    ALL.get_or_init(|| make().unwrap())
}

#[derive(Debug)]
pub struct Job {
    pub kind: usize,
    arrays: [ArrayD<f64>; 5],
    ranges: Option<Vec<[usize; 4]>>,
}

impl Job {
    /// Entries are multiples of a quarter, so distances tie. The seed also chooses each array's memory order, and
    /// which are broadcast over the batch.
    pub fn new(kind: usize, batch: &[usize], [n, m]: [usize; 2], seed: u64) -> Self {
        let mut rng = StdRng::seed_from_u64(seed);
        let dim = if kind == WIDE { 40 } else { 2 };
        let pairs = if [3, 4, 7].contains(&kind) { [n, m, 2] } else { [n, m, 0] };
        let arrays = [&[n, dim][..], &[m, dim], &[m, 2], &pairs, &[1]].map(|own| {
            let leading = batch.iter().map(|&len| if rng.random_ratio(1, 4) { 1 } else { len });
            let shape: Vec<usize> = leading.chain(own.iter().copied()).collect();
            let shape = IxDyn(&shape).set_f(rng.random());
            ArrayD::from_shape_simple_fn(shape, || f64::from(rng.random_range(-4..=4)) / 4.0)
        });
        Self { kind, arrays, ranges: None }
    }

    pub fn random(rng: &mut StdRng) -> Self {
        let batch: &[usize] = [&[][..], &[], &[], &[2], &[3, 2], &[13]][rng.random_range(0..6)];
        let most = if batch.is_empty() { 400 } else { 70 };
        let [n, m] = [(); 2].map(|()| {
            if rng.random_ratio(1, 3) { rng.random_range(0..4) } else { rng.random_range(1..most) }
        });
        let mut job = Self::new(rng.random_range(0..KINDS), batch, [n, m], rng.random());
        if rng.random_ratio(1, 3) {
            let [i, j, k] = [n, m, m].map(|len| rng.random_range(0..=len));
            job.ranges = Some(vec![
                [0, i, 0, j.min(k)],
                [i / 2, n, j.max(k), m],
                [i, i + (n - i) / 2, 0, j.min(k) / 2],
            ]);
        }
        job
    }

    pub fn describe(&self) -> String {
        let shapes = self.arrays.each_ref().map(ArrayD::shape);
        format!("job {} on {shapes:?} with ranges {:?}", self.kind, self.ranges)
    }

    pub fn reduction(&self) -> &'static Reduction {
        &reductions()[self.kind]
    }

    pub fn args(&self) -> Args<'_, f64> {
        let [x, y, b, w, p] = &self.arrays;
        let mut args = Args::new().i("x", x).j("y", y).j("b", b).param("p", p);
        if w.shape().last() == Some(&2) {
            args = args.ij("w", w);
        }
        if (5..=7).contains(&self.kind) {
            args = args.with("e", 1.5);
        }
        if let Some(ranges) = &self.ranges { args.ranges(ranges) } else { args }
    }

    pub fn input_bytes(&self) -> usize {
        self.arrays.iter().map(|array| array.len() * size_of::<f64>()).sum()
    }

    pub fn plan(&self, engine: &Engine) -> Result<Plan<f64>> {
        engine.plan(self.reduction(), &self.args())
    }

    pub fn run(&self, engine: &Engine) -> Result<Vec<Output<f64>>> {
        engine.run_all(self.reduction(), &self.args())
    }

    /// From the interpreter alone, with no budget.
    pub fn expected(&self) -> Vec<Output<f64>> {
        static ALONE: OnceLock<Engine> = OnceLock::new();
        self.run(ALONE.get_or_init(|| on(Device::Interpreter).threads(1).build().unwrap())).unwrap()
    }

    /// The budget that a refusal names.
    pub fn least_budget(&self, settings: &EngineBuilder) -> usize {
        let refusal = self.plan(&settings.clone().memory(1).build().unwrap()).unwrap_err();
        refusal.help().unwrap().to_string().split(' ').find_map(|word| word.parse().ok()).unwrap()
    }

    #[track_caller]
    pub fn check(&self, found: &[Output<f64>], context: impl std::fmt::Debug) {
        let expected = self.expected();
        assert_eq!(found.len(), expected.len());
        for (number, pair) in found.iter().zip(&expected).enumerate() {
            let agree = match pair {
                (Output::Values(found), Output::Values(expected)) => {
                    let bound = 1e-12
                        * expected
                            .iter()
                            .filter(|value| value.is_finite())
                            .fold(1.0, |most: f64, value| most.max(value.abs()));
                    let close =
                        |(a, b): (&f64, &f64)| a == b || a.is_nan() && b.is_nan() || (a - b).abs() <= bound;
                    found.shape() == expected.shape() && found.iter().zip(expected).all(close)
                }
                (found, expected) => found == expected,
            };
            assert!(agree, "output {number} of {}, {context:?}: {pair:?}", self.describe());
        }
    }
}

/// Outputs of the right shapes, full of what no job gives.
pub fn spoiled(mut outputs: Vec<Output<f64>>) -> Vec<Output<f64>> {
    for output in &mut outputs {
        match output {
            Output::Values(values) => values.fill(-7e77),
            Output::Indices(indices) => indices.fill(-7),
            _ => unreachable!(),
        }
    }
    outputs
}

pub fn destinations(outputs: &mut [Output<f64>]) -> Vec<Destination<'_, f64>> {
    (outputs.iter_mut())
        .map(|output| match output {
            Output::Values(values) => values.into(),
            Output::Indices(indices) => Destination::indices(indices.view_mut()),
            _ => unreachable!(),
        })
        .collect()
}

pub fn on(device: Device) -> EngineBuilder {
    Engine::builder().device(device)
}

/// Sets the stand-in's devices until it is dropped. A real driver has no such setting.
pub struct Devices;

impl Devices {
    pub fn of(sizes: [u64; 3]) -> Option<Self> {
        if stand_in().is_none() {
            eprintln!("skipped: this needs the stand-in's devices");
            return None;
        }
        (0..).zip(sizes).for_each(|(device, bytes)| set_memory(device, bytes));
        Some(Self)
    }

    pub fn large() -> Option<Self> {
        Self::of([1 << 32; 3])
    }
}

/// These GPUs of the stand-in's three, which last as long as the guard. A real driver gives its first.
pub fn gpus(ordinals: &[usize]) -> (Device, Option<Devices>) {
    match stand_in() {
        Some(_) => (Device::Gpus(ordinals.to_vec()), Devices::large()),
        None => (Device::Cuda(0), None),
    }
}

impl Drop for Devices {
    fn drop(&mut self) {
        for device in 0..3 {
            take_memory(device, 0);
            set_memory(device, 1 << 32);
        }
    }
}

/// Runs a job twice, and checks that each device keeps to the plan, and the plan to the budget.
pub fn run_within_plan(
    engine: &Engine,
    (reduction, args): (&Reduction, &Args<'_, f64>),
    outputs: &mut [Output<f64>],
    budget: usize,
    context: &dyn Debug,
) -> Plan<f64> {
    let mut destinations = destinations(outputs);
    // Loading the kernels is the engine's cost, and not the plan's.
    drop(engine.plan(reduction, args).unwrap());
    reset_peaks();
    let before = LIVE.load(Relaxed);
    let mut plan = engine.plan(reduction, args).unwrap();
    let held = LIVE.load(Relaxed).saturating_sub(before);
    let (heap, ()) = heap_peak(|| (0..2).for_each(|_| plan.run_into_all(args, &mut destinations).unwrap()));
    for usage in plan.usage() {
        let measured = match usage.gpu() {
            None => held + heap + counter("peak_pinned_bytes").unwrap_or(0) as usize,
            Some(gpu) => counter(&format!("peak_bytes:{gpu}")).unwrap_or(0) as usize,
        };
        let (peak, planned) = (measured.max(usage.peak_bytes()), usage.planned_bytes());
        assert!(
            peak <= planned && planned <= budget,
            "{context:?} within {budget}: measured {measured}, {usage:?}"
        );
    }
    plan
}
