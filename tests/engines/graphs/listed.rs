//! A reduction over listed pairs equals the dense one with a mask.

use keopsc::ndarray::{Array1, Array2, Array3, ArrayD, Axis as Along, array, stack};
use keopsc::{Args, Axis, Destination, EngineKind, PairList, Reduce, Reduction};

use super::{mask_of, table};
use crate::support::arrays::{flat, random};
use crate::support::reductions::{gradient, reduce, sum};
use crate::support::{KINDS, assert_close, assert_gives, engine, plan, plan_on, run_all, settings, widened};

const SIZES: [usize; 2] = [90, 70];
const TERM: &str = "Sin(x*y*w)+(I()<J())*Floor(3*y)";

fn masked(reduce: Reduce) -> String {
    let empty = match reduce {
        Reduce::Sum => "0",
        Reduce::LogSumExp | Reduce::MaxArgMax => "-inf",
        _ => "inf",
    };
    format!("IfElse(m>0,{TERM},{empty})")
}

fn expected(reduction: &Reduction, args: &Args<'_, f64>) -> Vec<ArrayD<f64>> {
    run_all(EngineKind::Interpreter, reduction, args).iter().map(widened).collect()
}

#[test]
fn each_reduction_and_its_derivatives_over_either_index() {
    let (x, y, w, table) =
        (random([SIZES[0], 2], 1), random([SIZES[1], 2], 2), random(2, 3), table(SIZES, 4));
    let (list, mask) = (PairList::padded(table.view()).unwrap(), mask_of(&table));
    let points = Args::new().i("x", &x).j("y", &y).param("w", &w).with("e", 0.7);
    let cases = [
        (Reduce::Sum, Axis::I),
        (Reduce::LogSumExp, Axis::J),
        (Reduce::MaxArgMax, Axis::I),
        (Reduce::KMinArgKMin(40), Axis::J),
    ];
    for (kind, over) in cases {
        let [own, dense] = [TERM, &masked(kind)].map(|formula| reduce(kind, formula).over(over));
        let derived: [fn(&Reduction) -> Reduction; 3] = [
            |own| own.clone().declare(["e=Pm(1)"]).unwrap(),
            |own| gradient(own, &["x", "y", "w"]),
            |own| own.directional([("y", "e")]).unwrap(),
        ];
        for (number, derive) in derived.into_iter().enumerate() {
            let right = expected(&derive(&dense), &points.clone().ij("m", &mask));
            // The last is the same machinery, and compiling takes longer than it is worth.
            for engine in KINDS.into_iter().take(if number < 2 { 3 } else { 1 }) {
                for (found, right) in
                    run_all(engine, &derive(&own), &points.clone().pairs(&list)).iter().zip(&right)
                {
                    assert_close(
                        &widened(found),
                        right,
                        1e-12,
                        format_args!("{:?} on {engine}", derive(&own)),
                    );
                }
            }
        }
    }
}

#[test]
fn a_small_budget_changes_nothing_and_the_work_follows_the_list() {
    let (x, y, w, table) =
        (random([SIZES[0], 2], 1), random([SIZES[1], 2], 2), random(2, 3), table(SIZES, 4));
    let (list, mask) = (PairList::padded(table.view()).unwrap(), mask_of(&table));
    let points = Args::new().i("x", &x).j("y", &y).param("w", &w).with("e", 0.7);
    let [own, dense] = [TERM, &masked(Reduce::Sum)].map(|formula| gradient(&sum(formula), &["x", "y", "w"]));
    let (right, args) = (expected(&dense, &points.clone().ij("m", &mask)), points.pairs(&list));
    for kind in KINDS {
        let within = |bytes| plan_on(kind, &settings(kind).memory(bytes).build().unwrap(), &own, &args);
        let help = format!("{:?}", within(100).unwrap_err());
        let least: usize =
            help.split("works is ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
        let mut plan = within(least).unwrap();
        for (found, right) in plan.run(&args).unwrap().iter().zip(&right) {
            assert_close(&widened(found), right, 1e-12, kind);
        }
        assert!(plan.report().peak_bytes() <= plan.memory() && plan.memory() <= least);
        assert_eq!(plan.report().pairs_evaluated(), 2 * list.len() as u64);
    }
}

#[test]
fn batches_share_a_list_or_have_their_own() {
    let tables = stack![Along(0), table([5, 4], 1), table([5, 4], 6), table([5, 4], 3)];
    let masks = Array3::from_shape_fn((3, 5, 4), |(b, i, j)| {
        mask_of(&tables.index_axis(Along(0), b).to_owned())[[i, j]]
    });
    let (x, y, w) = (random([2, 1, 5, 1], 1), random([3, 4, 1], 2), random([2, 1, 1], 3));
    let points = Args::new().i("x", &x).j("y", &y).param("w", &w).with("e", 1.5);
    let [own, dense] = [TERM, &masked(Reduce::Sum)].map(|formula| gradient(&sum(formula), &["x", "y", "w"]));
    let (masks, shared) = (masks.insert_axis(Along(3)), tables.index_axis(Along(0), 1));
    for (list, mask) in [
        (PairList::padded(tables.view()), masks.view().into_dyn()),
        (PairList::padded(shared), masks.index_axis(Along(0), 1).into_dyn()),
    ] {
        let right: Vec<_> =
            expected(&dense, &points.clone().ij("m", mask)).iter().map(|right| flat(right)).collect();
        assert_gives(&own, &points.clone().pairs(&list.unwrap()), &[&right[0], &right[1], &right[2]], 1e-13);
    }
}

#[test]
fn an_array_of_pairs_has_a_row_for_each_in_the_callers_order() {
    let list = PairList::compressed(array![0, 3, 3, 4].view(), array![1, 0, 1, 0].view()).unwrap();
    let args = Args::new()
        .i("x", &[1.0, 2.0, 3.0])
        .j("y", &[10.0, 100.0])
        .ij("c", &[1.0, 2.0, 3.0, 4.0])
        .pairs(&list);
    assert_gives(&reduce(Reduce::None, "x*y*c"), &args, &[&[100.0, 20.0, 300.0, 120.0]], 0.0);
    assert_gives(&reduce(Reduce::Mean, "y*c"), &args, &[&[140.0, 0.0, 40.0]], 0.0);
    let largest = gradient(&reduce(Reduce::Max, "x*y*c"), &["c", "y"]);
    assert_gives(&largest, &args.with("e", 1.0), &[&[0.0, 0.0, 100.0, 30.0], &[12.0, 3.0]], 0.0);

    for rows in [0, 2] {
        let (none, x) =
            (PairList::padded(Array2::<i32>::zeros([rows, 0]).view()).unwrap(), Array1::zeros(rows));
        let args = Args::<f64>::new().i("x", &x).j("y", &[1.0]).pairs(&none);
        assert_gives(
            &reduce(Reduce::MinArgMin, "x*y"),
            &args,
            &[&vec![f64::INFINITY; rows], &vec![-1.0; rows]],
            0.0,
        );
        assert_gives(&gradient(&sum("x*y"), &["y"]), &args.with("e", 1.0), &[&[0.0]], 0.0);
    }
}

#[test]
fn arrays_on_a_gpu_are_gathered_there() {
    let (gpu, table) = (engine(EngineKind::Cuda), table(SIZES, 4));
    let list = PairList::padded(table.view()).unwrap();
    let arrays =
        [&[2, SIZES[0], 2][..], &[SIZES[1], 2], &[2], &[list.len(), 1]].map(|shape| random(shape, 5));
    let copies = arrays.each_ref().map(|array| gpu.upload(array).unwrap());
    let on_host =
        Args::new().i("x", &arrays[0]).j("y", &arrays[1]).param("w", &arrays[2]).ij("c", &arrays[3]);
    let on_gpu = Args::new().i("x", &copies[0]).j("y", &copies[1]).param("w", &copies[2]).ij("c", &copies[3]);
    let formula = format!("{TERM}+c");
    let [on_host, on_gpu] = [on_host, on_gpu].map(|args| args.pairs(&list).with("e", 0.5));
    let least = gradient(&reduce(Reduce::KMin(2), &formula), &["x", "y", "w", "c"]);
    let mut outputs = arrays.each_ref().map(|array| gpu.zeros(array.shape()).unwrap());
    plan(EngineKind::Cuda, &least, &on_gpu)
        .run_into_all(&on_gpu, &mut outputs.each_mut().map(Into::into))
        .unwrap();
    for (found, right) in outputs.iter().zip(expected(&least, &on_host)) {
        assert_close(&found.to_host().unwrap(), &right, 1e-12, "a gradient");
    }
    let nearest = reduce(Reduce::ArgMin, &formula).declare(["e=Pm(1)"]).unwrap();
    let mut indices = gpu.index_zeros(&[2, SIZES[0], 2]).unwrap();
    plan(EngineKind::Cuda, &nearest, &on_gpu)
        .run_into(&on_gpu, Destination::device_indices(&mut indices))
        .unwrap();
    assert_eq!(indices.to_host().unwrap().mapv(|index| index as f64), expected(&nearest, &on_host)[0]);
}
