//! Pruning keeps to the plan's memory, and works on several GPUs and ranks.

use keopsc::ndarray::Array3;
use keopsc::{Args, Device, Engine, Pruning, Reduce, Reduction};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::books::{is_full, take_turn};
use crate::jobs::{Devices, gpus, on, run_within_plan, spoiled};
use crate::sharing::on_three_ranks;

fn neighbours(pruning: Pruning) -> Reduction {
    Reduction::new(Reduce::KMinArgKMin(3), "SqDist(x,y)").unwrap().pruning(pruning)
}

fn cloud(rng: &mut StdRng, shape: [usize; 3]) -> Array3<f64> {
    Array3::from_shape_simple_fn(shape, || rng.random())
}

#[test]
fn a_pruned_job_keeps_to_its_plan_under_any_budget() {
    let _turn = take_turn();
    let (several, _devices) = gpus(&[2, 0]);
    let (mut rng, reduction, mut pruned) = (StdRng::seed_from_u64(8), neighbours(Pruning::Never), 0);
    let cases = if is_full() { 400 } else { 24 };
    for case in 0..cases {
        let (device, pruning, most) = match case % 8 {
            0 => (Device::Cuda(0), Pruning::Always, 500),
            1 => (several.clone(), Pruning::Always, 500),
            2..5 => (Device::Cpu, Pruning::Always, 3000),
            _ => (Device::Cpu, Pruning::Auto, 9000),
        };
        let (batches, [n, m]) = (rng.random_range(1..3), [(); 2].map(|()| rng.random_range(most / 2..most)));
        let (x, y) = (cloud(&mut rng, [batches, n, 2]), cloud(&mut rng, [batches, m, 2]));
        let (args, blocks) = (Args::new().i("x", &x).j("y", &y), [[9, 5], [n - 9, m - 5]]);
        let args = if rng.random() { args.blocks(&blocks) } else { args };
        let budget = (1e5 * 2f64.powf(rng.random_range(0.0..7.0))) as usize;
        let context = (case, &device, budget, x.dim(), y.dim());

        let engine = on(device.clone()).threads(1).memory(budget).build().unwrap();
        let expected = Engine::new(Device::Cpu).unwrap().run_all(&reduction, &args).unwrap();
        let (reduction, mut outputs) = (reduction.clone().pruning(pruning), spoiled(expected.clone()));
        let plan = run_within_plan(&engine, (&reduction, &args), &mut outputs, budget, &context);
        assert!(outputs == expected, "{context:?}");
        pruned += usize::from(plan.report().share_visited() < 1.0);
    }
    assert!(pruned > cases / 2, "only {pruned} of {cases} jobs were pruned");
}

#[test]
fn ranks_and_gpus_prune_their_shares_of_the_rows_or_of_the_columns() {
    let _turn = take_turn();
    let Some(_devices) = Devices::large() else { return };
    let mut rng = StdRng::seed_from_u64(9);
    for [n, m] in [[1500, 600], [500, 1800]] {
        let (x, y) = (cloud(&mut rng, [1, n, 1]), cloud(&mut rng, [1, m, 1]));
        let args = || Args::new().i("x", &x).j("y", &y);
        let expected =
            Engine::new(Device::Cpu).unwrap().run_all(&neighbours(Pruning::Never), &args()).unwrap();
        let check = |engine: Engine| {
            let mut plan = engine.plan(&neighbours(Pruning::Always), &args()).unwrap();
            assert!(plan.run(&args()).unwrap() == expected, "{n} by {m} on {engine:?}");
            assert!(plan.report().share_visited() < 0.7, "{:?} on {engine:?}", plan.report());
        };
        on_three_ranks(&on(Device::Cpu), |_, engine| check(engine));
        check(on(Device::Gpus(vec![0, 1])).build().unwrap());
    }
}
