//! Wide dot products and distances, on the points that an expansion into matrix products finds hardest.

use keopsc::ndarray::{Array1, Array2, ArrayD, ArrayView1, Axis, s};
use keopsc::{Args, Dtype, Engine, EngineKind, Float, Reduce, Reduction};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::check::{round_to, run};
use crate::support::{KINDS, is_full, other_native_engines, plan_on, widened, with_slow};

const NEIGHBOURS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Cloud {
    Plain,
    FarFromOrigin,
    /// Tight groups that are far apart, so that no one centre suits them.
    Clustered,
    /// Points that come several times, on both sides.
    Duplicates,
    /// Neighbouring components are opposite, which makes the terms of a crossed product largest. The distances within
    /// a group are just too long to be redone.
    Alternating,
    /// The norms are finite, and twice them is not.
    Large,
    /// The norms overflow, and the distances do not.
    Huge,
    Tiny,
    /// One point on each side is so far out that its distances overflow.
    Outlier,
    NotFinite,
}

const CLOUDS: [Cloud; 10] = {
    use Cloud::*;
    [Plain, FarFromOrigin, Clustered, Duplicates, Huge, Tiny, Outlier, NotFinite, Alternating, Large]
};

fn points(cloud: Cloud, dtype: Dtype, [n, m, dim]: [usize; 3]) -> [Array2<f64>; 2] {
    let rng = &mut StdRng::seed_from_u64((n + m + dim) as u64);
    let (far, huge) = if dtype == Dtype::F32 { (1e4, 1e19) } else { (1e9, 1e154) };
    let centres = Array2::from_shape_simple_fn((5, dim), || rng.random_range(-1.0..1.0));
    let sign = |k: usize| if k.is_multiple_of(2) { 1.0 } else { -1.0 };
    [n, m].map(|count| {
        let groups: Vec<_> = (0..count).map(|_| rng.random_range(0..5)).collect();
        Array2::from_shape_fn((count, dim), |(point, k)| {
            let (noise, centre): (f64, f64) = (rng.random_range(-1.0..1.0), centres[[groups[point], k]]);
            let value = match cloud {
                Cloud::FarFromOrigin => far + noise,
                // From groups that cancel a little to groups that cancel almost everything.
                Cloud::Clustered => centre + noise * far.powf(-(groups[point] as f64 + 1.0) / 5.0),
                Cloud::Duplicates if point % 4 > 0 => centre + 3.0,
                Cloud::Alternating => sign(point + k) + noise * 0.75,
                Cloud::Large if point == 0 => {
                    huge * (2.0 / dim as f64).sqrt() * sign(k) * (0.9 + noise / 2.0).min(1.0)
                }
                Cloud::Large => noise * huge / dim as f64,
                Cloud::Huge => huge * (1.0 + noise / 100.0),
                Cloud::Tiny => noise * 1e5 / huge,
                Cloud::Outlier if point == 0 => noise * huge * 1e3,
                Cloud::NotFinite if count == n && point == 0 && k == 3 => f64::NAN,
                Cloud::NotFinite if point == count / 2 && k == dim - 1 => f64::INFINITY,
                Cloud::NotFinite if count == m && point == 0 && k == 0 => f64::NEG_INFINITY,
                Cloud::NotFinite if count == m && point == m - 1 && k == 1 => f64::NAN,
                _ => noise,
            };
            round_to(dtype, value)
        })
    })
}

/// An expected value, and the size of its terms, to which the error is relative.
type Sized = (f64, f64);

fn total(terms: impl Iterator<Item = f64>) -> Sized {
    terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()))
}

struct Trial<T> {
    x: Array2<f64>,
    y: Array2<f64>,
    given: [Array2<T>; 2],
    /// Squared distances, which overflow where the working precision does.
    squares: Array2<f64>,
    kinds: Vec<EngineKind>,
    others: Vec<&'static Engine>,
    /// What a sum may lose with its subnormal terms.
    flushed: f64,
    label: String,
}

impl<T: Float> Trial<T> {
    fn new(cloud: Cloud, sizes: [usize; 3], kinds: &[EngineKind]) -> Self {
        let [x, y] = points(cloud, T::DTYPE, sizes);
        let squares = Array2::from_shape_fn((x.nrows(), y.nrows()), |(i, j)| {
            let square: f64 = x.row(i).iter().zip(y.row(j)).map(|(a, b)| (a - b).powi(2)).sum();
            if round_to(T::DTYPE, square).is_infinite() { f64::INFINITY } else { square }
        });
        let (given, label) =
            ([&x, &y].map(|points| points.mapv(T::from_f64)), format!("{cloud:?} {sizes:?} {:?}", T::DTYPE));
        let others = other_native_engines().iter().filter(|_| kinds.contains(&EngineKind::Native)).collect();
        let least_normal = if T::DTYPE == Dtype::F32 { f32::MIN_POSITIVE.into() } else { f64::MIN_POSITIVE };
        let flushed = if cloud == Cloud::Tiny { sizes[2] as f64 * least_normal } else { 0.0 };
        Self { x, y, given, squares, kinds: kinds.to_vec(), others, flushed, label }
    }

    fn args(&self) -> Args<'_, T> {
        Args::new().i("x", &self.given[0]).j("y", &self.given[1])
    }

    fn results(&self, reduction: &Reduction, args: &Args<'_, T>) -> Vec<(String, Vec<ArrayD<f64>>)> {
        let label = |engine: String| format!("{reduction:?} on {engine}, {}", self.label);
        let shared = self
            .kinds
            .iter()
            .map(|&kind| (label(kind.to_string()), run(kind, reduction, args, (1, None)).unwrap()));
        let result = |engine| {
            let outputs = plan_on(EngineKind::Native, engine, reduction, args).unwrap().run(args).unwrap();
            (label(format!("{engine:?}")), outputs.iter().map(widened).collect())
        };
        shared.chain(self.others.iter().copied().map(result)).collect()
    }

    fn assert_close(&self, label: &str, got: &ArrayD<f64>, expected: &[Sized]) {
        let tolerance = if T::DTYPE == Dtype::F32 { 2e-5 } else { 1e-12 };
        assert_eq!(got.len(), expected.len(), "{label}");
        for (entry, (&got, &(expected, size))) in got.iter().zip(expected).enumerate() {
            let is_close = size.is_finite() && (got - expected).abs() <= tolerance * size + self.flushed;
            let agrees = is_close || got == expected || got.is_nan() && expected.is_nan();
            assert!(agrees, "{label}, entry {entry}: got {got:e}, expected {expected:e}");
        }
    }

    fn check(&self, reduction: &Reduction, args: &Args<'_, T>, expected: &[Vec<Sized>]) {
        for (label, outputs) in self.results(reduction, args) {
            assert_eq!(outputs.len(), expected.len());
            outputs.iter().zip(expected).for_each(|(got, expected)| self.assert_close(&label, got, expected));
        }
    }

    fn check_distances(&self) {
        let expected = self.squares.iter().map(|square| (square.sqrt(), square.sqrt())).collect();
        self.check(&Reduction::new(Reduce::None, "Sqrt(SqDist(x,y))").unwrap(), &self.args(), &[expected]);
    }

    /// The weights have both signs and many sizes.
    fn check_weighted_distances(&self) {
        let weights =
            Array1::from_shape_fn(self.x.ncols(), |k| [0.5, 3e-4, -0.75, 0.0, 0.3][k % 5]).mapv(T::from_f64);
        let pair = |x: ArrayView1<'_, f64>, y: ArrayView1<'_, f64>| {
            total(((&x - &y).pow2() * weights.mapv(T::to_f64)).into_iter())
        };
        let row = |x| Vec::from_iter(self.y.rows().into_iter().map(|y| pair(x, y)));
        let expected = self.x.rows().into_iter().flat_map(row).collect();
        let reduction = Reduction::new(Reduce::None, "WeightedSqDist(w,x,y)").unwrap();
        self.check(&reduction, &self.args().param("w", &weights), &[expected]);
    }

    fn check_products(&self) {
        let row = |x: ArrayView1<'_, f64>| {
            Vec::from_iter(self.y.rows().into_iter().map(|y| total((&x * &y).into_iter())))
        };
        let expected = self.x.rows().into_iter().flat_map(row).collect();
        self.check(&Reduction::new(Reduce::None, "(x|y)").unwrap(), &self.args(), &[expected]);
    }

    /// Each formula adds up a term of x, y, a weight and a scale. The scales undo the points' size: `s` is a column's,
    /// `t` has one for each of its components, and `l` is a parameter.
    fn check_spellings(&self, size: f64) {
        type Term = fn([f64; 4], f64) -> f64;
        let spellings: [(&str, Term); 10] = [
            ("SqNorm2((x-y)/s)", |[x, y, _, s], _| ((x - y) / s).powi(2)),
            ("Sum(-Square((y-x)/s)/w)", |[x, y, w, s], _| -((y - x) / s).powi(2) / w),
            ("SqNorm2((x+y)*Inv(s))", |[x, y, _, s], _| ((x + y) / s).powi(2)),
            ("Sum(x/s*(y/s)*w)", |[x, y, w, s], _| x / s * (y / s) * w),
            ("SqNorm2((x-y)/t)", |[x, y, w, s], _| ((x - y) / (s * w)).powi(2)),
            ("Sum(Square((x-y)/t)*w)", |[x, y, w, s], _| ((x - y) / (s * w)).powi(2) * w),
            ("Sum(Square((x-y)/s)*(1+Step(x)))", |[x, y, _, s], _| {
                ((x - y) / s).powi(2) * if x < 0.0 { 1.0 } else { 2.0 }
            }),
            ("SqNorm2((x-y)/l)", |[x, y, ..], l| ((x - y) / l).powi(2)),
            ("Sum(x*(y/l)*w/l)", |[x, y, w, _], l| x * (y / l) * w / l),
            ("Sum(w*Square(x/s))", |[x, _, w, s], _| w * (x / s).powi(2)),
        ];
        let size = 2f64.powi(size.log2() as i32);
        let w = Array1::from_shape_fn(self.x.ncols(), |k| [0.5, 3.0, -0.75][k % 3]);
        let s = Array1::from_shape_fn(self.y.nrows(), |j| size * [1.0, -0.25, 16.0][j % 3]);
        let (t, l) = (Array2::from_shape_fn(self.y.dim(), |(j, k)| T::from_f64(s[j] * w[k])), 16.0 * size);
        // One reduction for them all keeps the compiles few.
        let formulas = spellings.map(|(formula, _)| formula.to_owned());
        let formula = formulas.into_iter().reduce(|all, next| format!("Concat({all},{next})")).unwrap();
        let pair = |((i, j), _)| {
            let (x, y) = (self.x.row(i), self.y.row(j));
            spellings.map(|(_, term)| total((0..w.len()).map(|k| term([x[k], y[k], w[k], s[j]], l))))
        };
        let expected = self.squares.indexed_iter().flat_map(pair).collect();
        let [w, s] = [&w, &s].map(|array| array.mapv(T::from_f64));
        let args = self.args().param("w", &w).param("l", T::from_f64(l)).j("s", &s).j("t", &t);
        self.check(&Reduction::new(Reduce::None, &formula).unwrap(), &args, &[expected]);
    }

    /// A matrix with `rows` rows, of entries between -1/D and 1/D. Where it `cancels`, they are nearly all alike.
    fn matrix(&self, rows: usize, cancels: bool) -> Array2<f64> {
        let (rng, dim) = (&mut StdRng::seed_from_u64(rows as u64), self.x.ncols());
        Array2::from_shape_fn((rows, dim), |(_, k)| {
            let entry: f64 = rng.random_range(-1.0..1.0);
            round_to(T::DTYPE, if cancels { [0.9, -0.9][k % 2] + entry / 50.0 } else { entry } / dim as f64)
        })
    }

    /// Each spelling of a distance through a matrix, in pairs, in a ranking and in a gradient.
    fn check_matrices(&self, rows: usize, cancels: bool) {
        let (dim, a) = (self.x.ncols(), self.matrix(rows, cancels));
        let w = Array1::from_shape_fn(dim, |k| [0.5, 3.0, -0.75][k % 3]);
        let square = self.matrix(dim, cancels);
        let definite = square.t().dot(&square).mapv(|entry| round_to(T::DTYPE, entry));
        let norm = |matrix: &Array2<f64>, d: &Array1<f64>| {
            let (image, reach) = (matrix.dot(d), matrix.abs().dot(&d.abs()));
            // The second term is the square of the error in an image that cancels altogether.
            (image.dot(&image), image.abs().dot(&reach) + reach.dot(&reach) * 1e-9)
        };
        let form = |matrix: &Array2<f64>, d: &Array1<f64>| {
            (matrix.dot(d).dot(d), matrix.abs().dot(&d.abs()).dot(&d.abs()))
        };
        type Distance<'a> = &'a dyn Fn(&Array1<f64>) -> Sized;
        let spellings: [(&str, Distance<'_>); 5] = [
            ("SqNorm2(MatVecMult(A,x-y))", &|d| norm(&a, d)),
            ("WeightedSqDist(P,x,y)", &|d| form(&definite, d)),
            ("SqNorm2(VecMatMult((y-x)/w,B))", &|d| norm(&a, &(d / &w))),
            ("(VecMatMult(x-y,S)|x-y)", &|d| form(&square, d)),
            ("SqNorm2(Extract(MatVecMult(S,x-y),1,3))", &|d| norm(&square.slice(s![1..4, ..]).to_owned(), d)),
        ];
        let [given_a, given_b, given_p, given_s, given_w] =
            [a.view(), a.t(), definite.view(), square.view(), w.view().insert_axis(Axis(0))]
                .map(|matrix| Array1::from_iter(matrix.iter().map(|&entry| T::from_f64(entry))));
        let params = [("A", &given_a), ("B", &given_b), ("P", &given_p), ("S", &given_s), ("w", &given_w)];
        let args = |formula: &str| {
            let is_used = |name| {
                [format!("({name},"), format!(",{name})"), format!("/{name}")]
                    .iter()
                    .any(|text| formula.contains(text))
            };
            params
                .iter()
                .filter(|(name, _)| is_used(name))
                .fold(self.args(), |args, &(name, value)| args.param(name, value))
        };
        let difference = |(i, j)| &self.x.row(i) - &self.y.row(j);

        let formulas = spellings.iter().map(|(formula, _)| (*formula).to_owned());
        let all = formulas.reduce(|all, next| format!("Concat({all},{next})")).unwrap();
        let pair = |(pair, _)| spellings.map(|(_, value)| value(&difference(pair)));
        let expected = self.squares.indexed_iter().flat_map(pair).collect();
        self.check(&Reduction::new(Reduce::None, &all).unwrap(), &args(&all), &[expected]);

        // A bound must change nothing, and a formula that is no monotonic function of the distance gets none.
        for (formula, _) in &spellings[..2] {
            let [screened, plain] = [(*formula).to_owned(), format!("{formula}+0*(Elem(x,0)<Elem(y,0))")]
                .map(|formula| {
                    self.results(
                        &Reduction::new(Reduce::KMinArgKMin(NEIGHBOURS), &formula).unwrap(),
                        &args(&formula),
                    )
                });
            let value = spellings.iter().find(|(other, _)| other == formula).unwrap().1;
            for ((label, screened), (_, plain)) in screened.iter().zip(&plain) {
                let size =
                    |(i, j): (usize, f64)| if j < 0.0 { 0.0 } else { value(&difference((i, j as usize))).1 };
                let expected = plain[0]
                    .indexed_iter()
                    .map(|(place, &least)| (least, size((place[0], plain[1][&place]))));
                self.assert_close(label, &screened[0], &Vec::from_iter(expected));
            }
        }
    }

    /// The matrices leave the sums of the gradient.
    fn check_gradients_through_matrices(&self, rows: usize) {
        let (a, s) = (self.matrix(rows, false), self.matrix(self.x.ncols(), false));
        let (slope, reach) =
            (2.0 * a.t().dot(&a) + &s + s.t(), 2.0 * a.abs().t().dot(&a.abs()) + s.abs() + s.abs().t());
        let [mut by_x, mut by_y] = [&self.x, &self.y].map(|points| points.mapv(|_| (0.0, 0.0)));
        let b = Array1::from_shape_fn(self.y.nrows(), |j| [1.0, -2.0, 0.5][j % 3]);
        for ((i, j), _) in self.squares.indexed_iter() {
            let d = (&self.x.row(i) - &self.y.row(j)) * b[j];
            for (k, (term, size)) in slope.dot(&d).into_iter().zip(reach.dot(&d.abs())).enumerate() {
                by_x[[i, k]] = (by_x[[i, k]].0 + term, by_x[[i, k]].1 + size);
                by_y[[j, k]] = (by_y[[j, k]].0 - term, by_y[[j, k]].1 + size);
            }
        }
        let [a, s, b] = [a.flatten(), s.flatten(), b.flatten()].map(|array| array.mapv(T::from_f64));
        let sum = Reduction::sum("(SqNorm2(MatVecMult(A,x-y))+WeightedSqDist(S,x,y))*b").unwrap();
        let args = self.args().param("A", &a).param("S", &s).j("b", &b).with("e", T::from_f64(1.0));
        self.check(&sum.gradient(["x", "y"], "e").unwrap(), &args, &[by_x, by_y].map(Vec::from_iter));
    }

    /// The bandwidth is that of each point's near neighbours, whose distances then decide the sum.
    fn check_kernel_sums(&self) {
        let nearest = |row: ArrayView1<'_, f64>| {
            row.iter().copied().filter(|&square| square > 0.0).fold(1e36, f64::min)
        };
        let widths = self.squares.map_axis(Axis(1), |row| T::from_f64(4.0 * nearest(row)));
        let sum = |(row, width): (ArrayView1<'_, f64>, &T)| {
            total(row.iter().map(|square| (-square / width.to_f64()).exp()))
        };
        let expected = self.squares.rows().into_iter().zip(&widths).map(sum).collect();
        self.check(
            &Reduction::sum("Exp(-SqDist(x,y)/l)").unwrap(),
            &self.args().i("l", &widths),
            &[expected],
        );
    }

    /// Each pair adds a unit vector, so the pairs that are closest weigh as much as any.
    fn check_gradients(&self) {
        let (x, y) = (&self.x, &self.y);
        let cotangent = Array1::from_shape_fn(x.nrows(), |i| 1.0 + (i % 3) as f64);
        let pull = |i: usize, j: usize, k: usize| match self.squares[[i, j]] {
            0.0 => 0.0,
            square => cotangent[i] * (x[[i, k]] - y[[j, k]]) / square.sqrt(),
        };
        let by_x = x.indexed_iter().map(|((i, k), _)| total((0..y.nrows()).map(|j| pull(i, j, k))));
        let by_y = y.indexed_iter().map(|((j, k), _)| total((0..x.nrows()).map(|i| -pull(i, j, k))));
        let gradient = Reduction::sum("Sqrt(SqDist(x,y))").unwrap().gradient(["x", "y"], "e").unwrap();
        let given = cotangent.mapv(T::from_f64).insert_axis(Axis(1));
        self.check(&gradient, &self.args().with("e", &given), &[by_x.collect(), by_y.collect()]);
    }

    /// Rounding may swap neighbours that are all but equally far. It may not swap copies of one point.
    fn check_neighbours(&self) {
        let smallest = |row: ArrayView1<'_, f64>| {
            let mut sorted: Vec<_> = row.iter().copied().filter(|square| !square.is_nan()).collect();
            sorted.sort_by(f64::total_cmp);
            sorted.resize(NEIGHBOURS, f64::INFINITY);
            sorted.into_iter().map(|square| (square, square))
        };
        let expected: Vec<_> = self.squares.rows().into_iter().flat_map(smallest).collect();
        let reduction = Reduction::new(Reduce::KMinArgKMin(NEIGHBOURS), "SqDist(x,y)").unwrap();
        for (label, outputs) in self.results(&reduction, &self.args()) {
            self.assert_close(&label, &outputs[0], &expected);
            let chosen = ArrayD::from_shape_fn(outputs[1].shape(), |place| {
                let (i, rank, index) = (place[0], place[1], outputs[1][&place]);
                assert_eq!(index < 0.0, outputs[0][&place] == f64::INFINITY, "{label}, row {i}");
                if index < 0.0 {
                    return f64::INFINITY;
                }
                let (j, is_taken) =
                    (index as usize, |j: usize| (0..rank).any(|rank| outputs[1][[i, rank]] == j as f64));
                let mut copies = (0..j).filter(|&earlier| self.y.row(earlier) == self.y.row(j));
                assert!(!is_taken(j) && copies.all(is_taken), "{label}, row {i}: index {j} is out of turn");
                self.squares[[i, j]]
            });
            self.assert_close(&label, &chosen, &expected);
        }
    }
}

/// The compiling engines take the widths in `compiled`.
fn sweep<T: Float>(compiled: &[usize]) {
    for dim in [17, 32, 33, 64, 100, 129, 256, 259, 300] {
        let kinds = if is_full() || compiled.contains(&dim) { &KINDS[..] } else { &KINDS[..1] };
        for (number, cloud) in CLOUDS.into_iter().enumerate() {
            let [n, m] = [[67, 35], [17, 131], [3, 270], [130, 9]][(number + dim) % 4];
            let trial = Trial::<T>::new(cloud, [n, m, dim], kinds);
            trial.check_distances();
            trial.check_neighbours();
            trial.check_kernel_sums();
            // Where terms overflow, the result depends on the order of the operations.
            if !matches!(cloud, Cloud::Huge | Cloud::Large | Cloud::Outlier) {
                trial.check_products();
                trial.check_weighted_distances();
            }
            if !matches!(cloud, Cloud::Outlier | Cloud::NotFinite) {
                trial.check_gradients();
            }
        }
    }
}

/// Each cloud's own size, and the bandwidths around it, at which close pairs stop being redone.
#[test]
fn each_term_of_a_sum_is_accurate_at_any_bandwidth() {
    type Kernel = fn(f64) -> f64;
    let kernels: [(&str, Kernel); 4] = [
        ("Exp(-SqDist(x,y)/l)*b", |r| (-r).exp()),
        ("b/(1+SqDist(x,y)/l)", |r| 1.0 / (1.0 + r)),
        ("Rsqrt(l+SqDist(x,y))*Sqrt(l)*b", |r| (1.0 + r).sqrt().recip()),
        ("(Exp(-SqDist(x,y)/l)+Exp(-64*SqDist(x,y)/l))*b", |r| (-r).exp() + (-64.0 * r).exp()),
    ];
    let each_column = Array2::<f32>::eye(12);
    for (cloud, dim) in
        with_slow([(Cloud::Duplicates, 40), (Cloud::Clustered, 40)], [(Cloud::Duplicates, 300)])
    {
        let trial = Trial::<f32>::new(cloud, [48, 12, dim], &KINDS);
        let size = trial.squares.mean().unwrap();
        let widths = Array1::from_shape_fn(48, |i| (size * 0.75f64.powi(i as i32 % 24)) as f32);
        for (formula, kernel) in kernels {
            let term = |((i, _), square): ((usize, usize), &f64)| {
                let value = kernel(square / f64::from(widths[i]));
                (value, value.max(0.01))
            };
            let (args, expected) =
                (trial.args().i("l", &widths).j("b", &each_column), trial.squares.indexed_iter().map(term));
            trial.check(&Reduction::sum(formula).unwrap(), &args, &[expected.collect()]);
        }
    }
}

#[test]
fn wide_points_in_f32() {
    sweep::<f32>(&[259]);
}

#[test]
fn wide_points_in_f64() {
    sweep::<f64>(&[]);
}

fn sweep_spellings<T: Float>() {
    let huge = if T::DTYPE == Dtype::F32 { 1e19 } else { 1e154 };
    for cloud in CLOUDS.into_iter().filter(|&cloud| cloud != Cloud::Outlier) {
        let size = match cloud {
            Cloud::Huge | Cloud::Large => huge,
            Cloud::Tiny => 1e5 / huge,
            _ => 1.0,
        };
        Trial::<T>::new(cloud, [19, 70, 21], &KINDS).check_spellings(size);
    }
}

#[test]
fn weights_and_scales_may_stand_anywhere_in_a_wide_sum() {
    sweep_spellings::<f32>();
    if is_full() {
        sweep_spellings::<f64>();
    }
}

#[test]
fn a_gpu_that_reads_its_rows_again_to_hold_their_sums_gives_the_same_gradients() {
    Trial::<f32>::new(Cloud::Clustered, [35, 70, 64], &[EngineKind::Cuda]).check_gradients();
    Trial::<f64>::new(Cloud::Duplicates, [35, 70, 48], &[EngineKind::Cuda]).check_gradients();
}

/// Narrow and wide points, mapped to narrow and wide ones.
fn sweep_matrices<T: Float>(compiled: &[[usize; 2]]) {
    for [dim, rows] in [[4, 4], [6, 3], [12, 12], [9, 20], [21, 5], [24, 24], [70, 67]] {
        let kinds = if is_full() || compiled.contains(&[dim, rows]) { &KINDS[..] } else { &KINDS[..1] };
        // With NaN or overflow, the result depends on the order of the operations.
        for cloud in [
            Cloud::Plain,
            Cloud::FarFromOrigin,
            Cloud::Clustered,
            Cloud::Duplicates,
            Cloud::Alternating,
            Cloud::Huge,
        ] {
            let trial = Trial::<T>::new(cloud, [19, 70, dim], kinds);
            trial.check_matrices(rows, false);
            trial.check_matrices(rows, true);
            trial.check_gradients_through_matrices(rows);
        }
    }
}

#[test]
fn distances_through_matrices_in_f32() {
    sweep_matrices::<f32>(&[[6, 3]]);
}

#[test]
fn distances_through_matrices_in_f64() {
    sweep_matrices::<f64>(&[]);
}
