//! Dense evaluation in f64 by plain loops, which shares no code with the compiler.

use ndarray::{Array2, ArrayView1};

/// The arrays of one check. Each value is exact in f32, so both types see the same data.
pub struct Data {
    pub x: Array2<f64>,
    pub y: Array2<f64>,
    pub b: Array2<f64>,
    /// A cotangent, with a row for each i and the width of `b`.
    pub e: Array2<f64>,
    /// A tangent of `x`.
    pub u: Array2<f64>,
    pub l: f64,
    /// The kept blocks, where not every pair is kept.
    pub ranges: Option<Vec<[usize; 4]>>,
}

impl Data {
    pub fn new([n, m]: [usize; 2], [points, signal]: [usize; 2], sparse: bool) -> Self {
        let mut state = 1_u64;
        let mut uniform = |rows, columns| {
            Array2::from_shape_simple_fn((rows, columns), || {
                // Knuth's linear congruential generator, whose top bits are good.
                state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
                (state >> 41) as f64 / f64::from(1 << 23)
            })
        };
        Self {
            x: uniform(n, points),
            y: uniform(m, points),
            b: uniform(m, signal) + 0.5,
            e: uniform(n, signal),
            u: uniform(n, points),
            l: points as f64 / 4.0,
            ranges: sparse.then(|| vec![[0, n / 3, 0, m / 4], [0, n / 3, m / 2, m], [n / 2, n, m / 3, m]]),
        }
    }

    /// The terms of one row of a result, along the axis that `over` reduces.
    fn terms(&self, over: Over, row: usize, term: Term, component: usize) -> Vec<f64> {
        let (rows, columns) = match over {
            Over::J => (row..row + 1, 0..self.y.nrows()),
            Over::I => (0..self.x.nrows(), row..row + 1),
            Over::Both => (0..self.x.nrows(), 0..self.y.nrows()),
        };
        let inside = |&[i0, i1, j0, j1]: &[usize; 4], i, j| (i0..i1).contains(&i) && (j0..j1).contains(&j);
        rows.flat_map(|i| columns.clone().map(move |j| (i, j)))
            .filter(|&(i, j)| {
                self.ranges.as_ref().is_none_or(|kept| kept.iter().any(|block| inside(block, i, j)))
            })
            .map(|(i, j)| {
                let (x, y, b) = (self.x.row(i), self.y.row(j), self.b.row(j));
                term(&Pair { x, y, b, e: self.e.row(i), u: self.u.row(i), l: self.l }, component)
            })
            .collect()
    }
}

/// The variables at one (i, j).
pub struct Pair<'a> {
    pub x: ArrayView1<'a, f64>,
    pub y: ArrayView1<'a, f64>,
    pub b: ArrayView1<'a, f64>,
    pub e: ArrayView1<'a, f64>,
    pub u: ArrayView1<'a, f64>,
    pub l: f64,
}

impl Pair<'_> {
    pub fn square_distance(&self) -> f64 {
        self.x.iter().zip(self.y).map(|(x, y)| (x - y) * (x - y)).sum()
    }

    pub fn gaussian(&self) -> f64 {
        (-self.square_distance() / self.l).exp()
    }
}

/// One component of a formula at a pair.
pub type Term = fn(&Pair, usize) -> f64;

#[derive(Clone, Copy)]
pub enum Over {
    J,
    I,
    Both,
}

#[derive(Clone, Copy)]
pub enum Fold {
    Sum,
    LogSumExp,
    /// The mean of this term, weighted by the exponential of the formula.
    SoftMax(Term),
    /// The k smallest of a scalar formula. The indices, if any, are the next output.
    Smallest(usize),
    Largest,
    /// Every term of a scalar formula.
    All,
}

/// What one output of values should be.
#[derive(Clone, Copy)]
pub struct Formula {
    pub term: Term,
    pub width: usize,
    pub fold: Fold,
    pub over: Over,
}

pub struct Expected {
    /// In row-major order.
    pub values: Vec<f64>,
    /// What errors are relative to: the largest magnitude that went into a value.
    pub scale: f64,
}

impl Formula {
    pub fn evaluate(&self, data: &Data) -> Expected {
        let rows = match self.over {
            Over::J => data.x.nrows(),
            Over::I => data.y.nrows(),
            Over::Both => 1,
        };
        let (mut values, mut scale) = (Vec::new(), f64::MIN_POSITIVE);
        for (row, component) in (0..rows).flat_map(|row| (0..self.width).map(move |c| (row, c))) {
            let mut terms = data.terms(self.over, row, self.term, component);
            let magnitudes = terms.iter().map(|term| term.abs());
            scale = match self.fold {
                Fold::Sum => scale.max(magnitudes.sum()),
                Fold::LogSumExp | Fold::SoftMax(_) => magnitudes.fold(1.0, f64::max).max(scale),
                Fold::Smallest(_) | Fold::Largest | Fold::All => magnitudes.fold(scale, f64::max),
            };
            let exponentials = terms.iter().map(|term| term.exp());
            match self.fold {
                Fold::Sum => values.push(terms.iter().sum()),
                Fold::LogSumExp => values.push(exponentials.sum::<f64>().ln()),
                Fold::SoftMax(weight) => {
                    let weights = data.terms(self.over, row, weight, component);
                    let weighted: f64 = exponentials.clone().zip(weights).map(|(k, weight)| k * weight).sum();
                    values.push(weighted / exponentials.sum::<f64>());
                }
                Fold::Smallest(k) => {
                    terms.sort_unstable_by(f64::total_cmp);
                    terms.resize(k, f64::INFINITY);
                    values.extend(terms);
                }
                Fold::Largest => values.push(terms.into_iter().fold(f64::NEG_INFINITY, f64::max)),
                Fold::All => values.extend(terms),
            }
        }
        Expected { values, scale }
    }

    /// The terms that `indices` pick, which rounding may choose among near ties. A repeated index gives NaN.
    pub fn picked(&self, data: &Data, indices: &[i64]) -> Vec<f64> {
        let (k, empty) = match self.fold {
            Fold::Smallest(k) => (k, f64::INFINITY),
            _ => (1, f64::NEG_INFINITY),
        };
        let mut picked = Vec::new();
        for (row, chosen) in indices.chunks(k).enumerate() {
            let terms = data.terms(self.over, row, self.term, 0);
            picked.extend(chosen.iter().enumerate().map(|(place, index)| match usize::try_from(*index) {
                Err(_) if *index == -1 => empty,
                Ok(at) if at < terms.len() && !chosen[..place].contains(index) => terms[at],
                _ => f64::NAN,
            }));
        }
        picked
    }
}

impl Expected {
    /// The largest relative error. It is infinite for a NaN, or for the wrong number of values.
    pub fn error(&self, found: &[f64]) -> f64 {
        if found.len() != self.values.len() {
            return f64::INFINITY;
        }
        let error = |(found, expected): (&f64, &f64)| match (found - expected).abs() {
            _ if found == expected => 0.0,
            gap if gap.is_nan() => f64::INFINITY,
            gap => gap / self.scale,
        };
        found.iter().zip(&self.values).map(error).fold(0.0, f64::max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_wrong_answer_is_an_error() {
        let expected = Expected { values: vec![1.0, f64::INFINITY], scale: 4.0 };
        assert_eq!(expected.error(&[1.0, f64::INFINITY]), 0.0);
        assert_eq!(expected.error(&[2.0, f64::INFINITY]), 0.25);
        for wrong in [&[f64::NAN, f64::INFINITY][..], &[1.0, 1e30], &[1.0]] {
            assert_eq!(expected.error(wrong), f64::INFINITY);
        }
    }

    #[test]
    fn indices_must_be_distinct_and_in_range() {
        let data = Data::new([1, 2], [3, 1], false);
        let formula = Formula { term: |p, _| p.b[0], width: 1, fold: Fold::Smallest(3), over: Over::J };
        let expected = formula.evaluate(&data);
        let least = i64::from(data.b[[1, 0]] < data.b[[0, 0]]);
        let error = |indices: [i64; 3]| expected.error(&formula.picked(&data, &indices));
        assert_eq!(error([least, 1 - least, -1]), 0.0);
        for wrong in [[1 - least, least, -1], [least, least, -1], [least, 1 - least, 2]] {
            assert!(error(wrong) > 1e-3, "{wrong:?}");
        }
    }
}
