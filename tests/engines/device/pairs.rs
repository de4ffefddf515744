//! Arrays with a value for each pair.

use keopsc::{Args, Reduce};

use super::{on_cpu, plain_engine, rounded, run_on_device};
use crate::support::arrays::random;
use crate::support::reductions::reduce;
use crate::support::{assert_close, counter, is_alone};

/// A warp that read one value from each of 32 rows would move eight times the bytes.
#[test]
fn a_warp_moves_whole_sectors_of_them_along_either_index() {
    if !is_alone() {
        return;
    }
    let (engine, n, m) = (plain_engine(), 256, 384);
    for (kind, formula, dim) in [
        (Reduce::Sum, "w*x*y", 1),
        (Reduce::Sum, "w*x*y", 3),
        (Reduce::None, "x*y", 1),
        (Reduce::None, "w+x*y", 2),
    ] {
        for over in [keopsc::Axis::J, keopsc::Axis::I] {
            let reduction = reduce(kind, formula).over(over);
            let arrays = [&[n, 1][..], &[m, 1], &[n, m, dim]].map(|shape| rounded(&random(shape, 1)));
            let has_input = formula.contains('w');
            let [x, y, w] = arrays.each_ref().map(|array| &array.1);
            let args = Args::new().i("x", x).j("y", y);
            let expected = on_cpu(&reduction, &if has_input { args.ij("w", w) } else { args });
            let [x, y, w] = arrays.each_ref().map(|array| engine.upload(&array.0).unwrap());
            let (args, before) = (Args::new().i("x", &x).j("y", &y), counter("sectors"));
            let args = if has_input { args.ij("w", &w) } else { args };
            let (found, _) = run_on_device(&engine, &mut engine.plan(&reduction, &args).unwrap(), &args);
            assert_close(&found[0], &expected[0], 2e-6, formula);
            let bytes = 2 * (usize::from(has_input) + usize::from(kind == Reduce::None)) * n * m * dim * 4;
            if let Some((after, before)) = counter("sectors").zip(before) {
                let ratio = (after - before) as f64 * 32.0 / bytes as f64;
                assert!(
                    (1.0..1.4).contains(&ratio),
                    "{reduction:?} over {over:?} moves {ratio} times its bytes"
                );
            }
        }
    }
}
