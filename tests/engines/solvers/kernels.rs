//! The named kernels, against their definitions.

use keopsc::ndarray::{Array2, array};
use keopsc::solve::{Kernel, Operator};
use keopsc::{EngineKind, Float};

use super::{DIM, single};
use crate::support::arrays::{random, squared_distances};
use crate::support::{assert_close, engine};

fn entries<T: Float>(kernel: &Kernel, x: &Array2<T>) -> Array2<f64> {
    let mut out = Array2::default((x.nrows(), x.nrows()));
    let mut operator = Operator::new(engine(EngineKind::Interpreter), kernel, x, x, 1).unwrap();
    operator.block(0..x.nrows(), 0..x.nrows(), out.view_mut()).unwrap();
    out.mapv(T::to_f64)
}

#[test]
fn a_matern_kernel_of_any_order_is_its_polynomial_times_an_exponential() {
    let x = array![[0.0], [0.3], [1.0], [4.0], [1e6]];
    let factorial = |n: usize| (1..=n).map(|k| (k as f64).ln()).sum::<f64>();
    for p in [0, 1, 2, 3, 7, 100] {
        let term = |r: f64, k: usize| {
            let coefficient =
                factorial(p) + factorial(2 * p - k) - factorial(2 * p) - factorial(k) - factorial(p - k);
            (coefficient - r + if k > 0 { k as f64 * (2.0 * r).ln() } else { 0.0 }).exp()
        };
        let distances = (squared_distances(&x, &x) * (2 * p + 1) as f64).sqrt() / 0.8;
        let (expected, kernel) = (
            distances.mapv(|r| (0..=p).map(|k| term(r, k)).sum()),
            Kernel::matern(p as f64 + 0.5, 0.8).unwrap(),
        );
        assert_close(&entries(&kernel, &x), &expected, 1e-12, p);
        assert_close(&entries(&kernel, &single(&x)), &expected, 2e-6, p);
    }
    assert_eq!("matern:inf".parse::<Kernel>().unwrap(), "RBF".parse().unwrap());
}

#[test]
fn the_periodic_and_rational_quadratic_kernels_are_the_textbooks() {
    let x = random((9, 1), 1) * 5.0;
    let squares = squared_distances(&x, &x);
    let periodic = squares
        .mapv(|square| (-2.0 * (std::f64::consts::PI * square.sqrt() / 1.3).sin().powi(2) / 0.49).exp());
    assert_close(&entries(&Kernel::periodic(0.7, 1.3), &x), &periodic, 1e-12, "periodic");
    let rational = squares.mapv(|square| (1.0 + square / (2.0 * 1.3 * 0.49)).powf(-1.3));
    assert_close(&entries(&Kernel::rational_quadratic(0.7, 1.3), &x), &rational, 1e-12, "rational");
}

#[test]
fn a_width_for_each_column_divides_that_column() {
    let (x, widths) = (random((9, DIM), 1), array![0.5, 1.0, 2.0, 7.0]);
    for name in ["gaussian", "laplacian", "matern:1.5", "matern", "matern:3.5", "rational_quadratic"] {
        let kernel: Kernel = name.parse().unwrap();
        let each = kernel.clone().param("sigma", widths.as_slice().unwrap());
        assert_close(&entries(&each, &x), &entries(&kernel, &(&x / &widths)), 1e-13, name);
    }
}
