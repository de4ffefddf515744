//! Work that stays on the GPU: its results, and what it sends over the bus.

mod indices;
mod log_sums;
mod pairs;
mod products;
mod pruning;
mod sums;

use keopsc::ndarray::{ArrayD, ArrayRef, Dimension};
use keopsc::{Args, Destination, Device, DeviceArray, Engine, EngineKind, Float, Plan, Reduction};

use crate::support::{Traffic, run_all, stand_in, traffic, widened};

/// The shared engines allocate anew for each kernel, which waits.
fn plain_engine() -> Engine {
    stand_in();
    Engine::new(Device::Cuda(0)).unwrap()
}

/// Runs twice into arrays on the GPU. Gives those, and the traffic of the second run.
fn run_on_device<T: Float>(
    engine: &Engine,
    plan: &mut Plan<T>,
    args: &Args<'_, T>,
) -> (Vec<ArrayD<T>>, Option<Traffic>) {
    let mut outputs: Vec<DeviceArray<T>> =
        plan.output_shapes().iter().map(|shape| engine.zeros(shape).unwrap()).collect();
    let mut run =
        || plan.run_into_all(args, &mut Vec::from_iter(outputs.iter_mut().map(Destination::from))).unwrap();
    run();
    let traffic = traffic(run);
    (outputs.iter().map(|output| output.to_host().unwrap()).collect(), traffic)
}

#[track_caller]
fn assert_only_enqueues(traffic: Option<Traffic>) {
    assert!(traffic.as_ref().is_none_or(|traffic| (traffic.waits, traffic.bytes) == (0, 0)), "{traffic:?}");
}

fn on_cpu(reduction: &Reduction, args: &Args<'_, f64>) -> Vec<ArrayD<f64>> {
    run_all(EngineKind::Interpreter, reduction, args).iter().map(widened).collect()
}

/// In single precision, and the same values in double.
fn rounded<D: Dimension>(array: &ArrayRef<f64, D>) -> (ArrayD<f32>, ArrayD<f64>) {
    let single = array.mapv(|value| value as f32).into_dyn();
    let double = single.mapv(f64::from);
    (single, double)
}
