//! The gradient of a log-sum, from what its forward pass has saved.

use keopsc::ndarray::Array2;
use keopsc::{Args, Reduce};

use crate::support::arrays::random;
use crate::support::reductions::{gradient, reduce};
use crate::support::{KINDS, assert_close, plan, run_all, widened, with_slow};

/// The slopes by b are each row's shares, which add up to 1 only if both halves round a large exponent alike.
#[test]
fn it_is_the_whole_gradient_in_fewer_pairs_however_steep_the_terms_are() {
    for (formula, dim) in with_slow([("b-SqDist(x,y)*s", 3), ("b+(x|y)*s", 40)], [("b-SqDist(x,y)*s", 40)]) {
        let [x, y, b] = [(21, dim), (70, dim), (70, 1)]
            .map(|shape| random(shape, shape.0 as u64).mapv(|value| value as f32));
        let (whole, e) = (reduce(Reduce::LogSumExp, formula), Array2::ones((21, 1)));
        let ([forward, backward], names) =
            whole.with_saved_sums(vec!["x".into(), "b".into()], "e").unwrap().unwrap();
        for (kind, scale) in
            KINDS.into_iter().flat_map(|kind| [0.1, 30.0, 1e4, 1e9].map(|scale| (kind, scale)))
        {
            let (args, context) = (
                Args::new().i("x", &x).j("y", &y).j("b", &b).param("s", scale),
                format!("{formula}, {dim}, {scale}, {kind}"),
            );
            let saved = Vec::from_iter(
                run_all(kind, &forward, &args).into_iter().map(|output| output.into_values().unwrap()),
            );
            let args = args.with("e", &e);
            let expected = run_all(kind, &gradient(&whole, &["x", "b"]), &args);
            let args = args.with(names[0], &saved[1]).with(names[1], &saved[2]);
            let mut plan = plan(kind, &backward, &args);
            let found = Vec::from_iter(plan.run(&args).unwrap().iter().map(widened));
            assert_eq!(plan.report().pairs_evaluated(), 2 * 21 * 70, "{context}");
            assert!((found[1].sum() / 21.0 - 1.0).abs() < 1e-5, "{context}: {}", found[1].sum());
            found
                .iter()
                .zip(&expected)
                .for_each(|(found, expected)| assert_close(found, &widened(expected), 1e-5, &context));
        }
    }
}
