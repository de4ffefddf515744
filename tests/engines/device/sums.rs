//! Outputs that take more than their kernels: gradients summed over a batch, and the padding of a large K.

use keopsc::{Args, Device, Engine, Reduce};

use super::{assert_only_enqueues, on_cpu, plain_engine, rounded, run_on_device};
use crate::support::arrays::random;
use crate::support::reductions::{gradient, reduce, sum};
use crate::support::{assert_close, stand_in};

#[test]
fn a_gradient_is_summed_over_the_batch_where_it_is() {
    let reduction = gradient(&sum("Exp(-SqDist(x,y)*l)*b"), &["x", "y", "b", "l"]);
    let arrays = [&[3, 1, 9, 2][..], &[37, 11, 2], &[11, 1], &[1], &[3, 37, 9, 1]]
        .map(|shape| rounded(&random(shape, 1)));
    let [x, y, b, l, e] = arrays.each_ref().map(|array| &array.1);
    let expected = on_cpu(&reduction, &Args::new().i("x", x).j("y", y).j("b", b).param("l", l).with("e", e));
    stand_in();
    // The small budget cuts the batch into slabs.
    for engine in
        [plain_engine(), Engine::builder().device(Device::Cuda(0)).memory(60 << 10).build().unwrap()]
    {
        let [x, y, b, l, e] = arrays.each_ref().map(|array| engine.upload(&array.0).unwrap());
        let args = Args::new().i("x", &x).j("y", &y).j("b", &b).param("l", &l).with("e", &e);
        let (found, traffic) = run_on_device(&engine, &mut engine.plan(&reduction, &args).unwrap(), &args);
        assert_only_enqueues(traffic);
        found
            .iter()
            .zip(&expected)
            .for_each(|(found, expected)| assert_close(found, expected, 1e-5, "a gradient"));
    }
}

#[test]
fn a_top_k_is_padded_where_it_is() {
    let (engine, x, y) = (plain_engine(), random((3, 1), 1), random((4, 1), 2));
    let reduction = reduce(Reduce::KMin(5000), "x*y");
    let expected = on_cpu(&reduction, &Args::new().i("x", &x).j("y", &y));
    let [x, y] = [&x, &y].map(|points| engine.upload(points).unwrap());
    let args = Args::new().i("x", &x).j("y", &y);
    let (found, traffic) = run_on_device(&engine, &mut engine.plan(&reduction, &args).unwrap(), &args);
    assert_only_enqueues(traffic);
    assert_eq!(found, expected);
}
