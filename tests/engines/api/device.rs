//! Arrays that stay on the GPU.

use keopsc::ndarray::{Array1, Array2, Axis, array, s};
use keopsc::{Args, EngineKind, ErrorKind, Reduce};

use super::refused;
use crate::support::arrays::{gaussian, random};
use crate::support::reductions::{gradient, reduce, sum};
use crate::support::{assert_close, counter, engine, plan};

const CUDA: EngineKind = EngineKind::Cuda;

#[test]
fn a_view_comes_back_from_the_device_as_it_was() {
    let store = random((9, 4, 6), 1);
    for view in [store.view(), store.slice(s![..;-2, .., 1..4]).reversed_axes(), store.slice(s![..0, .., ..])]
    {
        assert_eq!(engine(CUDA).upload(view).unwrap().to_host().unwrap(), view.into_dyn());
    }
}

#[test]
fn an_iteration_on_device_arrays_copies_none_of_them() {
    const N: usize = 600;
    let (gpu, points, mut expected) = (engine(CUDA), random((N, 3), 1), random((N, 8), 2));
    let (x, mut b) = (gpu.upload(&points).unwrap(), gpu.upload(&expected).unwrap());
    let mut next = gpu.zeros(&[N, 8]).unwrap();
    let common = Args::new().i("x", &x).j("y", &x);
    let mut plan = plan(CUDA, &sum("Exp(-SqDist(x,y))*b"), &common.clone().j("b", &b));
    for _ in 0..3 {
        let copied = || counter("thread_bytes_to_device").zip(counter("thread_bytes_to_host"));
        let before = copied();
        plan.run_into(&common.clone().j("b", &b), &mut next).unwrap();
        if let Some((before, after)) = before.zip(copied()) {
            // Only the work list goes up, and it is less than one column of any array.
            assert!(after.0 - before.0 < 8 * N as u64 && after.1 == before.1, "{before:?} became {after:?}");
        }
        std::mem::swap(&mut b, &mut next);
        expected = gaussian(&points, &points).dot(&expected);
    }
    assert_close(&b.to_host().unwrap(), &expected, 1e-12, CUDA);
}

#[test]
fn a_device_destination_takes_a_gradient_that_is_summed_over_batches() {
    let gpu = engine(CUDA);
    let (x, mut dy) = (gpu.upload(&array![[[1.0]], [[2.0]]]).unwrap(), gpu.upload(&[9.0, 9.0]).unwrap());
    let args = Args::new().i("x", &x).j("y", &[3.0, 5.0]).with("e", 1.0);
    plan(CUDA, &gradient(&sum("x*y*y"), &["y"]), &args).run_into(&args, &mut dy).unwrap();
    assert_eq!(dy.to_host().unwrap(), array![18.0, 30.0].into_dyn());
}

#[test]
fn a_device_destination_gets_zeros_for_the_pairs_that_are_skipped() {
    let mut matrix = engine(CUDA).upload(&Array2::from_elem((2, 2), 9.0)).unwrap();
    let args = Args::new().i("x", &[1.0, 2.0]).j("y", &[3.0, 5.0]).blocks(&[[1, 1], [1, 1]]);
    plan(CUDA, &reduce(Reduce::None, "x*y"), &args).run_into(&args, &mut matrix).unwrap();
    assert_eq!(matrix.to_host().unwrap(), array![[3.0, 0.0], [0.0, 10.0]].into_dyn());
}

#[test]
fn a_plan_takes_host_and_device_arrays_in_turn() {
    let (x, y) = (random((50, 3), 1), random((60, 3), 2));
    let resident = engine(CUDA).upload(&x).unwrap();
    let both = [Args::new().i("x", &resident).j("y", &y), Args::new().i("x", &x).j("y", &y)];
    let expected = gaussian(&x, &y).sum_axis(Axis(1));
    for planned in &both {
        let mut plan = plan(CUDA, &sum("Exp(-SqDist(x,y))"), planned);
        for args in &both {
            let mut sums = Array1::zeros(50);
            plan.run_into(args, &mut sums).unwrap();
            assert_close(&sums, &expected, 1e-13, CUDA);
        }
    }
}

#[test]
fn a_cpu_engine_refuses_device_arrays() {
    let (cpu, mut resident) = (engine(EngineKind::Interpreter), engine(CUDA).upload(&[1.0]).unwrap());
    refused(cpu.run(&sum("x"), &Args::new().i("x", &resident)), &["`x`", "GPU", "CPU"]);
    let args = Args::new().i("x", &[1.0]);
    refused(cpu.plan(&sum("x"), &args).unwrap().run_into(&args, &mut resident), &["destination", "GPU"]);
    assert_eq!(cpu.upload(&[1.0]).unwrap_err().kind(), ErrorKind::Unavailable);
}

#[test]
fn an_array_too_large_for_the_device_is_an_error_that_leaves_it_usable() {
    let gpu = engine(CUDA);
    refused(gpu.zeros::<f32>(&[usize::MAX, 2]), &["too large"]);
    let error = gpu.zeros::<f32>(&[1 << 44]).unwrap_err();
    assert!(error.kind() == ErrorKind::Failed && error.to_string().contains("memory"), "{error}");
    assert_eq!(gpu.zeros::<f32>(&[1]).unwrap().to_host().unwrap(), array![0.0].into_dyn());
}
