//! Random formulas on awkward clouds.

use keopsc::{Args, EngineKind, Float, Operand};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::check;
use super::clouds::{Cloud, Weights};
use crate::support::reductions::sum;
use crate::support::{engine, is_full};

/// Functions of a distance `r` and its square `q`. `R` and `W` stand for a random radius and a random narrow width.
const PROFILES: [&str; 18] = [
    "Exp(-q/(R*R))",
    "Exp(-q/(R*R*0.02))",
    "Exp(-r/R)",
    "Rsqrt(q)",
    "1/(1+q/(W*W))",
    "XLogX(q)",
    "-r",
    "Cos(9*r/R)*Rsqrt(q+W)",
    "Matern52(q/(R*R))",
    "Pow(ReLU(1-r/R),4)",
    // Rings of kinks and of jumps.
    "Abs(r-R)",
    "Step(R-r)",
    "Exp(-q)+(Abs(r-R)<W)",
    "Floor(2*r/R)*Exp(-r)",
    // Narrow bumps, which samples would miss.
    "Exp(-q)+20*Exp(-Square((r-R)/W))",
    "Exp(-q)+20/(1+Square((q-R*R)/(W*R)))",
    "Exp(-q)+9*(Tanh((q-R*R)/(W*W))-Tanh((q-R*R-W)/(W*W)))",
    "Exp(-q)+20*Sigmoid((q-R*R)/(W*W))*Sigmoid((R*R+W-q)/(W*W))",
];
/// Squared distances. The last two are not invariant under translation.
const METRICS: [&str; 6] = [
    "SqDist(x,y)",
    "SqDist(x,y)",
    "SqNorm2((x-y)*s)",
    "SqDist(x,y)+Square(2*Sum(x-y))",
    "SqDist(x,y)/Square(h)",
    "SqDist(x,y)*(1+Square(Sin(Elem(x,0)+Elem(y,0))))",
];
/// Seeds and sizes at which a thin ring crosses a wide cell and a tiny one, or a sigmoid's exponential overflows.
const HARD: [(u64, usize); 6] =
    [(15, 10_000), (69, 8000), (161, 5000), (1040, 5000), (1112, 5000), (1205, 5000)];
const TERMS: [&str; 7] = ["k*b", "k*b", "k", "k*(x-y)*Elem(b,0)", "a*k*b/h", "(I()!=J())*k*b", "k*(b-a)"];

fn run<T: Float>(seed: u64, len: usize) -> f64 {
    let rng = &mut StdRng::seed_from_u64(seed);
    let (dim, radius, width) =
        (rng.random_range(1..=3), rng.random_range(0.15..0.7), 10f64.powf(rng.random_range(-3.5..-1.5)));
    let profile = PROFILES[seed as usize % PROFILES.len()].replace("ReLU", "relu").replace("Rsqrt", "rsqrt");
    let profile = profile.replace('R', &format!("{radius:.4}")).replace('W', &format!("{width:.5}"));
    let (metric, term) = (METRICS.choose(rng).unwrap(), TERMS.choose(rng).unwrap());
    let start = format!(
        "q = {metric}; r = Sqrt(q); k = {};",
        profile.replace("relu", "ReLU").replace("rsqrt", "Rsqrt")
    );
    let (clouds, weights) =
        ([0; 2].map(|_| *Cloud::ALL.choose(rng).unwrap()), *Weights::ALL.choose(rng).unwrap());
    let is_shared = rng.random_bool(0.5) || clouds.contains(&Cloud::FarOffset);
    let len = len >> (3 - dim);
    let x = clouds[0].draw((len, dim), rng);
    let y = if is_shared { x.clone() } else { clouds[1].draw((len * 3 / 4, dim), rng) };
    let (a, b) =
        (Weights::Signed.draw((len, 1), rng), weights.draw((y.nrows(), rng.random_range(1..=2)), rng));
    let (h, s) = (Weights::Positive.draw((y.nrows(), 1), rng) + 0.7, [1.0, 0.1, 3.0].map(T::from_f64));
    let [x, y, a, b, h] = [&x, &y, &a, &b, &h].map(|array| Operand::<T>::converted(array.view()));
    let args = Args::new().i("x", x).i("a", a).j("y", y).j("b", b).j("h", h).param("s", &s[..dim]);
    let accuracy = 10f64.powi(-rng.random_range(2..=if size_of::<T>() == 4 { 4 } else { 8 }));
    let context =
        format!("seed {seed}, {start} {term}, {dim} axes, {clouds:?} (shared: {is_shared}), {weights:?}");
    let reductions = (&sum(&format!("{start} {term}")), Some(&sum(&format!("{start} Abs({term})"))));
    check([engine(EngineKind::Interpreter); 2], reductions, &args, accuracy, &context).0.share_visited()
}

/// Single precision has no digits of a cosine at an outlier, even in an exact run.
fn run_either(seed: u64, len: usize) -> f64 {
    let (round, profile) = (seed as usize / PROFILES.len(), PROFILES[seed as usize % PROFILES.len()]);
    if round.is_multiple_of(2) && !profile.starts_with("Cos") {
        run::<f32>(seed, len)
    } else {
        run::<f64>(seed, len)
    }
}

#[test]
fn no_run_is_outside_its_accuracy() {
    HARD.into_iter().for_each(|(seed, len)| _ = run_either(seed, len));
    let (seeds, len) = if is_full() { (0..900, 8000) } else { (0..27, 5000) };
    let shares: Vec<f64> = seeds.map(|seed| run_either(seed, len)).collect();
    let shortened = shares.iter().filter(|&&share| share < 0.5).count();
    assert!(
        3 * shortened >= shares.len(),
        "only {shortened} of {} runs left out half of their pairs",
        shares.len()
    );
}
