//! Lists of pairs keep to the plan's memory, and work on several GPUs and ranks.

use keopsc::ndarray::{Array1, Array2, Array3};
use keopsc::{Args, Device, Engine, Operand, Output, PairList, Pruning, Reduce, Reduction};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::books::take_turn;
use crate::jobs::{gpus, on, run_within_plan, spoiled};
use crate::sharing::on_three_ranks;

struct Graph {
    x: Array3<f64>,
    kinds: Array1<i64>,
    list: PairList,
}

impl Graph {
    fn random(rng: &mut StdRng, count: usize) -> Self {
        let table = Array2::from_shape_simple_fn([count, 12], || rng.random_range(-50..count as i64).max(-1));
        let (x, kinds) = (
            Array3::from_shape_simple_fn([2, count, 3], || rng.random()),
            Array1::from_iter((0..count as i64).map(|k| k % 2)),
        );
        Self { x, kinds, list: PairList::padded(table.view()).unwrap() }
    }

    fn args(&self) -> Args<'_, f64> {
        Args::new()
            .i("x", &self.x)
            .j("y", &self.x)
            .j("t", Operand::integers(self.kinds.view()))
            .param("T", &[1.0, 2.0])
            .with("e", 1.0)
    }
}

fn gradient() -> Reduction {
    Reduction::new(Reduce::Min, "SqDist(x,y)*Lookup(T,t,1)").unwrap().gradient(["x", "y", "T"], "e").unwrap()
}

fn assert_close(found: &[Output<f64>], expected: &[Output<f64>]) {
    for (found, expected) in found.iter().zip(expected) {
        let (Output::Values(found), Output::Values(expected)) = (found, expected) else {
            panic!("gradients are values")
        };
        assert!(found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-10));
    }
}

#[test]
fn a_job_over_listed_pairs_keeps_to_its_plan_under_any_budget() {
    let _turn = take_turn();
    let (several, _devices) = gpus(&[2, 0]);
    let (mut rng, reduction) = (StdRng::seed_from_u64(26), gradient());
    for case in 0..12 {
        let device = [Device::Interpreter, Device::Cpu, Device::Cuda(0), several.clone()][case % 4].clone();
        let (graph, budget) =
            (Graph::random(&mut rng, if case % 4 < 2 { 2000 } else { 300 }), 700_000 << (case / 4 * 2));
        let (args, engine) =
            (graph.args().pairs(&graph.list), on(device.clone()).threads(1).memory(budget).build().unwrap());
        let expected = Engine::new(Device::Interpreter).unwrap().run_all(&reduction, &args).unwrap();
        let mut outputs = spoiled(expected.clone());
        run_within_plan(&engine, (&reduction, &args), &mut outputs, budget, &device);
        assert_close(&outputs, &expected);
    }
}

#[test]
fn ranks_share_lists_and_find_them() {
    let _turn = take_turn();
    let (graph, alone) =
        (Graph::random(&mut StdRng::seed_from_u64(1), 400), Engine::new(Device::Interpreter).unwrap());
    let near = Reduction::new(Reduce::ArgWhere, "SqDist(x,y)<0.02").unwrap().pruning(Pruning::Always);
    let (listed, points) = (graph.args().pairs(&graph.list), Args::new().i("x", &graph.x).j("y", &graph.x));
    on_three_ranks(&on(Device::Interpreter), |_, engine| {
        assert_close(
            &engine.run_all(&gradient(), &listed).unwrap(),
            &alone.run_all(&gradient(), &listed).unwrap(),
        );
        assert_eq!(engine.run_all(&near, &points).unwrap(), alone.run_all(&near, &points).unwrap());
    });
}
