//! Random formulas on awkward clouds, against the same engine's dense run.

use std::ops::Range;
use std::panic::catch_unwind;

use keopsc::ndarray::{Array1, Array3, ArrayD, Zip, aview0};
use keopsc::{Args, Axis, Dtype, Engine, EngineKind, Float, Operand, Pruning, Reduce, Reduction};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::clouds::{self, pick};
use super::formulas;
use crate::support::{self, largest, widened};

fn seeds(first: u64, count: u64) -> Range<u64> {
    let setting = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let first = setting("KEOPSC_TEST_SEED").unwrap_or(first);
    first..first + setting("KEOPSC_TEST_CASES").unwrap_or(if support::is_full() { 10 * count } else { count })
}

struct Outcome {
    share_visited: f64,
    entries: usize,
    /// Those that differ from the dense run's, where rounding leaves no bound.
    excused: usize,
}

struct Case {
    seed: u64,
    reduce: Reduce,
    over: Axis,
    /// The distance, and what is made of it.
    prefix: String,
    formula: String,
    weight: Option<String>,
    is_gradient: bool,
    tolerance: f64,
    /// `x`, `a`, `y`, `b` and `c`.
    arrays: [Array3<f64>; 5],
    scales: Array1<f64>,
    length: f64,
    ranges: Option<Vec<[usize; 4]>>,
    budget: Option<usize>,
}

impl Case {
    /// `side` is about the most points on a side.
    fn new(seed: u64, side: usize) -> Self {
        use Reduce::*;
        let rng = &mut StdRng::seed_from_u64(seed);
        let (is_gradient, k) = (rng.random_ratio(1, 8), pick(rng, &[1, 2, 10, 17, 70]));
        let rankings = [Min, MinArgMin, ArgMax, KMinArgKMin(k), KMinArgKMin(k), KMaxArgKMax(k), KMin(k)];
        let (reduce, formula, weight) = match rng.random_range(0..10) {
            0..4 => (Sum, formulas::summand(rng, is_gradient), Option::None),
            4..7 if !is_gradient => match pick(rng, &rankings) {
                largest @ (ArgMax | KMaxArgKMax(_)) => {
                    (largest, format!("-({})", formulas::ranked(rng)), Option::None)
                }
                least => (least, formulas::ranked(rng), Option::None),
            },
            7 => (
                SumSoftMaxWeight,
                formulas::exponent(rng, is_gradient),
                Some(formulas::weight(rng, is_gradient)),
            ),
            8 if !is_gradient => {
                (LogSumExp, formulas::exponent(rng, false), Some(formulas::weight(rng, false)))
            }
            _ => (LogSumExp, formulas::exponent(rng, is_gradient), Option::None),
        };
        let [n, m] = [(); 2].map(|()| match rng.random_range(0..12) {
            0 => pick(rng, &[1, 2, 33]),
            _ => rng.random_range(side / 2..=side),
        });
        let (dim, batches) = (pick(rng, &[1, 1, 2, 2, 2, 3, 3, 9, 18]), pick(rng, &[1, 1, 1, 1, 1, 2]));
        let origin = if is_gradient { 0.0 } else { pick(rng, &[0.0, 0.0, 0.0, -0.5, 1e3, -3e5]) };
        let own = [(); 2].map(|()| pick(rng, &[1, batches, batches]));
        let y = clouds::points(rng, [batches, m, dim], origin, is_gradient);
        let x = if rng.random_ratio(1, 5) {
            y.clone()
        } else {
            clouds::points(rng, [own[0], n, dim], origin, is_gradient)
        };
        let n = x.dim().1;
        let [a, b, c] =
            [[1, n, 1], [own[1], m, 1], [1, m, 2]].map(|shape| clouds::weights(rng, shape, is_gradient));
        let ranges = rng.random_ratio(1, 5).then(|| {
            let [i, j, k] = [n, m, m].map(|len| rng.random_range(0..=len));
            vec![[0, i, 0, j.min(k)], [i / 2, n - n / 9, j.max(k), m], [i, i + (n - i) / 2, 0, j.min(k) / 2]]
        });
        Self {
            seed,
            reduce,
            over: pick(rng, &[Axis::J, Axis::J, Axis::J, Axis::I]),
            prefix: formulas::distance(rng),
            formula,
            weight,
            is_gradient,
            tolerance: if is_gradient { 0.0 } else { pick(rng, &[0.0, 1e-9, 1e-4, 1e-2, 0.3, 5.0]) },
            arrays: [x, a, y, b, c],
            scales: Array1::from_shape_simple_fn(dim, || 10f64.powf(rng.random_range(-1.0..1.0))),
            length: pick(rng, &[0.003, 0.02, 0.0625, 0.2]),
            ranges,
            budget: rng.random_ratio(1, 4).then(|| 150_000 << rng.random_range(0..4)),
        }
    }

    fn describe(&self) -> String {
        let Self {
            seed,
            reduce,
            over,
            prefix,
            formula,
            weight,
            is_gradient,
            tolerance,
            length,
            ranges,
            budget,
            ..
        } = self;
        let (x, y) = (self.arrays[0].shape(), self.arrays[2].shape());
        format!(
            "seed {seed}: {reduce:?} over {over:?} of `{prefix}{formula}`, weight {weight:?}, gradient {is_gradient}, \
             tolerance {tolerance}, l = {length}, on {x:?} and {y:?}, ranges {ranges:?}, budget {budget:?}"
        )
    }

    fn reduction(&self, reduce: Reduce, formula: &str, weight: Option<&str>) -> Reduction {
        let formula = format!("{}{formula}", self.prefix);
        let reduction = match weight {
            Some(weight) => Reduction::weighted(reduce, &formula, weight),
            None => Reduction::new(reduce, &formula),
        };
        reduction.unwrap().over(self.over).pruning(Pruning::Never)
    }

    /// Each bit of `on_device` puts one of the arrays on the GPU for the pruned run.
    fn check<T: Float>(&self, kind: EngineKind, on_device: u64) -> Outcome {
        let arrays = self.arrays.each_ref().map(|array| array.mapv(T::from_f64));
        let (scales, length) = (self.scales.mapv(T::from_f64), [T::from_f64(self.length)]);
        let uploaded: [_; 5] = std::array::from_fn(|k| {
            (on_device >> k & 1 == 1).then(|| support::engine(kind).upload(&arrays[k]).unwrap())
        });
        let [mut args, mut placed] = [false, true].map(|is_placed| {
            let [x, a, y, b, c] = std::array::from_fn(|k| match uploaded[k].as_ref().filter(|_| is_placed) {
                Some(array) => Operand::from(array),
                None => Operand::from(&arrays[k]),
            });
            let args = Args::new()
                .i("x", x)
                .i("a", a)
                .j("y", y)
                .j("b", b)
                .j("c", c)
                .param("s", &scales)
                .param("l", &length);
            if let Some(ranges) = &self.ranges { args.ranges(ranges) } else { args }
        });
        let mut reduction = self.reduction(self.reduce, &self.formula, self.weight.as_deref());
        let forward = args.clone();
        if self.is_gradient {
            reduction = reduction.gradient(["x", "y", "b"], "e").unwrap();
            [args, placed] = [args, placed].map(|args| args.with("e", Operand::from(aview0(&length[0]))));
        }

        let dense = support::run_all(kind, &reduction, &args);
        let reduction = reduction.pruning(Pruning::Always).tolerance(self.tolerance).unwrap();
        let within = |budget| support::settings(kind).memory(budget).build().unwrap();
        let limited: Option<Engine> =
            self.budget.map(within).filter(|engine| engine.plan(&reduction, &placed).is_ok());
        let mut plan =
            support::plan_on(kind, limited.as_ref().unwrap_or(support::engine(kind)), &reduction, &placed)
                .unwrap();
        let pruned = plan.run(&placed).unwrap();
        assert!(plan.report().peak_bytes() <= plan.memory(), "{}", self.describe());

        let mut outcome = Outcome { share_visited: plan.report().share_visited(), entries: 0, excused: 0 };
        let exact = if self.is_gradient { self.exact_gradients::<T>() } else { Vec::new() };
        for (number, (dense, pruned)) in dense.iter().map(widened).zip(pruned.iter().map(widened)).enumerate()
        {
            // A log-sum that cancels is NaN in one order and a number in another, and the number shows that it cancels.
            let either = Zip::from(&dense).and(&pruned).map_collect(|&dense, &pruned| {
                if dense.is_nan() && self.reduce == Reduce::LogSumExp && !self.is_gradient {
                    pruned
                } else {
                    dense
                }
            });
            let bounds = match exact.get(number) {
                Some([exact, sizes]) => {
                    Zip::from(&dense).and(exact).and(sizes).map_collect(gradient_bound::<T>)
                }
                None => self.bounds(&either, &forward),
            };
            for (place, ((&dense, &pruned), &bound)) in dense.iter().zip(&pruned).zip(&bounds).enumerate() {
                let agree = dense == pruned || dense.is_nan() && pruned.is_nan();
                outcome.entries += 1;
                outcome.excused += usize::from(!agree && bound == f64::INFINITY);
                assert!(
                    agree || (dense - pruned).abs() <= bound || bound == f64::INFINITY,
                    "{} in {} on {kind}: output {number} at {place} is {pruned:e}, not {dense:e} within {bound:e}",
                    self.describe(),
                    T::DTYPE
                );
            }
        }
        outcome
    }

    /// For each gradient, its value in f64 and the sum of the magnitudes of its terms.
    fn exact_gradients<T: Float>(&self) -> Vec<[ArrayD<f64>; 2]> {
        let rounded = |value: f64| T::from_f64(value).to_f64();
        let [x, a, y, b, c] = self.arrays.each_ref().map(|array| array.mapv(rounded));
        let (scales, length) = (self.scales.mapv(rounded), rounded(self.length));
        let args = Args::new()
            .i("x", &x)
            .i("a", &a)
            .j("y", &y)
            .j("b", &b)
            .j("c", &c)
            .param("s", &scales)
            .param("l", length);
        let args = if let Some(ranges) = &self.ranges { args.ranges(ranges) } else { args };
        let gradients = |reduction: Reduction, by: [&str; 3], args: &Args<'_, f64>| {
            let (reduction, args) = (reduction.gradient(by, "e").unwrap(), args.clone().with("e", length));
            support::run_all(EngineKind::Interpreter, &reduction, &args)
                .iter()
                .map(widened)
                .collect::<Vec<_>>()
        };
        let (f, g) = (&self.formula, self.weight.as_deref().unwrap_or("1"));
        let of = |reduce, weight: Option<&str>| {
            support::run(EngineKind::Interpreter, &self.reduction(reduce, f, weight), &args)
        };
        let (total, mean) =
            (of(Reduce::LogSumExp, None), of(Reduce::SumSoftMaxWeight, Some(&format!("Sum(Abs({g}))"))));
        let size = |v| match self.reduce {
            Reduce::Sum => format!("(Abs(Grad(Sum({f}),{v},1))|d{v})"),
            _ => format!(
                "(total>-1e300)*Exp(({f})-total)*((Sum(Abs({g}))+mean)*Abs(Grad({f},{v},1))+Abs(Grad(Sum({g}),{v},1))|d{v})"
            ),
        };
        let sizes = self.reduction(Reduce::Sum, &["x", "y", "b"].map(size).join("+"), None);
        let rows = if self.over == Axis::J { Args::i } else { Args::j };
        let with_rows =
            rows(rows(args.clone(), "total", &total), "mean", &mean).i("dx", &x).j("dy", &y).j("db", &b);
        let exact = gradients(self.reduction(self.reduce, f, self.weight.as_deref()), ["x", "y", "b"], &args);
        exact.into_iter().zip(gradients(sizes, ["dx", "dy", "db"], &with_rows)).map(Into::into).collect()
    }

    /// The promised error of each entry, with what another order of the terms can change. It is infinite where that
    /// order decides whether a sum overflows or underflows, or which sign it has.
    fn bounds<T: Float>(&self, dense: &ArrayD<f64>, args: &Args<'_, T>) -> ArrayD<f64> {
        let [rounding, least, most] = limits::<T>();
        let of = |reduce, formula: &str, weight: Option<String>| {
            let reduction = self.reduction(reduce, formula, weight.as_deref());
            support::run(EngineKind::Interpreter, &reduction, args).mapv(T::to_f64)
        };
        let relative =
            |size: f64| if size > most { f64::INFINITY } else { (self.tolerance + rounding) * size + least };
        let sizes = self.weight.as_ref().map(|weight| format!("Abs({weight})"));
        match self.reduce {
            Reduce::Sum => of(Reduce::Sum, &format!("Abs({})", self.formula), None).mapv(relative),
            Reduce::SumSoftMaxWeight => {
                // An exponential may underflow in one order only, and its weight magnifies that.
                let weights = of(Reduce::Max, sizes.as_deref().unwrap(), None);
                let flushed = least * largest(&weights);
                of(self.reduce, &self.formula, sizes).mapv(|size| relative(size) + flushed)
            }
            Reduce::LogSumExp => {
                Zip::from(dense).and(&of(self.reduce, &self.formula, sizes)).map_collect(|&own, &size| {
                    let cancelled = rounding * (size - own).exp();
                    if cancelled > 0.1 {
                        f64::INFINITY
                    } else {
                        self.tolerance + rounding * own.abs() + 2.0 * cancelled
                    }
                })
            }
            _ => dense.mapv(|_| 0.0),
        }
    }
}

/// What rounding can change in a sum, and the sizes at which it underflows and overflows.
fn limits<T: Float>() -> [f64; 3] {
    if T::DTYPE == Dtype::F32 { [2e-5, 1e-36, 1e37] } else { [1e-13, 1e-305, 1e307] }
}

/// Another order of the terms moves an entry by no more than rounding, or than the dense run is off itself.
fn gradient_bound<T: Float>(dense: &f64, exact: &f64, size: &f64) -> f64 {
    // A slope magnifies a term that underflows in one order only.
    const STEEPEST: f64 = 1e12;
    let ([rounding, least, _], error) = (limits::<T>(), (dense - exact).abs());
    let bound = rounding * size + least * STEEPEST;
    if error <= size.max(bound) { bound + 2.0 * error } else { f64::INFINITY }
}

/// `skipping` is the share of the cases that must skip a third of their pairs, or the test would prove little.
fn check(seeds: Range<u64>, side: usize, (kind, has_device_arrays): (EngineKind, bool), skipping: f64) {
    let outcome = |seed| {
        let case = Case::new(seed, side);
        let on_device = [0, if seed % 2 == 0 { 31 } else { seed / 2 }][usize::from(has_device_arrays)];
        catch_unwind(|| {
            if seed % 3 == 0 {
                case.check::<f64>(kind, on_device)
            } else {
                case.check::<f32>(kind, on_device)
            }
        })
        .map_err(|_| seed)
    };
    let outcomes: Vec<_> = seeds.map(outcome).collect();
    let failed: Vec<u64> = outcomes.iter().filter_map(|outcome| outcome.as_ref().err().copied()).collect();
    assert!(failed.is_empty(), "seeds {failed:?} failed");
    let outcomes: Vec<Outcome> = outcomes.into_iter().flatten().collect();
    let (entries, excused) =
        outcomes.iter().fold((0, 0), |sums, own| (sums.0 + own.entries, sums.1 + own.excused));
    println!("{excused} of {entries} entries are excused");
    assert!(excused <= entries / 500, "{excused} of {entries} entries are excused");
    let shares: Vec<f64> = outcomes.iter().map(|outcome| outcome.share_visited).collect();
    let count = shares.iter().filter(|&&share| share < 0.67).count();
    assert!(
        count as f64 >= (skipping * shares.len() as f64).floor(),
        "only {count} of {} cases skip much",
        shares.len()
    );
}

#[test]
fn random_jobs_on_the_interpreter() {
    check(seeds(0, 250), 1000, (EngineKind::Interpreter, false), 0.25);
}

#[test]
fn random_jobs_on_native() {
    check(seeds(100_000, 20), 1000, (EngineKind::Native, false), 0.25);
}

#[test]
fn random_jobs_on_cuda() {
    check(seeds(200_000, 6), 400, (EngineKind::Cuda, false), 0.17);
}

#[test]
fn random_jobs_on_device_arrays() {
    check(seeds(200_000, 6), 400, (EngineKind::Cuda, true), 0.17);
}
