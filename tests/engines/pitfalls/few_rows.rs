//! Few rows and many columns, where the CPU's lanes run over the columns.

use keopsc::ndarray::{Array2, Array3, ArrayView1};
use keopsc::{Args, EngineKind, Float, Reduce};

use crate::support::arrays::random;
use crate::support::reductions::{joined, reduce, sum};
use crate::support::{assert_close, run_all, widened};

fn ranked(terms: ArrayView1<f64>, k: usize) -> Vec<f64> {
    let mut order: Vec<usize> = (0..terms.len()).collect();
    order.sort_by(|&a, &b| terms[a].total_cmp(&terms[b]));
    order[..k].iter().map(|&index| index as f64).collect()
}

fn check<T: Float>(tolerance: f64) {
    const FORMULA: &str = "Abs(x-y)";
    // Whole numbers, so that every value ties many times, in every lane and split.
    let whole = |value: f64| (value * 900.0).round();
    for (n, m) in [(1, 16384), (1, 40_001), (2, 17_407), (16, 16_385)] {
        let (x, y) = (random((2, n, 1), 1).mapv(whole), random((2, m, 1), 2).mapv(whole));
        let terms =
            Array3::from_shape_fn((2, n, m), |(batch, i, j)| (x[[batch, i, 0]] - y[[batch, j, 0]]).abs());
        let (x, y) = (x.mapv(T::from_f64), y.mapv(T::from_f64));
        let args = Args::new().i("x", &x).j("y", &y);
        let for_rows = |width: usize, of_row: &dyn Fn(ArrayView1<f64>) -> Vec<f64>| {
            Array2::from_shape_vec((2 * n, width), terms.rows().into_iter().flat_map(of_row).collect())
                .unwrap()
        };
        let cases = [
            (sum(FORMULA), for_rows(1, &|row| vec![row.sum()]), tolerance),
            (
                reduce(Reduce::LogSumExp, "-Abs(x-y)"),
                for_rows(1, &|row| vec![(-&row).exp().sum().ln()]),
                tolerance,
            ),
            (reduce(Reduce::ArgMin, FORMULA), for_rows(1, &|row| ranked(row, 1)), 0.0),
            (reduce(Reduce::ArgKMin(12), FORMULA), for_rows(12, &|row| ranked(row, 12)), 0.0),
        ];
        let long = [(reduce(Reduce::ArgKMin(20), FORMULA), for_rows(20, &|row| ranked(row, 20)), 0.0)];
        for cases in [&cases[..], &long[..]] {
            let all = joined(cases.iter().map(|case| case.0.clone()));
            for kind in [EngineKind::Interpreter, EngineKind::Native] {
                for (output, (reduction, expected, tolerance)) in run_all(kind, &all, &args).iter().zip(cases)
                {
                    let context = format_args!("{reduction:?} on {kind}, {n} by {m}");
                    assert_close(&widened(output).flatten(), &expected.flatten(), *tolerance, context);
                }
            }
        }
    }
}

#[test]
fn every_fold_keeps_its_values_and_its_ties() {
    check::<f32>(1e-6);
    check::<f64>(1e-14);
}
